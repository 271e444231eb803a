"""The detection metrics of each class and of all classes, and their table."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from semx.data.dataset import Annotation, MatchRule
from semx.detection.options import SearchOptions
from semx.detection.results import Detection
from semx.metrics.class_matches import IOU_THRESHOLDS, ClassMatches, match_dataset
from semx.metrics.curves import ApRule, check_ap_rule
from semx.validation import check_min_score

# The title and the number format of each field of `DetectionMetrics`.
_COLUMNS = {
    "objects": ("objects", "d"),
    "ap": ("AP", ".3f"),
    "ap75": ("AP75", ".3f"),
    "ap50_95": ("AP50-95", ".3f"),
    "precision": ("precision", ".3f"),
    "recall": ("recall", ".3f"),
    "f1": ("F1", ".3f"),
    # The threshold has no more decimals than it needs, and rounding would change its F1.
    "best_threshold": ("best threshold", ""),
    "best_f1": ("best F1", ".3f"),
    "count_mae": ("count MAE", ".2f"),
    "count_bias": ("count bias", "+.2f"),
}


@dataclass(frozen=True)
class DetectionMetrics:
    """The detection metrics of one class, or of all. A metric that is undefined is NaN.

    Attributes
    ----------
    objects : int
        The number of objects that are not difficult.
    ap, ap75, ap50_95 : float
        Average precision at an IoU of 0.5, at 0.75, and averaged over 0.5, 0.55, ..., 0.95.
    precision, recall, f1 : float
        At the minimum score, and an IoU of 0.5.
    best_threshold, best_f1 : float
        The minimum score that maximizes F1, and that F1.
    count_mae, count_bias : float
        The mean absolute and the mean signed difference between an image's numbers of detections
        and objects, at the minimum score. A positive bias is overcounting.
    """

    objects: int
    ap: float
    ap75: float
    ap50_95: float
    precision: float
    recall: float
    f1: float
    best_threshold: float
    best_f1: float
    count_mae: float
    count_bias: float

    @classmethod
    def from_matches(cls, matches: ClassMatches, aps: np.ndarray, min_score: float) -> Self:
        """Summarize `matches`, whose AP at each IoU threshold is `aps`."""
        return cls(
            matches.object_count,
            float(aps[0]),
            float(aps[IOU_THRESHOLDS.index(0.75)]),
            float(aps.mean()),
            *matches.compute_precision_recall_f1(min_score),
            *matches.find_best_threshold(),
            *matches.compute_count_errors(min_score),
        )


@dataclass(frozen=True)
class DetectionReport:
    """The detection metrics of a data set.

    Attributes
    ----------
    by_class : dict of DetectionMetrics
    overall : DetectionMetrics
        Each AP is the mean of the classes that have objects. The other metrics pool the detections
        and the objects of all classes.
    min_score : float
    """

    by_class: dict[str, DetectionMetrics]
    overall: DetectionMetrics
    min_score: float

    @classmethod
    def from_matches(
        cls, matches: Mapping[str, ClassMatches], min_score: float, rule: ApRule
    ) -> Self:
        check_min_score(min_score)
        check_ap_rule(rule)
        class_aps = {label: matches[label].compute_average_precisions(rule) for label in matches}
        mean_aps = np.array(list(map(compute_finite_mean, zip(*class_aps.values(), strict=True))))
        return cls(
            {
                label: DetectionMetrics.from_matches(matches[label], class_aps[label], min_score)
                for label in matches
            },
            DetectionMetrics.from_matches(
                ClassMatches.from_classes(list(matches.values())), mean_aps, min_score
            ),
            min_score,
        )

    def format_rows(self, fields: Sequence[str] = tuple(_COLUMNS)) -> list[list[str]]:
        """Return a table's cells: a header, a row for each class, and "all" if there are several.

        `fields` names attributes of `DetectionMetrics`.
        """
        labeled_metrics = list(self.by_class.items())
        if len(labeled_metrics) > 1:
            labeled_metrics.append(("all", self.overall))
        return [["class", *(_COLUMNS[name][0] for name in fields)]] + [
            [label, *(format_metric(getattr(metrics, name), _COLUMNS[name][1]) for name in fields)]
            for label, metrics in labeled_metrics
        ]


def compute_detection_report(
    detections: Iterable[Sequence[Detection]],
    ground_truth: Iterable[Sequence[Annotation]],
    classes: Sequence[str],
    min_score: float = SearchOptions.min_score,
    *,
    match_rule: MatchRule = "overlap",
    ap_rule: ApRule = "coco",
) -> DetectionReport:
    """Return the metrics of `classes`, from the `detections` and the `ground_truth` of each image.

    Average precision needs the detections below `min_score` too.
    """
    matches = match_dataset(detections, ground_truth, classes, match_rule)
    return DetectionReport.from_matches(matches, min_score, ap_rule)


def compute_finite_mean(values: Sequence[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there is none."""
    finite_values = [value for value in values if not math.isnan(value)]
    return sum(finite_values) / len(finite_values) if finite_values else math.nan


def format_metric(value: float, format_spec: str = ".3f") -> str:
    return "-" if math.isnan(value) else format(value, format_spec)
