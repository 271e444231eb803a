"""Selecting the training images to hold out for calibration."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from semx.training.images import TrainingImage, count_objects

# Each fold costs another fit, and leaves three quarters of the images to fit on.
FOLD_COUNT = 4
# A held-out image is searched for its top-ranked classes only, which bounds the time.
HELD_OUT_CLASS_COUNT = 10
# Per fold, for positives and for negatives. Calibration has few parameters, and needs no more.
_MAX_FOLD_IMAGES = 100
# A fold contains at most this fraction of a class's objects, so that the class can still be fitted.
_MAX_HELD_OUT_FRACTION = 2 / 3


def make_held_out_folds(
    images: Sequence[TrainingImage], object_count: int, seed: int
) -> list[list[TrainingImage]]:
    """Return up to `FOLD_COUNT` disjoint folds: as many as contain `object_count` objects."""
    class_sizes = count_objects(images)
    shuffled_images = [images[row] for row in np.random.default_rng(seed).permutation(len(images))]
    positives = [image for image in shuffled_images if image.objects]
    negatives = [image for image in shuffled_images if not image.objects]
    folds: list[list[TrainingImage]] = []
    for fold_index in range(FOLD_COUNT):
        if sum(len(image.objects) for fold in folds for image in fold) >= object_count:
            break
        fold, class_counts = [], Counter[str]()
        for image in positives[fold_index::FOLD_COUNT][:_MAX_FOLD_IMAGES]:
            updated_counts = class_counts + Counter(obj.label for obj in image.objects)
            if all(
                class_count <= _MAX_HELD_OUT_FRACTION * class_sizes[label]
                for label, class_count in updated_counts.items()
            ):
                fold.append(image)
                class_counts = updated_counts
        if fold:
            # The first negative is never held out: it may be the only source of background.
            folds.append(fold + negatives[1:][fold_index::FOLD_COUNT][:_MAX_FOLD_IMAGES])
    return folds
