import numpy as np
import pytest
from sklearn.linear_model import Ridge

from semx.presets.sift.ridge import NEGATIVE, DualRidge


def test_solve_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 5000)).astype(np.float16)
    targets = rng.integers(NEGATIVE, 3, 30)[:, None] == np.arange(3)
    sample_weights, prior_variances = np.arange(30) % 4, rng.uniform(0.5, 2, 5000)
    ridge = DualRidge.from_features(features, prior_variances)
    weights = ridge.solve(targets, sample_weights, features[:0], features[:0])
    reference = Ridge(0.06 * ridge.mean_squared_norm, fit_intercept=False)
    reference.fit(features * np.sqrt(prior_variances), targets, sample_weights)
    expected = reference.coef_ * np.sqrt(prior_variances)
    assert weights == pytest.approx(expected, abs=0.01 * np.abs(expected).max())


def test_solve_with_replay_buffer_separates_new_and_previous_outputs():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(4, 600)) + 2 * rng.normal(size=600)
    features = (means.repeat(6, axis=0) + rng.normal(0, 0.3, (24, 600))).astype(np.float16) / 8
    output_indices, sample_weights = np.arange(2).repeat(6), np.ones(12)
    targets = np.eye(2)[output_indices]
    base_ridge, new_ridge = map(DualRidge.from_features, (features[:12], features[12:]))
    base_weights = base_ridge.solve(targets, sample_weights, features[:0], features[:0])
    replay_buffer = base_ridge.build_replay_buffer(output_indices)
    weights = new_ridge.solve(
        np.eye(4)[output_indices + 2], sample_weights, base_weights, replay_buffer
    )
    assert means / 8 @ weights.T.astype(float) == pytest.approx(np.eye(4), abs=0.1)
