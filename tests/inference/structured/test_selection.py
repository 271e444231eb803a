import numpy as np
import pytest

from semx.factors import (
    CardinalityFactor,
    FactorModel,
    NoisyOrFactor,
    ParityFactor,
    grid_edges,
    potts,
)
from semx.inference import ConvergenceWarning, Options, infer, infer_map
from semx.inference.budget import Budget
from semx.inference.structured.max_product import run_reinforced_max_product
from semx.inference.structured.selection import _limit_options
from semx.inference.structured.treewidth import exceeds_treewidth


def make_code(bit_count, check_degree, log_odds, odd=False):
    rng = np.random.default_rng(0)
    checks = np.concatenate([rng.permutation(bit_count) for _ in range(3)]).reshape(
        -1, check_degree
    )
    factors = [(checks, ParityFactor(odd))]
    return FactorModel.from_factors(
        [2] * bit_count, factors, True, unary=np.outer(log_odds, [0, 1])
    )


def test_auto_large_code_decodes_by_message_passing():
    model = make_code(600, 10, np.random.default_rng(1).normal(-6, 12**0.5, 600))
    assert (model.log_unary[1::2] > 0).sum() > 10
    beliefs = infer(model)
    assert (beliefs.method, beliefs.converged) == ("bp", True)
    assert np.asarray(beliefs.marginals)[:, 1].max() < 1e-6
    result = infer_map(model)
    assert result.method == "max-product"
    assert not result.assignment.any()


def test_auto_undecoded_code_is_not_converged():
    model = make_code(600, 10, np.random.default_rng(1).normal(-1.5, 3**0.5, 600))
    assert infer(model, "bp").converged
    with pytest.warns(ConvergenceWarning, match="no sampler produced"):
        assert not infer(model).converged


def test_auto_small_code_is_exact():
    beliefs = infer(make_code(16, 8, np.ones(16)))
    assert (beliefs.method, beliefs.log_z_kind) == ("exact", "exact")


def test_auto_symmetric_modes_are_reported():
    side = 30
    factors = [
        (grid_edges(side, side), potts(2, 2.0)),
        (range(side**2), CardinalityFactor(log_potentials=np.linspace(0, 0.1, side**2 + 1))),
    ]
    with pytest.warns(ConvergenceWarning, match="another start"):
        infer(FactorModel.from_factors([2] * side**2, factors, log=True))


@pytest.mark.parametrize(
    ("factor", "is_reduced"), [(ParityFactor(), False), (NoisyOrFactor(0.5), True)]
)
def test_limit_options_costly_factors_get_fewer_iterations(factor, is_reduced):
    scopes = np.arange(1000)[:, None] + np.arange(100)
    model = FactorModel.from_factors([2] * 1100, [(scopes, factor)])
    options = _limit_options(model, Options(), Budget.from_time_limit(None), maximize=True)
    assert (options.max_iter < 200) == is_reduced


def test_reinforced_max_product_tied_matching_finds_permutation():
    cells = np.arange(144).reshape(12, 12)
    factors = [(np.vstack([cells, cells.T]), CardinalityFactor(min_count=1, max_count=1))]
    model = FactorModel.from_factors([2] * 144, factors)
    assignment = run_reinforced_max_product(model, Options()).assignment.reshape(12, 12)
    assert (assignment.sum(axis=0) == 1).all()
    assert (assignment.sum(axis=1) == 1).all()


@pytest.mark.parametrize(("observed_count", "expected"), [(0, True), (2950, False)])
def test_exceeds_treewidth_code_depends_on_evidence(observed_count, expected):
    model = make_code(3000, 30, np.zeros(3000)).condition(dict.fromkeys(range(observed_count), 0))
    assert exceeds_treewidth(model, 30, seed=0) == expected


def test_exceeds_treewidth_band_graph_is_never_rejected():
    edges = np.array([(i, j) for i in range(200) for j in range(i + 1, min(i + 13, 200))])
    model = FactorModel.from_factors([2] * 200, [(edges, ParityFactor())])
    assert not exceeds_treewidth(model, 12, seed=0)
    assert exceeds_treewidth(model, 5, seed=0)


@pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")
@pytest.mark.parametrize("seed", [0, 2])
def test_auto_dense_noisy_or_network_corrects_bp(seed):
    rng = np.random.default_rng(seed)
    factors = [((cause,), [0.98, 0.02]) for cause in range(12)]
    for finding in range(12, 20):
        scope = (*rng.choice(12, 8, replace=False), finding)
        factors.append((scope, NoisyOrFactor(rng.uniform(0.05, 0.9, 8), leak=0.01)))
    evidence = {finding: int(finding < 17) for finding in range(12, 20)}
    model = FactorModel.from_factors([2] * 20, factors).condition(evidence)
    expected = infer(model, "exact").marginals.flat
    assert abs(infer(model, "bp").marginals.flat - expected).max() > 0.1
    beliefs = infer(model, memory_limit=2000)
    assert (beliefs.method, beliefs.converged) == ("gibbs", True)
    assert beliefs.marginals.flat == pytest.approx(expected, abs=0.03)
