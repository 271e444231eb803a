"""Running a detector on a data set."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from semx.data.dataset import Dataset, Example, warn_skipped
from semx.detection.options import MAX_DETECTIONS, SearchOptions
from semx.detector import Detector
from semx.errors import DataError, DataWarning
from semx.factors.errors import InvalidOptionError
from semx.metrics.evaluation import Evaluation
from semx.metrics.image_result import CompactDetections, ImageResult
from semx.parallel.workers import call_or_return_error
from semx.storage.cache import cache_in_memory
from semx.validation import validate_n_jobs


def evaluate(
    detector: Detector,
    dataset: Dataset | Iterable[Example],
    *,
    detect: bool = True,
    classify: bool = True,
    n_jobs: int | None = None,
    progress: bool = False,
    on_error: Callable[[str, Exception], None] | None = None,
    **options: Any,
) -> Evaluation:
    """Run a detector on annotated images.

    Parameters
    ----------
    detect, classify : bool
        Which tasks to run.
    n_jobs : int, optional
        By default the detector's, whose scheduler and cache are also used.
    progress : bool
        Whether to draw a progress bar even if the detector's `progress` is False.
    on_error : callable, optional
        Receives the name and the error of an image that fails, which is then skipped. Without
        it, the error is raised.
    **options
        For `Detector.detect` and `Detector.classify`. ``min_score`` is 0 by default, and
        ``max_detections`` is at least twice the largest number of objects in an image. With
        ``classes``, only those are evaluated. A positive ``min_score`` also becomes the
        evaluation's, which is otherwise 0.5.
    """
    if not (detect or classify):
        raise InvalidOptionError("at least one of detect and classify must be True")
    if not isinstance(dataset, Dataset):
        dataset = Dataset(dataset)
    match_rule = dataset.match_rule
    max_object_count = max((len(example.annotations) for example in dataset), default=0)
    max_detections = min(max(SearchOptions.max_detections, 2 * max_object_count), MAX_DETECTIONS)
    options = {"min_score": 0, "max_detections": max_detections, **options}
    search_options = detector.options(**options)
    classes = tuple(filter(search_options.includes_label, detector.classes))
    min_score = search_options.min_score or SearchOptions.min_score
    # Created first, so that it is validated before the detector runs.
    evaluation = Evaluation(classes, [], match_rule, min_score)
    _check_labels(list(dataset.box_counts), detector.classes)

    def evaluate_example(example: Example) -> ImageResult:
        pixels, clipped_annotations = example.load()
        # The two tasks often extract the same features.
        with cache_in_memory():
            return ImageResult(
                # UIUC's windows extend beyond their images, and its rules use them unclipped.
                clipped_annotations if match_rule == "overlap" else example.annotations,
                CompactDetections(detector.detect(pixels, **options), min_score)
                if detect
                else None,
                detector.classify(pixels, **options) if classify else None,
            )

    workers = replace(
        detector.workers,
        n_jobs=detector.n_jobs if n_jobs is None else validate_n_jobs(n_jobs),
        progress=progress or detector.progress,
    )
    task = (
        functools.partial(call_or_return_error, evaluate_example) if on_error else evaluate_example
    )
    results, empty_box_locations = [], []
    outcomes = workers.distribute(task, dataset.examples, "Evaluating", holds_gil=True)
    for outcome, example in zip(outcomes, dataset, strict=True):
        if not isinstance(outcome, Exception):
            results.append(replace(outcome, image=example.image))
            empty_box_count = len(example.annotations) - len(outcome.ground_truth)
            empty_box_locations += [example.name] * empty_box_count
        elif on_error:
            on_error(example.name, outcome)
    warn_skipped("boxes with no area inside their image", empty_box_locations)
    return replace(evaluation, results=results)


def _check_labels(dataset_labels: Sequence[str], model_labels: Sequence[str]) -> None:
    """Report data set labels that would silently leave a class of the model without objects."""
    if dataset_labels and set(dataset_labels).isdisjoint(model_labels):
        raise DataError(
            f"the data's classes ({', '.join(dataset_labels):.200}) include none of the model's "
            f"({', '.join(model_labels):.200})"
        )
    labels_by_key = {label.casefold(): label for label in model_labels}
    for label in dataset_labels:
        if label not in model_labels and (model_label := labels_by_key.get(label.casefold())):
            warnings.warn(
                f"objects labeled {label!r} do not count for the model's class {model_label!r}: "
                "labels are case-sensitive",
                DataWarning,
                stacklevel=3,
            )
