"""Decoding a video's frames, one at a time."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np

from semx.errors import DataError
from semx.images.containers import is_complete_video

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".ogv", ".webm", ".wmv"}
)
# A container's stated duration is an estimate, so the frames may cover only this fraction of it.
_MIN_DURATION_FRACTION = 0.9
# Added to the decoded duration before that comparison. It includes the last frame's duration.
_DURATION_MARGIN_SECONDS = 1.0
# A lower frame rate is corrupt.
_MIN_FRAME_RATE = 1e-3
# A later timestamp is corrupt.
_MAX_TIMESTAMP_SECONDS = 1e8


class VideoFrame(NamedTuple):
    """An RGB frame. `frame_rate` is that of the sequence after any frames are skipped."""

    frame_index: int
    time: float
    frame_rate: float
    pixels: np.ndarray


class VideoReader:
    """A context manager that steps through a video, and converts only the requested frames."""

    def __init__(self, path: Path) -> None:
        name = get_opencv_path(path)
        path.open("rb").close()  # Raises an OSError with the cause if the file is unreadable.
        self._path, self._has_decoded_frame = path, False
        self._capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        self.frame_rate = max(self._capture.get(cv2.CAP_PROP_FPS), _MIN_FRAME_RATE)
        self.stated_frame_count = max(self._capture.get(cv2.CAP_PROP_FRAME_COUNT), 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.release()

    def iterate_positions(self) -> Iterator[tuple[int, float]]:
        """Advance to each frame, and yield its index and its time in seconds.

        A truncated video raises `DataError` after its last frame.
        """
        frame_index, time = -1, 0.0
        while self._capture.grab():
            frame_index += 1
            # Some containers have no timestamp for some frames.
            timestamp = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            is_valid = time < timestamp < _MAX_TIMESTAMP_SECONDS
            time = timestamp if is_valid else time + (frame_index > 0) / self.frame_rate
            yield frame_index, time
        if not self._has_decoded_frame:
            raise DataError(f"{self._path}: truncated, or not a video that OpenCV can decode")
        stated_duration = self.stated_frame_count / self.frame_rate
        max_duration = (time + _DURATION_MARGIN_SECONDS) / _MIN_DURATION_FRACTION
        if max_duration < stated_duration and not is_complete_video(
            self._path, frame_index + 1, max_duration
        ):
            raise DataError(
                f"{self._path}: only the first {time:.0f} s of {stated_duration:.0f} s "
                "could be read"
            )

    def retrieve_frame(self, color_conversion: int) -> np.ndarray | None:
        """Return the current frame after a ``cv2.COLOR_BGR2*`` conversion, or None if corrupt."""
        if (frame := self._capture.retrieve()[1]) is None:
            return None
        self._has_decoded_frame = True
        return cv2.cvtColor(frame, color_conversion)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_frames(path: Path, stride: int = 1) -> Iterator[VideoFrame]:
    """Yield the frames 0, `stride`, 2 * `stride`, ... as a player shows them."""
    with VideoReader(path) as reader:
        for frame_index, time in reader.iterate_positions():
            if frame_index % stride:
                continue
            if (pixels := reader.retrieve_frame(cv2.COLOR_BGR2RGB)) is not None:
                yield VideoFrame(frame_index, time, reader.frame_rate / stride, pixels)


def estimate_frame_count(path: Path, stride: int = 1) -> int:
    """Return the length of `read_frames` that the container states, or 0 if it is unreadable."""
    try:
        with VideoReader(path) as reader:
            return math.ceil(reader.stated_frame_count / stride)
    except DataError, OSError:
        return 0


def get_opencv_path(path: Path) -> str:
    """Return `path` in a form that OpenCV's video classes can open."""
    # FFmpeg would read some relative paths as URLs, and OpenCV crashes on undecodable ones.
    name = str(path.absolute())
    if name.encode(errors="replace").decode() != name:
        raise DataError(f"{path}: OpenCV cannot open a video whose path is not UTF-8; rename it")
    return name
