"""Results in the layouts of pgmpy's ``predict_probability`` and ``predict``."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.errors import InvalidEvidenceError
from semx.factors.names import Names
from semx.inference.assignments.frames import build_label_index
from semx.inference.tabular.buffers import States


def select_targets(
    names: Names, states: States, column_variables: list[int], variables: Iterable[Hashable] | None
) -> Ints:
    """Return the indices of `variables`: by default, those without a column or with a NaN."""
    if variables is None:
        is_complete = np.zeros(states.shape[1], np.bool_)
        is_complete[column_variables] = True
        return np.flatnonzero(~is_complete | (states < 0).any(axis=0))
    if isinstance(variables, str) or not isinstance(variables, Iterable):
        raise InvalidEvidenceError(f"variables must be a list, such as [{variables!r}]")
    return np.array(list(dict.fromkeys(map(names.get_variable_index, variables))), np.int64)


def build_probability_frame(
    names: Names, targets: Ints, marginals: Floats, index: pd.Index
) -> pd.DataFrame:
    """Return the columns "variable_state" of `targets`, which `marginals` has in index order."""
    if (np.diff(targets) < 0).any():
        sorted_targets = np.sort(targets)
        offsets = compute_offsets(names.cardinalities[sorted_targets])
        starts = offsets[np.searchsorted(sorted_targets, targets)]
        marginals = marginals[:, expand_ranges(starts, names.cardinalities[targets])]
    columns = [
        f"{names.variables[variable]}_{state}"
        for variable in targets.tolist()
        for state in names.get_state_names(variable)
    ]
    return pd.DataFrame(marginals, index=index, columns=columns, copy=False)


def complete_frame(
    names: Names, data: pd.DataFrame, column_variables: list[int], states: States, assignments: Ints
) -> pd.DataFrame:
    """Return the columns of `data`, then the other variables, with the states of `assignments`.

    A column without missing values is unchanged, and a categorical column stays categorical.
    """
    is_complete = (states >= 0).all(axis=0).tolist()
    arrays = {
        variable: column.array
        for variable, (_, column) in zip(column_variables, data.items(), strict=True)
    }
    labels = data.columns.tolist()
    state_indexes: dict[str, pd.Index] = {}
    for variable, name in enumerate(names.variables):
        if variable not in arrays:
            labels.append(name)
        elif is_complete[variable]:
            continue
        state_names, codes = names.get_state_names(variable), assignments[:, variable]
        if (key := repr(state_names)) not in state_indexes:
            state_indexes[key] = build_label_index(state_names)
        if isinstance(arrays.get(variable), pd.Categorical):
            ordered = arrays[variable].ordered
            categories = _select_categories(arrays[variable].categories, state_indexes[key])
            codes = np.append(categories.get_indexer(state_indexes[key]), -1)[codes]
            arrays[variable] = pd.Categorical.from_codes(codes, categories, ordered, validate=False)
        else:
            arrays[variable] = state_indexes[key].array.take(codes, allow_fill=True)
    frame = pd.DataFrame(arrays, index=data.index)
    frame.columns = build_label_index(labels)
    return frame


def _select_categories(categories: pd.Index, state_names: pd.Index) -> pd.Index:
    """Keep a column's `categories` and their order, if they include every state."""
    return categories if set(state_names) <= set(categories) else state_names
