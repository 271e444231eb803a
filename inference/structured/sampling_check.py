"""The check of BP's marginals on a structured model against Gibbs sampling."""

import dataclasses

import numpy as np

from semx.factors.binary_factors import ParityFactor
from semx.factors.errors import NoFeasibleAssignmentError
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.options import Options
from semx.inference.results import Beliefs, LogZKind
from semx.inference.sampling.agreement import (
    MAX_DIFFERENCE,
    NO_SAMPLES_FAILURE,
    compute_differences,
    is_disagreement,
    reject_beliefs,
)
from semx.inference.sampling.chains import predict_sweep_seconds
from semx.inference.sampling.compact import get_sampling_memory_limit
from semx.inference.sampling.gibbs import Gibbs, predict_chain_bytes
from semx.inference.structured.engine import get_factors
from semx.inference.warm_start import get_assignment

# The predicted time of sampling, at most; under a time limit, the fraction of its remainder.
SAMPLING_SECONDS = 1.0
SAMPLING_TIME_FRACTION = 0.8
# Fewer sweeps are too noisy to refute BP. More add little to a standard error of about 0.005.
MIN_SWEEP_COUNT = 100
MAX_SWEEP_COUNT = 10_000
# A difference counts if it exceeds this many standard errors, which 8 chains estimate roughly.
MIN_Z_SCORE = 6.0
# Chains that mixed replace BP if a probability differs by more than this.
MAX_NEGLIGIBLE_DIFFERENCE = 0.02
# A feasible assignment counts as decoded if BP gives each of its states this probability.
MIN_DECODED_PROBABILITY = 0.95


def check_by_sampling(
    model: FactorModel, beliefs: Beliefs, options: Options, budget: Budget
) -> Beliefs:
    """Return better samples, or `beliefs`, marked as not converged unless they are confirmed.

    Hard constraints can freeze the chains, so a decoded assignment needs no confirmation.
    """
    if beliefs.log_z_kind == LogZKind.EXACT:
        return beliefs
    failure = NO_SAMPLES_FAILURE
    if samples := _run_chains(model, options, budget):
        differences = compute_differences(beliefs, samples)
        is_significant = differences > MIN_Z_SCORE * samples.diagnostics["standard_errors"]
        difference = differences[is_significant].max(initial=0)
        is_confirmed = beliefs.converged and not is_disagreement(differences)
        if samples.converged and (difference > MAX_NEGLIGIBLE_DIFFERENCE or not is_confirmed):
            # The burn-in's estimate of log Z is rougher than that of converged messages.
            log_z = beliefs.log_z if beliefs.converged else samples.log_z
            return dataclasses.replace(samples, log_z=log_z, trace=beliefs.trace)
        if is_confirmed:
            return beliefs
        failure = f"Gibbs sampling differs by {differences.max():.2f}"
        if difference > MAX_DIFFERENCE:
            return reject_beliefs(beliefs, failure)
    if not beliefs.converged or _is_decoded(model, beliefs):
        return beliefs
    return reject_beliefs(beliefs, failure)


def _is_decoded(model: FactorModel, beliefs: Beliefs) -> bool:
    """Return whether `beliefs` concentrate on one feasible assignment, such as a codeword."""
    assignment = get_assignment(model, beliefs)
    probabilities = beliefs.marginals.flat[model.state_offsets[:-1] + assignment]
    is_certain = probabilities.min(initial=1) >= MIN_DECODED_PROBABILITY
    return bool(is_certain and model.log_value(assignment) > -np.inf)


def _run_chains(model: FactorModel, options: Options, budget: Budget) -> Beliefs | None:
    """Return the result of Gibbs sampling, or None if it cannot run within the limits."""
    # No change of one variable satisfies a parity check, so the chains would not move.
    has_parity = any(
        isinstance(group.definition, ParityFactor) for group in get_factors(model).groups
    )
    time_limit = budget.scale_time_limit(SAMPLING_TIME_FRACTION).get_time_limit()
    seconds = SAMPLING_SECONDS if time_limit is None else time_limit
    sweep_count = int(min(seconds / (Gibbs.chains * predict_sweep_seconds(model)), MAX_SWEEP_COUNT))
    if has_parity or sweep_count < MIN_SWEEP_COUNT:
        return None
    memory_limit = options.memory_limit
    if predict_chain_bytes(model, Gibbs.chains) > get_sampling_memory_limit(options):
        return None
    from semx.inference.structured.chains import StructuredChains  # slow to import

    sampler = Gibbs(burn_in=min(Gibbs.burn_in, sweep_count // 4))
    max_iter = sweep_count - sampler.burn_in
    options = Options(
        max_iter=max_iter, time_limit=time_limit, memory_limit=memory_limit, seed=options.seed
    )
    try:
        samples = sampler.run_chains(model, options, False, StructuredChains)
    except NoFeasibleAssignmentError:
        return None
    return samples if samples.iterations else None
