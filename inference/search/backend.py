"""The `lns` and `branch-and-bound` backends, and the combination of both that `auto` runs."""

import math
from dataclasses import dataclass
from typing import Literal

from semx.factors.arrays import Ints
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.elimination.problem import get_memory_limit
from semx.inference.options import Options
from semx.inference.results import MapResult, is_gap_closed
from semx.inference.search.anytime import AnytimeSearch
from semx.inference.search.feasibility import make_infeasibility_error
from semx.inference.search.incumbent import Incumbent
from semx.inference.search.marginal_map import search_marginal_map
from semx.inference.search.network import SearchNetwork, predict_setup_seconds
from semx.inference.search.prover import Prover
from semx.inference.search.tree.allocation import predict_sweep_seconds, predict_tree_bytes
from semx.inference.unary import make_unary_map_result

type SearchMethod = Literal["lns", "branch-and-bound", "auto"]

# The tree is of use only if one sweep of its root takes at most this fraction of the time.
MAX_SWEEP_TIME_FRACTION = 0.02


@dataclass(frozen=True)
class LargeNeighborhoodSearch:
    """Large neighborhood search (Shaw 1998) with subproblems of bounded treewidth.

    It alternates with simulated annealing, and recombines each local optimum with the incumbent.
    The bound is that of the linear programming relaxation, or a proof by elimination.
    """

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Return the best assignment found, and an upper bound on the optimum."""
        return _solve_model(ModelAnalysis.from_options(model, options), "lns")

    def infer_marginal_map(
        self, model: FactorModel, variables: Ints, options: Options
    ) -> MapResult:
        """Search for the states of `variables`, starting from a MAP assignment."""
        analysis = ModelAnalysis.from_options(model, options)
        return search_marginal_map(analysis, variables, lambda part: _solve_model(part, "lns"))


@dataclass(frozen=True)
class BranchAndBoundSearch:
    """Depth-first branch and bound that shifts costs at each node, with restarts."""

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Return the best assignment found. It has converged only if it is proved optimal."""
        return _solve_model(ModelAnalysis.from_options(model, options), "branch-and-bound")


def _solve_model(analysis: ModelAnalysis, method: SearchMethod) -> MapResult:
    start = make_unary_map_result(analysis.model, method, analysis.options)
    return search_map(analysis, start, method) or start


def search_map(analysis: ModelAnalysis, start: MapResult, method: SearchMethod) -> MapResult | None:
    """Improve the assignment and the bound of `start`; return None if there is no time to begin.

    Raises `ImpossibleEvidenceError` if it proves that no assignment is feasible, and
    `IntractableError` if ``memory_limit`` is too low for `method`.
    """
    model, options, budget = analysis.model, analysis.options, analysis.budget
    if not budget.can_start(predict_setup_seconds(model)) or not (reduction := analysis.reduction):
        return None
    network = SearchNetwork.from_reduction(reduction)
    _check_memory_limit(network, options, method)
    states = network.restrict_assignment(start.assignment)
    incumbent = Incumbent(network, states, start.bound - reduction.log_constant)
    search = AnytimeSearch(incumbent, options, budget)
    if network.variable_count:
        _run_search(search, incumbent, options, method)
    else:
        incumbent.bound = incumbent.log_value
    if incumbent.bound == -math.inf:
        raise make_infeasibility_error()
    assignment = network.expand_assignment(incumbent.states)
    log_value = model.log_value(assignment)
    bound = log_value
    if incumbent.get_gap() > 0:
        bound = max(log_value, incumbent.bound + reduction.log_constant)
    is_optimal = is_gap_closed(log_value, bound)
    return MapResult(
        assignment,
        log_value,
        bound,
        is_optimal or (method != "branch-and-bound" and search.has_stalled()),
        search.round_count,
        method if method != "auto" else "branch-and-bound" if is_optimal else "lns",
        search.get_trace(),
    )


def _check_memory_limit(network: SearchNetwork, options: Options, method: SearchMethod) -> None:
    byte_count, memory_limit = network.penalized_bytes, get_memory_limit(options)
    if method == "branch-and-bound" and network.variable_count:
        byte_count += 2 * predict_tree_bytes(network.arrays)
    if byte_count > memory_limit:
        raise IntractableError(
            f"{method} needs {byte_count} bytes, and memory_limit is {memory_limit:.0f}"
        )


def _run_search(
    search: AnytimeSearch, incumbent: Incumbent, options: Options, method: SearchMethod
) -> None:
    meter, arrays = search.meters[0], incumbent.network.arrays
    memory_limit = get_memory_limit(options) - incumbent.network.penalized_bytes
    is_tree_only, tree_bytes = method == "branch-and-bound", predict_tree_bytes(arrays)
    if not is_tree_only:
        memory_limit /= 2
    max_sweep_seconds = meter.get_remaining_seconds()
    if not is_tree_only and incumbent.log_value > -math.inf:
        max_sweep_seconds *= MAX_SWEEP_TIME_FRACTION
    prover = None
    if 2 * tree_bytes <= memory_limit and predict_sweep_seconds(arrays) <= max_sweep_seconds:
        prover = Prover(incumbent, options, memory_limit, meter, is_branching=method != "lns")
        if method == "lns":
            prover.eliminate_remaining_states()
    if prover or not is_tree_only:
        search.run(prover, None if is_tree_only else memory_limit)
