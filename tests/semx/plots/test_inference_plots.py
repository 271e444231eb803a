import io
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from semx import plots
from semx.factors import FactorModel, InvalidOptionError, ising_grid
from semx.inference import compare, configure, infer, infer_map

MODEL = ising_grid(3, 3)
# matplotlib omits a legend label that starts with _, and fails to parse the second as mathtext.
SPECIAL_LABELS = "_bp", r"$\nonsense{$"


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), dpi=20)


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_plot_error_against_time_marks_unconverged_and_skips_failed(ax):
    methods = {
        SPECIAL_LABELS[0]: configure("bp", max_iter=1),
        SPECIAL_LABELS[1]: "exact",
        "failed": configure("exact", memory_limit=1),
    }
    table = compare(MODEL, methods)
    assert plots.plot_error_against_time(table, ax) is ax
    assert get_legend_labels(ax) == [*SPECIAL_LABELS, "not converged"]
    unconverged_line, converged_line, _, exact = ax.lines[:4]
    assert unconverged_line.get_xydata().tolist() == [[table["seconds"][0], table["error"][0]]]
    assert len(converged_line.get_xdata()) == 0
    assert 0 < exact.get_ydata()[0] < 1e-7


def test_plot_error_against_time_without_errors_shows_message(ax):
    plots.plot_error_against_time(compare(MODEL, "bp", reference=None), ax)
    assert "No run" in ax.texts[0].get_text()


def test_plot_sweep_numeric_axis_averages_and_sorts(ax):
    table = compare(
        [ising_grid(2, 2, coupling, seed=seed) for coupling in (2, 1) for seed in (0, 1)],
        ["trbp", "bp"],
    )
    table["coupling"] = np.repeat([2, 1], 4)
    plots.plot_sweep(table, "log_z", ax, against="coupling")
    log_z = table["log_z"].to_numpy()
    means = [[1, log_z[[4, 6]].mean()], [2, log_z[[0, 2]].mean()]]
    assert ax.lines[0].get_xydata() == pytest.approx(np.array(means))
    assert (get_legend_labels(ax), ax.get_xlabel()) == (["trbp", "bp"], "Coupling")
    with pytest.raises(InvalidOptionError, match="no column 'speed'"):
        plots.plot_sweep(table, "speed", ax)


def test_plot_sweep_string_labels_are_literal(ax):
    plots.plot_sweep(compare(dict.fromkeys(SPECIAL_LABELS, MODEL), "trws", task="MAP"), ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == list(SPECIAL_LABELS)
    assert "Log value" in ax.get_ylabel()


def test_trace_plots_draw_objective_and_residual(ax):
    results = dict(
        zip(
            SPECIAL_LABELS,
            (infer(MODEL, method, trace=True) for method in ("ctrw", "exact")),
            strict=True,
        )
    )
    plots.plot_objective(results, ax, exact=7.0)
    assert get_legend_labels(ax) == [*SPECIAL_LABELS, "exact"]
    assert ax.lines[0].get_xydata()[-1].tolist() == [
        results["_bp"].iterations,
        results["_bp"].log_z,
    ]
    ax.clear()
    map_result = infer_map(MODEL, "max-product", trace=True, max_iter=3, tol=0)
    plots.plot_residual(map_result, ax)
    assert ax.lines[0].get_ydata() == pytest.approx(map_result.trace.residual)
    with pytest.raises(InvalidOptionError, match="trace=True"):
        plots.plot_residual(infer(MODEL, "bp"), ax)


def test_plot_beliefs_draws_beliefs_against_exact(ax):
    exact, approximate = infer(MODEL, "exact"), infer(MODEL, "mean-field")
    points = plots.plot_beliefs(approximate, exact, ax).lines[-1].get_xydata()
    assert points.T.tolist() == [exact.marginals.flat.tolist(), approximate.marginals.flat.tolist()]
    with pytest.raises(InvalidOptionError, match="different models"):
        plots.plot_beliefs(infer(ising_grid(2, 2)), exact, ax)


def test_plot_edge_weights_skips_non_pairwise_factors(ax):
    scopes = [(0,), (0, 1), (1, 2), (2, 0), (3, 2)]
    model = FactorModel.from_factors(
        [2] * 4, [(scope, np.ones([2] * len(scope))) for scope in scopes]
    )
    positions = np.array([(0, 0), (1, 0), (0, 1), (5, 5)])
    plots.plot_edge_weights(model, infer(model, "trbp"), ax, positions=positions)
    lines = ax.collections[0]
    assert lines.get_array().tolist() == pytest.approx([2 / 3, 2 / 3, 2 / 3, 1])
    assert lines.get_segments()[-1].tolist() == [[5, 5], [0, 1]]
    assert len(plots.plot_edge_weights(model, np.ones(5), ax).collections[-1].get_offsets()) == 4
    with pytest.raises(InvalidOptionError, match="no edge weights"):
        plots.plot_edge_weights(model, infer(model, "bp"), ax)


def test_inference_plots_import_does_not_load_opencv():
    code = (
        "import sys; from semx.plots import plot_sweep, plot_beliefs; print('cv2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_plot_value_against_time_draws_values_bounds_and_reference(ax):
    methods = dict(zip(SPECIAL_LABELS, ["trws", "max-product"], strict=True))
    table = compare(MODEL, methods, task="MAP", time_limit=[1, 2])
    assert plots.plot_value_against_time(table, ax) is ax
    assert get_legend_labels(ax) == [*SPECIAL_LABELS, "bound", "reference"]
    rows = table[:2].sort_values("seconds")
    assert ax.lines[0].get_xydata().tolist() == rows[["seconds", "log_value"]].to_numpy().tolist()
    assert ax.lines[1].get_ydata().tolist() == rows["bound"].tolist()
    assert ax.lines[-1].get_ydata()[0] == pytest.approx(infer_map(MODEL, "exact").log_value)


def test_plot_value_against_time_log_z_omits_infinite_bounds(ax):
    table = compare(MODEL, ["ctrw"], time_limit=[1, 2])
    _, lower_line, upper_line, reference_line = plots.plot_value_against_time(table, ax).lines
    assert np.isnan(lower_line.get_ydata()).all()
    assert upper_line.get_ydata().tolist() == table["log_z"].tolist()
    assert reference_line.get_ydata()[0] == pytest.approx(infer(MODEL, "exact").log_z)


def test_plot_value_against_time_several_models_raises(ax):
    with pytest.raises(InvalidOptionError, match="one model, got 2"):
        plots.plot_value_against_time(compare([MODEL, MODEL], ["bp"]), ax)


def test_plot_value_against_time_short_range_has_few_tick_labels(ax):
    table = compare(MODEL, ["bp"], time_limit=[1, 2]).assign(seconds=[0.004, 0.07])
    plots.plot_value_against_time(table, ax)
    labels = {label.get_text() for label in ax.get_xticklabels(which="both")}
    assert {"0.005", "0.01", "0.02", "0.05"} <= labels
    assert not any(label.get_text() for label in ax.get_xticklabels(minor=True))
