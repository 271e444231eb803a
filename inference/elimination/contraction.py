"""The kernel that passes messages up and down a bucket tree.

A cluster's table is never stored. It is computed one block at a time: a block has a row for each
state of the eliminated variable, and a row runs over the states of the message's last variables.
The remaining, outer variables form a mixed-radix counter. Inputs are grouped by the last outer
variable in their scope, and a partial product is cached for each group, so an input is read only
when one of its outer variables changes.

The upward pass computes message(s) = sum_x block[x, s], or the maximum. In the downward pass the
message's buffer contains the probability P(s), the cluster's probability is
P(s) block[x, s] / message(s), and each input is overwritten by its marginal.

The linear domain is twice as fast as the log domain. Each table is scaled so that its positive
entries lie in [1 / r, r], so the product of the inputs' r shows whether a product can underflow.
"""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_sizes
from semx.inference.elimination.plan import MAX_BITS, MAX_ROW_LENGTH, Clusters, EliminationPlan
from semx.inference.elimination.rows import (
    DISTRIBUTE,
    accumulate_row,
    copy_scaled,
    eliminate_block,
    eliminate_log_block,
    fill_zeros,
    multiply_row,
)
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, broadcast, load, store

# Blocks this large stay in cache.
MAX_BLOCK_SIZE = 8192
# The cost of setting up a block, in table entries.
BLOCK_OVERHEAD_ENTRIES = 100
# Leaves a margin of 1e48 at each end of the float64 range, for sums and small probabilities.
MAX_DYNAMIC_RANGE = 1e260
# The columns of `Workspace.inputs`. LEVEL counts the outer variables up to the last in the input's
# scope, SPAN is its number of entries along a row, and TARGET is the offset of its marginal.
# OFFSET is its offset at the counter's current value, from the STRIDES of the outer variables.
TABLE, LEVEL, GROUP, SPAN, TARGET, OFFSET, STRIDES = range(7)


class Tables(NamedTuple):
    """The entries of all tables. Scratch space for marginals begins at ``starts[-1]``.

    In the linear domain, a row of ``value_ranges`` contains the table's divisor and its r. A
    message's row starts as ``(inf, 0)`` and tracks its minimum positive and its maximum entry until
    the message is scaled. In the log domain, a nonzero first column multiplies a finished message.
    """

    values: Floats
    starts: Ints
    sizes: Ints
    value_ranges: Floats


class Workspace(NamedTuple):
    """Buffers for any one cluster. ``products`` and ``probabilities`` have a block per group."""

    inputs: Ints
    row_indices: Ints
    digits: Ints
    products: Floats
    probabilities: Floats

    @classmethod
    def from_plan(cls, plan: EliminationPlan) -> Workspace:
        """Allocate buffers for the largest cluster of `plan`."""
        max_input_count = compute_sizes(plan.clusters.input_offsets).max(initial=0)
        max_scope_size = compute_sizes(plan.clusters.scope_offsets).max(initial=0)
        row_index_count, block_entry_count = plan.workspace_sizes
        return cls(
            np.empty((max_input_count, STRIDES + max_scope_size), np.int64),
            np.empty(int(row_index_count), np.int64),
            np.empty(MAX_BITS, np.int64),
            np.empty(int(block_entry_count)),
            np.empty(int(block_entry_count)),
        )


@nonallocating_kernel
def continue_pass(
    clusters: Clusters,
    tables: Tables,
    workspace: Workspace,
    mode: int,
    use_logs: bool,
    cursor: Ints,
    max_entries: int,
) -> bool:
    """Continue a pass for about `max_entries` entries. `cursor` is the next (cluster, block).

    Returns False if a cluster's dynamic range is too large for the linear domain.
    """
    cardinalities, scope_offsets, scopes, input_offsets, all_inputs = clusters
    values, starts, sizes, value_ranges = tables
    cluster_count, inputs = len(input_offsets) - 1, workspace.inputs
    while cursor[0] < cluster_count and max_entries > 0:
        cluster = cluster_count - 1 - cursor[0] if mode == DISTRIBUTE else cursor[0]
        input_tables = all_inputs[input_offsets[cluster] : input_offsets[cluster + 1]]
        message, state_count = input_tables[0] + 1, sizes[input_tables[0]]
        axes = scopes[scope_offsets[message] : scope_offsets[message + 1]]
        outer_count, row_length = _split_axes(cardinalities, axes, state_count)
        _group_inputs(clusters, input_tables, axes[:outer_count], inputs)
        scratch_offset, dynamic_range = starts[-1], 1.0
        for i in range(len(input_tables)):
            table = inputs[i, TABLE]
            _index_input(
                clusters, axes, outer_count, inputs[i], workspace.row_indices[i * row_length :]
            )
            # An input as large as the cluster is read once, so its marginal can overwrite it.
            inputs[i, TARGET] = starts[table]
            if sizes[table] < state_count * sizes[message]:
                inputs[i, TARGET], scratch_offset = scratch_offset, scratch_offset + sizes[table]
            dynamic_range *= value_ranges[table, 1]
        if not (use_logs or 0 < dynamic_range < MAX_DYNAMIC_RANGE):
            return False
        block_count = sizes[message] // row_length
        block_cost = state_count * row_length + BLOCK_OVERHEAD_ENTRIES
        first_block = cursor[1]
        stop_block = (
            block_count
            if (block_count - first_block) * block_cost <= max_entries
            else first_block + 1 + max_entries // block_cost
        )
        if mode == DISTRIBUTE and first_block == 0:
            fill_zeros(values[starts[-1] : scratch_offset])
        _process_blocks(
            cardinalities,
            tables,
            workspace,
            input_tables,
            axes[:outer_count],
            row_length,
            mode,
            use_logs,
            first_block,
            stop_block,
        )
        cursor[0] += stop_block == block_count
        cursor[1] = stop_block % block_count
        max_entries = max_entries - (stop_block - first_block) * block_cost
        if stop_block == block_count and mode == DISTRIBUTE:
            for i in range(len(input_tables)):
                table = inputs[i, TABLE]
                if inputs[i, TARGET] != starts[table]:
                    copy_scaled(
                        values[starts[table] :], values[inputs[i, TARGET] :], sizes[table], 1.0
                    )
        elif stop_block == block_count and value_ranges[message, 0] != 0:
            scale = value_ranges[message, 0]
            if not use_logs:
                sqrt_min, sqrt_max = math.sqrt(scale), math.sqrt(value_ranges[message, 1])
                value_ranges[message, 0] = sqrt_min * sqrt_max
                value_ranges[message, 1] = sqrt_max / sqrt_min
                scale = 1 / (sqrt_min * sqrt_max)
            entries = values[starts[message] :]
            copy_scaled(entries, entries, sizes[message], scale)
    return True


@inline_jitable
def _split_axes(cardinalities: Ints, axes: Ints, state_count: int) -> tuple[int, int]:
    """Return the number of outer variables in `axes`, and the length of a row over the others."""
    outer_count, row_length = len(axes), 1
    while outer_count > 0:
        extended_length = row_length * cardinalities[axes[outer_count - 1]]
        if row_length > 1 and (
            extended_length > MAX_ROW_LENGTH or extended_length * state_count > MAX_BLOCK_SIZE
        ):
            break
        outer_count, row_length = outer_count - 1, extended_length
    return outer_count, row_length


@inline_jitable
def _group_inputs(clusters: Clusters, input_tables: Ints, outer_axes: Ints, inputs: Ints) -> None:
    """Sort a cluster's inputs by level, and number the levels in use from 1."""
    _, scope_offsets, scopes, _, _ = clusters
    for i in range(len(input_tables)):
        # OFFSET temporarily stores the level of `input_tables[i]`.
        inputs[i, OFFSET], offset = 0, scope_offsets[input_tables[i]] + 1
        for axis in range(len(outer_axes)):
            if offset < scope_offsets[input_tables[i] + 1] and scopes[offset] == outer_axes[axis]:
                inputs[i, OFFSET], offset = axis + 1, offset + 1
    row = group_count = 0
    for level in range(len(outer_axes) + 1):
        group = group_count + 1
        for i in range(len(input_tables)):
            if inputs[i, OFFSET] == level:
                inputs[row, TABLE] = input_tables[i]
                inputs[row, LEVEL] = level
                inputs[row, GROUP] = group
                row, group_count = row + 1, group


@inline_jitable
def _index_input(
    clusters: Clusters, axes: Ints, outer_count: int, columns: Ints, row_indices: Ints
) -> None:
    """Compute an input's strides and span in `columns`, and its `row_indices`.

    The indices enumerate the input's entries once for each state of the row variables that are not
    in its scope.
    """
    cardinalities, scope_offsets, scopes, _, _ = clusters
    row_indices[0], filled_count = 0, 1
    for is_absent_pass in range(2):
        offset, stride, step = scope_offsets[columns[TABLE] + 1] - 1, 1, 1
        for axis in range(len(axes) - 1, -1, -1):
            cardinality, is_in_scope = cardinalities[axes[axis]], scopes[offset] == axes[axis]
            if axis < outer_count:
                columns[STRIDES + axis] = stride if is_in_scope else 0
            elif is_in_scope != is_absent_pass:
                for index in range(filled_count * (cardinality - 1)):
                    row_indices[filled_count + index] = row_indices[index] + step
                filled_count *= cardinality
            step *= cardinality
            if is_in_scope:
                offset, stride = offset - 1, stride * cardinality
        if not is_absent_pass:
            columns[SPAN] = filled_count


@inline_jitable
def _process_blocks(
    cardinalities: Ints,
    tables: Tables,
    workspace: Workspace,
    input_tables: Ints,
    outer_axes: Ints,
    row_length: int,
    mode: int,
    use_logs: bool,
    first_block: int,
    stop_block: int,
) -> None:
    """Process the blocks ``first_block:stop_block`` of one cluster."""
    values, starts, sizes, value_ranges = tables
    inputs, all_row_indices, digits, products, probabilities = workspace
    state_count, row_stride = sizes[input_tables[0]], (row_length + WIDTH - 1) // WIDTH * WIDTH
    block_size, last_group = state_count * row_stride, inputs[len(input_tables) - 1, GROUP]
    # Group 0 is the empty product. Its padding has probability 0.
    for row in range(0, (last_group + 1) * block_size, row_stride):
        for j in range(0, row_stride, WIDTH):
            store(products, row + j, broadcast(0.0 if use_logs else 1.0))
            store(probabilities, row + j, broadcast(0.0))
        for j in range(row_length, row_stride):
            products[row + j] = -np.inf if use_logs else 0.0
    remainder, first_stale_input = first_block, 0
    for axis in range(len(outer_axes) - 1, -1, -1):
        digits[axis] = remainder % cardinalities[outer_axes[axis]]
        remainder = remainder // cardinalities[outer_axes[axis]]
    for block in range(first_block, stop_block):
        for i in range(first_stale_input, len(input_tables)):
            inputs[i, OFFSET] = 0
            for axis in range(len(outer_axes)):
                inputs[i, OFFSET] += digits[axis] * inputs[i, STRIDES + axis]
            table = inputs[i, TABLE]
            row_indices = all_row_indices[i * row_length : (i + 1) * row_length]
            row = inputs[i, GROUP] * block_size
            previous_row = inputs[i - 1, GROUP] * block_size if i else 0
            start, step = starts[table] + inputs[i, OFFSET], sizes[table] // state_count
            for x in range(state_count):
                product_row = products[row + x * row_stride :]
                previous_product_row = products[previous_row + x * row_stride :]
                multiply_row(
                    product_row,
                    previous_product_row,
                    values[start + x * step :],
                    inputs[i, SPAN],
                    row_indices,
                    use_logs,
                )
        message = values[starts[input_tables[0] + 1] + block * row_length :]
        full_product = products[last_group * block_size : (last_group + 1) * block_size]
        block_probabilities = probabilities[last_group * block_size :]
        if use_logs:
            eliminate_log_block(full_product, block_probabilities, row_stride, message, mode)
        else:
            eliminate_block(
                full_product,
                block_probabilities,
                products[:row_stride],
                message,
                value_ranges[input_tables[0] + 1],
                mode,
            )
        level = len(outer_axes) if block + 1 < stop_block else 0
        while level > 0 and digits[level - 1] + 1 == cardinalities[outer_axes[level - 1]]:
            digits[level - 1], level = 0, level - 1
        if level > 0:
            digits[level - 1] += 1
        first_stale_input = len(input_tables)
        while first_stale_input > 0 and inputs[first_stale_input - 1, LEVEL] >= level:
            first_stale_input -= 1
            if mode == DISTRIBUTE:
                _accumulate_marginal(
                    tables, workspace, first_stale_input, state_count, row_length, row_stride
                )


@inline_jitable
def _accumulate_marginal(
    tables: Tables,
    workspace: Workspace,
    input_index: int,
    state_count: int,
    row_length: int,
    row_stride: int,
) -> None:
    """Add a group's probabilities to an input's marginal, and then to the preceding group."""
    values, starts, sizes, _ = tables
    inputs, all_row_indices, _, _, probabilities = workspace
    table, block_size = inputs[input_index, TABLE], state_count * row_stride
    row = inputs[input_index, GROUP] * block_size
    row_indices = all_row_indices[input_index * row_length : (input_index + 1) * row_length]
    start = inputs[input_index, TARGET] + inputs[input_index, OFFSET]
    step = sizes[table] // state_count
    for x in range(state_count):
        target = values[start + x * step :]
        if inputs[input_index, TARGET] == starts[table]:
            fill_zeros(target[:row_length])
        accumulate_row(
            probabilities[row + x * row_stride :], target, inputs[input_index, SPAN], row_indices
        )
    if input_index > 0 and inputs[input_index - 1, GROUP] != inputs[input_index, GROUP]:
        for j in range(row, row + block_size, WIDTH):
            store(
                probabilities,
                j - block_size,
                load(probabilities, j - block_size) + load(probabilities, j),
            )
            store(probabilities, j, broadcast(0.0))
