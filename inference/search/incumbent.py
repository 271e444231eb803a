"""The best assignment and the lowest bound of a search, which its threads share."""

import math
import threading

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.results import is_gap_closed
from semx.inference.search.crossover import recombine_assignments
from semx.inference.search.lns.workspace import Domains
from semx.inference.search.network import SearchNetwork, compute_log_value

# A smaller relative gain is attributed to the order of summation.
MIN_RELATIVE_GAIN = 1e-13
# The time of a merge, in evaluations of the log value.
MERGE_EVALUATION_COUNT = 8


class Incumbent:
    """The shared state of a search on ``network``, in its log values.

    Attributes
    ----------
    states, log_value : int64 array and float
        The best assignment. If it is infeasible, it violates the fewest factors.
    bound : float
        An upper bound on the optimum; ``-inf`` if the model is proved infeasible.
    scores, domains : float64 array and Domains
        Each state's estimated quality, ``-inf`` if it is in no better assignment; their ranking.
    is_summed : bool array
        The variables that marginal MAP sums out.
    merge_seconds : float
        The predicted time of `merge_states`.
    """

    def __init__(self, network: SearchNetwork, states: Ints, bound: float) -> None:
        self.network, self.states, self.bound = network, states, bound
        self.log_value = compute_log_value(network.arrays, states)
        self._penalized_value = compute_log_value(network.penalized_arrays, states)
        self._lock = threading.Lock()
        self.is_summed = np.zeros(len(states), np.bool_)
        self.merge_seconds = MERGE_EVALUATION_COUNT * network.evaluation_seconds
        self.set_scores(network.arrays.log_unary)

    def set_scores(self, scores: Floats) -> None:
        """Replace ``scores`` and ``domains``."""
        self.scores, self.domains = (
            scores,
            Domains.from_scores(self.network.arrays, scores, self.is_summed),
        )

    def merge_states(self, states: Ints) -> bool:
        """Adopt the parts of `states` that are at least as good; return whether that is a gain."""
        network = self.network
        with self._lock:
            previous_value = self._penalized_value
            # Rounding in the crossover can lose a small gain next to a large term.
            mixture = recombine_assignments(network.penalized_arrays, self.states, states)
            for candidate in (mixture, states):
                value = compute_log_value(network.penalized_arrays, candidate)
                if value >= self._penalized_value - (candidate is mixture) * get_min_gain(value):
                    log_value = value
                    if network.has_zeros:
                        log_value = compute_log_value(network.arrays, candidate)
                    self.states, self._penalized_value = candidate.copy(), value
                    self.log_value = log_value
            return self._penalized_value > previous_value + get_min_gain(previous_value)

    def get_gap(self) -> float:
        """Return the excess of the bound over the log value; infinity if that is infeasible."""
        return math.inf if self.log_value == -math.inf else max(0.0, self.bound - self.log_value)

    def is_solved(self) -> bool:
        """Return whether the assignment is proved optimal, or the model infeasible."""
        log_constant = self.network.reduction.log_constant
        return self.bound == -math.inf or is_gap_closed(
            self.log_value + log_constant, self.bound + log_constant
        )


def get_min_gain(log_value: float) -> float:
    """Return the smallest increase of `log_value` that counts as an improvement."""
    return MIN_RELATIVE_GAIN * abs(log_value)
