"""The evidence for parts in an image: the density of the votes that words cast for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from semx.boxes import Box, get_box_center, get_box_size, get_unit_extent
from semx.detection.model import ShapeView, ViewEvidence
from semx.detection.peaks import find_local_maxima
from semx.detection.voting import BANDWIDTH, compute_vote_map
from semx.factors.parts import Candidates
from semx.presets.paper.part_votes import PartVotes

# The step of the vote maps and the standard deviation of a vote's kernel, in object sizes.
_VOTE_STD = 0.08
# An object of at least this fraction of the image's size is also proposed at the image's center.
_WHOLE_IMAGE_FRACTION = 0.9
# A network contains the candidates that vote within this many map steps of its peak.
_REGION_RADIUS_STEPS = 10
# The rows of one part's map in a stack of maps. The padding exceeds the radius of a vote's kernel.
_PART_MAP_HEIGHT = 2 * _REGION_RADIUS_STEPS + 6
# Inference time is quadratic in this number.
_MAX_CANDIDATES_PER_PART = 8


class SizeEvidence(NamedTuple):
    """An image's votes for one object size, and the factor from their density to log evidence."""

    votes: PartVotes
    feature_count: int
    gain: float


@dataclass(frozen=True, eq=False)
class VoteEvidence:
    """The `ImageEvidence` of an image of (width, height) `image_size`."""

    image_size: np.ndarray
    evidence_by_size: dict[float, SizeEvidence]

    @property
    def vote_count(self) -> int:
        return sum(len(evidence.votes.weights) for evidence in self.evidence_by_size.values())

    def compute_view_scores(self) -> np.ndarray:
        """Return the naive Bayes log likelihood ratio of each view, per feature."""
        size_evidence = self.evidence_by_size.values()
        log_ratios = np.sum([evidence.votes.view_log_ratios for evidence in size_evidence], axis=0)
        return log_ratios / max(sum(evidence.feature_count for evidence in size_evidence), 1)

    def compute_view_evidence(self, views: dict[int, ShapeView]) -> list[ViewEvidence]:
        return [_ViewVoteEvidence(self, view, view_index) for view_index, view in views.items()]

    def get_nearest_size(self, size: float) -> float:
        """Return the key of `evidence_by_size` that is nearest to `size`."""
        return min(self.evidence_by_size, key=lambda key: abs(math.log(key / size)))


@dataclass(frozen=True, eq=False)
class _ViewVoteEvidence:
    image_evidence: VoteEvidence
    view: ShapeView
    view_index: int
    _votes_by_size: dict[float, tuple[np.ndarray, ...]] = field(default_factory=dict)

    def find_peaks(self, sizes: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        boxes, vote_scores = [], []
        half_extent = get_unit_extent(self.view.aspect) / 2
        for size in sorted(set(map(self.image_evidence.get_nearest_size, sizes))):
            _, centers, weights = self._get_votes(size)
            image_size = self.image_evidence.image_size / size
            density = _compute_density(centers, weights, image_size / _VOTE_STD)
            rows, columns = find_local_maxima(density, 0)
            peaks, peak_scores = _refine_maxima(density, rows, columns), density[rows, columns]
            if len(peaks) and image_size.prod() * _WHOLE_IMAGE_FRACTION**2 <= 1:
                # The location prior of whole-image boxes is narrower than the error of a peak.
                peaks = np.vstack([peaks, image_size / (2 * _VOTE_STD)])
                center_score = cv2.getRectSubPix(density, (1, 1), peaks[-1].tolist())
                peak_scores = np.append(peak_scores, center_score)
            peaks *= _VOTE_STD
            boxes.append(np.hstack([peaks - half_extent, peaks + half_extent]) * size)
            vote_scores.append(peak_scores)
        return np.concatenate(boxes), np.concatenate(vote_scores)

    def find_candidates(self, peak_box: Box) -> Candidates:
        """Return each part's expected position at the peak, and the nearest modes of its votes."""
        size = self.image_evidence.get_nearest_size(get_box_size(peak_box))
        means = self.view.layout.means
        peak, radius = get_box_center(peak_box) / (size * _VOTE_STD), _REGION_RADIUS_STEPS
        # Each part has a map of the object centers that its votes imply, with `peak` at its origin.
        origins = radius + np.outer(np.arange(len(means)), (0, _PART_MAP_HEIGHT))
        parts, centers, weights = self._get_votes(size)
        rows = np.flatnonzero(np.abs(centers[:, 1] - peak[1]) < radius)
        density = _compute_density(
            centers[rows] - peak + origins[parts[rows]],
            weights[rows] * len(means),
            origins[-1] + (radius, radius + 2),
        )
        is_candidate = np.zeros(density.shape, bool)
        is_candidate[find_local_maxima(density, 0)] = True
        is_candidate[origins[:, 1], origins[:, 0]] = True
        rows, columns = np.nonzero(is_candidate & (density > 0))
        parts = rows // _PART_MAP_HEIGHT
        offsets = np.column_stack([columns, rows]) - origins[parts]
        positions = ((peak + offsets) * _VOTE_STD + means[parts]) * size
        candidates = Candidates(parts, positions, density[rows, columns].astype(float))
        distances = np.hypot(*offsets.T)
        return candidates[select_nearest_rows(parts, distances, _MAX_CANDIDATES_PER_PART)]

    def regress_box(self, box: Box) -> Box:
        """Return `box` unchanged: the paper has no box regression."""
        return box

    def _get_votes(self, size: float) -> tuple[np.ndarray, ...]:
        """Return the parts, object centers in map steps, and log evidence of the view's votes."""
        if size not in self._votes_by_size:
            votes, _, gain = self.image_evidence.evidence_by_size[size]
            rows = slice(*votes.view_starts[self.view_index : self.view_index + 2])
            parts = votes.parts[rows]
            centers = votes.positions[rows] - self.view.layout.means.take(parts, axis=0)
            weights = votes.weights[rows].astype(float) * gain
            self._votes_by_size[size] = parts, centers / _VOTE_STD, weights
        return self._votes_by_size[size]


def select_nearest_rows(parts: np.ndarray, distances: np.ndarray, max_count: int) -> np.ndarray:
    """Return the rows with the `max_count` lowest `distances` of each part, sorted by part."""
    order = np.lexsort((distances, parts))
    ranks_in_part = np.arange(len(order)) - np.searchsorted(parts[order], parts[order])
    return order[ranks_in_part < max_count]


def _compute_density(points: np.ndarray, weights: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Return the density of `points` at integer coordinates up to `extent`, with a unit kernel."""
    return compute_vote_map(points * BANDWIDTH, weights, extent * BANDWIDTH)


def _refine_maxima(density: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the (x, y) of local maxima, from a parabola through three entries on each axis."""
    padded = cv2.copyMakeBorder(density, 1, 1, 1, 1, cv2.BORDER_REFLECT_101)
    before = np.array([padded[rows + 1, columns], padded[rows, columns + 1]])
    after = np.array([padded[rows + 1, columns + 2], padded[rows + 2, columns + 1]])
    curvatures = np.maximum(2 * density[rows, columns] - before - after, np.finfo(np.float32).tiny)
    return (np.array([columns, rows]) + (after - before) / (2 * curvatures)).T
