"""Products, edits and networkx conversion, against the enumerated joint of named variables."""

import itertools

import networkx as nx
import numpy as np
import pytest
from enumeration import enumerate_model, make_random_model
from structured_cases import make_model_pair

from semx.factors import FactorModel, InvalidModelError, ParityFactor, grid_edges, potts

STATES = {"a": "xy", "b": "pqr", "c": "z", "d": "uv", "e": "klm"}
TABLE = np.array([[0.1, 0.7], [-0.4, 0.2]])


def make_named_model(seed):
    """Return a model on some of `STATES`, with variables and states in a random order."""
    rng = np.random.default_rng(seed)
    names = rng.permutation(list(STATES))[: rng.integers(1, 5)].tolist()
    states = [rng.permutation(list(STATES[name])).tolist() for name in names]
    counts, factors = np.array([len(row) for row in states]), []
    for arity in rng.integers(0, min(3, len(names)) + 1, 5):
        scope = rng.permutation(len(names))[:arity]
        table = rng.normal(size=counts[scope])
        factors.append((scope, np.where(rng.random(counts[scope]) < 0.05, -np.inf, table)))
    unary = rng.normal(size=counts.sum())
    return FactorModel.from_factors(
        counts, factors, True, unary=unary, variable_names=names, state_names=states
    )


def iterate_assignments(model):
    states = map(model.names.get_state_names, range(model.n_variables))
    for row in itertools.product(*states):
        yield dict(zip(model.names.variables, row, strict=True))


def evaluate(model, assignment):
    indices = [
        model.names.get_state_index(index, assignment[name])
        for index, name in enumerate(model.names.variables)
    ]
    return model.log_value(indices)


def assert_is_product(product, models):
    for assignment in iterate_assignments(product):
        expected = sum(evaluate(model, assignment) for model in models)
        assert evaluate(product, assignment) == pytest.approx(expected)


def make_chain(names="abc", table=TABLE, **arguments):
    edges = [(index, index + 1) for index in range(len(names) - 1)]
    unary = np.arange(2 * len(names)).reshape(-1, 2) / 7
    return FactorModel.from_pairwise(unary, edges, table, True, variable_names=names, **arguments)


@pytest.mark.parametrize("seed", range(30))
def test_product_aligns_variables_and_states_by_name(seed):
    models = [make_named_model(3 * seed + index) for index in range(3)]
    product = FactorModel.from_product(models)
    assert_is_product(product, models)
    assert_is_product(models[0] * models[1], models[:2])
    first_names = models[0].names
    assert product.names.variables[: models[0].n_variables] == first_names.variables
    assert product.names.state_names[: models[0].n_variables] == first_names.state_names


def test_product_unnamed_models_match_by_index():
    models = [make_random_model(seed, count, 4, (2, 2)) for seed, count in ((0, 3), (1, 5))]
    product = models[0] * models[1]
    assert product.names.variable_names is None
    assert_is_product(product, models)
    assert FactorModel.from_product([]).n_variables == 0


def test_product_numbered_states_take_names():
    named = make_chain("bc", state_names=[("no", "yes"), (1, 0)])
    product = make_chain("abc") * named
    assert product.names.state_names == ((0, 1), ("no", "yes"), (0, 1))
    expected = make_chain("abc").log_value([0, 1, 1]) + named.log_value([1, 0])
    assert product.log_value([0, 1, 1]) == pytest.approx(expected)


def test_product_keeps_tables_shared():
    first = make_chain("abcde", state_names=["xy"] * 5)
    second = make_chain("edcba", state_names=["yx"] * 5)
    assert (first * second).log_tables.size == 8
    assert (first * first).log_tables.size == 4
    assert_is_product(first * second, [first, second])


def test_product_nonpositive_strengths_with_hard_zeros():
    models = [make_chain("abcd", strengths=[-2, 0, 3]), make_chain("ad", [[0, -np.inf], [1, 2]])]
    product = models[0] * models[1]
    assert (product.strengths > 0).all()
    assert_is_product(product, models)


def test_product_keeps_structured_factors():
    pairs = [make_model_pair(types, 4, 0, 5) for types in (["parity", "or"], ["sparse"])]
    product = pairs[0][0] * pairs[1][0]
    assert len(product.structured.groups) == 3
    expected = enumerate_model(pairs[0][1]).log_joint + enumerate_model(pairs[1][1]).log_joint
    assert enumerate_model(product).log_joint == pytest.approx(expected)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (FactorModel.from_factors([3], [], variable_names="b"), "'b' has 2 states .* 3 states"),
        (make_chain("ab", state_names=["xy", "yz"]), "variable 'b' has 2 states"),
        (make_random_model(0), "model 1 of the product has no variable_names"),
        (
            make_chain("ab", state_names=["xy", "yx"]).add_factors([(("a", "b"), ParityFactor())]),
            "states of variable 'b' differently",
        ),
    ],
)
def test_product_mismatch_raises(other, message):
    with pytest.raises(InvalidModelError, match=message):
        make_chain(state_names=["xy"] * 3) * other


def test_add_factors_and_variables_by_name():
    model = make_chain()
    edited = model.add_variables({"d": ["off", "on"], "e": 3}).add_factors(
        [(("d", "a"), np.exp(TABLE)), (["a", "b", "d"], ParityFactor()), (["e"], [1, 2, 3])]
    )
    assert edited.get_factor(3) == ParityFactor()
    for states in itertools.product(*map(range, edited.cardinalities)):
        a, b, _, d, e = states
        expected = model.log_value(states[:3]) + TABLE[d, a] + np.log(e + 1)
        assert edited.log_value(states) == pytest.approx(-np.inf if (a + b + d) % 2 else expected)
    assert edited.names.state_names[3] == ("off", "on")


def test_replace_factors_keeps_indices_and_other_users_of_table():
    model = make_chain("abcd", strengths=[1, 2, 3])
    edited = model.replace_factors({("c", "b"): 5 * TABLE, -1: ParityFactor()}, log=True)
    assert [edited.scope(factor).tolist() for factor in range(3)] == [[0, 1], [2, 1], [2, 3]]
    assert edited.log_table(0) == pytest.approx(TABLE)
    assert edited.log_table(1) == pytest.approx(5 * TABLE)
    assert edited.get_factor(2) == ParityFactor()
    restored = edited.replace_factors({1: TABLE, 2: TABLE}, log=True)
    assert restored.structured is None
    assert restored.log_tables.size == 8


@pytest.mark.parametrize("seed", range(5))
def test_remove_factors_drops_terms_and_unused_tables(seed):
    model = make_random_model(seed, 4, 8)
    scope = model.scope(2).tolist()
    removed = {0, *model.find_factors(scope[::-1])}
    assert 2 in removed
    edited = model.remove_factors([0, scope])
    remaining = [pair for index, pair in enumerate(model.log_factors()) if index not in removed]
    expected = FactorModel.from_factors(model.cardinalities, remaining, log=True)
    assert enumerate_model(edited).log_joint == pytest.approx(enumerate_model(expected).log_joint)
    assert edited.log_tables.size == expected.log_tables.size


@pytest.mark.parametrize("factors", [[], [((0, 1), ParityFactor())]])
def test_replace_potentials_validates_arrays(factors):
    model = FactorModel.from_pairwise(np.ones((2, 2)), [(0, 1)], np.ones((2, 2)), strengths=[-1])
    model = model.add_factors(factors)
    replaced = model.replace_potentials([0, 1, 0, 2], np.arange(4))
    assert replaced.get_factor_set().log_tables.dtype == np.float64
    assert replaced.log_value([1, 1]) == 1 + 2 - 3
    with pytest.raises(InvalidModelError, match=r"log_unary.*nan"):
        model.replace_potentials([0, 0, 0, np.nan], np.zeros(4))
    with pytest.raises(InvalidModelError, match="strength -1"):
        model.replace_potentials(np.zeros(4), [0, 0, 0, -np.inf])


def test_rename_variables_accepts_mapping_and_list():
    assert make_chain().rename_variables({"a": "b", "b": "a"}).names.variables == ("b", "a", "c")
    assert make_random_model(0, 2).rename_variables(["x", "y"]).names.variables == ("x", "y")


@pytest.mark.parametrize(
    ("edit", "argument", "message"),
    [
        ("add_factors", [(("a", "z"), potts(2))], "no variable 'z'"),
        ("add_factors", [("a", [1, 2])], r"such as \['a'\]"),
        ("add_factors", [(("a",), [1, 2, 3])], r"shape \(2,\)"),
        ("add_factors", [potts(2)], "pairs"),
        ("add_factors", None, "pairs"),
        ("from_product", 1, "must be a list"),
        ("add_variables", {"a": 2}, "already has"),
        ("add_variables", {"z": "on"}, "count or a list"),
        ("add_variables", {"z": 0}, "no states"),
        ("remove_factors", [3], "below 3, got 3"),
        ("remove_factors", [("a", "c")], "no factor over"),
        ("remove_factors", 1, "must be a list"),
        ("replace_factors", {("a", "b"): potts(2)}, r"factors \[0, 2\]"),
        ("replace_factors", {1: potts(2), ("b", "c"): potts(2)}, "replaced twice"),
        ("rename_variables", {"a": "b"}, "occurs twice"),
        ("rename_variables", {"z": "y"}, "no variable 'z'"),
    ],
)
def test_edit_invalid_argument_raises(edit, argument, message):
    model = make_chain().add_factors([(("b", "a"), potts(2))], log=True)
    with pytest.raises(InvalidModelError, match=message):
        getattr(model, edit)(argument)


@pytest.mark.parametrize("bipartite", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        *map(make_named_model, range(4)),
        make_random_model(0, 4, 12),
        make_chain(strengths=[2, -1]),
        make_model_pair(["or", "sparse"], 2, 0, 3)[0],
        FactorModel.from_factors([], []),
    ],
)
def test_networkx_round_trip_preserves_model(model, bipartite):
    graph = model.to_networkx(bipartite=bipartite)
    restored = FactorModel.from_networkx(graph)
    assert not bipartite or nx.is_bipartite(graph)
    assert restored.names.variable_names == model.names.variable_names
    assert restored.names.state_names == model.names.state_names
    assert restored.scope_variables.tolist() == model.scope_variables.tolist()
    assert restored.get_factor_set().log_tables.size == model.get_factor_set().log_tables.size
    assert (restored.structured is None) == (model.structured is None)
    assert_is_product(restored, [model])


def test_from_networkx_default_table_and_weights():
    graph = nx.grid_2d_graph(2, 3)
    nx.set_edge_attributes(graph, 0.5, "weight")
    graph.nodes[0, 0]["unary"] = [1, 2, 0]
    model = FactorModel.from_networkx(graph, log_table=potts(3), strength="weight")
    unary = np.zeros((6, 3))
    unary[0] = 0, np.log(2), -np.inf
    expected = FactorModel.from_pairwise(unary, grid_edges(2, 3), 0.5 * potts(3), log=True)
    assert model.log_tables.size == 9
    assert enumerate_model(model).log_joint == pytest.approx(enumerate_model(expected).log_joint)


def test_from_networkx_isolated_node_has_states_of_default_table():
    graph = nx.Graph({0: [1], 2: []})
    assert FactorModel.from_networkx(graph, log_table=potts(3)).cardinalities.tolist() == [3] * 3
    with pytest.raises(InvalidModelError, match="2 axes"):
        FactorModel.from_networkx(graph, table=[1, 2])


def test_from_networkx_asymmetric_table_needs_direction():
    graph = nx.DiGraph()
    graph.add_nodes_from("ab")
    graph.add_edge("b", "a", log_table=TABLE)
    assert FactorModel.from_networkx(graph).log_value([0, 1]) == TABLE[1, 0]
    with pytest.raises(InvalidModelError, match="not symmetric"):
        FactorModel.from_networkx(graph.to_undirected())


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (nx.path_graph(2), r"edge \(0, 1\) has no 'table'"),
        (nx.empty_graph(1), "node 0 needs 'states'"),
        (nx.Graph([(0, 1, {"table": -np.eye(2)})]), r"table of edge \(0, 1\) contains -1"),
        (nx.relabel_nodes(make_chain().to_networkx(), {"a": "z"}), "must be its endpoints"),
        (nx.Graph([(0, 1, {"table": np.eye(2), "scope": 0})]), "must be its endpoints"),
        (nx.Graph([(0, 1, {"factor": np.eye(2)})]), "must be a StructuredFactor"),
        ({}, "got dict"),
    ],
)
def test_from_networkx_invalid_graph_raises(graph, message):
    with pytest.raises(InvalidModelError, match=message):
        FactorModel.from_networkx(graph)
