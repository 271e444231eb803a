"""Image-level labels and cross-validation folds for the weakly supervised baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from semx.boxes import Box
from semx.images import crop_image
from semx.training.augmentation.negatives import add_synthetic_negatives
from semx.training.images import TrainingImage, require_background

FOLD_COUNT = 5
# The values of `WeakLabelSet.targets`.
ABSENT = 0
PRESENT = 1
UNKNOWN = -1


@dataclass(frozen=True, eq=False)
class ImageSample:
    """A training image, of which the regions in `masked_boxes` must not be used."""

    image: TrainingImage
    masked_boxes: tuple[Box, ...] = ()

    def mask_boxes(self) -> np.ndarray:
        """Return the pixels, with each masked box filled with its mean color."""
        pixels = self.image.load_pixels().copy()
        for box in self.masked_boxes:
            region = crop_image(pixels, box)[0]
            region[:] = region.mean(axis=(0, 1))
        return pixels


@dataclass(frozen=True, eq=False)
class WeakLabelSet:
    """Image samples with their classes and their cross-validation folds.

    Attributes
    ----------
    targets : (samples, classes) int8
        `PRESENT`, `ABSENT`, or `UNKNOWN` if all objects of the class are difficult.
    folds : (samples,) int64
    """

    labels: tuple[str, ...]
    samples: Sequence[ImageSample]
    targets: np.ndarray
    folds: np.ndarray

    @classmethod
    def from_images(cls, real_images: Sequence[TrainingImage], seed: int) -> Self:
        """Label the images, and add negatives for a class that is in all of them.

        Those are the images with the class's boxes masked. A large object leaves little of its
        image, so synthetic negatives are added too.
        """
        images = add_synthetic_negatives(real_images, seed)
        labels = tuple(sorted({obj.label for image in real_images for obj in image.objects}))
        targets = np.array(
            [[_get_target(image, label) for label in labels] for image in images], np.int8
        )
        # Stratified: images with equal targets are assigned to the folds in round-robin order.
        order = np.lexsort([np.random.default_rng(seed).random(len(images)), *targets.T])
        folds = np.argsort(order) % FOLD_COUNT
        samples, image_indices = list(map(ImageSample, images)), list(range(len(images)))
        masked_class_indices = []
        for class_index in np.flatnonzero((targets[: len(real_images)] != ABSENT).all(axis=0)):
            label = labels[class_index]
            require_background(label, real_images)
            for image_index, image in enumerate(real_images):
                if image.has_background:
                    boxes = tuple(
                        annotation.box
                        for annotation in image.annotations
                        if annotation.label == label
                    )
                    samples.append(ImageSample(image, boxes))
                    image_indices.append(image_index)
                    masked_class_indices.append(class_index)
        targets = targets[image_indices]
        for row, class_index in enumerate(masked_class_indices, len(images)):
            targets[row] = UNKNOWN
            targets[row, class_index] = ABSENT
        return cls(labels, samples, targets, folds[image_indices])


def _get_target(image: TrainingImage, label: str) -> int:
    if any(obj.label == label for obj in image.objects):
        return PRESENT
    return UNKNOWN if any(annotation.label == label for annotation in image.annotations) else ABSENT
