"""Compares the learners with enumerated likelihoods and their finite differences."""

import warnings

import numpy as np
import pandas as pd
import pytest
from enumeration import enumerate_model, make_random_model, make_random_tree, make_spin_glass
from scipy import optimize, sparse, special
from structured_cases import make_model_pair

from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    InvalidEvidenceError,
    InvalidModelError,
    InvalidOptionError,
)
from semx.inference import ConvergenceWarning, LinearModel, infer, learn, learn_classifier
from semx.inference.learning import batches

PENALTY = 0.5


def make_linear_model(base, seed, weight_count=3):
    size = base.log_unary.size + base.log_tables.size
    return LinearModel(base, np.random.default_rng(seed).normal(size=(weight_count, size)) / 2)


def draw_samples(model, sample_count, seed, hidden_fraction=0.0):
    rng, enumeration = np.random.default_rng(seed), enumerate_model(model)
    flat_indices = rng.choice(
        enumeration.log_joint.size, sample_count, p=special.softmax(enumeration.log_joint.ravel())
    )
    samples = np.column_stack(np.unravel_index(flat_indices, enumeration.log_joint.shape))
    return np.where(rng.random(samples.shape) < hidden_fraction, -1, samples)


def compute_log_likelihood(models, samples, weights):
    total = 0.0
    for model, sample in zip(models, samples, strict=True):
        enumeration = enumerate_model(model.at(weights))
        consistent_log_values = enumeration.log_joint[
            tuple(slice(None) if state < 0 else state for state in sample)
        ]
        total += special.logsumexp(consistent_log_values) - enumeration.log_z
    return total


def estimate_gradient(compute_objective, weights):
    return optimize.approx_fprime(
        weights,
        lambda trial_weights: (
            compute_objective(trial_weights) - PENALTY * trial_weights @ trial_weights / 2
        ),
        1e-6,
    )


@pytest.mark.parametrize("hidden_fraction", [0, 0.4])
@pytest.mark.parametrize("seed", range(4))
def test_learn_exact_reaches_likelihood_maximum(seed, hidden_fraction):
    """Uses factors of every arity, hard zeros, and a separate model for most samples."""
    models = [
        make_linear_model(
            make_random_model(seed + model_seed, 4, 5, (2, 3), zero_fraction=0.15), model_seed
        )
        for model_seed in (0, 0, 1, 2, 3)
    ]
    models[1] = models[0]
    samples = [
        draw_samples(model.at([1, -1, 0.5]), 1, model_seed, hidden_fraction)[0]
        for model_seed, model in enumerate(models)
    ]
    result = learn(models, samples, "exact", penalty=PENALTY)
    value = compute_log_likelihood(models, samples, result.weights)
    assert result.converged
    assert result.log_likelihood == pytest.approx(value / len(samples))
    assert (
        abs(
            estimate_gradient(
                lambda trial_weights: compute_log_likelihood(models, samples, trial_weights),
                result.weights,
            )
        ).max()
        < 2e-3
    )


@pytest.mark.parametrize("method", ["exact", "bp", "trbp", "ctrw"])
@pytest.mark.parametrize(
    "table", [np.ones((3, 3)), np.tri(3, k=-1) + np.diag([0, 1, 1]), np.ones((2, 2))]
)
def test_learn_chain_with_shared_table_reaches_maximum(method, table):
    """The zeros eliminate a state. The 2x2 table selects the binary message-passing kernels."""
    base = FactorModel.from_pairwise(
        np.ones((4, len(table))), [(0, 1), (2, 1), (2, 3)], table, strengths=[0.5, 1, 2]
    )
    model = LinearModel.free(base)
    assert model.n_weights == 4 * len(table) + table.size
    samples = draw_samples(model.at(np.random.default_rng(0).normal(size=model.n_weights)), 8, 0)
    weights = learn(model, samples, method, penalty=PENALTY).weights
    assert (
        abs(
            estimate_gradient(
                lambda trial_weights: compute_log_likelihood([model] * 8, samples, trial_weights),
                weights,
            )
        ).max()
        < 5e-3
    )


def test_learn_ctrw_bounds_likelihood_and_matches_moments():
    model = LinearModel.free(make_spin_glass(0, 2, 3, 0, 0))
    samples = draw_samples(make_spin_glass(1, 2, 3), 200, 0)
    result = learn(model, samples, "ctrw", penalty=1e-6)
    assert (
        result.log_likelihood < compute_log_likelihood([model] * 200, samples, result.weights) / 200
    )
    beliefs = np.asarray(infer(model.at(result.weights), "ctrw").marginals)
    assert beliefs[:, 1] == pytest.approx(samples.mean(axis=0), abs=1e-3)


def test_learn_applies_penalty_lower_bound_and_steps():
    model = make_linear_model(make_random_tree(0, 4), 0)
    samples = draw_samples(model.at([-2, 1, 1]), 100, 0)
    penalized_result = learn(model, samples, "exact", initial=[3, 2, 1], penalty=[1e7, 0, 0])
    assert penalized_result.weights[0] == pytest.approx(3, abs=1e-3)
    assert learn(model, samples, "exact").weights[0] < -1
    assert learn(model, samples, "exact", lower=0).weights[0] == 0
    assert not learn(model, samples, "exact", steps=1).converged


def test_learn_zero_steps_evaluates_initial_weights_with_masked_states_hidden():
    model, weights = make_linear_model(make_random_tree(0, 4), 0), [-2, 1, 1]
    samples = np.ma.array(np.zeros((1, 4), np.uint8), mask=[[0, 0, 1, 1]])
    result = learn(model, samples, "exact", initial=weights, steps=0)
    probability = enumerate_model(model.at(weights)).compute_joint([0, 1])[0, 0]
    assert result.weights.tolist() == weights
    assert result.log_likelihood == pytest.approx(np.log(probability))


@pytest.mark.parametrize("temperature", [1, 0.3])
def test_learn_classifier_reaches_likelihood_maximum(temperature):
    models = [make_linear_model(make_random_model(seed, 3, 3, (2, 3)), seed) for seed in range(10)]
    labels = np.array([0, 1, 1, 0, 0.3, 1, 0, 0, 1, 0])

    def compute_objective(weights, offset):
        scores = [
            temperature * enumerate_model(model.at(weights / temperature)).log_z for model in models
        ]
        probabilities = special.expit(np.add(scores, offset))
        return labels @ np.log(probabilities) + (1 - labels) @ np.log1p(-probabilities)

    result = learn_classifier(models, labels, "exact", penalty=PENALTY, temperature=temperature)
    optimum = compute_objective(result.weights, result.offset)
    assert result.log_likelihood == pytest.approx(optimum / 10)
    assert (
        abs(
            estimate_gradient(
                lambda trial_weights: compute_objective(trial_weights, result.offset),
                result.weights,
            )
        ).max()
        < 2e-3
    )
    assert optimum > max(
        compute_objective(result.weights, result.offset + step) for step in (-0.01, 0.01)
    )


@pytest.mark.parametrize(
    "sample",
    [[0, 0, 1], [0, 0, 0, 2], [0, 0, -2, 1], [0.5, 0, 0, 1], [np.nan, 0, 0, 1], [0, 0, 0, 0]],
)
def test_learn_invalid_sample_raises(sample):
    model = make_linear_model(make_spin_glass(0, 2, 2).condition({3: 1}), 0)
    with pytest.raises(InvalidEvidenceError, match="sample 1"):
        learn(model, [[1, 1, 1, 1], sample])


def test_learn_invalid_models_raise():
    base = make_spin_glass(0, 2, 2)
    with pytest.raises(InvalidOptionError, match="0 samples"):
        learn(make_linear_model(base, 0), [])
    with pytest.raises(InvalidModelError, match="equal n_weights"):
        learn([make_linear_model(base, 0, 2), make_linear_model(base, 0, 3)], [[0] * 4] * 2)
    with pytest.raises(InvalidModelError, match="got FactorModel"):
        learn(base, [[0] * 4])
    with pytest.raises(InvalidModelError, match="got FactorModel"):
        learn_classifier(base, [1])
    with pytest.raises(InvalidModelError, match="n_weights=0"):
        learn(LinearModel(base, make_linear_model(base, 0).features[:0]), [[0] * 4])
    with pytest.raises(InvalidEvidenceError, match=r"got 'samples\.csv'"):
        learn(make_linear_model(base, 0), "samples.csv")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("initial", np.nan),
        ("initial", [0, 1]),
        ("penalty", np.inf),
        ("penalty", -1),
        ("lower", np.nan),
        ("steps", 2.5),
        ("n_jobs", 0),
        ("callback", 1),
    ],
)
def test_learn_invalid_parameter_raises(name, value):
    with pytest.raises(InvalidOptionError, match=name):
        learn(make_linear_model(make_spin_glass(0, 2, 2), 0), [[0] * 4], **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("labels", [2]), ("labels", [np.nan]), ("temperature", 0), ("temperature", np.inf)],
)
def test_learn_classifier_invalid_parameter_raises(name, value):
    with pytest.raises(InvalidOptionError, match=name):
        learn_classifier(
            [make_linear_model(make_spin_glass(0, 2, 2), 0)], **{"labels": [1], name: value}
        )


@pytest.fixture(params=["learn", "learn_classifier"])
def run_learner(request):
    """Run either learner on three loopy models."""
    models = [make_linear_model(make_spin_glass(seed, 2, 3), seed) for seed in range(3)]
    if request.param == "learn":
        samples = [[0, 1, 1, 0, -1, 1], [1, 1, 0, 0, 0, 1], [0, -1, -1, 1, 1, 1]]
        return lambda *arguments, **options: learn(models, samples, *arguments, **options)
    return lambda *arguments, **options: learn_classifier(models, [0, 1, 1], *arguments, **options)


def test_learner_result_is_independent_of_n_jobs(run_learner):
    serial, parallel = (run_learner("bp", n_jobs=n_jobs).weights for n_jobs in (1, 3))
    assert serial.any()
    assert serial.tolist() == parallel.tolist()


@pytest.mark.parametrize("method", ["trws", "max-product", "graph-cut"])
def test_learner_map_only_method_raises(run_learner, method):
    with pytest.raises(InvalidOptionError, match=f"{method}.*marginals"):
        run_learner(method)


def test_learner_unconverged_inference_warns_once(run_learner):
    with pytest.warns(ConvergenceWarning, match="trbp did not converge") as warning_records:
        result = run_learner("trbp", max_iter=1)
    assert [warning.filename for warning in warning_records] == [__file__]
    assert not result.converged


@pytest.mark.parametrize("options", [{}, {"max_iter": 2, "tol": 0}])
def test_learner_converged_or_fixed_iterations_does_not_warn(run_learner, options):
    with warnings.catch_warnings(action="error", category=ConvergenceWarning):
        assert np.isfinite(run_learner("ctrw", **options).log_likelihood)


def make_named_problem():
    """Return a model with names, its samples as indices, and the same samples as a DataFrame."""
    base = FactorModel.from_pairwise(
        np.ones((3, 2)),
        [(0, 1), (1, 2), (2, 0)],
        np.ones((2, 2)),
        variable_names=["a", "b", "c"],
        state_names=[["no", "yes"], ["yes", "no"], [1, 2]],
    )
    samples = draw_samples(make_spin_glass(0, 1, 3), 60, 0, 0.3)
    columns = {
        name: [None if state < 0 else states[state] for state in column]
        for name, states, column in zip("abc", base.names.state_names, samples.T, strict=True)
    }
    return make_linear_model(base, 0), samples, pd.DataFrame(columns)[["c", "a", "b"]]


def test_learn_data_frame_matches_indices():
    model, samples, frame = make_named_problem()
    assert learn(model, frame).weights == pytest.approx(learn(model, samples).weights)
    models = [model, make_linear_model(model.base, 1)] * 30
    samples[:, 1] = -1
    actual = learn(models, frame.drop(columns="b").set_axis(range(60, 0, -1)), "exact")
    assert actual.weights == pytest.approx(learn(models, samples, "exact").weights)
    with pytest.raises(InvalidEvidenceError, match="'maybe'"):
        learn(model, frame.replace("yes", "maybe"))


@pytest.mark.parametrize("method", ["exact", "bp", "trbp", "ctrw"])
@pytest.mark.parametrize("is_conditional", [False, True])
def test_learn_batches_match_one_run_per_sample(method, is_conditional, monkeypatch):
    """Conditional models share a base, or have other structures with sparse features."""
    monkeypatch.setattr(batches, "MAX_UNION_SIZE", 500)
    monkeypatch.setattr(batches, "MAX_EXACT_BATCH_SIZE", 500)
    bases = [make_spin_glass(0, 2, 3, 0.5), make_random_model(0, 6, 12, (2, 3), 2, 0.5, 0.1)]
    models = [
        make_linear_model(bases[seed > 1], seed) for seed in range(4 if is_conditional else 1)
    ]
    models[-1] = LinearModel(models[-1].base, sparse.csr_array(models[-1].features))
    models = (models * 24)[:24]
    samples = [draw_samples(model.base, 1, i % 16, 0.4)[0] for i, model in enumerate(models)]
    result = learn(models, samples, method, steps=2, n_jobs=2)
    expected = 0
    for model, sample in zip(models, samples, strict=True):
        network = model.at(result.weights)
        evidence = {variable: state for variable, state in enumerate(sample) if state >= 0}
        expected += infer(network, method, evidence=evidence).log_z - infer(network, method).log_z
    assert result.log_likelihood == pytest.approx(expected / 24, abs=1e-5)
    monkeypatch.setattr(batches, "_get_group_key", lambda *_: None)
    assert result.weights == pytest.approx(
        learn(models, samples, method, steps=2).weights, abs=1e-4
    )


@pytest.mark.parametrize("method", ["exact", "bp"])
def test_learn_impossible_partial_sample_raises(method):
    model = make_linear_model(make_spin_glass(0, 2, 2).condition({3: 1}), 0)
    with pytest.raises(ImpossibleEvidenceError, match=r"sample 2: .*variable 3 "):
        learn(model, [[1, -1, 1, 1], [0, -1, 1, 1], [-1, 0, 0, 0]], method)


@pytest.mark.parametrize("method", ["exact", "bp"])
def test_learn_structured_base_matches_dense_base(method):
    structured, dense = make_model_pair(["parity"], 7, 0, 7, 2)
    models = []
    for base in (structured, dense):
        # The weights are those of the unaries and of the first table.
        factors = base.get_factor_set()
        weight_count = base.log_unary.size + base.log_table(0).size
        column_count = base.log_unary.size + factors.log_tables.size
        models.append(LinearModel(base, np.eye(weight_count, column_count)))
    samples = draw_samples(dense, 12, 0, 0.05)
    actual, expected = (learn(model, samples, method, penalty=1, steps=3) for model in models)
    assert actual.weights == pytest.approx(expected.weights, abs=1e-4)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-5)
    assert models[0].at(actual.weights).structured is not None
    assert LinearModel.free(structured).n_weights == LinearModel.free(dense).n_weights - 2**7


def test_learner_callback_reports_iterations_and_stops(run_learner):
    history = []
    result = run_learner("exact", callback=history.append, penalty=0, steps=4)
    assert len(history) == 4
    assert (np.diff([step.log_likelihood for step in history]) > 0).all()
    assert history[-1].weights.tolist() == result.weights.tolist()
    stopped = run_learner("exact", callback=lambda _: True, penalty=0)
    assert (stopped.weights.tolist(), stopped.converged) == (history[0].weights.tolist(), False)
