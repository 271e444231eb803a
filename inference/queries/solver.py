"""Selects how each query is solved."""

import math
import warnings
from collections.abc import Hashable

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import IntractableError
from semx.inference.budget import Budget
from semx.inference.elimination.analysis import DEFAULT_EXACT_SECONDS
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.memory import get_default_memory_limit, reserve_memory
from semx.inference.joint import MAX_STATE_COMBINATIONS, count_combinations
from semx.inference.queries import execution
from semx.inference.queries.backend_runs import BackendRunner
from semx.inference.queries.direct import NO_DEADLINE, DirectSolver
from semx.inference.queries.plan_cache import MAX_FACTOR_COUNT
from semx.inference.queries.planning import JOINT, MAP, MARGINALS
from semx.inference.queries.pruning import Query
from semx.inference.results import ConvergenceWarning

# A slower joint table goes to the backend, where arc consistency may repay a downward pass.
MAX_DIRECT_SECONDS = 0.5
# The backend's additional time for each entry of a joint table.
BACKEND_SECONDS_PER_JOINT_ENTRY = 5e-7
# Its peak memory for each entry.
BACKEND_BYTES_PER_JOINT_ENTRY = 80
# No memory holds a larger table, and its variables fit the kernels' counters.
MAX_JOINT_SIZE = 2**40
# The fraction of a time limit for a direct run, which leaves the backend time to replace it.
DIRECT_TIME_FRACTION = 0.5
# The fraction for each attempt to prove that pruned evidence is possible.
FEASIBILITY_TIME_FRACTION = 0.25
# The fixed time of pruning, planning and running a query.
SECONDS_PER_QUERY = 5e-5
# The same for each of its factors.
SECONDS_PER_QUERY_FACTOR = 1e-6
# An upward pass takes at most this fraction of a plan's predicted time.
UPWARD_TIME_FRACTION = 0.5

_NO_TIME_LIMIT = Budget(NO_DEADLINE)


class QuerySolver:
    """Answers queries on one network. It may be called from several threads at once.

    The methods ``exact`` and ``auto`` use a `DirectSolver` where it is predicted to be fast. Any
    other query runs the backend on the factors that remain after pruning.
    """

    def __init__(self, runner: BackendRunner) -> None:
        settings = runner.backend.settings
        memory_limit = settings.get("memory_limit")
        self.runner, self._time_limit = runner, settings.get("time_limit")
        self._direct = DirectSolver(
            get_default_memory_limit() if memory_limit is None else memory_limit, runner.n_jobs
        )
        self._is_exact = runner.backend.name in ("exact", "auto")
        # One tuple, so that threads replace it atomically.
        self._last_run: tuple[Hashable, execution.PlanMarginals | None] = (None, None)
        self._last_feasible_key: Hashable = None

    def start_clock(self) -> Budget:
        """Return the budget of one query."""
        time_limit = self._time_limit
        return _NO_TIME_LIMIT if time_limit is None else Budget.from_time_limit(time_limit)

    def compute_joint(self, query: Query) -> Floats:
        """Return the joint distribution in a new array, with an axis for each queried variable."""
        budget = self._start_query(query)
        if len(query.variables) == 1:
            return self._compute_marginal(query, budget)
        shape = self._validate_joint_shape(query)
        if self._is_exact or count_combinations(shape) > MAX_STATE_COMBINATIONS:
            joint = self._eliminate_joint(query, math.prod(shape), budget)
            if joint is not None:
                return joint.reshape(shape)
        return self.runner.approximate_joint(query, budget)

    def compute_marginals(self, query: Query) -> list[Floats]:
        """Return each queried variable's marginal, in a new array."""
        budget = self._start_query(query)
        if len(query.variables) == 1:
            return [self._compute_marginal(query, budget)]
        if self._is_exact and self._should_split(query, budget):
            return [self._compute_marginal(part, budget) for part in query.split()]
        return self._compute_marginals(query, budget)

    def find_best_states(self, query: Query) -> Ints:
        """Return the most probable states of the queried variables, with the others summed out."""
        budget = self._start_query(query)
        if len(query.variables) == 0:
            return query.variables
        if len(query.variables) == 1 and self.runner.backend.supports_task("infer"):
            return self._compute_marginal(query, budget).argmax(keepdims=True)
        if self._is_exact and (plan := self._direct.get_plan(query, MAP)):
            return execution.find_best_states(query, plan, NO_DEADLINE)
        return self.runner.find_best_states(query, budget)

    def compute_max_marginal(self, query: Query) -> Floats:
        """Return the flat, normalized table that maximizes over the other relevant variables."""
        deadline = self._start_query(query).deadline
        size = math.prod(self._validate_joint_shape(query))
        if (factor_count := len(query.factors)) > MAX_FACTOR_COUNT:
            raise IntractableError(
                f"max_marginal over these variables depends on {factor_count} factors, and the "
                f"limit is {MAX_FACTOR_COUNT}"
            )
        if not (plan := self._direct.get_plan(query, JOINT, math.inf)):
            raise self._make_memory_error(size)
        with reserve_memory(plan.memory, deadline):
            return execution.compute_joint(query, plan, deadline, maximizes=True)

    def _start_query(self, query: Query) -> Budget:
        """Start the clock, and check that the factors that `query` drops allow its evidence."""
        budget = self.start_clock()
        if len(query.constraints) == 0:
            return budget
        check = query.get_feasibility_query()
        if self._direct.compute_small_joint(check) is None:
            key = check.get_run_key()
            if key == self._last_feasible_key or self._prove_feasibility(check, budget):
                self._last_feasible_key = key
            else:
                message = "the evidence may be impossible: no assignment that allows it was found"
                warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return budget

    def _prove_feasibility(self, check: Query, budget: Budget) -> bool:
        """Raise `ImpossibleEvidenceError` if the factors of `check` allow no assignment."""
        return (
            self._try_direct_joint(check, 0, budget) is not None
            or self.runner.prove_feasibility(
                check, budget.scale_time_limit(FEASIBILITY_TIME_FRACTION)
            )
            or self._try_direct_joint(check, DEFAULT_EXACT_SECONDS, budget) is not None
        )

    def _try_direct_joint(self, query: Query, max_seconds: float, budget: Budget) -> Floats | None:
        """Return the joint table, in any shape, or None if that leaves the backend no time."""
        deadline = budget.scale_time_limit(DIRECT_TIME_FRACTION).deadline
        try:
            return self._direct.compute_joint(
                query, min(max_seconds, deadline.remaining()), deadline
            )
        except TimeLimitError:
            return None

    def _compute_marginal(self, query: Query, budget: Budget) -> Floats:
        """Run only an upward pass, unless the previous query had the same factors and evidence."""
        if self._is_exact:
            marginal = self._direct.compute_small_joint(query)
            if marginal is None and (key := query.get_run_key()) != self._last_run[0]:
                self._last_run = key, None
                marginal = self._try_direct_joint(query, MAX_DIRECT_SECONDS, budget)
            if marginal is not None:
                return marginal.ravel()
        return self._compute_marginals(query, budget)[0]

    def _compute_marginals(self, query: Query, budget: Budget) -> list[Floats]:
        key, (last_key, marginals) = query.get_run_key(), self._last_run
        if marginals is None or key != last_key:
            if not (self._is_exact and (plan := self._direct.get_plan(query, MARGINALS))):
                return self.runner.compute_marginals(query, budget)
            marginals = execution.compute_marginals(query, plan, NO_DEADLINE)
            self._last_run = key, marginals
        return marginals.select(query.variables)

    def _should_split(self, query: Query, budget: Budget) -> bool:
        """Test whether a query for each variable, with more barren CPDs, takes less time."""
        if query.observations.network.cpd_count == 0 or len(query.factors) > MAX_FACTOR_COUNT:
            return False
        plan = self._direct.plans.get_plan(query, MARGINALS)
        # The method "exact" has no alternative if the whole query is intractable.
        max_seconds = math.inf if self.runner.backend.name == "exact" else DEFAULT_EXACT_SECONDS
        spare_seconds = min(plan.seconds if plan else math.inf, budget.get_seconds(max_seconds))
        spare_seconds -= SECONDS_PER_QUERY * len(query.variables)
        if spare_seconds <= 0:
            return False
        for part in query.split():
            if not (plan := self._direct.get_plan(part, JOINT, math.inf)):
                return False
            spare_seconds -= UPWARD_TIME_FRACTION * plan.seconds
            spare_seconds -= SECONDS_PER_QUERY_FACTOR * len(part.factors)
            if spare_seconds <= 0:
                return False
        return True

    def _validate_joint_shape(self, query: Query) -> list[int]:
        shape: list[int] = query.observations.network.cardinalities[query.variables].tolist()
        if (size := math.prod(shape)) > min(self._direct.memory_limit / 8, MAX_JOINT_SIZE):
            raise self._make_memory_error(size)
        return shape

    def _eliminate_joint(self, query: Query, size: int, budget: Budget) -> Floats | None:
        """Return the exact joint table, or None if a method other than ``exact`` lacks the time."""
        if (joint := self._direct.compute_small_joint(query)) is not None:
            return joint
        if BACKEND_BYTES_PER_JOINT_ENTRY * size <= self._direct.memory_limit:
            max_seconds = MAX_DIRECT_SECONDS + BACKEND_SECONDS_PER_JOINT_ENTRY * size
            joint = self._try_direct_joint(query, max_seconds, budget)
            return self.runner.eliminate_joint(query, budget) if joint is None else joint
        if (joint := self._direct.compute_joint(query, math.inf, budget.deadline)) is None:
            raise self._make_memory_error(size)
        return joint

    def _make_memory_error(self, size: int) -> IntractableError:
        return IntractableError(
            f"a joint query with 2**{math.log2(size):.3g} entries needs more than memory_limit, "
            f"{self._direct.memory_limit / 2**30:.3g} GiB; raise it, query fewer variables, or "
            "pass joint=False"
        )
