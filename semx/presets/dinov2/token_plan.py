"""How many tokens of each class and of the background the ``dinov2`` preset trains on."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from semx.data.dataset import Annotation
from semx.presets.dinov2.token_classifier import TokenReplayBuffer
from semx.training.training_set import TrainingSet

# The total number of object tokens, which bounds the time of the softmax regressions.
_OBJECT_TOKEN_COUNT = 24_000
# With many classes, each still needs about as many tokens as a token has dimensions.
_MIN_TOKENS_PER_CLASS = 400
# Half of `_OBJECT_TOKEN_COUNT`, so that the background outweighs any one of several classes.
_BACKGROUND_TOKEN_COUNT = 12_000
# A quarter of `_BACKGROUND_TOKEN_COUNT`, so that real background dominates.
_RANDOM_SIGN_TOKEN_COUNT = 3000
# Up to this many images, training adds a second, coarse and mirrored pass over each.
_MAX_AUGMENTED_IMAGE_COUNT = 100
# With this many objects per image, unannotated objects are likely, so no token is relabeled.
_MAX_RELABELED_OBJECTS_PER_IMAGE = 5


class _RetainedCounts(NamedTuple):
    """The size of a base model's training data, without the images that an update corrects."""

    image_count: float
    background_image_count: float
    object_counts: np.ndarray


@dataclass(frozen=True)
class TokenSamplingPlan:
    """The resolution of the training images, and how many tokens to sample in each pass.

    An update samples its images as sparsely as training on all images would.

    Attributes
    ----------
    tokens_per_object : tuple of float
        For each of `labels`.
    background_token_count, random_sign_token_count : int
        For each image.
    min_size_fraction : float
        The size of the smallest objects, relative to their images.
    augment : bool
        Whether each image has a second pass, at a lower resolution and mirrored if `mirror`.
    rotate : bool
        Whether each image has a further pass, rotated by a quarter turn.
    relabel : bool
        Whether a token in a box may take the label of a similar token.
    retained_token_counts : tuple of float
        For the background and each of `labels`, the tokens that the base model's images would
        supply. The replay buffer stands in for them.
    """

    labels: tuple[str, ...]
    tokens_per_object: tuple[float, ...]
    background_token_count: int
    random_sign_token_count: int
    min_size_fraction: float
    fine_token_count: float
    augment: bool
    rotate: bool
    relabel: bool
    mirror: bool
    seed: int
    retained_token_counts: tuple[float, ...] = ()

    @classmethod
    def from_training_set(
        cls,
        training_set: TrainingSet,
        fine_token_count: float,
        rotate: bool = False,
        replay_buffer: TokenReplayBuffer | None = None,
    ) -> Self:
        images, labels, priors = (
            training_set.images,
            training_set.all_labels,
            training_set.all_priors,
        )
        retained = _count_retained_data(training_set, replay_buffer)
        augment = len(images) <= _MAX_AUGMENTED_IMAGE_COUNT
        pass_count = 1 + augment + rotate
        added_counts = Counter(obj.label for image in images for obj in image.objects)
        retracted_counts = _count_objects(image.previous_annotations or () for image in images)
        object_counts = retained.object_counts + [
            max(added_counts[label], retracted_counts[label]) for label in labels
        ]
        tokens_per_class = max(_OBJECT_TOKEN_COUNT / len(labels), _MIN_TOKENS_PER_CLASS)
        tokens_per_object = tokens_per_class / object_counts.clip(min=1)
        image_count = len(images) + retained.image_count
        background_image_count = max(
            sum(image.has_background for image in images) + retained.background_image_count, 1
        )
        box_weights = [
            compute_box_weight(math.exp(2 * prior.mean[2]) * fine_token_count) for prior in priors
        ]
        retained_background_count = (
            _BACKGROUND_TOKEN_COUNT * retained.background_image_count / background_image_count
            + _RANDOM_SIGN_TOKEN_COUNT * retained.image_count / image_count
        )
        return cls(
            labels=labels,
            tokens_per_object=tuple((tokens_per_object / pass_count).tolist()),
            background_token_count=math.ceil(
                _BACKGROUND_TOKEN_COUNT / (background_image_count * pass_count)
            ),
            random_sign_token_count=math.ceil(_RANDOM_SIGN_TOKEN_COUNT / image_count),
            min_size_fraction=min(prior.min_size_fraction for prior in priors),
            fine_token_count=fine_token_count,
            augment=augment,
            rotate=rotate,
            relabel=bool(object_counts.sum() < _MAX_RELABELED_OBJECTS_PER_IMAGE * image_count),
            mirror=training_set.mirror,
            seed=training_set.seed,
            retained_token_counts=(
                retained_background_count,
                *(tokens_per_object * retained.object_counts * box_weights).tolist(),
            ),
        )


def compute_box_weight(box_token_count: float) -> float:
    """Return the factor on `tokens_per_object` for a box that covers `box_token_count` tokens."""
    # The square root is a compromise between equal weight per token and per object.
    return math.sqrt(min(max(box_token_count / 100, 0.08), 1))


def _count_retained_data(
    training_set: TrainingSet, replay_buffer: TokenReplayBuffer | None
) -> _RetainedCounts:
    """Count the images in `replay_buffer`, which, unlike the history, every model has."""
    labels = training_set.all_labels
    if replay_buffer is None:
        return _RetainedCounts(0, 0, np.zeros(len(labels)))
    retracted_annotations = [
        image.previous_annotations
        for image in training_set.images
        if image.previous_annotations is not None
    ]
    image_count = max(replay_buffer.image_count - len(retracted_annotations), 0)
    images = training_set.retained_images or training_set.images
    background_fraction = float(np.mean([image.has_background for image in images]))
    class_image_counts = np.pad(replay_buffer.view_image_counts, (0, len(training_set.labels)))
    class_image_counts = class_image_counts - _count_images(retracted_annotations, labels)
    annotations = [image.annotations for image in training_set.all_images]
    object_counts = _count_objects(annotations)
    objects_per_image = [max(object_counts[label], 1) for label in labels]
    objects_per_image /= _count_images(annotations, labels).clip(min=1)
    return _RetainedCounts(
        image_count,
        image_count * background_fraction,
        class_image_counts.clip(min=0) * objects_per_image,
    )


def _count_objects(annotations_by_image: Iterable[Sequence[Annotation]]) -> Counter[str]:
    return Counter(
        annotation.label
        for annotations in annotations_by_image
        for annotation in annotations
        if not annotation.difficult
    )


def _count_images(
    annotations_by_image: Iterable[Sequence[Annotation]], labels: Sequence[str]
) -> np.ndarray:
    """Return the number of images that contain each of `labels`."""
    image_counts = Counter(
        label for annotations in annotations_by_image for label in _count_objects([annotations])
    )
    return np.array([image_counts[label] for label in labels], float)
