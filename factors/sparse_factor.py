"""A factor that lists its assignments."""

import math

import numpy as np
from numpy.typing import ArrayLike

from semx.factors import validation
from semx.factors.arrays import set_read_only
from semx.factors.errors import InvalidModelError
from semx.factors.structured_factor import StructuredFactor
from semx.factors.trellis import Shape, Trellis


class SparseFactor(StructuredFactor):
    """A potential for each listed assignment, and one default for all others.

    The ``log`` of `FactorModel.from_factors` does not apply to these parameters.

    Parameters
    ----------
    assignments : (k, arity) array of state indices
        Distinct rows.
    potentials, log_potentials : (k,) array, optional
        Pass at most one. By default each potential is 1.
    default_potential, default_log_potential : float, optional
        Pass at most one. By default the other assignments have probability zero.
    """

    def __init__(
        self,
        assignments: ArrayLike,
        *,
        potentials: ArrayLike | None = None,
        log_potentials: ArrayLike | None = None,
        default_potential: float | None = None,
        default_log_potential: float | None = None,
    ) -> None:
        rows = set_read_only(validation.to_index_array(assignments, "assignments"))
        if rows.ndim != 2 or rows.shape[1] == 0:
            raise InvalidModelError(f"assignments must have shape (k, arity), got {rows.shape}")
        if rows.min(initial=0) < 0:
            raise InvalidModelError(f"assignments must contain state indices, got {rows.min()}")
        sorted_rows = rows[np.lexsort(rows.T)]
        for row in sorted_rows[1:][(sorted_rows[1:] == sorted_rows[:-1]).all(axis=1)][:1]:
            raise InvalidModelError(f"assignments contains {row.tolist()} twice")
        log_values = validation.select_log_potentials(potentials, log_potentials)
        if log_values is not None and len(log_values) != len(rows):
            raise InvalidModelError(
                f"{len(rows)} assignments need {len(rows)} potentials, got {len(log_values)}"
            )
        default = validation.select_log_potentials(
            default_potential,
            default_log_potential,
            ("default_potential", "default_log_potential"),
            0,
        )
        self.assignments = rows
        self.log_potentials = np.zeros(len(rows)) if log_values is None else log_values
        self.default_log_potential = -math.inf if default is None else float(default)

    def __repr__(self) -> str:
        row_count, arity = self.assignments.shape
        return f"SparseFactor({row_count} assignments of {arity} variables)"

    def check_shape(self, shape: Shape) -> None:
        """Require a column for each variable, with valid state indices."""
        if len(shape) != self.assignments.shape[1]:
            raise InvalidModelError(
                f"assignments must have {len(shape)} columns, got {self.assignments.shape[1]}"
            )
        for row in self.assignments[(self.assignments >= shape).any(axis=1)][:1]:
            raise InvalidModelError(f"assignment {row.tolist()} is out of range for shape {shape}")

    def _build_trellis(self, shape: Shape) -> Trellis:
        """Build the prefix tree of the rows, with one more node in a layer for other prefixes."""
        has_default = self.default_log_potential > -math.inf
        row_nodes, width = np.zeros(len(self.assignments), np.int64), 1
        layers = []
        for axis, cardinality in enumerate(shape):
            row_keys = row_nodes * cardinality + self.assignments[:, axis]
            listed_keys, row_nodes = np.unique_inverse(row_keys)
            keys = np.arange(width * cardinality) if has_default else listed_keys
            row_arcs = np.searchsorted(keys, row_keys)
            targets, log_weights = np.zeros(len(keys), np.int64), np.zeros(len(keys))
            if axis < len(shape) - 1:
                targets[:], width = len(listed_keys), len(listed_keys) + 1
                targets[row_arcs] = row_nodes
            else:
                log_weights[:] = self.default_log_potential
                log_weights[row_arcs] = self.log_potentials
            axes = np.full(len(keys), axis)
            layers.append((axes, *np.divmod(keys, cardinality), targets, log_weights))
        return Trellis.from_arcs(shape, *map(np.concatenate, zip(*layers, strict=True)))
