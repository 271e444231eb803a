"""Loopy and tree-reweighted belief propagation."""

from dataclasses import dataclass
from typing import Any, Protocol

from semx.factors.model import FactorModel
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.message_passing.binary import BinaryEngine, create_sum_product_engine
from semx.inference.message_passing.dynamic_range import solve_with_range_control
from semx.inference.message_passing.edge_weights.spanning_forests import get_unit_weights
from semx.inference.message_passing.engine import Engine
from semx.inference.message_passing.kernels.diagnostics import Residuals
from semx.inference.message_passing.weight_selection import select_weights
from semx.inference.options import Options
from semx.inference.results import Beliefs, FactorSource, LogZKind, Marginals

DEFAULT_MAX_ITER = 1000
# Unless `damping` is set, a run that is not converging is damped from this iteration on. Earlier
# residuals predict convergence poorly.
DAMPING_START_ITERATION = 32
# Cancels an oscillation of period 2.
FALLBACK_DAMPING = 0.5


@dataclass(frozen=True)
class BeliefPropagation:
    """Loopy belief propagation: exact on forests, otherwise the Bethe estimate of log Z.

    With log messages ``m`` and log-potentials ``theta``::

        belief_i(a) = theta_i(a) + sum_j m_ji(a)
        m_ij(b) = log sum_a exp(theta_ij(a, b) + belief_i(a) - m_ji(a))
    """

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Compute marginals and log Z."""
        return solve_with_range_control(self._solve_pairwise, model, options, DEFAULT_MAX_ITER)

    def _solve_pairwise(
        self, pairwise: PairwiseModel, options: Options, monitor: ConvergenceMonitor
    ) -> Beliefs:
        weights = get_unit_weights(pairwise.structure)
        engine = create_sum_product_engine(pairwise, weights, options, monitor.deadline)
        residuals = iterate_to_convergence(engine, monitor, engine.graph.is_forest)
        is_exact = engine.graph.is_forest and monitor.is_converged(residuals.residual)
        log_z_kind = LogZKind.EXACT if is_exact else LogZKind.ESTIMATE
        log_z = residuals.log_z_estimate
        return build_beliefs("bp", engine, monitor, residuals.residual, log_z, log_z_kind)


@dataclass(frozen=True)
class TreeReweighted:
    """Tree-reweighted belief propagation (Wainwright, Jaakkola and Willsky 2005).

    With valid edge weights ``rho``, a converged run returns an upper bound on log Z::

        belief_i(a) = theta_i(a) + sum_j rho_ij m_ji(a)
        m_ij(b) = log sum_a exp(theta_ij(a, b) / rho_ij + belief_i(a) - m_ji(a))
    """

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Compute marginals and log Z."""
        return solve_with_range_control(self._solve_pairwise, model, options, DEFAULT_MAX_ITER)

    def _solve_pairwise(
        self, pairwise: PairwiseModel, options: Options, monitor: ConvergenceMonitor
    ) -> Beliefs:
        weights = select_weights(pairwise, options, monitor.deadline)
        engine = create_sum_product_engine(pairwise, weights, options, monitor.deadline)
        residuals = iterate_to_convergence(engine, monitor, engine.graph.is_forest)
        log_z, log_z_kind = residuals.log_z_estimate, LogZKind.ESTIMATE
        if weights.are_valid and monitor.is_converged(residuals.residual):
            log_z, log_z_kind = residuals.dual_value, LogZKind.UPPER_BOUND
        return build_beliefs("trbp", engine, monitor, residuals.residual, log_z, log_z_kind)


class SumProductEngine(Protocol):
    """The part of `Engine` that `iterate_to_convergence` uses."""

    options: Options
    iteration_seconds: float

    def run_iterations(self, iteration_count: int, damping: float) -> None: ...

    def compute_residuals(self) -> Residuals: ...


def iterate_to_convergence(
    engine: SumProductEngine, monitor: ConvergenceMonitor, is_forest: bool
) -> Residuals:
    """Iterate until the messages converge or a limit is reached."""
    options = engine.options
    damping = float(options.damping or 0)

    def run_batch(iteration_count: int) -> None:
        engine.run_iterations(iteration_count, damping)

    def measure_convergence() -> tuple[Residuals, float]:
        residuals = engine.compute_residuals()
        return residuals, residuals.log_z_estimate

    previous_residual = 1.0
    interval = monitor.get_first_check_interval(is_forest) if options.tol else monitor.max_iter
    while True:
        residuals = monitor.run_iterations(
            interval, engine.iteration_seconds, run_batch, measure_convergence
        )
        residual = residuals.residual
        if monitor.should_stop(residual):
            return residuals
        remaining_iterations = monitor.predict_remaining_iterations(
            previous_residual, residual, interval
        )
        is_stalled = (
            remaining_iterations > DEFAULT_MAX_ITER
            and monitor.iterations >= DAMPING_START_ITERATION
        )
        if is_stalled and options.damping is None:
            damping = FALLBACK_DAMPING
        interval = monitor.get_next_check_interval(previous_residual, residual, interval)
        previous_residual = residual


def build_beliefs(
    method: str,
    engine: Engine | BinaryEngine,
    monitor: ConvergenceMonitor,
    residual: float,
    log_z: float,
    log_z_kind: LogZKind,
) -> Beliefs:
    """Return the result of a run. The marginals of `engine` must be up to date."""
    pairwise, state = engine.pairwise, engine.get_state()
    diagnostics: dict[str, Any] = {"residual": residual}
    if method != "bp":
        diagnostics["edge_weights"] = pairwise.structure.get_factor_weights(state.weights.edges)
    return Beliefs(
        Marginals(pairwise.model, engine.marginals[: len(pairwise.model.log_unary)]),
        log_z,
        log_z_kind,
        monitor.is_converged(residual),
        monitor.iterations,
        method,
        monitor.get_trace(),
        diagnostics,
        FactorSource(state.compute_factor_belief, state.compute_factor_beliefs),
        state,
    )
