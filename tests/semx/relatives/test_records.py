import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from archives import read_members
from fuzzing import mutate_content

import semx
from semx.images import read_image
from semx.relatives.catalogue import RELATIVE_NAMES
from semx.storage.archive import read_archive, write_archive

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED_DETECTIONS = json.loads((FIXTURE_DIRECTORY / "detections.json").read_bytes())
FIXTURE_NAMES = list(EXPECTED_DETECTIONS)


def read_content(name):
    return read_archive(FIXTURE_DIRECTORY / f"{name}.semx", "semx model", 1)[0]


def load_content(content, directory):
    write_archive(directory / "model", "semx model", 1, content)
    return semx.Detector.load(directory / "model")


@pytest.mark.parametrize("file_name", FIXTURE_NAMES)
def test_format_1_fixture_saves_all_content(file_name, tmp_path):
    semx.Detector.load(FIXTURE_DIRECTORY / file_name).save(tmp_path / "copy")
    assert read_members(tmp_path / "copy") == read_members(FIXTURE_DIRECTORY / file_name)


@pytest.mark.parametrize("file_name", FIXTURE_NAMES)
def test_format_1_fixture_returns_recorded_detections(file_name):
    detector = semx.Detector.load(FIXTURE_DIRECTORY / file_name)
    detections = detector.detect(FIXTURE_DIRECTORY / "cart.jpg", min_score=0.05)[:3]
    assert detections
    for detection, record in zip(detections, EXPECTED_DETECTIONS[file_name], strict=True):
        assert detection.label == record["label"]
        assert detection.score == pytest.approx(record["score"], abs=2e-3)
        assert detection.box == pytest.approx(record["box"], abs=0.1)


@pytest.mark.parametrize(
    ("name", "key_path", "corrupt_value", "message"),
    [
        ("naive-bayes", "vocabulary words", lambda words: words[:2], "three words"),
        ("naive-bayes", "presence", np.negative, "slopes"),
        ("bag-of-words", "histograms", lambda rows: rows[:, 1:], "support_vectors"),
        ("verified-naive-bayes", "verifier weights", lambda rows: rows[1:], "weights"),
        ("verified-bag-of-words", "verifier kernel_width", lambda _: 0, "kernel_width"),
        ("implicit-shape", "views 0 starts", lambda offsets: offsets * 2, "word_offsets"),
        ("implicit-shape", "views 0 offsets", lambda rows: rows[1:], "log_scales"),
        ("agarwal-roth", "views 0 indices", np.flip, "ascending"),
        ("agarwal-roth", "labels", lambda _: ["other"], "views of each"),
        ("constellation", "views 0 covariance", np.negative, "variances"),
        ("constellation", "views 0 grain", lambda _: 1e-6, "feature_scale"),
        ("constellation", "views 0 means", lambda means: means[1:], "covariance"),
    ],
)
def test_load_corrupt_record_raises(tmp_path, name, key_path, corrupt_value, message):
    content = read_content(name)
    *parent_keys, last_key = (int(key) if key.isdigit() else key for key in key_path.split())
    parent = content["recogniser"]
    for key in parent_keys:
        parent = parent[key]
    parent[last_key] = corrupt_value(parent[last_key])
    with pytest.raises(semx.ModelFileError, match=rf"\([a-z-]+: .*{message}"):
        load_content(content, tmp_path)


@pytest.mark.parametrize("name", [*RELATIVE_NAMES, "verified-bag-of-words"])
def test_load_mutated_model_raises_or_returns_valid_detections(tmp_path, name):
    """After changing a kernel, run this with NUMBA_BOUNDSCHECK=1 and an empty NUMBA_CACHE_DIR."""
    content, rng = read_content(name), np.random.default_rng(0)
    image, results = read_image(FIXTURE_DIRECTORY / "cart.jpg"), []
    for _ in range(100):
        try:
            detector = load_content(mutate_content(content, rng), tmp_path)
        except semx.ModelFileError:
            continue
        with warnings.catch_warnings(action="ignore"):
            options = {"min_score": 0, "max_detections": 2, "min_size": 60, "max_size": 80}
            results.append(detector.detect(image, **options))
    assert len(results) < 60
    assert sum(map(bool, results)) > 5
    for detections in results:
        assert all(
            0 <= detection.score <= 1 and np.isfinite(detection.box).all()
            for detection in detections
        )
