"""Cost shifting at one factor, which tightens the bound and removes states."""

import numpy as np

from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import inline_jitable, noinline_jitable
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.search.tree.state import (
    CLOCK,
    DEPTH,
    FACTOR_HEADER,
    VARIABLE_HEADER,
    SearchTree,
    enqueue_variable,
    save_block,
)

# The fixed cost of one slot in an update, in operations.
SLOT_OPERATIONS = 10


@inline_jitable
def update_factor(
    arrays: Incidence, tree: SearchTree, factor: int, threshold: float, tolerance: float
) -> int:
    """Apply the MPLP update (Globerson and Jaakkola 2007), and return the operation count.

    With k unassigned variables in the factor::

        rest_v(s) = belief_v(s) - message_fv(s)
        marginal_v(s) = max over x with x_v = s of table_f(x) + sum_u rest_u(x_u)
        belief_v(s) = (marginal_v(s) - max marginal_v) / k

    A state is removed if its bound is at most `threshold`, which includes arc consistency. A
    variable is enqueued if it loses a state, or a belief changes by more than `tolerance`.
    """
    values, scratch, depth = tree.values, tree.scratch, tree.registers[DEPTH]
    first_slot, end_slot = arrays.scope_offsets[factor], arrays.scope_offsets[factor + 1]
    block = len(tree.states) + factor
    messages = tree.block_offsets[block] + FACTOR_HEADER
    size = tree.block_offsets[block + 1] - messages
    free_count = index = 0
    for slot in range(first_slot, end_slot):
        variable = arrays.scope_variables[slot]
        beliefs = tree.block_offsets[variable] + VARIABLE_HEADER
        free_count += values[beliefs - 1] > 1
        tree.axes[3 * (slot - first_slot)] = index
        for belief in range(beliefs, tree.block_offsets[variable + 1]):
            disable_unrolling()
            rest = values[np.uint64(belief)] - values[np.uint64(messages + index)]
            scratch[np.uint64(index)] = rest
            index += 1
    maximum, operation_count = compute_max_marginals(arrays, tree, factor, size)
    bound = tree.bounds[depth] + (maximum - values[messages - 1])
    tree.bounds[depth] = bound
    if bound <= threshold:
        for slot in range(first_slot, end_slot):
            disable_unrolling()
            tree.conflict_weights[arrays.scope_variables[slot]] += 1
        return operation_count

    save_block(tree, block)
    tree.registers[CLOCK] += 1
    tree.timestamps[block] = tree.registers[CLOCK]
    values[messages - 2], values[messages - 1] = free_count <= 1, maximum
    weight, index = 1 / max(1, free_count), 0
    for slot in range(first_slot, end_slot):
        variable = arrays.scope_variables[slot]
        beliefs = tree.block_offsets[variable] + VARIABLE_HEADER
        if values[beliefs - 1] == 1:
            index += arrays.cardinalities[variable]
            continue
        save_block(tree, variable)
        domain_size, is_changed = 0, False
        for belief in range(beliefs, tree.block_offsets[variable + 1]):
            disable_unrolling()
            marginal, new_belief = scratch[np.uint64(size + index)] - maximum, -np.inf
            if bound + marginal > threshold:
                new_belief, domain_size = weight * marginal, domain_size + 1
                is_changed |= abs(new_belief - values[np.uint64(belief)]) > tolerance
                values[np.uint64(messages + index)] = new_belief - scratch[np.uint64(index)]
            values[np.uint64(belief)] = new_belief
            index += 1
        if is_changed or domain_size < values[beliefs - 1]:
            enqueue_variable(tree, variable)
        values[beliefs - 1] = domain_size
    return operation_count + 2 * size + SLOT_OPERATIONS * (end_slot - first_slot)


@inline_jitable
def compute_max_marginals(
    arrays: Incidence, tree: SearchTree, factor: int, size: int
) -> tuple[float, int]:
    """Fill ``scratch[size:]`` from ``scratch[:size]``; return the maximum and the operation count.

    ``axes`` has three indices into ``scratch`` for each slot: its first state, its first remaining
    state, and its state in the current row. Rows with a removed state are skipped.
    """
    scratch, axes, first_slot = tree.scratch, tree.axes, arrays.scope_offsets[factor]
    last_axis = arrays.scope_offsets[factor + 1] - first_slot - 1
    for index in range(size, 2 * size):
        disable_unrolling()
        scratch[np.uint64(index)] = -np.inf
    for axis in range(last_axis):
        index = axes[3 * axis]
        while scratch[index] == -np.inf:
            index += 1
        axes[3 * axis + 1] = axes[3 * axis + 2] = index
    strength, stride = arrays.strengths[factor], arrays.strides[first_slot + last_axis]
    maximum, operation_count, carry_axis = -np.inf, 0, 0
    while carry_axis >= 0:
        entry, row_rest, row_maximum = arrays.table_starts[factor], 0.0, -np.inf
        for axis in range(last_axis):
            disable_unrolling()
            index = axes[3 * axis + 2]
            entry += (index - axes[3 * axis]) * arrays.strides[np.uint64(first_slot + axis)]
            row_rest += scratch[np.uint64(index)]
        for index in range(axes[3 * last_axis], size):
            disable_unrolling()
            value = strength * arrays.log_tables[np.uint64(entry)]
            value += row_rest + scratch[np.uint64(index)]
            marginal = scratch[np.uint64(size + index)]
            scratch[np.uint64(size + index)] = value if value > marginal else marginal
            row_maximum = value if value > row_maximum else row_maximum
            entry += stride
        for axis in range(last_axis):
            disable_unrolling()
            target = np.uint64(size + axes[3 * axis + 2])
            scratch[target] = row_maximum if row_maximum > scratch[target] else scratch[target]
        maximum = row_maximum if row_maximum > maximum else maximum
        operation_count += 3 * last_axis + (size - axes[3 * last_axis]) // 2
        carry_axis = last_axis - 1
        while carry_axis >= 0:
            index, end = axes[3 * carry_axis + 2] + 1, axes[3 * carry_axis + 3]
            while index < end and scratch[np.uint64(index)] == -np.inf:
                index += 1
            axes[3 * carry_axis + 2] = index if index < end else axes[3 * carry_axis + 1]
            if index < end:
                break
            carry_axis -= 1
    return maximum, operation_count


@noinline_jitable
def normalize_beliefs(tree: SearchTree, variable: int, threshold: float) -> None:
    """Move the maximum belief into the bound, prune states, and enqueue `variable`."""
    save_block(tree, variable)
    values, depth = tree.values, tree.registers[DEPTH]
    start, end = tree.block_offsets[variable], tree.block_offsets[variable + 1]
    maximum, domain_size = -np.inf, 0
    for belief in range(start + VARIABLE_HEADER, end):
        disable_unrolling()
        maximum = max(maximum, values[belief])
    tree.bounds[depth] += maximum
    for belief in range(start + VARIABLE_HEADER, end):
        disable_unrolling()
        is_viable = tree.bounds[depth] + (values[belief] - maximum) > threshold
        values[belief] = values[belief] - maximum if is_viable else -np.inf
        domain_size += is_viable
    values[start] = domain_size
    tree.registers[CLOCK] += 1
    enqueue_variable(tree, variable)
