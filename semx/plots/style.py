"""Colors, markers, axes and legends shared by all plots."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from semx.drawing.palette import PALETTE

ORANGE, SKY_BLUE, GREEN, YELLOW, BLUE, VERMILION, PURPLE = PALETTE
# For lines on white: highest contrast first, with black replacing yellow.
_LINE_COLORS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY_BLUE, "black")
# One more marker than line colors, so that 56 series have distinct styles.
_MARKERS = "os^DvP*X"
# Centered text on a white background.
LABEL_STYLE: dict[str, Any] = {
    "ha": "center",
    "va": "center",
    "size": 8,
    "parse_math": False,
    "bbox": {
        "boxstyle": "round,pad=0.2,rounding_size=0.6",
        "facecolor": "white",
        "edgecolor": "none",
    },
}


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def get_series_style(index: int) -> dict[str, Any]:
    """Return a color and a marker, so that series are distinguishable in grayscale too."""
    return {
        "color": _LINE_COLORS[index % len(_LINE_COLORS)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # Selects a GUI backend, which existing axes do not need.

    return plt.subplots(layout="constrained")[1]


def add_legend(ax: Axes, artists: Sequence[Artist], names: Iterable[object], **style: Any) -> None:
    """Add a legend of literal `names`. matplotlib would skip ``_name`` and typeset ``$name$``."""
    if artists:
        style = {"fontsize": 9, "framealpha": 0.85, "edgecolor": "none", **style}
        legend = ax.legend(artists, ["name"] * len(artists), **style)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=str(name), parse_math=False)
