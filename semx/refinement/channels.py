"""The refinement network's input channels, from the samples of a region.

A *region* is a box enlarged by `REGION_SCALE`, and sampled on a square grid. Except for the
principal components, no channel depends on the class, so one pretrained network serves all classes.
The shipped weights and saved models depend on every constant here.
"""

import math

import numpy as np

from semx.inference.runtime.jit import inline_jitable, kernel

# A region's side in box sides. An edge can move outward by 0.35 of a side and stay in view.
REGION_SCALE = 1.7
GRID_SIZE = 20
# The offsets of the samples from the center of the box, in box sides.
GRID_OFFSETS = ((np.arange(GRID_SIZE) + 0.5) / GRID_SIZE - 0.5) * REGION_SCALE
# Similarities use this many leading principal components of the tokens.
EMBEDDING_SIZE = 96
# The class's probability, that of the other classes, and four moments of the position in the box.
EVIDENCE_SIZE = 6
# The last channels are the leading components. Only fine-tuning can use them.
COMPONENT_CHANNEL_COUNT = 16

# The anchors are mean embeddings: of the box's 3x3 cells, of 8 cells around it, and of the object.
_INNER_ANCHOR_COUNT = 9
_ANCHOR_COUNT = 18
# The first channel of each group.
_MAXIMA = _ANCHOR_COUNT
_BOUNDARIES = _MAXIMA + 2
_EVIDENCE = _BOUNDARIES + 2
_GEOMETRY = _EVIDENCE + EVIDENCE_SIZE
_GRADIENTS = _GEOMETRY + 5
_COLORS = _GRADIENTS + 4
_COMPONENTS = _COLORS + 5
CHANNEL_COUNT = _COMPONENTS + COMPONENT_CHANNEL_COUNT

# In box sides: the spacing of the anchors in the box and around it, and the standard deviations of
# the Gaussian windows of a cell and of the object. Lower window weights become 0.
_INNER_ANCHOR_SPACING, _RING_ANCHOR_SPACING = 0.3, 0.72
_CELL_WINDOW_STD, _OBJECT_WINDOW_STD = 0.11, 0.22
_MIN_WINDOW_WEIGHT = 0.02
# Added to the class's probability, so that a box without evidence has an object anchor too.
_OBJECT_WEIGHT_FLOOR = 0.01

# A channel is `gain * value - offset`, which centers it and gives the channels similar ranges.
# Each scaling is (gain, offset).
_SIMILARITY_SCALING = (2.0, 0.8)
_MAXIMUM_SCALING = (4.0, 2.4)
_CLASS_SCALING = (3.0, 1.2)
_GRADIENT_SCALING = (2.0, 1.0)
_COLOR_DISTANCE_SCALING = (2.0, 1.6)
_BOUNDARY_GAIN, _BOUNDARY_OFFSET = 2.0, 1.0
_OTHER_CLASS_GAIN, _MOMENT_GAIN, _COMPONENT_GAIN = 2, 5, 3
# In tokens: the range of a box's side in the size channels, and the log that they subtract.
_SIDE_RANGE, _TYPICAL_LOG_SIDE = (0.5, 30.0), 1.7
# In tokens. It bounds the factor on the token distances of a tiny box.
_MIN_SAMPLE_SPACING = 0.02
# In 8-bit color levels. It keeps the noise of a flat region from being amplified.
_MIN_CONTRAST = 15.0


def _make_anchor_weights() -> np.ndarray:
    x, y = (axis.ravel() for axis in np.meshgrid(GRID_OFFSETS, GRID_OFFSETS))
    cells = np.array([(column, row) for row in (-1, 0, 1) for column in (-1, 0, 1)])
    ring_cells = cells[cells.any(axis=1)]
    centers = np.vstack([_INNER_ANCHOR_SPACING * cells, _RING_ANCHOR_SPACING * ring_cells, [0, 0]])
    stds = np.append(np.full(_ANCHOR_COUNT - 1, _CELL_WINDOW_STD), _OBJECT_WINDOW_STD)
    squared_distances = (x - centers[:, :1]) ** 2 + (y - centers[:, 1:]) ** 2
    weights = np.exp(-squared_distances / (2 * stds[:, None] ** 2))
    return np.where(weights > _MIN_WINDOW_WEIGHT, weights, 0).astype(np.float32)


_ANCHOR_WEIGHTS = _make_anchor_weights()
# For each part, the linear and the quadratic orthogonal polynomials of its column and its row.
_PART_MOMENTS = np.array(
    [(x, y, 1.5 * x * x - 1, 1.5 * y * y - 1) for y in (-1, 0, 1) for x in (-1, 0, 1)], np.float32
)


def compute_evidence_fields(parts: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Return the (..., 6) evidence of each token for one class.

    `parts` is (..., 9) P(class, part | token), and `foreground` is (..., 1) P(any class | token).
    """
    probability = parts.sum(axis=-1, keepdims=True)
    root = np.sqrt(probability)
    other_root = np.sqrt((foreground - probability).clip(min=0))
    return np.concatenate([root, other_root, parts @ _PART_MOMENTS / (root + 1e-6)], axis=-1)


def compute_channels(
    embeddings: np.ndarray,
    evidence: np.ndarray,
    validity: np.ndarray,
    pixels: np.ndarray,
    token_axes: np.ndarray,
) -> np.ndarray:
    """Return the (n, 20, 20, channels) network input of n regions.

    Parameters
    ----------
    embeddings, evidence : (n, 400, 96) and (n, 400, 6) float32
    validity : (n, 400) float32
        1 inside the image, and 0 outside.
    pixels : (n, 40, 40, 3) float32
    token_axes : (n, 2, 2) float64
        The columns are each box's sides along the grid's x and y, in tokens.
    """
    weights = _ANCHOR_WEIGHTS * validity[:, None]
    # The last anchor describes the object, and not the background in its box.
    weights[:, -1] *= evidence[..., 0] ** 2 + _OBJECT_WEIGHT_FLOOR
    anchors = weights @ embeddings
    anchors /= np.linalg.norm(anchors, axis=-1, keepdims=True) + 1e-9
    channels = np.zeros((len(pixels), GRID_SIZE, GRID_SIZE, CHANNEL_COUNT), np.float32)
    _write_token_channels(
        channels, embeddings, embeddings @ anchors.mT, evidence, validity, token_axes, GRID_OFFSETS
    )
    ring_weights = weights[:, _INNER_ANCHOR_COUNT:-1].sum(axis=1)
    _write_pixel_channels(channels, pixels, weights[:, -1].copy(), ring_weights, validity)
    return channels


@inline_jitable
def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(first)):
        difference = first[index] - second[index]
        total += difference * difference
    return math.sqrt(total)


@inline_jitable
def _standardize(value: float, scaling: tuple[float, float]) -> float:
    return scaling[0] * value - scaling[1]


@inline_jitable
def _compute_side_features(side: float) -> tuple[float, float]:
    """Return the factor on token distances, and the log size channel, for a `side` in tokens."""
    # Adjacent samples of a small box lie between the same tokens, and differ less.
    sample_spacing = min(side * REGION_SCALE / GRID_SIZE + _MIN_SAMPLE_SPACING, 1.0)
    log_side = math.log(min(max(side, _SIDE_RANGE[0]), _SIDE_RANGE[1]))
    return _BOUNDARY_GAIN / sample_spacing, log_side - _TYPICAL_LOG_SIDE


@inline_jitable
def _write_similarities(output: np.ndarray, similarities: np.ndarray) -> None:
    """Write one sample's similarity to each anchor, and the maxima in the box and in its ring."""
    inner_max, ring_max = -1.0, -1.0
    for anchor in range(_ANCHOR_COUNT):
        output[anchor] = _standardize(similarities[anchor], _SIMILARITY_SCALING)
        if anchor < _INNER_ANCHOR_COUNT:
            inner_max = max(inner_max, similarities[anchor])
        elif anchor < _ANCHOR_COUNT - 1:
            ring_max = max(ring_max, similarities[anchor])
    output[_MAXIMA] = _standardize(inner_max, _MAXIMUM_SCALING)
    output[_MAXIMA + 1] = _standardize(ring_max, _MAXIMUM_SCALING)


@inline_jitable
def _write_evidence(output: np.ndarray, values: np.ndarray, axes: np.ndarray) -> None:
    """Write one sample's `values` of `compute_evidence_fields`."""
    output[_EVIDENCE] = _standardize(values[0], _CLASS_SCALING)
    output[_EVIDENCE + 1] = _OTHER_CLASS_GAIN * values[1]
    # The moments refer to the image's axes, which a mirrored or rotated region permutes.
    for axis in range(2):
        source = int(axes[1, axis] != 0)
        sign = 1 if axes[source, axis] > 0 else -1
        output[_EVIDENCE + 2 + axis] = _MOMENT_GAIN * sign * values[2 + source]
        output[_EVIDENCE + 4 + axis] = _MOMENT_GAIN * values[4 + source]


@kernel
def _write_token_channels(
    channels: np.ndarray,
    embeddings: np.ndarray,
    similarities: np.ndarray,
    evidence: np.ndarray,
    validity: np.ndarray,
    token_axes: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Write all but the pixel channels. Those of a sample outside the image stay 0."""
    for region in range(len(channels)):
        axes, embedding = token_axes[region], embeddings[region]
        x_gain, log_width = _compute_side_features(abs(axes[0, 0] + axes[1, 0]))
        y_gain, log_height = _compute_side_features(abs(axes[0, 1] + axes[1, 1]))
        for sample in range(GRID_SIZE**2):
            if not validity[region, sample]:
                continue
            row, column = divmod(sample, GRID_SIZE)
            output = channels[region, row, column]
            _write_similarities(output, similarities[region, sample])
            right = sample + (column < GRID_SIZE - 1)
            below = sample + GRID_SIZE * (row < GRID_SIZE - 1)
            x_distance = _compute_distance(embedding[sample], embedding[right])
            y_distance = _compute_distance(embedding[sample], embedding[below])
            output[_BOUNDARIES] = _standardize(x_distance, (x_gain, _BOUNDARY_OFFSET))
            output[_BOUNDARIES + 1] = _standardize(y_distance, (y_gain, _BOUNDARY_OFFSET))
            _write_evidence(output, evidence[region, sample], axes)
            # The constant channel marks the samples inside the image.
            output[_GEOMETRY] = 1
            output[_GEOMETRY + 1], output[_GEOMETRY + 2] = log_width, log_height
            # The box's edges are at -1 and 1.
            output[_GEOMETRY + 3], output[_GEOMETRY + 4] = 2 * offsets[column], 2 * offsets[row]
            for component in range(COMPONENT_CHANNEL_COUNT):
                output[_COMPONENTS + component] = _COMPONENT_GAIN * embedding[sample, component]


@kernel
def _write_pixel_channels(
    channels: np.ndarray,
    pixels: np.ndarray,
    object_weights: np.ndarray,
    ring_weights: np.ndarray,
    validity: np.ndarray,
) -> None:
    """Write color gradients within and between samples, and colors relative to the mean colors."""
    # `means` has the mean color of the object, and that of the ring around its box.
    colors, means = np.empty((GRID_SIZE**2, 3), np.float32), np.empty((2, 3), np.float32)
    for region in range(len(channels)):
        image = pixels[region]
        object_total, ring_total = object_weights[region].sum(), ring_weights[region].sum()
        for index in range(3):
            object_sum, ring_sum = 0.0, 0.0
            for sample in range(GRID_SIZE**2):
                y, x = 2 * (sample // GRID_SIZE), 2 * (sample % GRID_SIZE)
                color = image[y, x, index] + image[y, x + 1, index] + image[y + 1, x, index]
                color = (color + image[y + 1, x + 1, index]) / 4
                colors[sample, index] = color
                object_sum += object_weights[region, sample] * color
                ring_sum += ring_weights[region, sample] * color
            means[0, index] = object_sum / (object_total + 1e-9)
            means[1, index] = ring_sum / (ring_total + 1e-9)
        # Color differences are relative to the region's mean distance from the object's color.
        contrast = _MIN_CONTRAST
        for sample in range(GRID_SIZE**2):
            contrast += _compute_distance(colors[sample], means[0]) / GRID_SIZE**2
        for sample in range(GRID_SIZE**2):
            if not validity[region, sample]:
                continue
            row, column = divmod(sample, GRID_SIZE)
            output, y, x = channels[region, row, column], 2 * row, 2 * column
            # Phase 0 is the gradient within the sample's 2x2 pixels, and 1 that to the next sample.
            for phase in range(2):
                next_x = min(x + phase + 1, 2 * GRID_SIZE - 1)
                next_y = min(y + phase + 1, 2 * GRID_SIZE - 1)
                x_gradient, y_gradient = 0.0, 0.0
                for line in range(2):
                    x_gradient += _compute_distance(
                        image[y + line, x + phase], image[y + line, next_x]
                    )
                    y_gradient += _compute_distance(
                        image[y + phase, x + line], image[next_y, x + line]
                    )
                x_root, y_root = math.sqrt(x_gradient / contrast), math.sqrt(y_gradient / contrast)
                output[_GRADIENTS + phase] = _standardize(x_root, _GRADIENT_SCALING)
                output[_GRADIENTS + 2 + phase] = _standardize(y_root, _GRADIENT_SCALING)
            for index in range(len(means)):
                root = math.sqrt(_compute_distance(colors[sample], means[index]) / contrast)
                output[_COLORS + index] = _standardize(root, _COLOR_DISTANCE_SCALING)
            for index in range(3):
                output[_COLORS + 2 + index] = (colors[sample, index] - means[0, index]) / contrast
