"""Models with a variable for each pixel."""

import numpy as np
from numpy.typing import ArrayLike

from semx.factors.arrays import Ints
from semx.factors.errors import InvalidModelError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.factors.pairwise_tables import potts
from semx.factors.validation import MAX_ENTRIES, check_integers, to_float_array


def grid_edges(rows: int, columns: int) -> Ints:
    """Return the ``(m, 2)`` edges of a grid with variable ``r * columns + c`` at row r, column c.

    Horizontal edges come first, then vertical edges, each in row-major order.
    """
    check_integers(rows=rows, columns=columns)
    if int(rows) * int(columns) > MAX_ENTRIES:
        raise InvalidOptionError(
            f"rows * columns must be at most {MAX_ENTRIES}, got {rows} * {columns}"
        )
    indices = np.arange(rows * columns).reshape(rows, columns)
    endpoints = (indices[:, :-1], indices[:, 1:]), (indices[:-1], indices[1:])
    return np.concatenate(
        [np.column_stack([tail.ravel(), head.ravel()]) for tail, head in endpoints]
    )


def contrast_grid(
    log_unary: ArrayLike, image: ArrayLike, penalty: float = 1.0, floor: float = 0.05
) -> FactorModel:
    """Build a contrast-sensitive Potts model on `grid_edges`.

    Different labels on neighbors of colors a and b cost
    ``penalty * (floor + exp(-beta * |a - b|^2))``, where ``1 / beta`` is twice the mean of
    ``|a - b|^2`` (Boykov and Jolly 2001).

    Parameters
    ----------
    log_unary : (rows, columns, labels) array
    image : (rows, columns) or (rows, columns, channels) array
    penalty, floor : float
    """
    unary = to_float_array(log_unary, "log_unary")
    pixels = np.atleast_3d(to_float_array(image, "image"))
    if unary.ndim != 3 or pixels.shape[:-1] != unary.shape[:-1] or not np.isfinite(pixels).all():
        raise InvalidModelError(
            "expected log_unary of shape (rows, columns, labels) and a finite image of that size, "
            f"not shapes {unary.shape} and {np.shape(image)}"
        )
    if not np.isfinite(floor):
        raise InvalidOptionError(f"floor must be finite, got {floor!r}")
    rows, columns, label_count = unary.shape
    gradients = np.diff(pixels, axis=1), np.diff(pixels, axis=0)
    squared_differences = np.concatenate(
        [np.einsum("ijk,ijk->ij", gradient, gradient).ravel() for gradient in gradients]
    )
    total = squared_differences.sum()
    beta = len(squared_differences) / (2 * total) if total else 0
    return FactorModel.from_pairwise(
        unary.reshape(rows * columns, label_count),
        grid_edges(rows, columns),
        potts(label_count, penalty),
        log=True,
        strengths=floor + np.exp(-beta * squared_differences),
    )
