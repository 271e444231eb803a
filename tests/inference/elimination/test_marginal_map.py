import numpy as np
import pytest
from enumeration import enumerate_model, make_random_model, make_spin_glass
from scipy.special import logsumexp

from semx.factors import FactorModel, ImpossibleEvidenceError, IntractableError
from semx.inference import Deadline, Options, infer_map
from semx.inference.elimination.ordering.annealing import anneal_order
from semx.inference.elimination.plan import EliminationPlan
from semx.inference.elimination.problem import EliminationProblem


@pytest.mark.parametrize(("scale", "zero_fraction"), [(1, 0), (1, 0.4), (3000, 0.2)])
def test_marginal_map_random_models_match_enumeration(scale, zero_fraction):
    for seed in range(40):
        model = make_random_model(seed, 7, seed % 14, (1, 4), 3, scale, zero_fraction)
        order = np.random.default_rng(seed).permutation(7)
        variables = order[: seed % 8].tolist()
        log_joint = enumerate_model(model).log_joint.transpose(order)
        expected = logsumexp(log_joint[..., None], axis=tuple(range(len(variables), 8)))
        result = infer_map(model, "exact", variables=variables)
        assert result.optimal
        assert result.log_value == pytest.approx(expected.max(), abs=1e-8)
        assert expected[tuple(result.assignment)] == pytest.approx(expected.max(), abs=1e-8)


def test_marginal_map_impossible_evidence_raises():
    model = FactorModel.from_pairwise(np.ones((3, 2)), [(0, 1), (1, 2), (0, 2)], 1 - np.eye(2))
    with pytest.raises(ImpossibleEvidenceError):
        infer_map(model, "exact", variables=[0])


def test_marginal_map_large_constrained_width_raises():
    edges = [(0, leaf) for leaf in range(1, 41)]
    star = FactorModel.from_pairwise(np.ones((41, 2)), edges, 1 + np.eye(2))
    with pytest.raises(IntractableError, match="memory_limit"):
        infer_map(star, "exact", variables=range(1, 41))


def test_anneal_order_deferred_variables_keep_positions_and_cost_decreases():
    variables = np.array([0, 27, 63])
    problem = EliminationProblem.from_model(make_spin_glass(0, 8, 8), Options(), 1.0, variables)
    assert sorted(problem.order[-3:]) == variables.tolist()
    graph, rng = problem.reduction.graph, np.random.default_rng(0)
    random_order = np.concatenate([rng.permutation(problem.order[:-3]), variables])
    random_plan = EliminationPlan.from_order(graph, random_order)
    order = anneal_order(random_plan, 500, rng, Deadline(None), deferred_count=3)
    assert order[-3:].tolist() == variables.tolist()
    assert sorted(order) == list(range(64))
    assert EliminationPlan.from_order(graph, order).seconds < random_plan.seconds / 4
