"""Importance sampling with resampling, from weighted mini-buckets."""

import math

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_sizes, expand_ranges
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.elimination.bucket_tree import open_bucket_tree
from semx.inference.elimination.plan import MAX_BITS, EliminationPlan
from semx.inference.elimination.problem import EliminationProblem, get_memory_limit
from semx.inference.elimination.reduction import Reduction
from semx.inference.options import Options
from semx.inference.partition.barren import BarrenVariables
from semx.inference.partition.elimination_tree import compute_postorder
from semx.inference.partition.mini_buckets import WeightedMiniBuckets
from semx.inference.partition.particles import (
    CHUNK_SIZE,
    Proposal,
    count_states,
    run_particle_filter,
)
from semx.inference.runtime.threads import Deadline
from semx.inference.sampling.compact import CompactModel, check_memory, compute_log_values
from semx.inference.sampling.estimation import Run

# The predicted time for the proposal when there is no time limit.
DEFAULT_PROPOSAL_SECONDS = 1.0
# The iterations that tighten the bound. Larger clusters are a better use of more time.
ITERATION_COUNT = 6
# An iteration in logarithms, with the entropies, takes this multiple of a plan's predicted time.
ITERATION_COST_RATIO = 3.0
# No iteration starts after this fraction of the proposal's time limit.
ITERATION_TIME_FRACTION = 0.6
# The fraction of the proposal's time limit for min-fill, if no order is given.
ORDERING_TIME_FRACTION = 0.2
# A given order is not worth keeping if more than this fraction of the variables are barren.
MAX_BARREN_FRACTION = 0.1
# The fractions of the memory limit for the mini-buckets, which are copied once, and the particles.
PLAN_MEMORY_FRACTION = 0.35
PARTICLE_MEMORY_FRACTION = 0.3
# A particle's state, its copies in resampling, and at most one ancestor index.
BYTES_PER_STATE = 8
# Ancestor indices have 16 bits.
MAX_PARTICLE_COUNT = 2**16
# Limits the time of copying the particles, which cannot be interrupted.
MAX_STATE_COUNT = 2**25
# With a looser bound, in nats, the proposal can miss the dominant mode in every run.
TRUSTED_GAP_PER_COPY = 0.7
# The Python overhead of a run, and of a weighted step with its share of resampling.
OVERHEAD_SECONDS = 5e-4
SECONDS_PER_WEIGHTED_STEP = 5e-6


class ImportanceSampler:
    """A `Sampler` whose proposal is built within `budget`, or else raises `TimeLimitError`.

    Barren variables are left out of the mini-buckets, and sampled last.

    Parameters
    ----------
    order : int64 array, optional
        An elimination order of the compact model.
    cluster_size : int, optional
        The maximum number of entries in a mini-bucket. The default is the largest that fits.
    """

    method = "importance"

    def __init__(
        self,
        compact: CompactModel,
        options: Options,
        budget: Budget,
        order: Ints | None = None,
        cluster_size: int | None = None,
    ) -> None:
        self.compact, model, memory_limit = compact, compact.model, get_memory_limit(options)
        chunk_bytes = BYTES_PER_STATE * CHUNK_SIZE * (1 + model.n_variables)
        check_memory(chunk_bytes / PARTICLE_MEMORY_FRACTION, memory_limit, "the particles")
        chunk_count = int(PARTICLE_MEMORY_FRACTION * memory_limit / chunk_bytes)
        self.max_threads = min(options.threads, chunk_count)
        max_particle_count = min(MAX_PARTICLE_COUNT, MAX_STATE_COUNT // (1 + model.n_variables))
        self._max_chunk_count = min(
            chunk_count // self.max_threads, max(1, max_particle_count // CHUNK_SIZE)
        )
        barren = BarrenVariables.from_model(model)
        core = Reduction.from_model(barren.build_core(model))
        if len(barren.variables) > MAX_BARREN_FRACTION * model.n_variables:
            order = None
        self.plan = _plan_mini_buckets(core, options, budget, order, cluster_size)
        check_memory(self.plan.memory / PLAN_MEMORY_FRACTION, memory_limit, "the mini-buckets")
        stop = budget.scale_time_limit(ITERATION_TIME_FRACTION).deadline
        with open_bucket_tree(core, self.plan, budget) as tree:
            mini_buckets = WeightedMiniBuckets(self.plan, tree)
            mini_buckets.tighten_bound(ITERATION_COUNT, budget.deadline, stop)
            log_values = mini_buckets.extract_log_tables(budget.deadline)
        self._proposals = (
            _build_core_proposal(core, self.plan, tree.tables.starts, log_values),
            _build_barren_proposal(model, barren),
        )
        self._core_bound = mini_buckets.bound
        lower_bound = mini_buckets.bound if self.plan.is_exact else -math.inf
        self.log_z_bounds = (
            lower_bound + barren.log_sum_bounds[0],
            mini_buckets.bound + barren.log_sum_bounds[1],
        )
        copy_count = len(self.plan.variables) - len(self.plan.order)
        self.max_trusted_gap = TRUSTED_GAP_PER_COPY * (copy_count + model.n_variables**0.5)
        self._chunk_seconds = CHUNK_SIZE * sum(
            proposal.predict_particle_seconds() for proposal in self._proposals
        )
        weighted_count = np.count_nonzero(self._proposals[0].is_weighted)
        self._overhead_seconds = OVERHEAD_SECONDS + SECONDS_PER_WEIGHTED_STEP * int(weighted_count)
        self.min_run_seconds = self._overhead_seconds + self._chunk_seconds

    def draw_run(
        self, seconds: float, sample_count: int, rng: np.random.Generator, deadline: Deadline
    ) -> Run | None:
        """Run one particle filter."""
        model, log_z = self.compact.model, self._core_bound
        chunk_count = (seconds - self._overhead_seconds) / max(self._chunk_seconds, 1e-9)
        chunk_count = max(1, int(min(chunk_count, self._max_chunk_count)))
        seconds = self._overhead_seconds + chunk_count * self._chunk_seconds
        samples = np.zeros((model.n_variables, CHUNK_SIZE * chunk_count), np.uint16)
        for proposal in self._proposals:
            if (log_mean := run_particle_filter(proposal, samples, rng, deadline)) is None:
                return None
            if log_mean == -math.inf:
                return Run.from_failure(model, seconds)
            log_z += log_mean
        counts = np.zeros(len(model.log_unary))
        count_states(samples, model.state_offsets, counts)
        kept_samples = samples[:, rng.permutation(samples.shape[1])[:sample_count]]
        lower_bound = float(compute_log_values(model, kept_samples[:, :1])[0])
        return Run(log_z, counts / samples.shape[1], kept_samples, seconds, lower_bound)


def _plan_mini_buckets(
    core: Reduction, options: Options, budget: Budget, order: Ints | None, cluster_size: int | None
) -> EliminationPlan:
    """Return the plan of `cluster_size`, or the one with the largest clusters within the limits."""
    if order is None:
        problem = EliminationProblem.from_reduction(core, options, budget, ORDERING_TIME_FRACTION)
        order = problem.improve_order().order
    else:
        order = np.searchsorted(core.free_variables, order[np.isin(order, core.free_variables)])
    order = compute_postorder(core.graph, order)

    def plan_clusters(max_bits: float) -> EliminationPlan:
        return EliminationPlan.from_order(core.graph, order, max_bits, budget.deadline)

    if cluster_size is not None:
        return plan_clusters(min(math.log2(cluster_size), MAX_BITS))
    max_memory = PLAN_MEMORY_FRACTION * get_memory_limit(options)
    max_seconds = budget.get_seconds(DEFAULT_PROPOSAL_SECONDS) / ITERATION_COST_RATIO
    best_plan, low_bits, high_bits = None, -1, MAX_BITS // 2
    while high_bits - low_bits > 1:
        bits = (low_bits + high_bits) // 2
        plan = plan_clusters(bits)
        seconds = plan.seconds * (1 if plan.is_exact else ITERATION_COUNT)
        if seconds > max_seconds or plan.memory > max_memory:
            high_bits = bits
        elif plan.is_exact:
            return plan
        else:
            best_plan, low_bits = plan, bits
    return best_plan or plan


def _build_core_proposal(
    core: Reduction, plan: EliminationPlan, table_starts: Ints, log_values: Floats
) -> Proposal:
    """Sample in reverse elimination order. Only a variable with several clusters has a weight."""
    clusters, variables = plan.clusters, core.free_variables[plan.order]
    is_split = np.bincount(plan.variables, minlength=len(variables)) > 1
    split_clusters = np.flatnonzero(is_split[plan.variables])
    tables = np.append(clusters.inputs, plan.n_factors + 2 * split_clusters + 1)
    ranks = np.append(
        plan.variables.repeat(compute_sizes(clusters.input_offsets)), plan.variables[split_clusters]
    )
    arities = compute_sizes(clusters.scope_offsets)[tables]
    scopes = variables[clusters.scopes[expand_ranges(clusters.scope_offsets[tables], arities)]]
    return Proposal.from_tables(
        core.model.cardinalities,
        variables[::-1],
        is_split[::-1].copy(),
        len(variables) - 1 - ranks,
        table_starts[tables],
        (arities, scopes),
        log_values,
    )


def _build_barren_proposal(model: FactorModel, barren: BarrenVariables) -> Proposal:
    """Sample each barren variable from its unary and its factors, roots first."""
    factors, barren_count = np.flatnonzero(barren.factor_ranks >= 0), len(barren.variables)
    arities = model.arities[factors]
    scopes = model.scope_variables[expand_ranges(model.scope_offsets[factors], arities)]
    unary_starts = len(model.log_tables) + model.state_offsets[barren.variables]
    return Proposal.from_tables(
        model.cardinalities,
        barren.variables[::-1],
        np.ones(barren_count, bool),
        barren_count - 1 - np.append(barren.factor_ranks[factors], np.arange(barren_count)),
        np.append(model.table_starts[factors], unary_starts),
        (np.append(arities, np.ones(barren_count, np.int64)), np.append(scopes, barren.variables)),
        np.append(model.log_tables, model.log_unary),
    )
