"""``semx detect``."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from semx.cli import detection_options as output
from semx.cli import options
from semx.cli.console import print_message
from semx.cli.inputs import collect_options, load_detector, parse_classes

if TYPE_CHECKING:
    from semx.outputs.rows import ImageDetections


def detect(
    model: options.ModelPath,
    paths: Annotated[
        list[Path], Argument(metavar="PATH", help="Images, directories of them, or videos.")
    ],
    min_score: Annotated[
        float, Option(metavar="S", help="The minimum score to report, from 0 to 1.")
    ] = 0.5,
    classes: Annotated[str | None, Option(metavar="A,B", help="The classes to report.")] = None,
    resolution: options.Resolution = None,
    stride: output.Stride = 1,
    inference: options.Inference = None,
    draw: output.Draw = None,
    output_format: output.Format = output.DetectionFormat.TABLE,
    out: output.Out = None,
    counts: output.Counts = False,
    uncertain: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Output only the N images most worth labeling next."),
    ] = None,
    coco_ids: Annotated[
        Path | None, Option(metavar="FILE", help="The COCO file whose IDs --format coco uses.")
    ] = None,
    keep_edited: output.KeepEdited = False,
    overwrite: options.Overwrite = False,
    max_detections: options.MaxDetections = None,
    max_classes: options.MaxClasses = 30,
    min_size: options.MinSize = None,
    max_size: options.MaxSize = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    cache: options.Cache = None,
) -> None:
    """Detect objects in images and videos."""
    from semx.cli.batch import detect_in_files, list_input_files
    from semx.cli.detection_writer import DetectionWriter
    from semx.labeling.uncertainty import (
        MIN_CANDIDATE_SCORE,
        add_uncertainty,
        remove_training_images,
    )

    settings = output.OutputOptions(
        output_format, out, draw, counts, stride, overwrite, keep_edited, coco_ids, uncertain
    )
    detector = load_detector(model, inference, jobs, scheduler, cache)
    labels = None if classes is None else parse_classes(classes, detector.classes)
    search_options = collect_options(
        min_score=min_score,
        classes=labels,
        resolution=resolution,
        max_detections=max_detections,
        max_classes=max_classes,
        min_size=min_size,
        max_size=max_size,
    )
    detector.options(**search_options)  # Raises before any output if an option is invalid.
    writer = DetectionWriter(settings, list_input_files(paths), detector.classes, [model], labels)

    if uncertain:
        search_options["min_score"] = min(min_score, MIN_CANDIDATE_SCORE)
    detect_objects = functools.partial(detector.detect, **search_options)
    results = detect_in_files(
        detect_objects,
        writer.paths,
        detector.workers,
        stride,
        prints_results=not (out or uncertain),
    )
    if uncertain:
        results = add_uncertainty(remove_training_images(results, detector), min_score)
    if min_score > 0 and max_detections:
        results = _report_truncation(results, max_detections)
    writer.write(results)


def _report_truncation(
    results: Iterable[ImageDetections], max_detections: int
) -> Iterator[ImageDetections]:
    """Report each file that reaches the limit, which may be below the object count."""
    reported_name = None
    for result in results:
        yield result
        if len(result.detections) == max_detections > 1 and result.image != reported_name:
            reported_name = result.image
            print_message(
                f"{result.image}: stopped at {max_detections} detections; "
                "increase --max-detections for more"
            )
