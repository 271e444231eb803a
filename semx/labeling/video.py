"""`detect_video`."""

import functools
import os
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from semx.detection.results import Detection
from semx.detector import Detector
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError
from semx.images.video import VIDEO_SUFFIXES, is_video
from semx.inference.options import check_number
from semx.labeling.streams import stream_detections
from semx.outputs.annotated_media import VideoWriter, draw_video
from semx.outputs.rows import ImageDetections
from semx.storage.overwrite import OverwriteGuard


@dataclass(frozen=True, eq=False)
class FrameDetections:
    """The detections in one frame of a video.

    Attributes
    ----------
    frame : int
        The frame's index in the video, from 0.
    time : float
        Its timestamp in seconds.
    detections : list of Detection
    pixels : (height, width, 3) array
        The frame in RGB.
    """

    frame: int
    time: float
    detections: list[Detection]
    pixels: np.ndarray = field(repr=False)

    @property
    def counts(self) -> Counter[str]:
        """The number of detections of each class."""
        return Counter(detection.label for detection in self.detections)


def detect_video(
    detector: Detector,
    path: str | os.PathLike[str],
    stride: int = 1,
    *,
    draw: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Iterator[FrameDetections]:
    """Yield the detections in a video's frames, lazily and in order, using all cores.

    Parameters
    ----------
    detector : Detector
    path : path
        A video file. If it is truncated, `DataError` is raised after its last frame.
    stride : int
        The frames 0, `stride`, 2 * `stride`, ... are searched.
    draw : path, optional
        An ``.mp4`` file for the annotated frames. It is complete once the iterator is exhausted
        or closed.
    overwrite : bool
        Whether `draw` may replace a file that is not an unedited output for the same video.
    **options
        Those of `Detector.detect`.
    """
    check_number("stride", stride, 1, integer=True)
    detector.options(**options)
    if not is_video(video := Path(path)):
        raise DataError(f"{video}: expected a video ({', '.join(sorted(VIDEO_SUFFIXES))})")
    detect = functools.partial(detector.detect, **options)
    results = stream_detections(detect, [video], detector.workers, stride, _raise_error)
    if draw is not None:
        if Path(draw).suffix.lower() != ".mp4":
            raise InvalidOptionError(f"draw must end with .mp4, got {os.fspath(draw)!r}")
        guard = OverwriteGuard([video], overwrite)
        guard.check_output(Path(draw), video)
        results = draw_video(results, detector.classes, VideoWriter(Path(draw), video, guard))
    return _convert_results(results)


def _raise_error(_: Path, error: Exception) -> NoReturn:
    raise error


def _convert_results(results: Generator[ImageDetections]) -> Iterator[FrameDetections]:
    with closing(results):
        for result in results:
            frame = result.frame
            assert frame is not None
            yield FrameDetections(
                frame.frame_index, frame.time, list(result.detections), frame.pixels
            )
