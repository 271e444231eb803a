import dataclasses

import numpy as np
import pytest
from enumeration import enumerate_model
from model_building import make_clique

from semx.factors import FactorModel, potts
from semx.inference import Beliefs, Options, infer
from semx.inference.auto import verification
from semx.inference.auto.portfolio import Portfolio
from semx.inference.auto.verification import Verifier, has_coupled_zeros
from semx.inference.budget import Budget
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.unary import make_unary_beliefs

EDGES = np.transpose(np.triu_indices(6, 1))


def make_samples(beliefs, log_z_error=0.01, marginal_error=0.01, log_z_offset=0.0):
    diagnostics = {
        "standard_error": marginal_error,
        "standard_errors": np.full(len(beliefs.marginals.flat), marginal_error),
    }
    return Beliefs(
        beliefs.marginals,
        beliefs.log_z + log_z_offset,
        converged=log_z_error < 0.1,
        method="tempering",
        diagnostics=diagnostics,
        log_z_standard_error=log_z_error,
    )


def verify_beliefs(model, messages, samples, has_zeros=False, time_limit=None):
    analysis = ModelAnalysis(model, Options(), Budget.from_time_limit(time_limit))
    compact = Portfolio(analysis, has_zeros).compact
    return Verifier(analysis, compact, has_zeros, None).verify_beliefs(messages, samples)


def test_verify_beliefs_agreeing_samples_confirm_messages():
    model = make_clique(8, 0.05, bias=0.5)
    messages, expected = infer(model, "bp"), infer(model, "exact")
    beliefs = verify_beliefs(model, messages, make_samples(expected))
    assert (beliefs.method, beliefs.converged, beliefs.log_z) == ("bp", True, messages.log_z)
    assert expected.log_z - 0.1 < beliefs.log_z_bounds[0] < expected.log_z


def test_verify_beliefs_differing_samples_replace_messages():
    model = make_clique(8, 0.7, bias=0.2)
    expected = infer(model, "exact")
    beliefs = verify_beliefs(model, infer(model, "bp"), make_samples(expected))
    assert (beliefs.method, beliefs.converged, beliefs.log_z) == ("tempering", True, expected.log_z)


def test_verify_beliefs_samples_far_from_equilibrium_are_ignored():
    model = make_clique(8, 0.05, bias=0.5)
    messages = infer(model, "bp")
    samples = make_samples(infer(model, "exact", evidence={0: 0}), 30, log_z_offset=-40)
    beliefs = verify_beliefs(model, messages, samples)
    assert (beliefs.method, beliefs.converged, beliefs.log_z) == ("bp", True, messages.log_z)
    assert not verify_beliefs(model, messages, samples, has_zeros=True).converged


def test_verify_beliefs_samples_in_minor_mode_do_not_replace_messages():
    model = FactorModel.from_pairwise([[20, 0]] * 6, EDGES, np.diag([300, 400]), log=True)
    samples = make_samples(infer(model, "exact", evidence={0: 0}))
    beliefs = verify_beliefs(model, infer(model, "bp"), samples)
    assert (beliefs.method, beliefs.converged) == ("bp", False)
    assert "below a lower bound" in beliefs.diagnostics["check_failure"]


def test_verify_beliefs_restart_in_dominant_mode_replaces_both():
    model = FactorModel.from_pairwise([[2, 0]] * 6, EDGES, np.diag([8, 10]), log=True)
    minor_mode = infer(model, "exact", evidence={0: 0})
    messages = infer(model, "bp", warm_start=dataclasses.replace(minor_mode, state=None))
    assert messages.marginals[0][0] > 0.9
    beliefs = verify_beliefs(model, messages, make_samples(minor_mode))
    assert beliefs.log_z == pytest.approx(enumerate_model(model).log_z, abs=0.01)
    assert not beliefs.converged


def test_verify_beliefs_mode_missed_by_samples_is_reported():
    log_unary = np.zeros((6, 3))
    log_unary[0] = 0.3, 0, -8
    model = FactorModel.from_pairwise(log_unary, EDGES, potts(3, 3.0), log=True)
    samples = make_samples(infer(model, "exact", evidence={0: 0}))
    failure = verify_beliefs(model, infer(model, "bp"), samples).diagnostics["check_failure"]
    assert failure == "it misses a mode with a probability of about 0.43"


def test_verify_beliefs_probability_on_unsupported_states_keeps_lower_bound():
    table = np.full((3, 3), -20.0)
    table[2] = table[:, 2] = -np.inf
    model = FactorModel.from_pairwise([[0, 0, 5]] * 6, EDGES, table, log=True)
    beliefs = verify_beliefs(model, make_unary_beliefs(model, "bp", Options()), None)
    assert beliefs.log_z_bounds[0] == pytest.approx(enumerate_model(model).log_z)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("strength", [2, 1e30])
def test_has_coupled_zeros_includes_strengths(sign, strength):
    table, strengths = sign * potts(2, 1.0), np.full(len(EDGES), sign * strength)
    model = FactorModel.from_pairwise([[0, 0]] * 6, EDGES, table, log=True, strengths=strengths)
    assert has_coupled_zeros(ModelAnalysis.from_options(model, Options())) == (strength > 2)


def test_verify_beliefs_timeout_before_restart_is_not_converged(monkeypatch):
    has_time = iter([True, True, False])
    monkeypatch.setattr(verification, "can_start_messages", lambda _: next(has_time))
    model = make_clique(8, 0.7, bias=0.2)
    beliefs = verify_beliefs(model, infer(model, "bp"), None)
    assert not beliefs.converged
    assert "no time remained" in beliefs.diagnostics["check_failure"]


def test_verify_beliefs_without_samples_or_time_is_not_converged():
    model = make_clique(8, 0.05, bias=0.5)
    beliefs = verify_beliefs(model, infer(model, "bp"), None, time_limit=0)
    assert not beliefs.converged
    assert "no time remained" in beliefs.diagnostics["check_failure"]
