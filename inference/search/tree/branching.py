"""The depth-first search loop, with binary branching: ``x = s``, and then ``x != s``."""

from typing import NamedTuple

import numpy as np

from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.search.tree.propagation import normalize_beliefs, update_factor
from semx.inference.search.tree.state import (
    CONFLICT_COUNT,
    DEPTH,
    EPOCH,
    LAST_CONFLICT,
    NODE_OPERATIONS,
    QUEUE_SIZE,
    TRAIL_SIZE,
    VARIABLE_HEADER,
    SearchTree,
    dequeue_variable,
    restore_blocks,
    save_block,
)

# The statuses that `search_tree` returns.
SUSPENDED = 0
FOUND_LEAF = 1  # ``SearchTree.states`` is an assignment whose bound exceeds the threshold
NEEDS_RESTART = 2
EXHAUSTED = 3

# A decision scans at most this many variables, so that a dive is linear in the model's size.
MAX_SCAN_LENGTH = 2048


class SearchLimits(NamedTuple):
    """The parameters of one call of `search_tree`.

    Attributes
    ----------
    threshold : float
        A node or a state is pruned if its bound is at most this.
    tolerance : float
        A smaller change of a belief is not propagated.
    node_operations : int
        After this many operations at one node, only removals of states are propagated.
    conflict_count, operation_count : int
        The limits for `NEEDS_RESTART` and for `SUSPENDED`.
    """

    threshold: float
    tolerance: float
    node_operations: int
    conflict_count: int
    operation_count: int


@nonallocating_kernel
def search_tree(arrays: Incidence, tree: SearchTree, limits: SearchLimits) -> tuple[int, int]:
    """Continue the search, and return its status and the operation count."""
    registers, threshold, operation_count = tree.registers, limits.threshold, 0
    while operation_count < limits.operation_count:
        depth = registers[DEPTH]
        if tree.bounds[depth] <= threshold:
            if depth == 0:
                return EXHAUSTED, operation_count
            if registers[TRAIL_SIZE] < 0:
                return NEEDS_RESTART, operation_count
            operation_count += (registers[TRAIL_SIZE] - tree.trail_sizes[depth - 1]) // 2
            _refute_decision(tree, threshold)
        elif registers[QUEUE_SIZE] > 0:
            variable, start_count = dequeue_variable(tree), operation_count
            is_propagating = registers[NODE_OPERATIONS] < limits.node_operations
            tolerance = limits.tolerance if is_propagating else np.inf
            change_time = tree.timestamps[variable]
            for index in range(arrays.slot_offsets[variable], arrays.slot_offsets[variable + 1]):
                factor = arrays.factors[arrays.slots[index]]
                block, operation_count = len(tree.states) + factor, operation_count + 1
                is_entailed = tree.values[tree.block_offsets[block]] > 0
                if tree.timestamps[block] < change_time and not is_entailed:
                    operation_count += update_factor(arrays, tree, factor, threshold, tolerance)
                    if tree.bounds[depth] <= threshold:
                        break
            registers[NODE_OPERATIONS] += operation_count - start_count + 1
        elif registers[CONFLICT_COUNT] >= limits.conflict_count:
            return NEEDS_RESTART, operation_count
        else:
            variable, scan_count = _select_variable(tree, threshold)
            operation_count += scan_count
            if registers[QUEUE_SIZE] > 0:
                continue
            if variable < 0:
                for variable in range(len(tree.states)):
                    tree.states[variable] = _select_state(tree, variable)
                tree.bounds[depth] = -np.inf
                return FOUND_LEAF, operation_count + len(tree.states)
            if depth == 0:
                for index in range(len(tree.values)):
                    tree.root_values[index] = tree.values[index]
                operation_count += len(tree.values) // 8
            _make_decision(tree, variable, threshold)
    return SUSPENDED, operation_count


@inline_jitable
def _select_variable(tree: SearchTree, threshold: float) -> tuple[int, int]:
    """Return an unassigned variable or -1, and the operation count. Prunes states on the way.

    The last conflict's variable comes first (Lecoutre et al. 2009), and then the one of maximum
    conflict weight per state (Boussemart et al. 2004).
    """
    values, offsets, depth = tree.values, tree.block_offsets, tree.registers[DEPTH]
    cursor = first_cursor = tree.cursors[depth]
    while cursor < len(tree.order) and values[offsets[tree.order[cursor]]] == 1:
        cursor += 1
    tree.cursors[depth], operation_count = cursor, cursor - first_cursor + 1
    best_variable, best_score, bound = -1, -1.0, tree.bounds[depth]
    for index in range(cursor, min(cursor + MAX_SCAN_LENGTH, len(tree.order))):
        variable = np.uint64(tree.order[np.uint64(index)])
        start = offsets[variable]
        domain_size, operation_count = values[np.uint64(start)], operation_count + 1
        if domain_size == 1:
            continue
        viable_count = 0
        for belief in range(start + VARIABLE_HEADER, offsets[variable + np.uint64(1)]):
            disable_unrolling()
            viable_count += bound + values[np.uint64(belief)] > threshold
        operation_count += viable_count
        if viable_count < domain_size:
            normalize_beliefs(tree, np.int64(variable), threshold)
        if tree.conflict_weights[variable] > best_score * domain_size:
            best_variable = np.int64(variable)  # type: ignore[assignment]
            best_score = tree.conflict_weights[variable] / domain_size
    last_conflict = tree.registers[LAST_CONFLICT]
    if last_conflict >= 0 and values[offsets[last_conflict]] > 1:
        best_variable = last_conflict
    return best_variable, operation_count


@inline_jitable
def _select_state(tree: SearchTree, variable: int) -> int:
    """Return the state of maximum belief; in a tie, the preferred one."""
    beliefs, best_state = tree.block_offsets[variable] + VARIABLE_HEADER, tree.states[variable]
    for state in range(tree.block_offsets[variable + 1] - beliefs):
        disable_unrolling()
        if tree.values[beliefs + state] > tree.values[beliefs + best_state]:
            best_state = state
    return best_state


@inline_jitable
def _make_decision(tree: SearchTree, variable: int, threshold: float) -> None:
    registers, depth = tree.registers, tree.registers[DEPTH]
    tree.states[variable], tree.decisions[depth] = _select_state(tree, variable), variable
    tree.trail_sizes[depth] = registers[TRAIL_SIZE]
    tree.bounds[depth + 1], tree.cursors[depth + 1] = tree.bounds[depth], tree.cursors[depth]
    registers[DEPTH], registers[EPOCH] = depth + 1, registers[EPOCH] + 1
    registers[NODE_OPERATIONS] = 0
    save_block(tree, variable)
    beliefs = tree.block_offsets[variable] + VARIABLE_HEADER
    for belief in range(beliefs, tree.block_offsets[variable + 1]):
        disable_unrolling()
        if belief != beliefs + tree.states[variable]:
            tree.values[belief] = -np.inf
    normalize_beliefs(tree, variable, threshold)


@inline_jitable
def _refute_decision(tree: SearchTree, threshold: float) -> None:
    """Return to the parent node, and remove the state that it selected."""
    registers, depth = tree.registers, tree.registers[DEPTH] - 1
    variable = tree.decisions[depth]
    while registers[QUEUE_SIZE] > 0:
        dequeue_variable(tree)
    restore_blocks(tree, tree.trail_sizes[depth])
    registers[DEPTH], registers[EPOCH] = depth, registers[EPOCH] + 1
    registers[CONFLICT_COUNT], registers[LAST_CONFLICT] = registers[CONFLICT_COUNT] + 1, variable
    registers[NODE_OPERATIONS] = 0
    save_block(tree, variable)
    tree.values[tree.block_offsets[variable] + VARIABLE_HEADER + tree.states[variable]] = -np.inf
    normalize_beliefs(tree, variable, threshold)
