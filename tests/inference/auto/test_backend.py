import dataclasses
import pickle

import numpy as np
import pytest
from enumeration import enumerate_model, make_grid_edges, make_random_model, make_spin_glass
from model_building import concatenate_models, make_clique
from numpy.testing import assert_allclose

from semx.factors import FactorModel, potts
from semx.inference import ConvergenceWarning, Deadline, Options, infer
from semx.inference.auto import backend, portfolio
from semx.inference.budget import Budget
from semx.inference.elimination import analysis, join_graph, problem
from semx.inference.elimination.errors import TimeLimitError

ignore_convergence = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _shorten_default_times(monkeypatch):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0.02)
    monkeypatch.setattr(join_graph, "DEFAULT_SECONDS", 0.1)
    monkeypatch.setattr(portfolio, "DEFAULT_SECONDS", 0.2)


@pytest.fixture(scope="module")
def grid():
    model = make_spin_glass(0, 14, 14, coupling=0.6)
    return model, infer(model, "exact")


def test_auto_small_model_is_exact():
    model = make_random_model(0, factor_count=14, zero_fraction=0.2)
    beliefs = infer(model)
    assert beliefs.method == "exact"
    assert_allclose(beliefs.marginals.flat, enumerate_model(model).flat, atol=1e-12)


def test_auto_long_ladder_is_exact():
    model = make_spin_glass(0, 3, 30_000, coupling=2)
    beliefs = infer(model)
    assert (beliefs.method, beliefs.log_z_kind) == ("exact", "exact")


def test_auto_chain_with_large_shared_table_is_exact_by_messages():
    log_unary = np.random.default_rng(0).normal(size=(2000, 100))
    model = FactorModel.from_pairwise(log_unary, make_grid_edges(1, 2000), potts(100), log=True)
    beliefs = infer(model)
    assert (beliefs.method, beliefs.log_z_kind) == ("bp", "exact")


def test_auto_lower_memory_limit_selects_less_accurate_method(grid):
    model, expected = grid
    results = [infer(model, memory_limit=limit) for limit in (800_000, 1000)]
    assert [(result.method, result.converged) for result in results] == [
        ("join-graph", True),
        ("bp", True),
    ]
    errors = [np.abs(result.marginals.flat - expected.marginals.flat).mean() for result in results]
    assert errors[0] < errors[1] < 0.01


def test_auto_exact_timeout_falls_back_to_join_graph(monkeypatch, grid):
    def raise_timeout(_):
        raise TimeLimitError

    monkeypatch.setattr(backend, "infer_by_elimination", raise_timeout)
    beliefs = infer(grid[0])
    assert beliefs.method == "join-graph"
    assert_allclose(beliefs.marginals.flat, grid[1].marginals.flat, atol=0.05)


def test_auto_zero_time_limit_runs_bp_and_warns(grid):
    with pytest.warns(ConvergenceWarning):
        assert infer(grid[0], time_limit=0).method == "bp"


@pytest.mark.parametrize("seed", range(8))
def test_auto_small_components_beside_intractable_one_are_exact(seed):
    small_model = make_random_model(seed, 8, 9, zero_fraction=0.2).condition(
        {0: 0} if seed == 1 else None
    )
    model, expected = (
        concatenate_models(small_model, make_clique(70, 0.002)),
        enumerate_model(small_model),
    )
    beliefs = pickle.loads(pickle.dumps(infer(model, trace=True)))
    assert (beliefs.converged, beliefs.log_z_kind) == (True, "estimate")
    assert_allclose(beliefs.marginals.flat[: len(expected.flat)], expected.flat, atol=1e-12)
    clique_log_z = infer(make_clique(70, 0.002), "bp").log_z
    assert beliefs.log_z == pytest.approx(expected.log_z + clique_log_z, abs=0.01)
    assert beliefs.trace.objective[-1] == pytest.approx(beliefs.log_z)
    for factor in range(small_model.n_factors):
        assert_allclose(
            beliefs.factor_belief(factor),
            expected.compute_joint(small_model.scope(factor)),
            atol=1e-12,
        )


def test_auto_evidence_that_disconnects_model_splits_it():
    clique, loop = make_clique(70, 0.002), make_clique(4, 3.0, bias=1.0)
    union = concatenate_models(loop, clique, FactorModel.from_factors([2], []))
    bridges = [((0, 74), potts(2, 0.5)), ((74, 4), potts(2, 0.5))]
    model = FactorModel.from_factors([2] * 75, [*union.log_factors(), *bridges], log=True)
    beliefs = infer(model, evidence={74: 1})
    assert beliefs.diagnostics["variables_by_method"]["exact"] == 5
    expected = enumerate_model(make_clique(4, 3.0, bias=1.5))
    assert_allclose(beliefs.marginals.flat[:8], expected.flat, atol=1e-12)
    assert beliefs.marginals[74].tolist() == [0, 1]


def test_auto_many_small_components_are_solved_in_one_call(monkeypatch):
    model = concatenate_models(*[make_clique(3, 2.0, bias=1.0)] * 300, make_clique(70, 0.002))
    calls, solve = [], backend.infer_by_elimination
    monkeypatch.setattr(
        backend, "infer_by_elimination", lambda item: calls.append(item) or solve(item)
    )
    assert infer(model).diagnostics["variables_by_method"]["exact"] == 900
    assert len(calls) == 1


def test_auto_components_that_fit_memory_separately_are_exact():
    component = make_clique(14, 0.3, bias=0.5)
    memory_limit = 1.2 * infer(component, "exact").diagnostics["memory"]
    beliefs = infer(concatenate_models(*[component] * 6), memory_limit=memory_limit)
    assert (beliefs.method, beliefs.log_z_kind) == ("exact", "exact")
    assert beliefs.diagnostics["variables_by_method"] == {"exact": 84}
    assert beliefs.log_z == pytest.approx(6 * enumerate_model(component).log_z)


def test_auto_many_intractable_components_are_batched(monkeypatch):
    monkeypatch.setattr(analysis, "MAX_GROUP_COUNT", 2)
    calls, approximate = [], backend.approximate_beliefs
    monkeypatch.setattr(
        backend, "approximate_beliefs", lambda item: calls.append(item) or approximate(item)
    )
    component = make_clique(8, 0.05, bias=1.0)
    beliefs = infer(concatenate_models(*[component] * 6), memory_limit=1000)
    assert [call.model.n_variables for call in calls] == [24, 24]
    assert_allclose(beliefs.marginals.flat, np.tile(enumerate_model(component).flat, 6), atol=0.01)


@ignore_convergence
@pytest.mark.parametrize("has_unsupported_state", [False, True])
def test_auto_bimodal_model_returns_samples(has_unsupported_state):
    edges = np.transpose(np.triu_indices(8, 1))
    table = np.pad(potts(2, 0.7), (0, int(has_unsupported_state)), constant_values=-np.inf)
    log_unary = np.zeros((8, len(table)))
    log_unary[0, 0] = 0.2
    model = FactorModel.from_pairwise(log_unary, edges, table, log=True)
    expected, beliefs = enumerate_model(model), infer(model, memory_limit=1000)
    assert np.abs(infer(model, "bp").marginals.flat - expected.flat).max() > 0.3
    assert beliefs.method == "tempering"
    assert_allclose(beliefs.marginals.flat, expected.flat, atol=0.05)


@ignore_convergence
@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_auto_large_error_is_never_converged(monkeypatch, is_sampled, has_zeros):
    monkeypatch.setattr(portfolio, "DEFAULT_SECONDS", 0.01)
    if not is_sampled:
        monkeypatch.setattr(portfolio, "MAX_ROUND_SECONDS", 0)
    model = make_clique(10, 2.0, bias=0.8)
    if has_zeros:
        implication = ((9, 10), np.array([[0, 0], [0.7, -np.inf]]))
        model = FactorModel.from_factors([2] * 11, [*model.log_factors(), implication], log=True)
    expected = enumerate_model(model).flat
    results = [infer(model, memory_limit=1000, seed=seed) for seed in range(6)]
    errors = np.array([np.abs(result.marginals.flat - expected).max() for result in results])
    assert (errors[[result.converged for result in results]] < 0.2).all()
    assert is_sampled or errors.min() > 0.2


def test_auto_unverified_result_warns_with_reason(monkeypatch):
    monkeypatch.setattr(portfolio, "MAX_ROUND_SECONDS", 0)
    with pytest.warns(ConvergenceWarning, match="BP from another start differs by"):
        infer(make_clique(10, 2.0, bias=0.8), memory_limit=1000)


def test_auto_accurate_messages_without_estimators_are_converged(monkeypatch, grid):
    monkeypatch.setattr(portfolio, "MAX_ROUND_SECONDS", 0)
    beliefs = infer(grid[0], memory_limit=1000)
    assert (beliefs.method, beliefs.converged) == ("bp", True)
    assert_allclose(beliefs.marginals.flat, grid[1].marginals.flat, atol=0.03)


@ignore_convergence
def test_auto_warm_start_reaches_submodels(monkeypatch):
    monkeypatch.setattr(portfolio, "MAX_ROUND_SECONDS", 0)
    model = concatenate_models(make_clique(2, 1.0), make_clique(10, 2.0, bias=0.1))
    cold_result = infer(model, memory_limit=3000)
    other_mode = infer(model, "exact", evidence={2: 0})
    warm_result = infer(
        model, memory_limit=3000, warm_start=dataclasses.replace(other_mode, state=None)
    )
    assert cold_result.marginals[5][1] > 0.9 > 0.1 > warm_result.marginals[5][1]


@ignore_convergence
@pytest.mark.parametrize("penalty", [1e7, 1e18])
def test_auto_huge_penalty_matches_hard_zero(penalty):
    edges = np.transpose(np.triu_indices(6, 1))
    actual, expected = (
        infer(
            FactorModel.from_pairwise([[0, 1]] * 6, edges, [[0, 0], [0, -cost]], log=True),
            memory_limit=1000,
        )
        for cost in (penalty, np.inf)
    )
    assert actual.log_z == pytest.approx(expected.log_z, abs=1e-3)


def test_auto_small_high_cost_component_gets_time_for_order_search():
    model = concatenate_models(make_clique(12, 0.1), make_spin_glass(0, 20, 30))
    model_analysis = analysis.ModelAnalysis(
        model, Options(memory_limit=1000), Budget(Deadline(None))
    )
    _, parts = model_analysis.solve_components(lambda part: part.budget.scale, None)
    scales = [scale for _, scale in parts]
    assert sum(scales) == pytest.approx(1)
    assert 0.25 < scales[0] < scales[1]
