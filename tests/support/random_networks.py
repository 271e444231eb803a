"""Seeded random pgmpy networks with integer names, and their joint log tables by enumeration."""

import numpy as np
from networks import build_markov_network
from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
from pgmpy.models import DiscreteBayesianNetwork


def make_random_bayesian_network(seed, variable_count=7, scale=1.0, zero_fraction=0.0):
    """Return up to three parents for each variable, with shuffled nodes and CPDs."""
    rng, network = np.random.default_rng(seed), DiscreteBayesianNetwork()
    cardinalities = rng.choice([1, 2, 2, 3, 4], variable_count).tolist()
    network.add_nodes_from(rng.permutation(variable_count).tolist())
    for child in rng.permutation(variable_count).tolist():
        parents = rng.permutation(child)[: rng.integers(4)].tolist()
        sizes = [cardinalities[parent] for parent in parents]
        table = np.exp(
            scale * rng.uniform(-1, 1, (cardinalities[child], np.prod(sizes, dtype=int)))
        )
        table[(rng.random(table.shape) < zero_fraction) & (table < table.max(axis=0))] = 0
        network.add_edges_from([(parent, child) for parent in parents])
        network.add_cpds(TabularCPD(child, len(table), table / table.sum(axis=0), parents, sizes))
    return network


def make_random_markov_network(seed, variable_count=7, scale=1.0, zero_fraction=0.0):
    """Return a possibly disconnected, possibly infeasible network whose scopes may repeat."""
    rng = np.random.default_rng(seed)
    cardinalities = rng.choice([1, 2, 2, 3, 4], variable_count)
    scopes = [rng.permutation(variable_count)[: rng.integers(1, 4)] for _ in range(seed % 9)]
    factors = []
    for scope in [*scopes, *np.arange(variable_count)[:, None]]:
        table = np.exp(scale * rng.uniform(-1, 1, cardinalities[scope]))
        table[(rng.random(table.shape) < zero_fraction) & (table < table.max())] = 0
        factors.append(DiscreteFactor(scope.tolist(), table.shape, table))
    return build_markov_network(factors)


def enumerate_log_joint(network, evidence=None, likelihoods=()):
    """Return the unnormalized log table, with the axis `v` for the variable named `v`."""
    factors = network.cpds if isinstance(network, DiscreteBayesianNetwork) else network.factors
    sizes = dict(pair for f in factors for pair in zip(f.variables, f.values.shape, strict=True))
    states = np.indices([sizes[variable] for variable in sorted(sizes)])
    log_joint = np.zeros(states.shape[1:])
    with np.errstate(divide="ignore"):
        for factor in [*factors, *likelihoods]:
            log_joint += np.log(factor.values[tuple(states[factor.variables])])
    for variable, state in (evidence or {}).items():
        log_joint[states[variable] != state] = -np.inf
    return log_joint
