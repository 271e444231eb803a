"""Gibbs sampling, with several chains and a mixing diagnostic."""

import math
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import NoFeasibleAssignmentError
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.options import Options, check_number
from semx.inference.results import Beliefs, LogZKind, Marginals
from semx.inference.sampling.chains import Chains, predict_sweep_seconds
from semx.inference.sampling.compact import get_sampling_memory_limit
from semx.inference.sampling.frequencies import SampleFrequencies
from semx.inference.unary import make_unary_beliefs

# With 8 chains that mix well, the standard error of a marginal is below 0.01.
DEFAULT_MAX_ITER = 2000
# At this R-hat, the chains' estimates of a probability of 0.5 have a standard deviation of 0.07.
MAX_R_HAT = 1.01
# Prevents one visit to a very unlikely state from inflating R-hat.
MIN_VARIANCE = 1e-3
# The maximum number of states stored for factor beliefs: 32 MB.
MAX_STORED_STATES = 2**22
# The bytes of a memory limit for each state that is stored or drawn in one batch. This covers the
# copies, and leaves half of the limit to the chains.
LIMIT_BYTES_PER_STORED_STATE = 96
# A chain's totals, and the temporary arrays of its variance, per state.
CHAIN_BYTES_PER_STATE = 48
# The shortest run, in predicted sweeps. Initialization, annealing and sampling each need one
# uninterruptible sweep, and cache misses on a dense graph make it up to 4 times as slow.
MIN_SWEEP_COUNT = 12
# Sweeps between comparisons of R-hat with `tol`. It is unreliable on fewer samples.
R_HAT_CHECK_INTERVAL = 200


@dataclass(frozen=True)
class Gibbs:
    """Single-site Gibbs sampling for ``max_iter`` sweeps, averaging the conditional distributions.

    A run has converged if ``diagnostics["r_hat"]``, the maximum potential scale reduction of any
    state (Gelman and Rubin 1992), is below 1.01. A ``tol`` above its default stops the run once
    ``r_hat - 1 < tol``. The burn-in estimates log Z.

    Attributes
    ----------
    chains : int
    burn_in : int
        The number of sweeps in which the chains anneal from the unaries to the model.
    """

    chains: int = 8
    burn_in: int = 500

    def __post_init__(self) -> None:
        check_number("chains", self.chains, 2, integer=True)
        check_number("burn_in", self.burn_in, 1, integer=True)

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Estimate marginals and log Z."""
        return self.run_chains(model, options, use_map_start=True)

    def run_chains(
        self,
        model: FactorModel,
        options: Options,
        use_map_start: bool,
        chains_type: type[Chains] = Chains,
    ) -> Beliefs:
        """Run `infer`. Without `use_map_start`, raise if annealing finds no feasible start."""
        monitor = ConvergenceMonitor(options, DEFAULT_MAX_ITER)
        budget = Budget(monitor.deadline)
        if not budget.can_start(MIN_SWEEP_COUNT * self.chains * predict_sweep_seconds(model)):
            return make_unary_beliefs(model, "gibbs", options)
        chains = chains_type(model, self.chains, options.seed)
        if options.memory_limit is not None:
            max_batch_size = 1 + _get_max_stored_states(options) // max(1, chains.states.size)
            chains.sweeps_per_batch = min(chains.sweeps_per_batch, max_batch_size)
        log_weights = chains.run_annealing(self.burn_in, budget)
        is_feasible = chains.restart_infeasible_chains()
        if not is_feasible.any():
            if not use_map_start:
                raise NoFeasibleAssignmentError("no chain found a feasible assignment")
            chains.restart_from_map(options, budget)
        means, samples = _draw_samples(model, chains, options, monitor)
        if is_feasible.any():
            log_ratio = _compute_log_mean(np.where(is_feasible, log_weights, -np.inf))
        else:
            log_ratio = -_compute_log_mean(chains.run_annealing(self.burn_in, budget, reverse=True))
        r_hat, start_count = _compute_r_hat(means), max(1, int(is_feasible.sum()))
        variances = means.var(axis=0, ddof=1)
        diagnostics = {
            "r_hat": r_hat,
            "standard_error": math.sqrt(variances.sum() / max(1, means.size)),
            "standard_errors": np.sqrt(variances / self.chains),
            "independent_starts": start_count,
        }
        return Beliefs(
            Marginals(model, means.mean(axis=0)),
            chains.compute_initial_log_z() + log_ratio,
            LogZKind.ESTIMATE,
            # Chains with a common start can agree only because hard zeros confine them.
            r_hat < max(MAX_R_HAT, 1 + options.tol) and start_count > 1,
            monitor.iterations,
            "gibbs",
            monitor.get_trace(),
            diagnostics,
            samples.get_frequencies(),
        )


def predict_chain_bytes(model: FactorModel, chain_count: int) -> int:
    """Return the memory of `chain_count` chains, without the stored samples."""
    return chain_count * CHAIN_BYTES_PER_STATE * len(model.log_unary)


def _get_max_stored_states(options: Options) -> int:
    if options.memory_limit is None:
        return MAX_STORED_STATES
    state_count = int(get_sampling_memory_limit(options) / LIMIT_BYTES_PER_STORED_STATE)
    return min(state_count, MAX_STORED_STATES)


def _draw_samples(
    model: FactorModel, chains: Chains, options: Options, monitor: ConvergenceMonitor
) -> tuple[Floats, _ThinnedSamples]:
    """Return each chain's mean conditional distributions, and a subset of the samples."""
    totals = np.zeros((len(chains.states), len(model.log_unary)))
    samples = _ThinnedSamples(model, _get_max_stored_states(options))
    batch_size = 1 if options.trace else chains.sweeps_per_batch
    can_stop_early, residual = options.tol > Options.tol, math.inf
    while not monitor.should_stop(residual):
        sweep_count = min(batch_size, monitor.max_iter - monitor.iterations)
        if can_stop_early:
            sweep_count = min(
                sweep_count, -monitor.iterations % R_HAT_CHECK_INTERVAL or R_HAT_CHECK_INTERVAL
            )
        assignments, _ = chains.run_sweeps(
            np.ones(sweep_count), np.full(sweep_count, np.inf), totals
        )
        samples.add_sweeps(assignments, monitor.iterations)
        monitor.add_iterations(sweep_count)
        if can_stop_early and monitor.iterations % R_HAT_CHECK_INTERVAL == 0:
            residual = _compute_r_hat(totals / monitor.iterations) - 1
        if options.trace:
            log_value = float(np.mean([model.log_value(states) for states in chains.states]))
            monitor.record_iteration(_compute_r_hat(totals / monitor.iterations) - 1, log_value)
    return totals / monitor.iterations, samples


class _ThinnedSamples:
    """The assignments of every k-th sweep. k doubles when they exceed `max_size` states."""

    def __init__(self, model: FactorModel, max_size: int) -> None:
        self._model, self._max_size, self._stride = model, max_size, 1
        self._sweeps: list[Ints] = []

    def add_sweeps(self, assignments: Floats, first_sweep: int) -> None:
        selected = assignments[:, -first_sweep % self._stride :: self._stride].astype(np.int64)
        self._sweeps.extend(selected.swapaxes(0, 1))
        while len(self._sweeps) > 1 and len(self._sweeps) * self._sweeps[0].size > self._max_size:
            self._sweeps = [sweep.copy() for sweep in self._sweeps[::2]]
            self._stride *= 2

    def get_frequencies(self) -> SampleFrequencies:
        return SampleFrequencies(self._model, np.concatenate(self._sweeps).T)


def _compute_r_hat(means: Floats) -> float:
    """Compute R-hat from each chain's probabilities p. An indicator has variance p (1 - p)."""
    within_variance = (means * (1 - means)).mean(axis=0) + MIN_VARIANCE
    return math.sqrt(1 + (means.var(axis=0, ddof=1) / within_variance).max(initial=0))


def _compute_log_mean(log_values: Floats) -> float:
    return float(np.logaddexp.reduce(log_values)) - math.log(len(log_values))
