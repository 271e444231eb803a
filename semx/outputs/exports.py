"""Exporting detections as a data set that a labeling tool imports.

An exporter's constructor checks the output paths, and `write` consumes the results one at a time.
Images are not copied, but each frame of a video is saved as an image.
"""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2

from semx.factors.errors import InvalidOptionError
from semx.images.video import is_video
from semx.outputs import coco, label_studio
from semx.outputs.paths import OutputLayout, check_distinct_paths, find_common_directory
from semx.outputs.rows import ImageDetections
from semx.outputs.voc import VocWriter
from semx.outputs.yolo import YoloWriter
from semx.storage.overwrite import OverwriteGuard

DIRECTORY_FORMATS = ("yolo", "voc")
FILE_FORMATS = ("coco-dataset", "label-studio")


class DirectoryExporter:
    """Writes an annotation file for each image of `inputs` to `directory`.

    Attributes
    ----------
    inputs : list of Path
        With `keep_edited`, the images whose annotation file is not semx's own are excluded.
    """

    def __init__(
        self,
        format_name: str,
        inputs: Sequence[Path],
        directory: Path,
        classes: Sequence[str],
        guard: OverwriteGuard,
        keep_edited: bool,
    ) -> None:
        self._layout, self._guard = OutputLayout(inputs, directory), guard
        self._writer = (
            YoloWriter(directory, classes, guard) if format_name == "yolo" else VocWriter(guard)
        )
        self._keep_edited = keep_edited
        check_distinct_paths(inputs, self._get_path)
        self.inputs = [
            source
            for source in inputs
            if is_video(source) or not self._is_kept(self._get_path(source))
        ]
        for image in (source for source in self.inputs if not is_video(source)):
            self._writer.check_path(self._get_path(image), image)

    def write(self, results: Iterable[ImageDetections]) -> None:
        for result in results:
            if result.frame is None:
                self._writer.write_result(self._get_path(Path(result.image)), result)
                continue
            frame_result = _save_frame(result, self._layout, self._guard)
            path = Path(frame_result.image).with_suffix(self._writer.suffix)
            if not self._is_kept(path):
                self._writer.write_result(path, frame_result)

    def _get_path(self, image: Path) -> Path:
        return self._layout.get_path(image, image.stem + self._writer.suffix)

    def _is_kept(self, path: Path) -> bool:
        return self._keep_edited and self._writer.is_edited(path)


class FileExporter:
    """Writes one JSON file at `path` for all of `inputs`.

    Attributes
    ----------
    image_directory : Path
        The deepest directory that contains all images and saved frames.
    """

    def __init__(
        self,
        format_name: str,
        inputs: Sequence[Path],
        path: Path,
        classes: Sequence[str],
        guard: OverwriteGuard,
    ) -> None:
        self._format_name, self._path, self._classes = format_name, path, classes
        self._guard, self.inputs = guard, inputs
        self._frame_layout = OutputLayout(inputs, path.parent / f"{path.stem}-frames")
        check_distinct_paths(filter(is_video, inputs), self._get_frame_prefix)
        self.image_directory = find_common_directory(
            self._get_frame_prefix(source) if is_video(source) else source for source in inputs
        )
        guard.check_output(path, self.image_directory)

    def write(self, results: Iterable[ImageDetections]) -> None:
        """Write the file, unless `results` is empty."""
        result_count = 0

        def iterate_images() -> Iterable[ImageDetections]:
            nonlocal result_count
            for result in results:
                result_count += 1
                is_frame = result.frame is not None
                yield _save_frame(result, self._frame_layout, self._guard) if is_frame else result

        directory = self._path.parent
        directory.mkdir(parents=True, exist_ok=True)
        if self._format_name == "coco-dataset":
            texts = coco.encode_dataset(
                iterate_images(), self._classes, self.image_directory, directory
            )
        else:
            texts = label_studio.encode_tasks(iterate_images(), self.image_directory)
        # The default directory for temporary files may be in memory.
        with tempfile.TemporaryFile(dir=directory) as file:
            file.writelines(map(str.encode, texts))
            if result_count:
                file.seek(0)
                self._guard.write_output_lines(self._path, file, self.image_directory)

    def _get_frame_prefix(self, video: Path) -> Path:
        return self._frame_layout.get_path(video, video.stem)


def make_exporter(
    format_name: str,
    inputs: Sequence[Path],
    output_path: Path,
    classes: Sequence[str],
    guard: OverwriteGuard,
    *,
    keep_edited: bool = False,
) -> DirectoryExporter | FileExporter:
    """Return the exporter of `format_name` for the images and videos `inputs`."""
    if format_name in DIRECTORY_FORMATS:
        return DirectoryExporter(format_name, inputs, output_path, classes, guard, keep_edited)
    if format_name in FILE_FORMATS:
        return FileExporter(format_name, inputs, output_path, classes, guard)
    names = ", ".join(DIRECTORY_FORMATS + FILE_FORMATS)
    raise InvalidOptionError(f"format must be one of {names}, got {format_name!r}")


def _save_frame(
    result: ImageDetections, layout: OutputLayout, guard: OverwriteGuard
) -> ImageDetections:
    """Save the frame of `result` as a JPEG file, and return the result for that file."""
    assert result.frame is not None
    video = Path(result.image)
    path = layout.get_path(video, f"{video.stem}_{result.frame.frame_index:06d}.jpg")
    pixels = cv2.cvtColor(result.frame.pixels, cv2.COLOR_RGB2BGR)
    guard.write_content(path, cv2.imencode(".jpg", pixels)[1].tobytes())
    return result._replace(image=str(path), frame=None)
