import dataclasses
from pathlib import Path

import numpy as np
import pytest
from small_models import render_close_ups

import semx
from semx.boxes import compute_iou
from semx.errors import ModelFileError
from semx.features.dog_sift import DogSift
from semx.presets import preset_named
from semx.storage.archive import read_archive, write_archive
from semx.training.word_counting import WordCounting

FORMAT_1_PATH = Path(__file__).parents[2] / "storage" / "format_1" / "paper.semx"


def make_detector(**settings):
    learner = WordCounting(**settings)
    preset = dataclasses.replace(preset_named("paper"), learner=learner, held_out_objects=0)
    return semx.Detector(preset, n_jobs=1)


def assert_detects_object(detector, scene):
    detection, (annotation,) = detector.detect(scene.image, min_score=0)[0], scene.annotations
    assert detection.label == annotation.label
    assert compute_iou(np.array(detection.box), np.array([annotation.box])).item() > 0.6


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("paper") / "model"
    make_detector().fit(render_close_ups(1)).save(path)
    return path


def test_fit_class_without_interest_points_warns_or_raises_if_alone():
    blank_example = semx.Example(
        np.full((100, 130), 90, np.uint8), [semx.Annotation("wall", (30, 20, 90, 80))]
    )
    with pytest.warns(semx.DataWarning, match="class 'wall' are blank"):
        make_detector().fit([*render_close_ups(1), blank_example])
    with pytest.raises(semx.DataError, match="blank"):
        make_detector().fit([blank_example, semx.Example(blank_example.image)])


def test_fit_sparse_features_and_lsh_detects_object(monkeypatch):
    monkeypatch.setattr("semx.features.quantization.lookup._MIN_INDEXED_WORDS", 50)
    detector = make_detector(features=DogSift(), lookup="lsh").fit(render_close_ups(2))
    assert_detects_object(detector, render_close_ups(1, seed=1)[0])


def test_load_saved_model_detects_object_but_nothing_in_blank_image(model_path):
    detector = semx.Detector.load(model_path)
    assert_detects_object(detector, render_close_ups(1)[0])
    assert detector.detect(np.zeros((70, 90), np.uint8), min_score=0) == []


def test_add_classes_format_1_model_detects_new_class(tmp_path):
    scenes = semx.render_scenes(
        1, classes=["robot"], objects=(1, 1), sizes=(60, 70), extent=(130, 100)
    )
    semx.Detector.load(FORMAT_1_PATH, n_jobs=1).add_classes(scenes).save(tmp_path / "model")
    assert_detects_object(semx.Detector.load(tmp_path / "model"), scenes[0])


@pytest.mark.parametrize(
    ("key", "modify", "message"),
    [
        ("offsets", lambda offsets: offsets[1:], "offsets is"),
        ("cell_indices", lambda indices: indices - 1, "cell_indices must lie"),
        ("cell_indices", lambda indices: indices[1:], "cell_indices is"),
        ("words", lambda words: words[:, 1:], "words of dimension 40"),
        ("features_per_object", lambda _: -1.0, "features_per_object must lie"),
    ],
)
def test_load_invalid_codebook_raises_with_field(model_path, tmp_path, key, modify, message):
    content, version = read_archive(model_path, "semx model", 99)
    codebook = content["recogniser"]["evidence"]["codebooks"][0]
    codebook[key] = modify(codebook[key])
    write_archive(tmp_path / "model", "semx model", version, content)
    with pytest.raises(ModelFileError, match=message):
        semx.Detector.load(tmp_path / "model")
