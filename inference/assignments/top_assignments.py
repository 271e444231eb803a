"""`find_top_assignments`: the k most probable assignments, from one max-product pass.

The assignments other than a known one are partitioned by the first variable, in reverse elimination
order, at which they differ from it (Lawler 1972; Nilsson 1998). The max-product messages give the
best value of each part exactly, and its assignment takes one backtracking pass.
"""

from typing import Any, NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.factors.errors import IntractableError
from semx.factors.model import Evidence, VirtualEvidence
from semx.inference.assignments.buckets import Buckets, complete_states, restore_model_states
from semx.inference.assignments.models import convert_to_factor_model
from semx.inference.elimination.bucket_tree import open_bucket_tree
from semx.inference.elimination.deadline import check_deadline
from semx.inference.elimination.problem import EliminationProblem
from semx.inference.options import Options, check_number
from semx.inference.results import MapResult

# The scores that one kernel call computes: tens of milliseconds.
MAX_BATCH_SCORE_COUNT = 2**21
# Completing this many candidates costs about as much as the Python code around the kernel.
MIN_BATCH_SIZE = 32
# Beyond that, a batch is this fraction of the completed count, which bounds the wasted work.
BATCH_FRACTION = 0.25
# The working array, its spare capacity, and the two copies that build the results.
BYTES_PER_STATE = 4 * 8
# A MapResult and its array, without the states.
BYTES_PER_RESULT = 400


class _Candidates(NamedTuple):
    """Parts of the partition. Each has its parent's states after its bucket, and another there."""

    losses: Floats
    parents: Ints
    buckets: Ints
    states: Ints

    def select(self, indices: Any) -> _Candidates:
        return _Candidates._make(array[indices] for array in self)


def find_top_assignments(
    model: Any,
    k: int,
    evidence: Evidence | None = None,
    *,
    virtual_evidence: VirtualEvidence | None = None,
    time_limit: float | None = None,
    memory_limit: int | None = None,
) -> list[MapResult]:
    """Find the `k` most probable assignments exactly.

    Parameters
    ----------
    model : FactorModel, pgmpy network or semx engine
    k : int
    evidence : {variable: state}, optional
    virtual_evidence : {variable: likelihood of each state}, optional
    time_limit, memory_limit
        As for `infer`.

    Returns
    -------
    list of MapResult
        Distinct assignments, best first; fewer than `k` if fewer have positive probability. Ties
        are in an arbitrary, repeatable order. Each ``bound`` is the first ``log_value``.

    Raises
    ------
    ImpossibleEvidenceError
        If the evidence has probability zero.
    IntractableError
        If the junction tree or the results exceed a limit.
    """
    check_number("k", k, 1, integer=True)
    options = Options(time_limit=time_limit, memory_limit=memory_limit)
    model = convert_to_factor_model(model).condition(evidence, virtual_evidence)
    problem = EliminationProblem.from_model(model.decompose(), options)
    if (plan := problem.get_exact_plan()) is None:
        check_deadline(problem.budget.deadline)
        raise IntractableError(
            "find_top_assignments needs a junction tree, and none was found within memory_limit, "
            f"which is {problem.memory_limit / 2**30:.3g} GiB; raise it, or use infer_map"
        )
    with open_bucket_tree(problem.reduction, plan, problem.budget) as tree:
        tree.compute_max_log_value(tree.unaries, problem.budget.deadline)
        buckets = Buckets.from_tree(problem.reduction, plan, tree.tables)
        states, losses = _enumerate_best(buckets, int(k), problem)
    restore_model_states(problem.reduction, states)
    assignments = states[: model.n_variables].T
    max_log_value = model.log_value(assignments[0])
    return [
        MapResult(assignment, max_log_value - loss, max_log_value, iterations=1, method="exact")
        for assignment, loss in zip(assignments, losses.tolist(), strict=True)
    ]


def _enumerate_best(buckets: Buckets, k: int, problem: EliminationProblem) -> tuple[Ints, Floats]:
    """Return the best assignments as columns, and the decrease of each from the best log value."""
    variable_count, bucket_count = len(buckets.cardinalities), len(buckets.variables)
    state_counts = buckets.cardinalities[buckets.variables]
    offsets = compute_offsets(state_counts)
    state_buckets = np.arange(bucket_count).repeat(state_counts)
    max_batch_size = max(1, MAX_BATCH_SCORE_COUNT // max(1, offsets[-1]))
    assignments, losses = np.zeros((1, variable_count), np.int64), np.empty(0)
    batch = _Candidates(np.zeros(1), *np.array([[0], [bucket_count], [0]]))
    pending, states, max_loss = batch.select(slice(0)), assignments.T.copy(), np.inf
    while True:
        score_losses = np.full((len(batch.losses), offsets[-1]), np.inf)
        complete_states(buckets, offsets, batch.buckets, states, score_losses)
        start, stop = len(losses), len(losses) + len(batch.losses)
        _check_limits(problem, stop, variable_count)
        if stop > len(assignments):
            assignments = np.resize(assignments, (2 * stop, variable_count))
        assignments[start:stop], losses = states.T, np.append(losses, batch.losses)
        score_losses += batch.losses[:, None]
        rows, columns = np.nonzero(score_losses < max_loss)
        new_buckets = state_buckets[columns]
        children = (
            score_losses[rows, columns],
            start + rows,
            new_buckets,
            columns - offsets[new_buckets],
        )
        pending = _Candidates._make(map(np.concatenate, zip(pending, children, strict=True)))
        if stop + len(pending.losses) >= k:
            all_losses = np.append(losses, pending.losses)
            max_loss = np.partition(all_losses, k - 1)[k - 1]
            # Among ties at the cutoff, completed assignments take precedence.
            tie_count = (
                k - np.count_nonzero(all_losses < max_loss) - np.count_nonzero(losses == max_loss)
            )
            keep_mask = pending.losses < max_loss
            keep_mask[np.flatnonzero(pending.losses == max_loss)[: max(0, tie_count)]] = True
            pending = pending.select(keep_mask)
        if len(pending.losses) == 0:
            order = np.argsort(losses, kind="stable")[:k]
            return assignments[order].T, losses[order]
        batch_size = max(MIN_BATCH_SIZE, int(BATCH_FRACTION * stop))
        batch_size = min(batch_size, max_batch_size, len(pending.losses))
        order = np.argpartition(pending.losses, batch_size - 1)
        batch, pending = pending.select(order[:batch_size]), pending.select(order[batch_size:])
        states = assignments[batch.parents].T.copy()
        states[buckets.variables[batch.buckets], np.arange(batch_size)] = batch.states


def _check_limits(problem: EliminationProblem, assignment_count: int, variable_count: int) -> None:
    check_deadline(problem.budget.deadline)
    byte_count = assignment_count * (BYTES_PER_RESULT + BYTES_PER_STATE * variable_count)
    if byte_count > problem.memory_limit:
        raise IntractableError(
            f"{assignment_count} assignments of {variable_count} variables exceed memory_limit, "
            f"which is {problem.memory_limit / 2**30:.3g} GiB; lower k or raise memory_limit"
        )
