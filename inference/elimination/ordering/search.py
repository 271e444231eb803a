"""The search for a low-cost elimination order, with effort proportional to the possible saving."""

import numpy as np

from semx.inference.elimination.ordering.annealing import anneal_order
from semx.inference.elimination.plan import EliminationPlan, Hypergraph
from semx.inference.runtime.threads import Deadline

# The maximum search time while runs improve the plan, as a fraction of the plan's predicted time.
IMPROVING_TIME_FRACTION = 0.4
# The fraction after a run that did not improve the plan, since the next is unlikely to.
STALLED_TIME_FRACTION = 0.08
# A run is an improvement if it multiplies the predicted time by less than this.
IMPROVEMENT_RATIO = 0.8
# Shorter runs rarely improve on min-fill. Each run doubles the count.
INITIAL_SWEEP_COUNT = 100
# One annealing sweep, per factor.
SECONDS_PER_SWEEP = 1e-7
# Building the contraction tree and extracting its order, per factor.
SECONDS_PER_TREE = 1.5e-5
# While runs improve the plan, the search stops if it needs this multiple of the memory limit.
IMPROVING_MEMORY_RATIO = 1e4
# The ratio after a run that did not improve the plan.
STALLED_MEMORY_RATIO = 30


def search_elimination_order(
    graph: Hypergraph,
    plan: EliminationPlan,
    max_seconds: float,
    memory_limit: float,
    seed: int,
    deadline: Deadline,
    deferred_count: int = 0,
    run_count: float = 1,
) -> EliminationPlan:
    """Improve `plan` by annealing, for up to `max_seconds` of predicted time and until `deadline`.

    A plan that moderately exceeds `memory_limit` bytes gets all of that time. The last
    `deferred_count` variables keep their positions. The plan will serve `run_count` runs.
    """
    sweep_count, search_seconds, time_fraction = INITIAL_SWEEP_COUNT, 0.0, IMPROVING_TIME_FRACTION
    while plan.is_exact and not deadline.expired():
        search_seconds += plan.n_factors * (SECONDS_PER_TREE + sweep_count * SECONDS_PER_SWEEP)
        should_continue = (
            search_seconds < time_fraction * run_count * plan.seconds or plan.memory > memory_limit
        )
        if not (0 < search_seconds <= max_seconds and should_continue):
            break
        rng = np.random.default_rng([seed, sweep_count])
        order = anneal_order(plan, sweep_count, rng, deadline, deferred_count)
        previous_seconds, candidate = plan.seconds, EliminationPlan.from_order(graph, order)
        plan = candidate if candidate.is_exact and candidate.seconds < previous_seconds else plan
        is_improving = plan.seconds < IMPROVEMENT_RATIO * previous_seconds
        time_fraction = IMPROVING_TIME_FRACTION if is_improving else STALLED_TIME_FRACTION
        max_memory_ratio = IMPROVING_MEMORY_RATIO if is_improving else STALLED_MEMORY_RATIO
        if plan.memory > max_memory_ratio * memory_limit and sweep_count > INITIAL_SWEEP_COUNT:
            break
        sweep_count *= 2
    return plan
