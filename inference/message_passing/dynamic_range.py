"""Runs a message-passing method on a model whose log-potentials have extreme magnitudes.

A cavity is a belief minus a message, so a log-potential of -1e30 would absorb every smaller
term that it is added to. Such a model is therefore solved in three steps:

1. Each table and unary is shifted to a maximum of 0, which removes large constants exactly.
2. Entries below a threshold become hard zeros. The assignments that use one have a total mass
   of at most ``exp(entry) * assignment count``. Unless that is negligible beside the result, the
   threshold is lowered and the method runs again.
3. If large entries remain, they determine log Z and which states are plausible, but absorb the
   differences between those states. The marginals are then recomputed on the plausible states.
"""

import dataclasses
import math
import sys
from collections.abc import Callable

import numpy as np

from semx.factors.arrays import Floats, compute_offsets, expand_ranges
from semx.factors.errors import ImpossibleEvidenceError, IntractableError
from semx.factors.model import FactorModel
from semx.factors.validation import compute_table_sizes
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.graph.pairwise import PairwiseModel, convert_to_pairwise
from semx.inference.graph.structure import find_unique_rows
from semx.inference.message_passing.edge_entries import MAX_ENTRIES
from semx.inference.message_passing.kernels.messages import PRECISION_NATS
from semx.inference.options import Options
from semx.inference.results import Beliefs, LogZKind, MapResult, shift_trace
from semx.inference.runtime import simd
from semx.inference.runtime.jit import gil_holding_kernel, inline_jitable

# Up to this magnitude, the rounding error of a message is below the default ``tol``.
MAX_SAFE_MAGNITUDE = 1e7
# Larger magnitudes could overflow when they are summed or divided by an edge weight.
MAX_MAGNITUDE = 1e301
# The next threshold is this multiple of the magnitude that proved relevant.
THRESHOLD_GROWTH = 100
# The rounding error of one message, relative to the largest log-potential.
RELATIVE_ROUNDING_ERROR = 32 * sys.float_info.epsilon
# Marginals with a larger rounding error are reported as not converged.
MAX_MARGINAL_ERROR = 1e-3

type Solver[Result] = Callable[[PairwiseModel, Options, ConvergenceMonitor], Result]


def solve_with_range_control[Result: (Beliefs, MapResult)](
    solve: Solver[Result], model: FactorModel, options: Options, default_max_iter: int
) -> Result:
    """Return the result of `solve` on the pairwise form of `model`, at any finite magnitude.

    Raises
    ------
    IntractableError
        If the result depends on log-potentials below ``-MAX_MAGNITUDE``.
    """
    monitor = ConvergenceMonitor(options, default_max_iter)
    magnitude = bound_magnitude(model.log_unary, model.log_tables, model.strengths)
    if magnitude <= MAX_SAFE_MAGNITUDE:
        pairwise = convert_to_pairwise(model)
        pairwise.max_magnitude = magnitude
        return solve(pairwise, options, monitor)

    deadline = monitor.deadline

    def get_remaining_options() -> Options:
        return dataclasses.replace(options, time_limit=deadline.remaining())

    normalized_model, log_offset = _normalize_model(model)
    log_margin = np.log(model.cardinalities).sum() + PRECISION_NATS
    threshold = MAX_SAFE_MAGNITUDE
    while True:
        truncated_model, magnitude, max_removed = _truncate_model(normalized_model, threshold)
        try:
            pairwise = convert_to_pairwise(truncated_model)
            pairwise.max_magnitude = magnitude
            if magnitude > MAX_SAFE_MAGNITUDE:
                pairwise.rounding_error = RELATIVE_ROUNDING_ERROR * magnitude
            run_options = get_remaining_options()
            result = solve(pairwise, run_options, ConvergenceMonitor(run_options, default_max_iter))
            objective = result.log_z if isinstance(result, Beliefs) else result.log_value
        except ImpossibleEvidenceError:
            if max_removed == -math.inf:
                raise
            objective = -math.inf
        if max_removed == -math.inf or objective > max_removed + log_margin:
            break
        if threshold == MAX_MAGNITUDE:
            raise _make_overflow_error(max_removed)
        relevant_value = min(max_removed, objective) if objective > -math.inf else max_removed
        next_threshold = math.inf if deadline.expired() else -THRESHOLD_GROWTH * relevant_value
        threshold = min(MAX_MAGNITUDE, next_threshold)

    if isinstance(result, MapResult):
        return _restore_map_result(result, pairwise, model, log_offset)  # type: ignore[return-value]
    if pairwise.rounding_error and result.converged:
        result = _refine_marginals(
            result,
            pairwise,
            lambda restricted_model: solve_with_range_control(
                solve, restricted_model, get_remaining_options(), default_max_iter
            ),
        )
    return _restore_beliefs(result, pairwise, model, log_offset)


@gil_holding_kernel
def bound_magnitude(log_unary: Floats, log_tables: Floats, strengths: Floats) -> float:
    """Return an upper bound on the magnitude of the finite log-potentials."""
    table_magnitude = _find_max_magnitude(log_tables) * _find_max_magnitude(strengths)
    return max(_find_max_magnitude(log_unary), table_magnitude)


@inline_jitable
def _find_max_magnitude(values: Floats) -> float:
    vectorized_size, maxima, minima = (
        len(values) & -simd.WIDTH,
        simd.broadcast(0.0),
        simd.broadcast(0.0),
    )
    for index in range(0, vectorized_size, simd.WIDTH):
        value = simd.load(values, index)
        maxima = simd.maximum(maxima, value)
        minima = simd.minimum(minima, simd.select_greater(value, -np.inf, value, 0.0))
    magnitude = max(simd.reduce_max(maxima), -simd.reduce_min(minima))
    for index in range(vectorized_size, len(values)):
        simd.disable_unrolling()
        magnitude = max(magnitude, abs(values[index])) if values[index] > -np.inf else magnitude
    return magnitude


def _normalize_model(model: FactorModel) -> tuple[FactorModel, float]:
    """Return a model whose tables and unaries have a maximum of 0, and the sum of the shifts."""
    sizes = compute_table_sizes(model.cardinalities, model.scope_offsets, model.scope_variables)
    factors, inverse = find_unique_rows(model.table_starts, sizes, model.strengths)
    sizes = sizes[factors]
    with np.errstate(over="ignore"):
        log_tables = model.log_tables[expand_ranges(model.table_starts[factors], sizes)]
        log_tables *= model.strengths[factors].repeat(sizes)
        log_tables, table_shifts = _subtract_maxima(log_tables, sizes)
        log_unary, unary_shifts = _subtract_maxima(model.log_unary, model.cardinalities)
        log_offset = float(table_shifts[inverse].sum() + unary_shifts.sum())
    if log_offset == -math.inf:
        raise _make_overflow_error(min(table_shifts.min(initial=0), unary_shifts.min(initial=0)))
    normalized_model = dataclasses.replace(
        model,
        log_unary=log_unary,
        table_starts=compute_offsets(sizes)[inverse],
        log_tables=log_tables,
        strengths=np.ones(model.n_factors),
    )
    return normalized_model, log_offset


def _subtract_maxima(values: Floats, sizes: np.ndarray) -> tuple[Floats, Floats]:
    """Return `values` minus the maximum of each segment, and the maxima; 0 if one is -inf."""
    maxima = np.maximum.reduceat(values, compute_offsets(sizes)[:-1])
    maxima[maxima == -np.inf] = 0
    return values - maxima.repeat(sizes), maxima


def _truncate_model(model: FactorModel, threshold: float) -> tuple[FactorModel, float, float]:
    """Replace the log-potentials below ``-threshold`` in a normalized `model` with hard zeros.

    Also returns the maximum remaining magnitude, and the maximum removed value.
    """
    values = np.concatenate([model.log_unary, model.log_tables])
    is_removed = values < -threshold
    magnitude = -float(values[~is_removed].min(initial=0))
    max_removed = float(values[is_removed].max(initial=-np.inf))
    values[is_removed] = -np.inf
    log_unary, log_tables = np.split(values, [len(model.log_unary)])
    truncated_model = dataclasses.replace(model, log_unary=log_unary, log_tables=log_tables)
    return truncated_model, magnitude, max_removed


def _refine_marginals(
    beliefs: Beliefs, pairwise: PairwiseModel, solve: Callable[[FactorModel], Beliefs]
) -> Beliefs:
    """Recompute the marginals on the plausible states, or report that they are inaccurate."""
    model, tolerance = pairwise.model, _bound_total_error(pairwise) + PRECISION_NATS
    log_beliefs, _ = _subtract_maxima(beliefs.state.get_log_beliefs(), model.cardinalities)
    restricted_model = _restrict_model(model, log_beliefs >= -tolerance)
    try:
        refined = None if restricted_model is None else solve(restricted_model)
    except ImpossibleEvidenceError:
        refined = None
    # The plausible states contain the optimum only if they attain the same objective.
    if (
        refined is not None
        and refined.converged
        and abs(refined.log_z - beliefs.log_z) <= tolerance
    ):
        return dataclasses.replace(
            beliefs,
            marginals=refined.marginals,
            factor_source=refined.factor_source,
            state=refined.state,
        )
    if pairwise.rounding_error <= MAX_MARGINAL_ERROR:
        return beliefs
    diagnostics = {**beliefs.diagnostics, "rounding_error": pairwise.rounding_error}
    is_exact = beliefs.log_z_kind == LogZKind.EXACT
    log_z_kind = LogZKind.ESTIMATE if is_exact else beliefs.log_z_kind
    return dataclasses.replace(
        beliefs, converged=False, log_z_kind=log_z_kind, diagnostics=diagnostics
    )


def _restrict_model(model: FactorModel, keep_mask: np.ndarray) -> FactorModel | None:
    """Set every log-potential that involves a state outside `keep_mask` to -inf.

    Returns None if that changes nothing, or if the tables, no longer shared, would be too large.
    """
    sizes = compute_table_sizes(model.cardinalities, model.scope_offsets, model.scope_variables)
    if sizes.sum() > MAX_ENTRIES:
        return None
    log_tables = model.log_tables[expand_ranges(model.table_starts, sizes)]
    local_indices = expand_ranges(np.zeros_like(sizes), sizes)
    factors, entry_keep_mask = (
        np.arange(model.n_factors).repeat(sizes),
        np.ones(len(log_tables), bool),
    )
    arities = model.arities[factors]
    for axis_from_end in range(1, arities.max(initial=0) + 1):
        entries = np.flatnonzero(arities >= axis_from_end)
        variables = model.scope_variables[model.scope_offsets[factors[entries] + 1] - axis_from_end]
        local_indices[entries], states = np.divmod(
            local_indices[entries], model.cardinalities[variables]
        )
        entry_keep_mask[entries] &= keep_mask[model.state_offsets[variables] + states]
    if np.isinf(log_tables[~entry_keep_mask]).all() and np.isinf(model.log_unary[~keep_mask]).all():
        return None
    return dataclasses.replace(
        model,
        log_unary=np.where(keep_mask, model.log_unary, -np.inf),
        table_starts=compute_offsets(sizes)[:-1],
        log_tables=np.where(entry_keep_mask, log_tables, -np.inf),
    )


def _bound_total_error(pairwise: PairwiseModel) -> float:
    """Return a bound on the rounding error of a sum with a term for each node and edge."""
    graph = pairwise.structure.graph
    return pairwise.rounding_error * (graph.n_nodes + graph.n_edges)


def _restore_beliefs(
    beliefs: Beliefs, pairwise: PairwiseModel, model: FactorModel, log_offset: float
) -> Beliefs:
    """Convert the `beliefs` of the normalized model to those of `model`."""
    beliefs.state.source_model = model
    if beliefs.log_z_kind == LogZKind.UPPER_BOUND:
        log_offset += _bound_total_error(pairwise) + RELATIVE_ROUNDING_ERROR * abs(log_offset)
    return dataclasses.replace(
        beliefs, log_z=beliefs.log_z + log_offset, trace=shift_trace(beliefs.trace, log_offset)
    )


def _restore_map_result(
    result: MapResult, pairwise: PairwiseModel, model: FactorModel, log_offset: float
) -> MapResult:
    """Convert the `result` of the normalized model to that of `model`."""
    log_value, bound = model.log_value(result.assignment), result.bound
    # Otherwise the bound's error is at the rounding level of the log value itself.
    if not -math.inf < THRESHOLD_GROWTH * result.log_value <= -pairwise.max_magnitude:
        bound += _bound_total_error(pairwise)
    bound = log_value if bound == result.log_value else max(log_value, bound + log_offset)
    return dataclasses.replace(
        result, log_value=log_value, bound=bound, trace=shift_trace(result.trace, log_offset)
    )


def _make_overflow_error(log_value: float) -> IntractableError:
    return IntractableError(
        f"the result depends on log-potentials below {-MAX_MAGNITUDE:g}, such as {log_value:g}, "
        "whose sums overflow; use -inf for a hard zero, or scale the log-potentials down"
    )
