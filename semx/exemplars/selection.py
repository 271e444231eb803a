"""Greedy selection of candidates, in which overlapping boxes compete for their evidence."""

import numpy as np

from semx.boxes import compute_intersection_over_smaller, compute_iou
from semx.exemplars.candidates import MIN_LOG_ODDS

# Boxes are the same object if their IoU is higher, or if one covers more of the other.
_DUPLICATE_IOU = 0.45
_DUPLICATE_COVERAGE = 0.9
# Candidates with a higher IoU with a selected one are averaged into its box.
_VOTING_IOU = 0.55
# The log odds that a box loses to a selected box that contains it. The loss is quadratic in the
# overlap, so objects that touch cost each other little.
_OVERLAP_PENALTY = 4.0


def select_objects(
    boxes: np.ndarray, log_odds: np.ndarray, known_boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one box and its log odds for each object that is not among `known_boxes`."""
    order = np.argsort(boxes[:, 0], kind="stable")
    boxes, log_odds = boxes[order], log_odds[order].astype(float)
    left_edges, max_width = boxes[:, 0].copy(), (boxes[:, 2] - boxes[:, 0]).max(initial=0)

    def find_neighbors(box: np.ndarray) -> np.ndarray:
        start, stop = np.searchsorted(left_edges, [box[0] - max_width, box[2]])
        is_neighbor = (boxes[start:stop, 1] < box[3]) & (boxes[start:stop, 3] > box[1])
        return start + np.flatnonzero(is_neighbor & (log_odds[start:stop] > -np.inf))

    def penalize_neighbors(box: np.ndarray) -> None:
        indices = find_neighbors(box)
        overlaps = compute_intersection_over_smaller(box, boxes[indices])[0]
        log_odds[indices] -= _OVERLAP_PENALTY * overlaps**2
        ious = compute_iou(box, boxes[indices])[0]
        log_odds[indices[(ious > _DUPLICATE_IOU) | (overlaps > _DUPLICATE_COVERAGE)]] = -np.inf

    for box in known_boxes:
        penalize_neighbors(box)
    selected_boxes, selected_log_odds = [], []
    while log_odds.max(initial=-np.inf) >= MIN_LOG_ODDS:
        best_index = log_odds.argmax()
        indices = find_neighbors(boxes[best_index])
        indices = indices[compute_iou(boxes[best_index], boxes[indices])[0] > _VOTING_IOU]
        weights = np.exp(log_odds[indices] - log_odds[best_index])
        selected_boxes.append(np.average(boxes[indices], axis=0, weights=weights))
        selected_log_odds.append(log_odds[best_index])
        log_odds[best_index] = -np.inf
        penalize_neighbors(selected_boxes[-1])
    return np.reshape(selected_boxes, (-1, 4)), np.array(selected_log_odds)
