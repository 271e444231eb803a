import numpy as np
import pytest
from enumeration import (
    enumerate_model,
    make_random_model,
    make_random_pairwise_model,
    make_spin_glass,
)
from model_building import concatenate_models, make_clique

from semx import factors
from semx.inference import infer_map
from semx.inference.elimination import problem
from semx.inference.search import portfolio

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _shorten_order_search(monkeypatch):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0.02)


@pytest.mark.parametrize("variable_count", [6, 12])
def test_find_map_small_model_is_exact(variable_count):
    model = make_random_model(0, variable_count, 14, (2, 3), zero_fraction=0.2)
    result = infer_map(model)
    assert (result.method, result.optimal) == ("exact", True)
    assert result.log_value == pytest.approx(enumerate_model(model).best_log_value)


def test_find_map_submodular_grid_uses_graph_cut():
    result = infer_map(factors.ising_grid(40, 40, attractive=True))
    assert (result.method, result.optimal) == ("graph-cut", True)


def test_find_map_potts_grid_matches_graph_cut_with_finite_bound():
    model = factors.potts_grid(20, 20, 6, 1.5)
    result = infer_map(model, memory_limit=1000)
    assert infer_map(model, "graph-cut").log_value <= result.log_value <= result.bound < np.inf


def test_find_map_narrow_potts_grid_is_optimal():
    assert infer_map(factors.potts_grid(3, 1500, 4, 1.5)).optimal


def test_find_map_beyond_memory_limit_reaches_optimum_with_join_graph_bound():
    model = make_spin_glass(0, 14, 14, coupling=0.6)
    optimum = infer_map(model, "exact").log_value
    result = infer_map(model, memory_limit=800_000)
    assert result.log_value == pytest.approx(optimum)
    assert optimum - 1e-9 <= result.bound < infer_map(model, "trws").bound


def test_find_map_large_potts_grid_stops_after_graph_cut(monkeypatch):
    monkeypatch.setattr(portfolio, "MAX_REFINED_NODE_COUNT", 100)
    model = factors.potts_grid(80, 20, 6, 1.5)
    result, expansion = (infer_map(model, name, memory_limit=2e6) for name in ("auto", "graph-cut"))
    assert (result.log_value, result.bound) == (expansion.log_value, expansion.bound)
    assert not result.optimal


@pytest.mark.parametrize("shape", [(6, 100), (100, 6)])
def test_find_map_large_narrow_potts_grid_stays_optimal(monkeypatch, shape):
    monkeypatch.setattr(portfolio, "MAX_REFINED_NODE_COUNT", 100)
    monkeypatch.setattr(portfolio, "MAX_SMALL_NODE_COUNT", 100)
    assert infer_map(factors.potts_grid(*shape, 4, 1.5)).optimal


@pytest.mark.parametrize("seed", range(5))
def test_find_map_mixed_components_use_separate_methods(seed):
    small_model, clique = (
        make_random_model(seed, 8, 12, zero_fraction=0.2),
        make_clique(70, 0.1, bias=1.0),
    )
    model = concatenate_models(small_model, clique)
    result = infer_map(model)
    assert (result.method, result.optimal) == ("graph-cut", True)
    assert result.log_value == model.log_value(result.assignment)
    assert result.log_value == pytest.approx(enumerate_model(small_model).best_log_value + 1.0)


def test_find_map_without_time_limit_bounds_iterations(monkeypatch):
    monkeypatch.setattr(portfolio, "DEFAULT_MESSAGE_PASSING_SECONDS", 0)
    monkeypatch.setattr(portfolio, "_SOLVERS", (portfolio._run_trws,))
    result = infer_map(make_spin_glass(0, 14, 14, coupling=3), memory_limit=1000)
    assert (result.iterations, result.optimal) == (portfolio.MIN_ITERATIONS, False)


def test_find_map_zero_time_limit_uses_message_passing():
    assert infer_map(make_spin_glass(0, 14, 14), time_limit=0).method in ("trws", "max-product")


def test_find_map_tight_relaxation_skips_slow_junction_tree():
    model = make_random_pairwise_model(0, 9, (9, 9), 1.0, scale=0.01)
    result = infer_map(model)
    assert (result.method, result.optimal) == ("trws", True)
