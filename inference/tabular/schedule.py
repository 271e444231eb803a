"""The choice of how to group the rows and split the targets, by predicted time."""

import math
from dataclasses import dataclass

import numpy as np

from semx.inference.tabular.buffers import States
from semx.inference.tabular.chunks import PLANNING_SECONDS_PER_SLOT, Chunk
from semx.inference.tabular.groups import Patterns, Query
from semx.inference.tabular.program import Mask

# Groups times scope items in one chunk. Min-fill's hash table then stays in cache.
MAX_CHUNK_SLOTS = 2**17
# The Python code that plans one chunk.
PLANNING_SECONDS_PER_CHUNK = 4e-4
# The patterns that estimate a schedule's time. A few rows dominate it, so more are used if cheap.
MIN_SAMPLE_COUNT = 8
MAX_SAMPLE_COUNT = 128
# The time for evaluating one alternative, as a fraction of the best predicted time.
EVALUATION_TIME_FRACTION = 0.01
# The same, for an alternative that is evaluated on `MIN_SAMPLE_COUNT` patterns.
MAX_EVALUATION_TIME_FRACTION = 0.1
# The factor between the successive part counts that are evaluated.
PART_COUNT_GROWTH = 4
# No evaluation is predicted to take longer, even if the best schedule is intractable.
MAX_EVALUATION_SECONDS = 10.0


@dataclass(frozen=True, eq=False)
class Schedule:
    """A grouping of the rows and a split of the targets, with the predicted time of one run.

    ``only_chunk`` is set if evaluating the schedule has planned all of it.
    """

    query: Query
    patterns: Patterns
    parts: Mask
    memory_limit: float
    seconds: float
    planning_seconds: float
    only_chunk: Chunk | None

    @classmethod
    def from_patterns(
        cls,
        query: Query,
        patterns: Patterns,
        parts: Mask,
        memory_limit: float,
        sample_count: int = MIN_SAMPLE_COUNT,
    ) -> Schedule:
        """Predict the times from all patterns, or from those of `sample_count` rows if fewer."""
        row_count = len(patterns.rows)
        is_sampled, sample = len(patterns.is_observed) > sample_count, patterns
        if is_sampled:
            positions = (np.arange(sample_count) + 0.5) * row_count / sample_count
            sample = patterns.select(np.searchsorted(patterns.offsets, positions) - 1)
        chunk = Chunk.from_patterns(query, sample, parts, memory_limit)
        weights = np.ones(len(chunk.seconds))
        if is_sampled:
            weights = row_count / sample_count / (chunk.ranges.stops - chunk.ranges.starts)
        seconds = float(weights @ chunk.seconds), float(weights @ chunk.planning_seconds)
        return cls(query, patterns, parts, memory_limit, *seconds, None if is_sampled else chunk)

    @property
    def chunk_count(self) -> int:
        """The number of chunks that `plan_chunk` provides."""
        return (
            1 if self.only_chunk else math.ceil(len(self.patterns.is_observed) / self._chunk_size)
        )

    def plan_chunk(self, index: int) -> Chunk:
        """Plan the chunk with this `index`."""
        if self.only_chunk:
            return self.only_chunk
        stop = min((index + 1) * self._chunk_size, len(self.patterns.is_observed))
        patterns = self.patterns.select(np.arange(index * self._chunk_size, stop))
        return Chunk.from_patterns(self.query, patterns, self.parts, self.memory_limit)

    @property
    def _chunk_size(self) -> int:
        return max(1, MAX_CHUNK_SLOTS // (len(self.parts) * len(self.query.structure.variables)))


def select_schedule(
    query: Query, states: States, run_count: float, memory_limit: float
) -> Schedule:
    """Return the fastest schedule found for `run_count` runs.

    One plan for all rows fills every SIMD lane, but keeps each variable that any row leaves
    unobserved. A plan for each pattern of missingness has the smallest tables, but often uses one
    lane. A plan for each block of similar rows lies between those.
    """
    all_rows = Patterns.from_all_rows(states)
    search = _Search(
        Schedule.from_patterns(query, all_rows, query.split_targets(1), memory_limit), run_count
    )
    candidates, shared_chunk = [all_rows], search.best.only_chunk
    is_uniform = np.array_equal(all_rows.is_observed, all_rows.is_always_observed)
    if shared_chunk and not is_uniform and search.can_evaluate(min(len(states), MIN_SAMPLE_COUNT)):
        blocks = Patterns.from_blocks(states, shared_chunk.compute_variable_costs())
        candidates = [blocks, Patterns.from_missingness(states), all_rows]
    for patterns in candidates[:-1]:
        search.try_schedule(patterns, 1)
    for patterns in candidates:
        search.try_splits(patterns)
    return search.best


class _Search:
    """The best schedule so far. Its time limits the effort on alternatives."""

    def __init__(self, shared: Schedule, run_count: float) -> None:
        self.best, self._run_count = shared, run_count
        self._query, self._group_seconds = shared.query, shared.planning_seconds

    def can_evaluate(self, group_count: int) -> bool:
        seconds = PLANNING_SECONDS_PER_CHUNK + group_count * self._group_seconds
        max_seconds = MAX_EVALUATION_TIME_FRACTION * self._get_cost(self.best)
        return seconds < min(max_seconds, MAX_EVALUATION_SECONDS)

    def try_schedule(self, patterns: Patterns, part_count: int) -> None:
        if self._is_promising(patterns, part_count):
            schedule = self._evaluate(patterns, self._query.split_targets(part_count))
            self.best = min(self.best, schedule, key=self._get_cost)

    def try_splits(self, patterns: Patterns) -> None:
        """Try more parts, until repeating the ancestors of the evidence in each is too slow."""
        if not self._is_promising(patterns, 2) or len(self._query.sinks) < 2:
            return
        no_targets = np.zeros((1, self._query.model.n_variables), np.bool_)
        core_cost, part_count = self._get_cost(self._evaluate(patterns, no_targets)), 1
        sink_count = len(self._query.sinks)
        while part_count < sink_count and 2 * part_count * core_cost < self._get_cost(self.best):
            part_count = min(PART_COUNT_GROWTH * part_count, sink_count)
            self.try_schedule(patterns, part_count)

    def _is_promising(self, patterns: Patterns, part_count: int) -> bool:
        """Return whether evaluating is cheap, and planning alone is faster than the best."""
        pattern_count, slot_count = len(patterns.is_observed), len(self._query.structure.variables)
        planning_seconds = PLANNING_SECONDS_PER_SLOT * slot_count * part_count * pattern_count
        is_cheap = self.can_evaluate(part_count * min(pattern_count, MIN_SAMPLE_COUNT))
        return is_cheap and planning_seconds < self._get_cost(self.best)

    def _evaluate(self, patterns: Patterns, parts: Mask) -> Schedule:
        group_count = EVALUATION_TIME_FRACTION * self._get_cost(self.best) / self._group_seconds
        sample_count = max(MIN_SAMPLE_COUNT, int(min(group_count, MAX_SAMPLE_COUNT)) // len(parts))
        return Schedule.from_patterns(
            self._query, patterns, parts, self.best.memory_limit, sample_count
        )

    def _get_cost(self, schedule: Schedule) -> float:
        return self._run_count * schedule.seconds + schedule.planning_seconds
