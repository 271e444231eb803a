import math

import numpy as np
import pytest

from semx.factors import (
    FormatError,
    InvalidOptionError,
    format_result,
    read_evidence,
    read_result,
    write_evidence,
)
from semx.factors.uai_results import read_query


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("0", {}),
        ("1\n0\n", {}),
        ("1 1 0", {1: 0}),
        ("1\n1 1 0", {1: 0}),
        ("2\r\n3 1\r\n0 2\r\n", {3: 1, 0: 2}),
        ("1\n2 3 1 0 2", {3: 1, 0: 2}),
        ("2 3 1 3 1", {3: 1}),
        ("2 0 1 4 1", {0: 1, 4: 1}),
        ("2\n0 1\n4 1", {0: 1, 4: 1}),
        ("c 1 sample\n2 # pairs\n0 1 # first\n4 1", {0: 1, 4: 1}),
    ],
)
def test_read_evidence_optional_sample_count_round_trips(write_file, text, expected):
    path = write_file(text)
    assert read_evidence(path) == expected
    write_evidence(expected, path)
    assert read_evidence(path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 3 1 0", "2 variables need 4 integers, found 3"),
        ("2\n1 0 1\n1 0 0", "one evidence sample, found 2"),
        ("2\n0\n1 4 1", "one evidence sample, found 2"),
        ("2\n1\n5 0\n0", "one evidence sample, found 2"),
        ("2 1 0 1 1 0 0", "one evidence sample, found 2"),
        ("3\n0\n0\n0", "one evidence sample, found 3"),
        ("2\n3 1\n3 0", "line 3: variable 3 has two states, 1 and 0"),
        ("1 0 -1", "expected a non-negative integer, found '-1'"),
    ],
)
def test_read_evidence_invalid_file_raises(write_file, text, message):
    with pytest.raises(FormatError, match=message):
        read_evidence(write_file(text))


@pytest.mark.parametrize(
    ("task", "result", "text"),
    [
        ("MAR", [[0.25, 0.75], [1.0]], "MAR\n2 2 0.25 0.75 1 1\n"),
        ("PR", math.log(1000), "PR\n3\n"),
        ("MPE", [1, 0], "MPE\n2 1 0\n"),
        ("MMAP", {7: 0, 2: 1}, "MMAP\n2 7 0 2 1\n"),
        ("MAP", [1, 0, 2], "MAP\n3 1 0 2\n"),
    ],
)
def test_format_result_round_trips(write_file, task, result, text):
    assert format_result(task, result) == text
    assert format_result(task, read_result(write_file(text))) == text


def test_format_result_unknown_task_raises():
    with pytest.raises(InvalidOptionError, match="MLC"):
        format_result("MLC", [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("MPE\n2 0 0\n-BEGIN-\n2 0 1\n-BEGIN-\n2 1 1\n", [1, 1]),
        ("MPE\n-BEGIN-\n1\n2 0 1\n", [0, 1]),
        ("MAP 2 0 0 -BEGIN- MAP 2 1 0", [1, 0]),
        ("MPE\n1\n1", [1]),
        ("MPE\n1\n1 0", [0]),
        ("PR\n1\n", math.log(10)),
        ("PR\n1\n-2\n", math.log(0.01)),
        ("c solver 3\nPR\n5\n-BEGIN-\n2 # not -BEGIN-\n", math.log(100)),
        ("MAR\n1\n2 1 1 2 0.25 0.75", [[1], [0.25, 0.75]]),
        ("MAR\n1 2 1 0", [[1, 0]]),
        ("MMAP\n1 6 2", {6: 2}),
        ("MMAP\n1\n1 6 2", {6: 2}),
    ],
)
def test_read_result_solver_output_returns_last_solution(write_file, text, expected):
    np.testing.assert_equal(round_floats(read_result(write_file(text))), round_floats(expected))


def round_floats(result):
    return round(result, 10) if isinstance(result, float) else result


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MPE\n2 0 1\n-BEGIN-\n2 0", "line 4: unexpected end of file"),
        ("MPE\n2 0 1\n-BEGIN-\n", "unexpected end of file"),
        ("PR\n2\n-1.5\n-2.5", "line 3: expected the end of the file"),
        ("MPE\n2\n2 0 1\n2 1 1", "expected the end of the file"),
        ("MMAP\n2 0 1 4", "2 variables need 4 integers"),
    ],
)
def test_read_result_truncated_or_multiple_samples_raises(write_file, text, message):
    with pytest.raises(FormatError, match=message):
        read_result(write_file(text))


@pytest.mark.parametrize("text", ["3 4 0 2", "\ufeff3\r\n4\t0 2 \r\n\r\n", "# query\n3\n4 0 2"])
def test_read_query_returns_variables_in_order(tmp_path, text):
    (path := tmp_path / "model.query").write_text(text, encoding="utf-8")
    assert read_query(path) == [4, 0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected the number of query variables"),
        ("4 0 2", "number of query variables, 4, but 2 follow"),
        ("2 1 -3", "expected a variable's index, found '-3'"),
        ("2\n5\n5", "line 3: variable 5 is queried twice"),
    ],
)
def test_read_query_invalid_file_raises(tmp_path, text, message):
    (path := tmp_path / "model.query").write_text(text)
    with pytest.raises(FormatError, match=message):
        read_query(path)
