"""The weighted min-fill heuristic: eliminate the variable that adds the fewest fill edges."""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_sizes
from semx.inference.elimination.plan import MAX_BITS, Hypergraph
from semx.inference.runtime.jit import jitable, noinline_jitable, nonallocating_kernel
from semx.inference.runtime.threads import Deadline

# Hash lookups between deadline checks: tens of milliseconds.
DEADLINE_CHECK_LOOKUPS = 2**22
# The fixed cost of a variable or a scope, in hash lookups.
STEP_OVERHEAD_LOOKUPS = 32
# The score of an eliminated variable, and of one whose neighbors exceed MAX_BITS or max_bits.
INELIGIBLE_SCORE = 1e30
# Common neighbors are not counted if both ends of an edge exceed this degree.
MAX_SCANNED_DEGREE = 2 * MAX_BITS
# Among variables of equal fill, prefers the smaller cluster.
SIZE_WEIGHT = 1e-3
# Added to the fill of a deferred variable. It exceeds the fill of any eligible variable.
DEFERRED_FILL = 1e9
# Odd and near 2**64 / golden ratio: multiplying by it spreads keys over the hash table.
HASH_MULTIPLIER = -7046029254386353131


class _Edges(NamedTuple):
    """A hash set of edges, and a linked adjacency list for each variable."""

    keys: Ints
    list_heads: Ints
    next_link: Ints
    link_targets: Ints
    link_count: Ints


class _Scores(NamedTuple):
    """The min-fill scores. A pair's weight is the product of its ``bits``, log2 of the cardinality.

    ``fill`` sums the weights of non-adjacent pairs of neighbors. ``degree`` is -1 after
    elimination. ``tournament`` is a binary tree of minimum scores.
    """

    bits: Floats
    fill: Floats
    neighbor_bits: Floats
    degree: Ints
    tournament: Floats
    max_bits: float


def compute_min_fill_order(
    graph: Hypergraph,
    deadline: Deadline,
    max_bits: float = math.inf,
    deferred_mask: np.ndarray | None = None,
) -> tuple[Ints, int]:
    """Return an order, and the number of its leading variables that min-fill selected.

    The others follow by degree. Min-fill stops at `deadline`, and when every remaining variable
    would send a message of over ``2 ** max_bits`` entries or over `MAX_BITS` variables. A complete
    order ends with the variables in `deferred_mask`.
    """
    if deferred_mask is None:
        deferred_mask = np.zeros(len(graph.cardinalities), bool)
    arities = compute_sizes(graph.offsets)
    link_capacity = 4 << int((arities * arities).sum()).bit_length()
    while (
        result := _order_within_capacity(graph, link_capacity, deadline, max_bits, deferred_mask)
    ) is None:
        link_capacity *= 4
    order, ordered_count = result
    if ordered_count == len(order) and deferred_mask.any():
        # A deferred variable is selected early if it is isolated, or if no other is eligible.
        order = order[np.argsort(deferred_mask[order], kind="stable")]
    return order, ordered_count


def _order_within_capacity(
    graph: Hypergraph,
    link_capacity: int,
    deadline: Deadline,
    max_bits: float,
    deferred_mask: np.ndarray,
) -> tuple[Ints, int] | None:
    """Return the result of `compute_min_fill_order`, or None if `link_capacity` is too small."""
    variable_count, scope_count = len(graph.cardinalities), len(graph.offsets) - 1
    edges, scores, scratch = allocate_min_fill_state(
        np.log2(graph.cardinalities), DEFERRED_FILL * deferred_mask, link_capacity, float(max_bits)
    )
    order, cursor, degree = np.empty(variable_count, np.int64), np.zeros(2, np.int64), scores.degree
    while cursor[1] < variable_count:
        if not eliminate_variables(graph, edges, scores, scratch, order, cursor):
            return None
        is_blocked = cursor[0] == scope_count and scores.tournament[1] >= INELIGIBLE_SCORE
        if deadline.expired() or is_blocked:
            break
    unordered_variables = np.flatnonzero(degree >= 0)
    order[cursor[1] :] = unordered_variables[np.argsort(degree[unordered_variables], kind="stable")]
    return order, int(cursor[1])


@jitable
def allocate_min_fill_state(
    bits: Floats, fill: Floats, link_capacity: int, max_bits: float
) -> tuple[_Edges, _Scores, Ints]:
    """Return the arguments of `eliminate_variables`. `link_capacity` is a power of two."""
    variable_count = len(bits)
    edges = _Edges(
        np.zeros(link_capacity, np.int64),
        np.full(variable_count, -1, np.int64),
        np.empty(link_capacity, np.int64),
        np.empty(link_capacity, np.int64),
        np.zeros(1, np.int64),
    )
    neighbor_bits, tournament = np.zeros(variable_count), np.zeros(2 * variable_count)
    degree = np.zeros(variable_count, np.int64)
    scratch = np.empty((2, MAX_SCANNED_DEGREE), np.int64)
    return edges, _Scores(bits, fill, neighbor_bits, degree, tournament, max_bits), scratch


@nonallocating_kernel
def eliminate_variables(
    graph: Hypergraph, edges: _Edges, scores: _Scores, scratch: Ints, order: Ints, cursor: Ints
) -> bool:
    """Continue until the next deadline check. Returns False if the links overflow.

    `cursor` counts the scopes whose edges are added, and then the variables in `order`.
    """
    bits, fill, neighbor_bits, degree, tournament, _ = scores
    variable_count, neighbors, lookup_count = len(order), scratch[0], 0
    while cursor[0] < len(graph.offsets) - 1 and lookup_count < DEADLINE_CHECK_LOOKUPS:
        scope_start, scope_end = graph.offsets[cursor[0]], graph.offsets[cursor[0] + 1]
        for i in range(scope_start, scope_end):
            for j in range(scope_start, i):
                _add_edge(edges, scores, graph.variables[i], graph.variables[j], scratch[1])
                lookup_count += min(degree[graph.variables[i]], MAX_SCANNED_DEGREE)
        cursor[0] += 1
        lookup_count += STEP_OVERHEAD_LOOKUPS
    while cursor[1] < variable_count and lookup_count < DEADLINE_CHECK_LOOKUPS:
        if tournament[1] >= INELIGIBLE_SCORE:
            break
        node = 1
        while node < variable_count:
            node = 2 * node + (tournament[2 * node + 1] < tournament[2 * node])
        order[cursor[1]] = variable = node - variable_count
        neighbor_count = _list_neighbors(edges, degree, variable, neighbors)
        if edges.link_count[0] + neighbor_count * neighbor_count > len(edges.link_targets):
            return False
        for i in range(neighbor_count):
            for j in range(i):
                _add_edge(edges, scores, neighbors[i], neighbors[j], scratch[1])
        degree[variable] = -1
        cursor[1] += 1
        lookup_count += (neighbor_count + 2) ** 3 + STEP_OVERHEAD_LOOKUPS
        _update_score(scores, variable)
        for neighbor in neighbors[:neighbor_count]:
            # The fill edges to neighbors that it does not share with `variable` disappear.
            non_neighbor_weight = (
                neighbor_bits[neighbor]
                - bits[variable]
                - (neighbor_bits[variable] - bits[neighbor])
            )
            fill[neighbor] -= bits[variable] * non_neighbor_weight
            neighbor_bits[neighbor] -= bits[variable]
            degree[neighbor] -= 1
            _update_score(scores, neighbor)
    return True


@noinline_jitable
def _add_edge(edges: _Edges, scores: _Scores, source: int, target: int, neighbors: Ints) -> None:
    """Add an edge if it is absent, and update the affected scores."""
    keys, list_heads, next_link, link_targets, link_count = edges
    bits, fill, neighbor_bits, degree, _, _ = scores
    key, slot = _find_slot(keys, source, target)
    if keys[slot] == key:
        return
    keys[slot], common_weight = key, 0.0
    if degree[target] < degree[source]:
        source, target = target, source
    if degree[source] <= MAX_SCANNED_DEGREE:
        for neighbor in neighbors[: _list_neighbors(edges, degree, source, neighbors)]:
            if keys[_find_slot(keys, neighbor, target)[1]] != 0:
                common_weight += bits[neighbor]
                fill[neighbor] -= bits[source] * bits[target]
                _update_score(scores, neighbor)
    for link in range(link_count[0], link_count[0] + 2):
        link_targets[link], next_link[link], list_heads[source] = target, list_heads[source], link
        fill[source] += bits[target] * (neighbor_bits[source] - common_weight)
        neighbor_bits[source] += bits[target]
        degree[source] += 1
        _update_score(scores, source)
        source, target = target, source
    link_count[0] += 2


@noinline_jitable
def _find_slot(keys: Ints, source: int, target: int) -> tuple[int, int]:
    """Return an edge's key, and the hash slot that contains it or is free for it."""
    key = (source << 32) + target if source < target else (target << 32) + source
    slot = (key * HASH_MULTIPLIER >> 32) & (len(keys) - 1)
    while keys[slot] != 0 and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return key, slot


@noinline_jitable
def _list_neighbors(edges: _Edges, degree: Ints, variable: int, neighbors: Ints) -> int:
    """List the remaining neighbors, unlink the eliminated ones, and return the count."""
    _, list_heads, next_link, link_targets, _ = edges
    neighbor_count, link, list_heads[variable] = 0, list_heads[variable], -1
    while link >= 0:
        successor = next_link[link]
        if degree[link_targets[link]] >= 0:
            next_link[link], list_heads[variable] = list_heads[variable], link
            neighbors[neighbor_count] = link_targets[link]
            neighbor_count += 1
        link = successor
    return neighbor_count


@noinline_jitable
def _update_score(scores: _Scores, variable: int) -> None:
    _, fill, neighbor_bits, degree, tournament, max_bits = scores
    node, score = len(fill) + variable, fill[variable] + SIZE_WEIGHT * neighbor_bits[variable]
    if not 0 <= degree[variable] <= MAX_BITS or neighbor_bits[variable] > max_bits:
        score = INELIGIBLE_SCORE
    while node > 0 and tournament[node] != score:
        tournament[node] = score
        score, node = tournament[node ^ 1] if tournament[node ^ 1] < score else score, node // 2
