"""Iterated conditional modes (Besag 1986) on factors of any arity."""

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling

# ICM usually reaches a local optimum within a few sweeps.
MAX_ICM_SWEEPS = 20


def refine_assignments(
    incidence: Incidence, assignments: Ints, zero_penalty: float, max_sweeps: int = MAX_ICM_SWEEPS
) -> Floats:
    """Improve each row of `assignments` in place, and return the rows' log values.

    A hard zero in a table counts as the negative `zero_penalty`, so that ICM first reduces the
    number of violated constraints. With ``max_sweeps=0``, this only evaluates the rows.
    """
    log_values = np.empty(len(assignments))
    entries = np.empty(len(incidence.table_starts), np.int64)
    is_pending = np.empty(len(incidence.cardinalities), bool)
    scores = np.empty(incidence.cardinalities.max(initial=0))
    _run_icm(
        incidence, assignments, zero_penalty, max_sweeps, entries, is_pending, scores, log_values
    )
    return log_values


@nonallocating_kernel
def _run_icm(
    model: Incidence,
    assignments: Ints,
    zero_penalty: float,
    max_sweeps: int,
    entries: Ints,
    is_pending: np.ndarray,
    scores: Floats,
    log_values: Floats,
) -> None:
    """Sweep over the variables whose neighbors changed. `entries` has each factor's table index."""
    for row in range(len(assignments)):
        states, sweep, is_changed, log_value = assignments[row], 0, True, 0.0
        for factor in range(len(entries)):
            entry = model.table_starts[factor]
            for slot in range(model.scope_offsets[factor], model.scope_offsets[factor + 1]):
                disable_unrolling()
                entry += model.strides[slot] * states[model.scope_variables[slot]]
            entries[factor] = entry
        while is_changed and sweep < max_sweeps:
            is_changed = False
            for variable in range(len(states)):
                if sweep == 0 or is_pending[variable]:
                    state = _select_state(model, variable, states, entries, zero_penalty, scores)
                    if state != states[variable]:
                        _change_state(
                            model, variable, state - states[variable], entries, is_pending
                        )
                        states[variable], is_changed = state, True
                    is_pending[variable] = False
            sweep += 1
        for variable in range(len(states)):
            disable_unrolling()
            log_value += model.log_unary[model.state_offsets[variable] + states[variable]]
        for factor in range(len(entries)):
            disable_unrolling()
            value = model.strengths[factor] * model.log_tables[entries[factor]]
            log_value += value if value > zero_penalty else zero_penalty
        log_values[row] = log_value


@inline_jitable
def _select_state(
    model: Incidence,
    variable: int,
    states: Ints,
    entries: Ints,
    zero_penalty: float,
    scores: Floats,
) -> int:
    """Return the best state of `variable` given the others. A tie keeps its current state."""
    state_count, best_state = model.cardinalities[variable], states[variable]
    for state in range(state_count):
        disable_unrolling()
        scores[state] = model.log_unary[model.state_offsets[variable] + state]
    for index in range(model.slot_offsets[variable], model.slot_offsets[variable + 1]):
        factor, stride = model.factors[model.slots[index]], model.strides[model.slots[index]]
        offset, strength = entries[factor] - stride * best_state, model.strengths[factor]
        for state in range(state_count):
            disable_unrolling()
            value = strength * model.log_tables[np.uint64(offset + stride * state)]
            scores[state] += value if value > zero_penalty else zero_penalty
    for state in range(state_count):
        disable_unrolling()
        best_state = state if scores[state] > scores[best_state] else best_state
    return best_state


@inline_jitable
def _change_state(
    model: Incidence, variable: int, state_change: int, entries: Ints, is_pending: np.ndarray
) -> None:
    """Update the `entries` of the factors of `variable`, and mark their variables as pending."""
    for index in range(model.slot_offsets[variable], model.slot_offsets[variable + 1]):
        factor = model.factors[model.slots[index]]
        entries[factor] += state_change * model.strides[model.slots[index]]
        for slot in range(model.scope_offsets[factor], model.scope_offsets[factor + 1]):
            disable_unrolling()
            is_pending[model.scope_variables[slot]] = True
