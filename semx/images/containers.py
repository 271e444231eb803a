"""Distinguishing a complete video file from a truncated one when its frames end early.

OpenCV reports only the container's duration. That includes audio after the last frame, an offset
before the first frame, and frames that an edit list excludes, so the container is parsed instead.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2

# Enough for any element's header, and for the fields that are read from an MP4 movie header.
_HEADER_BYTES = 48
# A decoder may drop the frames before the first intra frame.
_MIN_DECODED_FRACTION = 0.9

_MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_ASF_SIGNATURE = b"\x30\x26\xb2\x75"
_FLV_SIGNATURE = b"FLV"
# Ogg, MPEG program streams and transport streams state no duration: FFmpeg takes it from their
# last packet. A Blu-ray transport stream has a 4-byte prefix before the sync byte "G".
_STREAM_SIGNATURES = (b"OggS", b"\0\0\x01\xba", b"G")


class _Element(NamedTuple):
    """A length-prefixed part of a container. `size` includes the header, and is 0 if invalid."""

    tag: bytes
    header_size: int
    size: int


class _TruncatedError(Exception):
    """An element is invalid, or ends after the file."""


def is_complete_video(path: Path, frame_count: int, max_duration: float) -> bool:
    """Return whether `path` ends after `frame_count` frames and at most `max_duration` seconds."""
    with path.open("rb") as file:
        head, file_size = file.read(_HEADER_BYTES), file.seek(0, os.SEEK_END)
        try:
            if head[4:8] == b"ftyp":
                if (duration := _read_mp4_duration(file, file_size)) is not None:
                    return duration <= max_duration
            elif head.startswith(_MATROSKA_SIGNATURE):
                _check_matroska(file, file_size)
            elif head.startswith(_ASF_SIGNATURE):
                list(_iterate_elements(file, 0, file_size, _parse_asf_object))
            elif head.startswith(_FLV_SIGNATURE):
                first_offset = int.from_bytes(head[5:9]) + 4
                list(_iterate_elements(file, first_offset, file_size, _parse_flv_tag))
            elif not (head.startswith(_STREAM_SIGNATURES) or head[4:5] == b"G"):
                return False  # AVI, for example, states the video stream's own length.
        except _TruncatedError:
            return False
    return frame_count >= _MIN_DECODED_FRACTION * _count_video_packets(path)


def _count_video_packets(path: Path) -> int:
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])
    try:
        return sum(iter(video.grab, False))
    finally:
        video.release()


def _iterate_elements(
    file: BinaryIO, offset: int, end: int, parse_header: Callable[[bytes], _Element]
) -> Iterator[tuple[bytes, int, int]]:
    """Yield the tag, payload start and payload end of each element from `offset` to `end`."""
    while offset < end:
        file.seek(offset)
        tag, header_size, size = parse_header(file.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0"))
        if not header_size <= size <= end - offset:
            raise _TruncatedError
        yield tag, offset + header_size, offset + size
        offset += size


def _check_matroska(file: BinaryIO, file_size: int) -> None:
    for tag, start, end in _iterate_elements(file, 0, file_size, _parse_ebml_element):
        if tag == _MATROSKA_SEGMENT_ID:
            # An unfinished download may have its full size, with zeros in place of clusters.
            list(_iterate_elements(file, start, end, _parse_ebml_element))
            return
    raise _TruncatedError


def _read_mp4_duration(file: BinaryIO, file_size: int) -> float | None:
    """Return the duration after edit lists, in seconds, or None for a fragmented file."""
    boxes = {tag: span for tag, *span in _iterate_elements(file, 0, file_size, _parse_mp4_box)}
    if b"moof" in boxes:
        return None
    movie_start, movie_end = boxes.get(b"moov", (0, 0))
    for tag, start, _ in _iterate_elements(file, movie_start, movie_end, _parse_mp4_box):
        if tag == b"mvhd":
            file.seek(start)
            fields = file.read(_HEADER_BYTES)
            # Version 1 has 64-bit times.
            has_64_bit_times = fields.startswith(b"\1")
            timescale, duration_ticks = (
                (fields[20:24], fields[24:32])
                if has_64_bit_times
                else (fields[12:16], fields[16:20])
            )
            return int.from_bytes(duration_ticks) / max(int.from_bytes(timescale), 1)
    raise _TruncatedError


def _parse_mp4_box(header: bytes) -> _Element:
    size = int.from_bytes(header[:4])
    if size == 1:  # A 64-bit size follows the tag.
        return _Element(header[4:8], 16, int.from_bytes(header[8:16]))
    return _Element(header[4:8], 8, size)


def _parse_ebml_element(header: bytes) -> _Element:
    # The ID and the size are integers whose first set bit marks their length in bytes.
    id_length = 9 - header[0].bit_length()
    size_length = 9 - header[id_length].bit_length()
    header_size = id_length + size_length
    payload_size = int.from_bytes(header[id_length:header_size]) % 2 ** (7 * size_length)
    is_valid = id_length <= 4 and size_length <= 8
    return _Element(header[:id_length], header_size, header_size + payload_size if is_valid else 0)


def _parse_asf_object(header: bytes) -> _Element:
    return _Element(header[:16], 24, int.from_bytes(header[16:24], "little"))


def _parse_flv_tag(header: bytes) -> _Element:
    # An 11-byte header, the payload, and the tag's size again in 4 bytes. No tag has type 0.
    return _Element(header[:1], 11, 11 + int.from_bytes(header[1:4]) + 4 if header[0] else 0)
