"""The two stages on one image: rank the classes, then search for the top-ranked ones."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from semx.boxes import clip_box, get_box_size
from semx.detection.competition import SceneNetwork
from semx.detection.model import ImageEvidence, LocationScalePrior, ShapeModel, scale_resolution
from semx.detection.options import SearchOptions
from semx.detection.proposals import Proposal, ProposalGenerator, VotePeak
from semx.detection.refinement import RefinementStage
from semx.detection.results import Classification, Detection
from semx.detection.scales import (
    STEPS_PER_OCTAVE,
    compute_classification_sizes,
    compute_detection_sizes,
)
from semx.detection.suppression import suppress_overlaps
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError

# One object has vote peaks at several sizes.
_PEAKS_PER_DETECTION = 2
# The best detection need not have one of the highest votes, even if `max_detections` is 1.
_MIN_PEAK_COUNT = 30
# Classification needs only the best box of each class.
_CLASSIFICATION_PEAK_COUNT = 5
# An upper bound on the shape stage's log odds for a class without a proposal.
_UNDETECTED_LOG_ODDS = -8.0
# A refined box may be this factor beyond `min_size` or `max_size`: one step of the searched sizes.
_SIZE_TOLERANCE = 2 ** (1 / STEPS_PER_OCTAVE)


@dataclass(frozen=True, eq=False)
class EvidenceSource:
    """An image's (width, height), and a function that computes its evidence for object sizes.

    If the features' resolution follows the smallest size, `min_size_factor` increases that size.
    """

    image_size: np.ndarray
    compute_evidence: Callable[[Sequence[float]], ImageEvidence]
    min_size_factor: float = 1.0

    @classmethod
    def from_image(cls, model: ShapeModel, image: np.ndarray, resolution: float = 1.0) -> Self:
        image_size = np.array(image.shape[1::-1], float)
        tile_ratio = model.get_tile_ratio(image_size)
        evidence, min_size_factor = model.evidence, 1 / resolution
        if resolution < 1 and (scaled_evidence := scale_resolution(evidence, resolution)):
            evidence, min_size_factor = scaled_evidence, 1.0
        return cls(
            image_size,
            lambda sizes: evidence.compute_evidence(image, sizes, tile_ratio),
            min_size_factor,
        )

    def select_sizes(self, sizes: list[float]) -> list[float]:
        """Return those of the ascending `sizes` that `min_size_factor` leaves, or the largest."""
        return [size for size in sizes if size >= self.min_size_factor * sizes[0]] or sizes[-1:]


@dataclass(frozen=True, eq=False)
class StageScores:
    """The class scores of each stage.

    Attributes
    ----------
    ranking_scores, shape_log_odds : (classes,) float64
    best_proposals : dict
        By class index, the proposal with `shape_log_odds`, for the classes that have one.
    refinement_stage : RefinementStage, optional
        For the boxes of `best_proposals`, which are not refined.
    """

    ranking_scores: np.ndarray
    shape_log_odds: np.ndarray
    best_proposals: dict[int, Proposal]
    refinement_stage: RefinementStage | None = None


def start_search(
    model: ShapeModel, source: EvidenceSource, options: SearchOptions, label: str | None = None
) -> tuple[ProposalGenerator, list[VotePeak]] | None:
    """Return the image's shape stage and its vote peaks, or None if no object fits in the image.

    If `label` is not None, only that class is searched.
    """
    sizes = source.select_sizes(_compute_search_sizes(model, source.image_size, options))
    if not sizes:
        return None
    evidence = source.compute_evidence(sizes)
    generator = ProposalGenerator(model, evidence, source.image_size, options)
    if label is not None:
        class_indices = [model.labels.index(label)]
    elif options.max_classes >= len(model.labels):
        class_indices = list(range(len(model.labels)))
    else:
        class_scores = model.compute_class_scores(evidence.compute_view_scores())
        class_indices = _get_top_indices(class_scores, len(class_scores))
        class_indices.sort(key=lambda index: not options.includes_label(model.labels[index]))
        del class_indices[options.max_classes :]
    if stage := RefinementStage.from_generator(generator):
        class_indices = stage.select_probable_classes(class_indices)
    max_peaks = max(_MIN_PEAK_COUNT, _PEAKS_PER_DETECTION * options.max_detections)
    return generator, generator.find_peaks(dict.fromkeys(class_indices, sizes), max_peaks)


def find_objects(
    model: ShapeModel, source: EvidenceSource, options: SearchOptions, label: str | None = None
) -> list[Proposal]:
    """Return one proposal for each object above `options.min_score`, by descending score.

    If `label` is not None, only that class is searched.
    """
    if (search := start_search(model, source, options, label)) is None:
        return []
    generator, peaks = search
    if stage := RefinementStage.from_generator(generator):
        objects = stage.refine_peaks(peaks).select_objects(model.calibration, options.backend())
        objects = (proposal for proposal in objects if _is_in_size_range(proposal, options))
    else:
        peaks = [peak for peak in peaks if peak.max_score >= options.min_score]
        regressed_proposals = list(map(_regress_box, generator.generate_proposals(peaks)))
        objects = suppress_overlaps(regressed_proposals, model.calibration.joint[0])
    proposals = (
        proposal
        for proposal in objects
        if options.includes_label(proposal.label)
        and get_box_size(clip_box(proposal.box, *source.image_size)) > 0
    )
    accepted_proposals = itertools.takewhile(
        lambda proposal: expit(proposal.log_odds) >= options.min_score, proposals
    )
    return list(itertools.islice(accepted_proposals, options.max_detections))


def build_scene_network(
    model: ShapeModel, source: EvidenceSource, options: SearchOptions
) -> SceneNetwork:
    """Return the network in which the proposals of all classes compete."""
    if (search := start_search(model, source, options)) is None:
        raise DataError("the image is smaller than the minimum object size, so it has no network")
    generator, peaks = search
    if (stage := RefinementStage.from_generator(generator)) is None:
        raise InvalidOptionError(
            "label is required: only a dinov2 model with box refinement has a network of the "
            "whole image"
        )
    return stage.refine_peaks(peaks).build_network(model.calibration)


def detect_objects(
    model: ShapeModel, source: EvidenceSource, options: SearchOptions
) -> list[Detection]:
    """Return the detections in an image, by descending score."""
    proposals = find_objects(model, source, options)
    return [make_detection(proposal, source.image_size) for proposal in proposals]


def compute_stage_scores(
    model: ShapeModel, source: EvidenceSource, options: SearchOptions
) -> StageScores:
    """Run both stages. The shape stage weights each box by its class's location-scale prior."""
    class_count, tile_ratio = len(model.labels), model.get_tile_ratio(source.image_size)

    def compute_sizes(priors: Sequence[LocationScalePrior]) -> list[float]:
        if options.min_size or options.max_size:
            return _compute_search_sizes(model, source.image_size, options)
        return compute_classification_sizes(priors, source.image_size, tile_ratio)

    sizes = source.select_sizes(compute_sizes(model.priors))
    if not sizes:
        return StageScores(np.zeros(class_count), np.full(class_count, _UNDETECTED_LOG_ODDS), {})
    evidence = source.compute_evidence(sizes)
    generator = ProposalGenerator(model, evidence, source.image_size, options)
    ranking_scores = model.compute_class_scores(evidence.compute_view_scores())
    sizes_by_class: dict[int, Sequence[float]] = {
        index: [size for size in compute_sizes([model.priors[index]]) if size >= sizes[0]]
        for index in _get_top_indices(ranking_scores, options.max_classes)
    }
    peaks = generator.find_peaks(sizes_by_class, _CLASSIFICATION_PEAK_COUNT, use_priors=True)
    shape_log_odds, best_proposals = np.full(class_count, -np.inf), {}
    for proposal in generator.generate_proposals(peaks):
        class_index = model.labels.index(proposal.label)
        log_priors = model.priors[class_index].compute_log_prior(
            np.array([proposal.peak.box]), source.image_size, tile_ratio
        )
        log_odds = proposal.log_odds + log_priors[0]
        if log_odds > shape_log_odds[class_index]:
            shape_log_odds[class_index], best_proposals[class_index] = log_odds, proposal
    min_log_odds = min(_UNDETECTED_LOG_ODDS, shape_log_odds[list(best_proposals)].min(initial=0))
    return StageScores(
        ranking_scores,
        shape_log_odds.clip(min=min_log_odds),
        best_proposals,
        RefinementStage.from_generator(generator),
    )


def classify_image(
    model: ShapeModel, source: EvidenceSource, options: SearchOptions
) -> Classification:
    """Combine the scores of both stages into the probability that each class is present."""
    stages = compute_stage_scores(model, source, options)
    shape_weight, ranking_weight, intercept = model.calibration.presence
    presence_log_odds = (
        shape_weight * stages.shape_log_odds + ranking_weight * stages.ranking_scores + intercept
    )

    def sort_scores(scores: np.ndarray, sort_keys: np.ndarray) -> dict[str, float]:
        class_indices = _get_top_indices(sort_keys, len(scores))
        return {model.labels[index]: float(scores[index]) for index in class_indices}

    shape_scores = sort_scores(expit(stages.shape_log_odds), stages.shape_log_odds)
    detected_labels = {proposal.label for proposal in stages.best_proposals.values()}
    detection = None
    if proposal := stages.best_proposals.get(int(presence_log_odds.argmax())):
        stage = stages.refinement_stage
        if stage and _is_in_size_range(refined_proposal := stage.refine_box(proposal), options):
            proposal = refined_proposal
        else:
            proposal = _regress_box(proposal)
        detection = make_detection(proposal, source.image_size)
    return Classification(
        sort_scores(expit(presence_log_odds), presence_log_odds),
        sort_scores(stages.ranking_scores, stages.ranking_scores),
        {label: score for label, score in shape_scores.items() if label in detected_labels},
        detection,
    )


def make_detection(proposal: Proposal, image_size: np.ndarray) -> Detection:
    """Convert `proposal` to a `Detection` whose box is clipped to the image."""
    part_positions = {}
    if proposal.hypothesis is not None:
        candidates = proposal.hypothesis.candidates
        positions = map(tuple, candidates.positions.tolist())
        part_positions = dict(zip(candidates.parts.tolist(), positions, strict=True))
    score, box = float(expit(proposal.log_odds)), clip_box(proposal.box, *image_size)
    return Detection(proposal.label, score, box, proposal.peak.view.name, part_positions)


def _regress_box(proposal: Proposal) -> Proposal:
    return replace(proposal, box=proposal.peak.evidence.regress_box(proposal.box))


def _is_in_size_range(proposal: Proposal, options: SearchOptions) -> bool:
    """Refinement can move a box of a searched size to an object of a very different size."""
    min_size, max_size = options.min_size or 0, options.max_size or math.inf
    return min_size / _SIZE_TOLERANCE <= get_box_size(proposal.box) <= max_size * _SIZE_TOLERANCE


def _compute_search_sizes(
    model: ShapeModel, image_size: np.ndarray, options: SearchOptions
) -> list[float]:
    tile_ratio = model.get_tile_ratio(image_size)
    return compute_detection_sizes(
        model.priors, image_size, options.min_size, options.max_size, tile_ratio
    )


def _get_top_indices(scores: np.ndarray, max_count: int) -> list[int]:
    return np.argsort(-scores, kind="stable")[:max_count].tolist()
