"""Confusion matrices."""

from collections.abc import Sequence

import numpy as np

from semx.data.dataset import Annotation, MatchRule
from semx.detection.results import Detection
from semx.metrics.matching import UNMATCHED, assign_boxes, assign_detections

type LabelPair = tuple[str | None, str | None]


def match_labels(
    detections: Sequence[Detection], ground_truth: Sequence[Annotation], rule: MatchRule
) -> list[LabelPair]:
    """Return the (true, detected) label pairs of one image.

    None is the true label of a false positive and the detected label of a missed object.
    `detections` must be sorted by descending score. They are matched within their class first, so
    that the diagonal counts the same true positives as average precision.
    """
    assignment = assign_detections(detections, ground_truth, rule)[0].tolist()
    pairs: list[LabelPair] = [
        (ground_truth[index].label, ground_truth[index].label) for index in assignment if index >= 0
    ]
    false_positives = [
        detection
        for detection, index in zip(detections, assignment, strict=True)
        if index == UNMATCHED
    ]
    missed_objects = _list_unassigned_objects(ground_truth, assignment)
    boxes = [detection.box for detection in false_positives]
    assignment = assign_boxes(boxes, missed_objects, rule).tolist()
    for detection, index in zip(false_positives, assignment, strict=True):
        pairs.append((None if index == UNMATCHED else missed_objects[index].label, detection.label))
    unassigned_objects = _list_unassigned_objects(missed_objects, assignment)
    return pairs + [(annotation.label, None) for annotation in unassigned_objects]


def _list_unassigned_objects(
    ground_truth: Sequence[Annotation], assignment: Sequence[int]
) -> list[Annotation]:
    assigned_indices = set(assignment)
    return [
        annotation
        for index, annotation in enumerate(ground_truth)
        if index not in assigned_indices and not annotation.difficult
    ]


def count_label_pairs(pairs: Sequence[LabelPair], labels: Sequence[str | None]) -> np.ndarray:
    """Return the confusion matrix of `pairs`, with a row for each true label."""
    indices = {label: index for index, label in enumerate(labels)}
    counts = np.zeros((len(labels), len(labels)), int)
    for true_label, predicted_label in pairs:
        counts[indices[true_label], indices[predicted_label]] += 1
    return counts
