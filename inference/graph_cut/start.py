"""The assignments from which moves and QPBO-I start, and the settings that both share."""

import contextlib

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.inference.graph_cut.energy import Energy
from semx.inference.message_passing.max_product import SequentialTreeReweighted
from semx.inference.message_passing.memory import count_message_bytes
from semx.inference.options import Options
from semx.inference.results import MapResult
from semx.inference.runtime.threads import Deadline
from semx.inference.warm_start import find_best_states, get_assignment

METHOD = "graph-cut"
# Moves and QPBO-I usually converge within ten rounds.
DEFAULT_MAX_ITER = 100
# More iterations of TRW-S change the result of the moves that follow them very little.
START_ITERATIONS = 8
# The fraction of the remaining time for those iterations.
START_TIME_FRACTION = 0.5


def get_initial_states(model: FactorModel, energy: Energy, options: Options) -> Ints:
    """Return the states of the warm start where they are possible, and else the best unaries."""
    states = find_best_states(model, energy.log_unary)
    if options.warm_start is None:
        return states
    warm_states = get_assignment(model, options.warm_start)
    is_possible = energy.log_unary[model.state_offsets[:-1] + warm_states] > -np.inf
    return np.where(is_possible, warm_states, states)


def run_trws(
    model: FactorModel, iteration_count: int, used_bytes: int, options: Options, deadline: Deadline
) -> MapResult | None:
    """Return a short TRW-S run, or None if there is a warm start, or no time or memory for it."""
    if options.warm_start is not None or deadline.expired():
        return None
    limit = options.memory_limit
    if limit is not None and used_bytes + count_message_bytes(model) > limit:
        return None
    time_limit = START_TIME_FRACTION * deadline.remaining()
    trws_options = Options(iteration_count, time_limit=time_limit, threads=options.threads)
    with contextlib.suppress(IntractableError):  # The log-potentials overflow.
        result = SequentialTreeReweighted().infer_map(model, trws_options)
        return MapResult(result.assignment, result.log_value, result.bound)  # Frees the messages.
    return None
