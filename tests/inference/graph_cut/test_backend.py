import itertools

import numpy as np
import pytest
from command import run_command
from enumeration import enumerate_model, make_random_model
from model_building import make_penalized_model

from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    InvalidOptionError,
    ising_grid,
    potts,
    potts_grid,
    write_uai,
)
from semx.inference import compare, configure, infer_map
from semx.inference.graph_cut import min_cut

STRICT = configure("graph-cut", require_submodular=True)


def is_submodular(table):
    return table[0, 0] + table[1, 1] >= table[0, 1] + table[1, 0]


def make_submodular_model(seed, zeros):
    """Include constant, unary and repeated factors, with scopes in either order."""
    rng, factors = np.random.default_rng(seed), []
    while len(factors) < 14:
        scope = rng.choice(7, rng.choice([0, 1, 1, 2, 2, 2, 2, 2]), replace=False)
        shape = (2,) * len(scope)
        forbidden = rng.random(shape) < zeros * (len(scope) == 2 or len(scope) / 2)
        table = np.where(forbidden, -np.inf, 3 * rng.normal(size=shape))
        if len(scope) < 2 or is_submodular(table):
            factors.append((scope, table))
    return FactorModel.from_factors([2] * 7, factors, log=True)


def check_against_enumeration(model):
    """Assert that graph-cut agrees with enumeration, and return whether `model` is feasible."""
    best_log_value = enumerate_model(model).best_log_value
    if best_log_value == -np.inf:
        with pytest.raises(ImpossibleEvidenceError):
            infer_map(model, STRICT)
        return False
    result = infer_map(model, STRICT)
    assert result.optimal
    assert result.log_value == model.log_value(result.assignment) == pytest.approx(best_log_value)
    return True


@pytest.mark.parametrize("zeros", [0, 0.1, 0.25])
def test_graph_cut_submodular_model_is_exact(zeros):
    feasibility = [
        check_against_enumeration(make_submodular_model(seed, zeros)) for seed in range(150)
    ]
    assert sum(feasibility) > 10
    assert all(feasibility) == (zeros == 0)


def test_graph_cut_every_zero_pattern_is_exact_or_raises():
    for pattern in itertools.product([0, 1], repeat=4):
        table = np.where(np.reshape(pattern, (2, 2)), -np.inf, [[1.0, 0], [-2, 3]])
        for unary in np.random.default_rng(0).normal(0, 5, (8, 2, 2)):
            model = FactorModel.from_pairwise(unary, [(0, 1)], table, log=True)
            if is_submodular(table):
                assert check_against_enumeration(model) != all(pattern)
            else:
                with pytest.raises(InvalidOptionError, match="not submodular"):
                    infer_map(model, STRICT)


def test_graph_cut_random_model_is_exact_or_raises():
    error_count = 0
    for seed in range(200):
        try:
            assert check_against_enumeration(
                make_random_model(seed, cardinality_range=(1, 2), max_arity=2, zero_fraction=0.1)
            )
        except InvalidOptionError:
            error_count += 1
    assert 20 < error_count < 150


def test_graph_cut_evidence_can_make_model_submodular():
    tables = [-potts(2), potts(2)]
    model = FactorModel.from_pairwise(np.zeros((3, 2)), [(0, 1), (1, 2)], tables, log=True)
    with pytest.raises(InvalidOptionError, match=r"factor 0 over \(0, 1\) is not submodular"):
        infer_map(model, STRICT)
    assert infer_map(model, "graph-cut", evidence={0: 0}).assignment.tolist() == [0, 1, 1]
    likelihoods = dict.fromkeys(range(9), (1, 0, 2))
    assert check_against_enumeration(potts_grid(3, 3).condition(virtual_evidence=likelihoods))


def test_graph_cut_repeated_factors_are_summed():
    unary, tables = [[0, 1], [2, 0]], [-potts(2), potts(2, 3)]
    assert check_against_enumeration(
        FactorModel.from_pairwise(unary, [(0, 1), (1, 0)], tables, log=True)
    )


def test_graph_cut_strengths_products_and_no_edges_are_exact():
    rng = np.random.default_rng(0)
    unary, edges = rng.normal(size=(4, 2)), [(0, 1), (1, 2), (3, 2)]
    products = rng.random((3, 2, 1)) * rng.random((3, 1, 2))
    assert check_against_enumeration(FactorModel.from_pairwise(np.exp(unary), edges, products))
    assert check_against_enumeration(
        FactorModel.from_pairwise(unary, edges, -potts(2), True, strengths=[-1, 0, -9])
    )
    assert check_against_enumeration(FactorModel.from_pairwise(unary, [], [], log=True))
    assert infer_map(FactorModel.from_factors([], []), "graph-cut").log_value == 0


@pytest.mark.parametrize("seed", range(10))
def test_alpha_expansion_result_has_no_improving_move(seed):
    model = potts_grid(2, 4, states=4, seed=seed).condition({seed % 8: 3})
    result, joint = infer_map(model, "graph-cut", trace=True), enumerate_model(model).log_joint
    assert result.converged
    assert result.trace.objective[-1] == result.log_value > -np.inf
    for label in range(4):
        reachable = joint[np.ix_(*[(state, label) for state in result.assignment])]
        assert reachable.max() == pytest.approx(result.log_value)


def test_alpha_expansion_respects_limits():
    model = potts_grid(20, 20, states=5)
    assert infer_map(model, "graph-cut", max_iter=1, tol=0).iterations == 1
    assert not infer_map(model, "graph-cut", time_limit=0, tol=0).converged


def test_graph_cut_unsupported_model_raises():
    triple = FactorModel.from_factors([2] * 3, [((0, 1, 2), np.ones((2, 2, 2)))])
    with pytest.raises(InvalidOptionError, match="more than two variables"):
        infer_map(triple, "graph-cut")
    with pytest.raises(InvalidOptionError, match="not a metric"):
        infer_map(FactorModel.from_pairwise(np.ones((2, 3)), [(0, 1)], 2 - np.eye(3)), STRICT)


def test_graph_cut_in_compare_and_cli_matches_exact(tmp_path):
    model = ising_grid(8, 8, attractive=True)
    table = compare([model, ising_grid(3, 3)], {"cut": STRICT}, task="MAP")
    assert table.status.tolist() == ["ok", "failed"]
    assert table.error[0] == pytest.approx(0, abs=1e-9)
    write_uai(model, tmp_path / "grid.uai")
    cut, exact = (
        run_command("infer", tmp_path / "grid.uai", "--task", "MAP", "--method", method)
        for method in ("graph-cut", "exact")
    )
    assert (cut.stdout, cut.stderr) == (exact.stdout, "method: graph-cut; optimal\n")


def test_graph_cut_time_limit_interrupts_single_cut(monkeypatch):
    monkeypatch.setattr(min_cut, "DEADLINE_CHECK_ARCS", 10)
    result = infer_map(ising_grid(8, 8, attractive=True), "graph-cut", time_limit=0, tol=0)
    assert (result.converged, result.iterations, result.bound) == (False, 0, np.inf)


def test_alpha_expansion_warm_start_from_result_needs_one_round():
    model = potts_grid(20, 20, states=5)
    cold_result = infer_map(model, "graph-cut")
    warm_result = infer_map(model, "graph-cut", warm_start=cold_result)
    assert (warm_result.log_value, warm_result.iterations) == (cold_result.log_value, 1)
    assert cold_result.iterations > 1


@pytest.mark.parametrize("penalty", [9e9, 1e13, 1e17, 1e30, 1e300])
def test_graph_cut_extreme_penalties_keep_valid_bound(penalty):
    solved_count = 0
    for seed in range(100):
        model = make_penalized_model(seed, penalty)
        if model.arities.max() > 2:
            continue
        result = infer_map(model, "graph-cut")
        solved_count += 1
        optimum = enumerate_model(model).best_log_value
        assert result.bound >= optimum - 1e-4 - 1e-14 * abs(optimum)
    assert solved_count > 10


def test_graph_cut_interrupted_cut_returns_better_warm_start(monkeypatch):
    monkeypatch.setattr(min_cut, "DEADLINE_CHECK_ARCS", 10)
    model = ising_grid(8, 8, attractive=True)
    optimum = infer_map(model, "graph-cut")
    result = infer_map(model, "graph-cut", time_limit=0, tol=0, warm_start=optimum)
    assert (result.iterations, result.log_value) == (0, optimum.log_value)
