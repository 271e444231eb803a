"""Locating the images of the annotation files that semx exported, which may be anywhere."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from semx.data.formats import coco, label_studio, yolo_config
from semx.data.formats.class_names import is_class_list
from semx.data.label_manifest import LabelManifest, has_manifest
from semx.data.text import MAX_DATASET_FILE_BYTES
from semx.errors import add_error_context
from semx.images import IMAGE_SUFFIXES, list_visible_entries


def list_yolo_images(paths: Sequence[Path]) -> list[Path]:
    """Return the images of the exported label files in `paths`, except those in `paths`."""
    return sorted(set(filter(None, _iterate_sidecar_images(paths, ".txt"))).difference(paths))


def list_exported_images(files: Sequence[Path]) -> tuple[list[Path], bool]:
    """Return the images of the exports in `files`, and whether `files` refer to no others."""
    images = {*_iterate_sidecar_images(files, ".txt"), *_iterate_sidecar_images(files, ".xml")}
    for path in files:
        if path.suffix.lower() == ".json":
            images.update(i if i and i.is_file() else None for i in _list_stated_images(path))
        elif path.suffix not in (".txt", *yolo_config.SUFFIXES):
            images.add(None)
    return sorted(filter(None, images)), bool(images) and None not in images


def _iterate_sidecar_images(paths: Sequence[Path], suffix: str) -> Iterator[Path | None]:
    """Yield the existing image of each label file with `suffix`, or None if it is unknown."""
    label_paths: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        if path.suffix == suffix and not is_class_list(path):
            label_paths[path.parent].append(path)
    for directory, directory_paths in label_paths.items():
        if has_manifest(directory):
            yield from _iterate_manifest_images(directory, directory_paths)
        else:
            yield None


def _iterate_manifest_images(directory: Path, label_paths: list[Path]) -> Iterator[Path | None]:
    manifest, local_images = LabelManifest(directory), _index_images(directory)
    images = {}
    for path in label_paths:
        # An image that was copied to its label file takes precedence over the original.
        image = local_images.get(path.stem) or manifest.get_image(path)
        images[path.stem] = image if image and image.is_file() else None
    # A label file that the user added belongs to an image beside the others.
    sibling_images: dict[str, Path] = {}
    if None in images.values():
        for image_directory in sorted({image.parent for image in images.values() if image}):
            sibling_images |= _index_images(image_directory)
    return (image or sibling_images.get(stem) for stem, image in images.items())


def _index_images(directory: Path) -> dict[str, Path]:
    entries = list_visible_entries(directory)
    return {entry.stem: entry for entry in entries if entry.suffix.lower() in IMAGE_SUFFIXES}


def _list_stated_images(path: Path) -> Sequence[Path | None]:
    # Searching for the keys avoids parsing other files twice.
    if path.stat().st_size <= MAX_DATASET_FILE_BYTES:
        content = path.read_bytes()
        if any(key.encode() in content for key in (coco.DIRECTORY_KEY, label_studio.PATH_KEY)):
            with add_error_context(path):
                document = json.loads(content)
                if coco.is_coco(document):
                    return coco.list_image_paths(path, document)
                if label_studio.is_label_studio(document):
                    return label_studio.list_image_paths(document)
    return [None]
