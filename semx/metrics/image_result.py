"""The ground truth and the predictions for one image."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from semx.data.dataset import Annotation
from semx.detection.results import Classification, Detection
from semx.images import ImageLike

# `view_index` selects a (label, view) pair.
_RECORD_TYPE = np.dtype([("view_index", np.int32), ("score", float), ("box", float, 4)])


@dataclass(frozen=True, eq=False)
class ImageResult:
    """The ground truth and the predictions for one image. A task that was not run has None."""

    ground_truth: Sequence[Annotation]
    detections: Sequence[Detection] | None
    classification: Classification | None
    image: ImageLike | None = field(default=None, repr=False)

    @property
    def labels(self) -> set[str]:
        return {annotation.label for annotation in self.ground_truth}

    def get_annotations(self, label: str) -> list[Annotation]:
        return [annotation for annotation in self.ground_truth if annotation.label == label]

    def get_detections(self, min_score: float = -math.inf) -> list[Detection]:
        """Return the detections that reach `min_score`, in descending order of score."""
        detections = (
            detection for detection in self.detections or () if detection.score >= min_score
        )
        return sorted(detections, key=lambda detection: -detection.score)


class CompactDetections(Sequence[Detection]):
    """Detections, of which those below `min_score` come last and lose their parts.

    Most detections of an evaluation only extend the precision-recall curve. As array records they
    take 44 bytes each, instead of over 1,000.
    """

    def __init__(self, detections: Iterable[Detection], min_score: float) -> None:
        self._top_detections = []
        records, view_indices = [], dict[tuple[str, str], int]()
        for detection in detections:
            if detection.score >= min_score:
                self._top_detections.append(detection)
            else:
                index = view_indices.setdefault(
                    (detection.label, detection.view), len(view_indices)
                )
                records.append((index, detection.score, detection.box))
        self._views, self._records = list(view_indices), np.array(records, _RECORD_TYPE)

    def __len__(self) -> int:
        return len(self._top_detections) + len(self._records)

    def __iter__(self) -> Iterator[Detection]:
        yield from self._top_detections
        yield from self._unpack_records(self._records)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        row = range(len(self))[index] - len(self._top_detections)
        if row < 0:
            return self._top_detections[row]
        return next(self._unpack_records(self._records[row : row + 1]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def _unpack_records(self, records: np.ndarray) -> Iterator[Detection]:
        columns = (records[name].tolist() for name in ("view_index", "score", "box"))
        for view_index, score, box in zip(*columns, strict=True):
            label, view = self._views[view_index]
            yield Detection(label, score, tuple(box), view)
