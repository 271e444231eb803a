"""Plots of an evaluation's curves and confusion matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from semx.drawing.palette import PALETTE
from semx.metrics.curves import ApRule
from semx.metrics.evaluation import Evaluation
from semx.plots.style import BLUE, add_legend, get_color, get_or_create_axes

_LINE_STYLES = ("-", "--", ":")
# With more classes than distinct line styles, all curves share one style and have no legend.
_MAX_LEGEND_CLASSES = len(PALETTE) * len(_LINE_STYLES)
# With more classes, the counts do not fit in the cells of a confusion matrix.
_MAX_ANNOTATED_CLASSES = 25

_Curve = tuple[str, np.ndarray, np.ndarray]


def plot_precision_recall(
    evaluation: Evaluation, ax: Axes | None = None, rule: ApRule = "coco"
) -> Axes:
    """Draw a curve for each class that has objects in the data."""
    curves = {}
    for class_index, label in enumerate(evaluation.classes):
        if (curve := evaluation.precision_recall(label)) is not None:
            name = f"{label}  (AP {curve.average_precision(rule):.2f})"
            initial_precision = curve.precision[:1] if len(curve.precision) else [0]
            curves[class_index] = (
                name,
                np.r_[0, curve.recall],
                np.r_[initial_precision, curve.precision],
            )
    ax = _plot_curves(curves, ax, "Needs annotated objects")
    ax.set(title="Detection", xlabel="Recall", ylabel="Precision")
    return ax


def plot_roc(evaluation: Evaluation, ax: Axes | None = None, stage: str = "scores") -> Axes:
    """Draw a curve for each class that has both positive and negative images."""
    curves = {}
    for class_index, label in enumerate(evaluation.classes):
        if (curve := evaluation.roc(label, stage)) is not None:
            curves[class_index] = f"{label}  (area {curve.area():.2f})", curve.fpr, curve.tpr
    ax = _plot_curves(curves, ax, "Needs images with and without a class")
    ax.plot([0, 1], [0, 1], color="0.8", linewidth=1, zorder=1)
    ax.set(title="Classification", xlabel="False positive rate", ylabel="True positive rate")
    return ax


def plot_confusion(counts: np.ndarray, labels: Sequence[str], ax: Axes | None = None) -> Axes:
    """Draw `counts` with a row per true class. Color shows a cell's fraction of its row."""
    ax = get_or_create_axes(ax)
    row_fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
    show_counts = len(labels) <= _MAX_ANNOTATED_CLASSES
    text_style: dict[str, Any] = {"parse_math": False, "fontsize": 9 if show_counts else 6}
    ax.set_xticks(
        range(len(labels)), labels, rotation=45 if show_counts else 90, ha="right", **text_style
    )
    ax.set_yticks(range(len(labels)), labels, **text_style)
    for row, column in np.argwhere(counts) if show_counts else ():
        text_color = "white" if row_fractions[row, column] > 0.5 else "black"
        ax.text(
            column,
            row,
            str(counts[row, column]),
            color=text_color,
            ha="center",
            va="center",
            **text_style,
        )
    ax.set(xlabel="Predicted", ylabel="True")
    return ax


def _plot_curves(curves: dict[int, _Curve], ax: Axes | None, empty_message: str) -> Axes:
    """Draw `curves`, which are keyed by class index so that styles match across figures."""
    ax, show_legend = get_or_create_axes(ax), len(curves) <= _MAX_LEGEND_CLASSES
    lines = []
    for class_index, (_, x, y) in curves.items():
        line_style = _LINE_STYLES[class_index // len(PALETTE) % len(_LINE_STYLES)]
        if show_legend:
            lines += ax.plot(x, y, color=get_color(class_index), linestyle=line_style)
        else:
            ax.plot(x, y, color=BLUE, alpha=0.2, linewidth=1)
    names = [name for name, _, _ in curves.values()]
    add_legend(ax, lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    if not curves:
        ax.text(0.5, 0.5, empty_message, ha="center", backgroundcolor="white")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.grid(color="0.93")
    return ax
