"""Boxes, markers and labels that adapt to the size at which a figure is rendered."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, Transform
from numpy.typing import ArrayLike

from semx.boxes import Box
from semx.drawing.colors import Color, get_text_color
from semx.drawing.detections import compute_line_widths
from semx.drawing.labels import Label
from semx.drawing.layout import Size
from semx.drawing.text import find_font_file, get_text_origin

# The layout is in CSS pixels, so that it does not depend on a figure's resolution.
_PIXELS_PER_INCH = 96
_POINTS_PER_PIXEL = 72 / _PIXELS_PER_INCH
# The markers of an object are hidden if they would cover a larger fraction of its box.
_MAX_MARKER_FRACTION = 0.2
# Above images and lines, and below a legend.
_OVERLAY_ZORDER = 3


class BoxOverlay(Artist):
    """Draws outlines of `boxes`, markers and labels, on axes from `show_image`.

    Parameters
    ----------
    boxes, colors : sequence
    points : sequence of (n, 2) arrays
        The positions of each box's markers.
    marker_style : dict
        Properties of `Line2D`, including ``markersize``. The color is the box's by default.
    lay_out_labels : callable
        Returns the labels, from the indices of the visible boxes, their (n, 4) outlines in pixels
        from the top-left corner of the axes, and the size of the axes.
    """

    def __init__(
        self,
        boxes: Sequence[Box],
        colors: Sequence[Color],
        points: Sequence[ArrayLike],
        marker_style: Mapping[str, Any],
        lay_out_labels: Callable[[np.ndarray, np.ndarray, Size], list[Label]],
    ) -> None:
        super().__init__()
        self.set(zorder=_OVERLAY_ZORDER, in_layout=False)
        self._boxes, self._colors = np.array(boxes, float).reshape(-1, 4), colors
        self._points = [np.reshape(box_points, (-1, 2)) for box_points in points]
        self._marker_style, self._lay_out_labels = marker_style, lay_out_labels

    def draw(self, renderer: RendererBase) -> None:
        ax = self.axes
        if not self.get_visible() or not isinstance(ax, Axes):
            return
        scale = ax.figure.dpi / _PIXELS_PER_INCH
        to_display = Affine2D().scale(scale, -scale).translate(ax.bbox.x0, ax.bbox.y1)
        to_pixels = ax.transData + to_display.inverted()
        axes_size = ax.bbox.width / scale, ax.bbox.height / scale
        for artist in self._iterate_artists(to_pixels, axes_size):
            artist.set_figure(ax.figure)
            artist.set_transform(to_display)
            artist.set_clip_box(ax.bbox)
            artist.draw(renderer)

    def _iterate_artists(self, to_pixels: Transform, axes_size: Size) -> Iterator[Artist]:
        """Yield the artists from back to front, in pixels from the top-left corner of the axes."""
        corners = to_pixels.transform(self._boxes.reshape(-1, 2)).reshape(-1, 2, 2)
        boxes = np.sort(corners, axis=1).reshape(-1, 4)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        line_widths = compute_line_widths(boxes, max(axes_size))
        margins = np.outer(line_widths, (-1, -1, 1, 1))
        outlines = (boxes + margins).clip(0, axes_size * 2)
        visible_indices = np.flatnonzero((outlines[:, 2:] > outlines[:, :2]).all(axis=1))
        marker_area = (self._marker_style["markersize"] / _POINTS_PER_PIXEL) ** 2
        for index in visible_indices[::-1]:
            color, points = self._colors[index], self._points[index]
            outline = _make_rectangle(boxes[index] + margins[index] / 2, color)
            outline.set(fill=False, linewidth=_POINTS_PER_PIXEL * line_widths[index])
            yield outline
            if 0 < marker_area * len(points) <= _MAX_MARKER_FRACTION * areas[index]:
                x, y = to_pixels.transform(points).T
                yield Line2D(x, y, linestyle="", color=_convert_color(color), **self._marker_style)
        for label in self._lay_out_labels(visible_indices, outlines[visible_indices], axes_size):
            yield _make_rectangle(label.box, label.color)
            yield _make_text(label)


def _make_rectangle(box: Box, color: Color) -> Rectangle:
    x0, y0, x1, y1 = box
    return Rectangle((x0, y0), x1 - x0, y1 - y0, color=_convert_color(color), linewidth=0)


def _make_text(label: Label) -> Text:
    x, y = np.add(label.box[:2], get_text_origin(label.font_size))
    font = FontProperties(
        fname=find_font_file(label.text), size=_POINTS_PER_PIXEL * label.font_size
    )
    color = _convert_color(get_text_color(label.color))
    return Text(x, y, label.text, color=color, fontproperties=font, parse_math=False, usetex=False)


def _convert_color(color: Color) -> tuple[float, float, float]:
    """Return matplotlib's representation of an 8-bit `color`."""
    return color[0] / 255, color[1] / 255, color[2] / 255
