"""Learning the weights from cell responses to a box's score."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

from semx.boxes import compute_iou, get_edge_scales
from semx.parallel.workers import Workers
from semx.presets.grid.box_regression import RegressionSample
from semx.presets.grid.held_out import HeldOutImage
from semx.presets.grid.part_grid import (
    BOX_FEATURE_COUNT,
    CELL_PARTS,
    CONTEXT_PART,
    NODE_COUNT,
    CellWeights,
)
from semx.presets.grid.response_maps import CELL_COUNT, CELLS_PER_SIDE, PART_COUNT
from semx.presets.grid.settings import GridSettings

# Each mining round takes at least this many top peaks from an image, under the previous weights.
_MIN_PEAKS_PER_IMAGE = 100
# Jittered boxes give the regression examples of every type of localization error.
_JITTERED_BOXES_PER_OBJECT = 16
# The standard deviation of a jittered edge's offset, in box sides.
_JITTER_STD = 0.16
# In box sides. It is below 0.5, so that opposite edges cannot cross.
_MAX_JITTER = 0.45
# Bounds the time for a crowded image.
_MAX_OBJECTS_PER_IMAGE = 100
# The prior precision of a change that a group of cells shares, in units of training boxes.
_SHARED_REGULARIZATION = 10.0
# The prior precision of a change to a single weight, which overfits more easily.
_INDIVIDUAL_REGULARIZATION = 1000.0
# A fixed number of damped steps keeps the time predictable.
_NEWTON_STEP_COUNT = 12
# This weight is not fitted, since it selects the peaks that the other weights are fitted on.
_DEFAULT_ASPECT_PENALTY_WEIGHT = -0.25
# Above the other parts' cost of 1, so that negative context evidence is not marked as missing.
_CONTEXT_MISSING_COST = 6
# The data counts as scenes if more than this fraction of its positive images are scenes.
_MIN_SCENE_FRACTION = 0.7


def make_cell_weights(
    matching_weight: float, other_weight: float, context_weight: float
) -> CellWeights:
    """Return untrained weights, without box regression.

    A cell inside the box gives `matching_weight` to its part's channel and `other_weight` to the
    other channels. A cell of the ring gives `context_weight` to every channel.
    """
    weights = np.where(CELL_PARTS[:, None] == np.arange(PART_COUNT), matching_weight, other_weight)
    weights[CELL_PARTS == CONTEXT_PART] = context_weight
    return CellWeights(
        weights=weights.astype(np.float32),
        size_weight=0.0,
        aspect_penalty_weight=_DEFAULT_ASPECT_PENALTY_WEIGHT,
        part_weights=np.ones(NODE_COUNT),
        missing_costs=np.append(np.ones(PART_COUNT), _CONTEXT_MISSING_COST),
        regression_weights=np.zeros((BOX_FEATURE_COUNT + 1, 4), np.float32),
    )


def learn_cell_weights(
    images: Sequence[HeldOutImage], settings: GridSettings, workers: Workers, seed: int
) -> tuple[CellWeights, list[RegressionSample]]:
    """Fit the cell weights by logistic regression with hard negative mining.

    Also returns each image's mined boxes for the box regression, or none if it does not apply.
    """
    default_weights = settings.default_weights
    if not images or sum(len(image.ground_truth) for image in images) < settings.min_object_count:
        return default_weights, []
    scene_fraction = np.mean([image.is_scene for image in images if image.ground_truth])
    has_scenes = bool(scene_fraction > _MIN_SCENE_FRACTION)
    prior_mean = np.append(default_weights.weights, 0)
    prior_covariance = _make_prior_covariance(settings.fit_interior_cells, has_scenes)
    cell_weights, samples = default_weights, list[tuple[np.ndarray, ...]]()
    for round_index in range(settings.mining_round_count):
        sample_boxes = functools.partial(
            _sample_boxes, cell_weights, settings.peaks_per_object, (seed, round_index)
        )
        samples += workers.map(sample_boxes, list(enumerate(images)), "Learning part weights")
        features, soft_labels, edge_offsets, is_peak = (
            np.concatenate(arrays) for arrays in zip(*samples, strict=True)
        )
        if not soft_labels.any():
            return default_weights, []
        # The last feature is the aspect penalty, which is not fitted.
        fit_mask = is_peak | settings.fit_jittered_boxes
        weights = _fit_soft_logistic_regression(
            features[fit_mask, :-1], soft_labels[fit_mask], prior_mean, prior_covariance
        )
        cell_weights = replace(
            cell_weights,
            weights=weights[:-1].reshape(CELL_COUNT, PART_COUNT).astype(np.float32),
            size_weight=max(float(weights[-1]), 0.0),
        )
        if settings.scale_aspect_penalty:
            gain = float(
                np.vdot(cell_weights.weights, default_weights.weights)
                / np.square(default_weights.weights).sum()
            )
            cell_weights = replace(
                cell_weights,
                aspect_penalty_weight=default_weights.aspect_penalty_weight * max(gain, 0),
            )
    if not (has_scenes or settings.regress_boxes_on_crops):
        return cell_weights, []
    # `samples` has an entry for each image in each round.
    image_indices = np.arange(len(samples)).repeat([len(sample[0]) for sample in samples])
    masks = ((soft_labels > 0) & (image_indices % len(images) == i) for i in range(len(images)))
    return cell_weights, [RegressionSample(features[mask], edge_offsets[mask]) for mask in masks]


def _sample_boxes(
    cell_weights: CellWeights,
    peaks_per_object: int,
    seed: tuple[int, int],
    indexed_image: tuple[int, HeldOutImage],
) -> tuple[np.ndarray, ...]:
    """Sample top peaks and jittered ground-truth boxes.

    Returns each box's features, its soft label, the offsets of its edges to the nearest object's,
    and whether it is a peak.
    """
    image_index, image = indexed_image
    annotations = [annotation for annotation in image.ground_truth if not annotation.difficult]
    annotations = annotations[:_MAX_OBJECTS_PER_IMAGE]
    rng = np.random.default_rng([*seed, image_index])
    peak_count = max(_MIN_PEAKS_PER_IMAGE, peaks_per_object * len(annotations))
    view_peaks = image.find_top_peaks(cell_weights, peak_count)
    boxes_by_view = dict(view_peaks)
    for annotation in annotations:
        true_box = np.array([annotation.box])
        class_evidence = [
            evidence for evidence in boxes_by_view if evidence.view.label == annotation.label
        ]
        if class_evidence:
            best_evidence = max(
                class_evidence, key=lambda evidence: evidence.compute_vote_scores(true_box)[0]
            )
            jitter = rng.normal(0, _JITTER_STD, (_JITTERED_BOXES_PER_OBJECT, 4))
            boxes = true_box + jitter.clip(-_MAX_JITTER, _MAX_JITTER) * get_edge_scales(true_box)
            boxes = boxes.clip(0, np.tile(best_evidence.image_size, 2))
            boxes_by_view[best_evidence] = np.vstack([boxes_by_view[best_evidence], boxes])
    view_samples = []
    for evidence, peak_boxes in view_peaks:
        label, boxes = evidence.view.label, boxes_by_view[evidence]
        true_boxes = image.get_class_boxes(label)
        targets = (
            true_boxes[compute_iou(boxes, true_boxes).argmax(axis=1)] if len(true_boxes) else boxes
        )
        view_samples.append(
            (
                evidence.compute_box_features(boxes),
                image.compute_soft_labels(label, boxes),
                (targets - boxes) / get_edge_scales(boxes),
                np.arange(len(boxes)) < len(peak_boxes),
            )
        )
    return tuple(np.concatenate(arrays) for arrays in zip(*view_samples, strict=True))


def _fit_soft_logistic_regression(
    features: np.ndarray, targets: np.ndarray, prior_mean: np.ndarray, prior_covariance: np.ndarray
) -> np.ndarray:
    """Return the MAP weights under a Gaussian prior, by Newton's method, without the intercept."""
    centered_features = features - features.mean(axis=0)
    response_std = centered_features[:, :-1].std() + 1e-6
    scales = np.append(np.full(len(prior_mean) - 1, response_std), 1).astype(np.float32)
    design_matrix = np.column_stack(
        [centered_features / scales, np.ones(len(features), np.float32)]
    )
    prior_precision = block_diag(np.linalg.inv(prior_covariance), 0.1)
    scaled_mean, weights = np.append(prior_mean * scales, 0), np.zeros(len(prior_mean) + 1)
    for _ in range(_NEWTON_STEP_COUNT):
        probabilities = expit(design_matrix @ weights.astype(np.float32))
        # The constant damps the step where the probabilities saturate.
        curvatures = probabilities * (1 - probabilities) + np.float32(0.005)
        hessian = (design_matrix.T * curvatures) @ design_matrix
        residuals = (probabilities - targets).astype(np.float32)
        gradient = design_matrix.T @ residuals + prior_precision @ (weights - scaled_mean)
        weights -= np.linalg.solve(hessian + prior_precision, gradient)
    return weights[:-1] / scales


def _make_prior_covariance(fit_interior_cells: bool, has_scenes: bool) -> np.ndarray:
    """Return the prior covariance of the cell weights and the size weight.

    Weights are correlated if their cells are in the same ring, at the same distance from the part.
    """
    cell_positions = np.stack(np.divmod(np.arange(CELL_COUNT), CELLS_PER_SIDE), axis=1)
    cell_positions -= CELLS_PER_SIDE // 2
    part_positions = np.stack(np.divmod(np.arange(PART_COUNT), 3), axis=1) - 1
    squared_distances = np.square(cell_positions[:, None] - part_positions).sum(axis=2).clip(max=5)
    group_indices = np.abs(cell_positions).max(axis=1, keepdims=True) * 6 + squared_distances
    group_masks = (group_indices.ravel() == np.unique(group_indices)[:, None]).astype(float)
    variances = np.ones(CELL_COUNT * PART_COUNT)
    if not fit_interior_cells:
        # Only scenes show an object's real surroundings. The interior cells share one gain.
        variances = (CELL_PARTS == CONTEXT_PART).repeat(PART_COUNT) * has_scenes + 1e-4
        group_masks = np.vstack([group_masks * variances, squared_distances.ravel() == 0])
    cell_covariance = (
        group_masks.T @ group_masks / _SHARED_REGULARIZATION
        + np.diag(variances) / _INDIVIDUAL_REGULARIZATION
    )
    # Crops contain no information about the size of objects in scenes.
    return block_diag(cell_covariance, (1 if has_scenes else 1e-6) / _SHARED_REGULARIZATION)
