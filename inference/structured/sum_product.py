"""Belief propagation on structured factors."""

from semx.factors.model import FactorModel
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.message_passing.sum_product import DEFAULT_MAX_ITER, iterate_to_convergence
from semx.inference.options import Options
from semx.inference.results import Beliefs, LogZKind, Marginals
from semx.inference.structured.engine import StructuredEngine
from semx.inference.structured.factor_beliefs import MessageFactorBeliefs


def run_sum_product(model: FactorModel, options: Options) -> Beliefs:
    """Compute marginals and log Z: exact on forests, otherwise the Bethe estimate."""
    monitor = ConvergenceMonitor(options, DEFAULT_MAX_ITER)
    engine = StructuredEngine(model, options, maximize=False)
    residuals = iterate_to_convergence(engine, monitor, engine.is_forest)
    engine.check_range(residuals.log_z_estimate)
    is_converged, state = monitor.is_converged(residuals.residual), engine.get_state()
    return Beliefs(
        Marginals(model, engine.marginals),
        residuals.log_z_estimate,
        LogZKind.EXACT if is_converged and engine.is_forest else LogZKind.ESTIMATE,
        is_converged,
        monitor.iterations,
        "bp",
        monitor.get_trace(),
        {"residual": residuals.residual},
        MessageFactorBeliefs(state),
        state,
    )
