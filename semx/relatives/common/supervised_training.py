"""Training and calibration of the fully supervised baselines."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from semx.data.dataset import Dataset
from semx.detection.options import SearchOptions
from semx.errors import DataError
from semx.metrics.matching import Outcome, match_boxes
from semx.parallel.workers import Workers
from semx.relatives.common.object_samples import ObjectSample, extract_object_samples
from semx.relatives.common.platt_scaling import fit_platt_scaling
from semx.relatives.common.scenes import TrainingScene, extract_scene, sample_scenes
from semx.relatives.common.search import (
    MAX_SIZE_RATIO,
    BaselineView,
    MultiScaleBaseline,
    detect_objects,
)
from semx.relatives.common.vocabulary import KMeansVocabulary, QuantizedFeatures
from semx.relatives.common.vocabulary_training import VocabularySettings
from semx.training.images import TrainingImage, load_training_images, require_background
from semx.training.pipeline import build_training_set
from semx.training.training_set import TrainingSet

# Additive smoothing of the background word frequencies, as a fraction of the mean frequency.
_BACKGROUND_SMOOTHING = 0.1
# Enough true positives for a calibration with two parameters.
_HELD_OUT_OBJECT_COUNT = 80
# Only the false positives with the highest scores affect the calibration.
_MAX_FALSE_POSITIVES_PER_IMAGE = 4


@dataclass(frozen=True, eq=False)
class ViewTrainingData:
    """The data for one view. `background_frequencies` are those of words outside its class."""

    view: BaselineView
    samples: Sequence[ObjectSample]
    scenes: Sequence[TrainingScene]
    background_frequencies: np.ndarray

    @functools.cached_property
    def words(self) -> QuantizedFeatures:
        return QuantizedFeatures.concatenate([sample.words for sample in self.samples])

    @property
    def object_frequencies(self) -> np.ndarray:
        return self.words.count_words(len(self.background_frequencies)) / max(len(self.words), 1)


type ViewFitter = Callable[[ViewTrainingData], BaselineView]


@dataclass(frozen=True, eq=False)
class SupervisedTrainer:
    """The object samples of each view of a training set, and the scenes that provide negatives."""

    training_set: TrainingSet
    vocabulary: KMeansVocabulary
    samples_by_view: Sequence[Sequence[ObjectSample]]
    scenes: Sequence[TrainingScene]

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        settings: VocabularySettings,
        mirror: bool,
        workers: Workers,
        seed: int,
    ) -> Self:
        images = load_training_images(dataset, workers)
        _check_object_sizes(images)
        training_set = build_training_set(
            images, mirror, workers, seed, held_out_objects=_HELD_OUT_OBJECT_COUNT
        )
        if len(training_set.labels) == 1:
            require_background(training_set.labels[0], images)
        vocabulary = settings.fit_vocabulary(images, workers, seed)
        samples_by_view = extract_object_samples(training_set, vocabulary)
        scenes = sample_scenes(training_set, vocabulary)
        return cls(training_set, vocabulary, samples_by_view, scenes)

    def fit_model[Model: MultiScaleBaseline](
        self, model_class: type[Model], fit_view: ViewFitter, default_means: tuple[float, float]
    ) -> Model:
        """Fit every view, and one calibration for all classes.

        `default_means` are the typical raw scores of a false positive and of a true positive.
        """
        box_tables, image_tables = [np.empty((0, 2))], [np.empty((0, 2))]
        for fold in self.training_set.folds:
            # An object scores higher in a tight crop than in a scene, so prefer its pasted copy.
            has_pasted_objects = any(image.pasted_object for image in fold)
            images = [image for image in fold if image.has_background or not has_pasted_objects]
            task = functools.partial(self._evaluate_image, self._fit_views(fit_view, fold))
            for box_rows, image_rows in self.training_set.workers.map(task, images, "Calibrating"):
                box_tables.append(box_rows)
                image_tables.append(image_rows)
        box_table, image_table = np.concatenate(box_tables), np.concatenate(image_tables)
        # Without negative images, only the false positive boxes show the scores of clutter.
        if image_table[:, 1].all():
            image_table = box_table
        labels, priors = self.training_set.labels, self.training_set.priors
        image_calibration, box_calibration = (
            np.tile(fit_platt_scaling(table[:, 0], table[:, 1], default_means), (len(labels), 1))
            for table in (image_table, box_table)
        )
        views = self._fit_views(fit_view, ())
        return model_class(
            labels, self.vocabulary, image_calibration, priors, box_calibration, views
        )

    def _fit_views(
        self, fit_view: ViewFitter, held_out_images: Sequence[TrainingImage]
    ) -> tuple[BaselineView, ...]:
        held_out_objects = {obj for image in held_out_images for obj in image.objects}
        scenes = [scene for scene in self.scenes if scene.image not in held_out_images]
        backgrounds = {
            label: self._compute_background_frequencies(scenes, label)
            for label in self.training_set.labels
        }
        view_data = []
        for group, samples in zip(self.training_set.views, self.samples_by_view, strict=True):
            if samples := [
                sample for sample in samples if sample.training_object not in held_out_objects
            ]:
                view = BaselineView(group.label, group.name, group.aspect)
                view_data.append(ViewTrainingData(view, samples, scenes, backgrounds[group.label]))
        return tuple(self.training_set.workers.map(fit_view, view_data, "Learning views"))

    def _compute_background_frequencies(
        self, scenes: Sequence[TrainingScene], label: str
    ) -> np.ndarray:
        vocabulary_size = len(self.vocabulary)
        counts = sum(
            (scene.word_counts - scene.class_word_counts.get(label, 0) for scene in scenes),
            np.zeros(vocabulary_size),
        )
        return counts.clip(min=0) / max(counts.sum(), 1) + _BACKGROUND_SMOOTHING / vocabulary_size

    def _evaluate_image(
        self, views: Sequence[BaselineView], image: TrainingImage
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (raw score, is positive) rows for each detected box, and for each class."""
        scene = next((scene for scene in self.scenes if scene.image is image), None)
        scene = scene or extract_scene(self.vocabulary, self.training_set.priors, image)
        box_rows, image_rows = [], []
        for label in dict.fromkeys(view.label for view in views):
            ground_truth = [
                annotation for annotation in image.annotations if annotation.label == label
            ]
            max_detections = _MAX_FALSE_POSITIVES_PER_IMAGE + len(ground_truth)
            options = SearchOptions(max_detections=max_detections)
            class_views = [view for view in views if view.label == label]
            candidates = detect_objects(class_views, scene.pyramid, scene.sizes, options)
            outcomes = match_boxes([candidate.box for candidate in candidates], ground_truth)
            box_rows += [
                (candidate.raw_score, outcome == Outcome.TRUE_POSITIVE)
                for candidate, outcome in zip(candidates, outcomes, strict=True)
                if outcome != Outcome.IGNORED
            ]
            if candidates and not (
                ground_truth and all(annotation.difficult for annotation in ground_truth)
            ):
                image_rows.append((candidates[0].raw_score, bool(ground_truth)))
        return np.reshape(box_rows, (-1, 2)), np.reshape(image_rows, (-1, 2))


def _check_object_sizes(images: Sequence[TrainingImage]) -> None:
    """Raise `DataError` for a class whose objects are all smaller than the search can detect."""
    labels = {obj.label for image in images for obj in image.objects}
    detectable_labels = {
        obj.label
        for image in images
        for obj in image.objects
        if obj.size * MAX_SIZE_RATIO >= image.size
    }
    if undetectable_labels := labels - detectable_labels:
        raise DataError(
            f"every {min(undetectable_labels)!r} is under 1/{MAX_SIZE_RATIO} of its image's size, "
            "the minimum for this model; split the images into tiles, or use the default model"
        )
