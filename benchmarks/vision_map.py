"""MAP on image grids: `auto` against PyMaxflow, and iterations of MAP methods against `bp`.

Requires `pip install pymaxflow scikit-image`. Times are CPU seconds on one thread.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from markdown_table import print_header, print_row
from maxflow.fastmin import aexpansion_grid
from scipy import ndimage
from skimage import color, data, io, transform
from synthetic_models import make_grid_edges, make_ising_grid, make_part_graphs
from timing import measure_min_seconds, time_call

from semx.factors import FactorModel, grid_edges, potts, potts_grid, truncated_distance
from semx.inference import infer, infer_map

# The size of the Middlebury Tsukuba pair.
IMAGE_SHAPE = 288, 384
# Matching costs are absolute differences of 8-bit intensities, truncated here.
MAX_MATCHING_COST = 20
# The range of disparities, as a fraction of the image width.
DISPARITY_FRACTION = 1 / 12
ITERATION_COUNT = 30

type ImagePair = tuple[np.ndarray, np.ndarray]


def convert_to_gray(image: np.ndarray) -> np.ndarray:
    """Return intensities from 0 to 255, resized to `IMAGE_SHAPE`."""
    return 255 * transform.resize(color.rgb2gray(image) if image.ndim == 3 else image, IMAGE_SHAPE)


def make_synthetic_pair() -> ImagePair:
    """Return a noisy pair of fronto-parallel rectangles, which expansion solves in few rounds."""
    rng, right = np.random.default_rng(0), convert_to_gray(data.astronaut())
    disparities = np.full(IMAGE_SHAPE, 4)
    for row, column, height, width in rng.integers(30, (250, 350, 140, 190), (8, 4)):
        disparities[row : row + height, column : column + width] = 2 * rng.integers(16)
    left = np.take_along_axis(right, (np.arange(IMAGE_SHAPE[1]) - disparities).clip(0), axis=1)
    return left + rng.normal(0, 4, IMAGE_SHAPE), right


def load_pairs(directory: Path | None) -> Iterator[tuple[str, ImagePair]]:
    """Yield the built-in pairs, or each NAME_left.* in `directory` with its NAME_right.*."""
    if directory is None:
        left, right, _ = data.stereo_motorcycle()
        yield "Motorcycle", (convert_to_gray(left), convert_to_gray(right))
        yield "Synthetic", make_synthetic_pair()
        return
    for left_path in sorted(directory.glob("*_left.*")):
        right_path = left_path.with_name(left_path.name.replace("_left.", "_right."))
        left, right = (convert_to_gray(io.imread(path)) for path in (left_path, right_path))
        yield left_path.stem.removesuffix("_left"), (left, right)


def compute_matching_costs(pair: ImagePair, label_count: int) -> np.ndarray:
    """Return the (rows, columns, labels) costs of evenly spaced disparities."""
    left, right = pair
    disparities = np.arange(label_count) * DISPARITY_FRACTION * left.shape[1] / label_count
    shifted = [ndimage.shift(right, (0, shift), order=1, mode="nearest") for shift in disparities]
    return np.minimum(np.abs(left[..., None] - np.stack(shifted, axis=-1)), MAX_MATCHING_COST)


def build_stereo_model(costs: np.ndarray, log_table: np.ndarray) -> FactorModel:
    """Return the grid model with the (rows, columns, labels) `costs` and one shared table."""
    unary = -costs.reshape(-1, costs.shape[-1])
    return FactorModel.from_pairwise(unary, grid_edges(*costs.shape[:2]), log_table, log=True)


def compare_stereo(directory: Path | None, label_count: int) -> None:
    """Print the time and the energy of `auto` and of PyMaxflow's alpha-expansion."""
    log_tables = {
        "Potts, 5": potts(label_count, 5),
        "Potts, 20": potts(label_count, 20),
        "3.5 min(d, 3)": truncated_distance(label_count, 3, 3.5),
        "10 min(d, 2)": truncated_distance(label_count, 2, 10),
    }
    infer_map(potts_grid(100, 100, label_count))  # Loads the kernels.
    print_header("Pair", "Smoothness", "PyMaxflow", "`auto`", "Ratio", "Energy", "Lower by")
    for pair_name, pair in load_pairs(directory):
        costs = compute_matching_costs(pair, label_count)
        for table_name, log_table in log_tables.items():
            model = build_stereo_model(costs, log_table)
            labels, peer_seconds = time_call(aexpansion_grid, costs, -log_table)
            result, seconds = time_call(infer_map, model, n_jobs=1)
            gain = result.log_value - model.log_value(labels.ravel())
            energies = f"{-result.log_value:,.0f}", f"{gain:z,.0f}"
            print_row(
                pair_name, table_name, peer_seconds, seconds, seconds / peer_seconds, *energies
            )


def make_iteration_models() -> Iterator[tuple[str, FactorModel]]:
    """Yield a model for each kind of table."""
    rng, (_, pair) = np.random.default_rng(0), next(load_pairs(None))
    costs = compute_matching_costs(pair, 16)[::2, ::2] / 5
    yield "Stereo, 16 labels, linear", build_stereo_model(costs, truncated_distance(16, 3, 0.7))
    costs = compute_matching_costs(pair, 64)[::6, ::6] / 5
    log_table = truncated_distance(64, 6, 0.1, power=2)
    yield "Stereo, 64 labels, quadratic", build_stereo_model(costs, log_table)
    for label_count in 16, 3:
        yield f"Potts grid, {label_count} labels", potts_grid(100, 100, label_count, 1.5)
    yield "Ising grid", make_ising_grid(150, coupling=1).to_model()
    for grid_size, state_count in (50, 8), (20, 32):
        edges = make_grid_edges(grid_size)
        unary = rng.normal(size=(grid_size**2, state_count))
        tables = rng.normal(size=(len(edges), state_count, state_count))
        model = FactorModel.from_pairwise(unary, edges, tables, log=True)
        yield f"Dense tables, {state_count} states", model
    for state_count in 20, 100:
        yield f"Part graph, {state_count} states", make_part_graphs(1, state_count)[0].to_model()
    for variable_count, state_count, arity in (3000, 2, 3), (1000, 3, 4):
        scopes = [start + rng.choice(30, arity, replace=False) for start in range(variable_count)]
        factors = [
            (scope % variable_count, rng.normal(size=(state_count,) * arity)) for scope in scopes
        ]
        model = FactorModel.from_factors([state_count] * variable_count, factors, log=True)
        yield f"Factors on {arity} variables, {state_count} states", model


def compare_iterations() -> None:
    """Print the time of whole calls, and of the iterations that a call twice as long adds."""
    titles = "`trws`", "`max-product`"
    print_header("Model", "`bp`, ms", *titles, *(f"{title}, per iteration" for title in titles))
    for name, model in make_iteration_models():
        calls = (infer, "bp"), (infer_map, "trws"), (infer_map, "max-product")
        seconds = np.full((2, len(calls)), np.inf)
        for _ in range(3):  # Interleaved, so that a change of load affects all methods.
            for row, column in np.ndindex(seconds.shape):
                (solve, method), max_iter = calls[column], (1 + row) * ITERATION_COUNT
                run = partial(solve, model, method, max_iter=max_iter, tol=0, n_jobs=1)
                run_seconds = measure_min_seconds(run, 10 if model.n_variables < 100 else 1)
                seconds[row, column] = min(seconds[row, column], run_seconds)
        extra_seconds = seconds[1] - seconds[0]
        ratios = *seconds[0, 1:] / seconds[0, 0], *extra_seconds[1:] / extra_seconds[0]
        print_row(name, 1e3 * seconds[0, 0], *(f"{ratio:.2f}" for ratio in ratios))


def compare_random_potts() -> None:
    """Print the results on a grid with random unaries, where cuts are slow and the gap is large."""
    print_header("Method", "Seconds", "Log value", "Bound")
    infer_map(potts_grid(100, 100, 16))  # Loads the kernels.
    model = potts_grid(*IMAGE_SHAPE, 16, 1.5)
    costs = -model.log_unary.reshape(*IMAGE_SHAPE, 16)
    labels, seconds = time_call(aexpansion_grid, costs, -potts(16, 1.5))
    print_row("PyMaxflow", seconds, f"{model.log_value(labels.ravel()):,.0f}", "")
    for method in "graph-cut", "auto":
        result, seconds = time_call(infer_map, model, method, n_jobs=1)
        print_row(f"`{method}`", seconds, f"{result.log_value:,.0f}", f"{result.bound:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=["stereo", "potts", "iterations"])
    parser.add_argument(
        "directory", nargs="?", type=Path, help="NAME_left.* and NAME_right.* images"
    )
    parser.add_argument("--labels", type=int, default=16, help="the number of disparities")
    arguments = parser.parse_args()
    if arguments.section == "stereo":
        compare_stereo(arguments.directory, arguments.labels)
    elif arguments.section == "potts":
        compare_random_potts()
    else:
        compare_iterations()


if __name__ == "__main__":
    main()
