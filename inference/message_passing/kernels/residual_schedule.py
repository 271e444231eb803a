"""The residual schedule (Elidan et al. 2006): the node whose input changed most sends next."""

import numpy as np

from semx.factors.arrays import Floats
from semx.inference.message_passing.kernels.buffers import (
    BELIEF_ROW,
    FIRST_MESSAGE_ROW,
    MessageBuffers,
    Record,
    Scratch,
    get_row_offset,
)
from semx.inference.message_passing.kernels.max_messages import compute_sum_or_max_message
from semx.inference.message_passing.kernels.messages import update_belief
from semx.inference.message_passing.kernels.sweeps import store_message
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, broadcast, load, select_greater

# The weight of a change in an improbable state. It is positive so that no node is starved.
MIN_STATE_WEIGHT = 1e-9


def make_priority_tree(n_nodes: int) -> Floats:
    """Return a tournament tree in which every node has infinite priority.

    Entry ``k`` is the maximum of entries ``2 k`` and ``2 k + 1``. The second half are the leaves.
    """
    return np.full(2 * max(1, n_nodes), np.inf)


@nonallocating_kernel
def send_by_priority(
    buffers: MessageBuffers,
    scratch: Scratch,
    priorities: Floats,
    message_count: int,
    damping: float,
) -> None:
    """Update the node of highest priority until at least `message_count` messages are sent."""
    leaf_count = len(buffers.nodes)
    while message_count > 0:
        leaf = 1
        while leaf < leaf_count:
            leaf = 2 * leaf + (priorities[2 * leaf + 1] > priorities[2 * leaf])
        node, remaining_change = buffers.nodes[leaf - leaf_count], 0.0
        update_belief(buffers, node)
        for slot in range(node.first_slot, node.end_slot):
            half_edge = buffers.half_edges[slot]
            compute_sum_or_max_message(buffers, scratch, node, slot)
            change = _measure_change(buffers, scratch.message, half_edge)
            store_message(buffers, scratch.message, half_edge, damping, buffers.node_data)
            receiver_leaf = leaf_count + half_edge.neighbor
            priority = priorities[receiver_leaf] + (1 - damping) * change
            _set_priority(priorities, receiver_leaf, priority)
            remaining_change += damping * change
        _set_priority(priorities, leaf, remaining_change)
        message_count -= node.end_slot - node.first_slot + (node.end_slot == node.first_slot)


@inline_jitable
def _measure_change(buffers: MessageBuffers, message: Floats, half_edge: Record) -> float:
    """Return the maximum change of a log message, weighted by the receiver's old or new belief."""
    data, receiver = buffers.node_data, buffers.nodes[half_edge.neighbor]
    belief_offset = get_row_offset(receiver, BELIEF_ROW)
    old_offset = get_row_offset(receiver, FIRST_MESSAGE_ROW + half_edge.reverse_index)
    old_maxima = new_maxima = broadcast(-np.inf)
    for state in range(0, receiver.state_count, WIDTH):
        belief = load(data, belief_offset + state)
        old_maxima = simd.maximum(old_maxima, belief)
        new_belief = belief + load(message, state) - load(data, old_offset + state)
        new_maxima = simd.maximum(new_maxima, new_belief)
    old_max = simd.reduce_max(old_maxima)
    shift = simd.reduce_max(new_maxima) - old_max
    max_changes = broadcast(0.0)
    for state in range(0, receiver.state_count, WIDTH):
        belief = load(data, belief_offset + state) - old_max
        delta = load(message, state) - load(data, old_offset + state) - shift
        weight = simd.exp(simd.maximum(belief, belief + delta)) + MIN_STATE_WEIGHT
        change = simd.minimum(simd.maximum(delta, 0.0 - delta), 1.0) * weight
        change = select_greater(load(data, receiver.offset + state), -np.inf, change, 0.0)
        max_changes = simd.maximum(max_changes, change)
    return simd.reduce_max(max_changes)


@inline_jitable
def _set_priority(priorities: Floats, index: int, priority: float) -> None:
    """Set the leaf at `index`, and update its ancestors."""
    while index > 1:
        priorities[index] = priority
        priority = priority if priority > priorities[index ^ 1] else priorities[index ^ 1]
        index >>= 1
