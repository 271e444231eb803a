import itertools
import tracemalloc

import numpy as np
import pytest
from enumeration import (
    enumerate_model,
    make_random_model,
    make_random_pairwise_model,
    make_spin_glass,
)
from model_building import make_penalized_model

from semx.factors import FactorModel, ImpossibleEvidenceError, IntractableError
from semx.inference import MapResult, infer_map
from semx.inference.search import anytime, prover
from semx.inference.search.tree import allocation, solver

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")

METHODS = pytest.mark.parametrize("method", ["lns", "branch-and-bound"])


@pytest.fixture
def _disable_elimination(monkeypatch):
    monkeypatch.setattr(prover, "ELIMINATION_TIME_FRACTION", 0)


def make_coloring_model(variable_count, color_count):
    edges = list(itertools.combinations(range(variable_count), 2))
    unary = np.ones((variable_count, color_count))
    return FactorModel.from_pairwise(unary, edges, 1 - np.eye(color_count))


def check_result(model, result, optimum):
    tolerance = 1e-9 * max(1, abs(optimum))
    assert result.log_value == model.log_value(result.assignment)
    assert result.log_value - tolerance <= optimum <= result.bound + tolerance


@METHODS
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e7])
@pytest.mark.parametrize("zero_fraction", [0.0, 0.4])
def test_infer_map_random_models_match_enumeration(method, scale, zero_fraction):
    for seed in range(8):
        model = make_random_model(seed, 8, 16, (1, 3), 4, scale, zero_fraction)
        result, optimum = infer_map(model, method), enumerate_model(model).best_log_value
        check_result(model, result, optimum)
        assert result.log_value == pytest.approx(optimum, rel=1e-9)


@pytest.mark.usefixtures("_disable_elimination")
@pytest.mark.parametrize("trail_size", [200, allocation.MIN_TRAIL_SIZE])
def test_branch_and_bound_frequent_restarts_keep_bounds_valid(monkeypatch, trail_size):
    monkeypatch.setattr(solver, "INITIAL_CONFLICT_COUNT", 2)
    monkeypatch.setattr(allocation, "MIN_TRAIL_SIZE", trail_size)
    monkeypatch.setattr(allocation, "MAX_TRAIL_COPIES", 0)
    for seed in range(8):
        model = make_random_pairwise_model(seed, 11, (2, 3), 1.0, zero_fraction=0.1 * (seed % 2))
        optimum = enumerate_model(model).best_log_value
        for max_iter in (1, 3 if trail_size == 200 else None):
            result = infer_map(model, "branch-and-bound", max_iter=max_iter)
            check_result(model, result, optimum)
        assert result.optimal or trail_size == 200


@pytest.mark.usefixtures("_disable_elimination")
def test_branch_and_bound_interrupted_search_has_valid_bound(monkeypatch):
    monkeypatch.setattr(solver, "INITIAL_CONFLICT_COUNT", 4)
    model = make_spin_glass(0, 9, 9, coupling=2)
    optimum = infer_map(model, "exact").log_value
    results = [infer_map(model, "branch-and-bound", max_iter=count) for count in (1, 3, 8)]
    for result in results:
        check_result(model, result, optimum)
    assert not results[0].converged
    assert results[-1].bound < results[0].bound


@METHODS
@pytest.mark.usefixtures("_disable_elimination")
@pytest.mark.parametrize("penalty", [1e9, 1e16, 1e100])
def test_infer_map_huge_penalties_give_no_false_bound(monkeypatch, method, penalty):
    monkeypatch.setattr(anytime, "MIN_DEFAULT_SECONDS", 0.05)
    for seed in range(8):
        model = make_penalized_model(seed, penalty, 3)
        result, optimum = infer_map(model, method), enumerate_model(model).best_log_value
        check_result(model, result, optimum)
        assert result.log_value == pytest.approx(optimum)


@METHODS
def test_infer_map_shared_table_with_signed_strengths_matches_enumeration(method):
    rng = np.random.default_rng(0)
    edges = list(itertools.combinations(range(7), 2))
    unary, table, strengths = (rng.normal(size=size) for size in [(7, 3), (3, 3), len(edges)])
    model = FactorModel.from_pairwise(unary, edges, table, log=True, strengths=strengths)
    model = model.condition({2: 1})
    result = infer_map(model, method)
    assert result.optimal
    assert result.log_value == pytest.approx(enumerate_model(model).best_log_value)


@METHODS
@pytest.mark.parametrize("cardinalities", [[], [1, 1], [3, 2]])
def test_infer_map_model_without_factors_is_optimal(method, cardinalities):
    result = infer_map(FactorModel.from_factors(np.array(cardinalities, int), []), method)
    assert (result.log_value, result.optimal) == (0, True)


@METHODS
def test_infer_map_infeasible_model_raises(method):
    with pytest.raises(ImpossibleEvidenceError):
        infer_map(make_coloring_model(5, 4), method)


@pytest.mark.usefixtures("_disable_elimination")
@pytest.mark.parametrize(
    "model", [make_spin_glass(1, 16, 16, 5.0), make_random_pairwise_model(0, 24, (7, 9), 0.15)]
)
def test_lns_without_elimination_reaches_exact_optimum(model):
    result = infer_map(model, "lns")
    assert result.log_value == pytest.approx(infer_map(model, "exact").log_value)


def test_lns_without_time_limit_is_independent_of_thread_count():
    model = make_random_pairwise_model(0, 40, (3, 4), 0.5)
    first, second = (
        infer_map(model, "lns", max_iter=8, trace=True, n_jobs=n_jobs) for n_jobs in (1, 3)
    )
    assert np.array_equal(first.assignment, second.assignment)
    assert np.array_equal(first.trace.objective, second.trace.objective)
    assert len(first.trace.objective) == first.iterations == 8
    assert first.trace.objective[-1] == pytest.approx(first.log_value)


def test_lns_with_time_limit_runs_every_thread(monkeypatch):
    thread_indices, create_moves = [], anytime.AnytimeSearch._create_moves

    def record_thread(search, index, memory_limit):
        thread_indices.append(index)
        return create_moves(search, index, memory_limit)

    monkeypatch.setattr(anytime.AnytimeSearch, "_create_moves", record_thread)
    model = make_random_pairwise_model(0, 40, (3, 4), 0.5)
    result = infer_map(model, "lns", time_limit=600, max_iter=9, n_jobs=3)
    assert sorted(thread_indices) == [0, 1, 2]
    assert result.log_value == model.log_value(result.assignment)


@METHODS
def test_infer_map_zero_time_limit_keeps_warm_start(method):
    model = make_spin_glass(0, 8, 8)
    optimum = infer_map(model, "exact")
    warm_start = MapResult(optimum.assignment, np.nan)
    result = infer_map(model, method, time_limit=0, warm_start=warm_start)
    assert result.log_value == pytest.approx(optimum.log_value)


def test_lns_memory_limit_bounds_peak_allocation():
    model = make_spin_glass(0, 30, 30, 5.0)
    method, memory_limit = "lns", 6_000_000
    infer_map(model, method, max_iter=6)
    tracemalloc.start()
    infer_map(model, method, max_iter=12, memory_limit=memory_limit)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < memory_limit


def test_lns_single_round_without_gain_is_not_converged():
    result = infer_map(make_spin_glass(0, 30, 30, 3.0), "lns", max_iter=1)
    assert not result.converged


@METHODS
def test_infer_map_table_copy_beyond_memory_limit_raises(method):
    with pytest.raises(IntractableError, match=f"{method} needs .* memory_limit is 1000000"):
        infer_map(make_coloring_model(3, 400), method, memory_limit=1_000_000)


def test_branch_and_bound_insufficient_memory_raises():
    with pytest.raises(IntractableError, match="memory_limit is 1000"):
        infer_map(make_spin_glass(0, 8, 8), "branch-and-bound", memory_limit=1000)
