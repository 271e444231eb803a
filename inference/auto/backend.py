"""The `auto` backend, and its selection of a solver for marginals."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from semx.factors.arrays import Ints
from semx.factors.model import FactorModel
from semx.inference.auto.approximation import approximate_beliefs, count_briefly
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.elimination.components import merge_beliefs
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.exact import (
    find_map_by_enumeration,
    infer_by_elimination,
    infer_by_enumeration,
)
from semx.inference.message_passing.sum_product import BeliefPropagation
from semx.inference.options import Options
from semx.inference.results import Beliefs, MapResult
from semx.inference.search.memory import check_array_memory, check_message_memory
from semx.inference.search.portfolio import find_map, find_marginal_map

# Returns None if it does not apply to the model, or exceeds the limits.
type MarginalSolver = Callable[[ModelAnalysis], Beliefs | None]

# The fraction of a time limit after which an exact pass is abandoned for an approximation.
EXACT_TIME_FRACTION = 0.75


@dataclass(frozen=True)
class Auto:
    """Selects solvers by structure and predicted cost, for each connected component.

    Exact inference runs wherever it fits the limits. Approximate marginals count as converged
    only if an error bound or an independent estimate confirms them. The result's ``method`` names
    the solver.
    """

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Compute marginals and log Z."""
        return infer_by_enumeration(model, options) or _infer_beliefs(
            _start_analysis(model, options)
        )

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Find the best assignment and the lowest bound of all the solvers that run."""
        return find_map_by_enumeration(model, options) or find_map(_start_analysis(model, options))

    def infer_marginal_map(
        self, model: FactorModel, variables: Ints, options: Options
    ) -> MapResult:
        """Find the most probable states of `variables`, with the other variables summed out."""
        return find_marginal_map(_start_analysis(model, options), variables)


def _start_analysis(model: FactorModel, options: Options) -> ModelAnalysis:
    analysis = ModelAnalysis.from_options(model, options)
    check_array_memory(analysis)
    return analysis


def _infer_beliefs(analysis: ModelAnalysis) -> Beliefs:
    for solver in _SOLVERS:
        if beliefs := solver(analysis):
            return beliefs
    return approximate_beliefs(analysis)


def _solve_large_forest(analysis: ModelAnalysis) -> Beliefs | None:
    if not analysis.is_large_forest():
        return None
    check_message_memory(analysis, 1)
    return BeliefPropagation().infer(analysis.model, analysis.get_options())


def _solve_components(analysis: ModelAnalysis) -> Beliefs | None:
    split = analysis.solve_components(_infer_beliefs, analysis.options.warm_start)
    return split and merge_beliefs(*split)


def _run_junction_tree(analysis: ModelAnalysis) -> Beliefs | None:
    if analysis.problem is None:
        return None
    problem = analysis.problem.scale_time_limit(EXACT_TIME_FRACTION)
    time_limit = problem.budget.get_time_limit()
    if problem.get_exact_plan(analysis.get_exact_seconds() if time_limit is None else time_limit):
        with contextlib.suppress(TimeLimitError):
            return infer_by_elimination(problem)
    return None


# The first solver that returns a result decides. `approximate_beliefs` is the fallback.
_SOLVERS: tuple[MarginalSolver, ...] = (
    _solve_large_forest,
    _solve_components,
    count_briefly,
    _run_junction_tree,
)
