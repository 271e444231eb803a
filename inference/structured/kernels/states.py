"""Cavities and messages with an entry for each state, for kernels that update one factor at a time.

The scratch space starts with the factor's cavities, each with a maximum of 0. Its unnormalized
messages follow, and then the kernel's own workspace.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime.jit import inline_jitable, noinline_jitable
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.structured.kernels.buffers import (
    LOG_ERROR,
    LOG_Z,
    MARGINAL_ERROR,
    MAX_CHANGE,
    MEASURE,
    Buffers,
    get_larger,
    record_maximum,
    remove_state,
)

# A factor's messages are the `size` entries from `start`. `parameter_start` depends on its kernel.
FACTOR = np.dtype(
    [
        ("first_slot", np.int64),
        ("arity", np.int64),
        ("start", np.int64),
        ("size", np.int64),
        ("parameter_start", np.int64),
    ]
)
# One element of an array of FACTOR.
Factor = Any


class Slots(NamedTuple):
    """The flat index of state 0, and the cardinality, of each variable of each factor."""

    first_states: Ints
    cardinalities: Ints


@inline_jitable
def _find_maximum(values: Floats, start: int, size: int) -> float:
    """Return the maximum of a row, or 0 if all its entries are -inf."""
    maximum = -np.inf
    for index in range(start, start + size):
        disable_unrolling()
        maximum = get_larger(values[np.uint64(index)], maximum)
    return maximum if maximum > -np.inf else 0.0


@noinline_jitable
def _compute_normalizer(values: Floats, start: int, size: int, maximize: bool) -> float:
    maximum, total = _find_maximum(values, start, size), 0.0
    if maximize:
        return maximum
    for index in range(start, start + size):
        disable_unrolling()
        total += math.exp(values[index] - maximum)
    return maximum + math.log(total)


@noinline_jitable
def load_cavities(buffers: Buffers, slots: Slots, factor: Factor) -> float:
    """Write the cavities of `factor`, and return the sum of the maxima that were subtracted."""
    scratch, offset, total = buffers.scratch, 0, 0.0
    for slot in range(factor.first_slot, factor.first_slot + factor.arity):
        first_state, state_count = slots.first_states[slot], slots.cardinalities[slot]
        belief_max = _find_maximum(buffers.source_beliefs, first_state, state_count)
        for state in range(state_count):
            disable_unrolling()
            belief = buffers.source_beliefs[np.uint64(first_state + state)] - belief_max
            message = buffers.messages[np.uint64(factor.start + offset + state)]
            scratch[np.uint64(offset + state)] = belief - message
        maximum = _find_maximum(scratch, offset, state_count)
        for index in range(offset, offset + state_count):
            disable_unrolling()
            scratch[np.uint64(index)] -= maximum
        offset, total = offset + state_count, total + maximum
    return total


@noinline_jitable
def deliver_messages(
    buffers: Buffers, slots: Slots, factor: Factor, log_z: float, damping: float
) -> None:
    """Normalize and store the messages of `factor`, or measure them.

    `log_z` is the factor's log normalizer under the cavities, plus the result of `load_cavities`.
    """
    scratch, offset = buffers.scratch, 0
    for slot in range(factor.first_slot, factor.first_slot + factor.arity):
        first_state, state_count = slots.first_states[slot], slots.cardinalities[slot]
        row = factor.size + offset
        for state in range(state_count):
            disable_unrolling()
            if scratch[offset + state] == -np.inf:
                scratch[row + state] = -np.inf
            elif scratch[row + state] == -np.inf or log_z == -np.inf:
                remove_state(buffers, first_state + state)
        maximum = _find_maximum(scratch, row, state_count)
        for state in range(state_count):
            disable_unrolling()
            index, message = factor.start + offset + state, scratch[row + state] - maximum
            previous = buffers.messages[index]
            message = get_larger(message, -buffers.max_message) if message > -np.inf else previous
            if damping == MEASURE:
                scratch[row + state] = scratch[offset + state] + message
                record_maximum(buffers, MAX_CHANGE, abs(message - previous) / (1 - previous))
            else:
                buffers.messages[index] = message = (1 - damping) * message + damping * previous
                buffers.log_beliefs[first_state + state] += message - previous
        if damping == MEASURE:
            log_z -= _measure_belief(buffers, first_state, row, state_count)
        offset += state_count
    buffers.statistics[LOG_Z] += log_z


@noinline_jitable
def _measure_belief(buffers: Buffers, first_state: int, row: int, state_count: int) -> float:
    """Compare a belief with the factor's at `row`; return its log normalizer minus its maximum."""
    source, scratch = buffers.source_beliefs, buffers.scratch
    normalizer = _compute_normalizer(source, first_state, state_count, buffers.maximize)
    new_normalizer = _compute_normalizer(scratch, row, state_count, buffers.maximize)
    for state in range(state_count):
        disable_unrolling()
        belief = source[first_state + state] - normalizer
        new_belief = scratch[row + state] - new_normalizer
        record_maximum(buffers, MARGINAL_ERROR, abs(math.exp(new_belief) - math.exp(belief)))
        if belief > -np.inf:
            record_maximum(buffers, LOG_ERROR, new_belief - belief)
    return normalizer - _find_maximum(source, first_state, state_count)
