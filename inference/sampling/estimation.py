"""Pooling of independent, unbiased estimates of Z, in rounds of growing effort."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.errors import NoFeasibleAssignmentError
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.options import Options
from semx.inference.results import Beliefs, LogZKind, Marginals, Trace
from semx.inference.runtime.threads import Deadline, map_on_threads
from semx.inference.sampling.compact import CompactModel, Samples, get_sampling_memory_limit
from semx.inference.sampling.frequencies import SampleFrequencies

# The predicted time of a sampling method when there is no time limit.
DEFAULT_SECONDS = 2.0
# Runs in a round. Their variance gives the standard errors.
RUN_COUNT = 8
# Above MAX_STABLE_ERROR, longer runs reduce the error faster than more runs do.
UNSTABLE_RUN_COUNT = 3
MAX_STABLE_ERROR = 0.3
# The predicted time of the first round's runs, unless the sampler needs more.
FIRST_RUN_SECONDS = 0.002
# Multiplies the effort from one round to the next.
EFFORT_GROWTH = 4
# Runs with less than this fraction of the longest one's effort are left out.
MIN_EFFORT_FRACTION = 1 / 3
# A run is planned to end within this fraction of the remaining time, since a late one is lost.
RUN_TIME_FRACTION = 0.9
# Fewer runs, or greater standard errors, do not show that the weights' variance is finite.
MIN_CONVERGED_RUN_COUNT = 5
MAX_CONVERGED_LOG_Z_ERROR = 0.1
MAX_CONVERGED_MARGINAL_ERROR = 0.04
# Without a time limit, sampling stops at this standard error of log Z and of every marginal.
DEFAULT_TARGET_ERROR = 0.005
# The samples that a run keeps for factor beliefs: a standard error of about 0.005 in a round.
MAX_KEPT_SAMPLES = 2048
# Limits them to 1 MB for each run.
MAX_KEPT_STATES = 2**19
# The memory limit's bytes for each of those states. Dozens of runs are kept and copied.
LIMIT_BYTES_PER_KEPT_STATE = 1000


@dataclass(frozen=True, eq=False)
class Run:
    """One estimate on a compact model, whose Z and unnormalized marginals are unbiased.

    ``seconds`` is the predicted time spent, and ``lower_bound`` is proved. ``samples`` have equal
    weights, and are in random order. If ``log_z`` is ``-inf``, there are none.
    """

    log_z: float
    marginals: Floats
    samples: Samples
    seconds: float
    lower_bound: float

    @classmethod
    def from_failure(cls, model: FactorModel, seconds: float) -> Run:
        """Return the run that found no assignment of positive probability."""
        samples = np.zeros((model.n_variables, 0), np.uint16)
        return cls(-math.inf, np.zeros(len(model.log_unary)), samples, seconds, -math.inf)


class Sampler(Protocol):
    """A source of runs, whose `draw_run` may be called from ``max_threads`` threads at once.

    ``log_z_bounds`` are proved. An estimate more than ``max_trusted_gap`` below the upper one does
    not count as converged.
    """

    compact: CompactModel
    method: str
    min_run_seconds: float
    max_threads: int
    log_z_bounds: tuple[float, float]
    max_trusted_gap: float

    def draw_run(
        self, seconds: float, sample_count: int, rng: np.random.Generator, deadline: Deadline
    ) -> Run | None:
        """Spend up to `seconds` of predicted time. None means that sampling should stop."""


def merge_runs(runs: Sequence[Run], max_sample_count: int) -> Run:
    """Average `runs` in proportion to their effort."""
    seconds = np.array([run.seconds for run in runs])
    log_terms = np.array([run.log_z for run in runs]) + np.log(seconds / seconds.sum())
    log_z, lower_bound = np.logaddexp.reduce(log_terms), max(run.lower_bound for run in runs)
    if log_z == -np.inf:
        return Run(-math.inf, runs[0].marginals, runs[0].samples, seconds.sum(), lower_bound)
    weights = np.exp(log_terms - log_terms.max())
    weights /= weights.sum()
    counts = np.array([run.samples.shape[1] for run in runs])
    sample_count = min(max_sample_count, 1 / (weights / np.maximum(counts, 1)).max())
    counts = np.diff(np.ceil(sample_count * weights.cumsum() - 0.5).astype(int), prepend=0)
    samples = np.hstack([run.samples[:, :count] for run, count in zip(runs, counts, strict=True)])
    samples = samples[:, np.random.default_rng(len(runs)).permutation(samples.shape[1])]
    marginals = weights @ np.array([run.marginals for run in runs])
    return Run(float(log_z), marginals, samples, float(seconds.sum()), lower_bound)


@dataclass(frozen=True, eq=False)
class Estimate:
    """The mean of ``run_count`` runs, with the standard errors of its log Z and marginals."""

    mean: Run
    run_count: int
    log_z_error: float
    marginal_errors: Floats
    median_log_z: float

    @classmethod
    def from_runs(cls, runs: Sequence[Run], max_sample_count: int) -> Estimate:
        """Pool `runs`, whose variances are taken to be inversely proportional to their effort."""
        mean = merge_runs(runs, max_sample_count)
        log_zs = np.array([run.log_z for run in runs])
        is_feasible, median = log_zs > -np.inf, float(np.sort(log_zs)[len(runs) // 2])
        if np.count_nonzero(is_feasible) < 2:
            return cls(mean, len(runs), math.inf, np.full(len(mean.marginals), 0.5), median)
        weights = np.array([run.seconds for run in runs]) / mean.seconds / (len(runs) - 1)
        ratios = np.exp(log_zs - mean.log_z)
        # The ratios saturate when one run dominates, and the logarithms do not.
        deviations = log_zs[is_feasible] - np.average(log_zs[is_feasible], 0, weights[is_feasible])
        variance = max(weights @ (ratios - 1) ** 2, weights[is_feasible] @ deviations**2)
        # The mean of log-normal estimates falls short unless there are about exp(variance / 2).
        bias = max(0.0, variance * len(runs) / 2 - math.log(len(runs)))
        squares = (np.array([run.marginals for run in runs]) - mean.marginals) ** 2
        variances = (weights * is_feasible * np.maximum(ratios, 1) ** 2) @ squares
        return cls(mean, len(runs), math.sqrt(variance + bias**2), np.sqrt(variances), median)

    @property
    def max_error(self) -> float:
        """The greatest standard error, of log Z or of a probability."""
        return float(self.marginal_errors.max(initial=self.log_z_error))

    @property
    def has_stable_marginals(self) -> bool:
        """Whether enough runs agree on every probability."""
        has_small_errors = self.marginal_errors.max(initial=0) <= MAX_CONVERGED_MARGINAL_ERROR
        return bool(has_small_errors and self.run_count >= MIN_CONVERGED_RUN_COUNT)


class Estimation:
    """Draws runs from `sampler`. ``estimate`` is None until one has found a feasible assignment.

    An iteration is one round. `sample_count` is the number of samples that each run should keep.
    """

    def __init__(self, sampler: Sampler, options: Options, sample_count: int | None = None) -> None:
        self.sampler, self._options = sampler, options
        self.estimate: Estimate | None = None
        state_count = min(
            MAX_KEPT_STATES, int(get_sampling_memory_limit(options) / LIMIT_BYTES_PER_KEPT_STATE)
        )
        self._sample_count = sample_count or min(
            MAX_KEPT_SAMPLES, 1 + state_count // (1 + sampler.compact.model.n_variables)
        )
        self._runs: list[Run] = []
        self._trace_rows: list[tuple[float, float]] = []
        self._lower_bound = sampler.log_z_bounds[0]
        # The ratio of the measured to the predicted time. It is used only under a time limit.
        self._slowdown = 1.0

    @property
    def round_count(self) -> int:
        """The number of completed rounds."""
        return len(self._trace_rows)

    @property
    def log_z_error(self) -> float:
        """The standard error of log Z, which is infinite without an estimate."""
        return self.estimate.log_z_error if self.estimate else math.inf

    @property
    def is_converged(self) -> bool:
        """Whether the runs agree on the marginals and on a log Z that the bound makes plausible."""
        if (estimate := self.estimate) is None or not estimate.has_stable_marginals:
            return False
        gap = self.sampler.log_z_bounds[1] - estimate.mean.log_z
        return (
            estimate.log_z_error <= MAX_CONVERGED_LOG_Z_ERROR
            and gap <= self.sampler.max_trusted_gap
        )

    def run_rounds(
        self,
        budget: Budget,
        default_seconds: float,
        target_error: float,
        max_round_count: float = math.inf,
    ) -> None:
        """Refine ``estimate`` until its errors are below `target_error` or `budget` is spent."""
        thread_count = min(self._options.threads, self.sampler.max_threads)
        seconds_left = budget.get_seconds(default_seconds)
        while self.round_count < max_round_count:
            estimate = self.estimate
            if estimate and self.is_converged and estimate.max_error < target_error:
                return
            is_stable = estimate is None or estimate.log_z_error <= MAX_STABLE_ERROR
            run_count = RUN_COUNT if is_stable else UNSTABLE_RUN_COUNT
            if (time_limit := budget.get_time_limit()) is not None:
                run_count = thread_count * math.ceil(run_count / thread_count)
                seconds_left = RUN_TIME_FRACTION * thread_count * time_limit / self._slowdown
            run_seconds = self._plan_run_seconds(seconds_left / run_count)
            run_count = min(run_count, int(1.001 * seconds_left / run_seconds))
            draw_run = functools.partial(self._draw_run, run_seconds, budget)
            runs = [run for run in map_on_threads(draw_run, range(run_count), thread_count) if run]
            if not runs:
                return
            seconds_left -= max(run_count * run_seconds, sum(run.seconds for run in runs))
            self._add_round(runs)

    def _plan_run_seconds(self, available_seconds: float) -> float:
        """Return the next runs' effort. The last round gets all of `available_seconds`."""
        longest_seconds = max((run.seconds for run in self._runs), default=0)
        seconds = max(EFFORT_GROWTH * longest_seconds, FIRST_RUN_SECONDS)
        if (EFFORT_GROWTH - 1) * seconds > available_seconds:
            seconds = available_seconds
        return max(seconds, longest_seconds / 2, self.sampler.min_run_seconds)

    def _draw_run(self, seconds: float, budget: Budget, index: int) -> Run | None:
        """Return a run of `seconds`, which merges several if the sampler limits their size."""
        rng = np.random.default_rng([self._options.seed, self.round_count, index])
        merged, min_seconds = None, max(self.sampler.min_run_seconds, MIN_EFFORT_FRACTION * seconds)
        while True:
            start_remaining = budget.deadline.remaining()
            run_seconds = min(
                seconds - (merged.seconds if merged else 0),
                RUN_TIME_FRACTION * start_remaining / self._slowdown,
            )
            if run_seconds < min_seconds:
                return merged
            run = self.sampler.draw_run(run_seconds, self._sample_count, rng, budget.deadline)
            if run is None:
                return merged
            if start_remaining < math.inf:
                slowdown = (start_remaining - budget.deadline.remaining()) / run.seconds
                self._slowdown = (self._slowdown + slowdown) / 2
            merged = merge_runs([merged, run], self._sample_count) if merged else run

    def _add_round(self, runs: list[Run]) -> None:
        runs = self._runs + runs
        self._lower_bound = max(self._lower_bound, *(run.lower_bound for run in runs))
        min_seconds = MIN_EFFORT_FRACTION * max(run.seconds for run in runs)
        self._runs = [run for run in runs if run.seconds >= min_seconds]
        estimate = Estimate.from_runs(self._runs, RUN_COUNT * self._sample_count)
        if estimate.mean.log_z > -math.inf:
            self.estimate = estimate
        self._trace_rows.append((estimate.max_error, self._clip_log_z(estimate.mean.log_z)))

    def get_log_z_bounds(self) -> tuple[float, float]:
        """Return the proved bounds on log Z of the original model."""
        upper_bound, log_constant = self.sampler.log_z_bounds[1], self.sampler.compact.log_constant
        return min(self._lower_bound, upper_bound) + log_constant, upper_bound + log_constant

    def _clip_log_z(self, compact_log_z: float) -> float:
        log_z = compact_log_z + self.sampler.compact.log_constant
        return float(np.clip(log_z, *self.get_log_z_bounds()))

    def build_beliefs(self) -> Beliefs | None:
        """Return ``estimate``, if any, as the beliefs of the original model."""
        if (estimate := self.estimate) is None:
            return None
        compact, model = self.sampler.compact, self.sampler.compact.reduction.model
        errors = np.zeros(len(model.log_unary))
        errors[compact.get_state_indices()] = estimate.marginal_errors
        diagnostics = {
            "runs": estimate.run_count,
            "standard_errors": errors,
            "standard_error": math.sqrt(errors @ errors / max(1, len(errors))),
        }
        lower_bound, upper_bound = self.get_log_z_bounds()
        return Beliefs(
            Marginals(model, compact.expand_marginals(estimate.mean.marginals)),
            self._clip_log_z(estimate.mean.log_z),
            LogZKind.ESTIMATE,
            self.is_converged,
            self.round_count,
            self.sampler.method,
            Trace(*np.array(self._trace_rows).T) if self._options.trace else None,
            diagnostics,
            SampleFrequencies(model, compact.expand_samples(estimate.mean.samples)),
            log_z_bounds=(lower_bound, upper_bound),
            log_z_standard_error=estimate.log_z_error,
        )


def _get_target_error(options: Options) -> float:
    """Return the standard error at which a sampling method stops."""
    has_time_limit = options.time_limit is not None and options.time_limit < math.inf
    return options.tol if has_time_limit or options.tol != Options.tol else DEFAULT_TARGET_ERROR


def finish_estimation(estimation: Estimation, options: Options, budget: Budget) -> Beliefs | None:
    """Return the result of a sampling method, or None if it completed no run.

    Raises `NoFeasibleAssignmentError` if all its runs had weight zero.
    """
    estimation.run_rounds(
        budget, DEFAULT_SECONDS, _get_target_error(options), options.max_iter or math.inf
    )
    if estimation.round_count and estimation.estimate is None:
        raise NoFeasibleAssignmentError(
            f"{estimation.sampler.method} found no assignment of positive probability; "
            "method 'conditioning' searches for one"
        )
    return estimation.build_beliefs()
