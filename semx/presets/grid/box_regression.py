"""The linear box regression, applied only as far as cross-validation shows that it helps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from semx.boxes import Box, compute_iou, get_unit_extent
from semx.detection.networks import Network
from semx.detection.options import SearchOptions
from semx.factors.parts import PartLayout
from semx.parallel.workers import Workers
from semx.presets.grid.held_out import NEGATIVE_IOU, HeldOutImage
from semx.presets.grid.part_grid import CellWeights, GridViewEvidence
from semx.training.folds import FOLD_COUNT

# The ridge penalty, which shrinks the regression toward no correction.
_REGULARIZATION = 200.0
# The factors on the regression's weights that are compared. A tie selects the smallest.
_SCALE_FACTORS = (0.0, 0.5, 1.0)
# The top peaks of an image that are matched to its objects: a base count, and more for each object.
_MIN_PEAK_COUNT = 30
_PEAKS_PER_OBJECT = 10


class RegressionSample(NamedTuple):
    """The (n, 227) features of boxes near one image's objects, and their (n, 4) edge offsets."""

    features: np.ndarray
    edge_offsets: np.ndarray


class DetectedObject(NamedTuple):
    """An object's box before regression, with its evidence and its true box."""

    evidence: GridViewEvidence
    box: Box
    true_box: Box


def learn_box_regression(
    images: Sequence[HeldOutImage],
    samples: Sequence[RegressionSample],
    cell_weights: CellWeights,
    layout: PartLayout,
    workers: Workers,
) -> CellWeights:
    """Return `cell_weights` with a regression on `samples`, one for each of `images` or none.

    The samples are peaks and jittered boxes, whereas detection regresses the boxes that the part
    network fits. The regression is therefore validated on those, with the square `layout`.
    """
    if sum(len(sample.features) > 0 for sample in samples) < 2:
        return cell_weights
    objects_by_image = workers.map(
        lambda image: _detect_objects(image, cell_weights, layout), images, "Validating boxes"
    )
    scale_factor = select_scale_factor(samples, list(objects_by_image))
    return replace(cell_weights, regression_weights=scale_factor * _fit_ridge(samples))


def select_scale_factor(
    samples: Sequence[RegressionSample], objects_by_image: Sequence[Sequence[DetectedObject]]
) -> float:
    """Return the factor with the highest mean IoU, each image under a regression without it."""
    image_indices = [index for index, sample in enumerate(samples) if len(sample.features)]
    total_ious = dict.fromkeys(_SCALE_FACTORS, 0.0)
    for fold_index in range(min(FOLD_COUNT, len(image_indices))):
        fold = image_indices[fold_index::FOLD_COUNT]
        weights = _fit_ridge([samples[index] for index in image_indices if index not in fold])
        for evidence, box, true_box in (obj for index in fold for obj in objects_by_image[index]):
            for factor in _SCALE_FACTORS:
                cell_weights = replace(evidence.cell_weights, regression_weights=factor * weights)
                regressed_box = replace(evidence, cell_weights=cell_weights).regress_box(box)
                total_ious[factor] += compute_iou(regressed_box, true_box).item()
    return max(total_ious, key=total_ious.__getitem__)


def _detect_objects(
    image: HeldOutImage, cell_weights: CellWeights, layout: PartLayout
) -> list[DetectedObject]:
    """Solve the network of the highest peak on each object, and return its best hypothesis."""
    annotations = [annotation for annotation in image.ground_truth if not annotation.difficult]
    if not annotations:
        return []
    peak_count = _MIN_PEAK_COUNT + _PEAKS_PER_OBJECT * len(annotations)
    view_peaks = [
        (evidence, boxes, evidence.compute_vote_scores(boxes))
        for evidence, boxes in image.find_top_peaks(cell_weights, peak_count)
        if len(boxes)
    ]
    backend, objects = SearchOptions().backend(), []
    for annotation in annotations:
        peaks = [
            (scores[row], evidence, tuple(boxes[row].tolist()))
            for evidence, boxes, scores in view_peaks
            if evidence.view.label == annotation.label
            for row in np.flatnonzero(compute_iou(annotation.box, boxes) > NEGATIVE_IOU)
        ]
        if not peaks:
            continue
        _, evidence, peak_box = max(peaks, key=lambda peak: peak[0])
        view_layout = layout.scale_axes(get_unit_extent(evidence.view.aspect))
        view = replace(evidence.view, layout=view_layout)
        network = Network(view, peak_box, evidence.find_candidates(peak_box))
        if hypotheses := list(network.find_hypotheses(network.compute_beliefs(backend))):
            box = max(hypotheses, key=lambda hypothesis: hypothesis.score).fit_box()
            objects.append(DetectedObject(evidence, box, annotation.box))
    return objects


def _fit_ridge(samples: Sequence[RegressionSample]) -> np.ndarray:
    """Return the ridge regression weights from the features and a constant to the edge offsets."""
    features, edge_offsets = map(np.concatenate, zip(*samples, strict=True))
    scales = np.append(np.full(features.shape[1] - 2, features[:, :-2].std()), [1, 1]) + 1e-6
    design_matrix = np.column_stack([features / scales, np.ones(len(features))])
    penalty = _REGULARIZATION * np.eye(design_matrix.shape[1])
    weights = np.linalg.solve(
        design_matrix.T @ design_matrix + penalty, design_matrix.T @ edge_offsets
    )
    return (weights / np.append(scales, 1)[:, None]).astype(np.float32)
