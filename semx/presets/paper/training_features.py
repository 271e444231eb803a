"""The features of the training objects and of the background, at each object scale."""

import functools
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from semx.boxes import contains_points, get_box_size, pad_box
from semx.errors import DataError, DataWarning
from semx.features.base import Features
from semx.features.dog_sift import DogSift
from semx.images import crop_image, resize_image
from semx.training.images import TrainingImage, TrainingObject
from semx.training.training_set import TrainingSet
from semx.training.views import ViewMember

# The width of the context part, which is the band around a box, in object sizes.
_CONTEXT_MARGIN = 0.25
# An image enlarged by a higher factor is too blurred to resemble an object of that scale.
_MAX_SCALE_FACTOR = 3.0
# The side of the background window after resizing, in pixels. It bounds the extraction time.
_BACKGROUND_WINDOW_SIZE = 400
# Per image and scale, so that background does not dominate the codebook.
_MAX_BACKGROUND_FEATURES = 1500


@dataclass(frozen=True, eq=False)
class TrainingFeatures:
    """The features of a training set. Each list has one feature set for each object scale.

    Attributes
    ----------
    objects : dict
        The features of each object. Positions inside the box range from -0.5 to 0.5.
    backgrounds : dict
        The background features of each image.
    """

    extractor: DogSift
    objects: dict[TrainingObject, list[Features]]
    backgrounds: dict[TrainingImage, list[Features]]

    @classmethod
    def from_training_set(cls, training_set: TrainingSet, extractor: DogSift) -> Self:
        extract_features = functools.partial(
            _extract_image_features, extractor, training_set.median_object_size, training_set.seed
        )
        results = training_set.workers.distribute(
            extract_features, training_set.images, "Extracting features"
        )
        objects: dict[TrainingObject, list[Features]] = {}
        backgrounds = {}
        for image, (object_features, background) in zip(training_set.images, results, strict=True):
            objects.update(zip(image.objects, object_features, strict=True))
            backgrounds[image] = background
        _check_interest_points(objects)
        return cls(extractor, objects, backgrounds)

    def get_member_features(self, member: ViewMember, scale_index: int) -> Features:
        features = self.objects[member.training_object][scale_index]
        return self.extractor.mirrored(features) if member.is_mirrored else features


def is_inside_box(positions: np.ndarray) -> np.ndarray:
    """Return a mask of the (n, 2) `positions`, in box coordinates, that are not context."""
    return np.abs(positions).max(axis=1, initial=0) <= 0.5


def _extract_image_features(
    extractor: DogSift, median_object_size: float, seed: int, image: TrainingImage
) -> tuple[list[list[Features]], list[Features]]:
    """Return the features of each object and of the background, at each object scale."""
    pixels, rng, scales = image.load_pixels(), np.random.default_rng(seed), extractor.object_scales
    object_size = np.median(
        [obj.size for obj in image.objects] or [min(median_object_size, image.size)]
    )
    object_features = [
        [_extract_object_features(extractor, pixels, obj, scale) for scale in scales]
        for obj in image.objects
    ]
    background_features = [
        _extract_background_features(extractor, pixels, image, scale / object_size, rng)
        for scale in scales
    ]
    return object_features, background_features


def _extract_object_features(
    extractor: DogSift, pixels: np.ndarray, obj: TrainingObject, scale: float
) -> Features:
    """Return the features in and around an object resized to `scale`, in box coordinates."""
    scale_factor = scale / obj.size
    if scale_factor > _MAX_SCALE_FACTOR and scale > extractor.object_scales[0]:
        return extractor.nothing()
    crop, origin = crop_image(pixels, pad_box(obj.box, _CONTEXT_MARGIN * obj.size))
    crop, axis_factors = resize_image(crop, scale_factor)
    features, corners = extractor.extract(crop), np.reshape(obj.box, (2, 2))
    offsets = features.positions / axis_factors + origin - corners.mean(axis=0)
    positions = offsets / (corners[1] - corners[0])
    return Features(positions.astype(np.float32), features.sizes, features.descriptors)


def _extract_background_features(
    extractor: DogSift,
    pixels: np.ndarray,
    image: TrainingImage,
    scale_factor: float,
    rng: np.random.Generator,
) -> Features:
    """Return a sample of the features outside every box and its context, from a random window."""
    excluded_boxes = [
        pad_box(annotation.box, _CONTEXT_MARGIN * get_box_size(annotation.box))
        for annotation in image.annotations
    ]
    image_size = np.array([image.width, image.height])
    window_size = np.minimum(_BACKGROUND_WINDOW_SIZE / scale_factor, image_size)
    corner = rng.uniform(0, image_size - window_size)
    window = (*corner, *(corner + window_size))
    if scale_factor > _MAX_SCALE_FACTOR or any(
        contains_points(box, np.reshape(window, (2, 2))).all() for box in excluded_boxes
    ):
        return extractor.nothing()
    crop, origin = crop_image(pixels, window)
    crop, axis_factors = resize_image(crop, scale_factor)
    features = extractor.extract(crop)
    is_background = np.ones(len(features), bool)
    for box in excluded_boxes:
        is_background &= ~contains_points(box, features.positions / axis_factors + origin)
    return features[rng.permutation(np.flatnonzero(is_background))[:_MAX_BACKGROUND_FEATURES]]


def _check_interest_points(object_features: dict[TrainingObject, list[Features]]) -> None:
    """Warn of each class without features. Raise `DataError` if no class has any."""
    labels_with_features = {
        obj.label
        for obj, features_by_scale in object_features.items()
        if any(is_inside_box(features.positions).any() for features in features_by_scale)
    }
    for label in sorted({obj.label for obj in object_features} - labels_with_features):
        message = (
            f"the objects of class {label!r} are blank: no interest point lies in any of their "
            "boxes, so it cannot be detected; use the sift preset, or exclude the class"
        )
        if not labels_with_features:
            raise DataError(message)
        warnings.warn(message, DataWarning, stacklevel=1)
