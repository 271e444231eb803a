"""The rows of a group, solved one at a time by the junction tree of `Exact`.

That implementation stores a ninth of the bytes for each entry and removes impossible states first,
so it is preferable for a large tree that only one or two rows share.
"""

import dataclasses

import numpy as np

from semx.factors.arrays import Ints, expand_ranges
from semx.factors.errors import ImpossibleEvidenceError
from semx.factors.model import FactorModel
from semx.inference.assignments.models import apply_observed_states, select_factors
from semx.inference.budget import Budget
from semx.inference.elimination.exact import Exact
from semx.inference.options import Options
from semx.inference.runtime.threads import Deadline
from semx.inference.tabular.buffers import SOURCE, TARGET, Bindings
from semx.inference.tabular.chunks import Chunk
from semx.inference.tabular.row_kernel import RowData


def solve_rows_separately(
    chunk: Chunk,
    group: int,
    rows: Ints,
    bindings: Bindings,
    data: RowData,
    options: Options,
    deadline: Deadline,
) -> None:
    """Write the results that `run_program` would write for `rows` of one `group` of `chunk`."""
    factor_count, selection = chunk.query.model.n_factors, chunk.selection
    factors = np.flatnonzero(selection.is_kept[group, :factor_count])
    outputs = np.flatnonzero(selection.is_output[group] & (bindings.addresses[:, TARGET] >= 0))
    for row in rows.tolist():
        model = _build_row_model(chunk, group, factors, bindings, row)
        row_options = dataclasses.replace(options, time_limit=Budget(deadline).get_time_limit())
        try:
            if len(data.assignments):
                result = Exact().infer_map(model, row_options)
                data.assignments[row], data.log_values[row] = result.assignment, result.log_value
                continue
            beliefs = Exact().infer(model, row_options)
        except ImpossibleEvidenceError:
            data.log_values[row] = -np.inf
            continue
        if chunk.ranges.is_primary[group]:
            data.log_values[row] = beliefs.log_z
        starts = _get_addresses(bindings, TARGET, row)
        for factor, index in zip(outputs.tolist(), np.searchsorted(factors, outputs), strict=True):
            if factor < factor_count:
                marginal = beliefs.factor_belief(index).ravel()
            else:
                marginal = beliefs.marginals.at(factor - factor_count)
            weight = data.weights[row] * bindings.strengths[factor]
            bindings.targets[starts[factor] : starts[factor] + len(marginal)] += weight * marginal


def _get_addresses(bindings: Bindings, column: int, row: int) -> Ints:
    return bindings.addresses[:, column] + row * bindings.addresses[:, column + 1]


def _build_row_model(
    chunk: Chunk, group: int, factors: Ints, bindings: Bindings, row: int
) -> FactorModel:
    """Return the model of `factors` with the potentials and the evidence of `row`."""
    model, starts = chunk.query.model, _get_addresses(bindings, SOURCE, row)
    table_offset = starts[0] - model.table_starts[0] if model.n_factors else 0
    submodel = dataclasses.replace(
        select_factors(model, factors),
        log_unary=bindings.sources[
            expand_ranges(starts[model.n_factors : -1], model.cardinalities)
        ],
        log_tables=bindings.sources[table_offset : table_offset + len(model.log_tables)],
    )
    # A pruned variable is fixed, so that it does not count in log Z.
    states = bindings.states[row]
    is_free = chunk.selection.is_free[group]
    return apply_observed_states(submodel, np.where(is_free, states, np.maximum(states, 0)))
