"""Training the shape model, from a data set to a calibrated model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from semx.data.dataset import Dataset
from semx.data.history import TrainingHistory
from semx.detection.model import ShapeModel, ShapeView
from semx.detection.pipeline import EvidenceSource
from semx.detection.recognizer import SHAPE_MODEL_NAME, ShapeRecognizer
from semx.parallel.workers import Workers
from semx.training.augmentation.collages import add_pasted_objects, merge_crops_into_mosaics
from semx.training.augmentation.negatives import add_synthetic_negatives
from semx.training.calibration import CalibrationImage, fit_calibration, select_box_images
from semx.training.changes import record_history
from semx.training.class_offsets import apply_class_offsets, fit_class_offset, list_rare_labels
from semx.training.folds import HELD_OUT_CLASS_COUNT, make_held_out_folds
from semx.training.images import TrainingImage, count_objects, load_training_images
from semx.training.preset import Preset
from semx.training.report import TrainingReport
from semx.training.tiles import TiledImages
from semx.training.training_set import EvidenceTrainer, TrainingSet
from semx.training.views import group_views


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """A trained or updated shape model, with its history and its report."""

    recognizer: ShapeRecognizer
    history: TrainingHistory
    report: TrainingReport


@dataclass(frozen=True)
class ShapeLearner:
    """The shape model's implementation of `semx.training.protocols.Learner`."""

    preset: Preset
    graph: str = "delaunay"

    @property
    def name(self) -> str:
        return SHAPE_MODEL_NAME

    def fit(self, dataset: Dataset, mirror: bool, workers: Workers, seed: int) -> ShapeRecognizer:
        """Train and calibrate a model on every class in `dataset`."""
        return self.train(load_tiled_images(dataset, workers), mirror, workers, seed).recognizer

    def train(self, data: TiledImages, mirror: bool, workers: Workers, seed: int) -> TrainingResult:
        """Run `fit` on loaded images, and measure the model on the held-out ones."""
        training_set = build_training_set(
            data.tiles,
            mirror,
            workers,
            seed,
            held_out_objects=self.preset.held_out_objects,
            split_views=self.preset.split_views,
            use_synthetic_negatives=self.preset.use_synthetic_negatives,
        )
        with workers.enter_task_context():
            trainer = self.preset.learner.create_trainer(training_set)
            model = ShapeRecognizer(
                preset=self.preset.name,
                labels=training_set.labels,
                priors=training_set.priors,
                views=make_views(training_set, trainer, self.graph),
                evidence=trainer.fit_evidence(None),
                calibration=self.preset.calibration,
                graph=self.graph,
                tile_size=data.tile_size,
            )
            held_out_images = _make_calibration_images(model, trainer, training_set)
            calibration = fit_calibration(
                list(held_out_images.values()), model.calibration, workers
            )
        model = replace(model, calibration=calibration)
        # Held-out images have the responses of a limited number of classes.
        if self.preset.offset_rare_classes and len(model.labels) <= HELD_OUT_CLASS_COUNT:
            images = select_box_images(
                [
                    replace(image, model=replace(image.model, calibration=calibration))
                    for image in held_out_images.values()
                ]
            )
            labels = list_rare_labels(count_objects(data.images))
            offsets = {label: fit_class_offset(images, label, workers) for label in labels}
            model = replace(model, views=apply_class_offsets(model, offsets))
        real_images = [
            replace(held_out_image, model=replace(model, evidence=held_out_image.model.evidence))
            for image, held_out_image in held_out_images.items()
            if not image.is_synthetic
        ]
        report = TrainingReport.from_held_out_images(model, real_images, workers)
        return TrainingResult(model, record_history(data.images, model.labels), report)


def load_tiled_images(dataset: Dataset, workers: Workers) -> TiledImages:
    """Read, validate and tile the images for `ShapeLearner.train`."""
    return TiledImages.from_images(load_training_images(dataset, workers, check_ratios=False))


def build_training_set(
    images: Sequence[TrainingImage],
    mirror: bool,
    workers: Workers,
    seed: int,
    *,
    held_out_objects: int,
    split_views: bool = True,
    use_synthetic_negatives: bool = False,
) -> TrainingSet:
    """Add synthetic scenes, and assign views and folds. `Preset` describes the keywords."""
    images = merge_crops_into_mosaics(images)
    if use_synthetic_negatives:
        images = add_synthetic_negatives(images, seed)
    views = group_views([obj for image in images for obj in image.objects], mirror, split_views)
    folds = make_held_out_folds(images, held_out_objects, seed)
    images, folds = add_pasted_objects(images, folds, seed)
    return TrainingSet(images, views, folds, mirror, workers, seed)


def make_views(
    training_set: TrainingSet, trainer: EvidenceTrainer, graph: str
) -> tuple[ShapeView, ...]:
    """Connect each view's parts by `graph`. Every preset learns its layouts on Delaunay edges."""
    return training_set.make_shape_views(
        [
            layout if graph == "delaunay" else layout.replace_edges(graph)
            for layout in trainer.layouts
        ]
    )


def _make_calibration_images(
    model: ShapeModel, trainer: EvidenceTrainer, training_set: TrainingSet
) -> dict[TrainingImage, CalibrationImage]:
    """Pair each held-out image with a copy of `model` that is fitted without its fold."""
    calibration_images = {}
    for fold_index, fold in enumerate(training_set.folds):
        fold_model = replace(model, evidence=trainer.fit_evidence(fold_index))
        for image in fold:
            source = EvidenceSource(
                np.array([image.width, image.height], float),
                functools.partial(trainer.compute_held_out_evidence, fold_model.evidence, image),
            )
            calibration_images[image] = CalibrationImage(
                fold_model,
                source,
                image.annotations,
                is_pasted=image.pasted_object is not None,
                is_crop=not image.has_background,
            )
    return calibration_images
