"""The brute-force oracle, and seeded random models small enough for it."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from semx.factors import FactorModel


@dataclass(frozen=True)
class Enumeration:
    """Exact quantities, computed from the joint table of unnormalized log values."""

    log_joint: np.ndarray

    @functools.cached_property
    def log_z(self):
        return float(logsumexp(self.log_joint))

    @property
    def best_log_value(self):
        return float(self.log_joint.max())

    @property
    def marginals(self):
        return [self.compute_joint([variable]) for variable in range(self.log_joint.ndim)]

    @property
    def flat(self):
        return np.concatenate(self.marginals)

    def compute_joint(self, scope):
        """Return the joint distribution of `scope`, with axes in that order."""
        probabilities = np.exp(self.log_joint - self.log_z)
        return np.einsum(
            probabilities, range(probabilities.ndim), [int(variable) for variable in scope]
        )


def enumerate_model(model):
    states = np.indices(model.cardinalities, sparse=True)
    log_joint = np.zeros(model.cardinalities)
    for scope, table in model.log_factors():
        log_joint = log_joint + table[tuple(states[variable] for variable in scope)]
    return Enumeration(log_joint)


def make_model_on_scopes(scopes, cardinalities, rng, scale=1.0, zero_fraction=0.0):
    """Return normal log tables on `scopes` and on each variable, with one feasible assignment."""
    feasible_assignment = [rng.integers(size) for size in cardinalities]
    factors = []
    for scope in scopes:
        table = np.array(scale * rng.normal(size=[cardinalities[variable] for variable in scope]))
        forbidden_mask = np.array(rng.random(table.shape) < zero_fraction)
        forbidden_mask[tuple(feasible_assignment[variable] for variable in scope)] = False
        factors.append((scope, np.where(forbidden_mask, -np.inf, table)))
    factors += [((variable,), rng.normal(size=size)) for variable, size in enumerate(cardinalities)]
    return FactorModel.from_factors(cardinalities, factors, log=True)


def make_random_pairwise_model(
    seed, variable_count=6, cardinality_range=(2, 4), density=0.6, scale=1.0, zero_fraction=0.0
):
    """Return a random, possibly disconnected graph. `cardinality_range` is inclusive."""
    rng = np.random.default_rng(seed)
    pairs = itertools.combinations(range(variable_count), 2)
    edges = [rng.permutation(pair) for pair in pairs if rng.random() < density]
    return make_model_on_scopes(
        edges,
        rng.integers(*cardinality_range, variable_count, endpoint=True),
        rng,
        scale,
        zero_fraction,
    )


def make_random_tree(
    seed, variable_count=7, cardinality_range=(2, 4), max_arity=2, scale=1.0, zero_fraction=0.0
):
    """Return a connected acyclic factor graph with shuffled variable indices."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(variable_count)
    scopes, connected_count = [], 1
    while connected_count < variable_count:
        new_variables = range(
            connected_count, min(variable_count, connected_count + rng.integers(1, max_arity))
        )
        scopes.append(rng.permutation(labels[[rng.integers(connected_count), *new_variables]]))
        connected_count += len(new_variables)
    return make_model_on_scopes(
        scopes,
        rng.integers(*cardinality_range, variable_count, endpoint=True),
        rng,
        scale,
        zero_fraction,
    )


def make_random_model(
    seed,
    variable_count=6,
    factor_count=8,
    cardinality_range=(1, 3),
    max_arity=3,
    scale=1.0,
    zero_fraction=0.0,
):
    """Return factors of arity 0 to `max_arity`. Scopes may repeat, and variables be isolated."""
    rng = np.random.default_rng(seed)
    arities = rng.integers(0, min(max_arity, variable_count), factor_count, endpoint=True)
    scopes = [rng.choice(variable_count, arity, replace=False) for arity in arities]
    return make_model_on_scopes(
        scopes,
        rng.integers(*cardinality_range, variable_count, endpoint=True),
        rng,
        scale,
        zero_fraction,
    )


def make_grid_edges(rows, columns):
    indices = np.arange(rows * columns).reshape(rows, columns)
    horizontal_edges = np.stack([indices[:, :-1].ravel(), indices[:, 1:].ravel()], axis=1)
    vertical_edges = np.stack([indices[:-1].ravel(), indices[1:].ravel()], axis=1)
    return np.concatenate([horizontal_edges, vertical_edges])


def make_spin_glass(seed, rows, columns, coupling=1.0, field=0.5):
    """Return a spin glass with couplings and fields uniform in ±`coupling` and ±`field`."""
    rng = np.random.default_rng(seed)
    edges, spins = make_grid_edges(rows, columns), np.array([-1.0, 1.0])
    unary = rng.uniform(-field, field, (rows * columns, 1)) * spins
    tables = rng.uniform(-coupling, coupling, (len(edges), 1, 1)) * np.outer(spins, spins)
    return FactorModel.from_pairwise(unary, edges, tables, log=True)
