"""The overwrite policy: semx replaces only unedited semx outputs, and never an input."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from semx.storage.atomic import open_atomic
from semx.storage.provenance import add_stamp, append_stamp, read_archive_type, read_provenance

EDITED_REASON = "was not written by semx, or was edited since"
OTHER_SOURCE_REASON = "is the result for another image"


class OverwriteGuard:
    """Checks output paths before a job starts, and again when each file is written.

    Every check raises FileExistsError if a file would be lost, or another OSError if the path
    cannot be written.

    Parameters
    ----------
    inputs : iterable of Path or None
        The files that the job reads, which are never replaced. None is ignored. They are
        consumed only once an output path is found to exist.
    overwrite : bool
        Whether any other existing file may be replaced.
    """

    def __init__(self, inputs: Iterable[Path | None] = (), overwrite: bool = False) -> None:
        self._inputs = inputs
        self._overwrite = overwrite

    def check_output(self, path: Path, source: Path | None = None) -> None:
        """Allow replacing an unedited output that was computed from the image `source`."""
        if not self._needs_check(path):
            return
        if (provenance := read_provenance(path)) is None:
            raise make_overwrite_error(path, EDITED_REASON)
        if not provenance.matches_source(path, source):
            raise make_overwrite_error(path, OTHER_SOURCE_REASON)

    def check_archive(self, path: Path, file_type: str) -> None:
        """Allow replacing an archive of the same `file_type`, such as "semx model"."""
        if not path.parent.exists():
            raise FileNotFoundError(f"{path}: cannot be written, because its directory is missing")
        if self._needs_check(path) and read_archive_type(path) != file_type:
            raise make_overwrite_error(path, f"is not a {file_type}")

    def check_content(self, path: Path, content: bytes) -> None:
        """Allow replacing a file that already contains `content`."""
        if self._needs_check(path) and (
            path.stat().st_size != len(content) or path.read_bytes() != content
        ):
            raise make_overwrite_error(path, "has other content")

    def check_conflict(self, path: Path, describe_conflict: Callable[[], str | None]) -> None:
        """Allow replacing a file for which `describe_conflict` returns no reason against it."""
        if self._needs_check(path) and (reason := describe_conflict()):
            raise make_overwrite_error(path, reason)

    def write_output(self, path: Path, content: bytes, source: Path | None = None) -> None:
        """Write `content` atomically with a stamp, creating the parent directories."""
        self.check_output(path, source)
        write_file(path, add_stamp(content, path, source))

    def write_output_lines(self, path: Path, lines: Iterable[bytes], source: Path | None) -> None:
        """Write a JSON or MP4 file of any size atomically. `append_stamp` defines `lines`."""
        self.check_output(path, source)
        with open_atomic(path) as file:
            file.writelines(append_stamp(lines, path, source))

    def write_content(self, path: Path, content: bytes) -> None:
        """Write `content` atomically without a stamp, creating the parent directories."""
        self.check_content(path, content)
        write_file(path, content)

    def _needs_check(self, path: Path) -> bool:
        """Raise if `path` can never be written, and return whether its content must be checked."""
        _check_writable(path)
        if not path.exists():
            return False
        if _get_file_id(path) in self._input_ids:
            raise FileExistsError(f"{path} is an input of this command; choose another output path")
        # An empty text file is a negative image's YOLO annotation. Others are placeholders.
        is_placeholder = path.stat().st_size == 0 and path.suffix.lower() != ".txt"
        return not (self._overwrite or is_placeholder)

    @functools.cached_property
    def _input_ids(self) -> set[tuple[int, int]]:
        return {_get_file_id(path) for path in self._inputs if path and path.exists()}


def make_overwrite_error(path: Path, reason: str) -> FileExistsError:
    return FileExistsError(
        f"{path} exists and {reason}; choose another output path, or pass --overwrite "
        "(overwrite=True in Python) to replace it"
    )


def _check_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"{path}: cannot be written, because it is not a regular file")
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if not directory.is_dir():
        raise NotADirectoryError(f"{path}: cannot be written, because {directory} is a file")
    # Renaming onto a read-only file would succeed, so its own permission is checked too.
    if not os.access(directory, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"{path}: cannot be written, because permission is denied")


def write_file(path: Path, content: bytes) -> None:
    """Write `content` atomically without any check, creating the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        file.write(content)


def _get_file_id(path: Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_dev, stat_result.st_ino
