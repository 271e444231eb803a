from unittest import mock

import numpy as np
import pytest
from enumeration import (
    enumerate_model,
    make_grid_edges,
    make_random_model,
    make_random_pairwise_model,
    make_random_tree,
)
from reference_message_passing import ReferenceMessagePassing

from semx.factors import FactorModel, ImpossibleEvidenceError
from semx.inference import Options, infer_map
from semx.inference.graph.structure import get_structure
from semx.inference.message_passing import max_engines, repair
from semx.inference.message_passing.max_product import MaxProduct

METHODS = ["max-product", "trws"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [0, 1, 3000])
def test_infer_map_tree_returns_certified_optimum(method, scale):
    for seed in range(10):
        model = make_random_tree(
            seed, cardinality_range=(1, 5), max_arity=3, scale=scale, zero_fraction=0.3
        )
        result = infer_map(model, method)
        assert result.optimal
        assert result.log_value == pytest.approx(enumerate_model(model).best_log_value)


@pytest.mark.parametrize("method", METHODS)
def test_infer_map_tied_optima_decodes_consistent_assignment(method):
    model = FactorModel.from_pairwise(np.ones((4, 2)), [(0, 1), (3, 2), (1, 2)], 1 - np.eye(2))
    assert infer_map(model, method).log_value == 0


@pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")
@pytest.mark.parametrize("method", METHODS)
def test_infer_map_value_and_bound_enclose_optimum(method):
    optimum_count = certified_count = 0
    for seed in range(60):
        model = (make_random_pairwise_model if seed % 2 else make_random_model)(
            seed, scale=2, zero_fraction=0.05 * (seed % 3)
        )
        result, optimum = infer_map(model, method), enumerate_model(model).best_log_value
        assert result.log_value == model.log_value(result.assignment)
        assert result.log_value - 1e-9 <= optimum <= result.bound + 1e-9 < np.inf
        optimum_count += result.log_value > optimum - 1e-9
        certified_count += result.optimal
    assert optimum_count >= 50
    assert certified_count >= (40 if method == "trws" else 1)


def test_trws_attractive_grid_is_certified_and_warm_starts():
    unary = np.random.default_rng(0).normal(size=(400, 2))
    model = FactorModel.from_pairwise(unary, make_grid_edges(20, 20), np.eye(2), log=True)
    result = infer_map(model, "trws", trace=True)
    assert result.optimal
    assert result.trace.objective[0] > result.trace.objective[-1] + 0.1
    assert infer_map(model, "trws", warm_start=result).iterations < result.iterations


def test_trws_frustrated_cycle_is_not_certified():
    model = FactorModel.from_pairwise(np.zeros((3, 2)), [(0, 1), (1, 2), (0, 2)], -np.eye(2), True)
    result = infer_map(model, "trws")
    assert (result.log_value, result.bound, result.optimal, result.converged) == (
        -1,
        0,
        False,
        True,
    )


def test_max_product_beliefs_match_reference():
    model = make_random_pairwise_model(0, cardinality_range=(1, 9))
    reference = ReferenceMessagePassing(model, maximize=True)
    for _ in range(3):
        reference.iterate_sequential(get_structure(model).graph.order, 0.5)
    state = infer_map(model, "max-product", max_iter=3, tol=0).state
    for variable in range(model.n_variables):
        actual, expected = state.get_log_belief(variable), reference.compute_belief(variable)
        np.testing.assert_allclose(actual - actual.max(), expected - expected.max(), atol=1e-10)


@pytest.mark.parametrize("method", METHODS)
def test_infer_map_impossible_evidence_raises(method):
    model = FactorModel.from_pairwise(np.ones((3, 2)), [(0, 1), (1, 2)], np.eye(2))
    with pytest.raises(ImpossibleEvidenceError):
        infer_map(model, method, evidence={0: 0, 2: 1})


@pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")
@pytest.mark.parametrize("method", METHODS)
def test_infer_map_hard_zeros_returns_feasible_local_optimum(method):
    for seed in range(10):
        model = make_random_pairwise_model(seed, 14, (4, 4), density=0.5, zero_fraction=0.25)
        result = infer_map(model, method, max_iter=30)
        assert result.log_value > -np.inf
        for variable, state in np.ndindex(14, 4):
            neighbor = np.where(np.arange(14) == variable, state, result.assignment)
            assert model.log_value(neighbor) <= result.log_value + 1e-9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_binary_engine_matches_general_engine(monkeypatch, method, seed):
    model = make_random_pairwise_model(seed, 12, (2, 2), density=0.5).condition({seed: seed % 2})
    options = {"max_iter": 6, "tol": 0, "trace": True}
    binary = infer_map(model, method, **options)
    resumed_binary = infer_map(model, method, warm_start=binary, **options)
    monkeypatch.setattr(max_engines, "is_binary", lambda _: False)
    general = infer_map(model, method, **options)
    resumed_general = infer_map(model, method, warm_start=binary, **options)
    assert type(binary.state) is not type(general.state)
    for actual, expected in (binary, general), (resumed_binary, resumed_general):
        assert actual.assignment.tolist() == expected.assignment.tolist()
        assert actual.bound == pytest.approx(expected.bound)
        np.testing.assert_allclose(actual.trace.objective, expected.trace.objective)


@pytest.mark.parametrize("schedule", ["parallel", "residual"])
def test_max_product_other_schedule_on_tree_converges_to_optimum(schedule):
    model = make_random_tree(1, cardinality_range=(2, 5), max_arity=3, zero_fraction=0.2)
    joint, result = (
        enumerate_model(model).log_joint,
        infer_map(model, "max-product", schedule=schedule),
    )
    actual = result.state.get_log_belief(0)
    expected = joint.reshape(len(actual), -1).max(axis=1)
    assert result.optimal
    np.testing.assert_allclose(actual - actual.max(), expected - expected.max(), atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_infer_map_higher_order_factors_returns_local_optimum(method):
    for seed in range(10):
        model = make_random_model(seed, cardinality_range=(2, 3), max_arity=4, scale=2)
        result, joint = (
            infer_map(model, method, max_iter=3, tol=0),
            enumerate_model(model).log_joint,
        )
        for variable in range(model.n_variables):
            index = [*result.assignment]
            index[variable] = slice(None)
            assert joint[tuple(index)].max() <= result.log_value + 1e-9


def test_max_product_infeasible_parity_checks_returns_decisions_after_few_attempts(monkeypatch):
    rng, parity = np.random.default_rng(0), np.indices((2, 2, 2)).sum(axis=0) % 2
    even, odd = np.where(parity, -np.inf, 0), np.where(parity, 0, -np.inf)
    # Each variable is in two checks, so an odd number of odd checks has no solution.
    slots = np.concatenate([rng.permutation(3000), rng.permutation(3000)]).reshape(-1, 3)
    factors = [(scope, even if index else odd) for index, scope in enumerate(slots)]
    factors += [((variable,), rng.normal(size=2)) for variable in range(3000)]
    model = FactorModel.from_factors([2] * 3000, factors, log=True)
    attempt_spy = mock.Mock(wraps=repair.assign_with_propagation)
    monkeypatch.setattr(repair, "assign_with_propagation", attempt_spy)
    result = MaxProduct().infer_map(model, Options(max_iter=20))
    assert result.log_value == -np.inf
    expected = result.state.get_log_beliefs().reshape(-1, 2).argmax(axis=1)
    assert result.assignment.tolist() == expected.tolist()
    assert 1 <= attempt_spy.call_count <= 4
