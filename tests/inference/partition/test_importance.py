import math

import numpy as np
import pytest
from enumeration import enumerate_model, make_spin_glass
from hard_models import (
    assert_matches_enumeration,
    make_bayesian_model,
    make_coloring_model,
    make_irregular_model,
)
from model_building import make_clique, make_penalized_model

from semx.factors import (
    FactorModel,
    IntractableError,
    InvalidOptionError,
    NoFeasibleAssignmentError,
)
from semx.inference import ConvergenceWarning, infer
from semx.inference.elimination import problem
from semx.inference.partition import importance

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")


@pytest.mark.parametrize("cluster_size", [1, 16, None])
@pytest.mark.parametrize("seed", range(12))
def test_importance_irregular_model_matches_enumeration(seed, cluster_size):
    model = make_irregular_model(seed)
    beliefs = infer(model, "importance", cluster_size=cluster_size, max_iter=1)
    assert_matches_enumeration(model, beliefs, 0.03, 0.015)


@pytest.mark.parametrize("seed", range(30))
def test_importance_bounds_hold_at_extreme_scales(seed):
    model = make_irregular_model(seed, 1e3) if seed % 2 else make_penalized_model(seed, 1e9, 3)
    expected = enumerate_model(model).log_z
    lower, upper = infer(model, "importance", cluster_size=1, max_iter=1).log_z_bounds
    rounding = 1e-11 * max(100, abs(expected))
    assert lower - rounding <= expected <= upper + rounding


def test_importance_iterations_tighten_upper_bound(monkeypatch):
    model = make_spin_glass(0, 8, 8)
    expected = infer(model, "exact").log_z
    tightened = infer(model, "importance", cluster_size=16, max_iter=1).log_z_bounds[1]
    monkeypatch.setattr(importance, "ITERATION_COUNT", 0)
    initial = infer(model, "importance", cluster_size=16, max_iter=1).log_z_bounds[1]
    assert 0 < tightened - expected < 0.85 * (initial - expected)


def test_importance_standard_error_matches_actual_error():
    model = make_spin_glass(1, 10, 10, coupling=1.5)
    expected = infer(model, "exact").log_z
    results = [infer(model, "importance", cluster_size=8, max_iter=1, seed=i) for i in range(16)]
    z_scores = [(result.log_z - expected) / result.log_z_standard_error for result in results]
    assert 0.5 < np.sqrt(np.mean(np.square(z_scores))) < 2


def test_importance_wide_bayesian_network_without_evidence_has_tight_bounds():
    beliefs = infer(make_bayesian_model(0, 300), "importance", max_iter=1)
    assert beliefs.log_z_bounds == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.parametrize("decimals", [None, 3])
def test_importance_barren_variables_match_enumeration(decimals):
    model = make_bayesian_model(1, 12, decimals=decimals).condition({5: 1})
    beliefs = infer(model, "importance", max_iter=1)
    assert np.ptp(beliefs.log_z_bounds) < 0.02
    assert_matches_enumeration(model, beliefs, 1e-4, 0.015)


def test_importance_loose_bound_is_not_converged():
    tables = np.random.default_rng(0).normal(size=(45, 4, 4)) * 300
    edges = np.transpose(np.triu_indices(10, 1))
    model = FactorModel.from_pairwise(np.zeros((10, 4)), edges, tables, log=True)
    with pytest.warns(ConvergenceWarning):
        assert not infer(model, "importance", cluster_size=1, max_iter=1).converged


def test_importance_result_does_not_depend_on_thread_count():
    first, second = (
        infer(make_clique(12, 0.2), "importance", cluster_size=8, max_iter=2, n_jobs=thread_count)
        for thread_count in (1, 3)
    )
    assert first.log_z == second.log_z


def test_importance_infeasible_model_raises():
    with pytest.raises(NoFeasibleAssignmentError):
        infer(make_coloring_model(6, 5), "importance", cluster_size=1, max_iter=1)


def test_importance_model_without_free_variables_returns_its_value():
    model = FactorModel.from_factors([1, 1], [((0, 1), [[2.0]])])
    assert infer(model, "importance", max_iter=1).log_z == pytest.approx(math.log(2))


def test_importance_invalid_limits_raise(monkeypatch):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0)
    with pytest.raises(InvalidOptionError, match="cluster_size"):
        infer(make_clique(3, 1.0), "importance", cluster_size=0)
    with pytest.raises(IntractableError, match="memory_limit"):
        infer(make_clique(14, 1.0, 0.5), "importance", cluster_size=2**14, memory_limit=10**5)
