"""The CPU time of products, edits and conversions of named grids, and of warm starts."""

import argparse
import functools

import networkx  # noqa: F401  (Its import must not be timed.)
import numpy as np
from markdown_table import print_header, print_row
from timing import measure_min_seconds

from semx.factors import FactorModel, grid_edges
from semx.inference import infer

SIZES = (32, 100, 316)


def make_grid(size: int, states: str = "abcd", coupling: float = 0.5) -> FactorModel:
    """Return a named grid whose edges share one table."""
    return FactorModel.from_pairwise(
        np.random.default_rng(0).normal(0, 0.3, (size * size, 4)),
        grid_edges(size, size),
        coupling * np.eye(4),
        log=True,
        variable_names=[f"x{index}" for index in range(size * size)],
        state_names=[states] * (size * size),
    )


def add_edge(model: FactorModel) -> FactorModel:
    return model.add_factors([(("x0", "x99"), np.eye(4) + 1)])


def time_operations(size: int) -> dict[str, float]:
    """Return the milliseconds of each operation."""
    model, reordered = make_grid(size), make_grid(size, "dcba")
    graph = model.to_networkx()
    operations = {
        "`a * b`": lambda: model * model,
        "`a * b`, all states reordered": lambda: model * reordered,
        "`add_factors`": lambda: add_edge(model),
        "`remove_factors`": lambda: model.remove_factors([("x0", "x1")]),
        "`to_networkx`": model.to_networkx,
        "`from_networkx`": lambda: FactorModel.from_networkx(graph),
        "`compute_factor_beliefs` of `bp`": infer(model, "bp").compute_factor_beliefs,
    }
    run_count = 3 if size < SIZES[-1] else 1
    return {name: 1e3 * measure_min_seconds(call, run_count) for name, call in operations.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    columns = [time_operations(size) for size in SIZES]
    print_header("Operation (ms)", *(f"{size * size:,} variables" for size in SIZES))
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))
    print()
    print_header("Coupling", "Cold: iterations", "ms", "Warm: iterations", "ms")
    for coupling in (0.5, 1.0):
        model = make_grid(100, coupling=coupling)
        solve = functools.partial(infer, add_edge(model), "bp", n_jobs=1)
        calls = solve, functools.partial(solve, warm_start=infer(model, "bp"))
        cells = [(call().iterations, 1e3 * measure_min_seconds(call, 2)) for call in calls]
        print_row(coupling, *cells[0], *cells[1])


if __name__ == "__main__":
    main()
