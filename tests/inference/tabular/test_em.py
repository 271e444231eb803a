import numpy as np
import pandas as pd
import pytest
from bayesian_networks import (
    build_cpd,
    build_frame,
    compute_joint,
    draw_incomplete_states,
    make_random_network,
    mask_joint,
)
from pgmpy.models import DiscreteBayesianNetwork

from semx.factors import InvalidEvidenceError, InvalidModelError, InvalidOptionError
from semx.inference import ConvergenceWarning
from semx.inference.tabular.em import fit_em
from semx.inference.tabular.prediction import ImpossibleEvidenceWarning


def compute_log_likelihood(network, states, weights):
    joint = compute_joint(network)
    return weights @ np.log([mask_joint(joint, row).sum() for row in states])


def make_mixture_data():
    """Return four noisy copies of a latent class of probability 0.3."""
    rng = np.random.default_rng(0)
    classes = rng.random((3000, 1)) < 0.3
    return pd.DataFrame(classes ^ (rng.random((3000, 4)) < 0.1), columns=list("abcd"))


@pytest.mark.parametrize("seed", range(8))
def test_fit_em_one_iteration_matches_enumeration(seed):
    network, rng = make_random_network(seed, 6, zero_fraction=0.1), np.random.default_rng(seed)
    joint, pseudo_counts = compute_joint(network), 0.5 * (seed % 2)
    states, weights = draw_incomplete_states(joint, rng, 30, 0.4), rng.integers(3, size=30)
    settings = {"pseudo_counts": pseudo_counts, "sample_weight": weights, "n_jobs": 1 + seed % 3}
    fitted = fit_em(network, build_frame(network, states), max_iter=1, tol=0, **settings)
    posteriors = [mask_joint(joint, row) / mask_joint(joint, row).sum() for row in states]
    joint_counts = np.tensordot(weights, posteriors, 1)
    for cpd in network.cpds:
        axes = [int(name[1:]) for name in cpd.variables]
        counts = np.einsum(joint_counts, range(6), axes) + pseudo_counts
        sums = counts.sum(axis=0)
        expected = np.divide(counts, sums, out=cpd.values.copy(), where=sums > 0)
        np.testing.assert_allclose(fitted.get_cpds(cpd.variable).values, expected, atol=1e-10)
    is_used = weights > 0
    expected = [
        compute_log_likelihood(item, states[is_used], weights[is_used])
        for item in (network, fitted)
    ]
    assert fitted.graph["log_likelihoods"] == pytest.approx(expected)
    np.testing.assert_array_equal(compute_joint(network), joint)
    assert fitted.check_model()


@pytest.mark.parametrize("has_uniform_cpds", [False, True])
def test_fit_em_latent_class_is_recovered(has_uniform_cpds):
    network = DiscreteBayesianNetwork([("z", name) for name in "abcd"], latents={"z"})
    if has_uniform_cpds:
        states = [[False, True], ["p", "q"]]
        network.add_cpds(*(build_cpd([name, "z"], np.full((2, 2), 0.5), states) for name in "abcd"))
    fitted = fit_em(network, make_mixture_data())
    assert np.sort(fitted.get_cpds("z").values) == pytest.approx([0.3, 0.7], abs=0.03)
    assert np.sort(fitted.get_cpds("a").values[0]) == pytest.approx([0.1, 0.9], abs=0.03)
    assert (fitted.latents, fitted.graph["converged"]) == ({"z"}, True)
    assert np.diff(fitted.graph["log_likelihoods"]).min() > -1e-8


def test_fit_em_class_never_observed_with_child_is_recovered():
    data = pd.concat([make_mixture_data(), pd.DataFrame({"z": ["p", "q"]})])
    fitted = fit_em(DiscreteBayesianNetwork([("z", name) for name in "abcd"]), data)
    assert np.sort(fitted.get_cpds("a").values[0]) == pytest.approx([0.1, 0.9], abs=0.03)


def test_fit_em_seed_and_latent_card_determine_result():
    network, data = DiscreteBayesianNetwork([("z", name) for name in "abcd"]), make_mixture_data()
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        first, second, other = (
            fit_em(network, data, latent_card={"z": 3}, max_iter=2, seed=seed) for seed in (0, 0, 1)
        )
    assert first.get_cpds("a").values.shape == (2, 3)
    assert (
        first.graph["log_likelihood"]
        == second.graph["log_likelihood"]
        != other.graph["log_likelihood"]
    )


def test_fit_em_without_cpds_takes_states_from_data():
    data = pd.DataFrame(
        {"b": [3, 1, 1, np.nan], "a": pd.Categorical(list("yyxx"), categories=list("yxw"))}
    )
    cpd = fit_em(DiscreteBayesianNetwork([("a", "b")]), data, tol=1e-14).get_cpds("b")
    assert repr(cpd.state_names) == "{'b': [1, 3], 'a': ['y', 'x', 'w']}"
    np.testing.assert_allclose(cpd.values, [[0.5, 1, 0.5], [0.5, 0, 0.5]], atol=1e-9)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["yes", " yes", "no ", "no", ""], ["no", "yes"]),
        ([1, "1", 2], ["1", 2]),
        ([2.0, 1.0, ""], [1, 2]),
        (np.array([2, 1, np.nan], np.float32), [1, 2]),
        ([2, 1], [1, 2]),
        ([True, False], [False, True]),
    ],
)
def test_fit_em_column_values_become_distinct_python_states(values, expected):
    fitted = fit_em(DiscreteBayesianNetwork([("a", "b")]), pd.DataFrame({"a": values, "b": 0}))
    assert repr(fitted.states["a"]) == repr(expected)


def test_fit_em_row_refuting_initial_zero_is_named_and_used():
    network = DiscreteBayesianNetwork()
    network.add_node("a")
    network.add_cpds(build_cpd(["a"], np.array([1.0, 0]), [[0, 1]]))
    with pytest.warns(ImpossibleEvidenceWarning, match="1 of 4 rows .*: 'last'"):
        fitted = fit_em(network, pd.DataFrame({"a": [0, 0, 0, 1]}, index=[*"pqr", "last"]))
    assert fitted.get_cpds("a").values == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"network": "asia"}, InvalidModelError, "must be a DiscreteBayesianNetwork"),
        ({"data": pd.DataFrame({"a": []})}, InvalidEvidenceError, "at least one row"),
        ({"data": pd.DataFrame({"c": [0]})}, InvalidEvidenceError, "not variables: 'c'"),
        (
            {"data": pd.DataFrame({"a": range(12_000), "b": range(12_000)})},
            InvalidModelError,
            "discretize",
        ),
        ({"latent_card": {"c": 2}}, InvalidOptionError, "'c', which is not a node"),
        ({"latent_card": {"b": 3}, "state_names": {"b": [0]}}, InvalidOptionError, "already has"),
        ({"state_names": {"a": "xy"}}, InvalidOptionError, "list of distinct names"),
        ({"state_names": {"a": [[0], [1]]}}, InvalidOptionError, "list of distinct names"),
        ({"sample_weight": [1, -1]}, InvalidOptionError, "non-negative"),
        ({"sample_weight": [1]}, InvalidOptionError, r"shape \(2,\)"),
        ({"pseudo_counts": -1}, InvalidOptionError, "pseudo_counts must be"),
    ],
)
def test_fit_em_invalid_argument_raises(arguments, error, message):
    defaults = {
        "network": DiscreteBayesianNetwork([("a", "b")]),
        "data": pd.DataFrame({"a": [0, 1]}),
    }
    with pytest.raises(error, match=message):
        fit_em(**defaults | arguments)
