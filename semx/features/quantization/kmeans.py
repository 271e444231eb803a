"""k-means, for vocabularies and for partitioning a nearest-neighbor search."""

import faiss
import numpy as np
from scipy.sparse import csc_array


def fit_kmeans(
    vectors: np.ndarray,
    cluster_count: int,
    seed: int,
    *,
    iteration_count: int = 6,
    max_samples_per_cluster: int = 40,
) -> np.ndarray:
    """Return the centroids of (n, d) float32 `vectors`. The defaults favor speed over accuracy."""
    kmeans = faiss.Kmeans(
        vectors.shape[1],
        cluster_count,
        niter=iteration_count,
        seed=seed,
        min_points_per_centroid=1,
        max_points_per_centroid=max_samples_per_cluster,
    )
    kmeans.train(vectors)
    return np.asarray(kmeans.centroids)


def compute_cluster_means(
    vectors: np.ndarray, cluster_indices: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the weighted mean of each cluster's float32 `vectors`. No cluster may be empty."""
    total_weights = np.bincount(cluster_indices, weights).astype(np.float32)
    averaging_matrix = csc_array(
        (weights / total_weights[cluster_indices], cluster_indices, np.arange(len(vectors) + 1)),
        shape=(len(total_weights), len(vectors)),
    )
    return averaging_matrix @ vectors
