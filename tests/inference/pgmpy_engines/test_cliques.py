import itertools

import networkx as nx
import numpy as np
import pytest
from enumeration import make_spin_glass
from networks import LOOPY_SCOPES, build_markov_network, enumerate_joint, make_factors
from numpy.testing import assert_allclose
from pgmpy.inference import VariableElimination
from pgmpy.models import JunctionTree
from random_networks import enumerate_log_joint, make_random_markov_network

from semx.factors import (
    ImpossibleEvidenceError,
    IntractableError,
    InvalidModelError,
    InvalidOptionError,
)
from semx.inference import ExactInference


def assert_beliefs_match_enumeration(engine, joint, reduce):
    beliefs = engine.get_clique_beliefs() | engine.get_sepset_beliefs()
    for belief in beliefs.values():
        table = np.moveaxis(joint[..., None], belief.variables, range(len(belief.variables)))
        assert_allclose(belief.values, reduce(table.reshape(*belief.values.shape, -1), axis=-1))
    for (first, second), belief in engine.get_sepset_beliefs().items():
        assert set(belief.variables) == set(first) & set(second)
    assert list(engine.get_clique_beliefs()) == engine.get_cliques()


@pytest.mark.parametrize(("method", "reduce"), [("calibrate", np.sum), ("max_calibrate", np.max)])
def test_calibrate_random_networks_match_enumeration(method, reduce):
    for seed in range(36):
        network = make_random_markov_network(seed, zero_fraction=0.2 * (seed % 2))
        joint = np.exp(enumerate_log_joint(network))
        if not joint.any():
            with pytest.raises(ImpossibleEvidenceError):
                getattr(ExactInference(network), method)()
            continue
        for engine in map(ExactInference, [network, ExactInference(network).junction_tree]):
            getattr(engine, method)()
            assert_beliefs_match_enumeration(engine, joint, reduce)
        for first, second in itertools.permutations(engine.get_cliques(), 2):
            assert not set(first) <= set(second)


def test_calibrate_overflowing_total_is_normalized():
    factors = make_factors(LOOPY_SCOPES)
    engine = ExactInference(build_markov_network([factor * 1e200 for factor in factors]))
    engine.calibrate()
    for clique, belief in engine.get_clique_beliefs().items():
        assert_allclose(belief.values, enumerate_joint(factors, clique))


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_junction_tree_out_of_range_potentials_are_scaled(scale):
    factors = make_factors(LOOPY_SCOPES)
    engine = ExactInference(build_markov_network([factor * scale for factor in factors]))
    with pytest.warns(RuntimeWarning, match="scaled to a maximum of 1"):
        junction_tree = engine.junction_tree
    assert_allclose(
        ExactInference(junction_tree).query(["a"]).values, enumerate_joint(factors, "a")
    )


def test_calibrate_over_memory_limit_raises():
    with pytest.raises(IntractableError, match="memory_limit"):
        ExactInference(make_spin_glass(0, 8, 8).to_pgmpy(), memory_limit=10_000).calibrate()


def test_query_junction_tree_matches_enumeration():
    factors = make_factors(LOOPY_SCOPES)
    junction_tree = build_markov_network(factors).to_junction_tree()
    engine = ExactInference(junction_tree)
    actual = engine.query(["c", "a"], {"d": "y"})
    assert_allclose(actual.values, enumerate_joint(factors, "ca", {"d": "y"}))
    assert set(engine.get_cliques()) == set(junction_tree)
    assert engine.junction_tree.check_model()


def test_calibrate_without_running_intersection_raises():
    junction_tree = JunctionTree([(("a", "b"), ("b", "c")), (("b", "c"), ("c", "a"))])
    junction_tree.add_factors(*make_factors(["ab", "bc", "ca"]))
    with pytest.raises(InvalidModelError, match="running intersection"):
        ExactInference(junction_tree).calibrate()


@pytest.mark.parametrize("seed", range(3))
def test_induced_graph_and_width_match_variable_elimination(seed):
    network = make_spin_glass(0, 3, 4).to_pgmpy()
    order = np.random.default_rng(seed).permutation(12).tolist()
    engine, peer = ExactInference(network), VariableElimination(network)
    assert nx.utils.edges_equal(engine.induced_graph(order).edges, peer.induced_graph(order).edges)
    assert engine.induced_width(order) == peer.induced_width(order)
    with pytest.raises(InvalidOptionError, match=rf"missing: \[{order[0]}\]"):
        engine.induced_width(order[1:])


@pytest.mark.parametrize("order", [None, [["a"]]])
def test_induced_width_invalid_order_type_raises(order):
    with pytest.raises(InvalidOptionError, match="must be a list of variables"):
        ExactInference(build_markov_network(make_factors(["a"]))).induced_width(order)
