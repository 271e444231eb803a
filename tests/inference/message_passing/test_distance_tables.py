import numpy as np
import pytest
from enumeration import make_grid_edges
from reference_message_passing import ReferenceMessagePassing

from semx.factors import FactorModel, potts, truncated_distance
from semx.inference import infer_map
from semx.inference.graph.pairwise import convert_to_pairwise
from semx.inference.graph.sparse_tables import DENSE
from semx.inference.graph.structure import get_structure
from semx.inference.message_passing.kernels.distance_tables import BAND, LINEAR, QUADRATIC
from semx.inference.message_passing.tables import plan_tables

CASES = {
    "potts": (potts(5, 2) + 3, BAND),
    "short linear": (truncated_distance(7, 2.5, 0.7), BAND),
    "linear": (truncated_distance(30, 11.3, 0.3) - 1, LINEAR),
    "untruncated linear": (truncated_distance(13, 99, 0.1), LINEAR),
    "linear from probabilities": (np.log(np.exp(truncated_distance(16, 9, 0.3))), LINEAR),
    "short quadratic": (truncated_distance(18, 7, 0.1, power=2), BAND),
    "quadratic": (truncated_distance(70, 55.5, 0.01, power=2), QUADRATIC),
    "untruncated quadratic": (truncated_distance(61, 99, 0.3, power=2), QUADRATIC),
    "square root": (truncated_distance(9, 99, power=0.5), BAND),
    "linear with a jump": (truncated_distance(12, 8) - 5 * (truncated_distance(12, 8) == -8), BAND),
    "repulsive": (potts(5, -2), DENSE),
    "asymmetric": (np.triu(truncated_distance(6, 3)), DENSE),
    "hard zeros": (np.where(truncated_distance(6, 3) < -2, -np.inf, 0), DENSE),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("unary_std", [1, 30])
def test_distance_table_is_detected_and_matches_reference(name, unary_std):
    (table, kind), rng, edges = CASES[name], np.random.default_rng(0), make_grid_edges(2, 3)
    unary = rng.normal(0, unary_std, (6, len(table)))
    unary[:, 1:][rng.random((6, len(table) - 1)) < 0.3 * (name != "hard zeros")] = -np.inf
    strengths = rng.uniform(0.5, 2, len(edges))
    model = FactorModel.from_pairwise(unary, edges, table, log=True, strengths=strengths)
    _, tables, _ = plan_tables(convert_to_pairwise(model), np.ones(len(edges)), maximize=True)
    assert set(tables["entry_offset"]) == {kind}
    reference = ReferenceMessagePassing(model, maximize=True)
    for _ in range(2):
        reference.iterate_sequential(get_structure(model).graph.order, 0.5)
    state = infer_map(model, "max-product", max_iter=2, tol=0).state
    for variable in range(6):
        actual, expected = state.get_log_belief(variable), reference.compute_belief(variable)
        np.testing.assert_allclose(actual - actual.max(), expected - expected.max(), atol=1e-9)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("strength", [1, 1e9])
def test_trws_distance_table_on_chain_is_exact(name, strength):
    table, rng = CASES[name][0], np.random.default_rng(1)
    unary, table = rng.normal(0, 3, (3, len(table))), strength * (table - table.max())
    model = FactorModel.from_pairwise(unary, [(0, 1), (2, 1)], table, log=True)
    expected = (unary[0, :, None] + table).max(0) + unary[1] + (unary[2, :, None] + table).max(0)
    result = infer_map(model, "trws")
    assert (result.log_value, result.bound) == pytest.approx((expected.max(),) * 2, abs=1e-5)
