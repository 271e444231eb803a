"""Systematic resampling of weighted particles (Kitagawa 1996)."""

import math

import numpy as np

from semx.factors.arrays import Floats, Ints

# Particles are resampled when their effective number falls below this fraction of their number.
MIN_EFFECTIVE_FRACTION = 0.6


def compute_effective_fraction(log_weights: Floats) -> float:
    """Return the effective sample size, divided by the number of particles."""
    weights = np.exp(log_weights - log_weights.max()).ravel()
    return float(weights.mean() ** 2 / (weights * weights).mean())


def draw_ancestors(log_weights: Floats, rng: np.random.Generator) -> tuple[Ints, float]:
    """Return the indices of the particles that survive, and the logarithm of the mean weight."""
    max_log_weight, particle_count = float(log_weights.max()), log_weights.size
    cumulative = np.exp(log_weights - max_log_weight).cumsum()
    thresholds = (np.arange(particle_count) + (1 - rng.random())) / particle_count
    ancestors = np.searchsorted(cumulative, thresholds * cumulative[-1])
    return ancestors, max_log_weight + math.log(cumulative[-1] / particle_count)
