"""Weighted mini-bucket elimination (Liu and Ihler 2011): an upper bound on log Z.

By Hölder's inequality, if the positive weights w of a variable's mini-buckets sum to 1::

    sum_x prod_c f_c(x) <= prod_c (sum_x f_c(x) ** (1 / w_c)) ** w_c

The bound holds for any such weights, and for any log unaries of the mini-buckets that sum to the
variable's. Both are optimized by fixed-point steps.
"""

from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, compute_offsets, compute_sizes, expand_ranges
from semx.inference.elimination.bucket_tree import BucketTree
from semx.inference.elimination.plan import EliminationPlan
from semx.inference.elimination.rows import MIN_LOG_SHIFT
from semx.inference.runtime.threads import Deadline

# All variables are updated at once, so a full step overshoots.
INITIAL_STEP_SIZE = 0.8
# Multiplies the step size after a step that raised the bound.
STEP_SIZE_DECAY = 0.5
# The step of the log weights per nat of entropy, relative to the step size.
WEIGHT_STEP_RATIO = 1.5
# A smaller weight makes its mini-bucket a maximum, whose beliefs no longer guide the steps.
MIN_WEIGHT = 0.02
# Limits the step for a state that one mini-bucket excludes.
MIN_PROBABILITY = 1e-8
# An iteration that lowers the bound by less than this many nats is the last.
MIN_IMPROVEMENT = 1e-4


@dataclass(frozen=True, eq=False)
class _Parameters:
    """A weight for each cluster, and the clusters' concatenated log unaries."""

    weights: Floats
    unaries: Floats


class WeightedMiniBuckets:
    """The bound of the `plan` of a bucket `tree`. Its methods may raise `TimeLimitError`.

    Attributes
    ----------
    bound : float
        The lowest upper bound on log Z so far.
    """

    def __init__(self, plan: EliminationPlan, tree: BucketTree) -> None:
        self._plan, self._tree, cardinalities = plan, tree, plan.clusters.cardinalities
        self._sizes = cardinalities[plan.variables]
        self._states = expand_ranges(compute_offsets(cardinalities)[plan.variables], self._sizes)
        # The cluster that reads each table. A root's message is read by a last one, of weight 1.
        cluster_count = len(plan.variables)
        self._readers = np.full(len(plan.sizes), cluster_count)
        self._readers[plan.clusters.inputs] = np.arange(cluster_count).repeat(
            compute_sizes(plan.clusters.input_offsets)
        )
        weights = 1 / np.bincount(plan.variables)[plan.variables]
        unaries = weights.repeat(self._sizes) * self._sum_copies(tree.unaries)
        self._best = self._current = _Parameters(weights, unaries)
        self.bound = np.inf

    def tighten_bound(self, iteration_count: int, deadline: Deadline, stop: Deadline) -> None:
        """Run up to `iteration_count` iterations, of which none starts after `stop`."""
        step_size, gradient = INITIAL_STEP_SIZE, None
        for iteration in range(iteration_count + 1):
            bound = self._run_upward_pass(self._current, deadline)
            improvement = self.bound - bound
            if improvement > 0:
                self.bound, self._best = bound, self._current
            is_last = iteration == iteration_count or self._plan.is_exact or stop.expired()
            if is_last or abs(improvement) < MIN_IMPROVEMENT:
                break
            if improvement > 0 or gradient is None:
                gradient = self._run_downward_pass(deadline)
            else:
                step_size *= STEP_SIZE_DECAY
            self._current = self._take_step(*gradient, step_size)

    def extract_log_tables(self, deadline: Deadline) -> Floats:
        """Return the tree's values: the unscaled log factors, unaries and messages of `bound`."""
        if self._current is not self._best:
            self._run_upward_pass(self._best, deadline)
        values, starts, sizes, _ = self._tree.tables
        reader_weights = np.append(self._best.weights, 1)[self._readers]
        # Factors and unaries are small and many, and messages are too large to copy.
        is_input = np.ones(len(sizes), bool)
        is_input[self._plan.messages] = False
        values[: sizes[is_input].sum()] *= reader_weights[is_input].repeat(sizes[is_input])
        for table in np.flatnonzero(~is_input & (reader_weights != 1)):
            values[starts[table] : starts[table] + sizes[table]] *= reader_weights[table]
        return values

    def _sum_copies(self, values: Floats) -> Floats:
        return np.bincount(self._states, values)[self._states]

    def _compute_scales(self, weights: Floats) -> Floats:
        scales = 1 / np.append(weights, 1)[self._readers]
        scales[self._plan.messages] *= weights
        return scales

    def _run_upward_pass(self, parameters: _Parameters, deadline: Deadline) -> float:
        scales = self._compute_scales(parameters.weights)
        return self._tree.compute_log_sum(parameters.unaries, deadline, scales)

    def _run_downward_pass(self, deadline: Deadline) -> tuple[Floats, Floats]:
        """Return the bound's gradient: the clusters' conditional entropies, and their marginals."""
        (values, starts, _, _), plan = self._tree.tables, self._plan
        terms = np.maximum(values[: starts[-1]], MIN_LOG_SHIFT)
        marginals = self._tree.distribute_marginals(deadline)
        terms *= values[: starts[-1]]
        layout, means = np.argsort(starts[:-1]), np.empty(len(plan.sizes))
        means[layout] = np.add.reduceat(terms, starts[layout])
        log_sums = (means / self._compute_scales(self._best.weights))[plan.messages]
        return log_sums - np.bincount(self._readers, means)[:-1], marginals

    def _take_step(self, entropies: Floats, marginals: Floats, step_size: float) -> _Parameters:
        """Move the copies' marginals toward their geometric mean, and equalize their entropies."""
        variables, weights = self._plan.variables, self._best.weights
        state_weights = weights.repeat(self._sizes)
        log_marginals = np.log(np.maximum(marginals, MIN_PROBABILITY))
        shifts = self._sum_copies(state_weights * log_marginals) - log_marginals
        entropies = np.clip(entropies, 0, np.log(self._sizes))
        excess = entropies - np.bincount(variables, weights * entropies)[variables]
        weights = np.maximum(weights * np.exp(-WEIGHT_STEP_RATIO * step_size * excess), MIN_WEIGHT)
        return _Parameters(
            weights / np.bincount(variables, weights)[variables],
            self._best.unaries + step_size * state_weights * shifts,
        )
