"""Random Bayesian networks, incomplete data from them, and their joint tables."""

import numpy as np
import pandas as pd
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork


def make_random_cpd_table(rng, shape, zero_fraction=0.0):
    """Return a table of `shape` that sums to 1 over its first axis."""
    table = rng.random(shape) + 0.05
    table[(rng.random(shape) < zero_fraction) & (table < table.max(axis=0))] = 0
    return table / table.sum(axis=0)


def build_cpd(scope, table, state_names):
    return TabularCPD(
        scope[0],
        len(table),
        table.reshape(len(table), -1),
        scope[1:] or None,
        table.shape[1:] or None,
        dict(zip(scope, state_names, strict=True)),
    )


def make_random_network(seed, node_count=7, cardinality_range=(1, 3), zero_fraction=0.0):
    """Return a possibly disconnected network over "v0", "v1", ..., in no topological order."""
    rng = np.random.default_rng(seed)
    cardinalities = rng.integers(*cardinality_range, node_count, endpoint=True)
    network, order = DiscreteBayesianNetwork(), rng.permutation(node_count)
    network.add_nodes_from([f"v{index}" for index in range(node_count)])
    for position, child in enumerate(order):
        parents = rng.permutation(order[:position])[: rng.integers(4)]
        network.add_edges_from([(f"v{parent}", f"v{child}") for parent in parents])
        family = [child, *parents]
        table = make_random_cpd_table(rng, cardinalities[family], zero_fraction)
        state_names = [[f"s{state}" for state in range(size)] for size in table.shape]
        network.add_cpds(build_cpd([f"v{index}" for index in family], table, state_names))
    return network


def compute_joint(network):
    """Return the product of the CPDs, with an axis for each node."""
    nodes, operands = list(network), []
    for cpd in network.cpds:
        operands += [cpd.values, [nodes.index(name) for name in cpd.variables]]
    return np.einsum(*operands, range(len(nodes)))


def draw_incomplete_states(joint, rng, row_count, missing_fraction):
    """Return (row_count, n) states drawn from `joint`, with -1 for a missing value."""
    indices = rng.choice(joint.size, row_count, p=joint.ravel() / joint.sum())
    states = np.stack(np.unravel_index(indices, joint.shape), axis=1)
    return np.where(rng.random(states.shape) < missing_fraction, -1, states)


def build_frame(network, states):
    """Return `states` as a DataFrame of the state names of `make_random_network`."""
    cells = [[None if state < 0 else f"s{state}" for state in row] for row in states]
    return pd.DataFrame(cells, columns=list(network))


def mask_joint(joint, row_states, fill_value=0.0):
    """Return `joint` with `fill_value` wherever it contradicts the observed `row_states`."""
    for indices, state in zip(np.indices(joint.shape, sparse=True), row_states, strict=True):
        joint = np.where((state < 0) | (indices == state), joint, fill_value)
    return joint


def compute_flat_marginals(probabilities):
    """Concatenate the marginal of each axis."""
    axes = range(probabilities.ndim)
    return np.concatenate([[], *(np.einsum(probabilities, axes, [axis]) for axis in axes)])
