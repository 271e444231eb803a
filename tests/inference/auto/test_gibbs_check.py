"""`auto` on models whose fixed point of BP is unique, where no estimator of log Z can run."""

import numpy as np
import pytest
from enumeration import make_grid_edges, make_spin_glass

from semx.factors import FactorModel, potts
from semx.inference import ConvergenceWarning, infer
from semx.inference.auto import gibbs_check, portfolio
from semx.inference.elimination import problem


@pytest.fixture(autouse=True)
def _disable_estimators(monkeypatch):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0.01)
    monkeypatch.setattr(portfolio, "MAX_ROUND_SECONDS", 0)


@pytest.fixture(scope="module")
def ferromagnet():
    """A near-critical grid and its exact marginals, from which BP differs by over 0.2."""
    edges = make_grid_edges(12, 12)
    model = FactorModel.from_pairwise([[0, 0.016]] * 144, edges, potts(2, 0.76), log=True)
    expected = infer(model, "exact").marginals.flat
    assert np.abs(infer(model, "bp").marginals.flat - expected).max() > 0.2
    return model, expected


def test_auto_near_critical_ferromagnet_returns_mixed_chains(ferromagnet):
    model, expected = ferromagnet
    beliefs = infer(model, memory_limit=1000)
    assert (beliefs.method, beliefs.converged) == ("gibbs", True)
    assert beliefs.marginals.flat == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(("seconds", "failure"), [(0, "no sampler"), (0.005, "has not mixed")])
def test_auto_near_critical_ferromagnet_without_time_warns(
    monkeypatch, ferromagnet, seconds, failure
):
    monkeypatch.setattr(gibbs_check, "DEFAULT_SECONDS", seconds)
    with pytest.warns(ConvergenceWarning, match=failure):
        assert not infer(ferromagnet[0], memory_limit=1000).converged


def test_auto_weak_couplings_converge_without_sampling(monkeypatch):
    monkeypatch.setattr(gibbs_check, "DEFAULT_SECONDS", 0)
    model = make_spin_glass(0, 12, 12, coupling=0.3)
    beliefs = infer(model, memory_limit=1000)
    assert (beliefs.method, beliefs.converged) == ("bp", True)
    assert beliefs.marginals.flat == pytest.approx(infer(model, "exact").marginals.flat, abs=0.01)
