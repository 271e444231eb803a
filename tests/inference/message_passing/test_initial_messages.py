import dataclasses

import numpy as np
import pytest
from enumeration import (
    enumerate_model,
    make_random_model,
    make_random_pairwise_model,
    make_random_tree,
)

from semx.factors import FactorModel
from semx.inference import infer, infer_map

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")

ONE_ITERATION = {"max_iter": 1, "tol": 0}


def compute_distance(first, second):
    return np.abs(first.marginals.flat - second.marginals.flat).max()


@pytest.mark.parametrize("method", ["bp", "trbp", "ctrw"])
@pytest.mark.parametrize("schedule", ["sequential", "parallel", "residual"])
@pytest.mark.parametrize("states", [2, 3])
def test_warm_start_from_marginals_of_fixed_point_recovers_it(method, schedule, states):
    model = make_random_pairwise_model(
        0, cardinality_range=(states, states), density=0.9, scale=0.7
    )
    fixed_point = infer(model, method)
    warm_start = dataclasses.replace(fixed_point, state=None)
    cold_result = infer(model, method, schedule=schedule, **ONE_ITERATION)
    warm_result = infer(model, method, schedule=schedule, warm_start=warm_start, **ONE_ITERATION)
    assert compute_distance(warm_result, fixed_point) < 0.2 * compute_distance(
        cold_result, fixed_point
    )


@pytest.mark.parametrize("source", ["exact", "mean-field", "gibbs", "bp", "ctrw", "trws"])
@pytest.mark.parametrize(
    "model",
    [
        make_random_pairwise_model(1, cardinality_range=(2, 2)),
        make_random_model(4, zero_fraction=0.1),
    ],
)
def test_warm_start_from_any_method_changes_start_but_not_optimum(source, model):
    warm_start = (infer_map if source == "trws" else infer)(model, source)
    cold_result = infer(model, "trbp", schedule="parallel", **ONE_ITERATION)
    warm_result = infer(model, "trbp", schedule="parallel", warm_start=warm_start, **ONE_ITERATION)
    assert compute_distance(warm_result, cold_result) > 1e-3
    converged = infer(model, "trbp", warm_start=warm_start)
    assert compute_distance(converged, infer(model, "trbp")) < 1e-5


@pytest.mark.parametrize("state", [0, 1])
def test_bp_warm_start_from_assignment_selects_its_mode(state):
    edges = [(i, j) for i in range(5) for j in range(i)]
    model = FactorModel.from_pairwise(np.zeros((5, 2)), edges, 3 * np.eye(2), log=True)
    warm_start = infer_map(model, "exact", evidence={0: state})
    assert np.asarray(infer(model, "bp", warm_start=warm_start).marginals)[:, state].min() > 0.99


def test_binary_engine_resumes_messages_of_general_engine():
    model = make_random_pairwise_model(0, cardinality_range=(2, 2), density=0.9)
    warm_start = infer(model, "bp", schedule="residual", tol=1e-11)
    resumed = infer(model, "bp", warm_start=warm_start, **ONE_ITERATION)
    assert type(resumed.state) is not type(warm_start.state)
    assert compute_distance(resumed, warm_start) < 1e-9


@pytest.mark.parametrize("method", ["max-product", "trws"])
def test_infer_map_warm_start_is_never_worse(method):
    improved_count = 0
    for seed in range(10):
        model = make_random_pairwise_model(seed, 8, (3, 3), density=1)
        optimum = infer_map(model, "exact")
        warm_result = infer_map(model, method, warm_start=optimum, **ONE_ITERATION)
        assert warm_result.log_value == pytest.approx(optimum.log_value)
        assert warm_result.bound >= optimum.log_value - 1e-9
        improved_count += (
            warm_result.log_value > infer_map(model, method, **ONE_ITERATION).log_value
        )
    assert improved_count > 0


def test_bp_warm_start_with_other_zeros_in_higher_order_factor_is_exact():
    warm_start = infer(make_random_tree(3, max_arity=4, zero_fraction=0.5), "bp")
    model = make_random_tree(3, max_arity=4)
    assert warm_start.state.pairwise.supports
    beliefs = infer(model, "bp", warm_start=warm_start)
    np.testing.assert_allclose(beliefs.marginals.flat, enumerate_model(model).flat, atol=1e-9)


def test_warm_start_from_other_graph_matches_cold_start():
    unary, table = np.ones((3, 3)), np.eye(3) + 1
    warm_start = infer(FactorModel.from_pairwise(unary, [(0, 1), (1, 2)], table), "bp")
    model = FactorModel.from_pairwise(unary, [(0, 2), (2, 1)], table)
    assert infer(model, "bp", warm_start=warm_start).log_z == pytest.approx(
        infer(model, "bp").log_z
    )


@pytest.mark.parametrize("scale", [1, 3000])
def test_bp_warm_start_continues_run_in_either_domain(scale):
    model = make_random_pairwise_model(0, cardinality_range=(3, 4), density=0.9, scale=scale)
    warm_start = infer(model, "bp", **ONE_ITERATION)
    assert warm_start.state.is_in_linear_range == (scale == 1)
    resumed = infer(model, "bp", warm_start=warm_start, **ONE_ITERATION)
    assert compute_distance(resumed, infer(model, "bp", max_iter=2, tol=0)) < 1e-9
