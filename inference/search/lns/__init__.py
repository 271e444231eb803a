"""Large neighborhood search, with subproblems that bucket elimination solves exactly."""
