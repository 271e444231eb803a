"""The product of models whose variables are matched by name."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.errors import InvalidModelError
from semx.factors.factor_set import FactorSet
from semx.factors.names import Names
from semx.factors.validation import compute_table_sizes


class ModelParts(NamedTuple):
    """The arguments from which a `FactorModel` is constructed."""

    names: Names
    log_unary: Floats
    factors: FactorSet


def multiply_models(models: Sequence[ModelParts]) -> ModelParts:
    """Return the product. Variables, states and factors are in order of first occurrence."""
    names, variable_maps = _merge_names([model.names for model in models])
    state_offsets = compute_offsets(names.cardinalities)
    log_unary, factor_sets = np.zeros(state_offsets[-1]), []
    for model, variables in zip(models, variable_maps, strict=True):
        states = expand_ranges(state_offsets[variables], model.names.cardinalities)
        state_orders = match_states(model.names, names, variables)
        sources, offsets = np.arange(len(states)), compute_offsets(model.names.cardinalities)
        for variable, order in state_orders.items():
            sources[offsets[variable] : offsets[variable + 1]] = offsets[variable] + order
        log_unary[states] += model.log_unary[sources]
        factors = _reorder_states(model.factors, state_orders, model.names)
        factor_sets.append(
            dataclasses.replace(factors, scope_variables=variables[factors.scope_variables])
        )
    return ModelParts(names, log_unary, concatenate_factors(factor_sets, names.cardinalities))


def concatenate_factors(factor_sets: Sequence[FactorSet], cardinalities: Ints) -> FactorSet:
    """Join sets whose scopes all index `cardinalities`. An array of tables is stored once."""
    table_offsets: dict[int, int] = {}
    tables, starts, definition_indices = [np.empty(0)], [], []
    definitions: list = []
    definition_offsets: dict[int, int] = {}
    entry_count = 0
    for factors in factor_sets:
        if id(factors.log_tables) not in table_offsets:
            table_offsets[id(factors.log_tables)] = entry_count
            tables.append(factors.log_tables)
            entry_count += len(factors.log_tables)
        if id(factors.definitions) not in definition_offsets:
            definition_offsets[id(factors.definitions)] = len(definitions)
            definitions += factors.definitions
        is_dense = factors.definition_indices < 0
        table_offset = table_offsets[id(factors.log_tables)]
        starts.append(np.where(is_dense, factors.table_starts + table_offset, -1))
        definition_offset = definition_offsets[id(factors.definitions)]
        definition_indices.append(
            np.where(is_dense, -1, factors.definition_indices + definition_offset)
        )
    joined = FactorSet(
        cardinalities,
        compute_offsets(_join([compute_sizes(factors.scope_offsets) for factors in factor_sets])),
        _join([factors.scope_variables for factors in factor_sets]),
        _join(starts),
        np.concatenate(tables),
        np.concatenate([np.empty(0), *(factors.strengths for factors in factor_sets)]),
        tuple(definitions),
        _join(definition_indices),
    )
    return _make_strengths_positive(joined)


def drop_unused_tables(factors: FactorSet) -> FactorSet:
    """Remove the entries of ``log_tables`` that no factor reads."""
    dense, entry_count = factors.dense_set, len(factors.log_tables)
    ends = dense.table_starts + _compute_sizes(dense)
    changes = np.bincount(dense.table_starts, minlength=entry_count + 1)
    changes -= np.bincount(ends, minlength=entry_count + 1)
    used_mask = changes.cumsum()[:-1] > 0
    if used_mask.all():
        return factors
    starts = factors.table_starts.copy()
    starts[factors.dense_factors] = used_mask.cumsum()[dense.table_starts] - 1
    return dataclasses.replace(
        factors, table_starts=starts, log_tables=factors.log_tables[used_mask]
    )


def match_states(source: Names, target: Names, variables: Ints) -> dict[int, Ints]:
    """Return the state orders that differ between two models.

    `variables` has the index in `target` of each variable of `source`, or -1. The result maps a
    variable of `source` to the index in `source` of each of its states in `target`. States that
    are numbered 0 to k - 1 match any k names by position.
    """
    is_shared = variables >= 0
    mismatch_mask = source.cardinalities[is_shared] != target.cardinalities[variables[is_shared]]
    for variable in np.flatnonzero(is_shared)[mismatch_mask][:1]:
        raise _make_state_error(source, variable, target.get_state_names(variables[variable]))
    if source.state_names is None and target.state_names is None:
        return {}
    orders = {}
    for variable in np.flatnonzero(is_shared).tolist():
        states = tuple(source.get_state_names(variable))
        target_states = tuple(target.get_state_names(variables[variable]))
        if states == target_states:
            continue
        indices = {state: index for index, state in enumerate(states)}
        if indices.keys() == set(target_states):
            orders[variable] = np.array([indices[state] for state in target_states])
        elif not (_is_numbered(states) or _is_numbered(target_states)) or any(
            indices.get(state, index) != index for index, state in enumerate(target_states)
        ):
            raise _make_state_error(source, variable, target_states)
    return orders


def _merge_names(all_names: Sequence[Names]) -> tuple[Names, list[Ints]]:
    """Return the union of the variables, and each model's variable indices in it."""
    variable_names = None
    if all(names.variable_names is None for names in all_names):
        variable_maps = [np.arange(len(names.cardinalities)) for names in all_names]
    else:
        indices: dict[Hashable, int] = {}
        variable_maps = [
            np.array([indices.setdefault(name, len(indices)) for name in names.variables], np.int64)
            for names in all_names
        ]
        variable_names = tuple(indices)
        _check_unnamed_models(all_names)
    cardinalities = np.zeros(_join(variable_maps).max(initial=-1) + 1, np.int64)
    for names, variables in zip(all_names[::-1], variable_maps[::-1], strict=True):
        cardinalities[variables] = names.cardinalities
    if all(names.state_names is None for names in all_names):
        return Names(cardinalities, variable_names), variable_maps
    state_names: dict[int, tuple[Hashable, ...]] = {}
    for names, variables in zip(all_names, variable_maps, strict=True):
        for index, variable in enumerate(variables.tolist()):
            states = tuple(names.get_state_names(index))
            previous = state_names.setdefault(variable, states)
            # Names replace numbers. The same numbers in another order keep the first order.
            is_renamed = len(states) == len(previous) and _is_numbered(previous)
            if is_renamed and set(states) != set(previous):
                state_names[variable] = states
    ordered_states = tuple(state_names[variable] for variable in range(len(cardinalities)))
    return Names(cardinalities, variable_names, ordered_states), variable_maps


def _check_unnamed_models(all_names: Sequence[Names]) -> None:
    """Reject a model without names that would silently be independent of the named ones."""
    known_names = {name for names in all_names for name in names.variable_names or ()}
    for position, names in enumerate(all_names):
        is_unnamed = names.variable_names is None and len(names.cardinalities) > 0
        if is_unnamed and known_names and known_names.isdisjoint(names.variables):
            raise InvalidModelError(
                f"model {position} of the product has no variable_names, and the others have no "
                f"variable named 0 to {len(names.cardinalities) - 1}; name its variables with "
                "rename_variables"
            )


def _reorder_states(factors: FactorSet, state_orders: dict[int, Ints], names: Names) -> FactorSet:
    """Permute the tables' axes by `state_orders`, once for each table and set of permutations."""
    if not state_orders:
        return factors
    order_codes = np.zeros(len(factors.cardinalities), np.int64)
    codes: dict[bytes, int] = {}
    for variable, order in state_orders.items():
        order_codes[variable] = codes.setdefault(order.tobytes(), len(codes) + 1)
    slots = np.flatnonzero(order_codes[factors.scope_variables])
    affected_factors = np.unique(np.searchsorted(factors.scope_offsets, slots, "right") - 1)
    starts, tables = factors.table_starts.copy(), [factors.log_tables]
    entry_count = len(factors.log_tables)
    new_starts: dict[tuple[int, bytes, bytes], int] = {}
    for factor in affected_factors.tolist():
        scope = factors.scope_variables[slice(*factors.scope_offsets[factor : factor + 2])]
        if factors.definition_indices[factor] >= 0:
            name = names.variables[scope[order_codes[scope].argmax()]]
            raise InvalidModelError(
                f"the models order the states of variable {name!r} differently, and a structured "
                "factor reads its state indices; put that factor's model first in the product"
            )
        shape, start = factors.cardinalities[scope], starts[factor]
        key = int(start), shape.tobytes(), order_codes[scope].tobytes()
        if key not in new_starts:
            table = factors.log_tables[start : start + shape.prod()].reshape(shape)
            for axis in np.flatnonzero(order_codes[scope]):
                table = table.take(state_orders[scope[axis]], axis)
            tables.append(table.ravel())
            new_starts[key], entry_count = entry_count, entry_count + table.size
        starts[factor] = new_starts[key]
    return drop_unused_tables(
        dataclasses.replace(factors, table_starts=starts, log_tables=np.concatenate(tables))
    )


def _make_strengths_positive(factors: FactorSet) -> FactorSet:
    """Restore the invariant that every strength is positive if any table has a hard zero."""
    strengths, tables = factors.strengths, factors.log_tables
    if strengths.min(initial=1) > 0 or tables.min(initial=0) > -np.inf:
        return factors
    zero_count = _compute_sizes(factors.select_factors(np.flatnonzero(strengths == 0)))
    starts = factors.table_starts + len(tables) * (strengths < 0)
    return drop_unused_tables(
        dataclasses.replace(
            factors,
            table_starts=np.where(strengths == 0, 2 * len(tables), starts),
            log_tables=np.concatenate([tables, -tables, np.zeros(zero_count.max(initial=0))]),
            strengths=np.where(strengths == 0, 1, np.abs(strengths)),
        )
    )


def _compute_sizes(factors: FactorSet) -> Ints:
    return compute_table_sizes(
        factors.cardinalities, factors.scope_offsets, factors.scope_variables
    )


def _join(arrays: list[Ints]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def _is_numbered(states: tuple[Hashable, ...]) -> bool:
    return states == tuple(range(len(states)))


def _make_state_error(names: Names, variable: int, expected: Sequence[Hashable]) -> Exception:
    states = names.get_state_names(variable)
    return InvalidModelError(
        f"variable {names.variables[variable]!r} has {len(expected)} states {expected!r:.200} in "
        f"one model, and {len(states)} states {states!r:.200} in another"
    )
