"""The dinov2 preset, with the published network."""

import dataclasses
from unittest.mock import Mock

import numpy as np
import pytest
from skimage import data

import semx
from semx.inference import ExactInference
from semx.presets import configure_rotation
from semx.presets.dinov2.token_classifier import TokenClassifier


def make_fast_preset():
    return dataclasses.replace(configure_rotation("dinov2", False), held_out_objects=1)


@pytest.mark.parametrize(
    ("fine_token_count", "image_size", "tile_ratio", "expected"),
    [
        (20_000, 100, 1, 20_000),
        (3000, 1200, 5, 75_000),
        (20_000, 400, 5, 320**2),
        (20_000, 2500, 25, 400_000),
    ],
)
def test_compute_features_tiled_image_bounds_token_count(
    fine_token_count, image_size, tile_ratio, expected
):
    network = Mock(**{"extract_tokens.return_value": (None, None)})
    image = np.empty((image_size, image_size))
    TokenClassifier(network, fine_token_count, *[None] * 5).compute_features(
        image, [20], tile_ratio
    )
    assert network.extract_tokens.call_args.args[1] == pytest.approx(expected)


def test_saved_model_detects_initial_and_added_classes(tmp_path):
    scenes = semx.render_scenes(8, classes=["bird", "cart"], objects=(2, 3))
    robots = semx.render_scenes(3, seed=2, classes=["robot"], objects=(2, 2))
    semx.Detector(make_fast_preset()).fit(scenes).add_classes(robots).save(tmp_path / "model.semx")
    detector = semx.Detector.load(tmp_path / "model.semx", cache=tmp_path / "cache")

    network = detector.model.evidence.classifier.network
    assert (network.weights, len(network.fingerprint)) == ("facebook/dinov2-small", 64)
    test_scenes = semx.render_scenes(3, seed=1, objects=(2, 2))
    assert semx.evaluate(detector, test_scenes, classify=False).compute_report().overall.ap75 > 0.8
    scene_network = detector.markov_network(test_scenes[0].image)
    states = ExactInference(scene_network).map_query()
    boxes = [
        tuple(scene_network.graph["boxes"][location][state])
        for location, state in states.items()
        if state != "missing"
    ]
    assert sorted(boxes) == sorted(item.box for item in detector.detect(test_scenes[0].image))
    labels = {annotation.label for annotation in test_scenes[0].annotations}
    assert detector.classify(test_scenes[0].image).label in labels
    assert detector.detect(np.full((100, 100), 128, np.uint8)) == []


def test_detect_unrelated_images_after_close_up_training_returns_nothing():
    close_ups = semx.render_scenes(
        6, classes=["bird"], objects=(1, 1), sizes=(60, 70), extent=(130, 100)
    )
    detector = semx.Detector(make_fast_preset()).fit(close_ups.examples[1:])
    assert len(detector.detect(close_ups[0].image)) == 1
    for unrelated_image in data.astronaut(), data.coffee(), data.chelsea():
        assert detector.detect(unrelated_image) == []
