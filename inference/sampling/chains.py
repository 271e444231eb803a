"""Single-site Gibbs chains, with annealing and the search for a feasible start."""

import math

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import NoFeasibleAssignmentError
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.graph.arc_consistency import Mask, compute_supported_states
from semx.inference.graph.incidence import Incidence
from semx.inference.options import Options
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel

# The predicted time between deadline checks.
DEADLINE_CHECK_SECONDS = 0.03
# The softmax of a sweep, per state, on one AMD EPYC core.
SECONDS_PER_STATE = 1.5e-8
# Locating a table row, per variable of each factor.
SECONDS_PER_SLOT = 8e-9
# Reading that row, per entry.
SECONDS_PER_ENTRY = 1.5e-9
# The cost of a hard zero at the end of annealing, in nats. Chains cross zeros while it is lower.
FINAL_ZERO_PENALTY = 30.0
# The penalty grows as this power of the inverse temperature, so most sweeps use a low penalty.
ZERO_PENALTY_EXPONENT = 3
# The fraction of the remaining time limit for annealing, and for the search for a feasible start.
START_TIME_FRACTION = 0.25


def predict_sweep_seconds(model: FactorModel) -> float:
    """Return the predicted time for one chain to resample every variable."""
    row_lengths = model.cardinalities[model.scope_variables]
    table_seconds = SECONDS_PER_SLOT * len(row_lengths) + SECONDS_PER_ENTRY * float(
        row_lengths.sum()
    )
    return SECONDS_PER_STATE * (1 + len(model.log_unary)) + table_seconds


class Chains:
    """Independent Markov chains, initialized by sampling from the unaries.

    Attributes
    ----------
    states : (chain_count, n) int64
    sweeps_per_batch : int
        The number of sweeps to run between deadline checks.
    """

    def __init__(self, model: FactorModel, chain_count: int, seed: int) -> None:
        self._model, self._rng = model, np.random.default_rng(seed)
        self._incidence = Incidence.from_model(model)
        self._log_unary = np.where(compute_supported_states(model), model.log_unary, -np.inf)
        self._has_zeros = model.log_tables.min(initial=0) == -np.inf
        self._scores = np.empty(model.cardinalities.max(initial=0))
        self._discarded_totals = np.zeros((chain_count, len(self._log_unary)))
        sweep_seconds = chain_count * predict_sweep_seconds(model)
        self.sweeps_per_batch = 1 + int(DEADLINE_CHECK_SECONDS / sweep_seconds)
        self.states = np.zeros((chain_count, model.n_variables), np.int64)
        self.run_sweeps(np.zeros(1), np.zeros(1), self._discarded_totals)

    def compute_initial_log_z(self) -> float:
        """Return log Z of the unaries, the distribution at which annealing starts."""
        return float(np.logaddexp.reduceat(self._log_unary, self._model.state_offsets[:-1]).sum())

    def run_sweeps(
        self, inverse_temperatures: Floats, zero_penalties: Floats, totals: Floats
    ) -> tuple[Floats, Floats]:
        """Run one sweep for each inverse temperature and penalty.

        Adds each conditional distribution to `totals`, which has a row for each chain.

        Returns
        -------
        assignments : (chains, sweeps, n) array
            The states after each sweep.
        statistics : (chains, sweeps, 2) array
            Before each sweep, the sum of the finite log table entries and the number of zeros.
        """
        shape = len(self.states), len(inverse_temperatures)
        assignments = self._rng.random((*shape, self._model.n_variables))
        statistics = np.zeros((*shape, 2))
        entry_indices = np.empty(self._model.n_factors, np.int64)
        for chain, states in enumerate(self.states):
            self._run_chain(
                inverse_temperatures,
                zero_penalties,
                assignments[chain],
                states,
                entry_indices,
                totals[chain],
                statistics[chain],
            )
        return assignments, statistics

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
        _run_chain(
            self._incidence,
            self._log_unary,
            inverse_temperatures,
            zero_penalties,
            draws,
            states,
            entry_indices,
            self._scores,
            totals,
            statistics,
        )

    def run_annealing(self, sweep_count: int, budget: Budget, reverse: bool = False) -> Floats:
        """Anneal from the unaries to the model, and return each chain's log importance weight.

        This is annealed importance sampling (Neal 2001). At the time limit it skips to the last
        temperature. With `reverse`, it anneals from the model to the unaries.
        """
        deadline = budget.scale_time_limit(START_TIME_FRACTION).deadline
        log_weights, sweep = np.zeros(len(self.states)), 0
        while sweep < sweep_count:
            steps = np.arange(sweep, min(sweep + self.sweeps_per_batch, sweep_count) + 1)
            steps = np.array([sweep, sweep_count]) if deadline.expired() else steps
            inverse_temperatures = (sweep_count - steps if reverse else steps) / sweep_count
            penalties = FINAL_ZERO_PENALTY * inverse_temperatures**ZERO_PENALTY_EXPONENT
            _, statistics = self.run_sweeps(
                inverse_temperatures[1:], penalties[1:], self._discarded_totals
            )
            log_weights += statistics[..., 0] @ np.diff(inverse_temperatures)
            log_weights -= statistics[..., 1] @ np.diff(penalties)
            sweep = int(steps[-1])
        return log_weights

    def restart_infeasible_chains(self) -> Mask:
        """Copy feasible chains, if any, over the others. Returns which chains were feasible."""
        if not self._has_zeros:
            return np.ones(len(self.states), bool)
        is_feasible = np.array([self._model.log_value(row) > -math.inf for row in self.states])
        if is_feasible.any():
            shape = self.states[~is_feasible].shape
            self.states[~is_feasible] = np.resize(self.states[is_feasible], shape)
        return is_feasible

    def restart_from_map(self, options: Options, budget: Budget) -> None:
        """Set every chain to the best assignment that the MAP solvers of ``auto`` find."""
        # Most runs do not need the MAP solvers, which are slow to import.
        from semx.inference.elimination.analysis import ModelAnalysis
        from semx.inference.search.portfolio import find_map

        limits = Options(memory_limit=options.memory_limit, seed=options.seed)
        result = find_map(
            ModelAnalysis(self._model, limits, budget.scale_time_limit(START_TIME_FRACTION))
        )
        if result.log_value == -math.inf:
            raise NoFeasibleAssignmentError(
                "found no assignment of positive probability to start from; "
                "methods 'bp' and 'join-graph' need none"
            )
        self.states[:] = result.assignment


@nonallocating_kernel
def _run_chain(
    model: Incidence,
    log_unary: Floats,
    inverse_temperatures: Floats,
    zero_penalties: Floats,
    draws: Floats,
    states: Ints,
    entry_indices: Ints,
    scores: Floats,
    totals: Floats,
    statistics: Floats,
) -> None:
    """Run `Chains.run_sweeps` for one chain. The uniform `draws` are overwritten by the states."""
    tables, strengths, strides = model.log_tables, model.strengths, model.strides
    for factor in range(len(entry_indices)):
        entry_indices[factor] = model.table_starts[factor]
        for slot in range(model.scope_offsets[factor], model.scope_offsets[factor + 1]):
            entry_indices[factor] += strides[slot] * states[model.scope_variables[slot]]
    for sweep in range(len(inverse_temperatures)):
        for factor in range(len(entry_indices)):
            value = tables[entry_indices[factor]]
            statistics[sweep, 0] += strengths[factor] * value if value > -np.inf else 0.0
            statistics[sweep, 1] += value == -np.inf
        for variable in range(len(states)):
            state_offset, state_count = model.state_offsets[variable], model.cardinalities[variable]
            slots = model.slots[model.slot_offsets[variable] : model.slot_offsets[variable + 1]]
            for x in range(state_count):
                scores[x] = log_unary[state_offset + x]
            for slot in slots:
                factor = model.factors[slot]
                entry_indices[factor] -= strides[slot] * states[variable]
                scale = inverse_temperatures[sweep] * strengths[factor]
                for x in range(state_count):
                    value = tables[entry_indices[factor] + x * strides[slot]]
                    scores[x] += scale * value if value > -np.inf else -zero_penalties[sweep]
            draw = draws[sweep, variable]
            new_state = sample_state(scores, state_count, draw, totals, state_offset)
            states[variable] = draws[sweep, variable] = new_state
            for slot in slots:
                entry_indices[model.factors[slot]] += strides[slot] * new_state


@inline_jitable
def sample_state(
    scores: Floats, state_count: int, draw: float, totals: Floats, state_offset: int
) -> int:
    """Select a state by the uniform `draw`, and add the softmax of the log `scores` to `totals`."""
    apply_softmax(scores[:state_count])
    remaining_mass, new_state = draw, 0
    for x in range(state_count):
        totals[state_offset + x] += scores[x]
        if remaining_mass >= 0 and scores[x] > 0:
            remaining_mass, new_state = remaining_mass - scores[x], x
    return new_state


@inline_jitable
def apply_softmax(scores: Floats) -> None:
    """Convert log `scores`, at least one of which is finite, to probabilities in place."""
    max_score, total = -np.inf, 0.0
    for score in scores:
        max_score = score if score > max_score else max_score
    for x in range(len(scores)):
        scores[x] = math.exp(scores[x] - max_score)
        total += scores[x]
    for x in range(len(scores)):
        scores[x] /= total
