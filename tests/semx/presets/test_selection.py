"""Preset selection. Training is replaced by a stub with given held-out metrics."""

from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants as hub_constants
from small_models import make_training_images, render_close_ups

import semx
from semx.errors import WeightsError
from semx.features import dinov2
from semx.parallel.workers import Workers
from semx.presets import selection
from semx.training.pipeline import ShapeLearner, TrainingResult
from semx.training.report import TrainingReport
from semx.training.tiles import TiledImages


def make_data(image_count=12, side=128, channels=(0, 9, 9), box=(0, 0, 40, 40), class_count=1):
    pixels = np.full((side, side, 3), channels, np.uint8)
    examples = [
        semx.Example(pixels, [semx.Annotation(str(index % class_count), box)])
        for index in range(image_count)
    ]
    images = make_training_images(examples)
    return TiledImages(images, images, None)


@pytest.fixture
def select(monkeypatch):
    """Return a function that returns the report, and the presets that were trained."""

    def select(data, trial_ap=1.0, sift=(1.0, 1.0, 30), dinov2=(1.0, 1.0, 30)):
        trained_presets = []

        def train(learner, *_):
            trained_presets.append(name := learner.preset.name)
            ap, ap75, objects = {"sift": sift, "dinov2": dinov2}[name]
            held_out = SimpleNamespace(overall=SimpleNamespace(ap=ap, ap75=ap75, objects=objects))
            return TrainingResult(None, None, TrainingReport(name, held_out))

        monkeypatch.setattr(ShapeLearner, "train", train)
        monkeypatch.setattr(selection, "_estimate_sift_ap", lambda *_: trial_ap)
        workers = Workers(1, progress=True)
        result = selection.train_with_selected_preset(data, "delaunay", True, workers, 0)
        return result.report, trained_presets

    return select


@pytest.mark.parametrize(
    ("metrics", "expected", "expected_trained"),
    [
        ({}, "sift", ["sift"]),
        ({"sift": (0.99, 0.4, 60)}, "sift", ["sift"]),
        ({"sift": (1.0, 0.4, 20)}, "dinov2", ["sift", "dinov2"]),
        ({"sift": (1.0, 1.0, 5)}, "dinov2", ["sift", "dinov2"]),
        ({"sift": (0.95, 0.9, 60)}, "dinov2", ["sift", "dinov2"]),
        ({"sift": (0.95, 0.9, 60), "dinov2": (0.8, 0.5, 60)}, "sift", ["sift", "dinov2"]),
        ({"trial_ap": 0.6}, "dinov2", ["dinov2"]),
        ({"trial_ap": 0.6, "dinov2": (0.3, 0.1, 60)}, "sift", ["dinov2", "sift"]),
    ],
)
def test_selection_follows_held_out_metrics(select, capsys, metrics, expected, expected_trained):
    report, trained_presets = select(make_data(), **metrics)
    assert (report.preset, trained_presets) == (expected, expected_trained)
    assert capsys.readouterr().err.endswith(f"{expected}, because {report.preset_reason}.\n")


@pytest.mark.parametrize(
    ("settings", "expected", "reason"),
    [
        ({"side": 64, "channels": 7, "box": (0, 0, 64, 64)}, "sift", "grayscale"),
        ({"side": 64, "box": (0, 0, 64, 64)}, "dinov2", "cropped"),
        ({"class_count": 11}, "dinov2", "classes"),
        ({"image_count": 5}, "dinov2", "too few"),
    ],
)
def test_selection_without_trial_follows_data(select, settings, expected, reason):
    report, trained_presets = select(make_data(**settings))
    assert trained_presets == [expected]
    assert reason in report.preset_reason


def test_estimate_sift_ap_separates_real_from_random_labels():
    scenes = render_close_ups(8)
    mislabeled = [
        semx.Example(scene.image, [semx.Annotation("cart", (x, 0, x + 25, 25))])
        for scene, x in zip(scenes[:4], range(0, 100, 25), strict=True)
    ]
    for examples, expected in (scenes, 1), (mislabeled, 0):
        ap = selection._estimate_sift_ap(make_training_images(examples), True, Workers(1), 0)
        assert ap == pytest.approx(expected, abs=0.3)


def test_fit_offline_without_weights_raises_with_sift_advice(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(dinov2, "_load_network", dinov2._load_network.__wrapped__)
    with pytest.raises(WeightsError, match=r"selected the dinov2 preset, because .*--preset sift"):
        semx.Detector().fit(render_close_ups())
