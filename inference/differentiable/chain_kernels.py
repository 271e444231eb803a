"""Forward-backward, its derivative and Viterbi, on packed sequences (Rabiner 1989).

A *row* is one position of one sequence, padded to the SIMD width. Forward messages are stored as
logarithms, but each step multiplies them by the transition table in the linear domain::

    sums_t(j) = sum_i exp(log_forward_{t-1}(i)) * exp(log_table(i, j))

A sum of at most `MIN_LINEAR_SUM` may have lost terms to underflow, and that one entry is recomputed
in the log domain. The later passes use the conditional probabilities that the forward pass defines,
``q_t(i | j) = P(state i at t - 1 | state j at t)``, so they need no scaling.
"""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, noinline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import (
    EXP_CUTOFF,
    WIDTH,
    broadcast,
    load,
    load_broadcast,
    maximum,
    select_greater,
    store,
)

# Far above the terms that underflow, and leaves 1e150 of headroom for gradients divided by a sum.
MIN_LINEAR_SUM = 1e-150


class PackedChains(NamedTuple):
    """The potentials of a batch of sequences, as flat arrays.

    Attributes
    ----------
    width : int
        The padded number of states. Padding has probability zero.
    offsets : (sequences + 1,) int64
        Each sequence's first row.
    table_indices : (rows,) int64
        The transition table that leads into each row.
    emissions : (rows * width,) float64
    log_tables, column_maxima : (tables * width * width,) and (tables * width,) float64
        The log tables minus the maximum of each column, and those maxima.
    """

    width: int
    offsets: Ints
    table_indices: Ints
    emissions: Floats
    log_tables: Floats
    column_maxima: Floats


class ForwardMessages(NamedTuple):
    """The output of `run_forward`. Each row of ``log_forward`` has the maximum 0.

    ``tables`` is an input: the exponential of `PackedChains.log_tables`.
    """

    tables: Floats
    log_forward: Floats
    sums: Floats
    log_z: Floats


@nonallocating_kernel
def run_forward(
    chains: PackedChains, messages: ForwardMessages, weights: Floats, first: int, stop: int
) -> None:
    """Fill `messages` for the sequences ``first:stop``. `weights` is a scratch row."""
    width, offsets, table_indices, emissions, log_tables, column_maxima = chains
    tables, log_forward, sums, log_z = messages
    for sequence in range(first, stop):
        log_scale, total = 0.0, broadcast(1 / WIDTH)
        for row in range(offsets[sequence], offsets[sequence + 1]):
            start, table = row * width, table_indices[row] * width
            if row == offsets[sequence]:
                for j in range(start, start + width, WIDTH):
                    store(log_forward, j, load(emissions, j))
            else:
                _multiply_left(weights, tables, table * width, sums, start)
                min_sum = broadcast(1.0)
                for j in range(0, width, WIDTH):
                    value = load(sums, start + j)
                    base = load(emissions, start + j) + load(column_maxima, table + j)
                    log_sum = select_greater(value, MIN_LINEAR_SUM, simd.log(value), 0.0)
                    store(log_forward, start + j, base + log_sum)
                    min_sum = simd.minimum(min_sum, select_greater(base, -np.inf, value, 1.0))
                for j in range(width if simd.reduce_min(min_sum) <= MIN_LINEAR_SUM else 0):
                    if sums[start + j] <= MIN_LINEAR_SUM and log_forward[start + j] > -np.inf:
                        log_forward[start + j] += _compute_conditionals(
                            log_forward, start - width, log_tables, table * width + j, weights
                        )
            max_values, total = broadcast(-np.inf), broadcast(0.0)
            for j in range(start, start + width, WIDTH):
                max_values = maximum(max_values, load(log_forward, j))
            max_value = simd.reduce_max(max_values)
            log_scale += max_value
            if max_value == -np.inf:
                break
            for j in range(0, width, WIDTH):
                value = load(log_forward, start + j) - max_value
                store(log_forward, start + j, value)
                store(weights, j, simd.exp(value))
                total += load(weights, j)
        log_z[sequence] = log_scale + math.log(simd.reduce_sum(total))


@nonallocating_kernel
def run_backward(
    chains: PackedChains,
    messages: ForwardMessages,
    weights: Floats,
    values: Floats,
    multipliers: Floats,
    counts: Floats,
    ratios: Floats,
    first: int,
    stop: int,
) -> None:
    """Propagate `values` from the last row of each sequence to the first, in place.

    First it adds the last row's marginal, times the sequence's item of `weights`. Then, with
    ``flow(i, j) = q_t(i | j) * values_t(j)``, it adds ``sum_j flow(i, j)`` to ``values_{t-1}(i)``,
    and ``flow(i, j) * multipliers_{t-1}(i)`` to the table's `counts`. Empty `multipliers` mean 1.
    From zero `values`, this computes the weighted marginals and expected counts.
    """
    width, offsets, table_indices, _, log_tables, _ = chains
    tables, log_forward, sums, _ = messages
    scales = ratios[width:]
    for sequence in range(first, stop):
        if offsets[sequence + 1] == offsets[sequence]:
            continue
        start, total = (offsets[sequence + 1] - 1) * width, broadcast(0.0)
        for j in range(0, width, WIDTH):
            store(ratios, j, simd.exp(load(log_forward, start + j)))
            total += load(ratios, j)
        scale = weights[sequence] / simd.reduce_sum(total)
        for j in range(0, width, WIDTH):
            store(values, start + j, load(values, start + j) + load(ratios, j) * scale)
        for row in range(offsets[sequence + 1] - 1, offsets[sequence], -1):
            start, table = row * width, table_indices[row] * width * width
            previous, max_skipped = start - width, broadcast(0.0)
            for j in range(0, width, WIDTH):
                value, total = load(values, start + j), load(sums, start + j)
                store(ratios, j, select_greater(total, MIN_LINEAR_SUM, value / total, 0.0))
                skipped = select_greater(total, MIN_LINEAR_SUM, 0.0, maximum(value, 0.0 - value))
                max_skipped = maximum(max_skipped, skipped)
            for i in range(0, width, WIDTH):
                weight = simd.exp(load(log_forward, previous + i))
                store(scales, 0, weight)
                if len(multipliers):
                    store(scales, 0, weight * load(multipliers, previous + i))
                products = _multiply_right(tables, table + i * width, width, ratios, scales, counts)
                store(values, previous + i, load(values, previous + i) + weight * products)
            for j in range(width if simd.reduce_max(max_skipped) > 0 else 0):
                if sums[start + j] <= MIN_LINEAR_SUM and values[start + j] != 0:
                    _compute_conditionals(log_forward, previous, log_tables, table + j, scales)
                    for i in range(width):
                        simd.disable_unrolling()
                        flow = scales[i] * values[start + j]
                        values[previous + i] += flow
                        multiplier = multipliers[previous + i] if len(multipliers) else 1.0
                        counts[table + i * width + j] += flow * multiplier


@nonallocating_kernel
def run_expectation(
    chains: PackedChains,
    messages: ForwardMessages,
    values: Floats,
    expectations: Floats,
    weights: Floats,
    first: int,
    stop: int,
) -> None:
    """Compute the expected sum of `values` over the earlier rows, given each state of each row.

    That is ``expectations_t(j) = sum_i q_t(i | j) * (expectations + values)_{t-1}(i)``. The
    `expectations` must start as zeros.
    """
    width, offsets, table_indices, _, log_tables, _ = chains
    tables, log_forward, sums, _ = messages
    for sequence in range(first, stop):
        for row in range(offsets[sequence] + 1, offsets[sequence + 1]):
            start, table = row * width, table_indices[row] * width * width
            previous = start - width
            for i in range(0, width, WIDTH):
                total = load(expectations, previous + i) + load(values, previous + i)
                store(weights, i, total * simd.exp(load(log_forward, previous + i)))
            _multiply_left(weights, tables, table, expectations, start)
            for j in range(width):
                if sums[start + j] > MIN_LINEAR_SUM:
                    expectations[start + j] /= sums[start + j]
                elif log_forward[start + j] > -np.inf:
                    _compute_conditionals(log_forward, previous, log_tables, table + j, weights)
                    expectations[start + j] = 0
                    for i in range(width):
                        simd.disable_unrolling()
                        term = expectations[previous + i] + values[previous + i]
                        expectations[start + j] += weights[i] * term


@nonallocating_kernel
def run_viterbi(
    chains: PackedChains, scores: Floats, states: Ints, best_values: Floats, first: int, stop: int
) -> None:
    """Write each row's state on a best path, and each path's value. Ties take the lowest state."""
    width, offsets, table_indices, emissions, log_tables, column_maxima = chains
    for sequence in range(first, stop):
        first_row, last_row = offsets[sequence], offsets[sequence + 1] - 1
        for row in range(first_row, last_row + 1):
            # A sequence's rows start at 0 in `scores`, which then stays in cache.
            start, table = (row - first_row) * width, table_indices[row] * width
            for j in range(0, width, WIDTH):
                value = load(emissions, row * width + j)
                if row > first_row:
                    even = odd = broadcast(-np.inf)
                    for i in range(0, width, 2):
                        entry, previous = (table + i) * width + j, start - width + i
                        term = load_broadcast(scores, previous) + load(log_tables, entry)
                        even = maximum(even, term)
                        term = load_broadcast(scores, previous + 1)
                        odd = maximum(odd, term + load(log_tables, entry + width))
                    value += maximum(even, odd) + load(column_maxima, table + j)
                store(scores, start + j, value)
        for row in range(last_row, first_row - 1, -1):
            best_value, best_state = -np.inf, 0
            for i in range(width):
                simd.disable_unrolling()
                score = scores[(row - first_row) * width + i]
                if row < last_row:
                    column = table_indices[row + 1] * width * width + states[row + 1]
                    score += log_tables[column + i * width]
                if score > best_value:
                    best_value, best_state = score, i
            states[row] = best_state
            if row == last_row:
                best_values[sequence] = best_value


@inline_jitable
def _multiply_left(weights: Floats, tables: Floats, table: int, out: Floats, start: int) -> None:
    """Write the product of the row `weights` and the table at offset `table` to ``out[start:]``."""
    width = len(weights)
    for j in range(start, start + width, WIDTH):
        store(out, j, broadcast(0.0))
    # Four table rows at a time, so that `out` is read and written once for four products.
    for i in range(0, width, 4):
        w0, w1 = load_broadcast(weights, i), load_broadcast(weights, i + 1)
        w2, w3 = load_broadcast(weights, i + 2), load_broadcast(weights, i + 3)
        for j in range(0, width, WIDTH):
            entry = table + i * width + j
            total = load(out, start + j) + w0 * load(tables, entry)
            total += w1 * load(tables, entry + width)
            total += w2 * load(tables, entry + 2 * width)
            store(out, start + j, total + w3 * load(tables, entry + 3 * width))


@inline_jitable
def _multiply_right(
    tables: Floats, start: int, width: int, ratios: Floats, scales: Floats, counts: Floats
) -> simd.Vector:
    """Return the dot products of `ratios` with four table rows, from offset `start`.

    The terms of each product, times the row's item of `scales`, are added to `counts`.
    """
    s0, s1 = load_broadcast(scales, 0), load_broadcast(scales, 1)
    s2, s3 = load_broadcast(scales, 2), load_broadcast(scales, 3)
    d0 = d1 = d2 = d3 = broadcast(0.0)
    for j in range(0, width, WIDTH):
        ratio = load(ratios, j)
        d0 += _add_count(tables, counts, start + j, ratio, s0)
        d1 += _add_count(tables, counts, start + j + width, ratio, s1)
        d2 += _add_count(tables, counts, start + j + 2 * width, ratio, s2)
        d3 += _add_count(tables, counts, start + j + 3 * width, ratio, s3)
    return simd.reduce_sum4(d0, d1, d2, d3)


@inline_jitable
def _add_count(
    tables: Floats, counts: Floats, entry: int, ratio: simd.Vector, scale: simd.Vector
) -> simd.Vector:
    term = load(tables, entry) * ratio
    store(counts, entry, load(counts, entry) + term * scale)
    return term


@noinline_jitable
def _compute_conditionals(
    log_forward: Floats, previous: int, log_tables: Floats, column: int, out: Floats
) -> float:
    """Write ``q(i | j)`` for the table column at offset `column`, and return its log normalizer."""
    width, max_value, total = len(out), -np.inf, 0.0
    for i in range(width):
        simd.disable_unrolling()
        out[i] = log_forward[previous + i] + log_tables[column + i * width]
        max_value = out[i] if out[i] > max_value else max_value
    for i in range(width):
        simd.disable_unrolling()
        out[i] = math.exp(out[i] - max_value) if out[i] - max_value > EXP_CUTOFF else 0.0
        total += out[i]
    for i in range(width if total > 0 else 0):
        simd.disable_unrolling()
        out[i] /= total
    return max_value + math.log(total)
