"""The kernels of `min_cut`, and the search tree on which they work."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling

# A node's status. An orphan is still in the tree.
FREE, ORPHAN, CHILD, ROOT = range(4)
_UNREACHABLE = 2**31 - 1

# Unsigned indices need no test for wraparound.
NODE = np.dtype(
    [
        ("timestamp", "i8"),  # The path count at which `depth` was last verified.
        ("depth", "i4"),
        ("parent", "u4"),
        ("parent_arc", "u4"),  # From the parent.
        ("first_slot", "u4"),
        ("end_slot", "u4"),
        ("status", "u1"),
        ("is_queued", "?"),
        ("is_visited", "?"),
    ],
    align=True,
)
SLOT = np.dtype([("head", "u4"), ("arc", "u4")])
# The indices of `SearchTree.counters`. Each ring buffer has a start, followed by its length.
_ACTIVE, _ORPHANS, VISITED_COUNT, _PATH_COUNT, FORCED_COUNT = 0, 2, 4, 5, 6


class SearchTree(NamedTuple):
    """A graph's adjacency lists in `slots`, and the state of a search.

    `active` and `orphans` are ring buffers of nodes. `visited` lists those that entered the tree.
    """

    nodes: np.ndarray
    slots: np.ndarray
    active: NDArray[np.uint32]
    orphans: NDArray[np.uint32]
    visited: NDArray[np.uint32]
    counters: Ints


@nonallocating_kernel
def fill_slots(nodes: np.ndarray, slots: np.ndarray, endpoints: NDArray[np.uint32]) -> None:
    """Append each arc to the adjacency list of its tail, which is its entry of `endpoints`."""
    for arc in range(len(endpoints)):
        disable_unrolling()
        tail = nodes[endpoints[arc]]
        slots[tail.end_slot].head, slots[tail.end_slot].arc = endpoints[arc ^ 1], arc
        tail.end_slot += 1


@nonallocating_kernel
def merge_excess(
    tree: SearchTree, excess: Floats, residuals: Floats, nodes: Ints, is_included: NDArray[np.bool_]
) -> None:
    """See `MaxFlow.merge_excess`."""
    for step in range(2 * len(nodes)):
        is_forward = step < len(nodes)
        tail = np.uint32(nodes[step if is_forward else 2 * len(nodes) - 1 - step])
        for slot in range(tree.nodes[tail].first_slot, tree.nodes[tail].end_slot):
            head, arc = tree.slots[slot].head, tree.slots[slot].arc
            if (head > tail) == is_forward and is_included[head]:
                flow, min_flow = excess[tail], -residuals[reverse_arc(arc)]
                flow = flow if flow < residuals[arc] else residuals[arc]
                flow = flow if flow > min_flow else min_flow
                _push_flow(residuals, arc, flow)
                excess[tail] -= flow
                excess[head] += flow


@nonallocating_kernel
def start_search(tree: SearchTree, excess: Floats, candidates: Ints) -> None:
    """See `MaxFlow.start_search`."""
    counters = tree.counters
    for index in range(counters[VISITED_COUNT]):
        disable_unrolling()
        node = tree.nodes[tree.visited[index]]
        node.status, node.is_queued, node.is_visited = FREE, False, False
    counters[_ACTIVE] = counters[_ACTIVE + 1] = counters[VISITED_COUNT] = 0
    for index in range(len(candidates)):
        if excess[candidates[index]] > 0:
            _add_root(tree, np.uint32(candidates[index]))


@nonallocating_kernel
def augment_flow(
    tree: SearchTree, excess: Floats, residuals: Floats, forced_pairs: Ints, step_count: int
) -> bool:
    """Process about `step_count` active nodes and paths, and return whether the search ended."""
    nodes, counters = tree.nodes, tree.counters
    while step_count > 0:
        step_count -= 1
        if counters[_ACTIVE + 1] == 0:
            index = counters[FORCED_COUNT]
            if index == len(forced_pairs):
                return True
            counters[FORCED_COUNT] += 1
            source, sink = np.uint32(forced_pairs[index, 0]), np.uint32(forced_pairs[index, 1])
            if nodes[source].status != FREE or nodes[sink].status != FREE:
                continue
            excess[source], excess[sink] = np.inf, -np.inf
            _add_root(tree, source)
        node_index = _dequeue(tree.active, counters, _ACTIVE)
        node = nodes[node_index]
        node.is_queued, slot = False, np.uint64(node.first_slot)
        while slot < node.end_slot and node.status != FREE:
            head, arc = tree.slots[slot].head, tree.slots[slot].arc
            neighbor = nodes[head]
            if residuals[arc] > 0:
                is_free = neighbor.status == FREE
                if is_free and excess[head] < 0:
                    _augment_path(tree, excess, residuals, node_index, arc, head)
                    counters[_PATH_COUNT] += 1
                    step_count -= 1
                    while counters[_ORPHANS + 1]:
                        _adopt_orphan(tree, residuals, _dequeue(tree.orphans, counters, _ORPHANS))
                    continue
                if is_free or (
                    neighbor.timestamp <= node.timestamp and neighbor.depth > node.depth + 1
                ):
                    neighbor.status, neighbor.parent, neighbor.parent_arc = CHILD, node_index, arc
                    neighbor.timestamp, neighbor.depth = node.timestamp, node.depth + 1
                if is_free:
                    _activate_node(tree, head)
            slot += np.uint64(1)
    return False


@inline_jitable
def _augment_path(
    tree: SearchTree, excess: Floats, residuals: Floats, tail: int, last_arc: int, sink: int
) -> None:
    """Saturate the path that ends with `last_arc`, and orphan the nodes behind saturated arcs."""
    nodes, node_index = tree.nodes, tail
    flow = residuals[last_arc] if residuals[last_arc] < -excess[sink] else -excess[sink]
    while nodes[node_index].status != ROOT:
        capacity = residuals[nodes[node_index].parent_arc]
        flow, node_index = capacity if capacity < flow else flow, nodes[node_index].parent
    flow = excess[node_index] if excess[node_index] < flow else flow
    _push_flow(residuals, last_arc, flow)
    excess[sink] += flow
    node_index = tail
    while nodes[node_index].status != ROOT:
        if _push_flow(residuals, nodes[node_index].parent_arc, flow):
            _mark_orphan(tree, node_index)
        node_index = nodes[node_index].parent
    excess[node_index] -= flow
    if excess[node_index] == 0:
        _mark_orphan(tree, node_index)


@inline_jitable
def _push_flow(residuals: Floats, arc: int, flow: float) -> bool:
    """Push `flow` along `arc`, and return whether the arc is saturated."""
    residuals[reverse_arc(arc)] += flow
    residuals[arc] -= flow
    return residuals[arc] == 0


@inline_jitable
def reverse_arc(arc: int) -> np.uint32:
    """Return the arc of the same edge in the other direction."""
    return np.uint32(arc ^ 1)


@inline_jitable
def _adopt_orphan(tree: SearchTree, residuals: Floats, node_index: int) -> None:
    """Give an orphan the parent of minimum depth, or else free it and orphan its children."""
    nodes, path_count = tree.nodes, tree.counters[_PATH_COUNT]
    node, min_depth = nodes[node_index], _UNREACHABLE
    for slot in range(node.first_slot, node.end_slot):
        head, arc = tree.slots[slot].head, reverse_arc(tree.slots[slot].arc)
        if nodes[head].status >= CHILD and residuals[arc] > 0:
            depth = _compute_depth(nodes, head, path_count)
            if depth < min_depth:
                node.parent, node.parent_arc, min_depth = head, arc, depth
    if min_depth < _UNREACHABLE:
        node.status, node.timestamp, node.depth = CHILD, path_count, min_depth + 1
        return
    node.status = FREE
    for slot in range(node.first_slot, node.end_slot):
        head = tree.slots[slot].head
        if nodes[head].status != FREE:
            if residuals[reverse_arc(tree.slots[slot].arc)] > 0:
                _activate_node(tree, head)
            if nodes[head].status == CHILD and nodes[head].parent == node_index:
                _mark_orphan(tree, head)


@inline_jitable
def _compute_depth(nodes: np.ndarray, node_index: int, path_count: int) -> int:
    """Return the node's distance from the source, and cache the distances along the path."""
    node, step_count = nodes[node_index], 0
    while node.timestamp != path_count and node.status == CHILD:
        node, step_count = nodes[node.parent], step_count + 1
    if node.status == ORPHAN:
        return _UNREACHABLE
    node.timestamp = path_count
    depth, node = node.depth + step_count, nodes[node_index]
    for step in range(step_count):
        disable_unrolling()
        node.timestamp, node.depth = path_count, depth - step
        node = nodes[node.parent]
    return depth


@inline_jitable
def _mark_orphan(tree: SearchTree, node_index: int) -> None:
    tree.nodes[node_index].status = ORPHAN
    _enqueue(tree.orphans, tree.counters, _ORPHANS, node_index)


@inline_jitable
def _add_root(tree: SearchTree, node_index: int) -> None:
    node = tree.nodes[node_index]
    node.status, node.depth, node.timestamp = ROOT, 1, tree.counters[_PATH_COUNT]
    _activate_node(tree, node_index)


@inline_jitable
def _activate_node(tree: SearchTree, node_index: int) -> None:
    node, counters = tree.nodes[node_index], tree.counters
    if not node.is_queued:
        node.is_queued = True
        _enqueue(tree.active, counters, _ACTIVE, node_index)
        if not node.is_visited:
            node.is_visited, tree.visited[counters[VISITED_COUNT]] = True, node_index
            counters[VISITED_COUNT] += 1


@inline_jitable
def _enqueue(queue: NDArray[np.uint32], counters: Ints, counter: int, node_index: int) -> None:
    end = counters[counter] + counters[counter + 1]
    queue[np.uint64(end if end < len(queue) else end - len(queue))] = node_index
    counters[counter + 1] += 1


@inline_jitable
def _dequeue(queue: NDArray[np.uint32], counters: Ints, counter: int) -> int:
    start = counters[counter]
    counters[counter] = start + 1 if start + 1 < len(queue) else 0
    counters[counter + 1] -= 1
    return queue[np.uint64(start)]
