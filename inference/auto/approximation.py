"""Marginals and log Z of a model whose junction tree does not fit."""

import contextlib
import dataclasses

import numpy as np

from semx.factors.errors import IntractableError, NoFeasibleAssignmentError
from semx.inference.auto.portfolio import Portfolio, build_conditioner
from semx.inference.auto.verification import (
    Verifier,
    can_start_messages,
    has_coupled_zeros,
    is_confirmed,
)
from semx.inference.elimination.analysis import DEFAULT_EXACT_SECONDS, ModelAnalysis
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.join_graph import infer_on_join_graph
from semx.inference.message_passing.sum_product import BeliefPropagation
from semx.inference.results import Beliefs, LogZKind
from semx.inference.search.feasibility import find_feasible_assignment
from semx.inference.search.memory import reserve_message_memory
from semx.inference.search.portfolio import get_max_iter
from semx.inference.unary import make_unary_beliefs
from semx.inference.warm_start import get_assignment

# The fraction of a time limit for messages: if sampling follows, on a model with and without
# coupled zeros, and if only restarts of BP follow.
ZEROS_MESSAGE_FRACTION = 0.05
MESSAGE_TIME_FRACTION = 0.15
UNSAMPLED_MESSAGE_FRACTION = 0.6
# With zeros, messages that have not converged by this iteration tend to diverge.
MAX_ZEROS_ITERATIONS = 30
# The fraction of the remaining time for the best estimator, and the fraction if the result may
# depend on restarts of BP, which get the rest.
SAMPLING_FRACTION = 0.96
UNCERTAIN_SAMPLING_FRACTION = 0.85
# The fraction of the default time if a pilot has converged. All of it would only halve the error.
CONVERGED_SAMPLING_FRACTION = 0.25
# Sum-product iterations take a fraction of the time of the max-product ones that are predicted.
SUM_PRODUCT_SPEEDUP = 5
# The first exact count gets this fraction of the time for exact inference,
FIRST_COUNT_FRACTION = 0.06
# if the min-fill plan is predicted to take over this many seconds.
MIN_PLAN_SECONDS = 5.0
# The fraction of the remaining time limit for a last search for a feasible assignment.
FEASIBILITY_TIME_FRACTION = 0.5
# A search that had less time than this is no reason to doubt that the model is feasible.
MIN_FEASIBILITY_SECONDS = 0.5
# The sets of messages that exist at once: the result's, and those of two restarts of BP.
MESSAGE_COPY_COUNT = 3


def count_briefly(analysis: ModelAnalysis) -> Beliefs | None:
    """Try a short exact count, which solves many models with zeros before an order is found."""
    problem = analysis.min_fill_problem
    if (problem and problem.get_exact_plan(MIN_PLAN_SECONDS)) or not has_coupled_zeros(analysis):
        return None
    budget = analysis.budget.allocate_fraction(FIRST_COUNT_FRACTION)
    with contextlib.suppress(IntractableError):
        if compact := Portfolio(analysis, True).compact:
            conditioner = build_conditioner(compact, analysis.options, budget, problem)
            conditioner.count_exactly(budget, DEFAULT_EXACT_SECONDS)
            return conditioner.build_exact_beliefs()
    return None


def approximate_beliefs(analysis: ModelAnalysis) -> Beliefs:
    """Pass messages, run the estimators that converge with time, and verify the better result."""
    reserve_message_memory(analysis, MESSAGE_COPY_COUNT)
    has_zeros, max_iter = has_coupled_zeros(analysis), get_max_iter(analysis, SUM_PRODUCT_SPEEDUP)
    portfolio = Portfolio(analysis, has_zeros)
    if portfolio.compact:
        time_fraction = ZEROS_MESSAGE_FRACTION if has_zeros else MESSAGE_TIME_FRACTION
        if has_zeros and analysis.options.max_iter is None:
            max_iter = min(max_iter or MAX_ZEROS_ITERATIONS, MAX_ZEROS_ITERATIONS)
    else:
        time_fraction = 1.0 if has_zeros else UNSAMPLED_MESSAGE_FRACTION
    # The join graph goes first, so that it has all the memory. BP is slow on large tables with
    # zeros, and an exact count makes it unnecessary.
    messages = _run_join_graph(
        analysis,
        time_fraction,
        max_iter if has_zeros and portfolio.compact else analysis.options.max_iter,
    )
    if messages is None and not (has_zeros and portfolio.compact):
        messages = _run_belief_propagation(analysis, time_fraction, max_iter)
    if messages and messages.log_z_kind == LogZKind.EXACT:
        return messages
    portfolio.run_pilots()
    if beliefs := portfolio.build_exact_beliefs():
        return beliefs
    if messages is None and not can_start_messages(analysis):
        messages = make_unary_beliefs(analysis.model, "bp", analysis.options)
    messages = messages or _run_belief_propagation(analysis, time_fraction, max_iter)
    if has_zeros and not portfolio.has_solution:
        _check_feasibility(analysis, messages)
    samples = portfolio.build_sampled_beliefs()
    is_converged = samples is not None and samples.converged
    if analysis.budget.get_time_limit() is not None or not (
        samples and is_confirmed(messages, samples)
    ):
        portfolio.refine_best(_get_sampling_fraction(analysis, has_zeros, is_converged))
    if beliefs := portfolio.build_exact_beliefs():
        return beliefs
    verifier = Verifier(analysis, portfolio.compact, has_zeros, max_iter)
    beliefs = verifier.verify_beliefs(messages, portfolio.build_sampled_beliefs())
    return _apply_bounds(beliefs, *portfolio.get_log_z_bounds())


def _get_sampling_fraction(analysis: ModelAnalysis, has_zeros: bool, is_converged: bool) -> float:
    """Return the fraction of the time for the best estimator, given its pilot's convergence."""
    if is_converged and analysis.budget.get_time_limit() is None:
        return CONVERGED_SAMPLING_FRACTION
    return SAMPLING_FRACTION if has_zeros or is_converged else UNCERTAIN_SAMPLING_FRACTION


def _run_join_graph(
    analysis: ModelAnalysis, time_fraction: float, max_iter: int | None
) -> Beliefs | None:
    if join_graph := analysis.plan_join_graph(time_fraction):
        problem, plan = join_graph
        options = dataclasses.replace(problem.options, max_iter=max_iter)
        with contextlib.suppress(TimeLimitError):
            return infer_on_join_graph(dataclasses.replace(problem, options=options), plan)
    return None


def _run_belief_propagation(
    analysis: ModelAnalysis, time_fraction: float, max_iter: int | None
) -> Beliefs:
    options = analysis.get_options(time_fraction, max_iter=max_iter)
    return BeliefPropagation().infer(analysis.model, options)


def _check_feasibility(analysis: ModelAnalysis, messages: Beliefs) -> None:
    """Raise unless an assignment of positive probability is found, or time is too short to tell."""
    model, budget = analysis.model, analysis.budget.scale_time_limit(FEASIBILITY_TIME_FRACTION)
    # The zero word satisfies any parity checks, on which a search can fail.
    guesses = get_assignment(model, messages), np.zeros(model.n_variables, np.int64)
    if any(model.log_value(guess) > -np.inf for guess in guesses):
        return
    if analysis.reduction is None or budget.deadline.remaining() < MIN_FEASIBILITY_SECONDS:
        return
    if find_feasible_assignment(model, budget.deadline, analysis.options.seed) is None:
        raise NoFeasibleAssignmentError(
            "found no assignment of positive probability, so the model may have none; "
            "methods 'bp' and 'join-graph' need none"
        )


def _apply_bounds(beliefs: Beliefs, lower_bound: float, upper_bound: float) -> Beliefs:
    """Add proved bounds to `beliefs`, and move their log Z between them."""
    lower_bound = min(max(lower_bound, beliefs.log_z_bounds[0]), upper_bound)
    log_z = min(max(beliefs.log_z, lower_bound), upper_bound)
    return dataclasses.replace(beliefs, log_z=log_z, log_z_bounds=(lower_bound, upper_bound))
