"""Extracting the part tokens of positive and negative training windows from one image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from semx.boxes import (
    Box,
    compute_iou,
    get_box_aspect,
    get_box_center,
    get_box_extent,
    get_box_size,
    get_unit_extent,
    make_box_from_corners,
    pad_box,
)
from semx.features.dense_sift import DESCRIPTOR_SIZE, compute_cell_map
from semx.images import crop_image
from semx.presets.grid.response_maps import PART_COUNT
from semx.presets.sift.fisher_vectors import (
    CELL_SIZE,
    FisherVocabulary,
    TokenPyramid,
    count_usable_scales,
    get_scale_factors,
)
from semx.presets.sift.float16 import to_float16
from semx.presets.sift.templates import get_window_aspect
from semx.training.images import TrainingImage

# In detection, a level's size exceeds the size of its boxes by this factor on average.
_LEVEL_SIZE_FACTOR = 2 ** (1 / 8)
# A part's pooling window extends this far outside the box, in object sizes.
_CONTEXT_MARGIN = 0.3
# Negatives are sampled in regions this many times their size, which share one token grid.
REGION_SIZE_RATIO = 2.0
# More negatives in one region would be nearly identical.
NEGATIVES_PER_REGION = 5
# Random boxes drawn for each negative, since some overlap an object or each other.
_ATTEMPTS_PER_NEGATIVE = 8
# A box with a higher IoU with an object is nearly a true positive, and is not a negative.
MAX_NEGATIVE_IOU = 0.4
# A negative with a higher IoU with a previous one is redundant.
_DUPLICATE_IOU = 0.6
# The probability that a region is centered on an object, and supplies hard negatives.
_HARD_NEGATIVE_PROBABILITY = 0.5
# Smaller than `REGION_SIZE_RATIO`, so that hard negatives stay on their object.
_HARD_NEGATIVE_REGION_RATIO = 1.5
# The range of the absolute log size error of a hard negative. It starts at an IoU of 0.4.
_HARD_NEGATIVE_LOG_SIZE_RANGE = (0.46, 0.7)
# The range of a random negative's log size relative to an object's. Small boxes are more numerous.
_NEGATIVE_LOG_SIZE_RANGE = (-0.7, 0.3)
# Every object contributes equally to the vocabulary, whatever its size.
_DESCRIPTORS_PER_OBJECT = 400


class NegativeRegion(NamedTuple):
    """A request for negatives like an object of `size` and `aspect`.

    If `is_crop`, the region yields one negative, which is cropped as tightly as an object.
    """

    size: float
    aspect: float
    is_crop: bool


@dataclass(frozen=True)
class WindowRequest:
    """The windows to extract from one image. Each of `positives` is (box, window aspect)."""

    image: TrainingImage
    positives: Sequence[tuple[Box, float]]
    negative_regions: Sequence[NegativeRegion]
    seed: int

    @property
    def max_window_count(self) -> int:
        return len(self.positives) + sum(
            1 if region.is_crop else NEGATIVES_PER_REGION for region in self.negative_regions
        )


def sample_descriptors(
    scale_count: int, task: tuple[TrainingImage, Sequence[Box]]
) -> list[np.ndarray]:
    """Return a sample of the descriptors in each box. `task` is (image, boxes)."""
    image, boxes = task
    pixels = image.load_pixels()
    return [_sample_box_descriptors(pixels, box, scale_count) for box in boxes]


def _sample_box_descriptors(pixels: np.ndarray, box: Box, scale_count: int) -> np.ndarray:
    size = get_box_size(box)
    crop = crop_image(pixels, pad_box(box, _CONTEXT_MARGIN * size))[0]
    descriptors_by_scale = [
        compute_cell_map(crop, scale_factor, CELL_SIZE).compute_descriptors()
        for scale_factor in get_scale_factors(size, min(scale_count, count_usable_scales(size)))
    ]
    descriptors = np.concatenate(
        [np.empty((0, DESCRIPTOR_SIZE), np.float32), *descriptors_by_scale]
    )
    rows = np.random.default_rng(0).permutation(len(descriptors))[:_DESCRIPTORS_PER_OBJECT]
    return descriptors[rows]


def extract_windows(vocabulary: FisherVocabulary, request: WindowRequest) -> np.ndarray:
    """Return (windows, 9, token size) float16 tokens: the positives, and then the negatives."""
    image = request.image
    pixels, rng = image.load_pixels(), np.random.default_rng(request.seed)
    windows = [np.empty((0, PART_COUNT, vocabulary.token_size), np.float16)]
    for box, window_aspect in request.positives:
        size = get_box_size(box)
        region = pad_box(box, _CONTEXT_MARGIN * size * max(window_aspect, 1 / window_aspect) ** 0.5)
        windows.append(
            _extract_part_tokens(vocabulary, pixels, region, np.array([box]), window_aspect, size)
        )
    for size, aspect, is_crop in request.negative_regions:
        if image.annotations and not is_crop and rng.random() < _HARD_NEGATIVE_PROBABILITY:
            object_box = image.annotations[rng.integers(len(image.annotations))].box
            size = get_box_size(object_box)
            region, boxes = _sample_hard_negatives(image, object_box, rng)
        else:
            box_extent = (
                size * np.exp(rng.uniform(*_NEGATIVE_LOG_SIZE_RANGE)) * get_unit_extent(aspect)
            )
            region, boxes = _sample_negatives(image, box_extent, None, rng)
        if not len(boxes):
            continue
        source_pixels, window_aspect = pixels, get_window_aspect(get_box_aspect(boxes[0]))
        if is_crop:
            source_pixels = crop_image(pixels, boxes[0])[0]
            region = (0, 0, source_pixels.shape[1], source_pixels.shape[0])
            boxes = np.array([region], float)
        windows.append(
            _extract_part_tokens(vocabulary, source_pixels, region, boxes, window_aspect, size)
        )
    return np.concatenate(windows)


def _sample_hard_negatives(
    image: TrainingImage, object_box: Box, rng: np.random.Generator
) -> tuple[Box, np.ndarray]:
    """Sample boxes on an object that are too large or too small, so that templates learn size."""
    scale_factor = np.exp(rng.choice([-1, 1]) * rng.uniform(*_HARD_NEGATIVE_LOG_SIZE_RANGE))
    box_extent = get_box_extent(object_box) * scale_factor
    return _sample_negatives(image, box_extent, get_box_center(object_box), rng)


def _sample_negatives(
    image: TrainingImage,
    box_extent: np.ndarray,
    center: np.ndarray | None,
    rng: np.random.Generator,
) -> tuple[Box, np.ndarray]:
    """Return a region at `center` or at random, and (n, 4) boxes in it that match no object."""
    image_size = np.array([image.width, image.height])
    box_extent = box_extent * min(1, (image_size / box_extent).min())
    region_ratio = REGION_SIZE_RATIO if center is None else _HARD_NEGATIVE_REGION_RATIO
    region_extent = np.minimum(region_ratio * box_extent, image_size)
    max_origin = image_size - region_extent
    if center is None:
        origin = rng.random(2) * max_origin
    else:
        origin = (center - region_extent / 2).clip(0, max_origin)
    offsets = rng.random((_ATTEMPTS_PER_NEGATIVE * NEGATIVES_PER_REGION, 2))
    corners = origin + offsets * (region_extent - box_extent).clip(0)
    boxes = np.hstack([corners, corners + box_extent])
    ious = compute_iou(boxes, [annotation.box for annotation in image.annotations])
    boxes = boxes[ious.max(axis=1, initial=0) < MAX_NEGATIVE_IOU]
    is_duplicate = np.tril(compute_iou(boxes, boxes) > _DUPLICATE_IOU, -1).any(axis=1)
    region = make_box_from_corners(origin, origin + region_extent)
    return region, boxes[~is_duplicate][:NEGATIVES_PER_REGION]


def _extract_part_tokens(
    vocabulary: FisherVocabulary,
    pixels: np.ndarray,
    region: Box,
    boxes: np.ndarray,
    window_aspect: float,
    reference_size: float,
) -> np.ndarray:
    """Interpolate the tokens of `region` at the nine part centers of equally sized `boxes`.

    The number of scales is that of an object of `reference_size`, so that it does not distinguish
    negatives from positives.
    """
    crop, origin = crop_image(pixels, region)
    level_size = min(
        get_box_size(boxes[0]) * _LEVEL_SIZE_FACTOR, math.sqrt(pixels.shape[0] * pixels.shape[1])
    )
    scale_count = count_usable_scales(reference_size * _LEVEL_SIZE_FACTOR)
    pyramid = TokenPyramid(vocabulary, crop, level_size, scale_count)
    tokens = np.concatenate(list(pyramid.iterate_row_blocks(0, window_aspect)))
    row_count, column_count = tokens.shape[:2]
    corners, box_extents = boxes[:, :2] - origin, boxes[:, 2:] - boxes[:, :2]
    part_fractions = (np.arange(3)[:, None] + 0.5) / 3
    part_centers = corners[:, None] + part_fractions * box_extents[:, None]
    grid_positions = part_centers * (column_count, row_count) / pyramid.image_size
    x_weights = _compute_interpolation_weights(grid_positions[..., 0], column_count)
    y_weights = _compute_interpolation_weights(grid_positions[..., 1], row_count)
    token_count = row_count * column_count
    weights = np.einsum("bir,bjc->bijrc", y_weights, x_weights).reshape(-1, token_count)
    return to_float16(weights @ tokens.reshape(token_count, -1)).reshape(len(boxes), PART_COUNT, -1)


def _compute_interpolation_weights(positions: np.ndarray, token_count: int) -> np.ndarray:
    """Return the linear interpolation weights of `token_count` tokens along one axis."""
    positions = positions.clip(0.5, token_count - 0.5)[..., None]
    return (1 - np.abs(positions - np.arange(token_count) - 0.5)).clip(min=0).astype(np.float32)
