"""Stamps that identify the files that semx wrote, and show whether they were edited since.

A stamp is 32 hexadecimal digits: a checksum of the rest of the file, followed by two IDs of the
image from which the file was computed. It is embedded where readers of the format ignore it.
"""

import hashlib
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

_CHECKSUM_DIGITS = 16
_SOURCE_ID_DIGITS = 8
_STAMP_BITS = 4 * (_CHECKSUM_DIGITS + 2 * _SOURCE_ID_DIGITS)
_NO_SOURCE_ID = "0" * _SOURCE_ID_DIGITS
# A stamp lies within this many bytes of the start of a PNG file, or of the end of another file.
_SEARCH_BYTES = 256

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The signature and the IHDR chunk, which must come first.
_PNG_HEADER_BYTES = 33
_PNG_STAMP = re.compile(rb".{4}tEXtSoftware\0semx (?:output ([0-9a-f]{32})|mask .{8}).{4}", re.S)
_COMMENT_STAMP = re.compile(rb"(?:<!--|%) semx output ([0-9a-f]{32})(?: -->)?\n")
# JSON has no comments, and UAI none that every solver accepts, so their stamp is whitespace.
_WHITESPACE_STAMP = re.compile(rb"(?<=\n)([ \t]{%d})\n" % _STAMP_BITS)

# In MP4, the comment is the content of a last box of type "free", which players skip.
_MP4_STAMP_BYTES = 8 + len("% semx output \n") + _STAMP_BITS // 4
MP4_STAMP_HEADER = _MP4_STAMP_BYTES.to_bytes(4) + b"free"

# An archive's first member is its uncompressed manifest, after a 30-byte zip header.
_ARCHIVE_HEADER = re.compile(rb'PK\x03\x04.{26}manifest\.json\{"format": "(semx [a-z ]+)"', re.S)


class Provenance(NamedTuple):
    """The origin of an unedited output. `source_ids` is None if the file does not record it."""

    source_ids: tuple[str, str] | None

    def matches_source(self, path: Path, source: Path | None) -> bool:
        """Return whether the output at `path` was computed from the image `source`."""
        if self.source_ids is None:
            return True
        pairs = zip(self.source_ids, _compute_source_ids(path, source), strict=True)
        return any(stored_id == expected_id for stored_id, expected_id in pairs)


def is_unedited_output(path: Path) -> bool:
    """Return whether `path` is a prediction or figure that semx wrote and that is unedited."""
    return read_provenance(path) is not None


def read_provenance(path: Path) -> Provenance | None:
    """Return None unless `path` is a readable file whose stamp matches its content."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(_SEARCH_BYTES)
            if head.startswith(_PNG_SIGNATURE):
                return _read_png_provenance(head, file)
            return _read_text_provenance(file)
    except OSError:
        return None


def read_archive_type(path: Path) -> str | None:
    """Return the `file_type` passed to `write_archive`, or None if `path` is not a semx archive."""
    with path.open("rb") as file:
        match = _ARCHIVE_HEADER.match(file.read(_SEARCH_BYTES))
    return match[1].decode() if match else None


def add_stamp(content: bytes, path: Path, source: Path | None = None) -> bytes:
    """Return `content` with a stamp, in the format that the suffix of `path` names.

    The formats are PNG, XML, SVG, PDF and UAI. `source` is the input image, if there is one.
    """
    suffix = path.suffix.lower()
    checksum = _compute_checksum(content) if suffix == ".png" else compute_text_checksum(content)
    stamp = checksum + "".join(_compute_source_ids(path, source))
    label = f"semx output {stamp}".encode()
    match suffix:
        case ".png":
            offset, insertion = _PNG_HEADER_BYTES, _make_png_text_chunk(b"Software\0" + label)
        case ".xml" | ".svg":
            offset, insertion = len(content), b"<!-- %b -->\n" % label
        case ".pdf":
            # No byte offset in the file refers to a position after its trailer.
            offset, insertion = content.rindex(b"startxref"), b"%% %b\n" % label
        case ".uai":
            offset, insertion = len(content), _encode_as_whitespace(stamp)
        case _:
            raise ValueError(f"no stamp is defined for the suffix {suffix!r}")
    return content[:offset] + insertion + content[offset:]


def append_stamp(lines: Iterable[bytes], path: Path, source: Path | None) -> Iterator[bytes]:
    """Yield the `lines` of a JSON or MP4 file, followed by its stamp.

    JSON must end with a line break, and MP4 with `MP4_STAMP_HEADER`.
    """
    digest, is_mp4 = hashlib.sha256(), False
    for line in lines:
        digest.update(_normalize_newlines(line))
        is_mp4 = line.endswith(MP4_STAMP_HEADER)
        yield line
    stamp = digest.hexdigest()[:_CHECKSUM_DIGITS] + "".join(_compute_source_ids(path, source))
    yield f"% semx output {stamp}\n".encode() if is_mp4 else _encode_as_whitespace(stamp)


def compute_text_checksum(content: bytes) -> str:
    """Return a checksum that does not depend on the line endings."""
    return _compute_checksum(_normalize_newlines(content))


def _encode_as_whitespace(stamp: str) -> bytes:
    bits = f"{int(stamp, 16):0{_STAMP_BITS}b}\n".encode()
    return bits.translate(bytes.maketrans(b"01", b" \t"))


def _read_png_provenance(head: bytes, file: BinaryIO) -> Provenance | None:
    if not (match := _PNG_STAMP.match(head, _PNG_HEADER_BYTES)):
        return None
    body = head[match.end() :] + file.read()
    if match[1]:
        return _verify_stamp(match[1].decode(), _compute_checksum(head[:_PNG_HEADER_BYTES] + body))
    # The masks of semx 0.1.0 have a CRC of the chunks after the stamp, and no source.
    return Provenance(None) if b"mask %08x" % zlib.crc32(body) in match[0] else None


def _read_text_provenance(file: BinaryIO) -> Provenance | None:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _SEARCH_BYTES))
    tail = _normalize_newlines(file.read())
    if match := _COMMENT_STAMP.search(tail):
        stamp = match[1].decode()
    elif match := _WHITESPACE_STAMP.search(tail):
        stamp = f"{int(match[1].translate(bytes.maketrans(b' \t', b'01')), 2):032x}"
    else:
        return None
    file.seek(0)
    digest = hashlib.sha256()
    for line in file:  # A video may not fit in memory.
        digest.update(_normalize_newlines(line).replace(match[0], b""))
    return _verify_stamp(stamp, digest.hexdigest()[:_CHECKSUM_DIGITS])


def _verify_stamp(stamp: str, actual_checksum: str) -> Provenance | None:
    checksum, source_ids = stamp[:_CHECKSUM_DIGITS], stamp[_CHECKSUM_DIGITS:]
    if checksum != actual_checksum:
        return None
    return Provenance((source_ids[:_SOURCE_ID_DIGITS], source_ids[_SOURCE_ID_DIGITS:]))


def _compute_source_ids(path: Path, source: Path | None) -> tuple[str, str]:
    """Hash the absolute path of `source` and its path relative to the output.

    The absolute ID is unchanged if the output moves, and the relative ID if both files move.
    """
    if source is None:
        return _NO_SOURCE_ID, _NO_SOURCE_ID
    absolute_path = source.resolve()
    try:
        relative_path = absolute_path.relative_to(path.resolve().parent, walk_up=True)
    except ValueError:  # On Windows, another drive.
        relative_path = absolute_path
    return (
        _compute_checksum(os.fsencode(absolute_path))[:_SOURCE_ID_DIGITS],
        _compute_checksum(os.fsencode(relative_path))[:_SOURCE_ID_DIGITS],
    )


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_CHECKSUM_DIGITS]


def _normalize_newlines(content: bytes) -> bytes:
    # Version control converts line endings, which is not an edit.
    return content.replace(b"\r\n", b"\n")


def _make_png_text_chunk(text: bytes) -> bytes:
    chunk = b"tEXt" + text
    return struct.pack(">I", len(text)) + chunk + struct.pack(">I", zlib.crc32(chunk))
