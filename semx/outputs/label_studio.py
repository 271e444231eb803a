"""Label Studio tasks with predictions, as https://labelstud.io/guide/predictions defines them."""

import json
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, tostring

from semx.data.formats.label_studio import PATH_KEY
from semx.outputs.paths import make_absolute
from semx.outputs.rows import ImageDetections

ROOT_VARIABLE = "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT"
# The names of the tags in Label Studio's template for object detection.
_LABELS_TAG_NAME = "label"
_IMAGE_TAG_NAME = "image"


def get_document_root(image_directory: Path) -> Path:
    """Return the directory from which Label Studio must serve local files.

    It is the parent of `image_directory`, since a storage must lie below the root, unless the
    environment sets another ancestor.
    """
    if stated_root := os.environ.get(ROOT_VARIABLE):
        root = make_absolute(Path(stated_root))
        if image_directory.is_relative_to(root):
            return root
    return image_directory.parent


def format_labeling_config(classes: Sequence[str]) -> str:
    """Return the XML of a labeling interface that shows the predictions."""
    view = Element("View")
    SubElement(view, "Image", name=_IMAGE_TAG_NAME, value="$image")
    labels = SubElement(view, "RectangleLabels", name=_LABELS_TAG_NAME, toName=_IMAGE_TAG_NAME)
    for label in classes:
        SubElement(labels, "Label", value=label)
    return tostring(view, encoding="unicode")


def encode_tasks(results: Iterable[ImageDetections], image_directory: Path) -> Iterator[str]:
    """Yield the text of a JSON list with a task for each result."""
    root = get_document_root(image_directory)
    yield "["
    for index, result in enumerate(results):
        yield (",\n" if index else "\n") + json.dumps(_make_task(result, index, root))
    yield "\n]\n"


def _make_task(result: ImageDetections, task_index: int, root: Path) -> dict[str, Any]:
    height, width = result.shape[:2]
    regions = [
        {
            "id": f"semx-{task_index}-{index}",
            "type": "rectanglelabels",
            "from_name": _LABELS_TAG_NAME,
            "to_name": _IMAGE_TAG_NAME,
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": detection.score,
            "value": {
                "x": x0 / width * 100,
                "y": y0 / height * 100,
                "width": (x1 - x0) / width * 100,
                "height": (y1 - y0) / height * 100,
                "rotation": 0,
                "rectanglelabels": [detection.label],
            },
        }
        for index, (detection, (x0, y0, x1, y1)) in enumerate(result.iterate_clipped_boxes())
    ]
    prediction: dict[str, Any] = {"model_version": "semx", "result": regions}
    if result.detections:
        prediction["score"] = statistics.fmean(detection.score for detection in result.detections)
    image = make_absolute(Path(result.image))
    url = "/data/local-files/?d=" + quote(os.fsencode(image.relative_to(root).as_posix()))
    return {"data": {"image": url, PATH_KEY: str(image)}, "predictions": [prediction]}
