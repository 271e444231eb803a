"""Softmax regression with soft targets, and its update from a sample of the previous data."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from semx.features.pca import apply_affine

# L-BFGS needs few iterations on whitened tokens.
_MAX_ITERATIONS = 40
# The value of the constant feature. A value above 1 reduces the penalty on the intercepts.
_INTERCEPT_SCALE = np.float32(3)
# If the data shrinks by more than this factor, the previous data's gradient is scaled down, since
# its sampling noise would outweigh the remaining data.
_MAX_SHRINK_FACTOR = 2


class LabeledFeatures(NamedTuple):
    """(n, d) `features` and (n, classes) `targets`. The sum of a target row is its weight."""

    features: np.ndarray
    targets: np.ndarray


def fit_softmax(
    data: LabeledFeatures,
    regularization: float,
    prior_mean: np.ndarray | None = None,
    initial_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the (d + 1, classes) weights that minimize the mean cross-entropy and an L2 penalty.

    The penalty is on the distance from `prior_mean`, by default 0. scikit-learn supports neither
    that nor soft targets.
    """
    features, targets = data
    design_matrix = np.column_stack([features, np.full(len(features), _INTERCEPT_SCALE)])
    sample_weights, total_weight = targets.sum(axis=1, keepdims=True), max(float(targets.sum()), 1)
    scales = np.append(np.ones(features.shape[1]), _INTERCEPT_SCALE)[:, None].astype(np.float32)
    zeros = np.zeros((len(scales), targets.shape[1]), np.float32)
    scaled_mean = zeros if prior_mean is None else prior_mean / scales

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = parameters.reshape(zeros.shape).astype(np.float32)
        logits = design_matrix @ weights
        logits -= logits.max(axis=1, keepdims=True)
        exponentials = np.exp(logits)
        normalizers = exponentials.sum(axis=1, keepdims=True)
        cross_entropy = (
            np.vdot(sample_weights, np.log(normalizers)) - np.vdot(targets, logits)
        ) / total_weight
        residuals = exponentials * (sample_weights / normalizers) - targets
        gradient = design_matrix.T @ residuals / total_weight
        gradient += regularization * (weights - scaled_mean)
        offsets = parameters - scaled_mean.ravel()
        penalty = regularization * offsets @ offsets / 2
        return float(cross_entropy) + penalty, gradient.ravel().astype(float)

    solution = minimize(
        compute_loss,
        (zeros if initial_weights is None else initial_weights / scales).ravel().astype(float),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATIONS},
    )
    return solution.x.reshape(zeros.shape).astype(np.float32) * scales


def update_softmax(
    previous_weights: np.ndarray,
    replay_features: np.ndarray,
    replay_weights: np.ndarray,
    retracted: LabeledFeatures,
    added: LabeledFeatures,
    regularization: float,
    previous_regularization: float,
) -> np.ndarray:
    """Approximate `fit_softmax` on the previous data, minus `retracted`, plus `added`.

    This is the K-prior of Khan and Swaroop (2021), "Knowledge-Adaptation Priors". The previous
    optimum determines the previous data's gradient there exactly, so the replay sample supplies
    only the curvature, and an update without new information leaves the weights unchanged.

    Parameters
    ----------
    previous_weights : (d + 1, previous classes) float32
        The targets may have further classes.
    replay_features, replay_weights : (n, d) and (n,)
        A weighted sample of the previous data without `retracted`. It needs no targets.
    """
    padding = (0, 0), (0, added.targets.shape[1] - previous_weights.shape[1])
    padded_weights = np.pad(previous_weights, padding)

    def predict(features: np.ndarray) -> np.ndarray:
        return np.pad(softmax(apply_affine(features, previous_weights), axis=1), padding)

    previous_total = float(replay_weights.sum() + retracted.targets.sum())
    updated_total = float(replay_weights.sum() + added.targets.sum())
    if not updated_total:
        return padded_weights
    gradient_scale = min(1, _MAX_SHRINK_FACTOR * updated_total / max(previous_total, 1))
    # These rows sum to 0, so their loss is linear: it subtracts the retracted data's gradient.
    retracted_weights = retracted.targets.sum(axis=1, keepdims=True)
    retraction_targets = predict(retracted.features) * retracted_weights - retracted.targets
    data = LabeledFeatures(
        np.concatenate([replay_features, retracted.features, added.features], dtype=np.float32),
        np.concatenate(
            [
                predict(replay_features) * replay_weights[:, None],
                retraction_targets * gradient_scale,
                added.targets,
            ],
            dtype=np.float32,
        ),
    )
    penalty_ratio = previous_regularization * previous_total / (regularization * updated_total)
    prior_mean = padded_weights * (penalty_ratio * gradient_scale)
    return fit_softmax(data, regularization, prior_mean, padded_weights)
