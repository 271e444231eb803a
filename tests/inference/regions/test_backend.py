import itertools
import pickle

import cvxpy as cp
import numpy as np
import pytest
from enumeration import (
    enumerate_model,
    make_grid_edges,
    make_model_on_scopes,
    make_random_model,
    make_random_pairwise_model,
    make_random_tree,
    make_spin_glass,
)

from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    IntractableError,
    InvalidOptionError,
)
from semx.inference import ConvergenceWarning, configure, infer
from semx.inference.regions import solver


def assert_exact(model, **options):
    expected, beliefs = enumerate_model(model), infer(model, "gbp", tol=1e-10, **options)
    assert beliefs.marginals.flat == pytest.approx(expected.flat, abs=1e-7)
    assert beliefs.log_z == pytest.approx(expected.log_z, rel=1e-7, abs=1e-6)
    beliefs = pickle.loads(pickle.dumps(beliefs))
    joints = [expected.compute_joint(model.scope(factor)) for factor in range(model.n_factors)]
    for factor, joint in enumerate(joints):
        assert beliefs.factor_belief(factor) == pytest.approx(joint, abs=1e-7)
    all_joints = np.concatenate([[], *joints], axis=None)
    assert beliefs.compute_factor_beliefs() == pytest.approx(all_joints, abs=1e-7)


@pytest.mark.parametrize(("scale", "zero_fraction"), [(1, 0), (1, 0.3), (1000, 0)])
@pytest.mark.parametrize("seed", range(6))
def test_gbp_tree_matches_enumeration(seed, scale, zero_fraction):
    assert_exact(make_random_tree(seed, max_arity=4, scale=scale, zero_fraction=zero_fraction))


@pytest.mark.parametrize(("scale", "zero_fraction"), [(1, 0), (1, 0.3), (1000, 0)])
@pytest.mark.parametrize("seed", range(4))
def test_gbp_shuffled_ladder_matches_enumeration(seed, scale, zero_fraction):
    """A ladder's faces are a junction tree."""
    rng = np.random.default_rng(seed)
    edges = rng.permutation(10)[rng.permutation(make_grid_edges(2, 5))]
    assert_exact(make_model_on_scopes(edges, rng.integers(2, 4, 10), rng, scale, zero_fraction))


@pytest.mark.parametrize("seed", range(10))
def test_gbp_one_region_matches_enumeration(seed):
    assert_exact(make_random_model(seed, zero_fraction=0.2), regions=[range(6)])


def test_gbp_listed_junction_tree_matches_enumeration():
    assert_exact(make_spin_glass(0, 4, 3, 2), regions=(range(i, i + 4) for i in range(9)))


def test_gbp_without_variables_returns_constant():
    assert infer(FactorModel.from_factors([], [((), 2.0)]), "gbp").log_z == pytest.approx(np.log(2))


@pytest.mark.parametrize("seed", range(3))
def test_gbp_grid_is_more_accurate_than_bp(seed):
    model = make_spin_glass(seed, 4, 4)
    expected = enumerate_model(model).flat
    beliefs = infer(model, "gbp")
    assert beliefs.diagnostics["outer_regions"] == 9
    bp_error = abs(infer(model, "bp").marginals.flat - expected).max()
    assert abs(beliefs.marginals.flat - expected).max() < bp_error / 10


@pytest.mark.parametrize("seed", range(5))
def test_gbp_factor_regions_match_bp(seed):
    model = make_random_model(seed, scale=0.4)
    expected, beliefs = infer(model, "bp"), infer(model, "gbp", regions="factors")
    assert beliefs.marginals.flat == pytest.approx(expected.marginals.flat, abs=1e-5)
    assert beliefs.log_z == pytest.approx(expected.log_z, abs=1e-5)


def test_gbp_edge_weights_as_counting_numbers_match_trbp():
    model = make_spin_glass(0, 4, 4, 2)
    expected = infer(model, "trbp")
    beliefs = infer(model, "gbp", counting_numbers=expected.diagnostics["edge_weights"])
    assert beliefs.marginals.flat == pytest.approx(expected.marginals.flat, abs=1e-4)
    assert beliefs.log_z == pytest.approx(expected.log_z, abs=1e-4)


def test_gbp_positive_counting_numbers_match_convex_solver():
    model, rng = make_spin_glass(1, 2, 3, 2), np.random.default_rng(0)
    edges = [tuple(model.scope(factor).tolist()) for factor in range(model.n_factors)]
    numbers = {region: rng.uniform(0.2, 1.5) for region in [*edges, *range(6)]}
    nodes, pairs = cp.Variable((6, 2)), [cp.Variable((2, 2)) for _ in edges]
    objective = sum(
        nodes[i] @ model.unary(i) + numbers[i] * cp.sum(cp.entr(nodes[i])) for i in range(6)
    )
    constraints = [cp.sum(nodes, axis=1) == 1]
    for factor, (edge, pair) in enumerate(zip(edges, pairs, strict=True)):
        objective += cp.sum(
            cp.multiply(pair, model.log_table(factor)) + numbers[edge] * cp.entr(pair)
        )
        constraints += [cp.sum(pair, axis=1 - axis) == nodes[edge[axis]] for axis in (0, 1)]
    optimum = cp.Problem(cp.Maximize(objective), constraints).solve()
    beliefs = infer(model, "gbp", counting_numbers=numbers)
    assert beliefs.log_z == pytest.approx(optimum, abs=1e-4)
    assert np.asarray(beliefs.marginals) == pytest.approx(nodes.value, abs=1e-3)


def test_gbp_diverging_first_stage_matches_double_loop(monkeypatch):
    """Undamped updates drive the hub's belief to zero, where they no longer change it."""
    model = make_random_pairwise_model(0, 12, (2, 2), density=1, scale=0.4)
    monkeypatch.setattr(solver, "STAGES", [(1.0, 8)])
    expected = infer(model, "gbp", max_iter=50_000).marginals.flat
    monkeypatch.setattr(solver, "STAGES", [(0.0, 1), (1.0, 1)])
    assert infer(model, "gbp").marginals.flat == pytest.approx(expected, abs=1e-4)


def test_gbp_split_sweeps_give_same_result(monkeypatch):
    model = make_spin_glass(0, 4, 4)
    expected = infer(model, "gbp", trace=True)
    assert expected.trace.objective[-1] == expected.log_z
    monkeypatch.setattr(solver, "ENTRIES_PER_CALL", 50)
    assert np.array_equal(infer(model, "gbp").marginals.flat, expected.marginals.flat)


def test_gbp_named_variables_resolve_regions():
    names = list(itertools.product("ab", (0, 1)))
    tables = np.random.default_rng(0).random((4, 2, 2))
    model = FactorModel.from_pairwise(
        np.ones((4, 2)), make_grid_edges(2, 2), tables, variable_names=names
    )
    assert_exact(model, regions=[names], counting_numbers={names[0]: 0, tuple(names): 1})


def test_gbp_iterator_region_serves_several_calls():
    backend, model = configure("gbp", regions=[iter(range(4))]), make_spin_glass(0, 2, 2)
    assert [infer(model, backend).diagnostics["outer_regions"] for _ in range(2)] == [1, 1]


def test_gbp_odd_cycle_of_inequalities_raises():
    model = FactorModel.from_pairwise(np.ones((3, 2)), [(0, 1), (1, 2), (2, 0)], 1 - np.eye(2))
    with pytest.raises(ImpossibleEvidenceError):
        infer(model, "gbp")


def test_gbp_limits_hold():
    model = make_spin_glass(0, 8, 8)
    with pytest.raises(IntractableError, match="memory_limit"):
        infer(model, "gbp", regions=[range(64)])
    with pytest.warns(ConvergenceWarning):
        assert infer(model, "gbp", time_limit=0).iterations == 0
    assert infer(model, "gbp", max_region_size=15).diagnostics["outer_regions"] == model.n_factors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regions": "loops"}, "regions must be"),
        ({"regions": 3}, "regions must be"),
        ({"regions": [0, 1, 2, 3]}, "list of variables, got 0"),
        ({"regions": [[[0, 1]]]}, "list of variables"),
        ({"counting_numbers": np.array(0.0)}, "must be positive"),
        ({"regions": [[0, 9]]}, "variable 9"),
        ({"counting_numbers": [1, 1]}, "each of the 4 factors"),
        ({"counting_numbers": 0}, "must be positive"),
        ({"counting_numbers": np.nan}, "finite"),
        ({"counting_numbers": "convex"}, "finite"),
        ({"counting_numbers": {(0, 3): 1}}, "not a region"),
        ({"counting_numbers": {(0, 1): 1, (1, 0): 2}}, "both"),
    ],
)
def test_gbp_invalid_option_raises(options, message):
    with pytest.raises(InvalidOptionError, match=message):
        infer(make_spin_glass(0, 2, 2), "gbp", **options)
