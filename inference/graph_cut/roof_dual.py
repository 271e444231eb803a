"""Roof duality, or QPBO, for two states and any tables (Kolmogorov and Rother 2007).

Each variable gets a second copy with its states swapped. An edge that is not submodular joins one
endpoint to the other's second copy, which makes it submodular. Half the optimum of this doubled
model bounds the optimum. Where the two copies of a variable agree, their state is *persistent*:
some optimal assignment has all these states.
"""

import math
import sys
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Ints, set_read_only
from semx.inference.graph_cut.binary_cut import Network, build_network
from semx.inference.graph_cut.energy import Energy
from semx.inference.graph_cut.min_cut import MaxFlow
from semx.inference.runtime.threads import Deadline

# Capacities above this multiple of the median are penalties, which a minimum cut rarely saturates.
MAX_EXACT_CAPACITY_RATIO = 2**10
# The other capacities keep this many bits, which leaves some for their sums.
CAPACITY_BITS = 49


@dataclass(frozen=True, eq=False)
class Persistency:
    """The ``state`` of a QPBO result: some optimum agrees with it wherever `is_persistent`."""

    is_persistent: NDArray[np.bool_]


class RoofDual:
    """The doubled model of `energy`, for (n, 2) `state_pairs` and a mask of submodular edges.

    Attributes
    ----------
    relaxed_value : float
        Half the doubled model's optimum. `solve` sets this and the next two attributes.
    rounding_error : float
        The optimum is at most this much above `relaxed_value`.
    is_persistent : (n,) bool
    """

    def __init__(self, energy: Energy, state_pairs: Ints, is_submodular: NDArray[np.bool_]) -> None:
        variable_count, edges = len(state_pairs), energy.edges.copy()
        edges[~is_submodular, 1] += variable_count
        edges = np.concatenate([edges, (edges + variable_count) % (2 * variable_count)])
        self._energy = energy._replace(
            cardinalities=_repeat_twice(energy.cardinalities),
            state_offsets=_repeat_twice(energy.state_offsets[:-1]),
            edges=set_read_only(edges),
            table_starts=_repeat_twice(energy.table_starts),
            strengths=_repeat_twice(energy.strengths),
        )
        self._state_pairs = np.concatenate([state_pairs, state_pairs[:, ::-1]])
        self._network = _round_network(build_network(self._energy, self._state_pairs))
        self._max_flow = MaxFlow(2 * variable_count, edges)
        self._nodes = np.arange(2 * variable_count)

    def solve(self, deadline: Deadline) -> bool:
        """Compute the bound and the persistent states, or return False at `deadline`."""
        excess, residuals, _, self.rounding_error = self._network
        self._max_flow.merge_excess(excess, residuals, self._nodes, np.ones(len(excess), bool))
        self._max_flow.start_search(excess, self._nodes)
        if not self._max_flow.augment_flow(excess, residuals, deadline):
            return False
        energy = self._energy
        self._relaxed_states = states = self._get_states()
        first, second = energy.edges.T
        entries = (
            energy.table_starts + states[first] * energy.cardinalities[second] + states[second]
        )
        with np.errstate(over="ignore"):
            unary_sum = (energy.log_unary[energy.state_offsets + states] / 2).sum()
            edge_sum = (energy.log_tables[entries] * energy.strengths / 2).sum()
            self.relaxed_value = float(unary_sum + edge_sum + energy.log_constant)
        self.is_persistent = np.equal(*states.reshape(2, -1))
        return True

    def apply_persistent_states(self, states: Ints) -> Ints:
        """Return `states` with the persistent ones replaced, which never lowers the log value."""
        return np.where(self.is_persistent, self._relaxed_states[: len(states)], states)

    def improve_states(self, states: Ints, rng: np.random.Generator, deadline: Deadline) -> Ints:
        """Return an assignment at least as good as `states`, by QPBO-I (Rother et al. 2007).

        In random order, each variable that is still undecided is fixed at its current state, and
        those that become persistent take their new states.
        """
        variable_count = len(states)
        variables = rng.permutation(np.flatnonzero(~self.is_persistent))
        is_first_state = states[variables] == self._state_pairs[variables, 0]
        pairs = variables[:, None] + variable_count * np.column_stack(
            [is_first_state, ~is_first_state]
        )
        excess, residuals = self._network.excess.copy(), self._network.residuals.copy()
        self._max_flow.start_search(excess, self._nodes)
        if not self._max_flow.augment_flow(excess, residuals, deadline, pairs):
            return states
        first_copy, second_copy = self._get_states().reshape(2, -1)
        return np.where(first_copy == second_copy, first_copy, states)

    def _get_states(self) -> Ints:
        first_states, second_states = self._state_pairs.T
        return np.where(self._max_flow.get_source_side(), second_states, first_states)


def _round_network(network: Network) -> Network:
    """Make the doubled `network` exactly symmetric, and round it so that flows are exact.

    By symmetry, many cuts are tied. Only the smallest source side never has both copies of a
    variable, and a rounding error in the flow would select another one.
    """
    excess, residuals = network.excess.reshape(2, -1), network.residuals.reshape(2, -1, 2)
    mirrored = -excess[::-1], residuals[::-1, :, ::-1]
    values = np.concatenate([excess, residuals], axis=None) + np.concatenate(mirrored, axis=None)
    values /= 2
    magnitudes, rounding_error = np.abs(values[values != 0]), network.rounding_error
    if len(magnitudes):
        is_exact = magnitudes <= MAX_EXACT_CAPACITY_RATIO * np.median(magnitudes)
        exponent = math.frexp(magnitudes[is_exact].max())[1] - CAPACITY_BITS
        unit = math.ldexp(1, max(exponent, sys.float_info.min_exp))
        is_rounded = np.abs(values) < 2**CAPACITY_BITS * unit
        errors = np.rint(values[is_rounded] / unit) * unit - values[is_rounded]
        values[is_rounded] += errors
        rounding_error += float(np.abs(errors).sum())
    return Network(
        values[: excess.size], values[excess.size :], network.is_submodular, rounding_error
    )


def _repeat_twice[Array: np.ndarray](array: Array) -> Array:
    return set_read_only(np.tile(array, 2))  # type: ignore[return-value]
