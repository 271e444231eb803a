"""The order in which message passing visits the factors of a forest."""

import numpy as np

from semx.factors.arrays import Ints, compute_sizes
from semx.factors.factor_set import FactorSet
from semx.inference.runtime.jit import nonallocating_kernel


def compute_forest_heights(factors: FactorSet) -> Ints | None:
    """Return each factor's height above the leaves, or None if the factor graph has a cycle.

    A pass by ascending height and one by descending height compute every message exactly.
    """
    variable_count, arities = len(factors.cardinalities), compute_sizes(factors.scope_offsets)
    node_count = variable_count + len(arities)
    if len(factors.scope_variables) >= node_count > 0:
        return None
    factor_nodes = np.arange(variable_count, node_count).repeat(arities)
    endpoints = np.concatenate([factors.scope_variables, factor_nodes])
    neighbor_sums = np.zeros(node_count, np.int64)
    np.add.at(neighbor_sums, endpoints, np.concatenate([factor_nodes, factors.scope_variables]))
    degrees, heights = np.bincount(endpoints, minlength=node_count), np.zeros(node_count, np.int64)
    _remove_leaves(degrees, neighbor_sums, heights, np.empty(node_count, np.int64))
    return None if degrees.any() else heights[variable_count:]


@nonallocating_kernel
def _remove_leaves(degrees: Ints, neighbor_sums: Ints, heights: Ints, queue: Ints) -> None:
    """Remove leaves breadth first. The sum of a leaf's remaining neighbors is its parent."""
    head = tail = 0
    for node in range(len(degrees)):
        if degrees[node] == 1:
            queue[tail], tail = node, tail + 1
    while head < tail:
        node, head = queue[head], head + 1
        if degrees[node] == 1:
            parent, degrees[node] = neighbor_sums[node], 0
            neighbor_sums[parent] -= node
            degrees[parent] -= 1
            heights[parent] = heights[node] + 1
            if degrees[parent] == 1:
                queue[tail], tail = parent, tail + 1
