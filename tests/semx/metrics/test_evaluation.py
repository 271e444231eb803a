import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from semx import Annotation, Classification, Detection, Evaluation
from semx.factors import InvalidOptionError
from semx.metrics.image_result import ImageResult

CLASSES = ("a", "b", "c")
LEFT_BOX = (0, 0, 10, 10)
RIGHT_BOX = (20, 0, 30, 10)
DISTANT_BOX = (50, 50, 60, 60)


def make_random_results(seed):
    """Use a coarse grid, so that scores tie, IoUs tie, and some IoUs are exactly 0.5."""
    rng = np.random.default_rng(seed)

    def sample_box():
        corner = rng.integers(0, 3, 2)
        return (*corner.tolist(), *(corner + rng.integers(2, 5, 2)).tolist())

    def sample_label():
        return CLASSES[rng.integers(3)]

    results = []
    for _ in range(30):
        crowd_flags = (rng.random(rng.integers(7)) < 0.1).tolist()
        ground_truth = [
            Annotation(sample_label(), sample_box(), crowd=is_crowd) for is_crowd in crowd_flags
        ]
        # Not sorted by score: `Evaluation` must sort them, as pycocotools does.
        scores = rng.integers(0, 20, rng.integers(12)) / 20
        detections = [Detection(sample_label(), score, sample_box()) for score in scores]
        results.append(ImageResult(ground_truth, detections, None))
    return results


def compute_pycocotools_aps(results):
    """Return the (IoU thresholds, classes) AP, which is NaN for a class without objects."""

    def make_record(image_id, item, **fields):
        x0, y0, x1, y1 = item.box
        ids = {"image_id": image_id, "category_id": CLASSES.index(item.label)}
        return {**ids, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1, **fields}

    annotations, detections = [], []
    for image_id, result in enumerate(results):
        for annotation in result.ground_truth:
            record_id = len(annotations) + 1
            annotations.append(
                make_record(image_id, annotation, id=record_id, iscrowd=annotation.crowd)
            )
        detections += [
            make_record(image_id, detection, score=detection.score)
            for detection in result.detections
        ]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(results))],
        "categories": [{"id": index} for index in range(len(CLASSES))],
        "annotations": annotations,
    }
    coco.createIndex()
    reference = COCOeval(coco, coco.loadRes(detections), "bbox")
    reference.params.areaRng, reference.params.maxDets = [[0, 1e10]], [10_000]
    reference.evaluate()
    reference.accumulate()
    aps = reference.eval["precision"][..., 0, 0].mean(axis=1)
    return np.where(aps < 0, math.nan, aps)


def assert_aps_match_pycocotools(results):
    expected, evaluation = compute_pycocotools_aps(results), Evaluation(CLASSES, results)
    actual = evaluation.to_frame()[["ap", "ap75", "ap50_95"]].T
    np.testing.assert_allclose(actual, [expected[0], expected[5], expected.mean(0)], atol=1e-12)
    if not np.isnan(expected).all():
        assert evaluation.compute_report().overall.ap50_95 == pytest.approx(np.nanmean(expected))


def make_classification_result(ground_truth, a_score):
    scores = dict(sorted({"a": a_score, "b": 1 - a_score}.items(), key=lambda item: -item[1]))
    return ImageResult(ground_truth, None, Classification(scores, scores, {}, None))


@pytest.mark.parametrize("seed", range(5))
def test_average_precision_matches_pycocotools(seed):
    results = make_random_results(seed)
    assert Evaluation(CLASSES, results).mean_average_precision() > 0
    assert_aps_match_pycocotools(results)


# Integer corners around a 10x20 box make IoUs that equal each of the thresholds.
BOXES = st.tuples(st.integers(0, 2), st.integers(0, 4), st.integers(8, 10), st.integers(16, 20))
LABELS = st.sampled_from(CLASSES[:2])
ANNOTATIONS = st.builds(Annotation, LABELS, BOXES, crowd=st.sampled_from([False] * 4 + [True]))
DETECTIONS = st.builds(Detection, LABELS, st.sampled_from([0.1, 0.4, 0.6, 0.9]), BOXES)
RESULTS = st.builds(
    ImageResult,
    st.lists(ANNOTATIONS, max_size=5),
    # pycocotools fails without detections.
    st.lists(DETECTIONS, min_size=1, max_size=6),
    st.none(),
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(RESULTS, min_size=1, max_size=3))
def test_ap50_95_matches_pycocotools(results):
    assert_aps_match_pycocotools(results)


def test_ap50_95_crowded_image_matches_pycocotools(monkeypatch):
    monkeypatch.setattr("semx.metrics.matching._BLOCK_SIZE", 8)
    rng = np.random.default_rng(0)
    boxes = np.tile(rng.integers(0, 200, (40, 2)), 2) + np.array([0, 0, 30, 30])
    ground_truth = [Annotation("a", box, crowd=index < 2) for index, box in enumerate(boxes)]
    noisy_boxes = np.tile(boxes, (2, 1)) + rng.integers(-4, 5, (80, 4))
    detections = [Detection("a", rng.random(), tuple(box)) for box in noisy_boxes.tolist()]
    assert_aps_match_pycocotools([ImageResult(ground_truth, detections, None)])


@pytest.mark.parametrize("seed", range(3))
def test_error_lists_agree_with_precision_and_recall(seed):
    evaluation = Evaluation(CLASSES, make_random_results(seed), min_score=0.3)
    metrics = evaluation.compute_report().overall
    true_positive_count = metrics.objects - len(evaluation.find_missed_objects())
    detection_count = true_positive_count + len(evaluation.find_false_positives())
    assert metrics.recall == pytest.approx(true_positive_count / metrics.objects)
    assert metrics.precision == pytest.approx(true_positive_count / detection_count)


def test_detection_metrics_without_detections_are_nan_or_raise():
    evaluation = Evaluation(CLASSES, [make_classification_result([Annotation("a")], 0.9)])
    assert evaluation.to_frame().loc["a"].dropna().to_dict() == {"objects": 1}
    for method in (evaluation.compute_report, evaluation.find_missed_objects):
        with pytest.raises(InvalidOptionError, match="detect=True"):
            method()


@pytest.mark.parametrize("seed", range(5))
def test_box_confusion_agrees_with_object_count_and_recall(seed):
    evaluation = Evaluation(CLASSES, make_random_results(seed))
    counts = evaluation.box_confusion(0.3)
    for index, label in enumerate(CLASSES):
        object_count = evaluation.object_count(label)
        assert counts[index].sum() == object_count
        recall = evaluation.precision_recall(label, 0.3).recall[-1]
        assert counts[index, index] == round(recall * object_count)


def test_box_confusion_matches_manual_calculation():
    ground_truth = [
        Annotation("a", LEFT_BOX),
        Annotation("b", RIGHT_BOX),
        Annotation("unknown", DISTANT_BOX),
    ]
    detections = [
        Detection("b", 0.9, LEFT_BOX),
        Detection("a", 0.8, DISTANT_BOX),
        Detection("b", 0.1, RIGHT_BOX),
    ]
    counts = Evaluation(["a", "b"], [ImageResult(ground_truth, detections, None)]).box_confusion()
    assert counts.tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]


def test_classification_metrics_match_manual_calculation():
    a, b, difficult_a = Annotation("a"), Annotation("b"), Annotation("a", difficult=True)
    cases = [([a], 0.9), ([a], 0.3), ([b], 0.4), ([a, b], 0.6), ([], 0.1), ([difficult_a], 0.7)]
    evaluation = Evaluation(CLASSES, [make_classification_result(*case) for case in cases])
    assert evaluation.accuracy() == 4 / 5
    assert evaluation.roc_area("a") == pytest.approx(5 / 6)
    assert evaluation.confusion().tolist() == [[2, 1, 0], [0, 1, 0], [0, 0, 0]]
    assert math.isnan(evaluation.roc_area("c"))
    assert math.isnan(evaluation.average_precision("a"))


def test_metrics_stage_without_scores_returns_nan():
    cases = [([Annotation("a")], 0.9), ([], 0.1)]
    evaluation = Evaluation(CLASSES, [make_classification_result(*case) for case in cases])
    assert (evaluation.accuracy(), evaluation.roc_area("a")) == (1, 1)
    assert math.isnan(evaluation.accuracy("shape_scores"))
    assert math.isnan(evaluation.roc_area("a", "shape_scores"))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("accuracy", ["ranking"], "unknown stage 'ranking'"),
        ("accuracy", ["label"], "unknown stage 'label'"),
        ("confusion", ["shape"], "unknown stage 'shape'"),
        ("presence", ["a", "score"], "unknown stage 'score'"),
        ("roc_area", ["a", "score"], "unknown stage 'score'"),
        ("average_precision", ["a", "voc"], "unknown rule 'voc'"),
        ("mean_average_precision", ["COCO"], "unknown rule 'COCO'"),
        ("to_frame", ["voc07"], "unknown rule 'voc07'"),
        ("object_count", ["A"], "'A'"),
        ("average_precision", ["A"], "'A'"),
        ("recall_at_equal_error", ["A"], "'A'"),
        ("roc", ["A"], "'A'"),
        ("figures", ["A"], "'A'"),
        ("precision_recall", ["a", 50], "min_score"),
        ("box_confusion", [math.nan], "min_score"),
        ("compute_report", [50], "min_score"),
        ("compute_report", [0.5, "voc"], "unknown rule 'voc'"),
        ("find_false_positives", [-1], "min_score"),
        ("draw_errors", [0.5, 0], "max_count"),
    ],
)
def test_evaluation_invalid_argument_raises_without_results(method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(Evaluation(CLASSES, []), method)(*arguments)


def test_evaluation_unknown_match_rule_raises():
    with pytest.raises(InvalidOptionError, match="unknown match_rule 'iou'"):
        Evaluation(CLASSES, [], "iou")
