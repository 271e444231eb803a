"""Iteration and time limits of an iterative method, and the schedule of its convergence checks."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from semx.inference.options import Options
from semx.inference.results import Trace
from semx.inference.runtime.threads import Deadline

# The target duration of one kernel call. Ctrl-C and the deadline are checked between calls.
KERNEL_CALL_SECONDS = 0.05
# Log-domain fallbacks can make an iteration this many times slower than predicted.
MAX_SLOWDOWN = 50
# A convergence check costs a few iterations, and few models with cycles converge in fewer.
FIRST_CHECK_INTERVAL = 10


class HasResidual(Protocol):
    """A measurement of the distance from convergence."""

    @property
    def residual(self) -> float: ...


class ConvergenceMonitor:
    """Tracks one run against ``max_iter``, ``tol`` and ``time_limit``, and records its trace.

    The time limit starts at construction.

    Attributes
    ----------
    iterations, max_iter : int
        The number of completed iterations, and its limit.
    tolerance : float
        The threshold of `is_converged`: ``tol``, or the default ``tol`` if that is 0.
    deadline : Deadline
    """

    def __init__(self, options: Options, default_max_iter: int) -> None:
        self.iterations, self.max_iter = 0, options.max_iter or default_max_iter
        self.tolerance = options.tol or Options.tol
        self.deadline = Deadline(options.time_limit)
        self._options = options
        self._is_limit_reached = False
        self._trace_rows: list[tuple[float, float]] = []

    def run_iterations[Measurement: HasResidual](
        self,
        iteration_count: int,
        iteration_seconds: float,
        run_batch: Callable[[int], None],
        measure_convergence: Callable[[], tuple[Measurement, float]],
    ) -> Measurement:
        """Run up to `iteration_count` iterations within the limits, and return a measurement.

        `run_batch` runs the number of iterations passed to it, each predicted to take
        `iteration_seconds`. `measure_convergence` returns a measurement and the trace's objective.
        """
        is_tracing = self._options.trace
        end_iteration = min(self.max_iter, self.iterations + iteration_count)
        while self.iterations < end_iteration and not self._is_limit_reached:
            max_batch_size = self.get_batch_size(iteration_seconds)
            batch_size = 1 if is_tracing else min(max_batch_size, end_iteration - self.iterations)
            run_batch(batch_size)
            self.add_iterations(batch_size)
            if is_tracing:
                measurement, objective = measure_convergence()
                self.record_iteration(measurement.residual, objective)
        return measure_convergence()[0]

    def get_batch_size(self, iteration_seconds: float, seconds: float = KERNEL_CALL_SECONDS) -> int:
        """Return the number of iterations for one kernel call of about `seconds` at most."""
        batch_seconds = min(seconds, self.deadline.remaining() / MAX_SLOWDOWN)
        return 1 + int(batch_seconds / (iteration_seconds + 1e-9))

    def add_iterations(self, iteration_count: int) -> None:
        """Count completed iterations, and check the iteration and time limits."""
        self.iterations += iteration_count
        self._is_limit_reached = self.deadline.expired() or self.iterations >= self.max_iter

    def should_stop(self, residual: float) -> bool:
        """Return whether a limit is reached or `residual` is below ``tol``."""
        return self._is_limit_reached or residual < self._options.tol

    def is_converged(self, residual: float) -> bool:
        """Return whether `residual` is below `tolerance`."""
        return bool(residual < self.tolerance)

    def get_first_check_interval(self, is_forest: bool) -> int:
        """Return the number of iterations to run before the first convergence check."""
        return 1 if is_forest or self._options.warm_start else FIRST_CHECK_INTERVAL

    def predict_remaining_iterations(
        self, previous_residual: float, residual: float, interval: int
    ) -> float:
        """Extrapolate the residual's decay over the last `interval` iterations to `tolerance`."""
        if self.is_converged(residual):
            return 0
        if residual >= previous_residual:
            return math.inf
        log_decay = math.log(previous_residual / residual)
        return interval * math.log(residual / self.tolerance) / log_decay

    def get_next_check_interval(
        self, previous_residual: float, residual: float, interval: int
    ) -> int:
        """Return the number of iterations before the next check, at most the number completed."""
        if self.is_converged(residual):
            return self.max_iter
        remaining_iterations = self.predict_remaining_iterations(
            previous_residual, residual, interval
        )
        return int(min(self.iterations, 2 + remaining_iterations))

    def record_iteration(self, residual: float, objective: float) -> None:
        """Append one row to the trace."""
        self._trace_rows.append((residual, objective))

    def get_trace(self) -> Trace | None:
        """Return the recorded rows, or None unless ``options.trace`` is set."""
        return Trace(*np.array(self._trace_rows).T) if self._options.trace else None
