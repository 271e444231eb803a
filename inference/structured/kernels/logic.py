"""Messages of parity, OR, AND and noisy-OR factors, for four factors at once, in linear time.

A block has a SIMD lane for each factor and a row for each axis. Cavities and messages are log
odds, ``log p(1) - log p(0)``, with `HARD` in place of infinity so that no difference is NaN.
Products that leave out one input come from prefixes and suffixes, never from division.
"""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, noinline_jitable
from semx.inference.runtime.simd import WIDTH, Vector, broadcast, load, select_greater, store
from semx.inference.structured.kernels.buffers import PRECISION_NATS
from semx.inference.structured.kernels.vectors import (
    clip_magnitude,
    get_magnitude,
    is_any_greater,
    log_ratio,
)

EVEN_PARITY, ODD_PARITY, OR, AND, NOISY_OR = range(5)

HARD = 1e300
# Log odds beyond this stand for infinity.
MIN_HARD = 1e295
# The rows of a block's scratch space, each with an entry for each edge.
CAVITY, MESSAGE, OPERAND, PROBABILITY, PREFIX, NORMALIZER, PREFIX_SUM = range(7)
ROW_COUNT = 7
# A product of this many rows of values between 1/2 and 2 stays in range.
MAX_PRODUCT_SIZE = 512 * WIDTH
# Larger log odds are shifted down to this before ``exp``, which would underflow.
_MAX_UNSHIFTED = 300.0
# From here on, products of two probabilities are below rounding error, so a shift is exact.
_MIN_SHIFTED = 50.0


class _Shift(NamedTuple):
    """The two smallest of some log odds against an event, and how to bring them into range."""

    minimum: Vector
    second_minimum: Vector
    shifted_minimum: Vector
    offset_with_minimum: Vector
    offset_without_minimum: Vector


@inline_jitable
def _add_logs(first: Vector, second: Vector) -> Vector:
    larger = simd.maximum(first, second)
    return larger + log_ratio(1.0 + simd.exp(simd.minimum(first, second) - larger), 1.0)


@inline_jitable
def _shift_log_odds(value: Vector, second_minimum: Vector) -> Vector:
    shifted = value - second_minimum + _MAX_UNSHIFTED
    return select_greater(second_minimum, _MAX_UNSHIFTED, shifted, value)


@inline_jitable
def _plan_shift(scratch: Floats, start: int, end: int, maximize: bool) -> _Shift:
    """Plan the shift of ``scratch[start:end]``. With `maximize`, only the offsets remain."""
    minimum = second = broadcast(HARD)
    for index in range(start, end, WIDTH):
        value = load(scratch, index)
        second = simd.minimum(second, simd.maximum(minimum, value))
        minimum = simd.minimum(minimum, value)
    if maximize:
        return _Shift(
            minimum, second, minimum, simd.maximum(minimum, 0.0), simd.maximum(second, 0.0)
        )
    shifted = simd.maximum(_shift_log_odds(minimum, second), simd.minimum(minimum, _MIN_SHIFTED))
    return _Shift(
        minimum, second, shifted, minimum - shifted, simd.maximum(second - _MAX_UNSHIFTED, 0.0)
    )


@inline_jitable
def _apply_shift(shift: _Shift, value: Vector) -> Vector:
    shifted = _shift_log_odds(value, shift.second_minimum)
    return select_greater(value, shift.minimum, shifted, shift.shifted_minimum)


@inline_jitable
def _get_offset(shift: _Shift, excluded: Vector) -> Vector:
    """Return the shift of the log odds of a combination of all inputs except `excluded`."""
    return select_greater(
        excluded, shift.minimum, shift.offset_with_minimum, shift.offset_without_minimum
    )


@noinline_jitable
def compute_parity_messages(scratch: Floats, size: int, is_odd: bool, maximize: bool) -> None:
    """Apply Gallager's rule (1962) to the probabilities ``p`` of the unlikely states.

    An odd number of them occur with probability ``r``, where ``r <- r + p (1 - 2 r)``. Unlike
    the product of ``tanh``, that keeps its relative accuracy at any log odds.
    """
    operands, parity_sign = OPERAND * size, broadcast(1.0 if is_odd else -1.0)
    for edge in range(0, size, WIDTH):
        cavity = load(scratch, edge)
        store(scratch, operands + edge, get_magnitude(cavity))
        parity_sign = parity_sign * select_greater(cavity, 0.0, -1.0, 1.0)
    shift = _plan_shift(scratch, operands, operands + size, maximize)
    prefix = suffix = broadcast(0.0)
    if not maximize:
        for edge in range(0, size, WIDTH):
            odds = simd.exp(0.0 - _apply_shift(shift, load(scratch, operands + edge)))
            store(scratch, PROBABILITY * size + edge, odds / (1.0 + odds))
        for edge in range(0, size, WIDTH):
            probability = load(scratch, PROBABILITY * size + edge)
            store(scratch, PREFIX * size + edge, prefix)
            prefix = prefix * (1.0 - 2.0 * probability) + probability
        for edge in range(size - WIDTH, -1, -WIDTH):
            probability = load(scratch, PROBABILITY * size + edge)
            odd = load(scratch, PREFIX * size + edge) * (1.0 - 2.0 * suffix) + suffix
            store(scratch, PREFIX * size + edge, (1.0 - odd) / odd)
            suffix = suffix * (1.0 - 2.0 * probability) + probability
    for edge in range(0, size, WIDTH):
        magnitude = _get_offset(shift, load(scratch, operands + edge))
        if not maximize:
            magnitude += simd.log(load(scratch, PREFIX * size + edge))
        sign = parity_sign * select_greater(load(scratch, edge), 0.0, -1.0, 1.0)
        store(scratch, MESSAGE * size + edge, sign * magnitude)


@noinline_jitable
def compute_or_messages(scratch: Floats, size: int, sign: float, maximize: bool) -> None:
    """Compute the messages of an OR whose output is in the first row, and multiply by `sign`.

    The `OPERAND` row has the log odds against each variable. With ``Q`` the probability that an
    input is true and ``exp(-S) = 1 - Q``, each kept accurate on its own::

        m_output = log Q + S
        m_input = -log(Q + exp(-S - cavity_output)),  over the other inputs
    """
    operands, messages = OPERAND * size, MESSAGE * size
    shift = _plan_shift(scratch, operands + WIDTH, operands + size, maximize)
    # S is the sum of the inputs' positive log odds, plus the log of their normalizers' product.
    prefix = prefix_sum = suffix = suffix_sum = log_normalizer = broadcast(0.0)
    if not maximize:
        product = broadcast(1.0)
        for edge in range(WIDTH, size, WIDTH):
            value = load(scratch, operands + edge)
            odds = simd.exp(0.0 - get_magnitude(_apply_shift(shift, value)))
            probability = select_greater(value, 0.0, odds, 1.0) / (1.0 + odds)
            store(scratch, NORMALIZER * size + edge, 1.0 + odds)
            store(scratch, PROBABILITY * size + edge, probability)
            store(scratch, PREFIX * size + edge, prefix)
            prefix, product = prefix * (1.0 - probability) + probability, product * (1.0 + odds)
            if edge & (MAX_PRODUCT_SIZE - 1) == 0 or edge == size - WIDTH:
                log_normalizer, product = log_normalizer + simd.log(product), broadcast(1.0)
    for edge in range(WIDTH, size, WIDTH):
        store(scratch, PREFIX_SUM * size + edge, prefix_sum)
        prefix_sum -= simd.minimum(load(scratch, operands + edge), 0.0)
    message = prefix_sum + log_normalizer - shift.offset_with_minimum
    store(scratch, messages, sign * (message if maximize else message + simd.log(prefix)))
    log_output = load(scratch, operands) - log_normalizer
    gap = ratio = broadcast(-1.0)
    for edge in range(size - WIDTH, 0, -WIDTH):
        value = load(scratch, operands + edge)
        log_any = 0.0 - _get_offset(shift, value)
        log_none = log_output - (load(scratch, PREFIX_SUM * size + edge) + suffix_sum)
        suffix_sum -= simd.minimum(value, 0.0)
        store(scratch, messages + edge, -sign * simd.maximum(log_any, log_none))
        if not maximize:
            probability = load(scratch, PROBABILITY * size + edge)
            any_true = load(scratch, PREFIX * size + edge) * (1.0 - suffix) + suffix
            suffix = suffix * (1.0 - probability) + probability
            none_true = load(scratch, NORMALIZER * size + edge)
            previous_gap, gap = gap, get_magnitude(log_any - log_none)
            # All inputs that are probably false, except the likeliest, have the same gap.
            if is_any_greater(get_magnitude(gap - previous_gap), 0.0):
                ratio = simd.exp(0.0 - gap)
            total = select_greater(
                log_any, log_none, any_true + ratio * none_true, any_true * ratio + none_true
            )
            store(scratch, PREFIX * size + edge, total)
    if not maximize:
        for edge in range(WIDTH, size, WIDTH):
            log_total = simd.log(load(scratch, PREFIX * size + edge))
            store(scratch, messages + edge, load(scratch, messages + edge) - sign * log_total)


@inline_jitable
def compute_two_input_messages(scratch: Floats, sign: float, maximize: bool) -> None:
    """Specialize `compute_or_messages` for the most common gate, from the `CAVITY` row.

    With log odds ``a`` and ``b`` for the inputs and ``y`` for the output::

        m_y = log(exp(a) + exp(b) + exp(a + b))
        m_a = y + log(1 + exp(b)) - log(1 + exp(y + b))
    """
    size = 3 * WIDTH
    y, a, b = sign * load(scratch, 0), sign * load(scratch, WIDTH), sign * load(scratch, 2 * WIDTH)
    low, high = simd.minimum(a, b), simd.maximum(a, b)
    to_y = high + simd.maximum(low, 0.0)
    to_a = simd.minimum(simd.maximum(0.0 - b, 0.0), y + simd.maximum(b, 0.0))
    to_b = simd.minimum(simd.maximum(0.0 - a, 0.0), y + simd.maximum(a, 0.0))
    if not maximize:
        # Each sum exceeds its largest term by the exponentials of minus these gaps.
        gap_a, gap_b = get_magnitude(a), get_magnitude(b)
        gap_ya, gap_yb = get_magnitude(y + a), get_magnitude(y + b)
        gap_y = high - simd.minimum(low, 0.0)
        min_gap = simd.minimum(simd.minimum(gap_a, gap_b), simd.minimum(gap_ya, gap_yb))
        if is_any_greater(PRECISION_NATS, simd.minimum(min_gap, gap_y)):
            sum_a, sum_b = 1.0 + simd.exp(0.0 - gap_a), 1.0 + simd.exp(0.0 - gap_b)
            sum_ya, sum_yb = 1.0 + simd.exp(0.0 - gap_ya), 1.0 + simd.exp(0.0 - gap_yb)
            sum_y = select_greater(a, b, sum_b, sum_a) + simd.exp(0.0 - gap_y)
            to_a, to_b = to_a + log_ratio(sum_b, sum_yb), to_b + log_ratio(sum_a, sum_ya)
            to_y += log_ratio(sum_y, 2.0) + math.log(2)
    store(scratch, MESSAGE * size, sign * to_y)
    store(scratch, MESSAGE * size + WIDTH, sign * to_a)
    store(scratch, MESSAGE * size + 2 * WIDTH, sign * to_b)


@noinline_jitable
def add_input_noise(scratch: Floats, size: int, parameters: Floats, start: int) -> None:
    """Turn each input's `OPERAND` into the log odds against it being true and succeeding.

    From `start` on, `parameters` has `size` log probabilities of success, then those of failure.
    """
    for edge in range(WIDTH, size, WIDTH):
        log_failure = load(parameters, start + size + edge)
        log_odds = _add_logs(load(scratch, OPERAND * size + edge), log_failure)
        log_success = load(parameters, start + edge)
        log_odds = select_greater(log_success, -MIN_HARD, log_odds - log_success, HARD)
        store(scratch, OPERAND * size + edge, clip_magnitude(log_odds, HARD))


@noinline_jitable
def remove_input_noise(scratch: Floats, size: int, parameters: Floats, start: int) -> None:
    """Turn the messages to the noisy inputs of `add_input_noise` into those to the variables."""
    for edge in range(WIDTH, size, WIDTH):
        message = clip_magnitude(load(scratch, MESSAGE * size + edge), HARD)
        log_success = load(parameters, start + edge)
        log_success = select_greater(log_success, -MIN_HARD, log_success + message, -np.inf)
        message = _add_logs(load(parameters, start + size + edge), log_success)
        store(scratch, MESSAGE * size + edge, message)
