"""Runs a `QueryPlan`: slices the factors at the evidence, and eliminates the variables."""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.elimination.bucket_tree import run_log_pass, run_pass
from semx.inference.elimination.contraction import STRIDES, Tables, Workspace
from semx.inference.elimination.decoding import decode_states
from semx.inference.elimination.plan import MAX_BITS, Clusters
from semx.inference.elimination.rows import DISTRIBUTE, MIN_LOG_SHIFT, SUM
from semx.inference.queries.network import Network, locate_slice
from semx.inference.queries.planning import NO_RANK, QueryPlan
from semx.inference.queries.pruning import Query, make_impossible_error
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.simd import WIDTH
from semx.inference.runtime.threads import Deadline

# A table with a smaller scale needs the log domain, since the scale's reciprocal could overflow.
MIN_LINEAR_SCALE = 1e-300


class PlanMarginals(NamedTuple):
    """The marginals of a plan's variables, concatenated in elimination order."""

    ranks: Ints
    offsets: list[int]
    flat: Floats

    def select(self, variables: Ints) -> list[Floats]:
        """Return a copy of the marginal of each of the network's unobserved `variables`."""
        offsets, flat = self.offsets, self.flat
        return [
            np.ones(1) if rank == NO_RANK else flat[offsets[rank] : offsets[rank + 1]].copy()
            for rank in self.ranks[variables].tolist()
        ]


def compute_joint(
    query: Query, plan: QueryPlan, deadline: Deadline, maximizes: bool = False
) -> Floats:
    """Return the flat, normalized table of a `JOINT` plan. `maximizes` replaces sums by maxima."""
    workspace = _allocate_workspace(plan)
    tables = None if maximizes else _run_linear_pass(query, plan, workspace, deadline)
    if tables is None:
        summed_count = 0 if maximizes else plan.collector + 1
        joint = _get_last_message(_run_log_pass(query, plan, workspace, deadline, summed_count))
        joint -= joint.max()
        np.exp(joint, out=joint)
    else:
        joint = _get_last_message(tables)
    if 2 * len(joint) < plan.value_count:
        return joint / np.add.reduce(joint)
    # The joint is most of the buffer, so it is not worth a copy.
    joint *= 1 / np.add.reduce(joint)
    return joint


def compute_marginals(query: Query, plan: QueryPlan, deadline: Deadline) -> PlanMarginals:
    """Return the marginals from an upward and a downward pass over a `MARGINALS` plan."""
    workspace, factor_count = _allocate_workspace(plan), len(query.factors)
    tables = _run_linear_pass(query, plan, workspace, deadline)
    use_logs = tables is None
    if tables is None:
        tables = _run_log_pass(query, plan, workspace, deadline, plan.collector + 1)
    tables.values[_find_roots(plan, factor_count)] = 1
    run_pass(plan.clusters, tables, workspace, DISTRIBUTE, use_logs, deadline)
    # The collector's unary is the last, so its start is the end of the others.
    starts = plan.starts[factor_count:-1:2]
    flat = tables.values[starts[0] : starts[-1]].copy()
    return PlanMarginals(plan.ranks, (starts - starts[0]).tolist(), flat)


def find_best_states(query: Query, plan: QueryPlan, deadline: Deadline) -> Ints:
    """Return the most probable joint state of the queried variables, from a `MAP` plan."""
    tables = _run_log_pass(query, plan, _allocate_workspace(plan), deadline, plan.collector)
    cardinalities = plan.clusters.cardinalities
    # The additional state, 0, is at the index NO_RANK.
    states, scores = np.zeros(len(cardinalities) + 1, np.int64), np.empty(cardinalities.max())
    decode_states(plan.clusters, tables, True, states, np.zeros(len(plan.sizes), np.int64), scores)
    return states[plan.ranks[query.variables]]


def run_leading_clusters(query: Query, plan: QueryPlan, cluster_count: int) -> Tables | None:
    """Run `_run_linear_pass` on the first `cluster_count` clusters. Others get no memory."""
    table_count = len(query.factors) + 2 * cluster_count
    leading_plan = plan._replace(
        clusters=plan.clusters._replace(
            input_offsets=plan.clusters.input_offsets[: cluster_count + 1]
        ),
        sizes=plan.sizes[:table_count],
        value_count=int(plan.starts[table_count + 1]) + WIDTH,
    )
    return _run_linear_pass(query, leading_plan, _allocate_workspace(plan), Deadline(None))


def _allocate_workspace(plan: QueryPlan) -> Workspace:
    max_scope_size = min(len(plan.clusters.cardinalities), MAX_BITS)
    return Workspace(
        np.empty((plan.max_input_count, STRIDES + max_scope_size), np.int64),
        np.empty(plan.row_index_count, np.int64),
        np.empty(MAX_BITS, np.int64),
        np.empty(plan.block_entry_count),
        np.empty(plan.block_entry_count),
    )


def _get_last_message(tables: Tables) -> Floats:
    return tables.values[tables.starts[-2] : tables.starts[-1]]


def _find_roots(plan: QueryPlan, factor_count: int) -> Ints:
    """Return the offsets of the messages that have no variables."""
    return plan.starts[factor_count + 1 : -1 : 2][plan.sizes[factor_count + 1 :: 2] == 1]


def _run_linear_pass(
    query: Query, plan: QueryPlan, workspace: Workspace, deadline: Deadline
) -> Tables | None:
    """Return the tables after a sum-product pass, or None if it underflows or all are zero."""
    tables = _load_tables(query, plan, is_scaled=True)
    is_complete = run_pass(plan.clusters, tables, workspace, SUM, False, deadline)
    return tables if is_complete and _are_nonzero(tables.value_ranges) else None


def _are_nonzero(value_ranges: Floats) -> bool:
    return np.count_nonzero(value_ranges[:, 1]) == len(value_ranges)


def _run_log_pass(
    query: Query, plan: QueryPlan, workspace: Workspace, deadline: Deadline, summed_count: int
) -> Tables:
    tables, factor_count = _load_tables(query, plan, is_scaled=False), len(query.factors)
    inputs = tables.values[: plan.starts[factor_count + 1]]
    with np.errstate(divide="ignore"):
        np.log(inputs, out=inputs)
    run_log_pass(plan.clusters, tables, workspace, deadline, summed_count)
    roots = tables.values[_find_roots(plan, factor_count)]
    if roots.sum() + _get_last_message(tables).max() <= MIN_LOG_SHIFT:
        raise make_impossible_error()
    return tables


def _load_tables(query: Query, plan: QueryPlan, is_scaled: bool) -> Tables:
    value_ranges = np.zeros((len(plan.sizes), 2))
    tables = Tables(np.zeros(plan.value_count), plan.starts, plan.sizes, value_ranges)
    _slice_factors(
        query.observations.network,
        query.observations.states,
        query.factors,
        plan.ranks,
        plan.clusters,
        tables,
        np.zeros((2, len(plan.clusters.cardinalities)), np.int64),
        is_scaled,
    )
    return tables


@nonallocating_kernel
def _slice_factors(
    network: Network,
    states: Ints,
    factors: Ints,
    ranks: Ints,
    clusters: Clusters,
    tables: Tables,
    counters: Ints,
    is_scaled: bool,
) -> None:
    """Copy the entries that agree with `states` into `tables`, and set the unaries to 1.

    With `is_scaled`, prepares the linear domain: see `Tables`. `counters` is zero-filled scratch
    space for a stride and a digit per rank.
    """
    cardinalities, offsets, scopes, _, _ = clusters
    values, starts, sizes, value_ranges = tables
    strides, digits = counters[0], counters[1]
    for table in range(len(factors)):
        source = locate_slice(network, states, factors[table], ranks, strides)
        last_slot, min_positive, max_value = offsets[table + 1] - 1, np.inf, 0.0
        row_length, step = cardinalities[scopes[last_slot]], strides[scopes[last_slot]]
        target = start = starts[table]
        while target < start + sizes[table]:
            for index in range(row_length):
                value = network.values[np.uint64(source + index * step)]
                values[np.uint64(target + index)] = value
                min_positive = min(min_positive, value if value > 0 else np.inf)
                max_value = max(max_value, value)
            target += row_length
            for slot in range(last_slot - 1, offsets[table] - 1, -1):
                rank = scopes[slot]
                source += strides[rank]
                digits[rank] += 1
                if digits[rank] < cardinalities[rank]:
                    break
                source -= strides[rank] * cardinalities[rank]
                digits[rank] = 0
        sqrt_min, sqrt_max = math.sqrt(min_positive), math.sqrt(max_value)
        if is_scaled and sqrt_min * sqrt_max > MIN_LINEAR_SCALE:
            value_ranges[table, 1], scale = sqrt_max / sqrt_min, 1 / (sqrt_min * sqrt_max)
            for entry in range(start, target):
                values[np.uint64(entry)] *= scale
    for unary in range(len(factors), len(sizes), 2):
        for entry in range(starts[unary], starts[unary] + sizes[unary]):
            values[entry] = 1
        if is_scaled:
            value_ranges[unary, 1], value_ranges[unary + 1, 0] = 1, np.inf
