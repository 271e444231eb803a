"""Training on images in which only some of the objects have a box."""

import dataclasses
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from semx.boxes import compute_iou
from semx.data.dataset import Annotation, Dataset, Example
from semx.errors import WeightsError
from semx.exemplars.appearance import describe_boxes
from semx.exemplars.features import ImageFeatures, extract_features
from semx.exemplars.model import ExemplarModel
from semx.features.dinov2 import Dinov2
from semx.metrics.matching import MIN_IOU
from semx.parallel.workers import Workers
from semx.training.images import TrainingImage, get_labels, load_training_images

# An ignored region costs a few negatives, but an object among the negatives costs recall.
_MIN_IGNORED_SCORE = 0.1
# A detection with this score is accurate enough to learn from.
_MIN_PROMOTED_SCORE = 0.8
# A class's exemplars come from this many images at most, and from fewer if those exceed this many
# tokens. More add little, and all of them are in memory at once.
_MAX_EXEMPLAR_IMAGES = 8
_MAX_EXEMPLAR_TOKENS = 40_000


def complete_labels(dataset: Dataset, workers: Workers) -> Dataset:
    """Return `dataset` with annotations for the objects that probably lack a box.

    The boxes are the exemplars of a search in every image. Its confident detections become boxes,
    and the others become difficult objects, which training ignores.
    """
    images = load_training_images(dataset, workers, check_ratios=False)
    network = _load_network()
    log_sizes = defaultdict(list)
    for image in images:
        for obj in image.objects:
            log_sizes[obj.label].append(np.log(obj.size / image.size))
    # One resolution serves all classes, so that each image passes through the network once.
    relative_size = float(np.exp(min(map(np.mean, log_sizes.values()))))

    def describe_image(image: TrainingImage) -> ImageFeatures:
        return extract_features(
            image.load_pixels(), relative_size * image.size, network, tile_workers
        )

    def fit_model(label: str) -> ExemplarModel:
        exemplars: list[tuple[ImageFeatures, np.ndarray]] = []
        for image in _select_exemplar_images(images, label):
            boxes = np.array([obj.box for obj in image.objects if obj.label == label])
            exemplars.append((describe_image(image), boxes))
            if sum(len(features.flat_tokens) for features, _ in exemplars) > _MAX_EXEMPLAR_TOKENS:
                break
        return ExemplarModel.from_exemplars(exemplars)

    def complete_example(image: TrainingImage) -> Example:
        additions = _find_unlabeled(describe_image(image), image.annotations, models)
        annotations = [*image.example.annotations, *additions]
        return dataclasses.replace(image.example, annotations=annotations)

    # The exemplars' images are described more than once, so their features need a cache.
    with tempfile.TemporaryDirectory(prefix="semx-") as directory:
        tile_workers = Workers(n_jobs=1, cache=workers.cache or Path(directory))
        labels = sorted(get_labels(images))
        models = dict(zip(labels, workers.map(fit_model, labels, "Fitting exemplars"), strict=True))
        examples = list(workers.map(complete_example, images, "Finding unboxed objects"))
    return Dataset(
        examples, dataset.match_rule, dataset.layout, split_description=dataset.split_description
    )


def _load_network() -> Dinov2:
    network = Dinov2()
    try:
        network.load_network()
    except WeightsError as error:
        raise WeightsError(
            f"partial labels need the network {network.weights} with every preset, but it cannot "
            "be loaded; connect to the network once, or box every object and train without them"
        ) from error
    return network


def _select_exemplar_images(images: list[TrainingImage], label: str) -> list[TrainingImage]:
    """Return evenly spaced images with a box of `label`. Adjacent files often look alike."""
    candidates = [image for image in images if any(obj.label == label for obj in image.objects)]
    count = min(len(candidates), _MAX_EXEMPLAR_IMAGES)
    return [candidates[index] for index in np.linspace(0, len(candidates) - 1, count, dtype=int)]


def _find_unlabeled(
    features: ImageFeatures, annotations: tuple[Annotation, ...], models: dict[str, ExemplarModel]
) -> list[Annotation]:
    class_descriptors = np.array([model.descriptor for model in models.values()])
    additions = []
    for class_index, (label, model) in enumerate(models.items()):
        known_boxes = np.reshape([a.box for a in annotations if a.label == label], (-1, 4))
        boxes, scores = model.search(features, known_boxes)
        # An object with another label stays a negative of this class.
        is_new = (compute_iou(boxes, [a.box for a in annotations]) < MIN_IOU).all(axis=1)
        # Each model has seen only its own class, and may score another class's objects highly.
        nearest_classes = (describe_boxes(features, boxes) @ class_descriptors.T).argmax(axis=1)
        is_promoted = (scores >= _MIN_PROMOTED_SCORE) & (nearest_classes == class_index)
        additions += [
            Annotation(label, tuple(boxes[index]), difficult=not is_promoted[index])
            for index in np.flatnonzero(is_new & (scores >= _MIN_IGNORED_SCORE))
        ]
    return additions
