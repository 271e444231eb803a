"""Splitting crowded images, such as aerial photographs and microscope slides, into tiles.

Training allocates negatives, resolution and held-out folds per image. Without tiles, one large
image with hundreds of objects would get no more of each than an image with one object.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from semx.boxes import (
    Box,
    clip_box,
    get_box_center,
    get_box_extent,
    get_box_size,
    make_box_from_corners,
)
from semx.data.dataset import Annotation
from semx.detection.model import MIN_TILE_SIZE
from semx.detection.scales import MAX_SIZE_FRACTION
from semx.training.folds import FOLD_COUNT
from semx.training.images import (
    TrainingImage,
    check_size_ratios,
    get_labels,
    require_background,
    require_objects,
)
from semx.training.object_sizes import check_searchable

# Data is crowded if the median object is in an image with at least this many objects.
_MIN_CROWD_SIZE = 40
# The tile size in median object sizes, at which tile borders truncate few objects.
_MEDIAN_OBJECTS_PER_SIDE = 12
# The minimum tile size, in median sizes of the largest class or of the objects in close-ups.
_LARGE_OBJECTS_PER_SIDE = 4
# The images above this quantile of median object size are close-ups.
_CLOSE_UP_QUANTILE = 0.9
# An object with less of its area inside a tile is an ignored region in that tile.
_MIN_VISIBLE_FRACTION = 0.7


@dataclass(frozen=True, eq=False)
class TiledImages:
    """Validated `images` and their `tiles`, which are the same without a `tile_size`."""

    images: Sequence[TrainingImage]
    tiles: Sequence[TrainingImage]
    tile_size: float | None

    @classmethod
    def from_images(cls, images: Sequence[TrainingImage]) -> Self:
        """Split `images` if they are crowded. Raises `DataError` if no model can be trained."""
        require_objects(images)
        labels = get_labels(images)
        if len(labels) == 1:
            require_background(labels.pop(), images)
        tile_size = select_tile_size(images)
        check_objects_fit_tiles(images, tile_size)
        tiles = split_into_tiles(images, tile_size)
        check_size_ratios(tiles)
        return cls(images, tiles, tile_size)


def select_tile_size(images: Sequence[TrainingImage]) -> float | None:
    """Return the tile size for `images`, or None if they should not be split."""
    positives = [image for image in images if image.objects]
    if (
        np.median([len(image.objects) for image in positives for _ in image.objects])
        < _MIN_CROWD_SIZE
    ):
        return None
    objects = [obj for image in positives for obj in image.objects]
    tile_size = _MEDIAN_OBJECTS_PER_SIDE * float(np.median([obj.size for obj in objects]))
    if len(positives) < FOLD_COUNT:
        tile_size = min(tile_size, _get_median_image_size(positives) / 2)
    sizes_by_label = defaultdict(list)
    for obj in objects:
        sizes_by_label[obj.label].append(obj.size)
    close_up_size = np.quantile(
        [np.median([obj.size for obj in image.objects]) for image in positives], _CLOSE_UP_QUANTILE
    )
    large_object_size = float(max(close_up_size, *map(np.median, sizes_by_label.values())))
    tile_size = max(tile_size, _LARGE_OBJECTS_PER_SIDE * large_object_size, MIN_TILE_SIZE)
    tiles = split_into_tiles(images, tile_size)
    if len(tiles) == len(images) or get_labels(tiles) != get_labels(images):
        return None
    # Each image has an integer number of tiles, so their actual size differs from `tile_size`.
    return max(_get_median_image_size(tiles), MIN_TILE_SIZE)


def split_into_tiles(
    images: Sequence[TrainingImage], tile_size: float | None
) -> list[TrainingImage]:
    """Split each image into equal tiles of about `tile_size`. None leaves the images unchanged."""
    if tile_size is None:
        return list(images)
    return [
        _crop_tile(image, window)
        for image in images
        for window in _iterate_windows(image, tile_size)
    ]


def check_objects_fit_tiles(images: Sequence[TrainingImage], tile_size: float | None) -> None:
    """Check that the objects are not larger than a model with `tile_size` searches for."""
    if tile_size is None:
        return
    max_size = MAX_SIZE_FRACTION * tile_size
    check_searchable(
        ((obj.label, obj.size <= max_size) for image in images for obj in image.objects),
        f"larger than the maximum size of {max_size:.0f} pixels for a model with tiles of "
        f"{tile_size:.0f} pixels",
        "train a new model on all classes",
    )


def make_seam_tiles(
    images: Sequence[TrainingImage], tile_size: float | None
) -> list[TrainingImage]:
    """Return extra tiles that contain each object that `split_into_tiles` truncates, once.

    These tiles overlap the regular ones, so they must not be used with held-out folds.
    """
    if tile_size is None:
        return []
    return [tile for image in images for tile in _make_image_seam_tiles(image, tile_size)]


def _make_image_seam_tiles(image: TrainingImage, tile_size: float) -> Iterator[TrainingImage]:
    image_size = np.array([image.width, image.height])
    remaining_objects = list(image.objects)
    for window in _iterate_windows(image, tile_size):
        remaining_objects = [obj for obj in remaining_objects if not _is_inside(obj.box, window)]
    while remaining_objects:
        box = remaining_objects[0].box
        extent = np.ceil(np.maximum(get_box_extent(box) + 1, tile_size)).clip(max=image_size)
        corner = np.rint(get_box_center(box) - extent / 2).clip(0, image_size - extent)
        window = make_box_from_corners(corner, corner + extent)
        # The objects that other tiles contain are ignored regions here.
        remaining_keys = {(obj.label, obj.box) for obj in remaining_objects}
        annotations = tuple(
            annotation
            if (annotation.label, annotation.box) in remaining_keys
            else replace(annotation, difficult=True)
            for annotation in image.annotations
        )
        yield _crop_tile(
            replace(image, objects=tuple(remaining_objects), annotations=annotations), window
        )
        remaining_objects = [obj for obj in remaining_objects if not _is_inside(obj.box, window)]


def _get_median_image_size(images: Sequence[TrainingImage]) -> float:
    """Return the median, over all objects, of the size of the object's image."""
    return float(np.median([image.size for image in images for _ in image.objects]))


def _iterate_windows(image: TrainingImage, tile_size: float) -> Iterator[Box]:
    x_boundaries, y_boundaries = (
        np.linspace(0, length, max(math.floor(length / tile_size + 0.5), 1) + 1).round().tolist()
        for length in (image.width, image.height)
    )
    for y0, y1 in itertools.pairwise(y_boundaries):
        for x0, x1 in itertools.pairwise(x_boundaries):
            yield x0, y0, x1, y1


def _crop_tile(image: TrainingImage, window: Box) -> TrainingImage:
    objects = tuple(
        replace(obj, box=_to_window_coordinates(obj.box, window))
        for obj in image.objects
        if _is_inside(obj.box, window)
    )
    width, height = get_box_extent(window).astype(int).tolist()
    previous_annotations = image.previous_annotations
    return replace(
        image,
        width=width,
        height=height,
        objects=objects,
        annotations=_crop_annotations(image.annotations, window),
        window=window,
        previous_annotations=previous_annotations
        and _crop_annotations(previous_annotations, window),
    )


def _crop_annotations(annotations: Sequence[Annotation], window: Box) -> tuple[Annotation, ...]:
    return tuple(
        replace(
            annotation,
            box=box,
            difficult=annotation.difficult or not _is_inside(annotation.box, window),
        )
        for annotation in annotations
        if get_box_size(box := _to_window_coordinates(annotation.box, window)) > 0
    )


def _to_window_coordinates(box: Box, window: Box) -> Box:
    """Translate `box` to the origin of `window`, and clip it to the window."""
    left, top, right, bottom = window
    translated_box = box[0] - left, box[1] - top, box[2] - left, box[3] - top
    return clip_box(translated_box, right - left, bottom - top)


def _is_inside(box: Box, window: Box) -> bool:
    """Return whether `window` contains at least `_MIN_VISIBLE_FRACTION` of the area of `box`."""
    visible_size = get_box_size(_to_window_coordinates(box, window))
    return visible_size**2 >= _MIN_VISIBLE_FRACTION * get_box_size(box) ** 2
