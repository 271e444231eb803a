"""Parameter learning for Markov networks, with any backend's log Z instead of the exact one.

With ``trbp`` or ``ctrw``, log Z is replaced by a convex upper bound whose gradient is the
beliefs. On fully observed data the objective is then a concave lower bound on the likelihood
(Wainwright, Jaakkola and Willsky, AISTATS 2003).
"""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from semx.factors.arrays import Floats
from semx.factors.errors import InvalidEvidenceError, InvalidModelError, InvalidOptionError
from semx.factors.validation import to_float_array
from semx.inference.backends import Method
from semx.inference.learning.batches import InferenceJob, SingleJob
from semx.inference.learning.expectations import ExpectationSolver
from semx.inference.learning.linear_model import LinearModel
from semx.inference.learning.optimizer import (
    Callback,
    LearningResult,
    LikelihoodEvaluation,
    LikelihoodOptimizer,
)
from semx.inference.learning.samples import HIDDEN_STATE, Likelihood, is_data_frame

# Keeps the classifier's offset finite if all labels are 0, or all are 1.
_MIN_CLASS_FRACTION = 1e-9


def learn(
    models: LinearModel | Sequence[LinearModel],
    samples: Any,
    method: Method = "ctrw",
    *,
    initial: ArrayLike = 0.0,
    penalty: ArrayLike = 0.01,
    lower: ArrayLike | None = -np.inf,
    steps: int = 200,
    n_jobs: int | None = 1,
    callback: Callback | None = None,
    **options: Any,
) -> LearningResult:
    """Maximize the likelihood of observed states.

    Parameters
    ----------
    models : LinearModel, or one for each sample
        One for each sample defines a conditional model, whose features depend on an input.
    samples : DataFrame, (samples, variables) state indices, or a list of such rows
        A DataFrame has variable names as columns, and state names as values. A hidden variable
        is summed out: NaN or a missing column in a DataFrame, and otherwise -1.
    method : str or Backend
        A method that computes marginals and factor beliefs.
    initial, penalty, lower : number or (weights,) array
        The initial weights, the coefficient in the regularizer
        ``penalty * (weights - initial)**2 / 2``, and the lower bound on the weights.
    steps : int
        The maximum number of L-BFGS iterations.
    n_jobs : int or None
        The number of threads; None or -1 for all cores. The result does not depend on it.
    callback : callable, optional
        Receives a `LearningResult` after each iteration. Raising ``StopIteration`` or returning
        True ends the optimization.
    **options
        The fields of `Options`, and those of the backend.

    Warns
    -----
    ConvergenceWarning
        Once, if any inference run did not converge, unless ``tol=0``.
    """
    solver = ExpectationSolver(method, n_jobs, options)
    if not np.iterable(samples) or isinstance(samples, str):
        raise InvalidEvidenceError(f"samples must be a DataFrame or rows, got {samples!r:.60}")
    if isinstance(samples, np.ma.MaskedArray):
        samples = np.where(samples.mask, np.int64(HIDDEN_STATE), samples.data)
    elif not (is_data_frame(samples) or isinstance(samples, np.ndarray)):
        samples = list(samples)
    models = _validate_models(models, len(samples), "samples")
    optimizer = LikelihoodOptimizer(models[0].n_weights, initial, penalty, lower, steps, callback)
    constant, observed_features, jobs = Likelihood.from_samples(models, samples)
    batches = solver.plan_batches(jobs)

    def evaluate_likelihood(weights: Floats) -> LikelihoodEvaluation:
        results, is_converged = solver.solve_batches(batches, weights)
        value = constant + float(weights @ observed_features) + sum(part.value for part in results)
        gradient = sum((result.gradient for result in results), observed_features)
        return LikelihoodEvaluation(value, gradient, is_converged)

    result = optimizer.maximize_likelihood(evaluate_likelihood, len(samples))
    solver.warn_if_unconverged()
    return result


def learn_classifier(
    models: Sequence[LinearModel],
    labels: ArrayLike,
    method: Method = "ctrw",
    *,
    initial: ArrayLike = 0.0,
    penalty: ArrayLike = 0.01,
    lower: ArrayLike | None = -np.inf,
    steps: int = 200,
    temperature: float = 1.0,
    n_jobs: int | None = 1,
    callback: Callback | None = None,
    **options: Any,
) -> LearningResult:
    """Fit a binary classifier of networks, whose score is log Z.

    The log odds of a label are ``offset + temperature * log Z(weights / temperature)``: every
    variable is hidden. A low `temperature` fits the networks' MAP values. `labels` are between 0
    and 1. The other parameters and the warning are those of `learn`.
    """
    solver = ExpectationSolver(method, n_jobs, options)
    targets = _validate_labels(labels)
    models = _validate_models(models, len(targets), "labels")
    if not (isinstance(temperature, Real) and 0 < temperature < math.inf):
        raise InvalidOptionError(f"temperature must be positive and finite, got {temperature!r}")
    optimizer = LikelihoodOptimizer(models[0].n_weights, initial, penalty, lower, steps, callback)
    batches = [SingleJob(InferenceJob.from_model(model, 1, i)) for i, model in enumerate(models)]

    def evaluate_likelihood(weights: Floats) -> LikelihoodEvaluation:
        results, is_converged = solver.solve_batches(batches, weights / temperature)
        scores = temperature * np.array([result.value for result in results])
        expected_features = np.array([result.gradient for result in results])
        # The gradient is 0 at the optimal offset, so solving for it adds no gradient term.
        offset = _fit_offset(scores, targets)
        logits = scores + offset
        value = targets @ special.log_expit(logits) + (1 - targets) @ special.log_expit(-logits)
        gradient = (targets - special.expit(logits)) @ expected_features
        return LikelihoodEvaluation(value, gradient, is_converged, offset)

    result = optimizer.maximize_likelihood(evaluate_likelihood, len(targets))
    solver.warn_if_unconverged()
    return result


def _fit_offset(scores: Floats, targets: Floats) -> float:
    """Return the offset at which the mean predicted probability equals the mean target."""
    positive_fraction = np.clip(targets.mean(), _MIN_CLASS_FRACTION, 1 - _MIN_CLASS_FRACTION)
    prior_logit = special.logit(positive_fraction)
    return optimize.brentq(
        lambda offset: special.expit(scores + offset).mean() - positive_fraction,
        prior_logit - scores.max() - 1,
        prior_logit - scores.min() + 1,
    )


def _validate_models(models: Any, expected_count: int, target_name: str) -> list[LinearModel]:
    """Return a model for each target, from one model or an iterable."""
    models = list(models) if isinstance(models, Iterable) else [models] * expected_count
    if not expected_count or len(models) != expected_count:
        raise InvalidOptionError(f"got {len(models)} models for {expected_count} {target_name}")
    for model in models:
        if not isinstance(model, LinearModel):
            raise InvalidModelError(f"models must be LinearModels, got {type(model).__name__}")
    weight_counts = {model.n_weights for model in set(models)}
    if len(weight_counts) > 1:
        raise InvalidModelError(f"models must have equal n_weights, got {sorted(weight_counts)}")
    if weight_counts == {0}:
        raise InvalidModelError("models must have at least one weight, got n_weights=0")
    return models


def _validate_labels(labels: ArrayLike) -> Floats:
    targets = to_float_array(labels, "labels")
    if targets.ndim != 1:
        raise InvalidOptionError(f"labels must have shape (n,), got {targets.shape}")
    valid_mask = (targets >= 0) & (targets <= 1)
    if not valid_mask.all():
        raise InvalidOptionError(
            f"labels must be between 0 and 1, got {targets[valid_mask.argmin()]}"
        )
    return targets
