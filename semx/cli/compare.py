"""``semx compare``: run several inference methods on UAI files."""

import json
import math
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from semx.cli import options
from semx.cli.console import describe_error, get_max_width, print_message, print_row
from semx.cli.records import Record, write_records

if TYPE_CHECKING:
    import pandas as pd

    from semx.inference import Method
    from semx.storage.overwrite import OverwriteGuard

# The size of one plot, in inches.
PANEL_WIDTH, PANEL_HEIGHT = 6.5, 4.5
# The columns of the text table. Those with a format are numeric and right-aligned.
_COLUMN_FORMATS = {
    "model": "",
    "method": "",
    "status": "",
    "error": ".1e",
    "log_z": ".4f",
    "log_z_kind": "",
    "log_z_error": "+.4f",
    "log_value": ".4f",
    "bound": ".4f",
    "iterations": "d",
    "seconds": ".4f",
}


class Task(StrEnum):
    MAR = "MAR"
    MAP = "MAP"
    MMAP = "MMAP"


def compare(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE.uai...",
            help="Model files. Any FILE.uai.evid, .query, .MAR, .PR, .MAP and .MPE is read too.",
        ),
    ],
    methods: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="Each may have settings, as in bp:damping=0.5:max_iter=50.  "
            "[default: bp,trbp,ctrw,mean-field,gibbs; for MAP max-product,trws; for MMAP auto; "
            "with several time limits also auto]",
        ),
    ] = None,
    task: Annotated[
        Task,
        Option(
            case_sensitive=False, help="Marginals and log Z, the best assignment, or marginal MAP."
        ),
    ] = Task.MAR,
    reference: Annotated[
        str, Option(metavar="METHOD", help="For models without result files; or 'none'.")
    ] = "exact",
    time_limit: Annotated[
        list[float] | None,
        Option(min=0, help="Seconds for each run. Repeat it for a run under each limit."),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Plot error against time or, with several time limits, value and bound: "
            ".png, .pdf or .svg.",
        ),
    ] = None,
    output_format: options.OutputFormat = options.RecordFormat.TABLE,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare inference methods on UAI models: error, log Z, convergence and time."""
    from semx.factors.errors import InvalidOptionError, SemxError
    from semx.storage.overwrite import OverwriteGuard

    guard = OverwriteGuard(files, overwrite)
    if plot:
        if plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise InvalidOptionError(f"--plot must end in .png, .pdf or .svg, got {plot}")
        guard.check_output(plot)

    from semx.inference.comparison.cases import Case
    from semx.inference.comparison.sweep import Sweep

    backends = None
    if methods is not None:
        backends = {spec.strip(): _parse_method(spec) for spec in methods.split(",")}
    reference_backend = None if reference == "none" else _parse_method(reference)
    cases = {}
    for path in files:
        try:
            cases[str(path)] = Case.from_uai(path)
        except (SemxError, OSError) as error:
            print_message(f"semx: {describe_error(error)}")
    if cases:
        sweep = Sweep(cases, backends, task.value, reference_backend, time_limit=time_limit)
        try:
            sweep.compute_rows(jobs, scheduler)
        finally:  # Also after Ctrl-C or a cluster failure.
            if rows := sweep.get_rows():
                _print_rows(rows, output_format)
        if plot:
            _save_plot(sweep.to_frame(), plot, guard)
    if len(cases) < len(set(files)):
        raise Exit(1)


def _parse_method(spec: str) -> Method:
    from semx.factors.errors import InvalidOptionError
    from semx.inference import configure

    name, *assignments = spec.strip().split(":")
    settings = {}
    for assignment in assignments:
        option, separator, value = assignment.partition("=")
        if not separator:
            raise InvalidOptionError(
                f"expected option=value in method {spec!r}, got {assignment!r}"
            )
        if option in settings:
            raise InvalidOptionError(f"method {spec!r} sets {option} twice")
        try:
            settings[option] = json.loads(value.lower())
        except ValueError:
            settings[option] = value
    return configure(name, **settings)


def _print_rows(rows: list[dict[str, Any]], output_format: options.RecordFormat) -> None:
    def is_missing(value: Any) -> bool:
        # JSON has no infinity.
        is_invalid_json = output_format == options.RecordFormat.JSONL and value in (
            math.inf,
            -math.inf,
        )
        return is_invalid_json or (isinstance(value, float) and math.isnan(value))

    records = [
        {column: None if is_missing(value) else value for column, value in row.items()}
        for row in rows
    ]
    write_records(output_format, records, list(rows[0]), _print_text_table)


def _print_text_table(records: Iterable[Record]) -> None:
    records = list(records)
    formats = {name: _COLUMN_FORMATS[name] for name in records[0] if name in _COLUMN_FORMATS}
    if len({record["time_limit"] for record in records}) > 1:
        formats["time_limit"] = "g"
    table_rows = [list(formats)]
    for record in records:
        table_rows.append(
            [
                "-" if record[name] is None else format(record[name], spec)
                for name, spec in formats.items()
            ]
        )
    widths = [
        get_max_width(cells) * (1 if formats[cells[0]] else -1)
        for cells in zip(*table_rows, strict=True)
    ]
    for table_row in table_rows:
        print_row(table_row, widths)
    for record in records:
        if record["message"]:
            print_message(f"{record['model']}, {record['method']}: {record['message']}")


def _save_plot(table: pd.DataFrame, path: Path, guard: OverwriteGuard) -> None:
    from matplotlib.figure import Figure

    from semx.cli.figures import save_figure
    from semx.plots.comparison import plot_error_against_time, plot_value_against_time

    figure = Figure(figsize=(PANEL_WIDTH, PANEL_HEIGHT), layout="constrained")
    if table.duplicated(["model", "method"]).any():
        models = table["model"].unique()
        column_count = math.ceil(math.sqrt(len(models)))
        row_count = math.ceil(len(models) / column_count)
        figure.set_size_inches(PANEL_WIDTH * column_count, PANEL_HEIGHT * row_count)
        for index, model in enumerate(models, 1):
            ax = figure.add_subplot(row_count, column_count, index)
            plot_value_against_time(table[table["model"] == model], ax)
    else:
        plot_error_against_time(table, figure.subplots())
    save_figure(figure, path, guard)
