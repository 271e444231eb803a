"""Parts as the components of a Gaussian mixture over interest point positions."""

import math
from typing import TYPE_CHECKING

import numpy as np

from semx.factors.gaussian import compute_half_mahalanobis, compute_log_normalizers
from semx.factors.parts import PartLayout

if TYPE_CHECKING:
    from sklearn.mixture import GaussianMixture

# The mixture sizes that are compared. Each costs one run of EM.
_PART_COUNTS = (1, 2, 4, 6, 8, 10, 12, 15)
# Description length favors more parts as points are added, so all views use this sample size.
_MAX_POINT_COUNT = 3000
# Fewer distinct points do not determine a part's covariance.
_MIN_POINTS_PER_PART = 25
# In object sizes. It keeps a component from collapsing onto repeated points.
_MIN_PART_STD = 0.04
# A two-dimensional mean and a symmetric covariance.
_PARAMETERS_PER_PART = 5


def fit_part_mixture(positions: np.ndarray, seed: int) -> PartLayout:
    """Return the mixture with the minimum description length, with Delaunay edges."""
    # scikit-learn is slow to import, and the other presets do not need it.
    from sklearn.mixture import GaussianMixture

    if len(positions) > _MAX_POINT_COUNT:
        positions = np.random.default_rng(seed).choice(positions, _MAX_POINT_COUNT, replace=False)
    distinct_count = len(np.unique(positions, axis=0))
    if distinct_count < 2:
        # One part with the variance of a uniform distribution over the box.
        return PartLayout.from_structure([[0, 0]], [np.eye(2) / 12])
    mixtures = [
        GaussianMixture(
            part_count, reg_covar=_MIN_PART_STD**2, random_state=seed, init_params="k-means++"
        ).fit(positions)
        for part_count in _PART_COUNTS
        if part_count == 1 or part_count * _MIN_POINTS_PER_PART <= distinct_count
    ]
    best_mixture = min(
        mixtures, key=lambda mixture: _compute_description_length(mixture, positions)
    )
    order = np.argsort(best_mixture.means_[:, 0])
    return PartLayout.from_structure(best_mixture.means_[order], best_mixture.covariances_[order])


def _compute_description_length(mixture: GaussianMixture, positions: np.ndarray) -> float:
    """Return the message length of `mixture` and `positions` in nats (Figueiredo and Jain 2002).

    The precision of each part's parameters depends on the number of points in that part.
    """
    point_count, part_count = len(positions), mixture.n_components
    log_part_sizes = np.log(np.maximum(point_count * mixture.weights_ / 12, 1)).sum()
    component_cost = _PARAMETERS_PER_PART * (log_part_sizes + part_count)
    weight_cost = part_count * (math.log(point_count / 12) + 1)
    return float((component_cost + weight_cost) / 2 - point_count * mixture.score(positions))


def assign_parts(layout: PartLayout, positions: np.ndarray) -> np.ndarray:
    """Return the index of the part with the highest density at each of (n, 2) `positions`."""
    half_distances = compute_half_mahalanobis(positions[:, None] - layout.means, layout.precisions)
    return (compute_log_normalizers(layout.covariances) - half_distances).argmax(axis=1)
