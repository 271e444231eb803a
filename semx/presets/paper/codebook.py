"""Visual words as average-link clusters of the training descriptors at one object scale."""

import functools
from dataclasses import dataclass

import faiss
import numpy as np
from scipy.sparse import csr_array

from semx.features.quantization.average_link import cluster_average_link
from semx.features.quantization.kmeans import compute_cluster_means, fit_kmeans

# Clustering takes time quadratic in a cell's size. A cell of this size fits in the CPU cache.
_TARGET_CELL_SIZE = 300
# k-means cells are uneven, so only a much larger cell is split again.
_MAX_CELL_SIZE = 3 * _TARGET_CELL_SIZE
# k-means takes time linear in the number of cells, so a large set is split in several steps.
_MAX_BRANCH_COUNT = 100
# A second partition with another seed merges the words that the first one's borders split.
_PARTITION_COUNT = 2
# The weight of the prior in P(part | word), in descriptors. It discounts rare words.
PRIOR_COUNT = 2.0
# The step of int8 words. Their range covers the principal components of word vectors.
WORD_UNIT = 1 / 80
# The step of `Codebook.offsets`, in object sizes.
OFFSET_UNIT = 1 / 128


@dataclass(frozen=True, eq=False)
class Codebook:
    """The visual words of one object scale.

    Attributes
    ----------
    words : (words, d) int8 or float16
        The mean of each word's descriptors. int8 values are multiples of `WORD_UNIT`.
    variances : (words,) float16
        The mean squared distance of each word's descriptors from their mean.
    probabilities : (words, parts) sparse float32
        Equation 1, P(part | word), without the prior's contribution.
    counts : (words,) float32
        The weighted number of descriptors in each word, including the background's.
    priors : (parts,) float32
        P(part).
    class_size : float
        The mean number of descriptors in a class.
    offsets : (stored probabilities, 2) int8, optional
        For each entry of `probabilities`, the mean offset of the word's descriptors from the part's
        mean, in multiples of `OFFSET_UNIT`.
    cell_indices : (words,) int32, optional
        Each word's cell in the inverted file.
    features_per_object : float, optional
        The mean number of features in a training box. Vote densities are relative to it.
    """

    words: np.ndarray
    variances: np.ndarray
    probabilities: csr_array
    counts: np.ndarray
    priors: np.ndarray
    class_size: float
    offsets: np.ndarray | None = None
    cell_indices: np.ndarray | None = None
    features_per_object: float | None = None

    def decode_words(self) -> np.ndarray:
        """Return `words` as float32 word vectors."""
        return self.words * np.float32(WORD_UNIT if self.words.dtype == np.int8 else 1)

    @functools.cached_property
    def confidences(self) -> np.ndarray:
        """The weight of each word's counts relative to the prior, from 0 to 1."""
        return self.counts / (self.counts + np.float32(PRIOR_COUNT))


def cluster_words(
    vectors: np.ndarray, max_distance: float, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cluster float32 `vectors` by average link, up to a root mean square of `max_distance`.

    Returns
    -------
    means : (words, d) float32
    variances : (words,) float32
        The mean squared distance of each word's members from its mean.
    word_indices : (n,) int64
        The word of each vector.
    """
    means, word_indices = vectors, np.arange(len(vectors))
    variances, sizes = np.zeros(len(vectors), np.float32), np.ones(len(vectors), np.float32)
    for partition_index in range(_PARTITION_COUNT):
        labels, cluster_count = np.empty(len(means), np.int64), 0
        for rows in _partition_rows(means, np.arange(len(means)), seed + partition_index):
            cell_labels = cluster_average_link(
                means[rows], variances[rows], sizes[rows], max_distance**2
            )
            labels[rows] = cell_labels + cluster_count
            cluster_count += cell_labels.max(initial=-1) + 1
        means, variances, sizes = merge_statistics(means, variances, sizes, labels)
        word_indices = labels[word_indices]
    return means, variances, word_indices


def _partition_rows(vectors: np.ndarray, rows: np.ndarray, seed: int) -> list[np.ndarray]:
    """Split `rows` by recursive k-means into cells of at most `_MAX_CELL_SIZE` vectors."""
    if len(rows) <= _MAX_CELL_SIZE:
        return [rows]
    points = vectors if len(rows) == len(vectors) else vectors[rows]
    centroids = fit_kmeans(points, min(len(rows) // _TARGET_CELL_SIZE, _MAX_BRANCH_COUNT), seed)
    cell_indices = faiss.knn(points, centroids, 1)[1].ravel()
    cell_sizes = np.bincount(cell_indices)
    if cell_sizes.max() == len(rows):  # k-means cannot separate identical vectors.
        return np.array_split(rows, len(rows) // _TARGET_CELL_SIZE)
    cells = np.split(rows[np.argsort(cell_indices, kind="stable")], cell_sizes.cumsum()[:-1])
    return [subcell for cell in cells for subcell in _partition_rows(vectors, cell, seed)]


def merge_statistics(
    means: np.ndarray, variances: np.ndarray, sizes: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the means, variances and sizes of the unions of the clusters with equal `labels`."""
    merged_means = compute_cluster_means(means, labels, sizes)
    second_moments = compute_cluster_means(
        variances + np.einsum("ij,ij->i", means, means), labels, sizes
    )
    merged_variances = second_moments - np.einsum("ij,ij->i", merged_means, merged_means)
    return merged_means, merged_variances.clip(min=0), np.bincount(labels, sizes).astype(np.float32)
