from types import SimpleNamespace

import pytest
from exemplar_scenes import draw_scene, use_color_network

from semx import Annotation, Dataset, Example
from semx.boxes import compute_iou
from semx.errors import WeightsError
from semx.features.dinov2 import Dinov2
from semx.parallel.workers import Workers
from semx.training.partial_labels import complete_labels
from semx.training.report import TrainingReport

PIXELS, BOXES = draw_scene()
SQUARE = Annotation("square", (68, 75, 95, 102))


def test_complete_labels_covers_unboxed_objects_of_every_class(monkeypatch):
    use_color_network(monkeypatch)
    monkeypatch.setattr(Dinov2, "load_network", lambda _: None)
    other_pixels, other_boxes = draw_scene([(120, 40)])
    given = [Annotation("disc", BOXES[0]), SQUARE]
    dataset = Dataset([Example(PIXELS, given), Example(other_pixels)])

    first, second = (example.annotations for example in complete_labels(dataset, Workers(2)))

    assert first[:2] == given
    for annotations, label, expected_boxes in (
        (first, "disc", BOXES),
        (first, "square", [SQUARE.box]),
        (second, "disc", other_boxes),
        (second, "square", [SQUARE.box]),
    ):
        objects = [a for a in annotations if a.label == label]
        is_match = compute_iou([a.box for a in objects], expected_boxes) > 0.5
        assert is_match.sum(axis=0).tolist() == [1] * len(expected_boxes)
        assert (is_match.any(axis=1) | [a.difficult for a in objects]).all()


def test_complete_labels_without_network_does_not_suggest_sift(monkeypatch):
    def fail_download(_):
        raise WeightsError("train with --preset sift")

    monkeypatch.setattr(Dinov2, "load_network", fail_download)
    with pytest.raises(WeightsError, match="with every preset"):
        complete_labels(Dataset([Example(PIXELS, [SQUARE])]), Workers(1))


@pytest.mark.parametrize(
    ("ap", "partial_labels", "expected"),
    [(0.1, False, ["--partial-labels"]), (0.1, True, ["optimistic"]), (0.9, False, [])],
)
def test_add_label_note_depends_on_ap_and_option(ap, partial_labels, expected):
    report = TrainingReport("sift", SimpleNamespace(overall=SimpleNamespace(ap=ap)))
    notes = report.add_label_note(partial_labels).notes
    assert all(text in note for text, note in zip(expected, notes, strict=True))
