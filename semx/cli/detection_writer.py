"""Writing a stream of detections in the form that the output options select."""

import heapq
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from semx.cli.console import print_message
from semx.cli.detection_options import DetectionFormat, OutputOptions
from semx.cli.detection_tables import print_results
from semx.factors.errors import InvalidOptionError
from semx.images.video import is_video
from semx.outputs import coco, label_studio
from semx.outputs.annotated_media import MediaAnnotator
from semx.outputs.exports import DirectoryExporter, FileExporter, make_exporter
from semx.outputs.interrupts import defer_interruption
from semx.outputs.rows import ImageDetections
from semx.storage.overwrite import EDITED_REASON, OverwriteGuard


class DetectionWriter:
    """Writes the results for the images and videos `paths`. The constructor checks all outputs.

    Parameters
    ----------
    settings : OutputOptions
    paths : sequence of Path
    classes : sequence of str
        The model's labels, whose order determines the class indices and the colors.
    other_inputs : iterable of Path
        Further files that must not be replaced.
    reported_classes : sequence of str, optional
        The labels that can occur in the results; by default `classes`.

    Attributes
    ----------
    paths : sequence of Path
        The files to search, without those that ``--keep-edited`` skips.
    """

    def __init__(
        self,
        settings: OutputOptions,
        paths: Sequence[Path],
        classes: Sequence[str],
        other_inputs: Iterable[Path] = (),
        reported_classes: Sequence[str] | None = None,
    ) -> None:
        self._settings, self._classes, self.paths = settings, classes, paths
        self._reported_classes = reported_classes or classes
        _check_video_options(settings, next(filter(is_video, paths), None))
        guard = OverwriteGuard([*other_inputs, settings.coco_ids, *paths], settings.overwrite)
        self._annotator = settings.draw and MediaAnnotator(
            paths, settings.draw, classes, guard, has_video_output=not settings.uncertain
        )
        self._exporter = settings.out and self._make_exporter(settings.out, guard)
        if self._exporter and (skipped_count := len(paths) - len(self._exporter.inputs)):
            print_message(f"Skipped images with edited annotations: {skipped_count}")
            self.paths = self._exporter.inputs
        self._coco_ids = None
        if settings.coco_ids:
            self._coco_ids = coco.CocoIds.from_file(
                settings.coco_ids, paths, self._reported_classes
            )
        elif settings.output_format == DetectionFormat.COCO:
            print_message(
                "The IDs are generated. To score against a COCO file, pass --coco-ids FILE."
            )
            self._coco_ids = coco.CocoIds.from_order(paths, classes)

    def write(self, results: Iterable[ImageDetections]) -> None:
        """Consume `results`. An error in them, or Ctrl-C, is raised once the output is complete."""
        with ExitStack() as stack:
            results = stack.enter_context(defer_interruption(results))
            if count := self._settings.uncertain:
                results = heapq.nlargest(count, results, key=lambda item: item.uncertainty or 0)
            if self._annotator:
                results = stack.enter_context(closing(self._annotator.draw_results(results)))
            if self._exporter:
                self._exporter.write(results)
            elif self._coco_ids:
                coco.write_coco(results, self._coco_ids, sys.stdout)
            else:
                print_results(results, self._settings, self.paths, self._reported_classes)
            is_label_studio = self._settings.output_format == DetectionFormat.LABEL_STUDIO
            if is_label_studio and self._settings.out and self._settings.out.exists():
                self._print_label_studio_setup()

    def _make_exporter(self, out: Path, guard: OverwriteGuard) -> DirectoryExporter | FileExporter:
        format_name, keep_edited = self._settings.output_format, self._settings.keep_edited
        try:
            return make_exporter(
                format_name, self.paths, out, self._classes, guard, keep_edited=keep_edited
            )
        except FileExistsError as error:
            if out.is_dir() and EDITED_REASON in str(error) and not keep_edited:
                raise FileExistsError(f"{error}; --keep-edited skips edited labels") from error
            raise

    def _print_label_studio_setup(self) -> None:
        assert isinstance(self._exporter, FileExporter)
        directory = self._exporter.image_directory
        print_message(
            "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
            f"{label_studio.ROOT_VARIABLE}={label_studio.get_document_root(directory)}"
        )
        print_message(f"Add {directory} as a Local files storage, without syncing it.")
        print_message(f"Labeling interface: {label_studio.format_labeling_config(self._classes)}")


def _check_video_options(settings: OutputOptions, video: Path | None) -> None:
    if video is None and settings.stride > 1:
        raise InvalidOptionError(f"--stride {settings.stride} requires a video, got only images")
    if video and settings.output_format == DetectionFormat.COCO:
        raise InvalidOptionError(
            f"--format coco requires images, got the video {video}; use jsonl or coco-dataset"
        )
