"""Kernels that select states, from max-product messages or by ICM. States are indexed by rank."""

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.adjacency import Indices
from semx.inference.graph.sparse_tables import DENSE
from semx.inference.message_passing.kernels.buffers import (
    INDICATOR,
    MessageBuffers,
    Record,
    Scratch,
    get_log_potential,
    get_message_offset,
    pad_size,
)
from semx.inference.message_passing.kernels.max_messages import get_table_unsigned
from semx.inference.message_passing.kernels.pruning import propagate_constraints
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    load,
    load_broadcast,
    select_greater,
    store,
)

UNASSIGNED = -1
# The penalty for a hard zero, as a fraction of the message floor. It exceeds any sum of finite
# log-potentials, and lets ICM minimize the number of violated constraints.
ZERO_PENALTY_FRACTION = 0.01
# After a gain of more than this multiple of the result, the sum has lost too many digits.
MAX_RELATIVE_GAIN = 100

_LANE_INDICES = np.arange(float(WIDTH))


@inline_jitable
def select_state(
    buffers: MessageBuffers, scratch: Scratch, node: Record, states: Indices
) -> tuple[int, float]:
    """Return the best state given assigned neighbors' states and the other neighbors' messages.

    Also returns the sum of its unary and its log-potentials with the assigned neighbors.
    ``scratch.accumulator`` has that sum for every state.
    """
    data, values, scores = buffers.node_data, scratch.accumulator, scratch.operand
    size, unary_offset = node.state_count, node.offset
    for state in range(0, size, WIDTH):
        store(values, state, load(data, unary_offset + state))
        store(scores, state, broadcast(0.0))
    for slot in range(node.first_slot, node.end_slot):
        half_edge = buffers.half_edges[np.uint64(slot)]
        neighbor_state = states[np.uint32(half_edge.neighbor)]
        if neighbor_state == UNASSIGNED:
            offset = get_message_offset(node, slot)
            for state in range(0, size, WIDTH):
                store(scores, state, load(scores, state) + load(data, offset + state))
        else:
            _add_table_slice(buffers, size, half_edge, neighbor_state, values)
    maxima, best_states = broadcast(-np.inf), broadcast(0.0)
    lane_states = load(_LANE_INDICES, 0)
    for state in range(0, size, WIDTH):
        score = load(scores, state) + load(values, state)
        best_states = select_greater(score, maxima, lane_states, best_states)
        maxima = simd.maximum(score, maxima)
        lane_states += float(WIDTH)
    best_states = select_greater(simd.reduce_max(maxima), maxima, np.inf, best_states)
    best_state = int(simd.reduce_min(best_states))
    return best_state, values[np.uint64(best_state)]


@inline_jitable
def _add_table_slice(
    buffers: MessageBuffers, size: int, half_edge: Record, neighbor_state: int, out: Floats
) -> None:
    """Add the log-potentials of `half_edge` at `neighbor_state` to `out`, with finite zeros."""
    table, is_second = get_table_unsigned(buffers, half_edge), half_edge.endpoint_index & 1
    zero_penalty = ZERO_PENALTY_FRACTION * buffers.message_floor
    if table.source_offset == INDICATOR:
        entries = buffers.entries[np.uint64(table.entry_offset + 1) :]
        for state in range(np.uint64(size)):
            simd.disable_unrolling()
            row = np.uint64(neighbor_state) if is_second else state
            column = state if is_second else np.uint64(neighbor_state)
            out[state] += zero_penalty * (entries[row].column != column)
        return
    values, offset, scale = buffers.log_tables, table.source_offset, table.scale
    if table.entry_offset == DENSE:  # The working copy is more likely to be in cache.
        values, offset, scale = buffers.table_values, table.value_offset, 1.0
    if is_second or table.entry_offset < DENSE:  # A distance table is symmetric.
        offset, stride = offset + neighbor_state * size, 1
    else:
        offset += neighbor_state
        stride = buffers.nodes[np.uint32(half_edge.neighbor)].state_count
    is_contiguous = stride == 1 and offset + pad_size(size) <= len(values)
    for state in range(0, size, WIDTH):
        if is_contiguous:
            row_values = load(values, offset + state)
        else:
            row_values = _gather(values, offset + state * stride, stride, size - 1 - state)
        store(out, state, load(out, state) + simd.maximum(row_values * scale, zero_penalty))


@inline_jitable
def _gather(values: Floats, offset: int, stride: int, last_lane: int) -> Vector:
    """Load strided values into a vector. The lanes after `last_lane` repeat its value."""
    lanes = load(_LANE_INDICES, 0)
    first = load_broadcast(values, offset)
    second = load_broadcast(values, offset + stride * min(1, last_lane))
    third = load_broadcast(values, offset + stride * min(2, last_lane))
    fourth = load_broadcast(values, offset + stride * min(3, last_lane))
    low, high = select_greater(lanes, 0.5, second, first), select_greater(lanes, 2.5, fourth, third)
    return select_greater(lanes, 1.5, high, low)


@nonallocating_kernel
def run_icm(
    buffers: MessageBuffers,
    scratch: Scratch,
    log_constant: float,
    assignments: Indices,
    rows: Ints,
    log_values: Floats,
    max_sweeps: int,
    is_pending: np.ndarray,
) -> None:
    """Refine the `rows` of `assignments` by iterated conditional modes, and update `log_values`.

    A sweep skips the nodes whose neighbors have not changed. `is_pending` is a scratch mask.
    """
    nodes, half_edges = buffers.nodes, buffers.half_edges
    zero_penalty = ZERO_PENALTY_FRACTION * buffers.message_floor
    for index in range(len(rows)):
        states, sweep, is_changed, gain = assignments[rows[index]], 0, True, 0.0
        while is_changed and sweep < max_sweeps:
            is_changed = False
            for rank in range(len(nodes)):
                if sweep == 0 or is_pending[rank]:
                    node, is_pending[rank] = nodes[rank], False
                    state, value = select_state(buffers, scratch, node, states)
                    if state != states[rank]:
                        gain += value - scratch.accumulator[states[rank]]
                        states[rank], is_changed = state, True
                        for slot in range(node.first_slot, node.end_slot):
                            simd.disable_unrolling()
                            is_pending[half_edges[slot].neighbor] = True
            sweep += 1
        log_values[rows[index]] += gain
        if gain < MAX_RELATIVE_GAIN * abs(log_values[rows[index]]) < np.inf:
            continue
        log_value = log_constant
        for rank in range(len(nodes)):
            node, state = nodes[rank], states[rank]
            log_value += buffers.node_data[np.uint64(node.offset + state)]
            for slot in range(node.first_slot, node.split_slot):
                simd.disable_unrolling()
                half_edge = half_edges[np.uint64(slot)]
                neighbor_state = states[np.uint64(half_edge.neighbor)]
                entry = get_log_potential(buffers, node, half_edge, state, neighbor_state)
                log_value += entry if entry > zero_penalty else zero_penalty
        log_values[rows[index]] = log_value


@nonallocating_kernel
def assign_with_propagation(
    buffers: MessageBuffers, scratch: Scratch, next_on_stack: Indices, order: Ints, states: Indices
) -> int:
    """Assign the ranks in `order`, and return how many succeed before a domain becomes empty."""
    for index in range(len(order)):
        rank = order[index]
        node = buffers.nodes[rank]
        states[rank], value = select_state(buffers, scratch, node, states)
        for state in range(node.state_count):
            simd.disable_unrolling()
            if state != states[rank]:
                buffers.node_data[node.offset + state] = -np.inf
        next_on_stack[rank] = -1
        if value == -np.inf or propagate_constraints(buffers, scratch, next_on_stack, rank) >= 0:
            return index
    return len(order)
