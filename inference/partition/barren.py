"""Barren variables: those whose factors sum to a constant, whatever the other variables' states.

In a Bayesian network they are the variables without an observed descendant (Shachter 1986), and in
a circuit the gates that no constraint depends on. They multiply Z by a constant, and can be sampled
after all the others.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.model import FactorModel
from semx.inference.graph.incidence import Incidence
from semx.inference.partition.circuit import add_logs
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel

# The log sum may vary by this much, as in a table of probabilities rounded to three digits. The
# bounds on log Z and the samples' weights account for the variation.
MAX_LOG_SUM_RANGE = 5e-3
# A variable with several factors is tested only up to this many joint states of its neighbors.
MAX_NEIGHBOR_STATES = 256


@dataclass(frozen=True, eq=False)
class BarrenVariables:
    """The barren ``variables`` of a compact model, leaves first.

    Attributes
    ----------
    factor_ranks : (m,) int64
        The index in ``variables`` of the variable that each factor is summed with, or -1.
    log_sum_bounds : (float, float)
        Bound the logarithm of the sum over ``variables``.
    """

    variables: Ints
    factor_ranks: Ints
    log_sum_bounds: tuple[float, float]

    @classmethod
    def from_model(cls, model: FactorModel) -> BarrenVariables:
        """Remove barren variables from `model` until none is left."""
        variables, factor_ranks = (
            np.empty(model.n_variables, np.int64),
            np.full(model.n_factors, -1),
        )
        scratch, bounds = np.zeros((5, model.n_variables), np.int64), np.zeros(2)
        factor_scratch = np.empty(model.n_factors, np.int64)
        barren_count = _remove_variables(
            Incidence.from_model(model), variables, factor_ranks, bounds, scratch, factor_scratch
        )
        return cls(variables[:barren_count], factor_ranks, (float(bounds[0]), float(bounds[1])))

    def build_core(self, model: FactorModel) -> FactorModel:
        """Return `model` without the summed factors, and with state 0 for each barren variable."""
        is_kept, log_unary = self.factor_ranks < 0, model.log_unary.copy()
        starts, arities = model.state_offsets[self.variables], model.arities[is_kept]
        log_unary[expand_ranges(starts, model.cardinalities[self.variables])] = -np.inf
        log_unary[starts] = 0
        slots = expand_ranges(model.scope_offsets[:-1][is_kept], arities)
        return dataclasses.replace(
            model,
            log_unary=log_unary,
            scope_offsets=compute_offsets(arities),
            scope_variables=model.scope_variables[slots],
            table_starts=model.table_starts[is_kept],
            strengths=model.strengths[is_kept],
        )


@nonallocating_kernel
def _remove_variables(
    model: Incidence,
    variables: Ints,
    factor_ranks: Ints,
    bounds: Floats,
    scratch: Ints,
    factors: Ints,
) -> int:
    """Test each variable, and again after each removal of its factors. Returns the barren count."""
    queue, is_tested, marks, neighbors, states = (
        scratch[0],
        scratch[1],
        scratch[2],
        scratch[3],
        scratch[4],
    )
    head = barren_count = 0
    tail = len(queue)
    for variable in range(len(queue)):
        queue[variable] = variable
    while head < tail:
        variable = queue[head % len(queue)]
        head += 1
        is_tested[variable] = 1
        marks[variable] = head
        factor_count = neighbor_count = 0
        joint_size = 1.0
        for index in range(model.slot_offsets[variable], model.slot_offsets[variable + 1]):
            factor = model.factors[model.slots[index]]
            if factor_ranks[factor] >= 0:
                continue
            factors[factor_count] = factor
            factor_count += 1
            for slot in range(model.scope_offsets[factor], model.scope_offsets[factor + 1]):
                neighbor = model.scope_variables[slot]
                if marks[neighbor] != head:
                    marks[neighbor] = head
                    neighbors[neighbor_count] = neighbor
                    neighbor_count += 1
                    joint_size *= model.cardinalities[neighbor]
        if factor_count > 1 and joint_size > MAX_NEIGHBOR_STATES:
            continue
        low, high = _bound_log_sum(
            model, variable, factors[:factor_count], neighbors[:neighbor_count], states
        )
        if low == -np.inf or high - low > MAX_LOG_SUM_RANGE:
            continue
        bounds[0] += low
        bounds[1] += high
        for index in range(factor_count):
            factor_ranks[factors[index]] = barren_count
        variables[barren_count] = variable
        barren_count += 1
        for index in range(neighbor_count):
            if is_tested[neighbors[index]]:
                is_tested[neighbors[index]] = 0
                queue[tail % len(queue)] = neighbors[index]
                tail += 1
    return barren_count


@inline_jitable
def _bound_log_sum(
    model: Incidence, variable: int, factors: Ints, neighbors: Ints, states: Ints
) -> tuple[float, float]:
    """Return the range of the log sum over `variable`, or a part that is already too wide."""
    low, high, carry = np.inf, -np.inf, 0
    for index in range(len(neighbors)):
        states[neighbors[index]] = 0
    while carry >= 0 and low > -np.inf and high - low <= MAX_LOG_SUM_RANGE:
        log_sum = -np.inf
        for x in range(model.cardinalities[variable]):
            states[variable] = x
            log_value = model.log_unary[model.state_offsets[variable] + x]
            for index in range(len(factors)):
                factor = factors[index]
                entry = model.table_starts[factor]
                for slot in range(model.scope_offsets[factor], model.scope_offsets[factor + 1]):
                    entry += model.strides[slot] * states[model.scope_variables[slot]]
                log_value += model.log_tables[entry]
            log_sum = add_logs(log_sum, log_value)
        low, high = log_sum if log_sum < low else low, log_sum if log_sum > high else high
        carry = len(neighbors) - 1
        while carry >= 0 and states[neighbors[carry]] + 1 == model.cardinalities[neighbors[carry]]:
            states[neighbors[carry]] = 0
            carry -= 1
        if carry >= 0:
            states[neighbors[carry]] += 1
    return low, high
