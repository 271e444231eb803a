import json

import cv2
import pytest
from command import run_command
from exemplar_scenes import assert_same_objects, draw_scene, use_color_network

import semx

PIXELS, BOXES = draw_scene()
BOX_OPTION = "--box", ",".join(map(str, BOXES[0]))


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    use_color_network(monkeypatch)
    monkeypatch.chdir(tmp_path)
    for name, pixels in ("a", PIXELS), ("b", draw_scene([(120, 40)])[0]), ("c", draw_scene([])[0]):
        cv2.imwrite(f"{name}.png", pixels[..., ::-1])


def test_find_yolo_export_loads_as_dataset():
    result = run_command(
        "find", "a.png", *BOX_OPTION, "--label", "disc", "--format", "yolo", "--out", "export"
    )
    assert result.returncode == 0
    with pytest.warns(semx.DataWarning, match="unreviewed"):
        annotations = semx.load_dataset("export")[0].load()[1]
    assert {annotation.label for annotation in annotations} == {"disc"}
    assert_same_objects([annotation.box for annotation in annotations], BOXES)


def test_find_in_several_paths_reports_each():
    result = run_command(
        "find", "a.png", *BOX_OPTION, "--in", "b.png", "c.png", "a.png", "--format", "jsonl"
    )
    records = list(map(json.loads, result.stdout.splitlines()))
    counts = {record["image"]: len(record["detections"]) for record in records}
    assert counts == {"b.png": 1, "c.png": 0, "a.png": len(BOXES)}
    assert records[2]["detections"][0] == {"label": "object", "score": 1, "box": list(BOXES[0])}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.png", "--box", "1,2,3"], "four numbers"),
        (["a.png", "b.png", *BOX_OPTION], "after --in"),
        (["missing.png", *BOX_OPTION], "missing.png"),
        (["a.png", *BOX_OPTION, "--in", "missing"], "missing"),
    ],
)
def test_find_invalid_arguments_print_one_line(arguments, message):
    result = run_command("find", *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
