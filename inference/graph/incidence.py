"""A model's arrays in a form that kernels accept, with an index from variables to factors."""

from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes
from semx.factors.model import FactorModel


class Incidence(NamedTuple):
    """The arrays of `FactorModel` and four index arrays.

    A slot is an index into ``scope_variables``. ``strides`` contains each slot's stride in its
    factor's table, and ``factors`` its factor. The slots of variable ``v`` are
    ``slots[slot_offsets[v] : slot_offsets[v + 1]]``.
    """

    cardinalities: Ints
    state_offsets: Ints
    log_unary: Floats
    scope_offsets: Ints
    scope_variables: Ints
    table_starts: Ints
    log_tables: Floats
    strengths: Floats
    strides: Ints
    factors: Ints
    slot_offsets: Ints
    slots: Ints

    @classmethod
    def from_model(cls, model: FactorModel) -> Incidence:
        """Build the index arrays of `model`."""
        return cls(
            model.cardinalities,
            model.state_offsets,
            model.log_unary,
            model.scope_offsets,
            model.scope_variables,
            model.table_starts,
            model.log_tables,
            model.strengths,
            compute_slot_strides(model),
            compute_slot_factors(model),
            compute_offsets(np.bincount(model.scope_variables, minlength=model.n_variables)),
            np.argsort(model.scope_variables, kind="stable"),
        )


def compute_slot_factors(model: FactorModel) -> Ints:
    """Return the factor index of each slot."""
    return np.arange(model.n_factors).repeat(model.arities)


def compute_slot_strides(model: FactorModel) -> Ints:
    """Return the stride of each slot's axis in its factor's table."""
    return compute_strides(model.cardinalities, model.scope_offsets, model.scope_variables)


def compute_strides(cardinalities: Ints, offsets: Ints, variables: Ints) -> Ints:
    """Return the stride of each of the concatenated scopes' `variables`."""
    arities, strides = compute_sizes(offsets), np.ones(len(variables), np.int64)
    for axis_from_end in range(1, arities.max(initial=0)):
        slots = offsets[1:][arities > axis_from_end] - axis_from_end
        strides[slots - 1] = strides[slots] * cardinalities[variables[slots]]
    return strides
