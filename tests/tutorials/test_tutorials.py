"""Each tutorial runs in an empty directory, and the claims of its text hold in that run."""

import ast
import io
import runpy
from pathlib import Path
from types import SimpleNamespace

import jupytext
import matplotlib.pyplot as plt
import numpy as np
import pytest

from semx.boxes import compute_iou, contains_points

TUTORIAL_PATHS = sorted(
    (Path(__file__).parents[2] / "tutorials").glob("*.py"),
    key=lambda path: int(path.name.split("_")[0]),
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
for_each_tutorial = pytest.mark.parametrize("path", TUTORIAL_PATHS, ids=lambda path: path.stem)


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch):
    """Provide a function that runs a tutorial by its number and returns its global variables.

    The tutorial must render at least one figure, and must leave no file in the working directory.
    """
    rendered_figures = []

    def render_figures():
        for figure_number in plt.get_fignums():
            plt.figure(figure_number).savefig(io.BytesIO(), dpi=30)
            rendered_figures.append(figure_number)

    def run_script(tutorial_number):
        variables = runpy.run_path(TUTORIAL_PATHS[tutorial_number - 1])
        assert rendered_figures
        assert not list(tmp_path.iterdir())
        return SimpleNamespace(**variables)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", render_figures)
    plt.switch_backend("agg")
    yield run_script
    plt.close("all")


def assert_detects_both_objects_only(detections, scene):
    ious = compute_iou(
        [detection.box for detection in detections],
        [annotation.box for annotation in scene.annotations],
    )
    assert ious.shape == (2, 2)
    assert (ious.max(axis=0) > 0.5).all()


def compute_peak_area(score_map):
    """Count the cells above the midpoint between the median and the maximum."""
    median = np.median(score_map[np.isfinite(score_map)])
    return (score_map > (score_map.max() + median) / 2).sum()


@for_each_tutorial
def test_tutorial_parses_as_notebook(path):
    cells = jupytext.read(path).cells
    assert cells[0].cell_type == "markdown"
    assert sum(cell.cell_type == "code" for cell in cells) >= 4


@for_each_tutorial
def test_tutorial_uses_no_private_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    names += [node.name for node in nodes if isinstance(node, ast.alias)]
    assert names
    assert [name for name in names if name.startswith("_")] == []


def test_pgmpy_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(1)
    exact_marginal = tutorial.exact_marginal.values
    assert 0.001 < abs(tutorial.bp_marginal.values - exact_marginal).max() < 0.1
    assert tutorial.exact_result.marginals["m8"] == pytest.approx(exact_marginal)
    assert (tutorial.correct_count, len(tutorial.assignment)) == (31, 32)
    assert tutorial.trw_result.log_z_kind == "upper bound"
    assert tutorial.exact_result.log_z_kind == "exact"
    assert tutorial.trw_result.log_z > tutorial.exact_result.log_z
    errors = tutorial.table.set_index("method")["error"]
    assert errors.min() == errors["gibbs"] < errors["bp"] < errors["ctrw"]


def test_ising_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(2)
    log_z_errors = tutorial.log_z_errors
    assert (log_z_errors["mean-field"] < 0).all()
    assert (log_z_errors["ctrw, optimized"] > 0).all()
    assert (log_z_errors["ctrw, optimized"] < log_z_errors["ctrw"]).all()
    assert log_z_errors["bp"].min() < 0 < log_z_errors["bp"].max()

    table = tutorial.table.pivot(index="model", columns="method")
    errors, converged = table["error"], table["converged"]
    assert (errors.loc[:0.5, "bp"] < errors.loc[:0.5].drop(columns="bp").min(axis=1) / 5).all()
    assert (errors.loc[3:, "ctrw"] < errors.loc[3:, "bp"]).all()
    assert converged["ctrw"].all()
    assert (errors["trbp"] - errors["ctrw"])[converged["trbp"]].abs().max() < 1e-5

    assert [result.converged for result in tutorial.results.values()] == [False, False, True]
    objective = tutorial.results["ctrw"].trace.objective
    assert (np.diff(objective) <= 0).all()
    assert objective.min() > tutorial.exact_result.log_z
    stds = {method: result.marginals.flat.std() for method, result in tutorial.results.items()}
    assert stds["ctrw"] < tutorial.exact_result.marginals.flat.std() < stds["bp"]
    edge_weights = tutorial.optimized_result.diagnostics["edge_weights"]
    assert np.corrcoef(tutorial.coupling_magnitudes, edge_weights)[0, 1] > 0.8


def test_two_instances_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(3)
    object_beliefs = {
        method: np.asarray(result.marginals)[:, :2].mean(axis=0)
        for method, result in tutorial.results.items()
    }
    assert min(*object_beliefs["exact"], *object_beliefs["trbp"]) > 0.2
    assert object_beliefs["bp"][object_beliefs["exact"].argmax()] < 0.005

    curves = tutorial.belief_curves
    assert np.abs(np.subtract(curves["trbp"], curves["exact"])).max() < 0.05
    max_steps = {name: np.diff(curve).max() for name, curve in curves.items()}
    assert max_steps.pop("bp") > 0.7
    assert max(max_steps.values()) < 0.15

    rates = tutorial.two_mode_rates
    assert rates["bp"] < 0.1 < rates["exact"] <= rates["trbp"]
    assert rates["exact"] < 0.8


def test_shape_model_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(4)
    assert tutorial.voter_mask.mean() < 0.5
    assert tutorial.is_near_center[tutorial.voter_mask].mean() > 2 * tutorial.is_near_center.mean()
    assert len(tutorial.top_5_trace.detections) > 2
    assert_detects_both_objects_only(tutorial.detections, tutorial.scene)


def test_custom_dataset_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(5)
    assert tutorial.training_set.box_counts == tutorial.test_set.box_counts == {"coin": 12}
    assert min(tutorial.average_precisions.values()) > 0.9
    scores = tutorial.max_false_positive_scores
    assert scores["with negatives"] < scores["without negatives"]


def test_landmarks_and_stereo_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(6)
    visible_names = [name for name in tutorial.landmark_means if name != "chin"]
    correct_count = sum(tutorial.unary_assignment[name] == 0 for name in visible_names)
    assert correct_count < len(visible_names) / 2
    expected_assignment = dict.fromkeys([*visible_names, "hat"], 0) | {"chin": "missing"}
    assert tutorial.map_assignment == expected_assignment

    assert tutorial.error_rates["TRW-S"] < tutorial.error_rates["Per-pixel matching"] / 2
    result = tutorial.result
    assert 0 <= result.bound - result.log_value < 0.01 * abs(result.bound)
    assert tutorial.model.log_tables.size == tutorial.DISPARITY_COUNT**2


def test_learning_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(7)
    true_couplings = tutorial.true_couplings
    exact_couplings, ctrw_couplings = (
        tutorial.compute_couplings(tutorial.learned_models[method]) for method in ("exact", "ctrw")
    )
    assert exact_couplings == pytest.approx(true_couplings, abs=0.15)
    underestimates = (abs(true_couplings) - abs(ctrw_couplings))[abs(true_couplings) > 0.8]
    assert underestimates.min() > 0.1
    true_model_error, learned_model_error = (
        abs(beliefs - tutorial.empirical_marginals).max() for beliefs in tutorial.beliefs.values()
    )
    assert learned_model_error < true_model_error / 10

    assert tutorial.threshold_error == pytest.approx(0.2, abs=0.03)
    assert tutorial.crf_error < tutorial.threshold_error / 3


def test_custom_backend_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(8)
    statements = ast.parse(TUTORIAL_PATHS[7].read_text(encoding="utf-8")).body
    (backend_class,) = (node for node in statements if isinstance(node, ast.ClassDef))
    assert backend_class.end_lineno - backend_class.lineno < 30
    assert max(tutorial.max_errors) < 1e-5
    errors = tutorial.summary["error"]
    assert errors["urbp, rho = 0.8"] < min(errors["bp"], errors["trbp"])
    assert max(network.voters.mean() for network in tutorial.trace.networks) < 0.5
    assert_detects_both_objects_only(tutorial.trace.detections, tutorial.scene)


def test_baselines_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(9)
    assert len(tutorial.scores) == 6
    for name, (original_score, shuffled_score) in tutorial.scores.items():
        assert original_score > 0.9, name
        assert (shuffled_score > 0.5) == (name in ("naive-bayes", "bag-of-words")), name

    true_box, posterior_map = tutorial.scene.annotations[0].box, tutorial.posterior_map
    peak_position = np.unravel_index(posterior_map.argmax(), posterior_map.shape)[::-1]
    assert contains_points(true_box, np.array([peak_position]))
    window_peak_area, vote_peak_area = (
        compute_peak_area(tutorial.score_maps[name]) for name in ("agarwal-roth", "implicit-shape")
    )
    assert window_peak_area > 3 * vote_peak_area
    support = tutorial.support
    assert support.weights[contains_points(true_box, support.positions)].sum() > 0.9

    constellation_boxes = [detection.box for detection in tutorial.constellation_detections]
    assert compute_iou(constellation_boxes, true_box).min() > 0.5
    assert contains_points(true_box, np.argwhere(tutorial.mask)[:, ::-1]).mean() > 0.8
    assert tutorial.hit.image == "scene 3"


def test_part_graph_extension_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(13)
    for index, result in enumerate(tutorial.results.values()):
        assert result.marginals["occlusion"][index] > 0.9
    cold_marginals = tutorial.cold_result.marginals.flat
    assert tutorial.warm_result.marginals.flat == pytest.approx(cold_marginals, abs=1e-5)


def test_diagnostic_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(10)
    assert tutorial.flow_only.values[1] > 0.5
    assert tutorial.with_puddle.values[1] < 0.25
    assert tutorial.explanations["_probability"][0] < 0.5
    assert tutorial.accuracy > 0.8
    assert len(tutorial.records.dropna()) < 0.05 * len(tutorial.records)
    assert tutorial.errors["EM on all rows"] < tutorial.errors["Complete rows only"] / 2


def test_ldpc_tutorial_claims_hold(run_tutorial):
    rates = {name: np.array(values) for name, values in run_tutorial(11).error_rates.items()}
    assert rates["Min-sum"][0] > rates["No decoding"][0]
    assert (rates["Sum-product"] <= rates["Min-sum"]).all()
    assert rates["Sum-product"][4] < rates["Sum-product"][2] / 10


def test_labeling_loop_tutorial_claims_hold(run_tutorial):
    tutorial = run_tutorial(14)
    assert tutorial.initial_set.box_counts == {"coin": 9}
    assert sum(map(len, tutorial.proposals)) > 5
    for example, proposals in zip(tutorial.initial_set, tutorial.proposals, strict=True):
        true_boxes = [annotation.box for annotation in example.annotations]
        assert all(compute_iou(proposal.box, true_boxes).max() > 0.5 for proposal in proposals)
    assert tutorial.metrics.objects == 9
    assert "Rough estimates" in tutorial.training_report.notes[0]

    assert tutorial.selected_paths[0].name == "5.png"  # The cup.
    assert "2 new" in tutorial.detector.training_report.notes[0]
    assert tutorial.test_metrics.objects == 6
    assert tutorial.test_metrics.ap > 0.9
    assert tutorial.evaluation.find_false_positives(min_score=0)
    assert tutorial.counts["5.png"] == 0
    assert sum(tutorial.counts.values()) == pytest.approx(24, abs=1)
