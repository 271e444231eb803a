"""``semx train``."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from semx.cli import options
from semx.cli.console import print_message, print_table
from semx.cli.dataset import load_datasets_with_summary
from semx.cli.inputs import collect_options, list_dataset_files

if TYPE_CHECKING:
    from semx.training.report import TrainingReport

_METRIC_FIELDS = ("objects", "ap", "precision", "recall", "f1")


def train(
    data: Annotated[
        list[Path],
        Argument(
            metavar="DATA...",
            help="Directories or annotation files. For an image in several, the last one applies.",
        ),
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="MODEL",
            help="The file to write.  [default: the model of --update]",
        ),
    ] = None,
    update: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Add new classes, new images or corrections to this model."),
    ] = None,
    preset: options.PresetName = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="semi-explicit, or a baseline: pictorial, naive-bayes, bag-of-words, "
            "implicit-shape, agarwal-roth or constellation.  [default: semi-explicit]",
        ),
    ] = None,
    graph: Annotated[
        str | None,
        Option(metavar="NAME", help="delaunay, none, star, tree, complete, or a fan: 2-fan."),
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="NAME", help="For dinov2: another hub name, or a directory.")
    ] = None,
    split: options.Split = None,
    classes: options.Classes = None,
    mirror: Annotated[
        bool | None, Option(help="Whether a mirror image has the same class.  [default: mirror]")
    ] = None,
    rotate: Annotated[
        bool | None,
        Option(help="For dinov2: also train on rotated images.  [default: for views from above]"),
    ] = None,
    partial_labels: Annotated[
        bool,
        Option(
            "--partial-labels",
            help="Objects without a box may be present; do not learn them as background.",
        ),
    ] = False,
    seed: Annotated[int, Option(min=0, metavar="N", help="Seeds the training.")] = 0,
    overwrite: options.Overwrite = False,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    cache: options.Cache = None,
) -> None:
    """Train a model on annotated images, or update one.

    Without --preset, dinov2 or sift is selected from the data.
    """
    from semx.detector import Detector
    from semx.model_file import MODEL_FILE
    from semx.presets import with_weights
    from semx.storage.overwrite import OverwriteGuard

    if (output := output or update) is None:
        raise BadParameter("required unless --update is passed", param_hint="'--output' / '-o'")
    settings = collect_options(
        mirror=mirror, seed=seed, n_jobs=jobs, progress=True, scheduler=scheduler, cache=cache
    )
    model_settings = collect_options(
        preset=preset, model=model, graph=graph, weights=weights, rotate=rotate
    )
    if update and model_settings:
        raise BadParameter(
            "the model of --update determines it", param_hint=f"'--{min(model_settings)}'"
        )
    if update:
        detector = Detector.load(update, **settings)
    else:
        if weights is not None:
            model_settings["preset"] = with_weights(
                preset or "dinov2", model_settings.pop("weights")
            )
        detector = Detector(**model_settings, **settings)
    guard = OverwriteGuard(itertools.chain([split], *map(list_dataset_files, data)), overwrite)
    guard.check_archive(output, MODEL_FILE.file_type)
    dataset = load_datasets_with_summary(data, split, classes, "train")
    fit = detector.update if update else detector.fit
    fit(dataset, partial_labels=partial_labels).save(output, overwrite=overwrite)
    if detector.training_report:
        _print_report(detector.training_report)
    print_message(f"Wrote {output}")


def _print_report(report: TrainingReport) -> None:
    if report.held_out:
        print_message(
            f"Held out in turn: {report.held_out_image_count} of the images or tiles. Precision "
            f"and recall are at a score of {report.held_out.min_score:g}, and AP at an IoU of 0.5."
        )
        print_table(report.held_out.format_rows(_METRIC_FIELDS))
    for note in report.notes:
        print_message(note)
