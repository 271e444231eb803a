"""Assigning the records of annotation files to images, and reconciling those of one image."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from semx.boxes import clip_box, get_box_size
from semx.data.dataset import WHOLE_IMAGE, Example
from semx.data.formats import coco, pascal_text, voc, yolo
from semx.data.pairing import ImagePathIndex
from semx.data.records import AnnotationFile, Source
from semx.errors import DataError

# Converters between formats round coordinates, and often ignore that Pascal VOC's are 1-based.
_MAX_CONVERSION_ERROR_PIXELS = 2.0
# Among equivalent files, those that state views and flags come first.
_LAYOUT_RANKS = {voc.LAYOUT: 0, pascal_text.LAYOUT: 1, yolo.LAYOUT: 2, coco.LAYOUT: 3}


@dataclass
class Assignment:
    """The records of each image, and the records whose image is missing."""

    sources: dict[Path, list[Source]] = field(default_factory=lambda: defaultdict(list))
    orphans: list[Source] = field(default_factory=list)

    def add(self, image: Path | None, source: Source) -> None:
        """Record that `source` describes `image`, or a missing image if that is None."""
        (self.orphans if image is None else self.sources[image]).append(source)


def assign_records(files: Iterable[AnnotationFile], index: ImagePathIndex) -> Assignment:
    """Locate the image of each record in `files`."""
    assignment, sidecars_by_layout = Assignment(), defaultdict(list)
    for file in files:
        records = []
        for record in file.records:
            if record.image_path and record.image_path in index:
                assignment.add(record.image_path, Source(file, record))
            else:
                records.append(record)
        if file.is_sidecar:
            if records:
                sidecars_by_layout[file.layout].append(file)
            continue
        images = index.resolve_names(file.path, [record.image_name for record in records])
        for image, record in zip(images, records, strict=True):
            assignment.add(image, Source(file, record))
    for sidecars in sidecars_by_layout.values():
        images_by_path = index.pair_sidecars(
            {file.path: file.path.stem for file in sidecars},
            {file.path: file.records[0].image_name for file in sidecars},
        )
        for file in sidecars:
            assignment.add(images_by_path.get(file.path), Source(file, file.records[0]))
    return assignment


def reconcile_sources(image: Path, sources: Sequence[Source]) -> tuple[Source, Example]:
    """Return the most informative of `sources`, and its example for `image`.

    Raises
    ------
    DataError
        If two of them have different objects.
    """
    candidates = [(source, source.record.to_example(image)) for source in sources]
    if len(candidates) > 1:
        candidates.sort(key=lambda candidate: _rank_source(*candidate))
    best_source, best_example = candidates[0]
    for source, example in candidates[1:]:
        if not (
            _contains_objects(best_example, example) and _contains_objects(example, best_example)
        ):
            raise DataError(
                f"{image} is described twice with different objects, by {best_source} and by "
                f"{source}; pass the annotation file or directory to use"
            )
    return best_source, best_example


def _has_class_names(example: Example) -> bool:
    return not any(annotation.label.isdecimal() for annotation in example.annotations)


def _rank_source(source: Source, example: Example) -> tuple[bool, bool, int]:
    has_masks = any(annotation.mask is not None for annotation in example.annotations)
    layout_rank = _LAYOUT_RANKS.get(source.file.layout, len(_LAYOUT_RANKS))
    return not _has_class_names(example), not has_masks, layout_rank


def _contains_objects(first: Example, second: Example) -> bool:
    """Return whether `first` has each object of `second`, except those that converters drop."""
    from scipy.spatial import KDTree

    width, height = first.stated_size or second.stated_size or WHOLE_IMAGE[2:]
    compares_labels = _has_class_names(first) == _has_class_names(second)
    label_offsets: dict[str, float] = {}

    def list_points(example: Example, is_required: bool) -> np.ndarray:
        """Return each box with a fifth coordinate that separates the labels."""
        points = []
        for annotation in example.annotations:
            box = clip_box(annotation.box, width, height)
            label = annotation.label if compares_labels else ""
            offset = 2 * _MAX_CONVERSION_ERROR_PIXELS * len(label_offsets)
            is_optional = annotation.difficult or get_box_size(box) <= _MAX_CONVERSION_ERROR_PIXELS
            if not (is_required and is_optional):
                points.append((*box, label_offsets.setdefault(label, offset)))
        return np.nan_to_num(np.reshape(points, (-1, 5)))

    distances = KDTree(list_points(first, False)).query(list_points(second, True), p=np.inf)[0]
    return bool(np.all(distances <= _MAX_CONVERSION_ERROR_PIXELS))
