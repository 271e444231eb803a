"""Predictions of the memory that message passing allocates."""

import numpy as np

from semx.factors.model import FactorModel
from semx.factors.table_entries import drop_structured_factors
from semx.factors.validation import compute_table_sizes
from semx.inference.message_passing.kernels.buffers import FIRST_MESSAGE_ROW, pad_size

# The graph, the reduced model and their temporary arrays, per variable of each factor.
BYTES_PER_SLOT = 130
# Marginals, warm starts and their temporary arrays, per state.
BYTES_PER_STATE = 96
# The support and the indicator tables of a factor node, per table entry.
BYTES_PER_FACTOR_NODE_ENTRY = 40


def count_message_bytes(model: FactorModel) -> int:
    """Return the memory of the messages to the variables, and of their unaries and beliefs."""
    degrees = np.bincount(model.scope_variables, minlength=model.n_variables)
    return 8 * int(pad_size(model.cardinalities) @ (FIRST_MESSAGE_ROW + degrees))


def predict_array_bytes(model: FactorModel) -> int:
    """Return the memory of the arrays with an item for each state or scope variable."""
    return BYTES_PER_SLOT * len(model.scope_variables) + BYTES_PER_STATE * len(model.log_unary)


def predict_peak_bytes(model: FactorModel, copy_count: int) -> float:
    """Return the peak memory of a solver that keeps `copy_count` sets of messages at once."""
    dense = drop_structured_factors(model)
    sizes = compute_table_sizes(dense.cardinalities, dense.scope_offsets, dense.scope_variables)
    # A table of three or more variables becomes a node, with a state for each entry.
    is_node = dense.arities > 2
    entry_bytes = 8 * (FIRST_MESSAGE_ROW + dense.arities[is_node]) + BYTES_PER_FACTOR_NODE_ENTRY
    # Each distinct pairwise table is copied once for each direction.
    table_bytes = 16 * dense.log_tables.size
    return float(
        copy_count * (count_message_bytes(model) + sizes[is_node] @ entry_bytes)
        + table_bytes
        + predict_array_bytes(model)
    )
