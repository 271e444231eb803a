"""Choosing between the ``sift`` and ``dinov2`` presets from the training data.

``dinov2`` is the more accurate on most data. ``sift`` is faster and needs no download, so it is
selected where held-out images show that little is left to gain.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from semx.detection.results import Detection
from semx.errors import WeightsError
from semx.metrics.report import DetectionMetrics, compute_detection_report
from semx.parallel.workers import Workers
from semx.presets import preset_named
from semx.presets.sift.learner import TemplateLearner
from semx.training.folds import HELD_OUT_CLASS_COUNT, make_held_out_folds
from semx.training.images import TrainingImage, get_labels
from semx.training.pipeline import ShapeLearner, TrainingResult
from semx.training.report import make_evaluation_options
from semx.training.tiles import TiledImages

# In pixels. A smaller grayscale image has too little detail for DINOv2's 14-pixel patches.
_MAX_THUMBNAIL_SIZE = 96
# The number of images whose color is inspected.
_COLOR_SAMPLE_SIZE = 8
# A small vocabulary, with which the trial takes a fraction of the time of the full preset.
_TRIAL_LEARNER = TemplateLearner(word_count=32, dimension=24)
# The trial is fitted on at most this many images, and holds out the others, or at least a quarter.
_TRIAL_TRAINING_IMAGES = 12
# The images and objects in the trial, which bound its time.
_MAX_TRIAL_IMAGES = 20
_MAX_TRIAL_OBJECTS = 200
# The trial is less accurate than the full preset, which is trained from this AP50.
_MIN_TRIAL_AP = 0.85
# The trial stops as soon as two or more images have a lower AP50.
_EARLY_STOP_AP = 0.5
# At this held-out AP50, dinov2 can gain at most 0.02.
_MIN_SIFT_AP = 0.98
# With fewer held-out objects, an AP50 of 1 is too often chance.
_MIN_HELD_OUT_OBJECTS = 12
# With fewer held-out objects, AP75 must also reach `_MIN_SIFT_AP75`. Loose boxes show
# that some of a larger sample would fall below an IoU of 0.5.
_CONCLUSIVE_OBJECT_COUNT = 50
_MIN_SIFT_AP75 = 0.75
# Held-out estimates are noisy, so sift replaces a trained dinov2 model only by this margin of AP50.
_REPLACEMENT_MARGIN = 0.05
_FEW_OBJECTS_REASON = "there are too few objects to show that sift is accurate"


def train_with_selected_preset(
    data: TiledImages, graph: str, mirror: bool, workers: Workers, seed: int
) -> TrainingResult:
    """Train ``sift`` or ``dinov2``. With ``workers.progress``, print the choice when it is made."""

    def train(preset_name: str) -> TrainingResult:
        return ShapeLearner(preset_named(preset_name), graph).train(data, mirror, workers, seed)

    def select(name: str, reason: str, result: TrainingResult | None = None) -> TrainingResult:
        if workers.progress:
            print(f"Preset: {name}, because {reason}.", file=sys.stderr, flush=True)
        result = result or train(name)
        return replace(result, report=replace(result.report, preset_reason=reason))

    positives = [image for image in data.tiles if image.objects]
    if _are_gray_thumbnails(positives):
        return select("sift", "the images are small and grayscale")
    sift_result, sift_ap = None, math.nan
    if np.mean([image.has_background for image in positives]) < 0.5:
        reason = "cropped objects cannot show whether sift finds them in scenes"
    elif len(get_labels(positives)) > HELD_OUT_CLASS_COUNT:
        reason = f"there are more than {HELD_OUT_CLASS_COUNT} classes"
    elif sum(len(image.objects) for image in positives) < _MIN_HELD_OUT_OBJECTS or math.isnan(
        sift_ap := _estimate_sift_ap(data.tiles, mirror, workers, seed)
    ):
        reason = _FEW_OBJECTS_REASON
    elif sift_ap < _MIN_TRIAL_AP:
        reason = f"a quick trial of sift has a held-out AP50 of only {sift_ap:.2f}"
    else:
        sift_result = train("sift")
        sift_ap, reason = _get_held_out_ap(sift_result), _FEW_OBJECTS_REASON
        if held_out := sift_result.report.held_out:
            metrics = held_out.overall
            reason = (
                f"sift has an AP50 of {metrics.ap:.2f} and an AP75 of {metrics.ap75:.2f} on "
                f"{metrics.objects} held-out objects"
            )
            if _is_near_perfect(metrics):
                return select("sift", f"{reason}, and is the faster preset", sift_result)
            reason += ", which does not show that it is near perfect"
    try:
        dinov2_result = select("dinov2", reason)
    except WeightsError as error:
        raise WeightsError(f"selected the dinov2 preset, because {reason}: {error}") from error
    dinov2_ap = _get_held_out_ap(dinov2_result)
    if sift_ap > dinov2_ap + _REPLACEMENT_MARGIN:
        sift_result = sift_result or train("sift")
        if (sift_ap := _get_held_out_ap(sift_result)) > dinov2_ap + _REPLACEMENT_MARGIN:
            reason = f"its held-out AP50 is {sift_ap:.2f}, and that of dinov2 only {dinov2_ap:.2f}"
            return select("sift", reason, sift_result)
    return dinov2_result


def _are_gray_thumbnails(images: Sequence[TrainingImage]) -> bool:
    if np.median([image.size for image in images]) > _MAX_THUMBNAIL_SIZE:
        return False
    sample = images[:: math.ceil(len(images) / _COLOR_SAMPLE_SIZE)]
    return not any(np.ptp(np.atleast_3d(image.load_pixels()), axis=2).any() for image in sample)


def _estimate_sift_ap(
    images: Sequence[TrainingImage], mirror: bool, workers: Workers, seed: int
) -> float:
    """Return the held-out AP50 of a small, uncalibrated ``sift`` model, or NaN without a fold."""
    rng = np.random.default_rng(seed)
    positives = [images[row] for row in rng.permutation(len(images)) if images[row].objects]
    previous_object_counts = np.cumsum([0, *(len(image.objects) for image in positives[:-1])])
    image_count = int(np.count_nonzero(previous_object_counts < _MAX_TRIAL_OBJECTS))
    sample = positives[: min(max(image_count, 2), _MAX_TRIAL_IMAGES)]
    if not (folds := make_held_out_folds(sample, _MAX_TRIAL_OBJECTS, seed)):
        return math.nan
    held_out_count = max(len(folds[0]), len(sample) - _TRIAL_TRAINING_IMAGES)
    held_out_images = [image for fold in folds for image in fold][:held_out_count]
    training_images = [image for image in sample if image not in held_out_images]
    preset = replace(
        preset_named("sift"),
        learner=_TRIAL_LEARNER,
        held_out_objects=0,
        use_synthetic_negatives=False,
    )
    data = TiledImages(training_images, training_images, None)
    model = ShapeLearner(preset).train(data, mirror, workers, seed).recognizer

    def detect(image: TrainingImage) -> list[Detection]:
        return model.detect(image.load_pixels(), make_evaluation_options(image.annotations))

    detections, average_precision = [], math.nan
    for image_detections in workers.map(detect, held_out_images, "Trying sift"):
        detections.append(image_detections)
        ground_truth = [image.annotations for image in held_out_images[: len(detections)]]
        average_precision = compute_detection_report(
            detections, ground_truth, model.labels
        ).overall.ap
        if len(detections) > 1 and average_precision < _EARLY_STOP_AP:
            break
    return average_precision


def _is_near_perfect(metrics: DetectionMetrics) -> bool:
    return (
        metrics.ap >= _MIN_SIFT_AP
        and metrics.objects >= _MIN_HELD_OUT_OBJECTS
        and (metrics.objects >= _CONCLUSIVE_OBJECT_COUNT or metrics.ap75 >= _MIN_SIFT_AP75)
    )


def _get_held_out_ap(result: TrainingResult) -> float:
    held_out = result.report.held_out
    return held_out.overall.ap if held_out else math.nan
