"""The elimination tree of an order, in which every factor lies on one path to a root."""

import numpy as np

from semx.factors.arrays import Ints, compute_offsets, compute_sizes
from semx.inference.elimination.plan import Hypergraph
from semx.inference.graph.union_find import find_root
from semx.inference.runtime.jit import nonallocating_kernel


def compute_elimination_tree(graph: Hypergraph, order: Ints) -> Ints:
    """Return the rank in `order` of each rank's parent, or ``len(order)`` for a root (Liu 1990)."""
    ranks = np.argsort(order)[graph.variables]
    factors = np.arange(len(graph.offsets) - 1).repeat(compute_sizes(graph.offsets))
    parents = np.full(len(order), len(order))
    _link_subtrees(
        compute_offsets(np.bincount(ranks, minlength=len(order))),
        factors[np.argsort(ranks, kind="stable")],
        np.full(len(graph.offsets), -1),
        np.arange(len(order)),
        parents,
    )
    return parents


@nonallocating_kernel
def _link_subtrees(
    factor_offsets: Ints, factors: Ints, last_ranks: Ints, ancestors: Ints, parents: Ints
) -> None:
    for rank in range(len(parents)):
        for index in range(factor_offsets[rank], factor_offsets[rank + 1]):
            if last_ranks[factors[index]] >= 0:
                root = find_root(ancestors, last_ranks[factors[index]])
                if root != rank:
                    parents[root] = ancestors[root] = rank
            last_ranks[factors[index]] = rank


def compute_subtree_sizes(parents: Ints) -> list[int]:
    """Return the number of variables in each rank's subtree."""
    sizes = [1] * (len(parents) + 1)
    for rank, parent in enumerate(parents.tolist()):
        sizes[parent] += sizes[rank]
    return sizes[:-1]


def compute_postorder(graph: Hypergraph, order: Ints) -> Ints:
    """Return an order with the same clusters as `order`, in which each subtree is contiguous."""
    parents = compute_elimination_tree(graph, order)
    sizes, parent_list = compute_subtree_sizes(parents), parents.tolist()
    next_ends, new_ranks = [0] * len(order) + [len(order)], [0] * len(order)
    for rank in reversed(range(len(order))):
        new_ranks[rank] = next_ends[rank] = next_ends[parent_list[rank]] - 1
        next_ends[parent_list[rank]] -= sizes[rank]
    return order[np.argsort(new_ranks)]
