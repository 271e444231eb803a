"""``semx find``."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from semx.cli import detection_options as output
from semx.cli import options
from semx.cli.inputs import collect_options, parse_box


def find(
    image: Annotated[Path, Argument(metavar="IMAGE", help="The image that contains the boxes.")],
    boxes: Annotated[
        list[str],
        Option("--box", metavar="X0,Y0,X1,Y1", help="An exemplar, in pixels. Repeat it for more."),
    ],
    # An option takes one value, so the other paths after --in arrive as arguments.
    more_paths: Annotated[
        list[Path] | None, Argument(metavar="PATH", help="Further paths of --in.")
    ] = None,
    paths: Annotated[
        list[Path] | None,
        Option(
            "--in",
            metavar="PATH...",
            help="Search these images, directories or videos instead of IMAGE.",
        ),
    ] = None,
    label: Annotated[str, Option(metavar="NAME", help="The objects' class.")] = "object",
    min_score: Annotated[
        float, Option(metavar="S", help="The minimum score to report, from 0 to 1.")
    ] = 0.5,
    stride: output.Stride = 1,
    draw: output.Draw = None,
    output_format: output.Format = output.DetectionFormat.TABLE,
    out: output.Out = None,
    counts: output.Counts = False,
    keep_edited: output.KeepEdited = False,
    overwrite: options.Overwrite = False,
    weights: Annotated[
        str | None, Option(metavar="NAME", help="Another DINOv2 hub name, or a directory.")
    ] = None,
    jobs: options.Jobs = None,
    cache: options.Cache = None,
) -> None:
    """Find the objects like a few boxes, without a model."""
    from semx.cli.batch import detect_in_files, list_input_files
    from semx.cli.detection_writer import DetectionWriter
    from semx.data.dataset import Annotation
    from semx.exemplars.finder import ExemplarFinder
    from semx.factors.errors import InvalidOptionError
    from semx.images.video import is_video
    from semx.validation import check_min_score

    if more_paths and not paths:
        raise InvalidOptionError(
            f"expected one IMAGE, also got {more_paths[0]}; list other images after --in, "
            "and write each --box without spaces"
        )
    check_min_score(min_score)
    exemplars, label = list(map(parse_box, boxes)), Annotation(label).label
    settings = output.OutputOptions(
        output_format, out, draw, counts, stride, overwrite, keep_edited
    )
    files = list_input_files([*paths, *(more_paths or [])]) if paths else [image]
    writer = DetectionWriter(settings, files, [label], [image])

    finder_options = collect_options(weights=weights, n_jobs=jobs, cache=cache)
    finder = ExemplarFinder(image, exemplars, label=label, progress=True, **finder_options)
    # The cores share the files or, if there is only one image, its tiles.
    workers, is_batch = finder.workers, len(files) > 1 or is_video(files[0])
    finder.workers = replace(workers, n_jobs=1 if is_batch else jobs, progress=False)
    find_objects = functools.partial(finder.find, min_score=min_score)
    writer.write(
        detect_in_files(find_objects, writer.paths, workers, stride, prints_results=not out)
    )
