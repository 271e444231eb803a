"""Greedy matching of detected boxes to the ground truth."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from semx.boxes import Box, compute_iou
from semx.data.dataset import Annotation, MatchRule
from semx.detection.results import Detection

# The PASCAL VOC criterion.
MIN_IOU = 0.5
# The results of `assign_boxes` that are not indices.
UNMATCHED = -1
IGNORED = -2
# The semi-axes of UIUC's acceptance ellipse, as a fraction of the true box's width and height.
_UIUC_TOLERANCE = 0.25
# The number of boxes that are compared at once, which bounds the memory in a crowded image.
_BLOCK_SIZE = 128


class Outcome(IntEnum):
    FALSE_POSITIVE = 0
    TRUE_POSITIVE = 1
    IGNORED = 2


def match_boxes(
    boxes: Sequence[Box], ground_truth: Sequence[Annotation], rule: MatchRule = "overlap"
) -> np.ndarray:
    """Return the `Outcome` of each box of one class in one image.

    `boxes` must be sorted by descending score.
    """
    return get_outcomes(assign_boxes(boxes, ground_truth, rule))


def get_outcomes(assignment: np.ndarray) -> np.ndarray:
    """Return the `Outcome` of each element of `assignment`."""
    outcomes = (assignment >= 0).astype(np.int8)
    outcomes[assignment == IGNORED] = Outcome.IGNORED
    return outcomes


def assign_boxes(
    boxes: Sequence[Box], ground_truth: Sequence[Annotation], rule: MatchRule
) -> np.ndarray:
    """Return each box's index in `ground_truth`, `IGNORED` for a difficult object or `UNMATCHED`.

    In order, each box is assigned the best unassigned object of any class, so a duplicate is
    unmatched.
    """
    return _assign_greedily(boxes, None, ground_truth, rule, [MIN_IOU])[0]


def assign_detections(
    detections: Sequence[Detection],
    ground_truth: Sequence[Annotation],
    rule: MatchRule,
    iou_thresholds: Sequence[float] = (MIN_IOU,),
) -> np.ndarray:
    """Return the (thresholds, detections) results of `assign_boxes` within each class.

    `detections` must be sorted by descending score.
    """
    boxes = [detection.box for detection in detections]
    labels = [detection.label for detection in detections]
    return _assign_greedily(boxes, labels, ground_truth, rule, iou_thresholds)


def find_matchable_rows(
    detections: Sequence[Detection], ground_truth: Sequence[Annotation], rule: MatchRule
) -> set[int]:
    """Return the indices of the `detections` that would match an object if they came first."""
    boxes = [detection.box for detection in detections]
    return {
        row
        for row, column, _ in _iterate_pairs(boxes, ground_truth, rule, MIN_IOU)
        if detections[row].label == ground_truth[column].label
    }


def iterate_overlap_blocks(
    boxes: np.ndarray, true_boxes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of a block of `boxes`, and of the `true_boxes` that it may intersect."""
    if len(boxes) <= _BLOCK_SIZE:
        yield np.arange(len(boxes)), np.arange(len(true_boxes))
        return
    axis = int(np.ptp(boxes[:, :2], axis=0).argmax())
    order = np.argsort(boxes[:, axis])
    for start in range(0, len(boxes), _BLOCK_SIZE):
        rows = order[start : start + _BLOCK_SIZE]
        top_left, bottom_right = boxes[rows, :2].min(axis=0), boxes[rows, 2:].max(axis=0)
        is_near = (true_boxes[:, 2:] >= top_left) & (true_boxes[:, :2] <= bottom_right)
        yield rows, np.flatnonzero(is_near.all(axis=1))


def _assign_greedily(
    boxes: Sequence[Box],
    labels: Sequence[str] | None,
    ground_truth: Sequence[Annotation],
    rule: MatchRule,
    thresholds: Sequence[float],
) -> np.ndarray:
    assignments = np.full((len(thresholds), len(boxes)), UNMATCHED)
    is_difficult = [annotation.difficult for annotation in ground_truth]
    # Each box prefers objects that count, then the best match. A tie goes to the last object, as
    # in pycocotools.
    pairs = sorted(
        (row, is_difficult[column], -quality, -column)
        for row, column, quality in _iterate_pairs(boxes, ground_truth, rule, min(thresholds))
        if labels is None or labels[row] == ground_truth[column].label
    )
    for assignment, threshold in zip(assignments, thresholds, strict=True):
        assigned_columns, previous_row = set(), -1
        for row, is_ignored, negated_quality, negated_column in pairs:
            if row == previous_row or -negated_quality < threshold:
                continue
            if is_ignored or negated_column not in assigned_columns:
                assignment[row] = IGNORED if is_ignored else -negated_column
                assigned_columns.add(negated_column)
                previous_row = row
    return assignments


def _iterate_pairs(
    boxes: Sequence[Box], ground_truth: Sequence[Annotation], rule: MatchRule, min_quality: float
) -> Iterator[tuple[int, int, float]]:
    """Yield the (box index, object index, match quality) of the pairs that reach `min_quality`."""
    if not len(boxes) or not ground_truth:
        return
    detected_boxes = np.array(boxes, float)
    true_boxes = np.array([annotation.box for annotation in ground_truth])
    is_crowd = np.array([annotation.crowd for annotation in ground_truth])
    for rows, columns in iterate_overlap_blocks(detected_boxes, true_boxes):
        block_boxes = detected_boxes[rows]
        qualities = _compute_match_qualities(block_boxes, true_boxes[columns], rule)
        if (crowd_mask := is_crowd[columns]).any():
            crowd_boxes = true_boxes[columns[crowd_mask]]
            qualities[:, crowd_mask] = _compute_covered_fractions(block_boxes, crowd_boxes)
        pair_rows, pair_columns = np.nonzero(qualities >= min_quality)
        yield from zip(
            rows[pair_rows].tolist(),
            columns[pair_columns].tolist(),
            qualities[pair_rows, pair_columns].tolist(),
            strict=True,
        )


def _compute_covered_fractions(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the (boxes, regions) fractions of each box's area that lie in each region."""
    corners = np.clip(boxes.reshape(-1, 1, 2, 2), regions[:, None, :2], regions[:, None, 2:])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1, keepdims=True)
    return (corners[:, :, 1] - corners[:, :, 0]).prod(axis=-1) / areas


def _compute_match_qualities(
    boxes: np.ndarray, true_boxes: np.ndarray, rule: MatchRule
) -> np.ndarray:
    """Return the match quality of each pair of boxes, which reaches `MIN_IOU` if `rule` accepts."""
    if rule == "overlap":
        return compute_iou(boxes, true_boxes)
    extents = true_boxes[:, 2:] - true_boxes[:, :2]
    # The mean of two opposite edges' errors is the center's error; their difference is the size's.
    errors = (boxes[:, None] - true_boxes) / np.tile(extents * _UIUC_TOLERANCE, 2)
    distances = (((errors[..., :2] + errors[..., 2:]) / 2) ** 2).sum(axis=-1)
    if rule == "uiuc-scale":
        distances += (errors[..., 2] - errors[..., 0]) ** 2
    return MIN_IOU + (1 - distances)
