import numpy as np
import pytest
from enumeration import make_random_model

from semx.inference.elimination.plan import EliminationPlan
from semx.inference.elimination.reduction import Reduction
from semx.inference.partition.elimination_tree import compute_elimination_tree, compute_postorder


@pytest.mark.parametrize("seed", range(5))
def test_compute_postorder_keeps_clusters_and_makes_subtrees_contiguous(seed):
    graph = Reduction.from_model(make_random_model(seed, 30, 35, (2, 3))).graph
    order = np.random.default_rng(seed).permutation(30)
    postorder = compute_postorder(graph, order)
    sizes = [
        sorted(EliminationPlan.from_order(graph, item).cluster_sizes) for item in (order, postorder)
    ]
    assert sizes[0] == sizes[1]
    parents = compute_elimination_tree(graph, postorder)
    for rank, parent in enumerate(parents):
        assert (parents[rank + 1 : parent] <= parent).all()
