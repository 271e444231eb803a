"""The minimum cut of a pixel grid by semx and by PyMaxflow, including graph construction.

Requires `pip install pymaxflow scikit-image`. Times are CPU seconds, the minimum of three runs.
"""

from functools import partial

import maxflow
import numpy as np
from markdown_table import print_header, print_row
from skimage import data, transform
from timing import measure_min_seconds

from semx.factors import grid_edges
from semx.inference.graph_cut.min_cut import find_source_side
from semx.inference.runtime.threads import Deadline


def cut_with_semx(
    terminal_capacity: np.ndarray, edges: np.ndarray, capacities: np.ndarray
) -> np.ndarray | None:
    """Return a mask of the nodes on the sink side: the source side of the reversed network."""
    residuals = capacities[::-1].T.flatten()
    return find_source_side(-terminal_capacity, edges, residuals, Deadline(None))


def cut_with_pymaxflow(
    terminal_capacity: np.ndarray, edges: np.ndarray, capacities: np.ndarray
) -> np.ndarray:
    """Return a mask of the nodes on the sink side of a minimum cut."""
    graph = maxflow.GraphFloat(len(terminal_capacity), len(edges))
    nodes = graph.add_nodes(len(terminal_capacity))
    graph.add_edges(*edges.T, *capacities)
    graph.add_grid_tedges(nodes, terminal_capacity.clip(min=0), (-terminal_capacity).clip(min=0))
    graph.maxflow()
    return graph.get_grid_segments(nodes)


def main() -> None:
    rng = np.random.default_rng(0)
    print_header("Grid", "semx", "PyMaxflow", "Differing pixels")
    for grid_size in (256, 768):
        edges = grid_edges(grid_size, grid_size)
        intensities = transform.resize(data.camera(), (grid_size, grid_size)).ravel()
        squared_differences = np.diff(intensities[edges]).ravel() ** 2
        contrast_weights = np.exp(-squared_differences / squared_differences.mean() / 2)
        noise = rng.normal(size=intensities.size)
        problems = {
            "image": (4 * intensities - 2 + noise, 0.5 + 10 * contrast_weights),
            "noise": (noise, rng.uniform(0, 2, len(edges))),
        }
        for name, (terminal_capacity, weights) in problems.items():
            graph = terminal_capacity, edges, np.stack([weights, weights])
            mismatch_count = np.count_nonzero(cut_with_semx(*graph) != cut_with_pymaxflow(*graph))
            durations = [
                measure_min_seconds(partial(solver, *graph), run_count=3)
                for solver in (cut_with_semx, cut_with_pymaxflow)
            ]
            print_row(f"{grid_size}x{grid_size}, {name}", *durations, mismatch_count)


if __name__ == "__main__":
    main()
