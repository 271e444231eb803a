"""The paper's Figures 1 to 4 for one image, on one page."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from semx.boxes import Box, get_box_aspect, get_box_size, make_box_from_corners
from semx.detection.trace import Trace
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError
from semx.images import ImageLike, load_image
from semx.plots.image_axes import zoom_to_box
from semx.plots.parts import plot_found_parts, plot_parts
from semx.plots.votes import plot_heat_map, plot_scores, plot_votes

if TYPE_CHECKING:
    from semx.detector import Detector

# Lower-scoring centers that are shown with the objects, for comparison.
_EXTRA_CENTER_COUNT = 3
# In a wider region, an object's candidates and parts would merge and hide it.
_MAX_ZOOM_OBJECT_SIZES = 5
# Three panels fill a 12-inch page.
_PANEL_WIDTH_INCHES = 4.0
# The space for a panel's title and legend.
_CAPTION_HEIGHT_INCHES = 0.6
# The minimum height / width of a panel, so that a very wide image stays readable.
_MIN_HEIGHT_RATIO = 0.4
# The maximum height / width of a panel, so that a very narrow image fits the page.
_MAX_HEIGHT_RATIO = 1.5


def plot_explanation(
    image: ImageLike,
    trace: Trace,
    detector: "Detector",
    figure: Figure | None = None,
    *,
    min_score: float = 0.5,
    part: int | None = None,
) -> Figure:
    """Fill a figure with six panels, from the part graph to the scores. It sets the figure's size.

    Parameters
    ----------
    image : path or array
    trace : Trace
        From ``detector.trace(image, label)``.
    detector : Detector
    figure : Figure, optional
    min_score : float
        The score threshold for an object. The top detection is drawn even below it.
    part : int, optional
        Draw the candidates of this part only.
    """
    if not trace.detections:
        raise DataError("nothing to explain: no part of this class has a candidate in the image")
    pixels, top_detection = load_image(image), trace.detections[0]
    graph = detector.part_graph(top_detection.label, top_detection.view)
    if part is not None and part not in graph:
        raise InvalidOptionError(
            f"part must be between 0 and {len(graph) - 1} for this view of "
            f"{top_detection.label!r}, got {part}"
        )
    object_count = sum(detection.score >= min_score for detection in trace.detections)
    object_trace = trace.best(max(object_count, 1))
    extended_trace = trace.best(max(object_count, 1) + _EXTRA_CENTER_COUNT)

    if figure is None:
        import matplotlib.pyplot as plt  # Selects a GUI backend, unlike Figure().

        figure = plt.figure()
    region = _compute_zoom_region([detection.box for detection in object_trace.detections])
    # The first row is zoomed to the objects, and the second shows the full image.
    image_height_ratio = float(
        np.clip(pixels.shape[0] / pixels.shape[1], _MIN_HEIGHT_RATIO, _MAX_HEIGHT_RATIO)
    )
    zoom_height_ratio = float(
        np.clip(1 / get_box_aspect(region), _MIN_HEIGHT_RATIO, max(image_height_ratio, 1))
    )
    figure.set_size_inches(
        3 * _PANEL_WIDTH_INCHES,
        _PANEL_WIDTH_INCHES * (zoom_height_ratio + image_height_ratio) + 2 * _CAPTION_HEIGHT_INCHES,
    )
    figure.set_layout_engine("constrained")
    axes = figure.subplots(2, 3, height_ratios=(zoom_height_ratio, image_height_ratio)).ravel()
    plot_parts(graph, axes[0], image=pixels, box=top_detection.box)
    plot_votes(pixels, object_trace, axes[1], part=part)
    plot_found_parts(pixels, object_trace.detections, detector, axes[2])
    for ax, box in zip(axes, (top_detection.box, region, region), strict=False):
        zoom_to_box(ax, box, zoom_height_ratio)
    plot_heat_map(pixels, extended_trace, axes[3], filtered=False)
    plot_heat_map(pixels, extended_trace, axes[4])
    plot_scores(extended_trace, axes[5]).set_box_aspect(image_height_ratio)
    # On the right, the scores' axis does not widen the gap between two columns of images.
    axes[5].yaxis.set(ticks_position="right", label_position="right")
    view_suffix = f" ({top_detection.view})" if len(detector.views(top_detection.label)) > 1 else ""
    titles = (
        f"The {len(graph)} parts of {top_detection.label}{view_suffix}",
        _format_votes_title(object_trace, part),
        "Detected parts" if object_count else "Parts of the top proposal (below min_score)",
        "Votes of all candidates",
        "Votes after the belief filter",
        "Score at each center",
    )
    for ax, letter, title in zip(axes, "abcdef", titles, strict=True):
        ax.set_title(f"({letter}) {title}", loc="left", size=11, parse_math=False)
    return figure


def _compute_zoom_region(boxes: Sequence[Box]) -> Box:
    """Return the bounding box of `boxes`, or in a wide crowd of those near the first one."""
    corners = np.reshape(boxes, (-1, 2, 2))
    max_extent = _MAX_ZOOM_OBJECT_SIZES * get_box_size(boxes[0])
    if np.ptp(corners, axis=(0, 1)).max() > max_extent:
        is_near = (abs(corners - corners[0].mean(axis=0)) <= max_extent / 2).all(axis=(1, 2))
        is_near[0] = True
        corners = corners[is_near]
    return make_box_from_corners(corners.min(axis=(0, 1)), corners.max(axis=(0, 1)))


def _format_votes_title(trace: Trace, part: int | None) -> str:
    voters = np.concatenate(
        [
            network.voters if part is None else network.voters[network.parts == part]
            for network in trace.networks
        ]
    )
    part_suffix = "" if part is None else f" for part {part}"
    return f"{voters.sum()} of {len(voters)} candidates{part_suffix} vote"
