import itertools

import numpy as np
import pytest
from enumeration import make_grid_edges

from semx.inference import Deadline
from semx.inference.regions.region_graph import RegionGraph
from semx.inference.regions.selection import iterate_short_cycles


@pytest.mark.parametrize("seed", range(20))
def test_from_clusters_counts_each_covered_subset_once(seed):
    rng = np.random.default_rng(seed)
    clusters = [frozenset(rng.choice(8, rng.integers(1, 6)).tolist()) for _ in range(9)]
    graph = RegionGraph.from_clusters(clusters, 8, Deadline(None))
    numbers = graph.compute_counting_numbers({}, 1.0, Deadline(None))
    for cluster in clusters:
        for size in range(1, len(cluster) + 1):
            for subset in itertools.combinations(cluster, size):
                assert sum(n for region, n in numbers.items() if region >= set(subset)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_iterate_short_cycles_shuffled_grid_returns_faces(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(30)
    scopes = [frozenset(edge) for edge in labels[rng.permutation(make_grid_edges(5, 6))].tolist()]
    windows = np.lib.stride_tricks.sliding_window_view(labels.reshape(5, 6), (2, 2))
    faces = {frozenset(face) for face in windows.reshape(-1, 4).tolist()}
    assert set(filter(None, iterate_short_cycles(scopes, [2] * 30, 16))) == faces


def test_iterate_short_cycles_complete_graph_returns_star():
    scopes = [frozenset(pair) for pair in itertools.combinations(range(6), 2)]
    expected = {scope | {0} for scope in scopes if 0 not in scope}
    assert set(filter(None, iterate_short_cycles(scopes, [2] * 6, 16))) == expected
