"""Evidence, query and result files in the formats of the UAI inference competitions."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import InvalidOptionError
from semx.factors.uai_tokens import FilePath, UaiTokens, format_list, read_text, strip_comments

TASKS = ("MAR", "PR", "MAP", "MPE", "MMAP")

_SOLUTION_SEPARATOR = "-BEGIN-"


def read_evidence(path: FilePath) -> dict[int, int]:
    """Read ``{variable: state}`` from a file with or without a leading sample count of 1.

    Raises
    ------
    FormatError
        If the file is invalid, or contains several samples.
    """
    tokens = UaiTokens(path, strip_comments(read_text(path)))
    integers = tokens.read_integers(0, len(tokens), "a non-negative integer").tolist()
    if not integers:
        return {}
    if _has_multiple_samples(tokens, integers):
        raise tokens.make_error(
            0, f"expected one evidence sample, found {integers[0]}; put each in a separate file"
        )
    # A count and its pairs are an odd number of tokens, so an even number includes a sample count.
    return _read_pairs(tokens, 1 if len(integers) % 2 == 0 and integers[0] == 1 else 0)


def _has_multiple_samples(tokens: UaiTokens, integers: list[int]) -> bool:
    """Test whether `integers` is a sample count above 1, followed by that many samples."""
    sample_starts: list[int] = []
    index = 1
    while index < len(integers):
        sample_starts.append(index)
        index += 1 + 2 * integers[index]
    if index != len(integers) or len(sample_starts) != integers[0] or integers[0] < 2:
        return False
    # If the tokens also form one sample, as "2 0 1 3 1" does, the line breaks decide.
    is_valid_single_sample = len(integers) == 1 + 2 * integers[0]
    return not is_valid_single_sample or set(sample_starts) <= set(tokens.compute_line_ends())


def _read_pairs(tokens: UaiTokens, start: int) -> dict[int, int]:
    """Read a count at `start`, then that many variable and state pairs, which end the file."""
    pair_count = tokens.read_integer(start, "the number of variables")
    actual_length = len(tokens) - start - 1
    if actual_length != 2 * pair_count:
        raise tokens.make_error(
            start, f"{pair_count} variables need {2 * pair_count} integers, found {actual_length}"
        )
    pairs = tokens.read_integers(start + 1, actual_length, "a non-negative integer").reshape(-1, 2)
    states: dict[int, int] = {}
    for pair_index, (variable, state) in enumerate(pairs.tolist()):
        if states.setdefault(variable, state) != state:
            raise tokens.make_error(
                start + 1 + 2 * pair_index,
                f"variable {variable} has two states, {states[variable]} and {state}",
            )
    return states


def read_query(path: FilePath) -> list[int]:
    """Read the variables of a marginal MAP query: their count, then their indices.

    Raises
    ------
    FormatError
        If the file is invalid, or lists a variable twice.
    """
    tokens = UaiTokens(path, strip_comments(read_text(path)))
    variable_count = tokens.read_integer(0, "the number of query variables")
    if len(tokens) - 1 != variable_count:
        raise tokens.make_error(
            0,
            f"the first integer is the number of query variables, {variable_count}, "
            f"but {len(tokens) - 1} follow",
        )
    variables: dict[int, None] = {}
    for index, variable in enumerate(
        tokens.read_integers(1, variable_count, "a variable's index").tolist(), 1
    ):
        if variable in variables:
            raise tokens.make_error(index, f"variable {variable} is queried twice")
        variables[variable] = None
    return list(variables)


def write_evidence(evidence: Mapping[int, int], path: FilePath) -> None:
    """Write ``{variable: state}``, both as indices, with no sample count."""
    Path(path).write_text(_format_pairs(evidence) + "\n", encoding="utf-8")


def read_result(path: FilePath) -> list[Floats] | float | Ints | dict[int, int]:
    """Read a result file. Of several solutions separated by ``-BEGIN-``, the last is returned.

    Returns
    -------
    list of arrays, float, array or dict
        By the header: each variable's marginal (``MAR``), the natural logarithm of Z (``PR``),
        an assignment (``MAP`` or ``MPE``), or ``{variable: state}`` (``MMAP``).
    """
    tokens = UaiTokens(path, _select_last_solution(strip_comments(read_text(path))), TASKS)
    start = 2 if _has_sample_count(tokens) else 1
    if tokens.header == "PR":
        tokens.check_min_length(start + 1, "log10 Z")
        tokens.check_max_length(start + 1)
        if not tokens.values[start] < np.inf:
            raise tokens.make_token_error(start, "log10 Z")
        return float(tokens.values[start]) * math.log(10)
    if tokens.header == "MMAP":
        return _read_pairs(tokens, start)
    variable_count = tokens.read_integer(start, "the number of variables")
    if tokens.header in ("MAP", "MPE"):
        tokens.check_max_length(start + 1 + variable_count)
        return tokens.read_integers(start + 1, variable_count, f"{variable_count} states")
    prefix_indices, end = tokens.find_lists(start + 1, variable_count, "marginal")
    tokens.check_max_length(end)
    valid_mask = np.isfinite(tokens.values) & (tokens.values >= 0)
    if not valid_mask.all():
        raise tokens.make_token_error(int(valid_mask.argmin()), "a probability")
    return [segment[1:] for segment in np.split(tokens.values, prefix_indices)[1:]]


def _select_last_solution(text: str) -> str:
    """Keep the header and the text after the last separator, preserving line numbers."""
    previous_text, _, solution = text.rpartition(_SOLUTION_SEPARATOR)
    header = "".join(previous_text.split(maxsplit=1)[:1])
    if solution.split(maxsplit=1)[:1] == [header]:
        header = ""
    return header + " " + "\n" * previous_text.count("\n") + solution


def _has_sample_count(tokens: UaiTokens) -> bool:
    """Test for the sample count of 1 that precedes a solution in the 2010 and 2011 formats."""
    if len(tokens) < 3 or tokens.values[1] != 1:
        return False
    # The token count if that 1 were log10 Z or the number of variables.
    lengths = {"PR": 2, "MAP": 3, "MPE": 3, "MMAP": 4, "MAR": 3 + tokens.values[2]}
    return len(tokens) > lengths[str(tokens.header)]


def format_result(task: str, result: Any) -> str:
    """Format a value of the type that `read_result` returns. ``PR`` is written in log10."""
    if task == "MAR":
        body = format_list(
            format_list(f"{probability:.10g}" for probability in marginal) for marginal in result
        )
    elif task == "PR":
        body = f"{result / math.log(10):.15g}"
    elif task in ("MAP", "MPE"):
        body = format_list(result)
    elif task == "MMAP":
        body = _format_pairs(result)
    else:
        raise InvalidOptionError(f"task must be one of {TASKS}, got {task!r}")
    return f"{task}\n{body}\n"


def _format_pairs(states: Mapping[int, int]) -> str:
    return format_list(f"{variable:d} {state:d}" for variable, state in states.items())
