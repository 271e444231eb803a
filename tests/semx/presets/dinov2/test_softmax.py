import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from semx.presets.dinov2.softmax import LabeledFeatures, fit_softmax, update_softmax

PENALTY = 0.01


def make_data(seed, row_count, class_indices=(0, 1, 2), column_count=3):
    rng = np.random.default_rng(seed)
    labels = rng.choice(class_indices, row_count)
    features = rng.normal(size=(row_count, 6)) + 2 * np.eye(6)[labels]
    return LabeledFeatures(np.float32(features), np.eye(column_count, dtype=np.float32)[labels])


def concatenate(*batches):
    return LabeledFeatures(*map(np.concatenate, zip(*batches, strict=True)))


def compute_probability_error(weights, expected_weights):
    features = np.column_stack([make_data(9, 500, range(4), 4).features, np.ones(500)])
    return np.abs(softmax(features @ weights, 1) - softmax(features @ expected_weights, 1)).mean()


def update(weights, retained, retracted, added):
    """Update with every tenth row of `retained` as the replay sample."""
    replay_features = retained.features[::10]
    replay_weights = np.full(len(replay_features), 10)
    return update_softmax(
        weights, replay_features, replay_weights, retracted, added, PENALTY, PENALTY
    )


def test_fit_softmax_matches_scikit_learn():
    data = make_data(0, 300)
    reference = LogisticRegression(alpha=300 * PENALTY, fit_intercept=False, tol=1e-8)
    reference.fit(np.column_stack([data.features, np.full(300, 3)]), data.targets.argmax(axis=1))
    expected = (reference.coef_ * [1, 1, 1, 1, 1, 1, 3]).T
    assert fit_softmax(data, PENALTY) == pytest.approx(expected, abs=0.01)


def test_update_softmax_corrected_labels_matches_refit():
    retained, added = make_data(0, 2000), make_data(1, 500)
    retracted = added._replace(targets=np.roll(added.targets, 1, axis=1))
    weights = fit_softmax(concatenate(retained, retracted), PENALTY)
    expected = fit_softmax(concatenate(retained, added), PENALTY)
    error = compute_probability_error(update(weights, retained, retracted, added), expected)
    assert error < compute_probability_error(weights, expected) / 4


def test_update_softmax_new_class_matches_refit():
    retained, added = make_data(0, 2000), make_data(1, 800, (0, 3), 4)
    padded = retained._replace(targets=np.pad(retained.targets, ((0, 0), (0, 1))))
    expected = fit_softmax(concatenate(padded, added), PENALTY)
    weights = update(fit_softmax(retained, PENALTY), retained, make_data(0, 0, [0], 4), added)
    assert compute_probability_error(weights, expected) < 0.02


def test_update_softmax_repeated_without_changes_does_not_drift():
    retained, image = make_data(0, 2000), make_data(1, 500)
    weights = expected = fit_softmax(concatenate(retained, image), PENALTY)
    for _ in range(20):
        weights = update(weights, retained, image, image)
    assert compute_probability_error(weights, expected) < 0.001


def test_update_softmax_repeated_deletion_and_restoration_does_not_drift():
    retained, image, empty = make_data(0, 2000), make_data(1, 500), make_data(0, 0)
    weights = expected = fit_softmax(concatenate(retained, image), PENALTY)
    for _ in range(10):
        weights = update(update(weights, retained, image, empty), retained, empty, image)
    assert compute_probability_error(weights, expected) < 0.001
