"""Choosing an output path for each input image."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from semx.errors import DataError
from semx.storage.overwrite import OverwriteGuard


class OutputLayout:
    """Mirrors the subdirectories of the files `inputs` in `output_directory`."""

    def __init__(self, inputs: Iterable[Path], output_directory: Path) -> None:
        self._input_directory = find_common_directory(inputs)
        self._output_directory = output_directory

    def get_path(self, source: Path, file_name: str) -> Path:
        subdirectory = make_absolute(source).parent.relative_to(self._input_directory)
        return self._output_directory / subdirectory / file_name


def make_absolute(path: Path) -> Path:
    """Return an absolute path without ``..``. Symbolic links are kept."""
    return Path(os.path.normpath(path.absolute()))


def find_common_directory(files: Iterable[Path]) -> Path:
    """Return the deepest directory that contains all `files`."""
    return Path(os.path.commonpath({make_absolute(file).parent for file in files}))


def check_distinct_paths(sources: Iterable[Path], get_path: Callable[[Path], Path]) -> None:
    """Raise `DataError` if `get_path` maps two different files to one output path."""
    sources_by_path: dict[str, Path] = {}
    for source in sources:
        first_source = sources_by_path.setdefault(str(path := get_path(source)), source)
        if first_source is not source and make_absolute(first_source) != make_absolute(source):
            raise DataError(f"{first_source} and {source} would both be written to {path}")


def plan_output_paths(
    images: Sequence[Path],
    output_directory: Path,
    make_file_name: Callable[[Path], str],
    guard: OverwriteGuard,
) -> dict[str, Path]:
    """Map ``str(image)`` to an output path that `guard` allows, keeping subdirectories.

    Raises `DataError` if two images would share a path.
    """
    layout = OutputLayout(images, output_directory)
    output_paths = {str(image): layout.get_path(image, make_file_name(image)) for image in images}
    check_distinct_paths(images, lambda image: output_paths[str(image)])
    for image in images:
        guard.check_output(output_paths[str(image)], image)
    return output_paths
