"""`Detector.update`, on the shared model and on files of format 1."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from small_models import render_close_ups

import semx
from semx.boxes import compute_iou
from semx.training.pipeline import ShapeLearner

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "storage" / "format_1"


@pytest.fixture(scope="module")
def scenes():
    """The shared model's training images."""
    return semx.render_scenes(16, seed=0, extent=(280, 220)).examples


def compute_score(detector, example, annotation):
    """Return the highest score of a detection that matches `annotation`."""
    return max(
        (
            detection.score
            for detection in detector.detect(example.image, min_score=0, classes=[annotation.label])
            if compute_iou(detection.box, annotation.box).item() > 0.5
        ),
        default=0,
    )


def test_update_unchanged_images_keeps_model(model_path, scenes, tmp_path):
    detector = semx.Detector.load(model_path).update(scenes)
    detector.save(tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == model_path.read_bytes()
    assert "0 new, 0 corrected, 16 unchanged" in detector.training_report.notes[0]


def test_update_predictions_do_not_correct_training_images(model_path, scenes):
    detector = semx.Detector.load(model_path)
    model, annotations = detector.model, scenes[1].annotations
    with pytest.warns(semx.DataWarning, match="predictions for images that the model was trained"):
        detector.update([replace(scenes[0], annotations=annotations, is_prediction=True)])
    assert detector.model is model


def test_update_deleted_boxes_are_unlearned_and_restored(model_path, scenes, tmp_path):
    detector, scene = semx.Detector.load(model_path), scenes[0]
    scores = [compute_score(detector, scene, scene.annotations[0])]
    priors, replay_row_limit = detector.model.priors, len(detector.model.views) + 64
    for annotations in (), scene.annotations:
        detector.update([replace(scene, annotations=annotations)]).save(tmp_path / "model")
        detector = semx.Detector.load(tmp_path / "model")
        scores.append(compute_score(detector, scene, scene.annotations[0]))
    assert [score > 0.5 for score in scores] == [True, False, True]
    assert len(detector.trained.history.fingerprints) == 16
    assert len(detector.model.evidence.classifier.replay_buffer) <= replay_row_limit
    for prior, expected in zip(detector.model.priors, priors, strict=True):
        assert prior.mean == pytest.approx(expected.mean, abs=1e-5)


def test_update_all_images_mostly_changed_trains_anew(model_path, scenes):
    examples = [replace(scene, annotations=()) for scene in scenes[:8]] + list(scenes[8:])
    with (
        mock.patch.object(ShapeLearner, "train", side_effect=InterruptedError) as train,
        pytest.raises(InterruptedError),
    ):
        semx.Detector.load(model_path).update(examples)
    assert [len(image.objects) for image in train.call_args.args[0].images] == [
        len(example.annotations) for example in examples
    ]


@pytest.mark.parametrize("preset", ["sift", "dinov2"])
def test_update_format_1_model_keeps_detection(preset, tmp_path):
    detector = semx.Detector.load(FORMAT_1_DIRECTORY / f"{preset}.semx")
    image_path, examples = FORMAT_1_DIRECTORY / "cart.jpg", render_close_ups(1, seed=7)
    before = detector.model.evidence.classifier.part_weights
    detector.update(examples).save(tmp_path / "model")
    detector = semx.Detector.load(tmp_path / "model")
    assert not np.array_equal(detector.model.evidence.classifier.part_weights, before)
    detection = detector.detect(image_path)[0]
    assert detection.label == "cart"
    assert compute_iou(detection.box, (29, 28, 107, 77)).item() > 0.5
    assert "1 unchanged" in detector.update(examples).training_report.notes[0]


def test_update_paper_preset_with_existing_class_raises():
    detector = semx.Detector.load(FORMAT_1_DIRECTORY / "paper.semx")
    with pytest.raises(semx.DataError, match="paper preset can only add new classes"):
        detector.update(render_close_ups(1))
