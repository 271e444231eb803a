import numpy as np
import pytest

from semx.features.quantization.lookup import WordIndex, assign_cells


@pytest.mark.parametrize(
    ("method", "min_recall"), [("exact", 1), ("ivf", 0.95), ("ivf-pq", 0.95), ("lsh", 0.9)]
)
def test_find_nearest_matches_exhaustive_search(method, min_recall):
    rng = np.random.default_rng(0)
    words = (rng.normal(size=(100, 16)).repeat(50, axis=0) + rng.normal(0, 0.4, (5000, 16))).astype(
        "f4"
    )
    queries = words[::25] + np.random.default_rng(1).normal(0, 0.1, (200, 16)).astype("f4")
    distances, word_indices = WordIndex(words, method).find_nearest(queries, 5)
    expected_distances = ((queries[:, None] - words) ** 2).sum(axis=2)
    assert (word_indices[:, 0] == expected_distances.argmin(axis=1)).mean() >= min_recall
    assert distances == pytest.approx(
        np.take_along_axis(expected_distances, word_indices, 1), abs=1e-3
    )


@pytest.mark.parametrize(("word_count", "dimension"), [(3, 5), (450, 8), (3000, 20)])
def test_find_nearest_stored_cells_matches_exhaustive_search(word_count, dimension):
    rng = np.random.default_rng(word_count)
    centers = rng.normal(size=(30, dimension))[rng.integers(30, size=word_count + 100)]
    queries, words = np.split((centers + rng.normal(0, 0.3, centers.shape)).astype("f4"), [100])
    # Doubling leaves every other cell empty, as holding out images can.
    index = WordIndex(words, "ivf", 2 * assign_cells(words, seed=0))
    distances, word_indices = index.find_nearest(queries, 5)
    all_distances = np.square(queries[:, None] - words).sum(axis=2)
    expected = np.sort(all_distances)[:, :5]
    assert (word_indices[:, word_count:] == -1).all()
    true_distances = np.take_along_axis(all_distances, word_indices[:, :word_count], 1)
    assert distances[:, :word_count] == pytest.approx(true_distances, rel=0.04, abs=0.08)
    assert np.isclose(true_distances, expected, atol=0.08).mean() > 0.98
