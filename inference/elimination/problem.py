"""A model prepared for elimination, with the time and memory limits of its solution."""

import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.model import FactorModel
from semx.factors.validation import compute_table_sizes
from semx.inference.budget import Budget
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.memory import get_default_memory_limit
from semx.inference.elimination.ordering.min_fill import compute_min_fill_order
from semx.inference.elimination.ordering.search import search_elimination_order
from semx.inference.elimination.plan import MAX_BITS, EliminationPlan
from semx.inference.elimination.reduction import Reduction
from semx.inference.options import Options

# The maximum predicted time of annealing when there is no time limit.
DEFAULT_SEARCH_SECONDS = 2.0
# The fraction of a time limit after which annealing stops.
SEARCH_TIME_FRACTION = 0.35
# Above this count, annealing is too slow to rescue a min-fill order that exceeds the memory limit.
MAX_ANNEALED_FACTOR_COUNT = 20_000
# Reducing the model and allocating the ordering's arrays, per variable and per factor.
REDUCTION_SECONDS_PER_NODE = 2e-7
# Arc consistency, per table entry of a model that has hard zeros.
REDUCTION_SECONDS_PER_ENTRY = 1e-8


@dataclass(frozen=True, eq=False)
class EliminationProblem:
    """A reduced model, an elimination order, and the limits of a solution.

    Attributes
    ----------
    ordered_count : int
        The number of variables that min-fill ordered. The others follow by degree, because their
        clusters are too large or time ran out.
    plan : EliminationPlan or None
        The junction tree of ``order``, if min-fill ordered every variable.
    deferred_count : int
        The number of variables that are constrained to the end of ``order``.
    """

    reduction: Reduction
    order: Ints
    ordered_count: int
    plan: EliminationPlan | None
    memory_limit: float
    budget: Budget
    search_budget: Budget
    options: Options
    deferred_count: int = 0

    @classmethod
    def from_model(
        cls,
        model: FactorModel,
        options: Options,
        ordering_fraction: float = 1.0,
        deferred_variables: Ints | None = None,
    ) -> EliminationProblem:
        """Start the clock, reduce `model`, and search for an order. May raise `TimeLimitError`.

        The order ends with the free variables among the model's `deferred_variables`.
        """
        budget = Budget.from_time_limit(options.time_limit)
        if options.time_limit is not None and not budget.can_start(
            predict_reduction_seconds(model)
        ):
            raise TimeLimitError
        reduction = Reduction.from_model(model)
        return cls.from_reduction(
            reduction, options, budget, ordering_fraction, deferred_variables
        ).improve_order()

    @classmethod
    def from_reduction(
        cls,
        reduction: Reduction,
        options: Options,
        budget: Budget,
        ordering_fraction: float,
        deferred_variables: Ints | None = None,
    ) -> EliminationProblem:
        """Order by min-fill, within `ordering_fraction` of the time limit."""
        graph, memory_limit = reduction.graph, get_memory_limit(options)
        search_budget = budget.scale_time_limit(SEARCH_TIME_FRACTION)
        deadline = budget.scale_time_limit(ordering_fraction).deadline
        max_message_bits = math.inf
        if len(reduction.factors) > MAX_ANNEALED_FACTOR_COUNT:
            max_message_bits = math.log2(max(memory_limit, get_default_memory_limit()) / 8)
        deferred_mask = np.zeros(reduction.model.n_variables, bool)
        if deferred_variables is not None:
            deferred_mask[deferred_variables] = True
        deferred_mask = deferred_mask[reduction.free_variables]
        order, ordered_count = compute_min_fill_order(
            graph, deadline, max_message_bits, deferred_mask
        )
        plan = None
        if ordered_count == len(order):
            with contextlib.suppress(TimeLimitError):
                plan = EliminationPlan.from_order(graph, order, MAX_BITS, budget.deadline)
        return cls(
            reduction,
            order,
            ordered_count,
            plan,
            memory_limit,
            budget,
            search_budget,
            options,
            int(np.count_nonzero(deferred_mask)),
        )

    def improve_order(self, run_count: float = 1) -> EliminationProblem:
        """Return the problem with the best order that annealing finds for `run_count` runs."""
        if self.plan is None:
            return self
        plan = search_elimination_order(
            self.reduction.graph,
            self.plan,
            self.search_budget.get_seconds(DEFAULT_SEARCH_SECONDS),
            self.memory_limit,
            self.options.seed,
            self.search_budget.deadline,
            self.deferred_count,
            run_count,
        )
        return self if plan is self.plan else replace(self, order=plan.order, plan=plan)

    def scale_time_limit(self, fraction: float) -> EliminationProblem:
        """Return the problem with `fraction` of the remaining time limit."""
        budget = self.budget.scale_time_limit(fraction)
        return self if budget is self.budget else replace(self, budget=budget)

    def get_exact_plan(self, max_seconds: float = math.inf) -> EliminationPlan | None:
        """Return ``plan`` if it is exact, and fits the memory limit and `max_seconds`."""
        plan = self.plan
        if plan is None or not plan.is_exact:
            return None
        return plan if plan.memory <= self.memory_limit and plan.seconds <= max_seconds else None

    @property
    def model(self) -> FactorModel:
        """The model before reduction."""
        return self.reduction.model


def get_memory_limit(options: Options) -> float:
    """Return ``options.memory_limit`` or its default, in bytes."""
    return get_default_memory_limit() if options.memory_limit is None else options.memory_limit


def count_table_entries(model: FactorModel) -> float:
    """Return the total size of the factors' tables, counting a shared table once per factor."""
    sizes = compute_table_sizes(model.cardinalities, model.scope_offsets, model.scope_variables)
    return float(sizes.sum())


def predict_reduction_seconds(model: FactorModel) -> float:
    """Return the predicted time of `Reduction.from_model`, which cannot be interrupted."""
    seconds = REDUCTION_SECONDS_PER_NODE * (model.n_variables + model.n_factors)
    if model.log_tables.min(initial=0) == -np.inf:
        seconds += REDUCTION_SECONDS_PER_ENTRY * count_table_entries(model)
    return seconds
