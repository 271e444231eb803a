"""Max-product messages of noisy-OR factors.

With a true output, the best set of true inputs trades their cavities against the probability
``Q`` that one succeeds, which is as hard as subset sum. The Pareto frontier of that trade-off
(Nemhauser and Ullmann, 1969) is exact, and has only a few points unless many inputs are both weak
and undecided.
"""

import math

import numpy as np

from semx.factors.arrays import Floats
from semx.inference.runtime.jit import noinline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.structured.kernels.buffers import IS_APPROXIMATE, Buffers, get_larger
from semx.inference.structured.kernels.states import Slots, deliver_messages, load_cavities

# A larger frontier loses every other point, and the messages are then approximate.
MAX_FRONTIER_SIZE = 1024
# A frontier is its number of entries, followed by points of ascending ``Q``. A point is ``Q``, the
# sum of its cavities, and that sum plus ``log Q``.
_POINT_SIZE = 3
_FRONTIER_SIZE = 1 + 2 * MAX_FRONTIER_SIZE * _POINT_SIZE


def get_workspace_size(arity: int) -> int:
    """Return the scratch entries that `update_noisy_or_maxima` needs after the messages."""
    return arity + (3 + arity.bit_length()) * _FRONTIER_SIZE


@noinline_jitable
def _copy_frontier(buffers: Buffers, source: int, target: int) -> None:
    scratch, size, stride = buffers.scratch, 0, _POINT_SIZE
    end = source + 1 + int(scratch[source])
    if scratch[source] > MAX_FRONTIER_SIZE * _POINT_SIZE:
        buffers.statistics[IS_APPROXIMATE], stride = 1.0, 2 * _POINT_SIZE
    for point in range(source + 1, end, stride):
        for field in range(_POINT_SIZE):
            scratch[target + 1 + size + field] = scratch[point + field]
        size += _POINT_SIZE
    scratch[target] = size


@noinline_jitable
def _add_input(scratch: Floats, frontier: int, out: int, offset: int, probability: float) -> None:
    """Merge the points of `frontier` with the input at cavity `offset` false and true.

    As ``log Q`` gains less from later inputs where ``Q`` is larger, a point is dominated unless
    its sum exceeds that of every later point, and its total that of every earlier one.
    """
    end, top = frontier + 1 + int(scratch[frontier]), out + 1
    false_point = frontier + 1 if scratch[offset + 1] < 0 else end
    true_point = frontier + 1 if scratch[offset + 1] > -np.inf else end
    while false_point < end or true_point < end:
        success = np.inf
        if true_point < end:
            success = scratch[true_point] + probability * (1 - scratch[true_point])
        if false_point < end and scratch[false_point] <= success:
            success, value = scratch[false_point], scratch[false_point + 1]
            total, false_point = scratch[false_point + 2], false_point + _POINT_SIZE
        else:
            value = scratch[true_point + 1] + scratch[offset + 1]
            total, true_point = value + math.log(success), true_point + _POINT_SIZE
        while top > out + 1 and scratch[top - 2] <= value:
            top -= _POINT_SIZE
        if top == out + 1 or total > scratch[top - 1]:
            scratch[top], scratch[top + 1], scratch[top + 2] = success, value, total
            top += _POINT_SIZE
    scratch[out] = top - out - 1


@noinline_jitable
def _find_best_total(scratch: Floats, frontier: int, probability: float) -> float:
    """Return the best total of `frontier`, with one more cause of this `probability`."""
    best = -np.inf
    for point in range(frontier + 1, frontier + 1 + int(scratch[frontier]), _POINT_SIZE):
        disable_unrolling()
        success = scratch[point] + probability * (1 - scratch[point])
        best = get_larger(scratch[point + 1] + math.log(success), best)
    return best


@nonallocating_kernel
def update_noisy_or_maxima(
    buffers: Buffers,
    factors: np.ndarray,
    slots: Slots,
    parameters: Floats,
    damping: float,
    begin: int,
    end: int,
    step: int,
) -> None:
    """Send the messages of the factors in ``range(begin, end, step)``.

    A factor's `parameters` are the probability and its log complement for each input and the leak.
    Frontier ``k`` covers the inputs outside the current one's aligned range of ``2 ** k``.
    """
    scratch = buffers.scratch
    for index in range(begin, end, step):
        factor = factors[index]
        log_scale = load_cavities(buffers, slots, factor)
        input_count, output, start = factor.arity - 1, factor.size - 2, factor.parameter_start
        suffixes, level_count = 2 * factor.size, 0
        merged = suffixes + factor.arity
        frontiers, leak = merged + _FRONTIER_SIZE, parameters[start + output]
        while 1 << level_count < input_count:
            level_count += 1
        root = frontiers + level_count * _FRONTIER_SIZE
        scratch[root], scratch[root + 1], scratch[root + 2] = _POINT_SIZE, leak, 0.0
        scratch[root + 3] = best_true = log_leak = math.log(leak)
        # With a false output, the factor is a product over the inputs.
        scratch[suffixes + input_count], prefix = parameters[start + output + 1], 0.0
        for axis in range(input_count - 1, -1, -1):
            disable_unrolling()
            term = get_larger(
                scratch[2 * axis], scratch[2 * axis + 1] + parameters[start + 2 * axis + 1]
            )
            scratch[suffixes + axis] = scratch[suffixes + axis + 1] + term
        for axis in range(input_count):
            for level in range(level_count - 1, -1, -1):
                if axis & ((1 << level) - 1) == 0:
                    frontier, first = (
                        frontiers + level * _FRONTIER_SIZE,
                        ((axis >> level) ^ 1) << level,
                    )
                    _copy_frontier(buffers, frontier + _FRONTIER_SIZE, frontier)
                    for other in range(first, first + (1 << level)):
                        # An input raises log Q by at most -log_leak, so a costlier one stays false.
                        if other < input_count and scratch[2 * other + 1] > log_leak:
                            probability = parameters[start + 2 * other]
                            _add_input(scratch, frontier, merged, 2 * other, probability)
                            _copy_frontier(buffers, merged, frontier)
            offset = 2 * axis
            log_failure = parameters[start + offset + 1]
            others_fail = prefix + scratch[suffixes + axis + 1] + scratch[output]
            prefix += get_larger(scratch[offset], scratch[offset + 1] + log_failure)
            if_false = _find_best_total(scratch, frontiers, 0.0)
            if_true = _find_best_total(scratch, frontiers, parameters[start + offset])
            out = factor.size + offset
            scratch[out] = get_larger(others_fail, if_false + scratch[output + 1])
            scratch[out + 1] = get_larger(others_fail + log_failure, if_true + scratch[output + 1])
            best_true = get_larger(if_false + scratch[offset], if_true + scratch[offset + 1])
        scratch[factor.size + output], scratch[factor.size + output + 1] = (
            scratch[suffixes],
            best_true,
        )
        log_z = get_larger(scratch[suffixes] + scratch[output], best_true + scratch[output + 1])
        deliver_messages(buffers, slots, factor, log_z + log_scale, damping)
