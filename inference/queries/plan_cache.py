"""The plans of one network's queries, within a bounded memory."""

from collections.abc import Callable, Hashable
from typing import Any

from semx.inference.queries.contraction_order import Contraction, plan_contraction
from semx.inference.queries.planning import MARGINALS, QueryPlan, plan_query
from semx.inference.queries.pruning import Query
from semx.inference.runtime.threads import Deadline

# Planning cannot be interrupted, and takes tens of milliseconds for this many factors.
MAX_FACTOR_COUNT = 20_000
# Thousands of plans of a typical network.
MAX_CACHE_BYTES = 2**24
# The Python objects of an entry.
BYTES_PER_ENTRY = 2000
# An item of the key's set.
BYTES_PER_OBSERVATION = 100


class PlanCache:
    """A plan serves any states of its observed variables. The cache is emptied when it is full."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Any] = {}
        self._byte_count = 0

    def get_plan(self, query: Query, task: int) -> QueryPlan | None:
        """Return the result of `plan_query`, or None beyond `MAX_FACTOR_COUNT`."""
        if len(query.factors) > MAX_FACTOR_COUNT:
            return None
        return self._get_entry(query, task, lambda: plan_query(query, task))

    def get_contraction(
        self, query: Query, plan: QueryPlan, max_seconds: float, deadline: Deadline
    ) -> Contraction | None:
        """Return the result of `plan_contraction`."""
        factor_count = len(query.factors)
        return self._get_entry(
            query, Contraction, lambda: plan_contraction(plan, factor_count, max_seconds, deadline)
        )

    def _get_entry[Plan: QueryPlan | Contraction](
        self, query: Query, task: Hashable, create_plan: Callable[[], Plan | None]
    ) -> Plan | None:
        variables = b"" if task == MARGINALS else query.variables.tobytes()
        observations, plans = query.observations, self._plans
        key = task, variables, query.factors.tobytes(), observations.get_pattern_key()
        if key in plans:
            return plans[key]
        plan = create_plan()
        byte_count = BYTES_PER_ENTRY + BYTES_PER_OBSERVATION * len(observations.evidence)
        byte_count += query.factors.nbytes + (plan.byte_count if plan else 0)
        self._byte_count += byte_count
        if self._byte_count > MAX_CACHE_BYTES:
            self._plans, self._byte_count = {}, byte_count
        self._plans[key] = plan
        return plan
