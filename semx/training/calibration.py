"""Calibrating scores to probabilities, on held-out training images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from semx.boxes import compute_iou, get_box_size
from semx.data.dataset import Annotation
from semx.detection.model import Calibration, ShapeModel
from semx.detection.options import MAX_DETECTIONS, SearchOptions
from semx.detection.pipeline import EvidenceSource, compute_stage_scores, find_objects, start_search
from semx.detection.proposals import Proposal, VotePeak
from semx.detection.refinement import RefinementStage, SceneProposals
from semx.inference import configure
from semx.metrics.matching import Outcome, match_boxes
from semx.parallel.workers import Workers
from semx.training.folds import HELD_OUT_CLASS_COUNT

# The precision of the prior around the default calibration. A few images cannot override it.
_PRIOR_PRECISION = 2.0
# The prior's scale for the intercept, in log odds. Each weight's scale is its default value.
_INTERCEPT_PRIOR_SCALE = 3.0
# Each weight keeps this fraction of its default, so that probability increases with the score.
_MIN_WEIGHT_FRACTION = 0.05
# Only the false positives with the highest scores affect the fit.
_FALSE_POSITIVES_PER_IMAGE = 8
# A test scene is assumed to have at least this many times the area of its objects.
_SCENE_AREA_RATIO = 10.0
# A refined box's target rises from 0 to 1 over these IoUs, so that tighter boxes score higher.
_SOFT_TARGET_IOU_RANGE = (0.4, 0.7)
# The mean quality logit of the true positives for which a default calibration is meant.
_TYPICAL_QUALITY = 1.0
# However poor the model, a detection above the default threshold has at least this probability.
_MIN_THRESHOLD_PROBABILITY = 0.25


@dataclass(frozen=True, eq=False)
class CalibrationImage:
    """A held-out image, with a model that was trained without it."""

    model: ShapeModel
    source: EvidenceSource
    ground_truth: Sequence[Annotation]
    is_pasted: bool
    is_crop: bool


def fit_calibration(
    images: Sequence[CalibrationImage], default: Calibration, workers: Workers
) -> Calibration:
    """Fit the regressions in pipeline order, each with the results of the previous ones."""
    box_images = select_box_images(images)
    # Without `scene`, the search skips the refinement stage.
    calibration = replace(default, scene=None)
    vote = _fit_box_log_odds(_apply_calibration(box_images, calibration), "vote", workers)
    calibration = replace(calibration, vote=vote or default.vote)
    joint = _fit_box_log_odds(_apply_calibration(box_images, calibration), "trbp", workers)
    calibration = replace(calibration, joint=joint or default.joint, scene=default.scene)
    if calibration.scene:
        calibration = _fit_refinement(
            _apply_calibration(box_images, calibration), calibration, workers
        )
    images = _apply_calibration(images, calibration)
    return replace(calibration, presence=_fit_presence_log_odds(images, default.presence, workers))


def select_box_images(images: Sequence[CalibrationImage]) -> list[CalibrationImage]:
    """Omit the crops if there are pasted scenes, since an object scores higher in a tight crop."""
    has_pasted_images = any(image.is_pasted for image in images)
    return [image for image in images if not (has_pasted_images and image.is_crop)]


def _apply_calibration(
    images: Sequence[CalibrationImage], calibration: Calibration
) -> list[CalibrationImage]:
    return [replace(image, model=replace(image.model, calibration=calibration)) for image in images]


def _make_search_options(image: CalibrationImage, inference: str) -> SearchOptions:
    max_detections = min(_FALSE_POSITIVES_PER_IMAGE + 2 * len(image.ground_truth), MAX_DETECTIONS)
    return SearchOptions(inference, 0, max_detections, HELD_OUT_CLASS_COUNT)


def _fit_box_log_odds(
    images: Sequence[CalibrationImage], inference: str, workers: Workers
) -> tuple[float, float] | None:
    """Return the slope and intercept that predict true positives from the scores of `inference`."""
    if not images:
        return None
    calibration = images[0].model.calibration
    slope, intercept = calibration.vote if inference == "vote" else calibration.joint

    def detect(image: CalibrationImage) -> list[Proposal]:
        proposals = find_objects(image.model, image.source, _make_search_options(image, inference))
        scores = [
            item.hypothesis.score if item.hypothesis else item.peak.vote_score for item in proposals
        ]
        return [
            replace(proposal, log_odds=slope * score + intercept)
            for proposal, score in zip(proposals, scores, strict=True)
        ]

    detections = list(workers.map(detect, images, "Calibrating boxes"))
    # The vote's log odds select the peaks, and are not compared with the default threshold.
    gain, bias = _fit_detection_scores(images, detections, balance_errors=inference != "vote")
    return gain * slope, gain * intercept + bias


def _fit_refinement(
    images: Sequence[CalibrationImage], default: Calibration, workers: Workers
) -> Calibration:
    """Fit the log odds of the refined boxes, and then those of the scene network's beliefs."""

    def refine(image: CalibrationImage) -> tuple[SceneProposals, np.ndarray] | None:
        """Return the boxes, and rows of (vote, joint score, quality, target, weight)."""
        search = start_search(image.model, image.source, _make_search_options(image, "trbp"))
        if not (search and (stage := RefinementStage.from_generator(search[0]))):
            return None
        scene = stage.refine_peaks(search[1])
        rows = [
            (box.peak.vote_score, *box.features, *_label_box(box.peak, image.ground_truth))
            for box in scene.boxes
        ]
        return scene, np.array(rows).reshape(-1, 5)

    results = dict(zip(images, workers.map(refine, images, "Calibrating scenes"), strict=True))
    if not (scenes := {image: result for image, result in results.items() if result}):
        return default
    vote_scores, joint_scores, qualities, targets, weights = np.concatenate(
        [table for _, table in scenes.values()]
    ).T

    # On easy data any compact object has a high quality, which then is no evidence for the class.
    mean_quality = np.average(qualities, weights=targets + 1e-9) if len(targets) else 0
    quality_offset = max(float(mean_quality) - _TYPICAL_QUALITY, 0)

    def fit(scores: np.ndarray, prior: tuple[float, ...] | None) -> tuple[float, float, float]:
        assert prior is not None
        slope, quality_weight, intercept = prior
        features = np.column_stack([slope * scores + intercept, qualities - quality_offset])
        gain, quality_weight, bias = fit_logistic_regression(
            features, targets, (1, quality_weight, 0), weights
        )
        return (
            gain * slope,
            quality_weight,
            gain * intercept + bias - quality_weight * quality_offset,
        )

    calibration = replace(
        default,
        refined_vote=fit(vote_scores, default.refined_vote),
        refined_joint=fit(joint_scores, default.refined_joint),
    )
    backend = configure("trbp")
    detections = [
        scene.build_network(calibration).solve(backend, (1, 0)) for scene, _ in scenes.values()
    ]
    scene_weights = _fit_detection_scores(list(scenes), detections, balance_errors=True)
    return replace(calibration, scene=scene_weights)


def _label_box(peak: VotePeak, ground_truth: Sequence[Annotation]) -> tuple[float, float]:
    """Return a target from 0 to 1, and a weight that is 0 on a difficult object or in a crowd."""
    annotations = [item for item in ground_truth if item.label == peak.view.label]
    if not annotations:
        return 0, 1
    if match_boxes([peak.box], annotations)[0] == Outcome.IGNORED:
        return 0, 0
    ious = compute_iou(peak.box, [annotation.box for annotation in annotations])[0]
    return float(np.interp(ious.max(), _SOFT_TARGET_IOU_RANGE, (0, 1))), 1


def _fit_detection_scores(
    images: Sequence[CalibrationImage],
    detections: Sequence[Sequence[Proposal]],
    *,
    balance_errors: bool,
) -> tuple[float, float]:
    """Return the gain and bias on the log odds of each image's sorted `detections`.

    They give the probability of a true positive. With `balance_errors`, the bias then moves the
    threshold of the best F1, which is half that F1 (Lipton et al. 2014), to a score of 0.5.
    """
    log_odds, targets, weights = tabulate_detections(images, detections)
    gain, bias = fit_logistic_regression(log_odds[:, None], targets, (1.0, 0.0), weights)
    object_count = sum(not item.difficult for image in images for item in image.ground_truth)
    if balance_errors and object_count:
        best_f1 = (2 * targets.cumsum() / (object_count + weights.cumsum())).max(initial=0)
        bias -= float(logit(max(best_f1 / 2, _MIN_THRESHOLD_PROBABILITY)))
    return gain, bias


def tabulate_detections(
    images: Sequence[CalibrationImage], detections: Sequence[Sequence[Proposal]]
) -> np.ndarray:
    """Return three rows: the descending log odds, 1 for a true positive, and the sample weights."""
    negative_weight, rows = _compute_negative_image_weight(images), []
    for image, proposals in zip(images, detections, strict=True):
        for label in sorted({proposal.label for proposal in proposals}):
            class_proposals = [proposal for proposal in proposals if proposal.label == label]
            outcomes = match_boxes(
                [proposal.box for proposal in class_proposals],
                [annotation for annotation in image.ground_truth if annotation.label == label],
            )
            weight = 1 if image.ground_truth else negative_weight
            rows += [
                (proposal.log_odds, outcome == Outcome.TRUE_POSITIVE, weight)
                for proposal, outcome in zip(class_proposals, outcomes, strict=True)
                if outcome != Outcome.IGNORED
            ]
    return np.array(sorted(rows, reverse=True)).reshape(-1, 3).T


def _compute_negative_image_weight(images: Sequence[CalibrationImage]) -> float:
    """Return the weight of negative images that brings the total area to `_SCENE_AREA_RATIO`."""
    object_sizes = [
        get_box_size(annotation.box) for image in images for annotation in image.ground_truth
    ]
    total_area = sum(image.source.image_size.prod() for image in images)
    negative_area = sum(
        image.source.image_size.prod() for image in images if not image.ground_truth
    )
    if not negative_area:
        return 1.0
    missing_area = _SCENE_AREA_RATIO * np.square(object_sizes).sum() - total_area
    return min(1 + max(missing_area, 0) / negative_area, _SCENE_AREA_RATIO)


def _fit_presence_log_odds(
    images: Sequence[CalibrationImage], default: tuple[float, float, float], workers: Workers
) -> tuple[float, float, float]:
    """Return the weights and intercept that predict a class's presence from both stages."""

    def label_classes(image: CalibrationImage) -> np.ndarray:
        options = SearchOptions(max_classes=HELD_OUT_CLASS_COUNT)
        stages = compute_stage_scores(image.model, image.source, options)
        labels = [annotation.label for annotation in image.ground_truth]
        is_present = np.isin(image.model.labels, labels)
        return np.column_stack([stages.shape_log_odds, stages.ranking_scores, is_present])

    # The location of a pasted object does not follow its class's prior.
    real_images = [image for image in images if not image.is_pasted]
    tables = workers.map(label_classes, real_images, "Calibrating classes")
    table = np.concatenate([np.empty((0, 3)), *tables])
    shape_weight, ranking_weight, intercept = fit_logistic_regression(
        table[:, :2], table[:, 2], default
    )
    return shape_weight, ranking_weight, intercept


def fit_logistic_regression(
    features: np.ndarray,
    targets: np.ndarray,
    prior: Sequence[float],
    sample_weights: np.ndarray | float = 1.0,
) -> list[float]:
    """Return positive weights followed by an intercept, regularized toward `prior`.

    scikit-learn regularizes toward zero only, and fails when all `targets` are equal.
    """
    design_matrix = np.column_stack([features, np.ones(len(features))])
    prior_mean = np.array(prior, float)
    prior_scales = np.append(prior_mean[:-1], _INTERCEPT_PRIOR_SCALE)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds, z_scores = design_matrix @ parameters, (parameters - prior_mean) / prior_scales
        log_likelihood = np.sum(sample_weights * (log_expit(-log_odds) + targets * log_odds))
        gradient = (
            design_matrix.T @ (sample_weights * (expit(log_odds) - targets))
            + _PRIOR_PRECISION * z_scores / prior_scales
        )
        return _PRIOR_PRECISION * z_scores @ z_scores / 2 - log_likelihood, gradient

    bounds = [(_MIN_WEIGHT_FRACTION * weight, None) for weight in prior_mean[:-1]] + [(None, None)]
    return minimize(compute_loss, prior_mean, jac=True, bounds=bounds).x.tolist()
