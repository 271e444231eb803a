"""The update of one message, from node ``i`` along an edge of weight ``rho`` to node ``j``.

    m_ij(b) = log sum_a exp(theta_ij(a, b) / rho + belief_i(a) - m_ji(a))

Messages are stored as logarithms, but the sum is computed in the linear domain. An entry that
underflows there is recomputed in the log domain. `max_messages` shares the table products.
"""

import math

import numpy as np

from semx.factors.arrays import Floats
from semx.inference.message_passing.kernels.buffers import (
    BELIEF_ROW,
    FIRST_MESSAGE_ROW,
    LINEAR_SCALE,
    MessageBuffers,
    Record,
    Scratch,
    get_message_offset,
    get_row_offset,
    get_table,
    pad_size,
)
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, noinline_jitable
from semx.inference.runtime.simd import (
    EXP_CUTOFF,
    WIDTH,
    Vector,
    broadcast,
    disable_unrolling,
    load,
    load_broadcast,
    select_greater,
    store,
)

# In a float64 sum, a term this many nats below another is lost to rounding.
PRECISION_NATS = 40.0
# In a sum above this value, the terms that `simd.exp` flushes to zero are below rounding error.
MIN_ACCURATE_SUM = math.exp(EXP_CUTOFF + PRECISION_NATS)
# A sparse product subtracts from its background term. A result below this fraction of that term
# has lost too many digits to cancellation.
MIN_REMAINDER_FRACTION = 1e-3


@inline_jitable
def update_belief(buffers: MessageBuffers, node: Record) -> None:
    """Set ``belief = (unary + sum over edges of rho * message) / node weight``."""
    data, unary_offset, width = buffers.node_data, node.offset, pad_size(node.state_count)
    belief_offset = unary_offset + BELIEF_ROW * width
    for state in range(0, width, WIDTH):
        store(data, belief_offset + state, load(data, unary_offset + state) * node.inverse_weight)
    message_offset = unary_offset + FIRST_MESSAGE_ROW * width
    for slot in range(node.first_slot, node.end_slot):
        edge = buffers.half_edges[slot].endpoint_index >> 1
        weight = buffers.edge_weights[edge] * node.inverse_weight
        for state in range(0, width, WIDTH):
            belief = load(data, belief_offset + state)
            store(data, belief_offset + state, belief + weight * load(data, message_offset + state))
        message_offset += width


@inline_jitable
def compute_cavity(
    buffers: MessageBuffers, sender: Record, slot: int, out: Floats, out_offset: int
) -> float:
    """Write the belief of `sender` minus the message in `slot` to `out`; return its maximum."""
    data, belief_offset = buffers.node_data, get_row_offset(sender, BELIEF_ROW)
    reverse_offset = get_message_offset(sender, slot)
    maxima = broadcast(-np.inf)
    for state in range(0, sender.state_count, WIDTH):
        value = load(data, belief_offset + state) - load(data, reverse_offset + state)
        store(out, out_offset + state, value)
        maxima = simd.maximum(maxima, value)
    return simd.reduce_max(maxima)


@inline_jitable
def compute_message(buffers: MessageBuffers, scratch: Scratch, sender: Record, slot: int) -> float:
    """Write the normalized message of `slot` to ``scratch.message``; return the log normalizer."""
    half_edge = buffers.half_edges[slot]
    cavity_max = compute_cavity(buffers, sender, slot, scratch.cavity, 0)
    if _compute_linear_message(buffers, scratch, sender, half_edge, cavity_max):
        return cavity_max + get_table(buffers, half_edge).log_max
    return _compute_log_message(buffers, scratch, sender, half_edge, cavity_max)


@inline_jitable
def _compute_linear_message(
    buffers: MessageBuffers, scratch: Scratch, sender: Record, half_edge: Record, cavity_max: float
) -> bool:
    """Compute the message minus ``cavity_max + table.log_max``; return whether it is accurate."""
    message, vector, receiver = scratch.message, scratch.operand, buffers.nodes[half_edge.neighbor]
    for state in range(0, sender.state_count, WIDTH):
        store(vector, state, simd.exp(load(scratch.cavity, state) - cavity_max))
    noise_level = multiply_table(buffers, vector, sender, half_edge, message)
    threshold = MIN_ACCURATE_SUM + noise_level * (1 / LINEAR_SCALE)
    minima = broadcast(np.inf)
    for state in range(0, receiver.state_count, WIDTH):
        value = load(message, state) * (1 / LINEAR_SCALE)
        value = select_greater(
            load(buffers.node_data, receiver.offset + state), -np.inf, value, 1.0
        )
        minima = simd.minimum(minima, value)
        store(message, state, simd.log(value))
    return simd.reduce_min(minima) > threshold


@inline_jitable
def multiply_table(
    buffers: MessageBuffers, vector: Floats, sender: Record, half_edge: Record, out: Floats
) -> float:
    """Write the product of the linear table and `vector` to `out`.

    Returns the level below which an entry of `out` may be rounding noise.
    """
    receiver, table = buffers.nodes[half_edge.neighbor], get_table(buffers, half_edge)
    if table.entry_offset >= 0:
        background_term = _multiply_sparse(buffers, table, vector, sender, half_edge, receiver, out)
        return MIN_REMAINDER_FRACTION * background_term
    values = buffers.table_values
    multiply_dense(values, table.value_offset, vector, sender, half_edge, receiver, out, False)
    return 0.0


@inline_jitable
def _multiply(left: Vector, right: Vector, maximize: bool) -> Vector:
    """Multiply in the max-plus semiring if `maximize` is set, otherwise as real numbers."""
    return left + right if maximize else left * right


@inline_jitable
def _add(left: Vector, right: Vector, maximize: bool) -> Vector:
    """Add in the max-plus semiring if `maximize` is set, otherwise as real numbers."""
    return simd.maximum(left, right) if maximize else left + right


@inline_jitable
def multiply_dense(
    values: Floats,
    offset: int,
    vector: Floats,
    sender: Record,
    half_edge: Record,
    receiver: Record,
    out: Floats,
    maximize: bool,
) -> None:
    """Multiply the table at `offset` in `values` by `vector`, in tiles of four rows.

    Values that a tile reads beyond the table are combined with the padding of `vector`, or are
    written to the padding of `out`.
    """
    input_size, output_size = sender.state_count, receiver.state_count
    zero = broadcast(-np.inf if maximize else 0.0)
    if half_edge.endpoint_index & 1:
        stride = input_size
        for row in range(0, output_size, WIDTH):
            a = b = c = d = zero
            for column in range(0, input_size, WIDTH):
                x, index = load(vector, column), offset + row * stride + column
                a = _add(a, _multiply(x, load(values, index), maximize), maximize)
                b = _add(b, _multiply(x, load(values, index + stride), maximize), maximize)
                c = _add(c, _multiply(x, load(values, index + 2 * stride), maximize), maximize)
                d = _add(d, _multiply(x, load(values, index + 3 * stride), maximize), maximize)
            store(
                out, row, simd.reduce_max4(a, b, c, d) if maximize else simd.reduce_sum4(a, b, c, d)
            )
    else:
        stride = output_size
        for row in range(0, input_size, WIDTH):
            a, b = load_broadcast(vector, row), load_broadcast(vector, row + 1)
            c, d = load_broadcast(vector, row + 2), load_broadcast(vector, row + 3)
            for column in range(0, output_size, WIDTH):
                index = offset + row * stride + column
                x = _multiply(a, load(values, index), maximize)
                x = _add(x, _multiply(b, load(values, index + stride), maximize), maximize)
                x = _add(x, _multiply(c, load(values, index + 2 * stride), maximize), maximize)
                x = _add(x, _multiply(d, load(values, index + 3 * stride), maximize), maximize)
                store(out, column, _add(x, load(out, column), maximize) if row else x)


@inline_jitable
def _get_entry_states(entry: Record, is_transposed: int) -> tuple[int, int]:
    """Return the sender's and the receiver's state of a sparse `entry`."""
    return (entry.column, entry.row) if is_transposed else (entry.row, entry.column)


@inline_jitable
def _multiply_sparse(
    buffers: MessageBuffers,
    table: Record,
    vector: Floats,
    sender: Record,
    half_edge: Record,
    receiver: Record,
    out: Floats,
) -> float:
    """Multiply as the background term plus one correction per entry, and return that term."""
    sums = broadcast(0.0)
    for state in range(0, sender.state_count, WIDTH):
        sums += load(vector, state)
    values, value_offset = buffers.table_values, table.value_offset
    background = values[value_offset]
    background_term = background * simd.reduce_sum(sums)
    for state in range(0, receiver.state_count, WIDTH):
        store(out, state, broadcast(background_term))
    entry_offset, is_transposed = table.entry_offset, half_edge.endpoint_index & 1
    for index in range(1, table.entry_count):
        a, b = _get_entry_states(buffers.entries[np.uint64(entry_offset + index)], is_transposed)
        out[b] += (values[np.uint64(value_offset + index)] - background) * vector[a]
    return background_term


@noinline_jitable
def _compute_log_message(
    buffers: MessageBuffers, scratch: Scratch, sender: Record, half_edge: Record, cavity_max: float
) -> float:
    """Recompute a message whose linear-domain value is inaccurate."""
    message = scratch.message
    receiver, table = buffers.nodes[half_edge.neighbor], get_table(buffers, half_edge)
    if table.entry_offset >= 0:
        compute_sparse_log_message(buffers, scratch, sender, half_edge, cavity_max)
    else:
        for state in range(receiver.state_count):
            if message[state] > EXP_CUTOFF + PRECISION_NATS:
                message[state] += cavity_max + table.log_max
            else:
                message[state] = _compute_message_entry(buffers, scratch, sender, half_edge, state)
    return normalize_message(buffers, message, receiver)


@inline_jitable
def normalize_message(buffers: MessageBuffers, message: Floats, receiver: Record) -> float:
    """Subtract the maximum over the possible states of `receiver` from `message`; return it."""
    data = buffers.node_data
    maxima = broadcast(-np.inf)
    for state in range(0, receiver.state_count, WIDTH):
        unary = load(data, receiver.offset + state)
        value = select_greater(unary, -np.inf, load(message, state), -np.inf)
        store(message, state, value)
        maxima = simd.maximum(maxima, value)
    log_normalizer = simd.reduce_max(maxima)
    for state in range(0, receiver.state_count, WIDTH):
        value = simd.maximum(load(message, state) - log_normalizer, buffers.message_floor)
        unary = load(data, receiver.offset + state)
        store(message, state, select_greater(unary, -np.inf, value, 0.0))
    return log_normalizer


@inline_jitable
def _compute_message_entry(
    buffers: MessageBuffers,
    scratch: Scratch,
    sender: Record,
    half_edge: Record,
    receiver_state: int,
) -> float:
    """Return one entry of the unnormalized message, computed from the model's log table."""
    table, terms, log_tables = get_table(buffers, half_edge), scratch.operand, buffers.log_tables
    if half_edge.endpoint_index & 1:
        offset, stride = table.source_offset + receiver_state * sender.state_count, 1
    else:
        offset = table.source_offset + receiver_state
        stride = buffers.nodes[half_edge.neighbor].state_count
    store(terms, pad_size(sender.state_count) - WIDTH, broadcast(0.0))
    for state in range(sender.state_count):
        disable_unrolling()
        terms[state] = log_tables[np.uint64(offset + state * stride)]
    scale, maxima = table.scale, broadcast(-np.inf)
    for state in range(0, sender.state_count, WIDTH):
        value = load(terms, state) * scale + load(scratch.cavity, state)
        store(terms, state, value)
        maxima = simd.maximum(maxima, value)
    max_term = simd.reduce_max(maxima)
    if buffers.maximize:
        return max_term
    sums = broadcast(0.0)
    for state in range(0, sender.state_count, WIDTH):
        sums += simd.exp(load(terms, state) - max_term)
    return max_term + math.log(simd.reduce_sum(sums))


@inline_jitable
def compute_sparse_log_message(
    buffers: MessageBuffers, scratch: Scratch, sender: Record, half_edge: Record, cavity_max: float
) -> None:
    """Write the unnormalized message of a sparse table to ``scratch.message``."""
    message, cavity, sums = scratch.message, scratch.cavity, scratch.operand
    output_size, entries = buffers.nodes[half_edge.neighbor].state_count, buffers.entries
    table = get_table(buffers, half_edge)
    first_entry, end_entry = table.entry_offset + 1, table.entry_offset + table.entry_count
    background = table.scale * entries[table.entry_offset].value
    for state in range(0, output_size, WIDTH):
        store(message, state, broadcast(background + cavity_max))
    scale, is_transposed, has_lower_entry = table.scale, half_edge.endpoint_index & 1, False
    for index in range(first_entry, end_entry):
        a, b = _get_entry_states(entries[index], is_transposed)
        value = scale * entries[index].value
        has_lower_entry |= value < background
        term, max_term = value + cavity[a], message[b]
        message[b] = term if term > max_term else max_term
    if not buffers.maximize:
        cavity_sums = broadcast(0.0)
        for state in range(0, sender.state_count, WIDTH):
            cavity_sums += simd.exp(load(cavity, state) - cavity_max)
        for state in range(0, output_size, WIDTH):
            background_ratio = simd.exp(background + cavity_max - load(message, state))
            store(sums, state, background_ratio * simd.reduce_sum(cavity_sums))
        for index in range(first_entry, end_entry):
            a, b = _get_entry_states(entries[index], is_transposed)
            value = scale * entries[index].value
            log_ratio = cavity[a] - message[b]
            if value + log_ratio > -PRECISION_NATS:
                sums[b] += math.exp(value + log_ratio)
            if background + log_ratio > -PRECISION_NATS:
                sums[b] -= math.exp(background + log_ratio)
        for state in range(0, output_size, WIDTH):
            store(message, state, load(message, state) + simd.log(load(sums, state)))
    if has_lower_entry:
        # The code above assumes that the table is at least `background` at the cavity's argmax.
        cavity_argmax = 0
        while cavity[cavity_argmax] < cavity_max:
            cavity_argmax += 1
        for index in range(first_entry, end_entry):
            a, b = _get_entry_states(entries[index], is_transposed)
            if a == cavity_argmax and scale * entries[index].value < background:
                message[b] = _compute_message_entry(
                    buffers, scratch, sender, half_edge, np.int64(b)
                )
