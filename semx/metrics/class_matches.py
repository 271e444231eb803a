"""The matched detections of a class over a data set, from which its metrics follow."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from semx.data.dataset import Annotation, MatchRule
from semx.detection.results import Detection
from semx.metrics.curves import ApRule, PrecisionRecall
from semx.metrics.matching import MIN_IOU, Outcome, assign_detections, get_outcomes

# COCO's 0.5, 0.55, ..., 0.95, with the rounding errors that they have in pycocotools.
IOU_THRESHOLDS: list[float] = np.linspace(MIN_IOU, 0.95, 10).tolist()
# The best threshold has the fewest of these numbers of decimals that selects the same detections.
_THRESHOLD_DECIMALS = range(2, 16)


@dataclass(frozen=True, eq=False)
class ClassMatches:
    """The detections of one class, or of several pooled, in descending order of score.

    Matching is greedy, so no score threshold changes an outcome.

    Attributes
    ----------
    scores, image_indices : (detections,) array
    outcomes : (thresholds, detections) array
        The `Outcome` at each of `IOU_THRESHOLDS`. UIUC's rules have only the first row.
    object_image_indices : (objects,) array
        The image of each object that is not difficult.
    image_count : int
    """

    scores: np.ndarray
    image_indices: np.ndarray
    outcomes: np.ndarray
    object_image_indices: np.ndarray
    image_count: int

    @classmethod
    def from_classes(cls, class_matches: Sequence[Self]) -> Self:
        """Pool the matches of several classes on the same images."""
        scores = np.concatenate([matches.scores for matches in class_matches])
        order = np.argsort(-scores, kind="stable")
        return cls(
            scores[order],
            np.concatenate([matches.image_indices for matches in class_matches])[order],
            np.hstack([matches.outcomes for matches in class_matches])[:, order],
            np.concatenate([matches.object_image_indices for matches in class_matches]),
            class_matches[0].image_count,
        )

    @property
    def object_count(self) -> int:
        return len(self.object_image_indices)

    def compute_curve(self, min_score: float = 0, iou_index: int = 0) -> PrecisionRecall:
        """Return the curve at ``IOU_THRESHOLDS[iou_index]``. There must be objects."""
        keep_mask = self._select_detections(min_score, iou_index)
        is_true_positive = self.outcomes[iou_index, keep_mask] == Outcome.TRUE_POSITIVE
        return PrecisionRecall.from_scores(
            self.scores[keep_mask], is_true_positive, self.object_count
        )

    def compute_average_precisions(self, rule: ApRule) -> np.ndarray:
        """Return the AP at each of `IOU_THRESHOLDS`, or NaN where it is undefined."""
        values = np.full(len(IOU_THRESHOLDS), math.nan)
        for iou_index in range(len(self.outcomes) if self.object_count else 0):
            values[iou_index] = self.compute_curve(0, iou_index).average_precision(rule)
        return values

    def compute_precision_recall_f1(self, min_score: float) -> tuple[float, float, float]:
        outcomes = self.outcomes[0, self._select_detections(min_score)]
        true_positive_count = int((outcomes == Outcome.TRUE_POSITIVE).sum())
        return (
            _divide(true_positive_count, len(outcomes)),
            _divide(true_positive_count, self.object_count),
            _divide(2 * true_positive_count, len(outcomes) + self.object_count),
        )

    def find_best_threshold(self) -> tuple[float, float]:
        """Return the highest minimum score that maximizes F1, and that F1.

        The score is rounded down to few decimals. It is NaN without a true positive.
        """
        keep_mask = self._select_detections(0)
        scores = self.scores[keep_mask]
        true_positive_counts = np.cumsum(self.outcomes[0, keep_mask] == Outcome.TRUE_POSITIVE)
        if not true_positive_counts.any():
            return math.nan, 0.0 if self.object_count else math.nan
        f1 = 2 * true_positive_counts / (np.arange(1, len(scores) + 1) + self.object_count)
        next_scores = np.append(scores[1:], -math.inf)
        # No threshold separates equal scores.
        best_index = np.where(scores > next_scores, f1, -1).argmax()
        threshold = _shorten_threshold(float(scores[best_index]), float(next_scores[best_index]))
        return threshold, float(f1[best_index])

    def compute_count_errors(self, min_score: float) -> tuple[float, float]:
        """Return the mean absolute and the mean signed error of each image's detection count."""
        detected_indices = self.image_indices[self._select_detections(min_score)]
        errors = np.bincount(detected_indices, minlength=self.image_count)
        errors -= np.bincount(self.object_image_indices, minlength=self.image_count)
        return _divide(int(abs(errors).sum()), len(errors)), _divide(int(errors.sum()), len(errors))

    def _select_detections(self, min_score: float, iou_index: int = 0) -> np.ndarray:
        return (self.scores >= min_score) & (self.outcomes[iou_index] != Outcome.IGNORED)


def match_dataset(
    detections: Iterable[Sequence[Detection]],
    ground_truth: Iterable[Sequence[Annotation]],
    classes: Sequence[str],
    rule: MatchRule = "overlap",
) -> dict[str, ClassMatches]:
    """Match each image's `detections` to its `ground_truth`. Only `classes` are evaluated."""
    thresholds = IOU_THRESHOLDS if rule == "overlap" else [MIN_IOU]
    scores: list[float] = []
    detection_counts, outcome_blocks = [], [np.empty((len(thresholds), 0), np.int8)]
    class_indices: list[int] = []
    class_index_by_label = {label: index for index, label in enumerate(classes)}
    object_images: dict[str, list[int]] = {label: [] for label in classes}
    for image_index, (image_detections, annotations) in enumerate(
        zip(detections, ground_truth, strict=True)
    ):
        ranked = sorted(image_detections, key=lambda detection: -detection.score)
        outcome_blocks.append(
            get_outcomes(assign_detections(ranked, annotations, rule, thresholds))
        )
        scores += [detection.score for detection in ranked]
        class_indices += [class_index_by_label.get(detection.label, -1) for detection in ranked]
        detection_counts.append(len(ranked))
        for annotation in annotations:
            if not annotation.difficult and annotation.label in object_images:
                object_images[annotation.label].append(image_index)

    image_count, score_array = len(detection_counts), np.array(scores, float)
    image_indices = np.repeat(np.arange(image_count), np.array(detection_counts, int))
    outcomes, class_array = np.hstack(outcome_blocks), np.array(class_indices, int)
    order = np.lexsort((-score_array, class_array))
    bounds = np.searchsorted(class_array[order], np.arange(len(classes) + 1))
    matches = {}
    for label, start, stop in zip(classes, bounds, bounds[1:], strict=False):
        rows = order[start:stop]
        matches[label] = ClassMatches(
            score_array[rows],
            image_indices[rows],
            outcomes[:, rows],
            np.array(object_images[label], int),
            image_count,
        )
    return matches


def _shorten_threshold(score: float, next_score: float) -> float:
    """Return a short decimal in (`next_score`, `score`], which a user can pass as an option."""
    for decimals in _THRESHOLD_DECIMALS:
        threshold = round(score, decimals)
        if threshold > score:
            threshold = round(threshold - 10**-decimals, decimals)
        if threshold > next_score:
            return threshold
    return score


def _divide(numerator: int, denominator: int) -> float:
    return numerator / denominator if denominator else math.nan
