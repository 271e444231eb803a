import contextlib
import itertools
import json
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from archives import read_members
from fuzzing import assert_peak_memory_below, mutate_content

import semx
from semx import ModelFileError
from semx.factors import SemxError
from semx.features.dinov2 import Dinov2, run_network
from semx.model_file import MODEL_FILE
from semx.retrieval.index_file import INDEX_FILE
from semx.storage.archive import read_archive, write_archive

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"
FIXTURE_PATHS = sorted(Path(__file__).parent.glob("format_*/*.semx"))
FORMAT_2_PATH = Path(__file__).parent / "format_2" / "dinov2.semx"
IMAGE_PATH = FIXTURE_DIRECTORY / "cart.jpg"
CART_BOX = (29, 28, 107, 77)


def get_fixture_path(name):
    return FIXTURE_DIRECTORY / f"{name}.semx"


def get_fixture_id(path):
    return f"{path.parent.name}/{path.stem}"


def read_content(path):
    return read_archive(path, "semx model", MODEL_FILE.version)[0]


def read_fixture_content(name):
    return read_content(get_fixture_path(name))


def load_content(content, directory):
    write_archive(directory / "model", "semx model", 1, content)
    return semx.Detector.load(directory / "model")


def iterate_loadable_detectors(contents, directory):
    """Yield a detector for each of `contents` that does not raise `ModelFileError`."""
    for content in contents:
        try:
            detector = load_content(content, directory)
        except ModelFileError:
            continue
        yield detector


@pytest.fixture
def default_network(monkeypatch):
    """Keep a mutated name of the weights from starting a download, and run each input once."""
    tokens_by_image = {}

    def run_default_network(pixels, settings):
        if (key := (pixels.shape, pixels.tobytes())) not in tokens_by_image:
            tokens_by_image[key] = run_network(pixels, Dinov2())
        return tokens_by_image[key]

    monkeypatch.setattr("semx.features.dinov2.run_network", run_default_network)


def assert_detections_valid(detectors):
    results = []
    for detector in detectors:
        # Extreme but finite parameters may overflow, or ask for a size that cannot be searched.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(SemxError):
            results.append(detector.detect(IMAGE_PATH, min_score=0, max_detections=3))
    assert sum(map(bool, results)) > 0.7 * len(detectors)
    for detection in itertools.chain(*results):
        assert 0 <= detection.score <= 1
        assert np.isfinite(detection.box).all()


def test_load_saved_model_returns_same_detections(detector, model_path):
    image = semx.render_scenes(1, seed=3)[0].image
    expected = detector.detect(image, min_score=0)
    assert expected
    assert semx.Detector.load(model_path).detect(image, min_score=0) == expected


def test_fixtures_all_exist():
    format_1_paths = map(get_fixture_path, ["dinov2", "masks", "paper", "sift"])
    assert [*format_1_paths, FORMAT_2_PATH] == FIXTURE_PATHS


@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=get_fixture_id)
def test_save_fixture_keeps_all_content(path, tmp_path):
    semx.Detector.load(path).save(tmp_path / "copy")
    assert read_members(tmp_path / "copy") == read_members(path)


@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=get_fixture_id)
def test_detect_fixture_matches_recorded_detections(path):
    detections = semx.Detector.load(path).detect(IMAGE_PATH, min_score=0.05)
    expected_detections = json.loads(path.with_name("detections.json").read_text("utf-8"))
    for detection, expected in zip(detections[:3], expected_detections[path.name], strict=True):
        assert detection.label == expected["label"]
        assert detection.score == pytest.approx(expected["score"], abs=1e-3)
        assert detection.box == pytest.approx(expected["box"], abs=0.05)


def test_segment_format_1_fixture_returns_object_mask():
    detector = semx.Detector.load(get_fixture_path("masks"))
    mask = detector.segment(IMAGE_PATH, CART_BOX, refine=False).mask
    # The first region is the cart's body, and the second is the sky above it.
    assert mask[54:60, 45:90].all()
    assert not mask[29:36, 64:72].any()


def test_load_imports_no_training_code():
    script = "import semx, sys; list(map(semx.Detector.load, sys.argv[1:])); print(*sys.modules)"
    command = [sys.executable, "-P", "-c", script, *FIXTURE_PATHS]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "semx.presets.sift.templates" in modules
    interface_modules = {"semx.training", "semx.training.preset", "semx.training.protocols"}
    forbidden_modules = {
        module
        for module in modules - interface_modules
        if module.startswith(("sklearn", "semx.training"))
        or (module.startswith("semx.") and module.endswith((".learner", ".trainer")))
    }
    assert forbidden_modules == set()


def test_load_truncated_file_raises(tmp_path):
    content, path = get_fixture_path("sift").read_bytes(), tmp_path / "model"
    for length in 0, len(content) // 2, len(content) - 1:
        path.write_bytes(content[:length])
        with pytest.raises(ModelFileError, match="not a semx model, or corrupt"):
            semx.Detector.load(path)


def test_load_pickle_raises_without_running_it(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    (tmp_path / "model").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ModelFileError, match="not a semx model"):
        semx.Detector.load(tmp_path / "model")
    assert not (tmp_path / "marker").exists()


def test_load_newer_format_raises_with_upgrade_advice(tmp_path):
    write_archive(tmp_path / "model", "semx model", MODEL_FILE.version + 1, None)
    with pytest.raises(ModelFileError, match="upgrade semx"):
        semx.Detector.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("preset", "key_path", "modify", "message"),
    [
        ("sift", "record", lambda _: "os:system", "unknown record"),
        ("sift", "labels", lambda _: ["other"], "same labels"),
        ("sift", "tile", lambda _: 1.0, "tile size"),
        ("sift", "views 0 aspect", lambda _: 0, "aspect"),
        ("sift", "views 0 layout edges", lambda edges: edges + 1, "edges must lie"),
        ("sift", "views 0 layout covariances", np.negative, "variances"),
        ("sift", "views", lambda views: views * 2, "evidence for each part"),
        ("sift", "evidence habits", lambda rows: rows.repeat(2, axis=0), "weights for each view"),
        ("sift", "evidence mixing weights", lambda weights: weights[:3], "weights is"),
        ("sift", "evidence mixing regression", lambda weights: weights * np.nan, "out of range"),
        ("sift", "evidence responder parts", lambda weights: weights - np.inf, "out of range"),
        ("sift", "evidence responder bags", lambda weights: weights * np.nan, "out of range"),
        ("sift", "evidence responder parts", lambda weights: weights[:, :8], "part_weights is"),
        ("sift", "evidence responder sources", lambda indices: indices + 9, "template_indices"),
        ("sift", "evidence responder vocabulary words", lambda words: words[:0], "words"),
        ("paper", "evidence first_parts", lambda offsets: offsets + 1, "column per part"),
        ("paper", "evidence lookup", lambda _: "other", "lookup"),
        ("paper", "evidence codebooks 0 probabilities csr 1", lambda indices: indices + 999, "ind"),
        ("paper", "evidence features object_scales", lambda _: [1e6, 2e6], "object_scales"),
        ("dinov2", "evidence responder classes", lambda weights: weights[1:], "class_weights is"),
        ("dinov2", "evidence responder fine_tokens", lambda _: 1e8, "fine_token_count"),
        ("dinov2", "evidence responder memory views", lambda indices: indices + 9, "view_indices"),
    ],
)
def test_load_invalid_record_raises_with_field(tmp_path, preset, key_path, modify, message):
    content = read_fixture_content(preset)
    container = content["recogniser"]
    *parent_keys, key = (int(key) if key.isdigit() else key for key in key_path.split())
    for parent_key in parent_keys:
        container = container[parent_key]
    container[key] = modify(container[key])
    with pytest.raises(ModelFileError, match=f"corrupt model .*{message}"):
        load_content(content, tmp_path)


@pytest.mark.parametrize(
    "modify",
    [
        pytest.param(lambda record: [record, record], id="duplicate class"),
        pytest.param(lambda record: [record | {"label": "other"}], id="unknown class"),
        pytest.param(lambda record: [record | {"masks": record["masks"][1:]}], id="missing mask"),
        pytest.param(lambda record: [record | {"cells": record["cells"] * np.nan}], id="NaN"),
        pytest.param(
            lambda record: [record | {key: record[key][:0] for key in ("cells", "masks")}],
            id="no objects",
        ),
    ],
)
def test_load_invalid_fragments_raises(tmp_path, modify):
    content = read_fixture_content("masks")
    content["fragments"] = modify(*content["fragments"])
    with pytest.raises(ModelFileError, match=r"corrupt model \((trained|fragments): "):
        load_content(content, tmp_path)


def test_load_mutated_fragments_raises_or_segments(tmp_path):
    content, rng = read_fixture_content("masks"), np.random.default_rng(0)
    contents = (
        content | {"fragments": mutate_content(content["fragments"], rng)} for _ in range(100)
    )
    detectors = list(iterate_loadable_detectors(contents, tmp_path))
    assert 3 < len(detectors) < 50
    for detector in detectors:
        probabilities = detector.segment(IMAGE_PATH, CART_BOX, soft=True).probability
        assert 0 <= probabilities.min() <= probabilities.max() <= 1


@pytest.mark.usefixtures("default_network")
@pytest.mark.parametrize(
    ("preset", "mutation_count"), [("sift", 200), ("paper", 200), ("dinov2", 60)]
)
def test_load_mutated_model_raises_or_detects(tmp_path, preset, mutation_count):
    """After changing a kernel, run this with NUMBA_BOUNDSCHECK=1 and an empty NUMBA_CACHE_DIR."""
    content, rng = read_fixture_content(preset), np.random.default_rng(0)
    # The first load imports modules, whose memory must not count.
    load_content(content, tmp_path)
    contents = (mutate_content(content, rng) for _ in range(mutation_count))
    with assert_peak_memory_below(2**27):
        detectors = list(iterate_loadable_detectors(contents, tmp_path))
    assert 0.05 < len(detectors) / mutation_count < 0.5
    assert_detections_valid(detectors)


@pytest.mark.usefixtures("default_network")
def test_load_mutated_format_2_records_raises_or_detects(tmp_path):
    content, rng = read_content(FORMAT_2_PATH), np.random.default_rng(0)
    model = content["recogniser"]
    evidence = model["evidence"]

    def mutate_records():
        calibration, network = mutate_content(
            [model["calibration"], evidence["refinement_network"]], rng
        )
        fields = {
            "calibration": calibration,
            "evidence": evidence | {"refinement_network": network},
        }
        return content | {"recogniser": model | fields}

    detectors = list(iterate_loadable_detectors((mutate_records() for _ in range(30)), tmp_path))
    assert 3 < len(detectors) < 20
    assert_detections_valid(detectors)


def test_load_overflowing_refinement_weights_raises(tmp_path):
    content = read_content(FORMAT_2_PATH)
    network = content["recogniser"]["evidence"]["refinement_network"]
    network["weights"] = [weights * 1e8 for weights in network["weights"]]
    with pytest.raises(ModelFileError, match="refinement-network: weights must lie"):
        load_content(content, tmp_path)


def test_file_format_page_lists_every_stored_key():
    page_path = Path(__file__).parents[3] / "docs" / "reference" / "file-formats.md"
    lines = page_path.read_text("utf-8").splitlines()
    for tag, record in [*MODEL_FILE.records.items(), *INDEX_FILE.records.items()]:
        keys = record.map_attributes_to_keys().values()
        rows = [line for line in lines if line.startswith(f"| `{tag}` |")]
        assert any(all(f"`{key}`" in row for key in keys) for row in rows), tag
