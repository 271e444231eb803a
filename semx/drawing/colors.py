"""The colors of classes."""

import colorsys
from collections.abc import Sequence

from semx.detection.results import Detection
from semx.drawing.palette import PALETTE

type Color = tuple[int, int, int]

BLACK: Color = (0, 0, 0)
WHITE: Color = (255, 255, 255)
# Hues that advance by the golden ratio stay far apart, however many there are.
_HUE_STEP = (5**0.5 - 1) / 2
# The first hue after the palette is violet, which the palette lacks.
_FIRST_HUE = 0.75
# Consecutive classes also differ in (saturation, value), since a hue alone is hard to match.
_SHADES = ((0.75, 1.0), (0.9, 0.9), (0.45, 1.0))
# The ITU-R BT.601 weights of red, green and blue.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# On a background with a lower luma, white text has more contrast than black.
_MIN_LUMA_FOR_BLACK_TEXT = 110


def get_class_color(class_index: int) -> Color:
    """Return the 8-bit RGB color of a class."""
    if class_index < len(PALETTE):
        red, green, blue = bytes.fromhex(PALETTE[class_index][1:])
        return red, green, blue
    step = class_index - len(PALETTE)
    hue = (_FIRST_HUE + step * _HUE_STEP) % 1
    channels = colorsys.hsv_to_rgb(hue, *_SHADES[step % len(_SHADES)])
    red, green, blue = (round(255 * channel) for channel in channels)
    return red, green, blue


def assign_class_colors(
    detections: Sequence[Detection], classes: Sequence[str] | None
) -> dict[str, Color]:
    """Return the color of each detected label, in the order of `classes`.

    Labels that are not in `classes` follow in sorted order.
    """
    detected_labels = {detection.label for detection in detections}
    labels = dict.fromkeys([*(() if classes is None else classes), *sorted(detected_labels)])
    return {
        label: get_class_color(index)
        for index, label in enumerate(labels)
        if label in detected_labels
    }


def get_text_color(background: Color) -> Color:
    luma = sum(weight * value for weight, value in zip(_LUMA_WEIGHTS, background, strict=True))
    return BLACK if luma >= _MIN_LUMA_FOR_BLACK_TEXT else WHITE
