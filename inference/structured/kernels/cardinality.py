"""Messages of cardinality factors. ``parameter_start`` indexes the log-potential of count 0."""

import math

import numpy as np

from semx.factors.arrays import Floats
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, noinline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, disable_unrolling
from semx.inference.structured.kernels.buffers import PRECISION_NATS, Buffers, get_larger
from semx.inference.structured.kernels.states import (
    Factor,
    Slots,
    deliver_messages,
    load_cavities,
)

# The rows of the workspace for sums. The levels of the tree follow.
_FREE, _TERMS, _HULL, _VERTICES, _PARENT, _CHILD, _FIRST_LEVEL = range(7)


@inline_jitable
def _get_row_size(arity: int) -> int:
    return 2 * arity + 2 * WIDTH


def get_workspace_size(arity: int) -> int:
    """Return the scratch entries that both kernels need after the messages."""
    return (_FIRST_LEVEL + 2 + arity.bit_length()) * _get_row_size(arity)


@noinline_jitable
def _list_free_inputs(scratch: Floats, factor: Factor) -> tuple[int, int]:
    """List the cavity offsets of the variables with two possible states, at the workspace's start.

    Returns their number, and the index of the log-potential for none of them being true.
    """
    free_count, first_potential = 0, factor.parameter_start
    for offset in range(0, factor.size, 2):
        disable_unrolling()
        scratch[factor.size + offset] = scratch[factor.size + offset + 1] = 0.0
        if scratch[offset] == -np.inf:
            first_potential += 1
        elif scratch[offset + 1] > -np.inf:
            scratch[2 * factor.size + free_count] = offset
            free_count += 1
    return free_count, first_potential


@noinline_jitable
def _write_concave_hull(scratch: Floats, row: int, size: int, out: int, vertices: int) -> None:
    """Write the smallest concave function above a row to `out`, by Andrew's monotone chain."""
    count = 0
    for index in range(size):
        value = scratch[out + index] = scratch[row + index]
        if value == -np.inf:
            continue
        while count >= 2:
            first, second = int(scratch[vertices + count - 2]), int(scratch[vertices + count - 1])
            rise = scratch[row + second] - scratch[row + first]
            if rise * (index - second) > (value - scratch[row + second]) * (second - first):
                break
            count -= 1
        scratch[vertices + count] = index
        count += 1
    for vertex in range(vertices + 1, vertices + count):
        left, right = int(scratch[vertex - 1]), int(scratch[vertex])
        for index in range(left + 1, right):
            disable_unrolling()
            total = scratch[row + left] * (right - index) + scratch[row + right] * (index - left)
            scratch[out + index] = get_larger(total / (right - left), scratch[row + index])


@noinline_jitable
def _convolve(
    scratch: Floats,
    row: int,
    hull: int,
    size: int,
    kernel: int,
    kernel_size: int,
    direction: int,
    out: int,
    out_size: int,
    terms: int,
) -> None:
    """Set ``out[j] = log sum_k exp(row[j + direction * k] + kernel[k])``; all are offsets.

    `kernel` and `hull`, an upper bound on `row`, are concave. So each sum expands from the previous
    one's largest term, and stops where the bound is negligible.
    """
    first, last, mode = 0, size - 1, 0
    while first < size and scratch[row + first] == -np.inf:
        first += 1
    while last > first and scratch[row + last] == -np.inf:
        last -= 1
    for index in range(out_size):
        low, high = (
            (first - index, last - index) if direction > 0 else (index - last, index - first)
        )
        low, high = low if low > 0 else 0, high if high < kernel_size else kernel_size - 1
        start = low if mode < low else (high if mode > high else mode)
        maximum, count = -np.inf, 0
        for step in range(1, -2, -2):
            position = start if step > 0 else start - 1
            while low <= position <= high:
                source, weight = index + direction * position, scratch[np.uint64(kernel + position)]
                if scratch[np.uint64(hull + source)] + weight < maximum - PRECISION_NATS:
                    break
                term = scratch[np.uint64(terms + count)] = scratch[np.uint64(row + source)] + weight
                if term > maximum:
                    maximum, mode = term, position
                count, position = count + 1, position + step
        if count > 1:
            simd.store(scratch, terms + count, simd.broadcast(-np.inf))
            sums = simd.broadcast(0.0)
            for offset in range(terms, terms + count, WIDTH):
                sums += simd.exp(simd.load(scratch, offset) - maximum)
            maximum += math.log(simd.reduce_sum(sums))
        scratch[out + index] = maximum


@inline_jitable
def _locate_node(level: int, node: int, leaf_count: int, max_count: int) -> tuple[int, int]:
    """Return the offset of a node's counts within its level's row, and their number."""
    first_leaf = node << level if node << level < leaf_count else leaf_count
    size = 1 << level if first_leaf + (1 << level) < leaf_count else leaf_count - first_leaf
    return first_leaf + node, 1 + (size if size < max_count else max_count)


@nonallocating_kernel
def update_cardinality_sums(
    buffers: Buffers,
    factors: np.ndarray,
    slots: Slots,
    log_potentials: Floats,
    damping: float,
    begin: int,
    end: int,
    step: int,
) -> None:
    """Pass log distributions of counts up and down a binary tree (Tarlow et al., UAI 2012).

    The FFT would lose the tails that a hard constraint selects, so `_convolve` sums directly.
    """
    scratch = buffers.scratch
    for index in range(begin, end, step):
        factor = factors[index]
        log_scale = load_cavities(buffers, slots, factor)
        leaf_count, first_potential = _list_free_inputs(scratch, factor)
        max_count = leaf_count
        while max_count > 1 and log_potentials[first_potential + max_count] == -np.inf:
            max_count -= 1
        free, width = 2 * factor.size, _get_row_size(factor.arity)
        terms, hull, row = free + _TERMS * width, free + _HULL * width, free + _FIRST_LEVEL * width
        scratch[row + 2 * leaf_count] = 0.0
        for leaf in range(leaf_count):
            disable_unrolling()
            offset = int(scratch[free + leaf])
            scratch[row + 2 * leaf], scratch[row + 2 * leaf + 1] = (
                scratch[offset],
                scratch[offset + 1],
            )
        level = 0
        while 1 << level < leaf_count:
            # The last node is empty, for an odd node to pair with.
            for node in range(((leaf_count - 1) >> level + 1) + 2):
                out, out_size = _locate_node(level + 1, node, leaf_count, max_count)
                scratch[row + width + out] = 0.0
                if node << level + 1 < leaf_count:
                    left, left_size = _locate_node(level, 2 * node, leaf_count, max_count)
                    right, right_size = _locate_node(level, 2 * node + 1, leaf_count, max_count)
                    left, right, out = row + left, row + right, row + width + out
                    _convolve(
                        scratch,
                        left,
                        left,
                        left_size,
                        right,
                        right_size,
                        np.int64(-1),
                        out,
                        out_size,
                        terms,
                    )
            level, row = level + 1, row + width
        parents, children = free + _PARENT * width, free + _CHILD * width
        for count in range(max_count + 1):
            disable_unrolling()
            scratch[parents + count] = log_potentials[first_potential + count]
        log_z = scratch[parents]
        for _ in range(level):
            level, row = level - 1, row - width
            for node in range(((leaf_count - 1) >> level) + 1):
                parent, size = _locate_node(level + 1, node >> 1, leaf_count, max_count)
                if node & 1 == 0:
                    _write_concave_hull(
                        scratch, parents + parent, size, hull, free + _VERTICES * width
                    )
                out, out_size = _locate_node(level, node, leaf_count, max_count)
                sibling, sibling_size = _locate_node(level, node ^ 1, leaf_count, max_count)
                parent, sibling, out = parents + parent, row + sibling, children + out
                _convolve(
                    scratch,
                    parent,
                    hull,
                    size,
                    sibling,
                    sibling_size,
                    np.int64(1),
                    out,
                    out_size,
                    terms,
                )
            parents, children = children, parents
        for leaf in range(leaf_count):
            disable_unrolling()
            offset = factor.size + int(scratch[free + leaf])
            scratch[offset], scratch[offset + 1] = (
                scratch[parents + 2 * leaf],
                scratch[parents + 2 * leaf + 1],
            )
        if leaf_count:
            log_z = np.logaddexp(
                scratch[row] + scratch[parents], scratch[row + 1] + scratch[parents + 1]
            )
        deliver_messages(buffers, slots, factor, log_z + log_scale, damping)


@inline_jitable
def _get_log_odds(scratch: Floats, list_index: int) -> float:
    offset = np.uint64(scratch[np.uint64(list_index)])
    return scratch[offset + np.uint64(1)] - scratch[offset]


@noinline_jitable
def _sort_inputs(scratch: Floats, source: int, target: int, count: int) -> int:
    """Merge sort the list at `source` by descending log odds; return `source` or `target`."""
    run_size = 1
    while run_size < count:
        for start in range(0, count, 2 * run_size):
            middle = start + run_size if start + run_size < count else count
            end = middle + run_size if middle + run_size < count else count
            left, right = source + start, source + middle
            for index in range(target + start, target + end):
                if right == source + end or (
                    left < source + middle
                    and _get_log_odds(scratch, left) >= _get_log_odds(scratch, right)
                ):
                    scratch[index], left = scratch[left], left + 1
                else:
                    scratch[index], right = scratch[right], right + 1
        source, target, run_size = target, source, 2 * run_size
    return source


@nonallocating_kernel
def update_cardinality_maxima(
    buffers: Buffers,
    factors: np.ndarray,
    slots: Slots,
    log_potentials: Floats,
    damping: float,
    begin: int,
    end: int,
    step: int,
) -> None:
    """The best k true variables are the first k by log odds (Tarlow, Givoni and Zemel, 2010)."""
    scratch = buffers.scratch
    for index in range(begin, end, step):
        factor = factors[index]
        log_scale = load_cavities(buffers, slots, factor)
        free_count, first = _list_free_inputs(scratch, factor)
        free, width = 2 * factor.size, _get_row_size(factor.arity)
        order, totals = _sort_inputs(scratch, free, free + width, free_count), free + 2 * width
        # totals[k] sums the cavities when the first k are true, without any cancellation.
        scratch[totals + free_count] = total = 0.0
        for rank in range(free_count - 1, -1, -1):
            disable_unrolling()
            scratch[totals + rank] = (
                scratch[totals + rank + 1] + scratch[int(scratch[order + rank])]
            )
        best_false = best_true = -np.inf
        for rank in range(free_count):
            offset = int(scratch[order + rank])
            total += scratch[offset + 1]
            scratch[totals + rank + 1] += total
            best_false = get_larger(
                scratch[totals + rank] + log_potentials[first + rank], best_false
            )
            best_true = get_larger(
                scratch[totals + rank] + log_potentials[first + rank + 1], best_true
            )
            scratch[factor.size + offset] = best_false - scratch[offset]
            scratch[factor.size + offset + 1] = best_true - scratch[offset]
        log_z = get_larger(
            scratch[totals + free_count] + log_potentials[first + free_count], best_false
        )
        best_false = best_true = -np.inf
        for rank in range(free_count - 1, -1, -1):
            offset, total = int(scratch[order + rank]), scratch[totals + rank + 1]
            best_false = get_larger(total + log_potentials[first + rank], best_false)
            best_true = get_larger(total + log_potentials[first + rank + 1], best_true)
            out = factor.size + offset
            scratch[out] = get_larger(best_false - scratch[offset + 1], scratch[out])
            scratch[out + 1] = get_larger(best_true - scratch[offset + 1], scratch[out + 1])
        deliver_messages(buffers, slots, factor, log_z + log_scale, damping)
