"""Orders the large clusters of a joint query as products of two tables at a time.

Such a product is a batch of matrix products, which BLAS computes many times faster than the cluster
kernel, and it sums out several variables at once.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import compute_offsets
from semx.inference.elimination.ordering.search import search_elimination_order
from semx.inference.elimination.plan import EliminationPlan, Hypergraph
from semx.inference.elimination.problem import DEFAULT_SEARCH_SECONDS
from semx.inference.queries.planning import QueryPlan
from semx.inference.runtime.threads import Deadline

type Scope = frozenset[int]

# The cluster kernel runs up to the first cluster with more entries, for which a step costs less.
MAX_KERNEL_CLUSTER_SIZE = 4096
# The Python overhead of a step, on one AMD EPYC core like the next four costs.
SECONDS_PER_STEP = 4e-5
# Transposing one entry of an operand.
SECONDS_PER_OPERAND_ENTRY = 4e-9
# Writing one entry of a result to new memory.
SECONDS_PER_RESULT_ENTRY = 3e-9
# One multiplication and addition in a matrix product.
SECONDS_PER_TERM = 1.5e-10
# Starting one matrix product of a batch.
SECONDS_PER_MATRIX = 4e-8
# A contraction that takes less time does not repay the set-up of annealing.
MIN_ANNEALED_SECONDS = 0.02
# Annealing rarely divides the time by more than this.
MAX_ANNEALING_SPEEDUP = 30
# Pairing takes quadratic time: about 0.1 s for this many tables.
MAX_TABLE_COUNT = 400
# The Python objects of a step and its operand.
BYTES_PER_STEP = 600


class Step(NamedTuple):
    """Multiplies two operands, and sums out ``summed``. The result is the next operand."""

    left: int
    right: int
    summed: Scope


class Contraction(NamedTuple):
    """The steps that finish a `JOINT` plan after its first ``cluster_count`` clusters.

    The first operands are the plan's ``tables``, whose axes have the ranks ``scopes``. The operand
    after them is the constant 1.
    """

    cluster_count: int
    tables: list[int]
    scopes: list[list[int]]
    steps: list[Step]
    seconds: float
    memory: float

    @property
    def byte_count(self) -> int:
        """The bytes of the contraction itself, approximately."""
        return BYTES_PER_STEP * len(self.steps)


def _count_kernel_clusters(plan: QueryPlan, factor_count: int) -> int:
    """Return the number of leading clusters that are small. The collector's is never among them."""
    is_large = (
        plan.sizes[factor_count::2] * plan.sizes[factor_count + 1 :: 2] > MAX_KERNEL_CLUSTER_SIZE
    )
    is_large[-1] = True
    return int(is_large.argmax())


def plan_contraction(
    plan: QueryPlan, factor_count: int, max_seconds: float, deadline: Deadline
) -> Contraction | None:
    """Pair the tables in the order of a `JOINT` `plan`, or in a better one that annealing finds.

    Returns None if there are too many tables. Annealing runs only if it may reach `max_seconds`.
    """
    cardinalities, offsets, ranks, input_offsets, inputs = plan.clusters
    cluster_count, collector = _count_kernel_clusters(plan, factor_count), plan.collector
    tables = [
        table
        for table in inputs[input_offsets[cluster_count] : input_offsets[-1]].tolist()
        if table < factor_count + 2 * cluster_count
    ]
    # Planning a step takes about as long as its overhead.
    if len(tables) > min(MAX_TABLE_COUNT, plan.seconds / (2 * SECONDS_PER_STEP)):
        return None
    scopes = [
        [rank for rank in ranks[offsets[table] : offsets[table + 1]].tolist() if rank != collector]
        for table in tables
    ]

    def pair_tables(order: Iterable[int]) -> Contraction:
        steps = _pair_tables(scopes, order, cardinalities.tolist(), collector)
        return Contraction(cluster_count, tables, scopes, *steps)

    contraction = pair_tables(range(cluster_count, collector))
    is_promising = MIN_ANNEALED_SECONDS < contraction.seconds < MAX_ANNEALING_SPEEDUP * max_seconds
    if not is_promising or cluster_count == collector:
        return contraction
    # Every rank stays in the graph. Those in no scope are isolated, and cost nothing.
    arities = np.array([len(scope) for scope in scopes if scope])
    slots = np.array([rank for scope in scopes for rank in scope])
    graph = Hypergraph(cardinalities, compute_offsets(arities), slots)
    initial_plan = EliminationPlan.from_order(graph, np.arange(len(cardinalities)))
    annealed_plan = search_elimination_order(
        graph,
        initial_plan,
        DEFAULT_SEARCH_SECONDS,
        math.inf,
        0,
        deadline,
        deferred_count=len(cardinalities) - collector,
        run_count=contraction.seconds / initial_plan.seconds,
    )
    if annealed_plan is initial_plan:
        return contraction
    candidates = contraction, pair_tables(annealed_plan.order[:collector].tolist())
    return min(candidates, key=lambda candidate: candidate.seconds)


def _pair_tables(
    table_scopes: list[list[int]], order: Iterable[int], cardinalities: list[int], collector: int
) -> tuple[list[Step], float, float]:
    """Return the steps, their predicted seconds and their peak bytes.

    In each bucket, the smallest operand joins the one that gives the smallest product.
    """

    def get_size(scope: Scope) -> int:
        return math.prod(map(cardinalities.__getitem__, scope))

    scopes: list[Scope] = [*map(frozenset, table_scopes), frozenset()]
    sizes, constant = list(map(get_size, scopes)), len(table_scopes)
    # The unconsumed operands that contain each rank. The collector's set has them all.
    buckets: list[set[int]] = [set() for _ in cardinalities]
    for operand, scope in enumerate(table_scopes):
        for rank in (*scope, collector):
            buckets[rank].add(operand)
    steps, seconds, peak_size, live_size = [], 0.0, 0, sum(sizes)
    for rank in (*order, collector):
        bucket = buckets[rank]
        while len(bucket) > (rank == collector):
            left = min(bucket, key=sizes.__getitem__)
            right = min(
                bucket - {left},
                key=lambda operand: sizes[operand] * get_size(scopes[left] - scopes[operand]),
                default=constant,
            )
            pair, union = {left, right}, scopes[left] | scopes[right]
            summed = frozenset(axis for axis in union if axis < collector and buckets[axis] <= pair)
            for axis in (*union, collector):
                buckets[axis] -= pair
                if axis not in summed:
                    buckets[axis].add(len(scopes))
            steps.append(Step(left, right, summed))
            scopes.append(union - summed)
            sizes.append(get_size(scopes[-1]))
            operand_size, shared = sizes[left] + sizes[right], scopes[left] & scopes[right]
            seconds += SECONDS_PER_STEP + SECONDS_PER_OPERAND_ENTRY * operand_size
            seconds += SECONDS_PER_RESULT_ENTRY * sizes[-1]
            if shared & summed:
                seconds += SECONDS_PER_TERM * get_size(union)
                seconds += SECONDS_PER_MATRIX * get_size(shared - summed)
            peak_size = max(peak_size, live_size + operand_size + sizes[-1])
            live_size += sizes[-1] - operand_size
    return steps, seconds, 8.0 * peak_size
