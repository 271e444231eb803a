import pickle

import numpy as np
import pytest
from enumeration import (
    enumerate_model,
    make_grid_edges,
    make_model_on_scopes,
    make_random_model,
    make_random_pairwise_model,
    make_random_tree,
    make_spin_glass,
)
from reference_message_passing import ReferenceMessagePassing, solve_trw_problem

from semx.factors import FactorModel, ImpossibleEvidenceError, InvalidOptionError
from semx.inference import ConvergenceWarning, infer
from semx.inference.graph.structure import get_structure

METHODS = ["bp", "trbp", "ctrw"]
SCHEDULES = ["sequential", "parallel", "residual"]


def assert_exact(model, beliefs, atol=1e-8):
    ground_truth = enumerate_model(model)
    np.testing.assert_allclose(beliefs.marginals.flat, ground_truth.flat, atol=atol)
    assert beliefs.log_z == pytest.approx(ground_truth.log_z, abs=10 * atol)
    for factor in range(model.n_factors):
        expected = ground_truth.compute_joint(model.scope(factor))
        np.testing.assert_allclose(beliefs.factor_belief(factor), expected, atol=atol)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [1, 100, 5000])
@pytest.mark.parametrize(
    ("states", "arity", "zeros"),
    [((2, 2), 2, 0), ((1, 6), 2, 0), ((1, 6), 2, 0.5), ((1, 4), 4, 0.4)],
)
def test_infer_tree_is_exact_after_one_iteration(method, scale, states, arity, zeros):
    for seed in range(6):
        model = make_random_tree(seed, 6, states, arity, scale, zeros)
        beliefs = infer(model, method)
        assert (beliefs.converged, beliefs.iterations) == (True, 1)
        assert beliefs.log_z_kind == ("exact" if method == "bp" else "upper bound")
        assert_exact(model, beliefs)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("damping", [0, 0.6])
@pytest.mark.parametrize("scale", [1, 1000])
def test_bp_tree_is_exact_for_every_schedule(schedule, damping, scale):
    for seed in range(6):
        model = make_random_tree(seed, max_arity=3, scale=scale, zero_fraction=0.2)
        assert_exact(model, infer(model, "bp", schedule=schedule, damping=damping), atol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("schedule", ["sequential", "parallel"])
@pytest.mark.parametrize("damping", [0, 0.3])
@pytest.mark.parametrize(
    ("states", "scale"), [((2, 2), 1), ((2, 2), 300), ((1, 9), 1), ((2, 9), 100), ((2, 9), 3000)]
)
def test_sum_product_fixed_iterations_match_reference(weighted, schedule, damping, states, scale):
    for seed in range(3):
        model = make_random_pairwise_model(seed, cardinality_range=states, scale=scale)
        weights = np.random.default_rng(seed).uniform(0.3, 0.9, model.n_factors)
        reference = ReferenceMessagePassing(model, weights if weighted else None)
        for _ in range(3):
            if schedule == "parallel":
                reference.iterate_parallel(damping)
            else:
                reference.iterate_sequential(get_structure(model).graph.order, damping)
        options = {"schedule": schedule, "damping": damping}
        options |= {"edge_weights": weights} if weighted else {}
        beliefs = infer(model, "trbp" if weighted else "bp", max_iter=3, tol=0, **options)
        assert beliefs.iterations == 3
        np.testing.assert_allclose(
            beliefs.marginals.flat, reference.compute_flat_marginals(), atol=1e-8
        )


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("seed", range(3))
def test_trbp_matches_convex_solver(seed, schedule):
    model = make_random_pairwise_model(seed, density=0.9, scale=0.7)
    beliefs = infer(model, "trbp", schedule=schedule)
    weights = beliefs.diagnostics["edge_weights"]
    assert weights[: -model.n_variables].max() < 0.7
    log_z, marginals = solve_trw_problem(model, weights)
    assert beliefs.log_z == pytest.approx(log_z, abs=1e-6)
    np.testing.assert_allclose(beliefs.marginals.flat, marginals, atol=1e-4)


@pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [1, 30, 3000])
def test_infer_random_models_returns_consistent_beliefs_and_bounds(method, scale):
    for seed in range(25):
        model = make_random_model(
            seed, factor_count=10, scale=scale, zero_fraction=0.3 * (seed % 2)
        )
        beliefs, ground_truth = infer(model, method), enumerate_model(model)
        np.testing.assert_allclose(np.asarray(beliefs.marginals).sum(axis=1), 1)
        assert np.isfinite(beliefs.log_z)
        if beliefs.log_z_kind == "upper bound":
            assert beliefs.log_z >= ground_truth.log_z - 1e-8
        if beliefs.log_z_kind == "exact":
            assert_exact(model, beliefs)
        for factor in range(model.n_factors if beliefs.converged else 0):
            joint = beliefs.factor_belief(factor)
            assert not joint[model.log_table(factor) == -np.inf].any()
            for axis, variable in enumerate(model.scope(factor)):
                marginal = np.einsum(joint, range(joint.ndim), [axis])
                np.testing.assert_allclose(marginal, beliefs.marginals[variable], atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_infer_duplicate_scopes_are_merged(method):
    scopes = [(0, 1), (1, 0), (0, 1), (1, 2, 3), (3, 1, 2), (), (4,), (4,)]
    model = make_model_on_scopes(
        scopes, [2, 3, 4, 2, 3, 2], np.random.default_rng(0), zero_fraction=0.1
    )
    assert_exact(model, infer(model, method))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sizes", [[], [2], [3, 1]])
def test_infer_without_edges_is_exact(method, sizes):
    beliefs = infer(FactorModel.from_factors(sizes, [((), 2.0)]), method)
    assert beliefs.log_z == pytest.approx(np.log(2 * np.prod(sizes)))
    assert beliefs.converged


@pytest.mark.parametrize("states", [2, 3])
def test_bp_evidence_returns_exact_zeros_and_log_probability(states):
    model = make_random_tree(1, cardinality_range=(states, states)).condition({0: 0, 3: 1})
    beliefs = infer(model, "bp")
    assert_exact(model, beliefs)
    assert (beliefs.marginals[0][1], beliefs.marginals[3][0]) == (0, 0)


def test_binary_engine_matches_general_engine():
    model = make_spin_glass(0, 5, 6).condition({7: 1}, {2: [1e-250, 1], 4: [1, 1e-250]})
    binary, general = infer(model, "bp", tol=1e-11), infer(model, "bp", schedule="residual")
    assert type(binary.state) is not type(general.state)
    np.testing.assert_allclose(binary.marginals.flat, general.marginals.flat, atol=1e-6)
    np.testing.assert_allclose(binary.factor_belief(9), general.factor_belief(9), atol=1e-6)
    assert binary.log_z == pytest.approx(general.log_z, abs=1e-8)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("factors", "expected_message"),
    [
        ([((0, 1), np.eye(2)), ((1, 2), np.eye(2)), ((0,), [1, 0]), ((2,), [0, 1])], "variable"),
        ([((1,), [1, 0]), ((1,), [0, 1])], "variable 1"),
        ([((0, 1), np.zeros((2, 2)))], "variable"),
        ([((0, 1), np.eye(2)), ((0, 1, 2), np.zeros((2, 2, 2)))], "factor 1"),
        ([((), 0.0)], "factor 0"),
    ],
)
def test_infer_infeasible_model_raises_with_cause(method, factors, expected_message):
    with pytest.raises(ImpossibleEvidenceError, match=expected_message):
        infer(FactorModel.from_factors([2, 2, 2], factors), method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("penalty", [-1e12, -1e30, -1e300])
def test_infer_huge_penalty_matches_hard_zero(method, penalty):
    model = make_random_pairwise_model(3, zero_fraction=0.2)
    factors = [(scope, np.maximum(table, penalty)) for scope, table in model.log_factors()]
    soft_model = FactorModel.from_factors(model.cardinalities, factors, log=True)
    expected = infer(model, method).marginals.flat
    np.testing.assert_allclose(infer(soft_model, method).marginals.flat, expected, atol=1e-9)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_bp_diverging_messages_stay_finite(schedule):
    edges = [(i, j) for i in range(5) for j in range(i)]
    model = FactorModel.from_pairwise([[2, 1, 1]] * 5, edges, np.eye(3))
    beliefs = infer(model, "bp", max_iter=3000, tol=0, schedule=schedule)
    np.testing.assert_allclose(beliefs.marginals, [[1, 0, 0]] * 5)
    assert beliefs.log_z == pytest.approx(5 * np.log(2), abs=1e-3)


def test_bp_oscillation_enables_damping():
    model = FactorModel.from_pairwise(
        [[0, 0.1]] * 9, make_grid_edges(3, 3), [[0, 2], [2, 0]], log=True
    )
    with pytest.warns(ConvergenceWarning):
        undamped = infer(model, "bp", schedule="parallel", damping=0)
    assert (undamped.converged, undamped.iterations) == (False, 1000)
    assert infer(model, "bp", schedule="parallel").converged


def test_trbp_unconverged_returns_estimate():
    with pytest.warns(ConvergenceWarning, match="trbp"):
        beliefs = infer(make_spin_glass(0, 4, 4, coupling=3), "trbp", max_iter=2)
    assert (beliefs.converged, beliefs.log_z_kind) == (False, "estimate")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("states", [2, 3])
def test_warm_start_resumes_iterations(method, states):
    model = make_random_pairwise_model(0, cardinality_range=(states, states), density=0.8)
    partial = pickle.loads(pickle.dumps(infer(model, method, max_iter=2, tol=0)))
    resumed = infer(model, method, max_iter=2, tol=0, warm_start=partial)
    uninterrupted = infer(model, method, max_iter=4, tol=0)
    np.testing.assert_allclose(resumed.marginals.flat, uninterrupted.marginals.flat, atol=1e-12)
    with pytest.raises(InvalidOptionError, match="warm_start"):
        infer(
            make_random_pairwise_model(1, cardinality_range=(states + 1, states + 1)),
            method,
            warm_start=partial,
        )


@pytest.mark.parametrize("states", [2, 3])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_warm_start_with_other_evidence_is_exact(states, schedule):
    model = make_random_tree(
        2, cardinality_range=(states, states), zero_fraction=0.1 * (states - 2)
    )
    previous = infer(model, "bp", evidence={1: 0})
    beliefs = infer(model, "bp", evidence={1: 1}, warm_start=previous, schedule=schedule)
    assert_exact(model.condition({1: 1}), beliefs, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_trace_has_row_per_iteration(method):
    model = make_random_pairwise_model(0)
    traced, untraced = infer(model, method, trace=True), infer(model, method)
    assert untraced.trace is None
    assert len(traced.trace.residual) == traced.iterations == untraced.iterations
    assert traced.trace.residual[0] > 1e-3 > 1e-7 > traced.trace.residual[-1]
    assert traced.trace.objective[-1] == pytest.approx(untraced.log_z)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("scale", [1e6, 1e9])
def test_infer_large_positive_potentials_returns_finite_result(method, schedule, scale):
    for seed in range(6):
        model = make_random_model(
            seed, cardinality_range=(2, 2 + seed % 2), max_arity=2 + seed % 2, scale=scale
        )
        model = FactorModel.from_factors(
            model.cardinalities, [(scope, abs(table)) for scope, table in model.log_factors()], True
        )
        beliefs = infer(model, method, schedule=schedule, max_iter=200, tol=0)
        np.testing.assert_allclose(np.asarray(beliefs.marginals).sum(axis=1), 1)
        assert np.isfinite(beliefs.log_z)
