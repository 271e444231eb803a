"""`export_detections`."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from semx.boxes import sort_corners
from semx.detection.results import Detection
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError
from semx.images import iterate_images, read_image
from semx.outputs.exports import make_exporter
from semx.outputs.interrupts import defer_interruption
from semx.outputs.paths import make_absolute
from semx.outputs.rows import ImageDetections
from semx.storage.overwrite import OverwriteGuard


def export_detections(
    images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    detections: Iterable[Sequence[Detection]],
    out: str | os.PathLike[str],
    *,
    format: str,
    classes: Sequence[str],
    overwrite: bool = False,
) -> None:
    """Write detections as a data set that a labeling tool imports, as ``semx detect`` does.

    After an error in `detections`, or Ctrl-C, the output contains the results so far.

    Parameters
    ----------
    images : directory, or iterable of paths
    detections : iterable of list of Detection
        A list for each image, such as the result of `Detector.detect_many`. It is read lazily.
    out : path
        A directory for "yolo" and "voc", and a JSON file for the other formats.
    format : {"yolo", "voc", "coco-dataset", "label-studio"}
    classes : sequence of str
        Every label that may occur, such as `Detector.classes`.
    overwrite : bool
        Whether to replace files that are not unedited outputs for the same images.
    """
    paths = []
    for image in iterate_images(images):
        if not isinstance(image, os.PathLike):
            raise InvalidOptionError(f"images must be paths, got {type(image).__name__}")
        paths.append(Path(image))
    if not paths:
        raise DataError("images must contain at least one image, got none")
    path, count = Counter(map(make_absolute, paths)).most_common(1)[0]
    if count > 1:
        raise DataError(f"images must be distinct, got {path} {count} times")
    classes = [classes] if isinstance(classes, str) else list(classes)
    exporter = make_exporter(format, paths, Path(out), classes, OverwriteGuard(paths, overwrite))
    with defer_interruption(_pair_results(paths, iter(detections), classes)) as results:
        exporter.write(results)


def _pair_results(
    paths: Sequence[Path], detection_lists: Iterator[Sequence[Detection]], classes: Sequence[str]
) -> Iterator[ImageDetections]:
    message = f"detections must have one list for each of the {len(paths)} images, got"
    for index, path in enumerate(paths):
        if (detections := next(detection_lists, None)) is None:
            raise InvalidOptionError(f"{message} {index}")
        if isinstance(detections, Detection):
            raise InvalidOptionError(f"{message} a flat list")
        # JSON has no encoding for NumPy's float32, which other detectors return.
        detections = [
            Detection(item.label, float(item.score), sort_corners(*map(float, item.box)))
            for item in detections
        ]
        if labels := {detection.label for detection in detections}.difference(classes):
            raise InvalidOptionError(f"classes must contain {min(labels)!r}, got {classes}")
        yield ImageDetections(str(path), read_image(path).shape, detections)
    if next(detection_lists, None) is not None:
        raise InvalidOptionError(f"{message} more")
