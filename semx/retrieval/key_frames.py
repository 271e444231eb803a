"""Selecting the frames of a video that are indexed."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from semx.images.video import VideoReader

# Every frame must be decoded, but only sampled ones are converted and compared.
_SAMPLING_INTERVAL_SECONDS = 0.2
# Frames are compared as thumbnails, which average out noise.
_THUMBNAIL_SIZE = (32, 32)
# A thumbnail pixel has changed if it differs by more gray levels than compression causes.
_MIN_GRAY_DIFFERENCE = 10
# With fewer changed thumbnail pixels (about five), the scene is static.
_MIN_CHANGED_FRACTION = 0.005
# Sivic and Zisserman also index one frame per second.
_KEY_FRAME_INTERVAL_SECONDS = 1.0
# A lower correlation of thumbnails is a cut. It starts a key frame, so a short shot is not lost.
_CUT_CORRELATION = 0.5


class KeyFrame(NamedTuple):
    frame_index: int
    time: float
    gray: np.ndarray


def read_key_frames(path: Path) -> Iterator[KeyFrame]:
    """Yield key frames lazily. A truncated video raises `DataError` after its last frame."""
    sample_time, key_time, key_thumbnail = -np.inf, 0.0, None
    with VideoReader(path) as reader:
        for frame_index, time in reader.iterate_positions():
            if time - sample_time < _SAMPLING_INTERVAL_SECONDS:
                continue
            if (gray := reader.retrieve_frame(cv2.COLOR_BGR2GRAY)) is None:
                continue
            sample_time = time
            thumbnail = cv2.resize(gray, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(
                float
            )
            if key_thumbnail is None or _is_key_frame(thumbnail, key_thumbnail, time - key_time):
                key_time, key_thumbnail = time, thumbnail
                yield KeyFrame(frame_index, time, gray)


def _is_key_frame(thumbnail: np.ndarray, key_thumbnail: np.ndarray, elapsed_seconds: float) -> bool:
    if np.mean(np.abs(thumbnail - key_thumbnail) > _MIN_GRAY_DIFFERENCE) < _MIN_CHANGED_FRACTION:
        return False
    covariance = np.mean((thumbnail - thumbnail.mean()) * key_thumbnail)
    is_cut = covariance <= _CUT_CORRELATION * thumbnail.std() * key_thumbnail.std()
    return bool(is_cut) or elapsed_seconds >= _KEY_FRAME_INTERVAL_SECONDS
