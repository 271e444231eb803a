"""Improvement of an elimination order by simulated annealing on a contraction tree.

Each inner node multiplies two tables and sums out the variables that occur nowhere else. A move
swaps a node's child with a grandchild. It is accepted by the ratio of the two nodes' new cost to
their old cost, so one temperature suits all cluster sizes (Kalachev, Panteleev and Yung 2021).
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.elimination.plan import MAX_BITS, EliminationPlan
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.threads import Deadline

# In nats of the cost ratio. A higher value degrades the initial order more than short runs recover.
INITIAL_TEMPERATURE = 0.7
# Low enough that the last sweeps are nearly greedy.
FINAL_TEMPERATURE = 0.05
# Moves between deadline checks: a few milliseconds.
DEADLINE_CHECK_MOVES = 100_000


class _ContractionTree(NamedTuple):
    """The factors, then the inner nodes.

    ``scopes[node, :widths[node]]`` lists the variables that also occur outside the node's subtree.
    """

    children: Ints
    scopes: Ints
    widths: Ints


def anneal_order(
    plan: EliminationPlan,
    sweep_count: int,
    rng: np.random.Generator,
    deadline: Deadline,
    deferred_count: int = 0,
) -> Ints:
    """Improve the order of an exact `plan` with `sweep_count` proposed moves at each node.

    The last `deferred_count` variables keep their positions.
    """
    movable_count = len(plan.order) - deferred_count
    tree = _build_tree(plan, movable_count)
    cardinalities = plan.clusters.cardinalities.astype(np.float64)
    nodes = np.flatnonzero(tree.children[:, 0] >= 0)
    membership_bits = np.zeros(len(cardinalities), np.int64)
    temperatures = np.geomspace(INITIAL_TEMPERATURE, FINAL_TEMPERATURE, sweep_count)
    for chunk in np.array_split(
        temperatures, min(sweep_count, 1 + sweep_count * len(nodes) // DEADLINE_CHECK_MOVES)
    ):
        shape = (len(chunk), len(nodes))
        max_cost_ratios = np.exp(rng.standard_exponential(shape) * chunk[:, None])
        _rotate_nodes(
            tree,
            nodes,
            cardinalities,
            membership_bits,
            rng.integers(4, size=shape),
            max_cost_ratios,
        )
        if deadline.expired():
            break
    ranks = _extract_order(tree, len(cardinalities))
    return np.concatenate([plan.order[ranks[ranks < movable_count]], plan.order[movable_count:]])


def _build_tree(plan: EliminationPlan, cluster_count: int) -> _ContractionTree:
    """Build the tree that multiplies each cluster's inputs in order of increasing size.

    It covers the first `cluster_count` clusters, and never sums out a later cluster's variable.
    """
    _, offsets, variables, input_offsets, inputs = plan.clusters
    factor_count = plan.n_factors
    degrees = np.bincount(variables[: offsets[factor_count]])
    degrees[cluster_count:] += 1
    variable_degrees = degrees.tolist()
    # The last row belongs to no node, and is scratch space for a move.
    scopes = np.zeros((2 * factor_count, MAX_BITS), np.int64)
    tree = _ContractionTree(
        np.full((2 * factor_count, 2), -1), scopes, np.zeros(2 * factor_count, np.int64)
    )
    # For each node, the number of factors in its subtree that contain each variable of its scope.
    subtree_counts: list[Counter[int]] = []

    def add_node(counts: Counter[int]) -> int:
        counts = Counter(
            {
                variable: occurrence_count
                for variable, occurrence_count in counts.items()
                if occurrence_count < variable_degrees[variable]
            }
        )
        tree.scopes[len(subtree_counts), : len(counts)] = list(counts)
        tree.widths[len(subtree_counts)] = len(counts)
        subtree_counts.append(counts)
        return len(subtree_counts) - 1

    nodes = {
        factor: add_node(Counter(variables[offsets[factor] : offsets[factor + 1]].tolist()))
        for factor in range(factor_count)
    }
    for cluster in range(cluster_count):
        tables = inputs[input_offsets[cluster] + 1 : input_offsets[cluster + 1]].tolist()
        for index, table in enumerate(sorted(tables, key=plan.sizes.__getitem__)):
            message, node = factor_count + 2 * cluster + 1, nodes[table]
            if index:
                tree.children[len(subtree_counts)] = nodes[message], node
                node = add_node(subtree_counts[nodes[message]] + subtree_counts[node])
            nodes[message] = node
    return tree


def _extract_order(tree: _ContractionTree, variable_count: int) -> Ints:
    """Eliminate each variable at the highest node whose children contain it, deepest first."""
    depths = np.full(variable_count, len(tree.widths))
    inner_nodes = np.flatnonzero(tree.children[:, 0] >= 0)
    level, depth = np.setdiff1d(inner_nodes, tree.children), 0
    while level.size:
        scope_variables = tree.scopes[level][np.arange(MAX_BITS) < tree.widths[level, None]]
        depths[scope_variables] = np.minimum(depths[scope_variables], depth)
        children = tree.children[level]
        level, depth = children[children >= 0], depth + 1
    return np.argsort(-depths, kind="stable")


@nonallocating_kernel
def _rotate_nodes(
    tree: _ContractionTree,
    nodes: Ints,
    cardinalities: Floats,
    membership_bits: Ints,
    moves: Ints,
    max_cost_ratios: Floats,
) -> None:
    """Rotate (sibling, (promoted, retained)) to (promoted, (sibling, retained)), if accepted."""
    children, scopes, widths = tree
    for sweep in range(len(max_cost_ratios)):
        for index in range(len(nodes)):
            parent, side, branch = nodes[index], moves[sweep, index] & 1, moves[sweep, index] >> 1
            if children[children[parent, side], 0] < 0:
                side = 1 - side
            child, sibling = children[parent, side], children[parent, 1 - side]
            promoted, retained = children[child, branch], children[child, 1 - branch]
            if promoted < 0:
                continue
            # Bits 1, 2, 4 and 8 mark the variables of `sibling`, `retained`, `promoted`, `parent`.
            bit = 1
            for node in (sibling, retained, promoted, parent):
                for offset in range(widths[node]):
                    membership_bits[scopes[node, offset]] |= bit
                bit *= 2
            old_child_size = old_parent_size = new_child_size = new_parent_size = 1.0
            width = 0
            for node in (sibling, retained, promoted):
                for offset in range(widths[node]):
                    variable = scopes[node, offset]
                    membership = membership_bits[variable]
                    cardinality = cardinalities[variable]
                    membership_bits[variable] = 0
                    old_child_size *= cardinality if membership & 6 else 1.0
                    old_parent_size *= cardinality if membership & 9 else 1.0
                    new_child_size *= cardinality if membership & 3 else 1.0
                    new_parent_size *= cardinality if membership & 12 else 1.0
                    scopes[-1, width % MAX_BITS] = variable
                    width += (membership & 3 != 0) & (membership & 12 != 0)
            max_cost = (old_child_size + old_parent_size) * max_cost_ratios[sweep, index]
            if new_child_size + new_parent_size < max_cost and width < MAX_BITS:
                children[parent, 1 - side], children[child, branch] = promoted, sibling
                widths[child] = width
                for offset in range(width):
                    scopes[child, offset] = scopes[-1, offset]
