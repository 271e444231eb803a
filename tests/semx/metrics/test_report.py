import math
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from semx import Annotation, Detection
from semx.metrics.report import compute_detection_report


def make_box(index):
    return 20 * index, 0, 20 * index + 10, 10


def make_report():
    ground_truth = [
        [Annotation("a", make_box(0)), Annotation("a", make_box(1)), Annotation("b", make_box(2))],
        [Annotation("a", make_box(0), difficult=True), Annotation("other", make_box(1))],
    ]
    detections = [
        [
            Detection("a", 0.3456, make_box(1)),
            Detection("a", 0.9, make_box(0)),
            Detection("b", 0.2, make_box(5)),
        ],
        [
            Detection("a", 0.95, make_box(0)),
            Detection("a", 0.8, make_box(1)),
            Detection("other", 0.9, make_box(7)),
        ],
    ]
    return compute_detection_report(detections, ground_truth, ["a", "b", "c"], ap_rule="area")


def test_compute_detection_report_matches_manual_calculation():
    report = make_report()
    assert asdict(report.by_class["a"]) == pytest.approx(
        dict.fromkeys(["ap", "ap75", "ap50_95"], (1 + 2 / 3) / 2)
        | dict.fromkeys(["precision", "recall", "f1"], 0.5)
        | {"objects": 2, "best_threshold": 0.34, "best_f1": 0.8, "count_mae": 1, "count_bias": 0}
    )
    assert asdict(report.overall) == pytest.approx(
        dict.fromkeys(["ap", "ap75", "ap50_95"], (1 + 2 / 3) / 4)
        | {"objects": 3, "precision": 0.5, "recall": 1 / 3, "f1": 0.4}
        | {"best_threshold": 0.34, "best_f1": 2 / 3, "count_mae": 1.5, "count_bias": -0.5}
    )


def test_format_rows_shows_undefined_metrics_as_dashes():
    assert make_report().format_rows(["objects", "precision", "best_threshold", "best_f1"]) == [
        ["class", "objects", "precision", "best threshold", "best F1"],
        ["a", "2", "0.500", "0.34", "0.800"],
        ["b", "1", "-", "-", "0.000"],
        ["c", "0", "-", "-", "-"],
        ["all", "3", "0.500", "0.34", "0.667"],
    ]


def test_compute_detection_report_uiuc_rule_has_no_iou_metrics():
    arguments = [[Detection("a", 0.9, make_box(0))]], [[Annotation("a", make_box(0))]], ["a"]
    metrics = compute_detection_report(*arguments, match_rule="uiuc").overall
    assert metrics.ap == metrics.f1 == 1
    assert math.isnan(metrics.ap75)
    assert math.isnan(metrics.ap50_95)


SCORES = st.sampled_from([0, 0.29, 0.5, 0.5001, 1]) | st.floats(0, 1)
DETECTIONS = st.builds(Detection, st.sampled_from("ab"), SCORES, st.integers(0, 3).map(make_box))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(DETECTIONS, max_size=6), SCORES)
def test_best_threshold_attains_maximum_f1(detections, true_positive_score):
    detections = [*detections, Detection("a", true_positive_score, make_box(0))]
    ground_truth = [Annotation(label, make_box(index)) for index, label in enumerate("aab")]

    def compute_metrics(min_score):
        return compute_detection_report([detections], [ground_truth], "ab", min_score).overall

    metrics = compute_metrics(0.5)
    assert metrics.best_f1 == max(compute_metrics(detection.score).f1 for detection in detections)
    assert compute_metrics(metrics.best_threshold).f1 == metrics.best_f1
