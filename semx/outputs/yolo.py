"""YOLO text: a label file for each image, and the files that name the classes."""

import functools
from collections.abc import Sequence
from pathlib import Path

import yaml

from semx.data.formats.class_names import read_class_list
from semx.data.formats.yolo_config import read_yolo_config
from semx.data.label_manifest import LabelManifest
from semx.errors import DataError
from semx.outputs.paths import make_absolute
from semx.outputs.rows import ImageDetections
from semx.storage.overwrite import EDITED_REASON, OTHER_SOURCE_REASON, OverwriteGuard, write_file

# labelImg and Darknet read the first file, and Ultralytics, Roboflow and supervision the second.
_CLASS_LIST_NAME = "classes.txt"
_CONFIG_NAME = "data.yaml"
# Images are sorted by path, so consecutive ones use the manifests of few directories.
_MANIFEST_CACHE_SIZE = 16


class YoloWriter:
    """Writes label files in and below `directory`. The constructor checks the class files.

    Classes that the directory already names keep their indices, since existing label files use
    them, and the other `classes` are appended.
    """

    suffix = ".txt"

    def __init__(self, directory: Path, classes: Sequence[str], guard: OverwriteGuard) -> None:
        self._directory, self._guard = directory, guard
        self._load_manifest = functools.lru_cache(_MANIFEST_CACHE_SIZE)(LabelManifest)
        names_by_path = _read_existing_names(directory)
        names = max(names_by_path.values(), key=len, default=[])
        for path, existing_names in names_by_path.items():
            if existing_names != names[: len(existing_names)]:
                raise DataError(f"{path}: expected the class names {names}, got {existing_names}")
        # Readers strip the names.
        names = [*names, *(n for n in dict.fromkeys(map(str.strip, classes)) if n not in names)]
        self._class_indices = {label: names.index(label.strip()) for label in classes}
        self._pending_files = {
            directory / name: content
            for name, content in _encode_class_files(names).items()
            if names_by_path.get(directory / name) != names
        }
        for path in self._pending_files:
            self._check_file(path, None)

    def is_edited(self, path: Path) -> bool:
        return path.is_file() and not self._load_manifest(path.parent).is_unedited(path)

    def check_path(self, path: Path, image: Path) -> None:
        if path.name.lower() == _CLASS_LIST_NAME:
            raise DataError(f"{image}: its label file would be {path}, the class list; rename it")
        self._check_file(path, image)

    def write_result(self, path: Path, result: ImageDetections) -> None:
        while self._pending_files:
            self._write_file(*self._pending_files.popitem(), None)
        height, width = result.shape[:2]
        lines = []
        for detection, (x0, y0, x1, y1) in result.iterate_clipped_boxes():
            x, y = (x0 + x1) / 2 / width, (y0 + y1) / 2 / height
            fields = (f"{value:.6f}" for value in (x, y, (x1 - x0) / width, (y1 - y0) / height))
            lines.append(f"{self._class_indices[detection.label]} {' '.join(fields)}\n")
        self._write_file(path, "".join(lines).encode(), Path(result.image))

    def _check_file(self, path: Path, image: Path | None) -> None:
        def describe_conflict() -> str | None:
            if self.is_edited(path):
                return EDITED_REASON
            previous_image = self._load_manifest(path.parent).get_image(path)
            if image and not (
                previous_image and previous_image.exists() and previous_image.samefile(image)
            ):
                return OTHER_SOURCE_REASON
            return None

        self._guard.check_conflict(path, describe_conflict)

    def _write_file(self, path: Path, content: bytes, image: Path | None) -> None:
        self._check_file(path, image)
        # In this order, a crash leaves no new file that would be read as ground truth.
        self._load_manifest(path.parent).append_entry(path, content, image)
        write_file(path, content)


def _read_existing_names(directory: Path) -> dict[Path, list[str]]:
    """Read the class files in `directory`, and at the root of a layout like ``labels/train``."""
    absolute_directory = make_absolute(directory)
    roots = [
        d.parent for d in (absolute_directory, absolute_directory.parent) if d.name == "labels"
    ]
    names_by_path = {}
    for base_directory in (directory, *roots):
        if (path := base_directory / _CLASS_LIST_NAME).is_file():
            names_by_path[path] = read_class_list(path)
        path = base_directory / _CONFIG_NAME
        if path.is_file() and (config := read_yolo_config(path)) and (names := config.class_names):
            if sorted(names) != list(range(len(names))):
                raise DataError(f"{path}: expected class indices from 0, got {sorted(names)}")
            names_by_path[path] = [names[index] for index in range(len(names))]
    return names_by_path


def _encode_class_files(names: list[str]) -> dict[str, bytes]:
    config = {"nc": len(names), "names": names}
    # Escaping non-ASCII characters makes the file independent of the reader's locale.
    files = {_CONFIG_NAME: yaml.safe_dump(config, sort_keys=False).encode()}
    content = "".join(f"{name}\n" for name in names).encode(errors="replace")
    # The list cannot represent a name with a line break or an unpaired surrogate.
    if content.decode().splitlines() == names:
        files[_CLASS_LIST_NAME] = content
    return files
