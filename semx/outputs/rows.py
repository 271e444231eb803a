"""Results as rows: JSON Lines, CSV and a pandas frame."""

import csv
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from semx.boxes import Box, clip_box
from semx.data.formats.csv import escape_formula
from semx.detection.results import Detection
from semx.images.video import VideoFrame

if TYPE_CHECKING:
    import pandas as pd

BOX_COLUMNS = ("x0", "y0", "x1", "y1")
DETECTION_COLUMNS = ("image", "label", "score", *BOX_COLUMNS)


class ImageDetections(NamedTuple):
    """The detections in one image, or in a `frame` of the video `image`.

    `shape` is that of the pixel array. `uncertainty` is set only if results are ranked by it.
    """

    image: str
    shape: tuple[int, ...]
    detections: Sequence[Detection]
    frame: VideoFrame | None = None
    uncertainty: float | None = None

    def iterate_clipped_boxes(self) -> Iterator[tuple[Detection, Box]]:
        """Yield each detection with its box clipped to the image, as labeling tools require."""
        height, width = self.shape[:2]
        for detection in self.detections:
            yield detection, clip_box(detection.box, width, height)


def make_detection_fields(detection: Detection) -> dict[str, Any]:
    return {"label": detection.label, "score": detection.score, "box": detection.box}


def make_image_record(
    result: ImageDetections, counted_classes: Sequence[str] | None = None
) -> dict[str, Any]:
    """Return the JSON object of `result`, with the counts of `counted_classes` if there are any."""
    record: dict[str, Any] = {"image": result.image}
    if result.frame:
        record |= {"frame": result.frame.frame_index, "time": round(result.frame.time, 6)}
    if result.uncertainty is not None:
        record["uncertainty"] = result.uncertainty
    if counted_classes:
        counts = Counter(detection.label for detection in result.detections)
        record["counts"] = {label: counts[label] for label in counted_classes}
    return record | {"detections": list(map(make_detection_fields, result.detections))}


def flatten_image_record(record: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a row for each of `record`'s detections, with `BOX_COLUMNS` added.

    An image without detections has one row, so that it differs from an image that failed.
    """
    for fields in record["detections"] or [{}]:
        yield {**record, **fields, **dict(zip(BOX_COLUMNS, fields.get("box", ()), strict=False))}


def write_jsonl(records: Iterable[Mapping[str, Any]], stream: TextIO) -> None:
    for record in records:
        print(json.dumps(record), file=stream, flush=True)


def write_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]], stream: TextIO) -> None:
    """Write a header and `rows`, escaping text that a spreadsheet would run as a formula."""
    writer = csv.writer(stream, lineterminator="\n")
    for row in itertools.chain([columns], rows):
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)
        stream.flush()


def make_detection_frame(results: Iterable[tuple[Any, Sequence[Detection]]]) -> pd.DataFrame:
    """Return a row for each detection, from pairs of an image's name and its detections."""
    import pandas as pd

    rows = [
        (image, detection.label, detection.score, *detection.box)
        for image, detections in results
        for detection in detections
    ]
    frame = pd.DataFrame(rows, columns=DETECTION_COLUMNS)
    return frame.astype(dict.fromkeys(("score", *BOX_COLUMNS), float))
