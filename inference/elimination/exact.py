"""Exact marginals, log Z, MAP and marginal MAP by the junction tree algorithm."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.inference.elimination.bucket_tree import open_bucket_tree
from semx.inference.elimination.enumeration import Enumeration
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.plan import MAX_BITS, EliminationPlan
from semx.inference.elimination.problem import MAX_ANNEALED_FACTOR_COUNT, EliminationProblem
from semx.inference.options import Options
from semx.inference.results import Beliefs, LogZKind, MapResult, Marginals, Trace


@dataclass(frozen=True)
class Exact:
    """The junction tree algorithm, which stores only the messages between clusters.

    It raises `IntractableError` before allocation if they would exceed ``memory_limit``, and when
    ``time_limit`` expires.
    """

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Compute marginals and log Z."""
        if beliefs := infer_by_enumeration(model, options):
            return beliefs
        return infer_by_elimination(EliminationProblem.from_model(model, options))

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Find a most probable assignment."""
        if result := find_map_by_enumeration(model, options):
            return result
        return find_map_by_elimination(EliminationProblem.from_model(model, options))

    def infer_marginal_map(
        self, model: FactorModel, variables: Ints, options: Options
    ) -> MapResult:
        """Find the most probable states of `variables`, with the others summed out."""
        problem = EliminationProblem.from_model(model, options, deferred_variables=variables)
        return find_marginal_map_by_elimination(problem, variables)


def infer_by_enumeration(model: FactorModel, options: Options) -> Beliefs | None:
    """Return the exact beliefs of a tiny model, or None if elimination is preferable."""
    if enumeration := Enumeration.from_model(model, options.memory_limit):
        diagnostics = enumeration.get_diagnostics()
        return _make_beliefs(model, options, *enumeration.compute_marginals(), diagnostics)
    return None


def find_map_by_enumeration(model: FactorModel, options: Options) -> MapResult | None:
    """Return the MAP assignment of a tiny model, or None if elimination is preferable."""
    if enumeration := Enumeration.from_model(model, options.memory_limit):
        log_value = float(enumeration.log_values.max())
        return _make_map_result(options, enumeration.get_best_assignment(), log_value)
    return None


def infer_by_elimination(problem: EliminationProblem) -> Beliefs:
    """Run one upward and one downward sum-product pass."""
    plan = require_exact_plan(problem)
    with open_bucket_tree(problem.reduction, plan, problem.budget) as tree:
        log_z, cluster_marginals = tree.compute_log_z(tree.unaries, problem.budget.deadline)
    marginals, factor_beliefs = tree.expand_marginals(cluster_marginals), tree.get_factor_beliefs()
    return _make_beliefs(
        problem.model, problem.options, log_z, marginals, factor_beliefs, plan.get_diagnostics()
    )


def find_map_by_elimination(problem: EliminationProblem) -> MapResult:
    """Run one upward max-product pass, and backtrack."""
    plan = require_exact_plan(problem)
    with open_bucket_tree(problem.reduction, plan, problem.budget) as tree:
        tree.compute_max_log_value(tree.unaries, problem.budget.deadline)
        assignment = tree.decode_assignment()
    return _make_map_result(problem.options, assignment, problem.model.log_value(assignment))


def find_marginal_map_by_elimination(problem: EliminationProblem, variables: Ints) -> MapResult:
    """Sum out the other variables, then maximize over `variables`, which `problem` must defer.

    This is bucket elimination with a constrained order (Dechter 1999).
    """
    plan = require_exact_plan(problem)
    summed_count = len(plan.order) - problem.deferred_count
    with open_bucket_tree(problem.reduction, plan, problem.budget) as tree:
        log_value = tree.compute_max_log_value(tree.unaries, problem.budget.deadline, summed_count)
        assignment = tree.decode_assignment()[variables]
    return _make_map_result(problem.options, assignment, log_value)


def _make_beliefs(
    model: FactorModel,
    options: Options,
    log_z: float,
    marginals: Floats,
    factor_source: Callable[[int], Floats],
    diagnostics: dict[str, float],
) -> Beliefs:
    return Beliefs(
        Marginals(model, marginals),
        log_z,
        LogZKind.EXACT,
        iterations=1,
        method="exact",
        trace=_make_trace(options, log_z),
        diagnostics=diagnostics,
        factor_source=factor_source,
    )


def _make_map_result(options: Options, assignment: Ints, log_value: float) -> MapResult:
    trace = _make_trace(options, log_value)
    return MapResult(assignment, log_value, log_value, iterations=1, method="exact", trace=trace)


def _make_trace(options: Options, objective: float) -> Trace | None:
    return Trace(np.zeros(1), np.array([objective])) if options.trace else None


def require_exact_plan(problem: EliminationProblem) -> EliminationPlan:
    """Return the plan of `problem` if it is exact and fits, or raise `IntractableError`."""
    if plan := problem.get_exact_plan():
        return plan
    if problem.plan is not None and problem.plan.is_exact:
        requirement = f"{problem.plan.memory / 2**30:.3g} GiB"
    elif problem.plan is None and problem.budget.deadline.expired():
        raise TimeLimitError
    elif len(problem.reduction.factors) > MAX_ANNEALED_FACTOR_COUNT:
        requirement = "more memory than the limit for a single message"
    else:
        requirement = f"over 2**{MAX_BITS} entries"
    raise IntractableError(
        f"the best junction tree found needs {requirement}, and memory_limit is "
        f"{problem.memory_limit / 2**30:.3g} GiB; raise it, or use method 'auto'"
    )
