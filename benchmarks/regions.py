"""The accuracy and the time of `gbp` against `bp`, with `exact` as the reference.

python benchmarks/regions.py [FILE.uai ...]

Each file needs its NAME.uai.MAR and NAME.uai.PR.
"""

import argparse
from pathlib import Path

from markdown_table import print_header, print_row

from semx.factors import ising_grid, potts_grid
from semx.inference import Case, compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    models = {
        f"Ising 12x12, coupling {coupling}": ising_grid(12, 12, coupling)
        for coupling in (0.5, 1, 2)
    }
    models["Potts 7x7, 4 states"] = potts_grid(7, 7, 4, 1.0)
    models |= {path.stem: Case.from_uai(path) for path in parser.parse_args().files}
    table = compare(models, ["bp", "gbp"], n_jobs=1).set_index(["model", "method"])
    print_header("Model", "Marginal error", "Log Z error", "Milliseconds", "Converged")
    for label in models:
        rows = table.loc[label]
        print_row(
            label,
            " / ".join(f"{error:.1e}" for error in rows["error"]),
            " / ".join(f"{error:+.2f}" for error in rows["log_z_error"]),
            " / ".join(f"{1000 * seconds:.0f}" for seconds in rows["seconds"]),
            " / ".join("yes" if converged else "no" for converged in rows["converged"]),
        )


if __name__ == "__main__":
    main()
