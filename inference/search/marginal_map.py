"""Anytime marginal MAP: neighborhoods that sum and maximize, checked by exact summation."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

import numpy as np

from semx.factors.arrays import Ints, expand_ranges
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.elimination.analysis import ORDERING_SECONDS_PER_NODE, ModelAnalysis
from semx.inference.elimination.bucket_tree import open_bucket_tree
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.problem import (
    EliminationProblem,
    get_memory_limit,
    predict_reduction_seconds,
)
from semx.inference.elimination.reduction import Reduction
from semx.inference.results import MapResult, is_gap_closed
from semx.inference.search.anytime import AnytimeSearch
from semx.inference.search.incumbent import Incumbent, get_min_gain
from semx.inference.search.network import SearchNetwork, compute_log_value, predict_setup_seconds

# The ``method`` of a result whose log value is a lower bound on the sum.
PARTIAL_SUM_METHOD = "lns-partial-sum"
# The fraction of the time for the MAP assignment from which the search starts.
MAP_TIME_FRACTION = 0.25
# The exact sum may be predicted to take this fraction of the remaining time.
EXACT_SUM_TIME_FRACTION = 0.5
# If it does not fit, variables are fixed until a partial sum takes this fraction.
PARTIAL_SUM_TIME_FRACTION = 0.02
# The fraction of the free summed variables that is fixed first. It doubles until the sum fits.
INITIAL_CUTSET_FRACTION = 0.02
# The Python code of one summation.
SUM_OVERHEAD_SECONDS = 2e-3
# Fixed variables make arc consistency revisit the tables, which multiplies a reduction's time.
CONDITIONED_REDUCTION_RATIO = 5


class _MarginalIncumbent(Incumbent):
    """An incumbent whose log value is a sum over the variables in ``is_summed``."""

    def __init__(self, analysis: ModelAnalysis, network: SearchNetwork, states: Ints) -> None:
        super().__init__(network, states, math.inf)
        self._analysis = analysis
        self._problem: EliminationProblem | None = None
        self._max_sum_seconds = EXACT_SUM_TIME_FRACTION * analysis.get_exact_seconds()
        self._memory_limit = (get_memory_limit(analysis.options) - network.penalized_bytes) / 2
        self._planning_seconds = CONDITIONED_REDUCTION_RATIO * predict_reduction_seconds(
            analysis.model
        )

    def sum_variables(self, is_summed: np.ndarray) -> bool:
        """Sum over `is_summed`, or over as many as the limits allow; return whether over all."""
        self.is_summed, cutset_fraction = is_summed.copy(), INITIAL_CUTSET_FRACTION
        is_complete, budget = True, self._analysis.budget
        while self.is_summed.any():
            problem = None
            with contextlib.suppress(TimeLimitError):
                problem = self._plan_sum(self.states, budget, should_anneal=is_complete)
                if (log_sum := self._compute_log_sum(problem)) is not None:
                    self.log_value = log_sum
                    break
            if problem is None or not len(problem.order) or budget.deadline.expired():
                self.is_summed[:], is_complete = False, False
                break
            # The variables that are eliminated last separate the others.
            cutset = problem.order[-math.ceil(cutset_fraction * len(problem.order)) :]
            free_variables = self.network.reduction.free_variables
            self.is_summed[
                free_variables.searchsorted(problem.reduction.free_variables[cutset])
            ] = False
            self._max_sum_seconds = PARTIAL_SUM_TIME_FRACTION * self._analysis.get_exact_seconds()
            is_complete, cutset_fraction = False, min(1.0, 2 * cutset_fraction)
        self.set_scores(self.scores)
        return is_complete

    def merge_states(self, states: Ints) -> bool:
        """Adopt `states` if their sum is at least as large; return whether it is larger."""
        with self._lock, contextlib.suppress(TimeLimitError):
            if (states == self.states)[~self.is_summed].all():
                return False
            if compute_log_value(self.network.arrays, states) == -math.inf:
                return False
            budget = self._analysis.budget
            if not budget.can_start(self.merge_seconds):
                return False
            log_sum = self._compute_log_sum(self._plan_sum(states, budget, should_anneal=False))
            if log_sum is not None and log_sum >= self.log_value:
                is_gain = log_sum > self.log_value + get_min_gain(log_sum)
                self.states, self.log_value = states, log_sum
                return is_gain
        return False

    def _plan_sum(self, states: Ints, budget: Budget, should_anneal: bool) -> EliminationProblem:
        """Fix the maximized variables, and reuse the last plan if it has the same graph."""
        if not budget.can_start(self._planning_seconds):
            raise TimeLimitError
        model, options = self._analysis.model, self._analysis.options
        variables = self.network.reduction.free_variables[~self.is_summed]
        starts, log_unary = model.state_offsets[variables], model.log_unary.copy()
        log_unary[expand_ranges(starts, model.cardinalities[variables])] = -np.inf
        indices = starts + states[~self.is_summed]
        log_unary[indices] = model.log_unary[indices]
        reduction = Reduction.from_model(dataclasses.replace(model, log_unary=log_unary))
        previous = self._problem
        if previous and all(
            map(np.array_equal, previous.reduction.graph, reduction.graph, strict=True)
        ):
            return dataclasses.replace(previous, reduction=reduction)
        options = dataclasses.replace(options, memory_limit=int(self._memory_limit))
        problem = EliminationProblem.from_reduction(reduction, options, budget, 0.25)
        return problem.improve_order() if should_anneal else problem

    def _compute_log_sum(self, problem: EliminationProblem) -> float | None:
        """Return the sum in the network's log values, or None if it exceeds the limits."""
        plan = problem.get_exact_plan(self._max_sum_seconds if len(problem.order) else math.inf)
        if plan is None:
            return None
        model = problem.model
        self._problem = problem
        self.merge_seconds = SUM_OVERHEAD_SECONDS + plan.seconds + predict_reduction_seconds(model)
        self.merge_seconds += ORDERING_SECONDS_PER_NODE * (len(plan.order) + plan.n_factors)
        with open_bucket_tree(problem.reduction, plan, problem.budget) as tree:
            log_sum = tree.compute_log_sum(tree.unaries, problem.budget.deadline)
        return log_sum - self.network.reduction.log_constant


def has_summed_states(model: FactorModel, variables: Ints) -> bool:
    """Return whether marginal MAP of `variables` differs from MAP."""
    return bool((_count_summed_states(model, variables) > 1).any())


def _count_summed_states(model: FactorModel, variables: Ints) -> Ints:
    """Return each variable's number of possible states, or 1 if it is in `variables`."""
    state_counts = np.add.reduceat(model.log_unary > -np.inf, model.state_offsets[:-1], dtype=int)
    state_counts[variables] = 1
    return state_counts


def search_marginal_map(
    analysis: ModelAnalysis, variables: Ints, find_map: Callable[[ModelAnalysis], MapResult]
) -> MapResult:
    """Search for the best states of `variables`, starting from the result of `find_map`.

    If the sum over the other variables is intractable, some of them are maximized instead. Then
    ``log_value`` is a lower bound on the assignment's value, the method is `PARTIAL_SUM_METHOD`,
    and the result has not converged.
    """
    model, budget = analysis.model, analysis.budget
    state_counts = _count_summed_states(model, variables)
    has_sum = has_summed_states(model, variables)
    map_analysis = analysis
    if has_sum:
        reduction = analysis.reduction
        map_budget = budget.scale_time_limit(MAP_TIME_FRACTION)
        map_analysis = dataclasses.replace(analysis, budget=map_budget)
        map_analysis.reduction = reduction
    start = find_map(map_analysis)
    if has_sum and not start.feasible and budget.get_time_limit():
        start = find_map(analysis)
    bound = start.bound + float(np.log(state_counts).sum())
    result = dataclasses.replace(
        start, assignment=start.assignment[variables], bound=bound, state=None
    )
    if not (has_sum and start.feasible):
        return result
    result = dataclasses.replace(result, converged=False, method=PARTIAL_SUM_METHOD)
    if not (reduction := analysis.reduction) or not budget.can_start(predict_setup_seconds(model)):
        return result
    network = SearchNetwork.from_reduction(reduction)
    memory_limit = get_memory_limit(analysis.options) - network.penalized_bytes
    if memory_limit < 0:
        return result

    incumbent = _MarginalIncumbent(analysis, network, network.restrict_assignment(start.assignment))
    is_summed = state_counts[reduction.free_variables] > 1
    is_complete = incumbent.sum_variables(is_summed)
    has_one_candidate = is_complete and is_summed.all()
    incumbent.bound = incumbent.log_value if has_one_candidate else bound - reduction.log_constant
    search = AnytimeSearch(incumbent, analysis.options, budget)
    search.run(None, memory_limit / 2)
    log_value = incumbent.log_value + reduction.log_constant
    bound = max(log_value, incumbent.bound + reduction.log_constant)
    return MapResult(
        network.expand_assignment(incumbent.states)[variables],
        log_value,
        bound,
        is_gap_closed(log_value, bound) or (is_complete and search.has_stalled()),
        search.round_count,
        "lns" if is_complete else PARTIAL_SUM_METHOD,
        search.get_trace(),
    )
