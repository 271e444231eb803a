"""Checks which steps run after the deadline. No test here measures time."""

import itertools
from unittest import mock

import numpy as np
import pytest
from enumeration import (
    enumerate_model,
    make_random_model,
    make_random_pairwise_model,
    make_spin_glass,
)
from reference_message_passing import solve_trw_problem

from semx.factors import FactorModel, InvalidOptionError
from semx.inference import infer, infer_map
from semx.inference.message_passing import (
    dual_descent,
    max_engines,
    newton,
    weight_optimization,
    weight_selection,
)
from semx.inference.message_passing.edge_weights import spanning_forests, validation

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")


@pytest.fixture
def expired_setup(monkeypatch):
    """Leave no time for the edge weights, and use no weights that other tests cached."""
    monkeypatch.setattr(weight_selection, "MIN_SETUP_SECONDS", 0)
    monkeypatch.setattr(weight_selection, "SETUP_TIME_FRACTION", 0)
    monkeypatch.setattr("semx.inference.graph.structure.MAX_HASHED_SCOPE_SIZE", 0)


def create_spy(monkeypatch, target, name):
    spy = mock.create_autospec(getattr(target, name), side_effect=getattr(target, name))
    monkeypatch.setattr(target, name, spy)
    return spy


def make_complete_graph(n_variables):
    edges = np.column_stack(np.triu_indices(n_variables, 1))
    return FactorModel.from_pairwise(np.ones((n_variables, 2)), edges, 1 + np.eye(2) / n_variables)


@pytest.mark.usefixtures("expired_setup")
@pytest.mark.parametrize("name", ["auto", "forests", "resistance", "optimised"])
def test_named_weights_after_deadline_use_degrees(monkeypatch, name):
    forest_spy = create_spy(monkeypatch, spanning_forests, "build_spanning_forest")
    step_spy = create_spy(monkeypatch, weight_optimization, "DualDescent")
    model = make_complete_graph(12)
    beliefs = infer(model, "ctrw", edge_weights=name, time_limit=0)
    np.testing.assert_allclose(beliefs.diagnostics["edge_weights"], 2 / 12)
    assert beliefs.log_z >= enumerate_model(model).log_z
    assert (forest_spy.call_count, step_spy.call_count) == (name == "forests", 0)


@pytest.mark.usefixtures("expired_setup")
@pytest.mark.parametrize("accelerate", [True, False])
def test_degree_weights_yield_valid_bound(accelerate):
    models = [make_random_pairwise_model(seed, scale=2, density=0.8) for seed in range(10)]
    models += [
        make_random_model(seed, cardinality_range=(2, 3), max_arity=4, scale=2)
        for seed in range(10)
    ]
    for model in models:
        beliefs = infer(model, "ctrw", time_limit=1000, accelerate=accelerate)
        assert beliefs.converged
        assert beliefs.log_z >= enumerate_model(model).log_z - 1e-9
    beliefs = infer(models[0], "ctrw", time_limit=1000, accelerate=accelerate)
    expected, _ = solve_trw_problem(models[0], beliefs.diagnostics["edge_weights"])
    assert beliefs.log_z == pytest.approx(expected, abs=1e-4)


def test_degree_weights_after_deadline_are_not_cached(monkeypatch):
    model = make_spin_glass(0, 25, 25, coupling=0.2)
    monkeypatch.setattr(weight_selection, "MIN_SETUP_SECONDS", 0)
    assert infer(model, "trbp", time_limit=0).diagnostics["edge_weights"].sum() < 600
    assert infer(model, "trbp").diagnostics["edge_weights"].sum() == pytest.approx(624)


def test_auto_weights_dense_graph_build_no_forest(monkeypatch):
    forest_spy = create_spy(monkeypatch, spanning_forests, "build_spanning_forest")
    beliefs = infer(make_complete_graph(402), "trbp", max_iter=1)
    np.testing.assert_allclose(beliefs.diagnostics["edge_weights"], 2 / 402)
    forest_spy.assert_not_called()


def test_custom_weights_after_deadline_are_not_verified(monkeypatch):
    edges = [*itertools.combinations(range(3), 2), (0, 3), (1, 3)]
    model = FactorModel.from_pairwise(np.ones((4, 2)), edges, 1 + np.eye(2))
    options = {"edge_weights": [0.1, 0.9, 0.9, 0.5, 0.5]}
    flow_spy = create_spy(monkeypatch, validation, "maximum_flow")
    monkeypatch.setattr(weight_selection, "MIN_SETUP_SECONDS", 0)
    with pytest.raises(InvalidOptionError, match="time_limit"):
        infer(model, "ctrw", time_limit=0, **options)
    flow_spy.assert_not_called()
    assert infer(model, "trbp", **options).log_z_kind == "upper bound"


@pytest.mark.parametrize(
    ("target", "constant", "value"),
    [(newton, "FLOPS_PER_SECOND", 1e-3), (dual_descent, "SECONDS_PER_ENTRY", 1e3)],
)
def test_ctrw_skips_factorization_that_would_overrun(monkeypatch, target, constant, value):
    model, factorization_spy = (
        make_spin_glass(0, 4, 4, coupling=6),
        mock.Mock(wraps=newton.linalg.splu),
    )
    monkeypatch.setattr(newton.linalg, "splu", factorization_spy)
    monkeypatch.setattr(target, constant, value)
    limited_beliefs = infer(model, "ctrw", time_limit=1000, max_iter=300)
    factorization_spy.assert_not_called()
    assert limited_beliefs.log_z >= infer(model, "ctrw").log_z - 1e-6
    factorization_spy.assert_called()


@pytest.mark.parametrize("method", ["max-product", "trws"])
def test_infer_map_after_deadline_runs_each_step_once(monkeypatch, method):
    batch_spy = create_spy(monkeypatch, max_engines.MaxEngine, "run_batch")
    icm_spy = create_spy(monkeypatch, max_engines.MaxEngine, "refine_rows")
    model = make_random_pairwise_model(0, 9, (3, 3), density=1)
    result = infer_map(model, method, time_limit=0)
    assert np.inf > result.bound >= enumerate_model(model).best_log_value
    assert result.iterations == 1
    # Max-product also runs one iteration of TRW-S for its bound.
    expected_counts = [1] if method == "trws" else [1, 1]
    assert [call.args[1] for call in batch_spy.call_args_list] == expected_counts
    assert [call.args[-1] for call in icm_spy.call_args_list] == expected_counts
