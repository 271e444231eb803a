import math

import pytest
import typer
from typer.testing import CliRunner

from semx.cli.infer import infer
from semx.factors import FormatError, InvalidEvidenceError, InvalidOptionError


@pytest.fixture
def run_infer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.uai").write_text("MARKOV 2 2 3 1 2 0 1 6 1 2 3 4 8 2")
    (tmp_path / "m.evid").write_text("1 0 0")
    (tmp_path / "other.evid").write_text("1 7 0")
    (tmp_path / "m.query").write_text("1 1")
    (tmp_path / "both.query").write_text("2 1 0")
    (tmp_path / "other.query").write_text("1 2")
    app = typer.Typer()
    app.command()(infer)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "task", "expected"),
    [
        ([], "MAR", [2, 2, 0.3, 0.7, 3, 0.25, 0.5, 0.25]),
        (["--task", "PR", "--method", "bp"], "PR", [math.log10(20)]),
        (["--task", "pr", "--evidence", "m.evid"], "PR", [math.log10(6)]),
        (["--task", "MAP", "--time-limit", "5", "--memory-limit", "0.5"], "MAP", [2, 1, 1]),
        (["--task", "MAP", "--evidence", "m.evid"], "MAP", [2, 0, 2]),
        (["--task", "mpe"], "MPE", [2, 1, 1]),
        (["--task", "MMAP", "--query", "m.query"], "MMAP", [1, 1, 1]),
        (
            [
                "--task",
                "MMAP",
                "--query",
                "both.query",
                "--evidence",
                "m.evid",
                "--method",
                "exact",
            ],
            "MMAP",
            [2, 1, 2, 0, 0],
        ),
    ],
)
def test_infer_prints_only_result_to_stdout(run_infer, arguments, task, expected):
    result = run_infer("m.uai", *arguments)
    header, body = result.stdout.splitlines()
    assert (header, list(map(float, body.split()))) == (task, pytest.approx(expected))
    assert f"method: {'bp' if 'bp' in arguments else 'exact'}" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["m.uai", "--evidence", "other.evid"], InvalidEvidenceError, "other.evid.*variable 7"),
        (["m.uai", "--method", "magic"], InvalidOptionError, "magic"),
        (["m.uai", "--task", "MMAP"], InvalidOptionError, "needs --query"),
        (["m.uai", "--query", "m.query"], InvalidOptionError, "needs --task MMAP, got MAR"),
        (
            ["m.uai", "--task", "MMAP", "--query", "other.query"],
            InvalidEvidenceError,
            "other.query.*variable 2",
        ),
        (["m.evid"], FormatError, "m.evid, line 1"),
        (["absent.uai"], OSError, "absent.uai"),
    ],
)
def test_infer_invalid_input_raises_with_cause(run_infer, arguments, error, message):
    with pytest.raises(error, match=message):
        run_infer(*arguments)
