"""COCO JSON."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from semx.boxes import Box
from semx.data.dataset import Annotation
from semx.data.fields import are_detection_scores, parse_flag, parse_image_size, parse_number
from semx.data.masks import Mask, Polygons, RunLengths
from semx.data.naming import parse_splits, split_path
from semx.data.records import AnnotationFile, ImageRecord
from semx.data.references import match_normalization, resolve_reference
from semx.data.shapes import compute_bounding_box, parse_points, rotate_box
from semx.data.text import MAX_DATASET_FILE_BYTES, read_limited_bytes
from semx.errors import DataError, add_error_context
from semx.storage.provenance import is_unedited_output

LAYOUT = "COCO JSON"
# In the "info" of semx's export: the directory of the images, relative to that of the file.
DIRECTORY_KEY = "semx_image_directory"
_OTHER_TASK_NAME = re.compile(r"(captions|image_info|labels|panoptic|person_keypoints|stuff)_.*")
_CVAT_LICENSES = [{"name": "", "id": 0, "url": ""}]

_JsonObject = dict[str, Any]


def is_coco(document: object) -> bool:
    """Return whether a parsed JSON `document` is a COCO data set."""
    return isinstance(document, dict) and (
        len(document.keys() & {"images", "annotations", "categories"}) >= 2
    )


def is_coco_results(document: object) -> bool:
    """Return whether a parsed JSON `document` is a list of detections, as ``loadRes`` takes."""
    return isinstance(document, list) and all(
        isinstance(entry, dict) and entry.keys() >= {"image_id", "score"} for entry in document
    )


def list_other_task_files(paths: Iterable[Path]) -> set[Path]:
    """Return the files for COCO's other tasks that are in a directory with an instances file."""
    paths = [path for path in paths if path.suffix.lower() == ".json"]
    directories = {path.parent for path in paths if path.name.startswith("instances_")}
    return {p for p in paths if _OTHER_TASK_NAME.fullmatch(p.stem) and p.parent in directories}


def read_coco_document(path: Path) -> dict[str, list[_JsonObject]]:
    """Parse a COCO file, and check that it has images and categories."""
    content = read_limited_bytes(path, MAX_DATASET_FILE_BYTES)
    with add_error_context(path):
        return _validate_lists(json.loads(content), "images", "categories")


def list_image_paths(path: Path, document: _JsonObject) -> list[Path | None]:
    """Return the path of each image, or None unless semx exported the file at `path`."""
    images, info = _validate_lists(document, "images")["images"], document.get("info")
    if not (isinstance(info, dict) and DIRECTORY_KEY in info):
        return [None] * len(images)
    directory = resolve_reference(info[DIRECTORY_KEY], path.parent)
    return [match_normalization(directory / image["file_name"]) for image in images]


def parse_coco(path: Path, document: _JsonObject) -> AnnotationFile:
    """Convert the parsed `document` of the file at `path`."""
    _validate_lists(document, "images", "categories", "annotations")
    entries = document["annotations"]
    # LVIS has URLs instead of file names.
    images = [{"file_name": dict(image).get("coco_url")} | image for image in document["images"]]
    image_names = _index_by_id(images, "file_name")
    labels = _index_by_id(document["categories"], "name")
    annotations: dict[tuple[str, ...], list[Annotation]] = {}
    records: dict[str, ImageRecord] = {}
    for image, image_path in zip(images, list_image_paths(path, document), strict=True):
        name = str(image["file_name"]).strip()
        size = parse_image_size(image.get("width"), image.get("height"))
        splits = parse_splits(image[key] for key in ("split", "subset") if key in image)
        records[name] = ImageRecord(
            name, annotations.setdefault(split_path(name), []), size, splits, image_path=image_path
        )
    # CVAT sets iscrowd on every run-length mask. True crowds occur only among other objects.
    is_cvat = document.get("licenses") == _CVAT_LICENSES or all(
        dict(entry).get("iscrowd") for entry in entries
    )
    for index, entry in enumerate(entries):
        with add_error_context(f"annotations[{index}]"):
            name = _resolve_id(image_names, entry, "image_id")
            label = _resolve_id(labels, entry, "category_id")
            annotations[split_path(name)].append(_parse_annotation(entry, label, is_cvat))
    is_prediction = are_detection_scores(entry.get("score") for entry in entries)
    is_prediction = is_prediction or is_unedited_output(path)
    return AnnotationFile(path, LAYOUT, list(records.values()), is_prediction=is_prediction)


def _validate_lists(document: Any, *keys: str) -> Any:
    for key in keys:
        if not (isinstance(document, dict) and isinstance(document.get(key), list)):
            raise DataError(f"not a COCO file, which has a list of {key!r}")
    return document


def _normalize_id(value: object) -> str:
    """Convert 7, 7.0 and "7", which tools write for one ID, to the same string."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _index_by_id(entries: Iterable[_JsonObject], key: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for entry in entries:
        entry_id, value = _normalize_id(entry["id"]), str(entry[key]).strip()
        if entry[key] is None or not value:
            raise DataError(f"id {entry_id} has no {key}")
        if values.setdefault(entry_id, value) != value:
            raise DataError(f"id {entry_id} is used for both {values[entry_id]!r} and {value!r}")
    return values


def _resolve_id(values: dict[str, str], entry: _JsonObject, key: str) -> str:
    if (entry_id := _normalize_id(entry[key])) not in values:
        raise DataError(f"{key} {entry_id} is not defined")
    return values[entry_id]


def _parse_annotation(entry: _JsonObject, label: str, is_cvat: bool) -> Annotation:
    mask = _parse_segmentation(entry.get("segmentation"))
    attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
    box = _parse_box(entry, mask)
    if degrees := parse_number(attributes.get("rotation") or 0, "rotation"):
        # CVAT stores a rectangle before its rotation, but a mask's box is already final.
        box = box if mask else rotate_box(box, degrees)
    elif not mask and (entry.get("rotation") or entry.get("angle")):
        raise DataError("a rotation must be in attributes.rotation, in degrees about the center")
    flags = {
        key: parse_flag(entry.get(key, attributes.get(key)), key)
        for key in ("ignore", "difficult", "iscrowd")
        if key in entry or key in attributes
    }
    is_cvat_mask = isinstance(mask, RunLengths) and (is_cvat or "occluded" in attributes)
    difficult = flags.get("ignore", False) or flags.get("difficult", False)
    crowd = flags.get("iscrowd", False) and not is_cvat_mask
    return Annotation(label, box, None, difficult, crowd, mask)


def _parse_box(entry: _JsonObject, mask: Mask | None) -> Box:
    bbox = entry.get("bbox")
    if not bbox or bbox == [0, 0, 0, 0]:
        if isinstance(mask, Polygons):
            return compute_bounding_box(np.concatenate(mask.polygons))
        if isinstance(mask, RunLengths):
            height, width = entry["segmentation"]["size"]
            return mask.compute_box(int(width), int(height)) or (0, 0, 0, 0)
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise DataError(f"bbox must be [x, y, width, height], got {bbox!r:.60}")
    x, y, width, height = (parse_number(value, "each element of bbox") for value in bbox)
    return x, y, x + width, y + height


def _parse_segmentation(segmentation: Any) -> Mask | None:
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        return RunLengths(segmentation["counts"])
    coordinate_lists = segmentation if isinstance(segmentation[0], list) else [segmentation]
    if all(len(coordinates) == 2 for coordinates in coordinate_lists):  # One list of (x, y) pairs.
        coordinate_lists = [coordinate_lists]
    polygons = [parse_points(coordinates) for coordinates in coordinate_lists if coordinates]
    return Polygons(polygons) if polygons else None
