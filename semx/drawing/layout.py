"""Positions for labels and a legend that hide no small object. All lengths are in pixels."""

import math
from collections.abc import Sequence

import numpy as np

from semx.boxes import Box, compute_intersection_over_smaller

type Size = tuple[float, float]

# A label may overlap a box, its own included, only if its area is at most this fraction of the box.
_MAX_OVERLAPPING_LABEL_FRACTION = 0.1
# The legend is omitted if it would cover a larger fraction of a box at every position.
_MAX_LEGEND_COVERAGE = 0.25
# The legend's candidate positions along each edge of the image.
_LEGEND_POSITIONS_PER_EDGE = 9
# The occupancy grid's cells along the image's longer side, which bounds its memory.
_MAX_GRID_DIMENSION = 2048


class LabelLayout:
    """Places labels next to the (n, 4) `boxes` of an image, greedily in the order of the calls."""

    def __init__(self, boxes: np.ndarray, image_size: Size) -> None:
        self._boxes, self._image_size = boxes, image_size
        self._areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        self._cell_size = max(1, math.ceil(max(image_size) / _MAX_GRID_DIMENSION))
        shape = [math.ceil(length / self._cell_size) for length in image_size[::-1]]
        # The area of the smallest box at each cell: infinite without a box, and 0 under a label.
        self._min_areas = np.full(shape, np.inf, np.float32)
        for index in np.argsort(-self._areas):
            self._get_cells(boxes[index].tolist())[:] = self._areas[index]

    def place_legend(self, size: Size) -> Box | None:
        """Return the legend's box at the edge of the image that covers the least, or None."""
        max_corner = np.subtract(self._image_size, size)
        if (max_corner < 0).any():
            return None
        steps = np.linspace(0, 1, _LEGEND_POSITIONS_PER_EDGE)[1:-1]
        fractions = [(0, 0), (1, 0), (0, 1), (1, 1)]
        fractions += [(step, side) for side in (0, 1) for step in steps]
        fractions += [(side, step) for side in (0, 1) for step in steps]
        corners = np.floor(fractions * max_corner)
        candidates = np.hstack([corners, corners + size])
        boxes, areas = self._boxes[self._areas > 0], self._areas[self._areas > 0]
        coverage = compute_intersection_over_smaller(candidates, boxes)
        coverage *= np.minimum(math.prod(size) / areas, 1)
        max_coverage = coverage.max(axis=1, initial=0)
        if max_coverage.min() > _MAX_LEGEND_COVERAGE:
            return None
        return self._reserve(candidates[max_coverage.argmin()].tolist())

    def place_label(self, box_index: int, size: Size) -> Box | None:
        """Return the box of a label that touches box `box_index`, or None if there is no room.

        A position outside all boxes is preferred. Next is one inside the label's own box, where
        it cannot be mistaken for a neighbor's.
        """
        (width, height), (image_width, image_height) = size, self._image_size
        x0, y0, x1, y1 = self._boxes[box_index].tolist()
        left, right = min(x0, image_width - width), max(x1 - width, 0)
        outer_corners = [(x, y) for y in (y0 - height, y1) for x in (left, right)]
        outer_corners += [(x1, y0), (x0 - width, y0)]
        inner_corners = [(x, y) for y in (y0, y1 - height) for x in (left, right)]
        min_box_area = width * height / _MAX_OVERLAPPING_LABEL_FRACTION
        for corners, min_area in (
            (outer_corners[:2], math.inf),
            (inner_corners[:1], min_box_area),
            (outer_corners[2:], math.inf),
            (inner_corners[1:] + outer_corners, min_box_area),
        ):
            for x, y in corners:
                label_box = x, y, x + width, y + height
                is_inside = 0 <= x <= image_width - width and 0 <= y <= image_height - height
                if is_inside and self._get_cells(label_box).min() >= min_area:
                    return self._reserve(label_box)
        return None

    def _reserve(self, box: Sequence[float]) -> Box:
        self._get_cells(box)[:] = 0
        return box[0], box[1], box[2], box[3]

    def _get_cells(self, box: Sequence[float]) -> np.ndarray:
        """Return a view of the cells whose center lies in `box`, and of at least one."""
        x0, y0, x1, y1 = (max(math.floor(value / self._cell_size + 0.5), 0) for value in box)
        row_count, column_count = self._min_areas.shape
        x0, y0 = min(x0, column_count - 1), min(y0, row_count - 1)
        return self._min_areas[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1)]
