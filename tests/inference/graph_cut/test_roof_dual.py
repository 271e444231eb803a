import numpy as np
import pytest
from enumeration import enumerate_model, make_random_pairwise_model, make_spin_glass
from scipy.optimize import linprog

from semx.factors import FactorModel, ImpossibleEvidenceError, IntractableError, grid_edges
from semx.inference import MapResult, Options, infer_map
from semx.inference.graph_cut.backend import GraphCut


def solve_local_polytope(model):
    """Return the optimum of the linear relaxation of a binary model whose factors are edges."""
    variable_count, edge_count = model.n_variables, model.n_factors
    rows, size = [], 2 * variable_count + 4 * edge_count
    for edge in range(edge_count):
        entries = 2 * variable_count + 4 * edge + np.arange(4).reshape(2, 2)
        for axis, state in np.ndindex(2, 2):
            rows.append(np.bincount(entries.take(state, axis), minlength=size))
            rows[-1][2 * model.scope(edge)[axis] + state] = -1
    normalization = np.eye(variable_count, size // 2).repeat(2, axis=1)
    tables = [model.log_table(edge) for edge in range(edge_count)]
    costs = -np.concatenate([model.log_unary, *tables], axis=None)
    targets = [0] * len(rows) + [1] * variable_count
    return -linprog(costs, A_eq=np.vstack([*rows, normalization]), b_eq=targets).fun


@pytest.mark.parametrize("seed", range(5))
def test_qpbo_bound_equals_linear_relaxation(seed):
    rng, edges = np.random.default_rng(seed), grid_edges(4, 5)
    tables = 2 * rng.normal(size=(len(edges), 2, 2))
    model = FactorModel.from_pairwise(rng.normal(size=(20, 2)), edges, tables, log=True)
    assert infer_map(model, "graph-cut").bound == pytest.approx(solve_local_polytope(model))


@pytest.mark.parametrize("zero_fraction", [0, 0.15])
def test_qpbo_persistent_states_extend_to_optimum(zero_fraction):
    partial_count = optimum_count = 0
    for seed in range(100):
        model = make_random_pairwise_model(seed, 9, (1 + (seed % 4 > 0), 2), 0.5, 2, zero_fraction)
        truth, result = enumerate_model(model), GraphCut().infer_map(model, Options())
        assert result.log_value == model.log_value(result.assignment)
        assert result.log_value - 1e-9 <= truth.best_log_value <= result.bound + 1e-9
        optimum_count += result.log_value > truth.best_log_value - 1e-9
        if result.state is not None:
            is_persistent = result.state.is_persistent
            index = tuple(np.where(is_persistent, result.assignment, slice(None)))
            assert truth.log_joint[index].max() == pytest.approx(truth.best_log_value)
            partial_count += 0 < is_persistent.mean() < 1
    assert partial_count > 5
    assert optimum_count > 90


def test_qpbo_repulsive_bipartite_grid_without_unaries_is_optimal():
    edges, rng = grid_edges(15, 15), np.random.default_rng(0)
    strengths, unary = rng.random(len(edges)), np.zeros((225, 2))
    model = FactorModel.from_pairwise(unary, edges, -np.eye(2), True, strengths=strengths)
    warm_start = MapResult(rng.integers(2, size=225), 0.0)
    result = infer_map(model, "graph-cut", warm_start=warm_start)
    assert (result.log_value, result.optimal) == (0, True)


def test_qpbo_improves_warm_start_monotonically():
    model = make_spin_glass(0, 12, 12, coupling=3)
    warm_start = infer_map(model, "trws", max_iter=1, tol=0)
    result = infer_map(model, "graph-cut", warm_start=warm_start, trace=True)
    assert (np.diff(result.trace.objective) >= 0).all()
    assert result.trace.objective[-1] == result.log_value > warm_start.log_value


def test_qpbo_contradictory_zeros_raise():
    model = FactorModel.from_pairwise(
        [[1, 0], [1, 1], [1, 1]], [(0, 1), (1, 2), (0, 2)], 1 - np.eye(2)
    )
    with pytest.raises(ImpossibleEvidenceError):
        infer_map(model, "graph-cut")


def test_qpbo_over_memory_limit_raises():
    with pytest.raises(IntractableError, match="memory_limit is 20000"):
        infer_map(make_spin_glass(0, 10, 10), "graph-cut", memory_limit=20_000)
