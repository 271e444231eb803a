"""``semx search``."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from semx.cli import options
from semx.cli.console import print_message, print_table
from semx.cli.inputs import parse_box
from semx.cli.records import Record, write_records

if TYPE_CHECKING:
    from semx.retrieval.ranking import Hit

_COLUMNS = ("image", "score", "x0", "y0", "x1", "y1", "frame", "time")


def search(
    index: Annotated[Path, Argument(metavar="INDEX", help="A file from 'semx index'.")],
    query: Annotated[Path, Argument(metavar="QUERY", help="An image of the object or scene.")],
    box: Annotated[
        str | None, Option(metavar="X0,Y0,X1,Y1", help="The part of QUERY to find, in pixels.")
    ] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="The maximum number of hits.")] = 10,
    min_score: Annotated[
        float, Option(metavar="S", help="The minimum score to report, from 0 to 1.")
    ] = 0.5,
    output_format: options.OutputFormat = options.RecordFormat.TABLE,
) -> None:
    """Find an object or a scene in indexed images and videos."""
    from semx.retrieval.image_index import ImageIndex

    query_box = None if box is None else parse_box(box)
    hits = ImageIndex.load(index).search(query, query_box, top=top, min_score=min_score)
    write_records(output_format, map(_make_record, hits), _COLUMNS, _print_rows, _flatten_record)
    if not hits:
        print_message("No match." + (" --min-score 0 lists lower scores." if min_score else ""))


def _make_record(hit: Hit) -> Record:
    video_fields = {} if hit.frame is None else {"frame": hit.frame, "time": hit.time}
    return {"image": hit.image, "score": hit.score, "box": hit.box} | video_fields


def _flatten_record(record: Record) -> list[Record]:
    from semx.outputs.rows import BOX_COLUMNS

    return [{**record, **dict(zip(BOX_COLUMNS, record["box"], strict=True))}]


def _print_rows(rows: Iterable[Record]) -> None:
    """Print nothing without rows, and the last two columns only if a hit is in a video."""
    lines, has_video = [list(_COLUMNS)], False
    for row in rows:
        has_video |= "frame" in row
        box_cells = [f"{value:.1f}" for value in row["box"]]
        video_cells = [str(row["frame"]), _format_time(row["time"])] if "frame" in row else ["", ""]
        lines.append([row["image"], f"{row['score']:.3f}", *box_cells, *video_cells])
    if len(lines) > 1:
        print_table([line if has_video else line[:-2] for line in lines])


def _format_time(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"
