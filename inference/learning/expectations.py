"""Log Z and its gradient, the expected features, from an inference backend."""

import warnings
from collections.abc import Sequence
from typing import Any

from semx.factors.arrays import Floats
from semx.inference.backends import Method, configure
from semx.inference.learning.batches import Batch, BatchResult, InferenceJob, plan_batches
from semx.inference.options import Options
from semx.inference.results import ConvergenceWarning
from semx.inference.runtime.threads import get_thread_count, map_on_threads


class ExpectationSolver:
    """Runs batches of inference jobs on threads, and counts the runs that do not converge."""

    def __init__(self, method: Method, n_jobs: int | None, options: dict[str, Any]) -> None:
        self._backend = configure(method, **options)
        self._backend.check_task("infer")
        self._thread_count = get_thread_count(n_jobs)
        # As in `infer`, tol=0 requests a fixed iteration count rather than convergence.
        self._expects_convergence = Options(**self._backend.settings).tol > 0
        self._run_count = 0
        self._unconverged_methods: list[str] = []

    def plan_batches(self, jobs: Sequence[InferenceJob]) -> list[Batch]:
        """Group `jobs`, of which only the weighted sum is required."""
        return plan_batches(jobs, self._backend)

    def solve_batches(
        self, batches: Sequence[Batch], weights: Floats
    ) -> tuple[list[BatchResult], bool]:
        """Return the result of each batch, and whether all runs converged."""
        thread_count = max(1, self._thread_count // len(batches))
        results = map_on_threads(
            lambda batch: batch.solve(self._backend, weights, thread_count),
            batches,
            self._thread_count,
        )
        failures = [result.unconverged_method for result in results if result.unconverged_method]
        failures *= self._expects_convergence
        self._run_count += len(batches)
        self._unconverged_methods += failures
        return results, not failures

    def warn_if_unconverged(self) -> None:
        """Issue one `ConvergenceWarning`, attributed to the caller of the learner."""
        if self._unconverged_methods:
            warnings.warn(
                f"{self._unconverged_methods[0]} did not converge in "
                f"{len(self._unconverged_methods)} of {self._run_count} runs during learning, so "
                "the gradients were inexact; increase max_iter or time_limit, or change method",
                ConvergenceWarning,
                stacklevel=3,
            )
