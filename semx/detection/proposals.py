"""The shape stage: from vote peaks, through their Markov networks, to scored boxes."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from semx.boxes import Box, get_box_center, get_box_extent, get_box_size
from semx.detection.model import ImageEvidence, ShapeModel, ShapeView, ViewEvidence
from semx.detection.networks import Hypothesis, Network
from semx.detection.options import SearchOptions
from semx.detection.voting import BANDWIDTH
from semx.inference import Backend
from semx.inference.runtime.jit import kernel

# Peaks of one class with a higher IoU are one object, at adjacent sizes or in different views.
_PEAK_NMS_IOU = 0.45
# The highest vote need not give the best joint score, so each object keeps several peaks.
_MAX_PEAKS_PER_OBJECT = 3
# This many classes keep a peak even beyond `max_peaks`, so that no class has all peaks.
_MIN_CLASS_COUNT = 10
# These thresholds on a peak's vote log odds divide the peaks into the tiers of `_TIER_MAX_SCORES`.
_TIER_LOG_ODDS = (-5.5, -4.0)
# The upper bound on the scores in each tier. A search with a higher `min_score` skips the tier's
# networks, and still returns the same detections.
_TIER_MAX_SCORES = (0.05, 0.4, 1.0)
# The weight of `ShapeView.log_prior`. It is below 1, since a mirror image rarely changes the class.
_VIEW_PRIOR_WEIGHT = 0.5


class VotePeak(NamedTuple):
    """A local maximum of a view's unfiltered votes. `max_score` bounds its proposals' scores."""

    view: ShapeView
    evidence: ViewEvidence
    box: Box
    vote_score: float
    max_score: float
    log_odds_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Proposal:
    """A box with the log odds that it is a true positive. `inference="vote"` has no hypothesis."""

    peak: VotePeak
    box: Box
    log_odds: float
    hypothesis: Hypothesis | None

    @property
    def label(self) -> str:
        return self.peak.view.label


@dataclass(frozen=True, eq=False)
class ProposalGenerator:
    """Runs the shape stage on one image of (width, height) `image_size`."""

    model: ShapeModel
    evidence: ImageEvidence
    image_size: np.ndarray
    options: SearchOptions

    def find_peaks(
        self, sizes_by_class: dict[int, Sequence[float]], max_peaks: int, use_priors: bool = False
    ) -> list[VotePeak]:
        """Return the vote peaks to build networks around, by descending score.

        With `use_priors`, the location-scale priors affect the order, and no score is capped or
        offset.
        """
        model = self.model
        views = {
            view_index: view
            for view_index, view in enumerate(model.views)
            if sizes_by_class.get(model.view_class_indices[view_index])
        }
        if not views:
            return []
        view_evidence = dict(zip(views, self.evidence.compute_view_evidence(views), strict=True))
        view_peaks = [
            evidence.find_peaks(sizes_by_class[model.view_class_indices[view_index]])
            for view_index, evidence in view_evidence.items()
        ]
        view_indices = np.repeat(list(views), [len(scores) for _, scores in view_peaks])
        boxes, vote_scores = (np.concatenate(arrays) for arrays in zip(*view_peaks, strict=True))
        class_indices = model.view_class_indices[view_indices]
        offsets = np.array([0 if use_priors else view.log_odds_offset or 0 for view in model.views])
        log_odds = vote_scores * model.calibration.vote[0] + model.calibration.vote[1]
        log_odds += offsets[view_indices]
        priorities = log_odds.astype(float)
        if use_priors:
            tile_ratio = model.get_tile_ratio(self.image_size)
            for class_index in sizes_by_class:
                class_mask = class_indices == class_index
                priorities[class_mask] += model.priors[class_index].compute_log_prior(
                    boxes[class_mask], self.image_size, tile_ratio
                )
        order = np.argsort(-priorities, kind="stable")
        return [
            VotePeak(
                views[view_indices[row]],
                view_evidence[view_indices[row]],
                tuple(boxes[row].tolist()),
                float(vote_scores[row]),
                1.0
                if use_priors
                else _TIER_MAX_SCORES[bisect.bisect(_TIER_LOG_ODDS, log_odds[row])],
                float(offsets[view_indices[row]]),
            )
            for row in order[select_peaks(boxes[order], class_indices[order], max_peaks)]
        ]

    def generate_proposals(self, peaks: Sequence[VotePeak]) -> list[Proposal]:
        """Solve the network around each of `peaks`, and return the calibrated hypotheses."""
        if self.options.inference == "vote":
            calibration = self.model.calibration.vote
            return [
                Proposal(peak, peak.box, _calibrate_score(peak.vote_score, calibration, peak), None)
                for peak in peaks
            ]
        backend, calibration = self.options.backend(), self.model.calibration.joint
        hypotheses_by_shape = defaultdict[tuple[ShapeView, float, float], list[Hypothesis]](list)
        proposals = []
        for peak in peaks:
            width, height = get_box_extent(peak.box).round(3)
            previous_hypotheses = hypotheses_by_shape[peak.view, width, height]
            for hypothesis in self._solve_region(peak, previous_hypotheses, backend):
                log_odds = _calibrate_score(hypothesis.score, calibration, peak)
                proposals.append(Proposal(peak, hypothesis.fit_box(), log_odds, hypothesis))
        return proposals

    def _solve_region(
        self, peak: VotePeak, previous_hypotheses: list[Hypothesis], backend: Backend | None
    ) -> Iterator[Hypothesis]:
        """Yield new hypotheses, and append them to `previous_hypotheses`, until one is on the peak.

        Beliefs favor the best object exponentially. Each pass therefore excludes the candidates of
        `previous_hypotheses`, so that a neighbor with a lower score can be detected.
        """
        center, size = get_box_center(peak.box), get_box_size(peak.box)
        for _ in range(self.options.passes):
            distances = [
                math.dist(center, hypothesis.center) / size for hypothesis in previous_hypotheses
            ]
            if min(distances, default=math.inf) < 2 * BANDWIDTH:
                return
            candidates = peak.evidence.find_candidates(peak.box)
            if previous_hypotheses:
                used_positions = np.concatenate(
                    [hypothesis.candidates.positions for hypothesis in previous_hypotheses]
                )
                # As complex numbers, the positions can be compared by `isin`.
                is_used = np.isin(candidates.positions @ (1, 1j), used_positions @ (1, 1j))
                candidates = candidates[~is_used]
            network = Network(peak.view, peak.box, candidates)
            new_hypotheses = list(network.find_hypotheses(network.compute_beliefs(backend)))
            if not new_hypotheses:
                return
            yield from new_hypotheses
            previous_hypotheses += new_hypotheses


def _calibrate_score(score: float, calibration: tuple[float, float], peak: VotePeak) -> float:
    """Convert `score` to log odds that include the view's prior and respect `peak.max_score`."""
    slope, intercept = calibration
    log_odds = slope * score + intercept + _VIEW_PRIOR_WEIGHT * peak.view.log_prior
    log_odds += peak.log_odds_offset
    if peak.max_score < 1:
        return float(-np.logaddexp(-log_odds, math.log(1 / peak.max_score - 1)))
    return log_odds


@kernel
def select_peaks(boxes: np.ndarray, class_indices: np.ndarray, max_peaks: int) -> np.ndarray:
    """Return the indices of the (n, 4) `boxes` that pass per-class non-maximum suppression.

    `boxes` must be sorted by descending score. A box is suppressed once it overlaps
    `_MAX_PEAKS_PER_OBJECT` selected boxes.
    """
    selected_rows, selected_count = np.empty(len(boxes), np.int64), 0
    has_peak = np.zeros(class_indices.max() + 1 if len(class_indices) else 0, np.bool_)
    selected_class_count = 0
    for row in range(len(boxes)):
        class_index = class_indices[row]
        if selected_count >= max_peaks and (
            has_peak[class_index] or selected_class_count >= _MIN_CLASS_COUNT
        ):
            continue
        x0, y0, x1, y1 = boxes[row]
        overlap_count = 0
        for other_row in selected_rows[:selected_count]:
            if class_indices[other_row] == class_index:
                left, top, right, bottom = boxes[other_row]
                width, height = min(x1, right) - max(x0, left), min(y1, bottom) - max(y0, top)
                intersection = max(width, 0.0) * max(height, 0.0)
                union = (x1 - x0) * (y1 - y0) + (right - left) * (bottom - top) - intersection
                overlap_count += intersection > _PEAK_NMS_IOU * union
        if overlap_count < _MAX_PEAKS_PER_OBJECT:
            selected_rows[selected_count] = row
            selected_count += 1
            selected_class_count += not has_peak[class_index]
            has_peak[class_index] = True
    return selected_rows[:selected_count]
