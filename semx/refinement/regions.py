"""Sampling an image's tokens, evidence and pixels in the regions around boxes."""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from semx.images import convert_to_rgb, resize_image
from semx.inference.runtime.jit import kernel
from semx.refinement.channels import (
    EMBEDDING_SIZE,
    GRID_OFFSETS,
    GRID_SIZE,
    REGION_SCALE,
    compute_channels,
)

# The pixel channels have twice the grid's resolution, and each averages 2x2 bilinear samples.
_PIXEL_SAMPLE_COUNT = 4 * GRID_SIZE
# More pixels per token add no precision, and would dominate the memory of training.
_MAX_PIXELS_PER_TOKEN = 20
UPRIGHT = np.eye(2)


@dataclass(frozen=True, eq=False)
class RegionSampler:
    """The inputs of the refinement network that do not depend on the class, for one image.

    Attributes
    ----------
    embeddings : (rows, columns, 96) float32
        The tokens' leading principal components, scaled to unit length.
    pyramid : list of RGB arrays
        The image at sizes an octave apart, from the largest.
    image_size : (2,) float64
        The width and height in the coordinates of the boxes.
    """

    embeddings: np.ndarray
    pyramid: list[np.ndarray]
    image_size: np.ndarray

    @classmethod
    def from_image(cls, image: np.ndarray, components: np.ndarray) -> Self:
        """`components` are the (rows, columns, d) whitened tokens, by descending variance."""
        embeddings = np.zeros((*components.shape[:2], EMBEDDING_SIZE), np.float32)
        embeddings[..., : components.shape[2]] = components[..., :EMBEDDING_SIZE]
        embeddings /= np.linalg.norm(embeddings, axis=-1, keepdims=True) + 1e-9
        scale_factor = min(_MAX_PIXELS_PER_TOKEN * len(components) / len(image), 1)
        pyramid = [convert_to_rgb(resize_image(image, scale_factor)[0])]
        while max(pyramid[-1].shape) > _PIXEL_SAMPLE_COUNT:
            pyramid.append(resize_image(pyramid[-1], 0.5)[0])
        return cls(embeddings, pyramid, np.array(image.shape[1::-1], float))

    def sample_channels(
        self, evidence: np.ndarray, boxes: np.ndarray, orientation: np.ndarray = UPRIGHT
    ) -> np.ndarray:
        """Return the network's input for (n, 4) `boxes`, given `compute_evidence_fields`.

        `orientation` is a signed permutation matrix from the grid's axes to the image's.
        """
        corners = boxes.reshape(-1, 2, 2) / self.image_size
        centers, axes = corners.mean(axis=1), np.diff(corners, axis=1).mT * orientation
        grid_size = np.array(self.embeddings.shape[1::-1])
        token_centers, token_axes = centers * grid_size, axes * grid_size[:, None]
        embeddings, validity = _interpolate(
            self.embeddings, token_centers, token_axes, GRID_OFFSETS
        )
        evidence = _interpolate(evidence, token_centers, token_axes, GRID_OFFSETS)[0]
        pixels = np.array(list(map(self._sample_pixels, centers, axes, strict=True)), np.float32)
        return compute_channels(embeddings, evidence, validity, pixels, token_axes)

    def _sample_pixels(self, center: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Sample the finest level that does not alias. The arguments are in image sides."""
        steps = axes * (REGION_SCALE / _PIXEL_SAMPLE_COUNT)
        (x_step, y_step), (height, width) = steps.sum(axis=1).tolist(), self.pyramid[0].shape[:2]
        octave = int(math.log2(max(min(abs(x_step) * width, abs(y_step) * height), 1)))
        level = self.pyramid[min(octave, len(self.pyramid) - 1)]
        matrix = np.empty((2, 3))
        matrix[:, :2] = steps
        matrix[:, 2] = center - np.multiply((x_step, y_step), (_PIXEL_SAMPLE_COUNT - 1) / 2)
        matrix *= [[level.shape[1]], [level.shape[0]]]
        matrix[:, 2] -= 0.5
        samples = cv2.warpAffine(
            level,
            matrix,
            (_PIXEL_SAMPLE_COUNT, _PIXEL_SAMPLE_COUNT),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        return cv2.resize(samples, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


@kernel
def _interpolate(
    values: np.ndarray, centers: np.ndarray, axes: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each region's bilinear samples of `values`, and whether each is inside the image."""
    row_count, column_count, channel_count = values.shape
    samples = np.empty((len(centers), len(offsets) ** 2, channel_count), np.float32)
    validity = np.empty(samples.shape[:2], np.float32)
    for region in range(len(centers)):
        for sample in range(len(offsets) ** 2):
            u, v = offsets[sample % len(offsets)], offsets[sample // len(offsets)]
            x = centers[region, 0] + axes[region, 0, 0] * u + axes[region, 0, 1] * v
            y = centers[region, 1] + axes[region, 1, 0] * u + axes[region, 1, 1] * v
            validity[region, sample] = 0 < x < column_count and 0 < y < row_count
            x, y = min(max(x - 0.5, 0), column_count - 1), min(max(y - 0.5, 0), row_count - 1)
            left, top = int(x), int(y)
            right, bottom = min(left + 1, column_count - 1), min(top + 1, row_count - 1)
            x_fraction, y_fraction = np.float32(x - left), np.float32(y - top)
            for channel in range(np.uint64(channel_count)):
                upper, lower = values[top, left, channel], values[bottom, left, channel]
                upper += x_fraction * (values[top, right, channel] - upper)
                lower += x_fraction * (values[bottom, right, channel] - lower)
                samples[region, sample, channel] = upper + y_fraction * (lower - upper)
    return samples, validity
