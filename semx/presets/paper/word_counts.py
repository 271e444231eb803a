"""The paper's evidence model: the frequency of each visual word in each part."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array, csr_array

from semx.detection.model import ImageEvidence
from semx.features.base import Features, extract_at_scale
from semx.features.dog_sift import DESCRIPTOR_NORM, DogSift
from semx.features.quantization.lookup import LookupMethod, WordIndex
from semx.presets.paper.cluster_evidence import ClusterEvidence, LevelEvidence
from semx.presets.paper.codebook import Codebook
from semx.presets.paper.part_votes import PartVotes
from semx.presets.paper.vote_evidence import SizeEvidence, VoteEvidence

# The distance between two word vectors that differ only by one octave in feature size.
_OCTAVE_DISTANCE = 0.3
# The single nearest word is noisy, so each feature is soft-assigned to this many words.
NEIGHBOR_COUNT = 20
# Added to the sum of a feature's margins, so that an ambiguous feature has a low total weight.
_MARGIN_SMOOTHING = 1.0
# The factor from a vote density per feature to log evidence. A higher value lets parts move farther
# against the pair factors, which was less accurate in cross-validation.
_EVIDENCE_GAIN = 12.0


def make_word_vectors(
    descriptors: np.ndarray, sizes: np.ndarray, projection: np.ndarray | None = None
) -> np.ndarray:
    """Return the vectors to cluster and look up: unit-norm descriptors with their log sizes.

    `projection` is an affine map, whose last row is its offset.
    """
    # The size is repeated, because product quantization takes the dimensions in pairs.
    log_sizes = np.log2(sizes)[:, None].repeat(2, axis=1) * (_OCTAVE_DISTANCE / math.sqrt(2))
    vectors = np.hstack([descriptors / np.float32(DESCRIPTOR_NORM), log_sizes], dtype=np.float32)
    return vectors if projection is None else vectors @ projection[:-1] + projection[-1]


@dataclass(frozen=True, eq=False)
class WordCounts:
    """The ``paper`` preset's `EvidenceModel`.

    Attributes
    ----------
    codebooks : tuple of Codebook
        One for each object scale that the training objects reached.
    part_offsets : (views + 1,) int64
        Each view's first column in the codebooks, followed by the number of columns. A view's last
        column is its context part, which only the ranking stage uses.
    projection : (131, d) float32, optional
        See `make_word_vectors`. A model has it if and only if its codebooks have offsets.
    """

    features: DogSift
    lookup: LookupMethod
    codebooks: tuple[Codebook, ...]
    part_offsets: np.ndarray
    projection: np.ndarray | None = None

    @property
    def part_counts(self) -> list[int]:
        return (np.diff(self.part_offsets) - 1).tolist()

    @functools.cached_property
    def _indexes(self) -> dict[int, WordIndex]:
        return {}

    def get_index(self, scale_index: int) -> WordIndex:
        """Return the nearest-neighbor index of one codebook. It is built on first use."""
        if scale_index not in self._indexes:
            codebook = self.codebooks[scale_index]
            self._indexes[scale_index] = WordIndex(
                codebook.decode_words(), self.lookup, codebook.cell_indices
            )
        return self._indexes[scale_index]

    def compute_evidence(
        self, image: np.ndarray, sizes: Sequence[float], tile_ratio: float = 1.0
    ) -> ImageEvidence:
        image_size = np.array(image.shape[1::-1])
        if self.projection is None:
            levels = self._compute_levels(image, sizes)
            return ClusterEvidence(self.part_offsets, self.get_level, levels, image_size)
        return VoteEvidence(image_size, {size: self._cast_votes(image, size) for size in sizes})

    def get_level(self, size: float) -> int:
        """Return the number of half octaves from the first object scale to `size`."""
        return round(2 * math.log2(size / self.features.object_scales[0]))

    def _get_scale_index(self, level: int) -> int:
        """Return the index of the codebook that is nearest to `level`."""
        return min(max(level, 0), len(self.codebooks) - 1)

    def _cast_votes(self, image: np.ndarray, size: float) -> SizeEvidence:
        """Resize `image` so that an object of `size` has the scale of the nearest codebook."""
        scale_index = self._get_scale_index(self.get_level(size))
        codebook = self.codebooks[scale_index]
        scale_factor = self.features.object_scales[scale_index] / size
        features = extract_at_scale(self.features, image, scale_factor)
        votes = PartVotes.from_assignments(
            self._assign_words(features, scale_factor, scale_index),
            features.positions / np.float32(size),
            codebook,
            self.part_offsets,
        )
        gain = _EVIDENCE_GAIN / (codebook.features_per_object or 1)
        return SizeEvidence(votes, len(features), gain)

    def _compute_levels(
        self, image: np.ndarray, sizes: Sequence[float]
    ) -> dict[int, LevelEvidence]:
        """Return P(part | feature) at the levels of `sizes`, for codebooks without offsets."""
        extract_features = functools.cache(
            functools.partial(extract_at_scale, self.features, image)
        )
        levels = {}
        for level in sorted({self.get_level(size) for size in sizes}):
            # A level without a codebook uses the nearest codebook, on a resized image.
            scale_index = self._get_scale_index(level)
            scale_factor = 2 ** ((scale_index - level) / 2)
            features, codebook = extract_features(scale_factor), self.codebooks[scale_index]
            assignments = self._assign_words(features, scale_factor, scale_index)
            levels[level] = LevelEvidence(
                features.positions.astype(float),
                csc_array(assignments @ codebook.probabilities),
                assignments @ codebook.confidences,
                codebook.priors,
            )
        return levels

    def _assign_words(self, features: Features, scale_factor: float, scale_index: int) -> csr_array:
        """Return P(word | feature) under one codebook, for an image resized by `scale_factor`."""
        vectors = make_word_vectors(
            features.descriptors, features.sizes * scale_factor, self.projection
        )
        neighbors = self.get_index(scale_index).find_nearest(vectors, NEIGHBOR_COUNT + 1)
        return _compute_soft_assignments(*neighbors, len(self.codebooks[scale_index].words))


def _compute_soft_assignments(
    distances: np.ndarray, word_indices: np.ndarray, word_count: int
) -> csr_array:
    """Return P(word | feature), proportional to each word's margin over the farthest neighbor."""
    is_valid = word_indices >= 0
    max_distances = np.where(is_valid, distances, 0).max(axis=1, keepdims=True)
    margins = np.where(is_valid, max_distances - distances, 0)
    weights = margins / (margins.sum(axis=1, keepdims=True) + _MARGIN_SMOOTHING)
    coordinates = is_valid.nonzero()[0], word_indices[is_valid]
    return csr_array((weights[is_valid], coordinates), (len(word_indices), word_count))
