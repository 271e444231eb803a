"""Scoring outlines at every position and size, by a linear function of a few cues."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from semx.exemplars.features import ImageFeatures, resize_map
from semx.exemplars.shapes import OUTLINES, POINT_COUNT, Outline, ShapePrior

# The weights of the cues, from a logistic regression on the candidates' overlap with true boxes in
# training images of cells, vehicles and everyday objects.
CUE_WEIGHTS = {
    "core_centerness": 3.3,
    "body_centerness": -2.0,
    "context_centerness": -3.2,
    "body_foreground": 2.2,
    "min_side_body_foreground": 1.5,
    "max_side_context_foreground": -0.5,
    "log_body_color": 1.0,
    "context_color": -2.6,
    "edge": 1.3,
    "min_side_edge": 0.7,
    "log_size_offset": 1.0,
    "box_size_penalty": -1.3,
    "outline_distance": -0.9,
    "bias": -3.1,
}
# Candidates with lower log odds are never objects.
MIN_LOG_ODDS = -4.0
# The side of an object, in the cells of its pyramid level.
_CELLS_PER_SIDE = 12
# In cells. It contains the context of the longest outline.
_PADDING = 24
_CENTER_STRIDE = 2
# A center needs this mean foreground in a window of `_CENTER_WINDOW` cells.
_MIN_CENTER_FOREGROUND = 0.35
_CENTER_WINDOW = 7, 7
# A blank region has less, and contains no object even if it resembles the exemplars.
_MIN_EDGE_ENERGY = 1e-3
_CENTER_BATCH_SIZE = 4096
_OUTLINES_PER_CENTER = 3
# The core and the body are scaled outlines. The context lies this many sides outside the outline.
_CORE_SCALE = 0.3
_BODY_SCALE = 0.72
_CONTEXT_DISTANCE = 0.17
# The standard deviation of the blur, in cells, that hides the rounding of sample positions.
_BLUR = 0.7
# Bounds the penalty for a color that no exemplar has.
_COLOR_FLOOR = 0.05
# Smaller objects than this many tokens a side are not resolved.
_MIN_TOKENS_PER_SIDE = 1.5
# An outline fits an exemplar if the logs of their boxes' aspects differ by less.
_ASPECT_TOLERANCE = 0.2
# The foreground contrast that a diagonal outline must gain, for each unit of elongation.
_DIAGONAL_PENALTY = 0.1


@dataclass(frozen=True, eq=False)
class Evidence:
    """An image's features, its foreground and centerness maps, and its color map."""

    features: ImageFeatures
    token_maps: np.ndarray
    color_map: np.ndarray


@dataclass(frozen=True, eq=False)
class _Level:
    """The evidence on a padded grid in which objects of one size span `_CELLS_PER_SIDE` cells.

    Attributes
    ----------
    maps : (rows, columns, 3)
        The foreground, the centerness and the color.
    edges : (rows, columns, 3)
        The structure tensor's xx, xy and yy components, normalized by the local contrast.
    scale : (2,)
        Cells per pixel.
    """

    maps: np.ndarray
    edges: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_evidence(cls, evidence: Evidence, object_size: float) -> Self:
        image_size = evidence.features.image_size
        size = np.maximum(np.rint(image_size * _CELLS_PER_SIDE / object_size), 2).astype(int)
        maps = np.dstack([resize_map(m, size) for m in (evidence.token_maps, evidence.color_map)])
        padding = (_PADDING, _PADDING), (_PADDING, _PADDING), (0, 0)
        is_outside = np.pad(np.zeros_like(maps[..., :1]), padding, constant_values=1)
        # An object may or may not continue beyond the border, so the evidence there counts half.
        maps = np.pad(cv2.GaussianBlur(maps, (0, 0), _BLUR), padding, "edge") * (1 - is_outside / 2)
        edges = _compute_structure_tensor(resize_map(evidence.features.colors, size))
        return cls(maps, np.pad(edges, padding), size / image_size)

    def find_centers(self) -> np.ndarray:
        """Return the (n, 2) cells at which an object may be centered."""
        interior = np.s_[_PADDING:-_PADDING, _PADDING:-_PADDING]
        foreground = cv2.blur(self.maps[interior][..., 0], _CENTER_WINDOW)
        energy = cv2.blur(
            self.edges[interior][..., ::2].sum(axis=2), (2 * _CELLS_PER_SIDE + 1,) * 2
        )
        is_center = (foreground > _MIN_CENTER_FOREGROUND) & (energy > _MIN_EDGE_ENERGY)
        return np.argwhere(is_center[::_CENTER_STRIDE, ::_CENTER_STRIDE])[:, ::-1] * _CENTER_STRIDE

    def measure_cues(
        self, centers: np.ndarray, outline: Outline, scale: float = 1
    ) -> dict[str, np.ndarray]:
        """Return the image cues of `outline`, enlarged by `scale`, at each of `centers`."""
        strides = np.array([1, self.maps.shape[1]])
        center_indices = (centers + _PADDING) @ strides

        def sample_map(values: np.ndarray, points: np.ndarray) -> np.ndarray:
            offsets = np.rint(points * scale * _CELLS_PER_SIDE).clip(-_PADDING, _PADDING)
            indices = (offsets.astype(int) @ strides)[:, None] + center_indices
            return values.reshape(-1, values.shape[2]).take(indices, axis=0)

        points, (x, y) = outline.points, outline.normals.T
        core = sample_map(self.maps, points[::2] * _CORE_SCALE).mean(axis=0)
        body_sides = _average_sides(sample_map(self.maps, points * _BODY_SCALE))
        context_sides = _average_sides(
            sample_map(self.maps, points + outline.normals * _CONTEXT_DISTANCE)
        )
        body, context = body_sides.mean(axis=0), context_sides.mean(axis=0)
        normal_products = np.column_stack([x * x, 2 * x * y, y * y]).astype(np.float32)
        edge_energies = np.matvec(sample_map(self.edges, points), normal_products)
        edge_sides = _average_sides(np.sqrt(np.maximum(edge_energies, 0)))
        return {
            "core_centerness": core[:, 1],
            "body_centerness": body[:, 1],
            "context_centerness": context[:, 1],
            "body_foreground": body[:, 0],
            "context_foreground": context[:, 0],
            "min_side_body_foreground": body_sides[..., 0].min(axis=0),
            "max_side_context_foreground": context_sides[..., 0].max(axis=0),
            "log_body_color": np.log(body[:, 2] + _COLOR_FLOOR),
            "context_color": context[:, 2],
            "edge": edge_sides.mean(axis=0),
            "min_side_edge": edge_sides.min(axis=0),
        }


def fit_outlines(evidence: Evidence, boxes: np.ndarray) -> Iterator[tuple[float, complex]]:
    """Yield the log relative size and the elongation of the best outline in each of `boxes`."""
    extents = boxes[:, 2:] - boxes[:, :2]
    level_size = math.exp(np.log(extents).mean())
    level = _Level.from_evidence(evidence, level_size)
    log_aspects = np.log([outline.extent[0] / outline.extent[1] for outline in OUTLINES])
    for box, extent in zip(boxes, extents, strict=True):
        center = ((box[:2] + box[2:]) / 2 * level.scale).astype(int)
        mismatches = abs(log_aspects - math.log(extent[0] / extent[1]))
        fits = []
        for index in np.flatnonzero(mismatches <= max(_ASPECT_TOLERANCE, mismatches.min())):
            outline = OUTLINES[index]
            size = math.sqrt(extent.prod() / outline.extent.prod())
            cues = level.measure_cues(center[None], outline, size / level_size)
            score = (cues["body_foreground"] - cues["context_foreground"] + cues["edge"]).item()
            score -= _DIAGONAL_PENALTY * abs(outline.elongation.imag) + mismatches[index] / 2
            fits.append((score, math.log(size / evidence.features.size), outline.elongation))
        yield max(fits, key=lambda fit: fit[0])[1:]


def score_candidates(evidence: Evidence, prior: ShapePrior) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, 4) boxes of the plausible outlines, and their (n,) log odds."""
    weights = np.array(list(CUE_WEIGHTS.values()), np.float32)
    kept_boxes, kept_log_odds = [np.empty((0, 4))], [np.empty(0)]
    for boxes, cues in measure_candidates(evidence, prior):
        log_odds = np.tensordot(weights, cues, (0, 1))
        min_log_odds = np.sort(log_odds, axis=0)[-_OUTLINES_PER_CENTER:][0]
        keep_mask = log_odds >= np.maximum(min_log_odds, MIN_LOG_ODDS)
        kept_boxes.append(boxes[keep_mask])
        kept_log_odds.append(log_odds[keep_mask])
    return np.vstack(kept_boxes), np.concatenate(kept_log_odds)


def measure_candidates(
    evidence: Evidence, prior: ShapePrior
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of (outlines, centers, 4) boxes, and their (outlines, cues, centers) cues."""
    features, outlines = evidence.features, prior.list_outlines()
    min_size = _MIN_TOKENS_PER_SIDE * features.size / math.sqrt(features.grid_size.prod())
    for size in prior.list_sizes() * features.size:
        if not min_size <= size <= features.image_size.max():
            continue
        level = _Level.from_evidence(evidence, size)
        all_centers = level.find_centers()
        for start in range(0, len(all_centers), _CENTER_BATCH_SIZE):
            centers = all_centers[start : start + _CENTER_BATCH_SIZE]
            positions = (centers + 0.5) / level.scale
            boxes = np.empty((len(outlines), len(centers), 4))
            cues = np.empty((len(outlines), len(CUE_WEIGHTS), len(centers)), np.float32)
            for index, outline in enumerate(outlines):
                top_left = np.maximum(positions - outline.extent * size / 2, 0)
                bottom_right = np.minimum(
                    positions + outline.extent * size / 2, features.image_size
                )
                visible_extents = (bottom_right - top_left) / outline.extent / features.size
                values = level.measure_cues(centers, outline) | {
                    "log_size_offset": math.log(size / features.size) - prior.log_sizes.mean(),
                    "box_size_penalty": prior.compute_size_penalty(
                        np.log(visible_extents).mean(axis=1)
                    ),
                    "outline_distance": prior.compute_outline_distance(outline),
                    "bias": 1,
                }
                boxes[index] = np.hstack([top_left, bottom_right])
                for row, name in enumerate(CUE_WEIGHTS):
                    cues[index, row] = values[name]
            yield boxes, cues


def _average_sides(samples: np.ndarray) -> np.ndarray:
    return samples.reshape(4, POINT_COUNT // 4, *samples.shape[1:]).mean(axis=1)


def _compute_structure_tensor(colors: np.ndarray) -> np.ndarray:
    """Return the color structure tensor (Di Zenzo 1986), divided by the local edge energy."""
    gradients = np.gradient(colors, axis=1), np.gradient(colors, axis=0)
    pairs = itertools.combinations_with_replacement(gradients, 2)
    tensor = np.dstack([np.einsum("ijk,ijk->ij", *pair) for pair in pairs])
    energy = tensor[..., 0] + tensor[..., 2]
    # The image's mean energy keeps noise in flat regions from counting as edges.
    local_energy = cv2.blur(energy, (_CELLS_PER_SIDE + 1,) * 2) + energy.mean() / 2 + 1e-6
    return cv2.GaussianBlur(tensor, (0, 0), _BLUR) / local_energy[..., None]
