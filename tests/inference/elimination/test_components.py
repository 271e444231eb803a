import networkx as nx
import numpy as np
import pytest
from enumeration import enumerate_model, make_random_model

from semx.factors import FactorModel
from semx.inference.elimination.components import Submodel, label_components, merge_beliefs
from semx.inference.elimination.reduction import Reduction
from semx.inference.results import Beliefs, LogZKind, Marginals


@pytest.mark.parametrize("seed", range(20))
def test_label_components_matches_networkx(seed):
    graph = Reduction.from_model(make_random_model(seed, 40, 2 * seed, (2, 3))).graph
    network = nx.empty_graph(40)
    for scope in np.split(graph.variables, graph.offsets[1:-1]):
        nx.add_path(network, scope.tolist())
    component_count, labels = label_components(graph)
    actual = [np.flatnonzero(labels == label).tolist() for label in range(component_count)]
    assert sorted(actual) == sorted(map(sorted, nx.connected_components(network)))


@pytest.mark.parametrize("seed", range(20))
def test_submodel_log_z_values_sum_to_parent(seed):
    model = make_random_model(seed, 9, 7, zero_fraction=0.3)
    reduction = Reduction.from_model(model)
    component_count, labels = label_components(reduction.graph)
    submodels = [
        Submodel.from_reduction(reduction, labels == label) for label in range(component_count)
    ]
    log_z = reduction.log_constant + sum(
        enumerate_model(submodel.model).log_z for submodel in submodels
    )
    assert log_z == pytest.approx(enumerate_model(model).log_z)


def test_merge_beliefs_sums_bounds_and_variances():
    reduction = Reduction.from_model(FactorModel.from_factors([2, 2, 2], [((), 2.0)], log=True))
    submodels = [Submodel.from_reduction(reduction, np.arange(3) == index) for index in range(3)]
    guarantees = [
        {"log_z_kind": LogZKind.EXACT},
        {"log_z_bounds": (0.0, 3.0), "log_z_standard_error": 0.3},
        {"log_z_kind": LogZKind.LOWER_BOUND, "log_z_standard_error": 0.4},
    ]
    parts = [
        (submodel, Beliefs(Marginals(submodel.model, [0.5, 0.5]), 1.0, **fields))
        for submodel, fields in zip(submodels, guarantees, strict=True)
    ]
    beliefs = merge_beliefs(reduction, parts)
    assert (beliefs.log_z, beliefs.get_log_z_interval()) == (5, (4, np.inf))
    assert beliefs.log_z_standard_error == pytest.approx(0.5)
