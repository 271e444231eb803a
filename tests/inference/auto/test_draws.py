import numpy as np
import pytest
from enumeration import enumerate_model
from hard_models import make_coloring_model
from model_building import make_clique
from numpy.testing import assert_allclose

from semx.factors import FactorModel
from semx.inference import Options
from semx.inference.auto import draws, portfolio
from semx.inference.elimination import problem


@pytest.fixture(autouse=True)
def _shorten_default_times(monkeypatch):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0.02)
    monkeypatch.setattr(portfolio, "DEFAULT_SECONDS", 0.5)
    monkeypatch.setattr(draws, "DEFAULT_SECONDS", 0.1)


def test_draw_chain_samples_bimodal_model_has_both_modes():
    model = make_clique(10, 1.0, bias=1.0).condition(None, {1: [1, 2]})
    samples = draws.draw_chain_samples(model, 3000, Options())
    assert samples.converged
    assert samples.states.shape == (3000, 10)
    assert 300 < samples.diagnostics["effective_sample_size"] <= 3000
    assert_allclose(samples.states.mean(axis=0), enumerate_model(model).flat[1::2], atol=0.04)


@pytest.mark.parametrize("sample_count", [0, 1])
def test_draw_chain_samples_few_samples_stop_before_default_time(monkeypatch, sample_count):
    monkeypatch.setattr(draws, "DEFAULT_SECONDS", 10**6)
    samples = draws.draw_chain_samples(make_clique(4, 0.5), sample_count, Options())
    assert samples.converged
    assert samples.states.shape == (sample_count, 4)


def test_draw_chain_samples_without_free_variables_returns_only_assignment():
    model = FactorModel.from_pairwise([[0, 1], [1, 1]], [(0, 1)], np.eye(2))
    samples = draws.draw_chain_samples(model, 5, Options())
    assert samples.states.tolist() == [[1, 1]] * 5
    assert samples.diagnostics["effective_sample_size"] == pytest.approx(5)


@pytest.mark.parametrize("is_too_large", [False, True])
def test_draw_chain_samples_with_zeros_are_feasible(monkeypatch, is_too_large):
    if is_too_large:
        monkeypatch.setattr(portfolio, "MAX_ROUND_SECONDS", 0)
    samples = draws.draw_chain_samples(make_coloring_model(6, 7).condition({0: 3}), 50, Options())
    assert (samples.diagnostics["method"] == "gibbs") == is_too_large
    assert all(len(set(row)) == 6 and row[0] == 3 for row in samples.states)
    assert len(np.unique(samples.states, axis=0)) > 10
