"""Nearest-neighbor search among visual words."""

import math
from typing import Any, Literal

import faiss
import numpy as np

from semx.features.quantization.inverted_file import InvertedFile
from semx.features.quantization.kmeans import fit_kmeans

LookupMethod = Literal["exact", "lsh", "ivf", "ivf-pq"]

# With fewer words, exhaustive search is as fast as any index.
_MIN_INDEXED_WORDS = 4000
# About two hash bits for each descriptor dimension.
_LSH_BIT_COUNT = 256
# The number of k-means cells that a query searches. It trades speed for recall.
_PROBE_COUNT = 8
# The same with the cells of `assign_cells`. Soft assignment to many words tolerates a low recall.
_STORED_CELL_PROBE_COUNT = 6
# Cells per square root of the word count. It balances the searches of the cells and of their means.
_CELL_COUNT_FACTOR = 2
# In words, on average. With smaller cells, the probes would miss many of 20 nearest neighbors.
_MIN_CELL_SIZE = 100
# Hashes and product codes are approximate, so this many times more words are re-ranked exactly.
_SHORTLIST_FACTOR = 4


class WordIndex:
    """A nearest-neighbor index of visual words.

    Parameters
    ----------
    words : (n, d) float32
    method : {"ivf-pq", "ivf", "lsh", "exact"}
        "lsh" uses the paper's random projections. "ivf" searches a few k-means cells, and
        "ivf-pq" does the same on 4-bit product codes.
    cell_indices : (n,) int, optional
        The result of `assign_cells`. With it, "ivf" needs no training.
    """

    def __init__(
        self, words: np.ndarray, method: LookupMethod, cell_indices: np.ndarray | None = None
    ) -> None:
        self._index: InvertedFile | faiss.Index
        if method == "ivf" and cell_indices is not None and len(words):
            self._index = InvertedFile(words, cell_indices, _STORED_CELL_PROBE_COUNT)
        else:
            method = "exact" if len(words) < _MIN_INDEXED_WORDS else method
            self._index = _train_index(words, method)
            self._index.add(words)

    def find_nearest(
        self, vectors: np.ndarray, neighbor_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending squared distances and the indices of each vector's nearest words.

        If fewer than `neighbor_count` words are found, the remaining indices are -1.
        """
        return self._index.search(vectors, neighbor_count)


def assign_cells(words: np.ndarray, seed: int) -> np.ndarray:
    """Return the int32 k-means cell of each of the float32 `words`, for `WordIndex`."""
    cell_count = min(_CELL_COUNT_FACTOR * math.sqrt(len(words)), len(words) / _MIN_CELL_SIZE)
    centroids = fit_kmeans(words, math.ceil(cell_count), seed)
    return faiss.knn(words, centroids, 1)[1].ravel().astype(np.int32)


def _train_index(words: np.ndarray, method: LookupMethod) -> faiss.Index:
    """Return an empty index that is trained on `words`."""
    word_count, dimension = words.shape
    if method == "exact":
        return faiss.IndexFlatL2(dimension)
    approximate_index: Any
    if method == "lsh":
        approximate_index = faiss.IndexLSH(dimension, _LSH_BIT_COUNT, True, True)
    else:
        quantizer = faiss.IndexFlatL2(dimension)
        quantizer.add(fit_kmeans(words, round(math.sqrt(word_count)), seed=0))
        if method == "ivf":
            index = faiss.IndexIVFFlat(quantizer, dimension, quantizer.ntotal)
            index.nprobe = _PROBE_COUNT
            return index
        approximate_index = faiss.IndexIVFPQFastScan(
            quantizer, dimension, quantizer.ntotal, dimension // 2, 4
        )
        approximate_index.nprobe = _PROBE_COUNT
    reranking_index = faiss.IndexRefineFlat(approximate_index)
    reranking_index.k_factor = _SHORTLIST_FACTOR
    reranking_index.train(words[:: max(1, word_count // _MIN_INDEXED_WORDS)])
    return reranking_index
