"""Approximate samples from a model whose junction tree does not fit."""

import math
from typing import Any, NamedTuple

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.model import FactorModel
from semx.inference.auto.portfolio import Portfolio
from semx.inference.auto.verification import has_coupled_zeros
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.options import Options
from semx.inference.sampling.chains import Chains
from semx.inference.sampling.estimation import DEFAULT_SECONDS, Estimation

# Each run keeps this fraction of the samples, so that runs of unequal weight need no duplicates.
RUN_SAMPLE_FRACTION = 0.5
# The samples that the predicted time of a shortest run yields, which scales the default time.
SAMPLES_PER_SHORT_RUN = 64
# Sampling stops at this standard error, divided by the square root of the sample count. That is a
# tenth of the noise in the frequency of a probability of 0.5 among independent samples.
SINGLE_SAMPLE_ERROR = 0.05
# Probabilities this close to 0 or 1 do not enter the effective sample size.
MIN_VARIANCE = 0.01
# The Gibbs chains and their sweeps on a model that is too large for the other samplers.
CHAIN_COUNT = 4
BURN_IN_SWEEPS = 50


class ChainSamples(NamedTuple):
    """``states`` has a row for each sample, and each has positive probability.

    ``diagnostics`` has the ``"method"`` and the ``"effective_sample_size"``, or NaN.
    """

    states: Ints
    converged: bool
    diagnostics: dict[str, Any]


def draw_chain_samples(model: FactorModel, sample_count: int, options: Options) -> ChainSamples:
    """Sample with the estimator that `auto` selects. An exact count gives independent samples."""
    if sample_count == 0:
        diagnostics = {"method": "exact", "effective_sample_size": 0.0}
        return ChainSamples(np.zeros((0, model.n_variables), np.int64), True, diagnostics)
    analysis = ModelAnalysis.from_options(model, options)
    portfolio, rng = (
        Portfolio(analysis, has_coupled_zeros(analysis)),
        np.random.default_rng(options.seed),
    )
    portfolio.run_pilots()
    compact, conditioner = portfolio.compact, portfolio.conditioner
    if compact and conditioner and (count := conditioner.exact_count):
        samples = count.draw_samples(compact.model.state_offsets, sample_count, rng)
        diagnostics = {"method": conditioner.method, "effective_sample_size": float(sample_count)}
        return ChainSamples(compact.expand_samples(samples).T.astype(np.int64), True, diagnostics)
    if (pilot := portfolio.select_best()) is None:
        return _draw_gibbs_samples(analysis, sample_count)
    sampler = pilot.sampler
    estimation = Estimation(sampler, options, 1 + int(RUN_SAMPLE_FRACTION * sample_count))
    seconds = DEFAULT_SECONDS + sampler.min_run_seconds * sample_count / SAMPLES_PER_SHORT_RUN
    estimation.run_rounds(analysis.budget, seconds, SINGLE_SAMPLE_ERROR / math.sqrt(sample_count))
    estimate = estimation.estimate
    if estimate and estimation.is_converged and estimate.mean.samples.shape[1] < sample_count:
        estimation.run_rounds(analysis.budget, seconds, 0.0)
    estimation = estimation if estimation.estimate else pilot
    estimate = estimation.estimate
    assert estimate is not None
    samples = estimate.mean.samples[:, :sample_count]
    variances = estimate.mean.marginals * (1 - estimate.mean.marginals)
    ratios = estimate.marginal_errors**2 / np.maximum(variances, MIN_VARIANCE)
    effective_size = 1 / (1 / samples.shape[1] + float(ratios.sum()) / max(1, len(ratios)))
    states = sampler.compact.expand_samples(samples).T.astype(np.int64)
    return ChainSamples(
        np.resize(states, (sample_count, model.n_variables)),
        estimation.is_converged and len(states) == sample_count,
        {"method": sampler.method, "effective_sample_size": effective_size},
    )


def _draw_gibbs_samples(analysis: ModelAnalysis, sample_count: int) -> ChainSamples:
    """Return consecutive states of a few annealed chains, repeated if the time limit expires."""
    model, budget = analysis.model, analysis.budget
    chains = Chains(model, CHAIN_COUNT, analysis.options.seed)
    chains.run_annealing(BURN_IN_SWEEPS, budget)
    if not chains.restart_infeasible_chains().any():
        chains.restart_from_map(analysis.options, budget)
    sweeps, totals = [chains.states.copy()], np.zeros((CHAIN_COUNT, len(model.log_unary)))
    while CHAIN_COUNT * len(sweeps) < sample_count and not budget.deadline.expired():
        chains.run_sweeps(np.ones(1), np.full(1, np.inf), totals)
        sweeps.append(chains.states.copy())
    states = np.resize(np.concatenate(sweeps), (sample_count, model.n_variables))
    return ChainSamples(states, False, {"method": "gibbs", "effective_sample_size": math.nan})
