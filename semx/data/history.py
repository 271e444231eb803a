"""The record of the images and boxes that a model was trained on."""

import functools
from dataclasses import dataclass

import numpy as np

from semx.data.merging import hash_pixels

# In bytes. A collision between two of a billion images has a probability below 1e-20.
FINGERPRINT_SIZE = 16
# The class index of a difficult object or a crowd.
IGNORED_CLASS_INDEX = -1


@dataclass(frozen=True, eq=False)
class TrainingHistory:
    """The annotations from which an update identifies new, corrected and unchanged images.

    It contains neither pixels nor file names.

    Attributes
    ----------
    fingerprints : (images, 16) uint8
        A hash of each image's decoded pixels.
    image_sizes : (images, 2) int64
        Each image's width and height.
    boxes : (boxes, 4) float32
    image_indices, class_indices : (boxes,) int64
        Each box's image, and its index in the model's labels or `IGNORED_CLASS_INDEX`.
    updated_image_count : int
        The number of images that were added or corrected since the last full training.
    untracked_class_count : int
        The number of leading classes that were also trained on images without a record.
    """

    fingerprints: np.ndarray
    image_sizes: np.ndarray
    boxes: np.ndarray
    image_indices: np.ndarray
    class_indices: np.ndarray
    updated_image_count: int
    untracked_class_count: int

    def contains_image(self, fingerprint: bytes | None) -> bool:
        """Return whether `fingerprint`, a result of `compute_fingerprint`, is recorded."""
        return fingerprint in self._fingerprint_set

    @functools.cached_property
    def _fingerprint_set(self) -> set[bytes]:
        return {row.tobytes() for row in self.fingerprints}


def compute_fingerprint(pixels: np.ndarray) -> bytes:
    """Return the hash by which a history identifies the image with `pixels`."""
    return hash_pixels(pixels)[:FINGERPRINT_SIZE]
