from pathlib import Path

import numpy as np
import pytest
import supervision as sv
from exported_images import CLASSES, write_images

import semx


@pytest.mark.parametrize("format_name", ["yolo", "coco-dataset"])
def test_export_loads_in_supervision(tmp_path, format_name):
    # Its YOLO reader lists one directory only.
    names = ["a.png", "rotated.jpg", "é 猫.v2.png", "empty.png"]
    names += ["cam1/a.png", "cam2/a.png"] * (format_name != "yolo")
    expected = write_images(directory := tmp_path / "pool", names)
    out = tmp_path / ("labels" if format_name == "yolo" else "set.json")
    semx.export_detections(
        list(expected), expected.values(), out, format=format_name, classes=CLASSES
    )
    if format_name == "yolo":
        dataset = sv.DetectionDataset.from_yolo(str(directory), str(out), str(out / "data.yaml"))
    else:
        dataset = sv.DetectionDataset.from_coco(str(directory), str(out))
    assert dataset.classes == list(CLASSES)
    assert set(map(Path, dataset.image_paths)) == expected.keys()
    for path, _, detections in dataset:
        items = expected[Path(path)]
        assert [CLASSES[index] for index in detections.class_id] == [item.label for item in items]
        boxes = np.reshape([item.box for item in items], (-1, 4))
        np.testing.assert_allclose(detections.xyxy, boxes, atol=1e-3)
