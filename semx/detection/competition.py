"""The Markov network of a whole image, in which overlapping proposals compete for evidence.

A variable is a location. Its states are the proposals there, which exclude each other, and
"missing". An edge joins two locations whose proposals claim the same evidence, which can count only
once (after Barinova, Lempitsky and Kohli 2012). A detection's score follows from its belief.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np
from scipy.ndimage import map_coordinates
from scipy.special import logit

from semx.boxes import compute_iou
from semx.detection.peaks import cluster_boxes
from semx.detection.proposals import Proposal
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.inference import Backend, Options, configure

if TYPE_CHECKING:
    from pgmpy.models import DiscreteMarkovNetwork

# Proposals with a higher IoU share a location.
_LOCATION_IOU = 0.5
# Each penalty, in log odds, rises linearly from 0 to its maximum as a measure crosses a range.
# For two proposals of one class, the measures are their IoU, and the larger fraction of either's
# evidence that lies in the other's box.
_OVERLAP_PENALTY, _OVERLAP_RANGE = 5.0, (0.3, 0.65)
_SHARED_EVIDENCE_PENALTY, _SHARED_EVIDENCE_RANGE = 3.0, (0.7, 1.0)
# Objects of two classes often overlap, as a rider and a horse do, but rarely coincide.
_CROSS_CLASS_PENALTY, _CROSS_CLASS_RANGE = 3.0, (0.5, 0.85)
# A weaker edge barely changes the beliefs.
_MIN_PENALTY = 0.1
_INFERENCE_OPTIONS = Options(max_iter=60, tol=1e-3)
# Keeps the log odds finite when a sampler returns a belief of 0 or 1.
_MIN_BELIEF = 1e-12


@dataclass(frozen=True, eq=False)
class SceneNetwork:
    """The competition between an image's proposals.

    Attributes
    ----------
    locations : sequence of sequences of Proposal
        The states of each variable except the last, by descending log odds.
    penalties : dict
        For each edge, the log odds that each pair of its variables' proposals lose together.
    """

    locations: Sequence[Sequence[Proposal]]
    penalties: dict[tuple[int, int], np.ndarray]

    @classmethod
    def from_proposals(
        cls,
        proposals: Sequence[Proposal],
        probability_maps: dict[str, np.ndarray],
        image_size: np.ndarray,
    ) -> Self:
        """`probability_maps` has each label's (rows, columns) probabilities over the image."""
        proposals = sorted(proposals, key=lambda proposal: -proposal.log_odds)
        boxes = np.array([proposal.box for proposal in proposals]).reshape(-1, 4)
        labels = np.array([proposal.label for proposal in proposals])
        clusters = list(cluster_boxes(boxes, _LOCATION_IOU))
        variables, states = np.empty((2, len(boxes)), int)
        for variable, rows in enumerate(clusters):
            variables[rows], states[rows] = variable, range(len(rows))
        pairs, ious = _find_overlapping_pairs(boxes, variables)
        values = _CROSS_CLASS_PENALTY * np.interp(ious, _CROSS_CLASS_RANGE, (0, 1))
        for label, probabilities in probability_maps.items():
            mask = (labels[pairs] == label).all(axis=1)
            fractions = _compute_shared_fractions(probabilities, boxes[pairs[mask]], image_size)
            values[mask] = _OVERLAP_PENALTY * np.interp(ious[mask], _OVERLAP_RANGE, (0, 1))
            values[mask] += _SHARED_EVIDENCE_PENALTY * np.interp(
                fractions, _SHARED_EVIDENCE_RANGE, (0, 1)
            )
        penalties: dict[tuple[int, int], np.ndarray] = {}
        for pair, value in zip(
            pairs[values > _MIN_PENALTY], values[values > _MIN_PENALTY], strict=True
        ):
            first, second = variables[pair].tolist()
            table = np.zeros((len(clusters[first]), len(clusters[second])))
            penalties.setdefault((first, second), table)[*states[pair]] = value
        return cls([[proposals[row] for row in rows] for rows in clusters], penalties)

    @functools.cached_property
    def model(self) -> FactorModel:
        return FactorModel.from_pairwise(
            [[*(proposal.log_odds for proposal in location), 0.0] for location in self.locations],
            np.array(list(self.penalties), int).reshape(-1, 2),
            [np.pad(-table, (0, 1)) for table in self.penalties.values()],
            log=True,
            state_names=[[*range(len(location)), "missing"] for location in self.locations],
        )

    def to_pgmpy(self) -> DiscreteMarkovNetwork:
        network, locations = self.model.to_pgmpy(), dict(enumerate(self.locations))
        network.graph.update(
            labels={key: [item.label for item in items] for key, items in locations.items()},
            boxes={key: np.array([item.box for item in items]) for key, items in locations.items()},
        )
        return network

    def solve(self, backend: Backend, calibration: tuple[float, float]) -> list[Proposal]:
        """Return each class's best proposal at each location, by descending log odds.

        The log odds are those of the class's total belief at the location, after `calibration`.
        """
        if not self.locations:
            return []
        try:
            beliefs = backend.infer(self.model, _INFERENCE_OPTIONS).marginals
        except IntractableError:
            # Exact inference is the default for a tree of parts, but a crowd need not be a tree.
            beliefs = configure("trbp").infer(self.model, _INFERENCE_OPTIONS).marginals
        best_proposals, totals = dict[tuple[int, str], Proposal](), dict[tuple[int, str], float]()
        for variable, location in enumerate(self.locations):
            for proposal, belief in zip(location, beliefs[variable].tolist(), strict=False):
                key = variable, proposal.label
                best_proposals.setdefault(key, proposal)
                totals[key] = totals.get(key, 0) + belief
        slope, intercept = calibration
        log_odds = (
            slope * logit(np.clip([*totals.values()], _MIN_BELIEF, 1 - _MIN_BELIEF)) + intercept
        )
        results = zip(best_proposals.values(), log_odds.tolist(), strict=True)
        detections = [replace(proposal, log_odds=value) for proposal, value in results]
        return sorted(detections, key=lambda proposal: -proposal.log_odds)


def _find_overlapping_pairs(
    boxes: np.ndarray, variables: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, 2) rows of overlapping boxes, by ascending `variables`, and their IoUs."""
    pairs, ious = [np.empty((0, 2), int)], [np.empty(0)]
    # Blocks keep the memory linear in the number of boxes.
    for start in range(0, len(boxes), 128):
        block = compute_iou(boxes[start : start + 128], boxes)
        mask = (block > 0) & (variables[start : start + 128, None] < variables)
        pairs.append(np.argwhere(mask) + np.array([start, 0]))
        ious.append(block[mask])
    return np.concatenate(pairs), np.concatenate(ious)


def _compute_shared_fractions(
    probabilities: np.ndarray, box_pairs: np.ndarray, image_size: np.ndarray
) -> np.ndarray:
    """Return the probability mass that (n, 2, 4) `box_pairs` share, over the smaller box's."""
    intersections = np.hstack([box_pairs[..., :2].max(axis=1), box_pairs[..., 2:].min(axis=1)])
    boxes = np.concatenate([box_pairs, intersections[:, None]], axis=1)
    x0, y0, x1, y1 = (boxes * np.tile(probabilities.shape[::-1] / image_size, 2)).T
    integral = cv2.integral(probabilities, sdepth=cv2.CV_64F)
    corners = map_coordinates(
        integral, [[y1, y0, y0, y1], [x1, x0, x1, x0]], order=1, mode="nearest"
    )
    first, second, shared = corners[0] + corners[1] - corners[2] - corners[3]
    return shared / (np.minimum(first, second) + 1e-9)
