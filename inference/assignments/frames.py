"""Assignments as a pandas DataFrame of state names. pandas is imported on first use."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from semx.factors.errors import InvalidModelError
from semx.factors.names import Names

if TYPE_CHECKING:
    import pandas as pd


def build_label_index(labels: Sequence[Hashable]) -> "pd.Index":
    """Return `labels` as a flat index, also if they are tuples."""
    import pandas as pd

    return pd.Index(list(labels), tupleize_cols=False)


def build_state_frame(names: Names, states: np.ndarray) -> "pd.DataFrame":
    """Return a categorical column for each variable of the (rows, n) `states`; -1 becomes NaN."""
    import pandas as pd

    # Building a dtype takes longer than converting a column, and variables often share theirs.
    dtypes: dict[str, pd.CategoricalDtype] = {}
    columns = {}
    for variable in range(states.shape[1]):
        state_names = names.get_state_names(variable)
        if (key := repr(state_names)) not in dtypes:
            categories = build_label_index(state_names)
            if categories.hasnans:
                raise InvalidModelError(
                    f"variable {names.variables[variable]!r} has the states {state_names!r}, but "
                    "None and NaN mean unobserved in a DataFrame; rename that state"
                )
            dtypes[key] = pd.CategoricalDtype(categories)
        columns[variable] = pd.Categorical.from_codes(
            states[:, variable], dtype=dtypes[key], validate=False
        )
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(states)), copy=False)
    frame.columns = build_label_index(names.variables)
    return frame
