"""Running a detection function over image files and video frames, in bounded memory."""

import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from semx.detection.results import Detection
from semx.errors import DataError
from semx.images import read_image
from semx.images.video import VideoFrame, estimate_frame_count, is_video, read_frames
from semx.outputs.rows import ImageDetections
from semx.parallel.workers import Workers, call_or_return_error

type DetectFunction = Callable[[np.ndarray], Sequence[Detection]]

# A decoded frame takes megabytes. Frames take similar times, so a short queue idles no core.
_FRAMES_PER_CORE = 2


class _TaskItems:
    """The image paths and the decoded frames of `paths`, read lazily.

    `origins` receives the path and the frame of each item, or the error that ended a video.
    """

    def __init__(self, paths: Sequence[Path], stride: int) -> None:
        self._paths, self._stride = paths, stride
        self.origins: deque[tuple[Path, VideoFrame | Exception | None]] = deque()
        self._item_count = sum(
            estimate_frame_count(path, stride) if is_video(path) else 1 for path in paths
        )

    def __length_hint__(self) -> int:
        return min(self._item_count, sys.maxsize)  # A corrupt header may state any count.

    def __iter__(self) -> Iterator[Path | np.ndarray]:
        for path in self._paths:
            if not is_video(path):
                self.origins.append((path, None))
                yield path
                continue
            try:
                for frame in read_frames(path, self._stride):
                    self.origins.append((path, frame))
                    yield frame.pixels
            except (DataError, OSError) as error:
                self.origins.append((path, error))


def stream_detections(
    detect: DetectFunction,
    paths: Sequence[Path],
    workers: Workers,
    stride: int,
    on_error: Callable[[Path, Exception], None],
) -> Generator[ImageDetections]:
    """Yield the result of each image and of every `stride`-th frame of each video, in order.

    `on_error` receives the path and the error of an unreadable file.
    """
    items = _TaskItems(paths, stride)
    task = functools.partial(call_or_return_error, functools.partial(_process_item, detect))
    queue_options = {"items_per_core": _FRAMES_PER_CORE} if any(map(is_video, paths)) else {}
    results = workers.distribute(task, items, "Detecting", holds_gil=True, **queue_options)

    def report_video_errors() -> None:
        while items.origins and isinstance(error := items.origins[0][1], Exception):
            on_error(items.origins.popleft()[0], error)

    with closing(results):
        for result in results:
            report_video_errors()
            path, frame = items.origins.popleft()
            assert not isinstance(frame, Exception)
            if isinstance(result, Exception):
                on_error(path, result)
            else:
                yield ImageDetections(str(path), *result, frame)
    report_video_errors()


def _process_item(
    detect: DetectFunction, item: os.PathLike[str] | np.ndarray
) -> tuple[tuple[int, ...], Sequence[Detection]]:
    pixels = item if isinstance(item, np.ndarray) else read_image(item)
    return pixels.shape, detect(pixels)
