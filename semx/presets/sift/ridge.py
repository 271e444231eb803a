"""Multi-output ridge regression on high-dimensional features, solved in the dual."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.linalg

from semx.presets.sift.float16 import to_float16, to_float32

# The output index of a sample that is a negative for every output.
NEGATIVE = -1
# The output index of a sample that the replay buffer omits.
OMITTED = -2
# The float16 features are converted in blocks of this many columns, which bounds the memory.
_BLOCK_WIDTH = 4096
# Relative to a sample's squared norm. Dimensions far outnumber samples, so it can be small.
_REGULARIZATION = 0.06
# The principal axes of the negatives in the replay buffer. They add to the size of the model file.
_NEGATIVE_AXIS_COUNT = 32
# A previous weight vector acts as a replay sample with this multiple of the mean squared norm.
_WEIGHT_ANCHOR_STRENGTH = 2.5


@dataclass(frozen=True, eq=False)
class DualRidge:
    """Training samples with their Gram matrix, which the solutions for all subsets share.

    Attributes
    ----------
    features : (n, d) float16
    prior_variances : (d,) float32
        The prior variance of each weight.
    gram_matrix : (n, n) float64
    mean_squared_norm : float
        The mean of the diagonal of `gram_matrix`.
    """

    features: np.ndarray
    prior_variances: np.ndarray
    gram_matrix: np.ndarray
    mean_squared_norm: float

    @classmethod
    def from_features(cls, features: np.ndarray, prior_variances: np.ndarray | float = 1.0) -> Self:
        variances = np.broadcast_to(np.float32(prior_variances), features.shape[1])
        blocks = (
            block * np.sqrt(variances[columns]) for columns, block in _iterate_blocks(features)
        )
        gram_matrix = sum(block @ block.T for block in blocks)
        mean_squared_norm = float(np.trace(gram_matrix)) / len(features) + 1e-9
        return cls(features, variances, np.asarray(gram_matrix, float), mean_squared_norm)

    def solve(
        self,
        targets: np.ndarray,
        sample_weights: np.ndarray,
        previous_weights: np.ndarray,
        replay_buffer: np.ndarray,
    ) -> np.ndarray:
        """Return float16 weights: the updated `previous_weights`, then those of the new outputs.

        `targets` has a column for each previous and each new output. A sample whose entry in
        `sample_weights` is 0 is not used. The rows of `replay_buffer` and of `previous_weights`
        represent the previous samples: on those, the change is fitted to 0.
        """
        variances, sample_mask = self.prior_variances, sample_weights > 0
        norms = np.linalg.norm(previous_weights / np.sqrt(variances), axis=1, keepdims=True) + 1e-9
        anchor_norm = np.sqrt(_WEIGHT_ANCHOR_STRENGTH * self.mean_squared_norm, dtype=np.float32)
        anchor_scales = anchor_norm / norms
        weight_anchors = (previous_weights / variances * anchor_scales).astype(np.float16)
        anchors = np.concatenate([replay_buffer, weight_anchors])
        cross_products = self._compute_inner_products(anchors, self.features)[:, sample_mask]
        gram_matrix = np.block(
            [
                [self.gram_matrix[np.ix_(sample_mask, sample_mask)], cross_products.T],
                [cross_products, self._compute_inner_products(anchors, anchors)],
            ]
        )
        previous_outputs = cross_products[len(replay_buffer) :].T / anchor_scales.T
        residuals = targets[sample_mask].astype(float)
        residuals[:, : len(previous_weights)] -= previous_outputs
        row_weights = np.append(sample_weights[sample_mask], np.ones(len(anchors)))
        penalty = _REGULARIZATION * self.mean_squared_norm
        gram_matrix[np.diag_indices(len(gram_matrix))] += penalty / row_weights
        coefficients = scipy.linalg.solve(
            gram_matrix, np.pad(residuals, ((0, len(anchors)), (0, 0))), assume_a="pos"
        )
        sample_count = sample_mask.sum()
        sample_coefficients = np.zeros((len(self.features), coefficients.shape[1]))
        sample_coefficients[sample_mask] = coefficients[:sample_count]
        weights = _combine_rows(sample_coefficients, self.features)
        weights += _combine_rows(coefficients[sample_count:], anchors)
        weights *= variances
        weights[: len(previous_weights)] += previous_weights
        return to_float16(weights)

    def build_replay_buffer(self, output_indices: np.ndarray) -> np.ndarray:
        """Return rows that approximate the samples' scatter matrix.

        They are the scaled mean of each output's samples, and the negatives' principal axes. An
        output without samples has no row, and a sample with the index `OMITTED` is in none.
        """
        memberships = output_indices[:, None] == np.unique(output_indices[output_indices >= 0])
        mean_coefficients = memberships / np.sqrt(memberships.sum(axis=0))
        negative_rows = np.flatnonzero(output_indices == NEGATIVE)
        axis_coefficients = self._compute_axis_coefficients(negative_rows, _NEGATIVE_AXIS_COUNT)
        coefficients = np.hstack([mean_coefficients, axis_coefficients])
        return to_float16(_combine_rows(coefficients, self.features))

    def compress_samples(self, max_row_count: int) -> np.ndarray:
        """Return at most `max_row_count` rows whose scatter matrix is closest to the samples'."""
        coefficients = self._compute_axis_coefficients(np.arange(len(self.features)), max_row_count)
        return to_float16(_combine_rows(coefficients, self.features))

    def _compute_axis_coefficients(self, rows: np.ndarray, max_axis_count: int) -> np.ndarray:
        """Return the (samples, axes) combinations of `rows` that are their principal axes."""
        axis_count = min(max_axis_count, len(rows))
        coefficients = np.zeros((len(self.features), axis_count))
        if axis_count:
            _, coefficients[rows] = scipy.linalg.eigh(
                self.gram_matrix[np.ix_(rows, rows)],
                subset_by_index=(len(rows) - axis_count, len(rows) - 1),
            )
        return coefficients

    def _compute_inner_products(self, left_rows: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
        """Return the inner products of two sets of float16 rows, weighted by `prior_variances`."""
        products = np.zeros((len(left_rows), len(right_rows)))
        for columns, block in _iterate_blocks(right_rows) if len(left_rows) else ():
            products += (
                to_float32(left_rows[:, columns]) * self.prior_variances[columns]
            ) @ block.T
        return products


def _iterate_blocks(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each range of columns of the float16 `rows`, with its values as float32."""
    for start in range(0, rows.shape[1], _BLOCK_WIDTH):
        columns = slice(start, start + _BLOCK_WIDTH)
        yield columns, to_float32(rows[:, columns])


def _combine_rows(coefficients: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``coefficients.T @ rows`` as float32, for float16 `rows`."""
    transposed_coefficients = coefficients.T.astype(np.float32)
    return np.hstack([transposed_coefficients @ block for _, block in _iterate_blocks(rows)])
