"""Listing the images, masks and candidate annotation files of a data set."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from semx.data.exports import list_exported_images, list_yolo_images
from semx.data.formats import yolo_config
from semx.data.formats.class_names import is_class_list
from semx.data.formats.mask_classes import is_mask_class_file
from semx.data.formats.yolo_config import YoloConfig, read_yolo_config
from semx.data.mask_discovery import separate_masks
from semx.data.naming import (
    ANNOTATION_WORDS,
    MASK_WORDS,
    get_unqualified_split,
    is_background_name,
    is_generic_name,
    split_words,
)
from semx.data.text import MAX_DATASET_FILE_BYTES, read_numbered_lines
from semx.errors import DataError
from semx.images import IMAGE_SUFFIXES, list_files, list_visible_entries

SIDECAR_SUFFIXES = frozenset({".json", ".txt", ".xml"})
READABLE_SUFFIXES = SIDECAR_SUFFIXES | {".csv", ".tsv", *yolo_config.SUFFIXES}
# Formats of annotations that semx reports but cannot read.
BINARY_SUFFIXES = frozenset({".mat", ".parquet", ".record", ".tfrecord", ".xls", ".xlsx"})
_OTHER_SUFFIXES = {
    "",
    ".geojson",
    ".jsonl",
    ".labels",
    ".list",
    ".lst",
    ".manifest",
    ".names",
    ".ndjson",
}
_LISTED_SUFFIXES = IMAGE_SUFFIXES | READABLE_SUFFIXES | BINARY_SUFFIXES | _OTHER_SUFFIXES
# The subdirectories of runs/, where Ultralytics writes plots and predictions.
_RUN_NAMES = {"classify", "detect", "obb", "pose", "segment", "track", "train", "val"}
# The number of levels from a directory such as labels/train to the root of its data set.
_MAX_LEVELS_UP = 2


@dataclass(frozen=True, eq=False)
class DatasetFiles:
    """The files in and near the path that the user passed.

    Attributes
    ----------
    root : Path
        The directory whose subdirectories may be classes.
    images : sequence of Path
        The images that the user's path covers.
    neighbor_images : sequence of Path
        Other images, to which annotation files may refer.
    masks : sequence of Path
    files : sequence of Path
        The candidate annotation files that the user's path covers.
    neighbor_files : sequence of Path
        Other files, which may declare splits and class names.
    configs : sequence of YoloConfig
    is_image_directory : bool
        Whether the user's path contains the images, rather than only annotations.
    """

    root: Path
    images: Sequence[Path]
    neighbor_images: Sequence[Path]
    masks: Sequence[Path]
    files: Sequence[Path]
    neighbor_files: Sequence[Path]
    configs: Sequence[YoloConfig]
    is_image_directory: bool

    def get_directory_names(self, image: Path) -> tuple[str, ...]:
        """Return the names of the directories between `root` and `image`."""
        depth = len(self.root.parts)
        return image.parts[depth:-1] if image.parts[:depth] == self.root.parts else ()

    def is_background(self, image: Path) -> bool:
        """Return whether `image` is in a directory of negatives."""
        return any(map(is_background_name, self.get_directory_names(image)))


def discover_files(path: Path) -> DatasetFiles:
    """List the data set at `path`: its root, its images, its annotations or its configuration."""
    if path.is_dir():
        paths = _list_directory(path)
        if any(map(_is_image, paths)) or any(c.split_paths for c in _read_configs(paths)):
            return _discover_from_images(path, paths + list_yolo_images(paths))
        return _discover_from_annotations(path, paths)
    if path.suffix.lower() in yolo_config.SUFFIXES:
        return _discover_from_config(path)
    return _discover_from_annotations(path.parent, [path])


def _discover_from_images(directory: Path, paths: list[Path]) -> DatasetFiles:
    configs = _read_configs(paths)
    paths = [*paths, *_list_declared_paths(configs, directory)]
    base_directory, neighbor_paths = _list_neighbors(directory, paths)
    images, masks = separate_masks(list(filter(_is_image, paths + neighbor_paths)), base_directory)
    requested_paths = set(paths)
    if masks and requested_paths.isdisjoint(images) and base_directory != directory:
        # The directory contains the masks of its neighbor's images.
        masks = [mask for mask in masks if mask in requested_paths]
        files = _remove_images(paths + neighbor_paths)
        files = [file for file in files if is_class_list(file) or is_mask_class_file(file)]
        list_paths = list(filter(_is_split_list, neighbor_paths))
        return DatasetFiles(base_directory, images, [], masks, files, list_paths, [], True)
    files, neighbor_files = _remove_images(paths), _remove_images(neighbor_paths)
    if not configs and not any(map(is_class_list, files)):
        neighbor_files += _list_ancestor_class_files(directory, [*files, *neighbor_files])
        configs = _read_configs(neighbor_files)
    return DatasetFiles(
        directory,
        [image for image in images if image in requested_paths],
        [image for image in images if image not in requested_paths],
        masks,
        files,
        neighbor_files,
        configs,
        is_image_directory=True,
    )


def _discover_from_annotations(directory: Path, files: list[Path]) -> DatasetFiles:
    """Find the images of `files`: where an export states them, or upward from `directory`."""
    exported_images, is_complete = list_exported_images(files)
    root, paths = (directory, []) if is_complete else _find_image_root(directory, files)
    images, masks = separate_masks(list(filter(_is_image, paths)), root)
    images = list(dict.fromkeys([*images, *exported_images]))
    requested_files = set(files)
    neighbor_files = [path for path in _remove_images(paths) if path not in requested_files]
    neighbor_files += _list_ancestor_class_files(root, [*files, *neighbor_files])
    configs = _read_configs([*files, *neighbor_files])
    return DatasetFiles(root, images, [], masks, files, neighbor_files, configs, False)


def _find_image_root(directory: Path, files: list[Path]) -> tuple[Path, list[Path]]:
    """Return `directory` or the ancestor that contains the images of `files`, and its files."""
    paths = _list_directory(directory)
    root, has_direct_files = directory, any(file.parent == directory for file in files)
    for level in range(_MAX_LEVELS_UP):
        is_annotation_directory = not ANNOTATION_WORDS.isdisjoint(split_words(root.name))
        if any(map(_is_image, paths)) and (level or not is_annotation_directory):
            break
        if not is_generic_name(root.name) and (level or not has_direct_files):
            break
        root = root.parent
        paths = _list_directory(root)
    return root, paths


def _discover_from_config(path: Path) -> DatasetFiles:
    if (config := read_yolo_config(path, is_explicit=True)) is None:
        raise DataError(f"{path}: not a YOLO data set configuration, with class names or splits")
    root = path.parent
    declared_paths = list(itertools.chain(*config.split_paths.values()))
    if config.split_paths and not declared_paths and not list_files(root):
        raise DataError(f"{path}: none of the paths of {', '.join(config.split_paths)} exists")
    is_external = declared_paths and not any(p.is_relative_to(root) for p in declared_paths)
    paths = [] if is_external else _list_directory(root)
    paths += _list_declared_paths([config], root)
    paths += list_yolo_images(paths)
    images, masks = separate_masks(list(filter(_is_image, paths)), root)
    files = _remove_images(paths)
    # The configuration selects YOLO's labels over copies in other formats.
    stems = {image.stem for image in images}
    if any(file.suffix == ".txt" and file.stem in stems for file in files):
        files = [file for file in files if file.suffix.lower() == ".txt" or is_class_list(file)]
    if config.class_names:
        files = [file for file in files if not is_class_list(file)]
    return DatasetFiles(root, images, [], masks, files, [], [config], is_image_directory=True)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _is_split_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and get_unqualified_split(path.stem) is not None


def _remove_images(paths: Iterable[Path]) -> list[Path]:
    return list(itertools.filterfalse(_is_image, paths))


def _list_directory(directory: Path) -> list[Path]:
    def is_run_output(names: tuple[str, ...]) -> bool:
        pairs = itertools.pairwise(names)
        return "runs" in names and any(a == "runs" and b in _RUN_NAMES for a, b in pairs)

    depth = len(directory.parts)
    paths = list_files(directory, _LISTED_SUFFIXES)
    return [path for path in paths if not is_run_output(path.parts[depth:])]


def _list_entries(directory: Path) -> list[Path]:
    """List a directory that the user did not pass, and that may therefore be unreadable."""
    try:
        return list_visible_entries(directory)
    except OSError:
        return []


def _read_configs(paths: Iterable[Path]) -> list[YoloConfig]:
    config_paths = (path for path in paths if path.suffix.lower() in yolo_config.SUFFIXES)
    return list(filter(None, map(read_yolo_config, config_paths)))


def _list_declared_paths(configs: Iterable[YoloConfig], root: Path) -> list[Path]:
    """List the images outside `root` that `configs` declare, and their label files."""
    directories = set()
    for config in configs:
        for path in itertools.chain(*config.split_paths.values()):
            if path.is_dir():
                directories.add(path)
            elif not path.is_relative_to(root) or not list_files(root):
                lines = read_numbered_lines(path, MAX_DATASET_FILE_BYTES)
                parents = {(path.parent / line).parent for _, line in lines}
                directories.update(Path(os.path.normpath(parent)) for parent in parents)
    # Ultralytics replaces the last "images" in an image's path with "labels".
    for directory in list(directories):
        before, separator, after = f"{directory.as_posix()}/".rpartition("/images/")
        directories.add(Path(f"{before}/labels/{after}") if separator else directory)
    external_directories = [d for d in directories if not d.is_relative_to(root) and d.is_dir()]
    paths = itertools.chain.from_iterable(map(_list_directory, sorted(external_directories)))
    return [path for path in dict.fromkeys(paths) if not path.is_relative_to(root)]


def _is_dataset_part(name: str) -> bool:
    """Return whether a directory with `name` is usually one part of a data set."""
    is_root_name = name.lower() in ("data", "dataset", "files", "set")
    return (is_generic_name(name) and not is_root_name) or get_unqualified_split(name) is not None


def _is_nested_part(directory: Path) -> bool:
    """Return whether `directory` is like ``images/cam1``, and not like ``Pictures/pets``."""
    parent = directory.parent
    if not (is_generic_name(parent.name) and _is_dataset_part(parent.name)):
        return False
    if _is_dataset_part(directory.name):
        return True
    has_no_subdirectories = not any(map(Path.is_dir, _list_entries(directory)))
    # Only annotations or splits beside the parent show that it is a part of one data set.
    return any(
        _is_split_list(entry)
        or not (ANNOTATION_WORDS | MASK_WORDS).isdisjoint(split_words(entry.stem))
        or (entry / directory.name).is_dir()
        or (has_no_subdirectories and entry.suffix.lower() in READABLE_SUFFIXES)
        for entry in _list_entries(parent.parent)
        if entry != parent
    ) or not (ANNOTATION_WORDS | MASK_WORDS).isdisjoint(split_words(parent.name))


def _list_neighbors(directory: Path, paths: Sequence[Path]) -> tuple[Path, list[Path]]:
    """If `directory` may contain only the images of a data set, list the other parts.

    Return the root of the data set, and the files outside `directory`, which contains `paths`.
    """
    is_nested = _is_nested_part(directory)
    is_part = _is_dataset_part(directory.name) or is_nested
    is_flat = all(path.parent == directory for path in paths if _is_image(path))
    if directory == directory.parent:
        return directory, []
    if not (is_part or is_flat):
        return directory, list(filter(_is_split_list, _list_entries(directory.parent)))
    root = directory.parent.parent if is_nested else directory.parent
    stems = {path.stem for path in paths if _is_image(path)}

    def is_sidecar(path: Path) -> bool:
        return path.stem in stems and path.suffix.lower() in SIDECAR_SUFFIXES

    has_sidecars, neighbor_paths = any(map(is_sidecar, paths)), []
    for entry in _list_entries(root):
        if not entry.is_dir():
            # Beside a directory with an arbitrary name, other files are probably unrelated.
            if _is_split_list(entry) or (is_part and entry.suffix.lower() in _LISTED_SUFFIXES):
                neighbor_paths.append(entry)
        elif entry == directory:
            continue
        elif _is_dataset_part(entry.name):
            is_relevant = is_part or not has_sidecars or is_generic_name(entry.name)
            if is_relevant and _list_entries(entry):
                neighbor_paths += _list_directory(entry)
        elif not has_sidecars and not any(map(_is_image, children := _list_entries(entry))):
            neighbor_paths += filter(is_sidecar, children)
    requested_paths = set(paths)
    return root, [path for path in neighbor_paths if path not in requested_paths]


def _list_ancestor_class_files(directory: Path, listed_files: Sequence[Path]) -> list[Path]:
    """List the nearest files above `directory` that name classes, unless one is listed."""

    def filter_class_files(paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if is_class_list(path) or _read_configs([path])]

    if not any(file.suffix.lower() == ".txt" for file in listed_files):
        return []
    if filter_class_files(listed_files):
        return []
    for ancestor in directory.parents[:_MAX_LEVELS_UP]:
        if class_files := filter_class_files(filter(Path.is_file, _list_entries(ancestor))):
            return class_files
    return []
