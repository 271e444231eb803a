"""Listing the image files of a directory."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from semx.errors import DataError, DataWarning
from semx.storage.provenance import is_unedited_output

# OpenCV cannot decode HEIC. It is listed so that such a file is reported and not skipped.
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jp2", ".jpeg", ".jpg", ".png", ".webp"}
    | {".pbm", ".pgm", ".pnm", ".ppm", ".tif", ".tiff"}
)
# The names that `semx detect --draw` and `semx explain` give to their figures. These are
# recognized without a stamp, since an edited figure is not an input image either.
_FIGURE_NAME_ENDINGS = (
    ".detections.mp4",
    *(
        f"{suffix}.{figure_type}.png"
        for suffix in IMAGE_SUFFIXES
        for figure_type in ("detections", "explained")
    ),
)
# Created by macOS archives and by Synology's file server.
_METADATA_DIRECTORIES = {"__MACOSX", "@eaDir"}


def is_generated_image(path: Path) -> bool:
    """Return whether `path` is a figure, an annotated video or an unedited mask that semx wrote."""
    name = path.name.lower()
    return name.endswith(_FIGURE_NAME_ENDINGS) or (
        name.endswith(".png") and is_unedited_output(path)
    )


def list_files(directory: Path, suffixes: Iterable[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the sorted files with `suffixes` at any depth, except hidden and generated ones."""
    suffix_set = frozenset(suffixes)
    return [
        path
        for path in _walk_files(directory, frozenset())
        if path.suffix.lower() in suffix_set and not is_generated_image(path)
    ]


def list_image_files(paths: Iterable[Path], suffixes: Iterable[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Expand the directories in `paths`, and remove duplicates.

    A shell pattern such as ``photos/*`` also matches an earlier run's outputs, so generated
    images are skipped with a warning, unless `paths` contains nothing else.
    """
    files: list[Path] = []
    generated_files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            (generated_files if is_generated_image(path) else files).append(path)
        elif directory_files := list_files(path, suffixes):
            files += directory_files
        elif any(map(is_generated_image, _walk_files(path, frozenset()))):
            generated_files.append(path)
        else:
            raise DataError(f"{path}: the directory contains no images")
    if not files and (directory := next(filter(Path.is_dir, generated_files), None)):
        raise DataError(f"{directory}: the directory contains only images that semx wrote")
    if files and generated_files:
        message = f"skipped outputs of semx: {len(generated_files)}, such as {generated_files[0]}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return list(dict.fromkeys(files or generated_files))


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden files and metadata directories."""
    names = sorted(entry.name for entry in directory.iterdir())
    return [
        directory / name for name in names if name[0] != "." and name not in _METADATA_DIRECTORIES
    ]


def _walk_files(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real_path = directory.resolve()
    if real_path in ancestors:  # Symbolic links are followed, so they can form a cycle.
        return
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            yield from _walk_files(entry, ancestors | {real_path})
        else:
            yield entry
