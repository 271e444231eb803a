"""A junction tree with explicit clique tables, calibrated in the log domain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, compute_offsets
from semx.factors.errors import ImpossibleEvidenceError, IntractableError
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.elimination.deadline import check_deadline
from semx.inference.elimination.ordering.min_fill import compute_min_fill_order
from semx.inference.elimination.ordering.search import search_elimination_order
from semx.inference.elimination.plan import MAX_BITS, EliminationPlan, Hypergraph
from semx.inference.elimination.problem import DEFAULT_SEARCH_SECONDS, get_memory_limit
from semx.inference.elimination.rows import MIN_LOG_SHIFT
from semx.inference.options import Options

type Clique = tuple[int, ...]

# The log table, the result, and the temporaries of a reduction.
BYTES_PER_CLIQUE_ENTRY = 32


@dataclass(frozen=True, eq=False)
class CliqueTree:
    """Cliques of a model's variables, children first, and the index of each one's parent or -1."""

    model: FactorModel
    cliques: list[Clique]
    parents: list[int]

    @classmethod
    def from_model(cls, model: FactorModel, options: Options) -> CliqueTree:
        """Triangulate `model`, and keep the maximal cliques."""
        budget, arities = Budget.from_time_limit(options.time_limit), model.arities
        # Planning ignores a variable with one state.
        cardinalities = np.maximum(model.cardinalities, 2)
        offsets = compute_offsets(arities[arities > 0])
        graph = Hypergraph(cardinalities, offsets, model.scope_variables.copy())
        order, ordered_count = compute_min_fill_order(graph, budget.deadline)
        plan = EliminationPlan.from_order(graph, order, MAX_BITS, budget.deadline)
        if ordered_count < len(order) or not plan.is_exact:
            check_deadline(budget.deadline)
            raise IntractableError(f"a clique of the network has over 2**{MAX_BITS} entries")
        max_seconds, memory_limit = budget.get_seconds(DEFAULT_SEARCH_SECONDS), math.inf
        plan = search_elimination_order(
            graph, plan, max_seconds, memory_limit, options.seed, budget.deadline
        )
        return cls(model, *_merge_clusters(plan))

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The pairs of a child's and its parent's index."""
        return [(child, parent) for child, parent in enumerate(self.parents) if parent >= 0]

    def get_sepset(self, child: int) -> Clique:
        """Return the variables that the clique `child` shares with its parent."""
        parent = self.cliques[self.parents[child]] if self.parents[child] >= 0 else ()
        return tuple(variable for variable in self.cliques[child] if variable in parent)

    def compute_log_potentials(self, options: Options) -> list[Floats]:
        """Return a log table for each clique, whose sum is the model's."""
        shapes = [self.model.cardinalities[list(clique)].tolist() for clique in self.cliques]
        byte_count = BYTES_PER_CLIQUE_ENTRY * sum(map(math.prod, shapes))
        if byte_count > (memory_limit := get_memory_limit(options)):
            raise IntractableError(
                f"the cliques need {byte_count / 2**30:.3g} GiB, and memory_limit is "
                f"{memory_limit / 2**30:.3g} GiB"
            )
        tables = [np.zeros(shape) for shape in shapes]
        cliques_by_variable: list[set[int]] = [set() for _ in range(self.model.n_variables)]
        for index, clique in enumerate(self.cliques):
            for variable in clique:
                cliques_by_variable[variable].add(index)
        for scope, log_table in self.model.log_factors():
            candidates = [cliques_by_variable[variable] for variable in scope] or [{0}]
            index = min(set.intersection(*candidates), key=lambda index: tables[index].size)
            tables[index] += _broadcast(log_table, scope, self.cliques[index])
        return tables

    def calibrate(
        self, maximizes: bool, options: Options
    ) -> tuple[float, list[Floats], list[Floats]]:
        """Run the Hugin algorithm (Jensen, Lauritzen and Olesen 1990).

        Returns
        -------
        log_total : float
            log Z or, with `maximizes`, the maximum log value.
        clique_tables, sepset_tables : list of arrays
            The marginal or max-marginal of each clique and of its sepset, divided by the total.
        """
        deadline = Budget.from_time_limit(options.time_limit).deadline
        tables, cliques = self.compute_log_potentials(options), self.cliques
        sepsets = [self.get_sepset(child) for child in range(len(cliques))]
        messages, log_total = [], 0.0
        for child, (parent, sepset) in enumerate(zip(self.parents, sepsets, strict=True)):
            messages.append(_reduce(tables[child], cliques[child], sepset, maximizes))
            if parent >= 0:
                tables[parent] += _broadcast(messages[child], sepset, cliques[parent])
            else:
                log_total += float(messages[child])
            check_deadline(deadline)
        if log_total == -math.inf:
            raise ImpossibleEvidenceError("the model gives every assignment probability 0")
        for child in reversed(range(len(cliques))):
            parent, sepset, belief = self.parents[child], sepsets[child], np.zeros(())
            if parent >= 0:
                belief = _reduce(tables[parent], cliques[parent], sepset, maximizes)
            # Where the message is -inf, so is the belief.
            ratio = belief - np.maximum(messages[child], MIN_LOG_SHIFT)
            tables[child] += _broadcast(ratio, sepset, cliques[child])
            messages[child] = np.exp(belief)
            check_deadline(deadline)
        return log_total, [np.exp(table, out=table) for table in tables], messages


def _merge_clusters(plan: EliminationPlan) -> tuple[list[Clique], list[int]]:
    """Return the cliques and parents that remain when each cluster absorbs a contained parent."""
    offsets, scopes = plan.clusters.scope_offsets.tolist(), plan.clusters.scopes
    cliques: dict[int, Clique] = {}
    parent_ranks, representatives = {}, list(range(len(plan.order)))
    # The largest child of each cluster, as (its message's variable count, its rank).
    largest_children = [(0, 0)] * len(plan.order)
    for rank in range(len(plan.order)):
        unary = plan.n_factors + 2 * rank
        ranks = scopes[offsets[unary] : offsets[unary + 2]]
        message_size, child = largest_children[rank]
        if message_size == len(ranks):
            # It is reinserted to follow the other children of this cluster.
            representatives[rank] = representative = representatives[child]
            cliques[representative] = cliques.pop(representative)
        else:
            cliques[rank] = tuple(sorted(plan.order[ranks].tolist()))
        parent_ranks[representatives[rank]] = parent = int(ranks[1]) if len(ranks) > 1 else -1
        if parent >= 0:
            largest_children[parent] = max(largest_children[parent], (len(ranks) - 1, rank))
    indices = {rank: index for index, rank in enumerate(cliques)}
    parents = [
        indices[representatives[parent_ranks[rank]]] if parent_ranks[rank] >= 0 else -1
        for rank in cliques
    ]
    return list(cliques.values()), parents


def _broadcast(table: Floats, scope: Sequence[int], clique: Clique) -> Floats:
    """Return a view of `table` with an axis for each variable of `clique`."""
    axes = [clique.index(variable) for variable in scope]
    absent_axes = tuple(axis for axis in range(len(clique)) if axis not in axes)
    return np.expand_dims(np.transpose(table, np.argsort(axes)), absent_axes)


def _reduce(log_table: Floats, clique: Clique, sepset: Clique, maximizes: bool) -> Floats:
    """Sum or maximize over the variables outside `sepset`, whose order the result has."""
    others = [axis for axis, variable in enumerate(clique) if variable not in sepset]
    table = log_table.transpose(others + [clique.index(variable) for variable in sepset])
    table = table.reshape(-1, *table.shape[len(others) :])
    maxima = table.max(axis=0)
    if maximizes:
        return maxima
    totals = np.exp(table - np.maximum(maxima, MIN_LOG_SHIFT)).sum(axis=0)
    return maxima + np.log(np.maximum(totals, 1))
