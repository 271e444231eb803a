"""Barren variables, which are sampled from their own factor once the other variables have states.

A variable is barren if it is in one factor only, and summing it out of that factor leaves a
constant. In a Bayesian network, removing them repeatedly leaves the ancestors of the evidence.
"""

import numpy as np

from semx.factors.arrays import compute_offsets
from semx.factors.model import FactorModel
from semx.inference.assignments.buckets import Buckets
from semx.inference.assignments.models import apply_observed_states, select_factors
from semx.inference.graph.incidence import compute_slot_factors

# Sums that differ by this fraction count as constant. CPDs in files have six or seven digits.
SUM_TOLERANCE = 1e-6


def split_barren_variables(model: FactorModel) -> tuple[FactorModel, Buckets] | None:
    """Return `model` with its barren variables fixed and their factors removed, and their buckets.

    Returns None if it has none.
    """
    starts, variable_count = model.state_offsets[:-1], model.n_variables
    is_uniform = np.maximum.reduceat(model.log_unary, starts) == np.minimum.reduceat(
        model.log_unary, starts
    )
    is_uniform &= model.log_unary[starts] > -np.inf
    degrees = np.bincount(model.scope_variables, minlength=variable_count)
    # Once a variable has one factor left, the sum of its factors' indices is that factor's index.
    factor_sums = np.zeros(variable_count, np.int64)
    np.add.at(factor_sums, model.scope_variables, compute_slot_factors(model))
    candidates = np.flatnonzero(is_uniform & (degrees == 1)).tolist()
    factors, scopes, tables = [], [], []
    while candidates:
        variable = candidates.pop()
        if degrees[variable] != 1:
            continue
        factor = int(factor_sums[variable])
        scope = model.scope(factor).tolist()
        axis = scope.index(variable)
        table = model.log_table(factor).swapaxes(0, axis)
        if not _has_constant_sum(table):
            continue
        scope[0], scope[axis] = variable, scope[0]
        factors.append(factor)
        scopes.append(scope)
        tables.append(table)
        for neighbor in scope:
            degrees[neighbor] -= 1
            factor_sums[neighbor] -= factor
            if degrees[neighbor] == 1 and is_uniform[neighbor]:
                candidates.append(neighbor)
    if not factors:
        return None
    offsets = compute_offsets(np.array([len(scope) for scope in scopes]))
    flat_scopes = np.concatenate(scopes)
    buckets = Buckets(
        model.cardinalities.copy(),
        flat_scopes[offsets[:-1]],
        offsets[:-1] + 1,
        offsets[1:],
        np.arange(len(factors) + 1),
        np.arange(len(factors)),
        offsets,
        flat_scopes,
        compute_offsets(np.array([table.size for table in tables])),
        np.concatenate(tables, axis=None),
    )
    states = np.full(variable_count, -1)
    states[buckets.variables] = 0
    core = select_factors(model, np.delete(np.arange(model.n_factors), factors))
    return apply_observed_states(core, states), buckets


def _has_constant_sum(log_table: np.ndarray) -> bool:
    """Test whether the sums over the first axis are positive and equal."""
    max_log_value = log_table.max()
    if max_log_value == -np.inf:
        return False
    sums = np.exp(log_table - max_log_value).sum(axis=0)
    return bool(sums.min() >= (1 - SUM_TOLERANCE) * sums.max())
