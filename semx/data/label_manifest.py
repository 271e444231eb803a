"""The record of the YOLO and VOC files that semx wrote to a directory.

A hidden file stores each file's checksum and image. YOLO has no field for either, and labeling
tools rewrite those of VOC.
"""

import json
from pathlib import Path

from semx.data.references import make_reference, resolve_reference
from semx.data.text import MAX_DATASET_FILE_BYTES, read_numbered_lines
from semx.errors import add_error_context
from semx.storage.provenance import compute_text_checksum

MANIFEST_NAME = ".semx-labels.jsonl"


def has_manifest(directory: Path) -> bool:
    return (directory / MANIFEST_NAME).is_file()


class LabelManifest:
    """The manifest of `directory` at the time of construction. It is empty if there is none."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / MANIFEST_NAME
        self._entries: dict[str, tuple[str, str]] = {}
        if has_manifest(directory):
            for line_number, line in read_numbered_lines(self._path, MAX_DATASET_FILE_BYTES):
                with add_error_context(f"{self._path}, line {line_number}"):
                    name, checksum, reference = map(str, json.loads(line))
                self._entries[name] = checksum, reference

    def is_unedited(self, path: Path) -> bool:
        """Return whether the existing file at `path` has the content that semx wrote."""
        entry = self._entries.get(path.name)
        return entry is not None and entry[0] == compute_text_checksum(path.read_bytes())

    def get_image(self, path: Path) -> Path | None:
        """Return the image for which the label file at `path` was written."""
        reference = self._entries.get(path.name, ("", ""))[1]
        return resolve_reference(reference, path.parent) if reference else None

    def append_entry(self, path: Path, content: bytes, image: Path | None = None) -> None:
        """Record on disk that `path` gets `content`. The last entry of a file is the valid one."""
        reference = make_reference(image, path.parent) if image else ""
        entry = compute_text_checksum(content), reference
        if self._entries.get(path.name) != entry:
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps([path.name, *entry]), file=file)
