"""The result type of the differentiable functions, and the checks that they share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import ImpossibleEvidenceError, InvalidEvidenceError, InvalidModelError
from semx.factors.validation import to_index_array

# One for each input array, with its shape, or None for an input that was not passed.
type Gradients = tuple[Floats | None, ...]


class Output(NamedTuple):
    """A value, and the map from a loss's gradient with respect to it to that for the inputs."""

    value: Floats
    compute_gradients: Callable[[Floats], Gradients]


def check_feasible(log_values: Floats, subject: str = "every assignment") -> None:
    """Raise `ImpossibleEvidenceError` if a sample's log value is -inf."""
    if log_values.min(initial=0) == -np.inf:
        raise make_impossible_error(int(log_values.argmin()), subject)


def make_impossible_error(sample: int, subject: str) -> ImpossibleEvidenceError:
    """Return the error for a `sample` in which `subject` has probability zero."""
    return ImpossibleEvidenceError(f"{subject} of sample {sample} has probability zero")


def validate_labels(
    labels: ArrayLike,
    shape: tuple[int, ...],
    state_counts: Ints | int,
    mask: np.ndarray | None = None,
) -> Ints:
    """Copy state indices of the given `shape`. Every negative value becomes -1, for hidden.

    A first axis of size -1 accepts any size. Labels outside `mask` may have any value.
    """
    try:
        states = to_index_array(labels, "labels")
    except InvalidModelError as error:
        raise InvalidEvidenceError(f"{error}; mark a hidden variable with -1") from None
    if shape[0] == -1:
        shape = len(states) if states.ndim == len(shape) else 1, *shape[1:]
    if states.shape != shape:
        raise InvalidEvidenceError(f"labels must have shape {shape}, got {states.shape}")
    invalid_mask = states >= state_counts
    if mask is not None:
        invalid_mask &= mask
    if invalid_mask.any():
        index = np.unravel_index(invalid_mask.argmax(), shape)
        raise InvalidEvidenceError(
            f"labels[{', '.join(map(str, index))}] must be below "
            f"{np.broadcast_to(state_counts, shape)[index]}, got {states[index]}"
        )
    return np.maximum(states, -1, out=states)
