import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from semx.factors.grids import grid_edges
from semx.inference.graph_cut import min_cut
from semx.inference.graph_cut.min_cut import find_source_side
from semx.inference.runtime.threads import Deadline


def find_sink_side(terminal_capacity, edges, capacities):
    """Return the smallest source side of the reversed network."""
    residuals = capacities[::-1].T.flatten()
    return find_source_side(-terminal_capacity, edges, residuals, Deadline(None))


def find_sink_side_with_scipy(terminal_capacity, edges, capacities):
    """Return the nodes that reach the sink after SciPy's maximum flow, which needs integers."""
    source, sink = len(terminal_capacity), len(terminal_capacity) + 1
    matrix = np.zeros((sink + 1, sink + 1), np.int32)
    np.add.at(matrix, tuple(edges.T), capacities[0])
    np.add.at(matrix, tuple(edges.T[::-1]), capacities[1])
    matrix[source, :source] = terminal_capacity.clip(min=0)
    matrix[:source, sink] = (-terminal_capacity).clip(min=0)
    residual_capacity = matrix - maximum_flow(csr_array(matrix), source, sink).flow.toarray()
    return np.isin(np.arange(source), breadth_first_order(csr_array(residual_capacity.T), sink)[0])


@pytest.mark.parametrize("check_interval", [20, 2**17])
@pytest.mark.parametrize("is_grid", [True, False])
def test_min_cut_with_ties_matches_scipy(monkeypatch, is_grid, check_interval):
    monkeypatch.setattr(min_cut, "DEADLINE_CHECK_ARCS", check_interval)
    rng, nontrivial_count = np.random.default_rng(0), 0
    for _ in range(150):
        edges = grid_edges(12, 12) if is_grid else rng.integers(144, size=(300, 2))
        edges = edges[edges[:, 0] != edges[:, 1]]
        terminal_capacity = rng.integers(-12, 13, 144) * (rng.random(144) < rng.random())
        capacities = rng.integers(5, size=(2, len(edges)))
        actual = find_sink_side(terminal_capacity / 4, edges, capacities / 4)
        assert (
            actual.tolist()
            == find_sink_side_with_scipy(terminal_capacity, edges, capacities).tolist()
        )
        nontrivial_count += 0 < actual.mean() < 1
    assert nontrivial_count > 100


def test_min_cut_isolated_nodes_follow_terminal_capacity():
    actual = find_sink_side(np.array([1.0, 0, -1]), np.empty((0, 2), int), np.empty((2, 0)))
    assert actual.tolist() == [False, False, True]
