"""The model file: its root record, and the record types that it may contain."""

import math
from dataclasses import dataclass

from semx.data.history import FINGERPRINT_SIZE, IGNORED_CLASS_INDEX, TrainingHistory
from semx.presets import records as shape_records
from semx.relatives import records as baseline_records
from semx.segmentation.fragments import (
    DIRECTION_COUNT,
    MAX_OBJECTS,
    WINDOW_CELLS,
    WINDOW_PIXELS,
    Fragments,
)
from semx.storage.checks import check_condition, check_range, check_shapes
from semx.storage.records import FileFormat, Record
from semx.training.protocols import Recognizer


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """The result of training.

    `fragments` has an entry for each class that had masks. Baselines and files of format 1 have no
    `history`.
    """

    recogniser: Recognizer
    fragments: tuple[Fragments, ...]
    mirror: bool
    history: TrainingHistory | None = None


def _check_trained_model(trained_model: TrainedModel) -> None:
    labels = [fragments.label for fragments in trained_model.fragments]
    valid_labels = set(labels) & set(trained_model.recogniser.labels)
    check_condition(len(valid_labels) == len(labels), "fragments of its classes, once each at most")
    if history := trained_model.history:
        class_count = len(trained_model.recogniser.labels)
        check_range("class_indices", history.class_indices, (IGNORED_CLASS_INDEX, class_count - 1))


def _check_history(history: TrainingHistory) -> None:
    image_count = check_shapes(
        history,
        fingerprints=("uint8", "images", FINGERPRINT_SIZE),
        image_sizes=("int64", "images", 2),
        boxes=("float32", "boxes", 4),
        image_indices=("int64", "boxes"),
        class_indices=("int64", "boxes"),
    )["images"]
    check_range("image_indices", history.image_indices, (0, image_count - 1))
    check_range("image_sizes", history.image_sizes, (1, math.inf))


def _check_fragments(fragments: Fragments) -> None:
    dimensions = check_shapes(
        fragments,
        cells=("float16", "objects", WINDOW_CELLS, WINDOW_CELLS, DIRECTION_COUNT),
        masks=("uint8", "objects", WINDOW_PIXELS, WINDOW_PIXELS),
    )
    check_range("the number of objects", dimensions["objects"], (1, MAX_OBJECTS))


_RECORDS = {
    "trained": Record(
        f"{__name__}:TrainedModel", _check_trained_model, optional_fields=("history",)
    ),
    "history": Record(f"{TrainingHistory.__module__}:TrainingHistory", _check_history),
    "fragments": Record(f"{Fragments.__module__}:Fragments", _check_fragments),
}

MODEL_FILE = FileFormat(
    "model",
    version=2,
    root_tag="trained",
    records=_RECORDS | shape_records.RECORDS | baseline_records.RECORDS,
    # Format 2 only adds records and optional fields.
    migrations={1: lambda content: content},
)
