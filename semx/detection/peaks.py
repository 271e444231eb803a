"""Local maxima of score maps, and greedy non-maximum suppression of boxes."""

from collections.abc import Callable, Iterator

import cv2
import numpy as np

from semx.boxes import compute_iou


def find_local_maxima(
    score_map: np.ndarray, threshold: float, window_size: int = 3
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the local maxima of `score_map` that exceed `threshold`.

    An entry is a local maximum if no entry in the square window around it is greater.
    """
    window_maxima = cv2.dilate(score_map, np.ones((window_size, window_size)))
    rows, columns = np.nonzero((score_map > threshold) & (score_map == window_maxima))
    return rows, columns


def suppress_non_maxima(
    boxes: np.ndarray, is_duplicate: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Iterator[int]:
    """Yield the indices of the (n, 4) `boxes` that pass greedy non-maximum suppression.

    `boxes` must be sorted by descending score. ``is_duplicate(box, other_boxes)`` returns a
    boolean mask of the `other_boxes` that `box` suppresses.
    """
    return (int(rows[0]) for rows in _group_duplicates(boxes, is_duplicate))


def cluster_boxes(boxes: np.ndarray, min_iou: float) -> Iterator[np.ndarray]:
    """Yield the index of each box that passes suppression, followed by those that it suppresses."""
    return _group_duplicates(boxes, lambda box, others: compute_iou(box, others)[0] > min_iou)


def _group_duplicates(
    boxes: np.ndarray, is_duplicate: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Iterator[np.ndarray]:
    indices = np.arange(len(boxes))
    while len(indices):
        mask = np.append(True, is_duplicate(boxes[0], boxes[1:]))
        yield indices[mask]
        indices, boxes = indices[~mask], boxes[~mask]
