"""Updating a trained shape model with new classes, new images and corrected images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from semx.data.dataset import warn_similar_labels, warn_skipped
from semx.data.history import IGNORED_CLASS_INDEX, TrainingHistory
from semx.detection.model import LocationScalePrior, ShapeModel
from semx.detection.recognizer import ShapeRecognizer
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError
from semx.parallel.workers import Workers
from semx.training.changes import DatasetChanges, record_history
from semx.training.class_offsets import shrink_class_offsets
from semx.training.images import TrainingImage, check_size_ratios, count_objects, get_labels
from semx.training.pipeline import ShapeLearner, TrainingResult, build_training_set, make_views
from semx.training.report import TrainingReport
from semx.training.tiles import (
    TiledImages,
    check_objects_fit_tiles,
    make_seam_tiles,
    split_into_tiles,
)
from semx.training.training_set import TrainingSet, fit_priors

# An update keeps the calibration and the cell weights. They are out of date once this fraction of
# the images was added or corrected since they were fitted.
_MAX_UPDATED_FRACTION = 0.5


def update_model(
    learner: ShapeLearner,
    model: ShapeRecognizer,
    history: TrainingHistory | None,
    images: Sequence[TrainingImage],
    mirror: bool,
    workers: Workers,
    seed: int,
    *,
    allow_retraining: bool,
) -> TrainingResult:
    """Learn from those of `images` that are not in `history` with the same boxes.

    With `allow_retraining`, a new model is trained if `images` include all previous images, and
    either most of them changed or the preset cannot update its classes.
    """
    preset = learner.preset
    if preset.name != model.preset:
        raise InvalidOptionError(
            f"updating needs the preset that trained the model, {model.preset!r}, "
            f"got {preset.name!r}"
        )
    history = history or record_history([], model.labels, untracked_class_count=len(model.labels))
    images = _remove_known_predictions(images, history)
    changes = DatasetChanges.from_images(images, history, model.labels)
    summary = f"Images: {changes.describe()}."
    if not changes.changed_images:
        notes: tuple[str, ...] = (f"{summary} The model is unchanged.",)
        return TrainingResult(model, history, TrainingReport(preset.name, notes=notes))
    all_images = [*changes.retained_images, *changes.changed_images]
    updated_count = min(history.updated_image_count + len(changes.changed_images), len(all_images))
    is_outdated = updated_count >= _MAX_UPDATED_FRACTION * len(all_images)
    labels = get_labels(images)
    if new_labels := sorted(labels.difference(model.labels)):
        summary += f" New classes: {', '.join(new_labels)}."
        warn_similar_labels([*model.labels, *new_labels])
    is_supported = preset.can_update_classes or (labels and labels.isdisjoint(model.labels))
    if allow_retraining and changes.is_complete and (is_outdated or not is_supported):
        result = learner.train(TiledImages.from_images(changes.images), mirror, workers, seed)
        notes = (f"{summary} Trained a new model on all of them.", *result.report.notes)
        return replace(result, report=replace(result.report, notes=notes))
    if not is_supported:
        raise DataError(
            f"the {preset.name} preset can only add new classes to a model; to change the classes "
            "that it has, train on all images"
        )
    model = _extend_model(learner, model, history, changes, mirror, workers, seed)
    notes = (f"{summary} An update holds out no images; measure the model with 'semx evaluate'.",)
    if is_outdated and not history.untracked_class_count:
        notes += (
            f"{updated_count} of the model's {len(all_images)} images were added or corrected "
            "since its scores were calibrated; pass all images to recalibrate it.",
        )
    history = record_history(all_images, model.labels, updated_count, history.untracked_class_count)
    return TrainingResult(model, history, TrainingReport(preset.name, notes=notes))


def _remove_known_predictions(
    images: Sequence[TrainingImage], history: TrainingHistory
) -> list[TrainingImage]:
    """Skip unreviewed predictions for the images in `history`, which they must not correct."""
    skipped_images = dict.fromkeys(
        image
        for image in images
        if image.example.is_prediction and history.contains_image(image.fingerprint)
    )
    warn_skipped(
        "unreviewed predictions for images that the model was trained on",
        [image.example.name for image in skipped_images],
    )
    return [image for image in images if image not in skipped_images]


def _extend_model(
    learner: ShapeLearner,
    model: ShapeRecognizer,
    history: TrainingHistory,
    changes: DatasetChanges,
    mirror: bool,
    workers: Workers,
    seed: int,
) -> ShapeRecognizer:
    """Refit the part evidence. The parameters that all classes share are unchanged."""
    preset, tile_size, images = learner.preset, model.tile_size, changes.changed_images
    check_objects_fit_tiles(images, tile_size)
    # A new class may have so few objects that tile borders truncate all of them.
    new_class_images = [_ignore_classes(image, model.labels) for image in images]
    tiles = split_into_tiles(images if preset.can_update_classes else new_class_images, tile_size)
    tiles += make_seam_tiles(new_class_images, tile_size)
    check_size_ratios(tiles)
    if get_labels(tiles):
        # The model already has negatives. Synthetic ones would only bias it against new classes.
        training_set = build_training_set(
            tiles, mirror, workers, seed, held_out_objects=0, split_views=preset.split_views
        )
    else:
        training_set = TrainingSet(tiles, (), (), mirror, workers, seed)
    retained_tiles = split_into_tiles(changes.retained_images, tile_size)
    model = replace(model, priors=_update_priors(model, history, [*retained_tiles, *tiles]))
    object_counts = count_objects([*changes.retained_images, *images])
    model = replace(
        model,
        views=shrink_class_offsets(model, _count_recorded_objects(history, model), object_counts),
    )
    training_set = replace(
        training_set,
        views=[view for view in training_set.views if view.label not in model.labels],
        base_model=model,
        retained_images=retained_tiles,
    )
    with workers.enter_task_context():
        trainer = preset.learner.create_trainer(training_set)
        return replace(
            model,
            labels=model.labels + training_set.labels,
            priors=model.priors + training_set.priors,
            views=model.views + make_views(training_set, trainer, model.graph),
            evidence=trainer.fit_evidence(None),
        )


def _count_recorded_objects(history: TrainingHistory, model: ShapeModel) -> Counter[str]:
    return Counter(
        model.labels[index] for index in history.class_indices if index != IGNORED_CLASS_INDEX
    )


def _ignore_classes(image: TrainingImage, labels: Sequence[str]) -> TrainingImage:
    """Return `image` with the objects of `labels` as ignored regions."""
    return replace(
        image,
        objects=tuple(obj for obj in image.objects if obj.label not in labels),
        annotations=tuple(
            replace(annotation, difficult=True) if annotation.label in labels else annotation
            for annotation in image.annotations
        ),
        previous_annotations=None,
    )


def _update_priors(
    model: ShapeModel, history: TrainingHistory, images: Sequence[TrainingImage]
) -> tuple[LocationScalePrior, ...]:
    """Refit each class's prior to `images`, or only extend it if `history` omits its objects."""
    fitted_priors = fit_priors(images)
    priors = []
    for class_index, (label, prior) in enumerate(zip(model.labels, model.priors, strict=True)):
        fitted_prior = fitted_priors.get(label, prior)
        if class_index < history.untracked_class_count:
            fitted_prior = replace(
                prior,
                min_size=min(prior.min_size, fitted_prior.min_size),
                min_size_fraction=min(prior.min_size_fraction, fitted_prior.min_size_fraction),
            )
        priors.append(fitted_prior)
    return tuple(priors)
