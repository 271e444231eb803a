"""Uncertainty sampling: ranking images by how much labeling them would correct."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from semx.data.dataset import warn_skipped
from semx.data.history import compute_fingerprint
from semx.detection.results import Detection
from semx.detector import Detector
from semx.images import ImageLike, iterate_images, load_image
from semx.inference.options import check_number
from semx.outputs.rows import ImageDetections

# Every image has a long tail of lower scores, whose sum reflects its texture and not its objects.
MIN_CANDIDATE_SCORE = 0.1


def compute_uncertainty(detections: Sequence[Detection]) -> float:
    """Return the expected number of wrong decisions to keep or drop each of `detections`.

    A score is the probability of a true positive, so the better decision is wrong with
    probability ``min(score, 1 - score)``.
    """
    scores = (detection.score for detection in detections)
    return sum((min(score, 1 - score) for score in scores if score >= MIN_CANDIDATE_SCORE), 0.0)


def remove_training_images(
    results: Iterable[ImageDetections], detector: Detector
) -> Iterator[ImageDetections]:
    """Skip the results for the image files that `detector` was trained on."""
    skipped_names = []
    for result in results:
        if result.frame is None and _is_training_image(detector, result.image):
            skipped_names.append(result.image)
        else:
            yield result
    warn_skipped("images that the model was trained on", skipped_names)


def _is_training_image(detector: Detector, image: ImageLike) -> bool:
    history = detector.trained.history
    return history is not None and history.contains_image(compute_fingerprint(load_image(image)))


def add_uncertainty(
    results: Iterable[ImageDetections], min_score: float
) -> Iterator[ImageDetections]:
    """Set each result's `uncertainty`, then drop its detections below `min_score`."""
    for result in results:
        yield result._replace(
            uncertainty=compute_uncertainty(result.detections),
            detections=[item for item in result.detections if item.score >= min_score],
        )


def select_uncertain_images(
    detector: Detector, images: Iterable[ImageLike], count: int, **options: Any
) -> list[tuple[ImageLike, float]]:
    """Return the images most worth labeling next, each with its uncertainty, highest first.

    The uncertainty is the expected number of false positives and missed objects among the
    detections with a score of at least ``min_score``, which is 0.1 by default. Images that
    `detector` was trained on are already labeled, and are skipped.

    Parameters
    ----------
    detector : Detector
    images : directory, or iterable of paths or arrays
    count : int
        The maximum number of images to return.
    **options
        Those of `Detector.detect`.
    """
    check_number("count", count, 1, integer=True)
    images = [image for image in iterate_images(images) if not _is_training_image(detector, image)]
    results = detector.detect_many(images, **{"min_score": MIN_CANDIDATE_SCORE, **options})
    pairs = zip(images, map(compute_uncertainty, results), strict=True)
    return heapq.nlargest(count, pairs, key=lambda pair: pair[1])
