"""The factors of a model, dense and structured, apart from its unary potentials."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.errors import InvalidModelError
from semx.factors.structured_factor import FactorGroup, StructuredFactor


@dataclass(frozen=True, eq=False)
class FactorSet:
    """Flat arrays as in `FactorModel`, in which a factor has either a table or a definition.

    Models that differ only in their unary potentials share one, and with it everything derived.

    Attributes
    ----------
    cardinalities, scope_offsets, scope_variables, log_tables : arrays
    table_starts, strengths : (m,) arrays
        -1 and 1 for a structured factor.
    definitions : tuple of StructuredFactor
    definition_indices : (m,) int64
        Each factor's index into `definitions`, or -1 for a dense factor.
    """

    cardinalities: Ints
    scope_offsets: Ints
    scope_variables: Ints
    table_starts: Ints
    log_tables: Floats
    strengths: Floats
    definitions: tuple[StructuredFactor, ...]
    definition_indices: Ints

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # Omits the cached values.
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}

    def get_cached[Value](self, function: Callable[..., Value], *arguments: Hashable) -> Value:
        """Return ``function(self, *arguments)``, which is computed once."""
        key = (function, *arguments)
        if key not in self._cache:
            self._cache[key] = function(self, *arguments)
        return self._cache[key]

    def select_factors(self, factors: Ints) -> FactorSet:
        """Return the factors with the indices `factors`, in that order."""
        arities = compute_sizes(self.scope_offsets)[factors]
        return dataclasses.replace(
            self,
            scope_offsets=compute_offsets(arities),
            scope_variables=self.scope_variables[
                expand_ranges(self.scope_offsets[factors], arities)
            ],
            table_starts=self.table_starts[factors],
            strengths=self.strengths[factors],
            definition_indices=self.definition_indices[factors],
        )

    @cached_property
    def dense_factors(self) -> Ints:
        """The indices of the factors that have a table."""
        return np.flatnonzero(self.definition_indices < 0)

    @cached_property
    def dense_set(self) -> FactorSet:
        """The factors that have a table."""
        return self.select_factors(self.dense_factors)

    @cached_property
    def groups(self) -> tuple[FactorGroup, ...]:
        """The structured factors, grouped by definition and shape.

        Raises
        ------
        InvalidModelError
            If a definition does not apply to a factor's variables.
        """
        factors = np.flatnonzero(self.definition_indices >= 0)
        arities = compute_sizes(self.scope_offsets)[factors]
        keys = self.definition_indices[factors] * (arities.max(initial=0) + 1) + arities
        return tuple(
            group for indices in _group_indices(keys) for group in self._split(factors[indices])
        )

    def _split(self, factors: Ints) -> Iterator[FactorGroup]:
        """Group `factors`, which have one definition and one arity, by shape."""
        definition = self.definitions[self.definition_indices[factors[0]]]
        arity = self.scope_offsets[factors[0] + 1] - self.scope_offsets[factors[0]]
        variables = self.scope_variables[self.scope_offsets[factors, None] + np.arange(arity)]
        shapes = self.cardinalities[variables]
        selections: Sequence[Any] = [slice(None)]
        if arity and np.ptp(shapes) and (shapes != shapes[0]).any():
            selections = _group_indices(np.unique(shapes, axis=0, return_inverse=True)[1])
        for rows in selections:
            shape = tuple(shapes[rows][0].tolist())
            group = FactorGroup(definition, factors[rows], variables[rows], shape)
            try:
                definition.check_shape(shape)
            except InvalidModelError as error:
                raise InvalidModelError(f"{group.describe()}: {error}") from None
            yield group

    @cached_property
    def group_indices(self) -> Ints:
        """Each factor's index into `groups`, or -1 for a dense factor."""
        indices = np.full(len(self.table_starts), -1)
        for index, group in enumerate(self.groups):
            indices[group.factors] = index
        return indices

    def compute_log_value(self, states: Ints) -> float:
        """Return the sum of all factors' log-potentials under the valid assignment `states`."""
        entries = compute_table_entries(self.dense_set, states)
        log_value = (self.dense_set.strengths * self.log_tables[entries]).sum()
        for group in self.groups:
            log_value += group.compute_log_values(states[group.variables]).sum()
        return float(log_value)


def compute_table_entries(factors: Any, states: Ints) -> Ints:
    """Return the index into ``log_tables`` of each dense factor of a `FactorSet` or a model."""
    arities = compute_sizes(factors.scope_offsets)
    cardinalities, scope_variables = factors.cardinalities, factors.scope_variables
    if (arities == 2).all():
        first, second = scope_variables[::2], scope_variables[1::2]
        return factors.table_starts + states[first] * cardinalities[second] + states[second]
    entries = np.zeros(len(arities), np.int64)
    for axis in range(arities.max(initial=0)):
        indices = np.flatnonzero(arities > axis)
        variables = scope_variables[factors.scope_offsets[indices] + axis]
        entries[indices] = entries[indices] * cardinalities[variables] + states[variables]
    return factors.table_starts + entries


def _group_indices(keys: Ints) -> list[Ints]:
    """Return the ascending indices of each distinct value of `keys`."""
    order = np.argsort(keys, kind="stable")
    boundaries = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist(), len(keys)]
    return [order[start:end] for start, end in itertools.pairwise(boundaries) if start < end]
