"""Parameters that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class RecordFormat(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"
    CSV = "csv"


ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A file from 'semx train'.")]
ImagePaths = Annotated[list[Path], Argument(metavar="PATH", help="Images, or directories of them.")]
DataPath = Annotated[Path, Argument(metavar="DATA", help="A directory or an annotation file.")]
OutputDirectory = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
Split = Annotated[
    Path | None, Option(metavar="FILE", help="A list of the images to use, one per line.")
]
Classes = Annotated[str | None, Option(metavar="A,B", help="The classes to keep.")]
PresetName = Annotated[
    str | None,
    Option(metavar="sift|paper|dinov2", help="The features and part evidence."),
]
Inference = Annotated[
    str | None,
    Option(
        metavar="METHOD",
        help="The inference method, such as trbp, bp or ctrw; or 'unfiltered' or 'vote'."
        "  [default: trbp; exact on trees and small fans]",
    ),
]
MaxClasses = Annotated[
    int, Option(metavar="N", help="The number of classes that pass the ranking stage.")
]
MinSize = Annotated[
    float | None, Option(metavar="PX", help="The minimum square root of an object's area.")
]
MaxSize = Annotated[
    float | None, Option(metavar="PX", help="The maximum square root of an object's area.")
]
MaxDetections = Annotated[
    int | None,
    Option(metavar="N", help="The limit for each image.  [default: 100, or more for crowds]"),
]
Resolution = Annotated[
    float | None,
    Option(
        metavar="F",
        help="A factor of at most 1 on the working resolution. Lower is faster, and misses more "
        "small objects.  [default: 1]",
    ),
]
FORMAT_OPTION = Option("--format", case_sensitive=False, help="The output format.")
OutputFormat = Annotated[RecordFormat, FORMAT_OPTION]
Jobs = Annotated[int | None, Option(min=1, metavar="N", help="Cores to use.  [default: all]")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")]
Cache = Annotated[
    Path | None, Option(metavar="DIR", help="Cache dinov2's features in DIR between runs.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace existing files that are not unedited semx outputs.")
]
