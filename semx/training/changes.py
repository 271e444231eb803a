"""Recording the training images, and finding what an update's images add or correct."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from semx.boxes import compute_iou, get_box_size
from semx.data.dataset import Annotation, Example
from semx.data.history import FINGERPRINT_SIZE, IGNORED_CLASS_INDEX, TrainingHistory
from semx.metrics.matching import MIN_IOU
from semx.training.images import TrainingImage, TrainingObject, get_labels, load_training_image

# In pixels. Converting a box to a format with integer coordinates moves an edge by up to this.
_EDGE_TOLERANCE = 1.0
# The history does not store the labels of ignored regions.
_IGNORED_LABEL = "ignored"


@dataclass(frozen=True, eq=False)
class DatasetChanges:
    """The images of an update, compared with a model's history.

    Attributes
    ----------
    images : sequence of TrainingImage
        All images of the update.
    changed_images : sequence of TrainingImage
        The images to learn from. Those that the model was trained on have `previous_annotations`.
    retained_images : sequence of TrainingImage
        The history's images that `changed_images` do not replace. They have no pixels.
    is_complete : bool
        Whether `images` include every image that the model was trained on.
    """

    images: Sequence[TrainingImage]
    changed_images: Sequence[TrainingImage]
    retained_images: Sequence[TrainingImage]
    is_complete: bool

    @classmethod
    def from_images(
        cls, images: Sequence[TrainingImage], history: TrainingHistory, labels: Sequence[str]
    ) -> Self:
        """Compare `images` with the `history` of a model that has `labels`.

        Data with only new classes is not a correction of the other classes, so all its images are
        used, and each keeps the previous boxes that no new box replaces.
        """
        recorded_images = _restore_images(history, labels)
        has_only_new_classes = bool(get_labels(images)) and get_labels(images).isdisjoint(labels)
        unmatched_images = defaultdict[bytes | None, list[TrainingImage]](list)
        for recorded_image in recorded_images:
            unmatched_images[recorded_image.fingerprint].append(recorded_image)
        # One image may occur several times, so the unchanged occurrences are matched first.
        unchanged_images = set()
        for image in () if has_only_new_classes else images:
            candidates = unmatched_images[image.fingerprint]
            if match := next((c for c in candidates if _has_same_objects(image, c)), None):
                candidates.remove(match)
                unchanged_images.add(image)
        all_images, changed_images, replaced_images = [], [], set()
        for image in images:
            if image not in unchanged_images:
                if candidates := unmatched_images[image.fingerprint]:
                    replaced_images.add(recorded_image := candidates.pop(0))
                    if has_only_new_classes:
                        image = _add_previous_objects(image, recorded_image)
                    changed_images.append(
                        replace(image, previous_annotations=recorded_image.annotations)
                    )
                else:
                    changed_images.append(image)
            all_images.append(image)
        return cls(
            all_images,
            changed_images,
            [image for image in recorded_images if image not in replaced_images],
            not history.untracked_class_count and not any(unmatched_images.values()),
        )

    def describe(self) -> str:
        """Return the numbers of new, corrected and unchanged images, as a phrase."""
        corrected_count = sum(
            image.previous_annotations is not None for image in self.changed_images
        )
        return (
            f"{len(self.changed_images) - corrected_count} new, {corrected_count} corrected, "
            f"{len(self.images) - len(self.changed_images)} unchanged"
        )


def record_history(
    images: Sequence[TrainingImage],
    labels: Sequence[str],
    updated_image_count: int = 0,
    untracked_class_count: int = 0,
) -> TrainingHistory:
    """Return the history of a model that has `labels`, and was trained on the untiled `images`."""
    class_indices = {label: index for index, label in enumerate(labels)}
    annotations = [annotation for image in images for annotation in image.annotations]
    fingerprints = b"".join(image.fingerprint or b"" for image in images)
    return TrainingHistory(
        np.frombuffer(fingerprints, np.uint8).reshape(len(images), FINGERPRINT_SIZE),
        np.array([(image.width, image.height) for image in images], np.int64).reshape(-1, 2),
        np.array([annotation.box for annotation in annotations], np.float32).reshape(-1, 4),
        np.arange(len(images)).repeat([len(image.annotations) for image in images]),
        np.array(
            [
                IGNORED_CLASS_INDEX if annotation.difficult else class_indices[annotation.label]
                for annotation in annotations
            ],
            np.int64,
        ),
        updated_image_count,
        untracked_class_count,
    )


def _restore_images(history: TrainingHistory, labels: Sequence[str]) -> list[TrainingImage]:
    """Return the history's images, without pixels or orientation descriptors."""
    annotations_by_image = [list[Annotation]() for _ in history.fingerprints]
    for box, image_index, class_index in zip(
        history.boxes.tolist(), history.image_indices, history.class_indices, strict=True
    ):
        is_ignored = class_index == IGNORED_CLASS_INDEX
        label = _IGNORED_LABEL if is_ignored else labels[class_index]
        annotations_by_image[image_index].append(Annotation(label, box, difficult=is_ignored))
    empty_array = np.empty((0, 0))
    return [
        TrainingImage(
            Example(empty_array),
            width,
            height,
            tuple(
                TrainingObject(annotation.label, annotation.box, None, empty_array)
                for annotation in annotations
                # Rounding to float32 can leave a very thin box without area.
                if not annotation.difficult and get_box_size(annotation.box) > 0
            ),
            tuple(annotations),
            fingerprint=fingerprint.tobytes(),
        )
        for fingerprint, (width, height), annotations in zip(
            history.fingerprints, history.image_sizes.tolist(), annotations_by_image, strict=True
        )
    ]


def _has_same_objects(image: TrainingImage, other: TrainingImage) -> bool:
    """Return whether the images have equal labels and boxes, in any order."""
    if len(image.objects) != len(other.objects):
        return False
    if not image.objects:
        return True
    labels, other_labels = (np.array([obj.label for obj in i.objects]) for i in (image, other))
    boxes, other_boxes = (np.array([obj.box for obj in i.objects]) for i in (image, other))
    is_equal = labels[:, None] == other_labels
    for edges, other_edges in zip(boxes.T, other_boxes.T, strict=True):
        is_equal &= np.abs(edges[:, None] - other_edges) <= _EDGE_TOLERANCE
    return bool(is_equal.any(axis=0).all() and is_equal.any(axis=1).all())


def _add_previous_objects(image: TrainingImage, recorded_image: TrainingImage) -> TrainingImage:
    """Return `image` with the annotations of `recorded_image` that none of its objects matches."""
    boxes = [obj.box for obj in image.objects]
    previous_annotations = [
        annotation
        for annotation in recorded_image.annotations
        if compute_iou(annotation.box, boxes).max(initial=0) < MIN_IOU
    ]
    annotations = [*image.annotations, *previous_annotations]
    return load_training_image(replace(image.example, annotations=annotations))
