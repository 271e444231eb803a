"""The tolerance within which an independent estimate confirms approximate marginals."""

import dataclasses

import numpy as np

from semx.factors.arrays import Floats
from semx.inference.results import Beliefs

# Two estimates disagree if one probability differs by more. This allows for sampling noise.
MAX_DIFFERENCE = 0.2
# They also disagree if the root mean square difference of all probabilities is greater.
MAX_RMS_DIFFERENCE = 0.05
NO_SAMPLES_FAILURE = "no sampler produced an independent estimate"


def compute_differences(beliefs: Beliefs, reference: Beliefs) -> Floats:
    """Return the absolute difference of each probability."""
    return np.abs(beliefs.marginals.flat - reference.marginals.flat)


def compute_rms(values: Floats) -> float:
    """Return the root mean square of `values`."""
    return float(np.sqrt(np.mean(values**2)))


def is_disagreement(differences: Floats) -> bool:
    """Return whether `differences` exceed `MAX_DIFFERENCE` or `MAX_RMS_DIFFERENCE`."""
    return bool(differences.max() > MAX_DIFFERENCE or compute_rms(differences) > MAX_RMS_DIFFERENCE)


def reject_beliefs(beliefs: Beliefs, failure: str) -> Beliefs:
    """Mark `beliefs` as not converged. An earlier ``"check_failure"`` takes precedence."""
    diagnostics = {"check_failure": failure, **beliefs.diagnostics}
    return dataclasses.replace(beliefs, converged=False, diagnostics=diagnostics)
