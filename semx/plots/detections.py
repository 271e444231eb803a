"""Plots of detection boxes on an image."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from semx.detection.results import Detection
from semx.drawing.colors import Color, assign_class_colors
from semx.drawing.labels import Label, lay_out_detection_labels
from semx.drawing.layout import Size
from semx.images import ImageLike
from semx.plots.box_overlay import BoxOverlay
from semx.plots.image_axes import show_image

_PART_STYLE = {"marker": "o", "markersize": 4, "markeredgecolor": "black", "markeredgewidth": 0.6}


def plot_detections(
    image: ImageLike,
    detections: Sequence[Detection],
    ax: Axes | None = None,
    *,
    classes: Sequence[str] | None = None,
    parts: bool = True,
) -> Axes:
    """Draw boxes, labels and a legend as `draw_detections` does, and a dot at each part.

    Labels and dots that would cover a small object at the figure's size and zoom are omitted.
    Pass the model's `classes` to keep each class's color constant across images.
    """
    ax, detections = show_image(image, ax), list(detections)
    class_colors = assign_class_colors(detections, classes)
    colors = [class_colors[detection.label] for detection in detections]
    boxes = [detection.box for detection in detections]
    points = [list(detection.parts.values()) if parts else [] for detection in detections]
    lay_out_labels = functools.partial(_lay_out_visible_labels, detections, class_colors)
    ax.add_artist(BoxOverlay(boxes, colors, points, _PART_STYLE, lay_out_labels))
    return ax


def _lay_out_visible_labels(
    detections: Sequence[Detection],
    class_colors: Mapping[str, Color],
    visible_indices: np.ndarray,
    outlines: np.ndarray,
    axes_size: Size,
) -> list[Label]:
    visible_detections = [detections[index] for index in visible_indices]
    return lay_out_detection_labels(visible_detections, outlines, class_colors, axes_size)
