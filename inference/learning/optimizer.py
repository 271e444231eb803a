"""L-BFGS maximization of a log-likelihood with a quadratic penalty and lower bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

from semx.factors.arrays import Floats
from semx.factors.errors import InvalidOptionError
from semx.factors.validation import check_integers


@dataclass(frozen=True, eq=False)
class LearningResult:
    """The result of `learn` or `learn_classifier`.

    Attributes
    ----------
    weights : (weights,) float64
    log_likelihood : float
        The mean over the samples, with the backend's log Z.
    converged : bool
        Whether L-BFGS converged, and inference converged at `weights`.
    offset : float
        The classifier's bias; 0 from `learn`.
    """

    weights: Floats
    log_likelihood: float
    converged: bool
    offset: float = 0.0


type Callback = Callable[[LearningResult], object]


class LikelihoodEvaluation(NamedTuple):
    """The log-likelihood, summed over the samples, at one weight vector."""

    value: float
    gradient: Floats
    is_inference_converged: bool
    offset: float = 0.0


class LikelihoodOptimizer:
    """Validates the optimization parameters of `learn`, and maximizes a log-likelihood."""

    def __init__(
        self,
        weight_count: int,
        initial: ArrayLike,
        penalty: ArrayLike,
        lower: ArrayLike | None,
        steps: int,
        callback: Callback | None,
    ) -> None:
        if callback is not None and not callable(callback):
            raise InvalidOptionError(f"callback must be callable or None, got {callback!r:.60}")
        self._callback = callback
        check_integers(min_value=0, steps=steps)
        self._max_steps = steps
        self._initial = _broadcast_parameter(
            "initial", initial, weight_count, np.isfinite, "finite"
        )
        self._penalties = _broadcast_parameter(
            "penalty",
            penalty,
            weight_count,
            lambda values: (values >= 0) & (values < np.inf),
            "finite and non-negative",
        )
        self._lower_bounds = _broadcast_parameter(
            "lower",
            -np.inf if lower is None else lower,
            weight_count,
            lambda values: values < np.inf,
            "finite or -inf",
        )

    def maximize_likelihood(
        self, evaluate_likelihood: Callable[[Floats], LikelihoodEvaluation], sample_count: int
    ) -> LearningResult:
        """Maximize the penalized log-likelihood, divided by `sample_count`."""
        # Keyed by a hash of the weights, as a copy per evaluation could be large.
        diagnostics: dict[int, tuple[bool, float]] = {}

        def compute_loss(weights: Floats) -> tuple[float, Floats]:
            value, gradient, is_converged, offset = evaluate_likelihood(weights)
            diagnostics[hash(weights.tobytes())] = is_converged, offset
            penalty_gradient = self._penalties * (weights - self._initial)
            loss = float(penalty_gradient @ (weights - self._initial) / 2 - value)
            return loss / sample_count, (penalty_gradient - gradient) / sample_count

        def make_result(solution: optimize.OptimizeResult, is_optimal: bool) -> LearningResult:
            weights = solution.x.copy()
            is_inference_converged, offset = diagnostics[hash(weights.tobytes())]
            penalty = self._penalties @ (weights - self._initial) ** 2 / (2 * sample_count)
            converged = is_optimal and is_inference_converged
            return LearningResult(weights, float(penalty - solution.fun), converged, offset)

        # scipy selects the argument of a callback by this parameter's name.
        def report_iteration(intermediate_result: optimize.OptimizeResult) -> None:
            if self._callback is not None:
                response = self._callback(make_result(intermediate_result, False))
                if response is True or response is np.True_:
                    raise StopIteration

        if self._max_steps == 0:  # scipy would take one step.
            weights = np.maximum(self._initial, self._lower_bounds)
            loss, _ = compute_loss(weights)
            return make_result(optimize.OptimizeResult(x=weights, fun=loss), False)
        solution = optimize.minimize(
            compute_loss,
            self._initial,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(self._lower_bounds, np.inf),
            callback=report_iteration if self._callback is not None else None,
            options={"maxiter": self._max_steps, "maxfun": 2 * self._max_steps},
        )
        return make_result(solution, bool(solution.success))


def _broadcast_parameter(
    name: str,
    value: ArrayLike,
    weight_count: int,
    is_valid: Callable[[Floats], np.ndarray],
    requirement: str,
) -> Floats:
    try:
        values = np.broadcast_to(np.asarray(value, np.float64), weight_count)
    except TypeError, ValueError:
        raise InvalidOptionError(
            f"{name} must be a number or have shape ({weight_count},), got {value!r:.60}"
        ) from None
    valid_mask = is_valid(values)
    if not valid_mask.all():
        raise InvalidOptionError(f"{name} must be {requirement}, got {values[valid_mask.argmin()]}")
    return values
