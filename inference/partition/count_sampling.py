"""Estimates from the counters, if the exact count does not finish."""

import math
import queue

import numpy as np

from semx.inference.budget import Budget
from semx.inference.partition.circuit import SAMPLES_PER_PASS
from semx.inference.partition.conditioning import Conditioner
from semx.inference.partition.count import Count
from semx.inference.partition.counter import Counter
from semx.inference.runtime.threads import Deadline
from semx.inference.sampling.estimation import Estimation, Run
from semx.inference.sampling.selection import select_estimation

# Multiplies the sample budget at most, since the cost of a path changes with it.
MAX_BUDGET_GROWTH = 8
# A run is abandoned after this multiple of its planned time, or of MIN_ABANDONED_SECONDS.
MAX_OVERRUN = 4
MIN_ABANDONED_SECONDS = 0.1
# The fraction of a run's time for drawing samples from its circuit.
SAMPLE_TIME_FRACTION = 0.1
# The Python overhead of a run.
OVERHEAD_SECONDS = 5e-4


def run_count_pilots(
    conditioner: Conditioner, budget: Budget, default_seconds: float
) -> Estimation:
    """Sample with each branching rule in turn, and return the best one's estimation.

    Their errors can differ by orders of magnitude.
    """
    counters, estimations = conditioner.counters, []
    samplers = [CountSampler(conditioner, counter) for counter in counters]
    options = conditioner.options
    for index, sampler in enumerate(samplers):
        deadline = budget.scale_time_limit(1 / (len(counters) - index)).deadline
        estimations.append(Estimation(sampler, options))
        estimations[-1].run_rounds(
            Budget(deadline, budget.scale / len(counters)), default_seconds, 0
        )
    best_index = estimations.index(select_estimation(estimations) or estimations[0])
    # Which counter serves which run must not depend on timing, unless a time limit does.
    if budget.get_time_limit() is not None:
        for counter in (counters[:best_index] + counters[best_index + 1 :])[: options.threads - 1]:
            counter.copy_heuristics(counters[best_index])
            samplers[best_index].add_counter(counter)
    return estimations[best_index]


class CountSampler:
    """A `Sampler` with one counter for each thread. It stops once a count is exact."""

    method = Conditioner.method
    log_z_bounds = (-math.inf, math.inf)
    max_trusted_gap = math.inf

    def __init__(self, conditioner: Conditioner, counter: Counter) -> None:
        self._conditioner, self.compact = conditioner, conditioner.compact
        self.min_run_seconds, self.max_threads = 2 * OVERHEAD_SECONDS, 0
        # Each counter, with its last run's number of paths and the predicted time of one.
        self._idle_counters: queue.SimpleQueue[tuple[Counter, float, float]] = queue.SimpleQueue()
        self.add_counter(counter)

    def add_counter(self, counter: Counter) -> None:
        """Allow one more thread."""
        self._idle_counters.put((counter, 1.0, math.inf))
        self.max_threads += 1

    def draw_run(
        self, seconds: float, sample_count: int, rng: np.random.Generator, deadline: Deadline
    ) -> Run | None:
        """Run one sampled count. Returns None once the count is exact."""
        if self._conditioner.exact_count is not None:
            return None
        counter, path_count, path_seconds = self._idle_counters.get()
        try:
            path_count = max(1.0, min(MAX_BUDGET_GROWTH * path_count, seconds / path_seconds))
            start_seconds = counter.work_seconds
            max_seconds = MAX_OVERRUN * max(seconds, MIN_ABANDONED_SECONDS)
            count = self._conditioner.accept_count(
                counter.estimate_count(path_count, max_seconds, deadline)
            )
            if count is None or count.is_exact:
                return None
            path_seconds = (counter.work_seconds - start_seconds) / path_count
            return self._build_run(count, path_count * path_seconds, sample_count, rng)
        finally:
            self._idle_counters.put((counter, path_count, path_seconds))

    def _build_run(
        self, count: Count, seconds: float, sample_count: int, rng: np.random.Generator
    ) -> Run:
        state_offsets = self.compact.model.state_offsets
        pass_seconds = OVERHEAD_SECONDS + count.circuit.predict_pass_seconds()
        pass_count = 1 + int(SAMPLE_TIME_FRACTION * seconds / pass_seconds)
        self.min_run_seconds = 2 * pass_seconds
        return Run(
            count.log_z,
            count.compute_marginals(state_offsets),
            count.draw_samples(
                state_offsets, min(sample_count, SAMPLES_PER_PASS * pass_count), rng
            ),
            seconds + pass_seconds * (1 + pass_count),
            count.assume_states(np.zeros(0, np.int64)).log_z,
        )
