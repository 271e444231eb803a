"""The training steps that the dense presets share, after each has fitted its part classifiers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from semx.boxes import get_unit_extent
from semx.detection.model import EvidenceModel, ImageEvidence, ShapeView
from semx.detection.scales import compute_detection_sizes
from semx.factors.errors import InvalidOptionError
from semx.factors.parts import PartLayout
from semx.presets.grid.box_regression import learn_box_regression
from semx.presets.grid.cell_weights import learn_cell_weights
from semx.presets.grid.held_out import HeldOutImage
from semx.presets.grid.part_grid import (
    DenseFeatures,
    GridEvidence,
    GridImageEvidence,
    PartClassifier,
    make_grid_layout,
)
from semx.presets.grid.potentials import learn_potentials
from semx.presets.grid.response_maps import ResponseMap
from semx.presets.grid.settings import GridSettings
from semx.training.folds import HELD_OUT_CLASS_COUNT
from semx.training.images import TrainingImage
from semx.training.training_set import TrainingSet
from semx.training.views import update_log_aspect_stds

type FeatureFunction[Classifier] = Callable[
    [Classifier, TrainingImage, Sequence[float]], DenseFeatures
]


@dataclass(frozen=True, eq=False)
class GridTrainer:
    """The `EvidenceTrainer` of the dense presets. All its models are fitted on construction."""

    layouts: Sequence[PartLayout]
    evidence_by_fold: dict[int | None, GridEvidence]
    held_out_responses: dict[TrainingImage, _CachedResponses]

    @classmethod
    def from_classifiers[Classifier: PartClassifier](
        cls,
        training_set: TrainingSet,
        classifiers: dict[int | None, Classifier],
        settings: GridSettings,
        compute_features: FeatureFunction[Classifier],
    ) -> Self:
        """Learn the cell weights and potentials, or reuse those of the base model.

        ``classifiers[None]`` is fitted on all images, and ``classifiers[k]`` without fold k.
        """
        priors = dict(zip(training_set.labels, training_set.priors, strict=True))
        box_statistics = np.array(
            [(view.log_aspect_std, priors[view.label].mean[2]) for view in training_set.views]
        ).reshape(-1, 2)
        responses: dict[TrainingImage, _CachedResponses] = {}
        network = None
        if (base_model := training_set.base_model) is None:
            views = training_set.make_shape_views(_scale_to_views(make_grid_layout(), training_set))
            responses = _compute_held_out_responses(
                training_set, views, classifiers, compute_features
            )
            default_model = GridEvidence(
                classifiers[None], settings.default_weights, box_statistics
            )
            images = [
                _make_held_out_image(image, image_responses, default_model, views)
                for image, image_responses in responses.items()
            ]
            workers, seed = training_set.workers, training_set.seed
            cell_weights, box_samples = learn_cell_weights(images, settings, workers, seed)
            cell_weights, layout = learn_potentials(
                images, cell_weights, np.array(settings.part_groups), workers, seed
            )
            cell_weights = learn_box_regression(images, box_samples, cell_weights, layout, workers)
        else:
            base_evidence, base_view = base_model.evidence, base_model.views[0]
            assert isinstance(base_evidence, GridEvidence)
            cell_weights, network = base_evidence.cell_weights, base_evidence.refinement_network
            layout = base_view.layout.scale_axes(1 / get_unit_extent(base_view.aspect))
            stds = update_log_aspect_stds(
                training_set.all_images, base_model.views, base_evidence.box_statistics[:, 0]
            )
            sizes = [base_model.priors[index].mean[2] for index in base_model.view_class_indices]
            box_statistics = np.concatenate([np.column_stack([stds, sizes]), box_statistics])
        evidence_by_fold = {
            fold_index: GridEvidence(classifier, cell_weights, box_statistics, network)
            for fold_index, classifier in classifiers.items()
        }
        return cls(_scale_to_views(layout, training_set), evidence_by_fold, responses)

    def fit_evidence(self, fold_index: int | None) -> EvidenceModel:
        return self.evidence_by_fold[fold_index]

    def compute_held_out_evidence(
        self, evidence_model: EvidenceModel, image: TrainingImage, sizes: Sequence[float]
    ) -> ImageEvidence:
        assert isinstance(evidence_model, GridEvidence)
        return GridImageEvidence(evidence_model, self.held_out_responses[image])


def get_base_classifier[Classifier](
    training_set: TrainingSet, classifier_type: type[Classifier]
) -> Classifier | None:
    """Return the part classifier of the model that classes are added to, if there is one."""
    if training_set.base_model is None:
        return None
    evidence = training_set.base_model.evidence
    if not (
        isinstance(evidence, GridEvidence) and isinstance(evidence.classifier, classifier_type)
    ):
        raise InvalidOptionError("adding classes needs the type of learner that trained the model")
    return evidence.classifier


def _scale_to_views(layout: PartLayout, training_set: TrainingSet) -> list[PartLayout]:
    """Scale the square `layout` to each view's aspect ratio."""
    return [layout.scale_axes(get_unit_extent(view.aspect)) for view in training_set.views]


@dataclass(frozen=True, eq=False)
class _CachedResponses:
    """The responses of the top-ranked classes, which use far less memory than the features."""

    view_scores: np.ndarray
    maps_by_view: dict[int, Sequence[ResponseMap]]
    sizes: Sequence[float]

    def compute_view_scores(self) -> np.ndarray:
        return self.view_scores

    def compute_response_maps(self, views: dict[int, ShapeView]) -> list[Sequence[ResponseMap]]:
        return [self.maps_by_view[view_index] for view_index in views]


def _compute_held_out_responses[Classifier](
    training_set: TrainingSet,
    views: Sequence[ShapeView],
    classifiers: dict[int | None, Classifier],
    compute_features: FeatureFunction[Classifier],
) -> dict[TrainingImage, _CachedResponses]:
    """Run each held-out image through the classifier that was fitted without it."""
    fold_indices = {
        image: fold_index for fold_index, fold in enumerate(training_set.folds) for image in fold
    }

    def compute_responses(task: tuple[Classifier, TrainingImage]) -> _CachedResponses:
        classifier, image = task
        image_size = np.array([image.width, image.height], float)
        sizes = compute_detection_sizes(training_set.priors, image_size, None, None) or [image.size]
        features = compute_features(classifier, image, sizes)
        view_scores = features.compute_view_scores()
        ranked_labels = dict.fromkeys(
            views[view_index].label for view_index in np.argsort(-view_scores, kind="stable")
        )
        top_labels = list(ranked_labels)[:HELD_OUT_CLASS_COUNT]
        top_views = {index: view for index, view in enumerate(views) if view.label in top_labels}
        maps_by_view = dict(zip(top_views, features.compute_response_maps(top_views), strict=True))
        return _CachedResponses(view_scores, maps_by_view, sizes)

    tasks = [(classifiers[fold_index], image) for image, fold_index in fold_indices.items()]
    results = training_set.workers.map(compute_responses, tasks, "Holding out images")
    return dict(zip(fold_indices, results, strict=True))


def _make_held_out_image(
    image: TrainingImage,
    responses: _CachedResponses,
    evidence_model: GridEvidence,
    views: Sequence[ShapeView],
) -> HeldOutImage:
    top_views = {view_index: views[view_index] for view_index in responses.maps_by_view}
    view_evidence = GridImageEvidence(evidence_model, responses).compute_view_evidence(top_views)
    is_scene = image.has_background and image.pasted_object is None
    return HeldOutImage(view_evidence, responses.sizes, image.annotations, is_scene)
