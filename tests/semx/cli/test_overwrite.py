"""Every command replaces only unedited semx outputs, and checks them before any computation."""

import re
import shutil
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
from command import run_command, start_command
from filelock import FileLock
from PIL import Image
from textures import make_texture

import semx
from semx.storage.provenance import is_unedited_output

# For each output file: the command that writes it.
COMMANDS = {
    "out/1.xml": "detect model.semx a --format voc --out out",
    "out/1.png.detections.png": "detect model.semx a --draw out",
    "out/1.png": "segment model.semx a --out out",
    "out/roc.png": "evaluate model.semx a --out out",
    "out/1.png.explained.pdf": "explain model.semx a/1.png --format pdf --out out",
    "out/1.png.2.uai": "explain model.semx a/1.png --uai 2 --format svg --out out",
}
OTHER_COMMANDS = {
    "out/model": "train a -o out/model",
    "out/index": "index a -o out/index",
    "out/demo.semx": "demo --out out",
    "out/steps.png": "demo --out out",
    "out/new-scenes/boxes.csv": "demo --out out",
    "out/training-scenes/01.png": "demo --out out",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, model_path, coco_dataset):
    """A model, and two annotated directories whose images have the same name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("semx.cli.demo._TRAINING_SCENE_COUNT", 2)
    monkeypatch.setattr("semx.cli.demo._TEST_SCENE_COUNT", 1)
    shutil.copy(model_path, "model.semx")
    for name, (pixels, ((label, box),)) in zip("ab", coco_dataset.scenes.values(), strict=False):
        Path(name).mkdir()
        Image.fromarray(pixels).save(f"{name}/1.png")
        row = ",".join(map(str, ["1.png", label, *box]))
        Path(name, "boxes.csv").write_text(f"image,label,x0,y0,x1,y1\n{row}\n")


def run_command_line(command_line):
    return run_command(*command_line.split(), "--jobs", 1)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}


def assert_command_fails(command_line, message):
    """Assert that the command fails before it decodes or trains, and changes no file."""
    expected = read_files()
    with (
        mock.patch("semx.images.loading._decode_content", side_effect=AssertionError),
        mock.patch.object(semx.Detector, "fit", side_effect=AssertionError),
    ):
        result = run_command_line(command_line)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(message, result.stderr.splitlines()[-1])
    assert read_files() == expected


@pytest.mark.parametrize(("name", "command_line"), (COMMANDS | OTHER_COMMANDS).items())
def test_command_existing_user_file_fails(name, command_line):
    Path(name).parent.mkdir(parents=True)
    Path(name).write_text("user content")
    assert_command_fails(command_line, f"{name} exists.*--overwrite")


@pytest.mark.parametrize(("name", "command_line"), COMMANDS.items())
def test_command_rerun_replaces_output_until_edited(name, command_line):
    assert [run_command_line(command_line).returncode for _ in range(2)] == [0, 0]
    Path(name).write_bytes(Path(name).read_bytes() + b"1")
    assert_command_fails(command_line, "edited")
    assert run_command_line(f"{command_line} --overwrite").returncode == 0
    assert is_unedited_output(Path(name))


@pytest.mark.parametrize("name", ["out/1.xml", "out/1.png.detections.png", "out/1.png"])
def test_command_output_of_other_image_fails(name):
    assert run_command_line(COMMANDS[name]).returncode == 0
    assert_command_fails(COMMANDS[name].replace(" a ", " b "), "result for another image")


@pytest.mark.parametrize("keeps_comments", [False, True])
def test_detect_xml_saved_by_labeling_tool_fails(keeps_comments):
    run_command_line(COMMANDS["out/1.xml"])
    path = Path("out/1.xml")
    if keeps_comments:
        path.write_text(path.read_text().replace("<difficult>0", "<difficult>1"))
    else:
        ElementTree.parse(path).write(path)
    assert_command_fails(COMMANDS["out/1.xml"], "edited")


@pytest.mark.parametrize(
    "command_line",
    [
        "train a -o a/boxes.csv",
        "train a -o a/1.png",
        "train a/boxes.csv -o a/1.png",
        "train a --split split.txt -o split.txt",
        "index a -o a/1.png",
        "segment model.semx a --out a",
    ],
)
def test_command_input_fails_despite_overwrite(command_line):
    Path("split.txt").write_text("1\n")
    assert_command_fails(f"{command_line} --overwrite", "is an input")


def test_train_output_is_sibling_annotation_fails(coco_dataset):
    shutil.copytree(coco_dataset.root, "coco")
    (path,) = Path("coco/annotations").iterdir()
    assert_command_fails(f"train coco/images -o {path} --overwrite", "is an input")


def test_train_existing_model_or_overwrite_replaces_file(monkeypatch, detector, model_path):
    monkeypatch.setattr(semx.Detector, "fit", lambda *_, **__: detector)
    shutil.copy(Path(__file__).parents[1] / "storage/format_1/masks.semx", "a/model")
    Path("notes.txt").write_text("notes")
    assert run_command_line("train a -o a/model").returncode == 0
    assert run_command_line("train a -o notes.txt --overwrite").returncode == 0
    assert Path("notes.txt").read_bytes() == Path("a/model").read_bytes() == model_path.read_bytes()


def test_demo_rerun_replaces_outputs(monkeypatch, model_path):
    detector = semx.Detector.load(model_path)
    monkeypatch.setattr(semx, "Detector", lambda *_, **__: detector)
    monkeypatch.setattr(detector, "fit", lambda _: detector)
    assert [run_command_line("demo --out out").returncode for _ in range(2)] == [0, 0]
    assert len(semx.load_dataset("out/training-scenes")) == 2


def test_detect_figure_in_input_directory_is_skipped():
    results = [run_command_line("detect model.semx b --draw b --format jsonl") for _ in range(2)]
    assert results[0].stdout == results[1].stdout
    assert sorted(path.name for path in Path("b").glob("*.png")) == [
        "1.png",
        "1.png.detections.png",
    ]
    Path("b/boxes.csv").unlink()
    Path("classes").mkdir()
    Path("b").rename("classes/bird")
    assert [Path(example.name).name for example in semx.load_dataset("classes")] == ["1.png"]


def test_index_existing_entries_require_add_or_overwrite():
    assert run_command_line("index a -o index").returncode == 0
    assert_command_fails(
        "index b -o index", "would be lost: 1, such as a/1.png.*--add.*--overwrite"
    )
    assert run_command_line("index a b -o index").returncode == 0
    assert run_command_line("index a b -o expected").returncode == 0
    assert Path("index").read_bytes() == Path("expected").read_bytes()
    assert run_command_line("index b -o index --overwrite").returncode == 0
    assert semx.ImageIndex.load("index").names == ("b/1.png",)


def test_index_add_same_relative_path_keeps_both(monkeypatch, tmp_path):
    for seed, name in enumerate("ab"):
        Image.fromarray(make_texture(seed)).save(f"{name}/1.png")

    def search_hit_names():
        index = semx.ImageIndex.load(tmp_path / "index")
        return [[hit.image for hit in index.search(make_texture(seed))] for seed in (0, 1)]

    monkeypatch.chdir(tmp_path / "a")
    run_command_line("index 1.png -o ../index")
    assert "0 of them new" in run_command_line("index 1.png -o ../index --add").stderr
    shutil.copy("../index", "../backup")
    monkeypatch.chdir(tmp_path / "b")
    for _ in range(2):
        with pytest.warns(semx.DataWarning, match="already indexed with other content"):
            assert run_command_line("index 1.png -o ../index --add").returncode == 0
        assert search_hit_names() == [["1.png"], [str(tmp_path / "b/1.png")]]
    shutil.copy("../backup", "../index")
    assert run_command_line("index 1.png -o ../index --add --overwrite").returncode == 0
    assert search_hit_names() == [[], ["1.png"]]


def test_index_concurrent_add_keeps_all_entries():
    shutil.copy("a/1.png", "first.png")
    run_command_line("index first.png -o index")
    with FileLock(".index.lock"):
        processes = [
            start_command("index", name, "-o", "index", "--add", "--jobs", 1) for name in "ab"
        ]
        first_lines = [process.stderr.readline() for process in processes]
    for process in processes:
        process.communicate()
    assert all(line.startswith("Waiting") for line in first_lines)
    assert sorted(semx.ImageIndex.load("index").names) == ["a/1.png", "b/1.png", "first.png"]
