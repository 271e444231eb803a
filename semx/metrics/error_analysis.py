"""The causes of false positives and missed objects.

The thresholds, and the kinds of false positives, follow Bolya et al. (2020), "TIDE: A General
Toolbox for Identifying Object Detection Errors". Their "both" counts as background here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from semx.boxes import compute_iou
from semx.data.dataset import Annotation, MatchRule
from semx.detection.results import Detection
from semx.metrics.image_result import ImageResult
from semx.metrics.matching import (
    MIN_IOU,
    UNMATCHED,
    assign_detections,
    find_matchable_rows,
    iterate_overlap_blocks,
)

type FalsePositiveKind = Literal["duplicate", "confusion", "localization", "background"]
type MissKind = Literal["low score", "confusion", "localization", "undetected"]

# A box that overlaps an object less is unrelated to it.
_MIN_LOCALIZATION_IOU = 0.1


@dataclass(frozen=True)
class FalsePositive:
    """A detection that matches no object.

    Attributes
    ----------
    image_index : int
        The index in ``Evaluation.results``.
    kind : str
        The first that applies: "duplicate" if a higher-scoring detection matched its object,
        "confusion" at an IoU of 0.5 with an object of another class, "localization" at an IoU of
        0.1 with an object of its class, or "background".
    detection : Detection
    annotation : Annotation or None
        The object that `kind` refers to.
    """

    image_index: int
    kind: FalsePositiveKind
    detection: Detection
    annotation: Annotation | None


@dataclass(frozen=True)
class MissedObject:
    """An object that no detection at the minimum score matches.

    Attributes
    ----------
    image_index : int
        The index in ``Evaluation.results``.
    kind : str
        The first that applies: "confusion" if a false positive of another class has an IoU of 0.5
        with it, "low score" if a detection below the minimum score matches it, "localization" if a
        false positive of its class has an IoU of 0.1 with it, or "undetected".
    annotation : Annotation
    detection : Detection or None
        The detection that `kind` refers to.
    score : float
        The minimum score at which the object would be found, or 0 if there is none.
    """

    image_index: int
    kind: MissKind
    annotation: Annotation
    detection: Detection | None
    score: float


def iterate_false_positives(
    results: Sequence[ImageResult], classes: Sequence[str], min_score: float, rule: MatchRule
) -> Iterator[FalsePositive]:
    """Yield the false positives of `classes` that reach `min_score`, image by image."""
    for image_index, result in enumerate(results):
        detections = result.get_detections(min_score)
        assignment = assign_detections(detections, result.ground_truth, rule)[0]
        false_positives = [
            detections[row]
            for row in np.flatnonzero(assignment == UNMATCHED)
            if detections[row].label in classes
        ]
        objects = [annotation for annotation in result.ground_truth if not annotation.crowd]
        neighbors = _find_neighbors(false_positives, objects)
        duplicate_rows = find_matchable_rows(false_positives, objects, rule)
        for row, (same_class, other_class) in enumerate(neighbors):
            kind: FalsePositiveKind = "background"
            if row in duplicate_rows:
                kind = "duplicate"
            elif other_class:
                kind = "confusion"
            elif same_class:
                kind = "localization"
            annotation = other_class if kind == "confusion" else same_class
            yield FalsePositive(image_index, kind, false_positives[row], annotation)


def iterate_missed_objects(
    results: Sequence[ImageResult], classes: Sequence[str], min_score: float, rule: MatchRule
) -> Iterator[MissedObject]:
    """Yield the objects of `classes` that are missed at `min_score`, image by image."""
    for image_index, result in enumerate(results):
        detections, ground_truth = result.get_detections(), result.ground_truth
        assignment = assign_detections(detections, ground_truth, rule)[0].tolist()
        detection_by_object = dict(zip(assignment, detections, strict=True))
        misses = [
            (annotation, match)
            for index, annotation in enumerate(ground_truth)
            if annotation.label in classes and not annotation.difficult
            if (match := detection_by_object.get(index)) is None or match.score < min_score
        ]
        false_positives = [
            detection
            for detection, index in zip(detections, assignment, strict=True)
            if index == UNMATCHED and detection.score >= min_score
        ]
        neighbors = _find_neighbors([annotation for annotation, _ in misses], false_positives)
        for (annotation, match), (same_class, other_class) in zip(misses, neighbors, strict=True):
            kind: MissKind = "undetected"
            if other_class:
                kind = "confusion"
            elif match:
                kind = "low score"
            elif same_class:
                kind = "localization"
            detection = other_class or match or same_class
            yield MissedObject(
                image_index, kind, annotation, detection, match.score if match else 0
            )


def _find_neighbors[Candidate: (Annotation, Detection)](
    queries: Sequence[Annotation | Detection], candidates: Sequence[Candidate]
) -> list[list[Candidate | None]]:
    """Return each query's candidates of highest IoU: of its own class, and of another class.

    A candidate is None below the IoU of a localization error, or of a confusion.
    """
    neighbors: list[list[Candidate | None]] = [[None, None] for _ in queries]
    if not queries or not candidates:
        return neighbors
    boxes, labels = _stack_boxes_and_labels(queries)
    candidate_boxes, candidate_labels = _stack_boxes_and_labels(candidates)
    for rows, columns in iterate_overlap_blocks(boxes, candidate_boxes):
        ious = compute_iou(boxes[rows], candidate_boxes[columns])
        is_same_class = labels[rows, None] == candidate_labels[columns]
        masks = is_same_class & (ious >= _MIN_LOCALIZATION_IOU), ~is_same_class & (ious >= MIN_IOU)
        for slot, mask in enumerate(masks):
            for row in np.flatnonzero(mask.any(axis=1)):
                best_column = columns[np.where(mask[row], ious[row], 0).argmax()]
                neighbors[rows[row]][slot] = candidates[best_column]
    return neighbors


def _stack_boxes_and_labels(
    items: Sequence[Annotation | Detection],
) -> tuple[np.ndarray, np.ndarray]:
    return np.array([item.box for item in items], float), np.array([item.label for item in items])
