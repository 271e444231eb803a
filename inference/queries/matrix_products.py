"""Runs a `Contraction` with NumPy's matrix products."""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats
from semx.inference.elimination.contraction import MAX_DYNAMIC_RANGE
from semx.inference.elimination.deadline import check_deadline
from semx.inference.queries.contraction_order import Contraction, Scope
from semx.inference.queries.execution import run_leading_clusters
from semx.inference.queries.planning import QueryPlan
from semx.inference.queries.pruning import Query, make_impossible_error
from semx.inference.runtime.threads import Deadline


class _Operand(NamedTuple):
    """A table with the ranks `axes`, whose positive entries lie in [1 / r, r] for r = `bound`."""

    table: Floats
    axes: list[int]
    bound: float


def contract_joint(
    query: Query, plan: QueryPlan, contraction: Contraction, deadline: Deadline
) -> Floats | None:
    """Return the normalized joint table, or None if it needs the log domain.

    The result has no axis for a variable with one state, and need not be contiguous.
    """
    tables = run_leading_clusters(query, plan, contraction.cluster_count)
    if tables is None:
        return None
    values, starts, sizes, value_ranges = tables
    operands = {len(contraction.tables): (constant := _Operand(np.ones(()), [], 1.0))}
    for index, (table, axes) in enumerate(zip(contraction.tables, contraction.scopes, strict=True)):
        entries = values[starts[table] : starts[table] + sizes[table]]
        shape = plan.clusters.cardinalities[axes]
        operands[index] = _Operand(entries.reshape(shape), axes, float(value_ranges[table, 1]))
    result = operands[0]
    for index, step in enumerate(contraction.steps, len(operands)):
        left, right = operands.pop(step.left), operands.pop(step.right, constant)
        if left.bound * right.bound > MAX_DYNAMIC_RANGE:
            left, right = _rescale(left), _rescale(right)
            if left.bound * right.bound > MAX_DYNAMIC_RANGE:
                return None
        operands[index] = result = _multiply(left, right, step.summed)
        check_deadline(deadline)
    joint = result.table
    if (total := joint.sum()) == 0:
        raise make_impossible_error()
    joint *= 1 / total
    return joint.transpose(np.argsort(result.axes))


def _rescale(operand: _Operand) -> _Operand:
    """Center the entries on 1, and replace the bound by the exact one."""
    table = operand.table
    if (max_value := table.max()) == 0:
        raise make_impossible_error()
    sqrt_min, sqrt_max = math.sqrt(table.min(where=table > 0, initial=np.inf)), math.sqrt(max_value)
    return _Operand(table / (sqrt_min * sqrt_max), operand.axes, sqrt_max / sqrt_min)


def _multiply(left: _Operand, right: _Operand, summed: Scope) -> _Operand:
    """Return the product of two operands, summed over the ranks `summed`."""
    lengths = dict(zip(left.axes + right.axes, left.table.shape + right.table.shape, strict=True))
    shared = [axis for axis in left.axes if axis in right.axes]
    inner = [axis for axis in shared if axis in summed]
    batch = [axis for axis in shared if axis not in summed]
    rows = [axis for axis in left.axes if axis not in shared and axis not in summed]
    columns = [axis for axis in right.axes if axis not in shared and axis not in summed]

    def get_size(axes: list[int]) -> int:
        return math.prod(map(lengths.__getitem__, axes))

    def arrange(operand: _Operand, groups: list[list[int]]) -> Floats:
        """Return the table with an axis for each group, and without its other ranks."""
        groups = [group if group and group[0] in operand.axes else [] for group in groups]
        kept_axes = [axis for group in groups for axis in group]
        other_axes = [axis for axis in operand.axes if axis not in kept_axes]
        table = operand.table.transpose(
            [operand.axes.index(axis) for axis in other_axes + kept_axes]
        )
        table = table.reshape(get_size(other_axes), *map(get_size, groups))
        return table.sum(axis=0) if other_axes else table[0]

    groups = [batch, rows, columns]
    if inner:
        product = arrange(left, [batch, rows, inner]) @ arrange(right, [batch, inner, columns])
    else:
        # NumPy's inner loop runs over the last axis, so that should be the longest.
        groups.sort(key=get_size)
        product = np.multiply(arrange(left, groups), arrange(right, groups), order="C")
    axes = [axis for group in groups for axis in group]
    bound = left.bound * right.bound * get_size(list(summed))
    return _Operand(product.reshape([lengths[axis] for axis in axes]), axes, bound)
