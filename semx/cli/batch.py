"""Running a command over many images, so that an unreadable file does not stop the others."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from semx.cli.console import describe_error, print_message
from semx.data.dataset import warn_skipped
from semx.images import list_files, list_image_files, read_image
from semx.images.video import VIDEO_SUFFIXES
from semx.labeling.streams import DetectFunction, stream_detections
from semx.outputs.paths import make_absolute
from semx.outputs.rows import ImageDetections
from semx.parallel.workers import Workers, call_or_return_error


class FailureReporter:
    """Reports each failed image immediately, and sets the exit status at the end."""

    def __init__(self) -> None:
        self._has_failures = False

    def report_failure(self, image: object, error: Exception) -> None:
        self._has_failures, message = True, describe_error(error)
        print_message(f"semx: {message}" if str(image) in message else f"semx: {image}: {message}")

    def exit_on_failure(self) -> None:
        if self._has_failures:
            raise typer.Exit(1)


def map_images[Result](
    function: Callable[[np.ndarray], Result], images: Sequence[Path], workers: Workers, title: str
) -> Iterator[tuple[str, tuple[int, ...], Result]]:
    """Yield each image's name, shape and result in order, then exit with 1 if any image failed."""

    def process_image(image: Path) -> tuple[tuple[int, ...], Result]:
        pixels = read_image(image)
        return pixels.shape, function(pixels)

    workers, reporter = _configure_progress(workers), FailureReporter()
    results = workers.distribute(
        functools.partial(call_or_return_error, process_image), images, title, holds_gil=True
    )
    for result, image in zip(results, images, strict=True):
        if isinstance(result, Exception):
            reporter.report_failure(image, result)
        else:
            yield str(image), *result
    reporter.exit_on_failure()


def list_input_files(paths: Sequence[Path]) -> list[Path]:
    """Expand each directory in `paths` to its images or, if it has none, to its videos."""
    expanded_paths = []
    for path in paths:
        videos = list_files(path, VIDEO_SUFFIXES) if path.is_dir() else []
        has_only_videos = videos and not list_files(path)
        expanded_paths += videos if has_only_videos else [path]
        if not has_only_videos:
            warn_skipped("videos among images, which must be passed by name", videos)
    files_by_name: dict[str, Path] = {}
    for file in list_image_files(expanded_paths):
        files_by_name.setdefault(str(make_absolute(file)), file)
    return list(files_by_name.values())


def detect_in_files(
    detect: DetectFunction,
    paths: Sequence[Path],
    workers: Workers,
    stride: int = 1,
    *,
    prints_results: bool = True,
) -> Iterator[ImageDetections]:
    """Yield the result of each image and video frame, then exit with 1 if any file failed."""
    workers, reporter = _configure_progress(workers, prints_results), FailureReporter()
    yield from stream_detections(detect, paths, workers, stride, reporter.report_failure)
    reporter.exit_on_failure()


def _configure_progress(workers: Workers, prints_results: bool = True) -> Workers:
    # Results on the same terminal show the progress themselves, and would corrupt the bar.
    return replace(workers, progress=not (prints_results and sys.stdout.isatty()))
