"""Preparation of models: conversion, normalization of CPDs, and removal of factors."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.model import FactorModel
from semx.factors.validation import compute_table_sizes


class CpdColumns(NamedTuple):
    """The conditional distribution that each entry of ``log_tables`` belongs to.

    The model's tables must be consecutive CPDs, each of the first variable in its scope.
    """

    indices: Ints

    @classmethod
    def from_model(cls, model: FactorModel) -> CpdColumns:
        """Number the configurations of each CPD's parents."""
        sizes = compute_table_sizes(model.cardinalities, model.scope_offsets, model.scope_variables)
        state_counts = model.cardinalities[model.scope_variables[model.scope_offsets[:-1]]]
        column_counts = sizes // state_counts
        starts = compute_offsets(column_counts)[:-1]
        return cls(expand_ranges(starts.repeat(state_counts), column_counts.repeat(state_counts)))

    def compute_sums(self, values: Floats) -> Floats:
        """Return, for each entry, the sum of `values` over its distribution."""
        return np.bincount(self.indices, values)[self.indices]


def normalize_cpds(model: FactorModel) -> FactorModel:
    """Return a Bayesian network's model with each rounded distribution scaled to a sum of 1."""
    sums = CpdColumns.from_model(model).compute_sums(np.exp(model.log_tables))
    return dataclasses.replace(model, log_tables=model.log_tables - np.log(sums))


def convert_to_factor_model(model: Any, normalize: bool = False) -> FactorModel:
    """Convert a pgmpy network, or that of an engine. `normalize` applies `normalize_cpds`."""
    if isinstance(model, FactorModel):
        return model
    from pgmpy.models import DiscreteBayesianNetwork

    if hasattr(model, "factor_model"):
        network, factor_model = model.model, model.factor_model
    else:
        network, factor_model = model, FactorModel.from_pgmpy(model)
    is_bayesian = isinstance(network, DiscreteBayesianNetwork)
    return normalize_cpds(factor_model) if normalize and is_bayesian else factor_model


def select_factors(model: FactorModel, factors: Ints) -> FactorModel:
    """Return the model that has all the variables of a dense `model`, but only these `factors`."""
    arities = model.arities[factors]
    return dataclasses.replace(
        model,
        scope_offsets=compute_offsets(arities),
        scope_variables=model.scope_variables[expand_ranges(model.scope_offsets[factors], arities)],
        table_starts=model.table_starts[factors],
        strengths=model.strengths[factors],
    )


def apply_observed_states(model: FactorModel, states: np.ndarray) -> FactorModel:
    """Return `model` conditioned on the state indices `states`, in which -1 is unobserved."""
    is_possible = (states < 0).repeat(model.cardinalities)
    is_possible[(model.state_offsets[:-1] + states)[states >= 0]] = True
    return model.replace_unary(np.where(is_possible, model.log_unary, -np.inf), log=True)
