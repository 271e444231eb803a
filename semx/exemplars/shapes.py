"""The outlines that the search tries, and their prior.

An outline is a rotated superellipse. Unlike a box, it fits a diagonal object without covering the
object's neighbors.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from semx.exemplars.features import normalize_rows

POINT_COUNT = 16
# Between an ellipse, at 2, and a rectangle.
_EXPONENT = 2.5
# The number of orientations of each elongation, which is the log of length over width.
_ORIENTATION_COUNTS = {0.0: 1, 0.35: 4, 0.7: 8, 1.05: 12, 1.4: 12, 1.9: 12, 2.4: 16}
# The search extends this far beyond the exemplars' elongations.
_ELONGATION_MARGIN = 0.4
# The distance between log sizes, and the number of steps beyond the exemplars' sizes.
_SIZE_STEP = 0.2
_EXTRA_SIZE_STEPS = 2
# Squared deviations of the exemplars' log sizes are increased by this, as a prior.
_SIZE_PRIOR_VARIANCE = 0.2**2
# The degrees of freedom of the log size's t-distribution. Perspective gives it heavy tails.
_SIZE_DEGREES_OF_FREEDOM = 3


@dataclass(frozen=True, eq=False)
class Outline:
    """An outline around the origin, whose length times width is 1.

    Attributes
    ----------
    elongation : complex
        The modulus is the log of length over width, and the argument is twice the orientation.
        Similar outlines have close values.
    points, normals : (POINT_COUNT, 2)
        Points on the outline, and their outward unit normals.
    extent : (2,)
        The width and height of the bounding box.
    """

    elongation: complex
    points: np.ndarray
    normals: np.ndarray
    extent: np.ndarray

    @classmethod
    def from_axes(cls, elongation: float, orientation: float) -> Self:
        semi_axes = np.exp([elongation / 2, -elongation / 2]) / 2
        cos, sin = math.cos(orientation), math.sin(orientation)
        rotation = np.array([[cos, -sin], [sin, cos]])
        # Each consecutive quarter of the points lies on one side.
        angles = (np.arange(POINT_COUNT) + 0.5) * math.tau / POINT_COUNT - math.pi / 4
        points = np.column_stack([np.cos(angles), np.sin(angles)])
        points /= np.linalg.norm(points, _EXPONENT, axis=1, keepdims=True)
        normals = normalize_rows(np.sign(points) * abs(points) ** (_EXPONENT - 1) / semi_axes)
        # The support function of a norm's unit ball is the dual norm.
        extent = 2 * np.linalg.norm(rotation * semi_axes, _EXPONENT / (_EXPONENT - 1), axis=1)
        return cls(
            elongation * complex(cos, sin) ** 2,
            points * semi_axes @ rotation.T,
            normals @ rotation.T,
            extent,
        )


OUTLINES = tuple(
    Outline.from_axes(elongation, index * math.pi / count)
    for elongation, count in _ORIENTATION_COUNTS.items()
    for index in range(count)
)


@dataclass(frozen=True, eq=False)
class ShapePrior:
    """The sizes and outlines to expect.

    Attributes
    ----------
    log_sizes : (n,)
        The logs of the exemplars' sizes, as fractions of their images' sizes.
    elongations : (n,) complex
        The exemplars' `Outline.elongation`.
    scale_std : float
        The uncertainty of the searched image's log scale.
    """

    log_sizes: np.ndarray
    elongations: np.ndarray
    scale_std: float = 0.0

    def list_outlines(self) -> list[Outline]:
        moduli = abs(self.elongations)
        low, high = moduli.min() - _ELONGATION_MARGIN, moduli.max() + _ELONGATION_MARGIN
        return [outline for outline in OUTLINES if low < abs(outline.elongation) < high]

    def list_sizes(self) -> np.ndarray:
        mean = self.log_sizes.mean()
        steps = (self.log_sizes - mean) / _SIZE_STEP
        margin = _EXTRA_SIZE_STEPS + round(self.scale_std / _SIZE_STEP)
        first, last = math.floor(steps.min()) - margin, math.ceil(steps.max()) + margin
        return np.exp(mean + _SIZE_STEP * np.arange(first, last + 1))

    def compute_size_penalty(self, log_size: np.ndarray | float) -> np.ndarray:
        variance = self.log_sizes.var() + _SIZE_PRIOR_VARIANCE / len(self.log_sizes)
        squared_deviation = (log_size - self.log_sizes.mean()) ** 2 / (variance + self.scale_std**2)
        return np.log1p(squared_deviation / _SIZE_DEGREES_OF_FREEDOM)

    def compute_outline_distance(self, outline: Outline) -> float:
        return float(abs(self.elongations - outline.elongation).min())
