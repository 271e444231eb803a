"""Detection and classification metrics of a detector's results on a data set."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, get_args

import numpy as np

from semx.data.dataset import MatchRule
from semx.detection.options import SearchOptions
from semx.factors.errors import InvalidOptionError
from semx.inference.options import check_number
from semx.metrics.class_matches import ClassMatches, match_dataset
from semx.metrics.confusion import count_label_pairs, match_labels
from semx.metrics.curves import ApRule, PrecisionRecall, Roc, check_ap_rule
from semx.metrics.error_analysis import (
    FalsePositive,
    MissedObject,
    iterate_false_positives,
    iterate_missed_objects,
)
from semx.metrics.error_sheet import draw_error_sheet, get_false_positive_rank, get_miss_rank
from semx.metrics.image_result import ImageResult
from semx.metrics.report import DetectionMetrics, DetectionReport, compute_finite_mean
from semx.validation import check_min_score, get_class_index

if TYPE_CHECKING:
    import pandas as pd

_STAGES = ("scores", "ranking_scores", "shape_scores")
# Each crop takes 200 kB, so the largest sheet takes 400 MB.
_MAX_SHEET_CASES = 1000


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Metrics for the model's classes. A metric that is undefined on the data is NaN.

    A `stage` is "scores" for both stages together, "ranking_scores" or "shape_scores". An unknown
    stage, rule or label raises an error. `min_score` is the default threshold of the metrics that
    need one.
    """

    classes: Sequence[str]
    results: Sequence[ImageResult]
    match_rule: MatchRule = "overlap"
    min_score: float = SearchOptions.min_score

    def __post_init__(self) -> None:
        _check_choice("match_rule", self.match_rule, get_args(MatchRule))
        check_min_score(self.min_score)

    def object_count(self, label: str) -> int:
        """Return the number of objects of a class, without the difficult ones."""
        get_class_index(label, self.classes)
        return self._object_counts[label]

    def precision_recall(self, label: str, min_score: float = 0) -> PrecisionRecall | None:
        """Return a class's precision-recall curve, or None if it has no objects."""
        check_min_score(min_score)
        if not self.object_count(label) or not self._has_detections:
            return None
        return self._matches[label].compute_curve(min_score)

    def average_precision(self, label: str, rule: ApRule = "coco") -> float:
        """Return a class's AP. `rule` is "coco", "voc11" or "area"."""
        check_ap_rule(rule)
        curve = self.precision_recall(label)
        return math.nan if curve is None else curve.average_precision(rule)

    def mean_average_precision(self, rule: ApRule = "coco") -> float:
        """Return the mean AP of the classes that have objects."""
        return compute_finite_mean([self.average_precision(label, rule) for label in self.classes])

    def recall_at_equal_error(self, label: str) -> float:
        """Return a class's recall at the threshold where it equals the precision."""
        curve = self.precision_recall(label)
        return math.nan if curve is None else curve.recall_at_equal_error()

    def compute_report(
        self, min_score: float | None = None, rule: ApRule = "coco"
    ) -> DetectionReport:
        """Return the detection metrics of each class and of all classes."""
        return DetectionReport.from_matches(self._matches, self._resolve_min_score(min_score), rule)

    def find_false_positives(self, min_score: float | None = None) -> list[FalsePositive]:
        """Return the false positives with their causes, highest score first."""
        return sorted(self._iterate_errors(min_score)[0], key=get_false_positive_rank)

    def find_missed_objects(self, min_score: float | None = None) -> list[MissedObject]:
        """Return the missed objects with their causes, lowest score and then largest first."""
        return sorted(self._iterate_errors(min_score)[1], key=get_miss_rank)

    def draw_errors(self, min_score: float | None = None, max_count: int = 12) -> np.ndarray:
        """Return an RGB image with crops of the first `max_count` false positives and misses."""
        check_number("max_count", max_count, 1, exclusive_max=_MAX_SHEET_CASES + 1, integer=True)
        min_score = self._resolve_min_score(min_score)
        return draw_error_sheet(
            self.results, *self._iterate_errors(min_score), min_score, max_count
        )

    def accuracy(self, stage: str = "scores") -> float:
        """Return the top-1 accuracy on the images that contain one of the model's classes."""
        if not self._has_stage(stage):
            return math.nan
        return compute_finite_mean(
            [
                _get_top_label(result, stage) in result.labels
                for result in self.results
                if result.classification and not result.labels.isdisjoint(self.classes)
            ]
        )

    def presence(self, label: str, stage: str = "scores") -> tuple[np.ndarray, np.ndarray]:
        """Return whether each image contains a class, and the image's score for it.

        An image whose objects of the class are all difficult is skipped.
        """
        get_class_index(label, self.classes)
        _check_choice("stage", stage, _STAGES)
        rows = []
        for result in self.results:
            is_difficult = [annotation.difficult for annotation in result.get_annotations(label)]
            if result.classification and not (is_difficult and all(is_difficult)):
                score = getattr(result.classification, stage).get(label, 0)
                rows.append((bool(is_difficult), score))
        table = np.array(rows).reshape(-1, 2)
        return table[:, 0].astype(bool), table[:, 1]

    def roc(self, label: str, stage: str = "scores") -> Roc | None:
        """Return a class's ROC curve, or None without both positive and negative images."""
        is_present, scores = self.presence(label, stage)
        if not self._has_stage(stage) or is_present.all() or not is_present.any():
            return None
        return Roc.from_scores(is_present, scores)

    def roc_area(self, label: str, stage: str = "scores") -> float:
        """Return the area under a class's ROC curve."""
        curve = self.roc(label, stage)
        return math.nan if curve is None else curve.area()

    def confusion(self, stage: str = "scores") -> np.ndarray:
        """Count the images that contain exactly one of the classes, by true and top class."""
        _check_choice("stage", stage, _STAGES)
        pairs = []
        for result in self.results:
            true_labels = result.labels.intersection(self.classes)
            if len(true_labels) == 1 and (top_label := _get_top_label(result, stage)) is not None:
                pairs.append((true_labels.pop(), top_label))
        return count_label_pairs(pairs, self.classes)

    def box_confusion(self, min_score: float = 0.5) -> np.ndarray:
        """Count the objects by true and detected class.

        The last row contains the false positives, and the last column the missed objects.
        """
        check_min_score(min_score)
        pairs = []
        for result in self.results:
            if result.detections is not None:
                ground_truth = [
                    annotation
                    for annotation in result.ground_truth
                    if annotation.label in self.classes
                ]
                detections = [
                    detection
                    for detection in result.get_detections(min_score)
                    if detection.label in self.classes
                ]
                pairs += match_labels(detections, ground_truth, self.match_rule)
        return count_label_pairs(pairs, [*self.classes, None])

    def figures(self, label: str, rule: ApRule = "coco") -> dict[str, float]:
        """Return a class's metrics by name, with the fields of `DetectionMetrics`."""
        metrics = {
            "ap": self.average_precision(label, rule),
            "equal_error_recall": self.recall_at_equal_error(label),
            "roc_area": self.roc_area(label),
            "ranking_roc_area": self.roc_area(label, "ranking_scores"),
        }
        detection_metrics = {field.name: math.nan for field in fields(DetectionMetrics)}
        if self._has_detections:
            matches = self._matches[label]
            aps = matches.compute_average_precisions(rule)
            detection_metrics = asdict(DetectionMetrics.from_matches(matches, aps, self.min_score))
        del detection_metrics["objects"]
        return metrics | detection_metrics

    def to_frame(self, rule: ApRule = "coco") -> "pd.DataFrame":
        """Return a row for each class, with its `object_count` and its `figures`."""
        import pandas as pd

        rows = [
            {"objects": self.object_count(label)} | self.figures(label, rule)
            for label in self.classes
        ]
        return pd.DataFrame(rows, pd.Index(self.classes, name="label"))

    def __repr__(self) -> str:
        metrics = f"top-1 {self.accuracy():.3f}, mean AP {self.mean_average_precision():.3f}"
        return f"Evaluation({len(self.results)} images, {metrics})"

    def _has_stage(self, stage: str) -> bool:
        """Return whether any image has scores of `stage`."""
        _check_choice("stage", stage, _STAGES)
        return any(getattr(result.classification, stage, None) for result in self.results)

    def _resolve_min_score(self, min_score: float | None) -> float:
        """Return the threshold for a result that needs detections."""
        if not self._has_detections:
            raise InvalidOptionError("this result needs detections; evaluate with detect=True")
        min_score = self.min_score if min_score is None else min_score
        check_min_score(min_score)
        return min_score

    def _iterate_errors(
        self, min_score: float | None
    ) -> tuple[Iterator[FalsePositive], Iterator[MissedObject]]:
        arguments = self.results, self.classes, self._resolve_min_score(min_score), self.match_rule
        return iterate_false_positives(*arguments), iterate_missed_objects(*arguments)

    @functools.cached_property
    def _has_detections(self) -> bool:
        return all(result.detections is not None for result in self.results)

    @functools.cached_property
    def _object_counts(self) -> Counter[str]:
        return Counter(
            annotation.label
            for result in self.results
            for annotation in result.ground_truth
            if not annotation.difficult
        )

    @functools.cached_property
    def _matches(self) -> dict[str, ClassMatches]:
        detections = (result.detections or () for result in self.results)
        ground_truth = (result.ground_truth for result in self.results)
        return match_dataset(detections, ground_truth, self.classes, self.match_rule)


def _get_top_label(result: ImageResult, stage: str) -> str | None:
    scores = getattr(result.classification, stage, {})
    return max(scores, key=scores.__getitem__, default=None)


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InvalidOptionError(f"unknown {name} {value!r}; expected one of {', '.join(choices)}")
