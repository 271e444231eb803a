"""The input of a preset's evidence learner, and the interfaces that the learner implements."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from semx.detection.model import (
    EvidenceModel,
    ImageEvidence,
    LocationScalePrior,
    ShapeModel,
    ShapeView,
)
from semx.factors.parts import PartLayout
from semx.parallel.workers import Workers
from semx.training.images import TrainingImage
from semx.training.views import ViewGroup


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training images, with their objects assigned to views.

    Attributes
    ----------
    folds : sequence of sequences of TrainingImage
        The groups of images to hold out, one at a time.
    base_model : ShapeModel, optional
        The model that is updated. Its views precede `views` in the result. `images` may contain
        objects of its classes, but `views` and `labels` cover only the new classes.
    retained_images : sequence of TrainingImage
        The recorded images of `base_model` that `images` do not replace. They have no pixels.
    """

    images: Sequence[TrainingImage]
    views: Sequence[ViewGroup]
    folds: Sequence[Sequence[TrainingImage]]
    mirror: bool
    workers: Workers
    seed: int
    base_model: ShapeModel | None = None
    retained_images: Sequence[TrainingImage] = ()

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(view.label for view in self.views))

    @functools.cached_property
    def priors(self) -> tuple[LocationScalePrior, ...]:
        """The location-scale prior of each of `labels`."""
        priors = fit_priors(self.images)
        return tuple(priors[label] for label in self.labels)

    @property
    def all_labels(self) -> tuple[str, ...]:
        """The labels of `base_model`, followed by `labels`."""
        return (self.base_model.labels if self.base_model else ()) + self.labels

    @property
    def all_priors(self) -> tuple[LocationScalePrior, ...]:
        """The prior of each of `all_labels`."""
        return (self.base_model.priors if self.base_model else ()) + self.priors

    @property
    def all_images(self) -> list[TrainingImage]:
        """`retained_images`, followed by `images`."""
        return [*self.retained_images, *self.images]

    @functools.cached_property
    def median_object_size(self) -> float:
        return float(np.median([obj.size for image in self.images for obj in image.objects]))

    def get_held_out_images(self, fold_index: int | None) -> frozenset[TrainingImage]:
        """Return the images of a fold, or no images if `fold_index` is None."""
        return frozenset(() if fold_index is None else self.folds[fold_index])

    def make_shape_views(self, layouts: Sequence[PartLayout]) -> tuple[ShapeView, ...]:
        """Combine each of `views` with its layout and its prior probability within its class."""
        max_fractions = dict.fromkeys(self.labels, 0.0)
        for view in self.views:
            max_fractions[view.label] = max(max_fractions[view.label], view.unmirrored_fraction)
        return tuple(
            ShapeView(
                view.label,
                view.name,
                view.aspect,
                layout,
                math.log(view.unmirrored_fraction / max_fractions[view.label]),
            )
            for view, layout in zip(self.views, layouts, strict=True)
        )


def fit_priors(images: Iterable[TrainingImage]) -> dict[str, LocationScalePrior]:
    """Return the location-scale prior of each class in `images`."""
    rows_by_label = defaultdict(list)
    for image in images:
        for obj in image.objects:
            rows_by_label[obj.label].append((*obj.box, image.width, image.height))
    return {
        label: LocationScalePrior.from_boxes(*np.hsplit(np.array(rows), [4]))
        for label, rows in rows_by_label.items()
    }


class EvidenceTrainer(Protocol):
    """The extracted features of a training set, and the part layouts that they define."""

    @property
    def layouts(self) -> Sequence[PartLayout]:
        """The layout of each view. Coordinates are offsets from the center, in object sizes."""

    def fit_evidence(self, fold_index: int | None) -> EvidenceModel:
        """Fit the evidence model without one fold, or on all images if `fold_index` is None."""

    def compute_held_out_evidence(
        self, evidence_model: EvidenceModel, image: TrainingImage, sizes: Sequence[float]
    ) -> ImageEvidence:
        """Return `EvidenceModel.compute_evidence` of a held-out image, from cached features."""


class EvidenceLearner(Protocol):
    """A preset's features and training settings."""

    def create_trainer(self, training_set: TrainingSet) -> EvidenceTrainer:
        """Extract the features of the training images."""
