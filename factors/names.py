"""The names of a model's variables and states."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.errors import InvalidEvidenceError, InvalidModelError

VariableNames = Sequence[Hashable] | None
StateNames = Sequence[Sequence[Hashable]] | None


class _UnknownStateError(InvalidEvidenceError, KeyError):
    """Also a `KeyError`, which code written for pgmpy expects."""

    __str__ = InvalidEvidenceError.__str__


@dataclass(frozen=True, eq=False)
class Names:
    """Maps between names and indices. The default name of a variable or a state is its index."""

    cardinalities: Ints
    variable_names: tuple[Hashable, ...] | None = None
    state_names: tuple[tuple[Hashable, ...], ...] | None = None

    @classmethod
    def from_sequences(
        cls, cardinalities: Ints, variable_names: VariableNames, state_names: StateNames
    ) -> Names:
        """Copy the names, which must match `cardinalities` and contain no duplicates."""
        names = cls(
            cardinalities,
            None if variable_names is None else tuple(variable_names),
            None if state_names is None else tuple(map(tuple, state_names)),
        )
        variable_count = len(cardinalities)
        if names.variable_names is not None:
            _check_unique(names.variable_names, variable_count, "variable names")
        if names.state_names is not None:
            if len(names.state_names) != variable_count:
                raise InvalidModelError(
                    f"expected state_names for {variable_count} variables, "
                    f"got {len(names.state_names)}"
                )
            for name, states, cardinality in zip(
                names.variables, names.state_names, cardinalities.tolist(), strict=True
            ):
                if not cardinality == len(states) == len(set(states)):
                    _check_unique(states, cardinality, f"state names of variable {name!r}")
        return names

    @property
    def variables(self) -> Sequence[Hashable]:
        """The variable names, in index order."""
        if self.variable_names is None:
            return range(len(self.cardinalities))
        return self.variable_names

    def get_state_names(self, variable: int) -> Sequence[Hashable]:
        """Return the state names of the variable with index `variable`."""
        if self.state_names is None:
            return range(self.cardinalities[variable])
        return self.state_names[variable]

    def find_variable_index(self, name: Hashable) -> int | None:
        """Return the index of the variable `name`, or None if it does not exist."""
        if self.variable_names is not None:
            try:
                return self._index_by_name.get(name)
            except TypeError:  # unhashable
                return None
        if isinstance(name, int | np.integer) and 0 <= name < len(self.cardinalities):
            return int(name)
        return None

    def get_variable_index(self, name: Hashable) -> int:
        """Return the index of the variable `name`, or raise `InvalidEvidenceError`."""
        index = self.find_variable_index(name)
        if index is None:
            raise InvalidEvidenceError(f"the model has no variable {name!r}")
        return index

    def get_variable_indices(self, names: Sequence[Hashable]) -> Ints:
        """Return the index of each of `names`, which must exist."""
        return np.fromiter(map(self._index_by_name.__getitem__, names), np.int64, len(names))

    def get_state_index(self, variable: int, state: Hashable) -> int:
        """Return the index of `state`, or raise `InvalidEvidenceError`."""
        states = self.get_state_names(variable)
        try:
            return states.index(state)
        except ValueError:
            raise _UnknownStateError(
                f"variable {self.variables[variable]!r} has no state {state!r}; "
                f"its states are {states!r}"
            ) from None

    @cached_property
    def _index_by_name(self) -> dict[Hashable, int]:
        return dict(zip(self.variables, range(len(self.cardinalities)), strict=True))


def _check_unique(names: tuple[Hashable, ...], expected_count: int, description: str) -> None:
    if len(names) != expected_count:
        raise InvalidModelError(f"expected {expected_count} {description}, got {len(names)}")
    if len(set(names)) != expected_count:
        duplicate = Counter(names).most_common(1)[0][0]
        raise InvalidModelError(f"{duplicate!r} occurs twice among the {description}")
