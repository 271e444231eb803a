"""The reduced model in the form that the search kernels read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semx.factors.arrays import (
    Floats,
    Ints,
    compute_offsets,
    compute_sizes,
    expand_ranges,
    set_read_only,
)
from semx.factors.model import FactorModel
from semx.inference.elimination.reduction import Reduction
from semx.inference.graph.incidence import Incidence
from semx.inference.warm_start import find_best_states

# Keeps a sum of penalties finite.
MAX_PENALTY = 1e290
# The fixed time of one evaluation of the log value, and its time for each slot.
EVALUATION_SECONDS = 3e-5
EVALUATION_SECONDS_PER_SLOT = 1.5e-8
# Building the network, the first incumbent and the domains, for each slot and each state.
SETUP_SECONDS_PER_ITEM = 2e-7
# Scanning and copying the tables, for each stored entry.
SETUP_SECONDS_PER_ENTRY = 1e-8
# An edited copy of the tables, and the mask of the edited entries.
COPY_BYTES_PER_ENTRY = 9
# A copy up to this size does not count toward ``memory_limit``, like the index arrays.
MAX_UNCOUNTED_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class SearchNetwork:
    """The free variables of a reduction, and the factors that couple two or more of them.

    States keep the model's indices, so that no table is copied; an unsupported state has a unary
    of ``-inf``. Factors with one free variable are added to the unaries. Log values omit
    ``reduction.log_constant``.
    """

    reduction: Reduction
    arrays: Incidence

    @classmethod
    def from_reduction(cls, reduction: Reduction) -> SearchNetwork:
        """Build the arrays in time linear in the number of slots and states."""
        model, graph = reduction.model, reduction.graph
        cardinalities = model.cardinalities[reduction.free_variables]
        arities = compute_sizes(graph.offsets)
        table_starts = (model.table_starts + reduction.base_entries)[reduction.factors]
        strengths = model.strengths[reduction.factors]

        log_unary = np.full(len(model.log_unary), -np.inf)
        supported_states = reduction.get_state_indices(np.arange(len(cardinalities)))
        log_unary[supported_states] = model.log_unary[supported_states]
        state_offsets = model.state_offsets[reduction.free_variables]
        log_unary = log_unary[expand_ranges(state_offsets, cardinalities)]
        state_offsets = compute_offsets(cardinalities)

        is_unary = arities == 1
        unary_slots = graph.offsets[:-1][is_unary]
        sizes = cardinalities[graph.variables[unary_slots]]
        states = expand_ranges(np.zeros_like(sizes), sizes)
        entries = table_starts[is_unary].repeat(sizes)
        entries += states * reduction.strides[unary_slots].repeat(sizes)
        log_unary += np.bincount(
            state_offsets[graph.variables[unary_slots]].repeat(sizes) + states,
            model.log_tables[entries] * strengths[is_unary].repeat(sizes),
            len(log_unary),
        )

        slot_mask, arities = ~is_unary.repeat(arities), arities[~is_unary]
        scope_variables = graph.variables[slot_mask]
        arrays = Incidence(
            cardinalities,
            state_offsets,
            log_unary,
            compute_offsets(arities),
            scope_variables,
            table_starts[~is_unary],
            model.log_tables,
            strengths[~is_unary],
            reduction.strides[slot_mask],
            np.arange(len(arities)).repeat(arities),
            compute_offsets(np.bincount(scope_variables, minlength=len(cardinalities))),
            np.argsort(scope_variables, kind="stable"),
        )
        return cls(reduction, arrays)

    @property
    def variable_count(self) -> int:
        """The number of free variables."""
        return len(self.arrays.cardinalities)

    @property
    def evaluation_seconds(self) -> float:
        """The predicted time of `compute_log_value`."""
        return EVALUATION_SECONDS + EVALUATION_SECONDS_PER_SLOT * len(self.arrays.scope_variables)

    @cached_property
    def entry_range(self) -> tuple[float, float]:
        """An interval that contains 0 and every finite table entry."""
        tables = self.arrays.log_tables
        return float(tables.min(initial=0, where=tables > -np.inf)), float(tables.max(initial=0))

    @cached_property
    def has_zeros(self) -> bool:
        """Whether a table has a hard zero."""
        return bool(self.arrays.log_tables.min(initial=0) == -np.inf)

    @property
    def penalized_bytes(self) -> int:
        """The part of ``memory_limit`` that `penalized_arrays` uses."""
        return predict_copy_bytes(self.arrays.log_tables) if self.has_zeros else 0

    @cached_property
    def penalized_arrays(self) -> Incidence:
        """``arrays`` with a finite penalty for each hard zero, which exceeds any possible gain."""
        arrays = self.arrays
        if not self.has_zeros:
            return arrays
        min_entry, max_entry = self.entry_range
        max_gain = (max_entry - min_entry) * float(arrays.strengths.sum())
        max_gain += 2 * float(np.abs(arrays.log_unary).sum(where=arrays.log_unary > -np.inf))
        penalty = min((1 + max_gain) / float(arrays.strengths.min(initial=1)), MAX_PENALTY)
        tables = np.where(arrays.log_tables > -np.inf, arrays.log_tables, min_entry - penalty)
        return arrays._replace(log_tables=set_read_only(tables))

    def select_best_states(self, scores: Floats) -> Ints:
        """Return each variable's first state of maximum score. `scores` has one for each state."""
        return find_best_states(self.arrays, scores)  # type: ignore[arg-type]

    def expand_assignment(self, states: Ints) -> Ints:
        """Return the model's assignment in which the free variables have `states`."""
        reduction = self.reduction
        assignment = reduction.states[reduction.state_offsets[:-1]]
        assignment[reduction.free_variables] = states
        return assignment

    def restrict_assignment(self, assignment: Ints) -> Ints:
        """Invert `expand_assignment`. An unsupported state is replaced with the best unary's."""
        arrays, states = self.arrays, assignment[self.reduction.free_variables]
        is_supported = arrays.log_unary[arrays.state_offsets[:-1] + states] > -np.inf
        return np.where(is_supported, states, self.select_best_states(arrays.log_unary))


def predict_setup_seconds(model: FactorModel) -> float:
    """Return the predicted time of the uninterruptible steps before a search of `model`."""
    item_count = len(model.scope_variables) + len(model.log_unary)
    return SETUP_SECONDS_PER_ITEM * item_count + SETUP_SECONDS_PER_ENTRY * len(model.log_tables)


def predict_copy_bytes(log_tables: Floats) -> int:
    """Return the part of ``memory_limit`` that an edited copy of `log_tables` uses."""
    byte_count = COPY_BYTES_PER_ENTRY * len(log_tables)
    return byte_count if byte_count > MAX_UNCOUNTED_BYTES else 0


def compute_terms(arrays: Incidence, states: Ints) -> tuple[Floats, Floats]:
    """Return the log-potential of each variable and of each factor under `states`."""
    offsets = states[arrays.scope_variables] * arrays.strides
    entries = arrays.table_starts + np.add.reduceat(offsets, arrays.scope_offsets[:-1])
    unary_terms = arrays.log_unary[arrays.state_offsets[:-1] + states]
    return unary_terms, arrays.strengths * arrays.log_tables[entries]


def compute_log_value(arrays: Incidence, states: Ints) -> float:
    """Return the sum of `compute_terms`."""
    unary_terms, factor_terms = compute_terms(arrays, states)
    return float(unary_terms.sum() + factor_terms.sum())


def sample_term_differences(network: SearchNetwork, rng: np.random.Generator) -> Floats:
    """Return the positive finite changes of single terms between two random assignments.

    They set the scale of temperatures and tolerances. The result is ``[1]`` if there are none.
    """
    arrays = network.arrays
    first_terms, second_terms = (
        np.concatenate(compute_terms(arrays, rng.integers(arrays.cardinalities))) for _ in range(2)
    )
    finite_mask = (first_terms > -np.inf) & (second_terms > -np.inf)
    differences = np.abs(first_terms[finite_mask] - second_terms[finite_mask])
    return differences[differences > 0] if differences.any() else np.ones(1)
