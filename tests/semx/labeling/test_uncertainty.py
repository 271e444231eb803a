import itertools
import math

import pytest
from fake_detection import detect_gray_level, make_frames
from PIL import Image

import semx
from semx.labeling.uncertainty import compute_uncertainty, remove_training_images
from semx.outputs.rows import ImageDetections


def test_compute_uncertainty_equals_expected_error_count():
    scores, expected = [0.95, 0.6, 0.5, 0.2], 0
    for outcomes in itertools.product([False, True], repeat=len(scores)):
        pairs = list(zip(scores, outcomes, strict=True))
        probability = math.prod(score if is_object else 1 - score for score, is_object in pairs)
        expected += probability * sum((score >= 0.5) != is_object for score, is_object in pairs)
    detections = [semx.Detection("a", score, (0, 0, 1, 1)) for score in [*scores, 0.01]]
    assert compute_uncertainty(detections) == pytest.approx(expected)


def test_select_uncertain_images_includes_scores_below_threshold(detector, monkeypatch):
    monkeypatch.setattr(semx.Detector, "detect", detect_gray_level)
    images = make_frames(9)
    selection = semx.select_uncertain_images(detector, iter(images), 1)
    assert [(id(image), value) for image, value in selection] == [
        (id(images[5]), 1),
    ]
    selection = semx.select_uncertain_images(detector, images[6:], 5)
    assert [value for _, value in selection] == pytest.approx([0.4, 0.3, 0])


def test_uncertainty_sampling_skips_training_images(detector, monkeypatch, tmp_path):
    monkeypatch.setattr(semx.Detector, "detect", detect_gray_level)
    training_image = semx.render_scenes(16, seed=0, extent=(280, 220))[0].image
    for name, pixels in (("labeled.png", training_image), ("new.png", make_frames(1)[0])):
        Image.fromarray(pixels).save(tmp_path / name)
    assert semx.select_uncertain_images(detector, tmp_path, 2) == [(tmp_path / "new.png", 0)]
    results = [ImageDetections(str(path), (), []) for path in sorted(tmp_path.iterdir())]
    with pytest.warns(semx.DataWarning, match="trained on: 1"):
        assert list(remove_training_images(results, detector)) == results[1:]
