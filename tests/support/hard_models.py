"""Seeded models for the estimators of log Z, and the assertions that their tests share."""

import numpy as np
from enumeration import enumerate_model, make_random_model
from numpy.testing import assert_allclose

from semx.factors import FactorModel


def make_cnf_model(seed, variable_count, clause_count, clause_size=3):
    """Return random clauses as tables with one zero. The formula may be unsatisfiable."""
    rng, factors = np.random.default_rng(seed), []
    for _ in range(clause_count):
        table = np.ones((2,) * clause_size)
        table[tuple(rng.integers(2, size=clause_size))] = 0
        factors.append((rng.choice(variable_count, clause_size, replace=False), table))
    return FactorModel.from_factors([2] * variable_count, factors)


def make_coloring_model(vertex_count, color_count):
    """Return the proper colorings of a complete graph."""
    edges = np.transpose(np.triu_indices(vertex_count, 1))
    unary = np.ones((vertex_count, color_count))
    return FactorModel.from_pairwise(unary, edges, 1 - np.eye(color_count))


def make_bayesian_model(seed, variable_count, parent_count=3, decimals=None):
    """Return a binary Bayesian network, whose probabilities may be rounded."""
    rng, factors = np.random.default_rng(seed), []
    for child in range(variable_count):
        parents = rng.choice(child, min(child, parent_count), replace=False)
        table = rng.dirichlet([1, 1], (2,) * len(parents))
        if decimals is not None:
            table = np.ceil(table * 10**decimals) / 10**decimals + rng.random(table.shape) / 1000
        factors.append(([*parents, child], table))
    return FactorModel.from_factors([2] * variable_count, factors)


def make_irregular_model(seed, scale=1.0):
    """Return a small model that may have zeros, one-state variables and repeated scopes."""
    return make_random_model(seed, 8, 6 + seed % 12, (1, 4), 3, scale, (0, 0.1, 0.35)[seed % 3])


def assert_matches_enumeration(model, beliefs, log_z_tolerance, tolerance):
    """Check log Z and its bounds, the marginals, the impossible states and the factor beliefs."""
    expected = enumerate_model(model)
    log_z, marginals = expected.log_z, expected.flat
    lower_bound, upper_bound = beliefs.get_log_z_interval()
    rounding = 1e-11 * max(100, abs(log_z))
    assert lower_bound - rounding <= log_z <= upper_bound + rounding
    assert abs(beliefs.log_z - log_z) <= log_z_tolerance + rounding
    assert_allclose(beliefs.marginals.flat, marginals, atol=tolerance)
    assert (beliefs.marginals.flat[marginals == 0] < 1e-9).all()
    for factor in range(model.n_factors):
        joint = expected.compute_joint(model.scope(factor))
        assert_allclose(beliefs.factor_belief(factor), joint, atol=2 * tolerance)
