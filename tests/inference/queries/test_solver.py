"""Queries through the pgmpy classes, against enumeration, by each route that the solver has."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from enumeration import make_spin_glass
from networks import build_markov_network
from numpy.testing import assert_allclose
from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
from pgmpy.models import DiscreteBayesianNetwork
from random_networks import (
    enumerate_log_joint,
    make_random_bayesian_network,
    make_random_markov_network,
)
from scipy.special import logsumexp

from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    IntractableError,
    InvalidEvidenceError,
    InvalidModelError,
)
from semx.inference import AutoInference, ConvergenceWarning, ExactInference, LoopyBP, infer
from semx.inference.queries import (
    backend_runs,
    contraction_order,
    direct,
    plan_cache,
    small_queries,
)


def build_network(parents_by_node, seed=0):
    """Return a Bayesian network of binary variables with random positive CPDs."""
    rng, network = np.random.default_rng(seed), DiscreteBayesianNetwork()
    network.add_nodes_from(parents_by_node)
    for node, parents in parents_by_node.items():
        network.add_edges_from([(parent, node) for parent in parents])
        table = rng.dirichlet([1, 1], 2 ** len(parents)).T
        network.cpds.append(TabularCPD(node, 2, table, parents, [2] * len(parents)))
    return network


def build_pairwise_findings(cause_count):
    """Return causes with a child for each pair, so that the moral graph has a clique of them."""
    pairs = itertools.combinations(range(cause_count), 2)
    return build_network({cause: [] for cause in range(cause_count)} | {p: list(p) for p in pairs})


def marginalize(log_joint, variables):
    table = np.moveaxis(log_joint[..., None], variables, range(len(variables)))
    table = logsumexp(table, axis=tuple(range(len(variables), table.ndim)))
    return np.exp(table - logsumexp(table))


def assert_queries_match_enumeration(engine, rng):
    shape = enumerate_log_joint(engine.model).shape
    order, evidence_count = rng.permutation(len(shape)).tolist(), rng.integers(4)
    variables = order[evidence_count:][: rng.integers(1, len(shape))]
    likelihoods = [
        DiscreteFactor([variable], [shape[variable]], rng.choice([0, 0.1, 1, 5], shape[variable]))
        for variable in rng.integers(len(shape), size=rng.choice([0, 0, 1, 3])).tolist()
    ]
    for _ in range(2):  # The second evidence reuses the plans.
        evidence = {variable: rng.integers(shape[variable]) for variable in order[:evidence_count]}
        log_joint = enumerate_log_joint(engine.model, evidence, likelihoods)
        arguments = variables, evidence, likelihoods
        if log_joint.max() == -np.inf:
            for run_query in (engine.query, engine.map_query):
                with pytest.raises(ImpossibleEvidenceError):
                    run_query(*arguments)
            continue
        expected = marginalize(log_joint, variables)
        assert_allclose(engine.query(*arguments).values, expected, atol=1e-10)
        best_states = engine.map_query(*arguments)
        assert expected[tuple(best_states.values())] == pytest.approx(expected.max())
        for variable, marginal in engine.query(*arguments, joint=False).items():
            assert_allclose(marginal.values, marginalize(log_joint, [variable]), atol=1e-10)
        assignment = engine.map_query(None, evidence, likelihoods) | evidence
        states = tuple(assignment[variable] for variable in range(len(shape)))
        assert log_joint[states] == pytest.approx(log_joint.max())


@pytest.mark.parametrize(("scale", "zero_fraction"), [(1, 0), (1, 0.6), (340, 0.2)])
@pytest.mark.parametrize("make_network", [make_random_bayesian_network, make_random_markov_network])
@pytest.mark.parametrize("route", ["small", "plan", "matrix products", "backend"])
def test_queries_random_networks_match_enumeration(
    monkeypatch, route, make_network, scale, zero_fraction
):
    if route != "small":
        monkeypatch.setattr(small_queries, "MAX_FACTOR_COUNT", -1)
    if route == "matrix products":
        monkeypatch.setattr(direct, "MIN_CONTRACTION_SECONDS", 0)
        monkeypatch.setattr(contraction_order, "MAX_KERNEL_CLUSTER_SIZE", 3)
        for name in dir(contraction_order):
            if name.startswith("SECONDS_PER"):
                monkeypatch.setattr(contraction_order, name, 1e-20)
    if route == "backend":
        monkeypatch.setattr(plan_cache, "MAX_FACTOR_COUNT", -1)
    for seed in range(5 if route == "backend" else 15):
        engine_class = ExactInference if seed % 2 else AutoInference
        engine = engine_class(make_network(seed, 7, scale, zero_fraction))
        for repeat in range(2):
            assert_queries_match_enumeration(engine, np.random.default_rng([seed, repeat]))


def test_query_grid_with_fill_edges_matches_junction_tree():
    model = make_spin_glass(0, 12, 12)
    engine, expected = ExactInference(model.to_pgmpy()), infer(model, "exact", evidence={5: 1})
    for variable in (0, 77, 143):
        assert_allclose(engine.query([variable], {5: 1}).values, expected.marginals[variable])
    assert_allclose(engine.query([70, 71], {5: 1}).values.sum(axis=1), expected.marginals[70])


def test_joint_query_large_clusters_match_junction_tree():
    # Its matrix products take long enough for their order to be annealed.
    model, variables = make_spin_glass(0, 14, 14, coupling=3), list(range(0, 196, 23))
    expected = infer(model, "exact").marginals
    joint = ExactInference(model.to_pgmpy(), n_jobs=1).query(variables)
    for axis, variable in enumerate(variables):
        assert_allclose(np.einsum(joint.values, range(9), [axis]), expected[variable])


def test_query_many_observed_children_does_not_underflow():
    network = build_network({0: []} | {child: [0] for child in range(1, 2000)})
    log_likelihoods = sum(np.log(cpd.values[1]) for cpd in network.cpds[1:])
    expected = marginalize(np.log(network.cpds[0].values) + log_likelihoods, [0])
    actual = ExactInference(network).query([0], dict.fromkeys(range(1, 2000), 1))
    assert_allclose(actual.values, expected, rtol=1e-8)


def test_query_subnormal_potentials_match_scaled_ones():
    network = build_markov_network([DiscreteFactor([0], [2], [2.0**-1070, 3 * 2.0**-1070])])
    assert_allclose(ExactInference(network).query([0]).values, [0.25, 0.75])


def test_query_intractable_barren_nodes_are_pruned():
    network = build_pairwise_findings(40)
    cpds = {cpd.variable: cpd.values for cpd in network.cpds}
    expected = np.einsum("xab,a,b->xa", cpds[0, 1], cpds[0], cpds[1])
    for engine_class in (ExactInference, LoopyBP):
        actual = engine_class(network).query([0], {(0, 1): 1}).values
        assert_allclose(actual, expected[1] / expected[1].sum(), atol=1e-6)
    marginals = ExactInference(network).query(list(network), joint=False)
    assert_allclose(marginals[0, 1].values, expected.sum(axis=1))


def test_query_rounded_cpds_match_variable_elimination():
    from pgmpy.inference import VariableElimination

    rng = np.random.default_rng(0)
    network = build_network({"a": [], "b": ["a"], "c": ["b"], "d": ["b"], "e": ["c", "d"]})
    for cpd in network.cpds:
        cpd.values *= rng.uniform(0.992, 1.008, cpd.values.shape)
    engine, peer = ExactInference(network), VariableElimination(network)
    for variable, observed in itertools.permutations("abcde", 2):
        arguments = [variable], {observed: 1}
        assert_allclose(engine.query(*arguments).values, peer.query(*arguments).values)


@pytest.fixture
def constrained_network():
    """The variable "query", beside 40 causes whose findings are 1 only if their causes differ."""
    network = build_pairwise_findings(40)
    for cpd in network.cpds[40:]:
        cpd.values = np.array([np.eye(2), 1 - np.eye(2)])
    network.add_node("query")
    network.cpds.append(TabularCPD("query", 2, [[0.3], [0.7]]))
    return network


@pytest.mark.parametrize("engine_class", [ExactInference, LoopyBP])
def test_query_intractable_separated_part_checks_evidence(constrained_network, engine_class):
    engine = engine_class(constrained_network)
    evidence = {pair: sum(pair) % 2 for pair in itertools.combinations(range(40), 2)}
    assert_allclose(engine.query(["query"], evidence).values, [0.3, 0.7])
    with pytest.raises(ImpossibleEvidenceError):
        engine.query(["query"], evidence | {(0, 1): 0})


def test_query_undecided_separated_part_warns(constrained_network, monkeypatch):
    monkeypatch.setattr(backend_runs, "find_feasible_assignment", lambda *_: None)
    evidence = dict.fromkeys(itertools.combinations(range(40), 2), 0)
    with pytest.warns(ConvergenceWarning, match="evidence may be impossible"):
        ExactInference(constrained_network).query(["query"], evidence)


@pytest.mark.parametrize("engine_class", [ExactInference, AutoInference, LoopyBP])
def test_joint_and_map_query_many_variables_are_exact(engine_class):
    network = build_network({0: []} | {child: [child // 2] for child in range(1, 17)})
    variables, engine = list(range(15, 1, -1)), engine_class(network)
    expected = marginalize(enumerate_log_joint(network, {16: 0}), variables)
    assert_allclose(engine.query(variables, {16: 0}).values, expected)
    best_states = tuple(engine.map_query(variables, {16: 0}).values())
    assert best_states == np.unravel_index(expected.argmax(), expected.shape)


def test_map_query_needs_no_joint_table():
    engine = ExactInference(
        build_network({0: []} | {child: [child - 1] for child in range(1, 200)})
    )
    variables = list(range(0, 200, 2))
    assert list(engine.map_query(variables)) == variables
    with pytest.raises(IntractableError, match=r"2\*\*100 entries.*memory_limit"):
        engine.query(variables)


def test_query_over_memory_limit_raises():
    network = make_spin_glass(0, 10, 10).to_pgmpy()
    for variables in ([0], [0, 99]):
        with pytest.raises(IntractableError, match="memory_limit"):
            ExactInference(network, memory_limit=500).query(variables)


def test_query_same_variables_reuses_plan_within_cache_limit(monkeypatch):
    plan_query, calls = plan_cache.plan_query, []
    monkeypatch.setattr(plan_cache, "plan_query", lambda *a: calls.append(a) or plan_query(*a))
    monkeypatch.setattr(small_queries, "MAX_FACTOR_COUNT", -1)
    monkeypatch.setattr(plan_cache, "MAX_CACHE_BYTES", 10 * plan_cache.BYTES_PER_ENTRY)
    engine = ExactInference(build_network({0: []} | {child: [child - 1] for child in range(1, 20)}))
    for state in range(2):
        engine.query([0], {1: state})
    assert len(calls) == 1
    for variable in [*range(2, 20), 1]:
        engine.query([0], {variable: 0})
    assert len(calls) == 20


def test_query_from_threads_and_after_pickling_is_unchanged():
    engine = ExactInference(make_spin_glass(0, 4, 4).to_pgmpy())
    requests = [([query], {observed: 0}) for query, observed in itertools.permutations(range(8), 2)]
    expected = [engine.query(*request).values for request in requests]
    copied_engine = pickle.loads(pickle.dumps(engine))
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(lambda request: copied_engine.query(*request).values, requests))
    assert_allclose(actual, expected)


@pytest.mark.parametrize("task", ["joint", "map"])
def test_query_time_limit_is_shared_by_all_runs(monkeypatch, task):
    time_limits, run_inference = (
        [],
        getattr(backend_runs, "infer" if task == "joint" else "infer_map"),
    )

    def record_time_limit(model, backend, **options):
        time_limits.append(backend.settings["time_limit"])
        return run_inference(model, backend, **options)

    monkeypatch.setattr(backend_runs, run_inference.__name__, record_time_limit)
    engine = LoopyBP(make_spin_glass(0, 1, 9).to_pgmpy(), time_limit=700)
    (engine.query if task == "joint" else engine.map_query)([0, 4, 8])
    # The runs take almost no time, so each gets its fraction of the whole limit.
    run_fraction = backend_runs.CHAIN_RULE_TIME_FRACTION if task == "joint" else 1
    expected = [700 * run_fraction / count for count in range(7 if task == "joint" else 1, 0, -1)]
    assert time_limits == pytest.approx(expected, rel=0.1)


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_joint_query_expired_time_limit_warns_and_multiplies_marginals():
    engine = LoopyBP(make_spin_glass(0, 1, 9).to_pgmpy(), time_limit=0)
    with pytest.warns(ConvergenceWarning, match="product of marginals"):
        joint = engine.query([0, 4, 8]).values
    marginals = [engine.query([variable]).values for variable in (0, 4, 8)]
    assert_allclose(joint, np.einsum("a,b,c->abc", *marginals))


def test_query_whole_network_option_disables_pruning():
    network = build_network({0: [], 1: [0], 2: [1]})
    warm_start = infer(FactorModel.from_pgmpy(network), "bp")
    actual = LoopyBP(network, warm_start=warm_start).query([0])
    assert_allclose(actual.values, network.cpds[0].values, atol=1e-6)


def test_query_large_network_converts_on_demand_and_follows_edits():
    network = build_network({0: []} | {child: [(child - 1) // 2] for child in range(1, 80)})
    expected = np.asarray(infer(FactorModel.from_pgmpy(network), evidence={9: 1}).marginals)
    engine = ExactInference(network)
    for variable in (3, 1, 79):
        assert_allclose(engine.query([variable], {9: 1}).values, expected[variable])
    assert len(ExactInference(network).map_query()) == 80
    assert ExactInference(network).query([0], None, {79: [1, 1]}) == engine.query([0])
    engine = ExactInference(network)
    engine.query([3], {9: 1})
    network.cpds[0].values[:] = 1, 0
    assert_allclose(engine.query([0], {9: 1}).values, [1, 0])
    with pytest.raises(InvalidEvidenceError, match="no variable 80"):
        ExactInference(network).query([80])


def test_query_large_network_validates_cpds_that_it_reads():
    network = build_network({0: []} | {child: [child - 1] for child in range(1, 80)})
    network.cpds[40].values[0, 0] = np.nan
    network.cpds.reverse()
    assert_allclose(ExactInference(network).query([0]).values, network.cpds[-1].values)
    with pytest.raises(InvalidModelError, match=r"factor 39 over \(40, 39\)"):
        ExactInference(network).query([50])


def test_query_large_network_state_order_ignores_barren_cpds():
    network = build_network({0: []} | {child: [child - 1] for child in range(1, 80)})
    network.cpds[1].state_names[0] = [1, 0]
    network.cpds.reverse()
    engine = ExactInference(network)
    for variables in ([0], [0, 79], [0]):
        assert engine.query(variables).state_names[0] == [0, 1]
    assert engine.map_query([0], None, {0: [0, 1]}) == {0: 1}


def test_query_after_deepcopy_compiles_no_kernel():
    engine = ExactInference(build_network({0: [], 1: [0]}))
    expected, signatures = engine.query([1]), small_queries._eliminate_variables.signatures
    assert copy.deepcopy(engine).query([1]) == expected
    assert small_queries._eliminate_variables.signatures == signatures


def test_max_marginal_over_factor_limit_raises(monkeypatch):
    monkeypatch.setattr("semx.inference.queries.solver.MAX_FACTOR_COUNT", 1)
    with pytest.raises(IntractableError, match="2 factors, and the limit is 1"):
        ExactInference(build_network({0: [], 1: [0]})).max_marginal([1])


@pytest.mark.parametrize("length", range(60, 66))
def test_query_chain_near_bit_mask_limit_matches_matrix_product(length):
    network = build_network({0: []} | {child: [child - 1] for child in range(1, length)})
    expected = np.linalg.multi_dot([cpd.values for cpd in reversed(network.cpds)])
    assert_allclose(ExactInference(network).query([length - 1]).values, expected)
