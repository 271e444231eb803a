"""The parameters of a trained shape model, and the interfaces of its part evidence."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from semx.boxes import Box, get_box_extent, get_unit_extent
from semx.factors.parts import Candidates, PartLayout

# The location-scale prior is a Student's t. Its heavy tails allow a high score at any location.
_DEGREES_OF_FREEDOM = 4.0
# Regularizes the prior when all training objects have the same location and size.
_MIN_PRIOR_STD = 0.05
# The quantile of the training sizes that serves as their minimum, which excludes outliers.
_MIN_SIZE_QUANTILE = 0.15
# In pixels. A smaller tile cannot contain several objects of the minimum size.
MIN_TILE_SIZE = 48.0


@dataclass(frozen=True, eq=False)
class ShapeView:
    """The part layout of one class from one viewpoint.

    Attributes
    ----------
    aspect : float
        Width over height of the view's mean box. `layout` fills such a box of size 1.
    log_prior : float
        0 for the class's most frequent view; lower for a view that consists mostly of mirrored
        objects.
    log_odds_offset : float, optional
        Added to the log odds of a rare class's detections. Classification does not use it.
    """

    label: str
    name: str
    aspect: float
    layout: PartLayout
    log_prior: float
    log_odds_offset: float | None = None

    def compute_scale(self, box: Box) -> np.ndarray:
        """Return the (x, y) factors that scale `layout` to `box`."""
        return get_box_extent(box) / get_unit_extent(self.aspect)


@dataclass(frozen=True, eq=False)
class LocationScalePrior:
    """The distribution of the locations and sizes of one class's training objects.

    Attributes
    ----------
    mean, std : (3,) float64
        The moments of a box's center (x, y) and log size, relative to its image.
    min_size, median_size : float
        A low quantile and the median of the sizes, in pixels.
    min_size_fraction : float
        A low quantile of the object size divided by the image size.
    """

    mean: np.ndarray
    std: np.ndarray
    min_size: float
    median_size: float
    min_size_fraction: float

    @classmethod
    def from_boxes(cls, boxes: np.ndarray, image_sizes: np.ndarray) -> Self:
        """Fit the prior to (n, 4) `boxes`, in images with (n, 2) widths and heights."""
        coordinates = _to_location_scale(boxes, image_sizes)
        # Mirror images are equally likely, so the mean is on the image's vertical axis.
        mean = coordinates.mean(axis=0) * (0, 1, 1)
        std = np.sqrt(((coordinates - mean) ** 2).mean(axis=0) + _MIN_PRIOR_STD**2)
        sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
        min_size, median_size = np.quantile(sizes, [_MIN_SIZE_QUANTILE, 0.5]).tolist()
        min_size_fraction = float(np.exp(np.quantile(coordinates[:, 2], _MIN_SIZE_QUANTILE)))
        return cls(mean, std, min_size, median_size, min_size_fraction)

    def compute_log_prior(
        self, boxes: np.ndarray, image_size: np.ndarray, tile_ratio: float
    ) -> np.ndarray:
        """Return the Student's t log density of (n, 4) `boxes`, relative to its mode."""
        coordinates = _to_location_scale(boxes, image_size) + np.array([0, 0, math.log(tile_ratio)])
        squared_distances = (((coordinates - self.mean) / self.std) ** 2).sum(axis=1)
        return -(_DEGREES_OF_FREEDOM + 3) / 2 * np.log1p(squared_distances / _DEGREES_OF_FREEDOM)


def _to_location_scale(boxes: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Return each box's offset from the image center and its log size, in image units."""
    corners = boxes.reshape(-1, 2, 2) / image_sizes.reshape(-1, 1, 2)
    log_sizes = np.log((corners[:, 1] - corners[:, 0]).prod(axis=1)) / 2
    return np.column_stack([corners.mean(axis=1) - 0.5, log_sizes])


@dataclass(frozen=True)
class Calibration:
    """Logistic regressions from scores to log odds. Each lists its weights, then its intercept.

    Attributes
    ----------
    vote, joint
        The log odds that a box is a true positive, from its vote score or its joint score.
    presence
        The log odds that an image contains a class, from the shape stage's log odds and the
        ranking score.
    refined_vote, refined_joint : optional
        With a box refinement network, the log odds that a box matches an object, from its vote
        score or its joint score, and its quality logit.
    scene : optional
        With a box refinement network, a detection's log odds from those of its belief.
    """

    vote: tuple[float, float]
    joint: tuple[float, float]
    presence: tuple[float, float, float]
    refined_vote: tuple[float, float, float] | None = None
    refined_joint: tuple[float, float, float] | None = None
    scene: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class ShapeModel:
    """The trained parameters of the semi-explicit shape model.

    Attributes
    ----------
    priors : tuple of LocationScalePrior
        One for each of `labels`.
    evidence : EvidenceModel
        Its view indices refer to `views`.
    graph : str
        The name of the structure that connects each view's parts.
    tile_size : float, optional
        The size of the tiles that training split its images into.
    """

    preset: str
    labels: tuple[str, ...]
    priors: tuple[LocationScalePrior, ...]
    views: tuple[ShapeView, ...]
    evidence: EvidenceModel
    calibration: Calibration
    graph: str
    tile_size: float | None = None

    def get_tile_ratio(self, image_size: np.ndarray) -> float:
        """Return the size of an image of (width, height) divided by `tile_size`, or at least 1."""
        return max(math.sqrt(image_size.prod()) / (self.tile_size or math.inf), 1.0)

    @functools.cached_property
    def view_class_indices(self) -> np.ndarray:
        """The class index of each view."""
        class_indices = {label: index for index, label in enumerate(self.labels)}
        return np.array([class_indices[view.label] for view in self.views])

    def compute_class_scores(self, view_scores: np.ndarray) -> np.ndarray:
        """Return the maximum of each class's `view_scores`."""
        scores = np.full(len(self.labels), -np.inf)
        np.maximum.at(scores, self.view_class_indices, view_scores)
        return scores


class ViewEvidence(Protocol):
    """The evidence for the parts of one view in one image. Coordinates are in image pixels."""

    def find_peaks(self, sizes: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 4) boxes at the local maxima of the unfiltered votes, and their scores."""

    def find_candidates(self, peak_box: Box) -> Candidates:
        """Return the candidate part locations for objects near `peak_box` and of its shape."""

    def regress_box(self, box: Box) -> Box:
        """Return a more accurate box for a detected object."""


class ImageEvidence(Protocol):
    """The evidence for all views in one image. View indices refer to `ShapeModel.views`."""

    def compute_view_scores(self) -> np.ndarray:
        """Return the bag-of-words score of each view, for the ranking stage."""

    def compute_view_evidence(self, views: dict[int, ShapeView]) -> Sequence[ViewEvidence]:
        """Return the part evidence of `views`, which maps view indices to views."""


class EvidenceModel(Protocol):
    """The trained map from features to parts. Its dataclass fields are stored with the model."""

    @property
    def part_counts(self) -> list[int]:
        """The number of parts that each view's layout must have."""

    def compute_evidence(
        self, image: np.ndarray, sizes: Sequence[float], tile_ratio: float = 1.0
    ) -> ImageEvidence:
        """Extract the features of an 8-bit image, for objects of `sizes`.

        `tile_ratio` is the value of `ShapeModel.get_tile_ratio`.
        """


@runtime_checkable
class ScalableEvidence(Protocol):
    """An `EvidenceModel` or a part classifier that may support `scale_resolution`."""

    def scale_resolution(self, factor: float) -> Any: ...


def scale_resolution[Evidence](evidence: Evidence, factor: float) -> Evidence | None:
    """Return `evidence` with `factor` times the resolution, or None if object sizes set that."""
    return evidence.scale_resolution(factor) if isinstance(evidence, ScalableEvidence) else None
