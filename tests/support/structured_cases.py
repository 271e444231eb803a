"""Structured factors with tables that are computed independently, entry by entry."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from semx.factors import (
    AndFactor,
    CardinalityFactor,
    FactorModel,
    NoisyOrFactor,
    OrFactor,
    ParityFactor,
    SparseFactor,
    StructuredFactor,
)

FACTOR_TYPES = [
    "parity",
    "or",
    "and",
    "cardinality",
    "range",
    "noisy-or",
    "sparse",
    "default",
    "custom",
]
BINARY_TYPES = FACTOR_TYPES[:6]


@dataclass(frozen=True)
class SortedFactor(StructuredFactor):
    """Forbids a decrease, and penalizes each increase."""

    penalty: float

    def get_transition(self, state, axis, value, arity):
        return value, -math.inf if value < state else -self.penalty * (value > state)


def tabulate(shape, function):
    values = [function(states) for states in itertools.product(*map(range, shape))]
    with np.errstate(divide="ignore"):
        return np.log(np.array(values, float)).reshape(shape)


def make_factor(factor_type, shape, rng):
    """Return a random structured factor and its log table."""
    arity = len(shape)
    match factor_type:
        case "parity":
            odd = bool(rng.integers(2))
            return ParityFactor(odd), tabulate(shape, lambda x: sum(x) % 2 == odd)
        case "or":
            return OrFactor(), tabulate(shape, lambda x: any(x[:-1]) == x[-1])
        case "and":
            return AndFactor(), tabulate(shape, lambda x: all(x[:-1]) == x[-1])
        case "cardinality":
            potentials = rng.exponential(size=arity + 1) * (rng.random(arity + 1) < 0.8)
            potentials[rng.integers(arity + 1)] = 1
            factor = CardinalityFactor(potentials=potentials)
            return factor, tabulate(shape, lambda x: potentials[sum(x)])
        case "range":
            low, high = sorted(rng.integers(arity + 1, size=2).tolist())
            factor = CardinalityFactor(min_count=low, max_count=None if high == arity else high)
            return factor, tabulate(shape, lambda x: low <= sum(x) <= high)
        case "noisy-or":
            probabilities = np.clip(rng.uniform(-0.1, 1.1, arity - 1), 0, 1)
            leak = rng.choice([0, 0.1])

            def get_probability(x):
                failure = (1 - leak) * np.prod((1 - probabilities) ** np.array(x[:-1]))
                return 1 - failure if x[-1] else failure

            return NoisyOrFactor(probabilities, leak), tabulate(shape, get_probability)
        case "sparse" | "default":
            rows = np.unique(rng.integers(shape, size=(2 * arity, arity)), axis=0)
            rows = rng.permutation(rows)
            potentials = rng.exponential(size=len(rows))
            default = 0.3 if factor_type == "default" else 0
            lookup = dict(zip(map(tuple, rows.tolist()), potentials, strict=True))
            factor = SparseFactor(rows, potentials=potentials, default_potential=default)
            return factor, tabulate(shape, lambda x: lookup.get(x, default))
    return SortedFactor(0.5), tabulate(
        shape, lambda x: (list(x) == sorted(x)) * math.exp(-0.5 * len(set(x) - {0}))
    )


def make_model_pair(factor_types, arity, seed, variable_count=9, edge_count=3, scale=1.0):
    """Return a random model with one structured factor of each type, and its dense equivalent."""
    rng = np.random.default_rng(seed)
    cardinalities = np.array([2] * variable_count + [3, 1])
    structured, dense = [], []
    for factor_type in factor_types:
        candidate_count = variable_count if factor_type in BINARY_TYPES else len(cardinalities)
        scope = rng.permutation(candidate_count)[:arity]
        factor, log_table = make_factor(factor_type, tuple(cardinalities[scope]), rng)
        structured.append((scope, factor))
        dense.append((scope, log_table))
    scopes = [rng.permutation(len(cardinalities))[:2] for _ in range(edge_count)] + [[0], [0], []]
    tables = [(scope, rng.normal(0, 0.5, cardinalities[scope])) for scope in scopes]
    unary = rng.normal(0, scale, cardinalities.sum())
    return tuple(
        FactorModel.from_factors(
            cardinalities, [tables[0], *factors, *tables[1:]], True, unary=unary
        )
        for factors in (structured, dense)
    )


def compute_log_joint(model):
    """Return the log value of every assignment, with an axis for each variable."""
    log_joint = np.zeros(model.cardinalities)
    for scope, log_table in model.log_factors():
        shape = np.ones(model.n_variables, int)
        shape[list(scope)] = log_table.shape
        log_joint += log_table.transpose(np.argsort(scope)).reshape(shape)
    return log_joint


def make_tree_pair(factor_type, seed, scale):
    """Return a random forest with some evidence, as a structured model and as a dense one."""
    rng = np.random.default_rng(seed)
    cardinalities, structured, dense = [2], [], []
    for arity in rng.permutation([1 + seed % 7, 2, 3]):
        is_binary = factor_type in BINARY_TYPES or arity > 4
        parent = rng.choice(np.flatnonzero(np.array(cardinalities) == 2))
        scope = rng.permutation(
            [parent, *range(len(cardinalities), len(cardinalities) + arity - 1)]
        )
        cardinalities += [2 if is_binary else rng.integers(1, 4) for _ in range(arity - 1)]
        factor, log_table = make_factor(factor_type, tuple(np.take(cardinalities, scope)), rng)
        structured.append((scope, factor))
        dense.append((scope, log_table))
    tables = []
    if seed % 2:
        cardinalities.append(3)
        pair = np.where(rng.random((2, 3)) < 0.2, -np.inf, rng.normal(0, scale, (2, 3)))
        tables = [((0, len(cardinalities) - 1), pair), ((), 0.5), ((0,), [0, scale])]
    unary = rng.normal(0, scale, sum(cardinalities))
    evidence = {v: rng.integers(k) for v, k in enumerate(cardinalities) if rng.random() < 0.15}
    return tuple(
        FactorModel.from_factors(cardinalities, factors + tables, True, unary=unary).condition(
            evidence
        )
        for factors in (structured, dense)
    )
