"""The order of moves on a model with more than two states.

For a metric: expansions from the best unaries until they converge, a fusion with an assignment of
TRW-S, and expansions again. The result is then at least as good as plain alpha-expansion.
Otherwise the moves are truncated and weak, so they start from TRW-S, and swaps and ICM follow.
"""

import dataclasses
import math

import numpy as np

from semx.factors.model import FactorModel
from semx.inference.graph.icm import refine_assignments
from semx.inference.graph.incidence import Incidence
from semx.inference.graph_cut.energy import Energy, make_edge_error
from semx.inference.graph_cut.move_kernels import NO_EDGE
from semx.inference.graph_cut.moves import MoveSearch, count_flow_bytes
from semx.inference.graph_cut.start import (
    DEFAULT_MAX_ITER,
    METHOD,
    START_ITERATIONS,
    get_initial_states,
    run_trws,
)
from semx.inference.message_passing.memory import count_message_bytes
from semx.inference.options import Options
from semx.inference.results import MapResult, Trace, is_gap_closed
from semx.inference.runtime.threads import Deadline

# Without ``memory_limit``, the labels' residual networks take at most this many bytes.
DEFAULT_NETWORK_BYTES = 2**31
# TRW-S rarely improves on expansions that converge in this many rounds. More rounds indicate more
# local optima, and each adds one iteration of TRW-S.
MAX_EASY_ROUNDS = 4
# With at most this many states in all, `START_ITERATIONS` take a few tens of milliseconds.
MAX_SMALL_STATE_COUNT = 2**17
# TRW-S cannot stop before its first iteration, which takes up to this fraction of the moves' time.
TRWS_TIME_RATIO = 0.6
# Where the cuts are slow, this time for each byte of its messages is a better prediction.
TRWS_SECONDS_PER_BYTE = 5e-9


def run_moves(
    model: FactorModel, options: Options, deadline: Deadline, require_submodular: bool
) -> MapResult:
    """Return an assignment that no move improves, and an upper bound."""
    schedule = _MoveSchedule(model, options, deadline, require_submodular)
    if schedule.search.find_truncated_edge() != NO_EDGE:
        schedule.check_truncation()
        schedule.fuse_with_trws(START_ITERATIONS)
        is_converged = schedule.run_rounds()
    elif is_converged := schedule.run_rounds():
        iteration_count = schedule.choose_trws_iterations()
        if iteration_count and schedule.fuse_with_trws(iteration_count):
            is_converged = schedule.run_rounds()
    return schedule.build_result(is_converged)


class _MoveSchedule:
    """Runs the moves of `search` within the limits, and records the gain of each round."""

    def __init__(
        self, model: FactorModel, options: Options, deadline: Deadline, require_submodular: bool
    ) -> None:
        self._model, self._options, self._deadline = model, options, deadline
        self._require_submodular, self._start_seconds = require_submodular, deadline.remaining()
        energy, network_bytes = Energy.from_model(model, merge_factors=True), DEFAULT_NETWORK_BYTES
        if options.memory_limit is not None:
            network_bytes = int(options.memory_limit) - count_flow_bytes(model)
            if network_bytes >= (trws_bytes := count_message_bytes(model)):
                network_bytes -= trws_bytes
        states = get_initial_states(model, energy, options)
        self.search = MoveSearch(energy, states, network_bytes, deadline)
        initial_value = -math.inf if options.warm_start is None else model.log_value(states)
        self._start = MapResult(states, initial_value, energy.sum_maxima())
        self.gains: list[float] = []
        self._log_values: list[float] = []

    def check_truncation(self) -> None:
        """Raise `InvalidOptionError` if a move was truncated despite ``require_submodular``."""
        if self._require_submodular and self.search.truncated_edge != NO_EDGE:
            raise make_edge_error(self._model, self.search.truncated_edge, "is not a metric")

    def run_rounds(self) -> bool:
        """Run rounds of all expansions, and return whether they converged within the limits."""
        search, options = self.search, self._options
        while len(self.gains) < (options.max_iter or DEFAULT_MAX_ITER):
            gain, is_complete = search.run_expansions()
            self.check_truncation()
            if search.truncated_edge != NO_EDGE and is_complete and gain <= options.tol:
                gain, is_complete = search.run_swaps()
            self.gains.append(gain)
            if options.trace:
                self._log_values.append(self._model.log_value(search.states))
            if gain <= options.tol or not is_complete:
                return is_complete
        return False

    def choose_trws_iterations(self) -> int:
        """Return the iterations of TRW-S that are worth their time after the rounds so far."""
        seconds = self._deadline.remaining()
        if seconds < math.inf and seconds <= min(
            TRWS_TIME_RATIO * (self._start_seconds - seconds),
            TRWS_SECONDS_PER_BYTE * count_message_bytes(self._model),
        ):
            return 0
        if len(self._model.log_unary) <= MAX_SMALL_STATE_COUNT:
            return START_ITERATIONS
        extra_rounds = len(self.gains) - MAX_EASY_ROUNDS
        return min(START_ITERATIONS, 1 + extra_rounds) if extra_rounds > 0 else 0

    def fuse_with_trws(self, iteration_count: int) -> bool:
        """Fuse the states with those of TRW-S, and return whether any of them changed."""
        model, search = self._model, self.search
        arguments = iteration_count, count_flow_bytes(model), self._options, self._deadline
        if (result := run_trws(model, *arguments)) is None:
            return False
        states, other_states = search.states.astype(np.int64), result.assignment
        if result.log_value > model.log_value(states):  # A fusion never worsens its first operand.
            search.set_states(result.assignment)
            other_states = states
        search.fuse(other_states)
        self._start = dataclasses.replace(result, bound=min(result.bound, self._start.bound))
        return not np.array_equal(search.states, states)

    def build_result(self, is_converged: bool) -> MapResult:
        """Return the current states, after ICM if a move was truncated."""
        model, search, start = self._model, self.search, self._start
        states = search.states.astype(np.int64)
        if search.truncated_edge != NO_EDGE and not self._deadline.expired():
            refine_assignments(Incidence.from_model(model), states[None], -search.max_cost)
        log_value = model.log_value(states)
        if log_value < start.log_value:  # Huge penalties can absorb the gains of moves.
            states, log_value = start.assignment, start.log_value
        log_values = np.array([*self._log_values[:-1], log_value])
        trace = Trace(np.array(self.gains), log_values) if self._options.trace else None
        is_converged = is_converged or is_gap_closed(log_value, start.bound)
        bound = max(log_value, start.bound)
        return MapResult(states, log_value, bound, is_converged, len(self.gains), METHOD, trace)
