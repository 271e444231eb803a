import itertools

import numpy as np
import pytest
from enumeration import make_random_model

from semx.inference.elimination.reduction import Reduction
from semx.inference.search.coarsening import CoarseModel
from semx.inference.search.crossover import recombine_assignments
from semx.inference.search.network import SearchNetwork, compute_log_value


def make_population(seed, size):
    model = make_random_model(seed, 12, 10, (2, 3), 4)
    arrays = SearchNetwork.from_reduction(Reduction.from_model(model)).arrays
    return arrays, np.random.default_rng(seed).integers(arrays.cardinalities, size=(size, 12))


@pytest.mark.parametrize("seed", range(5))
def test_recombine_assignments_is_between_parents_and_best_mixture(seed):
    arrays, (first, second) = make_population(seed, 2)
    log_value = compute_log_value(arrays, recombine_assignments(arrays, first, second))
    mixtures = itertools.product(*map(set, zip(first, second, strict=True)))
    best_value = max(compute_log_value(arrays, np.array(states)) for states in mixtures)
    parent_value = max(compute_log_value(arrays, states) for states in (first, second))
    assert parent_value - 1e-12 <= log_value <= best_value + 1e-12


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [2, 3, 8])
def test_coarse_model_log_values_match_expanded_assignments(seed, size):
    arrays, population = make_population(seed, size)
    coarse = CoarseModel.from_population(arrays, population)
    cardinalities = coarse.model.cardinalities
    assert np.array_equal(coarse.expand_assignment(0 * cardinalities), population[0])
    assignments = np.random.default_rng(0).integers(cardinalities, size=(10, len(cardinalities)))
    for assignment in assignments:
        expected = compute_log_value(arrays, coarse.expand_assignment(assignment))
        assert coarse.model.log_value(assignment) == pytest.approx(expected)
