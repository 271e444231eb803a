"""Genetic renormalization (Houdayer and Martin 1999): a model whose variables are rigid blocks.

Adjacent variables form a block if the same pairs of assignments in a population agree on them. A
block's states are its distinct restrictions of the assignments. One neighborhood of the coarse
model covers many times more variables than one of the original.
"""

from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.model import FactorModel
from semx.inference.elimination.components import label_components
from semx.inference.elimination.plan import Hypergraph
from semx.inference.graph.incidence import Incidence

# The fixed time of building and preparing a coarse model.
OVERHEAD_SECONDS = 2e-3
# The time and temporary memory for each table entry, and each variable and slot of each parent.
SECONDS_PER_ITEM = 4e-8
BYTES_PER_ITEM = 56


@dataclass(frozen=True, eq=False)
class CoarseModel:
    """A model over blocks, whose log values differ from the original's by a constant.

    Attributes
    ----------
    labels : (n,) int64 array
        Each original variable's block.
    block_states : (population size, n) int64 array
        The state of each original variable, for each state of its block. Row 0 is the first
        assignment of the population.
    """

    model: FactorModel
    labels: Ints
    block_states: Ints

    @classmethod
    def from_population(cls, arrays: Incidence, population: Ints) -> CoarseModel:
        """Coarsen `arrays`, given up to 15 assignments as the rows of `population`."""
        size = len(population)
        first_equal_rows = (population[:, None] == population).argmax(axis=0)
        is_first = first_equal_rows == np.arange(size)[:, None]
        block_states = np.take_along_axis(population, np.argsort(~is_first, 0, kind="stable"), 0)
        patterns = size ** np.arange(size) @ first_equal_rows
        labels = _label_blocks(arrays, patterns)
        cardinalities = np.zeros(labels.max() + 1, np.int64)
        cardinalities[labels] = is_first.sum(axis=0)

        rows, variables = np.nonzero(np.arange(size)[:, None] < cardinalities[labels])
        state_indices = arrays.state_offsets[variables] + block_states[rows, variables]
        log_unary = np.bincount(
            compute_offsets(cardinalities)[labels[variables]] + rows,
            arrays.log_unary[state_indices],
        )
        scope_offsets, scopes, entries, factors = _gather_entries(
            arrays, labels, cardinalities, block_states
        )
        tables = arrays.log_tables[entries] * arrays.strengths[factors]
        model = FactorModel.from_flat(
            cardinalities, scope_offsets, scopes, tables, log=True, unary=log_unary
        )
        return cls(model, labels, block_states)

    def expand_assignment(self, assignment: Ints) -> Ints:
        """Return the original variables' states under an `assignment` of the blocks."""
        return self.block_states[assignment[self.labels], np.arange(len(self.labels))]


def predict_coarsening_cost(arrays: Incidence, population_size: int) -> tuple[float, float]:
    """Return the seconds and bytes of `CoarseModel.from_population`, with full-size tables."""
    slot_sizes = np.minimum(arrays.cardinalities[arrays.scope_variables], population_size)
    entry_count = np.multiply.reduceat(slot_sizes, arrays.scope_offsets[:-1], dtype=float).sum()
    item_count = population_size * (len(arrays.cardinalities) + len(slot_sizes))
    seconds = OVERHEAD_SECONDS + SECONDS_PER_ITEM * (item_count + entry_count / 2)
    return float(seconds), BYTES_PER_ITEM * float(item_count + entry_count)


def _label_blocks(arrays: Incidence, patterns: Ints) -> Ints:
    """Connect the variables that share a factor and a pattern, and return their components."""
    slot_patterns = patterns[arrays.scope_variables]
    slots = np.lexsort((slot_patterns, arrays.factors))
    is_start = np.diff(arrays.factors, prepend=-1) | np.diff(slot_patterns[slots], prepend=-1)
    offsets = np.append(np.flatnonzero(is_start), len(slots))
    return label_components(Hypergraph(patterns, offsets, arrays.scope_variables[slots]))[1]


def _gather_entries(
    arrays: Incidence, labels: Ints, cardinalities: Ints, block_states: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the scope offsets and scopes, and each coarse entry's original entry and factor."""
    block_count = len(cardinalities)
    axis_keys, slot_axes = np.unique(
        arrays.factors * block_count + labels[arrays.scope_variables], return_inverse=True
    )
    axis_factors, scopes = np.divmod(axis_keys, block_count)
    steps = [
        np.bincount(slot_axes, arrays.strides * states[arrays.scope_variables])
        for states in block_states
    ]
    axis_steps = np.array(steps, np.int64)
    entries, factors = arrays.table_starts, np.arange(len(arrays.table_starts))
    scope_offsets = np.append(axis_factors.searchsorted(factors), len(scopes))
    arities = compute_sizes(scope_offsets)
    # Each iteration appends one axis to every table that has that many.
    for axis_index in range(arities.max(initial=0)):
        has_axis = arities[factors] > axis_index
        axes = scope_offsets[factors] + axis_index * has_axis
        counts = np.where(has_axis, cardinalities[scopes[axes]], 1)
        states = expand_ranges(np.zeros_like(counts), counts)
        axis_offsets = axis_steps[states, axes.repeat(counts)] * has_axis.repeat(counts)
        entries, factors = entries.repeat(counts) + axis_offsets, factors.repeat(counts)
    return scope_offsets, scopes, entries, factors
