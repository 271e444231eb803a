import pickle

import numpy as np
import pytest
from scipy.special import expit, gammaln, logsumexp
from structured_cases import FACTOR_TYPES, compute_log_joint, make_model_pair, make_tree_pair

from semx.factors import (
    AndFactor,
    CardinalityFactor,
    FactorModel,
    ImpossibleEvidenceError,
    NoisyOrFactor,
    OrFactor,
    ParityFactor,
)
from semx.inference import infer


def build_binary_model(log_odds, factors):
    unary = np.minimum(np.multiply.outer(log_odds, [-1.0, 1.0]), 0)
    return FactorModel.from_factors([2] * len(log_odds), factors, log=True, unary=unary)


@pytest.mark.parametrize("factor_type", FACTOR_TYPES)
def test_bp_forest_equals_enumeration(factor_type):
    for seed, scale in enumerate([1, 5, 30, 400, 1e5] * 3):
        model, dense = make_tree_pair(factor_type, seed, scale)
        log_joint = compute_log_joint(dense)
        if log_joint.max() == -np.inf:
            with pytest.raises(ImpossibleEvidenceError):
                infer(model, "bp")
            continue
        beliefs, log_z = infer(model, "bp"), logsumexp(log_joint)
        assert beliefs.log_z_kind == "exact"
        assert beliefs.log_z == pytest.approx(log_z, abs=1e-9, rel=1e-12)
        joint, axes = np.exp(log_joint - log_z), range(model.n_variables)
        for variable in axes:
            expected = np.einsum(joint, axes, [variable])
            np.testing.assert_allclose(
                beliefs.marginals[variable], expected, rtol=1e-7, atol=1e-280
            )
        for factor in range(model.n_factors):
            expected = np.einsum(joint, axes, model.scope(factor).tolist())
            np.testing.assert_allclose(beliefs.factor_belief(factor), expected, atol=1e-8)


@pytest.mark.parametrize("factor_type", FACTOR_TYPES)
@pytest.mark.parametrize(
    "options", [{}, {"schedule": "parallel", "damping": 0.3}, {"schedule": "residual"}]
)
def test_bp_with_cycles_equals_dense_fixed_point(factor_type, options):
    model, dense = make_model_pair([factor_type, "noisy-or", "default"], 5, seed=3)
    expected, beliefs = infer(dense, "bp", tol=1e-13), infer(model, "bp", tol=1e-13, **options)
    assert beliefs.log_z_kind == "estimate"
    assert beliefs.log_z == pytest.approx(expected.log_z, abs=1e-8)
    np.testing.assert_allclose(beliefs.marginals.flat, expected.marginals.flat, atol=1e-8)
    copy = pickle.loads(pickle.dumps(beliefs))
    np.testing.assert_allclose(
        copy.compute_factor_beliefs(), expected.compute_factor_beliefs(), atol=1e-8
    )


def test_bp_warm_start_resumes_messages():
    model, _ = make_model_pair(["or", "cardinality", "sparse"], 5, seed=1)
    first = infer(model, "bp", tol=1e-12)
    assert first.iterations > 5
    assert infer(model, "bp", warm_start=first).iterations == 1
    other = infer(model, "bp", warm_start=infer(model, "exact"), tol=1e-12)
    np.testing.assert_allclose(other.marginals.flat, first.marginals.flat, atol=1e-8)


def test_bp_long_parity_chain_is_exact_in_one_iteration():
    scopes = np.random.default_rng(0).permutation(2 * np.arange(2000)[:, None] + np.arange(3))
    model = FactorModel.from_factors([2] * 4001, [(scopes, ParityFactor())])
    beliefs = infer(model, "bp", evidence={0: 1} | dict.fromkeys(range(1, 4001, 2), 0))
    assert beliefs.iterations == 1
    assert beliefs.log_z == pytest.approx(0, abs=1e-9)
    np.testing.assert_array_equal(beliefs.marginals[4000], [0, 1])


def test_bp_large_parity_with_extreme_log_odds_finds_weakest_bits():
    log_odds = -2000.0 - np.arange(5000) * 10
    log_odds[:2] = -1000, -1001
    beliefs = infer(build_binary_model(log_odds, [(range(5000), ParityFactor(odd=True))]), "bp")
    np.testing.assert_allclose(np.asarray(beliefs.marginals)[:3, 1], [expit(1), expit(-1), 0])
    assert beliefs.log_z == pytest.approx(np.logaddexp(-1000, -1001))


@pytest.mark.parametrize(
    ("factor", "sign"), [(OrFactor(), 1), (AndFactor(), -1), (NoisyOrFactor(0.25), 1)]
)
def test_bp_large_gate_with_improbable_inputs_shares_the_cause(factor, sign):
    model = build_binary_model(
        sign * np.append(np.full(4000, -900.0), np.inf), [(range(4001), factor)]
    )
    marginals = np.asarray(infer(model, "bp").marginals)
    np.testing.assert_allclose(marginals[:-1, int(sign > 0)], 1 / 4000)


@pytest.mark.parametrize("count", [1, 1500, 2990])
def test_bp_large_cardinality_in_far_tail_matches_binomial(count):
    factor = CardinalityFactor(min_count=count, max_count=count)
    beliefs = infer(build_binary_model(np.full(3000, -5.0), [(range(3000), factor)]), "bp")
    np.testing.assert_allclose(np.asarray(beliefs.marginals)[:, 1], count / 3000, rtol=1e-9)
    expected = gammaln(3001) - gammaln(count + 1) - gammaln(3001 - count) - 5 * count
    assert beliefs.log_z == pytest.approx(expected, rel=1e-10)


def test_bp_cardinality_with_two_modes_weighs_both():
    log_potentials = np.full(601, -1e4)
    log_potentials[[0, 600]] = 0, 1800 + np.log(3)
    factor = CardinalityFactor(log_potentials=log_potentials)
    beliefs = infer(build_binary_model(np.full(600, -3.0), [(range(600), factor)]), "bp")
    np.testing.assert_allclose(np.asarray(beliefs.marginals)[:, 1], 0.75)


def test_bp_diverging_messages_stay_finite():
    checks = [(np.array([[0, 1], [1, 2], [2, 0], [0, 3], [1, 3], [2, 3]]), ParityFactor())]
    beliefs = infer(
        build_binary_model(np.array([1, -0.5, 1, 1]), checks), "bp", max_iter=1500, tol=0
    )
    np.testing.assert_array_equal(np.asarray(beliefs.marginals)[:, 1], 1)
    assert beliefs.log_z == pytest.approx(-0.5)
