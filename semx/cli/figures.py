"""The figures that commands write."""

import io
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from semx.metrics.curves import ApRule
from semx.metrics.evaluation import Evaluation
from semx.plots.curves import plot_confusion, plot_precision_recall, plot_roc
from semx.storage.overwrite import OverwriteGuard

# The width of a figure.
_FIGURE_INCHES = 8
# At this resolution, `_FIGURE_INCHES` is about 1,000 pixels.
_DPI = 130
# A confusion matrix grows by one line of tick labels per class.
_INCHES_PER_CLASS = 0.11
# Bounds the memory for rendering a confusion matrix.
_MAX_MATRIX_INCHES = 30


def draw_evaluation(evaluation: Evaluation, rule: ApRule) -> Iterator[Figure]:
    """Yield the precision-recall curves, the ROC curves and the confusion matrices."""
    figure = Figure(figsize=(_FIGURE_INCHES, 5.5), layout="compressed")
    plot_precision_recall(evaluation, figure.subplots(), rule)
    yield figure

    figure = Figure(figsize=(_FIGURE_INCHES, 5.5), layout="compressed")
    plot_roc(evaluation, figure.subplots())
    yield figure

    matrix_inches = min(5 + _INCHES_PER_CLASS * len(evaluation.classes), _MAX_MATRIX_INCHES)
    figure = Figure(figsize=(2 * matrix_inches, matrix_inches), layout="compressed")
    image_axes, box_axes = figure.subplots(1, 2)
    plot_confusion(evaluation.confusion(), evaluation.classes, image_axes)
    image_axes.set_title("Images with one class")
    box_counts = evaluation.box_confusion(evaluation.min_score)
    plot_confusion(box_counts, [*evaluation.classes, "(background)"], box_axes)
    box_axes.set_title(f"Objects, at a minimum score of {evaluation.min_score:g}")
    yield figure


def save_figure(
    figure: Figure, path: Path, guard: OverwriteGuard, source: Path | None = None
) -> None:
    """Write a stamped PNG, PDF or SVG file. `source` is the image that `figure` shows, if any."""
    buffer = io.BytesIO()
    bounds = "tight" if figure.get_layout_engine() else None
    figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=_DPI, bbox_inches=bounds)
    guard.write_output(path, buffer.getvalue(), source)
