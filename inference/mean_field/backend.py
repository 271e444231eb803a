"""Naive mean field: a product of marginals that maximizes a lower bound on log Z."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.graph.arc_consistency import compute_supported_states
from semx.inference.mean_field.kernels import CoordinateAscent, has_tied_states
from semx.inference.options import Options
from semx.inference.results import Beliefs, LogZKind, Marginals
from semx.inference.sampling.chains import Chains
from semx.inference.unary import make_product_source, make_unary_beliefs, normalize_log_scores
from semx.inference.warm_start import encode_one_hot, get_flat_marginals

# The same as for message passing.
DEFAULT_MAX_ITER = 1000
# The number of annealed chains that search for a feasible start among hard zeros.
START_CHAIN_COUNT = 4
# Their number of sweeps. If none succeeds, the MAP solvers take over.
START_SWEEP_COUNT = 200
# Added to an infeasible warm start that guides those chains, so that they can leave its support.
WARM_START_SMOOTHING = 1e-3
# Beliefs within this multiple of `tol` are tied: a run can stop that close to a saddle point.
TIE_TOLERANCE_RATIO = 100
# The standard deviation of the noise on log beliefs that tests a fixed point's stability.
PERTURBATION_STD = 0.05
# A smaller gain in the bound, relative to its magnitude, is rounding.
MIN_RELATIVE_GAIN = 1e-12
# TRW-S iterations for a start that breaks a symmetry consistently across the graph.
DECODING_ITERATIONS = 10


@dataclass(frozen=True)
class MeanField:
    """Mean field, whose log Z is a lower bound after every iteration::

        log q_i(a) = theta_i(a) + sum_f E_q[theta_f | x_i = a] + constant

    With hard zeros it starts from a feasible assignment, and never gives weight to a zero. In a
    symmetric model the updates can stop at a saddle point, which it detects and leaves.
    """

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Compute marginals and a lower bound on log Z."""
        monitor, ascent = ConvergenceMonitor(options, DEFAULT_MAX_ITER), CoordinateAscent(model)
        budget = Budget(monitor.deadline)
        if not budget.can_start(ascent.sweep_seconds):
            result = make_unary_beliefs(model, "mean-field", options)
            return dataclasses.replace(result, log_z=-math.inf, log_z_kind=LogZKind.LOWER_BOUND)
        beliefs = _initialize_beliefs(model, ascent, options, budget)
        residual, is_stability_checked = math.inf, False
        while not monitor.should_stop(residual):
            residual, bound = ascent.run_sweep(beliefs)
            if monitor.is_converged(residual) and not is_stability_checked:
                is_stability_checked = True
                if maximum := _escape_saddle_point(model, ascent, beliefs, bound, options, budget):
                    bound, residual, beliefs = maximum
            monitor.record_iteration(residual, bound)
            monitor.add_iterations(1)
        marginals = Marginals(model, beliefs)
        return Beliefs(
            marginals,
            bound,
            LogZKind.LOWER_BOUND,
            monitor.is_converged(residual),
            monitor.iterations,
            "mean-field",
            monitor.get_trace(),
            {"residual": residual},
            make_product_source(model, marginals),
        )


def _initialize_beliefs(
    model: FactorModel, ascent: CoordinateAscent, options: Options, budget: Budget
) -> Floats:
    """Return initial beliefs from which a sweep gives no weight to a hard zero."""
    has_zeros = model.log_tables.min(initial=0) == -np.inf
    if options.warm_start is not None:
        warm_beliefs = get_flat_marginals(model, options.warm_start)
        beliefs = _restrict_to_supported_states(model, warm_beliefs)
        if not has_zeros or _is_feasible_start(ascent, beliefs):
            return beliefs
        log_unary = model.log_unary + np.log(beliefs + WARM_START_SMOOTHING)
        model = dataclasses.replace(model, log_unary=log_unary)
    if not has_zeros:
        log_unary = np.where(compute_supported_states(model), model.log_unary, -np.inf)
        return normalize_log_scores(model, log_unary)[0]
    chains = Chains(model, START_CHAIN_COUNT, options.seed)
    chains.run_annealing(START_SWEEP_COUNT, budget)
    if not chains.restart_infeasible_chains().any():
        chains.restart_from_map(options, budget)
    return encode_one_hot(model, max(chains.states, key=model.log_value))


def _restrict_to_supported_states(model: FactorModel, beliefs: Floats) -> Floats:
    """Renormalize `beliefs` over the supported states. Those without any mass become uniform."""
    with np.errstate(divide="ignore"):
        log_beliefs = np.log(beliefs).clip(min=np.finfo(float).min / (1 + model.n_variables))
    return normalize_log_scores(
        model, np.where(compute_supported_states(model), log_beliefs, -np.inf)
    )[0]


def _is_feasible_start(ascent: CoordinateAscent, beliefs: Floats) -> bool:
    trial_beliefs = beliefs.copy()
    return math.isfinite(ascent.run_sweep(trial_beliefs)[1] + trial_beliefs.sum())


def _escape_saddle_point(
    model: FactorModel,
    ascent: CoordinateAscent,
    beliefs: Floats,
    bound: float,
    options: Options,
    budget: Budget,
) -> tuple[float, float, Floats] | None:
    """Return the bound, residual and beliefs of a local maximum, or None if `beliefs` is one.

    Coordinate ascent ends at a saddle point only if a symmetry ties some states. Noise leaves it,
    but can break the symmetry differently in each region, so a decoded assignment competes.
    """
    tie_tolerance = TIE_TOLERANCE_RATIO * (options.tol or Options.tol)
    if budget.deadline.expired() or not has_tied_states(
        model.state_offsets, beliefs, tie_tolerance
    ):
        return None
    noise = PERTURBATION_STD * np.random.default_rng(options.seed).standard_normal(len(beliefs))
    with np.errstate(divide="ignore"):
        perturbed_beliefs, _ = normalize_log_scores(model, np.log(beliefs) + noise)
    candidates = [_run_coordinate_ascent(perturbed_beliefs, ascent, options, budget)]
    if not candidates[0][0] - bound > options.tol + MIN_RELATIVE_GAIN * abs(bound):
        return None
    if not budget.deadline.expired():
        # Most runs do not need message passing, which is slow to import.
        from semx.inference.message_passing.max_product import SequentialTreeReweighted

        limits = Options(max_iter=DECODING_ITERATIONS, time_limit=budget.get_time_limit())
        map_result = SequentialTreeReweighted().infer_map(model, limits)
        if map_result.log_value > -math.inf:
            start = encode_one_hot(model, map_result.assignment)
            candidates.append(_run_coordinate_ascent(start, ascent, options, budget))
    return max(candidates, key=lambda candidate: candidate[0])


def _run_coordinate_ascent(
    beliefs: Floats, ascent: CoordinateAscent, options: Options, budget: Budget
) -> tuple[float, float, Floats]:
    """Update `beliefs` until convergence or a limit. Returns the bound, residual and beliefs."""
    for _ in range(options.max_iter or DEFAULT_MAX_ITER):
        residual, bound = ascent.run_sweep(beliefs)
        if residual < (options.tol or Options.tol) or budget.deadline.expired():
            break
    return bound, residual, beliefs
