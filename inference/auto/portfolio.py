"""The allocation of time among the estimators that converge to the exact marginals and log Z."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from functools import cached_property

from semx.factors.errors import IntractableError
from semx.inference.budget import Budget
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.elimination.problem import EliminationProblem, get_memory_limit
from semx.inference.options import Options
from semx.inference.partition.conditioning import Conditioner
from semx.inference.partition.count_sampling import CountSampler, run_count_pilots
from semx.inference.partition.importance import DEFAULT_PROPOSAL_SECONDS, ImportanceSampler
from semx.inference.results import Beliefs
from semx.inference.sampling.compact import CompactModel
from semx.inference.sampling.estimation import (
    DEFAULT_TARGET_ERROR,
    RUN_COUNT,
    Estimation,
    Sampler,
)
from semx.inference.sampling.population import PopulationAnnealing, predict_min_run_seconds
from semx.inference.sampling.selection import select_estimation

# Without a time limit, the stages below take their fractions of this predicted time.
DEFAULT_SECONDS = 3.0
# Without a time limit, a model is too large to sample if one round takes longer than this.
MAX_ROUND_SECONDS = 4.0
# The fractions of the remaining time for each estimator's pilot, and for a first proposal.
PILOT_TIME_FRACTION = 0.06
PILOT_PROPOSAL_FRACTION = 0.07
# The fraction for a second, larger proposal, if importance sampling wins but is still noisy.
PROPOSAL_TIME_FRACTION = 0.45
MAX_PILOT_PROPOSAL_ERROR = 0.03
# The fraction for the exact count, and the fraction if a pilot's standard error of log Z is small
# enough for the remaining time to bring it below 1.
COUNTING_TIME_FRACTION = 0.7
OPTIONAL_COUNTING_FRACTION = 0.25
MAX_PROMISING_ERROR = 8.0
# With a time limit, sampling stops at this standard error.
TARGET_ERROR = 2e-4
# The estimators exist side by side, so they divide the memory limit.
COUNTING_MEMORY_FRACTION = 0.45
IMPORTANCE_MEMORY_FRACTION = 0.45
TEMPERING_MEMORY_FRACTION = 0.1


def build_conditioner(
    compact: CompactModel, options: Options, budget: Budget, problem: EliminationProblem | None
) -> Conditioner:
    """Encode the model. Raises `IntractableError` if that exceeds its part of the limits."""
    options = _limit_memory(options, COUNTING_MEMORY_FRACTION)
    return Conditioner(compact, options, budget, problem.order if problem else None)


def _limit_memory(options: Options, fraction: float) -> Options:
    memory_limit = int(fraction * get_memory_limit(options))
    return dataclasses.replace(options, memory_limit=memory_limit)


class Portfolio:
    """Runs a short pilot of each estimator that applies, and gives the best the remaining time.

    Attributes
    ----------
    conditioner : Conditioner or None
        Present if `has_zeros`, and the clauses fit the limits.
    """

    def __init__(self, analysis: ModelAnalysis, has_zeros: bool) -> None:
        self._analysis, self._has_zeros = analysis, has_zeros
        self._estimations: dict[str, Estimation] = {}
        self.conditioner: Conditioner | None = None

    @cached_property
    def compact(self) -> CompactModel | None:
        """The input of the estimators, or None if the model is too large for them."""
        analysis = self._analysis
        round_seconds = RUN_COUNT * predict_min_run_seconds(analysis.model)
        if round_seconds < analysis.budget.get_seconds(MAX_ROUND_SECONDS) and analysis.reduction:
            with contextlib.suppress(IntractableError):
                return CompactModel.from_reduction(
                    analysis.reduction, analysis.options, analysis.budget
                )
        return None

    @property
    def has_solution(self) -> bool:
        """Whether an assignment of positive probability has been found."""
        return bool(self.select_best() or (self.conditioner and self.conditioner.has_solution))

    def build_exact_beliefs(self) -> Beliefs | None:
        """Return the result of the exact count, if it has finished."""
        return self.conditioner.build_exact_beliefs() if self.conditioner else None

    def build_sampled_beliefs(self) -> Beliefs | None:
        """Return the result of the best estimator, if any."""
        best = self.select_best()
        return best.build_beliefs() if best else None

    def run_pilots(self) -> None:
        """Try the estimators in the order of their cost, until one converges."""
        if (compact := self.compact) is None:
            return
        analysis = self._analysis
        options = _limit_memory(analysis.options, TEMPERING_MEMORY_FRACTION)
        self._run_pilot(lambda: PopulationAnnealing(compact, options, analysis.budget))
        if not self._is_settled() or analysis.budget.get_time_limit() is not None:
            self._run_pilot(lambda: self._build_importance(compact, PILOT_PROPOSAL_FRACTION))
        if self._has_zeros and not self._is_settled():
            with contextlib.suppress(IntractableError):
                self.conditioner = conditioner = build_conditioner(
                    compact, analysis.options, analysis.budget, analysis.problem
                )
                is_promising = (best := self.select_best()) is not None and (
                    best.log_z_error <= MAX_PROMISING_ERROR
                )
                fraction = OPTIONAL_COUNTING_FRACTION if is_promising else COUNTING_TIME_FRACTION
                conditioner.count_exactly(self._allocate(fraction), DEFAULT_SECONDS)
                if conditioner.has_solution:
                    budget = self._allocate(2 * PILOT_TIME_FRACTION)
                    self._estimations[CountSampler.method] = run_count_pilots(
                        conditioner, budget, DEFAULT_SECONDS
                    )

    def refine_best(self, time_fraction: float) -> None:
        """Give `time_fraction` of the remaining time to the best estimator."""
        best, compact = self.select_best(), self.compact
        if compact is None or (self.conditioner and self.conditioner.exact_count):
            return
        budget, is_limited = self._allocate(time_fraction), self._is_time_limited()
        is_noisy = best is None or best.log_z_error > MAX_PILOT_PROPOSAL_ERROR
        if best and best.sampler.method == "importance" and is_noisy:
            fraction = time_fraction * PROPOSAL_TIME_FRACTION
            self._run_pilot(lambda: self._build_importance(compact, fraction), "large importance")
            budget = budget if is_limited else budget.allocate_fraction(1 - PROPOSAL_TIME_FRACTION)
        fallback = self._estimations.get("conditioning") or self._estimations.get("tempering")
        if estimation := self.select_best() or fallback:
            # A large model needs more than the default time for its first round.
            seconds = max(
                DEFAULT_SECONDS, RUN_COUNT * estimation.sampler.min_run_seconds / budget.scale
            )
            estimation.run_rounds(budget, seconds, self._get_target_error())

    def select_best(self) -> Estimation | None:
        """Apply `select_estimation` to the estimators that have run."""
        return select_estimation(list(self._estimations.values()))

    def get_log_z_bounds(self) -> tuple[float, float]:
        """Return the tightest bounds that any estimator proved."""
        bounds = [estimation.get_log_z_bounds() for estimation in self._estimations.values()]
        lower_bounds, upper_bounds = zip((-math.inf, math.inf), *bounds, strict=True)
        return min(max(lower_bounds), *upper_bounds), min(upper_bounds)

    def _is_time_limited(self) -> bool:
        return self._analysis.budget.get_time_limit() is not None

    def _get_target_error(self) -> float:
        default_error = TARGET_ERROR if self._is_time_limited() else DEFAULT_TARGET_ERROR
        return max(default_error, self._analysis.options.tol)

    def _is_settled(self) -> bool:
        best = self.select_best()
        return best is not None and best.is_converged

    def _allocate(self, fraction: float) -> Budget:
        return self._analysis.budget.allocate_fraction(fraction)

    def _build_importance(self, compact: CompactModel, fraction: float) -> Sampler:
        options, problem = self._analysis.options, self._analysis.problem
        options = _limit_memory(options, IMPORTANCE_MEMORY_FRACTION)
        budget = self._allocate(fraction)
        budget = Budget(budget.deadline, budget.scale * DEFAULT_SECONDS / DEFAULT_PROPOSAL_SECONDS)
        return ImportanceSampler(compact, options, budget, problem.order if problem else None)

    def _run_pilot(self, build_sampler: Callable[[], Sampler], name: str | None = None) -> None:
        with contextlib.suppress(IntractableError):
            sampler = build_sampler()
            options = self._analysis.options
            self._estimations[name or sampler.method] = estimation = Estimation(sampler, options)
            budget = self._allocate(PILOT_TIME_FRACTION)
            estimation.run_rounds(budget, DEFAULT_SECONDS, self._get_target_error())
