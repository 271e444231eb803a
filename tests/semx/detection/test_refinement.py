"""The search options on a model with box refinement."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import semx
from semx.boxes import compute_iou, get_box_size
from semx.detection.recognizer import ShapeRecognizer
from semx.features.dinov2 import Dinov2
from semx.presets import restore_preset
from semx.presets.dinov2.token_classifier import TokenFeatures

STORAGE_DIRECTORY = Path(__file__).parents[1] / "storage"
IMAGE_PATH = STORAGE_DIRECTORY / "format_1" / "cart.jpg"
CART_BOX = (29, 28, 107, 77)


@pytest.fixture(scope="module")
def refined_detector(tmp_path_factory):
    path = STORAGE_DIRECTORY / "format_2" / "dinov2.semx"
    return semx.Detector.load(path, cache=tmp_path_factory.mktemp("cache"))


def test_classify_refined_model_returns_tight_box(refined_detector):
    box = refined_detector.classify(IMAGE_PATH).detection.box
    assert compute_iou(box, CART_BOX).item() > 0.85


def test_classify_other_classes_drops_detection(refined_detector):
    result = refined_detector.classify(IMAGE_PATH, classes="bird")
    assert (result.label, result.detection) == ("cart", None)


@pytest.mark.parametrize(("min_size", "max_size"), [(90, 110), (39, 40)])
def test_detect_size_range_drops_boxes_refined_beyond_it(refined_detector, min_size, max_size):
    options = {"min_size": min_size, "max_size": max_size}
    detections = refined_detector.detect(IMAGE_PATH, min_score=0, **options)
    detections.append(refined_detector.classify(IMAGE_PATH, **options).detection)
    for detection in detections:
        assert min_size / 1.3 < get_box_size(detection.box) < max_size * 1.3


def test_detect_lower_resolution_keeps_training_size(refined_detector):
    detection = refined_detector.detect(IMAGE_PATH, resolution=0.6, min_score=0)[0]
    assert compute_iou(detection.box, CART_BOX).item() > 0.7


@pytest.mark.parametrize("method", ["detect", "classify"])
def test_resolution_scales_token_count_by_square(refined_detector, monkeypatch, method):
    extract_tokens = Mock(return_value=(np.ones((4, 5, 384), np.float16), np.ones(384)))
    monkeypatch.setattr(Dinov2, "extract_tokens", extract_tokens)
    for resolution in 1, 0.75:
        getattr(refined_detector, method)(IMAGE_PATH, resolution=resolution)
    full_count, reduced_count = (call.args[1] for call in extract_tokens.call_args_list)
    assert reduced_count == pytest.approx(0.75**2 * full_count)


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [([0.012, 0.9], {"bird", "cart"}), ([0.008, 0.9], {"cart"}), ([0.004, 0.002], {"bird"})],
)
def test_detect_skips_improbable_classes_except_best(
    refined_detector, monkeypatch, probabilities, expected
):
    monkeypatch.setattr(TokenFeatures, "compute_max_probabilities", lambda _: probabilities)
    assert {item.label for item in refined_detector.detect(IMAGE_PATH, min_score=0)} == expected


def test_detect_classes_crowd_of_other_class_increases_limit(refined_detector, monkeypatch):
    cart = semx.Detection("cart", 0.6, CART_BOX)
    detections = [semx.Detection("bird", 0.9, CART_BOX)] * 150 + [cart]

    def detect(model, image, options):
        proposals = detections[: options.max_detections]
        return [item for item in proposals if options.includes_label(item.label)]

    monkeypatch.setattr(ShapeRecognizer, "detect", detect)
    assert refined_detector.detect(IMAGE_PATH, classes="cart") == [cart]


def test_restore_preset_keeps_rotation_unless_format_1(refined_detector):
    assert restore_preset(refined_detector.model).learner.rotate is True
    format_1_model = semx.Detector.load(STORAGE_DIRECTORY / "format_1" / "dinov2.semx").model
    assert restore_preset(format_1_model).learner.rotate is None
