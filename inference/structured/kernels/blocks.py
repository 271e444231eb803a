"""Sweeps over blocks of logical factors: gathers their cavities, and delivers their messages."""

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, noinline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, Vector, broadcast, load, select_greater, store
from semx.inference.structured.kernels import logic
from semx.inference.structured.kernels.buffers import (
    LOG_ERROR,
    LOG_Z,
    MARGINAL_ERROR,
    MAX_CHANGE,
    MEASURE,
    Buffers,
    record_maximum,
    remove_state,
)
from semx.inference.structured.kernels.logic import HARD, MESSAGE, MIN_HARD, OPERAND
from semx.inference.structured.kernels.vectors import (
    clip_magnitude,
    gather_log_odds,
    get_magnitude,
    is_any_greater,
    scatter_log_odds,
)

# `start` is the offset of a block's `size` edges in the messages and in `edge_states`. The latter
# has the flat index of state 0 of each edge's variable.
BLOCK = np.dtype(
    [("kind", np.int64), ("start", np.int64), ("size", np.int64), ("parameter_start", np.int64)]
)


@nonallocating_kernel
def fill_edge_states(
    scope_offsets: Ints,
    scope_variables: Ints,
    state_offsets: Ints,
    factors: Ints,
    first_edges: Ints,
    edge_states: np.ndarray,
) -> None:
    """Write each of `factors` to the lane that starts at its first edge, last variable first."""
    for index in range(len(factors)):
        start, end = scope_offsets[factors[index]], scope_offsets[factors[index] + 1]
        for slot in range(start, end):
            simd.disable_unrolling()
            row = slot - start + 1 if slot < end - 1 else 0
            edge_states[first_edges[index] + WIDTH * row] = state_offsets[scope_variables[slot]]


@nonallocating_kernel
def update_blocks(
    buffers: Buffers,
    blocks: np.ndarray,
    edge_states: np.ndarray,
    parameters: Floats,
    damping: float,
    begin: int,
    end: int,
    step: int,
) -> None:
    """Send the messages of the blocks in ``range(begin, end, step)``."""
    scratch, maximize = buffers.scratch, buffers.maximize
    for index in range(begin, end, step):
        block = blocks[index]
        kind, start, size = block.kind, block.start, block.size
        sign = -1.0 if kind == logic.AND else 1.0
        for edge in range(0, size, WIDTH):
            belief = gather_log_odds(buffers.source_beliefs, edge_states, start + edge)
            store(
                scratch, edge, clip_magnitude(belief - load(buffers.messages, start + edge), HARD)
            )
        if kind <= logic.ODD_PARITY:
            logic.compute_parity_messages(scratch, size, kind == logic.ODD_PARITY, maximize)
        elif kind != logic.NOISY_OR and size == 3 * WIDTH:
            logic.compute_two_input_messages(scratch, sign, maximize)
        else:
            for edge in range(0, size, WIDTH):
                store(scratch, OPERAND * size + edge, -sign * load(scratch, edge))
            if kind == logic.NOISY_OR:
                logic.add_input_noise(scratch, size, parameters, block.parameter_start)
            logic.compute_or_messages(scratch, size, sign, maximize)
            if kind == logic.NOISY_OR:
                logic.remove_input_noise(scratch, size, parameters, block.parameter_start)
        if _deliver_messages(buffers, edge_states, start, size, damping):
            _remove_impossible_states(buffers, edge_states, start, size)
        if damping == MEASURE:
            _measure_block(buffers, start, size)


@inline_jitable
def _deliver_messages(
    buffers: Buffers, edge_states: np.ndarray, start: int, size: int, damping: float
) -> bool:
    """Store the damped messages and update the beliefs, or write the changes to the `OPERAND` row.

    Returns whether a message excludes a possible state. A variable with one state gets message 0.
    """
    scratch, has_conflict = buffers.scratch, False
    weight = 1.0 if damping == MEASURE else 1 - damping
    for edge in range(0, size, WIDTH):
        cavity, message = load(scratch, edge), load(scratch, MESSAGE * size + edge)
        previous = load(buffers.messages, start + edge)
        updated = weight * message + (1.0 - weight) * previous
        magnitude = simd.maximum(get_magnitude(cavity), get_magnitude(message))
        if is_any_greater(magnitude, buffers.max_message):
            conflict = simd.maximum(
                select_greater(cavity, -MIN_HARD, 0.0 - message, 0.0),
                select_greater(cavity, MIN_HARD, 0.0, message),
            )
            has_conflict |= is_any_greater(conflict, MIN_HARD)
            updated = (
                weight * clip_magnitude(message, buffers.max_message) + (1.0 - weight) * previous
            )
            updated = select_greater(magnitude, MIN_HARD, 0.0, updated)
        if damping == MEASURE:
            store(scratch, OPERAND * size + edge, updated - previous)
        else:
            store(buffers.messages, start + edge, updated)
            scatter_log_odds(buffers.log_beliefs, edge_states, start + edge, updated - previous)
    return has_conflict


@noinline_jitable
def _remove_impossible_states(
    buffers: Buffers, edge_states: np.ndarray, start: int, size: int
) -> None:
    for edge in range(size):
        simd.disable_unrolling()
        message = buffers.scratch[MESSAGE * size + edge]
        if abs(message) > MIN_HARD:
            remove_state(buffers, edge_states[start + edge] + (1 if message < 0 else 0))


@inline_jitable
def _compute_normalizer(log_odds: Vector) -> Vector:
    """Return the total weight of two states, relative to that of the likelier one."""
    return 1.0 + simd.exp(0.0 - get_magnitude(log_odds))


@noinline_jitable
def _measure_block(buffers: Buffers, start: int, size: int) -> None:
    """Add a block to ``statistics``. Each message to the first row is a normalized probability."""
    scratch = buffers.scratch
    cavity, message = load(scratch, 0), load(scratch, MESSAGE * size)
    disagreement = simd.minimum(get_magnitude(cavity), get_magnitude(message))
    log_z = select_greater(cavity * message, 0.0, 0.0, 0.0 - disagreement)
    ratio = broadcast(1.0)
    if not buffers.maximize:
        normalizers = _compute_normalizer(cavity) * _compute_normalizer(message)
        ratio = _compute_normalizer(cavity + message) / normalizers
    marginal_errors = log_errors = changes = broadcast(0.0)
    for edge in range(0, size, WIDTH):
        cavity, message = load(scratch, edge), load(buffers.messages, start + edge)
        belief, change = cavity + message, load(scratch, OPERAND * size + edge)
        odds = simd.exp(0.0 - get_magnitude(belief))
        log_z += simd.maximum(
            simd.maximum(message, 0.0) - simd.maximum(belief, 0.0),
            simd.minimum(belief, 0.0) - simd.minimum(message, 0.0),
        )
        if not buffers.maximize:
            ratio *= _compute_normalizer(cavity) / (1.0 + odds)
            if (edge + WIDTH) & (logic.MAX_PRODUCT_SIZE - 1) == 0:
                log_z, ratio = log_z + simd.log(ratio), broadcast(1.0)
        marginal_errors = simd.maximum(marginal_errors, odds * get_magnitude(change))
        log_errors = simd.maximum(log_errors, select_greater(belief, 0.0, 0.0 - change, change))
        changes = simd.maximum(changes, get_magnitude(change) / (1.0 + get_magnitude(message)))
    buffers.statistics[LOG_Z] += simd.reduce_sum(log_z + simd.log(ratio))
    record_maximum(buffers, MARGINAL_ERROR, simd.reduce_max(simd.minimum(marginal_errors, 1.0)))
    record_maximum(buffers, LOG_ERROR, simd.reduce_max(log_errors))
    record_maximum(buffers, MAX_CHANGE, simd.reduce_max(changes))


@nonallocating_kernel
def add_block_messages(log_beliefs: Floats, edge_states: np.ndarray, messages: Floats) -> None:
    """Add each edge's message to `log_beliefs`, normalized to a maximum of 0."""
    for edge in range(len(edge_states)):
        simd.disable_unrolling()
        message = messages[edge]
        log_beliefs[edge_states[edge] + np.uint32(message < 0)] -= abs(message)
