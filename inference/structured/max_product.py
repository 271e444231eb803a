"""Max-product on structured factors. Its assignment is each variable's best state."""

import math

import numpy as np

from semx.factors.arrays import Ints, compute_sizes
from semx.factors.factor_set import FactorSet
from semx.factors.model import FactorModel
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.message_passing.max_product import (
    BOUND_ITERATIONS,
    DEFAULT_MAX_ITER,
    LOOPY_DAMPING,
    SequentialTreeReweighted,
)
from semx.inference.options import Options
from semx.inference.results import MapResult, is_gap_closed
from semx.inference.runtime.threads import Deadline
from semx.inference.structured.engine import StructuredEngine, get_factors
from semx.inference.structured.kernels.buffers import IS_APPROXIMATE, LOG_Z, decode_beliefs
from semx.inference.warm_start import get_assignment

# Two log beliefs that differ by less are tied, and independent decisions may then conflict.
TIE_TOLERANCE = 1e-9
# Noise of this size selects one of the tied assignments, and is far above rounding error.
TIE_BREAKING_NOISE = 1e-6
# Messages that change by less are a fixed point up to rounding.
FIXED_POINT_TOLERANCE = 1e-10
# Decoding and checking cost three iterations, so their interval grows by this fraction of the run.
CHECK_INTERVAL_FRACTION = 0.5
# The final weight of the beliefs in the unaries. Above 1, they grow without limit.
MAX_REINFORCEMENT = 1.2
# Decisions that repeat before this fraction of a reinforced run may still improve.
MIN_REINFORCED_FRACTION = 0.1


def run_max_product(model: FactorModel, options: Options) -> MapResult:
    """Return the best decisions of any check, or the last ones if none are feasible."""
    monitor = ConvergenceMonitor(options, DEFAULT_MAX_ITER)
    engine = StructuredEngine(model, options, maximize=True)
    default_damping = 0 if engine.is_forest else LOOPY_DAMPING
    damping = float(default_damping if options.damping is None else options.damping)
    assignment, log_value, bound = np.zeros(model.n_variables, np.int64), -math.inf, math.inf
    residual, residual_scale, is_converged = math.inf, 1.0, False
    while not monitor.should_stop(residual):
        interval = 1 + int(CHECK_INTERVAL_FRACTION * monitor.iterations)
        if options.trace:
            interval = 1
        elif not options.tol and not engine.is_forest:
            interval = monitor.max_iter
        for _ in range(interval):
            engine.run_iterations(1, damping)
            monitor.add_iterations(1)
            if monitor.should_stop(math.inf):
                break
        residual = engine.compute_residuals().residual / residual_scale
        decisions, tied_mask = _decode_beliefs(engine)
        value = model.log_value(decisions)
        is_repeated = value == log_value > -math.inf and engine.dense_part is None
        if value >= log_value:
            assignment, log_value = decisions, value
        monitor.record_iteration(residual, log_value)
        is_converged = is_converged or monitor.is_converged(residual)
        if residual_scale == 1 and (is_converged or is_repeated or monitor.should_stop(residual)):
            bound = min(bound, _compute_bound(engine, monitor.deadline))
            if is_converged and tied_mask.any() and not monitor.should_stop(math.inf):
                _break_ties(engine, tied_mask)
                residual, residual_scale = math.inf, TIE_BREAKING_NOISE
        if options.tol and is_gap_closed(log_value, bound):
            break
    if options.warm_start is not None:
        initial_assignment = get_assignment(model, options.warm_start)
        if (value := model.log_value(initial_assignment)) > log_value:
            assignment, log_value = initial_assignment, value
    return MapResult(
        assignment,
        log_value,
        max(log_value, bound),  # Rounding can put a tight bound slightly below the value.
        is_converged or is_gap_closed(log_value, bound),
        monitor.iterations,
        "max-product",
        monitor.get_trace(),
        engine.get_state(),
    )


def run_reinforced_max_product(model: FactorModel, options: Options) -> MapResult:
    """Add a growing multiple of the log beliefs to the unaries, until the decisions settle.

    This soft decimation (Braunstein and Zecchina, 2006) tends to reach a feasible assignment where
    max-product oscillates. It proves no bound.
    """
    monitor = ConvergenceMonitor(options, DEFAULT_MAX_ITER)
    engine = StructuredEngine(model, options, maximize=True)
    _break_ties(engine, np.ones(model.n_variables, bool))
    log_unary = engine.buffers.log_unary[: len(model.log_unary)]
    initial_unary, log_beliefs = log_unary.copy(), np.empty_like(log_unary)
    assignment = previous = _decode_beliefs(engine)[0]
    log_value, is_settled = -math.inf, False
    while not (is_settled or monitor.should_stop(math.inf)):
        engine.run_iterations(1, LOOPY_DAMPING)
        monitor.add_iterations(1)
        decisions = _decode_beliefs(engine)[0]
        if (value := model.log_value(decisions)) >= log_value:
            assignment, log_value = decisions, value
        is_settled, previous = value > -math.inf and np.array_equal(decisions, previous), decisions
        is_settled = is_settled and monitor.iterations > MIN_REINFORCED_FRACTION * monitor.max_iter
        engine.subtract_maxima(engine.buffers.log_beliefs, log_beliefs)
        weight = MAX_REINFORCEMENT * monitor.iterations / monitor.max_iter
        feedback = weight * log_beliefs.clip(min=-engine.buffers.max_message)
        np.add(initial_unary, feedback, out=log_unary, where=log_unary > -np.inf)
        engine.update_beliefs()
    return MapResult(assignment, log_value, math.inf, is_settled, monitor.iterations, "max-product")


def _decode_beliefs(engine: StructuredEngine) -> tuple[Ints, np.ndarray]:
    """Return each variable's best state, and whether another state is tied with it."""
    model = engine.model
    decisions, margins = np.empty(model.n_variables, np.int64), np.empty(model.n_variables)
    decode_beliefs(model.state_offsets, engine.buffers.log_beliefs, decisions, margins)
    return decisions, margins < TIE_TOLERANCE


def _break_ties(engine: StructuredEngine, tied_mask: np.ndarray) -> None:
    states = np.flatnonzero(tied_mask.repeat(engine.model.cardinalities))
    noise = np.random.default_rng(engine.options.seed).random(len(states))
    engine.buffers.log_unary[states] += TIE_BREAKING_NOISE * noise
    engine.update_beliefs()


def _count_structured_factors(factors: FactorSet) -> Ints:
    """Return the number of structured factors of each variable."""
    slot_mask = (factors.definition_indices >= 0).repeat(compute_sizes(factors.scope_offsets))
    return np.bincount(factors.scope_variables[slot_mask], minlength=len(factors.cardinalities))


def _compute_bound(engine: StructuredEngine, deadline: Deadline) -> float:
    """Return an upper bound on the log value, from the messages ``m`` and log beliefs ``b``.

    With ``b_i`` split equally among the ``d_i`` factors of variable ``i``, the log value is the
    sum of ``theta_f + sum_i (b_i / d_i - m_fi)`` over the factors, and each term is at most its
    maximum. The dense factors count as one. At a fixed point on a forest, ``d_i = 1`` is exact.
    """
    model, dense_part = engine.model, engine.dense_part
    log_beliefs, states = engine.buffers.log_beliefs.copy(), slice(len(model.log_unary))
    log_beliefs[states] = engine.marginals
    if not (engine.is_forest and engine.max_change < FIXED_POINT_TOLERANCE):
        degrees = get_factors(model).get_cached(_count_structured_factors)
        degrees = np.maximum(1, degrees + (dense_part is not None))
        log_beliefs[states] /= degrees.repeat(model.cardinalities)
    statistics, bound = engine.measure_factors(log_beliefs)
    if statistics[IS_APPROXIMATE]:
        return math.inf
    if dense_part is not None:
        dense_model = dense_part.model._replace_log_unary(
            log_beliefs[states] - dense_part.log_messages
        )
        limits = Options(max_iter=BOUND_ITERATIONS, time_limit=deadline.remaining())
        bound += SequentialTreeReweighted().infer_map(dense_model, limits).bound
    return bound + float(statistics[LOG_Z])
