"""The protocol of factors that are defined by a rule instead of a table."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semx.factors.arrays import Floats, Ints, set_read_only
from semx.factors.errors import IntractableError, InvalidModelError
from semx.factors.trellis import Shape, Trellis

# 128 MiB of float64, which takes seconds to fill. Limits the table of a structured factor.
MAX_EXPANDED_ENTRIES = 2**24
# The assignments that are evaluated at once, so that their states stay in the cache.
_ROW_BLOCK_SIZE = 2**13


class StructuredFactor:
    """A factor that `FactorModel.from_factors` accepts in place of a table.

    A subclass implements `get_transition`, and thereby works with every method. Message passing
    takes time proportional to the number of reachable transitions. Instances must not change, and
    equal ones are stored once.
    """

    def get_transition(
        self, state: Hashable, axis: int, value: int, arity: int
    ) -> tuple[Hashable, float]:
        """Return the next state and a log weight, as a deterministic weighted automaton does.

        The automaton starts in state 0 and reads the `arity` variables of the scope in order;
        variable number `axis` has the state index `value`. The factor's log-potential is the sum
        of the log weights, and ``-inf`` is a hard zero.
        """
        raise InvalidModelError(f"{type(self).__name__} must implement get_transition")

    def check_shape(self, shape: Shape) -> None:
        """Raise `InvalidModelError` if the factor is undefined for these cardinalities."""

    def _build_trellis(self, shape: Shape) -> Trellis:
        """Return a deterministic trellis."""
        return Trellis.from_transitions(shape, self.get_transition, type(self).__name__)

    def _build_sum_trellis(self, shape: Shape) -> Trellis | None:
        """Return a smaller trellis with several paths for an assignment, if there is one."""
        return None

    def _compute_log_values(self, states: Ints) -> Floats | None:
        """Return the log-potential of each row of `states`, if that needs no trellis."""
        return None

    def _compute_log_table(self, shape: Shape) -> Floats | None:
        """Return the flat log table, if that is faster than evaluating each assignment."""
        return None

    def _bound_chain_size(self, shape: Shape) -> float:
        """Return a lower bound on the entries of the tables between the layers of the trellis."""
        return 0


@dataclass(frozen=True, eq=False)
class FactorGroup:
    """The factors of a model that have the same definition and shape.

    Attributes
    ----------
    definition : StructuredFactor
    factors : (count,) int64
        Their indices in the model, ascending.
    variables : (count, arity) int64
        Their scopes.
    shape : tuple of int
    """

    definition: StructuredFactor
    factors: Ints
    variables: Ints
    shape: Shape

    @property
    def table_size(self) -> int:
        """The number of entries in the dense table."""
        return math.prod(self.shape)

    @cached_property
    def trellis(self) -> Trellis:
        """The deterministic trellis."""
        return self.definition._build_trellis(self.shape)

    @cached_property
    def sum_trellis(self) -> Trellis:
        """The smallest trellis. Sums over its paths are exact, but maxima need not be."""
        return self.definition._build_sum_trellis(self.shape) or self.trellis

    def compute_log_values(self, states: Ints) -> Floats:
        """Return the log-potential of each row of the ``(count, arity)`` array `states`."""
        log_values = self.definition._compute_log_values(states)
        return self.trellis.compute_log_values(states) if log_values is None else log_values

    def describe(self) -> str:
        """Format the first factor's index, type and arity for an error message."""
        type_name = type(self.definition).__name__
        return f"factor {self.factors[0]} ({type_name} over {len(self.shape)} variables)"

    def check_table_size(self) -> None:
        """Raise `IntractableError` if the dense table exceeds `MAX_EXPANDED_ENTRIES`."""
        if self.table_size > MAX_EXPANDED_ENTRIES:
            raise IntractableError(
                f"the table of {self.describe()} has more than {MAX_EXPANDED_ENTRIES} entries; "
                "model.decompose() returns an equivalent model with small tables"
            )

    def compute_log_table(self) -> Floats:
        """Return the dense log table."""
        self.check_table_size()
        if (log_table := self.definition._compute_log_table(self.shape)) is not None:
            return set_read_only(log_table.reshape(self.shape))
        shape = np.array(self.shape, np.int64)
        strides = self.table_size // shape.cumprod()
        log_table = np.empty(self.table_size)
        for start in range(0, log_table.size, _ROW_BLOCK_SIZE):
            entries = np.arange(start, min(start + _ROW_BLOCK_SIZE, log_table.size))
            log_table[entries] = self.compute_log_values(entries[:, None] // strides % shape)
        return set_read_only(log_table.reshape(self.shape))
