import itertools

import numpy as np
import pandas as pd
import pytest
from bayesian_networks import compute_joint, make_random_network, mask_joint
from enumeration import enumerate_model, make_random_model, make_spin_glass
from scipy.special import softmax
from scipy.stats import chi2

from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    IntractableError,
    InvalidOptionError,
    ParityFactor,
)
from semx.inference import ConvergenceWarning, infer
from semx.inference.assignments import samples
from semx.inference.assignments.samples import draw_samples
from semx.inference.auto import draws

SAMPLE_COUNT = 20_000


@pytest.fixture(params=["enumeration", "tree", "barren"])
def sampler(request, monkeypatch):
    """Force each exact sampler on small models, with a cache small enough to evict."""
    if request.param != "enumeration":
        monkeypatch.setattr(samples.Enumeration, "from_model", lambda *_: None)
        monkeypatch.setattr(samples, "CACHE_LINE_COUNT", 4)
        monkeypatch.setattr(samples, "BARREN_TEST_SECONDS", float(request.param == "tree"))


def assert_distribution(result, joint):
    """Apply a chi-squared test to the joint counts, with the rare assignments pooled."""
    indices = np.ravel_multi_index(np.asarray(result).T, joint.shape)
    counts, expected = np.bincount(indices, minlength=joint.size), len(indices) * joint.ravel()
    assert counts[expected == 0].sum() == 0
    is_rare = expected < 10
    assert counts[is_rare].sum() < expected[is_rare].sum() + 5 * np.sqrt(
        expected[is_rare].sum() + 1
    )
    statistic = ((counts - expected)[~is_rare] ** 2 / expected[~is_rare]).sum()
    assert chi2.sf(statistic, np.count_nonzero(~is_rare)) > 1e-4


@pytest.mark.usefixtures("sampler")
def test_draw_samples_random_models_match_enumeration():
    for seed in range(8):
        model = make_random_model(
            seed, scale=[1, 1e3][seed % 4 == 3], zero_fraction=0.3 * (seed % 2)
        )
        result = draw_samples(model, SAMPLE_COUNT, seed=seed)
        assert (result.method, result.shape) == ("exact", (SAMPLE_COUNT, 6))
        assert_distribution(result, softmax(enumerate_model(model).log_joint))


@pytest.mark.usefixtures("sampler")
def test_draw_samples_networks_with_evidence_match_enumeration():
    for seed in range(6):
        network = make_random_network(seed, zero_fraction=0.2)
        joint = compute_joint(network)
        state = np.unravel_index(joint.argmax(), joint.shape)[2]
        posterior = mask_joint(joint, [-1, -1, state, -1, -1, -1, -1])
        result = draw_samples(network, SAMPLE_COUNT, evidence={"v2": f"s{state}"})
        assert_distribution(result, posterior / posterior.sum())
        assert (result.to_frame()["v2"] == f"s{state}").all()


def test_draw_samples_dense_barren_layer_is_exact():
    table = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    pairs = list(itertools.combinations(range(45), 2))
    factors = [((45 + index, *pair), table) for index, pair in enumerate(pairs)]
    result = draw_samples(FactorModel.from_factors([2] * (45 + len(pairs)), factors), 50, {45: 1})
    assert result.method == "exact"
    np.testing.assert_array_equal(result[:, 45:], result[:, pairs].sum(axis=2) % 2)
    assert (result[:, 45] == 1).all()


def test_draw_samples_seed_determines_result_for_any_thread_count():
    model = make_spin_glass(0, 5, 5)
    first, second, other = (
        draw_samples(model, 40_000, seed=seed, n_jobs=n_jobs)
        for seed, n_jobs in [(1, 1), (1, 3), (2, 1)]
    )
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first, other)


def test_draw_samples_structured_factor_omits_auxiliary_variables():
    result = draw_samples(FactorModel.from_factors([2] * 30, [(range(30), ParityFactor())]), 100)
    assert result.shape == (100, 30)
    assert (np.asarray(result).sum(axis=1) % 2 == 0).all()


def test_draw_samples_oversized_tree_is_approximate(monkeypatch):
    monkeypatch.setattr(draws, "DEFAULT_SECONDS", 0.05)
    grid = make_spin_glass(0, 6, 6, coupling=0.3)
    barren_factor = (36, 7), np.log([[0.9, 0.3], [0.1, 0.7]])
    model = FactorModel.from_factors([2] * 37, [*grid.log_factors(), barren_factor], log=True)
    result = draw_samples(model, 2000, {0: 1}, memory_limit=1000)
    assert (result.method, result.converged) == ("mcmc", True)
    assert result.diagnostics["effective_sample_size"] > 500
    expected = np.asarray(infer(model, "exact", evidence={0: 1}).marginals)[:, 1]
    np.testing.assert_allclose(np.mean(result, axis=0), expected, atol=0.06)
    with pytest.raises(IntractableError):
        draw_samples(model, 10, method="exact", memory_limit=1000)


def test_draw_samples_mcmc_without_evidence_draws_from_cpds():
    network = make_random_network(0, zero_fraction=0.2)
    result = draw_samples(network, SAMPLE_COUNT, method="mcmc")
    assert result.diagnostics == {"method": "exact", "effective_sample_size": SAMPLE_COUNT}
    assert_distribution(result, compute_joint(network))
    np.testing.assert_array_equal(pd.DataFrame(result), result.states)


def test_draw_samples_unconverged_sampler_warns():
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        result = draw_samples(make_spin_glass(0, 40, 40, 8), 200, method="mcmc", time_limit=0)
    assert (result.converged, result.shape) == (False, (200, 1600))


@pytest.mark.parametrize(("variable_count", "sample_count"), [(0, 3), (2, 0)])
def test_draw_samples_empty_request_has_expected_shape(variable_count, sample_count):
    result = draw_samples(FactorModel.from_factors([2] * variable_count, []), sample_count)
    assert result.to_frame().shape == (sample_count, variable_count)


def test_draw_samples_invalid_request_raises():
    model = FactorModel.from_factors([2, 2], [((0, 1), np.eye(2))])
    with pytest.raises(ImpossibleEvidenceError):
        draw_samples(model, 1, {0: 0, 1: 1})
    with pytest.raises(InvalidOptionError, match="n_samples must be an integer"):
        draw_samples(model, 2.5)
    with pytest.raises(InvalidOptionError, match="method must be one of"):
        draw_samples(model, 1, method="bp")
    with pytest.raises(IntractableError, match="n_samples=1000000000000000 needs"):
        draw_samples(model, 10**15)
