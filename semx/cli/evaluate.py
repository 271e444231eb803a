"""``semx evaluate``."""

import itertools
import math
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from semx.cli import options
from semx.cli.console import print_message, print_table
from semx.cli.dataset import load_dataset_with_summary
from semx.cli.inputs import collect_options, list_dataset_files, load_detector
from semx.cli.records import Record, write_records

if TYPE_CHECKING:
    from semx.metrics.curves import ApRule
    from semx.metrics.evaluation import Evaluation
    from semx.metrics.report import DetectionReport

_FIGURE_NAMES = ("precision-recall.png", "roc.png", "confusion.png")
_ERROR_SHEET_NAME = "errors.png"
_HEADER = ("class", "objects", "AP", "equal-error recall", "ROC area", "ROC area, ranking only")
_SUMMARY_FIELDS = ("ap", "equal_error_recall", "roc_area", "ranking_roc_area")
# The fields of `DetectionMetrics` that the first table lacks: without a threshold, and with one.
_CURVE_FIELDS = ("ap75", "ap50_95", "best_threshold", "best_f1")
_THRESHOLD_FIELDS = ("precision", "recall", "f1", "count_mae", "count_bias")


class ApRuleChoice(StrEnum):
    COCO = "coco"
    VOC11 = "voc11"
    AREA = "area"


def evaluate(
    model: options.ModelPath,
    data: options.DataPath,
    split: options.Split = None,
    classes: options.Classes = None,
    min_score: Annotated[
        float,
        Option(metavar="S", help="The threshold of precision, recall, F1, counts and errors.png."),
    ] = 0.5,
    inference: options.Inference = None,
    ap_rule: Annotated[
        ApRuleChoice, Option(help="Average precision over 101 recall levels, 11, or all.")
    ] = ApRuleChoice.COCO,
    classify: Annotated[
        bool, Option(help="Whether to also classify each image, for the ROC areas and accuracy.")
    ] = True,
    out: options.OutputDirectory = Path("semx-evaluation"),
    overwrite: options.Overwrite = False,
    output_format: options.OutputFormat = options.RecordFormat.TABLE,
    max_detections: options.MaxDetections = None,
    max_classes: options.MaxClasses = 30,
    min_size: options.MinSize = None,
    max_size: options.MaxSize = None,
    resolution: options.Resolution = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    cache: options.Cache = None,
) -> None:
    """Evaluate a model on annotated images, and draw its curves and worst errors."""
    import semx
    from semx.cli.batch import FailureReporter
    from semx.cli.figures import draw_evaluation, save_figure
    from semx.drawing.encoding import encode_png
    from semx.storage.overwrite import OverwriteGuard

    detector = load_detector(model, inference, jobs, scheduler, cache)
    search_options = collect_options(
        max_detections=max_detections,
        max_classes=max_classes,
        min_size=min_size,
        max_size=max_size,
        resolution=resolution,
    )
    detector.options(min_score=min_score, **search_options)  # Raises before the data is read.
    guard = OverwriteGuard(itertools.chain([model, split], list_dataset_files(data)), overwrite)
    for name in (*_FIGURE_NAMES, _ERROR_SHEET_NAME):
        guard.check_output(out / name)

    dataset = load_dataset_with_summary(data, split, classes, "test")
    reporter = FailureReporter()
    rule: ApRule = ap_rule.value
    evaluation = semx.evaluate(
        detector,
        dataset,
        classify=classify,
        progress=True,
        on_error=reporter.report_failure,
        **search_options,
    )
    evaluation = selection = replace(evaluation, min_score=min_score)
    if classes is not None:
        # The other classes' annotations were dropped, so their detections are no false positives.
        labels = [label for label in evaluation.classes if evaluation.object_count(label)]
        selection = replace(evaluation, classes=labels or evaluation.classes)
    report = selection.compute_report(rule=rule)
    records = _make_records(evaluation, report, rule)
    write_records(
        output_format, records, list(records[-1]), lambda _: _print_tables(evaluation, report, rule)
    )
    for figure, name in zip(draw_evaluation(evaluation, rule), _FIGURE_NAMES, strict=True):
        save_figure(figure, out / name, guard)
    guard.write_output(out / _ERROR_SHEET_NAME, encode_png(selection.draw_errors()))
    print_message(f"Wrote {', '.join(_FIGURE_NAMES)} and {_ERROR_SHEET_NAME} in {out}")
    reporter.exit_on_failure()


def print_evaluation(evaluation: Evaluation, rule: ApRule = "coco") -> None:
    """Print each class's AP and ROC areas, and the accuracy if there are several classes."""
    from semx.metrics.report import format_metric

    rows = [list(_HEADER)]
    for record in _make_summary_records(evaluation, rule):
        label, object_count, *metrics = list(record.values())[: len(_HEADER)]
        rows.append([label or "mean", str(object_count), *map(format_metric, metrics)])
    print_table(rows)
    if len(evaluation.classes) > 1:
        print(
            f"\nTop-1 accuracy {format_metric(evaluation.accuracy())} "
            f"(ranking stage alone {format_metric(evaluation.accuracy('ranking_scores'))}, "
            f"shape stage alone {format_metric(evaluation.accuracy('shape_scores'))})"
        )


def _print_tables(evaluation: Evaluation, report: DetectionReport, rule: ApRule) -> None:
    print_evaluation(evaluation, rule)
    print()
    print_table(report.format_rows(_CURVE_FIELDS))
    print(f"\nAt a minimum score of {report.min_score:g}:")
    print_table(report.format_rows(_THRESHOLD_FIELDS))


def _make_summary_records(evaluation: Evaluation, rule: ApRule) -> list[Record]:
    """Return the first table's record of each class, and one without a label for the means."""
    from semx.metrics.report import compute_finite_mean

    class_metrics = [evaluation.figures(label, rule) for label in evaluation.classes]
    records = [
        {"label": label, "objects": evaluation.object_count(label)}
        | {name: metrics[name] for name in _SUMMARY_FIELDS}
        for label, metrics in zip(evaluation.classes, class_metrics, strict=True)
    ]
    mean_record = {"label": None, "objects": sum(map(evaluation.object_count, evaluation.classes))}
    means = {
        name: compute_finite_mean([metrics[name] for metrics in class_metrics])
        for name in _SUMMARY_FIELDS
    }
    return [*records, mean_record | means | {"accuracy": evaluation.accuracy()}]


def _make_records(evaluation: Evaluation, report: DetectionReport, rule: ApRule) -> list[Record]:
    """Return the summary records, followed by the other fields of `report`. NaN becomes None."""
    records: list[Record] = []
    for summary in _make_summary_records(evaluation, rule):
        metrics = (
            report.overall if summary["label"] is None else report.by_class.get(summary["label"])
        )
        record = dict(summary)
        for name in (*_CURVE_FIELDS, *_THRESHOLD_FIELDS):
            record[name] = getattr(metrics, name) if metrics else None
        records.append(
            {
                name: None if isinstance(value, float) and math.isnan(value) else value
                for name, value in record.items()
            }
        )
    return records
