import math
import pickle

import numpy as np
import pytest
from enumeration import make_grid_edges, make_spin_glass
from hard_models import assert_matches_enumeration, make_coloring_model, make_irregular_model
from model_building import make_clique, make_penalized_model

from semx.factors import FactorModel, NoFeasibleAssignmentError, potts
from semx.inference import ConvergenceWarning, infer


@pytest.mark.parametrize("seed", range(12))
def test_tempering_irregular_model_matches_enumeration(seed):
    model = make_irregular_model(seed, 0.7)
    beliefs = infer(model, "tempering", tol=0.02)
    assert beliefs.converged
    assert_matches_enumeration(model, beliefs, 0.08, 0.05)


@pytest.mark.parametrize("penalty", [3, 3000, np.inf])
def test_tempering_weights_modes_that_no_chain_crosses(penalty):
    log_unary = np.zeros((9, 2))
    log_unary[0, 1] = 1
    model = FactorModel.from_pairwise(log_unary, make_grid_edges(3, 3), potts(2, penalty), log=True)
    assert_matches_enumeration(model, infer(model, "tempering", max_iter=2, tol=0), 0.1, 0.07)


@pytest.mark.parametrize("penalty", [1e7, 1e30])
def test_tempering_huge_penalties_match_enumeration(penalty):
    model = make_penalized_model(1, penalty)
    assert_matches_enumeration(model, infer(model, "tempering", tol=0.02), 0.08, 0.05)


def test_tempering_standard_error_matches_actual_error():
    model = make_spin_glass(1, 6, 6)
    expected = infer(model, "exact").log_z
    results = [infer(model, "tempering", max_iter=1, tol=0, seed=seed) for seed in range(20)]
    z_scores = [(result.log_z - expected) / result.log_z_standard_error for result in results]
    assert 0.5 < np.sqrt(np.mean(np.square(z_scores))) < 2


def test_tempering_error_falls_with_rounds():
    beliefs = infer(make_spin_glass(0, 4, 4), "tempering", max_iter=3, tol=0, trace=True)
    assert beliefs.iterations == len(beliefs.trace.residual) == 3
    assert beliefs.trace.residual[-1] < beliefs.trace.residual[0]
    assert beliefs.trace.objective[-1] == beliefs.log_z


def test_tempering_short_run_on_spin_glass_warns():
    with pytest.warns(ConvergenceWarning):
        beliefs = infer(make_spin_glass(0, 15, 15, coupling=10), "tempering", max_iter=1)
    assert beliefs.log_z_standard_error > 1


def test_tempering_result_does_not_depend_on_thread_count():
    first, second = (
        pickle.loads(pickle.dumps(infer(make_clique(9, 0.2), "tempering", tol=0.05, n_jobs=count)))
        for count in (1, 3)
    )
    assert first.log_z == second.log_z
    assert (first.compute_factor_beliefs() == second.compute_factor_beliefs()).all()


def test_tempering_infeasible_model_raises():
    with pytest.raises(NoFeasibleAssignmentError):
        infer(make_coloring_model(4, 3), "tempering", max_iter=1)


def test_tempering_model_without_free_variables_returns_its_value():
    model = FactorModel.from_factors([1, 1], [((0, 1), [[2.0]])])
    assert infer(model, "tempering").log_z == pytest.approx(math.log(2))


def test_tempering_zero_time_limit_warns():
    with pytest.warns(ConvergenceWarning):
        assert infer(make_spin_glass(0, 3, 3), "tempering", time_limit=0).iterations == 0
