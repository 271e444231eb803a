"""The output options of the commands that report detections."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from semx.factors.errors import InvalidOptionError


class DetectionFormat(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"
    CSV = "csv"
    COCO = "coco"
    YOLO = "yolo"
    VOC = "voc"
    COCO_DATASET = "coco-dataset"
    LABEL_STUDIO = "label-studio"


_OUTPUT_TYPES = {"yolo": "DIR", "voc": "DIR", "coco-dataset": "FILE", "label-studio": "FILE"}

Format = Annotated[
    DetectionFormat,
    Option(
        "--format",
        case_sensitive=False,
        metavar="NAME",
        help="table, jsonl, csv or coco on standard output; yolo or voc with --out DIR;"
        " coco-dataset or label-studio with --out FILE.",
    ),
]
Out = Annotated[Path | None, Option(metavar="PATH", help="The directory or file to export to.")]
Draw = Annotated[
    Path | None, Option(metavar="DIR", help="Write annotated images and videos to DIR.")
]
Counts = Annotated[bool, Option("--counts", help="Print the number of objects of each class.")]
Stride = Annotated[int, Option(min=1, metavar="N", help="Search every Nth frame of a video.")]
KeepEdited = Annotated[
    bool, Option("--keep-edited", help="Skip the images whose yolo or voc file was edited.")
]


@dataclass(frozen=True)
class OutputOptions:
    """The values of the output options. Construction rejects invalid combinations.

    `uncertain` is the number of results to select by their uncertainty, or None for all results.
    """

    output_format: DetectionFormat = DetectionFormat.TABLE
    out: Path | None = None
    draw: Path | None = None
    counts: bool = False
    stride: int = 1
    overwrite: bool = False
    keep_edited: bool = False
    coco_ids: Path | None = None
    uncertain: int | None = None

    def __post_init__(self) -> None:
        name = self.output_format.value
        if name in _OUTPUT_TYPES and self.out is None:
            raise InvalidOptionError(f"--format {name} requires --out {_OUTPUT_TYPES[name]}")
        for flag, is_set, format_names in (
            ("--out", self.out, ("voc", "yolo", "coco-dataset", "label-studio")),
            ("--coco-ids", self.coco_ids, ("coco",)),
            ("--counts", self.counts, ("table", "jsonl", "csv")),
            ("--keep-edited", self.keep_edited, ("voc", "yolo")),
        ):
            if is_set and name not in format_names:
                raise InvalidOptionError(
                    f"{flag} requires --format {'|'.join(format_names)}, got --format {name}"
                )
