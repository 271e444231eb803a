"""Principal component analysis, and the affine maps that apply it."""

import numpy as np

# Only variances above this multiple of the mean are equalized. Full whitening overfits.
_WHITENING_FLOOR = 8.0


def fit_pca(samples: np.ndarray, ddof: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances and principal axes of (n, d) `samples`, in ascending order of variance.

    The axes are the columns of a (d, d) matrix. The covariance is normalized by ``n - ddof``.
    """
    variances, axes = np.linalg.eigh(np.cov(samples.T, ddof=ddof))
    return variances, axes


def fit_whitening(samples: np.ndarray) -> np.ndarray:
    """Return an affine map that centers (n, d) `samples` and equalizes their large variances.

    Its last row is the intercept, and its columns are in ascending order of variance.
    """
    variances, axes = fit_pca(samples, ddof=0)
    variance_floor = _WHITENING_FLOOR * variances.mean() + 1e-6
    matrix = axes * np.sqrt((1 + _WHITENING_FLOOR) / 2 / (variances.clip(min=0) + variance_floor))
    return np.vstack([matrix, -samples.mean(axis=0) @ matrix]).astype(np.float32)


def apply_affine(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Apply the affine map whose intercept is the last row of `weights`."""
    rows = points.reshape(-1, points.shape[-1]) @ weights[:-1] + weights[-1]
    return rows.reshape(*points.shape[:-1], weights.shape[1])
