import csv
import io
import json
import signal
from pathlib import Path

import pytest
from command import run_command
from enumeration import enumerate_model, make_spin_glass
from PIL import Image

from semx.factors import write_uai
from semx.inference.sampling.gibbs import Gibbs

MODEL = make_spin_glass(0, 3, 3)


@pytest.fixture
def grid_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_uai(MODEL, "=grid.uai")
    return "=grid.uai"


def run_compare_jsonl(*arguments):
    result = run_command("compare", *arguments, "--format", "jsonl")
    assert result.returncode == 0, result.stderr
    return [json.loads(line, parse_constant=pytest.fail) for line in result.stdout.splitlines()]


def test_compare_prints_row_per_model_and_method(grid_path):
    write_uai(make_spin_glass(1, 2, 2), "small.uai")
    methods = ["exact", "trbp:max_iter=2:schedule=parallel", "exact:memory_limit=1"]
    records = run_compare_jsonl(grid_path, "small.uai", "--methods", ",".join(methods))
    assert [(record["model"], record["method"]) for record in records] == [
        (model, method) for model in (grid_path, "small.uai") for method in methods
    ]
    exact_record, truncated_record, failed_record = records[:3]
    assert exact_record["log_z"] == pytest.approx(enumerate_model(MODEL).log_z)
    assert (
        truncated_record["status"],
        truncated_record["converged"],
        truncated_record["iterations"],
    ) == (
        "not converged",
        False,
        2,
    )
    assert (failed_record["status"], failed_record["error"], failed_record["iterations"]) == (
        "failed",
        None,
        None,
    )


@pytest.mark.parametrize(
    ("output_format", "header_line_count"), [("table", 1), ("csv", 1), ("jsonl", 0)]
)
def test_compare_interrupt_prints_finished_rows(
    grid_path, output_format, header_line_count, monkeypatch
):
    monkeypatch.setattr(Gibbs, "infer", lambda *_: signal.raise_signal(signal.SIGINT))
    result = run_command(
        "compare", grid_path, "--methods", "exact,gibbs,bp", "--jobs", 1, "--format", output_format
    )
    (row,) = result.stdout.splitlines()[header_line_count:]
    assert result.returncode == 130
    assert "exact" in row


def test_compare_map_without_reference_has_null_error(grid_path):
    (record,) = run_compare_jsonl(
        grid_path, "--task", "map", "--methods", "exact", "--reference", "none"
    )
    assert record["log_value"] == pytest.approx(enumerate_model(MODEL).best_log_value)
    assert (record["optimal"], record["error"]) == (True, None)


def test_compare_missing_file_still_prints_table_and_plot(grid_path):
    result = run_command("compare", "absent.uai", grid_path, "--plot", "out/errors.png")
    assert result.returncode == 1
    assert result.stderr == "semx: absent.uai: No such file or directory\n"
    header, *rows = (line.split() for line in result.stdout.splitlines())
    assert header[:4] == ["model", "method", "status", "error"]
    assert [row[1] for row in rows] == ["bp", "trbp", "ctrw", "mean-field", "gibbs"]
    with Image.open("out/errors.png") as image:
        assert image.width > 500


def test_compare_plot_replaces_only_unedited_output(grid_path):
    arguments = "compare", grid_path, "--methods", "bp", "--plot", "errors.svg"
    assert [run_command(*arguments).returncode for _ in range(2)] == [0, 0]
    plot_path = Path("errors.svg")
    edited_content = plot_path.read_bytes().replace(b"</svg>", b"<text>note</text></svg>")
    plot_path.write_bytes(edited_content)
    result = run_command(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--overwrite" in result.stderr
    assert plot_path.read_bytes() == edited_content
    assert run_command(*arguments, "--overwrite").returncode == 0
    assert b"<text>note" not in plot_path.read_bytes()


def test_compare_csv_escapes_formula_in_path(grid_path):
    text = run_command("compare", grid_path, "--methods", "mean-field", "--format", "csv").stdout
    (row,) = csv.DictReader(io.StringIO(text))
    assert row["model"] == "'=grid.uai"
    assert float(row["log_z_error"]) < 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "nonsense"], "unknown method"),
        (["--methods", "bp:damping"], "option=value"),
        (["--methods", "bp:damping=lots"], "damping must be"),
        (["--methods", "bp:method=bp"], "method"),
        (["--methods", "bp,bp:edge_weights=0.5"], "does not use edge_weights"),
        (["--methods", "bp:damping=0.1:damping=0.5"], "sets damping twice"),
        (["--plot", "errors.docx"], ".png"),
    ],
)
def test_compare_invalid_option_prints_one_line(grid_path, arguments, message):
    result = run_command("compare", grid_path, *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_compare_several_time_limits_plots_log_z(grid_path):
    limits = "--time-limit", "1", "--time-limit", "2"
    result = run_command("compare", grid_path, "--methods", "ctrw", *limits, "--plot", "plot.svg")
    assert [line.split()[-1] for line in result.stdout.splitlines()] == ["time_limit", "1", "2"]
    assert "bound" in Path("plot.svg").read_text()
