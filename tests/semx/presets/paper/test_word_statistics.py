import numpy as np
import pytest

from semx.features.quantization.lookup import WordIndex
from semx.presets.paper.codebook import OFFSET_UNIT
from semx.presets.paper.word_statistics import (
    BACKGROUND,
    ClusteredDescriptors,
    LabeledDescriptors,
    extend_codebook,
)


def make_descriptors(word_indices, columns, column_class_indices=(0, 0), x_offsets=0):
    """Return one-hot descriptors, each from its own image."""
    offsets = np.zeros((len(columns), 2), np.float32)
    offsets[:, 0] = np.multiply(x_offsets, OFFSET_UNIT)
    return LabeledDescriptors(
        np.eye(4, dtype=np.float32)[word_indices],
        np.array(columns),
        offsets,
        np.arange(len(columns)),
        np.array(column_class_indices),
        features_per_object=3.0,
    )


def build_codebook(descriptors, held_out_images=()):
    image_mask = ~np.isin(descriptors.image_indices, held_out_images)
    return ClusteredDescriptors.from_descriptors(descriptors, 0.5, 0).build_codebook(image_mask)


def assert_codebooks_equal(actual, expected):
    assert actual.words.tolist() == expected.words.tolist()
    assert actual.offsets.tolist() == expected.offsets.tolist()
    assert actual.probabilities.toarray() == pytest.approx(expected.probabilities.toarray())
    assert actual.priors == pytest.approx(expected.priors)


def test_build_codebook_returns_smoothed_part_frequencies_and_mean_offsets():
    columns = [0, 0, 1, 1, BACKGROUND, BACKGROUND]
    codebook = build_codebook(
        make_descriptors([0, 0, 0, 1, 0, 2], columns, x_offsets=[2, 10, -5, 7, 99, 99])
    )
    # Each denominator is the word's number of descriptors plus the prior count of 2.
    expected = [[2 / 6, 1 / 6], [0, 1 / 3], [0, 0]]
    assert codebook.probabilities.toarray() == pytest.approx(np.array(expected))
    assert codebook.priors == pytest.approx([2 / 6, 2 / 6])
    assert codebook.offsets.tolist() == [[6, 0], [-5, 0], [7, 0]]
    assert codebook.decode_words() == pytest.approx(np.eye(4)[:3])


def test_build_codebook_rare_class_probability_is_boosted_but_below_one():
    indices = [0] * 3 + [1] * 900
    codebook = build_codebook(make_descriptors(indices, indices, [0, 1]))
    assert 3 / 5 < codebook.probabilities[:, 0].max() < 1


def test_build_codebook_held_out_images_match_training_without_them():
    descriptors = make_descriptors([0, 1, 0, 2, 0], [0, 1, 0, 1, 1], x_offsets=[2, 3, 8, 5, 6])
    expected = build_codebook(make_descriptors([0, 2, 0], [0, 1, 1], x_offsets=[2, 5, 6]))
    assert_codebooks_equal(build_codebook(descriptors, held_out_images=[1, 2]), expected)


@pytest.mark.parametrize("new_words", [[0, 3, 3], [0, 1, 1]])
def test_extend_codebook_matches_building_from_all_descriptors(new_words):
    base_codebook = build_codebook(make_descriptors([0, 0, 1], [0, 1, 1], x_offsets=[1, 2, 3]))
    index = WordIndex(base_codebook.decode_words(), "exact")
    new_descriptors = make_descriptors(new_words, [0, 0, 1], x_offsets=[4, 5, 6])
    all_descriptors = make_descriptors(
        [0, 0, 1, *new_words], [0, 1, 1, 2, 2, 3], [0, 0, 1, 1], x_offsets=range(1, 7)
    )
    actual = extend_codebook(base_codebook, index, new_descriptors, 0.5, 0)
    assert_codebooks_equal(actual, build_codebook(all_descriptors))
