"""The elimination orders and the predicted costs of groups of rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.inference.elimination.ordering.min_fill import compute_min_fill_order
from semx.inference.elimination.ordering.search import search_elimination_order
from semx.inference.elimination.plan import (
    SECONDS_PER_CLUSTER_ENTRY,
    EliminationPlan,
    Hypergraph,
)
from semx.inference.elimination.problem import DEFAULT_SEARCH_SECONDS
from semx.inference.runtime.simd import WIDTH
from semx.inference.runtime.threads import Deadline
from semx.inference.tabular.buffers import BYTES_PER_ENTRY, MAX_ENTRY_COUNT
from semx.inference.tabular.groups import Patterns, Query
from semx.inference.tabular.program import (
    AXES_END,
    AXES_START,
    AXIS_VARIABLE,
    CARDINALITY,
    SIZE,
    STORED_COUNT,
    TERM_COUNT,
    Mask,
    Program,
    Selection,
    Structure,
)
from semx.inference.tabular.row_kernel import RowRanges

# Both passes on one block of rows, for each column of `Program.counts`, on one AMD EPYC core.
SECONDS_PER_COUNT = np.array([3e-9, 1.2e-8, 4e-9])
SECONDS_PER_NODE = 6e-8
# Selecting and planning one group: for each scope item of the model, and each free variable.
PLANNING_SECONDS_PER_SLOT = 1e-7
PLANNING_SECONDS_PER_VARIABLE = 4e-6
# The fixed cost of solving one row with a backend, and its cost for each entry of the model.
BACKEND_SECONDS_PER_ROW = 3e-3
BACKEND_SECONDS_PER_ENTRY = 4e-8
# Annealing the order of a faster group cannot pay off.
MIN_ANNEALED_SECONDS = 0.03
# Stands in for the infinite cost of a group that is too large to plan, so that sums compare.
MAX_TERM_COUNT = 1e15


def build_hypergraph(structure: Structure, is_free: Mask, is_kept: Mask) -> Hypergraph:
    """Return the disjoint union of the groups' graphs. Variables follow ``np.nonzero(is_free)``."""
    cardinalities, offsets, variables, _ = structure
    factor_count = len(offsets) - len(cardinalities) - 2
    slot_factors = np.arange(factor_count).repeat(compute_sizes(offsets[: factor_count + 1]))
    variables = variables[: len(slot_factors)]
    groups, slots = np.nonzero(is_free[:, variables] & is_kept[:, slot_factors])
    arities = np.bincount(groups * factor_count + slot_factors[slots])
    union_indices = np.cumsum(is_free).reshape(is_free.shape) - 1
    return Hypergraph(
        cardinalities[np.nonzero(is_free)[1]],
        compute_offsets(arities[arities > 0]),
        union_indices[groups, variables[slots]],
    )


@dataclass(frozen=True, eq=False)
class Chunk:
    """Groups that are planned together. ``orders`` indexes the variables of `build_hypergraph`."""

    query: Query
    selection: Selection
    ranges: RowRanges
    orders: Ints
    memory_limit: float

    @classmethod
    def from_patterns(
        cls, query: Query, patterns: Patterns, parts: Mask, memory_limit: float
    ) -> Chunk:
        """Select the groups of `patterns`, and order their variables by min-fill."""
        selection, ranges = query.select_groups(patterns, parts)
        graph = build_hypergraph(query.structure, selection.is_free, selection.is_kept)
        order, _ = compute_min_fill_order(graph, Deadline(None))
        order = order[np.argsort(np.nonzero(selection.is_free)[0][order], kind="stable")]
        return cls(query, selection, ranges, order, memory_limit)

    def improve_orders(self, run_count: float, seed: int, deadline: Deadline) -> Chunk:
        """Anneal the orders of the groups whose `run_count` runs are slow."""
        is_free, is_kept = self.selection.is_free, self.selection.is_kept
        is_slow = run_count * self.seconds > MIN_ANNEALED_SECONDS
        is_slow &= ~self.needs_backend | (self._row_counts > 1)  # The backend anneals its own.
        slow_groups = np.flatnonzero(is_slow & np.isfinite(self.program.counts[:, TERM_COUNT]))
        orders, offsets = self.orders.copy(), compute_offsets(is_free.sum(axis=1))
        for group in slow_groups.tolist():
            graph = build_hypergraph(self.query.structure, is_free[[group]], is_kept[[group]])
            order = orders[offsets[group] : offsets[group + 1]]
            plan = EliminationPlan.from_order(graph, order - offsets[group])
            plan_count = run_count * self.seconds[group] / plan.seconds
            plan = search_elimination_order(
                graph,
                plan,
                DEFAULT_SEARCH_SECONDS,
                self.memory_limit,
                seed,
                deadline,
                run_count=plan_count,
            )
            order[:] = plan.order + offsets[group]
        if np.array_equal(orders, self.orders):
            return self
        return Chunk(self.query, self.selection, self.ranges, orders, self.memory_limit)

    @cached_property
    def program(self) -> Program:
        """The groups' product trees."""
        variables = np.nonzero(self.selection.is_free)[1][self.orders]
        return Program.from_orders(self.query.structure, self.selection, variables)

    @cached_property
    def needs_backend(self) -> Mask:
        """The groups to solve one row at a time, because that is faster or needs less memory."""
        max_entry_count = min(MAX_ENTRY_COUNT, self.memory_limit / BYTES_PER_ENTRY)
        is_too_large = self.program.counts[:, STORED_COUNT] > max_entry_count
        return is_too_large | (self._backend_seconds < self._kernel_seconds)

    @cached_property
    def seconds(self) -> Floats:
        """The predicted time of one run of each group."""
        return np.where(self.needs_backend, self._backend_seconds, self._kernel_seconds)

    @property
    def planning_seconds(self) -> Floats:
        """The predicted time that planning each group took."""
        slot_seconds = PLANNING_SECONDS_PER_SLOT * len(self.query.structure.variables)
        return slot_seconds + PLANNING_SECONDS_PER_VARIABLE * self.selection.is_free.sum(axis=1)

    def compute_variable_costs(self) -> Floats:
        """Return for each variable a measure of the work that observing it would save."""
        nodes = self.program.nodes[: self.program.node_offsets[-1]]
        axis_counts = nodes[:, AXES_END] - nodes[:, AXES_START]
        axes = self.program.axes[expand_ranges(nodes[:, AXES_START], axis_counts)]
        savings = nodes[:, SIZE].repeat(axis_counts) * np.log(axes[:, CARDINALITY])
        return np.bincount(axes[:, AXIS_VARIABLE], savings, self.query.model.n_variables)

    @property
    def byte_count(self) -> int:
        """The size of the chunk's arrays."""
        return sum(array.nbytes for array in (*self.program, *self.selection, *self.ranges))

    @cached_property
    def _row_counts(self) -> Ints:
        return self.ranges.stops - self.ranges.starts

    @cached_property
    def _kernel_seconds(self) -> Floats:
        node_seconds = SECONDS_PER_NODE * compute_sizes(self.program.node_offsets)
        block_seconds = self.program.counts @ SECONDS_PER_COUNT + node_seconds
        return np.ceil(self._row_counts / WIDTH) * block_seconds

    @cached_property
    def _backend_seconds(self) -> Floats:
        term_counts = np.minimum(self.program.counts[:, TERM_COUNT], MAX_TERM_COUNT)
        entry_seconds = BACKEND_SECONDS_PER_ENTRY * len(self.query.model.log_tables)
        fixed_seconds = BACKEND_SECONDS_PER_ROW + entry_seconds
        return self._row_counts * (fixed_seconds + 2 * SECONDS_PER_CLUSTER_ENTRY * term_counts)
