"""The CPU time of `learn` on seeded synthetic problems, for a fixed number of L-BFGS iterations."""

import argparse
from collections.abc import Callable

import numpy as np
from markdown_table import print_header, print_row
from scipy import sparse
from timing import time_call

from semx.factors import FactorModel, grid_edges, ising_grid, potts
from semx.inference import LinearModel, learn

type Problem = tuple[LinearModel | list[LinearModel], np.ndarray | list[np.ndarray]]

STEP_COUNT = 10


def make_grid_problem(sample_count: int, hidden_fraction: float) -> Problem:
    """Return all potentials of a binary 4x4 grid, and samples that are smoothed noise."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(sample_count, 5, 5))
    sums = noise[:, 1:, 1:] + noise[:, :-1, 1:] + noise[:, 1:, :-1] + noise[:, :-1, :-1]
    samples = (sums > 0).reshape(sample_count, 16).astype(int)
    samples[rng.random(samples.shape) < hidden_fraction] = -1
    return LinearModel.free(ising_grid(4, 4, coupling=0, field=0)), samples


def make_denoising_problem() -> Problem:
    """Return 200 conditional 6x6 grids, with a data weight and a smoothness weight."""
    rng, edges = np.random.default_rng(0), grid_edges(6, 6)
    masks = (rng.normal(size=(200, 2, 2)) > 0).repeat(3, 1).repeat(3, 2).reshape(200, 36)
    base = FactorModel.from_pairwise(np.ones((36, 2)), edges, np.ones((2, 2)))
    models = []
    for image in rng.normal(2.0 * masks - 1, 1):
        features = np.zeros((2, 76))
        features[0, :72], features[1, 72:] = np.outer(image, [-1, 1]).ravel(), potts(2).ravel()
        models.append(LinearModel(base, features))
    return models, masks.astype(int)


def make_tagging_problem() -> Problem:
    """Return 500 chains of 5 to 24 words, with a weight for each (word, tag) and tag pair."""
    rng, tag_count, word_count = np.random.default_rng(0), 8, 400
    models, samples = [], []
    for length in rng.integers(5, 25, 500):
        tags = rng.integers(3, size=length).cumsum() % tag_count
        words = (tags * 50 + rng.integers(100, size=length)) % word_count
        base = FactorModel.from_pairwise(
            np.ones((length, tag_count)), grid_edges(1, length), np.ones((tag_count, tag_count))
        )
        rows = np.append(words, word_count + np.arange(tag_count))[:, None] * tag_count
        rows = (rows + np.arange(tag_count)).ravel()
        shape = (word_count + tag_count) * tag_count, len(rows)
        features = sparse.csc_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), shape)
        models.append(LinearModel(base, features))
        samples.append(tags)
    return models, samples


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "4x4 grid, 20 samples": lambda: make_grid_problem(20, 0),
    "4x4 grid, 100,000 samples": lambda: make_grid_problem(100_000, 0),
    "4x4 grid, 1,000 samples, 20% hidden": lambda: make_grid_problem(1000, 0.2),
    "200 conditional 6x6 grids": make_denoising_problem,
    "500 conditional chains, 8 tags": make_tagging_problem,
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    methods = "exact", "ctrw", "bp"
    print_header("Problem", *(f"`{method}` (s)" for method in methods), "Log-likelihoods")
    for name, make_problem in PROBLEMS.items():
        problem = make_problem()
        for method in methods:
            learn(*problem, method, steps=0)  # Compiles and loads the kernels.
        runs = [time_call(learn, *problem, method, steps=STEP_COUNT) for method in methods]
        log_likelihoods = ", ".join(f"{result.log_likelihood:.4f}" for result, _ in runs)
        print_row(name, *(seconds for _, seconds in runs), log_likelihoods)


if __name__ == "__main__":
    main()
