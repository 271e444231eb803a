"""Recall and CPU time of each nearest-neighbor index on a `paper` model's largest codebook."""

import argparse
import math
import typing
from pathlib import Path

import numpy as np
from markdown_table import print_header, print_row
from threadpoolctl import threadpool_limits
from timing import time_call

import semx
from semx.features.quantization.lookup import LookupMethod, WordIndex
from semx.images import list_files, read_image, resize_image
from semx.presets.paper.word_counts import NEIGHBOR_COUNT, WordCounts, make_word_vectors

IMAGE_COUNT = 20
QUERY_COUNT = 2000


def sample_queries(evidence: WordCounts, image_directory: Path) -> np.ndarray:
    """Return a random sample of lookup vectors from the first images in `image_directory`."""
    vectors, scale = [], evidence.features.object_scales[len(evidence.codebooks) - 1]
    for path in list_files(image_directory)[:IMAGE_COUNT]:
        image = read_image(path)
        image = resize_image(image, scale / math.sqrt(image.shape[0] * image.shape[1]))[0]
        features = evidence.features.extract(image)
        vectors.append(make_word_vectors(features.descriptors, features.sizes, evidence.projection))
    return np.random.default_rng(0).permutation(np.concatenate(vectors))[:QUERY_COUNT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_path", type=Path)
    parser.add_argument("image_directory", type=Path, help="images outside the training set")
    arguments = parser.parse_args()
    evidence = semx.Detector.load(arguments.model_path).model.evidence
    if not isinstance(evidence, WordCounts):
        parser.error(f"{arguments.model_path} must be a model of the paper preset")
    words, cell_indices = evidence.codebooks[-1].decode_words(), evidence.codebooks[-1].cell_indices
    queries = sample_queries(evidence, arguments.image_directory)
    print(f"{len(words)} words, {len(queries)} descriptors, {NEIGHBOR_COUNT} neighbors, one thread")
    _, exact_neighbors = WordIndex(words, "exact").find_nearest(queries, NEIGHBOR_COUNT)
    print_header(
        "Index", "Build, s", "µs per descriptor", "Recall, nearest", f"Recall, all {NEIGHBOR_COUNT}"
    )
    with threadpool_limits(1):
        for method in typing.get_args(LookupMethod):
            index, build_seconds = time_call(WordIndex, words, method, cell_indices)
            index.find_nearest(queries[:1], NEIGHBOR_COUNT)  # Loads the compiled kernel.
            (_, neighbors), search_seconds = time_call(index.find_nearest, queries, NEIGHBOR_COUNT)
            is_retrieved = (neighbors[:, :, None] == exact_neighbors[:, None]).any(axis=1)
            print_row(
                method,
                f"{build_seconds:.1f}",
                f"{1e6 * search_seconds / len(queries):.0f}",
                f"{is_retrieved[:, 0].mean():.2f}",
                f"{is_retrieved.mean():.2f}",
            )


if __name__ == "__main__":
    main()
