import inspect
import itertools

import numpy as np
import pandas as pd
import pytest
from enumeration import enumerate_model, make_spin_glass
from networks import (
    CHAIN_SCOPES,
    LOOPY_SCOPES,
    STATES,
    build_bayesian_network,
    build_factor_graph,
    build_markov_network,
    enumerate_joint,
    make_factor,
    make_factors,
)
from numpy.testing import assert_allclose
from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
from pgmpy.inference import Inference, VariableElimination

import semx.inference
from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    IntractableError,
    InvalidEvidenceError,
    InvalidModelError,
    InvalidOptionError,
)
from semx.inference import Beliefs, ExactInference, LogZKind, MapResult, Marginals
from semx.inference.pgmpy_engines import BackendInference


class EnumerationBackend:
    """An exact reference backend, which isolates the engine from the inference methods."""

    run_count = 0

    def infer(self, model, options):
        EnumerationBackend.run_count += 1
        enumeration = enumerate_model(model)
        if enumeration.log_z == -np.inf:
            raise ImpossibleEvidenceError
        return Beliefs(
            Marginals(model, enumeration.flat),
            enumeration.log_z,
            LogZKind.EXACT,
            factor_source=lambda factor: enumeration.compute_joint(model.scope(factor)),
        )

    def infer_map(self, model, options):
        table = enumerate_model(model).log_joint
        return MapResult(np.unravel_index(table.argmax(), table.shape), table.max())


class EnumerationEngine(BackendInference):
    method = EnumerationBackend()


def find_map_states(table, variables):
    indices = np.unravel_index(table.argmax(), table.shape)
    return {name: STATES[name][index] for name, index in zip(variables, indices, strict=True)}


@pytest.fixture
def factors():
    return make_factors(LOOPY_SCOPES)


@pytest.fixture
def engine(factors):
    return EnumerationEngine(build_markov_network(factors))


@pytest.mark.parametrize("variables", ["b", "ba", "ac", "bca", "cbd"])
@pytest.mark.parametrize("build_network", [build_markov_network, build_factor_graph])
def test_query_joint_is_normalized_in_requested_order(build_network, factors, variables):
    result = EnumerationEngine(build_network(factors)).query(list(variables))
    assert type(result) is DiscreteFactor
    assert result.variables == list(variables)
    assert result.state_names == {name: STATES[name] for name in variables}
    assert_allclose(result.values, enumerate_joint(factors, variables))


def test_query_bayesian_network_matches_enumeration():
    network = build_bayesian_network()
    result = EnumerationEngine(network).query(["a", "c"], {"d": "y"}, elimination_order="MinFill")
    assert_allclose(result.values, enumerate_joint(network.cpds, "ac", {"d": "y"}))


def test_query_joint_false_returns_dict(engine, factors):
    result = engine.query(["a", "c"], {"b": "mid"}, joint=False, show_progress=False)
    assert list(result) == ["a", "c"]
    assert_allclose(result["c"].values, enumerate_joint(factors, "c", {"b": "mid"}))


def test_query_repeated_virtual_evidence_applies_by_state_name(engine, factors):
    likelihoods = [
        TabularCPD("a", 2, [[0.9], [0.2]], state_names={"a": ["on", "off"]}),
        *make_factors("ab", seed=3),
    ]
    result = engine.query(["c"], virtual_evidence=likelihoods)
    assert_allclose(result.values, enumerate_joint(factors + likelihoods, "c"))


@pytest.mark.parametrize("virtual_evidence", [[TabularCPD("a", 2, [[0.0], [0.5]])], {"a": [0, 3]}])
def test_query_unnamed_virtual_evidence_applies_by_index(engine, factors, virtual_evidence):
    result = engine.query(["c"], virtual_evidence=virtual_evidence)
    assert_allclose(result.values, enumerate_joint(factors, "c", {"a": "on"}))


@pytest.mark.parametrize("state", STATES["b"])
def test_map_query_without_variables_applies_evidence(engine, factors, state):
    expected = find_map_states(enumerate_joint(factors, "acd", {"b": state}), "acd")
    assert engine.map_query(evidence={"b": state}) == expected


def test_map_query_subset_marginalizes_other_variables():
    table = DiscreteFactor(
        ["a", "b"], [2, 3], [4, 0, 0, 2, 2, 2], {name: STATES[name] for name in "ab"}
    )
    engine = EnumerationEngine(build_markov_network([table]))
    assert engine.map_query(["a"]) == {"a": "on"}
    assert engine.map_query(["b", "a"]) == {"a": "off", "b": "low"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["z"],), "no variable 'z'"),
        ((["a"], {"z": 0}), "no variable 'z'"),
        ((["a"], {"b": "huge"}), "no state 'huge'"),
        ((["a"], {"a": "on"}), "both queried and observed"),
        ((["a", "a"],), "queried twice"),
        (("ab",), "must be a list"),
        (([["a"]],), r"no variable \['a'\]"),
        ((["a"], ["b"]), "must be a dict"),
        ((["a"], pd.Series(["no", "yes"], ["c", "c"])), "'c' occurs twice"),
        ((["a"], None, {"c": [1, -1]}), "at least 0"),
        ((["a"], None, {"c": [1, 1, 1]}), "needs 2 values"),
        ((["a"], None, {"c": ["x", "y"]}), "real numbers"),
        ((["a"], None, make_factors(["bc"])), "of one variable"),
        ((["a"], None, [DiscreteFactor(["b"], [2], [1, 1])]), "virtual evidence on 'b'"),
        ((["a"], None, [DiscreteFactor(["z"], [2], [1, 1])]), "no variable 'z'"),
    ],
)
def test_query_invalid_argument_raises(engine, arguments, message):
    for run_query in (engine.query, engine.map_query):
        with pytest.raises(InvalidEvidenceError, match=message):
            run_query(*arguments)


def test_constructor_invalid_model_or_option_raises(factors):
    with pytest.raises(InvalidOptionError, match="tolerance"):
        EnumerationEngine(build_markov_network(factors), tolerance=1)
    with pytest.raises(InvalidOptionError, match="n_jobs"):
        ExactInference(build_markov_network(factors), n_jobs=0)
    factors[0].values[0, 0] = np.nan
    with pytest.raises(InvalidModelError, match="factor 0"):
        EnumerationEngine(build_markov_network(factors))


def test_query_too_many_joint_states_raises():
    edges = list(itertools.combinations(range(70), 2))
    network = FactorModel.from_pairwise(np.ones((70, 2)), edges, 1 + np.eye(2)).to_pgmpy()
    with pytest.raises(IntractableError, match="limit is 4096"):
        EnumerationEngine(network).query(list(range(14)))


def test_query_equal_evidence_reuses_conversion_and_run(engine):
    converted_model, run_count = engine.factor_model, EnumerationBackend.run_count
    for name in "acd":
        engine.query([name], {"b": "low"})
    assert engine.factor_model is converted_model
    assert EnumerationBackend.run_count == run_count + 1
    engine.query(["a"], {"b": "high"})
    assert EnumerationBackend.run_count == run_count + 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda network: network.factors[0].values.__setitem__((0, 0), 50.0),
        lambda network: network.factors[3].set_value(40.0, a="on"),
        lambda network: setattr(network.factors[3], "values", np.array([1.0, 90.0])),
        lambda network: network.factors[3].state_names["a"].reverse(),
        lambda network: network.factors[4].variables.__setitem__(slice(None), ["a", "d"]),
        lambda network: network.add_factors(*make_factors(["ad"], seed=5)),
        lambda network: network.remove_factors(network.factors[3]),
    ],
)
def test_query_after_network_edit_uses_updated_network(engine, edit):
    original_values = engine.query(["a"]).values
    edit(engine.model)
    updated_values = engine.query(["a"]).values
    assert_allclose(updated_values, enumerate_joint(engine.model.factors, "a"))
    assert not np.allclose(original_values, updated_values)


def replace_cpds(network, families):
    for cpd in build_bayesian_network(families, seed=7).cpds:
        network.add_edges_from([(parent, cpd.variable) for parent in cpd.variables[1:]])
        network.add_cpds(cpd)


@pytest.mark.parametrize(
    "edit",
    [
        lambda network: network.cpds[0].values.__setitem__(..., [0.01, 0.99]),
        lambda network: setattr(network.cpds[2], "values", network.cpds[2].values[::-1]),
        lambda network: network.cpds[2].state_names["a"].reverse(),
        lambda network: network.cpds[2].variables.__setitem__(slice(1, 3), ["c", "a"]),
        lambda network: replace_cpds(network, ["a"]),
        lambda network: replace_cpds(network, ["c", "ac"]),
        lambda network: network.do("b", inplace=True),
    ],
)
def test_query_after_bayesian_network_edit_uses_updated_network(edit):
    network = build_bayesian_network()
    engine = ExactInference(network)
    original_values = engine.query(["b"], {"c": "no"}).values
    edit(network)
    updated_values = engine.query(["b"], {"c": "no"}).values
    expected = ExactInference(network).query(["b"], {"c": "no"}).values
    assert_allclose(updated_values, expected)
    assert not np.allclose(original_values, updated_values)


def test_query_after_edit_outside_previous_query_uses_updated_network():
    network = build_bayesian_network(("a", "c", "bac"))
    engine = ExactInference(network)
    engine.query(["a"])
    network.cpds[1].values[:] = 0.1, 0.9
    network.add_edge("b", "d")
    network.add_cpds(build_bayesian_network().cpds[3])
    assert_allclose(engine.query(["d"]).values, enumerate_joint(network.cpds, "d"))
    network.cpds[3].state_names["d"][0] = "z"
    assert engine.map_query(["a"], {"d": "z"}).keys() == {"a"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda network: network.add_edge("c", "a"), "CPD of 'a' is conditioned"),
        (lambda network: network.cpds[0].values.fill(0.7), "CPD of 'a' has a column"),
        (lambda network: network.cpds[0].values.__setitem__(..., [2, -1]), "factor 0"),
        (lambda network: network.cpds.append(network.cpds[0]), "'a' has 2 CPDs"),
    ],
)
def test_query_after_invalid_edit_raises(edit, message):
    engine = ExactInference(build_bayesian_network())
    edit(engine.model)
    with pytest.raises(InvalidModelError, match=message):
        engine.query(["a"])


@pytest.mark.parametrize("engine_class", [EnumerationEngine, ExactInference])
def test_query_after_result_edit_is_unchanged(engine_class, factors):
    engine = engine_class(build_markov_network(factors))
    for _ in range(3):
        result = engine.query(["a"])
        assert result.state_names == {"a": STATES["a"]}
        assert_allclose(result.values, enumerate_joint(factors, "a"))
        result.values[:] = 0
        result.state_names["a"].reverse()


def test_query_result_has_attributes_of_constructed_factor(factors):
    result = ExactInference(build_markov_network(factors)).query(["b", "a"])
    expected = DiscreteFactor(["b", "a"], [3, 2], result.values, {v: STATES[v] for v in "ba"})
    np.testing.assert_equal(vars(result), vars(expected))


def test_query_series_evidence_skips_missing_values(engine, factors):
    result = engine.query(["a"], pd.Series({"a": None, "b": "mid", "c": np.nan}))
    assert_allclose(result.values, enumerate_joint(factors, "a", {"b": "mid"}))


def test_query_unknown_state_raises_key_error(engine):
    with pytest.raises(KeyError, match=r"^variable 'b' has no state 'huge'"):
        engine.query(["a"], {"b": "huge"})


@pytest.mark.parametrize(
    "arguments", [("greedy", False), (False,), (False, True), (0,), (np.False_,)]
)
def test_query_accepts_positional_order_of_both_pgmpy_engines(engine, arguments):
    assert engine.query(["a", "b"], None, None, *arguments).keys() == {"a", "b"}


@pytest.mark.parametrize("name", ["query", "map_query", "max_marginal", "induced_graph"])
def test_method_signature_matches_variable_elimination(name):
    actual, expected = (
        [(p.name, p.default) for p in inspect.signature(getattr(cls, name)).parameters.values()]
        for cls in (ExactInference, VariableElimination)
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("order", "message"),
    [("fastest", "must be one of"), (["a", "b"], "contains 'b'"), (["a"], r"lacks.*\['c'\]")],
)
def test_query_invalid_elimination_order_raises(order, message):
    engine = ExactInference(build_bayesian_network())
    assert engine.query(["b"], elimination_order=["c", "a"]) == engine.query(["b"])
    with pytest.raises(InvalidOptionError, match=message):
        engine.query(["b"], elimination_order=order)


@pytest.mark.parametrize(
    "arguments", [(), (["b"],), (["c", "d"],), (["a"], {"d": "x"}), (["b"], {"c": "no"})]
)
def test_max_marginal_bayesian_network_matches_variable_elimination(arguments):
    network = build_bayesian_network()
    expected = VariableElimination(network).max_marginal(*arguments, show_progress=False)
    assert ExactInference(network).max_marginal(*arguments) == pytest.approx(expected)


def test_max_marginal_markov_network_is_largest_product(engine):
    expected = enumerate_model(engine.factor_model.condition({"b": "mid"})).best_log_value
    assert engine.max_marginal(["a"], {"b": "mid"}) == pytest.approx(np.exp(expected))


def test_query_variable_named_zero_matches_enumeration():
    model = make_spin_glass(1, 2, 2)
    result = EnumerationEngine(model.to_pgmpy()).query([0], {3: 0})
    assert_allclose(result.values, enumerate_model(model.condition({3: 0})).compute_joint([0]))


# The absolute tolerance of a probability on a tree, where all TRW edge weights are 1.
TOLERANCES = {
    "LoopyBP": 1e-5,
    "TRBP": 1e-5,
    "ConvergentTRW": 1e-4,
    "ExactInference": 1e-10,
    "JoinGraphInference": 1e-10,
    "AutoInference": 1e-10,
    "GibbsInference": 0.03,
    "MeanFieldInference": 0.2,
}


@pytest.mark.parametrize("name", TOLERANCES)
class TestBuiltInEngines:
    @pytest.fixture
    def assert_query_matches_enumeration(self, name):
        def assert_query_matches_enumeration(network, factors, variables, evidence=None):
            engine = getattr(semx.inference, name)(network)
            assert isinstance(engine, Inference)
            result = engine.query(list(variables), evidence)
            expected = enumerate_joint(factors, variables, evidence)
            assert_allclose(result.values, expected, atol=TOLERANCES[name])

        return assert_query_matches_enumeration

    def test_query_nonadjacent_variables_matches_enumeration(
        self, assert_query_matches_enumeration
    ):
        factors = make_factors(CHAIN_SCOPES)
        assert_query_matches_enumeration(build_markov_network(factors), factors, "ca", {"d": "x"})

    def test_query_variables_in_one_factor_matches_enumeration(
        self, assert_query_matches_enumeration
    ):
        network = build_bayesian_network()
        assert_query_matches_enumeration(network, network.cpds, "cb", {"d": "x"})

    @pytest.mark.parametrize("build_network", [build_markov_network, build_factor_graph])
    def test_query_duplicate_factors_counts_each(
        self, assert_query_matches_enumeration, build_network
    ):
        factors = make_factors(CHAIN_SCOPES)
        factors += [factors[3].copy(), factors[3], factors[1].copy()]
        assert_query_matches_enumeration(build_network(factors), factors, "b")

    @pytest.mark.parametrize("scale", [1e-10, 1e-200, 1e200])
    def test_query_scaled_factors_is_invariant(self, assert_query_matches_enumeration, scale):
        assert_query_matches_enumeration(
            build_markov_network([factor * scale for factor in make_factors(CHAIN_SCOPES)]),
            make_factors(CHAIN_SCOPES),
            "b",
        )

    @pytest.mark.parametrize("build_network", [build_markov_network, build_factor_graph])
    def test_query_disconnected_graph_matches_enumeration(
        self, assert_query_matches_enumeration, build_network
    ):
        factors = make_factors(["ab", "c", "d"])
        assert_query_matches_enumeration(build_network(factors), factors, "ac")

    def test_map_query_chain_matches_enumeration(self, name):
        factors = make_factors(CHAIN_SCOPES)
        assignment = getattr(semx.inference, name)(build_markov_network(factors)).map_query(
            None, {"d": "y"}
        )
        assert assignment == find_map_states(enumerate_joint(factors, "abc", {"d": "y"}), "abc")

    def test_query_impossible_evidence_raises(self, name):
        factors = [make_factor(scope, np.random.default_rng(0)) for scope in ("ac", "cd")]
        for factor in factors:
            factor.values = np.eye(2)
        engine = getattr(semx.inference, name)(build_markov_network(factors))
        for run_query in (engine.query, engine.map_query):
            with pytest.raises(ImpossibleEvidenceError):
                run_query(["c"], {"a": "off", "d": "y"})
