"""Partition crossover (Tinos, Whitley and Chicano 2015): the best mixture of two assignments."""

import numpy as np

from semx.factors.arrays import Ints
from semx.inference.elimination.components import label_components
from semx.inference.elimination.plan import Hypergraph
from semx.inference.graph.incidence import Incidence
from semx.inference.search.network import compute_terms


def recombine_assignments(arrays: Incidence, first: Ints, second: Ints) -> Ints:
    """Return an assignment at least as good as both. `arrays` must have finite tables.

    The variables on which the two differ form connected components that share no factor, so each
    component takes the states of the better one, or of `second` in a tie.
    """
    differing_slots = np.flatnonzero((first != second)[arrays.scope_variables])
    variables, factors = arrays.scope_variables[differing_slots], arrays.factors[differing_slots]
    starts = np.flatnonzero(np.diff(factors, prepend=-1))
    graph = Hypergraph(arrays.cardinalities, np.append(starts, len(factors)), variables)
    component_count, labels = label_components(graph)
    unary_gains, factor_gains = map(
        np.subtract, compute_terms(arrays, second), compute_terms(arrays, first), strict=True
    )
    gains = np.bincount(labels, unary_gains, component_count)
    gains += np.bincount(labels[variables[starts]], factor_gains[factors[starts]], component_count)
    return np.where(gains[labels] >= 0, second, first)
