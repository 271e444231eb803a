from semx.cli.app import main

main()
