"""Variable elimination in one short kernel, for joint queries with small clusters.

For most queries on a pruned network, setting up a plan takes longer than the arithmetic. Here each
scope is a bit mask, the order is greedy by message size, and nothing is cached. In a message, the
variable of the lowest bit changes fastest.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe import numbers

from semx.factors.arrays import Floats, Ints
from semx.inference.queries.network import Network, locate_slice
from semx.inference.queries.pruning import UNOBSERVED, Query, make_impossible_error
from semx.inference.runtime.jit import gil_holding_kernel, noinline_jitable

# The bits of a non-negative int64, less one for the last step.
MAX_VARIABLE_COUNT = 62
# Each step scans all tables.
MAX_FACTOR_COUNT = 128
# The total size of the clusters at which a planned run takes equally long.
MAX_ENTRY_COUNT = 8192
# The product of two numbers between this value and its reciprocal is a normal float64.
MIN_MAGNITUDE = 1e-150
# The bytes that a run allocates, besides 8 for each variable of the network.
MEMORY_BYTES = 18 * MAX_ENTRY_COUNT

# The rows of the integer workspace: five indexed by bit or by step, then two indexed by table.
_CARDINALITIES, _NEIGHBORS, _SIZES, _STRIDES, _ORDER, _SCOPES, _STARTS = range(7)
_WORKSPACE_SHAPE = _STARTS + 1, MAX_FACTOR_COUNT + MAX_VARIABLE_COUNT + 1
# The result of a kernel if the query is not small.
_UNSOLVED = -1
# The scope of a table that a cluster has consumed.
_CONSUMED = -1

# The index of the lowest set bit. The type of an intrinsic does not describe its calls.
trailing_zeros: Any = numbers.trailing_zeros


def compute_small_joint(query: Query) -> Floats | None:
    """Return the flat, normalized joint table, or None if `query` needs a plan."""
    if len(query.factors) > MAX_FACTOR_COUNT:
        return None
    states, values = query.observations.states, np.empty(MAX_ENTRY_COUNT)
    size = _eliminate_variables(
        query.observations.network,
        states,
        query.factors,
        query.variables,
        np.empty(MAX_ENTRY_COUNT + len(states), np.int64),
        np.empty(_WORKSPACE_SHAPE, np.int64),
        values,
    )
    if size == 0:
        raise make_impossible_error()
    return None if size == _UNSOLVED else values[:size].copy()


@gil_holding_kernel
def _eliminate_variables(
    network: Network,
    states: Ints,
    factors: Ints,
    variables: Ints,
    indices: Ints,
    workspace: Ints,
    values: Floats,
) -> int:
    """Write the joint table to `values`. Returns its size, 0 if it is zero, or `_UNSOLVED`."""
    bits, factor_count = indices[MAX_ENTRY_COUNT:], len(factors)
    step_count = _order_variables(network, states, factors, variables, bits, workspace)
    cardinalities, strides = workspace[_CARDINALITIES], workspace[_STRIDES]
    scopes, starts, end = workspace[_SCOPES], workspace[_STARTS], 0
    for step in range(step_count):
        bit, is_last = workspace[_ORDER, step], step == step_count - 1
        message_scope, size = workspace[_NEIGHBORS, bit], workspace[_SIZES, bit]
        cluster = values[end : end + size * cardinalities[bit]]
        for entry in range(len(cluster)):
            cluster[entry] = 1
        is_in_range = True
        for table in range(factor_count + step):
            scope = scopes[table]
            if scope == _CONSUMED or not (is_last or scope >> bit & 1):
                continue
            if table < factor_count:
                start = locate_slice(network, states, factors[table], bits, strides)
            else:
                start, stride, axes = starts[table], 1, scope
                while axes:
                    axis, axes = trailing_zeros(axes), axes & (axes - 1)
                    strides[axis] = stride
                    stride *= cardinalities[axis]
            # List the table's entry for each of the cluster's. The eliminated variable is last.
            indices[0], index_count, axes = start, 1, message_scope
            while index_count < len(cluster):
                axis, axes = trailing_zeros(axes) if axes else bit, axes & (axes - 1)
                stride = strides[axis] if scope >> axis & 1 else 0
                for index in range(index_count * (cardinalities[axis] - 1)):
                    indices[np.uint64(index_count + index)] = indices[index] + stride
                index_count *= cardinalities[axis]
            for entry in range(len(cluster)):
                source = np.uint64(indices[entry])
                value = network.values[source] if table < factor_count else values[source]
                product = cluster[entry] * value
                is_in_range &= (product < 1 / MIN_MAGNITUDE) & (
                    (product > MIN_MAGNITUDE) | (value == 0) | (cluster[entry] == 0)
                )
                cluster[entry] = product
            scopes[table] = _CONSUMED
        if not is_in_range:
            return _UNSOLVED
        total = 0.0
        for entry in range(size):
            for state in range(1, cardinalities[bit]):
                cluster[entry] += cluster[np.uint64(state * size + entry)]
            total += cluster[entry]
        if total == 0:
            return 0
        target = values if is_last else cluster
        for entry in range(size):
            target[entry] = cluster[entry] / total
        if is_last:
            return size
        scopes[factor_count + step], starts[factor_count + step] = message_scope, end
        end += size
    return _UNSOLVED


@noinline_jitable
def _order_variables(
    network: Network, states: Ints, factors: Ints, variables: Ints, bits: Ints, workspace: Ints
) -> int:
    """Assign the variables' `bits`, and return the number of steps, or `_UNSOLVED`.

    The last step eliminates an extra variable with one state, whose neighbors are `variables`.
    """
    cardinalities, neighbors = workspace[_CARDINALITIES], workspace[_NEIGHBORS]
    scope_offsets, scope_variables = network.scope_offsets, network.scope_variables
    sizes = workspace[_SIZES]
    query_count = bit_count = len(variables)
    if query_count > MAX_VARIABLE_COUNT:
        return _UNSOLVED
    for factor in factors:
        for slot in range(scope_offsets[factor], scope_offsets[factor + 1]):
            bits[scope_variables[slot]] = -1
    for bit in range(MAX_VARIABLE_COUNT + 1):
        neighbors[bit], sizes[bit], cardinalities[bit] = 0, 0, 1
    for bit in range(query_count):
        bits[variables[query_count - 1 - bit]] = bit
    for table in range(len(factors)):
        scope, factor = 0, factors[table]
        for slot in range(scope_offsets[factor], scope_offsets[factor + 1]):
            variable = scope_variables[slot]
            if states[variable] == UNOBSERVED:
                if bits[variable] < 0:
                    if bit_count == MAX_VARIABLE_COUNT:
                        return _UNSOLVED
                    bits[variable] = bit_count
                    bit_count += 1
                cardinalities[bits[variable]] = network.cardinalities[variable]
                scope |= 1 << bits[variable]
        workspace[_SCOPES, table] = scope
        for slot in range(scope_offsets[factor], scope_offsets[factor + 1]):
            bit = bits[scope_variables[slot]]
            if bit >= 0:
                neighbors[bit] |= scope & ~(1 << bit)
    neighbors[bit_count], entry_count = (1 << query_count) - 1, 0
    remaining = (1 << bit_count) - (1 << query_count)
    for step in range(bit_count - query_count + 1):
        best_bit, candidates = -1, remaining if remaining else 1 << bit_count
        for bit in range(query_count, bit_count + 1):
            if candidates >> bit & 1:
                if sizes[bit] == 0:  # It is new, or its neighbors have changed.
                    sizes[bit], axes = 1, neighbors[bit]
                    while axes:
                        axis, axes = trailing_zeros(axes), axes & (axes - 1)
                        sizes[bit] = min(sizes[bit] * cardinalities[axis], MAX_ENTRY_COUNT + 1)
                if best_bit < 0 or sizes[bit] < sizes[best_bit]:
                    best_bit = bit
        entry_count += sizes[best_bit] * cardinalities[best_bit]
        if entry_count > MAX_ENTRY_COUNT:
            return _UNSOLVED
        workspace[_ORDER, step] = best_bit
        remaining &= ~(1 << best_bit)
        axes = clique = neighbors[best_bit]
        while axes:
            axis, axes = trailing_zeros(axes), axes & (axes - 1)
            neighbors[axis] = (neighbors[axis] | clique) & ~(1 << axis | 1 << best_bit)
            sizes[axis] = 0
    return bit_count - query_count + 1
