import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from semx import Detection, draw_detections
from semx.boxes import compute_intersection_over_smaller
from semx.drawing.colors import assign_class_colors, get_class_color
from semx.drawing.labels import lay_out_detection_labels

GRAY_LEVEL = 77


def lay_out_labels(detections, image_size):
    boxes = np.array([detection.box for detection in detections])
    colors = assign_class_colors(detections, None)
    return lay_out_detection_labels(detections, boxes, colors, image_size)


def test_draw_detections_outlines_box_in_class_color_at_full_resolution():
    image = np.full((300, 2500), GRAY_LEVEL, np.uint8)
    drawing = draw_detections(image, [Detection("b", 0.9, (2000, 100, 2150, 200))], ["a", "b"])
    assert drawing.shape == (300, 2500, 3)
    assert (drawing[150, [1999, 2150]] == get_class_color(1)).all()
    assert (drawing[100:200, 2000:2150] == GRAY_LEVEL).all()
    assert (drawing[80:95, 2000:2060] == 0).all(axis=-1).any()


@pytest.mark.parametrize("spacing", [40, 50, 70])
def test_draw_detections_leaves_small_objects_unchanged(spacing):
    image = np.full((400, 400, 3), GRAY_LEVEL, np.uint8)
    corners = [(x, y) for x in range(5, 365, spacing) for y in range(25, 365, spacing)]
    detections = [Detection("car", 0.9, (x, y, x + 32, y + 32)) for x, y in corners]
    drawing = draw_detections(image, detections)
    assert (image == GRAY_LEVEL).all()
    for x, y in corners:
        assert (drawing[y : y + 32, x : x + 32] == GRAY_LEVEL).all()
        assert (drawing[y + 16, x - 1] != GRAY_LEVEL).any()


@pytest.mark.parametrize("shape", [(1, 1), (3, 5000), (90, 20), (200, 200)])
def test_draw_detections_boxes_outside_image_or_empty_keep_shape(shape):
    boxes = [(-50, -50, 1e9, 1e9), (-9, -9, -5, -5), (6000, 0, 7000, 9), (1, 1, 1, 1)]
    detections = [Detection("a\nb\0" * 99, 0.5, box) for box in boxes]
    drawing = draw_detections(np.zeros(shape, np.uint8), detections, ["other"])
    assert drawing.shape == (*shape, 3)
    assert drawing[-1, -1].tolist() == list(get_class_color(1))


def test_draw_detections_does_not_import_matplotlib():
    code = (
        "import sys, numpy, semx\n"
        "detection = semx.Detection('Größe', 1, (9, 30, 99, 99))\n"
        "semx.draw_detections(numpy.zeros((99, 99), 'u1'), [detection])\n"
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", code], check=True, timeout=60)


def test_lay_out_detection_labels_shortens_with_object_size():
    detections = [
        Detection(label, score, (x, 100, x + size, 100 + size))
        for label, score, x, size in [("b", 0.9, 0, 90), ("b", 0.8, 150, 30), ("a", 0.7, 250, 12)]
    ]
    texts = [label.text for label in lay_out_labels(detections, (400, 300))]
    assert texts == ["a: 1", "b: 2", "b 0.90", "0.80"]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 150)] * 2, *[st.integers(5, 150)] * 2), min_size=1))
def test_lay_out_detection_labels_covers_no_label_and_little_of_any_box(rectangles):
    boxes = np.array([(x, y, x + width, y + height) for x, y, width, height in rectangles])
    labels = lay_out_labels([Detection("car", 0.9, tuple(box)) for box in boxes], (300, 300))
    label_boxes = np.array([label.box for label in labels])
    assert 0 <= label_boxes.min() <= label_boxes.max() <= 300
    overlaps = compute_intersection_over_smaller(label_boxes, label_boxes)
    assert np.array_equal(overlaps, np.eye(len(labels)))
    for x0, y0, x1, y1 in label_boxes[1:]:
        covered_extents = np.diff(boxes.reshape(-1, 2, 2).clip((x0, y0), (x1, y1)), axis=1)
        assert (
            covered_extents.prod(-1).ravel()
            <= 0.1 * np.prod(rectangles, 1, where=[False, False, True, True])
        ).all()


def test_get_class_color_is_distinct_for_many_classes():
    assert len(set(map(get_class_color, range(100)))) == 100
