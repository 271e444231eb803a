"""Branch and bound with restarts, in slices between which the incumbent can improve."""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, expand_ranges, set_read_only
from semx.inference.graph.incidence import Incidence
from semx.inference.results import MAX_GAP_TOLERANCE, RELATIVE_GAP_TOLERANCE
from semx.inference.search.meter import WorkMeter
from semx.inference.search.network import (
    SearchNetwork,
    predict_copy_bytes,
    sample_term_differences,
)
from semx.inference.search.tree import state
from semx.inference.search.tree.allocation import (
    SECONDS_PER_OPERATION,
    allocate_tree,
    predict_tree_bytes,
)
from semx.inference.search.tree.branching import (
    EXHAUSTED,
    FOUND_LEAF,
    NEEDS_RESTART,
    SUSPENDED,
    SearchLimits,
    search_tree,
)
from semx.inference.search.tree.root_bound import sweep_variables

# The conflicts before the first restart, and the growth of that limit at each restart.
INITIAL_CONFLICT_COUNT = 100
CONFLICT_GROWTH = 1.3
# Keeps the limit within int64 when trail overflows cause many early restarts.
MAX_CONFLICT_COUNT = 1e15
# At a restart, the root is tightened for this fraction of the time since the last one.
ROOT_TIME_RATIO = 0.5
# A probe's target lies this fraction of the gap below the bound.
PROBE_GAP_FRACTION = 0.5
# A probe's conflict limit, relative to that of the other runs.
PROBE_CONFLICT_FRACTION = 0.5
# A belief's change is propagated if it exceeds this fraction of the gap or of a typical term.
TOLERANCE_FRACTION = 0.03
# The operations at one node for each belief and message entry: a few updates of every factor.
NODE_OPERATIONS_PER_VALUE = 40
# The root has converged when a sweep lowers its bound by less than this fraction of a typical term.
MIN_ROOT_DECREASE = 1e-5
# The accumulated rounding error of a bound, relative to the magnitude of its terms.
RELATIVE_ROUNDING_ERROR = 2e-13
# An entry that costs this multiple of the gap is replaced with a hard zero, which avoids rounding.
PROHIBITIVE_COST_RATIO = 100


class _Probe(NamedTuple):
    """A run that looks only for assignments above ``target``, and the root that it must restore."""

    target: float
    root_bound: float
    root_values: Floats


class BranchAndBound:
    """Searches for assignments that are better than a given log value, and bounds the optimum.

    Attributes
    ----------
    is_exhausted : bool
        Whether it is proved that no assignment is better than the last `log_value` passed in.
    term_scale : float
        The typical change of one factor between two assignments.
    """

    def __init__(
        self,
        network: SearchNetwork,
        log_value: float,
        memory_limit: float,
        rng: np.random.Generator,
        meter: WorkMeter,
    ) -> None:
        """Start at the root. `log_value` is that of a known assignment, or ``-inf``."""
        arrays, self._meter = network.arrays, meter
        self._log_constant = network.reduction.log_constant
        factor_maxima = np.maximum(*(arrays.strengths * entry for entry in network.entry_range))
        copy_bytes = predict_copy_bytes(arrays.log_tables)
        can_copy = copy_bytes == 0 or 2 * (copy_bytes + predict_tree_bytes(arrays)) <= memory_limit
        self._tree = allocate_tree(arrays, factor_maxima, memory_limit - can_copy * copy_bytes)
        self._tree.states[:] = rng.integers(arrays.cardinalities)
        self._arrays, magnitude = _remove_prohibitive_entries(
            network, self._tree.bounds[0] - log_value if can_copy else math.inf
        )
        self._rounding_error = RELATIVE_ROUNDING_ERROR * (magnitude + factor_maxima.sum())
        self.term_scale = float(np.median(sample_term_differences(network, rng)))
        self._conflict_limit = float(INITIAL_CONFLICT_COUNT)
        self._node_operations = NODE_OPERATIONS_PER_VALUE * len(self._tree.values)
        self.is_exhausted, self._run_seconds = False, 0.0
        self._probe: _Probe | None = None
        self._probed_bound = math.inf
        self._enqueue_all_variables()

    def get_bound(self, log_value: float) -> float:
        """Return an upper bound on the optimum, given the `log_value` of the incumbent."""
        if self.is_exhausted:
            return log_value
        bound = min(
            self._probe.root_bound if self._probe else self._tree.bounds[0], self._probed_bound
        )
        return max(log_value, float(bound) + self._get_rounding_error(bound))

    def get_root_beliefs(self) -> Floats:
        """Return a score for each state; ``-inf`` if no better assignment can have that state."""
        tree = self._tree
        values = tree.root_values if tree.registers[state.DEPTH] else tree.values
        values = self._probe.root_values if self._probe else values
        starts = tree.block_offsets[: len(tree.states)] + state.VARIABLE_HEADER
        return values[expand_ranges(starts, self._arrays.cardinalities)]

    def tighten_root(self, log_value: float, seconds: float) -> None:
        """Restart, and lower the root's bound for `seconds` or until it converges."""
        meter, tree = self._meter, self._tree
        end_seconds, is_converged = meter.seconds + seconds, False
        self._restart_search()
        while not (is_converged or meter.is_exhausted() or meter.seconds >= end_seconds):
            previous_bound, threshold = tree.bounds[0], self._get_threshold(log_value)
            for direction in (1, -1):
                self._sweep_root(threshold, direction)
            is_converged = (
                tree.bounds[0] <= threshold
                or previous_bound - tree.bounds[0] < MIN_ROOT_DECREASE * self.term_scale
            )
        # One update of each factor moves its remaining costs into the beliefs.
        self._enqueue_all_variables()
        while not meter.is_exhausted() and self._run_kernel(log_value, 0, 0) == SUSPENDED:
            pass
        self._run_seconds = 0.0

    def find_next_leaf(self, log_value: float, end_seconds: float) -> Ints | None:
        """Return an assignment that may exceed `log_value`, or None at the meter's `end_seconds`.

        The caller must evaluate it and pass the best log value to later calls.
        """
        meter = self._meter
        while not (self.is_exhausted or meter.is_exhausted() or meter.seconds >= end_seconds):
            conflict_count = self._conflict_limit * (PROBE_CONFLICT_FRACTION if self._probe else 1)
            status = self._run_kernel(log_value, self._node_operations, int(conflict_count))
            if status == FOUND_LEAF:
                return self._tree.states.copy()
            if status == NEEDS_RESTART:
                self._begin_run(log_value)
        return None

    def _begin_run(self, log_value: float) -> None:
        """Restart. Every other run is a probe, whose stronger pruning lowers the bound sooner."""
        if log_value > -math.inf and not self._probe:
            self._restart_search()
            bound, tree = self.get_bound(log_value), self._tree
            target = bound - PROBE_GAP_FRACTION * (bound - log_value)
            self._probe = _Probe(target, float(tree.bounds[0]), tree.values.copy())
            self._enqueue_all_variables()
            return
        self._conflict_limit = min(CONFLICT_GROWTH * self._conflict_limit, MAX_CONFLICT_COUNT)
        if log_value > -math.inf and not self.is_exhausted:
            self.tighten_root(log_value, ROOT_TIME_RATIO * self._run_seconds)
        else:
            self._restart_search()

    def _run_kernel(self, log_value: float, node_operations: int, conflict_count: int) -> int:
        threshold = self._get_threshold(log_value)
        threshold = max(threshold, self._probe.target) if self._probe else threshold
        gap = self._tree.bounds[0] - threshold if self._tree.bounds[0] > threshold else 0.0
        limits = SearchLimits(
            threshold,
            float(TOLERANCE_FRACTION * min(gap, self.term_scale)),
            node_operations,
            conflict_count,
            self._meter.get_call_operations(SECONDS_PER_OPERATION),
        )
        status, operation_count = search_tree(self._arrays, self._tree, limits)
        self._meter.add_seconds(SECONDS_PER_OPERATION * operation_count)
        self._run_seconds += SECONDS_PER_OPERATION * operation_count
        if status == EXHAUSTED and self._probe:
            self._probed_bound = min(self._probed_bound, self._probe.target)
            self.is_exhausted = self._probe.target <= self._get_threshold(log_value)
            return NEEDS_RESTART
        self.is_exhausted = status == EXHAUSTED
        return status

    def _sweep_root(self, threshold: float, direction: int) -> None:
        tree, meter = self._tree, self._meter
        variable = 0 if direction > 0 else len(tree.states) - 1
        while 0 <= variable < len(tree.states) and tree.bounds[0] > threshold:
            if meter.is_exhausted():
                break
            max_operations = meter.get_call_operations(SECONDS_PER_OPERATION)
            variable, operation_count = sweep_variables(
                self._arrays, tree, threshold, variable, direction, max_operations
            )
            meter.add_seconds(SECONDS_PER_OPERATION * operation_count)

    def _get_threshold(self, log_value: float) -> float:
        """Return the highest bound to prune. It includes ties, unless rounding can hide a gain."""
        if log_value == -math.inf:
            return log_value
        magnitude = max(1, abs(log_value + self._log_constant))
        tolerance = min(RELATIVE_GAP_TOLERANCE * magnitude, MAX_GAP_TOLERANCE)
        return log_value + tolerance / 2 - self._get_rounding_error(log_value)

    def _get_rounding_error(self, log_value: float) -> float:
        magnitude = abs(log_value) if log_value > -math.inf else 0.0
        return float(self._rounding_error + RELATIVE_ROUNDING_ERROR * magnitude)

    def _restart_search(self) -> None:
        """Return to the root, which keeps the states that it has removed."""
        tree = self._tree
        if tree.registers[state.DEPTH]:
            tree.values[:], tree.is_queued[:] = tree.root_values, False
            tree.registers[[state.DEPTH, state.TRAIL_SIZE, state.QUEUE_SIZE]] = 0
        if self._probe:
            tree.values[:], tree.bounds[0] = self._probe.root_values, self._probe.root_bound
            tree.is_queued[:], tree.registers[state.QUEUE_SIZE], self._probe = False, 0, None
        tree.registers[[state.CONFLICT_COUNT, state.LAST_CONFLICT]] = 0, -1
        tree.order[:], tree.cursors[0] = np.argsort(-tree.conflict_weights, kind="stable"), 0

    def _enqueue_all_variables(self) -> None:
        tree = self._tree
        tree.registers[state.CLOCK] += 1
        tree.queue[:], tree.is_queued[:] = np.arange(len(tree.queue)), True
        tree.timestamps[: len(tree.queue)] = tree.registers[state.CLOCK]
        tree.registers[[state.QUEUE_HEAD, state.QUEUE_SIZE]] = 0, len(tree.queue)


def _remove_prohibitive_entries(network: SearchNetwork, gap: float) -> tuple[Incidence, float]:
    """Return arrays without the entries that cost far more than `gap`, and their magnitude."""
    arrays, (min_entry, max_entry) = network.arrays, network.entry_range
    min_strength = float(arrays.strengths.min(initial=1))
    max_cost = PROHIBITIVE_COST_RATIO * (1 + abs(gap))
    if min_strength > 0 and min_entry * min_strength < -max_cost:
        min_entry = -max_cost / min_strength
        tables = np.where(arrays.log_tables < min_entry, -np.inf, arrays.log_tables)
        arrays = arrays._replace(log_tables=set_read_only(tables))
    # A state whose unary costs more than `gap` is removed before it enters a sum.
    unary_maxima = np.maximum.reduceat(arrays.log_unary, arrays.state_offsets[:-1])
    min_unary = arrays.log_unary.min(initial=0, where=arrays.log_unary > -np.inf)
    magnitude = np.abs(unary_maxima).sum() + min(-min_unary, max_cost)
    magnitude += (max_entry - min_entry) * np.abs(arrays.strengths).max(initial=0)
    return arrays, float(magnitude)
