"""Plots of the table that `compare` returns."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from semx.factors.errors import InvalidOptionError
from semx.plots.style import add_legend, get_or_create_axes, get_series_style

# Smaller errors come from rounding and tolerances. They are clipped, as a log axis has no zero.
MIN_PLOTTED_ERROR = 1e-8
# The ratio of a time axis's limits up to which labels at 1, 2 and 5 times a power of 10 fit.
MAX_DENSE_TICK_RATIO = 300

_AXIS_LABELS = {
    "error": "Error of the marginals (mean total variation)",
    "max_error": "Maximum error of a marginal (total variation)",
    "log_z": "log Z",
    "log_z_error": "Error of log Z",
    "log_value": "Log value",
    "bound": "Bound on the log value",
    "iterations": "Iterations",
    "seconds": "CPU time (s)",
    "wall_seconds": "Time (s)",
    "time_limit": "Time limit (s)",
}
_MAP_AXIS_LABELS = _AXIS_LABELS | {"error": "Log value gap to the reference"}


def plot_error_against_time(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw a point for each run that has an error; a hollow one if it did not converge."""
    points = table.assign(error=table["error"].clip(lower=MIN_PLOTTED_ERROR))
    ax = _plot_methods(points, "seconds", "error", ax, draw_lines=False)
    if np.isfinite(points["error"]).any():
        ax.set_yscale("log")
        _set_log_time_axis(ax)
    else:
        ax.text(0.5, 0.5, "No run has an error to draw", ha="center", transform=ax.transAxes)
    return _label_axes(ax, table, "seconds", "error")


def plot_value_against_time(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw each method's log value or log Z against time, and its bounds as dashed lines.

    `table` has the runs on one model, as from ``compare(model, time_limit=[0.1, 1, 10])``. The
    vertical bars span two standard errors on each side.
    """
    models = table["model"].unique()
    if len(models) != 1:
        raise InvalidOptionError(
            f"the table must have one model, got {len(models)}; select one with "
            "table[table['model'] == label]"
        )
    is_map = "log_value" in table
    value_column = "log_value" if is_map else "log_z"
    bound_columns = ["bound"] if is_map else ["log_z_lower_bound", "log_z_upper_bound"]
    values = table[[value_column, *bound_columns]]
    points = table.assign(**values.where(np.isfinite(values)))
    ax, legend_handles = get_or_create_axes(ax), {}
    for index, (method, rows) in enumerate(points.groupby("method", sort=False)):
        rows, style = rows.sort_values("seconds"), {**get_series_style(index), "markersize": 5}
        (legend_handles[method],) = ax.plot(rows["seconds"], rows[value_column], **style)
        for column in bound_columns:
            ax.plot(rows["seconds"], rows[column], ls="--", lw=1, mfc="none", **style)
        if not is_map:
            margins = 2 * rows["log_z_standard_error"]
            limits = rows["log_z"] - margins, rows["log_z"] + margins
            ax.vlines(rows["seconds"], *limits, color=style["color"], lw=1)
    if points[bound_columns].notna().any(axis=None):
        legend_handles["bound"] = Line2D([], [], color="0.4", ls="--", lw=1)
    errors = points["error"] if is_map else -points["log_z_error"]
    references = (points[value_column] + errors).dropna()
    if len(references):
        legend_handles["reference"] = ax.axhline(references.iloc[0], color="0.4", ls=":", lw=1)
    add_legend(ax, list(legend_handles.values()), legend_handles)
    ax.grid(color="0.93")
    _set_log_time_axis(ax)
    ax.set_title(str(models[0]), parse_math=False, fontsize=10)
    return _label_axes(ax, table, "seconds", value_column)


def plot_sweep(
    table: pd.DataFrame, column: str = "error", ax: Axes | None = None, *, against: str = "model"
) -> Axes:
    """Draw a line for each method, through the means of the rows that share a value of `against`.

    `against` defaults to the model labels, such as the couplings in ``{coupling: model}``. A
    hollow point includes a run that did not converge.
    """
    for name in {column, against} - set(table.columns):
        raise InvalidOptionError(
            f"the table has no column {name!r}; it has {', '.join(table.columns)}"
        )
    groups = table.astype({column: float}).groupby(["method", against], sort=False)
    points = groups.agg({column: "mean", "converged": "all"}).reset_index()
    if pd.api.types.is_numeric_dtype(points[against]):
        method_order = {method: index for index, method in enumerate(points["method"].unique())}
        points = points.iloc[np.lexsort((points[against], points["method"].map(method_order)))]
        ax = _plot_methods(points, against, column, ax, draw_lines=True)
    else:
        points[against], names = pd.factorize(points[against])
        ax = _plot_methods(points, against, column, ax, draw_lines=False)
        ax.set_xticks(range(len(names)), map(str, names), rotation=30, ha="right", parse_math=False)
    return _label_axes(ax, table, against, column)


def _plot_methods(points: pd.DataFrame, x: str, y: str, ax: Axes | None, draw_lines: bool) -> Axes:
    ax, legend_handles = get_or_create_axes(ax), {}
    for index, (method, rows) in enumerate(points.groupby("method", sort=False)):
        style = {**get_series_style(index), "markersize": 5, "linestyle": "-" if draw_lines else ""}
        converged_rows = np.flatnonzero(rows["converged"]).tolist()
        ax.plot(rows[x], rows[y], markerfacecolor="white", **style)
        ax.plot(rows[x].iloc[converged_rows], rows[y].iloc[converged_rows], linewidth=0, **style)
        if rows[y].notna().any():
            legend_handles[method] = Line2D([], [], **style)
    if (~points["converged"] & points[y].notna()).any():
        legend_handles["not converged"] = Line2D(
            [], [], color="0.4", marker="o", ls="", mfc="white", ms=5
        )
    add_legend(ax, list(legend_handles.values()), legend_handles)
    ax.grid(color="0.93")
    return ax


def _set_log_time_axis(ax: Axes) -> None:
    ax.set_xscale("log")
    min_seconds, max_seconds = ax.get_xlim()
    # On a short range, matplotlib's labels of the minor ticks overlap.
    if max_seconds < MAX_DENSE_TICK_RATIO * min_seconds:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=10))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(NullFormatter())


def _label_axes(ax: Axes, table: pd.DataFrame, x: str, y: str) -> Axes:
    labels = _MAP_AXIS_LABELS if "log_value" in table else _AXIS_LABELS
    ax.set_xlabel(labels.get(x, x.capitalize()), parse_math=False)
    ax.set_ylabel(labels.get(y, y.capitalize()), parse_math=False)
    return ax
