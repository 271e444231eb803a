"""The public interface for training and running a detector."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from semx.data.dataset import Dataset, Example
from semx.detection import pipeline
from semx.detection.crowds import detect_with_adaptive_limit
from semx.detection.model import ShapeModel, ShapeView
from semx.detection.networks import Network
from semx.detection.options import SearchOptions
from semx.detection.recognizer import SHAPE_MODEL_NAME, ShapeRecognizer
from semx.detection.results import Classification, Detection
from semx.detection.trace import Trace, trace_detection
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError, SemxError
from semx.factors.model import FactorModel
from semx.images import ImageLike, iterate_images, load_image
from semx.inference import Method
from semx.model_file import MODEL_FILE, TrainedModel
from semx.parallel.workers import Workers
from semx.registry import ModelSpec
from semx.segmentation.options import SegmentOptions
from semx.segmentation.results import Segmentation
from semx.segmentation.targets import Objects, Target, make_targets
from semx.training.preset import Preset
from semx.training.protocols import Learner
from semx.validation import check_seed, get_class_index, validate_n_jobs

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd
    from pgmpy.models import DiscreteMarkovNetwork

    from semx.training.report import TrainingReport

_SEARCH_OPTION_NAMES = tuple(field.name for field in dataclasses.fields(SearchOptions))
_SEGMENT_OPTION_NAMES = tuple(field.name for field in dataclasses.fields(SegmentOptions))


class Detector:
    """Polak and Shashua's semi-explicit shape model.

    Each view of a class is a graph of parts. In an image the graph becomes a Markov network,
    whose beliefs decide which part candidates may vote for an object's center.

    Parameters
    ----------
    preset : {"sift", "paper", "dinov2"} or Preset
        The features and the part evidence. By default `fit` selects "dinov2" or "sift" from the
        data, and a baseline uses "sift".
    inference : str or Backend
        The method of `semx.inference` that computes the beliefs. By default "trbp", or "exact"
        on a tree or a fan of order 2 at most.
    model : str or learner
        A baseline to train instead of the shape model: see docs/vision/baselines.md.
    graph : {"delaunay", "none", "star", "2-fan", "tree", "complete"}
        The structure of the part graph. A fan may have any order.
    mirror : bool
        Whether an object's mirror image belongs to the same class.
    rotate : bool, optional
        Whether training also uses images rotated by quarter turns. By default "dinov2" does so
        for views from above. Without a `preset`, passing it selects "dinov2".
    seed : int
    n_jobs : int, optional
        The number of cores for training and batches; -1 or None uses all of them. Results do not
        depend on it.
    progress : bool
        Whether training and batches draw progress bars on a terminal, and training prints the
        preset that it selects.
    scheduler : str, optional
        The address of a Dask scheduler, for feature extraction and batches.
    cache : path, optional
        A directory that stores expensive features between runs.

    Attributes
    ----------
    training_report : TrainingReport or None
        The result of the last `fit`, `update` or `add_classes`. It is not saved, and a baseline
        has none.

    Examples
    --------
    >>> detector = Detector().fit(load_dataset("photos"))  # doctest: +SKIP
    >>> detector.detect("street.jpg")  # doctest: +SKIP
    [Detection('car', score=0.982, box=(26.0, 48.2, 126.0, 88.2))]
    """

    def __init__(
        self,
        preset: str | Preset | None = None,
        inference: Method | None = None,
        *,
        model: str | Learner = SHAPE_MODEL_NAME,
        graph: str | None = None,
        mirror: bool = True,
        rotate: bool | None = None,
        seed: int = 0,
        n_jobs: int | None = -1,
        progress: bool = False,
        scheduler: str | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        check_seed(seed)
        if mirror not in (True, False):
            raise InvalidOptionError(f"mirror must be True or False, got {mirror!r}")
        spec = ModelSpec.from_parameters(model, preset, graph)
        self._configure(spec if rotate is None else spec.configure_rotation(rotate), inference)
        self.mirror, self.seed, self.progress = bool(mirror), seed, progress
        self.n_jobs = -1 if n_jobs is None else validate_n_jobs(n_jobs)
        self.scheduler, self.cache = scheduler, None if cache is None else Path(cache).absolute()
        self._trained: TrainedModel | None = None
        self.training_report: TrainingReport | None = None

    def __repr__(self) -> str:
        state = "untrained" if self._trained is None else f"{len(self.classes)} classes"
        spec = self._spec
        if spec.selects_preset and self._trained:
            spec = dataclasses.replace(spec, preset=self._trained.recogniser.preset)
        return f"Detector({spec}, {self.inference!r}, {state})"

    @property
    def trained(self) -> TrainedModel:
        """The trained model, which `save` writes."""
        if self._trained is None:
            raise SemxError("this detector is not trained: call fit, or use Detector.load")
        return self._trained

    @property
    def model(self) -> ShapeModel:
        """The shape model's trained parts, evidence and calibration."""
        return self._get_shape_recognizer()

    @property
    def classes(self) -> tuple[str, ...]:
        return self.trained.recogniser.labels

    @property
    def workers(self) -> Workers:
        return Workers(self.n_jobs, self.progress, self.scheduler, self.cache)

    def fit(self, dataset: Dataset | Iterable[Example], *, partial_labels: bool = False) -> Self:
        """Train on every class in `dataset`, replacing any previous model.

        `training_report` then has the preset and each class's metrics on held-out images. With
        `partial_labels`, objects without a box may be present, and are not learned as background.
        """
        from semx.fitting import fit_trained_model

        dataset = self._prepare_dataset(dataset, partial_labels)
        self._trained, report = fit_trained_model(
            self._spec, dataset, self.mirror, self.workers, self.seed
        )
        self.training_report = report and report.add_label_note(partial_labels)
        return self

    def update(self, dataset: Dataset | Iterable[Example], *, partial_labels: bool = False) -> Self:
        """Learn new classes, new images and corrected images, without the previous images.

        An image that the model was trained on is skipped if its boxes are unchanged, and otherwise
        its boxes replace the previous ones. If `dataset` includes every previous image, and half
        of its images changed since the last full training, the model is trained anew.
        `partial_labels` is as in `fit`.
        """
        return self._update(self._prepare_dataset(dataset, partial_labels), only_new_classes=False)

    def add_classes(self, dataset: Dataset | Iterable[Example]) -> Self:
        """Train further classes from `dataset` alone, without the previous training images."""
        return self._update(Dataset(dataset), only_new_classes=True)

    def detect(self, image: ImageLike, **options: Any) -> list[Detection]:
        """Return the detections in an image, in descending order of score.

        Parameters
        ----------
        image : path, or RGB or grayscale array
        **options
            The fields of `SearchOptions`, such as ``min_score`` and ``min_size``. Unless
            ``max_detections`` is passed, it grows as far as a crowded image needs.
        """
        search_options = self.options(**options)
        with self.workers.enter_task_context():
            return self._detect(load_image(image), search_options, "max_detections" in options)

    def classify(self, image: ImageLike, **options: Any) -> Classification:
        """Rank the classes by both stages.

        The parameters are those of `detect`. Every class gets a score; ``min_score`` and
        ``classes``, if passed, apply to the result's `detection`.
        """
        search_options = self.options(**options)
        with self.workers.enter_task_context():
            result = self.trained.recogniser.classify(load_image(image), search_options)
        if (detection := result.detection) and (
            detection.score < options.get("min_score", 0)
            or not search_options.includes_label(detection.label)
        ):
            return dataclasses.replace(result, detection=None)
        return result

    def segment(
        self, image: ImageLike, objects: Objects | None = None, **options: Any
    ) -> Segmentation:
        """Return the instance masks of the objects in an image.

        Parameters
        ----------
        image : path, or RGB or grayscale array
        objects : list of Detection, Annotation or box, optional
            The objects to segment; by default the result of `detect`. A mask may extend beyond a
            `Detection`'s box, but not beyond any other. A box without a label needs a model of
            one class.
        **options
            The fields of `SegmentOptions`, such as ``soft``, and, without `objects`, those of
            `SearchOptions`.
        """
        from semx.segmentation.pipeline import segment_objects

        segment_options, search_options = self.segment_options(**options)
        pixels = load_image(image)
        with self.workers.enter_task_context():
            if objects is None:
                detections = self._detect(pixels, search_options, "max_detections" in options)
                targets = list(map(Target, detections))
            else:
                self._check_default_options(
                    search_options, _SEARCH_OPTION_NAMES, "segment with objects", self.inference
                )
                targets = make_targets(objects, self.classes, *pixels.shape[1::-1])
            result = segment_objects(pixels, targets, self.trained.fragments, segment_options)
        return dataclasses.replace(result, classes=self.classes)

    def detect_many(self, images: Iterable[ImageLike], **options: Any) -> Iterator[list[Detection]]:
        """Run `detect` on all cores or on the cluster, and yield the results in order."""
        self.options(**options)
        return self._map_images(functools.partial(self.detect, **options), images, "Detecting")

    def classify_many(
        self, images: Iterable[ImageLike], **options: Any
    ) -> Iterator[Classification]:
        """Run `classify` on all cores or on the cluster, and yield the results in order."""
        self.options(**options)
        return self._map_images(functools.partial(self.classify, **options), images, "Classifying")

    def segment_many(self, images: Iterable[ImageLike], **options: Any) -> Iterator[Segmentation]:
        """Run `segment` on all cores or on the cluster, and yield the results in order."""
        self.segment_options(**options)
        return self._map_images(functools.partial(self.segment, **options), images, "Segmenting")

    def detect_frame(self, images: Iterable[ImageLike], **options: Any) -> "pd.DataFrame":
        """Return a row for each detection. An image is identified by its path or its index."""
        from semx.outputs.rows import make_detection_frame

        images = list(iterate_images(images))
        names = (
            str(image) if isinstance(image, os.PathLike) else index
            for index, image in enumerate(images)
        )
        return make_detection_frame(zip(names, self.detect_many(images, **options), strict=True))

    def views(self, label: str) -> list[ShapeView]:
        """Return the views of a class, in descending order of frequency."""
        get_class_index(label, self.classes)
        class_views = [view for view in self.model.views if view.label == label]
        return sorted(class_views, key=lambda view: -view.log_prior)

    def part_graph(self, label: str, view: str | None = None) -> "nx.Graph":
        """Return the graph of one view of a class, in the form of `semx.factors.part_graph`.

        Coordinates are offsets from the center of a box of area 1.
        """
        views = {class_view.name: class_view for class_view in self.views(label)}
        name = next(iter(views)) if view is None else view
        if name not in views:
            raise InvalidOptionError(f"{label!r} has no view {view!r}; it has {', '.join(views)}")
        graph = views[name].layout.to_graph()
        graph.graph.update(label=label, view=name, aspect=views[name].aspect)
        return graph

    def trace(self, image: ImageLike, label: str, **options: Any) -> Trace:
        """Return the networks, beliefs and votes of a class's detections, at any score.

        No other class is searched, so an object that another class claims can score higher than
        in `detect`.
        """
        get_class_index(label, self.model.labels)
        search_options = self.options(**{"min_score": 0, **options})
        with self.workers.enter_task_context():
            source = self._make_evidence_source(image, search_options)
            return trace_detection(self.model, source, search_options, label)

    def factor_models(self, image: ImageLike, label: str, **options: Any) -> list[FactorModel]:
        """Return `markov_networks` as `FactorModel` instances."""
        return [network.to_named_model() for network in self._build_networks(image, label, options)]

    def markov_networks(
        self, image: ImageLike, label: str, **options: Any
    ) -> "list[DiscreteMarkovNetwork]":
        """Return the pgmpy network of each detection of a class, in descending order of score.

        A variable is a part. Its states are its candidate indices and "missing". The network's
        ``graph`` dict contains the ``view``, the ``scale``, and each part's candidate
        ``positions``.
        """
        return [network.to_pgmpy() for network in self._build_networks(image, label, options)]

    def markov_network(
        self, image: ImageLike, label: str | None = None, **options: Any
    ) -> "DiscreteMarkovNetwork":
        """Return the first of `markov_networks`, or without a `label` the image's scene network.

        In the scene network of a "dinov2" model, the proposals of all classes compete. A variable
        is a location, and its states are the indices of its proposals and "missing". The network's
        ``graph`` dict contains each variable's ``labels`` and ``boxes``.
        """
        if label is None:
            search_options = self.options(**options)
            with self.workers.enter_task_context():
                source = self._make_evidence_source(image, search_options)
                return pipeline.build_scene_network(self.model, source, search_options).to_pgmpy()
        networks = self._build_networks(image, label, options)
        if not networks:
            raise DataError(f"no part of class {label!r} has a candidate in this image")
        return networks[0].to_pgmpy()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to one file, atomically.

        An existing file that is not a semx model raises `FileExistsError`, unless `overwrite`.
        """
        MODEL_FILE.write(self.trained, Path(path), overwrite=overwrite)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], inference: Method | None = None, **settings: Any
    ) -> Self:
        """Read a saved model.

        The file determines `model`, `preset`, `graph` and the default of `mirror`; the other
        `settings` are the constructor's. It stores `model` and `preset` by name only, so `fit`
        uses their default settings.
        """
        if stored_names := sorted(settings.keys() & {"model", "preset", "graph", "rotate"}):
            raise InvalidOptionError(f"load takes no {stored_names[0]}: the file determines it")
        trained_model = MODEL_FILE.read(Path(path))
        detector = cls(**{"mirror": trained_model.mirror, **settings})
        detector._configure(ModelSpec.from_recognizer(trained_model.recogniser), inference)
        detector._trained = trained_model
        return detector

    def options(self, **options: Any) -> SearchOptions:
        """Validate the options of `detect`. ``inference`` defaults to the detector's."""
        _check_option_names(options, _SEARCH_OPTION_NAMES)
        search_options = SearchOptions(**{"inference": self.inference, **options})
        for label in search_options.classes or ():
            get_class_index(label, self.classes)
        spec = self._spec
        self._check_default_options(
            search_options, spec.unsupported_options, f"model {spec.name!r}", spec.default_inference
        )
        return search_options

    def segment_options(self, **options: Any) -> tuple[SegmentOptions, SearchOptions]:
        """Validate the options of `segment`, and split them by type."""
        _check_option_names(options, _SEGMENT_OPTION_NAMES + _SEARCH_OPTION_NAMES)
        if options.get("min_score") is None:
            options.pop("min_score", None)
        segment_values = {
            name: options.pop(name) for name in _SEGMENT_OPTION_NAMES if name in options
        }
        return SegmentOptions(**segment_values), self.options(**options)

    def _prepare_dataset(self, examples: Iterable[Example], partial_labels: bool) -> Dataset:
        if not partial_labels:
            return Dataset(examples)
        from semx.training.partial_labels import complete_labels

        return complete_labels(Dataset(examples), self.workers)

    def _update(self, dataset: Dataset, *, only_new_classes: bool) -> Self:
        from semx.fitting import update_trained_model

        arguments = dataset, self.mirror, self.workers, self.seed
        self._trained, self.training_report = update_trained_model(
            self._spec, self.trained, *arguments, only_new_classes=only_new_classes
        )
        return self

    def _configure(self, spec: ModelSpec, inference: Method | None) -> None:
        self._spec = spec
        self.inference = spec.default_inference if inference is None else inference
        self.options()

    @staticmethod
    def _check_default_options(
        options: SearchOptions, names: Iterable[str], context: str, default_inference: Method
    ) -> None:
        """Raise `InvalidOptionError` if one of the options in `names` differs from its default."""
        defaults = vars(SearchOptions) | {"inference": default_inference}
        for name in names:
            if (value := getattr(options, name)) != defaults[name]:
                raise InvalidOptionError(f"{name} does not apply to {context}, got {value!r}")

    def _detect(
        self, pixels: np.ndarray, options: SearchOptions, has_fixed_limit: bool
    ) -> list[Detection]:
        detect = functools.partial(self.trained.recogniser.detect, pixels)
        if has_fixed_limit:
            detections = detect(options)
        else:
            # All classes share the vote peaks, so a crowd of any class must increase the limit.
            # `classes` stays only if it must override the ranking stage.
            classes = options.classes if len(self.classes) > options.max_classes else None
            detections = detect_with_adaptive_limit(
                detect, dataclasses.replace(options, classes=classes)
            )
        return [detection for detection in detections if options.includes_label(detection.label)]

    def _map_images[Result](
        self, function: Callable[[ImageLike], Result], images: Iterable[ImageLike], title: str
    ) -> Iterator[Result]:
        return self.workers.distribute(function, iterate_images(images), title, holds_gil=True)

    def _get_shape_recognizer(self) -> ShapeRecognizer:
        recognizer = self.trained.recogniser
        if not isinstance(recognizer, ShapeRecognizer):
            raise InvalidOptionError(
                f"this operation needs the semi-explicit shape model, got {recognizer.name!r}"
            )
        return recognizer

    def _make_evidence_source(
        self, image: ImageLike, options: SearchOptions
    ) -> pipeline.EvidenceSource:
        return pipeline.EvidenceSource.from_image(self.model, load_image(image), options.resolution)

    def _build_networks(
        self, image: ImageLike, label: str, options: dict[str, Any]
    ) -> list[Network]:
        return [
            solved_network.network
            for solved_network in self.trace(image, label, **options).networks
        ]


def _check_option_names(options: Iterable[str], valid_names: tuple[str, ...]) -> None:
    for name in options:
        if name not in valid_names:
            raise InvalidOptionError(
                f"unknown option {name!r}; expected one of {', '.join(valid_names)}"
            )
