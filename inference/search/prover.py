"""The part of a search that lowers the bound: branch and bound, and elimination of what is left."""

import contextlib
import dataclasses
import math

import numpy as np

from semx.factors.arrays import expand_ranges
from semx.factors.errors import ImpossibleEvidenceError
from semx.inference.budget import Budget
from semx.inference.elimination.analysis import ORDERING_SECONDS_PER_NODE
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.exact import find_map_by_elimination
from semx.inference.elimination.problem import EliminationProblem, predict_reduction_seconds
from semx.inference.elimination.reduction import Reduction
from semx.inference.options import Options
from semx.inference.search.incumbent import Incumbent
from semx.inference.search.meter import WorkMeter
from semx.inference.search.tree.allocation import predict_sweep_seconds
from semx.inference.search.tree.solver import BranchAndBound

# The first tightening of the root takes at most this fraction of the time, and this many sweeps.
ROOT_TIME_FRACTION = 0.04
MAX_ROOT_SWEEPS = 200
# A proof is plausible up to a gap of about this many typical terms. Beyond it, the weight falls.
PROVABLE_GAP = 15.0
# The limits of the weight, relative to one local search move.
MIN_WEIGHT = 0.1
MAX_WEIGHT = 2.0
# Elimination is tried again when the number of remaining states has fallen to this fraction.
RETRY_STATE_FRACTION = 0.8
# Elimination may be predicted to take this fraction of the remaining time.
ELIMINATION_TIME_FRACTION = 0.3


class Prover:
    """Updates the bound and the domains of an incumbent, and offers it better assignments."""

    def __init__(
        self,
        incumbent: Incumbent,
        options: Options,
        memory_limit: float,
        meter: WorkMeter,
        is_branching: bool,
    ) -> None:
        """Tighten the root. Unless `is_branching`, branch only to find a feasible assignment."""
        self._incumbent, self._meter, self._is_branching = incumbent, meter, is_branching
        self._options = Options(seed=options.seed, memory_limit=int(memory_limit / 2))
        rng = np.random.default_rng(options.seed)
        self._tree = BranchAndBound(
            incumbent.network, incumbent.log_value, memory_limit / 2, rng, meter
        )
        self._tried_state_count = np.count_nonzero(incumbent.scores > -np.inf)
        sweep_seconds = predict_sweep_seconds(incumbent.network.arrays)
        seconds = min(
            MAX_ROOT_SWEEPS * sweep_seconds, ROOT_TIME_FRACTION * meter.get_remaining_seconds()
        )
        self._tree.tighten_root(incumbent.log_value, seconds)
        self._publish_root(incumbent.log_value)
        incumbent.merge_states(incumbent.network.select_best_states(incumbent.scores))

    def get_weight(self) -> float:
        """Return the share of the time that `run_slice` deserves."""
        if self._incumbent.log_value == -math.inf:
            return MAX_WEIGHT
        gap = self._incumbent.get_gap() / self._tree.term_scale
        weight = min(max(PROVABLE_GAP / (gap + 1e-9), MIN_WEIGHT), MAX_WEIGHT)
        return weight if self._is_branching else MIN_WEIGHT

    def run_slice(self, seconds: float) -> bool:
        """Search for about `seconds`, and return whether the incumbent has improved."""
        incumbent, tree, is_gain = self._incumbent, self._tree, False
        end_seconds, log_value = self._meter.seconds + seconds, incumbent.log_value
        if self._is_branching or log_value == -math.inf:
            while (states := tree.find_next_leaf(log_value, end_seconds)) is not None:
                is_gain |= incumbent.merge_states(states)
                self._meter.add_seconds(incumbent.merge_seconds)
                log_value = incumbent.log_value
        else:
            tree.tighten_root(log_value, seconds)
        self._publish_root(log_value)
        state_count = np.count_nonzero(incumbent.scores > -np.inf)
        if state_count < RETRY_STATE_FRACTION * self._tried_state_count:
            self._tried_state_count = state_count
            is_gain |= self.eliminate_remaining_states()
        return is_gain

    def eliminate_remaining_states(self) -> bool:
        """Solve the model without the pruned states exactly, if that is cheap; return any gain."""
        incumbent, meter, network = self._incumbent, self._meter, self._incumbent.network
        model, free_variables = network.reduction.model, network.reduction.free_variables
        max_seconds = ELIMINATION_TIME_FRACTION * meter.get_remaining_seconds()
        seconds = predict_reduction_seconds(model)
        seconds += 4 * ORDERING_SECONDS_PER_NODE * (model.n_variables + model.n_factors)
        if incumbent.is_solved() or seconds > max_seconds:
            return False
        meter.add_seconds(seconds)
        log_unary = model.log_unary.copy()
        indices = expand_ranges(model.state_offsets[free_variables], network.arrays.cardinalities)
        log_unary[indices[incumbent.scores == -np.inf]] = -np.inf
        budget = Budget(meter.deadline).scale_time_limit(2 * ELIMINATION_TIME_FRACTION)
        is_gain = False
        with contextlib.suppress(TimeLimitError):
            with contextlib.suppress(ImpossibleEvidenceError):  # then no assignment is better
                reduction = Reduction.from_model(dataclasses.replace(model, log_unary=log_unary))
                problem = EliminationProblem.from_reduction(reduction, self._options, budget, 0.1)
                if not problem.get_exact_plan(max_seconds):
                    return False
                assignment = find_map_by_elimination(problem).assignment
                is_gain = incumbent.merge_states(network.restrict_assignment(assignment))
            incumbent.bound = incumbent.log_value
        return is_gain

    def _publish_root(self, log_value: float) -> None:
        """Copy the root's bound and beliefs. It has pruned what cannot exceed `log_value`."""
        incumbent = self._incumbent
        incumbent.bound = min(incumbent.bound, self._tree.get_bound(log_value))
        if not incumbent.is_solved() and not self._tree.is_exhausted:
            incumbent.set_scores(self._tree.get_root_beliefs())
            self._meter.add_seconds(incumbent.merge_seconds)
