import numpy as np
import pytest
from enumeration import enumerate_model, make_random_model

from semx.factors import FactorModel, grid_edges, potts, truncated_distance
from semx.inference import Options, infer_map
from semx.inference.graph_cut.backend import GraphCut
from semx.inference.graph_cut.energy import Energy
from semx.inference.graph_cut.moves import MoveSearch
from semx.inference.runtime.threads import Deadline


def make_grid(seed, shape, table, unary_std=1.0):
    rng, edges = np.random.default_rng(seed), grid_edges(*shape)
    edges = np.where(rng.random((len(edges), 1)) < 0.5, edges, edges[:, ::-1])
    unary = rng.normal(0, unary_std, (np.prod(shape), len(table)))
    strengths = rng.uniform(0.2, 1.5, len(edges))
    return FactorModel.from_pairwise(unary, edges, table, log=True, strengths=strengths)


def create_search(model, max_bytes=2**30, seed=0):
    states = np.random.default_rng(seed).integers(model.cardinalities)
    return MoveSearch(Energy.from_model(model, True), states, max_bytes, Deadline(None))


@pytest.mark.parametrize("table", [potts(6), potts(6, 4), truncated_distance(6, 3, 0.7)])
@pytest.mark.parametrize("max_bytes", [60_000, 2**30])
def test_expansions_with_reused_flow_match_rebuilt_networks(table, max_bytes):
    model = make_grid(0, (20, 20), table)
    reusing_search, rebuilding_search = create_search(model, max_bytes), create_search(model, 0)
    for _ in range(4):
        previous_value = model.log_value(reusing_search.states)
        gain, _ = reusing_search.run_expansions()
        rebuilding_search.run_expansions()
        assert reusing_search.states.tolist() == rebuilding_search.states.tolist()
        assert model.log_value(reusing_search.states) == pytest.approx(previous_value + gain)


def test_expansions_variable_returning_to_its_state_keeps_its_excess():
    for seed in range(30):
        model = make_grid(seed, (6, 6), potts(5, 2))
        search = create_search(model, seed=seed)
        initial_states = search.states.copy()
        search.run_expansions()
        expected = search.states.tolist()
        search.set_states(initial_states)
        search.run_expansions()
        assert search.states.tolist() == expected


def test_fuse_two_assignments_usually_beats_both():
    model, improved_count = make_grid(0, (30, 30), potts(8)), 0
    for seed in range(5):
        first, second = create_search(model, seed=seed), create_search(model, seed=seed + 5)
        first.run_expansions()
        second.run_expansions()
        best_value = max(model.log_value(first.states), model.log_value(second.states))
        initial_value = model.log_value(first.states)
        first.fuse(second.states)
        assert model.log_value(first.states) >= initial_value
        improved_count += model.log_value(first.states) > best_value
    assert improved_count >= 4


@pytest.mark.parametrize("seed", range(10))
def test_swaps_end_without_improving_swap_of_adjacent_labels(seed):
    model = make_grid(seed, (2, 4), truncated_distance(4, 3, 0.4, power=2), unary_std=2)
    search, joint = create_search(model, seed=seed), enumerate_model(model).log_joint
    while search.run_swaps()[0] > 0:
        pass
    states = search.states.tolist()
    for labels in search.states[model.scope_variables.reshape(-1, 2)].tolist():
        choices = [labels if state in labels else [state] for state in states]
        assert joint[np.ix_(*choices)].max() == pytest.approx(model.log_value(states))


@pytest.mark.parametrize("zero_fraction", [0, 0.1])
def test_graph_cut_arbitrary_tables_return_local_optimum_and_valid_bound(zero_fraction):
    optimum_count = 0
    for seed in range(80):
        model = make_random_model(seed, max_arity=2, scale=2, zero_fraction=zero_fraction)
        truth, result = enumerate_model(model), GraphCut().infer_map(model, Options())
        assert result.log_value == model.log_value(result.assignment)
        assert result.log_value - 1e-9 <= truth.best_log_value <= result.bound + 1e-9 < np.inf
        optimum_count += result.log_value > truth.best_log_value - 1e-9
        for variable in range(model.n_variables):
            index = [*result.assignment]
            index[variable] = slice(None)
            assert truth.log_joint[tuple(index)].max() <= result.log_value + 1e-9
    assert optimum_count > 70


def test_graph_cut_truncated_quadratic_costs_improve_on_trws():
    model = make_grid(0, (20, 20), truncated_distance(10, 3, 0.3, power=2))
    result = infer_map(model, "graph-cut", trace=True)
    assert (np.diff(result.trace.objective) >= 0).all()
    assert result.log_value > infer_map(model, "trws", max_iter=4, tol=0).log_value


def test_graph_cut_without_memory_for_trws_has_loose_bound():
    model = make_grid(0, (10, 10), potts(16))
    result = infer_map(model, "graph-cut", memory_limit=20_000)
    assert result.converged
    assert result.bound == pytest.approx(model.log_unary.reshape(100, 16).max(axis=1).sum())
    assert infer_map(model, "graph-cut").bound < result.bound
