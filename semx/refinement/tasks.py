"""The refinement network's training examples: boxes like a detector's, and their targets."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from semx.boxes import compute_iou, get_edge_scales
from semx.refinement.prediction import clip_boxes
from semx.refinement.regions import RegionSampler

# A box with a lower IoU has no object to regress to, and a quality of 0.
MIN_IOU = 0.3
# The range of the standard deviation of a true box's perturbed edges, in box sides.
_JITTER_STD_RANGE = (0.03, 0.28)
# The fractions of the boxes that cover two objects, and that are not derived from a true box.
_UNION_FRACTION = 0.1
_PROPOSAL_FRACTION = 0.35
# The mirror images first, and then the transposes.
_ORIENTATIONS = np.array(
    [np.diag([x, y])[::order] for order in (1, -1) for y in (1, -1) for x in (1, -1)], float
)


class Batch(NamedTuple):
    """Regions and their targets, in coordinates in which each box is (-0.5, -0.5, 0.5, 0.5).

    Attributes
    ----------
    channels : (n, 20, 20, channels) float32
    targets : (n, 4) float64
        The true box with the highest IoU.
    ious : (n,) float64
    weights : (n,) float64
        0 for a box that matches an ignored object, and otherwise 1.
    """

    channels: np.ndarray
    targets: np.ndarray
    ious: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Task:
    """One class in one image.

    Attributes
    ----------
    evidence : (rows, columns, 6) float32
    true_boxes, is_ignored : (n, 4) float64 and (n,) bool
    orientation_count : int
        1 for no augmentation, 2 for mirror images, or 8 for quarter turns as well.
    proposals : (m, 4) float64
        The detector's boxes. Without any, boxes are drawn around high evidence.
    """

    sampler: RegionSampler
    evidence: np.ndarray
    true_boxes: np.ndarray
    is_ignored: np.ndarray
    orientation_count: int
    proposals: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))

    @property
    def object_count(self) -> int:
        return int((~self.is_ignored).sum())

    def sample_batch(self, box_count: int, rng: np.random.Generator) -> Batch:
        boxes = clip_boxes(self._sample_boxes(box_count, rng), self.sampler.image_size)
        orientation = _ORIENTATIONS[rng.integers(self.orientation_count)]
        channels = self.sampler.sample_channels(self.evidence, boxes, orientation)
        targets, ious, weights = boxes, np.zeros(box_count), np.ones(box_count)
        if len(self.true_boxes):
            all_ious = compute_iou(boxes, self.true_boxes)
            matches, ious = all_ious.argmax(axis=1), all_ious.max(axis=1)
            targets = self.true_boxes[matches]
            weights[self.is_ignored[matches] & (ious > MIN_IOU / 2)] = 0
        corners = (targets - np.tile(boxes[:, :2], 2)) / get_edge_scales(boxes) - 0.5
        corners = np.sort(corners.reshape(-1, 2, 2) @ orientation, axis=1)
        return Batch(channels, corners.reshape(-1, 4), ious, weights)

    def _sample_boxes(self, box_count: int, rng: np.random.Generator) -> np.ndarray:
        if not self.object_count:
            return self._sample_proposals(np.full((box_count, 2), self.sampler.image_size / 4), rng)
        boxes = rng.choice(self.true_boxes[~self.is_ignored], box_count)
        proposals = self._sample_proposals(boxes[:, 2:] - boxes[:, :2], rng)
        distances = np.abs(boxes[:, None] - self.true_boxes).sum(axis=2)
        neighbors = self.true_boxes[np.where(distances > 0, distances, np.inf).argmin(axis=1)]
        unions = np.hstack(
            [np.minimum(boxes, neighbors)[:, :2], np.maximum(boxes, neighbors)[:, 2:]]
        )
        draws = rng.random((box_count, 1))
        boxes = np.where(draws > 1 - _UNION_FRACTION, unions, boxes)
        min_std, max_std = _JITTER_STD_RANGE
        stds = min_std * (max_std / min_std) ** (rng.random((box_count, 1)) ** 0.7)
        return np.where(draws < _PROPOSAL_FRACTION, proposals, _jitter_boxes(boxes, stds, rng))

    def _sample_proposals(self, extents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw `proposals`, or else boxes of about the (n, 2) `extents` around high evidence."""
        if len(self.proposals):
            return _jitter_boxes(rng.choice(self.proposals, len(extents)), 0.04, rng)
        cumulative_weights = np.cumsum(self.evidence[..., 0] ** 3 + 1e-9)
        tokens = cumulative_weights.searchsorted(rng.random(len(extents)) * cumulative_weights[-1])
        row_count, column_count = self.evidence.shape[:2]
        cells = np.column_stack(np.divmod(tokens, column_count)[::-1]) + rng.random(extents.shape)
        centers = cells / (column_count, row_count) * self.sampler.image_size
        log_factors = rng.normal(0, 0.3, extents.shape) + rng.normal(-0.1, 0.45, (len(extents), 1))
        radii = extents * np.exp(log_factors) / 2
        return np.hstack([centers - radii, centers + radii])


def _jitter_boxes(
    boxes: np.ndarray, std: np.ndarray | float, rng: np.random.Generator
) -> np.ndarray:
    offsets = (std * rng.standard_normal(boxes.shape)).clip(-0.45, 0.45)
    return boxes + offsets * get_edge_scales(boxes)
