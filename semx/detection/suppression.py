"""Soft non-maximum suppression, in which each object explains away the parts that it covers."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from scipy.special import log_expit

from semx.boxes import (
    Box,
    compute_iou,
    contains_points,
    get_box_center,
    get_box_extent,
    make_box_from_center,
)
from semx.detection.proposals import Proposal

# Boxes of one class with a higher IoU are the same object.
NMS_IOU = 0.4
# Boxes of one class with a higher IoU are accurate enough to be averaged.
_BOX_VOTING_IOU = 0.55
# Boxes of different classes with a higher IoU cannot both be true positives.
_CROSS_CLASS_IOU = 0.7
# An object covers this fraction of its box's sides. The border often shows a neighbor.
_COVERED_FRACTION = 0.75


def suppress_overlaps(proposals: list[Proposal], joint_slope: float) -> Iterator[Proposal]:
    """Yield one proposal for each object, by descending score.

    Each yielded proposal lowers the log odds of the remaining ones that depend on the same parts.
    `joint_slope` converts a joint score to log odds.
    """
    boxes = np.array([proposal.box for proposal in proposals]).reshape(-1, 4)
    labels = np.array([proposal.label for proposal in proposals])
    max_scores = np.array([proposal.peak.max_score for proposal in proposals])
    log_odds = np.array([proposal.log_odds for proposal in proposals], float)
    while log_odds.max(initial=-math.inf) > -math.inf:
        best_index = log_odds.argmax()
        best_log_odds, same_class_mask = float(log_odds[best_index]), labels == labels[best_index]
        ious = compute_iou(boxes[best_index], boxes)[0]
        # Proposals that a higher `min_score` would skip must not move the box.
        voting_mask = (
            same_class_mask & (ious > _BOX_VOTING_IOU) & (max_scores >= max_scores[best_index])
        )
        weights = np.exp(log_odds[voting_mask] - best_log_odds)
        box = tuple(np.average(boxes[voting_mask], axis=0, weights=weights).tolist())
        yield dataclasses.replace(proposals[best_index], box=box, log_odds=best_log_odds)

        log_odds[same_class_mask & (ious > NMS_IOU)] = -math.inf
        neighbor_indices = np.flatnonzero(same_class_mask & (ious > 0) & (log_odds > -math.inf))
        covered_box = make_box_from_center(
            get_box_center(box), get_box_extent(box) * _COVERED_FRACTION
        )
        log_odds_losses = [
            _compute_score_loss(proposals[index], covered_box) * joint_slope
            for index in neighbor_indices
        ]
        log_odds[neighbor_indices] = _mix_log_odds(
            log_odds[neighbor_indices], log_odds[neighbor_indices] - log_odds_losses, best_log_odds
        )
        conflict_mask = ~same_class_mask & (ious > _CROSS_CLASS_IOU) & (log_odds > -math.inf)
        log_odds[conflict_mask] = _mix_log_odds(log_odds[conflict_mask], -math.inf, best_log_odds)


def _compute_score_loss(proposal: Proposal, covered_box: Box) -> float:
    """Return the decrease in joint score if the parts inside `covered_box` are missing."""
    if (hypothesis := proposal.hypothesis) is None:
        return 0.0
    covered_mask = contains_points(covered_box, hypothesis.candidates.positions)
    return max(hypothesis.score - hypothesis.remove_parts(covered_mask).score, 0)


def _mix_log_odds(
    log_odds_if_absent: np.ndarray, log_odds_if_present: np.ndarray | float, object_log_odds: float
) -> np.ndarray:
    """Marginalize over the presence of a higher-scoring object. No log odds increase."""
    log_absent, log_present = log_expit(-object_log_odds), log_expit(object_log_odds)
    log_true = np.logaddexp(
        log_absent + log_expit(log_odds_if_absent), log_present + log_expit(log_odds_if_present)
    )
    log_false = np.logaddexp(
        log_absent + log_expit(-log_odds_if_absent), log_present + log_expit(-log_odds_if_present)
    )
    return np.minimum(log_true - log_false, log_odds_if_absent)
