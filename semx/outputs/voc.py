"""Pascal VOC XML, one file per image, for correction in a labeling tool."""

import functools
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from semx.data.label_manifest import LabelManifest
from semx.detection.results import Detection
from semx.outputs.rows import ImageDetections
from semx.storage.overwrite import OverwriteGuard
from semx.storage.provenance import is_unedited_output

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class VocWriter:
    """Writes stamped XML files. It has the interface of `YoloWriter`."""

    suffix = ".xml"

    def __init__(self, guard: OverwriteGuard) -> None:
        self._guard = guard
        self._load_manifest = functools.lru_cache(1)(LabelManifest)

    def is_edited(self, path: Path) -> bool:
        return path.is_file() and not is_unedited_output(path)

    def check_path(self, path: Path, image: Path) -> None:
        self._guard.check_output(path, image)

    def write_result(self, path: Path, result: ImageDetections) -> None:
        content, image = encode_voc(result), Path(result.image)
        self._guard.write_output(path, content, image)
        # An image beside its XML file is found by its stem.
        if not image.parent.samefile(path.parent):
            self._load_manifest(path.parent).append_entry(path, content, image)


def encode_voc(result: ImageDetections) -> bytes:
    """Return the XML document for one image."""
    height, width, depth = (*result.shape, 1)[:3]
    root, image_path = Element("annotation"), Path(result.image).absolute()
    size = {"width": width, "height": height, "depth": depth}
    _add_elements(
        root, {"folder": image_path.parent.name, "filename": image_path.name, "size": size}
    )
    for detection in result.detections:
        _add_elements(root, {"object": _make_object_fields(detection)})
    indent(root)
    return f"{tostring(root, encoding='unicode')}\n".encode()


def _make_object_fields(detection: Detection) -> dict[str, Any]:
    x0, y0, x1, y1 = map(round, detection.box)
    return {
        "name": detection.label,
        "pose": "Unspecified",
        "truncated": 0,
        "difficult": 0,
        "score": detection.score,
        "bndbox": {"xmin": min(x0 + 1, x1), "ymin": min(y0 + 1, y1), "xmax": x1, "ymax": y1},
    }


def _add_elements(parent: Element, fields: dict[str, Any]) -> None:
    for tag, value in fields.items():
        child = SubElement(parent, tag)
        if isinstance(value, dict):
            _add_elements(child, value)
        else:
            child.text = _INVALID_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", str(value))
