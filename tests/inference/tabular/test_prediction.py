import io
import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from bayesian_networks import (
    build_cpd,
    build_frame,
    compute_flat_marginals,
    compute_joint,
    draw_incomplete_states,
    make_random_network,
    mask_joint,
)
from enumeration import make_spin_glass
from pgmpy.models import DiscreteBayesianNetwork

from semx.factors import IntractableError, InvalidEvidenceError, InvalidModelError
from semx.inference import AutoInference, ConvergenceWarning, ExactInference, LoopyBP
from semx.inference.tabular.prediction import ImpossibleEvidenceWarning


def build_copy_network(state_names):
    """Return a -> b -> c, in which b equals a, and c equals b with probability 0.75."""
    network, axis_states = DiscreteBayesianNetwork([("a", "b"), ("b", "c")]), [state_names] * 2
    network.add_cpds(
        build_cpd(["a"], np.array([0.4, 0.6]), [state_names]),
        build_cpd(["b", "a"], np.eye(2), axis_states),
        build_cpd(["c", "b"], np.array([[0.75, 0.25], [0.25, 0.75]]), axis_states),
    )
    return network


@pytest.mark.parametrize("seed", range(8))
def test_predictions_random_network_match_enumeration(seed):
    network, rng = make_random_network(seed, zero_fraction=0.2), np.random.default_rng(seed)
    joint, engine = compute_joint(network), [ExactInference, AutoInference][seed % 2](network)
    states = draw_incomplete_states(joint, rng, 25, rng.choice([0, 0.5, 1], 7))
    data = build_frame(network, states)[rng.permutation(list(network))]
    probabilities, completed = engine.predict_probability(data, list(network)), engine.predict(data)
    for index, row in enumerate(states):
        posterior = mask_joint(joint, row)
        expected = compute_flat_marginals(posterior / posterior.sum())
        np.testing.assert_allclose(probabilities.iloc[index], expected, atol=1e-10)
        assignment = [int(completed.loc[index, name][1:]) for name in network]
        assert posterior[*assignment] == pytest.approx(posterior.max())


def test_predictions_complete_columns_match_pgmpy():
    network = make_random_network(1, 5, (2, 3))
    states = draw_incomplete_states(compute_joint(network), np.random.default_rng(0), 6, 0)
    data = build_frame(network, states)[["v3", "v0"]].set_axis(list("pqrstu"))
    engine = ExactInference(network)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        expected = network.predict_probability(data), network.predict(data, n_jobs=1)
    pd.testing.assert_frame_equal(engine.predict_probability(data), expected[0], check_like=True)
    pd.testing.assert_frame_equal(
        engine.predict(data), expected[1], check_like=True, check_dtype=False
    )


@pytest.mark.parametrize(
    ("state_names", "values"),
    [
        ([0, 1], [1, np.nan, 0]),
        ([0, 1], pd.array([1, pd.NA, 0], "Int8")),
        ([0, 1], ["1", "", " 0"]),
        (["0", "1"], [1, np.nan, 0]),
        ([False, True], pd.array([True, pd.NA, False], "boolean")),
        (["FALSE", "TRUE"], [True, None, False]),
        (["no", "yes"], pd.array(["yes", pd.NA, "no"], "string")),
        (["no", "yes"], pd.Categorical(["yes", None, "no"], ["yes", "unused", "no"])),
        ([(0, 0), (0, 1)], [(0, 1), None, (0, 0)]),
    ],
)
def test_predictions_any_column_type_gives_same_result(state_names, values):
    engine = ExactInference(build_copy_network(state_names))
    data = pd.DataFrame({"a": values}).set_axis(
        pd.MultiIndex.from_tuples([(9, "x"), (2, "x"), (2, "x")])
    )
    probabilities, completed = engine.predict_probability(data), engine.predict(data)
    assert probabilities.columns.tolist() == [
        f"{name}_{state}" for name in "abc" for state in state_names
    ]
    np.testing.assert_allclose(probabilities.iloc[:, [1, 5]], [[1, 0.75], [0.6, 0.55], [0, 0.25]])
    assert completed["c"].tolist() == completed["a"].tolist() == [state_names[i] for i in (1, 1, 0)]
    assert probabilities.index.equals(data.index)
    assert completed.index.equals(data.index)


@pytest.mark.parametrize("engine_class", [ExactInference, LoopyBP])
def test_predictions_impossible_row_is_named_and_others_are_kept(engine_class):
    engine = engine_class(build_copy_network(["no", "yes"]))
    data = pd.DataFrame({"a": ["no", "no", None], "b": ["no", "yes", "yes"]}, index=["p", "q", "r"])
    with pytest.warns(ImpossibleEvidenceWarning, match="1 of 3 rows .*: 'q'") as records:
        probabilities = engine.predict_probability(data, ["c", "a"])
    assert (records[0].message.rows, records[0].filename) == (["q"], __file__)
    np.testing.assert_allclose(
        probabilities, [[0.75, 0.25, 1, 0], [np.nan] * 4, [0.25, 0.75, 0, 1]]
    )
    with pytest.warns(ImpossibleEvidenceWarning, match="'q'"):
        completed = engine.predict(data)
    assert completed.fillna("-").sum(axis=1).tolist() == ["nonono", "noyes-", "yesyesyes"]


def test_predict_probability_dense_barren_layer_is_exact():
    # Each pair of roots has a child, so the junction tree of the whole network has 2**45 entries.
    network, table = DiscreteBayesianNetwork(), np.array([[[1, 1], [1, 0]], [[0, 0], [0, 1]]])
    network.cpds = [build_cpd([root], np.array([0.5, 0.5]), [[0, 1]]) for root in range(45)]
    for first, second in itertools.combinations(range(45), 2):
        child = f"{first}&{second}"
        network.add_edges_from([(first, child), (second, child)])
        network.cpds.append(build_cpd([child, first, second], table, [[0, 1]] * 3))
    data = pd.DataFrame({"0&1": [1, 0, None]})
    probabilities = ExactInference(network).predict_probability(data)
    assert probabilities["1&44_1"].tolist() == pytest.approx([1 / 2, 1 / 6, 1 / 4])


def test_predict_stochastic_draws_from_each_posterior():
    engine, data = ExactInference(build_copy_network([0, 1])), pd.DataFrame({"a": [0, 1] * 2000})
    completed = engine.predict(data, stochastic=True, seed=1)
    assert completed.groupby("a")["c"].mean().tolist() == pytest.approx([0.25, 0.75], abs=0.04)
    assert completed.equals(engine.predict(data, stochastic=True, seed=1))


def test_predict_probability_rounded_barren_cpd_does_not_shift_prior():
    network = build_copy_network([0, 1])
    network.cpds[2].values[:, 0] *= 0.995
    probabilities = ExactInference(network).predict_probability(pd.DataFrame(index=[0]))
    assert probabilities["a_0"][0] == pytest.approx(0.4)


def test_predict_probability_oversized_tree_raises_or_approximates():
    network, data = make_spin_glass(0, 9, 9, 0.2).to_pgmpy(), pd.DataFrame({0: [0, 1]})
    with pytest.raises(IntractableError):
        ExactInference(network, memory_limit=10_000).predict_probability(data)
    actual = AutoInference(network, memory_limit=10_000).predict_probability(data[:1])
    np.testing.assert_allclose(
        actual, ExactInference(network).predict_probability(data[:1]), atol=0.01
    )
    with pytest.warns(ConvergenceWarning, match="on 2 of 2 distinct rows"):
        LoopyBP(network, max_iter=1).predict_probability(data)


def test_predictions_without_rows_have_columns():
    engine, data = ExactInference(build_copy_network([0, 1])), pd.DataFrame({"b": []})
    assert engine.predict_probability(data).columns.tolist() == ["a_0", "a_1", "c_0", "c_1"]
    assert engine.predict(data).shape == engine.predict(data, stochastic=True).shape == (0, 3)


@pytest.mark.parametrize("dtype", [None, "category"])
def test_predict_state_that_read_csv_drops_warns(dtype):
    engine = ExactInference(build_copy_network(["None", "Severe"]))
    with pytest.warns(UserWarning, match="keep_default_na=False"):
        engine.predict(pd.read_csv(io.StringIO("a\nNone\nSevere\n"), dtype=dtype))


def test_predict_underscore_in_state_is_not_digit_separator():
    engine = ExactInference(build_copy_network(["1_0", "10"]))
    assert engine.predict(pd.DataFrame({"a": [10]}))["b"].tolist() == ["10"]
    with pytest.raises(InvalidEvidenceError, match="the value 25 in row 0"):
        ExactInference(build_copy_network(["1_0", "2_5"])).predict(pd.DataFrame({"a": [25]}))


def test_draw_samples_state_named_none_raises():
    with pytest.raises(InvalidModelError, match="rename that state"):
        ExactInference(build_copy_network([None, "yes"])).draw_samples(1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": ["no"]}, "must be a pandas DataFrame, got dict"),
        (pd.DataFrame({"id": [7], "a": ["no"]}), "not variables: 'id'"),
        (pd.DataFrame([["no", "no"]], columns=["a", "a"]), "several columns for variable 'a'"),
        (pd.DataFrame({"a": ["no", "?"]}, index=[5, 7]), r"'a' has the value '\?' in row 7"),
        (pd.DataFrame({"a": [0]}), "states of the variable are 'no', 'yes'"),
        (pd.DataFrame({"a": [["no"]]}), "'a' must contain state names"),
        (pd.DataFrame([["no"] * 3], columns=list("abc")), "no variable to predict"),
    ],
)
def test_predict_probability_invalid_data_raises(data, message):
    with pytest.raises(InvalidEvidenceError, match=message):
        ExactInference(build_copy_network(["no", "yes"])).predict_probability(data)


def test_engine_assignment_frames_use_state_names():
    engine = ExactInference(build_copy_network(["no", "yes"]))
    top_assignments = engine.find_top_assignments(5, {"c": "no"})
    assert top_assignments["a"].tolist() == ["no", "yes"]
    assert top_assignments["_probability"].tolist() == pytest.approx([2 / 3, 1 / 3])
    sample_frame = engine.draw_samples(4000, {"c": "no"})
    assert (sample_frame["a"] == "no").mean() == pytest.approx(2 / 3, abs=0.03)
