"""Exact answers from a query's own plan, without building a model or calling a backend."""

from semx.factors.arrays import Floats
from semx.inference.budget import GRACE_SECONDS
from semx.inference.elimination.memory import reserve_memory
from semx.inference.queries import execution, small_queries
from semx.inference.queries.blas_threads import limit_blas_threads
from semx.inference.queries.matrix_products import contract_joint
from semx.inference.queries.plan_cache import PlanCache
from semx.inference.queries.planning import JOINT, QueryPlan
from semx.inference.queries.pruning import Query
from semx.inference.runtime.threads import Deadline

# A plan within this predicted time meets any time limit, and needs no memory reservation.
MAX_SHORT_PLAN_SECONDS = GRACE_SECONDS
# The cluster kernel finishes a faster plan before matrix products are planned.
MIN_CONTRACTION_SECONDS = 0.002

NO_DEADLINE = Deadline(None)


class DirectSolver:
    """Caches the plans of one network, and runs those that fit `memory_limit` bytes."""

    def __init__(self, memory_limit: float, n_jobs: int | None) -> None:
        self.plans, self.memory_limit, self._n_jobs = PlanCache(), memory_limit, n_jobs

    def get_plan(
        self, query: Query, task: int, max_seconds: float = MAX_SHORT_PLAN_SECONDS
    ) -> QueryPlan | None:
        """Return the plan for `task` if it fits the memory limit and `max_seconds`."""
        plan = self.plans.get_plan(query, task)
        if plan is None or plan.seconds > max_seconds or plan.memory > self.memory_limit:
            return None
        return plan

    def compute_small_joint(self, query: Query) -> Floats | None:
        """Return the flat joint table if it needs no plan."""
        fits = self.memory_limit >= small_queries.MEMORY_BYTES
        return small_queries.compute_small_joint(query) if fits else None

    def compute_joint(self, query: Query, max_seconds: float, deadline: Deadline) -> Floats | None:
        """Return the joint table, in any shape, or None beyond `max_seconds` or the memory limit.

        Raises `TimeLimitError` if `deadline` expires during a plan that is not short.
        """
        plan = self.plans.get_plan(query, JOINT)
        if plan is None:
            return None
        max_seconds = max(max_seconds, MAX_SHORT_PLAN_SECONDS)
        if plan.seconds > MIN_CONTRACTION_SECONDS:
            joint = self._contract_joint(query, plan, min(max_seconds, plan.seconds), deadline)
            if joint is not None:
                return joint
        if plan.seconds > max_seconds or plan.memory > self.memory_limit:
            return None
        if plan.seconds <= MAX_SHORT_PLAN_SECONDS:
            return execution.compute_joint(query, plan, NO_DEADLINE)
        with reserve_memory(plan.memory, deadline):
            return execution.compute_joint(query, plan, deadline)

    def _contract_joint(
        self, query: Query, plan: QueryPlan, max_seconds: float, deadline: Deadline
    ) -> Floats | None:
        contraction = self.plans.get_contraction(query, plan, max_seconds, deadline)
        if (
            not contraction
            or contraction.seconds > max_seconds
            or contraction.memory > self.memory_limit
        ):
            return None
        if contraction.seconds <= MAX_SHORT_PLAN_SECONDS:
            deadline = NO_DEADLINE
        with reserve_memory(contraction.memory, deadline), limit_blas_threads(self._n_jobs):
            return contract_joint(query, plan, contraction, deadline)
