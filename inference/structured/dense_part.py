"""The dense factors of a structured model, which the dense engine updates as one sub-problem."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semx.factors.arrays import Floats, compute_offsets, compute_sizes, expand_ranges
from semx.factors.errors import ImpossibleEvidenceError
from semx.factors.factor_set import FactorSet
from semx.factors.model import FactorModel
from semx.inference.graph.pairwise import convert_to_pairwise
from semx.inference.message_passing.edge_weights.spanning_forests import get_unit_weights
from semx.inference.message_passing.engine import Engine
from semx.inference.message_passing.max_engines import MaxEngine
from semx.inference.message_passing.state import MessageState
from semx.inference.options import Options


@dataclass(frozen=True, eq=False)
class DenseFactors:
    """What remains of `factors` without the structured ones that have variables.

    Attributes
    ----------
    log_unary : (states,) float64 or None
        The sum of the tables of one variable.
    log_constant : float
        The sum of the factors of no variable.
    coupling_factors : FactorSet or None
        The tables of several variables at their indices, and a constant 1 at every other index.
    """

    log_unary: Floats | None
    log_constant: float
    coupling_factors: FactorSet | None

    @cached_property
    def max_magnitude(self) -> float:
        """A bound on the finite log-potentials of `coupling_factors`."""
        if (factors := self.coupling_factors) is None:
            return 0.0
        magnitudes = np.abs(factors.log_tables)
        magnitude = magnitudes.max(initial=0, where=magnitudes < np.inf)
        return float(magnitude) * float(np.abs(factors.strengths).max())


def split_dense_factors(factors: FactorSet) -> DenseFactors:
    """Sort the dense factors by arity. Raises `ImpossibleEvidenceError` for a constant 0."""
    dense = factors.dense_set
    arities = compute_sizes(dense.scope_offsets)
    constants = np.flatnonzero(arities == 0)
    log_constant = float(
        dense.log_tables[dense.table_starts[constants]] @ dense.strengths[constants]
    )
    for group in factors.groups:
        if not group.shape:
            log_constant += len(group.factors) * float(group.compute_log_table())
    if log_constant == -np.inf:
        raise ImpossibleEvidenceError(
            "every assignment has probability zero: a constant factor is 0"
        )
    log_unary = coupling_factors = None
    if len(unaries := np.flatnonzero(arities == 1)):
        variables = dense.scope_variables[dense.scope_offsets[unaries]]
        sizes, state_offsets = dense.cardinalities[variables], compute_offsets(dense.cardinalities)
        values = dense.log_tables[expand_ranges(dense.table_starts[unaries], sizes)]
        values *= dense.strengths[unaries].repeat(sizes)
        states = expand_ranges(state_offsets[variables], sizes)
        log_unary = np.bincount(states, values, state_offsets[-1]).astype(np.float64, copy=False)
    if arities.max(initial=0) > 1:
        all_arities = compute_sizes(factors.scope_offsets)
        keep_mask = (factors.definition_indices < 0) & (all_arities > 1)
        coupling_factors = dataclasses.replace(
            factors,
            scope_offsets=compute_offsets(all_arities * keep_mask),
            scope_variables=factors.scope_variables[keep_mask.repeat(all_arities)],
            table_starts=np.where(keep_mask, factors.table_starts, len(factors.log_tables)),
            log_tables=np.append(factors.log_tables, 0.0),
            definitions=(),
            definition_indices=np.full(len(keep_mask), -1),
        )
    return DenseFactors(log_unary, log_constant, coupling_factors)


class DensePart:
    """Runs the dense engine with unaries that include the messages of the structured factors.

    Attributes
    ----------
    model : FactorModel
        The coupling factors, without unaries.
    engine : Engine
    log_messages, log_beliefs : (states,) float64
        The sum of the dense messages to each variable, and that plus the last unaries.
    """

    def __init__(
        self,
        model: FactorModel,
        options: Options,
        maximize: bool,
        max_magnitude: float,
        initial_state: MessageState | None,
        initial_messages: Floats | None,
    ) -> None:
        self.model, pairwise = model, convert_to_pairwise(model)
        pairwise.max_magnitude, weights = max_magnitude, get_unit_weights(pairwise.structure)
        if not (
            initial_state is not None
            and initial_messages is not None
            and initial_state.has_same_graph(pairwise)
            and initial_state.is_reusable(pairwise, weights, maximize)
        ):
            initial_state, initial_messages = None, np.zeros(len(model.log_unary))
        engine_type = MaxEngine if maximize else Engine
        self.engine = engine_type(pairwise, weights, options, initial_state, maximize)
        self.log_messages = self._previous_messages = self.log_beliefs = initial_messages

    def run_iteration(self, log_unary: Floats, damping: float) -> None:
        """Update every dense message once, under the variables' new `log_unary`."""
        self.log_beliefs = log_beliefs = self.engine.run_with_unary(log_unary, damping)
        self._previous_messages, self.log_messages = self.log_messages, self.log_messages.copy()
        np.subtract(log_beliefs, log_unary, out=self.log_messages, where=log_beliefs > -np.inf)

    def compute_change(self) -> float:
        """Return the last change of `log_messages`, in which divergence to -inf converges."""
        previous, current = self._previous_messages, self.log_messages
        return float(
            (np.abs(current - previous) / (1 + np.abs(current)) / (1 + np.abs(previous))).max()
        )
