"""Single-site Gibbs chains that evaluate structured factors without tables or auxiliaries."""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.factors.binary_factors import (
    AndFactor,
    CardinalityFactor,
    NoisyOrFactor,
    OrFactor,
    ParityFactor,
)
from semx.factors.errors import NoFeasibleAssignmentError
from semx.factors.model import FactorModel
from semx.factors.structured_factor import FactorGroup
from semx.inference.budget import Budget
from semx.inference.graph.incidence import Incidence, compute_slot_factors, compute_slot_strides
from semx.inference.options import Options
from semx.inference.runtime.jit import noinline_jitable, nonallocating_kernel
from semx.inference.sampling.chains import START_TIME_FRACTION, Chains, sample_state
from semx.inference.structured.engine import get_factors
from semx.inference.structured.max_product import run_reinforced_max_product

# How a factor's value follows from its entry index, the sum of its states times their strides.
_TABLE, _NOISY_OR, _TRELLIS = range(3)
# A noisy-OR's entry index has the output in bit 0, then counts of the true inputs that can fail
# and of those that cannot.
_UNCERTAIN_STRIDE, _CERTAIN_STRIDE = 2, 2**32


class _Rules(NamedTuple):
    """The arrays that complement an `Incidence` with a stride for each structured slot.

    Attributes
    ----------
    kinds : (m,) int64
        What a factor has in ``log_tables``: a table, a leak's log complement, or a trellis.
    log_failures : (slots,) float64
        The finite log complement of each noisy-OR input's probability, otherwise 0.
    next_nodes : int64 array
        Parallel to ``log_tables``. A trellis node has an entry for each value, with the arc's log
        weight and the offset of its target.
    """

    kinds: Ints
    log_failures: Floats
    next_nodes: Ints


class StructuredChains(Chains):
    """`Chains` for a model with structured factors."""

    def __init__(self, model: FactorModel, chain_count: int, seed: int) -> None:
        dense_model = FactorModel._from_factor_set(
            model.names, model.log_unary, get_factors(model).dense_set
        )
        self._sums = np.empty(model.n_factors)
        self._arrays = _pack_factors(model, dense_model)
        self._entry_indices = np.empty(model.n_factors, np.int64)
        super().__init__(dense_model, chain_count, seed)
        self._model, self._has_zeros = model, True

    def _run_chain(
        self,
        inverse_temperatures: Floats,
        zero_penalties: Floats,
        draws: Floats,
        states: Ints,
        entry_indices: Ints,
        totals: Floats,
        statistics: Floats,
    ) -> None:
        _run_sweeps(
            *(*self._arrays, self._log_unary, inverse_temperatures, zero_penalties, draws, states),
            *(self._entry_indices, self._sums, self._scores, totals, statistics),
        )

    def restart_from_map(self, options: Options, budget: Budget) -> None:
        """Set every chain to the assignment that reinforced max-product finds."""
        time_limit = budget.scale_time_limit(START_TIME_FRACTION).get_time_limit()
        result = run_reinforced_max_product(
            self._model, Options(time_limit=time_limit, seed=options.seed)
        )
        if not result.feasible:
            raise NoFeasibleAssignmentError(
                "found no assignment of positive probability to start from; method 'bp' needs none"
            )
        self.states[:] = result.assignment


def _pack_factors(model: FactorModel, dense_model: FactorModel) -> tuple[Incidence, _Rules]:
    factors, slot_factors = get_factors(model), compute_slot_factors(model)
    strides, log_failures = np.zeros(len(slot_factors), np.int64), np.zeros(len(slot_factors))
    strides[factors.definition_indices[slot_factors] < 0] = compute_slot_strides(dense_model)
    kinds, starts = np.full(model.n_factors, _TABLE), factors.table_starts.copy()
    tables, offset = [factors.log_tables], len(factors.log_tables)
    next_nodes = [np.zeros(offset, np.int64)]
    for group in factors.groups:
        slots = model.scope_offsets[group.factors, None] + np.arange(len(group.shape))
        targets = None
        if isinstance(group.definition, NoisyOrFactor):
            weights, table = np.split(group.definition.get_log_failures(len(group.shape)), [-1])
            is_certain = weights == -np.inf
            strides[slots] = np.append(
                np.where(is_certain, _CERTAIN_STRIDE, _UNCERTAIN_STRIDE * (weights < 0)), 1
            )
            kinds[group.factors], log_failures[slots[:, :-1]] = (
                _NOISY_OR,
                np.where(is_certain, 0, weights),
            )
        elif count_table := _build_count_table(group):
            table, strides[slots] = count_table
        else:
            kinds[group.factors], (table, targets) = _TRELLIS, _build_transitions(group)
        starts[group.factors] = offset
        tables.append(table)
        next_nodes.append(np.zeros(len(table), np.int64) if targets is None else offset + targets)
        offset += len(table)
    incidence = Incidence(
        model.cardinalities,
        model.state_offsets,
        model.log_unary,
        model.scope_offsets,
        model.scope_variables,
        starts,
        np.concatenate(tables),
        factors.strengths,
        strides,
        slot_factors,
        compute_offsets(np.bincount(model.scope_variables, minlength=model.n_variables)),
        np.argsort(model.scope_variables, kind="stable"),
    )
    return incidence, _Rules(kinds, log_failures, np.concatenate(next_nodes))


def _build_count_table(group: FactorGroup) -> tuple[Floats, Ints] | None:
    """Return a log table over a gate's output and the count of true variables, and its strides."""
    arity = len(group.shape)
    counts, strides = np.arange(arity + 1), np.ones(arity, np.int64)
    match group.definition:
        case CardinalityFactor() as factor:
            return factor.get_count_log_potentials(counts), strides
        case ParityFactor(odd=odd):
            is_feasible = counts % 2 == odd
        case OrFactor() | AndFactor() as gate:
            outputs = counts > 0 if gate.controlling_value else counts == arity - 1
            is_feasible, strides[-1] = np.append(~outputs, outputs), arity + 1
        case _:
            return None
    return np.where(is_feasible, 0.0, -np.inf), strides


def _build_transitions(group: FactorGroup) -> tuple[Floats, Ints]:
    """Return the log weight and the target's offset for each node and value of the trellis."""
    trellis, cardinalities = group.trellis, np.array([*group.shape, 1])
    offsets, axes = compute_offsets(trellis.widths * cardinalities), trellis.axes
    entries = offsets[axes] + trellis.sources * cardinalities[axes] + trellis.values
    log_weights, targets = np.full(offsets[-1], -np.inf), np.zeros(offsets[-1], np.int64)
    log_weights[entries] = trellis.log_weights
    targets[entries] = offsets[axes + 1] + trellis.targets * cardinalities[axes + 1]
    return log_weights, targets


@noinline_jitable
def _evaluate_rule(
    model: Incidence, rules: _Rules, factor: int, index: int, log_failure: float, states: Ints
) -> float:
    """Return the log value of a noisy-OR from `index` and `log_failure`, or of a trellis's path."""
    start = model.table_starts[factor]
    if rules.kinds[factor] == _NOISY_OR:
        log_failure = log_failure if index >= _UNCERTAIN_STRIDE else 0.0
        log_failure += model.log_tables[start] if index < _CERTAIN_STRIDE else -np.inf
        if index & 1 == 0:
            return log_failure
        return math.log(-math.expm1(log_failure)) if log_failure < 0 else -np.inf
    log_value = 0.0
    for slot in range(model.scope_offsets[factor], model.scope_offsets[factor + 1]):
        arc = start + states[model.scope_variables[slot]]
        log_value, start = log_value + model.log_tables[arc], rules.next_nodes[arc]
        if log_value == -np.inf:
            break
    return log_value


@nonallocating_kernel
def _run_sweeps(
    model: Incidence,
    rules: _Rules,
    log_unary: Floats,
    inverse_temperatures: Floats,
    zero_penalties: Floats,
    draws: Floats,
    states: Ints,
    indices: Ints,
    sums: Floats,
    scores: Floats,
    totals: Floats,
    statistics: Floats,
) -> None:
    """Run `Chains.run_sweeps` for one chain, with each factor's entry index and log failure sum."""
    tables, starts, strides = model.log_tables, model.table_starts, model.strides
    for sweep in range(len(inverse_temperatures)):
        for factor in range(len(indices)):
            index, total = np.int64(0), np.float64(0)
            for slot in range(model.scope_offsets[factor], model.scope_offsets[factor + 1]):
                index += strides[slot] * states[model.scope_variables[slot]]
                total += rules.log_failures[slot] * states[model.scope_variables[slot]]
            indices[factor], sums[factor] = index, total
            if rules.kinds[factor] == _TABLE:
                value = tables[starts[factor] + index]
            else:
                value = _evaluate_rule(model, rules, factor, index, total, states)
            statistics[sweep, 0] += model.strengths[factor] * value if value > -np.inf else 0.0
            statistics[sweep, 1] += value == -np.inf
        for variable in range(len(states)):
            offset, previous = model.state_offsets[variable], states[variable]
            slots = model.slots[model.slot_offsets[variable] : model.slot_offsets[variable + 1]]
            for state in range(model.cardinalities[variable]):
                states[variable], score = state, log_unary[offset + state]
                for slot in slots:
                    factor = model.factors[slot]
                    index = indices[factor] + (state - previous) * strides[slot]
                    if rules.kinds[factor] == _TABLE:
                        value = tables[starts[factor] + index]
                    else:
                        total = sums[factor] + (state - previous) * rules.log_failures[slot]
                        value = _evaluate_rule(model, rules, factor, index, total, states)
                    scale = inverse_temperatures[sweep] * model.strengths[factor]
                    score += scale * value if value > -np.inf else -zero_penalties[sweep]
                scores[state] = score
            state = sample_state(
                scores, model.cardinalities[variable], draws[sweep, variable], totals, offset
            )
            states[variable] = draws[sweep, variable] = state
            for slot in slots:
                indices[model.factors[slot]] += (state - previous) * strides[slot]
                sums[model.factors[slot]] += (state - previous) * rules.log_failures[slot]
