"""The choice among estimates of one Z."""

import math
from collections.abc import Sequence

from semx.inference.sampling.estimation import MAX_STABLE_ERROR, Estimation

# An estimate is refuted by one that is greater by this many standard errors of each.
MAX_Z_SCORE = 3.0
# An unbiased estimate exceeds Z by this many nats with a probability below 1% (Markov).
MAX_OVERESTIMATE = 5.0


def select_estimation(estimations: Sequence[Estimation]) -> Estimation | None:
    """Return the most precise estimation that no other refutes, or else the greatest, if any.

    Missing a mode lowers an estimate, whereas a great overestimate is improbable. Unreliable
    estimations are compared by their median run, since one run can dominate the mean.
    """
    estimates = {item: item.estimate for item in estimations if item.estimate}
    min_log_z = max(
        (
            estimate.mean.log_z - min(MAX_Z_SCORE * estimate.log_z_error, MAX_OVERESTIMATE)
            for estimate in estimates.values()
        ),
        default=-math.inf,
    )

    def rank_estimation(estimation: Estimation) -> tuple[bool, float, float]:
        estimate = estimates[estimation]
        max_log_z = estimate.mean.log_z + MAX_Z_SCORE * estimate.log_z_error + MAX_STABLE_ERROR
        is_reliable = estimate.log_z_error <= MAX_STABLE_ERROR and max_log_z >= min_log_z
        score = -estimate.max_error if is_reliable else estimate.median_log_z
        return is_reliable, score, estimate.mean.log_z

    return max(estimates, key=rank_estimation, default=None)
