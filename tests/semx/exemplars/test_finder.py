import cv2
import numpy as np
import pytest
from exemplar_scenes import assert_same_objects, draw_scene, use_color_network

import semx
from semx.factors.errors import InvalidOptionError

PIXELS, BOXES = draw_scene()


@pytest.fixture
def finder(monkeypatch):
    use_color_network(monkeypatch)
    return semx.ExemplarFinder(PIXELS, BOXES[0], n_jobs=1)


def list_boxes(detections):
    return [detection.box for detection in detections]


def test_find_objects_with_dinov2_separates_touching_objects():
    detections = semx.find_objects(PIXELS, BOXES[0], label="disc")
    assert detections[0] == semx.Detection("disc", 1, BOXES[0])
    assert_same_objects(list_boxes(detections), BOXES)


def test_find_rotated_objects_get_their_own_aspect(monkeypatch):
    use_color_network(monkeypatch)
    pixels, boxes = np.full((120, 160, 3), 200, np.uint8), []
    for center, angle in ((35, 25), 0), ((115, 35), 90), ((60, 85), 45):
        polygon = cv2.ellipse2Poly(center, (22, 10), angle, 0, 360, 5)
        cv2.fillConvexPoly(pixels, polygon, (200, 40, 40))
        boxes.append((*polygon.min(axis=0), *polygon.max(axis=0) + 1))
    assert_same_objects(list_boxes(semx.find_objects(pixels, boxes[0])), boxes)


def test_find_lower_min_score_appends_detections(finder):
    detections, all_detections = finder.find(), finder.find(min_score=0)
    scores = [detection.score for detection in all_detections]
    assert scores == sorted(scores, reverse=True)
    assert all_detections[: len(detections)] == detections
    assert finder.find(PIXELS.copy()) == detections
    with pytest.raises(InvalidOptionError, match="min_score"):
        finder.find(min_score=50)


def test_find_resized_image_scales_boxes(finder):
    detections = finder.find(cv2.resize(PIXELS, None, fx=2.5, fy=2.5))
    assert_same_objects(list_boxes(detections), np.multiply(BOXES, 2.5))


def test_find_wider_view_keeps_object_size(finder):
    pixels = np.pad(PIXELS, ((0, 200), (0, 200), (0, 0)), constant_values=200)
    assert_same_objects(list_boxes(finder.find(pixels)), BOXES)


@pytest.mark.parametrize(
    "pixels", [draw_scene([])[0], np.zeros((1, 1), np.uint8), np.zeros((2, 900, 3), np.uint8)]
)
def test_find_image_without_object_returns_nothing(finder, pixels):
    assert finder.find(pixels) == []


def test_find_exemplar_filling_its_image_searches_other_images(monkeypatch):
    use_color_network(monkeypatch)
    finder = semx.ExemplarFinder(PIXELS[11:40, 11:40], (-5, -5, 99, 99))
    assert list_boxes(finder.find()) == [(0, 0, 29, 29)]
    pixels, boxes = draw_scene([(120, 30), (30, 60)])
    assert_same_objects(list_boxes(finder.find(pixels)), boxes, min_iou=0.5)


def test_find_objects_blank_image_returns_distinct_exemplars(monkeypatch):
    use_color_network(monkeypatch)
    detections = semx.find_objects(np.zeros((90, 90), np.uint8), [BOXES[0], BOXES[0]])
    assert list_boxes(detections) == [BOXES[0]]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([], "one or more rows"),
        ([(1, 2, 3)], "one or more rows"),
        ("10,10,40,40", "one or more rows"),
        ((0, 0, np.nan, 9), "one or more rows"),
        ((100, 80, 30, 30), "not a width and a height"),
        ((200, 0, 230, 30), "overlap the 160x120 image"),
        ((0.1, 0.1, 0.3, 0.3), "must be in pixels"),
    ],
)
def test_find_objects_invalid_boxes_raise(boxes, message):
    with pytest.raises(semx.DataError, match=message):
        semx.find_objects(PIXELS, boxes)
