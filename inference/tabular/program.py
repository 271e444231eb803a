"""Variable elimination compiled to a tree of table products, for many groups of rows.

A leaf is a factor with the group's observed variables sliced out. An inner node multiplies two
tables, and sums out a variable when they are the last that contain it (a binary join tree; Shenoy
1997). Such a sum takes over the operands of a large product, which is then never stored. The root
has only the open variables: none, except in a dynamic network.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes
from semx.factors.model import FactorModel
from semx.inference.graph.incidence import compute_slot_strides
from semx.inference.runtime.jit import inline_jitable, noinline_jitable, nonallocating_kernel

Mask = NDArray[np.bool_]

MAX_OPERAND_COUNT = 3
# The columns of `Program.nodes`. The first three are the operands, padded with -1; a leaf has none,
# and a product has FACTOR = -1. VARIABLE is the variable that a product sums out, or whose evidence
# masks a unary leaf; otherwise it is -1.
FIRST, SECOND, THIRD, FACTOR, VARIABLE, STATE_COUNT, SIZE, OFFSET = range(8)
# The rows of `Program.axes`: a node's own, then up to SLICED_END those that a leaf slices out.
AXES_START, AXES_END, SLICED_END = range(8, 11)
IS_OUTPUT, NEXT_IN_BUCKET, NODE_COLUMN_COUNT = range(11, 14)
# The columns of `Program.axes`. Only a leaf has a STRIDE, which is that in its factor.
AXIS_VARIABLE, CARDINALITY, STRIDE, AXIS_COLUMN_COUNT = range(4)
# The columns of `Program.counts`.
TERM_COUNT, STORED_COUNT, LEAF_ENTRY_COUNT, COUNT_COLUMN_COUNT = range(4)

# Planning abandons a group at a table of this size, which no memory holds.
MAX_TABLE_SIZE = 2**36
# The tables that are tried as the second operand of a product. It bounds the time spent on a hub.
MAX_CANDIDATE_COUNT = 8
# A bucket is sorted by size only over this many tables, for the same reason.
MAX_SORTED_COUNT = 32
# A product is recomputed in each term of a sum, if that has at most this many times its entries.
MAX_FUSED_SIZE_RATIO = 3


class Structure(NamedTuple):
    """The scopes of a model's m factors, then of its n unaries, then of the constant factor 1."""

    cardinalities: Ints
    offsets: Ints
    variables: Ints
    strides: Ints

    @classmethod
    def from_model(cls, model: FactorModel) -> Structure:
        """Copy the scopes of `model`."""
        unary_arities = np.ones(model.n_variables, np.int64)
        return cls(
            model.cardinalities.copy(),
            compute_offsets(np.concatenate([model.arities, unary_arities, [0]])),
            np.concatenate([model.scope_variables, np.arange(model.n_variables)]),
            np.concatenate([compute_slot_strides(model), unary_arities]),
        )


class Selection(NamedTuple):
    """The part of a `Structure` that each of g groups of rows solves.

    Attributes
    ----------
    is_free : (g, n) bool
        The variables to eliminate. Any other variable of a kept factor is observed in every row.
    is_observed : (g, n) bool
        The variables that at least one row observes.
    is_kept, is_output : (g, m + n + 1) bool
        The factors to multiply, and those whose marginals the group provides. The constant factor
        must be kept, and so must the unary of a free variable that a row observes.
    """

    is_free: Mask
    is_observed: Mask
    is_kept: Mask
    is_output: Mask


class Program(NamedTuple):
    """Each group's nodes, children first. Node indices and offsets are relative to the group.

    A node's axes are in elimination order, fastest first, so a sum reads consecutive entries.
    ``counts`` is infinite for a group that exceeds `MAX_TABLE_SIZE`.
    """

    node_offsets: Ints
    nodes: Ints
    axes: Ints
    counts: Floats

    @classmethod
    def from_orders(
        cls, structure: Structure, selection: Selection, orders: Ints, open_count: int = 0
    ) -> Program:
        """Plan the groups. `orders` concatenates their elimination orders of the free variables.

        The last `open_count` variables of each order are not eliminated.
        """
        order_offsets = compute_offsets(selection.is_free.sum(axis=1))
        node_capacity = 2 * int(selection.is_kept.sum()) + len(orders)
        group_count, variable_count = selection.is_free.shape
        slot_count = int(selection.is_kept.sum(axis=0) @ compute_sizes(structure.offsets))
        axis_capacity = 4 * slot_count + variable_count
        nodes = np.empty((node_capacity, NODE_COLUMN_COUNT), np.int64)
        node_offsets = np.zeros(group_count + 1, np.int64)
        scratch = np.empty((2, variable_count + 1), np.int64)
        while True:
            axes = np.empty((axis_capacity, AXIS_COLUMN_COUNT), np.int64)
            program = cls(node_offsets, nodes, axes, np.zeros((group_count, COUNT_COLUMN_COUNT)))
            axis_count = _build_nodes(
                structure, selection, orders, order_offsets, open_count, program, scratch
            )
            if axis_count >= 0:
                return program._replace(axes=axes[:axis_count].copy())
            axis_capacity *= 4


@nonallocating_kernel
def _build_nodes(
    structure: Structure,
    selection: Selection,
    orders: Ints,
    order_offsets: Ints,
    open_count: int,
    program: Program,
    scratch: Ints,
) -> int:
    """Fill `program`, and return the number of its axes, or -1 if ``program.axes`` is too short."""
    cardinalities = structure.cardinalities
    _, is_observed, is_kept, is_output = selection
    node_offsets, all_nodes, axes, counts = program
    ranks, bucket_heads, axis_end = scratch[0], scratch[1], 0
    first_unary = is_kept.shape[1] - len(cardinalities) - 1
    for group in range(len(is_kept)):
        nodes, node, stored_count = all_nodes[node_offsets[group] :], 0, 0
        free_count = order_offsets[group + 1] - order_offsets[group]
        last_bucket = free_count - open_count
        for variable in range(len(ranks)):
            ranks[variable], bucket_heads[variable] = len(ranks), -1
        for rank in range(free_count):
            ranks[orders[order_offsets[group] + rank]] = rank
        factor = bucket = 0
        while bucket <= last_bucket:
            if axis_end + len(cardinalities) > len(axes):
                return -1
            columns = nodes[node]
            columns[FIRST] = columns[SECOND] = columns[THIRD] = columns[FACTOR] = columns[
                VARIABLE
            ] = -1
            columns[AXES_START], columns[STATE_COUNT], columns[IS_OUTPUT] = axis_end, 1, 0
            if factor < is_kept.shape[1]:
                columns[FACTOR], factor = factor, factor + 1
                if not is_kept[group, columns[FACTOR]]:
                    continue
                columns[IS_OUTPUT] = is_output[group, columns[FACTOR]]
                _add_leaf_axes(structure, axes, ranks, columns)
                if factor > first_unary and columns[AXES_END] > axis_end:
                    variable = axes[axis_end, AXIS_VARIABLE]
                    columns[VARIABLE] = variable if is_observed[group, variable] else -1
                counts[group, LEAF_ENTRY_COUNT] += columns[SIZE]
            else:
                first = bucket_heads[bucket]
                if first < 0 or (bucket == last_bucket and nodes[first, NEXT_IN_BUCKET] < 0):
                    bucket += 1
                    continue
                second = _pop_operand(nodes, axes, ranks, first, node)
                columns[FIRST], columns[SECOND] = first, second
                bucket_heads[bucket] = nodes[first, NEXT_IN_BUCKET]
                _merge_axes(nodes, axes, ranks, first, first if second < 0 else second, node)
                if columns[SIZE] >= MAX_TABLE_SIZE:
                    counts[group, TERM_COUNT] = counts[group, STORED_COUNT] = np.inf
                    break
                counts[group, TERM_COUNT] += columns[SIZE]
                if bucket < last_bucket and bucket_heads[bucket] < 0:
                    if _fuse_previous_product(nodes, node):
                        node -= 1
                        counts[group, TERM_COUNT] -= stored_count - nodes[node, OFFSET]
                        columns, stored_count = nodes[node], nodes[node, OFFSET]
                    axis = axes[columns[AXES_START]]
                    columns[VARIABLE], columns[STATE_COUNT] = axis[AXIS_VARIABLE], axis[CARDINALITY]
                    columns[SIZE] = columns[SIZE] // axis[CARDINALITY]
                    columns[AXES_START] += 1
            axis_end, columns[OFFSET] = columns[SLICED_END], stored_count
            stored_count += columns[SIZE]
            counts[group, STORED_COUNT] = stored_count
            _push_table(nodes, axes, ranks, bucket_heads, last_bucket, node)
            node += 1
        node_offsets[group + 1] = node_offsets[group] + node
    return axis_end


@inline_jitable
def _add_leaf_axes(structure: Structure, axes: Ints, ranks: Ints, columns: Ints) -> None:
    """Write a leaf's axes, sorted by rank, which puts the sliced variables last."""
    cardinalities, offsets, variables, strides = structure
    start = end = columns[AXES_END] = columns[AXES_START]
    columns[SIZE] = 1
    for slot in range(offsets[columns[FACTOR]], offsets[columns[FACTOR] + 1]):
        variable, index = variables[slot], end
        while index > start and ranks[axes[index - 1, AXIS_VARIABLE]] > ranks[variable]:
            for column in range(AXIS_COLUMN_COUNT):
                axes[index, column] = axes[index - 1, column]
            index -= 1
        axes[index, AXIS_VARIABLE], axes[index, STRIDE] = variable, strides[slot]
        axes[index, CARDINALITY], end = cardinalities[variable], end + 1
        if ranks[variable] < len(ranks):
            columns[SIZE] *= cardinalities[variable]
            columns[AXES_END] += 1
    columns[SLICED_END] = end


@inline_jitable
def _fuse_previous_product(nodes: Ints, node: int) -> bool:
    """If an operand of `node` is the preceding product, and large, replace that by both in one."""
    columns, previous = nodes[node], nodes[node - 1]
    if (
        previous[FACTOR] >= 0
        or previous[STATE_COUNT] > 1
        or MAX_FUSED_SIZE_RATIO * previous[SIZE] < columns[SIZE]
    ):
        return False
    previous[THIRD] = columns[SECOND] if columns[FIRST] == node - 1 else columns[FIRST]
    previous[SIZE], previous[AXES_START] = columns[SIZE], columns[AXES_START]
    previous[AXES_END] = previous[SLICED_END] = columns[AXES_END]
    return True


@noinline_jitable
def _push_table(
    nodes: Ints, axes: Ints, ranks: Ints, bucket_heads: Ints, last_bucket: int, node: int
) -> None:
    """Insert `node` by size into the bucket of its first variable."""
    bucket = last_bucket
    if nodes[node, AXES_END] > nodes[node, AXES_START]:
        rank = ranks[axes[nodes[node, AXES_START], AXIS_VARIABLE]]
        bucket = rank if rank < bucket else bucket
    previous, successor = -1, bucket_heads[bucket]
    for _ in range(MAX_SORTED_COUNT):
        if successor < 0 or nodes[successor, SIZE] >= nodes[node, SIZE]:
            break
        previous, successor = successor, nodes[successor, NEXT_IN_BUCKET]
    nodes[node, NEXT_IN_BUCKET] = successor
    if previous < 0:
        bucket_heads[bucket] = node
    else:
        nodes[previous, NEXT_IN_BUCKET] = node


@noinline_jitable
def _pop_operand(nodes: Ints, axes: Ints, ranks: Ints, first: int, node: int) -> int:
    """Unlink and return the table after `first` whose product with it is smallest, or -1."""
    best_previous, best_size, previous = -1, 0, first
    for _ in range(MAX_CANDIDATE_COUNT):
        candidate = nodes[previous, NEXT_IN_BUCKET]
        if candidate < 0 or (best_previous >= 0 and nodes[candidate, SIZE] >= best_size):
            break
        _merge_axes(nodes, axes, ranks, first, candidate, node)
        if best_previous < 0 or nodes[node, SIZE] < best_size:
            best_previous, best_size = previous, nodes[node, SIZE]
        previous = candidate
    if best_previous < 0:
        return -1
    second = nodes[best_previous, NEXT_IN_BUCKET]
    nodes[best_previous, NEXT_IN_BUCKET] = nodes[second, NEXT_IN_BUCKET]
    return second


@noinline_jitable
def _merge_axes(nodes: Ints, axes: Ints, ranks: Ints, left: int, right: int, node: int) -> None:
    """Give `node` the union of the axes of `left` and `right`, and its size up to the maximum."""
    i, j, end = nodes[left, AXES_START], nodes[right, AXES_START], nodes[node, AXES_START]
    size = 1.0
    while i < nodes[left, AXES_END] or j < nodes[right, AXES_END]:
        left_rank = ranks[axes[i, AXIS_VARIABLE]] if i < nodes[left, AXES_END] else len(ranks)
        right_rank = ranks[axes[j, AXIS_VARIABLE]] if j < nodes[right, AXES_END] else len(ranks)
        source = i if left_rank <= right_rank else j
        axes[end, AXIS_VARIABLE] = axes[source, AXIS_VARIABLE]
        axes[end, CARDINALITY] = axes[source, CARDINALITY]
        i, j = i + (left_rank <= right_rank), j + (right_rank <= left_rank)
        size, end = size * axes[source, CARDINALITY], end + 1
    nodes[node, SIZE] = size if size < MAX_TABLE_SIZE else MAX_TABLE_SIZE
    nodes[node, AXES_END] = nodes[node, SLICED_END] = end
