"""The arrays of a search tree, and the predicted cost of its root."""

import numpy as np

from semx.factors.arrays import Floats, compute_offsets, expand_ranges
from semx.factors.validation import compute_table_sizes
from semx.inference.graph.incidence import Incidence
from semx.inference.search.tree import state
from semx.inference.search.tree.propagation import SLOT_OPERATIONS

# One operation of the tree's kernels, on one AMD EPYC core.
SECONDS_PER_OPERATION = 3e-9
# The trail holds at most this many copies of the blocks, or ``MIN_TRAIL_SIZE`` values. Its pages
# are only committed on use.
MAX_TRAIL_COPIES = 8
MIN_TRAIL_SIZE = 2**22


def predict_tree_bytes(arrays: Incidence) -> int:
    """Return the size of the tree's beliefs and messages, with their two copies."""
    state_count = len(arrays.log_unary) + int(arrays.cardinalities[arrays.scope_variables].sum())
    return 24 * (state_count + len(arrays.cardinalities) + 2 * len(arrays.table_starts))


def predict_sweep_seconds(arrays: Incidence) -> float:
    """Return the predicted time of one sweep of the root in both directions."""
    cardinalities, offsets = arrays.cardinalities, arrays.scope_offsets
    table_sizes = compute_table_sizes(cardinalities, offsets, arrays.scope_variables)
    operation_count = np.diff(offsets) @ (table_sizes + 3.0 * SLOT_OPERATIONS)
    return SECONDS_PER_OPERATION * float(operation_count)


def allocate_tree(
    arrays: Incidence, factor_maxima: Floats, memory_limit: float
) -> state.SearchTree:
    """Return the root with zero messages. `factor_maxima` bounds each factor's entries."""
    cardinalities, variable_count = arrays.cardinalities, len(arrays.cardinalities)
    message_sizes = np.add.reduceat(
        cardinalities[arrays.scope_variables], arrays.scope_offsets[:-1]
    )
    offsets = compute_offsets(
        np.concatenate([cardinalities + state.VARIABLE_HEADER, message_sizes + state.FACTOR_HEADER])
    )
    starts, values = arrays.state_offsets[:-1], np.zeros(offsets[-1])
    unary_maxima = np.maximum.reduceat(arrays.log_unary, starts)
    belief_indices = expand_ranges(offsets[:variable_count] + state.VARIABLE_HEADER, cardinalities)
    values[belief_indices] = arrays.log_unary - unary_maxima.repeat(cardinalities)
    values[offsets[:variable_count]] = np.add.reduceat(
        arrays.log_unary > -np.inf, starts, dtype=int
    )
    values[offsets[variable_count:-1] + state.FACTOR_HEADER - 1] = factor_maxima
    registers = np.zeros(state.REGISTER_COUNT, np.int64)
    registers[state.LAST_CONFLICT] = -1
    trail_size = max(MIN_TRAIL_SIZE, MAX_TRAIL_COPIES * len(values))
    degrees = np.diff(arrays.slot_offsets)
    return state.SearchTree(
        registers=registers,
        values=values,
        block_offsets=offsets,
        root_values=np.empty_like(values),
        trail=np.empty(int(max(0, min(trail_size, memory_limit / 8 - 3 * len(values))))),
        saved_epochs=np.zeros(len(offsets), np.int64),
        timestamps=np.zeros(len(offsets), np.int64),
        queue=np.zeros(variable_count, np.int64),
        is_queued=np.zeros(variable_count, np.bool_),
        bounds=np.full(variable_count + 1, unary_maxima.sum() + factor_maxima.sum()),
        decisions=np.zeros(variable_count, np.int64),
        trail_sizes=np.zeros(variable_count, np.int64),
        cursors=np.zeros(variable_count + 1, np.int64),
        order=np.argsort(-degrees, kind="stable"),
        conflict_weights=degrees.astype(float),
        states=np.zeros(variable_count, np.int64),
        scratch=np.zeros(2 * message_sizes.max(initial=0)),
        axes=np.zeros(3 * np.diff(arrays.scope_offsets).max(initial=0), np.int64),
        outgoing_messages=np.zeros(degrees.max(), np.int64),
    )
