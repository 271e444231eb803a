"""Adding the box refinement network to the ``dinov2`` preset's evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from semx.boxes import contains_points
from semx.data.dataset import Annotation
from semx.detection.model import EvidenceModel, ImageEvidence
from semx.detection.proposals import select_peaks
from semx.detection.scales import compute_detection_sizes
from semx.factors.parts import PartLayout
from semx.presets.dinov2.token_classifier import TokenClassifier, TokenFeatures
from semx.presets.grid.part_grid import GridEvidence, GridImageEvidence
from semx.presets.grid.trainer import GridTrainer
from semx.refinement.fine_tuning import fine_tune_network
from semx.refinement.tasks import Task
from semx.training.images import TrainingImage
from semx.training.training_set import TrainingSet

# The vote peaks of a class that fine-tuning samples from: a constant, and more for each object.
_MIN_PROPOSAL_COUNT = 4
_PROPOSALS_PER_OBJECT = 8

type FeatureFunction = Callable[[TokenClassifier, TrainingImage], TokenFeatures]


@dataclass(frozen=True, eq=False)
class TokenTrainer:
    """The `EvidenceTrainer` of the ``dinov2`` preset."""

    layouts: Sequence[PartLayout]
    evidence_by_fold: dict[int | None, GridEvidence]
    get_features: FeatureFunction

    @classmethod
    def from_grid_trainer(
        cls,
        trainer: GridTrainer,
        training_set: TrainingSet,
        images: Sequence[TrainingImage],
        get_features: FeatureFunction,
    ) -> Self:
        """Fine-tune the network on `images`. An update keeps that of the base model, if any."""
        base_model, folds = training_set.base_model, training_set.folds
        aspects = [view.aspect for view in base_model.views] if base_model else []
        aspects += [view.aspect for view in training_set.views]
        evidence_by_fold = {
            index: _extend_aspect_range(evidence, np.log(aspects))
            for index, evidence in trainer.evidence_by_fold.items()
        }
        if base_model:
            return cls(trainer.layouts, evidence_by_fold, get_features)
        fold_indices = {image: index for index, fold in enumerate(folds) for image in fold}

        def make_tasks(image: TrainingImage) -> list[Task]:
            evidence = evidence_by_fold[fold_indices.get(image)]
            features = get_features(_get_classifier(evidence), image)
            return _make_tasks(image, evidence, features, training_set, trainer.layouts)

        workers = training_set.workers
        tasks_by_image = dict(
            zip(images, workers.map(make_tasks, images, "Proposing boxes"), strict=True)
        )
        # Each group costs a run of fine-tuning, so the folds form at most two.
        groups = [
            {image for fold in folds[start::2] for image in fold}
            for start in range(min(len(folds), 2))
        ]
        network, group_networks = fine_tune_network(
            tasks_by_image, groups, workers, training_set.seed
        )
        evidence_by_fold = {
            index: replace(
                evidence,
                refinement_network=network if index is None else group_networks[index % 2],
            )
            for index, evidence in evidence_by_fold.items()
        }
        return cls(trainer.layouts, evidence_by_fold, get_features)

    def fit_evidence(self, fold_index: int | None) -> EvidenceModel:
        return self.evidence_by_fold[fold_index]

    def compute_held_out_evidence(
        self, evidence_model: EvidenceModel, image: TrainingImage, sizes: Sequence[float]
    ) -> ImageEvidence:
        assert isinstance(evidence_model, GridEvidence)
        features = self.get_features(_get_classifier(evidence_model), image)
        return GridImageEvidence(evidence_model, features)


def _get_classifier(evidence: GridEvidence) -> TokenClassifier:
    assert isinstance(evidence.classifier, TokenClassifier)
    return evidence.classifier


def _extend_aspect_range(evidence: GridEvidence, log_aspects: np.ndarray) -> GridEvidence:
    """With rotation, let the search of two standard deviations reach each view's inverse aspect."""
    if not _get_classifier(evidence).is_rotation_invariant:
        return evidence
    box_statistics = evidence.box_statistics.copy()
    box_statistics[:, 0] = np.maximum(box_statistics[:, 0], np.abs(log_aspects))
    return replace(evidence, box_statistics=box_statistics)


def _make_tasks(
    image: TrainingImage,
    evidence: GridEvidence,
    features: TokenFeatures,
    training_set: TrainingSet,
    layouts: Sequence[PartLayout],
) -> list[Task]:
    """Return a task for each class in `image`, and for the top-ranked class that is absent."""
    views, labels = training_set.make_shape_views(layouts), {obj.label for obj in image.objects}
    ranked_views = np.argsort(-features.compute_view_scores()).tolist()
    view_indices = [index for index in ranked_views if views[index].label in labels]
    view_indices += [index for index in ranked_views if views[index].label not in labels][:1]
    selected_views = {index: views[index] for index in view_indices}
    view_evidence = GridImageEvidence(evidence, features).compute_view_evidence(selected_views)
    sizes = compute_detection_sizes(training_set.priors, features.image_size, None, None)
    orientation_count = 8 if features.classifier.is_rotation_invariant else 1 + training_set.mirror
    tasks = []
    for view_index, single_evidence in zip(view_indices, view_evidence, strict=True):
        annotations = [item for item in image.annotations if item.label == views[view_index].label]
        boxes, scores = single_evidence.find_peaks(sizes or [image.size])
        boxes = _remove_crowd_boxes(boxes[np.argsort(-scores, kind="stable")], annotations)
        max_count = _MIN_PROPOSAL_COUNT + _PROPOSALS_PER_OBJECT * len(annotations)
        task = Task(
            features.region_sampler,
            features.compute_evidence_fields(view_index),
            np.array([annotation.box for annotation in annotations], float).reshape(-1, 4),
            np.array([annotation.difficult for annotation in annotations], bool),
            orientation_count,
            boxes[select_peaks(boxes, np.zeros(len(boxes), np.int64), max_count)],
        )
        tasks.append(task)
    return tasks


def _remove_crowd_boxes(boxes: np.ndarray, annotations: Sequence[Annotation]) -> np.ndarray:
    """Remove the (n, 4) `boxes` centered in a crowd, whose objects would count as background."""
    for annotation in annotations:
        if annotation.crowd:
            boxes = boxes[~contains_points(annotation.box, (boxes[:, :2] + boxes[:, 2:]) / 2)]
    return boxes
