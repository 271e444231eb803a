"""Box geometry.

A box is ``(x0, y0, x1, y1)`` in pixels of the image as displayed. The origin is the top-left
corner of the first pixel, so that pixel's center is (0.5, 0.5) and the right and bottom edges
are exclusive. An object's *size* is the square root of its box's area, and its *aspect* is
width over height.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[float, float, float, float]


def sort_corners(x0: float, y0: float, x1: float, y1: float) -> Box:
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def clip_box(box: Box, width: float, height: float) -> Box:
    x0, x1 = (min(max(float(x), 0.0), float(width)) for x in box[::2])
    y0, y1 = (min(max(float(y), 0.0), float(height)) for y in box[1::2])
    return x0, y0, x1, y1


def pad_box(box: Box, margin: float) -> Box:
    return box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin


def get_box_size(box: Box) -> float:
    return math.sqrt((box[2] - box[0]) * (box[3] - box[1]))


def get_box_aspect(box: Box) -> float:
    return (box[2] - box[0]) / (box[3] - box[1])


def get_box_center(box: Box) -> np.ndarray:
    return np.array([box[0] + box[2], box[1] + box[3]]) / 2


def get_box_extent(box: Box) -> np.ndarray:
    return np.array([box[2] - box[0], box[3] - box[1]])


def get_edge_scales(boxes: np.ndarray) -> np.ndarray:
    """Return (width, height, width, height) for each of the (n, 4) `boxes`."""
    return np.tile(boxes[:, 2:] - boxes[:, :2], 2)


def get_unit_extent(aspect: float) -> np.ndarray:
    """Return the width and height of a box of size 1."""
    return np.array([math.sqrt(aspect), 1 / math.sqrt(aspect)])


def make_box_from_corners(top_left: np.ndarray, bottom_right: np.ndarray) -> Box:
    x0, y0, x1, y1 = np.concatenate([top_left, bottom_right]).tolist()
    return x0, y0, x1, y1


def make_box_from_center(center: np.ndarray, extent: np.ndarray) -> Box:
    return make_box_from_corners(center - extent / 2, center + extent / 2)


def contains_points(box: Box, points: np.ndarray) -> np.ndarray:
    """Return the mask of the (n, 2) `points` that lie in `box`."""
    (x0, y0, x1, y1), (x, y) = box, points.T
    return (x >= x0) & (x < x1) & (y >= y0) & (y < y1)


def compute_iou(boxes: ArrayLike, other_boxes: ArrayLike) -> np.ndarray:
    """Return the (n, m) intersections over union of n boxes with m boxes."""
    intersection, areas, other_areas = _compute_areas(boxes, other_boxes)
    return intersection / (areas + other_areas - intersection)


def compute_intersection_over_smaller(boxes: ArrayLike, other_boxes: ArrayLike) -> np.ndarray:
    """Return, for each of the (n, m) pairs, the intersection over the smaller box's area."""
    intersection, areas, other_areas = _compute_areas(boxes, other_boxes)
    return intersection / np.minimum(areas, other_areas)


def _compute_areas(
    boxes: ArrayLike, other_boxes: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    row_boxes = np.asarray(boxes, dtype=float).reshape(-1, 1, 4)
    column_boxes = np.asarray(other_boxes, dtype=float).reshape(1, -1, 4)
    extents = np.minimum(row_boxes[..., 2:], column_boxes[..., 2:]) - np.maximum(
        row_boxes[..., :2], column_boxes[..., :2]
    )
    return (
        extents.clip(min=0).prod(axis=-1),
        (row_boxes[..., 2:] - row_boxes[..., :2]).prod(axis=-1),
        (column_boxes[..., 2:] - column_boxes[..., :2]).prod(axis=-1),
    )
