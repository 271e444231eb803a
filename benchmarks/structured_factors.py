"""Structured factors against the tanh rule in numpy and against PGMax, in CPU time on one thread.

python benchmarks/structured_factors.py ldpc | arity
python benchmarks/structured_factors.py deconvolution --pgmax PYTHON_WITH_PGMAX
"""

import argparse
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from markdown_table import print_header, print_row
from scipy.signal import convolve
from timing import measure_min_seconds, time_call

from semx.factors import (
    AndFactor,
    CardinalityFactor,
    FactorModel,
    NoisyOrFactor,
    OrFactor,
    ParityFactor,
    SparseFactor,
    StructuredFactor,
)
from semx.inference import infer, infer_map

BIT_COUNT, BIT_DEGREE, CHECK_DEGREE = 6000, 3, 30
# In the waterfall of this code, so that some frames fail and bit errors can be compared.
NOISE_STD = 0.485
IMAGE_SIZE, FEATURE_COUNT, FEATURE_SIZE = 14, 5, 6
DECONVOLUTION_ITERATIONS = 100
ARITY_ITERATIONS = 10
VARIABLE_COUNT = 30_000


def make_checks(rng: np.random.Generator) -> np.ndarray:
    """Return the scopes of a regular code from Gallager's ensemble."""
    bits = [rng.permutation(BIT_COUNT) for _ in range(BIT_DEGREE)]
    return np.concatenate(bits).reshape(-1, CHECK_DEGREE)


def run_tanh_rule(
    bits: np.ndarray, edges: np.ndarray, llrs: np.ndarray, iteration_count: int
) -> np.ndarray:
    """Return the decisions of the flooding schedule, in the precision of `llrs`.

    `bits` has a column for each check, and `edges` a column of flat indices for each bit.
    """
    limit = 1 - np.finfo(llrs.dtype).eps
    halves = totals = llrs / 2
    messages = np.zeros(bits.shape, llrs.dtype)
    for _ in range(iteration_count):
        terms = np.tanh(totals.take(bits) - messages)
        terms[terms == 0] = 1e-20
        messages = np.arctanh((terms.prod(axis=0) / terms).clip(-limit, limit))
        totals = halves + messages.take(edges).sum(axis=0)
    return totals < 0


def build_code(checks: np.ndarray, llrs: np.ndarray) -> FactorModel:
    unary = np.column_stack([llrs, np.zeros(BIT_COUNT)])
    return FactorModel.from_factors(
        np.full(BIT_COUNT, 2), [(checks, ParityFactor())], True, unary=unary
    )


def build_code_from_lists(checks: np.ndarray, llrs: np.ndarray) -> FactorModel:
    factors: list = [(scope, ParityFactor()) for scope in checks.tolist()]
    factors += [((bit,), table) for bit, table in enumerate(np.column_stack([llrs, 0 * llrs]))]
    return FactorModel.from_factors([2] * BIT_COUNT, factors, log=True)


def decode_model(model: FactorModel, iteration_count: int) -> np.ndarray:
    return infer(model, "bp", max_iter=iteration_count, tol=0, n_jobs=1).marginals.flat[1::2] > 0.5


def benchmark_ldpc(arguments: argparse.Namespace) -> None:
    """Print milliseconds per frame and bit errors, for the all-zero word on a Gaussian channel."""
    rng = np.random.default_rng(0)
    checks = make_checks(rng)
    bits = np.ascontiguousarray(checks.T)
    edges = np.argsort(bits.ravel()).reshape(-1, BIT_DEGREE).T.copy()
    frames = 2 * rng.normal(1, NOISE_STD, (arguments.frames, BIT_COUNT)) / NOISE_STD**2
    code = build_code(checks, frames[0])
    decoders: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
        "numpy, float64": functools.partial(run_tanh_rule, bits, edges),
        "numpy, float32": lambda llrs, count: run_tanh_rule(
            bits, edges, llrs.astype(np.float32), count
        ),
        "`replace_unary`": lambda llrs, count: decode_model(
            code.replace_unary(np.column_stack([llrs, np.zeros(BIT_COUNT)]), log=True), count
        ),
        "New model from arrays": lambda llrs, count: decode_model(build_code(checks, llrs), count),
        "New model from lists": lambda llrs, count: decode_model(
            build_code_from_lists(checks, llrs), count
        ),
    }
    iteration_counts = (2, 5, 20, 50)
    print_header("Decoder", *(f"{count} iterations" for count in iteration_counts))
    for name, decode in decoders.items():
        decode(frames[0], 1)
        cells = []
        for count in iteration_counts:
            runs = [time_call(decode, llrs, count) for llrs in frames]
            milliseconds = 1e3 * np.median([seconds for _, seconds in runs])
            cells.append(f"{milliseconds:.2f} ms, {sum(errors.sum() for errors, _ in runs)}")
        print_row(name, *cells)


def make_deconvolution(
    image_count: int,
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray, np.ndarray]:
    """Return the AND scopes, OR scopes, log unaries and images of a binary deconvolution.

    The model and its priors are those of PGMax's example: an image is the OR of features that are
    shifted to sparse locations. The variables are locations, features, their products, and pixels.
    """
    rng, side = np.random.default_rng(0), IMAGE_SIZE - FEATURE_SIZE + 1
    location_shape = (image_count, FEATURE_COUNT, side, side)
    feature_shape = (FEATURE_COUNT, FEATURE_SIZE, FEATURE_SIZE)
    features = rng.random(feature_shape) < 0.3
    features[-1] = features[:, -1] = features[:, :, -1] = False
    images = render_images(rng.random(location_shape) < 0.01, features)
    image, feature, y, x, dy, dx = np.indices(
        (*location_shape, FEATURE_SIZE, FEATURE_SIZE)
    ).reshape(6, -1)
    first_feature, first_product, first_pixel = np.cumsum(
        [np.prod(location_shape), features.size, len(x)]
    )
    products = first_product + np.arange(len(x))
    locations = np.ravel_multi_index((image, feature, y, x), location_shape)
    weights = first_feature + np.ravel_multi_index((feature, dy, dx), feature_shape)
    pixels = np.ravel_multi_index((image, y + dy, x + dx), images.shape)
    inputs = np.split(
        products[np.argsort(pixels, kind="stable")], np.bincount(pixels).cumsum()[:-1]
    )
    or_scopes = [np.append(scope, first_pixel + pixel) for pixel, scope in enumerate(inputs)]
    unary = np.zeros((first_pixel + images.size, 2))
    unary[:first_feature, 1], unary[first_feature:first_product, 1] = np.log(1e-75), np.log(1 / 3)
    unary[:first_product] += rng.gumbel(size=(first_product, 2))
    unary[first_pixel:, 0] = (2 * images.ravel() - 1) * np.log(1e-100)
    return np.column_stack([locations, weights, products]), or_scopes, unary, images


def render_images(locations: np.ndarray, features: np.ndarray) -> np.ndarray:
    layers = [
        convolve(1.0 * locations[:, index], 1.0 * feature[None])
        for index, feature in enumerate(features)
    ]
    return np.sum(layers, axis=0) > 0.5


def count_pixel_errors(states: np.ndarray, images: np.ndarray) -> int:
    """Return the number of pixels that the decoded locations and features do not reproduce."""
    side = IMAGE_SIZE - FEATURE_SIZE + 1
    locations, features, _ = np.split(
        states, FEATURE_COUNT * np.cumsum([len(images) * side**2, FEATURE_SIZE**2])
    )
    locations = locations.reshape(-1, FEATURE_COUNT, side, side)
    return int(
        (render_images(locations, features.reshape(-1, FEATURE_SIZE, FEATURE_SIZE)) != images).sum()
    )


def benchmark_deconvolution(arguments: argparse.Namespace) -> None:
    """Print seconds for damped sum-product and max-product. semx builds a model in each run."""
    and_scopes, or_scopes, unary, images = make_deconvolution(arguments.images)
    if arguments.normal:
        unary = np.random.default_rng(0).normal(size=unary.shape)
    print(
        f"{len(and_scopes)} AND factors, {len(or_scopes)} OR factors, {images.sum()} true pixels\n"
    )
    with tempfile.TemporaryDirectory() as directory:
        model_path, result_path = Path(directory, "model.npz"), Path(directory, "result.npz")
        or_arrays = {
            "or_variables": np.concatenate(or_scopes),
            "or_offsets": np.cumsum([0, *map(len, or_scopes)]),
        }
        np.savez(model_path, unary=unary, and_scopes=and_scopes, **or_arrays)
        script_path = Path(__file__).with_name("structured_factors_pgmax.py")
        command = [
            arguments.pgmax,
            script_path,
            model_path,
            result_path,
            DECONVOLUTION_ITERATIONS,
            arguments.repeats,
        ]
        subprocess.run(list(map(str, command)), check=True)
        pgmax = dict(np.load(result_path))

    def decode_states(method: str, schedule: str) -> np.ndarray:
        factors = [(and_scopes, AndFactor()), *((scope, OrFactor()) for scope in or_scopes)]
        model = FactorModel.from_factors(np.full(len(unary), 2), factors, log=True, unary=unary)
        options = {
            "max_iter": DECONVOLUTION_ITERATIONS,
            "tol": 0,
            "damping": 0.5,
            "schedule": schedule,
        }
        if method == "bp":
            return infer(model, method, **options).marginals.flat[1::2] > 0.5
        return infer_map(model, method, **options).assignment

    if np.isnan(pgmax["bp"]).any():
        print("PGMax's sum-product beliefs contain NaN.\n")
    print_header(
        "Method", "Schedule", "semx, s", "PGMax, s", "Speedup", "Pixel errors, semx", "PGMax"
    )
    for method in "bp", "max-product":
        for schedule in "sequential", "parallel":
            run = functools.partial(decode_states, method, schedule)
            errors = [count_pixel_errors(states, images) for states in (run(), pgmax[method] > 0)]
            seconds, pgmax_seconds = (
                measure_min_seconds(run, arguments.repeats),
                float(pgmax[f"{method}_seconds"]),
            )
            print_row(method, schedule, seconds, pgmax_seconds, pgmax_seconds / seconds, *errors)
    print(f"\nPGMax's graph construction, not included: {pgmax['setup_seconds']:.1f} s")


def benchmark_arity(arguments: argparse.Namespace) -> None:
    """Print nanoseconds per message for sums and maxima, on two layers of factors of each arity."""
    rng = np.random.default_rng(0)
    builders: dict[str, Callable[[int], StructuredFactor]] = {
        "Parity": lambda _: ParityFactor(),
        "OR": lambda _: OrFactor(),
        "Noisy-OR": lambda arity: NoisyOrFactor(rng.uniform(0.1, 0.9, arity - 1), leak=0.01),
        "At most 2": lambda _: CardinalityFactor(max_count=2),
        "Any cardinality": lambda arity: CardinalityFactor(
            log_potentials=rng.normal(size=arity + 1)
        ),
        "Sparse, 20 rows": lambda arity: SparseFactor(
            np.unique(rng.integers(2, size=(20, arity)), axis=0), default_potential=0.01
        ),
    }
    arities, unary = (10, 100, 1000, 10_000), rng.normal(size=(VARIABLE_COUNT, 2))
    print_header("Factor", *(f"Arity {arity:,}" for arity in arities))
    for name, build_factor in builders.items():
        cells = []
        for arity in arities:
            scopes = np.concatenate([rng.permutation(VARIABLE_COUNT) for _ in range(2)])
            factors = [(scopes.reshape(-1, arity), build_factor(arity))]
            model = FactorModel.from_factors([2] * VARIABLE_COUNT, factors, log=True, unary=unary)
            durations = []
            for solve, method in (infer, "bp"), (infer_map, "max-product"):
                solve(model, method, max_iter=1, tol=0)
                run = functools.partial(solve, model, method, max_iter=ARITY_ITERATIONS, tol=0)
                durations.append(
                    1e9
                    * measure_min_seconds(run, arguments.repeats)
                    / (ARITY_ITERATIONS * len(scopes))
                )
            cells.append("{:,.0f} / {:,.0f}".format(*durations))
        print_row(name, *cells)


def main() -> None:
    benchmarks = {
        "ldpc": benchmark_ldpc,
        "deconvolution": benchmark_deconvolution,
        "arity": benchmark_arity,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--pgmax", help="a Python interpreter that can import pgmax")
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--normal", action="store_true", help="standard normal log unaries")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.benchmark == "deconvolution" and not arguments.pgmax:
        parser.error("deconvolution requires --pgmax")
    benchmarks[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
