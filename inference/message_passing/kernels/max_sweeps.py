"""The passes of max-product and TRW-S, which decode an assignment while its rows are in cache."""

import numpy as np

from semx.factors.arrays import Floats
from semx.inference.graph.adjacency import Indices
from semx.inference.message_passing.kernels.buffers import (
    BELIEF_ROW,
    FIRST_MESSAGE_ROW,
    MessageBuffers,
    Record,
    Scratch,
    get_message_offset,
    get_row_offset,
    pad_size,
)
from semx.inference.message_passing.kernels.decoding import select_state
from semx.inference.message_passing.kernels.max_messages import (
    compute_max_message,
    get_table_unsigned,
)
from semx.inference.message_passing.kernels.messages import normalize_message
from semx.inference.message_passing.kernels.sweeps import INWARD, begin_node_update
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.prefetch import prefetch
from semx.inference.runtime.simd import WIDTH, Vector, broadcast, load, store

# The rows of the (3, iterations) statistics of a batch, each without the model's log constant.
LOG_VALUE, BOUND, RESIDUAL = range(3)
# Rows are prefetched this many nodes ahead, which covers the latency of main memory.
PREFETCH_NODES = 4
# Tables are prefetched this many values ahead, unless all of them fit in the L2 cache.
PREFETCH_TABLE_VALUES = 2**10
MAX_CACHED_VALUES = 2**15
# In float64 values.
CACHE_LINE_SIZE = 8


@nonallocating_kernel
def run_max_passes(
    buffers: MessageBuffers,
    scratch: Scratch,
    out: Floats,
    pass_types: tuple[int, int],
    damping: float,
    is_trws: bool,
    is_tracing: bool,
    has_extreme_range: bool,
    assignments: Indices,
    statistics: Floats,
    first_pass: int,
    end_pass: int,
    begin: int,
    end: int,
) -> None:
    """Run passes that alternate between `pass_types`. Iteration ``t`` is passes 2t and 2t + 1.

    The second pass of an iteration decodes row ``t`` of `assignments`, which starts unassigned.
    Pass -1 only sends messages. The results accumulate in `statistics`, which starts at zero.
    Unless `is_tracing`, only the last iteration has a residual.
    A message is normalized by an upper bound, or by its exact maximum if `has_extreme_range`.

    The bound of TRW-S: after an inward pass, the reparameterized term of an edge, plus one chain's
    part of its endpoint of higher rank, is at most the log normalizer of its message. The remainder
    of each node is bounded by the maximum of its belief.
    """
    message, floor = scratch.message, buffers.message_floor
    for pass_index in range(first_pass, end_pass):
        pass_type, iteration = pass_types[pass_index & 1], max(pass_index >> 1, 0)
        is_decoding, states = pass_index & 1 and pass_index > 0, assignments[iteration]
        is_measuring = not is_trws and (is_tracing or iteration == len(assignments) - 1)
        log_value, bound, residuals = 0.0, 0.0, broadcast(0.0)
        for index in range(begin, end):
            rank = np.uint64(begin + end - 1 - index if pass_type == INWARD else index)
            node = buffers.nodes[rank]
            first_slot, end_slot = begin_node_update(buffers, node, pass_type, out)
            node_size = get_message_offset(node, node.end_slot) - node.offset
            lookahead = node_size * (-PREFETCH_NODES if pass_type == INWARD else PREFETCH_NODES)
            belief_maxima = _update_belief(buffers, node, node_size, lookahead)
            if is_trws and pass_type == INWARD:
                chain_count = 1 / node.inverse_weight - (node.split_slot - node.first_slot)
                bound += chain_count * simd.reduce_max(belief_maxima)
            for slot in range(first_slot, end_slot):
                half_edge = buffers.half_edges[np.uint64(slot)]
                receiver = buffers.nodes[np.uint32(half_edge.neighbor)]
                if pass_type == INWARD and len(buffers.table_values) > MAX_CACHED_VALUES:
                    _prefetch_earlier_table(buffers, half_edge)
                shift = compute_max_message(buffers, scratch, node, slot, half_edge, receiver)
                if has_extreme_range:
                    bound, shift = bound + normalize_message(buffers, message, receiver), 0.0
                bound += shift
                offset = get_row_offset(receiver, FIRST_MESSAGE_ROW + half_edge.reverse_index)
                for state in range(0, receiver.state_count, WIDTH):
                    value = _limit_message(load(message, state) - shift, floor)
                    if damping > 0 or is_measuring:
                        previous = load(buffers.node_data, offset + state)
                        value = (1 - damping) * value + damping * previous
                        if is_measuring:
                            residuals = simd.maximum(_measure_change(value, previous), residuals)
                    store(out, offset + state, value)
                    prefetch(out, offset + state + lookahead)
            if is_decoding:
                states[rank], node_value = select_state(buffers, scratch, node, states)
                log_value += node_value
        statistics[LOG_VALUE, iteration] += log_value
        statistics[BOUND, iteration] += bound if pass_type == INWARD else 0.0
        residual = max(statistics[RESIDUAL, iteration], simd.reduce_max(residuals))
        statistics[RESIDUAL, iteration] = residual


@inline_jitable
def _update_belief(buffers: MessageBuffers, node: Record, node_size: int, lookahead: int) -> Vector:
    """Set ``belief = (unary + sum of messages) / node weight``; return its lane-wise maxima."""
    data, width, maxima = buffers.node_data, pad_size(node.state_count), broadcast(-np.inf)
    end_offset, inverse_weight = node.offset + node_size, node.inverse_weight
    for offset in range(node.offset, end_offset, CACHE_LINE_SIZE):
        simd.disable_unrolling()
        prefetch(data, offset + lookahead)
    for unary_offset in range(node.offset, node.offset + width, WIDTH):
        belief, offset = load(data, unary_offset), unary_offset + FIRST_MESSAGE_ROW * width
        while offset < end_offset:
            belief += load(data, offset)
            offset += width
        belief *= inverse_weight
        store(data, unary_offset + BELIEF_ROW * width, belief)
        maxima = simd.maximum(maxima, belief)
    return maxima


@inline_jitable
def _prefetch_earlier_table(buffers: MessageBuffers, half_edge: Record) -> None:
    """Prefetch the values before the table of `half_edge`. Tables are stored in outward order."""
    table = get_table_unsigned(buffers, half_edge)
    start = table.value_offset - PREFETCH_TABLE_VALUES
    for offset in range(
        start, start + min(table.entry_count, PREFETCH_TABLE_VALUES), CACHE_LINE_SIZE
    ):
        simd.disable_unrolling()
        prefetch(buffers.table_values, offset)


@inline_jitable
def _limit_message(message: Vector, floor: float) -> Vector:
    """Clip to [`floor`, 0], which also bounds the padding. An unsupported state gets 0."""
    clipped = simd.minimum(simd.maximum(message, floor), 0.0)
    return simd.select_greater(message, -np.inf, clipped, 0.0)


@inline_jitable
def _measure_change(message: Vector, previous: Vector) -> Vector:
    """Return the change of ``1 / (1 - message)``, which converges if the message tends to -inf."""
    change = simd.maximum(message - previous, previous - message)
    # The messages of a warm start can be positive.
    return change / simd.maximum((1.0 - message) * (1.0 - previous), 1.0)


@nonallocating_kernel
def reset_messages(nodes: np.ndarray, node_data: Floats, out: Floats) -> None:
    """Copy the unaries of `nodes` from `node_data` to `out`, and set its other rows to zero."""
    for rank in range(len(nodes)):
        node = nodes[rank]
        belief_offset = get_row_offset(node, BELIEF_ROW)
        for offset in range(node.offset, belief_offset, WIDTH):
            store(out, offset, load(node_data, offset))
        for offset in range(belief_offset, get_message_offset(node, node.end_slot), WIDTH):
            store(out, offset, broadcast(0.0))
