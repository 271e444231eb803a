"""The texts, font sizes and positions of an image's labels and legend."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from semx.boxes import Box
from semx.detection.results import Detection
from semx.drawing.colors import Color
from semx.drawing.layout import LabelLayout, Size
from semx.drawing.text import format_class_name, measure_text

# Smaller text is illegible.
_MIN_FONT_SIZE = 10
# The legend's font size relative to the image's longer side, so that it is legible when the image
# fits a screen. It is also the largest of any label.
_LEGEND_FONT_FRACTION = 1 / 70
_MIN_LEGEND_FONT_SIZE = 12
# A small object's font shrinks to this fraction of its size.
_FONT_TO_OBJECT_RATIO = 1 / 7
# A label's maximum area as a fraction of its box's, so that it cannot hide a missed object of the
# same size either.
_MAX_LABEL_FRACTION = 0.4
# A legend of many classes is omitted if it takes a larger fraction of the image's height.
_MAX_LEGEND_HEIGHT_FRACTION = 1 / 4


class Label(NamedTuple):
    """A text on a colored rectangle, in pixels."""

    text: str
    font_size: int
    color: Color
    box: Box


def lay_out_detection_labels(
    detections: Sequence[Detection],
    boxes: np.ndarray,
    colors: Mapping[str, Color],
    image_size: Size,
) -> list[Label]:
    """Return the legend's entries and the labels that fit, highest score first.

    `boxes` are the (n, 4) outlines of `detections`, inside an image of `image_size`.
    """
    if not detections:
        return []
    layout = LabelLayout(boxes, image_size)
    max_font_size = max(round(_LEGEND_FONT_FRACTION * max(image_size)), _MIN_LEGEND_FONT_SIZE)
    counts = Counter(detection.label for detection in detections)
    entries = [
        (f"{format_class_name(label)}: {counts[label]}", colors[label])
        for label in colors
        if counts[label]
    ]
    labels = _lay_out_legend(layout, entries, max_font_size, image_size)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    font_sizes = (_FONT_TO_OBJECT_RATIO * np.sqrt(areas)).clip(_MIN_FONT_SIZE, max_font_size)
    for index, detection in sorted(enumerate(detections), key=lambda item: -item[1].score):
        font_size, score_text = int(font_sizes[index]), f"{detection.score:.2f}"
        for text in (f"{format_class_name(detection.label)} {score_text}", score_text):
            width, height = measure_text(text, font_size)
            if width * height <= _MAX_LABEL_FRACTION * areas[index] and (
                label_box := layout.place_label(index, (width, height))
            ):
                labels.append(Label(text, font_size, colors[detection.label], label_box))
                break
    return labels


def lay_out_number_labels(
    numbers: Sequence[int], boxes: np.ndarray, color: Color, image_size: Size
) -> list[Label]:
    """Return a label with the number of each of the (n, 4) `boxes`, where it fits."""
    layout, labels = LabelLayout(boxes, image_size), []
    for index, text in enumerate(map(str, numbers)):
        if label_box := layout.place_label(index, measure_text(text, _MIN_FONT_SIZE)):
            labels.append(Label(text, _MIN_FONT_SIZE, color, label_box))
    return labels


def _lay_out_legend(
    layout: LabelLayout, entries: Sequence[tuple[str, Color]], font_size: int, image_size: Size
) -> list[Label]:
    """Return `entries` side by side, wrapped at the image's width, or none if they do not fit."""
    entry_boxes, x, y = [], 0, 0
    for text, _ in entries:
        width, height = measure_text(text, font_size)
        if x and x + width > image_size[0]:
            x, y = 0, y + height
        entry_boxes.append((x, y, x + width, y + height))
        x += width
    _, _, legend_width, legend_height = np.max(entry_boxes, axis=0).tolist()
    if legend_height > _MAX_LEGEND_HEIGHT_FRACTION * image_size[1]:
        return []
    if (legend_box := layout.place_legend((legend_width, legend_height))) is None:
        return []
    left, top = legend_box[:2]
    return [
        Label(text, font_size, color, (left + x0, top + y0, left + x1, top + y1))
        for (text, color), (x0, y0, x1, y1) in zip(entries, entry_boxes, strict=True)
    ]
