"""Images and videos with their detections drawn in."""

import itertools
import uuid
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np

from semx.drawing.detections import draw_detections
from semx.drawing.encoding import encode_png
from semx.errors import DataError
from semx.images import read_image
from semx.images.video import get_opencv_path, is_video
from semx.outputs.paths import OutputLayout
from semx.outputs.rows import ImageDetections
from semx.storage.overwrite import OverwriteGuard
from semx.storage.provenance import MP4_STAMP_HEADER

# MPEG-4 Part 2. OpenCV's wheels have no H.264 encoder, and VP9 is slower than detection.
_CODEC = "mp4v"
# The codec's time base has 16 bits, which limits the precision and the range of frame rates.
_FRAME_RATE_DECIMALS = 2
_MIN_FRAME_RATE = 0.01
_MAX_FRAME_RATE = 600.0


class VideoWriter:
    """Encodes RGB frames to a temporary file, which `save` turns into a stamped MP4 file."""

    def __init__(self, path: Path, source: Path, guard: OverwriteGuard) -> None:
        self._path, self._source, self._guard = path, source, guard
        # OpenCV selects the container by the suffix.
        self._temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial.mp4")
        self._encoder: cv2.VideoWriter | None = None

    def write_frame(self, pixels: np.ndarray, frame_rate: float) -> None:
        # Chroma subsampling needs an even size, and OpenCV would crop to it.
        height, width = pixels.shape[:2]
        pixels = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        if self._encoder is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            frame_rate = min(max(frame_rate, _MIN_FRAME_RATE), _MAX_FRAME_RATE)
            self._encoder = cv2.VideoWriter(
                get_opencv_path(self._temporary_path),
                cv2.CAP_FFMPEG,
                cv2.VideoWriter.fourcc(*_CODEC),
                round(frame_rate, _FRAME_RATE_DECIMALS),
                pixels.shape[1::-1],
            )
        if not self._encoder.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)):
            raise OSError(f"{self._path}: OpenCV cannot write a frame of {width}x{height} pixels")

    def save(self) -> None:
        """Write the output file, unless there are no frames."""
        if self._encoder is not None:
            self._encoder.release()
            with self._temporary_path.open("a+b") as file:
                file.write(MP4_STAMP_HEADER)
                file.seek(0)
                self._guard.write_output_lines(self._path, file, self._source)

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.release()
            self._temporary_path.unlink(missing_ok=True)


def draw_video(
    results: Iterable[ImageDetections], classes: Sequence[str], writer: VideoWriter
) -> Generator[ImageDetections]:
    """Draw and yield the frames of one video. The file is saved after an interruption too."""
    with closing(writer):
        try:
            for result in results:
                assert result.frame is not None
                pixels = draw_detections(result.frame.pixels, result.detections, classes)
                writer.write_frame(pixels, result.frame.frame_rate)
                yield result
        except GeneratorExit, KeyboardInterrupt, DataError:
            writer.save()
            raise
        writer.save()


class MediaAnnotator:
    """Draws each of `inputs` to a file in `directory`. The constructor checks those paths.

    If `has_video_output` is false, each frame of a video becomes an image.
    """

    def __init__(
        self,
        inputs: Sequence[Path],
        directory: Path,
        classes: Sequence[str],
        guard: OverwriteGuard,
        *,
        has_video_output: bool = True,
    ) -> None:
        self._layout = OutputLayout(inputs, directory)
        self._classes, self._guard, self._has_video_output = classes, guard, has_video_output
        for source in inputs:
            if has_video_output or not is_video(source):
                guard.check_output(self._get_path(source), source)

    def draw_results(self, results: Iterable[ImageDetections]) -> Generator[ImageDetections]:
        """Yield `results`, and draw them."""
        for name, group in itertools.groupby(results, lambda result: result.image):
            source = Path(name)
            if is_video(source) and self._has_video_output:
                writer = VideoWriter(self._get_path(source), source, self._guard)
                yield from draw_video(group, self._classes, writer)
                continue
            for result in group:
                yield result
                self._draw_image(result, source)

    def _get_path(self, source: Path) -> Path:
        suffix = ".mp4" if is_video(source) else ".png"
        return self._layout.get_path(source, f"{source.name}.detections{suffix}")

    def _draw_image(self, result: ImageDetections, source: Path) -> None:
        if frame := result.frame:
            name = f"{source.name}.{frame.frame_index:06d}.detections.png"
            path, pixels = self._layout.get_path(source, name), frame.pixels
        else:
            path, pixels = self._get_path(source), read_image(source)
        pixels = draw_detections(pixels, result.detections, self._classes)
        self._guard.write_output(path, encode_png(pixels), source)
