"""Loading and validating the training images and their objects."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from semx.boxes import Box, get_box_aspect, get_box_size
from semx.data.dataset import WHOLE_IMAGE, Annotation, Dataset, Example
from semx.data.history import compute_fingerprint
from semx.detection.scales import MAX_RATIO, MIN_SIZE
from semx.errors import DataError, DataWarning
from semx.features.dense_sift import compute_cell_map
from semx.images import crop_image, load_image
from semx.parallel.workers import Workers
from semx.training.object_sizes import check_searchable

# Cells per side of an orientation descriptor. A coarse grid shows which way an object faces.
_DESCRIPTOR_CELL_COUNT = 8
# In pixels, after the object is resized to fill the grid.
_DESCRIPTOR_CELL_SIZE = 6
# An image with less of its area outside its largest box is a crop, without background.
_MIN_BACKGROUND_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class TrainingObject:
    """One annotated object that is not marked difficult.

    Attributes
    ----------
    orientation_descriptors : (2, d) float32
        The gradient histograms of the object, and of its mirror image.
    """

    label: str
    box: Box
    view: str | None
    orientation_descriptors: np.ndarray

    @property
    def size(self) -> float:
        return get_box_size(self.box)

    @property
    def aspect(self) -> float:
        return get_box_aspect(self.box)


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """An example with its dimensions and objects.

    Attributes
    ----------
    annotations : tuple of Annotation
        Includes the difficult objects, which `objects` omits.
    pasted_object : TrainingObject, optional
        For a synthetic scene, which has no `objects`, the object that was pasted into it.
    window : box
        For a tile, its region in the example's image.
    fingerprint : bytes, optional
        A hash of the example's pixels. A synthetic image has none.
    previous_annotations : tuple of Annotation, optional
        In an update, the annotations with which the model has already learned this image.
    """

    example: Example
    width: int
    height: int
    objects: tuple[TrainingObject, ...]
    annotations: tuple[Annotation, ...]
    pasted_object: TrainingObject | None = None
    window: Box = WHOLE_IMAGE
    fingerprint: bytes | None = None
    previous_annotations: tuple[Annotation, ...] | None = None

    @classmethod
    def from_negative(cls, pixels: np.ndarray) -> Self:
        """Wrap an image array that contains no object."""
        return cls(Example(pixels), pixels.shape[1], pixels.shape[0], (), ())

    @property
    def size(self) -> float:
        """The square root of the image's area."""
        return math.sqrt(self.width * self.height)

    @property
    def is_synthetic(self) -> bool:
        return self.fingerprint is None

    @property
    def has_background(self) -> bool:
        max_object_size = max((obj.size for obj in self.objects), default=0)
        return max_object_size**2 < (1 - _MIN_BACKGROUND_FRACTION) * self.size**2

    def load_pixels(self) -> np.ndarray:
        return np.ascontiguousarray(crop_image(load_image(self.example.image), self.window)[0])


def load_training_images(
    dataset: Dataset, workers: Workers, *, check_ratios: bool = True, allow_no_objects: bool = False
) -> list[TrainingImage]:
    """Read and validate every image, so that invalid data stops training before any long step.

    A caller that tiles the images sets `check_ratios` to False, and calls `check_size_ratios`
    on the tiles.
    """
    images = list(workers.map(load_training_image, dataset.examples, "Reading images"))
    _warn_about_skipped_boxes(images)
    if not allow_no_objects:
        require_objects(images)
    check_searchable(
        ((obj.label, obj.size >= MIN_SIZE) for image in images for obj in image.objects),
        f"smaller than the minimum size of {MIN_SIZE:g} pixels (the square root of the box's area)",
        "enlarge the images, or exclude the class",
    )
    if check_ratios:
        check_size_ratios(images)
    return images


def require_objects(images: Iterable[TrainingImage]) -> None:
    if not any(image.objects for image in images):
        raise DataError("the training data contains no object to learn from")


def require_background(label: str, images: Iterable[TrainingImage]) -> None:
    """Raise `DataError` if the class `label`, which is in every image, leaves no background."""
    if not any(image.has_background for image in images):
        raise DataError(
            f"one {label!r} fills every image, so the data contains no negatives; "
            "add images without it, such as a directory named 'background'"
        )


def check_size_ratios(images: Iterable[TrainingImage]) -> None:
    """Check that the objects are not too small, relative to their images, to search for."""
    check_searchable(
        (
            (obj.label, obj.size * MAX_RATIO >= image.size)
            for image in images
            for obj in image.objects
        ),
        f"smaller than the minimum size of 1/{MAX_RATIO} of their image's size",
        "split the images into tiles, or exclude the class",
    )


def count_objects(images: Iterable[TrainingImage]) -> Counter[str]:
    return Counter(obj.label for image in images for obj in image.objects)


def get_labels(images: Iterable[TrainingImage]) -> set[str]:
    return {obj.label for image in images for obj in image.objects}


def _warn_about_skipped_boxes(images: list[TrainingImage]) -> None:
    skipped_counts = {
        image: skipped_count
        for image in images
        if (skipped_count := len(image.example.annotations) - len(image.annotations)) > 0
    }
    if skipped_counts:
        warnings.warn(
            f"skipped boxes with no area inside their image: {sum(skipped_counts.values())}, "
            f"such as in {next(iter(skipped_counts)).example.name}",
            DataWarning,
            stacklevel=2,
        )


def load_training_image(example: Example) -> TrainingImage:
    """Read one example. `load_training_images` also validates the result."""
    pixels, annotations = example.load()
    objects = tuple(
        TrainingObject(
            annotation.label,
            annotation.box,
            annotation.view,
            _compute_orientation_descriptors(crop_image(pixels, annotation.box)[0]),
        )
        for annotation in annotations
        if not annotation.difficult
    )
    height, width = pixels.shape[:2]
    fingerprint = compute_fingerprint(pixels)
    return TrainingImage(
        example, width, height, objects, tuple(annotations), fingerprint=fingerprint
    )


def _compute_orientation_descriptors(crop: np.ndarray) -> np.ndarray:
    side = _DESCRIPTOR_CELL_COUNT * _DESCRIPTOR_CELL_SIZE
    thumbnail = cv2.resize(crop, (side, side), interpolation=cv2.INTER_AREA)
    return np.stack([_compute_hog(thumbnail), _compute_hog(thumbnail[:, ::-1].copy())])


def _compute_hog(pixels: np.ndarray) -> np.ndarray:
    """Return unsigned gradient histograms, which are the same for light and dark objects."""
    signed_histograms = compute_cell_map(pixels, 1, _DESCRIPTOR_CELL_SIZE).histograms[1:-1, 1:-1]
    histograms = np.add(*np.split(signed_histograms, 2, axis=2))
    local_contrast = cv2.blur(histograms.sum(axis=2), (3, 3))[..., None]
    descriptor = np.sqrt(histograms / (local_contrast + 1)).ravel()
    return descriptor / max(float(np.linalg.norm(descriptor)), 1e-6)
