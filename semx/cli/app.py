"""The entry point: the list of commands, and error reporting."""

import atexit
import gc
import io
import os
import sys
import warnings

import typer

from semx.cli.classify import classify
from semx.cli.compare import compare
from semx.cli.console import describe_error, escape_control_characters, print_message
from semx.cli.demo import demo
from semx.cli.detect import detect
from semx.cli.evaluate import evaluate
from semx.cli.explain import explain
from semx.cli.find import find
from semx.cli.index import index
from semx.cli.infer import infer
from semx.cli.search import search
from semx.cli.segment import segment
from semx.cli.train import train
from semx.factors.errors import SemxError

app = typer.Typer(
    help="Approximate inference in Markov networks, and an object detector built on it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_VISION_COMMANDS = demo, find, train, detect, classify, evaluate, explain, segment, index, search
for command in (*_VISION_COMMANDS, infer, compare):
    # Without short_help, the list of commands truncates each summary.
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return f"semx: warning: {escape_control_characters(str(message))}\n"


def main() -> None:
    # Set before the libraries load: semx manages threads and reports corrupt images itself.
    for name, value in (
        ("OMP_NUM_THREADS", "1"),
        ("OPENCV_LOG_LEVEL", "SILENT"),
        ("OPENCV_FFMPEG_LOGLEVEL", "-8"),  # FFmpeg's AV_LOG_QUIET.
    ):
        os.environ.setdefault(name, value)
    # Garbage collection of the libraries' objects, at import and at exit, is 20% of a short run.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    warnings.formatwarning = _format_warning
    try:
        app(prog_name="semx")
    except (SemxError, OSError) as error:  # Any other error is a bug, and keeps its traceback.
        print_message(f"semx: {describe_error(error)}")
        sys.exit(1)
