import csv
import io
import json
import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from command import list_imported_modules, run_command, start_command
from PIL import Image

from semx.boxes import compute_iou


def parse_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


def test_detect_each_format_matches_library(detector, model_path, coco_dataset, tmp_path):
    directory = shutil.copytree(coco_dataset.root / "images", tmp_path / "images")
    expected = [tuple(row) for row in detector.detect_frame(directory).itertuples(index=False)]
    assert expected == [
        (str(directory / f"{stem}.png"), detection.label, detection.score, *detection.box)
        for stem, (pixels, _) in coco_dataset.scenes.items()
        for detection in detector.detect(pixels)
    ]
    assert len(expected) >= 3

    def run_detect(output_format, *arguments):
        result = run_command("detect", model_path, directory, "--format", output_format, *arguments)
        assert result.returncode == 0
        return result.stdout

    assert expected == [
        (record["image"], detection["label"], detection["score"], *detection["box"])
        for record in parse_jsonl(run_detect("jsonl", "--jobs", 1))
        for detection in record["detections"]
    ]
    csv_rows = list(csv.reader(io.StringIO(run_detect("csv", "--jobs", 3))))[1:]
    assert expected == [(*row[:2], *map(float, row[2:])) for row in csv_rows if row[1]]
    table_rows = [line.split() for line in run_detect("table").splitlines()[1:]]
    assert [[*row[:2], f"{row[2]:.3f}"] for row in expected] == [
        row[:3] for row in table_rows if row[1] != "-"
    ]
    assert not run_detect("voc", "--out", tmp_path / "voc")
    voc_boxes = [
        np.array([int(corner.text) for corner in box]) - (1, 1, 0, 0)
        for path in sorted((tmp_path / "voc").glob("*.xml"))
        for box in ElementTree.parse(path).iter("bndbox")
    ]
    np.testing.assert_allclose(voc_boxes, [row[3:] for row in expected], atol=0.5)


def test_detect_corrupt_image_keeps_other_results(model_path, coco_dataset, tmp_path):
    Image.fromarray(coco_dataset.scenes["00"][0]).save(valid_path := tmp_path / "b 猫.JPG")
    (tmp_path / "a.jpg").write_bytes(valid_path.read_bytes()[:3000])
    Image.new("L", (1, 1)).save(tmp_path / "c.png")
    Image.new("L", (300, 200), 128).save(tmp_path / "d.png")
    (tmp_path / "._e.png").write_bytes(b"resource fork")
    result = run_command(
        "detect", model_path, tmp_path, "--format", "jsonl", "--draw", tmp_path / "figures"
    )
    assert result.returncode == 1
    assert result.stderr.startswith(f"semx: {tmp_path / 'a.jpg'}: truncated")
    assert result.stderr.count("\n") == 1
    records = parse_jsonl(result.stdout)
    assert [bool(record["detections"]) for record in records] == [True, False, False]
    assert len(list((tmp_path / "figures").iterdir())) == 3


@pytest.mark.parametrize(
    ("name", "mode"), [("a.pgm", "L"), ("b.png", "P"), ("c.jpg", "CMYK"), ("d.webp", "RGBA")]
)
def test_detect_other_image_mode_finds_same_object(detector, coco_dataset, tmp_path, name, mode):
    image = Image.fromarray(coco_dataset.scenes["00"][0])
    expected = detector.detect(np.asarray(image))[0]
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name, quality=95)
    (detections,) = detector.detect_many(tmp_path)
    assert detections[0].label == expected.label
    assert compute_iou(detections[0].box, expected.box) > 0.7
    with Image.open(tmp_path / name) as pillow_image:
        assert detector.detect(pillow_image)[0].box == detections[0].box


def test_detect_48_megapixel_image_returns_original_coordinates(detector, coco_dataset, tmp_path):
    pixels, ((label, box),) = coco_dataset.scenes["00"]
    Image.fromarray(pixels).resize((7800, 6240), Image.BILINEAR).save(tmp_path / "large.jpg")
    detection = detector.detect(tmp_path / "large.jpg")[0]
    assert detection.label == label
    assert compute_iou(detection.box, np.multiply(box, 39)) > 0.5


def test_detect_prints_each_result_immediately(model_path, coco_dataset, tmp_path):
    """The second image is a pipe that is never written to, so the command cannot finish."""
    os.mkfifo(tmp_path / "pipe.png")
    images = coco_dataset.root / "images/00.png", tmp_path / "pipe.png"
    with start_command("detect", model_path, *images, "--format", "jsonl", "--jobs", 1) as process:
        try:
            assert json.loads(process.stdout.readline())["detections"]
        finally:
            process.kill()


def test_detect_imports_only_required_libraries(model_path, coco_dataset):
    modules = list_imported_modules("detect", model_path, coco_dataset.root / "images/00.png")
    assert modules & {"cv2", "pgmpy", "pandas", "matplotlib", "distributed", "torch"} == {"cv2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "voc"], "--out DIR"),
        (["--out", "x"], "--format voc"),
        (["--format", "label-studio"], "--out FILE"),
        (["--format", "coco", "--counts"], "--counts requires"),
        (["--stride", "2"], "requires a video"),
        (["--classes", "cart,owl"], "no class 'owl'"),
        (["--resolution", "2"], "at most 1"),
        (["--coco-ids", "x"], "--format coco"),
        (["--min-score", "50"], "between 0 and 1"),
        (["--inference", "magic"], "magic"),
    ],
)
def test_detect_invalid_option_prints_one_line(model_path, coco_dataset, arguments, message):
    result = run_command("detect", model_path, coco_dataset.root, *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_detect_image_as_model_fails(model_path, coco_dataset):
    result = run_command("detect", coco_dataset.root / "images/00.png", model_path)
    assert result.returncode == 1
    assert "00.png: not a semx model" in result.stderr


def test_detect_reaching_max_detections_is_reported(model_path, coco_dataset, tmp_path):
    pixels = np.hstack([pixels for pixels, _ in coco_dataset.scenes.values()])
    Image.fromarray(pixels).save(path := tmp_path / "crowd.png")
    assert (
        "crowd.png: stopped at 2"
        in run_command("detect", model_path, path, "--max-detections", 2).stderr
    )
    assert run_command("detect", model_path, path).stderr == ""
