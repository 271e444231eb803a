"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from semx.data.dataset import Annotation, warn_skipped
from semx.data.fields import parse_image_size, parse_label, parse_number
from semx.data.masks import MAX_MASK_PIXELS, MaskPatch
from semx.data.naming import parse_splits
from semx.data.records import AnnotationFile, ImageRecord
from semx.data.references import match_normalization
from semx.data.shapes import make_ellipse_points, make_polygon_annotation, parse_points, rotate_box
from semx.errors import DataError, add_error_context
from semx.images import IMAGE_SUFFIXES

LAYOUT = "Label Studio JSON"
# In the data of semx's tasks, which Label Studio keeps in its exports: the image's absolute path.
PATH_KEY = "semx_image_path"
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "labels")
_RESULT_KEYS = ("annotations", "completions", "predictions")

_JsonObject = dict[str, Any]


def is_label_studio(document: object) -> bool:
    """Return whether a parsed JSON `document` is a Label Studio export."""
    tasks = document if isinstance(document, list) else [document]
    return any(
        isinstance(task, dict)
        and (
            (isinstance(task.get("data"), dict) and not task.keys().isdisjoint(_RESULT_KEYS))
            or (isinstance(task.get("task"), dict) and "result" in task)
            or bool(_list_minimal_regions(task))
        )
        for task in tasks
    )


def list_image_paths(document: Any) -> list[Path | None]:
    """Return the path of each task's image, or None unless semx created the task."""
    tasks = map(_normalize_task, document if isinstance(document, list) else [document])
    return [_get_image_path(task.get("data", task)) for task in tasks]


def parse_label_studio(path: Path, document: Any) -> AnnotationFile:
    """Convert the parsed `document` of the file at `path`.

    Predictions are read only if no task has an annotation.
    """
    records, superseded_annotations, predicted_tasks = [], [], {}
    for index, task in enumerate(document if isinstance(document, list) else [document]):
        with add_error_context(f"task {index + 1}"):
            task = _normalize_task(task)
            if isinstance(task.get("data"), dict):
                data, entries = task["data"], _list_annotations(task)
                if not entries:
                    predicted_tasks[index] = task
                    continue
                regions = _list_regions(entries[-1])
                superseded_annotations += [
                    f"annotation {entry.get('id')} in {path}, "
                    f"where annotation {entries[-1].get('id')} is used"
                    for entry in entries[:-1]
                    if not entries[-1].get("ground_truth")
                ]
            else:
                data, regions = task, _list_minimal_regions(task)
                if not regions and not task.get("annotation_id"):
                    continue
            records.append(_make_record(data, regions))
    warn_skipped("earlier annotations of the same task", superseded_annotations)
    if records:
        # Nothing else reports the images of semx's tasks, which may be outside the data set.
        image_paths = (_get_image_path(task["data"]) for task in predicted_tasks.values())
        warn_skipped("tasks without a submitted annotation", list(filter(None, image_paths)))
        return AnnotationFile(path, LAYOUT, records)
    for index, task in predicted_tasks.items():
        with add_error_context(f"task {index + 1}"):
            # Label Studio's export may list only the IDs of predictions.
            if entries := [e for e in task.get("predictions") or [] if isinstance(e, dict)]:
                records.append(_make_record(task["data"], _list_regions(entries[-1])))
    return AnnotationFile(path, LAYOUT, records, is_prediction=bool(records))


def _normalize_task(task: Any) -> _JsonObject:
    if "result" in (task := dict(task)):  # A storage connector writes one file for each annotation.
        return {"data": task["task"]["data"], "annotations": [task]}
    return task


def _get_image_path(data: object) -> Path | None:
    if not (isinstance(data, dict) and isinstance(data.get(PATH_KEY), str)):
        return None
    return match_normalization(Path(data[PATH_KEY]))


def _list_annotations(task: _JsonObject) -> list[_JsonObject]:
    """Return the submitted annotations. The last is the ground truth one, or the most recent."""
    entries = map(dict, task.get("annotations") or task.get("completions") or [])
    return sorted(
        (entry for entry in entries if not entry.get("was_cancelled")),
        key=lambda entry: (bool(entry.get("ground_truth")), str(entry.get("updated_at") or "")),
    )


def _list_regions(annotation: _JsonObject) -> list[_JsonObject]:
    """Flatten the results. Those with one ID are the geometry and the label of one region."""
    regions: dict[object, _JsonObject] = {}
    for index, result in enumerate(annotation["result"]):
        if "value" in result:  # A relation has no value.
            regions.setdefault(result.get("id") or index, {}).update(result | result["value"])
    return list(regions.values())


def _list_minimal_regions(task: _JsonObject) -> list[_JsonObject]:
    """Return the regions of a JSON-MIN task, which has a list for each labeling control."""
    return [
        region
        for value in task.values()
        if isinstance(value, list)
        for region in value
        if isinstance(region, dict) and "original_width" in region
    ]


def _make_record(data: _JsonObject, regions: Sequence[_JsonObject]) -> ImageRecord:
    annotations, size, has_unread_objects = [], None, False
    for region in regions:
        if region.keys().isdisjoint({"height", "radiusX", "points", "rle"}):
            has_unread_objects |= "x" in region or len(regions) == 1
            continue
        size = parse_image_size(region["original_width"], region["original_height"])
        if size is None:
            raise DataError("original_width and original_height must be positive")
        labels = next((region[key] for key in _LABEL_KEYS if region.get(key)), ["object"])
        if not isinstance(labels, list):
            raise DataError(f"labels must be a list, got {labels!r:.40}")
        annotations += [_parse_region(region, parse_label(label), size) for label in labels]
    splits = parse_splits(data[key] for key in ("split", "subset") if key in data)
    name, image_path = _get_image_name(data), _get_image_path(data)
    return ImageRecord(name, annotations, size, splits, has_unread_objects, image_path)


def _get_image_name(data: _JsonObject) -> str:
    """Return the path in the task's image URL. Local files are served as ``?d=PATH``."""
    for value in (data.get("image"), *data.values()):
        if isinstance(value, str):
            url = urlsplit(value)
            name = parse_qs(url.query).get("d", [unquote(url.path)])[0]
            if Path(name).suffix.lower() in IMAGE_SUFFIXES:
                return name
    raise DataError(f"data must contain the URL of an image, got {data!r:.80}")


def _parse_region(region: _JsonObject, label: str, size: tuple[int, int]) -> Annotation:
    def parse_pair(x_key: str, y_key: str) -> np.ndarray:
        return scale_points(np.array([parse_number(region[key], key) for key in (x_key, y_key)]))

    def scale_points(percentages: np.ndarray) -> np.ndarray:
        return np.round(percentages * size / 100, 6)

    if "rle" in region:
        patch = MaskPatch.from_array(_decode_brush(region["rle"], *size))
        return Annotation(label, patch.box, mask=patch)
    if "points" in region:
        return make_polygon_annotation(label, scale_points(parse_points(region["points"])))
    origin, degrees = parse_pair("x", "y"), parse_number(region.get("rotation") or 0, "rotation")
    if "radiusX" in region:
        points = make_ellipse_points(origin, parse_pair("radiusX", "radiusY"), degrees)
        return make_polygon_annotation(label, points)
    (x0, y0), (x1, y1) = origin, origin + parse_pair("width", "height")
    # A rectangle rotates about its top-left corner.
    return Annotation(label, rotate_box((x0, y0, x1, y1), degrees, origin))


def _decode_brush(encoding: list[int], width: int, height: int) -> np.ndarray:
    """Decode a bit-packed run-length encoding of RGBA pixels, and return where alpha is set."""
    if not isinstance(encoding, list):
        raise DataError(f"rle must be a list of bytes, got {encoding!r:.40}")
    bits, offset = "".join(f"{byte:08b}" for byte in bytes(encoding)), 0

    def read_bits(bit_count: int) -> int:
        nonlocal offset
        offset += bit_count
        if offset > len(bits):
            raise DataError("rle is truncated")
        return int(bits[offset - bit_count : offset], 2)

    value_count, value_bits = read_bits(32), read_bits(5) + 1
    if not value_count / 4 == width * height <= MAX_MASK_PIXELS:
        raise DataError(f"rle must have {4 * width * height} values, got {value_count}")
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    mask, start = np.zeros(width * height, bool), 0
    while start < value_count:
        is_repeated = read_bits(1)
        stop = start + 1 + read_bits(length_bits[read_bits(2)])
        step = stop - start if is_repeated else 1
        for index in range(start, stop, step):
            # Alpha is every fourth value, so the slice selects the alpha values of this run.
            mask[index // 4 : (index + step) // 4] = read_bits(value_bits) >= 128
        start = stop
    return mask.reshape(height, width)
