import json
import shutil
import unicodedata
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
from exported_images import CLASSES, HEIGHT, WIDTH, write_images
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from semx import DataError, DataWarning, Detection, Detector, export_detections, load_dataset
from semx.factors.errors import InvalidOptionError
from semx.outputs.label_studio import ROOT_VARIABLE

pytestmark = pytest.mark.filterwarnings("ignore::semx.DataWarning")

OUTPUT_NAMES = {"yolo": "labels", "coco-dataset": "set.json", "label-studio": "tasks.json"}
LABEL_TOKENS = [*"0.-:#'\"\\[{&*!%~é🐈", "null", "a b", "a\tb", "a\u2028b", "\0", "\udce9"]
NAMES = ["cam1/1.png", "cam2/1.png", "cam2/cam1/1.jpg", "é 猫+%20&#.v2.png", "empty.png"]


def export(detections, out, format_name="yolo", classes=CLASSES, **options):
    export_detections(
        list(detections), detections.values(), out, format=format_name, classes=classes, **options
    )
    return out


def assert_dataset_matches(dataset, detections):
    assert {example.image for example in dataset} == set(detections)
    for example in dataset:
        annotations, expected = example.load()[1], detections[example.image]
        assert [item.label for item in annotations] == [item.label for item in expected]
        boxes = [[item.box for item in items] for items in (annotations, expected)]
        np.testing.assert_allclose(*boxes, atol=0.051)


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
@pytest.mark.parametrize("directory", ["data/pool", "data", "other/run3/a/b"])
def test_export_any_location_reads_back(tmp_path, format_name, directory):
    detections = write_images(tmp_path / "data/pool", NAMES)
    write_images(tmp_path / "data/copy", NAMES)
    out = export(detections, tmp_path / directory / OUTPUT_NAMES[format_name], format_name)
    with pytest.warns(DataWarning, match="unreviewed predictions"):
        assert_dataset_matches(load_dataset(out), detections)
    with pytest.raises(DataError, match="not ground truth"):
        load_dataset(out, purpose="test")


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
def test_export_moved_with_images_reads_back(tmp_path, format_name):
    detections = write_images(tmp_path / "old/pool", NAMES)
    export(detections, tmp_path / "old" / OUTPUT_NAMES[format_name], format_name)
    root = (tmp_path / "old").rename(tmp_path / "new")
    expected = dict(zip((root / "pool" / name for name in NAMES), detections.values(), strict=True))
    assert_dataset_matches(load_dataset(root / OUTPUT_NAMES[format_name]), expected)


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(tokens=st.lists(st.sampled_from(LABEL_TOKENS), min_size=1, max_size=4))
def test_export_arbitrary_label_reads_back(tmp_path_factory, format_name, tokens):
    label = "".join(tokens)
    root, classes = tmp_path_factory.mktemp("label"), [label, f"a\n{label}"]
    (image,) = write_images(root / "pool", ["a.png"])
    for count in (1, 2):
        detections = {image: [Detection(name, 0.6, (1, 2, 30, 40)) for name in classes[:count]]}
        out = export(detections, root / OUTPUT_NAMES[format_name], format_name, classes[:count])
        assert_dataset_matches(load_dataset(out), detections)


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
def test_export_without_detections_creates_no_negatives(tmp_path, format_name):
    detections = write_images(tmp_path / "pool", ["empty.png"])
    out = export(detections, tmp_path / OUTPUT_NAMES[format_name], format_name)
    with pytest.raises(DataError, match="no annotated images"):
        load_dataset(out, purpose="train")
    with pytest.warns(DataWarning, match="without detections"), pytest.raises(DataError):
        Detector("sift").fit(load_dataset(out))


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
def test_export_inside_image_directory_ignores_subdirectory_names(tmp_path, format_name):
    detections = write_images(tmp_path, NAMES[:2])
    export(detections, tmp_path / OUTPUT_NAMES[format_name], format_name)
    assert_dataset_matches(load_dataset(tmp_path), detections)


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
def test_export_of_directory_classes_keeps_class_directories(tmp_path, format_name):
    images = write_images(tmp_path, NAMES[:2])
    detections = {image: [Detection("cam1", 0.6, (1, 2, 30, 40))] for image in images}
    export(detections, tmp_path / OUTPUT_NAMES[format_name], format_name, ["cam1"])
    assert load_dataset(tmp_path).box_counts == {"cam1": 1, "cam2": 1}


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
def test_export_rerun_replaces_output_until_edited(tmp_path, format_name):
    detections = write_images(tmp_path / "pool", ["a.png"])
    out = tmp_path / OUTPUT_NAMES[format_name]
    path = out / "a.txt" if format_name == "yolo" else out
    export(dict.fromkeys(detections, ()), out, format_name)
    export(detections, out, format_name)
    expected = path.read_text()
    with pytest.raises(FileExistsError, match="another image"):
        export(write_images(tmp_path / "other", ["a.png"]), out, format_name)
    path.write_text(edited_text := expected.replace("5", "6"))
    with pytest.raises(FileExistsError, match="edited"):
        export(detections, out, format_name)
    assert path.read_text() == edited_text
    export(detections, out, format_name, overwrite=True)
    assert path.read_text() == expected


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
def test_export_failing_detector_keeps_previous_results(tmp_path, format_name):
    detections = write_images(tmp_path / "pool", ["a.png", "b.png"])
    first_image, out = next(iter(detections)), tmp_path / OUTPUT_NAMES[format_name]

    def fail_after(count):
        yield from list(detections.values())[:count]
        raise ChildProcessError

    for count in (1, 0):
        with pytest.raises(ChildProcessError):
            export_detections(
                tmp_path / "pool", fail_after(count), out, format=format_name, classes=CLASSES
            )
        assert_dataset_matches(load_dataset(out), {first_image: detections[first_image]})


@pytest.mark.parametrize(
    ("detections", "format_name", "message"),
    [
        ([], "yolo", "each of the 1 images, got 0"),
        ([[], []], "yolo", "got more"),
        ([Detection("no", 1, (0, 0, 1, 1))], "yolo", "flat list"),
        ([[Detection("owl", 1, (0, 0, 1, 1))]], "yolo", "must contain 'owl'"),
        ([[]], "coco", "format must be one of"),
    ],
)
def test_export_invalid_argument_raises(tmp_path, detections, format_name, message):
    images = list(write_images(tmp_path, ["a.png"]))
    with pytest.raises(InvalidOptionError, match=message):
        export_detections(images, detections, tmp_path, format=format_name, classes=CLASSES)


@pytest.mark.parametrize("directory", ["data/round-1", "other/run3/a/round-1"])
def test_voc_rewritten_files_locate_their_images(tmp_path, directory):
    detections = write_images(tmp_path / "data/pool", NAMES)
    write_images(tmp_path / "data/copy", NAMES)
    out = export(detections, tmp_path / directory, "voc")
    for path in out.rglob("*.xml"):
        ElementTree.parse(path).write(path)
    dataset = load_dataset(out, purpose="test")
    box_counts = {example.image: len(example.annotations) for example in dataset}
    assert box_counts == {image: len(items) for image, items in detections.items()}


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
def test_export_iterator_of_float32_detections_reads_back(tmp_path, format_name):
    (image,) = write_images(tmp_path / "pool", ["a.png"])
    expected = [Detection("no", np.float32(0.5), tuple(np.float32([1, 2, 30, 40])))]
    out = export({image: iter(expected)}, tmp_path / OUTPUT_NAMES[format_name], format_name)
    assert_dataset_matches(load_dataset(out), {image: expected})


def test_yolo_files_match_format(tmp_path):
    image, empty_image = write_images(tmp_path / "pool", ["a.jpg", "empty.png"])
    detections = {image: [Detection("dog", 0.6, (-8, 10, 40, 20))], empty_image: []}
    out = export(detections, tmp_path / "labels", classes=["cat", "dog"])
    assert {path.name: path.read_text() for path in out.glob("[!.]*")} == {
        "a.txt": "1 0.250000 0.300000 0.500000 0.200000\n",
        "empty.txt": "",
        "classes.txt": "cat\ndog\n",
        "data.yaml": "nc: 2\nnames:\n- cat\n- dog\n",
    }


@pytest.mark.parametrize("argument", ["labels", "labels/data.yaml", "."])
def test_yolo_corrected_files_are_ground_truth(tmp_path, argument):
    detections = write_images(tmp_path / "pool", ["a.png", "b.png", "c.png", "d.png", "e.png"])
    out = export(dict(list(detections.items())[:3]), tmp_path / "labels")
    (out / "a.txt").write_text("1 0.5 0.5 0.5 0.4\n")
    (out / "b.txt").write_text("")
    (out / "d.txt").write_text("5 0.5 0.5 0.5 0.4\n")
    dataset = load_dataset(tmp_path / argument)
    assert {e.image.stem: [(a.label, a.box) for a in e.annotations] for e in dataset} == {
        "a": [("no", (20, 15, 60, 35))],
        "b": [],
        "d": [("猫", (20, 15, 60, 35))],
    }


def test_yolo_existing_dataset_keeps_class_indices_and_labels(tmp_path):
    write_images(tmp_path / "set/images", ["old.png"])
    (out := tmp_path / "set/labels").mkdir()
    (out / "old.txt").write_text("0 0.5 0.5 0.5 0.4\n")
    (tmp_path / "set/data.yaml").write_text("names: {0: dog, 1: cat}")
    (image,) = write_images(tmp_path / "pool", ["new.png"])
    export({image: [Detection("cat", 0.6, (0, 0, 40, 20))]}, out, classes=["ant", "cat"])
    assert (out / "classes.txt").read_text().split() == ["dog", "cat", "ant"]
    (out / "new.txt").write_text((out / "new.txt").read_text().replace("0.25", "0.26"))
    labels = {example.image.stem: example.annotations[0].label for example in load_dataset(out)}
    assert labels == {"old": "dog", "new": "cat"}


def test_yolo_config_beside_image_directories_reads_boxes(tmp_path):
    detections = write_images(tmp_path, NAMES[:2])
    assert_dataset_matches(load_dataset(export(detections, tmp_path) / "data.yaml"), detections)


def test_yolo_images_copied_to_labels_take_precedence(tmp_path):
    detections = write_images(tmp_path / "pool", ["a.png"])
    out = export(detections, tmp_path / "labels")
    copy = Path(shutil.copy(tmp_path / "pool/a.png", out))
    assert_dataset_matches(load_dataset(out), dict(zip([copy], detections.values(), strict=True)))


@pytest.mark.parametrize(
    ("names", "message"), [(["a.png", "a.jpg"], "both be written"), (["classes.png"], "class list")]
)
def test_yolo_conflicting_file_names_raise(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        export(write_images(tmp_path / "pool", names), tmp_path / "labels")
    assert not (tmp_path / "labels").exists()


def test_coco_dataset_loads_in_pycocotools(tmp_path):
    detections = write_images(tmp_path / "pool", NAMES)
    coco = COCO(export(detections, tmp_path / "set.json", "coco-dataset"))
    assert [category["name"] for category in coco.cats.values()] == list(CLASSES)
    for image, name, expected in zip(coco.imgs.values(), NAMES, detections.values(), strict=True):
        assert (image["file_name"], image["width"], image["height"]) == (name, WIDTH, HEIGHT)
        entries = coco.loadAnns(coco.getAnnIds(image["id"], areaRng=[1, 4000], iscrowd=False))
        for entry, detection in zip(entries, expected, strict=True):
            x, y, width, height = entry["bbox"]
            assert (x, y, x + width, y + height) == pytest.approx(detection.box)
            assert coco.cats[entry["category_id"]]["name"] == detection.label
    assert len(coco.loadRes(coco.dataset["annotations"]).anns) == len(coco.anns)


def test_label_studio_tasks_match_documented_format(tmp_path, monkeypatch):
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path))
    image, empty_image = write_images(tmp_path / "data/pool", NAMES[-2:])
    detections = {image: [Detection("no", 0.6, (20, 10, 90, 35))], empty_image: []}
    tasks = json.loads(export(detections, tmp_path / "tasks.json", "label-studio").read_text())
    url = urlsplit(tasks[0]["data"]["image"])
    assert (url.path, tmp_path / parse_qs(url.query)["d"][0]) == ("/data/local-files/", image)
    assert tasks[1]["predictions"][0]["result"] == []
    (region,) = tasks[0]["predictions"][0]["result"]
    assert isinstance(region.pop("id"), str)
    value = {"x": 25, "y": 20, "width": 75, "height": 50, "rotation": 0, "rectanglelabels": ["no"]}
    assert region == {
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": WIDTH,
        "original_height": HEIGHT,
        "image_rotation": 0,
        "score": 0.6,
        "value": value,
    }


def test_label_studio_submitted_tasks_locate_images(tmp_path):
    detections = write_images(tmp_path / "data/pool", NAMES[:-1])
    tasks = json.loads(export(detections, tmp_path / "tasks.json", "label-studio").read_text())
    for task in tasks:
        task.update(annotations=task["predictions"], predictions=[7])
    del tasks[0]["annotations"], detections[next(iter(detections))]
    (path := tmp_path / "home/Downloads/project-1.json").parent.mkdir(parents=True)
    path.write_bytes(unicodedata.normalize("NFD", json.dumps(tasks, ensure_ascii=False)).encode())
    with pytest.warns(DataWarning, match=r"without a submitted annotation: 1, such as .*cam1"):
        assert_dataset_matches(load_dataset(path, purpose="test"), detections)
