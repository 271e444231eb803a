"""Patch tokens of a DINOv2 network (Oquab et al. 2023)."""

import functools
import itertools
import math
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from semx.errors import WeightsError
from semx.images import convert_to_rgb, resize_image
from semx.storage.cache import cached

if TYPE_CHECKING:
    from semx.features.dinov2.network import Network

PATCH_SIZE = 14
# Attention is quadratic, so a grid with more tokens is split into overlapping tiles.
_MAX_UNTILED_TOKENS = 1700
# The maximum side of a tile, in tokens. Its square stays below `_MAX_UNTILED_TOKENS`.
_TILE_SIZE = 34
# Tokens this close to a tile's inner border lack context, so the adjacent tile supplies them.
_TILE_MARGIN = 2
_LOAD_LOCK = threading.Lock()


@dataclass(frozen=True)
class Dinov2:
    """The settings that identify a DINOv2 network.

    Attributes
    ----------
    weights : str
        A name on the Hugging Face hub, such as "facebook/dinov2-base", or a local directory.
    fingerprint : str, optional
        A hash of the weights. Training records it, and other weights raise `WeightsError`.
    """

    weights: str = "facebook/dinov2-small"
    fingerprint: str | None = None

    def pin_weights(self) -> Dinov2:
        """Return a copy that has the fingerprint of the current weights."""
        return Dinov2(self.weights, self.load_network().fingerprints[0])

    def extract_tokens(
        self, image: np.ndarray, token_count: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return about `token_count` patch tokens, (rows, columns, d) float16, and the class token.

        The class token of a tiled image is the mean over its tiles.
        """
        image_size = np.array(image.shape[1::-1])
        tokens_per_pixel = math.sqrt(token_count / image_size.prod())
        grid_size = np.maximum(np.rint(image_size * tokens_per_pixel), 1).astype(int)
        pixels = resize_image(convert_to_rgb(image), grid_size * PATCH_SIZE / image_size)[0]
        column_count, row_count = grid_size.tolist()
        is_tiled = row_count * column_count > _MAX_UNTILED_TOKENS
        tile_size = _TILE_SIZE if is_tiled else max(row_count, column_count)
        patch_tokens, class_tokens = None, []
        for (rows, top_margin), (columns, left_margin) in itertools.product(
            _split_axis(row_count, tile_size), _split_axis(column_count, tile_size)
        ):
            window = [
                slice(PATCH_SIZE * span.start, PATCH_SIZE * span.stop) for span in (rows, columns)
            ]
            tokens = run_network(np.ascontiguousarray(pixels[*window]), self)
            height, width = rows.stop - rows.start, columns.stop - columns.start
            tile = tokens[-height * width :].reshape(height, width, -1)
            if patch_tokens is None:
                patch_tokens = np.empty((row_count, column_count, tile.shape[2]), np.float16)
            patch_tokens[rows, columns][top_margin:, left_margin:] = tile[top_margin:, left_margin:]
            class_tokens.append(tokens[0])
        assert patch_tokens is not None
        return patch_tokens, np.array(class_tokens, np.float32).mean(axis=0)

    def load_network(self) -> Network:
        """Load the weights, once for each process, and verify their fingerprint."""
        with _LOAD_LOCK:
            network = _load_network(self.weights)
        if self.fingerprint not in (None, *network.fingerprints):
            raise WeightsError(
                f"{self.weights} does not contain the weights that the model was trained on"
            )
        return network


@cached
def run_network(pixels: np.ndarray, settings: Dinov2) -> np.ndarray:
    """Return the class token, any registers and the patch tokens of RGB `pixels`, as float16."""
    return settings.load_network().run(pixels).astype(np.float16)


def _split_axis(token_count: int, tile_size: int) -> list[tuple[slice, int]]:
    """Return each tile's range, and how many of its first tokens the previous tile supplies."""
    if token_count <= tile_size:
        return [(slice(0, token_count), 0)]
    tile_count = math.ceil((token_count - 2 * _TILE_MARGIN) / (tile_size - 2 * _TILE_MARGIN))
    positions = np.linspace(_TILE_MARGIN, token_count - _TILE_MARGIN, tile_count + 1)
    boundaries = positions.round().astype(int).tolist()
    return [
        (slice(start - _TILE_MARGIN, stop + _TILE_MARGIN), _TILE_MARGIN * (start > boundaries[0]))
        for start, stop in itertools.pairwise(boundaries)
    ]


@functools.cache
def _load_network(source: str) -> Network:
    # The other presets import this module too, and do not need ONNX Runtime.
    from semx.features.dinov2.network import Network

    return Network(source, PATCH_SIZE)
