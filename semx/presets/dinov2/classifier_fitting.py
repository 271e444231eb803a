"""Fitting the ``dinov2`` preset's regressions to sampled tokens, and updating them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from semx.features.dinov2 import Dinov2
from semx.features.pca import apply_affine
from semx.presets.dinov2.softmax import LabeledFeatures, fit_softmax, update_softmax
from semx.presets.dinov2.token_classifier import TokenClassifier, TokenReplayBuffer
from semx.presets.dinov2.token_plan import TokenSamplingPlan
from semx.presets.dinov2.token_sampling import TokenSample

# The replay buffer's tokens for the background, and for all classes together. They add to the size
# of the model file.
_REPLAY_TOKEN_COUNT = 3000
# With many classes, each still has this many replay tokens.
_MIN_REPLAY_TOKENS_PER_CLASS = 256
# Whitened tokens are multiplied by this and stored as int8, which covers a range of +-6.
_REPLAY_QUANTIZATION_SCALE = np.float32(20)
# The L2 penalty of the class regression, for up to ten classes. It decreases with more.
_CLASS_REGULARIZATION = 2e-3
# The L2 penalty of a part regression, which has only one class's tokens to fit.
_PART_REGULARIZATION = 2e-2
# The ridge penalty of the ranking stage, whose features have unit norm.
_RANKING_REGULARIZATION = 0.1


@dataclass(frozen=True, eq=False)
class _TrainingData:
    """The whitened tokens of several `TokenSample`, and their ranking stage's normal equations."""

    tokens: np.ndarray
    view_indices: np.ndarray
    part_targets: np.ndarray
    scatter_matrix: np.ndarray
    view_sums: np.ndarray

    @classmethod
    def from_samples(cls, samples: Sequence[TokenSample], whitening: np.ndarray) -> Self:
        tokens = np.concatenate([sample.tokens for sample in samples], dtype=np.float32)
        ranking_features = np.array([sample.ranking_features for sample in samples])
        return cls(
            apply_affine(tokens, whitening),
            np.concatenate([sample.view_indices for sample in samples]),
            np.concatenate([sample.part_targets for sample in samples]),
            ranking_features.T @ ranking_features,
            ranking_features.T @ np.array([sample.is_present for sample in samples]),
        )

    @property
    def view_count(self) -> int:
        return self.view_sums.shape[1]

    def get_class_data(self) -> LabeledFeatures:
        targets = self.view_indices[:, None] == np.arange(-1, self.view_count)
        return LabeledFeatures(self.tokens, targets.astype(np.float32))

    def get_part_data(self, view_index: int) -> LabeledFeatures:
        mask = self.view_indices == view_index
        return LabeledFeatures(self.tokens[mask], self.part_targets[mask])

    def make_empty(self) -> _TrainingData:
        arrays = self.tokens[:0], self.view_indices[:0], self.part_targets[:0]
        return _TrainingData(*arrays, 0 * self.scatter_matrix, 0 * self.view_sums)


def fit_classifier(
    samples: Sequence[TokenSample], network: Dinov2, fine_token_count: float, whitening: np.ndarray
) -> TokenClassifier:
    """Fit the class, part and ranking regressions on `samples`."""
    data = _TrainingData.from_samples(samples, whitening)
    part_weights = [
        fit_softmax(data.get_part_data(view_index), _PART_REGULARIZATION)
        for view_index in range(data.view_count)
    ]
    return TokenClassifier(
        network=network,
        fine_token_count=fine_token_count,
        whitening=whitening,
        class_weights=fit_softmax(data.get_class_data(), _get_class_penalty(data.view_count)),
        part_weights=np.array(part_weights),
        ranking_weights=_fit_ranking_weights(data),
        replay_buffer=_sample_replay_buffer(data, np.ones(len(data.tokens))),
    )


def update_classifier(
    classifier: TokenClassifier, samples: Sequence[TokenSample], plan: TokenSamplingPlan
) -> TokenClassifier:
    """Approximate `fit_classifier` on the previous data and `samples`, which may correct it."""
    buffer, previous_view_count = classifier.replay_buffer, classifier.view_count
    added = _TrainingData.from_samples(samples, classifier.whitening)
    if retracted_samples := [sample.retracted for sample in samples if sample.retracted]:
        retracted = _TrainingData.from_samples(retracted_samples, classifier.whitening)
    else:
        retracted = added.make_empty()
    replay_tokens = buffer.tokens / _REPLAY_QUANTIZATION_SCALE
    # Index 0 is the background.
    strata = buffer.view_indices + 1
    replay_weights = np.array(plan.retained_token_counts)[strata] / np.bincount(strata)[strata]

    def fit_parts(view_index: int) -> np.ndarray:
        added_data, retracted_data = (data.get_part_data(view_index) for data in (added, retracted))
        if view_index >= previous_view_count:
            return fit_softmax(added_data, _PART_REGULARIZATION)
        if not len(added_data.features) + len(retracted_data.features):
            return classifier.part_weights[view_index]
        mask = buffer.view_indices == view_index
        return update_softmax(
            classifier.part_weights[view_index],
            replay_tokens[mask],
            replay_weights[mask],
            retracted_data,
            added_data,
            _PART_REGULARIZATION,
            _PART_REGULARIZATION,
        )

    class_weights = update_softmax(
        classifier.class_weights,
        replay_tokens,
        replay_weights,
        retracted.get_class_data(),
        added.get_class_data(),
        _get_class_penalty(added.view_count),
        _get_class_penalty(previous_view_count),
    )
    view_sums = np.pad(buffer.view_sums, ((0, 0), (0, added.view_count - previous_view_count)))
    all_data = replace(
        added,
        tokens=np.concatenate([replay_tokens, added.tokens]),
        view_indices=np.concatenate([buffer.view_indices, added.view_indices]),
        scatter_matrix=buffer.scatter_matrix + added.scatter_matrix - retracted.scatter_matrix,
        view_sums=view_sums + added.view_sums - retracted.view_sums,
    )
    token_weights = np.append(replay_weights, np.ones(len(added.tokens)))
    return replace(
        classifier,
        fine_token_count=plan.fine_token_count,
        class_weights=class_weights,
        part_weights=np.array([fit_parts(view_index) for view_index in range(added.view_count)]),
        ranking_weights=_fit_ranking_weights(all_data),
        replay_buffer=_sample_replay_buffer(all_data, token_weights),
    )


def _get_class_penalty(view_count: int) -> float:
    return _CLASS_REGULARIZATION * min(1, 10 / view_count)


def _fit_ranking_weights(data: _TrainingData) -> np.ndarray:
    penalty = _RANKING_REGULARIZATION * np.eye(len(data.scatter_matrix))
    return np.linalg.solve(data.scatter_matrix + penalty, data.view_sums).astype(np.float32)


def _sample_replay_buffer(data: _TrainingData, token_weights: np.ndarray) -> TokenReplayBuffer:
    """Sample each view's tokens and the background's in proportion to `token_weights`."""
    # The smallest keys are a weighted sample without replacement (Efraimidis and Spirakis 2006).
    rng = np.random.default_rng(len(token_weights))
    keys = rng.exponential(size=len(token_weights)) / (token_weights + 1e-9)
    tokens_per_class = max(_REPLAY_TOKEN_COUNT // data.view_count, _MIN_REPLAY_TOKENS_PER_CLASS)
    rows_by_view = []
    for view_index in np.unique(data.view_indices):
        view_rows = np.flatnonzero(data.view_indices == view_index)
        sample_size = _REPLAY_TOKEN_COUNT if view_index < 0 else tokens_per_class
        rows_by_view.append(view_rows[np.argsort(keys[view_rows])[:sample_size]])
    rows = np.concatenate(rows_by_view)
    return TokenReplayBuffer(
        np.rint(data.tokens[rows] * _REPLAY_QUANTIZATION_SCALE).clip(-127, 127).astype(np.int8),
        data.view_indices[rows],
        data.scatter_matrix.astype(np.float32),
        data.view_sums.astype(np.float32),
    )
