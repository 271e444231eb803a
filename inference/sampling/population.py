"""Population annealing (Hukushima and Iba 2003): annealed importance sampling with resampling.

The replicas follow p(x) ** beta from the uniform distribution at beta = 0 to the model at 1. Their
importance weights estimate Z without bias, and give each mode its weight although no replica moves
between modes at the end.
"""

import dataclasses
import math

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.elimination.deadline import check_deadline
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.options import Options
from semx.inference.runtime.threads import Deadline
from semx.inference.sampling.compact import (
    CompactModel,
    Samples,
    check_memory,
    compute_log_values,
    get_sampling_memory_limit,
)
from semx.inference.sampling.estimation import Run
from semx.inference.sampling.random_bits import create_random_state
from semx.inference.sampling.replicas import (
    BLOCK_SIZE,
    SECONDS_PER_COUPLING,
    SECONDS_PER_STATE,
    extract_couplings,
    predict_block_seconds,
    run_sweeps,
)
from semx.inference.sampling.resampling import (
    MIN_EFFECTIVE_FRACTION,
    compute_effective_fraction,
    draw_ancestors,
)

# A table entry this far below the table's maximum confines a chain as a hard zero does.
MAX_SOFT_PENALTY = 1e6
# A zero costs this much more than the potentials of one variable can gain, in nats.
ZERO_PENALTY_MARGIN = 25.0
# The predicted time between deadline checks, which also limits one sweep of the population.
DEADLINE_CHECK_SECONDS = 0.02
# The pilot's inverse temperatures: their ratio, and the first one's product with the potentials.
PILOT_RATIO = 1.3
PILOT_START = 0.3
# Replicas that are frozen in different modes inflate the variance of the log value. It is capped at
# this multiple of the standard deviation of its change in one sweep.
MAX_STD_RATIO = 2.0
# The fraction of the schedule that is geometric, whatever the pilot measures.
GEOMETRIC_FRACTION = 0.1
# A schedule of length L gets this many times L ** 2 sweeps, which makes the log weights' variance
# about 1, before the population grows.
SWEEPS_PER_SQUARED_LENGTH = 0.5
MIN_SWEEP_COUNT = 32
# The population grows with this power of the further effort, and the sweeps with the rest.
POPULATION_EXPONENT = 0.7
# The sweeps at beta = 1, which average the marginals, relative to those of annealing.
FINAL_SWEEP_FRACTION = 0.25
# A replica's states, its copies in resampling, and its samples, with a margin for the kept runs.
BYTES_PER_STATE = 40
# The cost of resampling, evaluating and storing a population, in sweeps.
OVERHEAD_SWEEPS = 12
# The Python overhead of a run.
OVERHEAD_SECONDS = 1e-3


def predict_min_run_seconds(model: FactorModel) -> float:
    """Return a lower bound on the predicted time of a run, without copying `model`."""
    state_count = np.count_nonzero(model.log_unary > -np.inf)
    seconds = SECONDS_PER_STATE * state_count + SECONDS_PER_COUPLING * len(model.scope_variables)
    return float((MIN_SWEEP_COUNT + OVERHEAD_SWEEPS) * seconds)


class PopulationAnnealing:
    """A `Sampler`. Its constructor runs a pilot, and may raise `TimeLimitError`.

    The schedule has steps of equal thermodynamic length: the change of beta times the standard
    deviation of the log value. Zeros are finite penalties until a last importance weight.
    """

    method = "tempering"
    log_z_bounds = (-math.inf, math.inf)
    max_trusted_gap = math.inf

    def __init__(self, compact: CompactModel, options: Options, budget: Budget) -> None:
        self.compact, memory_limit = compact, get_sampling_memory_limit(options)
        softened, max_range = _soften_zeros(compact.model)
        self._has_zeros = softened is not compact.model
        self._couplings, self._incidence, self._initial_log_value = extract_couplings(softened)
        self._block_seconds = predict_block_seconds(self._couplings, self._incidence)
        block_bytes = BYTES_PER_STATE * BLOCK_SIZE * (1 + softened.n_variables)
        check_memory(block_bytes, memory_limit, "the replicas")
        self.max_threads = min(options.threads, int(memory_limit / block_bytes))
        self._max_block_count = int(
            min(
                memory_limit / block_bytes / self.max_threads,
                1 + DEADLINE_CHECK_SECONDS / self._block_seconds,
            )
        )
        self.min_run_seconds = self._predict_run_seconds(1, MIN_SWEEP_COUNT)
        step_count = math.ceil(math.log(max(max_range / PILOT_START, 2), PILOT_RATIO))
        if (2 * step_count * self._block_seconds + 2 * self.min_run_seconds) > budget.get_seconds(
            math.inf
        ):
            raise TimeLimitError
        self._betas = np.append(0, PILOT_RATIO ** np.arange(-step_count, 1.0))
        self._lengths = self._measure_lengths(np.random.default_rng(options.seed), budget.deadline)

    def _predict_run_seconds(self, block_count: int, sweep_count: int) -> float:
        sweep_total = (1 + FINAL_SWEEP_FRACTION) * sweep_count + OVERHEAD_SWEEPS
        return OVERHEAD_SECONDS + block_count * sweep_total * self._block_seconds

    def _measure_lengths(self, rng: np.random.Generator, deadline: Deadline) -> Floats:
        """Return the thermodynamic length from 0 to each of the pilot's inverse temperatures."""
        population, stds = _Population(self, 1, rng), []
        for beta in self._betas:
            check_deadline(deadline)
            population.run_sweeps(np.full(2, beta))
            previous_values = population.log_values.copy()
            population.run_sweeps(np.full(2, beta))
            change_std = (population.log_values - previous_values).std()
            stds.append(min(population.log_values.std(), MAX_STD_RATIO * change_std))
        steps = np.diff(self._betas) * np.convolve(stds, [0.5, 0.5], "valid")
        return np.append(0, np.cumsum(steps + GEOMETRIC_FRACTION * (1 + steps.sum()) / len(steps)))

    def draw_run(
        self, seconds: float, sample_count: int, rng: np.random.Generator, deadline: Deadline
    ) -> Run | None:
        """Anneal one population, and average its conditional distributions at beta = 1."""
        length, model = self._lengths[-1], self.compact.model
        target_count = max(MIN_SWEEP_COUNT, int(SWEEPS_PER_SQUARED_LENGTH * length**2))
        block_count = int(
            (seconds / self._predict_run_seconds(1, target_count)) ** POPULATION_EXPONENT
        )
        block_count = min(max(1, block_count), self._max_block_count)
        sweep_total = (seconds - OVERHEAD_SECONDS) / block_count / self._block_seconds
        sweep_count = int((sweep_total - OVERHEAD_SWEEPS) / (1 + FINAL_SWEEP_FRACTION))
        sweep_count = max(MIN_SWEEP_COUNT, sweep_count)
        max_batch_size = 1 + int(DEADLINE_CHECK_SECONDS / block_count / self._block_seconds)
        batch_size = min(max_batch_size, 2 + int(sweep_count / (1 + 2 * length)))
        population = _Population(self, block_count, rng)
        for sweep in range(0, sweep_count, batch_size):
            if deadline.expired():
                return None
            steps = np.arange(sweep, min(sweep + batch_size, sweep_count) + 1)
            if compute_effective_fraction(population.log_weights) < MIN_EFFECTIVE_FRACTION:
                population.resample()
            population.run_sweeps(
                np.interp(steps / sweep_count * length, self._lengths, self._betas)
            )
        seconds = self._predict_run_seconds(block_count, sweep_count)
        if self._has_zeros:
            log_values = compute_log_values(model, population.get_samples())
            population.log_weights += log_values.reshape(-1, BLOCK_SIZE) - population.log_values
            if log_values.max() == -np.inf:
                return Run.from_failure(model, seconds)
        population.resample()
        final_count = int(FINAL_SWEEP_FRACTION * sweep_count)
        snapshot_count = math.ceil(sample_count / population.log_values.size)
        batch_size = min(max_batch_size, max(1, final_count // snapshot_count))
        batch_count = final_count // batch_size
        snapshots: list[Samples] = []
        population.totals[:] = 0
        for batch in range(batch_count):
            if deadline.expired():
                return None
            population.run_sweeps(np.ones(1 + batch_size))
            if batch * snapshot_count // batch_count >= len(snapshots):
                snapshots.append(population.get_samples())
        samples = np.hstack(snapshots)
        samples = samples[:, rng.permutation(samples.shape[1])[:sample_count]]
        marginals = population.totals / (batch_count * batch_size * population.log_values.size)
        lower_bound = float(compute_log_values(model, samples[:, :1])[0])
        return Run(population.log_z, marginals, samples, seconds, lower_bound)


class _Population:
    """Blocks of replicas, which start uniformly distributed. ``log_z`` is as of `resample`."""

    def __init__(
        self, sampler: PopulationAnnealing, block_count: int, rng: np.random.Generator
    ) -> None:
        self._arrays, self._rng = (sampler._couplings, sampler._incidence), rng
        cardinalities = sampler.compact.model.cardinalities
        self._states = np.zeros((block_count, len(cardinalities), BLOCK_SIZE))
        self._scratch = np.empty((3, BLOCK_SIZE * cardinalities.max(initial=1)))
        self._random_state = create_random_state(rng)
        self.log_values = np.full((block_count, BLOCK_SIZE), sampler._initial_log_value)
        self.log_weights = np.zeros((block_count, BLOCK_SIZE))
        self.totals = np.zeros(cardinalities.sum())
        self.log_z = float(np.log(cardinalities).sum())
        self.run_sweeps(np.zeros(2))

    def run_sweeps(self, inverse_temperatures: Floats) -> None:
        run_sweeps(
            *self._arrays,
            inverse_temperatures,
            self._states.reshape(len(self._states), -1),
            self.log_values,
            self.log_weights,
            self.totals,
            self._scratch,
            self._random_state,
        )

    def resample(self) -> None:
        ancestors, log_mean = draw_ancestors(self.log_weights, self._rng)
        self.log_z += log_mean
        blocks, lanes = np.divmod(ancestors, BLOCK_SIZE)
        states = self._states[blocks, :, lanes].reshape(len(self._states), BLOCK_SIZE, -1)
        self._states[:] = states.swapaxes(1, 2)
        self.log_values = self.log_values[blocks, lanes].reshape(-1, BLOCK_SIZE)
        self.log_weights[:] = 0

    def get_samples(self) -> Samples:
        states = self._states.swapaxes(0, 1).astype(np.uint16)
        return states.reshape(len(states), self.log_values.size)


def _soften_zeros(model: FactorModel) -> tuple[FactorModel, float]:
    """Replace zeros and huge penalties by a moderate penalty.

    Also returns the most that the log value can then change with one variable.
    """
    values = np.append(model.log_unary, model.log_tables)
    starts = np.append(model.state_offsets[:-1], len(model.log_unary) + model.table_starts)
    sizes, maxima = np.diff(starts, append=len(values)), np.maximum.reduceat(values, starts)
    is_zero = values - maxima.repeat(sizes) <= -MAX_SOFT_PENALTY
    minima = np.minimum.reduceat(np.where(is_zero, np.inf, values), starts)
    unary_ranges, table_ranges = np.split(maxima - minima, [model.n_variables])
    ranges = unary_ranges + np.bincount(
        model.scope_variables, table_ranges.repeat(model.arities), model.n_variables
    )
    max_range = float(ranges.max(initial=0))
    if not is_zero.any():
        return model, max_range
    penalty = max_range + ZERO_PENALTY_MARGIN
    values = np.where(is_zero, minima.repeat(sizes) - penalty, values)
    log_unary, log_tables = np.split(values, [len(model.log_unary)])
    max_degree = np.bincount(model.scope_variables).max(initial=1)
    softened = dataclasses.replace(model, log_unary=log_unary, log_tables=log_tables)
    return softened, max_range + penalty * math.sqrt(max_degree)
