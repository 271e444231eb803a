"""Selection of a neighborhood: a random connected set of variables, and its elimination order."""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from semx.factors.arrays import Ints
from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import inline_jitable, noinline_jitable
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.search.lns.workspace import (
    BIT_RESOLUTION,
    MAX_MEMBER_COUNT,
    MEMBER_BITS,
    ON_FRONTIER,
    UNSEEN,
    Domains,
    NeighborhoodShape,
    Workspace,
)
from semx.inference.search.random_stream import RandomStream, draw_integer

# When a variable has too many states, each one in rank order is skipped with probability 1 / this.
SKIP_PERIOD = 2
# The range of the random factors in `grow_neighborhood` and `order_members`.
RANDOM_RANGE = 1024
# Conditioning on a summed member makes the subproblem approximate, so it is the last resort.
MAXIMIZED_PREFERENCE = 1e12
# Added to the key of a maximized member, so that the summed ones are eliminated first.
_MAXIMIZED_KEY = 2**30
_MAX_DEGREE = (_MAXIMIZED_KEY >> MEMBER_BITS) - 2
_REMOVED_KEY = 2**31 - 1
_ONE = np.uint64(1)


@noinline_jitable
def grow_neighborhood(
    arrays: Incidence,
    domains: Domains,
    shape: NeighborhoodShape,
    workspace: Workspace,
    stream: RandomStream,
    states: Ints,
    center: int,
) -> tuple[int, int, int]:
    """Add variables around `center`; return the numbers of members, seen variables and operations.

    The next member is drawn from the oldest part of the frontier, whose fraction is random: from
    breadth-first search to uniform growth. A summed neighbor joins at once.
    """
    member_indices, frontier = workspace.member_indices, workspace.frontier
    word_count = shape.max_size + 63 >> 6
    window_fraction = draw_integer(stream, RANDOM_RANGE)
    frontier[0] = center
    head, summed_end, tail = 0, 1, 1
    maximized_count = operation_count = 0
    while head < min(tail, shape.max_size) and (head < summed_end or maximized_count < shape.size):
        if head >= summed_end:
            index = head + draw_integer(
                stream, 1 + (tail - head - 1) * window_fraction // RANDOM_RANGE
            )
            frontier[head], frontier[index] = frontier[index], frontier[head]
        member, variable = head, frontier[head]
        head += 1
        summed_end = max(summed_end, head)
        member_indices[variable] = member
        maximized_count += not domains.is_summed[variable]
        _select_candidates(arrays, domains, shape, workspace, stream, states, member)
        for word in range(member * word_count, (member + 1) * word_count):
            disable_unrolling()
            workspace.adjacency[word] = 0
        for index in range(arrays.slot_offsets[variable], arrays.slot_offsets[variable + 1]):
            factor = arrays.factors[arrays.slots[index]]
            for slot in range(arrays.scope_offsets[factor], arrays.scope_offsets[factor + 1]):
                neighbor = arrays.scope_variables[slot]
                other = member_indices[neighbor]
                operation_count += 1
                if other == UNSEEN and has_alternative(arrays, domains, states, neighbor):
                    member_indices[neighbor], frontier[tail] = ON_FRONTIER, neighbor
                    if domains.is_summed[neighbor]:
                        frontier[tail], frontier[summed_end] = frontier[summed_end], neighbor
                        summed_end += 1
                    tail += 1
                elif 0 <= other < member:
                    word, bit = member * word_count + (other >> 6), _ONE << np.uint64(other & 63)
                    if not workspace.adjacency[word] & bit:
                        workspace.adjacency[word] |= bit
                        word = other * word_count + (member >> 6)
                        workspace.adjacency[word] |= _ONE << np.uint64(member & 63)
                        workspace.degrees[member] += workspace.weights[other]
                        workspace.degrees[other] += workspace.weights[member]
    return head, tail, operation_count


@inline_jitable
def has_alternative(arrays: Incidence, domains: Domains, states: Ints, variable: int) -> bool:
    """Return whether the domain of `variable` has a state other than its current one."""
    first_state = domains.ranked_states[arrays.state_offsets[variable]]
    return domains.sizes[variable] > (first_state == states[variable])


@inline_jitable
def _select_candidates(
    arrays: Incidence,
    domains: Domains,
    shape: NeighborhoodShape,
    workspace: Workspace,
    stream: RandomStream,
    states: Ints,
    member: int,
) -> None:
    variable, start = workspace.frontier[member], workspace.candidate_offsets[member]
    max_count = 1 << shape.cluster_bits if domains.is_summed[variable] else shape.candidate_count
    workspace.candidates[start], count = states[variable], 1
    domain_size = domains.sizes[variable]
    for rank in range(domain_size):
        state = domains.ranked_states[arrays.state_offsets[variable] + rank]
        can_skip = domain_size - rank > max_count - count + 1
        if state != states[variable] and not (can_skip and draw_integer(stream, SKIP_PERIOD) == 0):
            workspace.candidates[start + count] = state
            count += 1
            if count == max_count:
                break
    workspace.candidate_offsets[member + 1] = start + count
    workspace.weights[member] = math.ceil(BIT_RESOLUTION * math.log2(count) - 1e-9)
    workspace.degrees[member] = 0


@noinline_jitable
def order_members(
    domains: Domains,
    shape: NeighborhoodShape,
    workspace: Workspace,
    stream: RandomStream,
    member_count: int,
) -> tuple[int, int]:
    """Eliminate by minimum weighted degree; return the order's length and the operation count.

    If the next cluster is too large, one of its members is conditioned on its current state.
    """
    adjacency, keys, degrees = workspace.adjacency, workspace.keys, workspace.degrees
    word_count, used_word_count = shape.max_size + 63 >> 6, member_count + 63 >> 6
    for member in range(member_count):
        disable_unrolling()
        keys[member] = _MAXIMIZED_KEY * (not domains.is_summed[workspace.frontier[member]])
        _update_key(workspace, member)
    position = operation_count = 0
    free_entry_count = len(workspace.messages) - member_count
    for _ in range(member_count):
        min_key = np.int32(_REMOVED_KEY)
        for member in range(member_count):
            min_key = min(min_key, keys[member])
        member = MAX_MEMBER_COUNT - 1 - (min_key & MAX_MEMBER_COUNT - 1)
        start = workspace.separator_offsets[position]
        end = _list_neighbors(workspace, member * word_count, used_word_count, start)
        message_size = 1
        is_eliminated = (
            degrees[member] + workspace.weights[member] <= BIT_RESOLUTION * shape.cluster_bits
        )
        if is_eliminated:
            for index in range(start, end):
                disable_unrolling()
                message_size *= get_candidate_count(workspace, workspace.separators[index])
            is_eliminated = message_size - 1 <= free_entry_count
        if is_eliminated:
            free_entry_count -= message_size - 1
            workspace.order[position], workspace.positions[member] = member, position
            position += 1
            workspace.separator_offsets[position] = end
        else:
            member = _select_conditioned_member(shape, workspace, stream, member, start, end)
            end = _list_neighbors(workspace, member * word_count, used_word_count, start)
            workspace.positions[member] = -1
        keys[member] = _REMOVED_KEY
        for index in range(start, end):
            other = workspace.separators[index]
            row, degree = other * word_count, degrees[other] - workspace.weights[member]
            adjacency[row + (member >> 6)] ^= _ONE << np.uint64(member & 63)
            for fill_index in range(start, end if is_eliminated else start):
                disable_unrolling()
                third = workspace.separators[np.uint64(fill_index)]
                word, bit = np.uint64(row + (third >> 6)), _ONE << np.uint64(third & 63)
                is_new = (adjacency[word] & bit == 0) & (third != other)
                adjacency[word] |= bit * np.uint64(is_new)
                degree += workspace.weights[np.uint64(third)] * is_new
            degrees[other] = degree
            _update_key(workspace, other)
        operation_count += (end - start) * (end - start if is_eliminated else 2)
    return position, operation_count + member_count * member_count // 32


@inline_jitable
def get_candidate_count(workspace: Workspace, member: int) -> int:
    """Return the number of states of `member` in the subproblem."""
    offsets = workspace.candidate_offsets
    return offsets[np.uint64(member + 1)] - offsets[np.uint64(member)]


@inline_jitable
def _update_key(workspace: Workspace, member: int) -> None:
    """Order by degree, and then from the periphery to the center."""
    degree = min(workspace.degrees[member], _MAX_DEGREE)
    key = workspace.keys[member] & _MAXIMIZED_KEY | degree << MEMBER_BITS
    workspace.keys[member] = key | MAX_MEMBER_COUNT - 1 - member


@inline_jitable
def _list_neighbors(workspace: Workspace, row: int, word_count: int, end: int) -> int:
    """Append the members in `row` of the bit matrix to ``separators[:end]``; return the new end."""
    for word in range(word_count):
        bits = workspace.adjacency[np.uint64(row + word)]
        while bits:
            disable_unrolling()
            bit_index = np.int64(trailing_zeros(bits))  # type: ignore[call-arg]
            workspace.separators[np.uint64(end)] = 64 * word + bit_index
            bits &= bits - _ONE
            end += 1
    return end


@inline_jitable
def _select_conditioned_member(
    shape: NeighborhoodShape,
    workspace: Workspace,
    stream: RandomStream,
    member: int,
    start: int,
    end: int,
) -> int:
    """Select `member` or a neighbor at random, by degree and by distance from the center.

    A variable that often changes, such as the output of a logic gate, would block many moves.
    """
    best_member, best_score = member, 0.0
    for index in range(start, end + 1):
        disable_unrolling()
        other = workspace.separators[index] if index < end else member
        mobility = shape.mobility_weight * workspace.change_counts[workspace.frontier[other]]
        score = (
            workspace.degrees[other] * other * draw_integer(stream, RANDOM_RANGE) / (1 + mobility)
        )
        if workspace.keys[other] & _MAXIMIZED_KEY:
            score *= MAXIMIZED_PREFERENCE
        if score > best_score:
            best_member, best_score = other, score
    return best_member
