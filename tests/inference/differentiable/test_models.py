"""Batches of models against enumeration, and their gradients against finite differences."""

import numpy as np
import pytest
from differentiation import assert_gradients_match
from enumeration import enumerate_model, make_random_model, make_spin_glass
from structured_cases import make_model_pair

from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    InvalidModelError,
    InvalidOptionError,
    grid_edges,
)
from semx.inference import ConvergenceWarning, infer
from semx.inference.differentiable import junction_tree, linear_response
from semx.inference.differentiable.models import DIFFERENTIABLE_METHODS, ModelBatch

MODELS = {
    "mixed": make_random_model(0, 5, 9, scale=0.5),
    "zeros": make_random_model(1, 5, 9, (2, 3), scale=0.5, zero_fraction=0.1).condition({0: 1}),
    "shared": FactorModel.from_pairwise(
        np.ones((6, 3)), grid_edges(2, 3), np.ones((3, 3)), strengths=np.linspace(0.3, 1.2, 7)
    ),
    "binary": make_spin_glass(0, 2, 3, 0.5),
    "structured": make_model_pair(["cardinality"], 7, 0, 7, 2)[0],
}
GRID = MODELS["shared"]


def make_arrays(model, unary_axes=(3,), table_axes=()):
    rng, entry_count = np.random.default_rng(0), model.get_factor_set().log_tables.size
    unary = rng.normal(size=(*unary_axes, model.log_unary.size))
    return [unary, rng.normal(0, 0.3, (*table_axes, entry_count))]


def build_sample(model, unary, tables):
    log_tables = model.get_factor_set().log_tables + tables
    return model.replace_potentials(model.log_unary + unary, log_tables)


@pytest.mark.parametrize("name", MODELS)
def test_exact_batch_matches_enumeration(name):
    model = MODELS[name]
    unary, tables = make_arrays(model, (5,), (5,))
    batch = ModelBatch(model, unary, tables)
    labels = batch.decode()
    partial_labels = np.where(np.arange(model.n_variables) < 2, labels, -1)
    outputs = batch.compute_log_z(), batch.compute_marginals()
    outputs += batch.compute_nll(labels), batch.compute_nll(partial_labels)
    for sample, values in enumerate(zip(*(output.value for output in outputs), strict=True)):
        expected = enumerate_model(build_sample(model, unary[sample], tables[sample]))
        assert values[0] == pytest.approx(expected.log_z)
        assert values[1] == pytest.approx(expected.flat)
        assert values[2] == pytest.approx(expected.log_z - expected.best_log_value)
        probability = expected.compute_joint([0, 1])[*labels[sample, :2]]
        assert values[3] == pytest.approx(-np.log(probability))


@pytest.mark.parametrize("method", DIFFERENTIABLE_METHODS)
@pytest.mark.parametrize("name", MODELS)
def test_model_gradients_match_finite_differences(name, method):
    model = MODELS[name]
    axes = ((), (2,)) if name == "mixed" else ((2,), ())
    arrays, options = make_arrays(model, *axes), {} if method == "exact" else {"tol": 1e-12}
    labels = ModelBatch(model, *arrays).decode()
    functions = [
        ModelBatch.compute_log_z,
        lambda batch: batch.compute_nll(labels),
        lambda batch: batch.compute_nll(np.where(np.arange(model.n_variables) < 2, labels, -1)),
        *[ModelBatch.compute_marginals] * (method != "mean-field"),
    ]
    for compute in functions:
        assert_gradients_match(
            lambda *inputs, compute=compute: compute(ModelBatch(model, *inputs, method, **options)),
            arrays,
            1e-4,
            1e-6,
        )


@pytest.mark.parametrize("coupling", [8, np.inf])
def test_marginal_gradient_with_preconditioner_matches_finite_differences(coupling, monkeypatch):
    monkeypatch.setattr(linear_response, "PLAIN_RESTART_COUNT", 1)
    table = np.where(np.eye(3), 0, -coupling)
    model = FactorModel.from_pairwise(np.zeros((36, 3)), grid_edges(6, 6), table, log=True)
    unary, tables = make_arrays(model, ())
    assert_gradients_match(
        lambda *inputs: ModelBatch(model, *inputs, "ctrw", tol=1e-12).compute_marginals(),
        [unary, tables],
        1e-4,
        1e-5,
    )


def test_approximate_batch_matches_infer():
    unary, tables = make_arrays(GRID)
    batch = ModelBatch(GRID, unary.reshape(3, 6, 3), tables.reshape(3, 3), "ctrw", threads=2)
    expected = infer([build_sample(GRID, row, tables) for row in unary], "ctrw")
    assert batch.compute_log_z().value.tolist() == [result.log_z for result in expected]
    marginals = np.array([np.asarray(result.marginals) for result in expected])
    assert batch.compute_marginals().value == pytest.approx(marginals)


@pytest.mark.parametrize("method", ["exact", "bp"])
def test_gradient_of_tiny_log_marginal_is_accurate(method, monkeypatch):
    monkeypatch.setattr(junction_tree, "MAX_LANE_COUNT", 4)
    monkeypatch.setattr(junction_tree, "BLOCK_ENTRY_COUNT", 50)
    model = GRID if method == "exact" else GRID.remove_factors([0, 1])
    unary, tables = make_arrays(model, (6,))
    unary[:, 4] = -60
    marginals = ModelBatch(model, unary, tables, method).compute_marginals()
    gradient = np.where(np.arange(18) == 4, -1 / marginals.value, 0)
    nll = ModelBatch(model, unary, tables).compute_nll(np.tile([-1, 1, -1, -1, -1, -1], (6, 1)))
    expected = nll.compute_gradients(np.ones(6))
    for actual, expected_array in zip(marginals.compute_gradients(gradient), expected, strict=True):
        assert actual == pytest.approx(expected_array, abs=1e-7)


@pytest.mark.parametrize("hidden_label", [0, -1])
def test_nll_shared_potentials_accept_any_number_of_labels(hidden_label):
    labels = np.random.default_rng(0).integers(3, size=(4, 6))
    labels[0, 0] = hidden_label
    assert_gradients_match(
        lambda *inputs: ModelBatch(GRID, *inputs).compute_nll(labels), make_arrays(GRID, ())
    )


def test_unconverged_run_warns_and_refuses_gradient():
    with pytest.warns(ConvergenceWarning, match="3 of 3 samples"):
        output = ModelBatch(GRID, *make_arrays(GRID), "trbp", max_iter=1).compute_log_z()
    with pytest.raises(InvalidOptionError, match="gradient would be wrong"):
        output.compute_gradients(np.ones(3))


def test_mean_field_marginal_gradient_raises():
    output = ModelBatch(GRID, *make_arrays(GRID), "mean-field").compute_marginals()
    with pytest.raises(InvalidOptionError, match="not differentiable"):
        output.compute_gradients(output.value)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"method": "gibbs"}, InvalidOptionError, "got 'gibbs'"),
        ({"method": "trbp", "edge_weights": "optimised"}, InvalidOptionError, "optimised"),
        ({"log_unary": np.zeros((3, 6))}, InvalidModelError, r"\(18,\) or \(6, 3\)"),
        ({"log_tables": np.full(9, np.nan)}, InvalidModelError, "log_tables must contain"),
        (
            {"log_unary": np.zeros((2, 18)), "log_tables": np.zeros((3, 9))},
            InvalidModelError,
            "got 2 and 3",
        ),
        ({"log_unary": [[0] * 18, [-np.inf] * 18]}, ImpossibleEvidenceError, "sample 1"),
        (
            {"log_unary": [[0] * 18, [-np.inf] * 18], "method": "bp"},
            ImpossibleEvidenceError,
            "sample 1",
        ),
    ],
)
def test_model_batch_invalid_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        ModelBatch(GRID, **arguments).compute_log_z()


def test_batch_of_empty_tables_has_log_z_of_unaries():
    batch = ModelBatch(FactorModel.from_factors([3], []), log_tables=np.zeros((2, 0)))
    assert batch.compute_log_z().value == pytest.approx([np.log(3)] * 2)
