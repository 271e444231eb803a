"""Elimination plans for pruned queries, built in compiled code.

`EliminationPlan` takes longer to set up than a typical query takes to solve. These kernels call the
same min-fill and bucket routines, and lay out the tables for `contraction.continue_pass`.

Each plan has an auxiliary variable with one state, the collector. It follows the summed variables,
and its cluster takes the factors that the evidence makes constant. For a joint query it is also in
every scope that has a queried variable, so its message is the joint table.
"""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.elimination.ordering.min_fill import (
    DEFERRED_FILL,
    INELIGIBLE_SCORE,
    allocate_min_fill_state,
    eliminate_variables,
)
from semx.inference.elimination.plan import (
    MAX_BITS,
    MAX_ROW_LENGTH,
    SECONDS_PER_CLUSTER_ENTRY,
    SECONDS_PER_STORED_ENTRY,
    Clusters,
    Hypergraph,
    fill_buckets,
)
from semx.inference.queries.network import Network
from semx.inference.queries.pruning import UNOBSERVED, Query
from semx.inference.runtime.jit import kernel, noinline_jitable
from semx.inference.runtime.simd import WIDTH

# The tasks of a plan: a joint table, the marginal of every variable, or a (marginal) MAP.
JOINT, MARGINALS, MAP = range(3)
# The rank of a variable that is observed, has one state, or is in none of the query's factors.
NO_RANK = -1
# log2 of the largest message, 32 GiB. It also bounds the time of min-fill.
MAX_MESSAGE_BITS = 32.0


class QueryPlan(NamedTuple):
    """The clusters and the memory layout of a query, for any states of its observed variables.

    Attributes
    ----------
    ranks : int64 array
        The position of each of the network's variables in the elimination order, or `NO_RANK`.
    collector : int
        The rank of the collector.
    starts, sizes : int64 arrays
        As in `contraction.Tables`.
    value_count, max_input_count, row_index_count, block_entry_count : int
        The sizes of ``Tables.values`` and of the buffers in `contraction.Workspace`.
    seconds : float
        The predicted time of an upward and a downward pass.
    """

    ranks: Ints
    collector: int
    clusters: Clusters
    starts: Ints
    sizes: Ints
    value_count: int
    max_input_count: int
    row_index_count: int
    block_entry_count: int
    seconds: float

    @property
    def memory(self) -> int:
        """The bytes that a run allocates."""
        return 8 * (self.value_count + self.row_index_count + 2 * self.block_entry_count)

    @property
    def byte_count(self) -> int:
        """The bytes of the plan itself, approximately."""
        return 8 * (len(self.ranks) + len(self.clusters.scopes) + 5 * len(self.sizes))


def plan_query(query: Query, task: int) -> QueryPlan | None:
    """Return a min-fill plan for `task`, or None if a message exceeds `MAX_MESSAGE_BITS`.

    For `JOINT`, fewer than `MAX_BITS` queried variables may have more than one state.
    """
    network, states = query.observations.network, query.observations.states
    deferred_variables = query.variables[:0] if task == MARGINALS else query.variables
    ranks, collector, rank_count = _rank_variables(
        network, states, query.factors, deferred_variables, task == JOINT
    )
    if collector == NO_RANK:
        return None
    cardinalities, scope_offsets, scopes, input_offsets, inputs, starts, sizes, totals = (
        _build_clusters(network, query.factors, ranks, collector, rank_count, task == JOINT)
    )
    # The copy releases the unused end of the buffer.
    clusters = Clusters(cardinalities, scope_offsets, scopes.copy(), input_offsets, inputs)
    return QueryPlan(ranks, collector, clusters, starts, sizes, *totals)


@kernel
def _rank_variables(
    network: Network, states: Ints, factors: Ints, deferred_variables: Ints, keeps_order: bool
) -> tuple[Ints, int, int]:
    """Return `QueryPlan.ranks`, the collector's rank (`NO_RANK` on failure) and the rank count.

    `deferred_variables` follow the collector: in their own order with `keeps_order`.
    """
    cardinalities, scope_offsets, scope_variables, _, _, _, _ = network
    # Until the order is known, `ranks` has indices in the hypergraph: deferred variables first.
    ranks = np.full(len(states), NO_RANK, np.int64)
    variables, variable_count = np.empty(len(states), np.int64), 0
    for variable in deferred_variables:
        if cardinalities[variable] > 1:
            ranks[variable], variables[variable_count] = variable_count, variable
            variable_count += 1
    deferred_count, slot_count, link_capacity = variable_count, 0, 64
    offsets, slots = np.zeros(len(factors) + 1, np.int64), np.empty(len(scope_variables), np.int64)
    pair_count, has_neighbor = 0, np.zeros(len(states), np.int64)
    for index in range(len(factors)):
        for slot in range(scope_offsets[factors[index]], scope_offsets[factors[index] + 1]):
            variable = scope_variables[slot]
            if states[variable] == UNOBSERVED and cardinalities[variable] > 1:
                if ranks[variable] == NO_RANK:
                    ranks[variable], variables[variable_count] = variable_count, variable
                    variable_count += 1
                slots[slot_count] = ranks[variable]
                if slot_count > offsets[index]:
                    has_neighbor[slots[slot_count]] = has_neighbor[slots[slot_count - 1]] = 1
                slot_count += 1
        offsets[index + 1] = slot_count
        pair_count += (slot_count - offsets[index]) * (slot_count - offsets[index])
    while link_capacity < 2 * pair_count:
        link_capacity *= 2

    graph, order = Hypergraph(cardinalities, offsets, slots), np.empty(variable_count, np.int64)
    ordered_count = -1
    while ordered_count < 0:
        bits, fill = np.zeros(variable_count), np.zeros(variable_count)
        for index in range(variable_count):
            bits[index] = math.log2(cardinalities[variables[index]])
            fill[index] = DEFERRED_FILL if index < deferred_count else 0.0
        edges, scores, scratch = allocate_min_fill_state(
            bits, fill, link_capacity, MAX_MESSAGE_BITS
        )
        cursor, link_capacity = np.zeros(2, np.int64), 4 * link_capacity
        while ordered_count < 0 and eliminate_variables(
            graph, edges, scores, scratch, order, cursor
        ):
            if cursor[0] == len(factors) and (
                cursor[1] == variable_count or scores.tournament[1] >= INELIGIBLE_SCORE
            ):
                ordered_count = cursor[1]

    collector = variable_count - deferred_count
    is_valid, summed_rank, deferred_rank = ordered_count == variable_count, 0, collector + 1
    for index in order[:ordered_count]:
        if index >= deferred_count:
            ranks[variables[index]] = summed_rank
            summed_rank += 1
        else:
            # Unless it is isolated, it comes early only if every summed variable is ineligible.
            is_valid &= (summed_rank == collector) | (has_neighbor[index] == 0)
            ranks[variables[index]] = collector + 1 + index if keeps_order else deferred_rank
            deferred_rank += 1
    return ranks, collector if is_valid else NO_RANK, variable_count + 1


@kernel
def _build_clusters(
    network: Network, factors: Ints, ranks: Ints, collector: int, rank_count: int, is_joint: bool
) -> tuple[Ints, Ints, Ints, Ints, Ints, Ints, Ints, tuple[int, int, int, int, float]]:
    """Return the fields of `Clusters`, then `starts`, `sizes` and the result of `_lay_out`."""
    factor_count, table_count = len(factors), len(factors) + 2 * rank_count
    cardinalities, bits = np.full(rank_count, 1, np.int64), np.zeros(rank_count)
    offsets = np.zeros(table_count + 1, np.int64)
    max_slot_count = len(network.scope_variables) + factor_count
    scopes = np.empty(max_slot_count + rank_count * (1 + min(rank_count, MAX_BITS)), np.int64)
    for index in range(factor_count):
        start = end = offsets[index]
        stop_slot = network.scope_offsets[factors[index] + 1]
        for slot in range(network.scope_offsets[factors[index]], stop_slot + 1):
            if slot < stop_slot:
                variable = network.scope_variables[slot]
                rank = ranks[variable]
                if rank == NO_RANK:
                    continue
                cardinalities[rank] = network.cardinalities[variable]
            elif end == start or (is_joint and scopes[end - 1] > collector):
                rank = collector
            else:
                continue
            offset, end = end, end + 1
            while offset > start and scopes[offset - 1] > rank:
                scopes[offset] = scopes[offset - 1]
                offset -= 1
            scopes[offset] = rank
        offsets[index + 1] = end
    for rank in range(rank_count):
        bits[rank] = math.log2(cardinalities[rank])
    input_offsets, inputs = np.zeros(rank_count + 1, np.int64), np.empty(table_count, np.int64)
    clusters = Clusters(cardinalities, offsets, scopes, input_offsets, inputs)
    float_sizes, next_table = np.zeros(table_count), np.empty(table_count, np.int64)
    last_cluster, heads = np.full(rank_count, -1, np.int64), np.full(rank_count, -1, np.int64)
    cursor = np.zeros(2, np.int64)
    while not fill_buckets(
        clusters, factor_count, bits, np.inf, float_sizes, last_cluster, heads, next_table, cursor
    ):
        pass
    cluster_count = collector + 1 if is_joint else rank_count
    starts = np.empty(factor_count + 2 * cluster_count + 1, np.int64)
    sizes = np.empty(factor_count + 2 * cluster_count, np.int64)
    totals = _lay_out(clusters, factor_count, float_sizes, starts, sizes)
    scopes, input_offsets = scopes[: offsets[len(sizes)]], input_offsets[: cluster_count + 1]
    return cardinalities, offsets, scopes, input_offsets, inputs, starts, sizes, totals


@noinline_jitable
def _lay_out(
    clusters: Clusters, factor_count: int, float_sizes: Floats, starts: Ints, sizes: Ints
) -> tuple[int, int, int, int, float]:
    """Fill `starts` and `sizes`, and return the last five fields of `QueryPlan`."""
    cardinalities, offsets, scopes, input_offsets, inputs = clusters
    table_count, stored_count = len(sizes), 0
    # Messages come last and in order, since the kernel writes past the end of each message.
    for is_message_pass in range(2):
        for table in range(table_count):
            if (table > factor_count and (table - factor_count) & 1 == 1) == is_message_pass:
                starts[table], sizes[table] = stored_count, int(float_sizes[table])
                stored_count += sizes[table]
    starts[table_count] = stored_count
    scratch_size = max_input_count = row_index_count = block_entry_count = 0
    seconds = SECONDS_PER_STORED_ENTRY * stored_count
    for cluster in range((table_count - factor_count) >> 1):
        unary = factor_count + 2 * cluster
        cluster_size, input_size = sizes[unary] * sizes[unary + 1], 0
        seconds += SECONDS_PER_CLUSTER_ENTRY * cluster_size
        for table in inputs[input_offsets[cluster] : input_offsets[cluster + 1]]:
            input_size += sizes[table] if sizes[table] < cluster_size else 0
        # The bounds of `EliminationPlan.workspace_sizes`.
        input_count = input_offsets[cluster + 1] - input_offsets[cluster]
        max_row_length = max(cardinalities[scopes[offsets[unary + 2] - 1]], MAX_ROW_LENGTH)
        row_length = min(sizes[unary + 1], max_row_length) + WIDTH
        group_count = min(input_count, offsets[unary + 2] - offsets[unary + 1] + 1) + 1
        scratch_size = max(scratch_size, input_size)
        max_input_count = max(max_input_count, input_count)
        row_index_count = max(row_index_count, input_count * row_length)
        block_entry_count = max(block_entry_count, group_count * sizes[unary] * row_length)
    value_count = stored_count + scratch_size + WIDTH
    return value_count, max_input_count, row_index_count, block_entry_count, seconds
