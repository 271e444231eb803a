from unittest import mock

import numpy as np
import pytest
from command import run_command, start_command
from layouts import WRITERS, convert_to_writer_data, write_file, write_voc
from small_models import render_close_ups

import semx
from semx.images import load_image


@pytest.fixture(scope="module")
def scenes():
    return convert_to_writer_data(render_close_ups())


@pytest.fixture(scope="module")
def reference_detector(scenes):
    images, objects = zip(*scenes.values(), strict=True)
    boxes, labels = ([[pair[field] for pair in pairs] for pairs in objects] for field in (1, 0))
    return semx.Detector("sift", n_jobs=1).fit(semx.Dataset.from_arrays(images, boxes, labels))


@pytest.mark.parametrize("layout", WRITERS)
def test_train_each_layout_fits_same_examples(tmp_path, scenes, layout):
    WRITERS[layout](tmp_path / "dataset", scenes)
    with mock.patch.object(semx.Detector, "fit") as fit:
        assert run_command("train", tmp_path / "dataset", "-o", tmp_path / "model").returncode == 0
    examples = fit.call_args.args[0].examples
    for example, (pixels, objects) in zip(examples, scenes.values(), strict=True):
        assert np.array_equal(load_image(example.image), pixels)
        assert [annotation.label for annotation in example.annotations] == [
            label for label, _ in objects
        ]
        boxes = np.array([annotation.box for annotation in example.annotations])
        assert boxes == pytest.approx(np.array([box for _, box in objects]), abs=1e-3)


def test_train_saves_same_model_as_arrays(tmp_path, scenes, reference_detector):
    WRITERS["YOLO text"](tmp_path / "dataset", scenes)
    options = "-o", tmp_path / "model", "--preset", "sift", "--jobs", 2
    result = run_command("train", tmp_path / "dataset", *options)
    assert result.returncode == 0
    header, *rows = map(str.split, result.stdout.splitlines())
    assert header == ["class", "objects", "AP", "precision", "recall", "F1"]
    for row, (label, metrics) in zip(
        rows, reference_detector.training_report.held_out.by_class.items(), strict=False
    ):
        assert row[:3] == [label, str(metrics.objects), f"{metrics.ap:.3f}"]
    reference_detector.save(tmp_path / "expected")
    assert (tmp_path / "model").read_bytes() == (tmp_path / "expected").read_bytes()


def test_train_unusual_boxes_reports_counts_and_skips(tmp_path, scenes):
    pixels, objects = scenes["00"]
    strip = np.tile(pixels[:61], (1, 8, 1))[:, :771]
    unusual_scenes = {
        "a": (pixels, [*objects, ("=1+1", (10, 10, 34, 18)), ("=1+1", (900, 9, 950, 60))]),
        "b": (strip, [("=1+1", (0, 0, 771, 61))]),
        "c": (pixels, [("<b>\x9b", (0, 0, *pixels.shape[1::-1]))]),
        "d": (pixels[::-1, ::3], []),
    }
    write_voc(tmp_path, unusual_scenes)
    write_file(tmp_path / "images" / "new.png")
    with start_command("train", tmp_path, "-o", tmp_path / "model", "--preset", "sift") as process:
        stdout, stderr = process.communicate()
    assert (process.returncode, stdout.split()[0]) == (0, "class")
    image_line, box_line, unlabeled_line, outside_line, *_, output_line = stderr.splitlines()
    assert image_line == "Found 4 images (Pascal VOC XML), 1 of them without objects."
    assert box_line == f"Boxes: <b>\\x9b 1, =1+1 2, {objects[0][0]} 1"
    assert unlabeled_line.startswith("semx: warning: skipped images with no annotation: 1, such as")
    assert outside_line.startswith(
        "semx: warning: skipped boxes with no area inside their image: 1"
    )
    assert output_line == f"Wrote {tmp_path / 'model'}"
    assert set(semx.Detector.load(tmp_path / "model").classes) == {"<b>\x9b", "=1+1", objects[0][0]}


def test_train_failure_keeps_existing_file(tmp_path, scenes):
    write_voc(tmp_path, scenes)
    write_file(tmp_path / "images" / "01.png", b"corrupt")
    result = run_command(
        "train", tmp_path, "-o", write_file(tmp_path / "model", b"old"), "--overwrite"
    )
    assert result.returncode == 1
    assert "01.png: truncated" in result.stderr.splitlines()[-1]
    assert (tmp_path / "model").read_bytes() == b"old"


def test_train_missing_output_directory_fails(tmp_path):
    result = run_command("train", tmp_path, "-o", tmp_path / "missing" / "model")
    assert (result.returncode, "cannot be written" in result.stderr) == (1, True)


def test_train_and_evaluate_use_separate_splits(tmp_path, scenes, model_path):
    write_voc(tmp_path / "dataset" / "train", {stem: scenes[stem] for stem in ("00", "01")})
    write_voc(tmp_path / "dataset" / "valid", {"02": scenes["02"]})
    with mock.patch.object(semx.Detector, "fit"):
        result = run_command("train", tmp_path / "dataset", "-o", tmp_path / "model")
    assert "Found 2 images" in result.stderr
    result = run_command("evaluate", model_path, tmp_path / "dataset", "--out", tmp_path)
    assert "Found 1 image " in result.stderr


def test_fit_synthetic_negatives_are_not_held_out_images(reference_detector):
    report = reference_detector.training_report
    assert (report.held_out_image_count, report.held_out.overall.objects) == (3, 3)
    assert "fewer than 10 held-out objects: cart" in report.notes[0]


def test_train_several_paths_merges_formats_and_filters_classes(tmp_path, scenes):
    pixels, [(_, box)] = scenes["00"]
    write_voc(tmp_path / "first", scenes)
    WRITERS["YOLO text"](tmp_path / "second", {"00": (pixels, [("bus", box), ("van", box)])})
    paths = tmp_path / "first", tmp_path / "second"
    with (
        mock.patch.object(semx.Detector, "fit") as fit,
        pytest.warns(semx.DataWarning, match="the last one: 1"),
    ):
        run_command("train", *paths, "-o", tmp_path / "model", "--classes", "bus,cart")
    assert fit.call_args.args[0].box_counts == {"bus": 1, "cart": 2}


def test_train_update_without_output_replaces_model(tmp_path, scenes, reference_detector):
    reference_detector.save(tmp_path / "model")
    new_scene = convert_to_writer_data(render_close_ups(1, seed=5))["00"]
    write_voc(tmp_path / "dataset", scenes | {"03": new_scene})
    result = run_command("train", tmp_path / "dataset", "--update", tmp_path / "model")
    assert "1 new, 0 corrected, 3 unchanged" in result.stderr
    assert len(semx.Detector.load(tmp_path / "model").trained.history.fingerprints) == 4


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ([], "--output"),
        (["--update", "model", "--preset", "sift"], "--preset"),
        (["other", "--split", "list.txt", "-o", "model"], "--split"),
    ],
)
def test_train_conflicting_options_names_option(tmp_path, monkeypatch, arguments, option):
    monkeypatch.chdir(tmp_path)
    result = run_command("train", "dataset", *arguments)
    assert (result.returncode, f"Invalid value for '{option}'" in result.stderr) == (2, True)


def test_train_partial_labels_fits_completed_dataset(tmp_path, scenes, detector):
    write_voc(tmp_path / "dataset", scenes)
    result = detector.trained, None
    with (
        mock.patch("semx.training.partial_labels.complete_labels") as complete_labels,
        mock.patch("semx.fitting.fit_trained_model", return_value=result) as fit,
    ):
        run_command("train", tmp_path / "dataset", "-o", tmp_path / "model", "--partial-labels")
    assert len(complete_labels.call_args.args[0]) == len(scenes)
    assert fit.call_args.args[1] is complete_labels.return_value
