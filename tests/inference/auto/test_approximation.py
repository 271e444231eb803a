import itertools
import math

import numpy as np
import pytest
from enumeration import enumerate_model, make_spin_glass
from hard_models import make_bayesian_model, make_coloring_model
from model_building import make_clique
from numpy.testing import assert_allclose
from scipy.special import gammaln, logsumexp, softmax

from semx.factors import FactorModel, ImpossibleEvidenceError, NoFeasibleAssignmentError
from semx.inference import infer
from semx.inference.auto import approximation, backend, portfolio
from semx.inference.elimination import join_graph, problem

ignore_convergence = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _shorten_default_times(monkeypatch):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0.02)
    monkeypatch.setattr(join_graph, "DEFAULT_SECONDS", 0.03)
    monkeypatch.setattr(portfolio, "DEFAULT_SECONDS", 0.2)


def make_implication_clique(variable_count):
    """Return a model whose solutions are the variable_count + 1 sorted binary vectors."""
    edges = np.transpose(np.triu_indices(variable_count, 1))
    return FactorModel.from_pairwise(np.ones((variable_count, 2)), edges, [[1, 1], [0, 1]])


@pytest.mark.parametrize("is_brief", [True, False])
def test_auto_dense_model_with_zeros_is_counted_exactly(monkeypatch, is_brief):
    if not is_brief:
        monkeypatch.setattr(backend, "_SOLVERS", ())
        monkeypatch.setattr(portfolio.Portfolio, "_is_settled", lambda _: False)
    beliefs = infer(make_implication_clique(70))
    assert (beliefs.method, beliefs.log_z_kind) == ("conditioning", "exact")
    assert beliefs.log_z == pytest.approx(math.log(71))
    assert_allclose(np.asarray(beliefs.marginals)[:, 1], np.arange(1, 71) / 71)


def test_auto_dense_bimodal_model_weights_both_modes():
    spin_count, coupling, field = 40, 0.06, 0.005
    up_counts = np.arange(spin_count + 1)
    magnetization = 2 * up_counts - spin_count
    log_weights = coupling * (magnetization**2 - spin_count) / 2 + field * magnetization
    log_weights += gammaln(spin_count + 1) - gammaln(up_counts + 1) - gammaln(up_counts[::-1] + 1)
    edges = list(itertools.combinations(range(spin_count), 2))
    table = coupling * np.array([[1, -1], [-1, 1]])
    beliefs = infer(FactorModel.from_pairwise([[-field, field]] * 40, edges, table, log=True))
    assert beliefs.converged
    assert beliefs.marginals[0][1] == pytest.approx(softmax(log_weights) @ up_counts / 40, abs=0.05)
    assert abs(beliefs.log_z - logsumexp(log_weights)) < 4 * beliefs.log_z_standard_error < 0.2


@ignore_convergence
def test_auto_wide_bayesian_network_sums_out_barren_variables():
    model = make_bayesian_model(0, 300).condition({7: 1})
    expected = enumerate_model(make_bayesian_model(0, 8).condition({7: 1})).log_z
    assert infer(model).get_log_z_interval() == pytest.approx((expected, expected))


@ignore_convergence
@pytest.mark.parametrize("seed", range(4))
def test_auto_bounds_contain_log_z(seed):
    model = make_spin_glass(seed, 12, 12, coupling=3 * seed + 0.3)
    beliefs, expected = infer(model, memory_limit=300_000), infer(model, "exact").log_z
    assert beliefs.log_z_kind == "estimate"
    lower_bound, upper_bound = beliefs.log_z_bounds
    assert (
        lower_bound <= min(expected, beliefs.log_z) <= max(expected, beliefs.log_z) <= upper_bound
    )
    assert not beliefs.converged or abs(beliefs.log_z - expected) < 0.5


def test_auto_infeasible_model_raises():
    with pytest.raises(ImpossibleEvidenceError):
        infer(make_coloring_model(8, 7), memory_limit=10**6)


def test_auto_failed_search_for_feasible_assignment_raises(monkeypatch):
    monkeypatch.setattr(approximation, "find_feasible_assignment", lambda *_: None)
    with pytest.raises(NoFeasibleAssignmentError, match="may have none"):
        infer(make_coloring_model(8, 7), memory_limit=20_000)


def test_auto_time_limit_with_threads_reaches_tolerance():
    model = make_clique(12, 0.5, bias=0.4)
    beliefs = infer(model, memory_limit=1000, time_limit=600, tol=0.02, n_jobs=2)
    assert_allclose(beliefs.marginals.flat, enumerate_model(model).flat, atol=0.07)
