"""MAP inference by one minimum cut, by QPBO, or by expansion and swap moves."""

import math
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.errors import ImpossibleEvidenceError, IntractableError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.inference.graph_cut.binary_cut import Network, build_network, find_state_pairs
from semx.inference.graph_cut.energy import (
    MAX_FINITE_COST,
    Energy,
    make_edge_error,
    make_factor_error,
)
from semx.inference.graph_cut.min_cut import find_source_side
from semx.inference.graph_cut.move_schedule import run_moves
from semx.inference.graph_cut.moves import count_flow_bytes
from semx.inference.graph_cut.roof_dual import Persistency, RoofDual
from semx.inference.graph_cut.start import (
    DEFAULT_MAX_ITER,
    METHOD,
    START_ITERATIONS,
    get_initial_states,
    run_trws,
)
from semx.inference.options import Options
from semx.inference.results import MapResult, Trace, is_gap_closed
from semx.inference.runtime.threads import Deadline
from semx.inference.unary import make_unary_map_result

# QPBO stores two networks of twice the model's size, and their energy.
ROOF_DUAL_SIZE_FACTOR = 5
# QPBO-I stops when this many rounds together close less than `MIN_GAP_REDUCTION` of the gap.
CONVERGENCE_WINDOW = 3
MIN_GAP_REDUCTION = 0.05


@dataclass(frozen=True)
class GraphCut:
    """MAP inference for models whose factors have at most two variables.

    If each variable has at most two possible states, one minimum cut is exact for submodular log
    tables, and QPBO handles all others::

        theta(0, 0) + theta(1, 1) >= theta(0, 1) + theta(1, 0)

    With more states, an expansion move lets any set of variables switch to one label. The best
    such move is a minimum cut if the costs are a metric, as in a Potts model. Other costs are
    truncated, and swap moves and ICM follow.

    Attributes
    ----------
    require_submodular : bool
        Raise `InvalidOptionError` instead of using QPBO or truncating a move.
    """

    require_submodular: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.require_submodular, bool | np.bool_):
            raise InvalidOptionError(
                f"require_submodular must be True or False, got {self.require_submodular!r}"
            )

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Find the optimal assignment, or one that no move improves."""
        deadline, arities = Deadline(options.time_limit), model.arities
        if (arities > 2).any():
            factor = int(np.argmax(arities > 2))
            raise make_factor_error(model, factor, "has more than two variables")
        _check_memory(model, options, 1)
        # Merging the factors on each pair takes as long as a cut, and is rarely necessary.
        for merge_factors in (False, True) if (arities == 2).all() else (True,):
            energy = Energy.from_model(model, merge_factors)
            if (state_pairs := find_state_pairs(energy)) is None:
                return run_moves(model, options, deadline, self.require_submodular)
            network = build_network(energy, state_pairs)
            if network.is_submodular.all():
                return _run_single_cut(model, energy, state_pairs, network, options, deadline)
        assert state_pairs is not None
        if self.require_submodular:
            raise make_edge_error(model, int(network.is_submodular.argmin()), "is not submodular")
        _check_memory(model, options, ROOF_DUAL_SIZE_FACTOR)
        roof_dual = RoofDual(energy, state_pairs, network.is_submodular)
        return _run_qpbo(model, energy, roof_dual, options, deadline)


def _check_memory(model: FactorModel, options: Options, size_factor: int) -> None:
    byte_count = size_factor * count_flow_bytes(model)
    if options.memory_limit is not None and byte_count > options.memory_limit:
        raise IntractableError(
            f"the flow network needs {byte_count} bytes, and memory_limit is {options.memory_limit}"
        )


def _run_single_cut(
    model: FactorModel,
    energy: Energy,
    state_pairs: Ints,
    network: Network,
    options: Options,
    deadline: Deadline,
) -> MapResult:
    is_second = find_source_side(network.excess, energy.edges, network.residuals, deadline)
    if is_second is None:
        return make_unary_map_result(model, METHOD, options)
    states = np.where(is_second, state_pairs[:, 1], state_pairs[:, 0])
    log_value = model.log_value(states)
    bound = _compute_bound(log_value, network.rounding_error)
    trace = Trace(np.zeros(1), np.array([log_value])) if options.trace else None
    return MapResult(states, log_value, bound, True, 1, METHOD, trace)


def _compute_bound(cut_value: float, rounding_error: float) -> float:
    """Return the upper bound that follows from the log value of a minimum cut."""
    if cut_value == -math.inf and rounding_error < 1:
        raise ImpossibleEvidenceError("every assignment has probability zero")
    bound = cut_value + rounding_error if cut_value > -MAX_FINITE_COST else math.inf
    return cut_value if is_gap_closed(cut_value, bound) else bound


def _run_qpbo(
    model: FactorModel, energy: Energy, roof_dual: RoofDual, options: Options, deadline: Deadline
) -> MapResult:
    if not roof_dual.solve(deadline):
        return make_unary_map_result(model, METHOD, options)
    bound = _compute_bound(roof_dual.relaxed_value, roof_dual.rounding_error)
    states = get_initial_states(model, energy, options)
    if not roof_dual.is_persistent.all():
        used_bytes = ROOF_DUAL_SIZE_FACTOR * count_flow_bytes(model)
        if start := run_trws(model, START_ITERATIONS, used_bytes, options, deadline):
            states = start.assignment
    states = roof_dual.apply_persistent_states(states)
    log_value, rng = model.log_value(states), np.random.default_rng(options.seed)
    gains, log_values, is_converged = [0.0], [log_value], is_gap_closed(log_value, bound)
    while not is_converged and len(gains) < (options.max_iter or DEFAULT_MAX_ITER):
        new_states, gain = roof_dual.improve_states(states, rng, deadline), 0.0
        if (new_value := model.log_value(new_states)) > log_value:
            states, log_value, gain = new_states, new_value, new_value - log_value
        gains.append(gain)
        log_values.append(log_value)
        if deadline.expired():
            break
        min_gain = max(options.tol, MIN_GAP_REDUCTION * (bound - log_value))
        recent_gains = gains[1:][-CONVERGENCE_WINDOW:]
        is_stalled = len(recent_gains) == CONVERGENCE_WINDOW and sum(recent_gains) <= min_gain
        is_converged = is_stalled or is_gap_closed(log_value, bound)
    trace = Trace(np.array(gains), np.array(log_values)) if options.trace else None
    return MapResult(
        *(states, log_value, max(log_value, bound), is_converged, len(gains), METHOD, trace),
        Persistency(roof_dual.is_persistent),
    )
