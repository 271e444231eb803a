"""The ``dinov2`` preset's part responses: P(class | token) times P(part | class, token)."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import softmax

from semx.detection.model import ShapeView
from semx.features.dinov2 import Dinov2
from semx.features.pca import apply_affine
from semx.presets.grid.response_maps import ResponseMap
from semx.refinement.channels import compute_evidence_fields
from semx.refinement.regions import RegionSampler

# The tokens per image if only large objects are searched: DINOv2's 16x16 training grid.
COARSE_TOKEN_COUNT = 256
# The default tokens per image if smaller objects are searched too.
FINE_TOKEN_COUNT = 768
# Bounds the time per image for classes of very small objects.
MAX_FINE_TOKEN_COUNT = 20_000
# Up to this ratio of image size to object size, the coarse grid has five tokens across an object.
_MAX_COARSE_SIZE_RATIO = 3.0
# The smallest searched object must be at least this many tokens wide.
_MIN_TOKENS_PER_SIDE = 1.0
# In an image of many tiles, more tokens across the smallest object would only cost time.
_MAX_TOKENS_PER_SIDE = 16.0
# Bounds the memory for an image of many tiles.
_MAX_TOKEN_COUNT = 400_000


def select_token_count(size_ratio: float, fine_token_count: float) -> float:
    """Return the token count for an image that is `size_ratio` times its smallest object's size."""
    if size_ratio <= _MAX_COARSE_SIZE_RATIO:
        return min(COARSE_TOKEN_COUNT, fine_token_count)
    return max(fine_token_count, (_MIN_TOKENS_PER_SIDE * size_ratio) ** 2)


def compute_ranking_features(patch_tokens: np.ndarray, class_token: np.ndarray) -> np.ndarray:
    """Return the normalized class token, the normalized mean patch token, and a constant."""
    mean_token = patch_tokens.mean(axis=(0, 1), dtype=np.float32)
    return np.concatenate(
        [class_token / np.linalg.norm(class_token), mean_token / np.linalg.norm(mean_token), [1]]
    )


@dataclass(frozen=True, eq=False)
class TokenReplayBuffer:
    """The summary of the training images that an update needs.

    Attributes
    ----------
    tokens : (n, d) int8
        A sample of whitened tokens, multiplied by 20.
    view_indices : (n,) int64
        The view of each token, or -1 for background.
    scatter_matrix, view_sums : (b, b) and (b, views) float32
        The normal equations of the ranking stage.
    """

    tokens: np.ndarray
    view_indices: np.ndarray
    scatter_matrix: np.ndarray
    view_sums: np.ndarray

    @property
    def image_count(self) -> float:
        """The number of training images. The last ranking feature is the constant 1."""
        return float(self.scatter_matrix[-1, -1])

    @property
    def view_image_counts(self) -> np.ndarray:
        """The number of training images that contain each view."""
        return self.view_sums[-1]


@dataclass(frozen=True, eq=False)
class TokenClassifier:
    """Softmax regressions on whitened tokens. The last row of each matrix is its intercept.

    Attributes
    ----------
    fine_token_count : float
        The number of tokens for an image with small objects.
    whitening : (d + 1, d) float32
    class_weights : (d + 1, 1 + views) float32
        The first column is for the background.
    part_weights : (views, d + 1, 9) float32
    ranking_weights : (b, views) float32
        The weights of `compute_ranking_features`.
    is_rotation_invariant : bool
        Whether training also used rotated images.
    """

    network: Dinov2
    fine_token_count: float
    whitening: np.ndarray
    class_weights: np.ndarray
    part_weights: np.ndarray
    ranking_weights: np.ndarray
    replay_buffer: TokenReplayBuffer
    is_rotation_invariant: bool = False

    @property
    def view_count(self) -> int:
        return len(self.part_weights)

    @functools.cached_property
    def prototypes(self) -> np.ndarray:
        """The (views, d) directions of each view's mean whitened token."""
        buffer = self.replay_buffer
        masks = buffer.view_indices == np.arange(self.view_count)[:, None]
        sums = np.array([buffer.tokens[mask].sum(axis=0, dtype=np.float32) for mask in masks])
        return sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-9)

    def scale_resolution(self, factor: float) -> ScaledTokenClassifier:
        return ScaledTokenClassifier(self, factor)

    def compute_features(
        self,
        image: np.ndarray,
        sizes: Sequence[float],
        tile_ratio: float = 1.0,
        resolution: float = 1.0,
    ) -> TokenFeatures:
        image_size = np.array(image.shape[1::-1], float)
        size_ratio = math.sqrt(image_size.prod()) / min(sizes)
        tokens_per_tile = select_token_count(size_ratio / tile_ratio, self.fine_token_count)
        max_token_count = min((_MAX_TOKENS_PER_SIDE * size_ratio) ** 2, _MAX_TOKEN_COUNT)
        token_count = max(tokens_per_tile, min(tokens_per_tile * tile_ratio**2, max_token_count))
        tokens = self.network.extract_tokens(image, token_count * resolution**2)
        return TokenFeatures(self, *tokens, image_size, lambda: image)


@dataclass(frozen=True, eq=False)
class ScaledTokenClassifier:
    """A `PartClassifier` that runs `classifier` at `resolution` times its resolution."""

    classifier: TokenClassifier
    resolution: float

    @property
    def view_count(self) -> int:
        return self.classifier.view_count

    def compute_features(
        self, image: np.ndarray, sizes: Sequence[float], tile_ratio: float = 1.0
    ) -> TokenFeatures:
        return self.classifier.compute_features(image, sizes, tile_ratio, self.resolution)


@dataclass(frozen=True, eq=False)
class TokenFeatures:
    """The ``dinov2`` preset's `DenseFeatures` and `RegionFeatures`: the tokens of one image."""

    classifier: TokenClassifier
    patch_tokens: np.ndarray
    class_token: np.ndarray
    image_size: np.ndarray
    load_pixels: Callable[[], np.ndarray]
    _parts_by_view: dict[int, np.ndarray] = field(default_factory=dict)

    def compute_view_scores(self) -> np.ndarray:
        ranking_features = compute_ranking_features(self.patch_tokens, self.class_token)
        return ranking_features @ self.classifier.ranking_weights

    def compute_response_maps(self, views: dict[int, ShapeView]) -> list[Sequence[ResponseMap]]:
        return [
            [ResponseMap(self._get_parts(view_index), self.image_size, 0, is_probability=True)]
            for view_index in views
        ]

    @functools.cached_property
    def region_sampler(self) -> RegionSampler:
        return RegionSampler.from_image(self.load_pixels(), self._whitened_tokens[..., ::-1])

    def compute_evidence_fields(self, view_index: int) -> np.ndarray:
        foreground = 1 - self._class_probabilities[..., :1]
        return compute_evidence_fields(self._get_parts(view_index), foreground)

    def compute_max_probabilities(self) -> np.ndarray:
        return self._class_probabilities[..., 1:].max(axis=(0, 1))

    def compute_similarities(self, boxes: np.ndarray) -> np.ndarray:
        tokens, means = self._whitened_tokens, []
        probabilities = self._class_probabilities[..., 1:].sum(axis=-1)
        for corners in boxes.reshape(-1, 2, 2) * tokens.shape[1::-1] / self.image_size:
            (left, top), (right, bottom) = corners[0].astype(int), np.ceil(corners[1]).astype(int)
            window = np.s_[top:bottom, left:right]
            # A token's weight is also its closeness to the center, where the object is.
            y_weights, x_weights = (np.hanning(side + 2)[1:-1] for side in tokens[window].shape[:2])
            weights = probabilities[window] * np.outer(y_weights, x_weights)
            means.append(np.tensordot(weights.astype(np.float32), tokens[window]))
        products = np.array(means) @ self.classifier.prototypes.T
        return products.max(axis=1) / (np.linalg.norm(means, axis=1) + 1e-30)

    @functools.cached_property
    def _whitened_tokens(self) -> np.ndarray:
        return apply_affine(self.patch_tokens.astype(np.float32), self.classifier.whitening)

    @functools.cached_property
    def _class_probabilities(self) -> np.ndarray:
        return softmax(apply_affine(self._whitened_tokens, self.classifier.class_weights), axis=-1)

    def _get_parts(self, view_index: int) -> np.ndarray:
        """Return (rows, columns, 9) P(view and part | token)."""
        if view_index not in self._parts_by_view:
            logits = apply_affine(self._whitened_tokens, self.classifier.part_weights[view_index])
            view_probabilities = self._class_probabilities[..., 1 + view_index, None]
            self._parts_by_view[view_index] = softmax(logits, axis=-1) * view_probabilities
        return self._parts_by_view[view_index]
