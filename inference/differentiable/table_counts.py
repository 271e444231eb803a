"""The gradient of a method's log Z with respect to the log tables."""

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.model import FactorModel
from semx.factors.table_entries import drop_structured_factors, sum_into_tables
from semx.inference.message_passing.state import MessageState
from semx.inference.results import Beliefs


def compute_table_counts(model: FactorModel, beliefs: Beliefs) -> Floats:
    """Return the expected coefficient of each entry of ``model.get_factor_set().log_tables``."""
    if model.structured is not None:
        # The table of a structured factor can be too large to compute, and is not learned.
        if compute_dense := getattr(beliefs.factor_source, "compute_dense", None):
            values = compute_dense()
        else:
            tables = map(beliefs.factor_belief, model.structured.dense_factors.tolist())
            values = np.concatenate([np.empty(0), *tables], axis=None)
        return sum_into_tables(drop_structured_factors(model), values)
    state = beliefs.state
    # If each factor is an edge, this accumulates the beliefs without storing one for each factor.
    if isinstance(state, MessageState) and state.pairwise.structure.groups is None:
        return state.compute_expected_counts()
    return sum_into_tables(model, beliefs.compute_factor_beliefs())
