"""Expansion and swap moves (Boykov, Veksler and Zabih 2001), on networks that keep their flow.

Each label has its own residual network (Alahari, Kohli and Torr 2008). An expansion rebuilds it
only around the variables that changed since that label's last move, and searches only from there.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints
from semx.factors.model import FactorModel
from semx.inference.graph.adjacency import Indices
from semx.inference.graph_cut import move_kernels
from semx.inference.graph_cut.energy import MAX_FINITE_COST, Energy
from semx.inference.graph_cut.min_cut import BYTES_PER_EDGE, BYTES_PER_NODE, MaxFlow
from semx.inference.graph_cut.move_kernels import CURRENT_STATE, NO_EDGE, TARGET_STATE, Move
from semx.inference.message_passing.dynamic_range import bound_magnitude
from semx.inference.runtime.threads import Deadline

# `find_truncated_edge` tests the edges of this many variables.
SAMPLE_SIZE = 256
# Costs are rounded to this many bits of the largest one, which leaves room for exact sums.
COST_BITS = 42
# Bits after the binary point. The minimum keeps a huge penalty from hiding all other costs, and
# the maximum keeps the scale finite.
MIN_UNIT_BITS = 30
MAX_UNIT_BITS = 900


class _Network(NamedTuple):
    """The capacities of one move, and the states for which they were computed."""

    excess: Floats
    residuals: Floats
    states: Indices


def count_flow_bytes(model: FactorModel) -> int:
    """Return the memory of one maximum flow on the graph of `model`."""
    graph_bytes = BYTES_PER_NODE * model.n_variables + BYTES_PER_EDGE * model.n_factors
    return graph_bytes + _count_network_bytes(model.n_variables, model.n_factors)


def _count_network_bytes(node_count: int, edge_count: int) -> int:
    """Return the memory of one label's residual network."""
    return 12 * node_count + 16 * edge_count


class MoveSearch:
    """Improves `states` by moves. The labels that fit in `max_bytes` keep their networks.

    Attributes
    ----------
    states : (n,) int32
    label_count : int
    max_cost : float
        The cost of a hard zero.
    truncated_edge : int
        An edge that some move had to truncate, or `NO_EDGE`.
    """

    def __init__(self, energy: Energy, states: Ints, max_bytes: int, deadline: Deadline) -> None:
        node_count, edge_count = len(states), len(energy.edges)
        self._energy, self._deadline = energy, deadline
        self._max_flow = MaxFlow(node_count, energy.edges)
        self.label_count, self.truncated_edge = int(energy.cardinalities.max()), NO_EDGE
        self.set_states(states)
        magnitude = bound_magnitude(energy.log_unary, energy.log_tables, energy.strengths)
        # A hard zero costs more than all finite terms together.
        self.max_cost = min(MAX_FINITE_COST, 2 * (node_count + edge_count) * (magnitude or 1))
        exponent = COST_BITS - math.frexp(magnitude)[1]
        self._units_per_nat = 2.0 ** min(max(exponent, MIN_UNIT_BITS), MAX_UNIT_BITS)
        # The last network serves the swaps and the remaining labels.
        count = 1 + min(self.label_count, max_bytes // _count_network_bytes(node_count, edge_count))
        self._networks = _Network(
            np.empty((count, node_count)),
            np.empty((count, 2 * edge_count)),
            np.empty((count, node_count), np.int32),
        )
        self._has_flow = np.zeros(count, bool)

    def set_states(self, states: Ints) -> None:
        """Continue from other `states`."""
        self.states, self._proposal = states.astype(np.int32), states.astype(np.int32)

    def find_truncated_edge(self) -> int:
        """Return an edge that an expansion would truncate, among a sample, or `NO_EDGE`."""
        is_sampled = np.zeros(len(self.states), bool)
        is_sampled[:: 1 + len(is_sampled) // SAMPLE_SIZE] = True
        nodes = np.flatnonzero(is_sampled)
        for label in range(self.label_count):
            self._update_network(self._make_move(CURRENT_STATE, label), -1, nodes, is_sampled)
            if self.truncated_edge != NO_EDGE or self._deadline.expired():
                break
        return self.truncated_edge

    def run_expansions(self) -> tuple[float, bool]:
        """Expand each label. Returns the gain, and whether that ended before the deadline."""
        gain = 0.0
        for label in range(self.label_count):
            index = label if label < len(self._has_flow) - 1 else -1
            is_stale = np.full(len(self.states), not self._has_flow[index])
            if self._has_flow[index]:
                arguments = self.states, self._networks.states[index], is_stale
                move_kernels.mark_stale_nodes(self._max_flow.tree, *arguments)
            elif index >= 0:
                self._networks.states[index] = self.states
            move_gain = self._run_move(self._make_move(CURRENT_STATE, label), index, is_stale)
            if move_gain is None:
                return gain, False
            gain, self._has_flow[index] = gain + move_gain, index >= 0
        return gain, True

    def run_swaps(self) -> tuple[float, bool]:
        """Swap each pair of labels that meet at an edge. Returns what `run_expansions` does."""
        gain, (first, second) = 0.0, self.states[self._energy.edges].T.astype(np.int64)
        keys = np.minimum(first, second) * self.label_count + np.maximum(first, second)
        for key in np.unique(keys[first != second]).tolist():
            move = self._make_move(*divmod(key, self.label_count))
            is_member = (self.states == move.first_label) | (self.states == move.second_label)
            move_gain = self._run_move(move, -1, is_member)
            if move_gain is None:
                return gain, False
            gain += move_gain
        return gain, True

    def fuse(self, states: Ints) -> None:
        """Let each variable choose its entry of `states` (Lempitsky et al. 2010)."""
        move = self._make_move(CURRENT_STATE, TARGET_STATE)
        move = move._replace(target_states=states.astype(np.int32))
        truncated_edge = self.truncated_edge  # A fusion truncates even a metric.
        self._run_move(move, -1, self.states != move.target_states)
        self.truncated_edge = truncated_edge

    def _make_move(self, first_label: int, second_label: int) -> Move:
        max_cost = min(MAX_FINITE_COST, np.rint(self.max_cost * self._units_per_nat))
        return Move(first_label, second_label, self._units_per_nat, max_cost, self.states)

    def _update_network(
        self, move: Move, index: int, nodes: Ints, is_stale: NDArray[np.bool_]
    ) -> None:
        edge = move_kernels.update_network(
            *(self._energy, self._max_flow.tree, move, self.states, nodes, is_stale),
            bool(self._has_flow[index]),
            *(self._networks.excess[index], self._networks.residuals[index]),
        )
        self.truncated_edge = max(self.truncated_edge, edge)

    def _run_move(self, move: Move, index: int, is_stale: NDArray[np.bool_]) -> float | None:
        """Update network `index` and apply its cut. Returns the gain, or None at the deadline."""
        if self._deadline.expired():
            return None
        nodes, max_flow = np.flatnonzero(is_stale), self._max_flow
        self._update_network(move, index, nodes, is_stale)
        excess, residuals = self._networks.excess[index], self._networks.residuals[index]
        max_flow.merge_excess(excess, residuals, nodes, is_stale)
        if self._has_flow[index]:  # A variable that switched and returned still has its excess.
            nodes = np.flatnonzero(excess > 0)
        max_flow.start_search(excess, nodes)
        if not max_flow.augment_flow(excess, residuals, self._deadline):
            return None
        if move.first_label == CURRENT_STATE:
            nodes = max_flow.get_visited_nodes()
        arguments = move, nodes, self.states, self._proposal
        return move_kernels.apply_cut(self._energy, max_flow.tree, *arguments)
