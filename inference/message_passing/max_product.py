"""MAP inference by max-product belief propagation and by TRW-S."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints, set_read_only
from semx.factors.model import FactorModel
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.graph.adjacency import Indices
from semx.inference.graph.icm import MAX_ICM_SWEEPS
from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.message_passing.dynamic_range import solve_with_range_control
from semx.inference.message_passing.edge_weights.spanning_forests import (
    EdgeWeights,
    get_unit_weights,
)
from semx.inference.message_passing.max_engines import (
    AnyMaxEngine,
    Batch,
    MaxEngine,
    create_max_engine,
)
from semx.inference.message_passing.repair import search_feasible_assignment
from semx.inference.options import Options
from semx.inference.results import MapResult, is_gap_closed
from semx.inference.runtime.threads import Deadline
from semx.inference.warm_start import find_best_states, get_assignment

DEFAULT_MAX_ITER = 1000
# On a graph with cycles, undamped max-product oscillates much more often than sum-product.
LOOPY_DAMPING = 0.5
# The TRW-S bound can plateau and then decrease again, so its decrease is measured over a window.
CONVERGENCE_WINDOW = 10
# Max-product messages yield a loose bound, so this many TRW-S iterations compute one.
BOUND_ITERATIONS = 10
# The bound takes at most this fraction of ``max_iter``, so that it does not dominate a short run.
MAX_BOUND_FRACTION = 1 / 3
# The rest of a time limit is reserved for the bound and for refining the assignment.
ITERATION_TIME_FRACTION = 0.85
# The bound of max-product needs up to this multiple of the time of set-up and one iteration.
BOUND_TIME_RATIO = 2.5
# A batch of iterations that takes this long hides the overhead of Python.
BATCH_SECONDS = 2e-3


@dataclass(frozen=True)
class MaxProduct:
    """Max-product belief propagation: exact on forests. A short TRW-S run computes the bound.

    ::

        belief_i(a) = theta_i(a) + sum_j m_ji(a)
        m_ij(b) = max_a [theta_ij(a, b) + belief_i(a) - m_ji(a)]
    """

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Return the best decoded assignment, and an upper bound on the optimum."""
        return solve_with_range_control(self._solve_pairwise, model, options, DEFAULT_MAX_ITER)

    def _solve_pairwise(
        self, pairwise: PairwiseModel, options: Options, monitor: ConvergenceMonitor
    ) -> MapResult:
        search = _MapSearch(pairwise, options, monitor)
        weights = get_unit_weights(pairwise.structure)
        engine = create_max_engine(pairwise, weights, options, monitor.deadline)
        default_damping = 0 if engine.graph.is_forest else LOOPY_DAMPING
        damping = float(default_damping if options.damping is None else options.damping)
        residual = math.inf
        while not monitor.should_stop(residual):
            previous_value, batch = search.log_value, search.run_batch(engine, damping)
            residual = float(batch.residuals[-1])
            if options.trace:
                best_values = np.maximum.accumulate(batch.log_values.clip(previous_value))
                for row in zip(batch.residuals, best_values, strict=True):
                    monitor.record_iteration(*row)
        max_bound_iterations = math.ceil(MAX_BOUND_FRACTION * monitor.max_iter)
        search.compute_bound(
            engine.restart(_get_chain_weights(pairwise)),
            min(BOUND_ITERATIONS, max_bound_iterations, monitor.iterations),
        )
        return search.build_result("max-product", engine, residual)


@dataclass(frozen=True)
class SequentialTreeReweighted:
    """TRW-S (Kolmogorov 2006). Its bound never increases, and certifies an assignment it equals.

    Node ``i`` lies on ``n_i`` monotonic chains, the larger of its numbers of earlier and later
    neighbors::

        belief_i(a) = (theta_i(a) + sum_j m_ji(a)) / n_i
        m_ij(b) = max_a [theta_ij(a, b) + belief_i(a) - m_ji(a)]
    """

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Return the best decoded assignment, and an upper bound on the optimum."""
        return solve_with_range_control(self._solve_pairwise, model, options, DEFAULT_MAX_ITER)

    def _solve_pairwise(
        self, pairwise: PairwiseModel, options: Options, monitor: ConvergenceMonitor
    ) -> MapResult:
        search = _MapSearch(pairwise, options, monitor)
        weights = _get_chain_weights(pairwise)
        engine = create_max_engine(pairwise, weights, options, monitor.deadline)
        residual = math.inf
        while not monitor.should_stop(residual):
            batch_size = len(search.run_batch(engine, None).bounds)
            first_iteration = monitor.iterations - (batch_size - 1 if options.trace else 0)
            for iteration in range(first_iteration, monitor.iterations + 1):
                bound = search.bounds[iteration]
                decrease = search.bounds[max(0, iteration - CONVERGENCE_WINDOW)] - bound
                is_optimal = is_gap_closed(search.log_value, bound)
                residual = 0.0 if is_optimal else decrease / max(1, abs(bound))
                monitor.record_iteration(residual, bound)
        return search.build_result("trws", engine, residual)


def _get_chain_weights(pairwise: PairwiseModel) -> EdgeWeights:
    """Return unit edge weights, with each node weighted by its number of monotonic chains."""
    structure = pairwise.structure
    graph, weights = structure.graph, get_unit_weights(structure)
    if graph.is_forest:  # A forest needs no decomposition into chains.
        return weights
    if "chains" not in structure.cache:
        offsets, splits = graph.slot_offsets, graph.split_slots
        chain_counts = np.maximum(splits - offsets[:-1], offsets[1:] - splits)
        node_weights = set_read_only(np.maximum(1.0, chain_counts[graph.ranks]))
        structure.cache["chains"] = dataclasses.replace(weights, nodes=node_weights)
    return structure.cache["chains"]


class _MapSearch:
    """Tracks the best assignment with its `log_value`, and the lowest bound after each iteration.

    The deadline of `monitor` is moved before that of the whole run.
    """

    def __init__(
        self, pairwise: PairwiseModel, options: Options, monitor: ConvergenceMonitor
    ) -> None:
        self._pairwise, self._options = pairwise, options
        self._monitor, self._deadline = monitor, monitor.deadline
        self._total_seconds = self._deadline.remaining()
        if self._total_seconds < math.inf:
            monitor.deadline = Deadline(ITERATION_TIME_FRACTION * self._total_seconds)
        self._best_states = np.zeros(len(pairwise.cardinalities), np.int32)
        self._last_states, self._last_value = self._best_states, -math.inf
        self._is_best_refined, self._is_last_refined, self._decode_count = True, True, 0
        self.log_value, self.bounds = -math.inf, [math.inf]

    def run_batch(self, engine: AnyMaxEngine, damping: float | None) -> Batch:
        """Run the next iterations of max-product, or of TRW-S if `damping` is None."""
        monitor = self._monitor
        remaining_count = monitor.max_iter - monitor.iterations
        count = min(
            monitor.get_batch_size(engine.iteration_seconds, BATCH_SECONDS), remaining_count
        )
        if self._options.tol:  # Convergence is checked only after a batch.
            count = min(count, max(1, monitor.iterations // 2))
        batch = engine.run_batch(count, damping, monitor.iterations == 0)
        if damping is not None and monitor.iterations == 0 and self._total_seconds < math.inf:
            self._reserve_bound_time()
        monitor.add_iterations(count)
        self._add_batch(engine, batch, damping is None, monitor.should_stop(math.inf))
        return batch

    def compute_bound(self, engine: AnyMaxEngine, iteration_count: int) -> None:
        """Run up to `iteration_count` iterations of TRW-S, until the gap closes."""
        max_count = self._monitor.get_batch_size(engine.iteration_seconds, BATCH_SECONDS)
        for start in range(0, iteration_count, max_count):
            batch = engine.run_batch(min(max_count, iteration_count - start), None, start == 0)
            self._add_batch(engine, batch, is_trws=True, is_last=False)
            if is_gap_closed(self.log_value, self.bounds[-1]) or self._deadline.expired():
                break

    def build_result(self, method: str, engine: AnyMaxEngine, residual: float) -> MapResult:
        """Refine the best assignment, and search for another one if it is infeasible."""
        monitor, model, bound = self._monitor, self._pairwise.model, self.bounds[-1]
        if not is_gap_closed(self.log_value, bound):
            if not self._is_best_refined:
                self._refine_states(engine, self._best_states, self.log_value)
            if not self._is_last_refined:
                self._refine_states(engine, self._last_states, self._last_value)
        assignment = self._get_best_assignment()
        log_value = model.log_value(assignment)
        if log_value == -math.inf and isinstance(engine, MaxEngine):
            states = search_feasible_assignment(engine, monitor.max_iter, self._deadline)
            if states is None:
                assignment = find_best_states(model, engine.get_state().get_log_beliefs())
            else:
                self._refine_states(engine, states, -math.inf)
                assignment = self._get_best_assignment()
            log_value = model.log_value(assignment)
        if (warm_start := self._options.warm_start) is not None:
            initial_assignment = get_assignment(model, warm_start)
            if (initial_value := model.log_value(initial_assignment)) > log_value:
                assignment, log_value = initial_assignment, initial_value
        return MapResult(
            assignment,
            log_value,
            max(log_value, bound),  # Rounding can put a tight bound slightly below the value.
            monitor.is_converged(residual) or is_gap_closed(log_value, bound),
            monitor.iterations,
            method,
            monitor.get_trace(),
            engine.get_state(),
        )

    def _reserve_bound_time(self) -> None:
        """End the iterations early enough for the first one of TRW-S, given the time so far."""
        seconds = self._deadline.remaining()
        seconds -= BOUND_TIME_RATIO * (self._total_seconds - seconds)
        self._monitor.deadline = Deadline(min(seconds, self._monitor.deadline.remaining()))

    def _add_batch(self, engine: AnyMaxEngine, batch: Batch, is_trws: bool, is_last: bool) -> None:
        """Keep the best assignment, after ICM on those numbered 1, 2, 4, 8, and so on."""
        if is_trws:
            self.bounds += itertools.accumulate(
                batch.bounds.tolist(), min, initial=self.bounds.pop()
            )
        first_number, count = self._decode_count + 1, len(batch.assignments)
        self._decode_count += count
        exponents = range((first_number - 1).bit_length(), self._decode_count.bit_length())
        rows = [2**exponent - first_number for exponent in exponents]
        if is_last and count - 1 not in rows:
            rows.append(count - 1)
        if rows and not engine.graph.is_forest:
            self._refine_rows(engine, batch.assignments, rows, batch.log_values)
        else:
            rows = []
        best_row = int(batch.log_values.argmax())
        self._update_best(batch.assignments[best_row], batch.log_values[best_row], best_row in rows)
        self._last_states, self._last_value = batch.assignments[-1], batch.log_values[-1]
        self._is_last_refined = count - 1 in rows

    def _refine_states(self, engine: AnyMaxEngine, states: Indices, log_value: float) -> None:
        assignments, log_values = states[None].copy(), np.array([log_value])
        self._refine_rows(engine, assignments, [0], log_values)
        self._update_best(assignments[0], log_values[0], is_refined=True)

    def _refine_rows(
        self,
        engine: AnyMaxEngine,
        assignments: Indices,
        rows: list[int],
        log_values: Floats,
    ) -> None:
        max_sweeps = 1 if self._deadline.expired() else MAX_ICM_SWEEPS
        engine.refine_rows(assignments, np.array(rows), log_values, max_sweeps)

    def _update_best(self, states: Indices, log_value: float, is_refined: bool) -> None:
        if log_value > self.log_value:
            self._best_states, self.log_value = states, float(log_value)
            self._is_best_refined = is_refined

    def _get_best_assignment(self) -> Ints:
        graph = self._pairwise.structure.graph
        assignment = np.empty(graph.n_nodes, np.int64)
        assignment[graph.order] = self._best_states
        return assignment[: self._pairwise.model.n_variables]
