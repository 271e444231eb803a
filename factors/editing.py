"""Translates the names in an edit of a model into indices."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from semx.factors.arrays import Ints, compute_offsets
from semx.factors.errors import InvalidModelError
from semx.factors.factor_set import FactorSet
from semx.factors.names import Names
from semx.factors.validation import validate_cardinalities

# A factor's index, or the names of its variables in any order.
type FactorKey = int | Sequence[Hashable]
# A number of states, or their names.
type States = int | Sequence[Hashable]


def append_variables(names: Names, variables: Mapping[Hashable, States]) -> Names:
    """Return `names` followed by new `variables`."""
    if not isinstance(variables, Mapping):
        raise InvalidModelError(
            f"variables must map names to states or state counts, got {variables!r:.60}"
        )
    counts: list[Any] = []
    new_states = []
    for name, states in variables.items():
        if names.find_variable_index(name) is not None:
            raise InvalidModelError(f"the model already has a variable {name!r}")
        if isinstance(states, str) or not isinstance(states, Integral | Iterable):
            raise InvalidModelError(
                f"the states of variable {name!r} must be a count or a list, got {states!r}"
            )
        new_states.append(None if isinstance(states, Integral) else tuple(states))
        counts.append(states if new_states[-1] is None else len(new_states[-1]))
    cardinalities = validate_cardinalities([*names.cardinalities.tolist(), *counts])
    variable_names: Any = (*names.variables, *variables)
    if names.variable_names is None and variable_names == tuple(range(len(cardinalities))):
        variable_names = None
    if names.state_names is None and not any(new_states):
        return Names.from_sequences(cardinalities, variable_names, None)
    state_names = [
        *map(names.get_state_names, range(len(names.cardinalities))),
        *(states or range(count) for states, count in zip(new_states, counts, strict=True)),
    ]
    return Names.from_sequences(cardinalities, variable_names, state_names)


def rename_variables(names: Names, new_names: Mapping[Hashable, Hashable] | Iterable) -> Names:
    """Apply a map from some names to new ones, or a list with a name for each variable."""
    if isinstance(new_names, Mapping):
        resolve_scope(names, list(new_names))
        new_names = [new_names.get(name, name) for name in names.variables]
    elif isinstance(new_names, str) or not isinstance(new_names, Iterable):
        raise InvalidModelError(f"names must be a dict or a list, got {new_names!r:.60}")
    return Names.from_sequences(names.cardinalities, list(new_names), names.state_names)


def resolve_scope(names: Names, scope: Any) -> Any:
    """Return the indices of the variables named in `scope`; a 2-D array keeps its shape."""
    if isinstance(scope, np.ndarray):
        if names.variable_names is None and scope.dtype.kind in "iu":
            return scope
        indices = resolve_scope(names, scope.ravel().tolist())
        return np.array(indices, np.int64).reshape(scope.shape)
    if isinstance(scope, str) or not isinstance(scope, Iterable):
        raise InvalidModelError(f"a scope must be a list of variables, such as [{scope!r}]")
    indices = []
    for name in scope:
        index = names.find_variable_index(name) if isinstance(name, Hashable) else None
        if index is None:
            raise InvalidModelError(f"the model has no variable {name!r}")
        indices.append(index)
    return indices


def resolve_factors(names: Names, pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Return ``(scope, table)`` `pairs`, or the items of a dict, with indices as scopes."""
    if not isinstance(pairs, Iterable):
        raise InvalidModelError(f"factors must be (scope, table) pairs, got {pairs!r:.60}")
    resolved = []
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidModelError(f"factors must be (scope, table) pairs, got {pair!r:.60}")
        resolved.append((resolve_scope(names, pair[0]), pair[1]))
    return resolved


def find_factors(factors: FactorSet, scopes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return, for each of `scopes`, the factors on exactly those variables, in any order."""
    is_queried = np.zeros(len(factors.cardinalities), bool)
    is_queried[[variable for scope in scopes for variable in scope]] = True
    offsets = factors.scope_offsets
    other_counts = compute_offsets(~is_queried[factors.scope_variables] + 0)[offsets]
    matches: dict[tuple[int, ...], list[int]] = {tuple(sorted(scope)): [] for scope in scopes}
    for factor in np.flatnonzero(other_counts[1:] == other_counts[:-1]).tolist():
        scope = factors.scope_variables[offsets[factor] : offsets[factor + 1]].tolist()
        matches.get(tuple(sorted(scope)), []).append(factor)
    return [matches[tuple(sorted(scope))] for scope in scopes]


def select_factors(names: Names, factors: FactorSet, keys: Sequence[FactorKey]) -> list[list[int]]:
    """Return the indices of the factors that each of `keys` selects: at least one."""
    factor_count = len(factors.table_starts)
    scopes = [resolve_scope(names, key) for key in keys if not isinstance(key, Integral)]
    matches, selections = iter(find_factors(factors, scopes)), []
    for key in keys:
        if isinstance(key, Integral):
            if isinstance(key, bool) or not -factor_count <= int(key) < factor_count:
                raise InvalidModelError(
                    f"a factor index must be an integer below {factor_count}, got {key}"
                )
            selections.append([int(key) % factor_count])
        else:
            selections.append(next(matches))
            if not selections[-1]:
                raise InvalidModelError(f"the model has no factor over {key!r}")
    return selections


def resolve_replacements(
    names: Names, factors: FactorSet, replacements: Mapping[Any, Any]
) -> tuple[Ints, list[tuple[Any, Any]]]:
    """Return the indices of the factors to replace, and their new ``(scope, table)`` pairs."""
    if not isinstance(replacements, Mapping):
        raise InvalidModelError(
            f"factors must map indices or scopes to tables, got {type(replacements).__name__}"
        )
    pairs: dict[int, tuple[Any, Any]] = {}
    selections = select_factors(names, factors, list(replacements))
    for (key, table), selection in zip(replacements.items(), selections, strict=True):
        factor = selection[0]
        if len(selection) > 1:
            raise InvalidModelError(
                f"the factors {selection} are all over {key!r}; select one by its index"
            )
        if factor in pairs:
            raise InvalidModelError(f"factor {factor} is replaced twice")
        scope = factors.scope_variables[slice(*factors.scope_offsets[factor : factor + 2])]
        pairs[factor] = scope if isinstance(key, Integral) else resolve_scope(names, key), table
    return np.array(list(pairs), np.int64), list(pairs.values())
