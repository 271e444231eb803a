"""Boxes, labels and a legend, drawn into an image at its own resolution."""

from collections.abc import Sequence

import numpy as np

from semx.boxes import sort_corners
from semx.detection.results import Detection
from semx.drawing.colors import Color, assign_class_colors
from semx.drawing.labels import lay_out_detection_labels
from semx.drawing.text import render_text
from semx.images import ImageLike, convert_to_rgb, load_image

# A large box's line width relative to the image's longer side, so that it is visible when the
# image fits a screen, and its minimum in pixels.
_LARGE_LINE_FRACTION = 1 / 600
_MIN_LARGE_LINE_WIDTH = 2
# A small object's line shrinks to this fraction of its size.
_LINE_TO_OBJECT_RATIO = 1 / 20


def draw_detections(
    image: ImageLike, detections: Sequence[Detection], classes: Sequence[str] | None = None
) -> np.ndarray:
    """Return a copy of an image with the boxes of `detections`, as RGB at the same resolution.

    A box is outlined from outside in its class's color, and a legend counts each class. A label
    shows the class and the score, or only the score beside a small box. It is omitted where it
    would cover a small object or another label.

    Parameters
    ----------
    image : path or array
    detections : sequence of Detection
    classes : sequence of str, optional
        The model's classes, which keep each class's color constant across images.
    """
    canvas = convert_to_rgb(load_image(image)).copy()
    height, width = canvas.shape[:2]
    detections = list(detections)
    colors = assign_class_colors(detections, classes)
    boxes = np.array([sort_corners(*detection.box) for detection in detections], float).reshape(
        -1, 4
    )
    boxes = np.rint(boxes.clip(0, [width, height] * 2)).astype(int)
    line_widths = compute_line_widths(boxes, max(width, height))
    # At the image's border, the outline moves inside the box.
    outlines = (boxes + np.outer(line_widths, (-1, -1, 1, 1))).clip(0, [width, height] * 2)
    for index in np.argsort([detection.score for detection in detections]):
        draw_outline(canvas, outlines[index], line_widths[index], colors[detections[index].label])
    for label in lay_out_detection_labels(detections, outlines, colors, (width, height)):
        paste_patch(canvas, render_text(label.text, label.font_size, label.color), *label.box[:2])
    return canvas


def compute_line_widths(boxes: np.ndarray, max_image_dimension: float) -> np.ndarray:
    """Return the line width in pixels of each of the (n, 4) `boxes`."""
    max_width = max(round(_LARGE_LINE_FRACTION * max_image_dimension), _MIN_LARGE_LINE_WIDTH)
    object_sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    return np.rint(_LINE_TO_OBJECT_RATIO * object_sizes).clip(1, max_width).astype(int)


def draw_outline(canvas: np.ndarray, box: np.ndarray, line_width: int, color: Color) -> None:
    """Fill the outermost `line_width` pixels of an integer `box` inside `canvas`."""
    region = canvas[box[1] : box[3], box[0] : box[2]]
    region[:line_width] = region[-line_width:] = color
    region[:, :line_width] = region[:, -line_width:] = color


def paste_patch(canvas: np.ndarray, patch: np.ndarray, x: float, y: float) -> None:
    canvas[int(y) : int(y) + patch.shape[0], int(x) : int(x) + patch.shape[1]] = patch
