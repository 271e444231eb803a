"""Kernels that update the flow network of a move, and apply its minimum cut.

In a move each variable chooses between two states, and takes the second on the source side. The
expansion of a label offers each variable its current state and that label. The swap of two labels
offers both to the variables that have one of them. A fusion offers the current state and that of
another assignment.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.adjacency import Indices
from semx.inference.graph_cut.energy import Energy
from semx.inference.graph_cut.search_tree import FREE, SearchTree, reverse_arc
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling

# The first label of an expansion.
CURRENT_STATE = -1
# The second label of a fusion.
TARGET_STATE = -2
NO_EDGE = -1
# Rounding four costs can make the capacity of a submodular edge negative by this much.
MAX_ROUNDING_UNITS = 2


class Move(NamedTuple):
    """The labels of a move, and the units of its costs.

    Costs are integers, so flows are exact and a tie never changes a state.

    Attributes
    ----------
    first_label, second_label : int
    units_per_nat, max_cost : float
        The scale of the costs, and the cost of a hard zero in those units.
    target_states : (n,) int32
        The other assignment of a fusion.
    """

    first_label: int
    second_label: int
    units_per_nat: float
    max_cost: float
    target_states: Indices


@inline_jitable
def _get_state_pair(energy: Energy, move: Move, states: Indices, node: int) -> tuple[int, int]:
    """Return the two states that `move` offers `node`. `second_label` is the higher label."""
    state = states[node]
    if move.second_label == TARGET_STATE:
        return state, move.target_states[node]
    if move.second_label >= energy.cardinalities[node]:
        return state, state
    if move.first_label == CURRENT_STATE:
        return state, move.second_label
    if state == move.first_label or state == move.second_label:
        return move.first_label, move.second_label
    return state, state


@inline_jitable
def _get_cost(move: Move, log_values: Floats, index: int, scale: float) -> float:
    cost = np.rint(-scale * move.units_per_nat * log_values[np.uint64(index)])
    return cost if cost < move.max_cost else move.max_cost


@inline_jitable
def _get_table_layout(
    energy: Energy, arc: int, tail: int, head: int
) -> tuple[int, int, int, float]:
    """Return the offset of the table of `arc`, the strides of `tail` and `head`, and its scale."""
    edge, is_second = np.uint32(arc >> 1), arc & 1
    tail_stride = 1 if is_second else energy.cardinalities[head]
    head_stride = energy.cardinalities[tail] if is_second else 1
    return energy.table_starts[edge], tail_stride, head_stride, energy.strengths[edge]


@inline_jitable
def _rescale_residual(residuals: Floats, arc: int, capacity: float) -> float:
    """Return the part of its edge's new `capacity` for `arc`, in its previous ratio."""
    forward, total = residuals[arc], residuals[arc] + residuals[reverse_arc(arc)]
    if total == capacity:
        return forward
    return np.rint(capacity * (forward / total if total > 0 else 0.5))


@nonallocating_kernel
def mark_stale_nodes(
    tree: SearchTree, states: Indices, network_states: Indices, is_stale: NDArray[np.bool_]
) -> None:
    """Mark each node whose state differs from `network_states` and its neighbors; update those."""
    for index in range(len(states)):
        if states[index] != network_states[index]:
            network_states[index], is_stale[index] = states[index], True
            for slot in range(tree.nodes[index].first_slot, tree.nodes[index].end_slot):
                disable_unrolling()
                is_stale[tree.slots[slot].head] = True


@nonallocating_kernel
def update_network(
    energy: Energy,
    tree: SearchTree,
    move: Move,
    states: Indices,
    stale_nodes: Ints,
    is_stale: NDArray[np.bool_],
    keep_flow: bool,
    excess: Floats,
    residuals: Floats,
) -> int:
    """Recompute the capacities at the sorted `stale_nodes`; return a truncated edge or `NO_EDGE`.

    An edge with costs [[a, b], [c, d]] has a capacity of b + c - a - d, which its two arcs can
    divide in any ratio. With `keep_flow` they keep their previous ratio, so that the network stays
    close to a maximum flow. If the capacity is negative, b or c is raised until it is zero
    (Rother et al. 2005). That never raises the current cost, so no move makes it worse.
    """
    truncated_edge, log_tables = NO_EDGE, energy.log_tables
    for index in range(len(stale_nodes)):
        i = np.uint32(stale_nodes[index])
        i0, i1 = _get_state_pair(energy, move, states, i)
        gain = _get_cost(move, energy.log_unary, energy.state_offsets[i] + i0, 1.0)
        gain -= _get_cost(move, energy.log_unary, energy.state_offsets[i] + i1, 1.0)
        for slot in range(tree.nodes[i].first_slot, tree.nodes[i].end_slot):
            j, arc = tree.slots[slot].head, tree.slots[slot].arc
            if j > i and is_stale[j]:
                continue
            j0, j1 = _get_state_pair(energy, move, states, j)
            offset, i_stride, j_stride, scale = _get_table_layout(energy, arc, i, j)
            a = _get_cost(move, log_tables, offset + i0 * i_stride + j0 * j_stride, scale)
            b = _get_cost(move, log_tables, offset + i0 * i_stride + j1 * j_stride, scale)
            c = _get_cost(move, log_tables, offset + i1 * i_stride + j0 * j_stride, scale)
            d = _get_cost(move, log_tables, offset + i1 * i_stride + j1 * j_stride, scale)
            capacity = (b - a) + (c - d)
            if capacity < 0:
                if capacity < -MAX_ROUNDING_UNITS:
                    truncated_edge = np.int64(arc >> 1)  # type: ignore[assignment]
                i_is_second, j_is_second = states[i] == i1, states[j] == j1
                is_c_raised = (arc + move.second_label) & 1 == 1
                is_c_raised = j_is_second if i_is_second != j_is_second else is_c_raised
                c, capacity = c - capacity if is_c_raised else c, 0.0
            forward = _rescale_residual(residuals, arc, capacity) if keep_flow else capacity / 2
            residuals[arc], residuals[reverse_arc(arc)] = forward, capacity - forward
            cost_i = c - a - forward
            gain -= cost_i
            if is_stale[j]:
                excess[j] -= d - a - cost_i
        excess[i] = gain
    return truncated_edge


@nonallocating_kernel
def apply_cut(
    energy: Energy, tree: SearchTree, move: Move, nodes: Ints, states: Indices, proposal: Indices
) -> float:
    """Give `nodes` the states of the cut if that raises the log value, and return the gain.

    `proposal` is scratch space that equals `states` before and after the call.
    """
    gain, log_tables = 0.0, energy.log_tables
    for index in range(len(nodes)):
        i = np.uint32(nodes[index])
        i0, i1 = _get_state_pair(energy, move, states, i)
        proposal[i] = i0 if tree.nodes[i].status == FREE else i1
    for index in range(len(nodes)):
        i = np.uint32(nodes[index])
        if proposal[i] != states[i]:
            offset = energy.state_offsets[i]
            change = _get_cost(move, energy.log_unary, offset + states[i], 1.0)
            gain += change - _get_cost(move, energy.log_unary, offset + proposal[i], 1.0)
            for slot in range(tree.nodes[i].first_slot, tree.nodes[i].end_slot):
                j, arc = tree.slots[slot].head, tree.slots[slot].arc
                if j < i or proposal[j] == states[j]:
                    offset, i_stride, j_stride, scale = _get_table_layout(energy, arc, i, j)
                    old_entry = offset + states[i] * i_stride + states[j] * j_stride
                    new_entry = offset + proposal[i] * i_stride + proposal[j] * j_stride
                    change = _get_cost(move, log_tables, old_entry, scale)
                    gain += change - _get_cost(move, log_tables, new_entry, scale)
    is_improved = gain > 0
    for index in range(len(nodes)):
        disable_unrolling()
        i = np.uint32(nodes[index])
        states[i] = proposal[i] = proposal[i] if is_improved else states[i]
    return gain / move.units_per_nat if is_improved else 0.0
