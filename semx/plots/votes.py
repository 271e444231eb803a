"""Plots of candidates, their beliefs and votes, and the vote density."""

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from semx.boxes import get_box_size
from semx.detection.trace import SolvedNetwork, Trace
from semx.detection.voting import BANDWIDTH, compute_vote_map
from semx.drawing.colors import WHITE
from semx.drawing.labels import Label, lay_out_number_labels
from semx.drawing.layout import Size
from semx.images import ImageLike
from semx.plots.box_overlay import BoxOverlay
from semx.plots.image_axes import show_image
from semx.plots.style import BLUE, VERMILION, add_legend, get_or_create_axes

# A voter's marker area in square points, at beliefs of 0 and 1.
_MARKER_AREA_RANGE = (8, 70)
# With more arrows in one network, they become thinner so that the candidates stay visible.
_MAX_FULL_WIDTH_ARROWS = 30
# The heat map's opacity at zero density and at its peak; the image stays visible below it.
_OPACITY_RANGE = (0.55, 0.9)
# The heat map's cells along the image's longer side; about one per pixel of a panel.
_HEAT_MAP_RESOLUTION = 400
# With more bars, their labels would overlap.
_MAX_LABELED_BARS = 10
_CENTER_STYLE = {"marker": "P", "markersize": 7, "markerfacecolor": "black", "markeredgewidth": 0.6}


def plot_votes(
    image: ImageLike,
    networks: Trace | SolvedNetwork,
    ax: Axes | None = None,
    *,
    part: int | None = None,
) -> Axes:
    """Draw candidates, sized by belief, and each voter's arrow: the paper's Figure 2.

    With `part`, only that part's candidates are drawn.
    """
    ax = show_image(image, ax, is_faded=True)
    for solved_network in networks.networks if isinstance(networks, Trace) else [networks]:
        part_mask = (
            np.ones(len(solved_network.parts), bool)
            if part is None
            else solved_network.parts == part
        )
        voter_mask = part_mask & solved_network.voters
        voter_positions = solved_network.positions[voter_mask]
        beliefs = solved_network.beliefs[voter_mask]
        x, y = solved_network.positions[part_mask & ~voter_mask].T
        ax.scatter(x, y, s=7, color=BLUE, linewidths=0)
        arrow_count = max(len(voter_positions), _MAX_FULL_WIDTH_ARROWS)
        ax.quiver(
            *voter_positions.T,
            *(solved_network.votes[voter_mask] - voter_positions).T,
            angles="xy",
            scale_units="xy",
            scale=1,
            width=0.004 * np.sqrt(_MAX_FULL_WIDTH_ARROWS / arrow_count),
            color=VERMILION,
            alpha=0.8,
            zorder=2,
        )
        (x, y), areas = voter_positions.T, np.interp(beliefs, (0, 1), _MARKER_AREA_RANGE)
        ax.scatter(x, y, s=areas, color=VERMILION, edgecolors="white", lw=0.5, zorder=3)
        x, y = solved_network.votes[voter_mask].T
        ax.scatter(x, y, s=9, color="black", linewidths=0, zorder=4)
    legend_handles = {
        "voter (area: belief)": Line2D([], [], color=VERMILION, marker="o", ls=""),
        "its vote": Line2D([], [], color="black", marker="o", markersize=3, ls=""),
        "filtered out": Line2D([], [], color=BLUE, marker="o", markersize=3, ls=""),
    }
    legend_placement = {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "ncols": 3,
        "borderaxespad": 0.2,
    }
    add_legend(
        ax,
        list(legend_handles.values()),
        legend_handles,
        handletextpad=0,
        columnspacing=1,
        **legend_placement,
    )
    return ax


def plot_heat_map(
    image: ImageLike, trace: Trace, ax: Axes | None = None, *, filtered: bool = True
) -> Axes:
    """Draw the density of votes for object centers, with or without the belief filter (Figure 3).

    The color scale runs from 0 to the map's peak. With the filter, each detection is marked.
    """
    ax = show_image(image, ax, is_faded=True)
    density, cell_size = _compute_vote_density(trace, filtered)
    density = density / (density.max() or 1)
    right, bottom = (np.array(density.shape[::-1]) - 0.5) * cell_size
    extent = (-cell_size / 2, right, bottom, -cell_size / 2)
    opacity = np.interp(density, (0, 1), _OPACITY_RANGE)
    ax.imshow(
        density, "magma", vmin=0, vmax=1, alpha=opacity, extent=extent, interpolation="bilinear"
    )
    colorbar_axes = ax.inset_axes((0.1, -0.05, 0.8, 0.03))
    colorbar = ax.figure.colorbar(
        ScalarMappable(cmap="magma"), colorbar_axes, orientation="horizontal"
    )
    colorbar.set_ticks([0, 0.5, 1], labels=["0", "vote density", "peak"], size=9)
    colorbar_axes.tick_params(length=0)
    if filtered:
        boxes = [detection.box for detection in trace.detections]
        colors, centers = [WHITE] * len(boxes), list(trace.centres)
        ax.add_artist(BoxOverlay(boxes, colors, centers, _CENTER_STYLE, _lay_out_numbers))
    return ax


def _lay_out_numbers(indices: np.ndarray, outlines: np.ndarray, axes_size: Size) -> list[Label]:
    return lay_out_number_labels((indices + 1).tolist(), outlines, WHITE, axes_size)


def _compute_vote_density(trace: Trace, filtered: bool) -> tuple[np.ndarray, float]:
    """Return the vote density and its cell size in pixels.

    Each network's votes are normalized by its object size, or small objects would dominate.
    """
    cell_size = trace.extent.max() / _HEAT_MAP_RESOLUTION
    column_count, row_count = (trace.extent / cell_size + 2).astype(int).tolist()
    density = np.zeros((row_count, column_count))
    for solved_network in trace.networks:
        object_size = get_box_size(solved_network.network.peak_box)
        selection = solved_network.voters if filtered else slice(None)
        network_density = compute_vote_map(
            solved_network.votes[selection] / object_size,
            solved_network.weights[selection],
            trace.extent / object_size,
        )
        scale_matrix = np.eye(2, 3) * BANDWIDTH * object_size / cell_size
        # A sum would count the evidence in overlapping regions once per network.
        density = np.maximum(
            density,
            cv2.warpAffine(
                network_density, scale_matrix, (column_count, row_count), flags=cv2.INTER_CUBIC
            ),
        )
    return density, cell_size


def plot_scores(trace: Trace, ax: Axes | None = None) -> Axes:
    """Draw the score at each center that `plot_heat_map` marks: the last column of Figure 3."""
    ax, scores = get_or_create_axes(ax), [detection.score for detection in trace.detections]
    bars = ax.bar(1 + np.arange(len(scores)), scores, color=BLUE, width=0.7)
    if len(scores) <= _MAX_LABELED_BARS:
        ax.bar_label(bars, fmt="%.2f", size=9, padding=2)
    ax.xaxis.set_major_locator(MaxNLocator(_MAX_LABELED_BARS + 1, integer=True, min_n_ticks=1))
    ax.set(xlabel="Center", ylabel="Score", xlim=(0.4, len(scores) + 0.6), ylim=(0, 1.1))
    return ax
