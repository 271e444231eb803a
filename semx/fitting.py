"""Training and updating the whole content of a model file, for any `ModelSpec`."""

from semx.data.dataset import Dataset, remove_empty_predictions
from semx.detection.recognizer import ShapeRecognizer
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError
from semx.model_file import TrainedModel
from semx.parallel.workers import Workers
from semx.presets import restore_preset
from semx.registry import ModelSpec
from semx.segmentation.fragments import Fragments
from semx.segmentation.learning import learn_fragments, merge_fragments
from semx.training.images import load_training_images
from semx.training.pipeline import ShapeLearner, TrainingResult, load_tiled_images
from semx.training.preset import Preset
from semx.training.report import TrainingReport
from semx.training.updating import update_model


def fit_trained_model(
    spec: ModelSpec, dataset: Dataset, mirror: bool, workers: Workers, seed: int
) -> tuple[TrainedModel, TrainingReport | None]:
    """Train on every class in `dataset`. Only the shape model has a report."""
    learner, dataset = spec.make_learner(), remove_empty_predictions(dataset)
    # Fragments come first, so that a corrupt mask stops training before any long step.
    fragments = learn_fragments(dataset, mirror, workers, seed)
    if not isinstance(learner, ShapeLearner):
        return TrainedModel(learner.fit(dataset, mirror, workers, seed), fragments, mirror), None
    data = load_tiled_images(dataset, workers)
    if spec.selects_preset:
        from semx.presets.selection import train_with_selected_preset

        result = train_with_selected_preset(data, learner.graph, mirror, workers, seed)
    else:
        result = learner.train(data, mirror, workers, seed)
    return _combine(result, fragments, mirror)


def update_trained_model(
    spec: ModelSpec,
    trained_model: TrainedModel,
    dataset: Dataset,
    mirror: bool,
    workers: Workers,
    seed: int,
    *,
    only_new_classes: bool,
) -> tuple[TrainedModel, TrainingReport]:
    """Learn from the new and corrected images of `dataset`.

    With `only_new_classes`, an object of an existing class raises `DataError`, and the model is
    never trained anew.
    """
    model = trained_model.recogniser
    if not isinstance(model, ShapeRecognizer):
        raise InvalidOptionError(
            f"this operation needs the semi-explicit shape model, got {model.name!r}"
        )
    if isinstance(spec.model, str) and not isinstance(spec.preset, Preset):
        learner = ShapeLearner(restore_preset(model), model.graph)
    elif isinstance(spec_learner := spec.make_learner(), ShapeLearner):
        learner = spec_learner
    else:
        raise InvalidOptionError(f"the learner of model {spec.name!r} cannot update a model")
    if only_new_classes and (labels := set(model.labels) & dataset.box_counts.keys()):
        raise DataError(
            f"the model already has the class {min(labels)!r}; keep only the new classes in the "
            "data, or call update"
        )
    dataset = remove_empty_predictions(dataset)
    fragments = merge_fragments(
        trained_model.fragments, learn_fragments(dataset, mirror, workers, seed)
    )
    images = load_training_images(
        dataset, workers, check_ratios=False, allow_no_objects=not only_new_classes
    )
    history, allow_retraining = trained_model.history, not only_new_classes
    result = update_model(
        learner, model, history, images, mirror, workers, seed, allow_retraining=allow_retraining
    )
    return _combine(result, fragments, mirror)


def _combine(
    result: TrainingResult, fragments: tuple[Fragments, ...], mirror: bool
) -> tuple[TrainedModel, TrainingReport]:
    # Training anew drops a class whose boxes were all deleted.
    fragments = tuple(item for item in fragments if item.label in result.recognizer.labels)
    return TrainedModel(result.recognizer, fragments, mirror, result.history), result.report
