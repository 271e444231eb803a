"""What the exemplars look like: two linear maps of the tokens, and a color histogram.

Objects without a box may fill most of an image, so no token is a certain negative. The maps
therefore compare means in a whitened space (Hariharan et al. 2012), which a few wrong negatives
barely move.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from semx.exemplars.features import ImageFeatures, normalize_rows, resize_map

# The context of a box lies between these radii; its inscribed ellipse has radius 1.
_CONTEXT_RADII = 1.05, 1.6
# Added to each variance, in units of their mean. Stronger whitening favors the details in which
# the exemplars differ from the other objects.
_WHITENING_REGULARIZATION = 30
# The ridge penalty of the centerness regression, as a fraction of the tokens' total variance.
_CENTERNESS_REGULARIZATION = 0.1
# Zero vectors that join a mean of background tokens, of which a tight crop has few.
_BACKGROUND_PSEUDOCOUNT = 20
# The histogram spans 4 standard deviations of the images' colors on each side of their mean.
_COLOR_BIN_COUNT = 24
_COLOR_BINS_PER_STD = 3
# In CIELAB units. Smaller differences are noise.
_MIN_COLOR_BIN_WIDTH = 0.5
# The standard deviation of the histogram's smoothing, in bins.
_COLOR_SMOOTHING = 0.6
_EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class Reference:
    """An image with (n, 4) boxes of objects, and the (n,) probabilities that they are correct."""

    features: ImageFeatures
    boxes: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class TokenModel:
    """Maps tokens to foreground and centerness values, which average 1 in the exemplars.

    The foreground is 0 on the background. The centerness is 0 around an exemplar, and so it drops
    between objects that touch.
    """

    mean: np.ndarray
    whitening: np.ndarray
    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def from_references(cls, references: Sequence[Reference]) -> Self:
        tokens = np.vstack([reference.features.flat_tokens for reference in references])
        radii, object_weights, context_weights = np.hstack(list(map(_weigh_tokens, references)))
        total_weight = float(sum(reference.weights.sum() for reference in references))
        is_outside = (radii > 1).astype(np.float32)
        mean = _average_background(tokens, is_outside)
        variances, axes = np.linalg.eigh(np.cov(tokens.T, dtype=np.float32))
        whitening = axes / np.sqrt(
            variances + _WHITENING_REGULARIZATION * variances.mean() + _EPSILON**2
        )
        tokens = normalize_rows((tokens - mean) @ whitening)

        object_mean = object_weights @ tokens / total_weight
        context_mean = context_weights @ tokens / total_weight
        similarities = tokens @ object_mean / (object_mean @ object_mean + _EPSILON)
        background_mean = _average_background(
            tokens, is_outside * (1 - 2 * similarities).clip(0, 1)
        )
        is_near = radii < _CONTEXT_RADII[1]
        # Subtracting the context also cancels the position that tokens encode.
        weights = np.stack(
            [
                object_mean - (context_mean + background_mean) / 2,
                _fit_ridge(tokens[is_near], _compute_centerness(radii[is_near])),
            ]
        )
        zero_points = np.stack([background_mean, context_mean])
        weights /= np.maximum(np.vecdot(weights, object_mean - zero_points), _EPSILON)[:, None]
        return cls(mean, whitening, weights.T, -np.vecdot(weights, zero_points))

    def compute_maps(self, features: ImageFeatures) -> np.ndarray:
        """Return the (rows, columns, 2) foreground and centerness."""
        tokens = normalize_rows((features.flat_tokens - self.mean) @ self.whitening)
        values = np.clip(tokens @ self.weights + self.biases, [0, -0.5], [1, 1.5])
        return values.reshape(*features.tokens.shape[:2], 2).astype(np.float32)


@dataclass(frozen=True, eq=False)
class ColorModel:
    """Maps colors to ``p / (p + q)``, for their density p in objects and q in whole images.

    This is histogram backprojection (Swain and Ballard 1991).
    """

    origin: np.ndarray
    bin_width: float
    ratios: np.ndarray

    @classmethod
    def from_references(cls, references: Sequence[Reference]) -> Self:
        colors = np.vstack([reference.features.colors.reshape(-1, 3) for reference in references])
        object_weights = np.concatenate(
            [
                resize_map(
                    _weigh_tokens(reference)[1].reshape(reference.features.tokens.shape[:2]),
                    np.array(reference.features.colors.shape[1::-1]),
                ).ravel()
                for reference in references
            ]
        )
        std = float(np.sqrt(colors.var(axis=0, dtype=float).sum()))
        bin_width = std / _COLOR_BINS_PER_STD + _MIN_COLOR_BIN_WIDTH
        origin = colors.mean(axis=0, dtype=float) - bin_width * _COLOR_BIN_COUNT / 2
        bins = _quantize_colors(colors, origin, bin_width)
        object_density, density = (_estimate_density(bins, w) for w in (object_weights, None))
        ratios = object_density / (object_density + density + _EPSILON)
        return cls(origin, bin_width, ratios.astype(np.float32))

    def compute_map(self, features: ImageFeatures) -> np.ndarray:
        return self.ratios[_quantize_colors(features.colors, self.origin, self.bin_width)]


def describe_boxes(features: ImageFeatures, boxes: np.ndarray) -> np.ndarray:
    """Return the (n, d) unit descriptors of `boxes`: their center-weighted mean tokens."""
    descriptors = np.zeros((len(boxes), features.tokens.shape[2]), np.float32)
    for descriptor, box in zip(descriptors, boxes, strict=True):
        indices, radii = features.locate_tokens(box, 1)
        descriptor[:] = _compute_centerness(radii) @ features.flat_tokens[indices]
    return normalize_rows(descriptors)


def _weigh_tokens(reference: Reference) -> np.ndarray:
    """Return each token's radius in the nearest box, and its weights as object and as context."""
    features, (min_radius, max_radius) = reference.features, _CONTEXT_RADII
    result = np.zeros((3, len(features.flat_tokens)), np.float32)
    min_radii, object_weights, context_weights = result
    min_radii[:] = max_radius
    neighborhoods = [features.locate_tokens(box, max_radius) for box in reference.boxes]
    for indices, radii in neighborhoods:
        min_radii[indices] = np.minimum(min_radii[indices], radii)
    for (indices, radii), weight in zip(neighborhoods, reference.weights, strict=True):
        centerness, is_context = _compute_centerness(radii), min_radii[indices] > min_radius
        object_weights[indices] += weight * centerness / centerness.sum()
        context_weights[indices] += weight * is_context / (is_context.sum() + 1)
    return result


def _compute_centerness(radii: np.ndarray) -> np.ndarray:
    return np.maximum(1 - radii**2, 0)


def _average_background(tokens: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights @ tokens / (weights.sum() + _BACKGROUND_PSEUDOCOUNT)


def _fit_ridge(tokens: np.ndarray, targets: np.ndarray) -> np.ndarray:
    centered_tokens = tokens - tokens.mean(axis=0)
    scatter = centered_tokens.T @ centered_tokens
    scatter[np.diag_indices_from(scatter)] += (
        _CENTERNESS_REGULARIZATION * scatter.trace() + _EPSILON
    )
    return np.linalg.solve(scatter, targets @ centered_tokens)


def _quantize_colors(colors: np.ndarray, origin: np.ndarray, bin_width: float) -> np.ndarray:
    bins = ((colors - origin.astype(np.float32)) / bin_width).clip(0, _COLOR_BIN_COUNT - 1)
    return bins.astype(np.int32) @ _COLOR_BIN_COUNT ** np.arange(3, dtype=np.int32)


def _estimate_density(bins: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    counts = np.bincount(bins, weights, _COLOR_BIN_COUNT**3).reshape([_COLOR_BIN_COUNT] * 3)
    return ndimage.gaussian_filter(counts / counts.sum(), _COLOR_SMOOTHING).ravel()
