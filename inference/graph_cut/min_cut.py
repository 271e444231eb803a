"""The minimum s-t cut, by the max-flow algorithm of Boykov and Kolmogorov (2004) with one tree.

A search tree grows from the source along arcs with residual capacity. When it reaches a node with
capacity to the sink, the path is augmented. Nodes behind a saturated arc become orphans, which find
a new parent or leave the tree. No tree grows from the sink, so a search that continues an earlier
flow (Kohli and Torr 2005) visits only the surroundings of its roots.

Edge ``e`` has arc ``2 e`` from its first endpoint, and arc ``2 e + 1`` from its second.
"""

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.inference.graph_cut import search_tree
from semx.inference.graph_cut.search_tree import (
    FORCED_COUNT,
    FREE,
    NODE,
    SLOT,
    VISITED_COUNT,
    SearchTree,
)
from semx.inference.runtime.threads import Deadline

# Arcs scanned between deadline checks: milliseconds, or more where augmenting paths are long.
DEADLINE_CHECK_ARCS = 2**17
# The memory of a `MaxFlow`, without the capacities.
BYTES_PER_NODE = 48
BYTES_PER_EDGE = 16

_NO_PAIRS = np.empty((0, 2), np.int64)


class MaxFlow:
    """Computes maximum flows for any capacities on one graph, with (m, 2) `edges`.

    The capacities are two arrays that become the residual network: `excess` has each node's
    capacity from the source minus that to the sink, and `residuals` each arc's capacity.
    """

    def __init__(self, node_count: int, edges: Ints) -> None:
        nodes, endpoints = np.zeros(node_count, NODE), edges.astype(np.uint32).ravel()
        offsets = compute_offsets(np.bincount(edges.ravel(), minlength=node_count))
        nodes["first_slot"] = nodes["end_slot"] = offsets[:-1]
        lists = np.empty((3, node_count), np.uint32)
        slots, counters = np.empty(len(endpoints), SLOT), np.zeros(FORCED_COUNT + 1, np.int64)
        self.tree = SearchTree(nodes, slots, lists[0], lists[1], lists[2], counters)
        self._step_count = 1 + DEADLINE_CHECK_ARCS * (node_count + 1) // (
            node_count + len(slots) + 1
        )
        search_tree.fill_slots(nodes, slots, endpoints)

    def merge_excess(
        self, excess: Floats, residuals: Floats, nodes: Ints, is_included: NDArray[np.bool_]
    ) -> None:
        """Push the excess of each of the sorted `nodes` to the later ones, and then back.

        This changes no cut. Small excesses of opposite sign cancel, and the rest collects where
        arcs saturate, so a search needs several times fewer paths. `is_included` masks `nodes`.
        """
        search_tree.merge_excess(self.tree, excess, residuals, nodes, is_included)

    def start_search(self, excess: Floats, candidates: Ints) -> None:
        """Clear the tree, and make roots of the `candidates` whose excess is positive."""
        search_tree.start_search(self.tree, excess, candidates)

    def augment_flow(
        self, excess: Floats, residuals: Floats, deadline: Deadline, forced_pairs: Ints = _NO_PAIRS
    ) -> bool:
        """Augment until the tree is the source side of a minimum cut; return False at `deadline`.

        After that, each of the (k, 2) `forced_pairs` that has no node in the tree in turn gets
        infinite capacities, from the source and to the sink, and the search continues.
        """
        self.tree.counters[FORCED_COUNT] = 0
        while not search_tree.augment_flow(
            self.tree, excess, residuals, forced_pairs, self._step_count
        ):
            if deadline.expired():
                return False
        return True

    def get_source_side(self) -> NDArray[np.bool_]:
        """Return a mask of the nodes in the tree."""
        return self.tree.nodes["status"] != FREE

    def get_visited_nodes(self) -> Ints:
        """Return the nodes that have been in the tree since `start_search`."""
        return self.tree.visited[: self.tree.counters[VISITED_COUNT]].astype(np.int64)


def find_source_side(
    excess: Floats, edges: Ints, residuals: Floats, deadline: Deadline
) -> NDArray[np.bool_] | None:
    """Return a mask of the nodes on the source side of every minimum cut, or None at `deadline`.

    The capacities are those of `MaxFlow`, and are overwritten.
    """
    max_flow, nodes = MaxFlow(len(excess), edges), np.arange(len(excess))
    max_flow.merge_excess(excess, residuals, nodes, np.ones(len(excess), bool))
    max_flow.start_search(excess, nodes)
    is_complete = max_flow.augment_flow(excess, residuals, deadline)
    return max_flow.get_source_side() if is_complete else None
