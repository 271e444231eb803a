import itertools
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import logsumexp
from structured_cases import FACTOR_TYPES, compute_log_joint, make_model_pair

from semx.factors import (
    CardinalityFactor,
    FactorModel,
    IntractableError,
    NoisyOrFactor,
    OrFactor,
    ParityFactor,
)
from semx.inference import Options, compare, configure, infer, infer_map, method_names

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")

# They run on a factor's definition, or on its chain of small factors.
TYPE_AWARE_METHODS = {"auto", "bp", "exact", "join-graph", "max-product"}
SAMPLING_METHODS = {"gibbs", "tempering", "importance"}
MARGINAL_METHODS = [name for name in method_names() if configure(name).supports_task("infer")]
MAP_METHODS = [name for name in method_names() if configure(name).supports_task("infer_map")]


def pair_with_factor_types(methods):
    """Pair the methods that receive one full table, whatever its type, with only one type each."""
    factor_types = itertools.cycle(FACTOR_TYPES)
    return [
        (method, factor_type)
        for method in methods
        for factor_type in (FACTOR_TYPES if method in TYPE_AWARE_METHODS else [next(factor_types)])
    ]


@pytest.mark.parametrize(("method", "factor_type"), pair_with_factor_types(MARGINAL_METHODS))
def test_infer_each_method_equals_dense_table(method, factor_type):
    model, dense = make_model_pair([factor_type], 8, seed=2)
    options = {"max_iter": 20} if method in SAMPLING_METHODS else {"tol": 1e-11}
    beliefs, expected = infer(model, method, **options), infer(dense, method, **options)
    assert beliefs.log_z == pytest.approx(expected.log_z, abs=1e-6)
    np.testing.assert_allclose(beliefs.marginals.flat, expected.marginals.flat, atol=1e-6)
    if expected.factor_source is not None:
        actual = pickle.loads(pickle.dumps(beliefs)).compute_factor_beliefs()
        np.testing.assert_allclose(actual, expected.compute_factor_beliefs(), atol=1e-6)


@pytest.mark.parametrize(
    ("method", "factor_type"),
    pair_with_factor_types(name for name in MAP_METHODS if name != "graph-cut"),
)
def test_infer_map_each_method_equals_dense_table(method, factor_type):
    model, dense = make_model_pair([factor_type], 8, seed=2, edge_count=0)
    result = infer_map(model, method)
    assert result.log_value == pytest.approx(compute_log_joint(dense).max())
    assert dense.log_value(result.assignment) == pytest.approx(result.log_value)
    assert result.bound >= result.log_value


def test_graph_cut_pairwise_gates_are_solved_exactly():
    factors = [((0, 1), ParityFactor()), ((1, 2), NoisyOrFactor(0.9, leak=0.2))]
    model = FactorModel.from_factors([2] * 3, factors, unary=[[1, 3], [2, 1], [1, 1]])
    np.testing.assert_array_equal(infer_map(model, "graph-cut").assignment, [1, 1, 1])


@pytest.mark.parametrize("factor_type", FACTOR_TYPES)
def test_exact_with_cycles_equals_enumeration(factor_type):
    model, dense = make_model_pair([factor_type, "noisy-or"], 8, seed=5)
    log_joint = compute_log_joint(dense)
    assert infer_map(model, "exact").log_value == pytest.approx(log_joint.max())
    result = infer_map(model, "exact", variables=[4, 0])
    expected = logsumexp(log_joint, axis=(1, 2, 3, *range(5, 11))).T
    assert result.log_value == pytest.approx(expected.max())
    assert expected[tuple(result.assignment)] == pytest.approx(expected.max())


@pytest.mark.parametrize("factor_type", ["parity", "noisy-or", "sparse", "default"])
def test_bounds_and_warm_starts_hold_with_auxiliary_variables(factor_type):
    model, dense = make_model_pair([factor_type], 13, seed=0, variable_count=13)
    log_joint, exact = compute_log_joint(dense), infer(model, "exact")
    assert exact.log_z == pytest.approx(logsumexp(log_joint))
    beliefs = infer(model, "ctrw", warm_start=exact)
    assert beliefs.log_z >= exact.log_z
    assert beliefs.diagnostics["edge_weights"].shape == (model.n_factors,)
    assert infer(model, "ctrw", warm_start=beliefs).iterations <= 2
    best = infer_map(model, "exact")
    result = infer_map(model, "trws", warm_start=best, max_iter=1)
    assert result.log_value == pytest.approx(log_joint.max())


def test_infer_map_large_noisy_or_keeps_valid_bound():
    probabilities = np.linspace(0.2, 0.6, 30)
    factors = [(range(31), NoisyOrFactor(probabilities))]
    unary = np.outer(np.append(np.full(30, -0.05), 0), [0, 1])
    model = FactorModel.from_factors([2] * 31, factors, True, unary=unary).condition({30: 1})
    counts = np.arange(1, 31)
    optimum = (np.log1p(-np.cumprod(1 - probabilities[::-1])) - 0.05 * counts).max()
    assert infer_map(model, "exact").log_value == pytest.approx(optimum)
    result = infer_map(model, "trws")
    assert result.log_value <= optimum <= result.bound


@dataclass(frozen=True)
class ModelRecorder:
    models: list
    supports_structured_factors: bool = False

    def infer(self, model, options):
        self.models.append(model)
        return configure("exact").infer(model, Options())


@pytest.mark.parametrize("is_supported", [False, True])
def test_custom_backend_gets_decomposition_unless_it_opts_in(is_supported):
    model = FactorModel.from_factors([2] * 41, [(range(41), OrFactor())])
    backend = ModelRecorder([], is_supported)
    beliefs = infer(model, backend)
    assert (backend.models[0].structured is not None) == is_supported
    assert len(beliefs.marginals) == 41
    assert beliefs.marginals[40][0] == pytest.approx(2.0**-40, rel=1e-9, abs=0)
    with pytest.raises(IntractableError, match="factor 0"):
        beliefs.factor_belief(0)


def test_compare_structured_model_scores_every_method():
    model, _ = make_model_pair(["noisy-or"], 8, seed=0)
    table = compare([model], ["bp", "trbp", "mean-field"])
    assert (table["status"] == "ok").all()
    assert table["error"].between(0, 0.1).all()


@pytest.mark.parametrize("method", ["bp", "exact", "trbp"])
def test_factor_source_each_form_equals_dense_table(method):
    model, dense = make_model_pair(["noisy-or"], 8, seed=2)
    beliefs, expected = infer(model, method, tol=1e-12), infer(dense, method, tol=1e-12)
    np.testing.assert_allclose(beliefs.factor_belief(1), expected.factor_belief(1), atol=1e-7)
    rows = [expected.factor_belief(f) for f in range(model.n_factors) if f != 1]
    actual = beliefs.factor_source.compute_dense()
    np.testing.assert_allclose(actual, np.concatenate(rows, axis=None), atol=1e-7)


def test_decomposition_above_memory_limit_raises_before_allocating():
    factors = [(range(400), CardinalityFactor(min_count=200, max_count=200))]
    with pytest.raises(IntractableError, match="memory_limit is 1000000"):
        infer(FactorModel.from_factors([2] * 400, factors), "trbp", memory_limit=1_000_000)
