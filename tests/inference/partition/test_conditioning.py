import math
import pickle

import numpy as np
import pytest
from enumeration import enumerate_model, make_spin_glass
from hard_models import (
    assert_matches_enumeration,
    make_cnf_model,
    make_coloring_model,
    make_irregular_model,
)
from model_building import make_penalized_model
from numpy.testing import assert_allclose

from semx.factors import FactorModel, ImpossibleEvidenceError, IntractableError
from semx.inference import ConvergenceWarning, Deadline, Options, infer
from semx.inference.budget import Budget
from semx.inference.elimination import problem
from semx.inference.partition import counting
from semx.inference.partition.conditioning import Conditioner
from semx.inference.sampling.compact import CompactModel


def build_conditioner(model, **settings):
    options, budget = Options(**settings), Budget.from_time_limit(None)
    return Conditioner(CompactModel.from_model(model, options, budget), options, budget, None)


def disable_exact_counts(conditioner):
    for counter in conditioner.counters:
        counter._search.counters[counting.EXACT_SIZE] = 0


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize("seed", range(24))
def test_conditioning_irregular_model_is_exact(seed, scale):
    model = make_irregular_model(seed, scale)
    beliefs = infer(model, "conditioning")
    assert (beliefs.log_z_kind, beliefs.converged) == ("exact", True)
    assert_matches_enumeration(model, beliefs, 0, 1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_conditioning_random_formula_matches_enumeration(seed):
    model = make_cnf_model(seed, 14, 40 + seed)
    with np.errstate(divide="ignore"):
        expected_log_z = enumerate_model(model).log_z
    if expected_log_z == -math.inf:
        with pytest.raises(ImpossibleEvidenceError):
            infer(model, "conditioning")
    else:
        assert infer(model, "conditioning").log_z == pytest.approx(expected_log_z)


@pytest.mark.parametrize("seed", range(4))
def test_conditioning_formula_with_many_conflicts_matches_junction_tree(monkeypatch, seed):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0.01)
    model = make_cnf_model(seed, 30, 100)
    actual, expected = infer(model, "conditioning", seed=seed), infer(model, "exact")
    assert actual.log_z == pytest.approx(expected.log_z)
    assert_allclose(actual.marginals.flat, expected.marginals.flat, atol=1e-10)


@pytest.mark.parametrize("penalty", [1e7, 1e30])
def test_conditioning_huge_penalties_are_exact(penalty):
    model = make_penalized_model(1, penalty, 3)
    assert_matches_enumeration(model, infer(model, "conditioning"), 0, 1e-9)


def test_conditioning_counts_permutations_on_two_threads():
    beliefs = infer(make_coloring_model(9, 9), "conditioning", time_limit=600, n_jobs=2)
    assert beliefs.log_z == pytest.approx(math.lgamma(10))
    assert_allclose(pickle.loads(pickle.dumps(beliefs)).factor_belief(0), (1 - np.eye(9)) / 72)


def test_conditioning_pigeonhole_raises():
    with pytest.raises(ImpossibleEvidenceError):
        infer(make_coloring_model(6, 5), "conditioning")


def test_conditioning_empty_model_has_unit_partition_function():
    assert infer(FactorModel.from_factors([], []), "conditioning").log_z == 0


def test_conditioning_full_cache_returns_estimate():
    model = make_spin_glass(0, 9, 9, coupling=0.3)
    beliefs = infer(model, "conditioning", memory_limit=600_000, max_iter=1, tol=0)
    expected = infer(model, "exact")
    assert beliefs.log_z_kind == "estimate"
    assert beliefs.log_z_bounds[0] < expected.log_z
    assert beliefs.log_z == pytest.approx(expected.log_z, abs=1.5)


def test_conditioning_tiny_memory_limit_raises(monkeypatch):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0)
    with pytest.raises(IntractableError, match="memory_limit"):
        infer(make_spin_glass(0, 5, 5), "conditioning", memory_limit=1000)


def test_conditioning_large_table_of_distinct_values_raises_before_encoding():
    table = np.random.default_rng(0).random((300, 300))
    with pytest.raises(IntractableError, match="encoding the tables as clauses takes at least"):
        infer(FactorModel.from_factors([300, 300], [((0, 1), table)]), "conditioning")


def test_conditioning_zero_time_limit_warns():
    with pytest.warns(ConvergenceWarning):
        assert infer(make_spin_glass(0, 5, 5), "conditioning", time_limit=0).iterations == 0


@pytest.mark.parametrize("model", [make_cnf_model(2, 14, 35), make_irregular_model(11)])
def test_estimate_count_is_unbiased_and_bounded_below(model):
    expected, log_zs = enumerate_model(model).log_z, []
    for seed in range(80):
        conditioner = build_conditioner(model, seed=seed, memory_limit=10**6)
        disable_exact_counts(conditioner)
        count = conditioner.counters[0].estimate_count(1.5, math.inf, Deadline(None))
        log_zs.append(count.log_z + conditioner.compact.log_constant)
        lower_bound = count.assume_states(np.zeros(0, int)).log_z
        assert lower_bound + conditioner.compact.log_constant <= expected + 1e-9
    ratios = np.exp(np.array(log_zs) - expected)
    assert ratios.std() > 0
    assert abs(ratios.mean() - 1) < 3.5 * ratios.std() / len(ratios) ** 0.5


def test_estimate_count_full_memory_resets_32_bit_marks():
    model = make_cnf_model(2, 14, 35)
    conditioner = build_conditioner(model, memory_limit=10**6)
    counter = conditioner.counters[0]
    counter.estimate_count(math.inf, math.inf, Deadline(None))
    counter.is_full, counter._search.counters[counting.MARK] = True, 2**31
    count = counter.estimate_count(math.inf, math.inf, Deadline(None))
    assert counter._search.counters[counting.MARK] < 2**14
    log_z = count.log_z + conditioner.compact.log_constant
    assert log_z == pytest.approx(enumerate_model(model).log_z)


def test_draw_samples_from_exact_count_matches_marginals():
    model = make_irregular_model(10)
    conditioner = build_conditioner(model)
    conditioner.count_exactly(Budget.from_time_limit(None), 10)
    compact, rng = conditioner.compact, np.random.default_rng(0)
    samples = conditioner.exact_count.draw_samples(compact.model.state_offsets, 4000, rng)
    states = compact.expand_samples(samples)
    frequencies = np.bincount(
        (states.T + model.state_offsets[:-1]).ravel(), None, len(model.log_unary)
    )
    assert_allclose(frequencies / 4000, enumerate_model(model).flat, atol=0.03)
