"""The derivative of the beliefs of BP and TRW at a fixed point (Welling and Teh 2004).

The beliefs are the gradient of the method's log Z, so their Jacobian is symmetric, and a
vector-Jacobian product is the beliefs' response to moving the unaries along the vector ``v``.
Linearizing the update equations gives a linear system for the changes ``m`` of the log messages::

    cavity_if = v_i + sum_g rho_g m_gi - m_fi
    m_fi(x_i) = E_f[sum_{j != i} cavity_jf | x_i] - E_f[sum_{j != i} cavity_jf]

The expectations are under the factor's belief. A *slot state* is a state of a variable in a scope.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.factors.table_entries import compute_entry_offsets, sum_into_tables
from semx.inference.graph.incidence import compute_slot_factors, compute_slot_strides
from semx.inference.graph.structure import find_representative_slots, get_structure
from semx.inference.results import Beliefs

# Below the error of beliefs that converged to the default `tol`.
RELATIVE_TOLERANCE = 1e-9
# Restarts of LGMRES, of 30 iterations each. A factorization costs about as much as these.
PLAIN_RESTART_COUNT = 8
# Restarts with a preconditioner. One is enough if its factorization is complete.
MAX_RESTART_COUNT = 50
# The size of the factorization relative to the matrix, beyond which it drops small entries.
MAX_FILL_FACTOR = 50
# Keeps the system regular on a cycle of deterministic edges, where messages are not unique.
REGULARIZATION = 1e-10


class LinearResponse:
    """The index arrays of the linear system, which depend only on the structure of `model`."""

    def __init__(self, model: FactorModel) -> None:
        self._model, structure = model, get_structure(model)
        variables, slot_factors = model.scope_variables, compute_slot_factors(model)
        self._state_counts = state_counts = model.cardinalities[variables]
        self._slot_offsets = compute_offsets(state_counts)
        self._states = expand_ranges(model.state_offsets[variables], state_counts)
        self._factors = slot_factors.repeat(state_counts)
        # Factors on the same variables are one edge, whose messages belong to the first of them.
        representatives = find_representative_slots(model, structure)
        self._sources = expand_ranges(self._slot_offsets[representatives], state_counts)
        self._is_representative = self._sources == np.arange(len(self._sources))

        self._entry_offsets = compute_entry_offsets(model)
        table_sizes = compute_sizes(self._entry_offsets)[slot_factors]
        local_entries = expand_ranges(np.zeros_like(table_sizes), table_sizes)
        states = local_entries // compute_slot_strides(model).repeat(table_sizes)
        states %= state_counts.repeat(table_sizes)
        entries = self._entry_offsets[slot_factors].repeat(table_sizes) + local_entries
        slot_states = self._slot_offsets[:-1].repeat(table_sizes) + states
        self._incidence = sparse.csr_array(
            (np.ones(len(entries)), (entries, slot_states)),
            shape=(self._entry_offsets[-1], len(self._states)),
        )

    def differentiate_marginals(self, beliefs: Beliefs, gradient: Floats) -> tuple[Floats, Floats]:
        """Return the gradient of ``gradient @ marginals`` for the unaries and the tables."""
        model, states = self._model, self._states
        factor_beliefs = beliefs.compute_factor_beliefs()
        conditionals, slot_marginals = self._compute_conditionals(factor_beliefs)
        factor_weights = beliefs.diagnostics.get("edge_weights", np.ones(model.n_factors))
        weights = factor_weights[self._factors]
        system = _MessageSystem(conditionals, slot_marginals, self._slot_offsets, states, weights)
        messages = system.solve(gradient)
        if messages is None:
            raise IntractableError(
                f"the marginals of {beliefs.method!r} are too sensitive to the potentials to be "
                "differentiated; weaken the couplings, or use method 'exact'"
            )
        log_changes = gradient + np.bincount(states, weights * messages, len(gradient))
        entry_changes = self._incidence @ (log_changes[states] - messages[self._sources])
        return (
            _differentiate_softmax(beliefs.marginals.flat, log_changes, model.state_offsets),
            sum_into_tables(
                model, _differentiate_softmax(factor_beliefs, entry_changes, self._entry_offsets)
            ),
        )

    def _compute_conditionals(self, factor_beliefs: Floats) -> tuple[sparse.csr_array, Floats]:
        """Return the matrix of ``P_f(x_j | x_i)`` for ``j != i``, and each slot's marginal."""
        joints = (self._incidence.T @ self._incidence.multiply(factor_beliefs[:, None])).tocsr()
        marginals = joints.diagonal()
        rows = np.arange(len(marginals)).repeat(np.diff(joints.indptr))
        keep_mask = (rows != joints.indices) & self._is_representative[rows] & (joints.data > 0)
        joints.data = np.divide(
            joints.data, marginals[rows], out=np.zeros(len(rows)), where=keep_mask
        )
        joints.eliminate_zeros()
        return joints, marginals


class _MessageSystem(NamedTuple):
    """The linear system. The arrays have an item for each slot state."""

    conditionals: sparse.csr_array
    marginals: Floats
    slot_offsets: Ints
    states: Ints
    weights: Floats

    def solve(self, gradient: Floats) -> Floats | None:
        """Return the changes of the messages, or None if the solver does not converge."""
        target = self._update_messages(gradient[self.states])
        if not target.any():
            return target
        operator = linalg.LinearOperator(self.conditionals.shape, self._multiply, dtype=np.float64)
        solve = functools.partial(linalg.lgmres, operator, target, rtol=RELATIVE_TOLERANCE)
        messages, failure = solve(maxiter=PLAIN_RESTART_COUNT)
        if failure:
            messages, failure = solve(maxiter=MAX_RESTART_COUNT, M=self._build_preconditioner())
        return None if failure else messages

    def _update_messages(self, cavities: Floats) -> Floats:
        messages = self.conditionals @ cavities
        means = _sum_segments(messages * self.marginals, self.slot_offsets)
        return messages - means.repeat(compute_sizes(self.slot_offsets))

    def _multiply(self, messages: Floats) -> Floats:
        totals = np.bincount(self.states, self.weights * messages)
        updated = self._update_messages(totals[self.states] - messages)
        return (1 + REGULARIZATION) * messages - updated

    def _build_preconditioner(self) -> linalg.LinearOperator | None:
        """Factorize the system, with each state's total as an unknown so that it stays sparse."""
        size, sizes = len(self.states), compute_sizes(self.slot_offsets)
        ones, rows = np.ones(size), np.arange(size)
        to_slots = sparse.csr_array((ones, (rows, np.arange(len(sizes)).repeat(sizes))))
        to_states = sparse.csr_array((ones, (rows, self.states)))
        means = to_slots.T.multiply(self.marginals) @ self.conditionals
        update = self.conditionals - to_slots @ means
        matrix = sparse.block_array(
            [
                [update + (1 + REGULARIZATION) * sparse.eye_array(size), -update @ to_states],
                [-to_states.T.multiply(self.weights), sparse.eye_array(to_states.shape[1])],
            ],
            format="csc",
        )
        try:
            factors = linalg.spilu(matrix, drop_tol=0, fill_factor=MAX_FILL_FACTOR)
        except RuntimeError:  # A pivot is zero.
            return None
        return linalg.LinearOperator(
            (size, size),
            lambda values: factors.solve(np.pad(values, (0, to_states.shape[1])))[:size],
            dtype=np.float64,
        )


def _sum_segments(values: Floats, offsets: Ints) -> Floats:
    return np.add.reduceat(values, offsets[:-1]) if len(values) else values


def _differentiate_softmax(probabilities: Floats, log_changes: Floats, offsets: Ints) -> Floats:
    """Return the change of each distribution when its unnormalized logarithm changes."""
    means = _sum_segments(probabilities * log_changes, offsets)
    return probabilities * (log_changes - means.repeat(compute_sizes(offsets)))
