"""The shape stage of a model with a box refinement network: from vote peaks to tight boxes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self, cast, runtime_checkable

import numpy as np

from semx.detection.competition import SceneNetwork
from semx.detection.model import Calibration, ShapeView
from semx.detection.networks import Hypothesis, Network
from semx.detection.peaks import cluster_boxes
from semx.detection.proposals import Proposal, ProposalGenerator, VotePeak
from semx.detection.suppression import suppress_overlaps
from semx.inference import Backend
from semx.refinement.refiner import ImageRefiner

# After the first pass, boxes of one view with a higher IoU would converge to the same box.
_DUPLICATE_IOU = 0.8
# After the second pass, boxes of one view with a higher IoU are averaged.
_FUSION_IOU = 0.65
# A box whose quality logit is lower after the first pass is dropped, unless it is the best.
_MIN_QUALITY = -4.0
# This many peaks are refined even if their votes are negligible, for the tail of the ranking.
_MIN_PEAK_COUNT = 30
# `VotePeak.max_score` of a peak with negligible votes.
_NEGLIGIBLE_SCORE = 0.05
# A class is not searched if no token has this probability. At 0.05, the search would miss 1.5% of
# the objects of classes that are easily confused, such as the ranks of cards.
_MIN_CLASS_PROBABILITY = 0.01
# A linear classifier also accepts objects of unseen classes. Their similarity to a known class's
# mean token is mostly below 0.1, and that of 95% of true objects above 0.18. A box loses up to
# this many log odds as its similarity falls through the range.
_NOVELTY_PENALTY, _NOVELTY_RANGE = 5.0, (0.05, 0.16)


@runtime_checkable
class RefinableEvidence(Protocol):
    """An `ImageEvidence` that may have a refinement network."""

    def make_refiner(self) -> ImageRefiner | None: ...


class _BoxScorer(Protocol):
    """The `ViewEvidence` of a `RefinableEvidence`, which can score any box."""

    def compute_vote_scores(self, boxes: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class RefinedBox:
    """A peak that moved to its refined box, with that box's quality logit, penalty and parts."""

    peak: VotePeak
    quality: float
    novelty_penalty: float
    hypothesis: Hypothesis | None = None

    @property
    def features(self) -> tuple[float, float]:
        """The inputs of `Calibration.refined_joint`, or without parts of `refined_vote`."""
        return self.hypothesis.score if self.hypothesis else self.peak.vote_score, self.quality

    def make_proposal(self, calibration: Calibration) -> Proposal:
        weights = calibration.refined_joint if self.hypothesis else calibration.refined_vote
        assert weights is not None
        log_odds = float(np.dot(weights, [*self.features, 1])) - self.novelty_penalty
        return Proposal(self.peak, self.peak.box, log_odds, self.hypothesis)


@dataclass(frozen=True, eq=False)
class SceneProposals:
    """An image's refined boxes, with the other arguments of `SceneNetwork.from_proposals`."""

    boxes: Sequence[RefinedBox]
    probability_maps: dict[str, np.ndarray]
    image_size: np.ndarray

    def build_network(self, calibration: Calibration) -> SceneNetwork:
        proposals = [box.make_proposal(calibration) for box in self.boxes]
        return SceneNetwork.from_proposals(proposals, self.probability_maps, self.image_size)

    def select_objects(
        self, calibration: Calibration, backend: Backend | None
    ) -> Iterable[Proposal]:
        """Return one proposal for each object, by descending score.

        The ablations have no `backend` for the scene network, and suppress overlaps greedily.
        """
        assert calibration.scene
        assert calibration.refined_joint
        if backend:
            return self.build_network(calibration).solve(backend, calibration.scene)
        proposals = [box.make_proposal(calibration) for box in self.boxes]
        return suppress_overlaps(proposals, calibration.refined_joint[0])


@dataclass(frozen=True, eq=False)
class RefinementStage:
    """Refines one image's vote peaks."""

    generator: ProposalGenerator
    refiner: ImageRefiner

    @classmethod
    def from_generator(cls, generator: ProposalGenerator) -> Self | None:
        """Return None unless the model has a refinement network, and a calibration for it."""
        evidence = generator.evidence
        if not (generator.model.calibration.scene and isinstance(evidence, RefinableEvidence)):
            return None
        refiner = evidence.make_refiner()
        return cls(generator, refiner) if refiner else None

    def select_probable_classes(self, class_indices: list[int]) -> list[int]:
        """Return the `class_indices` that some token may belong to, or else the most probable."""
        view_probabilities = self.refiner.features.compute_max_probabilities()
        probabilities = self.generator.model.compute_class_scores(view_probabilities)
        threshold = min(_MIN_CLASS_PROBABILITY, probabilities[class_indices].max())
        return [index for index in class_indices if probabilities[index] >= threshold]

    def refine_peaks(self, peaks: Sequence[VotePeak]) -> SceneProposals:
        """Refine the boxes twice, merge the duplicates, and solve the part network of each.

        The result does not depend on `min_score`, since even a low score affects its competitors.
        """
        peaks_by_view: dict[ShapeView, list[VotePeak]] = {}
        for rank, peak in enumerate(peaks):
            if rank < _MIN_PEAK_COUNT or peak.max_score > _NEGLIGIBLE_SCORE:
                peaks_by_view.setdefault(peak.view, []).append(peak)
        generator = self.generator
        boxes, probability_maps = list[RefinedBox](), dict[str, np.ndarray]()
        for view, view_peaks in peaks_by_view.items():
            view_index = generator.model.views.index(view)
            boxes += self._refine_view(view_index, view_peaks)
            probabilities = self.refiner.get_probabilities(view_index)
            probability_maps[view.label] = probability_maps.get(view.label, 0) + probabilities
        if generator.options.inference != "vote":
            backend = generator.options.backend()
            boxes = [
                replace(box, hypothesis=hypothesis)
                for box in boxes
                if (hypothesis := _find_best_hypothesis(box.peak, backend))
            ]
        return SceneProposals(boxes, probability_maps, generator.image_size)

    def refine_box(self, proposal: Proposal) -> Proposal:
        """Return `proposal` with a refined box. Its log odds and its parts are unchanged."""
        view_index = self.generator.model.views.index(proposal.peak.view)
        boxes = _refine_view_boxes(self.refiner, view_index, np.array([proposal.box]))[0]
        return replace(proposal, box=tuple(boxes[0].tolist()))

    def _refine_view(self, view_index: int, peaks: Sequence[VotePeak]) -> Iterator[RefinedBox]:
        view, evidence = peaks[0].view, peaks[0].evidence
        boxes = np.array([peak.box for peak in peaks])
        boxes, qualities = _refine_view_boxes(self.refiner, view_index, boxes)
        vote_scores = cast(_BoxScorer, evidence).compute_vote_scores(boxes).tolist()
        similarities = self.refiner.features.compute_similarities(boxes)
        penalties = np.interp(similarities, _NOVELTY_RANGE, (_NOVELTY_PENALTY, 0)).tolist()
        for row, (x0, y0, x1, y1) in enumerate(boxes.tolist()):
            peak = VotePeak(view, evidence, (x0, y0, x1, y1), vote_scores[row], max_score=1)
            yield RefinedBox(peak, qualities[row], penalties[row])


def _find_best_hypothesis(peak: VotePeak, backend: Backend | None) -> Hypothesis | None:
    network = Network(peak.view, peak.box, peak.evidence.find_candidates(peak.box))
    hypotheses = network.find_hypotheses(network.compute_beliefs(backend))
    return max(hypotheses, key=lambda hypothesis: hypothesis.score, default=None)


def _refine_view_boxes(
    refiner: ImageRefiner, view_index: int, boxes: np.ndarray
) -> tuple[np.ndarray, list[float]]:
    """Return the distinct (n, 4) refined boxes, and their quality logits."""
    boxes, qualities = _sort_by_quality(*refiner.refine_boxes(view_index, boxes))
    boxes = boxes[: max(np.count_nonzero(qualities > _MIN_QUALITY), 1)]
    boxes = boxes[[rows[0] for rows in cluster_boxes(boxes, _DUPLICATE_IOU)]]
    boxes, qualities = _sort_by_quality(*refiner.refine_boxes(view_index, boxes))
    clusters = list(cluster_boxes(boxes, _FUSION_IOU))
    fused_boxes = [
        np.average(boxes[rows], axis=0, weights=np.exp(qualities[rows] - qualities[rows[0]]))
        for rows in clusters
    ]
    return np.array(fused_boxes), [float(qualities[rows[0]]) for rows in clusters]


def _sort_by_quality(boxes: np.ndarray, qualities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-qualities, kind="stable")
    return boxes[order], qualities[order]
