"""Counters with different branching rules, which race for the exact count."""

import math

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.budget import Budget
from semx.inference.elimination.plan import Hypergraph
from semx.inference.elimination.problem import get_memory_limit
from semx.inference.options import Options
from semx.inference.partition.cnf import WeightedCnf
from semx.inference.partition.count import Count, CountFactorBeliefs
from semx.inference.partition.counter import Counter
from semx.inference.partition.elimination_tree import compute_elimination_tree
from semx.inference.results import Beliefs, LogZKind, Marginals, Trace
from semx.inference.runtime.threads import map_on_threads
from semx.inference.sampling.compact import CompactModel
from semx.inference.search.feasibility import make_infeasibility_error

# The weight of a variable's height in the elimination tree, for each counter. Conflict activity
# alone suits planning and circuits, and the tree suits sparse networks. Further threads mix both.
HEIGHT_WEIGHTS = (0.0, 1e6, 300.0, 30.0)
MIN_COUNTER_COUNT = 2
# The predicted time for which each counter runs before the others get their turn.
TURN_SECONDS = 0.05
# The fraction of a time limit that is reserved for the pass that computes the marginals.
PASS_TIME_FRACTION = 0.03
# The predicted time for which the counters have memory if there is no time limit.
DEFAULT_CAPACITY_SECONDS = 10.0
# The fraction of that time, or of a time limit, that encoding the clauses may be predicted to take.
ENCODING_TIME_FRACTION = 0.4


class Conditioner:
    """Counts exactly. It raises `ImpossibleEvidenceError` on a proof.

    Attributes
    ----------
    exact_count : Count or None
        Set by `count_exactly`, or by a run that had to sample nothing.
    """

    method = "conditioning"

    def __init__(
        self, compact: CompactModel, options: Options, budget: Budget, order: Ints | None
    ) -> None:
        self.compact, self.options, model = compact, options, compact.model
        has_time_limit = budget.get_time_limit() is not None
        # Which counter serves which run must not depend on timing, unless a time limit does.
        counter_count = max(MIN_COUNTER_COUNT, options.threads if has_time_limit else 1)
        weights = HEIGHT_WEIGHTS[: 1 if order is None else counter_count]
        memory_limit = get_memory_limit(options) / len(weights)
        max_seconds = budget.get_seconds(DEFAULT_CAPACITY_SECONDS)
        cnf = WeightedCnf.from_model(
            model, memory_limit, ENCODING_TIME_FRACTION * max_seconds, budget.deadline
        )
        heights = np.zeros(model.n_variables)
        if order is not None:
            graph = Hypergraph(model.cardinalities, model.scope_offsets, model.scope_variables)
            heights = _compute_heights(graph, order)
        rng = np.random.default_rng(options.seed)
        self.counters = [
            Counter(cnf, weight * heights[cnf.model_variables], memory_limit, max_seconds, rng)
            for weight in weights
        ]
        self.exact_count: Count | None = None

    @property
    def has_solution(self) -> bool:
        """Whether an assignment of positive probability has been found."""
        return any(counter.has_solution for counter in self.counters)

    def count_exactly(self, budget: Budget, default_seconds: float) -> None:
        """Continue the exact count until it is complete, or `budget` or the memory is spent."""
        deadline = budget.scale_time_limit(1 - PASS_TIME_FRACTION).deadline
        seconds_left = math.inf if budget.get_time_limit() is not None else default_seconds

        def take_turn(counter: Counter) -> None:
            counts[counter] = self.accept_count(counter.continue_count(turn_seconds, deadline))

        while self.exact_count is None and seconds_left > 0:
            if not (counters := [counter for counter in self.counters if not counter.is_full]):
                return
            counts: dict[Counter, Count | None] = {}
            turn_seconds = min(TURN_SECONDS, budget.scale * seconds_left / len(counters))
            map_on_threads(take_turn, counters, self.options.threads)
            # Of several counts that finish in one turn, the first counter's is reproducible.
            self.exact_count = next(filter(None, map(counts.get, counters)), None)
            seconds_left -= TURN_SECONDS * len(counters) / budget.scale
            if deadline.expired():
                return

    def accept_count(self, count: Count | None) -> Count | None:
        """Return `count`, and keep it if it is exact."""
        if count is not None and count.root == 0:
            raise make_infeasibility_error()
        if count is not None and count.is_exact:
            self.exact_count = count
        return count

    def build_exact_beliefs(self) -> Beliefs | None:
        """Return the beliefs of the original model, if the count is exact."""
        if (count := self.exact_count) is None:
            return None
        compact, log_z = self.compact, count.log_z + self.compact.log_constant
        marginals = count.compute_marginals(compact.model.state_offsets)
        return Beliefs(
            Marginals(compact.reduction.model, compact.expand_marginals(marginals)),
            log_z,
            LogZKind.EXACT,
            iterations=1,
            method=self.method,
            trace=Trace(np.zeros(1), np.array([log_z])) if self.options.trace else None,
            diagnostics={"branches": len(count.circuit.branch_nodes)},
            factor_source=CountFactorBeliefs(compact, count, marginals),
        )


def _compute_heights(graph: Hypergraph, order: Ints) -> Floats:
    """Return 1 for the roots of the elimination tree, falling linearly to 0 at its deepest leaf."""
    parents, depths = compute_elimination_tree(graph, order).tolist(), [0] * (len(order) + 1)
    for rank in reversed(range(len(order))):
        depths[rank] = depths[parents[rank]] + 1
    return 1 - np.array(depths)[np.argsort(order)] / max(1, *depths)
