"""The memory layout that all structured kernels share, and the kernels over variables."""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, load, store

# Finite log-potentials and messages are clipped to this magnitude, so that their sums stay finite.
MAX_FINITE = 1e280
# A term this many nats below the largest is lost to rounding.
PRECISION_NATS = 37.0

# The entries of `Buffers.statistics`. The first two are as in the dense engine's `Residuals`.
MARGINAL_ERROR, LOG_ERROR, MAX_CHANGE, LOG_Z, IS_APPROXIMATE = range(5)
STATISTIC_COUNT = 5
# As a `damping`, this measures the messages' errors and changes none of them.
MEASURE = 1.0


class Buffers(NamedTuple):
    """The mutable arrays of one run.

    Messages are always finite. A message that would be zero proves a state impossible, which is
    recorded in `log_unary` and `log_beliefs` instead.

    Attributes
    ----------
    log_unary, log_beliefs : (states,) float64
        Laid out as in the model, followed by the constant variables.
    source_beliefs : (states,) float64
        The log beliefs from which cavities are computed: `log_beliefs`, or an earlier copy.
    messages : float64 array
        From factors to variables.
    scratch : float64 array
    statistics : (STATISTIC_COUNT,) float64
        Accumulated with the damping `MEASURE`. Each factor's term of `LOG_Z` is
        ``log sum_x f(x) prod_i b_i(x_i) / m_fi(x_i)``, for normalized beliefs ``b``.
    maximize : bool
        Replaces each sum by a maximum.
    max_message : float
        The limit of a log message, which can double in every iteration on a cycle of hard zeros.
    """

    log_unary: Floats
    log_beliefs: Floats
    source_beliefs: Floats
    messages: Floats
    scratch: Floats
    statistics: Floats
    maximize: bool
    max_message: float


@inline_jitable
def remove_state(buffers: Buffers, state: int) -> None:
    """Record that the flat index `state` is impossible."""
    buffers.log_unary[state] = buffers.log_beliefs[state] = -np.inf
    buffers.statistics[MARGINAL_ERROR] = buffers.statistics[MAX_CHANGE] = 1.0


@inline_jitable
def get_larger(first: float, second: float) -> float:
    """Return the maximum. The built-in ``max`` takes longer to compile."""
    return first if first > second else second


@inline_jitable
def record_maximum(buffers: Buffers, statistic: int, value: float) -> None:
    """Raise an entry of ``statistics`` to `value`."""
    buffers.statistics[statistic] = get_larger(value, buffers.statistics[statistic])


@inline_jitable
def exponentiate(values: Floats, start: int, size: int) -> None:
    """Apply ``exp`` in place. This overwrites up to ``WIDTH - 1`` further entries."""
    for index in range(start, start + size, WIDTH):
        store(values, index, simd.exp(load(values, index)))


@nonallocating_kernel
def subtract_maxima(state_offsets: Ints, values: Floats, out: Floats) -> tuple[float, float, int]:
    """Write `values` minus each variable's maximum to `out`, clipped to `MAX_FINITE` if finite.

    Returns the sum of the maxima, the largest finite magnitude in `out`, and a variable that has
    no possible state or -1.
    """
    total = magnitude = 0.0
    for variable in range(len(state_offsets) - 1):
        start, end = np.uint64(state_offsets[variable]), np.uint64(state_offsets[variable + 1])
        maximum = -np.inf
        for state in range(start, end):
            simd.disable_unrolling()
            maximum = get_larger(values[state], maximum)
        if maximum == -np.inf:
            return total, magnitude, variable
        total += maximum
        for state in range(start, end):
            simd.disable_unrolling()
            value = values[state] - maximum
            if value > -np.inf:
                value = get_larger(value, -MAX_FINITE)
                magnitude = get_larger(-value, magnitude)
            out[state] = value
    return total, magnitude, -1


@nonallocating_kernel
def normalize_marginals(state_offsets: Ints, values: Floats) -> float:
    """Turn the padded output of `subtract_maxima` into marginals; return their log normalizer."""
    exponentiate(values, 0, state_offsets[-1])
    log_normalizer, product = 0.0, 1.0
    for variable in range(len(state_offsets) - 1):
        start, end = np.uint64(state_offsets[variable]), np.uint64(state_offsets[variable + 1])
        total = 0.0
        for state in range(start, end):
            simd.disable_unrolling()
            total += values[state]
        scale = 1 / total
        for state in range(start, end):
            simd.disable_unrolling()
            values[state] *= scale
        product *= total
        if product > MAX_FINITE:
            log_normalizer, product = log_normalizer + math.log(product), 1.0
    return log_normalizer + math.log(product)


@nonallocating_kernel
def decode_beliefs(
    state_offsets: Ints, log_beliefs: Floats, assignment: Ints, margins: Floats
) -> None:
    """Write each variable's first best state, and its lead over the second best."""
    for variable in range(len(assignment)):
        start, best_state = state_offsets[variable], 0
        best = second_best = -np.inf
        for state in range(state_offsets[variable + 1] - start):
            simd.disable_unrolling()
            value = log_beliefs[np.uint64(start + state)]
            second_best = get_larger(value if value < best else best, second_best)
            best_state = state if value > best else best_state
            best = get_larger(value, best)
        assignment[variable], margins[variable] = best_state, best - second_best
