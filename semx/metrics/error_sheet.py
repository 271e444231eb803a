"""A contact sheet of the worst false positives and missed objects."""

import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from semx.boxes import compute_iou, get_box_size
from semx.drawing.contact_sheet import Tile, draw_contact_sheet, draw_crop
from semx.errors import DataError
from semx.images import load_image
from semx.metrics.error_analysis import FalsePositive, MissedObject
from semx.metrics.image_result import ImageResult

# Okabe and Ito's orange and sky blue, saturated to stand out in a photograph.
_DETECTION_COLOR = (255, 140, 0)
_GROUND_TRUTH_COLOR = (0, 200, 255)

type _Case = FalsePositive | MissedObject


def get_false_positive_rank(case: FalsePositive) -> tuple[float, ...]:
    """Return a sort key by which the highest score comes first."""
    return (-case.detection.score,)


def get_miss_rank(case: MissedObject) -> tuple[float, ...]:
    """Return a sort key by which the lowest score comes first, and then the largest object."""
    return case.score, -get_box_size(case.annotation.box)


def draw_error_sheet(
    results: Sequence[ImageResult],
    false_positives: Iterable[FalsePositive],
    missed_objects: Iterable[MissedObject],
    min_score: float,
    max_count: int,
) -> np.ndarray:
    """Return an RGB image of the `max_count` worst cases of each type. Each image is read once."""
    sections = [
        _select_worst("False positives", false_positives, get_false_positive_rank, max_count),
        _select_worst("Missed objects", missed_objects, get_miss_rank, max_count),
    ]
    cases_by_image = defaultdict[int, list[_Case]](list)
    for _, cases in sections:
        for case in cases:
            cases_by_image[case.image_index].append(case)
    tiles, image_names = {}, _get_image_names(results)
    for image_index, image_cases in cases_by_image.items():
        if (image := results[image_index].image) is None:
            raise DataError(f"results[{image_index}].image must be a path or an array, got None")
        pixels = load_image(image)
        for case in image_cases:
            tiles[id(case)] = _draw_tile(pixels, case, image_names[image_index])
    return draw_contact_sheet(
        [
            (f"detection, minimum score {min_score:g}", _DETECTION_COLOR),
            ("ground truth", _GROUND_TRUTH_COLOR),
        ],
        [(title, [tiles[id(case)] for case in cases]) for title, cases in sections],
    )


def _select_worst[Case: (FalsePositive, MissedObject)](
    name: str, cases: Iterable[Case], get_rank: Callable[[Case], tuple[float, ...]], max_count: int
) -> tuple[str, Sequence[_Case]]:
    """Return a title that counts each kind, and the worst of `cases`, which are not all stored."""
    kind_counts = Counter[str]()

    def count_kinds() -> Iterator[Case]:
        for case in cases:
            kind_counts[case.kind] += 1
            yield case

    worst_cases = heapq.nsmallest(max_count, count_kinds(), get_rank)
    title = f"{name}: {kind_counts.total():,}"
    if kind_counts:
        title += f" ({', '.join(f'{kind} {count:,}' for kind, count in kind_counts.most_common())})"
    if len(worst_cases) < kind_counts.total():
        title += f". The worst {len(worst_cases)}:"
    return title, worst_cases


def _get_image_names(results: Sequence[ImageResult]) -> list[str]:
    """Return each image's path below the directory that they share, or an array's index."""
    paths = {
        index: os.fspath(result.image)
        for index, result in enumerate(results)
        if isinstance(result.image, str | os.PathLike)
    }
    # The prefix of the first and the last path in sorted order is common to all.
    first_path, last_path = min(paths.values(), default=""), max(paths.values(), default="")
    prefix_length = 0
    for index, (char, other_char) in enumerate(zip(first_path, last_path, strict=False)):
        if char != other_char:
            break
        if char == os.sep:
            prefix_length = index + 1
    return [
        paths[index][prefix_length:] if index in paths else f"image {index}"
        for index in range(len(results))
    ]


def _draw_tile(pixels: np.ndarray, case: _Case, image_name: str) -> Tile:
    detection, annotation = case.detection, case.annotation
    boxes, heading, descriptions = [], str(case.kind), []
    if annotation:
        boxes.append((annotation.box, _GROUND_TRUTH_COLOR))
        descriptions.append(f"true: {annotation.label}")
    if detection:
        boxes.append((detection.box, _DETECTION_COLOR))
        descriptions.append(f"detected: {detection.label} {detection.score:.3f}")
    if annotation and detection:
        heading += f", IoU {compute_iou(annotation.box, detection.box).item():.2f}"
    padding = [""] * (2 - len(descriptions))
    return Tile(draw_crop(pixels, boxes), [heading, image_name, *descriptions, *padding])
