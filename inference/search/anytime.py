"""The anytime search: divides the time among local search moves and branch and bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Ints
from semx.inference.budget import Budget
from semx.inference.options import Options
from semx.inference.results import Trace
from semx.inference.runtime.threads import Deadline, map_on_threads
from semx.inference.search.incumbent import Incumbent
from semx.inference.search.local_search import LocalSearch
from semx.inference.search.meter import WorkMeter
from semx.inference.search.prover import Prover

# Without a time limit, the search takes at most this predicted time for each variable and slot.
DEFAULT_SECONDS_PER_SLOT = 2e-4
# The limits of that time. The upper one also applies to a proof, and to the feasibility search.
MIN_DEFAULT_SECONDS = 1.0
MAX_DEFAULT_SECONDS = 3.0
# Without a time limit, a search stops after this fraction of its time if it has stalled.
MIN_TIME_FRACTION = 0.25
# A search has stalled if its last gain came within this fraction of the time that it has run.
STALL_TIME_FRACTION = 0.5
# It must also have run this many rounds since, one for each strategy.
MIN_STALL_ROUND_COUNT = 5
# A round lasts at least this long, so that Python's share is small.
MIN_ROUND_SECONDS = 0.005
# Rounds last a random fraction of the elapsed time, up to this, so that slower cooling is tried.
MAX_ROUND_FRACTION = 0.06
# The time that is reserved for the last merge and for building the result, in merges.
FINAL_MERGE_COUNT = 1.5
# A strategy that has just gained receives this much more time than one that has not.
SUCCESS_WEIGHT = 3.0
# Recombination needs new local optima, so it gets less time than the moves that find them.
RECOMBINATION_WEIGHT = 0.4
# Multiplies the success score of a strategy after each of its rounds without a gain.
SUCCESS_DECAY = 0.7


@dataclass(eq=False)
class _Strategy:
    """``run`` takes a duration and returns whether it improved the incumbent."""

    run: Callable[[float], bool]
    get_weight: Callable[[], float]
    weighted_seconds: float = 0.0
    success_score: float = 0.0


class AnytimeSearch:
    """Improves an incumbent until it is solved or the budget is spent.

    Without a time limit it runs on one thread, and counts predicted time, so it is reproducible.

    Attributes
    ----------
    round_count : int
        The number of moves and slices of branch and bound, on all threads.
    """

    def __init__(self, incumbent: Incumbent, options: Options, budget: Budget) -> None:
        self._incumbent, self._options = incumbent, options
        self._has_time_limit = budget.get_time_limit() is not None
        slot_count = len(incumbent.states) + len(incumbent.network.arrays.scope_variables)
        seconds = max(DEFAULT_SECONDS_PER_SLOT * slot_count, MIN_DEFAULT_SECONDS)
        self._local_search_seconds = budget.scale * min(seconds, MAX_DEFAULT_SECONDS)
        max_seconds = math.inf if self._has_time_limit else budget.scale * MAX_DEFAULT_SECONDS
        thread_count = options.threads if self._has_time_limit else 1
        deadline = budget.deadline
        if self._has_time_limit:  # the last round's merge follows the deadline
            deadline = Deadline(deadline.remaining() - FINAL_MERGE_COUNT * incumbent.merge_seconds)
        self.meters = [WorkMeter(deadline, max_seconds) for _ in range(thread_count)]
        self._start_seconds = self._gain_seconds = 0.0
        self._can_stop_early, self.round_count, self._gain_round_count = False, 0, 0
        self._trace_rows: list[tuple[float, float]] = []

    def run(self, prover: Prover | None, memory_limit: float | None) -> None:
        """Search. `prover` must use ``meters[0]``; a `memory_limit` of None disables the moves."""
        self._can_stop_early = not self._has_time_limit and memory_limit is not None
        self._start_seconds = self.meters[0].seconds
        thread_count = 1 if memory_limit is None else len(self.meters)

        def run_thread(index: int) -> None:
            strategies = []
            if prover and index == 0:
                strategies.append(_Strategy(prover.run_slice, prover.get_weight))
            if memory_limit is not None:
                strategies += self._create_moves(index, memory_limit / thread_count)
            self._run_rounds(strategies, self.meters[index])

        if not self._should_stop(self.meters[0]):
            map_on_threads(run_thread, range(thread_count), thread_count)

    def has_stalled(self) -> bool:
        """Return whether the latter part of the search has brought no gain."""
        return (
            self.round_count - self._gain_round_count >= MIN_STALL_ROUND_COUNT
            and self._gain_seconds < STALL_TIME_FRACTION * self.meters[0].seconds
        )

    def get_trace(self) -> Trace | None:
        """Return the gap and the log value after each round, if ``options.trace`` is set."""
        rows = np.reshape(self._trace_rows, (-1, 2))
        return Trace(*rows.T) if self._options.trace else None

    def _create_moves(self, index: int, memory_limit: float) -> list[_Strategy]:
        incumbent, meter = self._incumbent, self.meters[index]
        rng = np.random.default_rng([self._options.seed, index])
        search = LocalSearch(incumbent, memory_limit, rng, meter)

        def create_strategy(move: Callable[[float], Ints], weight: float = 1.0) -> _Strategy:
            def run_move(seconds: float) -> bool:
                seconds = max(seconds * rng.random(), incumbent.merge_seconds, MIN_ROUND_SECONDS)
                states = move(min(seconds, meter.get_remaining_seconds() / 3 + 1e-9))
                meter.add_seconds(incumbent.merge_seconds)
                return incumbent.merge_states(states)

            return _Strategy(run_move, lambda: weight)

        return [
            create_strategy(search.optimize_neighborhoods),
            create_strategy(search.anneal_variables),
            create_strategy(search.anneal_neighborhoods),
            create_strategy(search.recombine_population, RECOMBINATION_WEIGHT),
        ]

    def _run_rounds(self, strategies: list[_Strategy], meter: WorkMeter) -> None:
        """Run the strategy that is furthest behind its share of the time (stride scheduling)."""
        incumbent = self._incumbent
        while not self._should_stop(meter):
            strategy = min(strategies, key=lambda candidate: candidate.weighted_seconds)
            start_seconds = meter.seconds
            is_gain = strategy.run(max(MIN_ROUND_SECONDS, MAX_ROUND_FRACTION * start_seconds))
            strategy.success_score = 1.0 if is_gain else SUCCESS_DECAY * strategy.success_score
            weight = strategy.get_weight() + SUCCESS_WEIGHT * strategy.success_score
            strategy.weighted_seconds += (meter.seconds - start_seconds + 1e-6) / weight
            self.round_count += 1
            if is_gain:
                self._gain_seconds = self.meters[0].seconds
                self._gain_round_count = self.round_count
            if self._options.trace:
                log_value = incumbent.log_value + incumbent.network.reduction.log_constant
                self._trace_rows.append((incumbent.get_gap(), log_value))
        for other_meter in self.meters:
            other_meter.max_seconds = 0

    def _should_stop(self, meter: WorkMeter) -> bool:
        if self._can_stop_early and self._incumbent.log_value > -math.inf:
            meter.max_seconds = self._start_seconds + self._local_search_seconds
            min_seconds = self._start_seconds + MIN_TIME_FRACTION * self._local_search_seconds
            if meter.seconds > min_seconds and self.has_stalled():
                return True
        max_round_count = self._options.max_iter or math.inf
        return (
            self._incumbent.is_solved()
            or meter.is_exhausted()
            or self.round_count >= max_round_count
        )
