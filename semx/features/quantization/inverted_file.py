"""An inverted file over words whose cells are known, so that building it needs no training.

Words are quantized to bytes and stored by dimension within each cell, so that the distance loop
runs over words and vectorizes. With 40 dimensions, it is about twice as fast as faiss's.
"""

import numpy as np

from semx.features.quantization.kmeans import compute_cluster_means
from semx.inference.runtime.jit import jitable, kernel

# The distance loop adds this many dimensions at a time. Vectors are padded to a multiple of it.
_DIMENSION_STEP = 8
_MAX_CODE = 127


class InvertedFile:
    """An approximate nearest-neighbor index with the `search` method of a faiss index.

    Parameters
    ----------
    words : (n, d) float32
    cell_indices : (n,) int
        The cell of each word. A query searches the `probe_count` cells with the nearest means.
    probe_count : int
    """

    def __init__(self, words: np.ndarray, cell_indices: np.ndarray, probe_count: int) -> None:
        cell_sizes = np.bincount(cell_indices)
        cell_indices = (np.cumsum(cell_sizes > 0) - 1)[cell_indices]
        cell_sizes = cell_sizes[cell_sizes > 0]
        self._probe_count = min(probe_count, len(cell_sizes))
        self._scale = np.float32(_MAX_CODE / max(words.max(), -words.min(), 1e-6))
        words = self._scale_and_pad(words)
        self._word_order = np.argsort(cell_indices, kind="stable")
        self._cell_starts = np.append(0, cell_sizes.cumsum())
        self._words = _encode_cells(words, self._word_order, self._cell_starts)
        centroids = compute_cluster_means(words, cell_indices, np.ones(len(words), np.float32))
        self._centroids = _encode_cells(
            centroids, np.arange(len(centroids)), np.array([0, len(centroids)])
        )

    def search(self, vectors: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending squared distances and the indices, or -1, of the nearest words."""
        vectors = self._scale_and_pad(vectors)
        probes = _search_cells(
            *self._centroids,
            np.array([0, len(self._cell_starts) - 1]),
            vectors,
            np.zeros((len(vectors), 1), np.int64),
            self._probe_count,
        )[1]
        distances, rows = _search_cells(
            *self._words, self._cell_starts, vectors, probes, neighbor_count
        )
        return distances / self._scale**2, np.where(rows < 0, -1, self._word_order[rows])

    def _scale_and_pad(self, vectors: np.ndarray) -> np.ndarray:
        padding = -vectors.shape[1] % _DIMENSION_STEP
        return (np.pad(vectors, [(0, 0), (0, padding)]) if padding else vectors) * self._scale


@kernel
def _encode_cells(
    vectors: np.ndarray, order: np.ndarray, cell_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's flattened (d, cell size) int8 codes, and the codes' squared norms."""
    dimension = vectors.shape[1]
    codes, norms = np.empty(vectors.size, np.int8), np.empty(len(vectors), np.float32)
    for cell in range(len(cell_starts) - 1):
        start, stop = cell_starts[cell], cell_starts[cell + 1]
        for row in range(start, stop):
            norm = np.float32(0)
            for axis in range(dimension):
                code = np.rint(vectors[order[row], axis])
                codes[start * dimension + axis * (stop - start) + row - start] = code
                norm += code * code
            norms[row] = norm
    return codes, norms


@kernel
def _search_cells(
    codes: np.ndarray,
    norms: np.ndarray,
    cell_starts: np.ndarray,
    queries: np.ndarray,
    probes: np.ndarray,
    neighbor_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared distances and rows of the nearest codes in each query's `probes` cells."""
    dimension = queries.shape[1]
    nearest_distances = np.empty((len(queries), neighbor_count), np.float32)
    nearest_rows = np.empty((len(queries), neighbor_count), np.int64)
    products = np.empty(len(norms), np.float32)
    for query_index in range(len(queries)):
        query, query_norm = queries[query_index], np.float32(0)
        distances, rows = nearest_distances[query_index], nearest_rows[query_index]
        for axis in range(dimension):
            query_norm += query[axis] * query[axis]
        for rank in range(neighbor_count):
            distances[rank], rows[rank] = np.inf, -1
        for cell in probes[query_index]:
            if cell < 0:
                continue
            start, stop = cell_starts[cell], cell_starts[cell + 1]
            _multiply_codes(
                codes[start * dimension : stop * dimension], query, products[: stop - start]
            )
            cell_norms, max_distance = norms[start:stop], distances[-1]
            for index in range(stop - start):
                distance = query_norm + cell_norms[index] - np.float32(2) * products[index]
                if distance < max_distance:
                    rank = neighbor_count - 1
                    while rank > 0 and distances[rank - 1] > distance:
                        distances[rank], rows[rank] = distances[rank - 1], rows[rank - 1]
                        rank -= 1
                    distances[rank], rows[rank] = distance, start + index
                    max_distance = distances[-1]
    return nearest_distances, nearest_rows


@jitable
def _multiply_codes(codes: np.ndarray, query: np.ndarray, products: np.ndarray) -> None:
    """Set `products` to `query` times the flattened (d, len(products)) matrix `codes`."""
    word_count = np.uint64(len(products))
    for index in range(word_count):
        products[index] = 0
    for first_axis in range(0, len(query), _DIMENSION_STEP):
        block, factors = codes[first_axis * len(products) :], query[first_axis:]
        for index in range(word_count):
            total = products[index]
            for axis in range(_DIMENSION_STEP):
                total += factors[axis] * np.float32(block[np.uint64(axis) * word_count + index])
            products[index] = total
