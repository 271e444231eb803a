"""The sequential and parallel schedules, as passes over a range of ranks."""

from semx.factors.arrays import Floats
from semx.inference.message_passing.kernels.buffers import (
    FIRST_MESSAGE_ROW,
    MessageBuffers,
    Record,
    Scratch,
    get_message_offset,
    get_row_offset,
)
from semx.inference.message_passing.kernels.messages import compute_message, update_belief
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, load, store

# Every pass updates each node's belief before the node sends its messages.
INWARD = 0  # In descending order, send to lower ranks.
OUTWARD = 1  # In ascending order, send to higher ranks.
BROADCAST = 2  # Send to all neighbors.
COMMIT = 3  # Copy in the messages that BROADCAST wrote, and send none.


@inline_jitable
def store_message(
    buffers: MessageBuffers, message: Floats, half_edge: Record, damping: float, out: Floats
) -> None:
    """Damp `message` with the previous one, and write it to `out`, shaped as ``node_data``."""
    receiver = buffers.nodes[half_edge.neighbor]
    offset = get_row_offset(receiver, FIRST_MESSAGE_ROW + half_edge.reverse_index)
    for state in range(0, receiver.state_count, WIDTH):
        value = load(message, state)
        if damping > 0:
            value = (1 - damping) * value + damping * load(buffers.node_data, offset + state)
        store(out, offset + state, value)


@inline_jitable
def begin_node_update(
    buffers: MessageBuffers, node: Record, pass_type: int, out: Floats
) -> tuple[int, int]:
    """Return the range of slots on which `node` sends. `COMMIT` copies its messages from `out`."""
    first_slot = node.split_slot if pass_type == OUTWARD else node.first_slot
    end_slot = node.split_slot if pass_type == INWARD else node.end_slot
    if pass_type == COMMIT:
        first_offset = get_row_offset(node, FIRST_MESSAGE_ROW)
        for offset in range(first_offset, get_message_offset(node, end_slot), WIDTH):
            store(buffers.node_data, offset, load(out, offset))
        end_slot = first_slot
    return first_slot, end_slot


@nonallocating_kernel
def run_passes(
    buffers: MessageBuffers,
    scratch: Scratch,
    out: Floats,
    pass_types: tuple[int, int],
    pass_count: int,
    damping: float,
    begin: int,
    end: int,
) -> float:
    """Run `pass_count` passes that alternate between `pass_types`, writing messages to `out`.

    Returns the sum of the log normalizers of the last pass's messages.
    """
    log_normalizer = 0.0
    for pass_index in range(pass_count):
        pass_type, log_normalizer = pass_types[pass_index & 1], 0.0
        for index in range(begin, end):
            node = buffers.nodes[begin + end - 1 - index if pass_type == INWARD else index]
            first_slot, end_slot = begin_node_update(buffers, node, pass_type, out)
            update_belief(buffers, node)
            for slot in range(first_slot, end_slot):
                log_normalizer += compute_message(buffers, scratch, node, slot)
                store_message(buffers, scratch.message, buffers.half_edges[slot], damping, out)
    return log_normalizer
