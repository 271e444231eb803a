"""The max-product update of one message, from node ``i`` to node ``j``.

m_ij(b) = max_a theta_ij(a, b) + belief_i(a) - m_ji(a)
"""

import numpy as np

from semx.inference.graph.sparse_tables import DENSE
from semx.inference.message_passing.kernels.buffers import (
    INDICATOR,
    MessageBuffers,
    Record,
    Scratch,
)
from semx.inference.message_passing.kernels.distance_tables import compute_distance_message
from semx.inference.message_passing.kernels.messages import (
    compute_cavity,
    compute_message,
    compute_sparse_log_message,
    multiply_dense,
    normalize_message,
)
from semx.inference.runtime.jit import inline_jitable
from semx.inference.runtime.simd import WIDTH, broadcast, disable_unrolling, store


@inline_jitable
def compute_sum_or_max_message(
    buffers: MessageBuffers, scratch: Scratch, sender: Record, slot: int
) -> float:
    """Do as `compute_message`, but for max-product if ``buffers.maximize`` is set."""
    if not buffers.maximize:
        return compute_message(buffers, scratch, sender, slot)
    half_edge = buffers.half_edges[slot]
    receiver = buffers.nodes[half_edge.neighbor]
    compute_max_message(buffers, scratch, sender, slot, half_edge, receiver)
    return normalize_message(buffers, scratch.message, receiver)


@inline_jitable
def compute_max_message(
    buffers: MessageBuffers,
    scratch: Scratch,
    sender: Record,
    slot: int,
    half_edge: Record,
    receiver: Record,
) -> float:
    """Write the unnormalized message of `slot` to ``scratch.message``; return an upper bound."""
    table = get_table_unsigned(buffers, half_edge)
    if table.entry_offset < DENSE:
        return compute_distance_message(buffers, scratch, sender, slot, table)
    cavity, message = scratch.cavity, scratch.message
    cavity_max = compute_cavity(buffers, sender, slot, cavity, 0)
    if table.entry_offset == DENSE:
        values, offset = buffers.table_values, table.value_offset
        multiply_dense(values, offset, cavity, sender, half_edge, receiver, message, True)
    elif table.source_offset != INDICATOR:
        compute_sparse_log_message(buffers, scratch, sender, half_edge, cavity_max)
    else:
        for state in range(0, receiver.state_count, WIDTH):
            store(message, state, broadcast(-np.inf))
        entries = buffers.entries[np.uint64(table.entry_offset + 1) :]
        for row in range(np.uint64(table.entry_count - 1)):
            disable_unrolling()
            column = entries[row].column
            if half_edge.endpoint_index & 1:  # To a factor node.
                message[row] = cavity[column]
            else:
                message[column] = cavity[row] if cavity[row] > message[column] else message[column]
    return cavity_max + table.log_max


@inline_jitable
def get_table_unsigned(buffers: MessageBuffers, half_edge: Record) -> Record:
    """Return `get_table`, with unsigned indices that need no test for wraparound."""
    return buffers.tables[
        np.uint32(buffers.table_indices[np.uint32(half_edge.endpoint_index >> 1)])
    ]
