import numpy as np
import pytest
from structured_cases import FACTOR_TYPES, compute_log_joint, make_model_pair, make_tree_pair

from semx.factors import (
    CardinalityFactor,
    FactorModel,
    ImpossibleEvidenceError,
    NoisyOrFactor,
    ParityFactor,
)
from semx.inference import ConvergenceWarning, infer_map


@pytest.mark.parametrize("factor_type", FACTOR_TYPES)
def test_max_product_forest_equals_enumeration(factor_type):
    for seed, scale in enumerate([0, 0.2, 1, 3, 1e5] * 3):
        model, dense = make_tree_pair(factor_type, seed, scale)
        log_joint = compute_log_joint(dense)
        if log_joint.max() == -np.inf:
            with pytest.raises(ImpossibleEvidenceError):
                infer_map(model, "max-product")
            continue
        result = infer_map(model, "max-product")
        assert result.optimal
        assert log_joint[tuple(result.assignment)] == pytest.approx(log_joint.max(), abs=1e-9)
        if scale:
            for variable, offset in enumerate(model.state_offsets[:-1]):
                expected = (
                    np.moveaxis(log_joint, variable, 0)
                    .reshape(log_joint.shape[variable], -1)
                    .max(axis=1)
                )
                actual = result.state.log_beliefs[offset : offset + len(expected)]
                np.testing.assert_allclose(
                    actual - actual.max(), expected - expected.max(), atol=1e-8
                )


@pytest.mark.parametrize("factor_type", FACTOR_TYPES)
def test_max_product_with_cycles_bounds_optimum(factor_type):
    for seed, max_iter in enumerate([1, 2, 5, 50]):
        model, dense = make_model_pair([factor_type, "noisy-or", "or"], 5, seed, edge_count=seed)
        result = infer_map(model, "max-product", max_iter=max_iter, tol=0)
        assert result.log_value == pytest.approx(dense.log_value(result.assignment))
        assert compute_log_joint(dense).max() - 1e-9 <= result.bound < np.inf


def test_max_product_infeasible_decisions_are_returned():
    checks = [(np.array([[0, 1], [1, 2], [2, 0]]), ParityFactor(odd=True))]
    model = FactorModel.from_factors([2] * 3, checks, unary=[[1, 2], [1, 3], [4, 1]])
    with pytest.warns(ConvergenceWarning, match="feasible"):
        result = infer_map(model, "max-product", max_iter=20)
    assert not result.feasible
    assert result.assignment.shape == (3,)


def test_max_product_large_cardinality_selects_top_variables():
    scores = np.random.default_rng(0).normal(size=5000)
    factors = [(range(5000), CardinalityFactor(min_count=40, max_count=40))]
    model = FactorModel.from_factors([2] * 5000, factors, True, unary=np.outer(scores, [0, 1]))
    result = infer_map(model, "max-product")
    assert result.optimal
    assert set(np.flatnonzero(result.assignment)) == set(np.argsort(scores)[-40:])


def test_max_product_noisy_or_subset_sum_claims_no_bound():
    weights = np.random.default_rng(0).uniform(0.01, 0.05, 40)
    factors = [(range(41), NoisyOrFactor(-np.expm1(-weights)))]
    unary = np.outer(np.append(-2 * weights, 0), [0, 1])
    model = FactorModel.from_factors([2] * 41, factors, True, unary=unary).condition({40: 1})
    result = infer_map(model, "max-product", max_iter=2, tol=0)
    assert result.bound == np.inf
