"""Validates the arguments of the constructors of `FactorModel`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from semx.factors import packing, validation
from semx.factors.arrays import Floats, Ints, compute_offsets, find_segment
from semx.factors.errors import InvalidModelError
from semx.factors.factor_set import FactorSet
from semx.factors.names import Names, StateNames, VariableNames


def validate_names(
    cardinalities: ArrayLike, variable_names: VariableNames, state_names: StateNames
) -> Names:
    """Copy the cardinalities and the names."""
    state_counts = validation.validate_cardinalities(cardinalities)
    return Names.from_sequences(state_counts, variable_names, state_names)


def validate_unary(unary: ArrayLike | None, log: bool, names: Names, offsets: Ints) -> Floats:
    """Return the flat logarithms of `unary`. `offsets` are the variables' state offsets."""
    if unary is None:
        return np.zeros(offsets[-1])
    values = validation.to_float_array(unary, "unary")
    if values.size != offsets[-1]:
        raise InvalidModelError(f"expected {offsets[-1]} unary potentials, got {values.size}")
    if values.ndim == 2 and 1 not in values.shape and len(values) != len(offsets) - 1:
        raise InvalidModelError(
            f"unary must have a row for each of {len(offsets) - 1} variables, got {values.shape}"
        )

    def describe_entry(index: int) -> str:
        return f"variable {names.variables[find_segment(offsets, index)]!r}"

    return validation.to_log_potentials(values.ravel(), log, describe_entry)


def validate_tables(
    tables: Floats, log: bool, names: Names, offsets: Ints, variables: Ints, starts: Ints
) -> Floats:
    """Return the logarithms of the flat `tables`, whose layout is already validated."""

    def describe_table_entry(index: int) -> str:
        if not (starts <= index).any():
            return "a table that no factor uses"
        factor = int(np.where(starts <= index, starts, -1).argmax())
        scope = variables[offsets[factor] : offsets[factor + 1]]
        return validation.describe_factor(factor, scope, names)

    return validation.to_log_potentials(tables, log, describe_table_entry)


def validate_flat_layout(
    names: Names,
    scope_offsets: ArrayLike,
    scope_variables: ArrayLike,
    table_starts: ArrayLike | None,
    tables: ArrayLike,
) -> tuple[Ints, Ints, Ints, Floats]:
    """Return the last four arguments as flat arrays that are consistent with each other."""
    offsets = validation.to_index_array(scope_offsets, "scope_offsets").ravel()
    variables = validation.to_index_array(scope_variables, "scope_variables").ravel()
    has_valid_ends = offsets.size and offsets[0] == 0 and offsets[-1] == variables.size
    if not has_valid_ends or (offsets[1:] < offsets[:-1]).any():
        raise InvalidModelError(
            "scope_offsets must be non-decreasing from 0 to len(scope_variables)"
        )
    validation.check_scopes(offsets, variables, names)
    sizes = validation.compute_table_sizes(names.cardinalities, offsets, variables)
    values = validation.to_float_array(tables, "tables").ravel()
    if table_starts is None:
        starts = compute_offsets(sizes)[:-1]
        if values.size != sizes.sum():
            raise InvalidModelError(
                f"the scopes need {sizes.sum()} table entries, got {values.size}"
            )
    else:
        starts = validation.to_index_array(table_starts, "table_starts")
        if starts.shape != sizes.shape:
            raise InvalidModelError(f"expected {len(sizes)} table starts, got {starts.shape}")
        out_of_range_mask = (starts < 0) | (starts > values.size - sizes)
        if out_of_range_mask.any():
            factor = out_of_range_mask.argmax()
            raise InvalidModelError(
                f"factor {factor} needs {sizes[factor]} entries from offset {starts[factor]}, "
                f"but tables has {values.size} entries"
            )
    return offsets, variables, starts, values


def build_factor_set(
    names: Names, pairs: Iterable[tuple[Any, Any]], log: bool, strengths: ArrayLike | None = None
) -> FactorSet:
    """Pack and validate ``(scope, table or structured factor)`` `pairs`."""
    offsets, variables, starts, tables, definitions, indices = packing.pack_factors(pairs, names)
    log_tables = validate_tables(tables, log, names, offsets, variables, starts)
    scales = validation.validate_strengths(strengths, len(starts), log_tables)
    if strengths is not None:
        for factor in np.flatnonzero((indices >= 0) & (scales != 1))[:1]:
            raise InvalidModelError(
                f"factor {factor} is structured, so its strength must be 1, got {scales[factor]}"
            )
    return FactorSet(
        names.cardinalities, offsets, variables, starts, log_tables, scales, definitions, indices
    )
