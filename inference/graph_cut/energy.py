"""The unary and pairwise potentials of a model, as arrays that the kernels of graph cuts accept."""

from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, set_read_only
from semx.factors.errors import InvalidOptionError
from semx.factors.model import FactorModel
from semx.factors.validation import describe_factor
from semx.inference.graph.pairwise import convert_to_pairwise
from semx.inference.graph.structure import get_structure

# Greater costs count as hard zeros, because their sum could overflow.
MAX_FINITE_COST = 1e290


class Energy(NamedTuple):
    """The arrays of `FactorModel` for (m, 2) `edges`, and the sum of the constant factors."""

    cardinalities: Ints
    state_offsets: Ints
    log_unary: Floats
    edges: Ints
    table_starts: Ints
    log_tables: Floats
    strengths: Floats
    log_constant: float

    @classmethod
    def from_model(cls, model: FactorModel, merge_factors: bool) -> Energy:
        """Convert a model of arity at most 2. Unless `merge_factors`, every arity must be 2."""
        if merge_factors:
            pairwise = convert_to_pairwise(model)
            endpoints = set_read_only(pairwise.structure.graph.endpoints.astype(np.int64))
        source = pairwise if merge_factors else model
        return cls(
            *(source.cardinalities, source.state_offsets, source.log_unary),
            (endpoints if merge_factors else model.scope_variables).reshape(-1, 2),
            *(source.table_starts, source.log_tables, source.strengths),
            pairwise.log_constant if merge_factors else 0.0,
        )

    def sum_maxima(self) -> float:
        """Return a loose upper bound: the best unaries, and the best entry of all on each edge."""
        unary_maxima = np.maximum.reduceat(self.log_unary, self.state_offsets[:-1])
        extremes = self.log_tables.min(initial=np.inf), self.log_tables.max(initial=-np.inf)
        entries = np.where(self.strengths < 0, *extremes)
        with np.errstate(over="ignore"):
            return float(unary_maxima.sum() + (entries * self.strengths).sum() + self.log_constant)


def make_edge_error(model: FactorModel, edge: int, reason: str) -> InvalidOptionError:
    """Return the error for an `edge` of the merged energy of `model`."""
    representatives = get_structure(model).representatives
    factor = edge if representatives is None else int(representatives[edge])
    return make_factor_error(model, factor, f"{reason}, and require_submodular is True")


def make_factor_error(model: FactorModel, factor: int, reason: str) -> InvalidOptionError:
    """Return the error for a `factor` that graph cuts cannot represent."""
    factor_description = describe_factor(factor, model.scope(factor), model.names)
    return InvalidOptionError(
        f"graph-cut cannot solve this model: {factor_description} {reason}; use 'auto' or 'trws'"
    )
