"""Bucket elimination (Dechter 1999) on one neighborhood, with all other variables fixed.

A cluster's axes are its separator's members, fastest first, and then the eliminated member.
"""

import math

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import inline_jitable, noinline_jitable
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.search.lns.neighborhood import get_candidate_count
from semx.inference.search.lns.workspace import Domains, NeighborhoodShape, Workspace
from semx.inference.search.random_stream import RandomStream, draw_gumbel

# An input's offsets are tabulated for the fastest axes up to this many entries, and separately for
# the other axes, so that the tabulation costs little next to the additions.
MIN_ROW_SIZE = 24
# The additions of cluster entries that take as long as one operation of the other stages.
ENTRIES_PER_OPERATION = 4
# One exponential, in operations.
EXP_OPERATIONS = 3


@noinline_jitable
def eliminate_members(
    arrays: Incidence,
    domains: Domains,
    shape: NeighborhoodShape,
    workspace: Workspace,
    stream: RandomStream,
    states: Ints,
    order_length: int,
) -> int:
    """Compute every message, and return the operation count."""
    separators, strides, unary = workspace.separators, workspace.strides, workspace.unary
    operation_count = 0
    for position in range(order_length):
        disable_unrolling()
        workspace.first_children[position] = -1
    for position in range(order_length):
        member = workspace.order[position]
        variable, count = workspace.frontier[member], get_candidate_count(workspace, member)
        first_candidate = workspace.candidate_offsets[member]
        is_summed = domains.is_summed[variable]
        message_size, parent = _filter_separator(workspace, position, order_length)
        for index in range(count * message_size):
            workspace.cluster[index] = 0
        for index in range(count):
            disable_unrolling()
            state = workspace.candidates[first_candidate + index]
            noise = 0.0 if is_summed else shape.temperature * draw_gumbel(stream)
            unary[index] = arrays.log_unary[arrays.state_offsets[variable] + state] + noise

        input_count = 1
        for slot_index in range(arrays.slot_offsets[variable], arrays.slot_offsets[variable + 1]):
            member_slot = arrays.slots[slot_index]
            factor = arrays.factors[member_slot]
            entry, free_count = _locate_factor(arrays, workspace, states, factor, position)
            strength, stride = arrays.strengths[factor], arrays.strides[member_slot]
            operation_count += 2 + count // 2
            if free_count == 1:
                for index in range(count):
                    disable_unrolling()
                    state = workspace.candidates[np.uint64(first_candidate + index)]
                    unary[index] += strength * arrays.log_tables[np.uint64(entry + stride * state)]
            elif free_count > 1:
                for slot in range(arrays.scope_offsets[factor], arrays.scope_offsets[factor + 1]):
                    disable_unrolling()
                    other = workspace.member_indices[arrays.scope_variables[slot]]
                    if other >= 0:
                        strides[other] = arrays.strides[slot]
                sizes = _tabulate_offsets(workspace, position, entry, np.bool_(True))
                _add_input(workspace, arrays.log_tables, strength, sizes[0], sizes[1])
                input_count += 1
        child = workspace.first_children[position]
        while child >= 0:
            stride = 1
            for index in range(workspace.separator_offsets[child], workspace.separator_ends[child]):
                disable_unrolling()
                strides[separators[index]] = stride
                stride *= get_candidate_count(workspace, separators[index])
            entry = workspace.message_offsets[child]
            sizes = _tabulate_offsets(workspace, position, entry, np.bool_(False))
            _add_input(workspace, workspace.messages, 1.0, sizes[0], sizes[1])
            child, input_count = workspace.next_siblings[child], input_count + 1

        start = workspace.message_offsets[position]
        workspace.message_offsets[position + 1] = start + message_size
        _reduce_cluster(workspace, start, message_size, count, is_summed)
        if parent < order_length:
            workspace.next_siblings[position] = workspace.first_children[parent]
            workspace.first_children[parent] = position
        cluster_size = count * message_size
        operation_count += (input_count + 1) * (8 + cluster_size // ENTRIES_PER_OPERATION)
        operation_count += EXP_OPERATIONS * cluster_size * is_summed
    return operation_count


@inline_jitable
def _filter_separator(workspace: Workspace, position: int, order_length: int) -> tuple[int, int]:
    """Drop the members that were conditioned later; return the message's size and its parent."""
    end, message_size, parent = workspace.separator_offsets[position], 1, order_length
    for index in range(end, workspace.separator_offsets[position + 1]):
        disable_unrolling()
        member = workspace.separators[index]
        if workspace.positions[member] >= 0:
            workspace.separators[end], end = member, end + 1
            workspace.strides[member] = 0
            message_size *= get_candidate_count(workspace, member)
            parent = min(parent, workspace.positions[member])
    workspace.separator_ends[position] = end
    return message_size, parent


@inline_jitable
def _locate_factor(
    arrays: Incidence, workspace: Workspace, states: Ints, factor: int, position: int
) -> tuple[int, int]:
    """Return the table offset of the fixed variables, and the number of free ones.

    The number is 0 if the factor belongs to an earlier bucket.
    """
    entry, free_count = arrays.table_starts[factor], 0
    for slot in range(arrays.scope_offsets[factor], arrays.scope_offsets[factor + 1]):
        disable_unrolling()
        variable = np.uint64(arrays.scope_variables[np.uint64(slot)])
        member = workspace.member_indices[variable]
        other_position = workspace.positions[member] if member >= 0 else -1
        if other_position < 0:
            entry += arrays.strides[np.uint64(slot)] * states[variable]
        elif other_position < position:
            return entry, 0
        else:
            free_count += 1
    return entry, free_count


@noinline_jitable
def _tabulate_offsets(
    workspace: Workspace, position: int, entry: int, is_factor: bool
) -> tuple[int, int]:
    """Tabulate an input's offset for each column of the cluster, and then for each row.

    Reads and clears ``strides``. A factor's axes are indexed by state, and a message's by
    candidate. Returns the numbers of columns and rows.
    """
    offsets, end = workspace.entry_offsets, workspace.separator_ends[position]
    start, length, offsets[0] = 0, 1, entry
    for index in range(workspace.separator_offsets[position], end + 1):
        if start == 0 and length >= MIN_ROW_SIZE:
            offsets[length], start, length = 0, length, 1
        member = workspace.separators[index] if index < end else workspace.order[position]
        stride, workspace.strides[member] = workspace.strides[member], 0
        first_candidate = workspace.candidate_offsets[member]
        count = get_candidate_count(workspace, member)
        for candidate in range(count - 1, -1, -1):
            step = workspace.candidates[first_candidate + candidate] if is_factor else candidate
            for source in range(start, start + length):
                disable_unrolling()
                target = np.uint64(source + candidate * length)
                offsets[target] = offsets[np.uint64(source)] + stride * step
        length *= count
    if start == 0:
        offsets[length], start, length = 0, length, 1
    return start, length


@inline_jitable
def _add_input(
    workspace: Workspace, table: Floats, strength: float, column_count: int, row_count: int
) -> None:
    offsets, cluster = workspace.entry_offsets, workspace.cluster
    for row in range(row_count):
        row_offset, start = offsets[column_count + row], row * column_count
        for column in range(column_count):
            disable_unrolling()
            entry = np.uint64(row_offset + offsets[column])
            cluster[np.uint64(start + column)] += strength * table[entry]


@inline_jitable
def _reduce_cluster(
    workspace: Workspace, start: int, message_size: int, count: int, is_summed: bool
) -> None:
    """Write the maximum or log-sum-exp over the slowest axis, and the maximizing candidate."""
    cluster, unary = workspace.cluster, workspace.unary
    for column in range(message_size):
        best_value, best_candidate = cluster[column] + unary[0], 0
        for candidate in range(1, count):
            disable_unrolling()
            value = cluster[np.uint64(candidate * message_size + column)] + unary[candidate]
            best_candidate += (candidate - best_candidate) * (value > best_value)
            best_value = value if value > best_value else best_value
        if is_summed and best_value > -np.inf:
            total = 0.0
            for candidate in range(count):
                disable_unrolling()
                value = cluster[candidate * message_size + column] + unary[candidate]
                total += math.exp(value - best_value)
            best_value += math.log(total)
        workspace.messages[np.uint64(start + column)] = best_value
        workspace.choices[np.uint64(start + column)] = best_candidate


@inline_jitable
def decode_members(workspace: Workspace, states: Ints, order_length: int) -> None:
    """Write the maximizing candidates to `states`, in reverse elimination order."""
    for position in range(order_length - 1, -1, -1):
        entry, stride = workspace.message_offsets[position], 1
        start = workspace.separator_offsets[position]
        for index in range(start, workspace.separator_ends[position]):
            disable_unrolling()
            entry += stride * workspace.selections[workspace.separators[index]]
            stride *= get_candidate_count(workspace, workspace.separators[index])
        member, candidate = workspace.order[position], workspace.choices[entry]
        workspace.selections[member] = candidate
        state = workspace.candidates[workspace.candidate_offsets[member] + candidate]
        states[workspace.frontier[member]] = state
        workspace.change_counts[workspace.frontier[member]] += candidate > 0
