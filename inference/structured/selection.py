"""The solvers that `auto` selects for a model with structured factors."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from semx.factors.arrays import compute_sizes
from semx.factors.decomposition import DEFAULT_MAX_TABLE_SIZE
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.inference.budget import GRACE_SECONDS, Budget
from semx.inference.elimination import exact
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.elimination.problem import get_memory_limit
from semx.inference.message_passing.sum_product import DEFAULT_MAX_ITER
from semx.inference.options import Options
from semx.inference.results import Beliefs, LogZKind, MapResult, Marginals
from semx.inference.search.memory import check_message_memory
from semx.inference.structured.cost import predict_iteration_seconds
from semx.inference.structured.decomposed import DecomposedModel
from semx.inference.structured.engine import get_factors, get_layout
from semx.inference.structured.max_product import run_max_product, run_reinforced_max_product
from semx.inference.structured.sampling_check import check_by_sampling
from semx.inference.structured.sum_product import run_sum_product
from semx.inference.structured.treewidth import exceeds_treewidth
from semx.inference.warm_start import encode_one_hot, find_best_states, get_assignment

type Solver[Result] = Callable[[FactorModel, Options], Result]

# Without a time limit, one run of message passing gets the iterations predicted to take this long.
DEFAULT_PASSING_SECONDS = 4.0
# Fewer iterations carry too little information to be of use.
MIN_ITERATIONS = 30
# Building and reducing the decomposition: for each variable of each factor, for each new entry,
# and for each distinct factor that needs a trellis.
DECOMPOSITION_SECONDS_PER_SLOT = 1e-6
DECOMPOSITION_SECONDS_PER_ENTRY = 5e-8
DECOMPOSITION_SECONDS_PER_TRELLIS = 5e-4
# The fraction of a time limit's remainder for a stage that others may follow.
STAGE_TIME_FRACTION = 0.5
# Two fixed points are different modes if a probability differs by more, and a mode with a larger
# probability must not be missed.
MAX_DIFFERENCE = 0.2
# Messages on a forest stop changing altogether, up to rounding.
FOREST_TOLERANCE = 1e-10
# With a larger treewidth, one message of exact inference takes over 8 GiB.
MAX_TREEWIDTH = 30
# Ordering a model with fewer variables in its scopes takes only milliseconds.
MIN_BOUNDED_SLOT_COUNT = 1000
# Annealing does not shrink the clusters of a min-fill order from more entries to a feasible size.
MAX_ANNEALED_CLUSTER_SIZE = 2.0**50
# The sets of messages that exist at once: the result's, and those of a second run.
MESSAGE_COPY_COUNT = 2


def solve_forest(model: FactorModel, options: Options, maximize: bool) -> Any:
    """Return the exact result of message passing on a forest with a large factor, or else None."""
    has_large_factor = any(
        group.table_size > DEFAULT_MAX_TABLE_SIZE for group in get_factors(model).groups
    )
    if not has_large_factor or not get_layout(model, maximize).is_forest:
        return None
    _check_memory(model, options)
    options = Options(time_limit=options.time_limit, trace=options.trace, tol=FOREST_TOLERANCE)
    if maximize:
        return result if (result := run_max_product(model, options)).optimal else None
    beliefs = run_sum_product(model, options)
    return beliefs if beliefs.log_z_kind == LogZKind.EXACT else None


def infer_beliefs(solve_dense: Solver[Beliefs], model: FactorModel, options: Options) -> Beliefs:
    """Compute marginals exactly if that fits the limits, and otherwise by verified BP."""
    budget = Budget.from_time_limit(options.time_limit)
    if beliefs := solve_forest(model, options, maximize=False):
        return beliefs
    if beliefs := _solve_decomposition(solve_dense, model, options, budget, maximize=False):
        return beliefs
    _check_memory(model, options)
    beliefs = run_sum_product(model, _limit_options(model, options, budget, maximize=False))
    if beliefs.converged:
        beliefs = _verify_beliefs(model, beliefs, options, budget)
        if not beliefs.converged:  # There are several modes, which the chains would not weight.
            return beliefs
    return check_by_sampling(model, beliefs, options, budget)


def find_map(solve_dense: Solver[MapResult], model: FactorModel, options: Options) -> MapResult:
    """Find an assignment exactly if that fits the limits, and otherwise by message passing.

    Search on the decomposition follows if the messages fail, or if there is a time limit to use.
    """
    budget = Budget.from_time_limit(options.time_limit)
    if result := solve_forest(model, options, maximize=True):
        return result
    if result := _solve_decomposition(solve_dense, model, options, budget, maximize=True):
        return result
    _check_memory(model, options)
    best = run_max_product(model, _limit_options(model, options, budget, maximize=True))
    if best.optimal or (best.converged and best.feasible and options.time_limit is None):
        return best
    for solve, maximize in (_decode_marginals, False), (run_reinforced_max_product, True):
        if not budget.deadline.expired():
            result = solve(model, _limit_options(model, options, budget, maximize))
            best = _merge_results(best, result)
            if best.converged and best.feasible and options.time_limit is None:
                return best
    if not budget.deadline.expired() and (
        decomposed := _decompose_model(model, options, budget, maximize=True)
    ):
        options = dataclasses.replace(options, warm_start=best if best.feasible else None)
        with contextlib.suppress(IntractableError):  # The decomposition needs more memory.
            best = _merge_results(best, decomposed.solve(solve_dense, options, budget.deadline))
    return best


def _check_memory(model: FactorModel, options: Options) -> None:
    check_message_memory(ModelAnalysis.from_options(model, options), MESSAGE_COPY_COUNT)


def _decode_marginals(model: FactorModel, options: Options) -> MapResult:
    """Return the modes of BP's marginals, which decode a code at more noise than max-product."""
    beliefs = run_sum_product(model, options)
    assignment = get_assignment(model, beliefs)
    is_certain = (
        beliefs.marginals.flat[model.state_offsets[:-1] + assignment].min(initial=1)
        > 1 - MAX_DIFFERENCE
    )
    is_converged = bool(beliefs.converged and is_certain)
    return MapResult(
        assignment, model.log_value(assignment), math.inf, is_converged, beliefs.iterations, "bp"
    )


def _merge_results(first: MapResult, second: MapResult) -> MapResult:
    """Return the better assignment, with the lower bound and the trace of `first`."""
    best = max(second, first, key=lambda result: result.log_value)
    bound = max(best.log_value, min(first.bound, second.bound))
    return dataclasses.replace(best, bound=bound, trace=first.trace)


def _decompose_model(
    model: FactorModel, options: Options, budget: Budget, maximize: bool
) -> DecomposedModel | None:
    """Return the decomposition, or None if it exceeds the limits."""
    seconds = STAGE_TIME_FRACTION * budget.get_seconds(DEFAULT_PASSING_SECONDS) + GRACE_SECONDS
    groups = get_factors(model).groups
    trellis_count = sum(group.table_size > DEFAULT_MAX_TABLE_SIZE for group in groups)
    slot_seconds = DECOMPOSITION_SECONDS_PER_SLOT * len(model.scope_variables)
    if slot_seconds + DECOMPOSITION_SECONDS_PER_TRELLIS * trellis_count > seconds:
        return None
    max_bytes = min(get_memory_limit(options), 8 * seconds / DECOMPOSITION_SECONDS_PER_ENTRY)
    with contextlib.suppress(IntractableError):
        return DecomposedModel.from_model(model, maximize, DEFAULT_MAX_TABLE_SIZE, max_bytes)
    return None


def _solve_decomposition(
    solve_dense: Solver[Any], model: FactorModel, options: Options, budget: Budget, maximize: bool
) -> Any:
    """Return an exact result, or that of `solve_dense` if the model is mostly dense, or None."""
    factors = get_factors(model)
    dense_arities = compute_sizes(factors.dense_set.scope_offsets)
    dense_slot_count = int(dense_arities[dense_arities > 1].sum())
    is_mostly_dense = 2 * dense_slot_count >= len(model.scope_variables) - np.count_nonzero(
        dense_arities == 1
    )
    if (
        not is_mostly_dense
        and len(model.scope_variables) >= MIN_BOUNDED_SLOT_COUNT
        and exceeds_treewidth(model, MAX_TREEWIDTH, options.seed)
    ):
        return None
    decomposed = _decompose_model(model, options, budget, maximize)
    if decomposed is None or (maximize and decomposed.sum_only):
        return None
    added_entry_count = decomposed.dense_model.log_tables.size - factors.log_tables.size
    if is_mostly_dense and added_entry_count <= DEFAULT_MAX_TABLE_SIZE * dense_slot_count:
        with contextlib.suppress(IntractableError):  # Structured messages need less memory.
            return decomposed.solve(solve_dense, options, budget.deadline)
        return None
    result = _solve_exactly(decomposed, options, budget, maximize)
    if maximize:
        return result and decomposed.restore_map_result(result, None)
    return result and decomposed.restore_beliefs(result, solve_dense, options)


def _solve_exactly(
    decomposed: DecomposedModel, options: Options, budget: Budget, maximize: bool
) -> Any:
    """Return the exact result on the dense model, or None if that exceeds the limits."""
    model, options = decomposed.dense_model, dataclasses.replace(options, warm_start=None)
    enumerate_states = exact.find_map_by_enumeration if maximize else exact.infer_by_enumeration
    if result := enumerate_states(model, options):
        return result
    analysis = ModelAnalysis(model, options, budget)
    problem = analysis.min_fill_problem
    if (
        not (problem and problem.plan)
        or problem.plan.cluster_sizes.max(initial=1) > MAX_ANNEALED_CLUSTER_SIZE
    ):
        return None
    return analysis.solve_exactly(
        exact.find_map_by_elimination if maximize else exact.infer_by_elimination
    )


def _limit_options(model: FactorModel, options: Options, budget: Budget, maximize: bool) -> Options:
    """Return the options for one run of message passing."""
    iteration_seconds = get_factors(model).get_cached(predict_iteration_seconds, maximize)
    iteration_count = DEFAULT_PASSING_SECONDS / iteration_seconds
    max_iter = int(min(max(iteration_count, MIN_ITERATIONS), DEFAULT_MAX_ITER))
    time_limit = budget.scale_time_limit(STAGE_TIME_FRACTION).get_time_limit()
    max_iter = options.max_iter or (max_iter if time_limit is None else DEFAULT_MAX_ITER)
    return dataclasses.replace(options, max_iter=max_iter, time_limit=time_limit)


def _verify_beliefs(
    model: FactorModel, beliefs: Beliefs, options: Options, budget: Budget
) -> Beliefs:
    """Restart BP from the least probable states, and mark `beliefs` if they miss a mode.

    The Bethe estimates of log Z give the weights of two fixed points.
    """
    if beliefs.log_z_kind == LogZKind.EXACT:
        return beliefs
    noise = np.random.default_rng(options.seed).random(len(model.log_unary)) * options.tol
    scores = np.where(model.log_unary > -np.inf, noise - beliefs.marginals.flat, -np.inf)
    start = Beliefs(
        Marginals(model, encode_one_hot(model, find_best_states(model, scores))), math.nan
    )
    options = dataclasses.replace(options, warm_start=start, trace=False)
    restart = run_sum_product(model, _limit_options(model, options, budget, maximize=False))
    difference = np.abs(restart.marginals.flat - beliefs.marginals.flat).max()
    weight = math.exp(restart.log_z - np.logaddexp(beliefs.log_z, restart.log_z))
    if not restart.converged or min(difference, weight) <= MAX_DIFFERENCE:
        return beliefs
    best = restart if weight > 1 - MAX_DIFFERENCE else beliefs
    diagnostics = {
        **best.diagnostics,
        "check_failure": f"BP from another start differs by {difference:.2f}",
    }
    return dataclasses.replace(best, converged=False, diagnostics=diagnostics, trace=beliefs.trace)
