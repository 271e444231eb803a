"""Brute-force enumeration, which solves a tiny model faster than a junction tree is planned."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.model import FactorModel
from semx.factors.table_entries import count_entries
from semx.inference.graph.incidence import compute_slot_factors, compute_slot_strides
from semx.inference.results import FactorSource

# Assignments times (variables + factors) at which a junction tree takes equally long.
MAX_TERMS = 2**15
# Three float64 or int64 arrays have an entry for each term.
BYTES_PER_TERM = 24
# More binary variables exceed MAX_TERMS, so the exact count is not needed.
MAX_VARIABLES = 16
# A lower maximum rounds away the differences between assignments. Elimination scales each table.
MIN_LOG_VALUE = -1e6


@dataclass(frozen=True, eq=False)
class Enumeration:
    """All assignments, as the columns of ``states``, and their ``log_values``."""

    model: FactorModel
    states: Ints
    log_values: Floats

    @classmethod
    def from_model(cls, model: FactorModel, memory_limit: float | None) -> Enumeration | None:
        """Return None if `model` is too large, is infeasible, or has extreme potentials."""
        if model.n_variables > MAX_VARIABLES:
            return None
        shape = model.cardinalities.tolist()
        assignment_count = math.prod(shape)
        term_count = assignment_count * (len(shape) + model.n_factors)
        if term_count > MAX_TERMS or (
            memory_limit is not None and BYTES_PER_TERM * term_count > memory_limit
        ):
            return None
        states = np.indices(shape).reshape(len(shape), assignment_count)
        strides = np.zeros((model.n_factors, len(shape)))
        strides[compute_slot_factors(model), model.scope_variables] = compute_slot_strides(model)
        entry_indices = (strides @ states).astype(np.int64) + model.table_starts[:, None]
        log_values = (model.log_tables[entry_indices] * model.strengths[:, None]).sum(axis=0)
        log_values += model.log_unary[states + model.state_offsets[:-1, None]].sum(axis=0)
        return cls(model, states, log_values) if log_values.max() > MIN_LOG_VALUE else None

    def compute_marginals(self) -> tuple[float, Floats, Callable[[int], Floats]]:
        """Return log Z, the flat marginals, and a function that computes a factor's marginal."""
        model, starts, max_log_value = (
            self.model,
            self.model.state_offsets[:-1],
            self.log_values.max(),
        )
        weights = np.exp(self.log_values - max_log_value)
        total, state_indices = weights.sum(), self.states + starts[:, None]
        sums = np.bincount(state_indices.ravel(), weights[None].repeat(len(starts), axis=0).ravel())
        # Normalize each variable separately, so that an observed state has probability exactly 1.
        marginals = sums / np.add.reduceat(sums, starts).repeat(model.cardinalities)
        joint = (weights / total).reshape(model.cardinalities)
        return (
            float(max_log_value) + math.log(total),
            marginals,
            FactorSource(
                functools.partial(_compute_factor_marginal, model, joint),
                functools.partial(count_entries, model, self.states.T, joint.ravel()),
            ),
        )

    def get_best_assignment(self) -> Ints:
        """Return the assignment of maximum log value."""
        return self.states[:, self.log_values.argmax()]

    def get_diagnostics(self) -> dict[str, float]:
        """Return the keys of `EliminationPlan.get_diagnostics`."""
        assignment_count = len(self.log_values)
        terms_per_assignment = self.model.n_variables + self.model.n_factors
        return {
            "largest_cluster": assignment_count,
            "copies": 0,
            "memory": BYTES_PER_TERM * assignment_count * terms_per_assignment,
        }


def _compute_factor_marginal(model: FactorModel, joint: Floats, factor: int) -> Floats:
    scope = model.scope(range(model.n_factors)[factor])
    table = np.moveaxis(joint, scope.tolist(), range(len(scope)))
    return np.array(table.sum(axis=tuple(range(len(scope), joint.ndim))))
