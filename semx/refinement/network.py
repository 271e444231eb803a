"""A small convolutional network in numpy, with its gradient.

Users fine-tune it, and ONNX Runtime computes no gradients. Feature maps are
(regions, rows, columns, channels), so that each layer is one matrix product.
"""

import functools
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from semx.refinement.channels import CHANNEL_COUNT, GRID_SIZE

# The offsets of the four edges, and the logits of the box's quality before and after the offsets.
OUTPUT_COUNT = 6


class _Layer(NamedTuple):
    kernel_size: int
    stride: int
    padding: int
    width: int
    is_residual: bool = False


# The last two layers are dense. All but the last have a ReLU.
_LAYERS = (
    _Layer(1, 1, 0, 24),
    _Layer(3, 2, 1, 32),
    _Layer(3, 1, 1, 32, is_residual=True),
    _Layer(3, 2, 1, 48),
    _Layer(3, 1, 1, 48, is_residual=True),
    _Layer(GRID_SIZE // 4, 1, 0, 96),
    _Layer(1, 1, 0, OUTPUT_COUNT),
)
WEIGHT_SHAPES = tuple(
    (layer.kernel_size**2 * input_width + 1, layer.width)
    for layer, input_width in zip(
        _LAYERS, (CHANNEL_COUNT, *(layer.width for layer in _LAYERS)), strict=False
    )
)

# For each layer: the shape of its input, its input patches, and the mask of its active units.
type Activations = list[tuple[tuple[int, ...], np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class RefinementNetwork:
    """Each layer's float32 weights, of `WEIGHT_SHAPES`. The last row of each is its bias."""

    weights: tuple[np.ndarray, ...]

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        """Return an untrained network, with He's initialization."""
        rng = np.random.default_rng(seed)
        weights = [rng.normal(0, (2 / shape[0]) ** 0.5, shape) for shape in WEIGHT_SHAPES]
        for layer, matrix in zip(_LAYERS, weights, strict=True):
            matrix *= 0.3 if layer.is_residual else 1
            matrix[-1] = 0
        weights[-1] *= 0.1
        return cls(tuple(matrix.astype(np.float32) for matrix in weights))

    def compute_outputs(
        self, channels: np.ndarray, activations: Activations | None = None
    ) -> np.ndarray:
        """Return the (n, 6) outputs. `activations` receives the input of `compute_gradients`."""
        maps = channels
        for layer, weights in zip(_LAYERS, self.weights, strict=True):
            patches = _extract_patches(maps, layer)
            outputs = patches.reshape(-1, len(weights) - 1) @ weights[:-1]
            outputs += weights[-1]
            outputs = outputs.reshape(*patches.shape[:3], -1)
            if activations is not None:
                activations.append((maps.shape, patches, outputs > 0))
            if layer is not _LAYERS[-1]:
                np.maximum(outputs, 0, out=outputs)
            maps = maps + outputs if layer.is_residual else outputs
        return maps.reshape(-1, OUTPUT_COUNT)

    def compute_gradients(
        self, activations: Activations, output_gradient: np.ndarray
    ) -> list[np.ndarray]:
        """Backpropagate the (n, 6) gradient of a loss, and return that of each of `weights`."""
        gradients, map_gradient = [], output_gradient
        for layer, weights, (input_shape, patches, is_active) in reversed(
            list(zip(_LAYERS, self.weights, activations, strict=True))
        ):
            rows = map_gradient if layer is _LAYERS[-1] else map_gradient * is_active
            rows = rows.reshape(-1, layer.width)
            bias_gradient = np.ones(len(rows), rows.dtype) @ rows
            gradients.append(np.vstack([patches.reshape(len(rows), -1).T @ rows, bias_gradient]))
            if layer is not _LAYERS[0]:
                patch_gradient = (rows @ weights[:-1].T).reshape(patches.shape)
                input_gradient = _sum_patches(patch_gradient, input_shape, layer)
                map_gradient = (
                    input_gradient + map_gradient if layer.is_residual else input_gradient
                )
        return gradients[::-1]


@functools.cache
def load_pretrained_network() -> RefinementNetwork:
    """Return the network that ``benchmarks/pretrain_refiner`` trains."""
    with (files(__package__) / "weights.npz").open("rb") as file:
        return RefinementNetwork(
            tuple(array.astype(np.float32) for array in np.load(file).values())
        )


def _extract_patches(maps: np.ndarray, layer: _Layer) -> np.ndarray:
    """Return the (n, rows, columns, patch values) input of each position of `layer`."""
    if not layer.padding:
        side = maps.shape[1] // layer.kernel_size
        return maps.reshape(len(maps), side, side, -1)
    padded = _make_padded_maps(maps.shape, maps.dtype)
    padded[:, 1:-1, 1:-1] = maps
    windows = sliding_window_view(padded, (3, 3), axis=(1, 2))[:, :: layer.stride, :: layer.stride]
    return windows.transpose(0, 1, 2, 4, 5, 3).reshape(*windows.shape[:3], -1)


def _sum_patches(patches: np.ndarray, shape: tuple[int, ...], layer: _Layer) -> np.ndarray:
    """Return the adjoint of `_extract_patches`, for maps of `shape`."""
    if not layer.padding:
        return patches.reshape(shape)
    padded, side, stride = _make_padded_maps(shape, patches.dtype), shape[1], layer.stride
    patches = patches.reshape(*patches.shape[:3], 3, 3, -1)
    for row, column in np.ndindex(3, 3):
        window = padded[:, row : row + side : stride, column : column + side : stride]
        window += patches[:, :, :, row, column]
    return padded[:, 1:-1, 1:-1]


def _make_padded_maps(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.zeros((shape[0], shape[1] + 2, shape[2] + 2, shape[3]), dtype)
