"""Sequential reweighted message passing (Kolmogorov 2015) at the root of the search tree.

One sweep carries information along a whole chain, where MPLP needs a quadratic number of updates.
`trws` solves the same relaxation, but its messages do not exist in the form that the tree needs.
"""

import numpy as np

from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.search.tree.propagation import (
    SLOT_OPERATIONS,
    compute_max_marginals,
    normalize_beliefs,
)
from semx.inference.search.tree.state import FACTOR_HEADER, VARIABLE_HEADER, SearchTree


@nonallocating_kernel
def sweep_variables(
    arrays: Incidence,
    tree: SearchTree,
    threshold: float,
    variable: int,
    direction: int,
    max_operations: int,
) -> tuple[int, int]:
    """Visit variables from `variable` in steps of `direction`; return the next and the operations.

    Each variable collects the max-marginals of its factors that have an earlier variable, and moves
    equal fractions of its belief into those that have a later one.
    """
    values, operation_count = tree.values, 0
    while 0 <= variable < len(tree.states) and operation_count < max_operations:
        first_index, end_index = arrays.slot_offsets[variable], arrays.slot_offsets[variable + 1]
        beliefs, cardinality = tree.block_offsets[variable] + 1, arrays.cardinalities[variable]
        if values[beliefs - VARIABLE_HEADER] == 1:
            end_index = first_index
        incoming_count = outgoing_count = 0
        for index in range(first_index, end_index):
            factor = arrays.factors[arrays.slots[index]]
            message, has_earlier, has_later = _locate_message(
                arrays, tree, factor, variable, direction
            )
            if has_earlier:
                operation_count += _collect_message(
                    arrays, tree, factor, beliefs, message, cardinality
                )
                if tree.bounds[0] <= threshold:
                    return -1, operation_count
            incoming_count += has_earlier
            if has_later:
                tree.outgoing_messages[outgoing_count] = message
                outgoing_count += 1
        if incoming_count:
            normalize_beliefs(tree, variable, threshold)
            if tree.bounds[0] <= threshold:
                return -1, operation_count
        fraction = 1 / max(1, incoming_count, outgoing_count)
        for state in range(cardinality):
            if values[beliefs + state] > -np.inf:
                amount = fraction * values[beliefs + state]
                for index in range(outgoing_count):
                    disable_unrolling()
                    values[tree.outgoing_messages[index] + state] -= amount
                values[beliefs + state] *= 1 - fraction * outgoing_count
        operation_count += SLOT_OPERATIONS + cardinality * (3 + outgoing_count)
        variable += direction
    return variable, operation_count


@inline_jitable
def _locate_message(
    arrays: Incidence, tree: SearchTree, factor: int, variable: int, direction: int
) -> tuple[int, bool, bool]:
    """Return the message's offset, and whether the factor has earlier and later free variables."""
    start = tree.block_offsets[len(tree.states) + factor]
    offset = message = start + FACTOR_HEADER
    has_earlier = has_later = False
    for slot in range(arrays.scope_offsets[factor], arrays.scope_offsets[factor + 1]):
        disable_unrolling()
        other = arrays.scope_variables[slot]
        message = offset if other == variable else message
        offset += arrays.cardinalities[other]
        is_free = tree.values[tree.block_offsets[other]] > 1
        has_earlier |= is_free & ((other - variable) * direction < 0)
        has_later |= is_free & ((other - variable) * direction > 0)
    return message, has_earlier, has_later


@inline_jitable
def _collect_message(
    arrays: Incidence, tree: SearchTree, factor: int, beliefs: int, message: int, cardinality: int
) -> int:
    """Move the factor's max-marginal into the `beliefs`, and return the operation count."""
    values, scratch = tree.values, tree.scratch
    messages, size = tree.block_offsets[len(tree.states) + factor] + FACTOR_HEADER, 0
    first_slot, end_slot = arrays.scope_offsets[factor], arrays.scope_offsets[factor + 1]
    for slot in range(first_slot, end_slot):
        tree.axes[3 * (slot - first_slot)], other = size, arrays.scope_variables[slot]
        for belief in range(tree.block_offsets[other] + 1, tree.block_offsets[other + 1]):
            disable_unrolling()
            is_removed = values[np.uint64(belief)] == -np.inf
            scratch[np.uint64(size)] = -np.inf if is_removed else -values[messages + size]
            size += 1
    maximum, operation_count = compute_max_marginals(arrays, tree, factor, size)
    tree.bounds[0] += maximum - values[messages - 1]
    if maximum > -np.inf:
        values[messages - 1] = maximum
        for state in range(cardinality):
            disable_unrolling()
            marginal = scratch[size + message - messages + state] - maximum
            values[beliefs + state] += marginal
            values[message + state] += marginal if marginal > -np.inf else 0.0
    return operation_count + size + SLOT_OPERATIONS * (end_slot - first_slot)
