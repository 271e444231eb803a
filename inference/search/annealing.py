"""Simulated annealing by single-variable heat-bath updates (Geman and Geman 1984).

Each variable's conditional log-potentials are kept up to date, so a visit that changes nothing
costs one pass over the variable's states, whatever its degree.
"""

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.search.meter import WorkMeter
from semx.inference.search.random_stream import RandomStream, draw_gumbel

# One state of a visited variable, or one update of a conditional log-potential.
SECONDS_PER_OPERATION = 4e-9
# The index lookups of one slot, in operations.
SLOT_OPERATIONS = 3


class Annealer:
    """Anneals ``states`` in place. `arrays` must have finite tables."""

    def __init__(self, arrays: Incidence, states: Ints, meter: WorkMeter) -> None:
        self.states, self._arrays, self._meter = states, arrays, meter
        self.conditionals = arrays.log_unary.copy()
        self._entries = arrays.table_starts.copy()
        operation_count = _initialize_conditionals(arrays, states, self.conditionals, self._entries)
        meter.add_seconds(SECONDS_PER_OPERATION * operation_count)

    def compute_margins(self) -> Floats:
        """Return the absolute change of the log value at each variable's best other state."""
        starts, conditionals = self._arrays.state_offsets[:-1], self.conditionals.copy()
        conditionals[starts + self.states] = -np.inf
        alternatives = np.maximum.reduceat(conditionals, starts)
        return np.abs(self.conditionals[starts + self.states] - alternatives)

    def run_sweeps(self, temperatures: Floats, stream: RandomStream) -> None:
        """Visit every variable once at each of `temperatures`, or until the meter is exhausted."""
        while len(temperatures) and not self._meter.is_exhausted():
            sweep_count, operation_count = _run_sweeps(
                self._arrays,
                self.states,
                self.conditionals,
                self._entries,
                temperatures,
                stream,
                self._meter.get_call_operations(SECONDS_PER_OPERATION),
            )
            self._meter.add_seconds(SECONDS_PER_OPERATION * operation_count)
            temperatures = temperatures[sweep_count:]


@nonallocating_kernel
def _initialize_conditionals(
    arrays: Incidence, states: Ints, conditionals: Floats, entries: Ints
) -> int:
    """Add the factors to the unaries in `conditionals`, and `states` to the table starts."""
    operation_count = 0
    for slot in range(len(arrays.scope_variables)):
        disable_unrolling()
        entries[arrays.factors[slot]] += arrays.strides[slot] * states[arrays.scope_variables[slot]]
    for slot in range(len(arrays.scope_variables)):
        factor, variable = arrays.factors[slot], arrays.scope_variables[slot]
        entry = entries[factor] - arrays.strides[slot] * states[variable]
        for index in range(arrays.state_offsets[variable], arrays.state_offsets[variable + 1]):
            disable_unrolling()
            conditionals[index] += arrays.strengths[factor] * arrays.log_tables[entry]
            entry += arrays.strides[slot]
        operation_count += SLOT_OPERATIONS + arrays.cardinalities[variable]
    return operation_count


@nonallocating_kernel
def _run_sweeps(
    arrays: Incidence,
    states: Ints,
    conditionals: Floats,
    entries: Ints,
    temperatures: Floats,
    stream: RandomStream,
    max_operations: int,
) -> tuple[int, int]:
    """Return the numbers of sweeps and of operations. States are drawn by the Gumbel-max trick."""
    sweep_count = operation_count = 0
    offsets, tables = arrays.state_offsets, arrays.log_tables
    while sweep_count < len(temperatures) and operation_count < max_operations:
        temperature = temperatures[sweep_count]
        for variable in range(len(states)):
            start, best_index, best_score = offsets[variable], offsets[variable], -np.inf
            for index in range(start, offsets[variable + 1]):
                disable_unrolling()
                score = conditionals[np.uint64(index)] + temperature * draw_gumbel(stream)
                best_index = index if score > best_score else best_index
                best_score = score if score > best_score else best_score
            state_change = best_index - start - states[variable]
            if state_change == 0:
                continue
            states[variable] += state_change
            for index in range(arrays.slot_offsets[variable], arrays.slot_offsets[variable + 1]):
                slot = np.uint64(arrays.slots[np.uint64(index)])
                factor = np.uint64(arrays.factors[slot])
                entry_change = state_change * arrays.strides[slot]
                strength, factor_entry = arrays.strengths[factor], entries[factor]
                entries[factor] += entry_change
                first_slot = arrays.scope_offsets[factor]
                for other_slot in range(first_slot, arrays.scope_offsets[factor + np.uint64(1)]):
                    neighbor = arrays.scope_variables[np.uint64(other_slot)]
                    if neighbor == variable:
                        continue
                    stride = arrays.strides[np.uint64(other_slot)]
                    entry = factor_entry - stride * states[np.uint64(neighbor)]
                    first_index = offsets[np.uint64(neighbor)]
                    end_index = offsets[np.uint64(neighbor + 1)]
                    for neighbor_index in range(first_index, end_index):
                        disable_unrolling()
                        change = tables[np.uint64(entry + entry_change)] - tables[np.uint64(entry)]
                        conditionals[np.uint64(neighbor_index)] += strength * change
                        entry += stride
                    operation_count += SLOT_OPERATIONS + end_index - first_index
        operation_count += len(conditionals) + len(states)
        sweep_count += 1
    return sweep_count, operation_count
