"""An image's DINOv2 tokens and colors, at a resolution that suits the size of its objects."""

import itertools
import math
from dataclasses import dataclass

import cv2
import numpy as np

from semx.detection.scales import MAX_RATIO
from semx.features.dinov2 import PATCH_SIZE, Dinov2, run_network
from semx.images import convert_to_rgb
from semx.parallel.workers import Workers

# Tokens along an object's side: the default, which separates adjacent objects; the minimum, for
# images that exceed `_TOKEN_BUDGET`; and the maximum, beyond which more tokens add nothing.
_TOKENS_PER_SIDE = 3.3
_MIN_TOKENS_PER_SIDE = 2.4
_MAX_TOKENS_PER_SIDE = 10
_TOKEN_BUDGET = 8000
# An image of large objects gets this many tokens, unless that enlarges it more than twice.
_MIN_TOKEN_COUNT = 768
# Attention is quadratic, so a grid with more tokens is split into tiles of `_TILE_SIZE` a side.
_MAX_UNTILED_TOKENS = 1100
_TILE_SIZE = 24
# Tokens of context around a tile. Objects in a tiled image span few tokens, so one suffices.
_TILE_MARGIN = 1
_COLORS_PER_TOKEN_SIDE = 4
# In pixels. A smaller object has no shape.
_MIN_OBJECT_SIZE = 4.0


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """The grids that describe one image. Each covers the whole image.

    Attributes
    ----------
    tokens : (rows, columns, d) float32
        Unit vectors.
    colors : (4 * rows, 4 * columns, 3) float32
        CIELAB values.
    image_size : (2,)
        The width and height in pixels.
    """

    tokens: np.ndarray
    colors: np.ndarray
    image_size: np.ndarray

    @property
    def flat_tokens(self) -> np.ndarray:
        return self.tokens.reshape(-1, self.tokens.shape[2])

    @property
    def grid_size(self) -> np.ndarray:
        """The number of token columns and rows."""
        return np.array(self.tokens.shape[1::-1])

    @property
    def size(self) -> float:
        """The square root of the image's area."""
        return math.sqrt(self.image_size.prod())

    def locate_tokens(self, box: np.ndarray, max_radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat indices and the radii of the tokens within `max_radius` of `box`.

        The radius is 0 at the center and 1 on the inscribed ellipse. A side of `box` counts as at
        least two tokens long, so that the ellipse contains a token.
        """
        corners = box.reshape(2, 2) * self.grid_size / self.image_size
        center, half_extent = corners.mean(axis=0), np.maximum((corners[1] - corners[0]) / 2, 1)
        x, y = ((np.arange(self.grid_size[i]) + 0.5 - center[i]) / half_extent[i] for i in (0, 1))
        columns, rows = np.flatnonzero(abs(x) < max_radius), np.flatnonzero(abs(y) < max_radius)
        radii = np.hypot(x[columns], y[rows, None])
        indices = rows[:, None] * len(x) + columns
        return indices[radii < max_radius], radii[radii < max_radius]


def get_min_object_size(pixels: np.ndarray) -> float:
    """Return the size of the smallest object that can be searched for in an image."""
    return max(math.sqrt(math.prod(pixels.shape[:2])) / MAX_RATIO, _MIN_OBJECT_SIZE)


def summarize_sizes(boxes: np.ndarray) -> float:
    """Return the geometric mean size of (n, 4) `boxes`, or less if the smallest needs that."""
    log_sizes = np.log(boxes[:, 2:] - boxes[:, :2]).mean(axis=1)
    max_log_size = log_sizes.min() + math.log(_TOKENS_PER_SIDE / _MIN_TOKENS_PER_SIDE)
    return math.exp(min(log_sizes.mean(), max_log_size))


def extract_features(
    pixels: np.ndarray, object_size: float, network: Dinov2, workers: Workers
) -> ImageFeatures:
    """Describe an image whose objects are about `object_size` pixels large."""
    image_size = np.array(pixels.shape[1::-1])
    stride = choose_stride(
        math.sqrt(image_size.prod()), max(object_size, get_min_object_size(pixels))
    )
    grid_size = np.maximum(np.rint(image_size / stride), 2).astype(int)
    resized_pixels = resize_map(convert_to_rgb(pixels), grid_size * PATCH_SIZE)
    tokens = _extract_tokens(resized_pixels, network, workers)
    colors = resize_map(resized_pixels, grid_size * _COLORS_PER_TOKEN_SIDE) / np.float32(255)
    return ImageFeatures(tokens, cv2.cvtColor(colors, cv2.COLOR_RGB2Lab), image_size)


def choose_stride(image_size: float, object_size: float) -> float:
    """Return the distance between tokens. All three lengths are in pixels."""
    coarse_stride = max(
        image_size / math.sqrt(_MIN_TOKEN_COUNT), object_size / _MAX_TOKENS_PER_SIDE, PATCH_SIZE / 2
    )
    budget_stride = min(image_size / math.sqrt(_TOKEN_BUDGET), object_size / _MIN_TOKENS_PER_SIDE)
    return max(min(coarse_stride, object_size / _TOKENS_PER_SIDE), budget_stride)


def resize_map(values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Resample a grid to `size`, its number of columns and rows."""
    interpolation = cv2.INTER_AREA if size[0] < values.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(values, size.tolist(), interpolation=interpolation)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-12))


def _extract_tokens(pixels: np.ndarray, network: Dinov2, workers: Workers) -> np.ndarray:
    """Return the unit tokens of `pixels`. Tiles run in parallel, so one image uses every core."""
    grid_shape = np.array(pixels.shape[:2]) // PATCH_SIZE
    tile_size = _TILE_SIZE if grid_shape.prod() > _MAX_UNTILED_TOKENS else grid_shape.max()
    row_spans, column_spans = (
        list(itertools.pairwise(np.linspace(0, count, math.ceil(count / tile_size) + 1, dtype=int)))
        for count in grid_shape
    )

    def extract_tile(spans: tuple[tuple[int, int], ...]) -> np.ndarray:
        start, stop = np.transpose(spans)
        top, left = np.maximum(start - _TILE_MARGIN, 0)
        bottom, right = np.minimum(stop + _TILE_MARGIN, grid_shape)
        tile = pixels[
            top * PATCH_SIZE : bottom * PATCH_SIZE, left * PATCH_SIZE : right * PATCH_SIZE
        ]
        tokens = run_network(np.ascontiguousarray(tile), network)
        tokens = tokens[-(bottom - top) * (right - left) :].reshape(bottom - top, right - left, -1)
        interior = tokens[start[0] - top : stop[0] - top, start[1] - left : stop[1] - left]
        return normalize_rows(interior.astype(np.float32))

    tile_spans = list(itertools.product(row_spans, column_spans))
    tiles = workers.map(extract_tile, tile_spans, "Extracting features")
    return np.vstack(
        [np.hstack(row) for row in itertools.batched(tiles, len(column_spans), strict=True)]
    )
