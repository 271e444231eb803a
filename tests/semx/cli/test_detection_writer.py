"""The output side of ``semx detect``, with a detector whose results are known."""

import csv
import io
import json
import os
import signal
from pathlib import Path

import pytest
from command import run_command
from fake_detection import detect_gray_level, make_frames, write_gray_video
from PIL import Image

import semx
from semx.images.video import read_frames
from semx.outputs import annotated_media

pytestmark = pytest.mark.filterwarnings("ignore::semx.DataWarning")

OUTPUT_NAMES = {"yolo": "out", "voc": "out", "coco-dataset": "a.json", "label-studio": "a.json"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, detector):
    """The same nine frames in ``pool/`` and in ``clip.avi``."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(semx.Detector, "detect", detect_gray_level)
    monkeypatch.setattr(semx.Detector, "load", lambda *_, **__: detector)
    monkeypatch.setattr(detector, "n_jobs", 1)
    Path("pool").mkdir()
    for index, pixels in enumerate(make_frames(9)):
        Image.fromarray(pixels).save(f"pool/{index}.png")
    write_gray_video(Path("clip.avi"), 9)


def run_detect(command_line, expected_status=0):
    result = run_command("detect", "model.semx", *command_line.split())
    assert result.returncode == expected_status, result.stderr
    return result


def parse_jsonl(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def count_results(format_name, stdout):
    """Parse an output, and return the number of images that it has."""
    match format_name:
        case "yolo" | "voc":
            return len(list(Path("out").glob("*[0-9].[tx]*")))
        case "coco-dataset":
            return len(json.loads(Path("a.json").read_text())["images"])
        case "label-studio":
            return len(json.loads(Path("a.json").read_text()))
        case "coco":  # The first image has no detections.
            return 1 + len({entry["image_id"] for entry in json.loads(stdout)})
        case "jsonl":
            return len(list(map(json.loads, stdout.splitlines())))
    return len(set(stdout.splitlines()[1:]))


def test_detect_video_and_images_jsonl_has_line_per_frame():
    Path("broken.mp4").write_text("not a video")
    result = run_detect("pool/1.png broken.mp4 clip.avi pool/2.png --stride 2 --format jsonl", 1)
    records = parse_jsonl(result)
    assert [record.get("frame") for record in records] == [None, 0, 2, 4, 6, 8, None]
    assert [len(record["detections"]) for record in records] == [1, 0, 2, 1, 0, 0, 2]
    assert records[3] == {
        "image": "clip.avi",
        "frame": 4,
        "time": 0.4,
        "counts": {"bird": 0, "cart": 1, "robot": 0},
        "detections": [{"label": "cart", "score": 0.6, "box": [4, 8, 40, 40]}],
    }
    assert result.stderr.startswith("semx: broken.mp4: truncated, or not a video")


def test_detect_mixed_directory_searches_each_image_once():
    with pytest.warns(semx.DataWarning, match="skipped videos.*clip.avi"):
        result = run_detect(". pool/../pool/1.png --format jsonl")
    assert len(parse_jsonl(result)) == 9


@pytest.mark.parametrize("format_name", ["table", "csv"])
def test_detect_counts_prints_row_per_frame(format_name):
    result = run_detect(f"clip.avi --counts --classes cart,bird --stride 2 --format {format_name}")
    header, *rows = (line.replace(",", " ").split() for line in result.stdout.splitlines())
    assert header == ["image", "frame", "time", "cart", "bird"]
    assert [(int(row[1]), int(row[3])) for row in rows] == [(0, 0), (2, 2), (4, 1), (6, 0), (8, 0)]
    assert "cart: total 3, mean 0.60, maximum 2" in result.stderr


def test_detect_annotated_video_is_replaced_until_edited():
    Path("videos").mkdir()
    Path("clip.avi").move_into("videos")
    outputs = [run_detect("videos --draw videos").stdout for _ in range(2)]
    assert outputs[0] == outputs[1]
    path = Path("videos/clip.avi.detections.mp4")
    assert len(list(read_frames(path))) == 9
    path.write_bytes(path.read_bytes().replace(b"isom", b"iso2", 1))
    assert "edited" in run_detect("videos --draw videos", 1).stderr


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
def test_detect_video_export_saves_frames(format_name):
    out = OUTPUT_NAMES[format_name]
    for _ in range(2):
        run_detect(f"clip.avi --stride 2 --format {format_name} --out {out}")
    dataset = semx.load_dataset(out, purpose="train")
    boxes = {e.image.name: [a.box for a in e.load()[1]] for e in dataset}
    assert boxes == {"clip_000002.jpg": [(2, 8, 40, 40)] * 2, "clip_000004.jpg": [(4, 8, 40, 40)]}


@pytest.mark.parametrize(("path", "key"), [("pool", "image"), ("clip.avi", "frame")])
def test_detect_uncertain_outputs_most_uncertain_first(path, key):
    result = run_detect(f"{path} --uncertain 4 --counts --format csv --draw figures")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert Path(rows[0][key]).stem == "5"
    assert [float(row["uncertainty"]) for row in rows] == pytest.approx([1, 0.4, 0.4, 0.4])
    counts = {Path(row[key]).stem: int(row["cart"]) for row in rows}
    assert counts == {"5": 2, "2": 2, "4": 1, "8": 0}
    assert len(list(Path("figures").glob("*.png"))) == 4


@pytest.mark.parametrize(("format_name", "name"), [("yolo", "out/1.txt"), ("voc", "out/1.xml")])
def test_detect_keep_edited_refreshes_only_other_files(format_name, name):
    command_line = f"pool --format {format_name} --out out"
    run_detect(f"{command_line} --min-score 1")
    Path(name).write_text("corrected")
    second_path = Path(name).with_stem("2")
    previous_text = second_path.read_text()
    assert "--keep-edited" in run_detect(command_line, 1).stderr
    assert second_path.read_text() == previous_text
    assert "edited annotations: 1" in run_detect(f"{command_line} --keep-edited").stderr
    assert Path(name).read_text() == "corrected"
    assert second_path.read_text() != previous_text


@pytest.mark.parametrize("format_name", ["table", "jsonl", "csv", "coco", *OUTPUT_NAMES])
@pytest.mark.parametrize("stage", ["detection", "drawing"])
def test_detect_sigint_keeps_results_in_valid_files(monkeypatch, format_name, stage):
    """Two signals arrive in the detection of the fourth frame, or in the drawing of the third."""
    owner, name, call_count = {
        "detection": (semx.Detector, "detect", 4),
        "drawing": (annotated_media, "draw_detections", 3),
    }[stage]
    function, calls = getattr(owner, name), []

    def call_with_signal(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call_count:
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(os.getpid(), signal.SIGINT)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, call_with_signal)
    path = "pool" if format_name == "coco" else "clip.avi"
    out = f"--out {OUTPUT_NAMES[format_name]}" if format_name in OUTPUT_NAMES else ""
    result = run_detect(f"{path} --draw figures --format {format_name} {out}", 130)
    assert count_results(format_name, result.stdout) == 3
    figures = list(Path("figures").iterdir())
    assert len(figures if path == "pool" else list(read_frames(*figures))) == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
