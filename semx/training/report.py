"""What training decided and measured: the preset, and the metrics on held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from semx.data.dataset import Annotation
from semx.detection.model import ShapeModel
from semx.detection.options import MAX_DETECTIONS, SearchOptions
from semx.detection.pipeline import detect_objects
from semx.detection.results import Detection
from semx.metrics.report import DetectionReport, compute_detection_report
from semx.parallel.workers import Workers
from semx.training.calibration import CalibrationImage
from semx.training.folds import HELD_OUT_CLASS_COUNT

# With fewer held-out objects, one error changes a class's recall by more than 0.1.
_MIN_RELIABLE_OBJECT_COUNT = 10
# Further false positives have scores too low to affect average precision.
_FALSE_POSITIVES_PER_IMAGE = 10
# Held-out AP is this low if most objects lack a box, because their detections count as errors.
_MAX_PARTIAL_LABEL_AP = 0.35
# A note names at most this many classes.
_MAX_NAMED_CLASSES = 5


@dataclass(frozen=True)
class TrainingReport:
    """The outcome of `Detector.fit` or `Detector.update`.

    Attributes
    ----------
    preset : str
    held_out : DetectionReport, optional
        Each class's metrics on training images, under a model that was fitted without them.
        Synthetic images do not count. It is None if no object was held out.
    held_out_image_count : int
        The number of those images, or of tiles.
    notes : tuple of str
        Sentences on what an update changed, and on the limits of `held_out`.
    preset_reason : str, optional
        Why `preset` was selected, unless the user passed it.
    """

    preset: str
    held_out: DetectionReport | None = None
    held_out_image_count: int = 0
    notes: tuple[str, ...] = ()
    preset_reason: str | None = None

    @classmethod
    def from_held_out_images(
        cls, model: ShapeModel, images: Sequence[CalibrationImage], workers: Workers
    ) -> Self:
        """Detect the objects of `images`, each with its own model, and compute their metrics."""
        if not images:
            note = (
                "No image could be held out, so the accuracy is unknown and the scores have the "
                "default calibration. That takes at least two images of each class."
            )
            return cls(model.preset, notes=(note,))

        def detect(image: CalibrationImage) -> list[Detection]:
            options = make_evaluation_options(image.ground_truth)
            return detect_objects(image.model, image.source, options)

        held_out = compute_detection_report(
            list(workers.map(detect, images, "Measuring accuracy")),
            [image.ground_truth for image in images],
            model.labels,
        )
        counts = {label: metrics.objects for label, metrics in held_out.by_class.items()}
        notes = []
        if labels := [label for label, count in counts.items() if not count]:
            notes.append(f"No object could be held out of: {_join_labels(labels)}.")
        if labels := [label for label, n in counts.items() if 0 < n < _MIN_RELIABLE_OBJECT_COUNT]:
            notes.append(
                f"Rough estimates, from fewer than {_MIN_RELIABLE_OBJECT_COUNT} held-out objects: "
                f"{_join_labels(labels)}."
            )
        if 2 * sum(image.is_crop for image in images) > sum(bool(i.ground_truth) for i in images):
            notes.append("Most objects fill their images, so expect lower accuracy in scenes.")
        return cls(model.preset, held_out, len(images), tuple(notes))

    def add_label_note(self, partial_labels: bool) -> Self:
        """Return a copy that says how objects without a box may have affected `held_out`."""
        if self.held_out and partial_labels:
            note = "The metrics include boxes that semx added, so they are optimistic."
        elif self.held_out and self.held_out.overall.ap < _MAX_PARTIAL_LABEL_AP:
            note = (
                "Objects without a box were learned as background. If the images contain any, "
                "train with --partial-labels (partial_labels=True)."
            )
        else:
            return self
        return replace(self, notes=(*self.notes, note))


def make_evaluation_options(ground_truth: Sequence[Annotation]) -> SearchOptions:
    """Return the search options for the average precision of an image with `ground_truth`."""
    max_detections = min(_FALSE_POSITIVES_PER_IMAGE + 2 * len(ground_truth), MAX_DETECTIONS)
    return SearchOptions(
        min_score=0, max_detections=max_detections, max_classes=HELD_OUT_CLASS_COUNT
    )


def _join_labels(labels: Sequence[str]) -> str:
    omitted_count = len(labels) - _MAX_NAMED_CLASSES
    return ", ".join(labels[:_MAX_NAMED_CLASSES]) + f" and {omitted_count} more" * (
        omitted_count > 0
    )
