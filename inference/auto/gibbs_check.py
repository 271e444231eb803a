"""The check of converged messages against Gibbs sampling, where the other samplers fail.

Their weights degenerate on a large model. Single-site chains need no weights and no table copies.
"""

import dataclasses

from semx.factors.errors import NoFeasibleAssignmentError
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.options import Options
from semx.inference.results import Beliefs
from semx.inference.sampling.agreement import (
    NO_SAMPLES_FAILURE,
    compute_differences,
    is_disagreement,
    reject_beliefs,
)
from semx.inference.sampling.chains import predict_sweep_seconds
from semx.inference.sampling.gibbs import Gibbs, predict_chain_bytes

# The predicted time of all runs when there is no time limit.
DEFAULT_SECONDS = 4.0
# Enough chains for R-hat. More would shorten the runs that fit the time.
CHAIN_COUNT = 4
# The sweeps of successive runs. The first suffices if the unaries dominate.
SWEEP_COUNTS = (32, 128, 512, 2048, 8192)
BURN_IN_FRACTION = 0.25


def check_by_gibbs(analysis: ModelAnalysis, beliefs: Beliefs) -> Beliefs:
    """Run longer and longer chains until they agree with `beliefs`, or mix and replace them.

    If neither happens within the limits, `beliefs` are marked as not converged.
    """
    model, budget, failure = analysis.model, analysis.budget, NO_SAMPLES_FAILURE
    if predict_chain_bytes(model, CHAIN_COUNT) > analysis.working_memory_limit:
        return reject_beliefs(beliefs, f"{failure} within memory_limit")
    sweep_seconds = CHAIN_COUNT * predict_sweep_seconds(model)
    remaining_sweeps, previous_count = int(budget.get_seconds(DEFAULT_SECONDS) / sweep_seconds), 0
    for planned_count in SWEEP_COUNTS:
        sweep_count = min(planned_count, remaining_sweeps)
        if sweep_count < max(SWEEP_COUNTS[0], previous_count + 1):
            break
        remaining_sweeps, previous_count = remaining_sweeps - sweep_count, sweep_count
        if (samples := _run_chains(analysis, sweep_count)) is None:
            break
        differences = compute_differences(beliefs, samples)
        if not is_disagreement(differences):
            return beliefs
        if samples.converged:
            # The burn-in's estimate of log Z is rougher than that of converged messages.
            return dataclasses.replace(
                samples,
                log_z=beliefs.log_z,
                log_z_bounds=beliefs.log_z_bounds,
                log_z_standard_error=beliefs.log_z_standard_error,
                trace=beliefs.trace,
            )
        failure = f"Gibbs sampling differs by {differences.max():.2f}, and has not mixed"
    return reject_beliefs(beliefs, failure)


def _run_chains(analysis: ModelAnalysis, sweep_count: int) -> Beliefs | None:
    """Return the result of `sweep_count` sweeps, or None if the run is incomplete."""
    sampler = Gibbs(CHAIN_COUNT, int(BURN_IN_FRACTION * sweep_count))
    options = Options(
        max_iter=sweep_count - sampler.burn_in,
        time_limit=analysis.budget.get_time_limit(),
        memory_limit=analysis.options.memory_limit,
        seed=analysis.options.seed,
    )
    try:
        samples = sampler.run_chains(analysis.model, options, use_map_start=False)
    except NoFeasibleAssignmentError:
        return None
    return samples if samples.iterations == options.max_iter else None
