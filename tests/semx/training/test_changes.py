import numpy as np
import pytest
from small_models import make_training_images

import semx
from semx.training.changes import DatasetChanges, record_history

LABELS = ("cat", "dog")
CAT, DOG = ("cat", (0, 0, 20, 20)), ("dog", (30, 30, 60, 50))


def make_example(intensity, *objects):
    pixels = np.full((64, 64), intensity, np.uint8)
    return semx.Example(pixels, [semx.Annotation(*obj) for obj in objects])


def find_changes(previous_examples, examples):
    history = record_history(make_training_images(previous_examples), LABELS)
    return DatasetChanges.from_images(make_training_images(examples), history, LABELS)


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([DOG, CAT], "0 new, 0 corrected, 1 unchanged"),
        ([CAT, ("dog", (30.5, 29.2, 61, 50))], "0 new, 0 corrected, 1 unchanged"),
        ([CAT, ("dog", (30, 30, 63, 50))], "0 new, 1 corrected, 0 unchanged"),
        ([CAT, ("cat", DOG[1])], "0 new, 1 corrected, 0 unchanged"),
        ([CAT, CAT], "0 new, 1 corrected, 0 unchanged"),
        ([CAT], "0 new, 1 corrected, 0 unchanged"),
    ],
)
def test_from_images_known_image_compares_labels_and_boxes(objects, expected):
    changes = find_changes([make_example(0, CAT, DOG)], [make_example(0, *objects)])
    assert changes.describe() == expected
    assert len(changes.retained_images) + len(changes.changed_images) == 1


def test_from_images_random_edits_match_edit_counts():
    rng = np.random.default_rng(0)
    for _ in range(10):
        # Intensities repeat, so one image may occur several times.
        previous = [make_example(rng.integers(3), CAT) for _ in range(5)]
        kept_count, corrected_count = rng.integers(1, 3), rng.integers(4)
        examples = [*previous[:kept_count], make_example(9, DOG)]
        examples += [
            semx.Example(example.image, [semx.Annotation(*DOG)])
            for example in previous[kept_count:][:corrected_count]
        ]
        changes = find_changes(previous, [examples[row] for row in rng.permutation(len(examples))])
        assert changes.describe() == f"1 new, {corrected_count} corrected, {kept_count} unchanged"
        assert len(changes.retained_images) == 5 - corrected_count
        assert changes.is_complete == (kept_count + corrected_count == 5)


def test_from_images_only_new_classes_keeps_boxes_that_are_not_replaced():
    changes = find_changes([make_example(0, CAT, DOG)], [make_example(0, ("wolf", DOG[1]))])
    (image,) = changes.changed_images
    assert [(obj.label, obj.box) for obj in image.objects] == [("wolf", DOG[1]), CAT]
    assert [(a.label, a.box) for a in image.previous_annotations] == [CAT, DOG]
