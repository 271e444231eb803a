"""Proved bounds on the error of marginals, for pairwise models with weak couplings.

A variable's exact marginal is that of the root of its tree of self-avoiding walks (Weitz 2006).
Until a walk can close a cycle, that tree equals the computation tree of BP. So the messages at that
depth are allowed any value, and their ranges are propagated to the root (Ihler 2007).
"""

from collections.abc import Iterator

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.model import FactorModel
from semx.inference.elimination.components import label_components
from semx.inference.elimination.plan import Hypergraph
from semx.inference.graph.pairwise import PairwiseModel, convert_to_pairwise
from semx.inference.results import Beliefs

# The tanh of a greater coupling is too close to 1 to invert accurately.
MAX_COUPLING = 10.0
# No cycle is shorter, since factors on the same pair of variables are merged.
MIN_CYCLE_LENGTH = 3


def iterate_error_bounds(model: FactorModel, beliefs: Beliefs) -> Iterator[Floats]:
    """Yield increasingly tight bounds on each variable's largest error of a probability.

    Yields nothing if `model` has zeros, a coupling above `MAX_COUPLING` or a factor of three or
    more variables. Unless it is binary, `beliefs` must be a fixed point of ``bp``.
    """
    is_binary = bool((model.cardinalities == 2).all())
    is_fixed_point = beliefs.method == "bp" and beliefs.converged
    if model.arities.max(initial=0) > 2 or not (is_binary or is_fixed_point):
        return
    pairwise = convert_to_pairwise(model)
    # A row for the first variable of each edge, and a row for the second.
    endpoints = pairwise.structure.graph.endpoints.reshape(-1, 2).T.astype(np.int64, order="C")
    with np.errstate(invalid="ignore", over="ignore"):  # Zeros give NaN or infinite couplings.
        if is_binary:
            fields, couplings = _convert_to_ising(pairwise, endpoints)
        else:
            fields, couplings = np.zeros(model.n_variables), _bound_couplings(pairwise, endpoints)
    if not (np.abs(couplings) <= MAX_COUPLING).all():
        return
    for lower, upper in _iterate_field_ranges(fields, couplings, endpoints):
        if is_binary:
            means = 2 * beliefs.marginals.flat[1::2] - 1
            yield np.maximum(np.tanh(upper) - means, means - np.tanh(lower)) / 2
        else:
            # A quarter of the Hilbert distance from BP's messages obeys the same recursion.
            yield np.tanh(upper)


def _convert_to_ising(pairwise: PairwiseModel, endpoints: Ints) -> tuple[Floats, Floats]:
    """Return h and J of ``sum h_i s_i + sum J_ij s_i s_j``, for spins of -1 and +1."""
    a, b, c, d = (
        pairwise.log_tables[pairwise.table_starts + entry] * pairwise.strengths / 4
        for entry in range(4)
    )
    fields = (pairwise.log_unary[1::2] - pairwise.log_unary[::2]) / 2
    fields += np.bincount(endpoints[0], (c - a) + (d - b), len(fields))
    fields += np.bincount(endpoints[1], (b - a) + (d - c), len(fields))
    return fields, (a - b) + (d - c)


def _bound_couplings(pairwise: PairwiseModel, endpoints: Ints) -> Floats:
    """Return half of each table's range, which bounds a quarter of its greatest log odds ratio."""
    starts, table_indices = np.unique(pairwise.table_starts, return_inverse=True)
    sizes = np.zeros(len(starts), np.int64)
    np.maximum.at(sizes, table_indices, pairwise.cardinalities[endpoints].prod(axis=0))
    limits = np.column_stack([starts, starts + sizes]).ravel()
    values = np.append(pairwise.log_tables, 0)  # reduceat needs a valid index after the last table.
    ranges = np.maximum.reduceat(values, limits)[::2] - np.minimum.reduceat(values, limits)[::2]
    return ranges[table_indices] * np.abs(pairwise.strengths) / 2


def _iterate_field_ranges(
    fields: Floats, couplings: Floats, endpoints: Ints
) -> Iterator[tuple[Floats, Floats]]:
    """Yield each variable's lowest and highest total field, for each valid depth from 1 upward.

    The message from j to i is ``atanh(tanh(J_ij) tanh(H))``, where H is the total field of j
    without the message from i. It is monotone in H, and lies within ``±J_ij``.
    """

    def add_messages(messages: Floats) -> Floats:
        return fields + np.bincount(endpoints.ravel(), messages.ravel(), len(fields))

    def send_messages(totals: Floats, messages: Floats) -> Floats:
        """Overwrite `messages` with the tanh of the next ones, and swap their direction."""
        np.subtract(totals[endpoints], messages, out=messages)
        return np.multiply(np.tanh(messages, out=messages), slopes, out=messages)[::-1]

    slopes, upper = np.tanh(couplings), np.tile(np.abs(couplings), (2, 1))
    lower = -upper
    for depth in range(1, MIN_CYCLE_LENGTH + 2):
        lower_totals, upper_totals = add_messages(lower), add_messages(upper)
        yield lower_totals, upper_totals
        if depth > MIN_CYCLE_LENGTH or (
            depth == MIN_CYCLE_LENGTH and not _is_bipartite(endpoints, len(fields))
        ):
            return
        extremes = send_messages(lower_totals, lower), send_messages(upper_totals, upper)
        lower, upper = np.arctanh(np.minimum(*extremes)), np.arctanh(np.maximum(*extremes))


def _is_bipartite(endpoints: Ints, variable_count: int) -> bool:
    """Return whether the graph has no odd cycle, which would join two copies of a variable."""
    shifts = np.array([[[0, variable_count]], [[variable_count, 0]]])
    variables = (endpoints.T + shifts).ravel()
    offsets = np.arange(0, len(variables) + 1, 2)
    _, labels = label_components(Hypergraph(np.full(2 * variable_count, 2), offsets, variables))
    return bool((labels[:variable_count] != labels[variable_count:]).all())
