"""Mirrored and rotated training images, and whether a data set's objects have an upright pose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from semx.boxes import get_box_center, get_box_extent, make_box_from_center
from semx.data.dataset import Annotation
from semx.features.dinov2 import Dinov2
from semx.images import crop_image
from semx.training.images import TrainingImage

# The number of objects whose surroundings are compared with their rotation.
_SAMPLE_SIZE = 7
# A crop's side in the object's longer sides, and its number of tokens.
_CROP_SCALE = 3.0
_CROP_TOKEN_COUNT = 100
# A quarter turn leaves tokens with a cosine similarity of about 0.4 to 0.6 in photographs with a
# horizon, and of 0.7 to 0.9 in views from above.
_MIN_ROTATED_SIMILARITY = 0.67


@dataclass(frozen=True)
class Orientation:
    """An optional horizontal flip, followed by counterclockwise quarter turns."""

    is_mirrored: bool = False
    quarter_turns: int = 0

    def transform_image(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels[:, ::-1] if self.is_mirrored else pixels
        return np.ascontiguousarray(np.rot90(pixels, self.quarter_turns))

    def transform_annotations(
        self, image_size: tuple[int, int], annotations: Sequence[Annotation]
    ) -> tuple[tuple[int, int], list[Annotation]]:
        """Return the (width, height) and the annotations of the transformed image."""
        (width, height), boxes = image_size, [annotation.box for annotation in annotations]
        if self.is_mirrored:
            boxes = [(width - x1, y0, width - x0, y1) for x0, y0, x1, y1 in boxes]
        for _ in range(self.quarter_turns):
            boxes = [(y0, width - x1, y1, width - x0) for x0, y0, x1, y1 in boxes]
            width, height = height, width
        pairs = zip(annotations, boxes, strict=True)
        return (width, height), [replace(annotation, box=box) for annotation, box in pairs]


def is_viewed_from_above(images: Sequence[TrainingImage], network: Dinov2) -> bool:
    """Return whether a quarter turn barely changes the tokens around the objects.

    DINOv2 was trained on upright photographs, so its tokens change if a scene has an upright pose.
    """
    scenes = [image for image in images if image.objects and image.has_background]
    if 2 * len(scenes) <= sum(bool(image.objects) for image in images):
        return False
    rows = np.unique(np.linspace(0, len(scenes) - 1, _SAMPLE_SIZE).astype(int))
    similarities = [_compute_rotated_similarity(scenes[row], network) for row in rows]
    return bool(np.median(similarities) > _MIN_ROTATED_SIMILARITY)


def _compute_rotated_similarity(image: TrainingImage, network: Dinov2) -> float:
    box = image.objects[0].box
    extent = np.full(2, _CROP_SCALE * get_box_extent(box).max())
    crop = crop_image(image.load_pixels(), make_box_from_center(get_box_center(box), extent))[0]
    tokens, rotated_tokens = (
        network.extract_tokens(orientation.transform_image(crop), _CROP_TOKEN_COUNT)[0]
        for orientation in (Orientation(), Orientation(quarter_turns=1))
    )
    pair = np.array([np.rot90(tokens), rotated_tokens], np.float32)
    pair /= np.linalg.norm(pair, axis=-1, keepdims=True)
    return float(np.vecdot(*pair).mean())
