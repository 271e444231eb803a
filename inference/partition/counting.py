"""Weighted model counting by conditioning, with component decomposition and caching.

The search is that of sharpSAT (Thurley 2006), and branches by conflict activity and by depth in a
tree decomposition, as SharpSAT-TD does (Korhonen and Järvisalo 2021).

A component with a finite budget N is estimated instead. Its branch b, of predicted probability p,
is included with probability q = min(1, N p), gets the budget max(1, N p), and counts 1 / q times.
The estimate is unbiased, and exact once N is large enough. An unsatisfiable branch is never drawn,
as in SampleSearch (Gogate and Dechter 2011).
"""

# The casts to int64 keep numba from mixing signed and unsigned integers.
# mypy: disable-error-code="assignment"

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.partition.circuit import Circuit, add_logs
from semx.inference.partition.sat import (
    LEAF,
    LEVEL,
    LITERALS,
    SATISFIABLE,
    SIZE,
    TAG,
    UNKNOWN,
    WORK,
    Indices,
    Solver,
    assume_literal,
    backtrack,
    is_arena_full,
)
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.sampling.random_bits import draw_uniform, mix_bits

# The columns of `Search.components`. START and END delimit its variables, and KEY has two words.
# ITEM_START is the open branch's offset in `Search.open_items`, or -1.
START, END, KEY, _, LITERAL, STAGE, ITEM_START, NODE, PARENT, IS_SAMPLED, START_WORK = range(11)
COLUMN_COUNT = START_WORK + 1
# The stages of a component. FIRST and SECOND also index its branches in `Search.branches`.
FIRST, SECOND, DONE, NEW, PROBE = 0, 1, 2, -2, -1
# The columns of `Search.branches`.
BUDGET, INCLUSION, LOG_VALUE = range(3)
# The items of `Search.counters`. Components of up to EXACT_SIZE variables are never sampled.
TOP, OPEN_ITEM_COUNT, VALUE_COUNT, BRANCH_COUNT, MARK, EXACT_SIZE = range(6)
FINISHED, PAUSED, OUT_OF_MEMORY = range(3)
# A component size counts as cheap until its exact count takes more work: a few milliseconds.
MAX_EXACT_WORK = 300_000
# The weight of a variable's recent conflicts, relative to its number of active clauses.
ACTIVITY_WEIGHT = 10.0
# Multiplies the activity increment at each node, which halves older activities in 128 nodes.
ACTIVITY_GROWTH = 2 ** (1 / 128)
MAX_ACTIVITY_INCREMENT = 1e100
# Bounds the weight of a sampled branch whose probability is predicted wrongly.
MIN_BRANCH_PROBABILITY = 0.02
# The fixed cost of a branch, in units of `sat.WORK`.
BRANCH_WORK = 40


class Search(NamedTuple):
    """The stack of components, and the cache of their counts.

    A component is a range of ``variables``. ``occurrences`` lists each variable's clauses, except
    the binary hard ones, and ``marks`` shows which variables the current split has reached.
    ``leaf_keys`` are random, and a component's key is a sum over its variables and residual
    clauses. The cache chains nodes through ``next_nodes``. ``branch_statistics`` sums, for each
    literal, its fraction of the count in each node that branched on it.
    """

    occurrence_offsets: Indices
    occurrences: Indices
    priorities: Floats
    leaf_keys: Ints
    variables: Indices
    queue: Indices
    marks: Indices
    frequencies: Indices
    components: Ints
    branches: Floats
    open_items: Indices
    cache_heads: Indices
    next_nodes: Indices
    node_keys: Ints
    branch_statistics: Floats
    random_state: Ints
    counters: Ints


@nonallocating_kernel
def continue_count(solver: Solver, search: Search, circuit: Circuit, max_work: int) -> int:
    """Count until the stack is empty or the solver's work reaches `max_work`."""
    counters = search.counters
    while counters[TOP] >= 0:
        if solver.counters[WORK] > max_work:
            return PAUSED
        item_count = circuit.item_offsets[counters[BRANCH_COUNT]] + counters[OPEN_ITEM_COUNT]
        is_full = counters[BRANCH_COUNT] == len(circuit.branch_nodes)
        if is_full or item_count > len(circuit.items) or is_arena_full(solver):
            return OUT_OF_MEMORY
        component, branches = search.components[counters[TOP]], search.branches[counters[TOP]]
        stage = component[STAGE]
        if stage == NEW:
            is_cheap = component[END] - component[START] <= counters[EXACT_SIZE]
            budget = np.inf if is_cheap else branches[FIRST, BUDGET]
            for branch in range(2):
                branches[branch, BUDGET] = budget
                branches[branch, INCLUSION] = 1.0
                branches[branch, LOG_VALUE] = -np.inf
            component[LITERAL] += solver.witness[component[LITERAL] >> 1]
            component[START_WORK] = solver.counters[WORK]
            component[STAGE] += budget == np.inf
        elif stage == DONE:
            _finish_component(solver, search, circuit, component, branches)
        elif component[ITEM_START] >= 0:
            _record_branch(search, circuit, component, branches[stage])
            backtrack(solver, solver.counters[LEVEL] - 1)
        elif stage == PROBE or branches[stage, INCLUSION] > 0:
            variables = search.variables[component[START] : component[END]]
            literal = component[LITERAL] ^ (stage != FIRST)
            solver.counters[WORK] += BRANCH_WORK + len(variables)
            status = assume_literal(solver, literal, variables, max_work)
            if status == UNKNOWN:
                continue
            if status == SATISFIABLE and stage != PROBE:
                component[ITEM_START] = counters[OPEN_ITEM_COUNT]
                _split_component(solver, search, component, branches[stage, BUDGET])
                continue
            if status == SATISFIABLE:
                backtrack(solver, solver.counters[LEVEL] - 1)
                component[LITERAL] = literal
                _draw_branches(search, component, branches)
            elif stage == PROBE:
                branches[SECOND, INCLUSION] = 0.0
        component[STAGE] += 1
    return FINISHED


@inline_jitable
def _draw_branches(search: Search, component: Ints, branches: Floats) -> None:
    """Divide the budget between two satisfiable branches, and select at least one."""
    literal, statistics = component[LITERAL], search.branch_statistics
    fraction = statistics[literal] / (statistics[literal] + statistics[literal ^ 1])
    probability = MIN_BRANCH_PROBABILITY + (1 - 2 * MIN_BRANCH_PROBABILITY) * fraction
    uniform = draw_uniform(search.random_state)
    for branch in range(2):
        budget = branches[branch, BUDGET] * probability
        branches[branch, BUDGET] = budget
        if budget < 1:
            branches[branch, BUDGET] = 1.0
            branches[branch, INCLUSION] = budget if uniform <= budget else 0.0
            component[IS_SAMPLED] = 1
        probability, uniform = 1 - probability, 1 - uniform


@inline_jitable
def _record_branch(search: Search, circuit: Circuit, component: Ints, branch_row: Floats) -> None:
    """Move the open branch's items into the circuit, and add its value to the component's node."""
    counters, log_value = search.counters, 0.0
    branch = counters[BRANCH_COUNT]
    offset = np.int64(circuit.item_offsets[branch])
    for index in range(component[ITEM_START], counters[OPEN_ITEM_COUNT]):
        circuit.items[offset] = search.open_items[index]
        log_value += circuit.log_values[search.open_items[index]]
        offset += 1
    branch_row[LOG_VALUE] = log_value
    if branch_row[INCLUSION] < 1:
        log_value -= math.log(branch_row[INCLUSION])
    circuit.branch_log_values[branch] = log_value
    circuit.is_first_branch[branch] = component[NODE] == 0
    if component[NODE] == 0:
        component[NODE] = counters[VALUE_COUNT]
        counters[VALUE_COUNT] += 1
    else:
        log_value = add_logs(log_value, circuit.log_values[component[NODE]])
    circuit.log_values[component[NODE]] = log_value
    circuit.branch_nodes[branch] = component[NODE]
    circuit.item_offsets[branch + 1] = offset
    counters[BRANCH_COUNT] += 1
    counters[OPEN_ITEM_COUNT] = component[ITEM_START]
    component[ITEM_START] = -1


@inline_jitable
def _finish_component(
    solver: Solver, search: Search, circuit: Circuit, component: Ints, branches: Floats
) -> None:
    """Pass the node to the parent's branch, cache it if it is exact, and update the heuristics."""
    counters, node, activities = search.counters, component[NODE], solver.activities
    counters[TOP] -= 1
    _push_item(search, node)
    if component[IS_SAMPLED]:
        search.components[component[PARENT], IS_SAMPLED] = 1
    elif counters[TOP] >= 0:
        slot = component[KEY] & (len(search.cache_heads) - 1)
        search.next_nodes[node] = search.cache_heads[slot]
        search.cache_heads[slot] = node
        search.node_keys[2 * node] = component[KEY]
        search.node_keys[2 * node + 1] = component[KEY + 1]
    size = component[END] - component[START]
    if (
        size <= counters[EXACT_SIZE]
        and solver.counters[WORK] - component[START_WORK] > MAX_EXACT_WORK
    ):
        counters[EXACT_SIZE] = size - 1
    if branches[FIRST, LOG_VALUE] > -np.inf and branches[SECOND, LOG_VALUE] > -np.inf:
        fraction = 1 / (1 + math.exp(branches[SECOND, LOG_VALUE] - branches[FIRST, LOG_VALUE]))
        search.branch_statistics[component[LITERAL]] += fraction
        search.branch_statistics[component[LITERAL] ^ 1] += 1 - fraction
    activities[-1] *= ACTIVITY_GROWTH
    if activities[-1] > MAX_ACTIVITY_INCREMENT:
        for variable in range(len(activities)):
            activities[variable] /= MAX_ACTIVITY_INCREMENT


@inline_jitable
def _push_item(search: Search, item: int) -> None:
    search.open_items[search.counters[OPEN_ITEM_COUNT]] = item
    search.counters[OPEN_ITEM_COUNT] += 1


@inline_jitable
def _split_component(solver: Solver, search: Search, component: Ints, budget: float) -> None:
    """Add the assigned literals, falsified clauses and cached components to the open branch.

    The other components go on the stack, and their variables become contiguous.
    """
    arena, is_true, queue, marks = solver.arena, solver.is_true, search.queue, search.marks
    counters, leaf_keys, frequencies = search.counters, search.leaf_keys, search.frequencies
    counters[MARK] += 1
    mark, parent, end, work = counters[MARK], counters[TOP], component[START], 0
    for seed in search.variables[component[START] : component[END]]:
        if marks[seed] == mark:
            continue
        marks[seed] = mark
        queue[end] = seed
        frequencies[seed] = 0
        start, head, end, key, second_key = end, end, end + 1, 0, 0
        is_assigned = is_true[2 * seed] | is_true[2 * seed + 1]
        while head < end:
            variable = np.int64(queue[head])
            head += 1
            key += leaf_keys[2 * variable]
            second_key += leaf_keys[2 * variable + 1]
            first, last = (
                solver.binary_offsets[2 * variable],
                solver.binary_offsets[2 * variable + 2],
            )
            for index in range(last if is_assigned else first, last):
                # After propagation, the other literal is true or unassigned.
                literal = solver.binary_literals[index]
                work += 1
                if not is_true[literal]:
                    frequencies[variable] += 1
                    if marks[literal >> 1] != mark:
                        marks[literal >> 1] = mark
                        frequencies[literal >> 1] = 0
                        queue[end] = literal >> 1
                        end += 1
            first = search.occurrence_offsets[2 * variable + (is_assigned != 0)]
            for index in range(first, search.occurrence_offsets[2 * variable + 2]):
                clause = np.int64(search.occurrences[index])
                work += 1
                if arena[clause + TAG] == mark:
                    continue
                offset, end_offset = clause + LITERALS, clause + LITERALS + arena[clause + SIZE]
                # An assigned seed looks for falsified clauses, and the others for active ones.
                while offset < end_offset and (
                    is_true[arena[offset] ^ 1] if is_assigned else not is_true[arena[offset]]
                ):
                    offset += 1
                work += offset - clause - LITERALS
                if offset < end_offset:
                    if not is_assigned:
                        arena[clause + TAG] = mark
                    continue
                arena[clause + TAG] = mark
                if is_assigned:
                    _push_item(search, np.int64(arena[clause + LEAF]))
                    continue
                clause_key = leaf_keys[arena[clause + LEAF]]
                for offset in range(clause + LITERALS, end_offset):
                    literal = arena[offset]
                    if not is_true[literal ^ 1]:
                        clause_key += leaf_keys[literal]
                        if marks[literal >> 1] != mark:
                            marks[literal >> 1] = mark
                            frequencies[literal >> 1] = 0
                            queue[end] = literal >> 1
                            end += 1
                        frequencies[literal >> 1] += 1
                clause_key = mix_bits(clause_key)
                key += clause_key
                second_key += mix_bits(clause_key)
        if is_assigned:
            _push_item(search, 2 * np.int64(seed) + is_true[2 * seed + 1])
        elif frequencies[seed] > 0:
            _push_component(solver, search, start, end, key, second_key, parent, budget)
    for index in range(component[START], component[END]):
        search.variables[index] = queue[index]
    solver.counters[WORK] += work + 2 * (component[END] - component[START])


@inline_jitable
def _push_component(
    solver: Solver,
    search: Search,
    start: int,
    end: int,
    key: int,
    second_key: int,
    parent: int,
    budget: float,
) -> None:
    """Add the cached node of ``queue[start:end]`` to the open branch, or else push it."""
    node = np.int64(search.cache_heads[key & (len(search.cache_heads) - 1)])
    solver.counters[WORK] += BRANCH_WORK
    while node != 0:
        if search.node_keys[2 * node] == key and search.node_keys[2 * node + 1] == second_key:
            _push_item(search, node)
            return
        node = np.int64(search.next_nodes[node])
    search.counters[TOP] += 1
    component, best_score = search.components[search.counters[TOP]], -1.0
    activity_weight = ACTIVITY_WEIGHT / solver.activities[-1]
    for variable in search.queue[start:end]:
        score = search.priorities[variable] + search.frequencies[variable]
        score += activity_weight * solver.activities[variable]
        if score > best_score:
            best_score = score
            component[LITERAL] = 2 * variable
    component[START] = start
    component[END] = end
    component[KEY] = key
    component[KEY + 1] = second_key
    component[STAGE] = NEW
    component[ITEM_START] = -1
    component[NODE] = component[IS_SAMPLED] = 0
    component[PARENT] = parent
    search.branches[search.counters[TOP], FIRST, BUDGET] = budget
