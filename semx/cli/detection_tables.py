"""Printing detections or their counts as a table, CSV or JSON Lines."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from semx.cli.console import get_max_width, print_message, print_row
from semx.cli.detection_options import DetectionFormat, OutputOptions
from semx.images.video import is_video
from semx.outputs import rows
from semx.outputs.rows import ImageDetections

# The minimum width of a number in the table. It fits a coordinate of 99999.9.
_NUMBER_WIDTH = 7


class _Column(NamedTuple):
    """`width` is negative for left-aligned text. The table applies `format_spec`."""

    name: str
    width: int
    format_spec: str = ""


def print_results(
    results: Iterable[ImageDetections],
    settings: OutputOptions,
    paths: Sequence[Path],
    classes: Sequence[str],
) -> None:
    """Print each of `results` to standard output as soon as it is produced."""
    if settings.counts:
        results = _report_totals(results, classes)
    records = (
        rows.make_image_record(result, classes if settings.counts or result.frame else None)
        for result in results
    )
    if settings.output_format == DetectionFormat.JSONL:
        rows.write_jsonl(records, sys.stdout)
        return
    columns = [_Column("image", -get_max_width(itertools.chain(["image"], paths)))]
    if any(map(is_video, paths)):
        columns += [_Column("frame", _NUMBER_WIDTH), _Column("time", _NUMBER_WIDTH, ".2f")]
    if settings.uncertain:
        columns.append(_Column("uncertainty", len("uncertainty"), ".2f"))
    if settings.counts:
        # A class may have the name of another column, so its count is not looked up by name.
        names = [column.name for column in columns]
        cell_rows = ([*map(record.get, names), *record["counts"].values()] for record in records)
        columns += [_Column(label, get_max_width([label, "9999"])) for label in classes]
    else:
        columns.append(_Column("label", -get_max_width(["label", *classes])))
        columns.append(_Column("score", len("score"), ".3f"))
        columns += [_Column(name, _NUMBER_WIDTH, ".1f") for name in rows.BOX_COLUMNS]
        flat_rows = (row for record in records for row in rows.flatten_image_record(record))
        cell_rows = ([row.get(column.name) for column in columns] for row in flat_rows)
    if settings.output_format == DetectionFormat.CSV:
        rows.write_csv([column.name for column in columns], cell_rows, sys.stdout)
    else:
        _print_table(columns, cell_rows)


def _print_table(columns: Sequence[_Column], cell_rows: Iterable[Sequence[Any]]) -> None:
    def format_cell(value: object, column: _Column) -> str:
        if value is None:
            return "-" if column.name == "label" else ""
        return format(value, column.format_spec)

    widths = [column.width for column in columns]
    print_row([column.name for column in columns], widths)
    for cells in cell_rows:
        print_row(list(map(format_cell, cells, columns, strict=True)), widths)


def _report_totals(
    results: Iterable[ImageDetections], classes: Sequence[str]
) -> Iterator[ImageDetections]:
    totals, maxima, result_count = Counter[str](), Counter[str](), 0
    for result in results:
        counts = Counter(detection.label for detection in result.detections)
        totals, maxima, result_count = totals + counts, maxima | counts, result_count + 1
        yield result
    for label in classes if result_count else ():
        print_message(
            f"{label}: total {totals[label]}, mean {totals[label] / result_count:.2f}, "
            f"maximum {maxima[label]}"
        )
