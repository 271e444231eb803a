"""Unit propagation and conflict-driven clause learning, for one component at a time.

This is the search of GRASP and Chaff (Marques-Silva and Sakallah 1999; Moskewicz et al. 2001). The
counter calls it for each branch, as D4 does (Lagniez and Marquis 2017). Every component that it
then counts is satisfiable, so a learned clause never changes a cached count.
"""

# The casts to int64 keep numba from mixing signed and unsigned integers.
# mypy: disable-error-code="assignment, return-value"

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.inference.partition.cnf import WeightedCnf
from semx.inference.runtime.jit import inline_jitable

# Unsigned indices skip numba's check for negative indices.
type Indices = NDArray[np.uint32]
type Flags = NDArray[np.uint8]

# The words of a clause in `Solver.arena`. NEXT has two words, which link the lists of the first two
# literals. TAG is a learned clause's expiry, in conflicts, and the counter's mark on any other.
SIZE, NEXT, TAG, LEAF, LITERALS = 0, 1, 3, 4, 5
# The items of `Solver.counters`. WORK counts visits of clauses and variables.
LEVEL, TRAIL_SIZE, ARENA_SIZE, FIRST_LEARNED, CONFLICT_COUNT, WORK, RECENT_COUNT = range(7)
SATISFIABLE, UNSATISFIABLE, UNKNOWN = range(3)
# A learned clause that no conflict uses expires after this many conflicts, divided by its size.
CLAUSE_LIFETIME = 200_000
# Conflicts between restarts.
RESTART_INTERVAL = 128
# Decisions come from this many of the most recent conflict variables. A power of two.
RECENT_CAPACITY = 2048


class Solver(NamedTuple):
    """The clauses and the partial assignment.

    The last Boolean variable is the root, which is decided true at level 1. ``arena`` starts with
    the head of each literal's watch list, and 0 ends a list. Hard clauses of two literals are not
    watched, but listed for each literal. ``witness`` is the sign of each variable in a solution
    that extends the current assignment, and ``phases`` its last sign.
    """

    arena: Indices
    binary_offsets: Indices
    binary_literals: Indices
    binary_clauses: Indices
    is_true: Flags
    levels: Indices
    reasons: Indices
    trail: Indices
    level_starts: Indices
    witness: Flags
    phases: Flags
    is_seen: Flags
    recent_variables: Indices
    activities: Floats
    counters: Ints


def build_solver(
    cnf: WeightedCnf, learned_capacity: int, phases: np.ndarray
) -> tuple[Solver, Ints]:
    """Return a solver with room for `learned_capacity` more words, and each clause's offset.

    The caller completes it with `reset_watches`.
    """
    variable_count, sizes = cnf.variable_count + 1, compute_sizes(cnf.clause_offsets)
    clauses = 2 * variable_count + compute_offsets(sizes + LITERALS)
    clauses, arena_size = clauses[:-1], int(clauses[-1])
    arena = np.zeros(arena_size + learned_capacity + LITERALS + variable_count + 1, np.uint32)
    arena[clauses + SIZE] = sizes
    arena[expand_ranges(clauses + LITERALS, sizes)] = cnf.literals
    is_hard = cnf.clause_log_weights == -np.inf
    binary = clauses[is_hard & (sizes == 2)].repeat(2)
    sides = np.arange(len(binary)) % 2
    literals = arena[binary + LITERALS + sides]
    order = np.argsort(literals, kind="stable")
    counters = np.zeros(RECENT_COUNT + 1, np.int64)
    counters[ARENA_SIZE] = counters[FIRST_LEARNED] = arena_size
    levels, reasons, trail, level_starts = np.zeros((4, variable_count + 2), np.uint32)
    solver = Solver(
        arena,
        compute_offsets(np.bincount(literals, minlength=2 * variable_count)).astype(np.uint32),
        arena[binary + LITERALS + 1 - sides][order],
        binary[order].astype(np.uint32),
        np.zeros(2 * variable_count, np.uint8),
        levels,
        reasons,
        trail,
        level_starts,
        np.ones(variable_count, np.uint8),
        np.append(phases, 0).astype(np.uint8),
        np.zeros(variable_count, np.uint8),
        np.zeros(RECENT_CAPACITY, np.uint32),
        np.append(np.zeros(variable_count), 1.0),
        counters,
    )
    return solver, clauses


def reset_watches(solver: Solver, clauses: Ints) -> None:
    """Delete the learned clauses, and watch the first two literals of each of `clauses`."""
    arena, watched = solver.arena, clauses.repeat(2)
    sides = np.arange(len(watched)) % 2
    order = np.argsort(arena[watched + LITERALS + sides], kind="stable")
    watched, sides = watched[order], sides[order]
    literals, links = arena[watched + LITERALS + sides].astype(np.int64), watched + NEXT + sides
    arena[: len(solver.is_true)] = arena[links] = 0
    arena[np.where(np.diff(literals, prepend=-1) != 0, literals, np.roll(links, 1))] = watched
    solver.counters[ARENA_SIZE] = solver.counters[FIRST_LEARNED]


@inline_jitable
def is_arena_full(solver: Solver) -> bool:
    """Return whether the longest possible learned clause would not fit."""
    return solver.counters[ARENA_SIZE] + LITERALS + len(solver.witness) >= len(solver.arena)


@inline_jitable
def assume_literal(solver: Solver, literal: int, variables: Indices, max_work: int) -> int:
    """Decide `literal` at a new level, and search for a solution over the component's `variables`.

    If the result is SATISFIABLE, the level stays open and the witness extends it. The result is
    UNKNOWN after a conflict beyond `max_work`, or if the arena is full.
    """
    counters, is_true, recent = solver.counters, solver.is_true, solver.recent_variables
    base_level, reason = counters[LEVEL] + 1, 0
    has_witness = solver.witness[literal >> 1] == literal & 1
    counters[RECENT_COUNT] = recent_cursor = cursor = 0
    while True:
        head = counters[TRAIL_SIZE]
        if reason == 0:
            counters[LEVEL] += 1
            solver.level_starts[counters[LEVEL]] = head
        if reason >= 0:
            _assign_literal(solver, literal, reason)
        conflict, level, status = _propagate(solver, head), counters[LEVEL], -1
        target_level = level
        if conflict != 0:
            reason, target_level = counters[ARENA_SIZE], 0
            if level > 1:
                literal, target_level = _learn_clause(solver, conflict)
            if level == base_level or counters[WORK] > max_work or is_arena_full(solver):
                status = UNSATISFIABLE if level == base_level else UNKNOWN
                target_level = base_level - 1
            elif target_level <= base_level:
                target_level = base_level
            elif counters[CONFLICT_COUNT] % RESTART_INTERVAL == 0:
                target_level, reason = base_level, -1
            recent_cursor, cursor = counters[RECENT_COUNT], 0
        elif has_witness:
            return SATISFIABLE
        else:
            variable, reason = -1, 0
            while variable < 0 and cursor < len(variables):
                if recent_cursor > 0 and recent_cursor > counters[RECENT_COUNT] - RECENT_CAPACITY:
                    recent_cursor -= 1
                    variable = np.int64(recent[recent_cursor & (RECENT_CAPACITY - 1)])
                else:
                    variable = np.int64(variables[cursor])
                    cursor += 1
                if is_true[2 * variable] | is_true[2 * variable + 1]:
                    variable = -1
            if variable >= 0:
                literal = 2 * variable + solver.phases[variable]
            else:
                for index in range(len(variables)):
                    solver.witness[variables[index]] = is_true[2 * variables[index] + 1]
                status, target_level = SATISFIABLE, base_level
        backtrack(solver, target_level)
        if status >= 0:
            return status


@inline_jitable
def backtrack(solver: Solver, level: int) -> None:
    """Undo the assignments above `level`."""
    counters = solver.counters
    if level < counters[LEVEL]:
        start = solver.level_starts[level + 1]
        for index in range(start, counters[TRAIL_SIZE]):
            literal = solver.trail[index]
            solver.is_true[literal] = 0
            solver.phases[literal >> 1] = literal & 1
        counters[LEVEL] = level
        counters[TRAIL_SIZE] = start


@inline_jitable
def _assign_literal(solver: Solver, literal: int, reason: int) -> None:
    counters = solver.counters
    solver.is_true[literal] = 1
    solver.levels[literal >> 1] = counters[LEVEL]
    solver.reasons[literal >> 1] = reason
    solver.trail[counters[TRAIL_SIZE]] = literal
    counters[TRAIL_SIZE] += 1


@inline_jitable
def _propagate(solver: Solver, head: int) -> int:
    """Propagate the trail from index `head`, and return a falsified clause or 0."""
    arena, is_true, counters = solver.arena, solver.is_true, solver.counters
    first_learned, conflict_count = counters[FIRST_LEARNED], counters[CONFLICT_COUNT]
    conflict = work = 0
    while head < counters[TRAIL_SIZE] and conflict == 0:
        falsified = np.int64(solver.trail[head]) ^ 1
        start, end = solver.binary_offsets[falsified], solver.binary_offsets[falsified + 1]
        head += 1
        work += 4 + (np.int64(end) - np.int64(start)) // 2
        for index in range(start, end):
            other = np.int64(solver.binary_literals[index])
            if is_true[other ^ 1]:
                conflict = np.int64(solver.binary_clauses[index])
            elif not is_true[other]:
                _assign_literal(solver, other, np.int64(solver.binary_clauses[index]))
        link = falsified
        while conflict == 0 and arena[link] != 0:
            clause = np.int64(arena[link])
            side = np.int64(arena[clause + LITERALS] != falsified)
            next_link, other = clause + NEXT + side, np.int64(arena[clause + LITERALS + 1 - side])
            work += 2
            if clause >= first_learned and arena[clause + TAG] < conflict_count:
                arena[link] = arena[next_link]
                continue
            if not is_true[other]:
                offset, end_offset = clause + LITERALS + 2, clause + LITERALS + arena[clause + SIZE]
                while offset < end_offset and is_true[arena[offset] ^ 1]:
                    offset += 1
                if offset < end_offset:
                    replacement = arena[offset]
                    arena[offset] = falsified
                    arena[clause + LITERALS + side] = replacement
                    arena[link] = arena[next_link]
                    arena[next_link] = arena[replacement]
                    arena[replacement] = clause
                    continue
                if is_true[other ^ 1]:
                    conflict = clause
                else:
                    _assign_literal(solver, other, clause)
            link = next_link
    counters[WORK] += work
    return conflict


@inline_jitable
def _learn_clause(solver: Solver, conflict: int) -> tuple[int, int]:
    """Append the clause of the first unique implication point.

    Returns the literal that it asserts, and the level at which it does so.
    """
    arena, levels, is_seen, counters = solver.arena, solver.levels, solver.is_seen, solver.counters
    learned, level, index = counters[ARENA_SIZE], counters[LEVEL], counters[TRAIL_SIZE]
    first = learned + LITERALS
    end, open_count, pivot, clause = first + 1, 0, -1, conflict
    counters[CONFLICT_COUNT] += 1
    while pivot < 0 or open_count > 0:
        if clause >= counters[FIRST_LEARNED]:
            arena[clause + TAG] = counters[CONFLICT_COUNT] + CLAUSE_LIFETIME // arena[clause + SIZE]
        counters[WORK] += 2 * arena[clause + SIZE]
        for offset in range(clause + LITERALS, clause + LITERALS + arena[clause + SIZE]):
            variable = arena[offset] >> 1
            if variable != pivot and not is_seen[variable] and levels[variable] > 1:
                is_seen[variable] = 1
                solver.activities[variable] += solver.activities[-1]
                solver.recent_variables[counters[RECENT_COUNT] & (RECENT_CAPACITY - 1)] = variable
                counters[RECENT_COUNT] += 1
                if levels[variable] == level:
                    open_count += 1
                else:
                    arena[end] = arena[offset]
                    end += 1
        index -= 1
        while not is_seen[solver.trail[index] >> 1]:
            index -= 1
        pivot = np.int64(solver.trail[index] >> 1)
        is_seen[pivot] = 0
        open_count -= 1
        clause = np.int64(solver.reasons[pivot])
    arena[first] = solver.trail[index] ^ 1
    # Move the literals that the others do not imply to the front, with the deepest one first.
    kept_end, target_level = first + 1, 1
    for offset in range(first + 1, end):
        literal = arena[offset]
        clause = np.int64(solver.reasons[literal >> 1])
        is_implied = clause != 0
        reason_offset = clause + LITERALS
        while is_implied and reason_offset < clause + LITERALS + arena[clause + SIZE]:
            variable = arena[reason_offset] >> 1
            is_implied = is_seen[variable] != 0 or levels[variable] == 1
            reason_offset += 1
        if not is_implied:
            arena[offset] = arena[kept_end]
            arena[kept_end] = literal
            if levels[literal >> 1] > target_level:
                target_level = np.int64(levels[literal >> 1])
                arena[kept_end] = arena[first + 1]
                arena[first + 1] = literal
            kept_end += 1
    for offset in range(first + 1, end):
        is_seen[arena[offset] >> 1] = 0
    if kept_end == first + 1:
        arena[kept_end] = 2 * len(is_seen) - 1  # the negated root, as the second watch
        kept_end += 1
    arena[learned + SIZE] = kept_end - first
    arena[learned + TAG] = counters[CONFLICT_COUNT] + CLAUSE_LIFETIME // (kept_end - first)
    for side in range(2):
        arena[learned + NEXT + side] = arena[arena[first + side]]
        arena[arena[first + side]] = learned
    counters[ARENA_SIZE] = kept_end
    return np.int64(arena[first]), target_level
