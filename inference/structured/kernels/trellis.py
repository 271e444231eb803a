"""Messages of any structured factor, by the forward-backward algorithm on its trellis."""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime.jit import noinline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, disable_unrolling
from semx.inference.structured.kernels.buffers import Buffers, exponentiate, get_larger
from semx.inference.structured.kernels.states import Slots, deliver_messages, load_cavities


class Trellises(NamedTuple):
    """The concatenated arrays of several `Trellis` objects.

    A factor's ``parameter_start`` indexes `node_offsets` and `arc_offsets`, which have
    ``arity + 2`` entries for each trellis. The node offsets of each start at 0.
    """

    node_offsets: Ints
    arc_offsets: Ints
    sources: Ints
    values: Ints
    targets: Ints
    log_weights: Floats


def get_workspace_size(node_count: int, arc_count: int, max_cardinality: int) -> int:
    """Return the scratch entries that `update_trellises` needs after the messages."""
    return 3 * node_count + max_cardinality + arc_count + WIDTH


@noinline_jitable
def _reduce_terms(
    scratch: Floats,
    terms: int,
    keys: Ints,
    first_arc: int,
    arc_count: int,
    out: int,
    key_count: int,
    maximize: bool,
) -> None:
    """Write the log-sum-exp, or the maximum, of the terms of each key to offset `out`.

    The terms at offset `terms` belong to the arcs from `first_arc` on, and are overwritten.
    """
    sums = terms + arc_count + WIDTH
    for key in range(key_count):
        disable_unrolling()
        scratch[np.uint64(out + key)], scratch[np.uint64(sums + key)] = -np.inf, 0.0
    for arc in range(arc_count):
        disable_unrolling()
        index = np.uint64(out + keys[np.uint64(first_arc + arc)])
        scratch[index] = get_larger(scratch[np.uint64(terms + arc)], scratch[index])
    if maximize:
        return
    for arc in range(arc_count):
        disable_unrolling()
        scratch[np.uint64(terms + arc)] -= scratch[
            np.uint64(out + keys[np.uint64(first_arc + arc)])
        ]
    exponentiate(scratch, terms, arc_count)  # Maps NaN, from a maximum of -inf, to 0.
    for arc in range(arc_count):
        disable_unrolling()
        scratch[np.uint64(sums + keys[np.uint64(first_arc + arc)])] += scratch[
            np.uint64(terms + arc)
        ]
    for key in range(key_count):
        disable_unrolling()
        total = scratch[np.uint64(sums + key)]
        if total > 1:
            scratch[np.uint64(out + key)] += math.log(total)


@noinline_jitable
def _add_to_weights(
    scratch: Floats,
    terms: int,
    log_weights: Floats,
    first_arc: int,
    arc_count: int,
    first_row: int,
    first_keys: Ints,
    second_row: int,
    second_keys: Ints,
) -> None:
    """Write each arc's log weight plus its entries of two rows of `scratch` to offset `terms`."""
    for index in range(arc_count):
        disable_unrolling()
        arc = np.uint64(first_arc + index)
        term = log_weights[arc] + scratch[np.uint64(first_row + first_keys[arc])]
        scratch[np.uint64(terms + index)] = term + scratch[np.uint64(second_row + second_keys[arc])]


@nonallocating_kernel
def update_trellises(
    buffers: Buffers,
    factors: np.ndarray,
    slots: Slots,
    trellises: Trellises,
    damping: float,
    begin: int,
    end: int,
    step: int,
) -> None:
    """Send the messages of the factors in ``range(begin, end, step)``."""
    scratch, maximize = buffers.scratch, buffers.maximize
    node_offsets, arc_offsets, sources, values, targets, log_weights = trellises
    for index in range(begin, end, step):
        factor = factors[index]
        log_scale = load_cavities(buffers, slots, factor)
        first_layer, forward = factor.parameter_start, 2 * factor.size
        node_count = node_offsets[first_layer + factor.arity + 1]
        backward, terms, cavity = forward + node_count, forward + 2 * node_count, 0
        scratch[forward] = scratch[terms - 1] = 0.0
        for axis in range(factor.arity):
            layer = first_layer + axis
            arc, count = arc_offsets[layer], arc_offsets[layer + 1] - arc_offsets[layer]
            row, out = forward + node_offsets[layer], forward + node_offsets[layer + 1]
            width = node_offsets[layer + 2] - node_offsets[layer + 1]
            _add_to_weights(scratch, terms, log_weights, arc, count, row, sources, cavity, values)
            _reduce_terms(scratch, terms, targets, arc, count, out, width, maximize)
            cavity += slots.cardinalities[factor.first_slot + axis]
        for axis in range(factor.arity - 1, -1, -1):
            layer, state_count = first_layer + axis, slots.cardinalities[factor.first_slot + axis]
            arc, count = arc_offsets[layer], arc_offsets[layer + 1] - arc_offsets[layer]
            node, next_node = node_offsets[layer], node_offsets[layer + 1]
            cavity -= state_count
            row, out = backward + next_node, factor.size + cavity
            _add_to_weights(
                scratch, terms, log_weights, arc, count, row, targets, forward + node, sources
            )
            _reduce_terms(scratch, terms, values, arc, count, out, state_count, maximize)
            _add_to_weights(scratch, terms, log_weights, arc, count, row, targets, cavity, values)
            _reduce_terms(
                scratch, terms, sources, arc, count, backward + node, next_node - node, maximize
            )
        deliver_messages(buffers, slots, factor, scratch[backward] + log_scale, damping)
