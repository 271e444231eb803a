from semx import Annotation, Detection, Evaluation
from semx.metrics.image_result import ImageResult


def make_box(index, shift=0):
    return 100 * index + shift, 0, 100 * index + shift + 20, 20


GROUND_TRUTH = [
    *(Annotation("a", make_box(index)) for index in range(4)),
    Annotation("a", (400, 0, 450, 50)),
    Annotation("a", make_box(5), difficult=True),
    Annotation("unknown", make_box(6)),
]
DETECTIONS = [
    Detection("a", 0.99, make_box(0)),
    Detection("a", 0.6, make_box(0, 2)),
    Detection("b", 0.9, make_box(1)),
    Detection("a", 0.8, make_box(2, 10)),
    Detection("a", 0.3, make_box(3)),
    Detection("a", 0.95, make_box(5)),
    Detection("a", 0.7, make_box(6)),
    Detection("a", 0.5, make_box(3, 18)),
    Detection("a", 0.4, make_box(9)),
]
EVALUATION = Evaluation(
    "ab", [ImageResult([], [], None), ImageResult(GROUND_TRUTH, DETECTIONS, None)]
)


def test_find_false_positives_returns_kinds_by_descending_score():
    cases = EVALUATION.find_false_positives()
    assert [
        (case.image_index, case.kind, case.detection.score, case.annotation) for case in cases
    ] == [
        (1, "confusion", 0.9, GROUND_TRUTH[1]),
        (1, "localization", 0.8, GROUND_TRUTH[2]),
        (1, "confusion", 0.7, GROUND_TRUTH[6]),
        (1, "duplicate", 0.6, GROUND_TRUTH[0]),
        (1, "background", 0.5, None),
    ]


def test_find_missed_objects_returns_kinds_by_score_and_size():
    cases = EVALUATION.find_missed_objects()
    assert [(case.kind, case.annotation, case.detection, case.score) for case in cases] == [
        ("undetected", GROUND_TRUTH[4], None, 0),
        ("confusion", GROUND_TRUTH[1], DETECTIONS[2], 0),
        ("localization", GROUND_TRUTH[2], DETECTIONS[3], 0),
        ("low score", GROUND_TRUTH[3], DETECTIONS[4], 0.3),
    ]
    assert len(EVALUATION.find_missed_objects(0.3)) == 3
