"""The `conditioning` and `importance` backends."""

import contextlib
from dataclasses import dataclass

from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.problem import EliminationProblem
from semx.inference.options import Options, check_number
from semx.inference.partition.conditioning import Conditioner
from semx.inference.partition.count_sampling import run_count_pilots
from semx.inference.partition.importance import ImportanceSampler
from semx.inference.results import Beliefs
from semx.inference.sampling.compact import CompactModel
from semx.inference.sampling.estimation import DEFAULT_SECONDS, Estimation, finish_estimation
from semx.inference.unary import make_unary_beliefs

# The predicted time of the exact count when there is no time limit.
DEFAULT_COUNTING_SECONDS = 8.0
# The fractions of a time limit for the order, and of the remainder for the exact count.
ORDERING_TIME_FRACTION = 0.2
COUNTING_TIME_FRACTION = 0.6
# The fraction of the time for sampling that selects the branching rule.
PILOT_TIME_FRACTION = 0.2
# The fraction of a time limit for the mini-buckets. Sampling gets what they leave.
PROPOSAL_TIME_FRACTION = 0.6


@dataclass(frozen=True)
class Conditioning:
    """Weighted model counting: conditioning with clause learning and component caching.

    The result is exact if the search finishes, which hard zeros make likely far beyond the
    treewidth that `exact` allows. Otherwise it samples the top decisions and counts the rest.
    """

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Compute or estimate marginals and log Z."""
        budget, beliefs = Budget.from_time_limit(options.time_limit), None
        with contextlib.suppress(TimeLimitError):
            compact = CompactModel.from_model(model, options, budget)
            problem = EliminationProblem.from_reduction(
                compact.reduction, options, budget.allocate_fraction(ORDERING_TIME_FRACTION), 1.0
            )
            conditioner = Conditioner(compact, options, budget, problem.improve_order().order)
            conditioner.count_exactly(
                budget.scale_time_limit(COUNTING_TIME_FRACTION), DEFAULT_COUNTING_SECONDS
            )
            if conditioner.exact_count is None:
                pilot_budget = budget.allocate_fraction(PILOT_TIME_FRACTION)
                estimation = run_count_pilots(conditioner, pilot_budget, DEFAULT_SECONDS)
                beliefs = finish_estimation(estimation, options, budget)
            beliefs = conditioner.build_exact_beliefs() or beliefs
        return beliefs or make_unary_beliefs(model, "conditioning", options)


@dataclass(frozen=True)
class Importance:
    """Sequential importance sampling from weighted mini-buckets, which also bound log Z above.

    Attributes
    ----------
    cluster_size : int, optional
        The maximum number of entries in a mini-bucket. The default is the largest that
        ``time_limit`` and ``memory_limit`` allow.
    """

    cluster_size: int | None = None

    def __post_init__(self) -> None:
        if self.cluster_size is not None:
            check_number("cluster_size", self.cluster_size, 1, integer=True)

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Estimate marginals and log Z, and bound log Z."""
        budget, beliefs = Budget.from_time_limit(options.time_limit), None
        with contextlib.suppress(TimeLimitError):
            compact = CompactModel.from_model(model, options, budget)
            proposal_budget = budget.scale_time_limit(PROPOSAL_TIME_FRACTION)
            sampler = ImportanceSampler(compact, options, proposal_budget, None, self.cluster_size)
            beliefs = finish_estimation(Estimation(sampler, options), options, budget)
        return beliefs or make_unary_beliefs(model, "importance", options)
