"""Equation 1: estimating P(part | word) from descriptors that are labeled with parts."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from semx.features.quantization.kmeans import compute_cluster_means
from semx.features.quantization.lookup import WordIndex, assign_cells
from semx.presets.paper.codebook import (
    OFFSET_UNIT,
    PRIOR_COUNT,
    WORD_UNIT,
    Codebook,
    cluster_words,
    merge_statistics,
)

# The column of a descriptor that belongs to no part.
BACKGROUND = -1
# The exponent of the class-balancing weights. The paper's is 1; 0.5 is better in cross-validation.
_CLASS_WEIGHT_EXPONENT = 0.5


class _Occurrences(NamedTuple):
    """Weighted occurrences of words in the parts of `columns`, at `offsets` from their means."""

    word_indices: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True, eq=False)
class LabeledDescriptors:
    """The training descriptors of one scale.

    Attributes
    ----------
    vectors : (n, d) float32
    columns : (n,) int64
        Each descriptor's part, as an index into the parts of all views, or `BACKGROUND`.
    offsets : (n, 2) float32
        Each descriptor's offset from the mean of its part, in object sizes.
    image_indices : (n,) int64
    column_class_indices : (parts of all views,) int64
    features_per_object : float
        See `Codebook`.
    """

    vectors: np.ndarray
    columns: np.ndarray
    offsets: np.ndarray
    image_indices: np.ndarray
    column_class_indices: np.ndarray
    features_per_object: float

    def select_rows(self, row_mask: np.ndarray) -> LabeledDescriptors:
        if row_mask.all():
            return self
        names = "vectors", "columns", "offsets", "image_indices"
        return replace(self, **{name: getattr(self, name)[row_mask] for name in names})

    def count_class_descriptors(self) -> np.ndarray:
        """Return the number of descriptors in each class, or 1 if it has none."""
        class_indices = self.column_class_indices[self.columns[self.columns != BACKGROUND]]
        return np.bincount(class_indices, minlength=self.column_class_indices.max() + 1).clip(min=1)

    def make_occurrences(self, word_indices: np.ndarray, mean_class_size: float) -> _Occurrences:
        """Return the descriptors as occurrences of `word_indices`, with class-balancing weights."""
        class_weights = (mean_class_size / self.count_class_descriptors()) ** _CLASS_WEIGHT_EXPONENT
        part_weights = class_weights[self.column_class_indices[self.columns]]
        weights = np.where(self.columns == BACKGROUND, 1, part_weights).astype(np.float32)
        return _Occurrences(word_indices, self.columns, weights, self.offsets)


@dataclass(frozen=True, eq=False)
class ClusteredDescriptors:
    """Training descriptors, with the word of each and the inverted-file cell of each word."""

    descriptors: LabeledDescriptors
    word_indices: np.ndarray
    cell_indices: np.ndarray

    @classmethod
    def from_descriptors(
        cls, descriptors: LabeledDescriptors, word_radius: float, seed: int
    ) -> Self:
        words, _, word_indices = cluster_words(descriptors.vectors, word_radius, seed)
        return cls(descriptors, word_indices, assign_cells(words, seed))

    def build_codebook(self, image_mask: np.ndarray) -> Codebook:
        """Average and count each word's descriptors in the images that `image_mask` selects."""
        row_mask = image_mask[self.descriptors.image_indices]
        descriptors = self.descriptors.select_rows(row_mask)
        used_words, word_indices = np.unique(self.word_indices[row_mask], return_inverse=True)
        ones = np.ones(len(word_indices), np.float32)
        words, variances, _ = merge_statistics(descriptors.vectors, 0 * ones, ones, word_indices)
        class_size = float(descriptors.count_class_descriptors().mean())
        occurrences = descriptors.make_occurrences(word_indices, class_size)
        codebook = _count_occurrences(
            words,
            variances,
            occurrences,
            np.bincount(word_indices, occurrences.weights),
            len(descriptors.column_class_indices),
            class_size,
        )
        return replace(
            codebook,
            cell_indices=self.cell_indices[used_words],
            features_per_object=descriptors.features_per_object,
        )


def extend_codebook(
    codebook: Codebook,
    index: WordIndex,
    descriptors: LabeledDescriptors,
    word_radius: float,
    seed: int,
) -> Codebook:
    """Add the parts of new views to `codebook`, whose words `index` contains.

    A descriptor joins its nearest word if it is within `word_radius`. The others form new words.
    """
    base_word_count, base_column_count = codebook.probabilities.shape
    distances, word_indices = (
        array.ravel() for array in index.find_nearest(descriptors.vectors, 1)
    )
    is_unmatched = (word_indices < 0) | (
        distances + codebook.variances[word_indices] > word_radius**2
    )
    new_words, new_variances, new_word_indices = cluster_words(
        descriptors.vectors[is_unmatched], word_radius, seed
    )
    word_indices[is_unmatched] = base_word_count + new_word_indices
    words = np.concatenate([codebook.decode_words(), new_words])
    new_occurrences = descriptors.make_occurrences(word_indices, codebook.class_size)
    total_counts = np.bincount(word_indices, new_occurrences.weights, len(words)).astype(float)
    total_counts[:base_word_count] += codebook.counts
    columns = np.where(
        descriptors.columns == BACKGROUND, BACKGROUND, base_column_count + descriptors.columns
    )
    array_pairs = zip(
        _recover_occurrences(codebook), new_occurrences._replace(columns=columns), strict=True
    )
    extended_codebook = _count_occurrences(
        words,
        np.concatenate([codebook.variances, new_variances]),
        _Occurrences(*map(np.concatenate, array_pairs)),
        total_counts,
        base_column_count + len(descriptors.column_class_indices),
        codebook.class_size,
    )
    if codebook.offsets is None:
        return replace(extended_codebook, words=words.astype(np.float16), offsets=None)
    return replace(
        extended_codebook,
        cell_indices=assign_cells(words, seed),
        features_per_object=codebook.features_per_object,
    )


def _recover_occurrences(codebook: Codebook) -> _Occurrences:
    """Return one occurrence for each stored probability of `codebook`."""
    entries = codebook.probabilities.tocoo()
    weights = entries.data * (codebook.counts[entries.row] + np.float32(PRIOR_COUNT))
    offsets = np.zeros((entries.nnz, 2)) if codebook.offsets is None else codebook.offsets
    return _Occurrences(entries.row, entries.col, weights, offsets.astype(np.float32) * OFFSET_UNIT)


def _count_occurrences(
    words: np.ndarray,
    variances: np.ndarray,
    occurrences: _Occurrences,
    total_counts: np.ndarray,
    column_count: int,
    class_size: float,
) -> Codebook:
    """Convert counts to probabilities. `total_counts` is class-weighted too, so none exceeds 1."""
    is_counted = (occurrences.columns != BACKGROUND) & (occurrences.weights > 0)
    word_indices, columns, weights, offsets = (array[is_counted] for array in occurrences)
    keys, entry_indices = np.unique(
        word_indices.astype(np.int64) * column_count + columns, return_inverse=True
    )
    entry_words, entry_columns = np.array(np.divmod(keys, column_count), np.int32)
    probabilities = np.bincount(entry_indices, weights) / (total_counts + PRIOR_COUNT)[entry_words]
    row_starts = np.searchsorted(entry_words, np.arange(len(words) + 1)).astype(np.int32)
    mean_offsets = compute_cluster_means(offsets, entry_indices, weights)
    priors = np.bincount(columns, weights, column_count) / (total_counts.sum() or 1)
    return Codebook(
        _quantize(words, WORD_UNIT),
        variances.astype(np.float16),
        csr_array(
            (probabilities.astype(np.float32), entry_columns, row_starts),
            shape=(len(words), column_count),
        ),
        total_counts.astype(np.float32),
        priors.astype(np.float32),
        class_size,
        _quantize(mean_offsets, OFFSET_UNIT),
    )


def _quantize(values: np.ndarray, unit: float) -> np.ndarray:
    """Return `values` as int8 multiples of `unit`."""
    return np.rint(values / unit).clip(-127, 127).astype(np.int8)
