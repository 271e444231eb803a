"""YOLO text: one line for each object, with coordinates as fractions of the image's size."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from semx.data.dataset import Annotation, Example
from semx.data.fields import parse_number
from semx.data.formats.class_names import is_class_list, read_class_list
from semx.data.formats.yolo_config import YoloConfig
from semx.data.image_size import read_image_size
from semx.data.label_manifest import LabelManifest
from semx.data.masks import Polygons
from semx.data.records import AnnotationFile, ImageRecord
from semx.data.text import read_numbered_lines
from semx.errors import DataError, add_error_context

LAYOUT = "YOLO text"
# A box may extend outside the image, but a larger coordinate must be in pixels.
_MAX_COORDINATE = 2.0
# The distance by which a keypoint may lie outside its box, as a fraction of the box's extent.
_KEYPOINT_MARGIN = 0.1
# Rounding recovers the integer pixels from which six-digit fractions were computed.
_PIXEL_DECIMALS = 1


class _RowFormat(Enum):
    """The meaning of the values in a row that has more than a box and a confidence."""

    TRACKED_BOX = auto()
    KEYPOINTS = auto()
    POLYGON = auto()


class _Row(NamedTuple):
    line_number: int
    class_index: int
    values: list[float]


class _Shape(NamedTuple):
    """An object as (center x, center y, width, height), or as the vertices of a polygon."""

    label: str
    coordinates: list[float]
    confidence: float | None


@dataclass(eq=False, slots=True)
class _YoloRecord(ImageRecord):
    shapes: Sequence[_Shape] = ()

    @property
    def labels(self) -> set[str]:
        return {shape.label for shape in self.shapes}

    def to_example(self, image: Path) -> Example:
        """Scale the shapes by the size in the image's header."""
        if not self.shapes:
            return Example(image)
        try:
            size = read_image_size(image)
        except DataError:
            # The same error is raised, with the image's name, when the example is loaded.
            return Example(image, [Annotation(shape.label) for shape in self.shapes])
        return Example(image, [_scale_shape(shape, *size) for shape in self.shapes], size)


def is_yolo_text(prefix: str) -> bool:
    """Return whether `prefix`, the start of a file, begins with a class index and four values."""
    fields = prefix.lstrip().partition("\n")[0].split()
    return len(fields) >= 5 and fields[0].removesuffix(".0").isdecimal()


def read_yolo_directory(paths: Sequence[Path], config: YoloConfig | None) -> list[AnnotationFile]:
    """Read the label files of one directory.

    One tool wrote them all, so their rows together determine the meaning of extra columns.
    """
    rows_by_path = {path: _read_rows(path) for path in paths}
    long_rows = [
        row.values for rows in rows_by_path.values() for row in rows if len(row.values) > 5
    ]
    has_keypoints = config is not None and config.has_keypoints
    row_format = _RowFormat.KEYPOINTS if has_keypoints else _infer_row_format(long_rows)
    shapes_by_path: dict[Path, list[_Shape]] = {}
    for path, rows in rows_by_path.items():
        shapes = shapes_by_path[path] = []
        is_scored = all(len(row.values) % 2 for row in rows)
        for row in rows:
            with add_error_context(f"{path}, line {row.line_number}"):
                coordinates, confidence = _split_values(row.values, row_format, is_scored)
                shapes.append(_Shape(_get_label(row.class_index, config), coordinates, confidence))
    confidences = {shape.confidence for shapes in shapes_by_path.values() for shape in shapes}
    is_prediction = None not in confidences and any(0 < (c or 0) < 1 for c in confidences)
    manifest = LabelManifest(paths[0].parent)
    return [
        AnnotationFile(
            path,
            LAYOUT,
            [_YoloRecord("", image_path=manifest.get_image(path), shapes=shapes)],
            is_sidecar=True,
            is_prediction=is_prediction or manifest.is_unedited(path),
        )
        for path, shapes in shapes_by_path.items()
    ]


def make_config_finder(
    configs: Sequence[YoloConfig], files: Iterable[Path]
) -> Callable[[Path], YoloConfig | None]:
    """Return a function that finds the class names for a directory of label files.

    It searches the directory and its ancestors for `configs` and for the class lists in `files`,
    and raises `DataError` if two of them disagree.
    """
    sources: dict[Path, list[YoloConfig | Path]] = {}
    for config in configs:
        sources.setdefault(config.path.parent, []).append(config)
    for path in filter(is_class_list, files):
        sources.setdefault(path.parent, []).append(path)

    @functools.cache
    def find_config(directory: Path) -> YoloConfig | None:
        best_config = find_config(directory.parent) if directory != directory.parent else None
        for index, source in enumerate(sources.get(directory, ())):
            if isinstance(source, Path):
                config = YoloConfig(source, dict(enumerate(read_class_list(source))), False, {})
            else:
                config = source
            # The nearest class list takes precedence, unless a configuration declares the names.
            is_independent = not index and best_config and is_class_list(best_config.path)
            if config.class_names:
                best_config = config if is_independent else _merge_configs(best_config, config)
        return best_config

    # A configuration in another directory, such as cfg/, applies if there is no nearer one.
    return lambda directory: (
        find_config(directory) or functools.reduce(_merge_configs, configs, None)
    )


def _merge_configs(first: YoloConfig | None, second: YoloConfig) -> YoloConfig:
    if first is None:
        return second
    first_names, second_names = first.class_names or {}, second.class_names or {}
    for index in sorted(first_names.keys() & second_names.keys()):
        if first_names[index] != second_names[index]:
            raise DataError(
                f"class {index} is {first_names[index]!r} in {first.path} but "
                f"{second_names[index]!r} in {second.path}; pass the YAML file to use"
            )
    has_keypoints = first.has_keypoints or second.has_keypoints
    return YoloConfig(first.path, first_names | second_names or None, has_keypoints, {})


def _read_rows(path: Path) -> list[_Row]:
    rows = []
    for line_number, line in read_numbered_lines(path):
        with add_error_context(f"{path}, line {line_number}"):
            if not is_yolo_text(line):
                raise DataError(f"expected YOLO's 'class x y width height', got {line!r:.60}")
            class_field, *fields = line.split()
            values = [parse_number(field, "a coordinate") for field in fields]
            rows.append(_Row(line_number, int(class_field.removesuffix(".0")), values))
    return rows


def _infer_row_format(rows: Sequence[list[float]]) -> _RowFormat:
    """Return `POLYGON`, as Ultralytics assumes, unless every row fits another format."""
    if len(set(map(len, rows))) <= 2 and all(map(_has_keypoints, rows)):
        return _RowFormat.KEYPOINTS
    return _RowFormat.TRACKED_BOX if all(map(_is_tracked_box, rows)) else _RowFormat.POLYGON


def _is_box_inside_image(values: list[float]) -> bool:
    return all(
        extent > 0 and abs(center - 0.5) + extent / 2 <= 0.5 + _KEYPOINT_MARGIN
        for center, extent in (values[0:4:2], values[1:4:2])
    )


def _is_tracked_box(values: list[float]) -> bool:
    """Return whether a box is followed by a confidence and a track ID, in either order."""
    if len(values) != 6:
        return False
    confidence, track_id = sorted(values[4:], key=float.is_integer)
    # The last vertex of a triangle may lie on the image's border, at 0 or 1.
    is_id = track_id.is_integer() and (track_id > 1 or _is_box_inside_image(values))
    return is_id and (0 < confidence <= 1 or confidence.is_integer())


def _has_keypoints(values: list[float]) -> bool:
    """Return whether a box is followed by (x, y, visibility) or (x, y) keypoints."""
    x, y, width, height, *extra_values = values

    def is_inside(point_x: float, point_y: float) -> bool:
        radius = 0.5 + _KEYPOINT_MARGIN
        return abs(point_x - x) <= radius * width and abs(point_y - y) <= radius * height

    visibilities = extra_values[2::3]
    is_complete = len(extra_values) % 3 == 0
    if visibilities and set(visibilities) <= {0, 1, 2} and (is_complete or 2 in visibilities):
        return 2 in visibilities or _is_box_inside_image(values)
    # Without visibility flags, the evidence is geometric. In a polygon, (width, height) would be
    # a vertex near the others, and the first three vertices of a rectangle determine the fourth.
    is_rectangle = len(values) in (8, 9) and np.allclose(
        np.add(values[:2], values[4:6]), np.add(values[2:4], values[6:8]), atol=0.01
    )
    if len(values) < 7 or is_rectangle or is_inside(width, height):
        return False
    return _is_box_inside_image(values) and any(
        all(
            point == (0, 0) or is_inside(*point)
            for point in zip(extra_values[::stride], extra_values[1::stride], strict=False)
        )
        for stride in (2, 3)
    )


def _split_values(
    values: list[float], row_format: _RowFormat, is_scored: bool
) -> tuple[list[float], float | None]:
    """Return the coordinates and the confidence. `is_scored` is true if all rows have one."""
    confidence = None
    if len(values) <= 5 or row_format == _RowFormat.TRACKED_BOX:
        coordinates, extra_values = values[:4], values[4:]
        if any(not value.is_integer() and not 0 < value < 1 for value in extra_values):
            raise DataError(f"expected a confidence or a track ID after the box, got {values[4]:g}")
        confidence = min(extra_values, key=float.is_integer, default=None)
    elif row_format == _RowFormat.KEYPOINTS:
        coordinates = values[:4]
    else:
        has_track_id = values[-1].is_integer() and values[-1] > 1
        if has_track_id and len(values) == 6:
            return values[:4], values[4]
        coordinates = values[:-1] if has_track_id else values
        if len(coordinates) % 2:
            if len(coordinates) == 7 or not (is_scored or has_track_id):
                raise DataError(f"expected YOLO's box or polygon, got {len(values)} coordinates")
            *coordinates, confidence = coordinates
        if any(value == 2 for value in coordinates[4:]):
            raise DataError("expected a polygon, got keypoints; declare kpt_shape in data.yaml")
    if (max_coordinate := max(map(abs, coordinates))) > _MAX_COORDINATE:
        raise DataError(f"coordinates must be fractions of the image size, got {max_coordinate:g}")
    return coordinates, confidence


def _get_label(class_index: int, config: YoloConfig | None) -> str:
    if config is None or config.class_names is None:
        return str(class_index)
    if class_index not in config.class_names:
        name_count = len(config.class_names)
        raise DataError(f"class {class_index} has no name; {config.path} has {name_count} names")
    return config.class_names[class_index]


def _scale_shape(shape: _Shape, width: int, height: int) -> Annotation:
    points = np.reshape(shape.coordinates, (-1, 2)) * (width, height)
    is_box = len(points) == 2
    corners = points[0] + np.outer([-0.5, 0.5], points[1]) if is_box else points
    x0, y0, x1, y1 = np.round([*corners.min(axis=0), *corners.max(axis=0)], _PIXEL_DECIMALS)
    return Annotation(shape.label, (x0, y0, x1, y1), mask=None if is_box else Polygons([points]))
