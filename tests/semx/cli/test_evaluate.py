import csv
import json
import shutil
from unittest import mock

import pytest
from command import run_command
from layouts import make_coco_document, write_file
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from semx import Detection


def test_evaluate_ap_matches_pycocotools(model_path, coco_dataset, tmp_path):
    root = shutil.copytree(coco_dataset.root, tmp_path / "set")
    document = make_coco_document(coco_dataset.scenes) | {"info": {}}
    document["annotations"][0]["bbox"] = [0, 0, 20, 20]
    annotation_path = write_file(root / "annotations" / "instances.json", document)
    detect_result = run_command(
        "detect",
        model_path,
        root,
        "--min-score",
        0,
        "--format",
        "coco",
        "--coco-ids",
        annotation_path,
    )
    coco = COCO(annotation_path)
    reference = COCOeval(coco, coco.loadRes(json.loads(detect_result.stdout)), "bbox")
    reference.evaluate()
    reference.accumulate()
    aps = reference.eval["precision"][..., 0, -1].mean(axis=1)
    expected = aps[0]

    result = run_command(
        "evaluate", model_path, root, "--format", "jsonl", "--out", tmp_path / "curves"
    )
    *class_records, mean_record = map(json.loads, result.stdout.splitlines())
    assert 0 < expected.mean() < 1
    assert [record["ap"] for record in class_records] == pytest.approx(expected)
    assert (mean_record["ap"], mean_record["objects"]) == (pytest.approx(expected.mean()), 4)
    assert [record["ap75"] for record in class_records] == pytest.approx(aps[5])
    assert mean_record["ap50_95"] == pytest.approx(aps.mean())
    # The moved box is missed, and its object's detection is a false positive.
    assert [mean_record[name] for name in ("precision", "recall", "count_mae")] == [0.75, 0.75, 0]
    assert list(mean_record)[:7] == [
        "label",
        "objects",
        "ap",
        "equal_error_recall",
        "roc_area",
        "ranking_roc_area",
        "accuracy",
    ]
    for name in ("precision-recall", "roc", "confusion", "errors"):
        with Image.open(tmp_path / "curves" / f"{name}.png") as figure:
            assert figure.convert("L").getextrema()[0] < 50


def test_evaluate_corrupt_image_is_reported_and_others_are_scored(
    model_path, coco_dataset, tmp_path
):
    root = shutil.copytree(coco_dataset.root, tmp_path / "set")
    write_file(root / "images" / "01.png", b"corrupt")
    split = write_file(tmp_path / "split.txt", "00\n01\n")
    result = run_command(
        "evaluate", model_path, root, "--split", split, "--ap-rule", "voc11", "--out", tmp_path
    )
    assert result.returncode == 1
    assert "01.png: truncated" in result.stderr
    assert result.stdout.splitlines()[4].split() == ["mean", "1", "1.000", "1.000", "-", "-"]
    assert result.stdout.splitlines()[-1].split() == [
        "all",
        "1.000",
        "1.000",
        "1.000",
        "0.00",
        "+0.00",
    ]


def test_evaluate_classes_ignores_detections_of_other_classes(
    model_path, coco_dataset, tmp_path, monkeypatch
):
    detections = [Detection(label, 0.4, (0, 0, 9, 9)) for label in ("bird", "cart", "cart")]
    detect = mock.Mock(return_value=detections)
    monkeypatch.setattr("semx.Detector.detect", detect)
    monkeypatch.setattr("semx.cli.figures.save_figure", mock.Mock())
    options = ["--classes=bird", "--min-score=0.3", "--resolution=0.5", "--format=csv", "--jobs=1"]
    result = run_command(
        "evaluate", model_path, coco_dataset.root, "--out", tmp_path, "--no-classify", *options
    )
    rows = {row["label"]: row for row in csv.DictReader(result.stdout.splitlines())}
    expected_bias = 1 - int(rows["bird"]["objects"]) / detect.call_count
    assert float(rows[""]["count_bias"]) == float(rows["bird"]["count_bias"]) == expected_bias
    assert rows["cart"]["count_bias"] == rows[""]["accuracy"] == ""
    assert detect.call_args.kwargs["resolution"] == 0.5
