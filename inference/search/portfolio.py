"""MAP inference by a sequence of solvers, which keeps the best assignment and the lowest bound.

To add a solver, write a `MapSolver` and insert it in `_SOLVERS`.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable

from semx.factors.arrays import Ints
from semx.factors.errors import IntractableError, InvalidOptionError
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.elimination.components import merge_assignments
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.exact import (
    find_map_by_elimination,
    find_marginal_map_by_elimination,
)
from semx.inference.elimination.join_graph import find_map_on_join_graph
from semx.inference.elimination.problem import EliminationProblem
from semx.inference.graph_cut.backend import GraphCut
from semx.inference.message_passing.max_product import MaxProduct, SequentialTreeReweighted
from semx.inference.message_passing.memory import predict_array_bytes, predict_peak_bytes
from semx.inference.options import Options
from semx.inference.results import MapResult
from semx.inference.search.backend import search_map
from semx.inference.search.marginal_map import has_summed_states, search_marginal_map
from semx.inference.search.memory import check_message_memory, has_message_memory

# Takes the model and the incumbent. Returns None if it does not apply or lacks the time.
type MapSolver = Callable[[ModelAnalysis, MapResult | None], MapResult | None]

# A model with more variables and factors tries graph cuts before it spends time on an order.
MAX_SMALL_NODE_COUNT = 10_000
# Without a time limit, a larger model keeps the result of alpha-expansion.
MAX_REFINED_NODE_COUNT = 20_000
# A junction tree with at most this predicted time runs before graph cuts.
MAX_SMALL_EXACT_SECONDS = 0.02
# Before a junction tree with a longer predicted time, `trws` gets this fraction of that time.
MIN_SLOW_EXACT_SECONDS = 0.1
TRIAL_TIME_FRACTION = 0.05
# The fraction of a time limit for `trws` and for `max-product`, since the search gains more.
MESSAGE_PASSING_TIME_FRACTION = 0.03
# On a large model `trws` gets the time of this many iterations, up to the following fraction.
PLANNED_ITERATIONS = 30
MAX_TRWS_TIME_FRACTION = 0.3
# The fraction of a time limit for the join graph, which contributes mostly a bound.
JOIN_GRAPH_TIME_FRACTION = 0.08
# The fraction of the time for exact marginal MAP, and the fraction of that for min-fill.
CONSTRAINED_TIME_FRACTION = 0.7
CONSTRAINED_ORDERING_FRACTION = 0.2
# The predicted time for each run of message passing when there is no time limit.
DEFAULT_MESSAGE_PASSING_SECONDS = 4.0
# Scales that time after alpha-expansion, when `trws` usually contributes only a bound.
BOUND_TIME_SCALE = 0.25
# Fewer iterations rarely give a useful result, however large the model.
MIN_ITERATIONS = 10
# The default of the message-passing backends.
MAX_ITERATIONS = 1000
# One max-product iteration with decoding, per variable of each factor, on one AMD EPYC core.
SECONDS_PER_SLOT = 4e-8
# The same iteration, per table entry.
SECONDS_PER_ENTRY = 1e-9
# Set-up, one iteration and the final local search take about as long as this many iterations.
MIN_RUN_ITERATIONS = 4
# The sets of messages that exist at once: the incumbent's, and a run's current and best ones.
MESSAGE_COPY_COUNT = 3


def find_map(analysis: ModelAnalysis) -> MapResult:
    """Run the solvers until one proves optimality. The assignment may be infeasible."""
    if analysis.is_large_forest():
        check_message_memory(analysis, MESSAGE_COPY_COUNT)
        return SequentialTreeReweighted().infer_map(analysis.model, analysis.get_options())
    incumbent = _solve_small_model(analysis) or _run_graph_cut(analysis)
    if incumbent and (incumbent.optimal or _is_final_expansion(analysis, incumbent)):
        return incumbent
    if not analysis.budget.deadline.expired():
        analysis.skip_futile_ordering()
    solvers = _SOLVERS
    if split := analysis.solve_components(find_map, incumbent or analysis.options.warm_start):
        incumbent = _merge_map_results(incumbent, merge_assignments(*split))
        # A component that was solved early leaves time for the others.
        solvers = (_run_search,) if analysis.budget.get_time_limit() else ()
    for solver in solvers:
        if incumbent and incumbent.optimal:
            break
        if result := solver(analysis, incumbent):
            incumbent = _merge_map_results(incumbent, result)
    assert incumbent is not None, "_run_trws returns a result if there is no incumbent"
    return incumbent


def find_marginal_map(analysis: ModelAnalysis, variables: Ints) -> MapResult:
    """Solve marginal MAP by constrained elimination if that fits the limits, or else search."""
    if has_summed_states(analysis.model, variables) and (reduction := analysis.reduction):
        budget = analysis.budget.scale_time_limit(CONSTRAINED_TIME_FRACTION)
        with contextlib.suppress(TimeLimitError):
            problem = EliminationProblem.from_reduction(
                reduction, analysis.options, budget, CONSTRAINED_ORDERING_FRACTION, variables
            ).improve_order()
            if problem.get_exact_plan(CONSTRAINED_TIME_FRACTION * analysis.get_exact_seconds()):
                return find_marginal_map_by_elimination(problem, variables)
    return search_marginal_map(analysis, variables, find_map)


def _merge_map_results(incumbent: MapResult | None, result: MapResult) -> MapResult:
    if incumbent is None:
        return result
    best = max(incumbent, result, key=_rank_result)
    best = dataclasses.replace(best, bound=max(best.log_value, min(incumbent.bound, result.bound)))
    return dataclasses.replace(best, converged=best.converged or best.optimal)


def _rank_result(result: MapResult) -> tuple[float, bool, bool]:
    return result.log_value, result.optimal, result.converged


def _solve_small_model(analysis: ModelAnalysis) -> MapResult | None:
    problem = analysis.min_fill_problem if analysis.node_count <= MAX_SMALL_NODE_COUNT else None
    if problem and problem.get_exact_plan(MAX_SMALL_EXACT_SECONDS):
        return analysis.solve_exactly(find_map_by_elimination)
    return None


def _run_graph_cut(analysis: ModelAnalysis) -> MapResult | None:
    """Return None if a table is neither submodular nor a metric, or memory is insufficient."""
    memory_limit = analysis.get_remaining_memory(predict_array_bytes(analysis.model))
    options = analysis.get_options(memory_limit=memory_limit)
    with contextlib.suppress(InvalidOptionError, IntractableError):
        return GraphCut(require_submodular=True).infer_map(analysis.model, options)
    return None


def _is_final_expansion(analysis: ModelAnalysis, result: MapResult) -> bool:
    """Return whether to stop after graph cuts: later solvers would cost much and gain little."""
    return (
        analysis.node_count > MAX_REFINED_NODE_COUNT
        and analysis.budget.get_time_limit() is None
        and result.converged
        and result.feasible
        and analysis.has_intractable_prefix()
    )


def _try_tight_relaxation(analysis: ModelAnalysis, _: MapResult | None) -> MapResult | None:
    """Run TRW-S briefly before a slow exact pass, since it often proves optimality at once."""
    problem = analysis.min_fill_problem
    if not (problem and problem.plan and problem.plan.seconds > MIN_SLOW_EXACT_SECONDS):
        return None
    exact_seconds = min(problem.plan.seconds, analysis.get_exact_seconds())
    iteration_count = TRIAL_TIME_FRACTION * exact_seconds / _predict_iteration_seconds(analysis)
    if iteration_count < MIN_RUN_ITERATIONS or not problem.plan.is_exact:
        return None
    if not has_message_memory(analysis, MESSAGE_COPY_COUNT):
        return None
    max_iter = int(min(iteration_count, analysis.options.max_iter or PLANNED_ITERATIONS))
    options = analysis.get_options(2 * TRIAL_TIME_FRACTION, max_iter=max_iter)
    return SequentialTreeReweighted().infer_map(analysis.model, options)


def _find_fallback_assignment(
    analysis: ModelAnalysis, incumbent: MapResult | None
) -> MapResult | None:
    """Run max-product briefly before an exact pass that may use up the time limit."""
    problem, time_limit = analysis.min_fill_problem, analysis.budget.get_time_limit()
    if time_limit is None or not (problem and problem.plan and problem.plan.is_exact):
        return None
    seconds = TRIAL_TIME_FRACTION * time_limit
    if problem.plan.seconds < seconds or _is_expansion_optimum(incumbent):
        return None
    if seconds < MIN_RUN_ITERATIONS * _predict_iteration_seconds(analysis):
        return None
    if not has_message_memory(analysis, MESSAGE_COPY_COUNT):
        return None
    max_iter = analysis.options.max_iter or PLANNED_ITERATIONS
    options = analysis.get_options(time_limit=seconds, max_iter=max_iter)
    return MaxProduct().infer_map(analysis.model, options)


def _run_junction_tree(analysis: ModelAnalysis, _: MapResult | None) -> MapResult | None:
    return analysis.solve_exactly(find_map_by_elimination)


def _run_trws(analysis: ModelAnalysis, incumbent: MapResult | None) -> MapResult | None:
    options = _get_message_passing_options(analysis, incumbent, MAX_TRWS_TIME_FRACTION)
    return SequentialTreeReweighted().infer_map(analysis.model, options) if options else None


def _run_max_product(analysis: ModelAnalysis, incumbent: MapResult | None) -> MapResult | None:
    """Run max-product, which often beats TRW-S on frustrated models, but not alpha-expansion."""
    if _is_expansion_optimum(incumbent):
        return None
    options = _get_message_passing_options(analysis, incumbent, MESSAGE_PASSING_TIME_FRACTION)
    return MaxProduct().infer_map(analysis.model, options) if options else None


def _reserve_message_memory(analysis: ModelAnalysis, _: MapResult | None) -> None:
    """Lower the memory limit of the next solvers, since the earlier results keep their messages."""
    if analysis.options.memory_limit is not None:
        analysis.reserve_memory(predict_peak_bytes(analysis.model, MESSAGE_COPY_COUNT - 1))


def _run_join_graph(analysis: ModelAnalysis, _: MapResult | None) -> MapResult | None:
    if join_graph := analysis.plan_join_graph(JOIN_GRAPH_TIME_FRACTION):
        with contextlib.suppress(TimeLimitError):
            return find_map_on_join_graph(*join_graph)
    return None


def _run_search(analysis: ModelAnalysis, incumbent: MapResult | None) -> MapResult | None:
    if incumbent and not analysis.budget.deadline.expired():
        with contextlib.suppress(IntractableError):
            return search_map(analysis, incumbent, "auto")
    return None


def _is_expansion_optimum(result: MapResult | None) -> bool:
    return result is not None and result.method == "graph-cut" and result.log_value > -math.inf


def _get_message_passing_options(
    analysis: ModelAnalysis, incumbent: MapResult | None, max_time_fraction: float
) -> Options | None:
    """Return options that bound the run's time, or None to keep a feasible `incumbent`."""
    if incumbent and incumbent.feasible and not has_message_memory(analysis, MESSAGE_COPY_COUNT):
        return None
    check_message_memory(analysis, MESSAGE_COPY_COUNT)
    if (time_limit := analysis.budget.get_time_limit()) is None:
        time_scale = BOUND_TIME_SCALE if _is_expansion_optimum(incumbent) else 1.0
        return analysis.get_options(max_iter=get_max_iter(analysis, time_scale))
    iteration_seconds = _predict_iteration_seconds(analysis)
    seconds = min(PLANNED_ITERATIONS * iteration_seconds, max_time_fraction * time_limit)
    seconds = max(seconds, MESSAGE_PASSING_TIME_FRACTION * time_limit)
    if incumbent and incumbent.feasible and seconds < MIN_RUN_ITERATIONS * iteration_seconds:
        return None
    return analysis.get_options(time_limit=seconds)


def get_max_iter(analysis: ModelAnalysis, time_scale: float = 1.0) -> int | None:
    """Return a ``max_iter`` that bounds the time of message passing if no option does.

    `time_scale` multiplies the default time, which is predicted for max-product iterations.
    """
    if analysis.options.max_iter or analysis.budget.get_time_limit() is not None:
        return analysis.options.max_iter
    seconds = analysis.budget.get_seconds(DEFAULT_MESSAGE_PASSING_SECONDS)
    iteration_count = int(time_scale * seconds / _predict_iteration_seconds(analysis))
    return min(max(iteration_count, MIN_ITERATIONS), MAX_ITERATIONS)


def _predict_iteration_seconds(analysis: ModelAnalysis) -> float:
    slot_count = 1 + len(analysis.model.scope_variables)
    return SECONDS_PER_SLOT * slot_count + SECONDS_PER_ENTRY * analysis.entry_count


_SOLVERS: tuple[MapSolver, ...] = (
    _try_tight_relaxation,
    _find_fallback_assignment,
    _run_junction_tree,
    _run_trws,
    _run_max_product,
    _reserve_message_memory,
    _run_join_graph,
    _run_search,
)
