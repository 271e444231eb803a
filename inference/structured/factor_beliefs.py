"""Factor beliefs from the messages of belief propagation on a structured model."""

import functools
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, compute_sizes, expand_ranges
from semx.factors.table_entries import compute_entry_offsets
from semx.factors.validation import compute_table_sizes
from semx.inference.results import Marginals
from semx.inference.structured.engine import StructuredState, get_factors, get_layout
from semx.inference.unary import normalize_log_scores


@dataclass(frozen=True, eq=False)
class MessageFactorBeliefs:
    """The ``factor_source`` of `state`."""

    state: StructuredState

    def __call__(self, factor: int) -> Floats:
        state, model, factors = self.state, self.state.model, get_factors(self.state.model)
        factor = range(model.n_factors)[factor]
        scope, group_index = model.scope(factor), factors.group_indices[factor]
        if len(scope) > 1 and group_index < 0:
            assert state.dense_state is not None
            return state.dense_state.compute_factor_belief(factor)
        rows = list(map(Marginals(model, state.log_beliefs).at, scope))
        log_belief = rows[0] if len(scope) == 1 else np.zeros(())
        if len(scope) > 1:
            group, layout = factors.groups[group_index], get_layout(model, state.maximize)
            log_table = group.compute_log_table()
            messages = layout.get_log_messages(group, factor, state.messages)
            cavities = [row - message for row, message in zip(rows, messages, strict=True)]
            log_belief = log_table + functools.reduce(np.add.outer, cavities)
        belief = np.exp(log_belief - log_belief.max())
        return belief / belief.sum()

    def compute_dense(self) -> Floats:
        """Return the concatenated beliefs of the factors that are not structured."""
        state, model, factors = self.state, self.state.model, get_factors(self.state.model)
        dense, arities = factors.dense_set, compute_sizes(factors.dense_set.scope_offsets)
        # A constant 1, the marginals, and the beliefs of the dense engine.
        sources = [np.ones(1), normalize_log_scores(model, state.log_beliefs)[0]]
        starts = np.zeros(len(arities), np.int64)
        variables = dense.scope_variables[dense.scope_offsets[:-1][arities == 1]]
        starts[arities == 1] = 1 + model.state_offsets[variables]
        if state.dense_state is not None:
            offsets = compute_entry_offsets(state.dense_state.pairwise.model)
            starts[arities > 1] = (
                1 + len(model.log_unary) + offsets[factors.dense_factors[arities > 1]]
            )
            sources.append(state.dense_state.compute_factor_beliefs())
        sizes = compute_table_sizes(dense.cardinalities, dense.scope_offsets, dense.scope_variables)
        return np.concatenate(sources)[expand_ranges(starts, sizes)]
