"""Raising the scores of the classes that have few training objects.

A template that is fitted to few objects responds weakly to new ones. Under a calibration that all
classes share, such a class may rank its objects first, and yet never reach the default threshold.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from semx.detection.model import ShapeModel, ShapeView
from semx.detection.options import SearchOptions
from semx.detection.pipeline import find_objects
from semx.detection.proposals import Proposal
from semx.parallel.workers import Workers
from semx.training.calibration import CalibrationImage, tabulate_detections

# A rare class has at most this fraction of the objects of the most frequent class.
_MAX_RARE_FRACTION = 1 / 3
# In log odds. Under the default calibration, a larger offset would accept any background.
_MAX_OFFSET = 7.0
# A lower threshold must have this held-out precision, which chance matches rarely reach.
_MIN_PRECISION = 0.5
# It must also raise the held-out F1 by this much, since it is selected on few objects.
_MIN_F1_GAIN = 0.1
# An image with more false positives of one class is far below `_MIN_PRECISION`.
_FALSE_POSITIVES_PER_IMAGE = 8


def list_rare_labels(object_counts: Counter[str]) -> list[str]:
    max_count = _MAX_RARE_FRACTION * max(object_counts.values())
    return [label for label, count in object_counts.items() if count <= max_count]


def fit_class_offset(images: Sequence[CalibrationImage], label: str, workers: Workers) -> float:
    """Return the log odds that move the best held-out threshold of `label` to a score of 0.5."""

    def count_class_objects(image: CalibrationImage) -> int:
        return sum(item.label == label and not item.difficult for item in image.ground_truth)

    def detect(image: CalibrationImage) -> list[Proposal]:
        # Without the offset, `VotePeak.max_score` would cap the scores.
        model = replace(image.model, views=apply_class_offsets(image.model, {label: _MAX_OFFSET}))
        max_detections = min(
            _FALSE_POSITIVES_PER_IMAGE + count_class_objects(image), SearchOptions.max_detections
        )
        return find_objects(
            model, image.source, SearchOptions(max_detections=max_detections), label
        )

    if not (object_count := sum(map(count_class_objects, images))):
        return 0.0
    detections = list(workers.map(detect, images, "Calibrating rare classes"))
    log_odds, targets, weights = tabulate_detections(images, detections)
    return select_offset(log_odds - _MAX_OFFSET, targets, weights, object_count)


def select_offset(
    log_odds: np.ndarray, targets: np.ndarray, weights: np.ndarray, object_count: int
) -> float:
    """Return the offset to the descending `log_odds` with the best F1, or 0 if it gains little."""
    true_positive_counts, detection_counts = targets.cumsum(), weights.cumsum()
    f1 = 2 * true_positive_counts / (object_count + detection_counts)
    default_f1 = f1[log_odds >= 0][-1] if (log_odds >= 0).any() else 0
    f1[(log_odds >= 0) | (true_positive_counts < _MIN_PRECISION * detection_counts)] = 0
    if f1.max(initial=0) < default_f1 + _MIN_F1_GAIN:
        return 0.0
    # No margin is added, because the model that is fitted on all images scores higher.
    return float(-log_odds[f1.argmax()])


def apply_class_offsets(model: ShapeModel, offsets: Mapping[str, float]) -> tuple[ShapeView, ...]:
    """Return the views of `model`, with new offsets for the labels in `offsets`."""
    return tuple(
        replace(view, log_odds_offset=offsets[view.label] or None)
        if view.label in offsets
        else view
        for view in model.views
    )


def shrink_class_offsets(
    model: ShapeModel, previous_counts: Counter[str], object_counts: Counter[str]
) -> tuple[ShapeView, ...]:
    """Return the views of `model` after an update, whose objects strengthen the templates."""
    offsets = {
        view.label: view.log_odds_offset * previous_counts[view.label] / object_counts[view.label]
        for view in model.views
        if view.log_odds_offset and object_counts[view.label] > previous_counts[view.label]
    }
    return apply_class_offsets(model, offsets)
