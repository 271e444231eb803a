import numpy as np
import pytest
from bayesian_networks import compute_joint, make_random_network
from enumeration import enumerate_model, make_random_model, make_spin_glass

from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    IntractableError,
    InvalidOptionError,
    ParityFactor,
)
from semx.inference.assignments.top_assignments import find_top_assignments


def assert_top_assignments(results, log_joint, k):
    expected = np.sort(log_joint[log_joint > -np.inf])[::-1][:k]
    assert len({tuple(result.assignment) for result in results}) == len(expected)
    np.testing.assert_allclose([result.log_value for result in results], expected, atol=1e-8)
    np.testing.assert_allclose(
        [log_joint[*result.assignment] for result in results], expected, atol=1e-8
    )


@pytest.mark.parametrize("seed", range(12))
def test_top_assignments_random_model_match_enumeration(seed):
    model = make_random_model(
        seed, 9, 10, scale=[1, 1e3][seed % 2], zero_fraction=0.15 * (seed % 3)
    )
    for k in (1, 7, 300, 10**18):
        assert_top_assignments(find_top_assignments(model, k), enumerate_model(model).log_joint, k)


@pytest.mark.parametrize("coupling", [0, 1])
def test_top_assignments_with_ties_are_distinct(coupling):
    edges = [(index, (index + 1) % 10) for index in range(10)]
    model = FactorModel.from_pairwise(np.zeros((10, 2)), edges, coupling * np.eye(2), log=True)
    results = find_top_assignments(model, 200)
    assert_top_assignments(results, enumerate_model(model).log_joint, 200)
    assert sum(result.optimal for result in results) == (2 if coupling else 200)


def test_top_assignments_network_with_evidence_uses_state_names():
    network = make_random_network(0, cardinality_range=(2, 3))
    log_joint = np.log(compute_joint(network))
    log_joint[0] = log_joint[2:] = -np.inf
    assert_top_assignments(find_top_assignments(network, 9, evidence={"v0": "s1"}), log_joint, 9)


def test_top_assignments_structured_factor_omits_auxiliary_variables():
    model = FactorModel.from_factors([2] * 30, [(range(30), ParityFactor())])
    assignments = np.array([result.assignment for result in find_top_assignments(model, 50)])
    assert np.unique(assignments, axis=0).shape == (50, 30)
    assert (assignments.sum(axis=1) % 2 == 0).all()


def test_top_assignments_empty_model_returns_one_result():
    (result,) = find_top_assignments(FactorModel.from_factors([], []), 3)
    assert (len(result.assignment), result.log_value) == (0, 0)


def test_top_assignments_invalid_request_raises():
    model = FactorModel.from_factors([2, 2], [((0, 1), np.eye(2))])
    with pytest.raises(InvalidOptionError, match="k must be an integer of at least 1"):
        find_top_assignments(model, 0)
    with pytest.raises(ImpossibleEvidenceError):
        find_top_assignments(model, 1, evidence={0: 0, 1: 1})
    with pytest.raises(IntractableError, match="needs a junction tree"):
        find_top_assignments(make_spin_glass(0, 8, 8), 2, memory_limit=1000)
    with pytest.raises(IntractableError, match="lower k"):
        find_top_assignments(make_spin_glass(0, 2, 30), 10**9, memory_limit=10**6)
