"""The structure and predicted costs of a model, from which `auto` selects its solvers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.elimination import join_graph
from semx.inference.elimination.components import Submodel, label_components
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.memory import get_default_memory_limit
from semx.inference.elimination.ordering.min_fill import compute_min_fill_order
from semx.inference.elimination.plan import (
    FACTOR_COPY_COUNT,
    SECONDS_PER_FACTOR_ENTRY,
    SECONDS_PER_TABLE,
    EliminationPlan,
    Hypergraph,
)
from semx.inference.elimination.problem import (
    EliminationProblem,
    count_table_entries,
    get_memory_limit,
    predict_reduction_seconds,
)
from semx.inference.elimination.reduction import Reduction
from semx.inference.options import Options
from semx.inference.results import Beliefs, MapResult

# Without a time limit, exact inference runs if it is predicted to take at most this long.
DEFAULT_EXACT_SECONDS = 10.0
# Added to that time for each variable and factor, since any method is slow on a huge model.
EXACT_SECONDS_PER_NODE = 1e-5
# An exact pass is abandoned when only this fraction of the time remains for an approximation.
FALLBACK_TIME_FRACTION = 0.1
# Min-fill and planning on a graph of small treewidth, per variable and per factor.
ORDERING_SECONDS_PER_NODE = 1.5e-6
# The hash set and adjacency lists of min-fill, per variable and per factor.
ORDERING_BYTES_PER_NODE = 500
# The peak with the plan and annealing, which an explicit ``memory_limit`` must allow.
PEAK_ORDERING_BYTES_PER_NODE = 1600
# The ordering and the messages may use this many bytes under any memory limit, as sampling may.
MIN_WORKING_BYTES = 2**20
# Leaves enough of a time limit for the exact pass, or for an approximation.
ORDERING_TIME_FRACTION = 0.5
# A forest with more variables and factors goes to message passing, which skips the ordering.
LARGE_FOREST_NODE_COUNT = 200_000
# So does a forest with more table entries, because message passing does not copy shared tables.
LARGE_FOREST_ENTRY_COUNT = 10_000_000
# The fraction and the maximum number of the variables that `has_intractable_prefix` orders.
PREFIX_FRACTION = 0.125
MAX_PREFIX_LENGTH = 50_000
# An ordering that takes less than this fraction of the time is not worth that test.
FUTILE_TIME_FRACTION = 0.02
# A join graph beats plain messages only if its clusters are this multiple of the largest factor.
MIN_CLUSTER_GROWTH = 8
# The components of lowest cost are solved together, up to this fraction of the time and memory.
LOW_COST_FRACTION = 0.5
# The time that a group of low-cost components may use, which allows for errors in the prediction.
LOW_COST_TIME_FRACTION = 0.8
# More components than this are solved in batches, which bounds the Python overhead.
MAX_GROUP_COUNT = 16


@dataclass(eq=False)
class ModelAnalysis:
    """A model with its limits. Each property is computed on first use, within `budget`.

    ``split_depth`` is the number of times that the model may still be split into submodels. The
    first split may lack a plan, so a second one refines the group of low-cost components.
    """

    model: FactorModel
    options: Options
    budget: Budget
    split_depth: int = 2

    @classmethod
    def from_options(cls, model: FactorModel, options: Options) -> ModelAnalysis:
        """Start the clock of ``options.time_limit``."""
        return cls(model, options, Budget.from_time_limit(options.time_limit))

    @property
    def node_count(self) -> int:
        """The number of variables and factors."""
        return self.model.n_variables + self.model.n_factors

    @cached_property
    def entry_count(self) -> float:
        """The total size of the factors' tables."""
        return count_table_entries(self.model)

    @property
    def working_memory_limit(self) -> float:
        """The limit in bytes on arrays other than elimination tables. By default there is none."""
        memory_limit = self.options.memory_limit
        return math.inf if memory_limit is None else max(memory_limit, MIN_WORKING_BYTES)

    def get_remaining_memory(self, used_bytes: float) -> int | None:
        """Return the ``memory_limit`` of a solver that runs while `used_bytes` are allocated."""
        if (memory_limit := self.options.memory_limit) is None:
            return None
        return int(max(memory_limit - used_bytes, min(memory_limit, MIN_WORKING_BYTES)))

    def reserve_memory(self, byte_count: float) -> None:
        """Lower the memory limit of the solvers that run from now on by `byte_count`."""
        if (memory_limit := self.get_remaining_memory(byte_count)) is None:
            return
        self.options = dataclasses.replace(self.options, memory_limit=memory_limit)
        if problem := vars(self).get("problem"):  # Reading the property would start annealing.
            self.problem = dataclasses.replace(
                problem, options=self.options, memory_limit=memory_limit
            )

    def is_large_forest(self) -> bool:
        """Return whether message passing is exact on the model, and faster than elimination."""
        model, slot_count = self.model, len(self.model.scope_variables)
        if slot_count >= self.node_count:
            return False
        if (
            self.node_count < LARGE_FOREST_NODE_COUNT
            and self.entry_count < LARGE_FOREST_ENTRY_COUNT
        ):
            return False
        graph = Hypergraph(model.cardinalities, model.scope_offsets, model.scope_variables)
        tree_count = label_components(graph)[0] + np.count_nonzero(model.arities == 0)
        return bool(slot_count == self.node_count - tree_count)

    def has_intractable_prefix(self) -> bool:
        """Return whether min-fill already exceeds the memory limit on the first variables.

        On an image grid, this rules out exact inference at a small fraction of an ordering's cost.
        """
        model = self.model
        variable_count = min(int(PREFIX_FRACTION * model.n_variables), MAX_PREFIX_LENGTH)
        offsets = model.state_offsets[: variable_count + 1]
        is_possible = model.log_unary[: offsets[-1]] > -np.inf
        state_counts = np.add.reduceat(is_possible, offsets[:-1], dtype=np.int64)
        is_free = np.zeros(model.n_variables, bool)
        is_free[:variable_count] = state_counts > 1
        slots = np.flatnonzero(is_free[model.scope_variables])
        factors = model.scope_offsets.searchsorted(slots, side="right")
        scope_offsets = np.append(np.flatnonzero(np.diff(factors, prepend=-1)), len(slots))
        graph = Hypergraph(state_counts, scope_offsets, model.scope_variables[slots])
        max_bits = math.log2(max(get_memory_limit(self.options), 8) / 8)
        return compute_min_fill_order(graph, self.budget.deadline, max_bits)[1] < variable_count

    def skip_futile_ordering(self) -> None:
        """Set `min_fill_problem` to None if it is slow to compute, and cannot fit the memory."""
        seconds = ORDERING_SECONDS_PER_NODE * self.node_count
        if (
            seconds > FUTILE_TIME_FRACTION * self.get_exact_seconds()
            and self.has_intractable_prefix()
        ):
            self.min_fill_problem = None

    def get_exact_seconds(self) -> float:
        """Return the maximum predicted time for which exact inference is selected."""
        seconds = DEFAULT_EXACT_SECONDS + EXACT_SECONDS_PER_NODE * self.node_count
        return self.budget.get_seconds(seconds)

    @cached_property
    def reduction(self) -> Reduction | None:
        """The model without unsupported states, or None if that takes too long to compute."""
        max_seconds = ORDERING_TIME_FRACTION * self.get_exact_seconds()
        if predict_reduction_seconds(self.model) > max_seconds:
            return None
        return Reduction.from_model(self.model)

    @cached_property
    def min_fill_problem(self) -> EliminationProblem | None:
        """The reduced model with a min-fill order, or None if that exceeds the limits."""
        if (reduction := self.reduction) is None:
            return None
        node_count = len(reduction.free_variables) + len(reduction.factors)
        max_seconds = ORDERING_TIME_FRACTION * self.get_exact_seconds()
        max_bytes = max(get_memory_limit(self.options), get_default_memory_limit())
        if node_count > min(
            max_seconds / ORDERING_SECONDS_PER_NODE,
            max_bytes / ORDERING_BYTES_PER_NODE,
            self.working_memory_limit / PEAK_ORDERING_BYTES_PER_NODE,
        ):
            return None
        return EliminationProblem.from_reduction(
            reduction, self.options, self.budget, ORDERING_TIME_FRACTION
        )

    @cached_property
    def problem(self) -> EliminationProblem | None:
        """`min_fill_problem` after annealing."""
        return self.min_fill_problem and self.min_fill_problem.improve_order()

    def solve_exactly[Result](self, solve: Callable[[EliminationProblem], Result]) -> Result | None:
        """Return ``solve(problem)``, or None if that exceeds the memory or time available."""
        problem = self.problem
        if problem and problem.get_exact_plan(self.get_exact_seconds()):
            with contextlib.suppress(TimeLimitError):
                return solve(problem.scale_time_limit(1 - FALLBACK_TIME_FRACTION))
        return None

    def plan_join_graph(
        self, time_fraction: float = 1.0
    ) -> tuple[EliminationProblem, EliminationPlan] | None:
        """Plan a join graph for `time_fraction` of the time, unless plain messages are as good."""
        if self.problem is None:
            return None
        problem = self.problem.scale_time_limit(time_fraction)
        table_count = 2 * len(problem.order) + len(problem.reduction.factors)
        min_seconds = join_graph.PLANNED_ITERATIONS * SECONDS_PER_TABLE * table_count
        if min_seconds > problem.budget.get_seconds(join_graph.DEFAULT_SECONDS):
            return None
        try:
            plan = join_graph.plan_join_graph(problem)
        except TimeLimitError:
            return None
        min_cluster_size = MIN_CLUSTER_GROWTH * plan.sizes[: plan.n_factors].max(initial=1)
        has_large_cluster = plan.cluster_sizes.max(initial=0) >= min_cluster_size
        return (
            (problem, plan) if has_large_cluster and plan.memory <= problem.memory_limit else None
        )

    def get_options(self, time_fraction: float = 1.0, **overrides: Any) -> Options:
        """Return the options for a backend that may use `time_fraction` of the remaining time."""
        time_limit = self.budget.scale_time_limit(time_fraction).get_time_limit()
        return dataclasses.replace(self.options, **{"time_limit": time_limit, **overrides})

    def solve_components[Result](
        self, solve: Callable[[ModelAnalysis], Result], warm_start: Beliefs | MapResult | None
    ) -> tuple[Reduction, list[tuple[Submodel, Result]]] | None:
        """Apply `solve` to each group of connected components, unless one group is best.

        Low-cost components form few groups, whatever their number. The other components share the
        remaining time: half in proportion to their number of variables, and half equally, because
        a small component can need seconds to find an order and solve it exactly.
        """
        if not self.split_depth or (reduction := self.reduction) is None:
            return None
        problem = self.min_fill_problem
        if problem and problem.get_exact_plan(LOW_COST_FRACTION * self.get_exact_seconds()):
            return None
        group_indices, low_cost_group_count = self._group_components(reduction)
        variable_counts = np.bincount(group_indices)
        if np.count_nonzero(variable_counts) < 2:
            return None
        high_cost_sizes = variable_counts[low_cost_group_count:]
        weights = high_cost_sizes + high_cost_sizes.sum() / max(1, len(high_cost_sizes))
        parts = []
        for group_index in np.flatnonzero(variable_counts):
            if group_index < low_cost_group_count:
                budget = self.budget.allocate_fraction(LOW_COST_TIME_FRACTION)
                split_depth = self.split_depth - 1
            else:
                remaining_weights = weights[group_index - low_cost_group_count :]
                weight = remaining_weights[0]
                deadline = self.budget.scale_time_limit(weight / remaining_weights.sum()).deadline
                budget = Budget(deadline, self.budget.scale * weight / weights.sum())
                split_depth = 0
            submodel = Submodel.from_reduction(reduction, group_indices == group_index)
            options = self.get_options(warm_start=submodel.restrict_result(warm_start))
            analysis = ModelAnalysis(submodel.model, options, budget, split_depth)
            parts.append((submodel, solve(analysis)))
        return reduction, parts

    def _group_components(self, reduction: Reduction) -> tuple[Ints, int]:
        """Return each free variable's group index, and the number of leading low-cost groups."""
        component_count, labels = label_components(reduction.graph)
        if component_count < 2:
            return labels, 0
        seconds, byte_counts = self._predict_component_costs(reduction, labels)
        max_bytes = LOW_COST_FRACTION * get_memory_limit(self.options)
        seconds[byte_counts > max_bytes] = np.inf
        order = np.argsort(seconds, kind="stable")
        max_seconds = LOW_COST_FRACTION * self.get_exact_seconds()
        low_cost_count = np.searchsorted(seconds[order].cumsum(), max_seconds, side="right")
        low_cost_components, high_cost_components = order[:low_cost_count], order[low_cost_count:]
        group_indices = np.empty(component_count, np.int64)
        group_indices[low_cost_components] = np.minimum(
            byte_counts[low_cost_components].cumsum() // max_bytes, MAX_GROUP_COUNT
        )
        low_cost_group_count = int(group_indices[low_cost_components].max(initial=-1)) + 1
        high_cost_count = len(high_cost_components)
        batch_count = min(high_cost_count, MAX_GROUP_COUNT)
        batch_indices = np.arange(high_cost_count) * batch_count // max(1, high_cost_count)
        group_indices[high_cost_components] = low_cost_group_count + batch_indices
        return group_indices[labels], low_cost_group_count

    def _predict_component_costs(self, reduction: Reduction, labels: Ints) -> tuple[Floats, Floats]:
        """Return the seconds and bytes of each component's exact solution, or lower bounds."""
        problem, graph = self.min_fill_problem, reduction.graph
        if problem and problem.plan:
            return problem.plan.predict_component_costs(labels)
        factor_sizes = np.multiply.reduceat(
            graph.cardinalities[graph.variables], graph.offsets[:-1], dtype=float
        )
        factor_labels = labels[graph.variables[graph.offsets[:-1]]]
        node_counts = np.bincount(np.concatenate([labels, factor_labels]))
        entry_counts = np.bincount(factor_labels, factor_sizes, len(node_counts))
        seconds = ORDERING_SECONDS_PER_NODE * node_counts + SECONDS_PER_FACTOR_ENTRY * entry_counts
        if problem:
            seconds[labels[problem.order[problem.ordered_count :]]] = np.inf
        byte_counts = 8.0 * FACTOR_COPY_COUNT * entry_counts
        if PEAK_ORDERING_BYTES_PER_NODE * node_counts.sum() > self.working_memory_limit:
            byte_counts = np.maximum(byte_counts, PEAK_ORDERING_BYTES_PER_NODE * node_counts)
        return seconds, byte_counts
