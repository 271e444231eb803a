"""The columns and values of a DataFrame, matched to a model's variables and states.

A file does not keep types: ``read_csv`` turns the states "1" and "True" into a number and a bool.
A label that equals no name is therefore compared as text, if that matches exactly one name.
"""

import contextlib
import warnings
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from semx.factors.errors import InvalidEvidenceError
from semx.factors.names import Names
from semx.inference.tabular.buffers import States

# The text of a missing value, unless it names a state.
MISSING_TEXTS = frozenset({"", "nan", "<na>"})
# Plausible state names that `pandas.read_csv` reads as missing by default.
CSV_MISSING_STATES = frozenset({"None", "NA", "N/A", "n/a", "null", "NULL"})
# The labels that a message lists.
MAX_LISTED_LABELS = 10


def find_column_variables(data: Any, variables: Sequence[Hashable]) -> list[int]:
    """Return the index in `variables` of each column of the DataFrame `data`."""
    if not isinstance(data, pd.DataFrame):
        raise InvalidEvidenceError(f"data must be a pandas DataFrame, got {type(data).__name__}")
    columns = data.columns.tolist()
    indices = _match_labels(columns, variables)
    if unknown_columns := [name for name, index in zip(columns, indices, strict=True) if index < 0]:
        raise InvalidEvidenceError(
            f"data has columns that are not variables: {format_labels(unknown_columns)}; "
            f"the variables are {format_labels(variables)}"
        )
    if len(set(indices)) < len(indices):
        duplicate = variables[int(np.bincount(indices).argmax())]
        raise InvalidEvidenceError(f"data has several columns for variable {duplicate!r}")
    return indices


def encode_frame(data: pd.DataFrame, names: Names) -> tuple[States, list[int]]:
    """Return the (rows, n) state indices, -1 where unobserved, and each column's variable."""
    variables = find_column_variables(data, names.variables)
    states = np.full((len(names.cardinalities), len(data)), -1, np.int32)
    for variable, (_, column) in zip(variables, data.items(), strict=True):
        states[variable] = _encode_column(column, names.get_state_names(variable))
    return np.ascontiguousarray(states.T), variables


def list_column_states(column: pd.Series) -> list[Hashable]:
    """Return a categorical column's categories, or else the sorted distinct values."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    values = column.cat.categories.tolist() if is_categorical else _factorize_column(column)[1]
    # Values that differ only in padding or in type, such as " 1", "1" and 1, are one state.
    states: dict[str, Any] = {}
    for value in values:
        text = str(value).strip()
        if _convert_to_text(value) not in MISSING_TEXTS and (text not in states or value == text):
            states[text] = value
    values = list(states.values()) if is_categorical else sort_labels(states.values())
    # A missing value makes an integer column float.
    if all(isinstance(value, float | np.floating) and value.is_integer() for value in values):
        return [int(value) for value in values]
    return values


def sort_labels(labels: Collection[Any]) -> list[Any]:
    """Sort `labels`, as text if their types do not compare."""
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=str)


def format_labels(labels: Sequence[Hashable]) -> str:
    """Format the first `MAX_LISTED_LABELS` labels for a message."""
    text, remaining_count = (
        ", ".join(map(repr, labels[:MAX_LISTED_LABELS])),
        len(labels) - MAX_LISTED_LABELS,
    )
    return f"{text} and {remaining_count} more" if remaining_count > 0 else text


def _factorize_column(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return each cell's index among the distinct values, or -1 if missing, and those values."""
    try:
        codes, values = column.array.factorize()
    except TypeError as error:
        raise InvalidEvidenceError(
            f"column {column.name!r} must contain state names, got an {error}"
        ) from None
    # A float32 stays one, since its text would gain digits as a Python float.
    scalar_types = np.bool_, np.integer, np.float64
    return codes, [
        value.item() if isinstance(value, scalar_types) else value for value in values.tolist()
    ]


def _encode_column(column: pd.Series, state_names: Sequence[Hashable]) -> np.ndarray:
    codes, values = _factorize_column(column)
    indices = _match_labels(values, state_names)
    for code, (value, index) in enumerate(zip(values, indices, strict=True)):
        if index < 0 and _convert_to_text(value) not in MISSING_TEXTS:
            row_label = column.index[[np.argmax(codes == code)]].tolist()[0]
            raise InvalidEvidenceError(
                f"column {column.name!r} has the value {value!r} in row {row_label!r}, but the "
                f"states of the variable are {format_labels(state_names)}; NaN means unobserved"
            )
    for name in CSV_MISSING_STATES.intersection(state_names):
        if -1 in codes and name not in getattr(column.dtype, "categories", values):
            warnings.warn(
                f"column {column.name!r} has missing values and never the state {name!r}, which "
                "pandas.read_csv reads as missing unless keep_default_na=False",
                UserWarning,
                skip_file_prefixes=(__file__.rpartition("tabular")[0],),
            )
    return np.array([*indices, -1], np.int32)[codes]


def _match_labels(labels: Sequence[Hashable], names: Sequence[Hashable]) -> list[int]:
    """Return the index in `names` of each label, or -1."""
    index_by_name = {name: index for index, name in enumerate(names)}
    indices = [index_by_name.get(label, -1) for label in labels]
    if -1 not in indices:
        return indices
    index_by_text: dict[str, int] = {}
    for index, text in enumerate(map(_convert_to_text, names)):
        index_by_text[text] = -1 if text in index_by_text else index
    return [
        index if index >= 0 else index_by_text.get(_convert_to_text(label), -1)
        for label, index in zip(labels, indices, strict=True)
    ]


def _convert_to_text(label: Hashable) -> str:
    """Return text that is equal for labels that differ in case, padding or number format."""
    text = str(label).strip().lower()
    if "_" in text:  # `int` and `float` would read the state "2_5" as 25.
        return text
    with contextlib.suppress(ValueError):
        return str(int(text))
    with contextlib.suppress(ValueError):
        return repr(float(text)).removesuffix(".0")
    return text
