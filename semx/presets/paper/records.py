"""The stored records of the ``paper`` preset, and their validation."""

import numpy as np

from semx.features.dog_sift import DESCRIPTOR_SIZE, DogSift
from semx.presets.paper.codebook import Codebook
from semx.presets.paper.word_counts import WordCounts
from semx.storage.checks import check_condition, check_range, check_shapes
from semx.storage.records import Record

# A word is a descriptor followed by two copies of its log size.
_WORD_SIZE = DESCRIPTOR_SIZE + 2
# float32 sums may slightly exceed 1.
_PROBABILITY_RANGE = (0, 1.001)


def _check_codebook(codebook: Codebook) -> None:
    dimensions = check_shapes(
        codebook,
        words=("float16" if codebook.offsets is None else "int8", "words", "dimension"),
        probabilities=("float32", "words", "parts"),
        variances=("float16", "words"),
        counts=("float32", "words"),
        priors=("float32", "parts"),
    )
    check_condition(dimensions["words"], "at least one word")
    for name in ("variances", "counts", "class_size"):
        check_range(name, getattr(codebook, name), (0, np.inf))
    check_range("probabilities", codebook.probabilities.data, _PROBABILITY_RANGE)
    check_range("priors", codebook.priors, _PROBABILITY_RANGE)
    check_range("features_per_object", codebook.features_per_object or 1, (1, np.inf))
    if codebook.offsets is not None:
        check_shapes(codebook, offsets=("int8", codebook.probabilities.nnz, 2))
    if codebook.cell_indices is not None:
        check_shapes(codebook, cell_indices=("int32", dimensions["words"]))
        check_range("cell_indices", codebook.cell_indices, (0, dimensions["words"]))


def _check_word_counts(word_counts: WordCounts) -> None:
    check_shapes(word_counts, part_offsets=("int64", "views + 1"))
    check_condition(
        0 < len(word_counts.codebooks) <= len(word_counts.features.object_scales),
        "at least one codebook, and at most one per object scale",
    )
    column_counts = {len(codebook.priors) for codebook in word_counts.codebooks}
    check_condition(
        word_counts.part_offsets[0] == 0 and column_counts == {word_counts.part_offsets[-1]},
        "one codebook column per part",
    )
    dimension, has_projection = _WORD_SIZE, word_counts.projection is not None
    if has_projection:
        dimension = check_shapes(word_counts, projection=("float32", _WORD_SIZE + 1, "d"))["d"]
    check_condition(dimension and dimension % 2 == 0, "a positive, even word dimension")
    for codebook in word_counts.codebooks:
        check_condition(codebook.words.shape[1] == dimension, f"words of dimension {dimension}")
        check_condition(
            (codebook.offsets is not None) == has_projection,
            "word offsets if and only if there is a projection",
        )


RECORDS = {
    "dog-sift": Record(
        "semx.features.dog_sift:DogSift", DogSift.check_storable, optional_fields=("layer_count",)
    ),
    "word-counts": Record(
        "semx.presets.paper.word_counts:WordCounts",
        _check_word_counts,
        stored_keys={"part_offsets": "first_parts"},
        optional_fields=("projection",),
    ),
    "codebook": Record(
        "semx.presets.paper.codebook:Codebook",
        _check_codebook,
        optional_fields=("offsets", "cell_indices", "features_per_object"),
    ),
}
