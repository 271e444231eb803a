"""The flow network of a choice between two states for each variable (Kolmogorov and Zabih 2004).

A variable takes the second of its two states if its node is on the source side of the cut.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints
from semx.inference.graph_cut.energy import MAX_FINITE_COST, Energy
from semx.inference.runtime.jit import nonallocating_kernel

# A product of unaries can violate submodularity by this much, because of rounding.
ABSOLUTE_SUBMODULARITY_TOLERANCE = 1e-12
# The rounding error of the capacities, relative to the diagonal entries of their table.
RELATIVE_ROUNDING_ERROR = 1e-15


class Network(NamedTuple):
    """The capacities for `MaxFlow`. They represent the energy only if every edge is submodular.

    Attributes
    ----------
    excess, residuals : (n,) and (2 m,) float64
    is_submodular : (m,) bool
    rounding_error : float
        A bound on the loss of a minimum cut from rounding.
    """

    excess: Floats
    residuals: Floats
    is_submodular: NDArray[np.bool_]
    rounding_error: float


def find_state_pairs(energy: Energy) -> Ints | None:
    """Return each variable's first and last possible state, or None if one has more than two."""
    state_pairs = np.empty((len(energy.cardinalities), 2), np.int64)
    is_binary = _fill_state_pairs(energy.log_unary, energy.state_offsets, state_pairs)
    return state_pairs if is_binary else None


def build_network(energy: Energy, state_pairs: Ints) -> Network:
    """Return the network whose cuts select from the (n, 2) `state_pairs`."""
    costs = -energy.log_unary[energy.state_offsets[: len(state_pairs), None] + state_pairs]
    residuals, is_submodular = np.zeros(energy.edges.size), np.empty(len(energy.edges), bool)
    rounding_error = _fill_capacities(energy, state_pairs, costs, residuals, is_submodular)
    if max(costs.max(initial=0), residuals.max(initial=0)) > MAX_FINITE_COST:
        # A hard zero costs more than all finite terms together.
        finite_total = sum(
            np.abs(array[array <= MAX_FINITE_COST]).sum() for array in (costs, residuals)
        )
        costs, residuals = (array.clip(max=1 + 2 * finite_total) for array in (costs, residuals))
    return Network(costs[:, 0] - costs[:, 1], residuals, is_submodular, rounding_error)


@nonallocating_kernel
def _fill_state_pairs(log_unary: Floats, offsets: Ints, state_pairs: Ints) -> bool:
    for variable in range(len(state_pairs)):
        first_state = last_state = state_count = 0
        for state in range(offsets[variable + 1] - offsets[variable]):
            if log_unary[offsets[variable] + state] > -np.inf:
                first_state = first_state if state_count else state
                last_state, state_count = state, state_count + 1
        if state_count > 2:
            return False
        state_pairs[variable, 0], state_pairs[variable, 1] = first_state, last_state
    return True


@nonallocating_kernel
def _fill_capacities(
    energy: Energy,
    state_pairs: Ints,
    costs: Floats,
    residuals: Floats,
    is_submodular: NDArray[np.bool_],
) -> float:
    """Split each edge's costs [[a, b], [c, d]] into unary `costs` and two arcs' `residuals`.

    Returns a bound on the total rounding error.
    """
    log_tables, rounding_error = energy.log_tables, 0.0
    for edge in range(len(energy.edges)):
        i, j, scale = energy.edges[edge, 0], energy.edges[edge, 1], -energy.strengths[edge]
        top_row = energy.table_starts[edge] + state_pairs[i, 0] * energy.cardinalities[j]
        bottom_row = energy.table_starts[edge] + state_pairs[i, 1] * energy.cardinalities[j]
        a = scale * log_tables[top_row + state_pairs[j, 0]]
        b = scale * log_tables[top_row + state_pairs[j, 1]]
        c = scale * log_tables[bottom_row + state_pairs[j, 0]]
        d = scale * log_tables[bottom_row + state_pairs[j, 1]]
        # A row or column of hard zeros excludes a state, so its entries can take any value.
        if min(a, b, c, d) > MAX_FINITE_COST:
            costs[i, 0] = costs[i, 1] = np.inf
            a = b = c = d = 0.0
        if min(a, b) > MAX_FINITE_COST:
            costs[i, 0], a, b = np.inf, c, d
        if min(c, d) > MAX_FINITE_COST:
            costs[i, 1], c, d = np.inf, a, b
        if min(a, c) > MAX_FINITE_COST:
            costs[j, 0], a, c = np.inf, b, d
        if min(b, d) > MAX_FINITE_COST:
            costs[j, 1], b, d = np.inf, a, c
        edge_error = RELATIVE_ROUNDING_ERROR * (abs(a) + abs(d))
        is_submodular[edge] = (
            max(a, d) <= MAX_FINITE_COST
            and a + d - b - c <= edge_error + ABSOLUTE_SUBMODULARITY_TOLERANCE
        )
        if is_submodular[edge]:
            rounding_error += 2 * edge_error
            # Any split that keeps both arcs non-negative is valid. An even one minimizes the flow.
            cost_j = min(max((d - a) / 2, d - c), b - a)
            costs[i, 1] += d - a - cost_j
            costs[j, 1] += cost_j
            residuals[2 * edge] = max(c - d + cost_j, 0.0)
            residuals[2 * edge + 1] = max(b - a - cost_j, 0.0)
    return rounding_error
