"""The numerical passes over an elimination plan, shared by exact and join-graph inference."""

import contextlib
import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.errors import ImpossibleEvidenceError
from semx.factors.table_entries import compute_entry_offsets
from semx.inference.budget import Budget
from semx.inference.elimination.contraction import (
    MAX_DYNAMIC_RANGE,
    Tables,
    Workspace,
    continue_pass,
)
from semx.inference.elimination.decoding import decode_states
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.memory import reserve_memory
from semx.inference.elimination.plan import (
    SECONDS_PER_FACTOR_ENTRY,
    SECONDS_PER_TABLE,
    Clusters,
    EliminationPlan,
)
from semx.inference.elimination.reduction import Reduction
from semx.inference.elimination.rows import DISTRIBUTE, MAX, MIN_LOG_SHIFT, SUM
from semx.inference.runtime.simd import WIDTH
from semx.inference.runtime.threads import Deadline

# Entries between deadline checks: tens of milliseconds.
DEADLINE_CHECK_ENTRIES = 2**24


@contextlib.contextmanager
def open_bucket_tree(
    reduction: Reduction, plan: EliminationPlan, budget: Budget
) -> Generator[BucketTree]:
    """Reserve the memory of `plan` and fill its tables. Raises `TimeLimitError` if too slow."""
    with reserve_memory(plan.memory, budget.deadline):
        factor_seconds = SECONDS_PER_FACTOR_ENTRY * plan.sizes[: plan.n_factors].sum()
        if not budget.can_start(factor_seconds + SECONDS_PER_TABLE * len(plan.sizes)):
            raise TimeLimitError
        yield BucketTree(reduction, plan)


class BucketTree:
    """Exact inference in the relaxed model, in which each cluster has a copy of its variable.

    Attributes
    ----------
    unaries : float64 array
        The clusters' concatenated log unaries: the model's for a variable's first copy, else 0.
    tables : Tables
        The entries of the plan's tables, as the last pass left them.
    """

    def __init__(self, reduction: Reduction, plan: EliminationPlan) -> None:
        self._reduction, self._plan, model = reduction, plan, reduction.model
        sizes, factor_count = plan.sizes.astype(np.int64), plan.n_factors
        # Messages come last and in order, since the kernel writes past the end of each message.
        tables = np.arange(len(sizes))
        self._input_tables = np.concatenate([tables[:factor_count], tables[plan.unaries]])
        layout = np.concatenate([self._input_tables, tables[plan.messages]])
        starts = compute_offsets(sizes[layout])
        starts[layout] = starts[:-1].copy()
        self._factors, self._entries = reduction.gather_log_tables(plan.axes)
        values = np.zeros(starts[-1] + int(plan.scratch_size) + WIDTH)
        self.tables = Tables(values, starts, sizes, np.zeros((len(sizes), 2)))
        self._needs_logs = False
        self._workspace = Workspace.from_plan(plan)
        self._roots = starts[plan.messages][sizes[plan.messages] == 1]
        offsets = compute_offsets(sizes[plan.unaries])
        self._unary_slice = slice(len(self._factors), len(self._factors) + offsets[-1])
        first_copies = offsets[np.searchsorted(plan.variables, np.arange(len(plan.order)))]
        self._first_copy_indices = expand_ranges(first_copies, plan.clusters.cardinalities)
        self.unaries = np.zeros(offsets[-1])
        self.unaries[self._first_copy_indices] = model.log_unary[
            reduction.get_state_indices(plan.order)
        ]

    def compute_log_z(self, unaries: Floats, deadline: Deadline) -> tuple[float, Floats]:
        """Return log Z, and each cluster's marginal of its variable, laid out as `unaries`."""
        log_z = None if self._needs_logs else self._run_linear_pass(unaries, deadline)
        if log_z is None:
            log_z = self.compute_log_sum(unaries, deadline)
        return log_z, self.distribute_marginals(deadline)

    def compute_log_sum(
        self, unaries: Floats, deadline: Deadline, scales: Floats | None = None
    ) -> float:
        """Return log Z from an upward pass that leaves logarithms in `tables`.

        `scales` has a positive multiplier for each log table, laid out as ``plan.sizes``. A message
        is multiplied once it is complete, which gives the power sums of weighted mini-buckets.
        """
        self._needs_logs = True
        return self._run_log_pass(unaries, deadline, len(self._plan.variables), scales)

    def distribute_marginals(self, deadline: Deadline) -> Floats:
        """Return the cluster marginals, from the downward pass that follows a sum-product pass."""
        self.tables.values[self._roots] = 1
        self._run_pass(DISTRIBUTE, self._needs_logs, deadline)
        return self.tables.values[self._unary_slice].copy()

    def expand_marginals(self, cluster_marginals: Floats) -> Floats:
        """Return the model's flat marginals, from the `cluster_marginals` of `compute_log_z`."""
        return self._reduction.expand_marginals(
            self._plan.order, cluster_marginals[self._first_copy_indices]
        )

    def get_factor_beliefs(self) -> FactorBeliefs:
        """Return the factors' marginals from the last `compute_log_z`."""
        size, starts = len(self._factors), self.tables.starts[: self._plan.n_factors]
        probabilities = self.tables.values[:size].copy()
        return FactorBeliefs(self._reduction, np.append(starts, size), self._entries, probabilities)

    def compute_max_log_value(
        self, unaries: Floats, deadline: Deadline, summed_count: int = 0
    ) -> float:
        """Return the maximum log value, with the first `summed_count` clusters summed out."""
        return self._run_log_pass(unaries, deadline, summed_count)

    def decode_clusters(self, tie_copies: bool) -> Ints:
        """Return each cluster's best state after `compute_max_log_value`. See `decode_states`."""
        clusters = self._plan.clusters
        states = np.zeros_like(clusters.cardinalities)
        scores = np.empty(clusters.cardinalities.max(initial=0))
        entries = np.zeros_like(self.tables.sizes)
        return decode_states(clusters, self.tables, tie_copies, states, entries, scores)

    def decode_assignment(self) -> Ints:
        """Return a state for each variable of the model, after `compute_max_log_value`."""
        variables = self._plan.order[self._plan.variables]
        return self._reduction.expand_assignment(variables, self.decode_clusters(tie_copies=True))

    def _run_linear_pass(self, unaries: Floats, deadline: Deadline) -> float | None:
        """Return log Z from an upward pass in the linear domain, or None if it could underflow."""
        log_values, plan = np.concatenate([self._factors, unaries]), self._plan
        values, starts, sizes, value_ranges = self.tables
        table_starts = starts[self._input_tables]
        maxima = np.maximum.reduceat(log_values, table_starts)
        minima = np.minimum.reduceat(
            np.where(log_values > -np.inf, log_values, np.inf), table_starts
        )
        if (maxima - minima).max(initial=0) > 2 * math.log(MAX_DYNAMIC_RANGE):
            return None
        centers = (maxima + minima) / 2
        np.exp(
            log_values - np.repeat(centers, sizes[self._input_tables]),
            out=values[: len(log_values)],
        )
        value_ranges[self._input_tables, 1] = np.exp(maxima - centers)
        value_ranges[plan.messages] = (np.inf, 0)
        if not (self._run_pass(SUM, False, deadline) and value_ranges[:, 1].all()):
            return None
        log_scale = centers.sum() + np.log(value_ranges[plan.messages, 0]).sum()
        return float(log_scale) + self._reduction.log_constant

    def _run_log_pass(
        self, unaries: Floats, deadline: Deadline, summed_count: int, scales: Floats | None = None
    ) -> float:
        """Sum in the first `summed_count` clusters, and maximize in the others."""
        values, _, sizes, value_ranges = self.tables
        values[: len(self._factors)], values[self._unary_slice] = self._factors, unaries
        value_ranges[:, 0] = 0 if scales is None else scales
        if scales is not None:
            input_tables = self._input_tables
            values[: self._unary_slice.stop] *= scales[input_tables].repeat(sizes[input_tables])
        run_log_pass(self._plan.clusters, self.tables, self._workspace, deadline, summed_count)
        log_total = float(values[self._roots].sum()) + self._reduction.log_constant
        if log_total <= MIN_LOG_SHIFT:
            raise ImpossibleEvidenceError("the model and its evidence leave no possible assignment")
        return log_total

    def _run_pass(self, mode: int, use_logs: bool, deadline: Deadline) -> bool:
        return run_pass(self._plan.clusters, self.tables, self._workspace, mode, use_logs, deadline)


def run_pass(
    clusters: Clusters,
    tables: Tables,
    workspace: Workspace,
    mode: int,
    use_logs: bool,
    deadline: Deadline,
    first_cluster: int = 0,
) -> bool:
    """Run `continue_pass` to its end, and return its result. May raise `TimeLimitError`."""
    cursor = np.zeros(2, np.int64)
    cursor[0] = first_cluster
    while continue_pass(
        clusters, tables, workspace, mode, use_logs, cursor, DEADLINE_CHECK_ENTRIES
    ):
        if cursor[0] == len(clusters.input_offsets) - 1:
            return True
        if deadline.expired():
            raise TimeLimitError
    return False


def run_log_pass(
    clusters: Clusters, tables: Tables, workspace: Workspace, deadline: Deadline, summed_count: int
) -> None:
    """Run an upward pass that sums in the first `summed_count` clusters, and then maximizes."""
    if summed_count > 0:
        summed = clusters._replace(input_offsets=clusters.input_offsets[: summed_count + 1])
        run_pass(summed, tables, workspace, SUM, True, deadline)
    if summed_count < len(clusters.input_offsets) - 1:
        run_pass(clusters, tables, workspace, MAX, True, deadline, summed_count)


@dataclass(frozen=True, eq=False)
class FactorBeliefs:
    """Expands the probabilities of a reduced factor to the shape of the model's table."""

    reduction: Reduction
    offsets: Ints
    entries: Ints
    probabilities: Floats

    def __call__(self, factor: int) -> Floats:
        model, factors = self.reduction.model, self.reduction.factors
        factor = range(model.n_factors)[factor]
        index = np.searchsorted(factors, factor)
        if index == len(factors) or factors[index] != factor:
            return self.reduction.get_constant_factor_belief(factor)
        belief = np.zeros(model.cardinalities[model.scope(factor)])
        entry_slice = slice(self.offsets[index], self.offsets[index + 1])
        belief.flat[self.entries[entry_slice]] = self.probabilities[entry_slice]
        return belief

    def compute_all(self) -> Floats:
        """Return the concatenated beliefs of all factors."""
        reduction = self.reduction
        offsets = compute_entry_offsets(reduction.model)
        beliefs = np.zeros(offsets[-1])
        beliefs[np.delete(offsets[:-1] + reduction.base_entries, reduction.factors)] = 1
        starts = offsets[reduction.factors].repeat(np.diff(self.offsets))
        beliefs[starts + self.entries] = self.probabilities
        return beliefs
