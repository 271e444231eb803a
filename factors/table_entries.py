"""Vectorized operations on arrays with an item for each entry of each factor.

Such an array concatenates the factors' tables in C order. Unlike ``log_tables``, it repeats a
shared table for each of its factors.
"""

from collections.abc import Callable

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.model import FactorModel
from semx.factors.validation import compute_table_sizes

# Assignments times factors in one step of `count_entries`, which bounds its temporary arrays.
MAX_COUNT_BLOCK_SIZE = 2**20


def drop_structured_factors(model: FactorModel) -> FactorModel:
    """Return the dense factors of `model`, which the other functions need, and its unaries."""
    if model.structured is None:
        return model
    return FactorModel._from_factor_set(model.names, model.log_unary, model.structured.dense_set)


def compute_entry_offsets(model: FactorModel) -> Ints:
    """Return the offset of each factor's first entry, followed by the number of entries."""
    sizes = compute_table_sizes(model.cardinalities, model.scope_offsets, model.scope_variables)
    return compute_offsets(sizes)


def combine_over_axes(
    model: FactorModel,
    initial: np.ndarray,
    slot_starts: Ints,
    combine: Callable[[np.ndarray, Ints], np.ndarray],
) -> np.ndarray:
    """Fold over the axes of every table, starting from each factor's `initial` value.

    A slot is an index into ``scope_variables``. For each axis, `combine` receives the values so
    far and ``slot_starts[slot] + state``, and returns the new values.
    """
    arities, offsets = model.arities, compute_entry_offsets(model)
    result = np.empty(offsets[-1], initial.dtype)
    factors = np.arange(model.n_factors)
    values, sizes = initial, np.ones(model.n_factors, np.int64)
    for axis in range(arities.max(initial=0) + 1):
        is_complete = arities[factors] == axis
        if is_complete.all() and len(factors) == model.n_factors:
            return values
        if is_complete.any():
            complete_mask = is_complete.repeat(sizes)
            targets = expand_ranges(offsets[factors[is_complete]], sizes[is_complete])
            result[targets] = values[complete_mask]
            factors, sizes = factors[~is_complete], sizes[~is_complete]
            values = values[~complete_mask]
        slots = model.scope_offsets[factors] + axis
        state_counts = model.cardinalities[model.scope_variables[slots]]
        repeats = state_counts.repeat(sizes)
        indices = expand_ranges(slot_starts[slots].repeat(sizes), repeats)
        values, sizes = combine(values.repeat(repeats), indices), sizes * state_counts
    return result


def multiply_marginals(model: FactorModel, marginals: Floats) -> Floats:
    """Return, for each factor, the outer product of the flat `marginals` of its variables."""
    slot_starts = model.state_offsets[model.scope_variables]
    return combine_over_axes(
        model, np.ones(model.n_factors), slot_starts, lambda values, i: values * marginals[i]
    )


def compute_strided_indices(model: FactorModel, bases: Ints, strides: Ints) -> Ints:
    """Return, for each entry, its factor's base plus the sum of its states times slot `strides`."""
    state_counts = model.cardinalities[model.scope_variables]
    steps = expand_ranges(np.zeros_like(state_counts), state_counts) * strides.repeat(state_counts)
    slot_starts = compute_offsets(state_counts)
    return combine_over_axes(model, bases, slot_starts, lambda values, i: values + steps[i])


def compute_local_entries(model: FactorModel, assignments: Ints) -> Ints:
    """Return the index within each factor's table that each row of `assignments` selects."""
    arities = model.arities
    entries = np.zeros((len(assignments), model.n_factors), np.int64)
    for axis in range(arities.max(initial=0)):
        factors = slice(None) if arities.min() > axis else np.flatnonzero(arities > axis)
        variables = model.scope_variables[model.scope_offsets[:-1][factors] + axis]
        entries[:, factors] *= model.cardinalities[variables]
        entries[:, factors] += assignments[:, variables]
    return entries


def count_entries(model: FactorModel, assignments: Ints, weights: Floats) -> Floats:
    """Return, for each entry, the total of the `weights` of the `assignments` that select it."""
    offsets = compute_entry_offsets(model)
    counts = np.zeros(offsets[-1])
    _add_counts(model, assignments, weights, offsets[:-1], np.ones(model.n_factors), counts)
    return counts


def count_table_entries(model: FactorModel, assignments: Ints, weights: Floats) -> Floats:
    """Return `sum_into_tables` of `count_entries`, without an array over all factors' entries."""
    counts = np.zeros(len(model.log_tables))
    _add_counts(model, assignments, weights, model.table_starts, model.strengths, counts)
    return counts


def _add_counts(
    model: FactorModel, rows: Ints, weights: Floats, starts: Ints, scales: Floats, counts: Floats
) -> None:
    row_count = max(1, MAX_COUNT_BLOCK_SIZE // max(1, model.n_factors))
    for start in range(0, len(rows), row_count):
        block = slice(start, start + row_count)
        entries = compute_local_entries(model, rows[block]) + starts
        np.add.at(counts, entries.ravel(), np.outer(weights[block], scales).ravel())


def sum_into_tables(model: FactorModel, values: Floats) -> Floats:
    """Add up the entries' `values`, times their factors' strengths, in the layout of the tables.

    This maps factor beliefs to the gradient of log Z with respect to ``log_tables``.
    """
    sizes = compute_sizes(compute_entry_offsets(model))
    table_indices = expand_ranges(model.table_starts, sizes)
    weights = values * model.strengths.repeat(sizes)
    return np.bincount(table_indices, weights, len(model.log_tables)).astype(np.float64, copy=False)
