"""The ``sift`` preset's part responses: one linear template for each part, on Fisher vectors."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from semx.detection.model import ShapeView
from semx.presets.grid.response_maps import PART_COUNT, ResponseMap
from semx.presets.sift.fisher_vectors import TOKENS_PER_SIDE, FisherVocabulary, TokenPyramid

# The index of each part's mirror image.
MIRRORED_PARTS = np.arange(PART_COUNT).reshape(3, 3)[:, ::-1].ravel()
# A level is used for objects from 1/8 octave above its size to 3/8 octave below.
_LEVEL_MIN_SIZE_FACTOR = 2 ** (-3 / 8)
# The ratio between pooling window aspects. They keep a long object's parts from pooling background.
_WINDOW_ASPECT_STEP = 3.0
# Subtracted from a mirrored view's ranking score, so that it does not displace another class.
_MIRRORED_VIEW_PENALTY = 0.03
# The ranking stage uses the levels with at most this many tokens, and caches them for detection.
_MAX_RANKING_TOKENS = 512


def get_window_aspect(box_aspect: float) -> float:
    """Return the aspect ratio of the pooling windows for boxes of `box_aspect`."""
    return _WINDOW_ASPECT_STEP ** round(math.log(box_aspect, _WINDOW_ASPECT_STEP))


@dataclass(frozen=True, eq=False)
class TemplateClassifier:
    """The ``sift`` preset's `PartClassifier`: linear weights on tokens.

    Attributes
    ----------
    mean_token : (token size,) float32
        Subtracted from each token before the weights are applied.
    part_weights : (templates, 9, token size) float16
    ranking_weights : (templates, token size) float16
        The ranking stage's weights on the mean token of a window.
    template_indices, is_mirrored : (views,) int64 and bool
        Each view's template, and whether the view is the template's mirror image.
    replay_buffer : (rows, 9, token size) float16
        Represents the training windows in an update.
    """

    vocabulary: FisherVocabulary
    mean_token: np.ndarray
    part_weights: np.ndarray
    ranking_weights: np.ndarray
    template_indices: np.ndarray
    is_mirrored: np.ndarray
    replay_buffer: np.ndarray

    @property
    def view_count(self) -> int:
        return len(self.template_indices)

    def compute_features(
        self, image: np.ndarray, sizes: Sequence[float], tile_ratio: float = 1.0
    ) -> _PyramidFeatures:
        pyramid = TokenPyramid(self.vocabulary, image, max(sizes))
        level_count = 1 + math.ceil(2 * math.log2(max(sizes) * _LEVEL_MIN_SIZE_FACTOR / min(sizes)))
        return _PyramidFeatures(self, pyramid, max(level_count, 1))

    @functools.cached_property
    def rotated_ranking_weights(self) -> np.ndarray:
        """`ranking_weights` as float32, in the mirror basis."""
        return self._rotate_weights(self.ranking_weights)

    def get_rotated_part_weights(self, template_index: int) -> np.ndarray:
        """Return one template's `part_weights` as float32, in the mirror basis."""
        cache = self._part_weight_cache
        if template_index not in cache:
            cache[template_index] = self._rotate_weights(self.part_weights[template_index])
        return cache[template_index]

    def compute_responses(self, tokens: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the (rows, columns, 2, n) responses of n `weights` and of their mirror images.

        Both arguments are in the mirror basis, where the mirrored responses cost no extra products.
        """
        flat_tokens, half_size = tokens.reshape(-1, tokens.shape[2]), self.vocabulary.half_size
        odd_terms = flat_tokens[:, :half_size] @ weights[:, :half_size].T
        even_terms = flat_tokens[:, half_size:] @ weights[:, half_size:].T
        responses = np.stack([even_terms + odd_terms, even_terms - odd_terms], axis=1)
        return responses.reshape(*tokens.shape[:2], 2, -1)

    def _rotate_weights(self, weights: np.ndarray) -> np.ndarray:
        return self.vocabulary.to_mirror_basis(
            weights.astype(np.float32, "C"), np.zeros_like(self.mean_token)
        )

    @functools.cached_property
    def _part_weight_cache(self) -> dict[int, np.ndarray]:
        return {}


@dataclass(frozen=True, eq=False)
class _PyramidFeatures:
    """The ``sift`` preset's `DenseFeatures`."""

    classifier: TemplateClassifier
    pyramid: TokenPyramid
    level_count: int

    def compute_view_scores(self) -> np.ndarray:
        """Return each view's maximum mean response over an object-sized window."""
        classifier, weights = self.classifier, self.classifier.rotated_ranking_weights
        max_scores = np.full((2, len(weights)), -np.inf)
        # If every level is too large to cache, the top level is streamed.
        for blocks in self._ranking_blocks.values() or [self._compute_row_blocks(0, 1)]:
            scores = np.concatenate(
                [classifier.compute_responses(block, weights) for block in blocks]
            )
            # At the top levels, one object nearly fills the image.
            if scores.shape[0] * scores.shape[1] < 2 * TOKENS_PER_SIDE**2:
                scores = scores.mean(axis=(0, 1), keepdims=True)
            for axis in 0, 1:
                window_size = min(scores.shape[axis], TOKENS_PER_SIDE)
                scores = sliding_window_view(scores, window_size, axis).mean(axis=-1)
            max_scores = np.maximum(max_scores, scores.max(axis=(0, 1)))
        mirror_indices = classifier.is_mirrored.astype(int)
        view_scores = max_scores[mirror_indices, classifier.template_indices]
        return view_scores - _MIRRORED_VIEW_PENALTY * mirror_indices

    def compute_response_maps(self, views: dict[int, ShapeView]) -> list[Sequence[ResponseMap]]:
        window_aspects = {index: get_window_aspect(view.aspect) for index, view in views.items()}
        maps_by_view: dict[int, Sequence[ResponseMap]] = {}
        for window_aspect in set(window_aspects.values()):
            view_indices = [index for index in views if window_aspects[index] == window_aspect]
            maps_by_view |= self._compute_aspect_maps(view_indices, window_aspect)
        return [maps_by_view[view_index] for view_index in views]

    def _compute_aspect_maps(
        self, view_indices: list[int], window_aspect: float
    ) -> dict[int, list[ResponseMap]]:
        """Return the maps of the views that share `window_aspect`, and therefore their tokens."""
        classifier, pyramid = self.classifier, self.pyramid
        template_indices, inverse_indices = np.unique(
            classifier.template_indices[view_indices], return_inverse=True
        )
        weights = np.concatenate(
            [classifier.get_rotated_part_weights(index) for index in template_indices.tolist()]
        )
        channels_by_view = np.where(
            classifier.is_mirrored[view_indices, None],
            len(weights) + MIRRORED_PARTS,
            np.arange(PART_COUNT),
        )
        channels_by_view += PART_COUNT * inverse_indices[:, None]
        maps_by_view = {view_index: list[ResponseMap]() for view_index in view_indices}
        for level in range(self.level_count):
            blocks = [
                classifier.compute_responses(block, weights)
                for block in self._get_row_blocks(level, window_aspect)
            ]
            responses = np.concatenate(blocks).reshape(-1, blocks[0].shape[1], 2 * len(weights))
            min_size = pyramid.get_object_size(level) * _LEVEL_MIN_SIZE_FACTOR
            for view_index, channels in zip(view_indices, channels_by_view, strict=True):
                values = responses.take(channels, 2)
                maps_by_view[view_index].append(
                    ResponseMap(values, pyramid.image_size, min_size, is_probability=False)
                )
        return maps_by_view

    @functools.cached_property
    def _ranking_blocks(self) -> dict[int, list[np.ndarray]]:
        """The tokens of the levels that the ranking stage uses."""
        return {
            level: list(self._compute_row_blocks(level, 1))
            for level in range(self.level_count)
            if math.prod(self.pyramid.get_grid_size(level, 1)) <= _MAX_RANKING_TOKENS
        }

    def _get_row_blocks(self, level: int, window_aspect: float) -> Iterable[np.ndarray]:
        """Return a level's tokens, reusing the ranking stage's if it has run."""
        if window_aspect == 1 and level in vars(self).get("_ranking_blocks", ()):
            return self._ranking_blocks[level]
        return self._compute_row_blocks(level, window_aspect)

    def _compute_row_blocks(self, level: int, window_aspect: float) -> Iterable[np.ndarray]:
        for block in self.pyramid.iterate_row_blocks(level, window_aspect):
            yield self.classifier.vocabulary.to_mirror_basis(block, self.classifier.mean_token)
