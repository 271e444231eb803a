"""Selecting the positive and negative training windows over a whole training set."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from semx.boxes import Box, compute_iou, get_box_aspect
from semx.presets.grid.response_maps import PART_COUNT
from semx.presets.sift.fisher_vectors import FisherVocabulary
from semx.presets.sift.float16 import to_float16, to_float32
from semx.presets.sift.ridge import NEGATIVE
from semx.presets.sift.templates import MIRRORED_PARTS, get_window_aspect
from semx.presets.sift.windows import (
    MAX_NEGATIVE_IOU,
    NEGATIVES_PER_REGION,
    REGION_SIZE_RATIO,
    NegativeRegion,
    WindowRequest,
    extract_windows,
)
from semx.training.images import TrainingImage, TrainingObject
from semx.training.training_set import TrainingSet
from semx.training.views import ViewGroup

# The target number of negative windows. The dual solution's memory is quadratic in it.
_NEGATIVE_COUNT = 1500
# Each image can supply at least this many regions, since they differ in position and size.
_MIN_REGIONS_PER_IMAGE = 12


class TrainingWindows(NamedTuple):
    """The (n, 9, token size) float16 `tokens` of n windows, with each one's view and image."""

    tokens: np.ndarray
    view_indices: np.ndarray
    images: list[TrainingImage]


def sample_training_windows(
    vocabulary: FisherVocabulary, views: Sequence[ViewGroup], training_set: TrainingSet
) -> TrainingWindows:
    """Extract a window for each member of `views`, and negatives with view index `NEGATIVE`."""
    memberships = defaultdict[TrainingObject, list[tuple[int, bool]]](list)
    for view_index, view in enumerate(views):
        for member in view.members:
            memberships[member.training_object].append((view_index, member.is_mirrored))
    regions_by_image = _sample_negative_regions(training_set, views)
    requests, labels_by_request = [], []
    for image_index, image in enumerate(training_set.images):
        object_boxes = [(obj, obj.box) for obj in image.objects]
        if image.pasted_object:
            object_boxes.append((image.pasted_object, image.annotations[0].box))
        positives, labels = [], []
        for obj, box in object_boxes:
            for view_index, is_mirrored in memberships[obj]:
                positives.append((box, get_window_aspect(views[view_index].aspect)))
                labels.append((view_index, is_mirrored))
        for box in _find_deleted_boxes(image):
            positives.append((box, get_window_aspect(get_box_aspect(box))))
            labels.append((NEGATIVE, False))
        if positives or image in regions_by_image:
            regions = regions_by_image.get(image, [])
            requests.append(
                WindowRequest(image, positives, regions, training_set.seed + image_index)
            )
            labels_by_request.append(labels)

    max_window_count = sum(request.max_window_count for request in requests)
    tokens = np.empty((max_window_count, PART_COUNT, vocabulary.token_size), np.float16)
    view_indices, images = list[int](), list[TrainingImage]()
    results = training_set.workers.distribute(
        functools.partial(extract_windows, vocabulary), requests, "Extracting features"
    )
    for request, labels, windows in zip(requests, labels_by_request, results, strict=True):
        for index, window in enumerate(windows):
            row = len(view_indices)
            if index < len(labels):
                view_index, is_mirrored = labels[index]
            else:
                view_index, is_mirrored = NEGATIVE, training_set.mirror and row % 2 == 1
            if is_mirrored:
                window = to_float16(vocabulary.mirror_tokens(to_float32(window[MIRRORED_PARTS])))
            tokens[row] = window
            view_indices.append(view_index)
            images.append(request.image)
    return TrainingWindows(tokens[: len(view_indices)], np.array(view_indices), images)


def _find_deleted_boxes(image: TrainingImage) -> list[Box]:
    """Return the boxes that the model learned as objects, and that a correction made background."""
    boxes = [annotation.box for annotation in image.annotations]
    return [
        annotation.box
        for annotation in image.previous_annotations or ()
        if not annotation.difficult
        and compute_iou(annotation.box, boxes).max(initial=0) < MAX_NEGATIVE_IOU
    ]


def _list_object_shapes(
    training_set: TrainingSet, views: Sequence[ViewGroup]
) -> list[tuple[float, list[float]]]:
    """Return each view's aspect ratio and object sizes: of `views`, or else of the base model."""
    shapes = [
        (view.aspect, [member.training_object.size for member in view.members])
        for view in views
        if view.members
    ]
    if shapes or (model := training_set.base_model) is None:
        return shapes
    return [
        (view.aspect, [model.priors[class_index].median_size])
        for view, class_index in zip(model.views, model.view_class_indices, strict=True)
    ]


def _sample_negative_regions(
    training_set: TrainingSet, views: Sequence[ViewGroup]
) -> dict[TrainingImage, list[NegativeRegion]]:
    """Distribute regions over the images, each with the size and aspect of a random object."""
    rng = np.random.default_rng(training_set.seed)
    images = [image for image in training_set.images if image.has_background]
    # An image border affects the tokens, so negatives must be cropped as often as objects are.
    crop_fraction = np.mean(
        [not image.has_background for image in training_set.images if image.objects] or 0
    )
    target_region_count = _NEGATIVE_COUNT // (2 if crop_fraction > 0.5 else NEGATIVES_PER_REGION)
    if training_set.retained_images and not training_set.labels:
        # An update samples its images as sparsely as training on all images would.
        image_fraction = len(training_set.images) / len(training_set.all_images)
        target_region_count = max(
            round(target_region_count * image_fraction),
            min(target_region_count, _MIN_REGIONS_PER_IMAGE * len(images)),
        )
    shapes = _list_object_shapes(training_set, views)
    median_size = np.median([size for _, sizes in shapes for size in sizes])
    region_capacity = sum(
        max(_MIN_REGIONS_PER_IMAGE, int((image.size / median_size / REGION_SIZE_RATIO) ** 2))
        for image in images
    )
    region_count = min(target_region_count, region_capacity * (1 + int(4 * crop_fraction)))
    # Pasted scenes and other images differ greatly in number, but each group supplies half.
    is_pasted = np.array([image.pasted_object is not None for image in images], bool)
    groups = [
        rng.permutation(np.flatnonzero(mask)) for mask in (is_pasted, ~is_pasted) if mask.any()
    ]
    regions_by_image: dict[TrainingImage, list[NegativeRegion]] = {}
    for rows in groups:
        for row in np.resize(rows, region_count // len(groups)):
            aspect, sizes = shapes[rng.integers(len(shapes))]
            size = sizes[rng.integers(len(sizes))]
            is_crop = not is_pasted[row] and bool(rng.random() < crop_fraction)
            regions = regions_by_image.setdefault(images[row], [])
            regions.append(NegativeRegion(size, aspect, is_crop))
    return regions_by_image
