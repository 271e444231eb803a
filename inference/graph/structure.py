"""The pairwise graph of a model, which depends only on its scopes.

Factors on the same set of variables form a *group*, whose first factor is its *representative*.
A group on two variables is a *pairwise edge*. A group on more is a *factor node*, whose states are
the entries of its table, with a *factor edge* to each of its variables.
"""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.model import FactorModel
from semx.inference.graph.adjacency import Graph

# Scope arrays up to this size are cheap to hash, so their structure is cached by value. That of
# larger arrays is cached by identity, for their lifetime.
MAX_HASHED_SCOPE_SIZE = 2000
# Enough for the part graphs of every class and view of a detector.
STRUCTURE_CACHE_SIZE = 1024
# One block's part of an iteration must take much longer than dispatching it to a thread.
MIN_BLOCK_SECONDS = 4e-4
# More blocks add separator nodes, and memory bandwidth limits the speedup.
MAX_BLOCKS = 16
# Approximate cost of an iteration, per message and per table entry.
_SECONDS_PER_MESSAGE = 2e-8
_SECONDS_PER_TABLE_ENTRY = 4e-10
# From this many rows on, sorting by a constant column takes longer than detecting it.
_MIN_COLUMN_SCAN_SIZE = 1000


def _make_empty_indices() -> Ints:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Structure:
    """The graph of a model, and the mapping between its factors and edges.

    Attributes
    ----------
    graph : Graph
        Variables precede factor nodes, and pairwise edges precede factor edges. The first
        endpoint of a factor edge is its factor node.
    n_variables, n_pairwise_edges : int
    factor_edge_offsets : (factor nodes + 1,) int64
        The index of each factor node's first edge.
    representatives, groups : (groups,) and (factors,) int64, or None if factor ``e`` is edge ``e``
        Each group's first factor, and each factor's group, which is -1 if its arity is below 2.
    unary_factors, constant_factors, duplicate_factors : int64 arrays
        The factors of arity 1, those of arity 0, and those of a group other than its first.
    cache : dict
        Derived values that depend only on the structure.
    """

    graph: Graph
    n_variables: int
    n_pairwise_edges: int
    factor_edge_offsets: Ints
    representatives: Ints | None = None
    groups: Ints | None = None
    unary_factors: Ints = field(default_factory=_make_empty_indices)
    constant_factors: Ints = field(default_factory=_make_empty_indices)
    duplicate_factors: Ints = field(default_factory=_make_empty_indices)
    cache: dict[str, Any] = field(default_factory=dict)

    @property
    def n_factor_nodes(self) -> int:
        """The number of groups on three or more variables."""
        return len(self.factor_edge_offsets) - 1

    @functools.cached_property
    def group_offsets(self) -> Ints:
        """The index of each group's first edge, followed by the number of edges."""
        return np.concatenate([np.arange(self.n_pairwise_edges), self.factor_edge_offsets])

    def get_factor_weights(self, edge_weights: Floats) -> Floats:
        """Return the weight of each factor's group, or 1 if its arity is below 2."""
        if self.groups is None:
            return edge_weights
        return np.concatenate([edge_weights[self.group_offsets[:-1]], [1.0]])[self.groups]


_identity_cache: dict[int, tuple[tuple[int, int, int], Structure]] = {}


def get_structure(model: FactorModel) -> Structure:
    """Return the structure of `model`, cached for models with the same scopes."""
    offsets, variables, n_variables = model.scope_offsets, model.scope_variables, model.n_variables
    if len(variables) + len(offsets) + n_variables <= MAX_HASHED_SCOPE_SIZE:
        return _build_from_bytes(n_variables, offsets.tobytes(), variables.tobytes())
    max_blocks = _choose_block_count(model)
    key = (n_variables, id(offsets), max_blocks)
    cache_entry = _identity_cache.get(id(variables))
    if cache_entry is None:
        weakref.finalize(variables, _identity_cache.pop, id(variables), None)
    if cache_entry is None or cache_entry[0] != key:
        cache_entry = key, _build_structure(n_variables, offsets, variables, max_blocks)
        _identity_cache[id(variables)] = cache_entry
    return cache_entry[1]


def find_representative_slots(model: FactorModel, structure: Structure) -> Ints:
    """Map each index of ``scope_variables`` to that of its variable in the representative."""
    slots, duplicates = np.arange(len(model.scope_variables)), structure.duplicate_factors
    if structure.groups is None or structure.representatives is None:
        return slots
    arities = model.arities[duplicates]
    keys = np.arange(len(duplicates)).repeat(arities) * model.n_variables

    def sort_slots(factors: Ints) -> Ints:
        factor_slots = expand_ranges(model.scope_offsets[factors], arities)
        return factor_slots[np.argsort(keys + model.scope_variables[factor_slots])]

    representatives = structure.representatives[structure.groups[duplicates]]
    slots[sort_slots(duplicates)] = sort_slots(representatives)
    return slots


def predict_iteration_seconds(message_count: int, table_entry_count: float) -> float:
    """Estimate the duration of one iteration, accurately enough to size blocks and batches."""
    return _SECONDS_PER_MESSAGE * message_count + _SECONDS_PER_TABLE_ENTRY * table_entry_count


def _choose_block_count(model: FactorModel) -> int:
    mean_cardinality = len(model.log_unary) / max(1, model.n_variables)
    table_entry_count = model.n_factors * mean_cardinality**2
    seconds = predict_iteration_seconds(len(model.scope_variables), table_entry_count)
    return min(MAX_BLOCKS, 2 ** int(np.log2(max(1, seconds / MIN_BLOCK_SECONDS))))


@functools.lru_cache(STRUCTURE_CACHE_SIZE)
def _build_from_bytes(n_variables: int, offsets: bytes, variables: bytes) -> Structure:
    return _build_structure(
        n_variables, np.frombuffer(offsets, np.int64), np.frombuffer(variables, np.int64), 1
    )


def _build_structure(
    n_variables: int, offsets: Ints, variables: Ints, max_blocks: int
) -> Structure:
    arities = np.diff(offsets)
    if (arities == 2).all():
        graph = Graph.from_endpoints(n_variables, variables, max_blocks)
        if not graph.has_parallel_edges:
            return Structure(graph, n_variables, len(arities), np.array([len(arities)]))
    groups = np.full(len(arities), -1)
    representatives = np.empty(0, np.int64)
    for arity in np.unique(arities[arities > 1]):
        factors = np.flatnonzero(arities == arity)
        scopes = np.sort(variables[offsets[factors, None] + np.arange(arity)], axis=1)
        first_rows, inverse = find_unique_rows(*scopes.T)
        groups[factors] = len(representatives) + inverse
        representatives = np.concatenate([representatives, factors[first_rows]])
    n_pairwise_edges = int((arities[representatives] == 2).sum())
    factor_degrees = arities[representatives[n_pairwise_edges:]]
    scopes = variables[expand_ranges(offsets[representatives], arities[representatives])]
    factor_nodes = np.repeat(n_variables + np.arange(len(factor_degrees)), factor_degrees)
    factor_edges = np.stack([factor_nodes, scopes[2 * n_pairwise_edges :]], axis=1)
    endpoints = np.append(scopes[: 2 * n_pairwise_edges], factor_edges)
    is_duplicate = groups >= 0
    is_duplicate[representatives] = False
    return Structure(
        Graph.from_endpoints(n_variables + len(factor_degrees), endpoints, max_blocks),
        n_variables,
        n_pairwise_edges,
        n_pairwise_edges + compute_offsets(factor_degrees),
        representatives,
        groups,
        np.flatnonzero(arities == 1),
        np.flatnonzero(arities == 0),
        np.flatnonzero(is_duplicate),
    )


def find_unique_rows(*columns: np.ndarray) -> tuple[Ints, Ints]:
    """Return the first index of each unique row, ascending, and each row's index among those."""
    if len(columns[0]) >= _MIN_COLUMN_SCAN_SIZE:
        columns = tuple(column for column in columns if (column != column[0]).any()) or columns[:1]
    order = np.lexsort(columns)
    is_run_start = np.arange(len(order)) == 0
    for column in columns:
        sorted_column = column[order]
        is_run_start[1:] |= sorted_column[1:] != sorted_column[:-1]
    first_rows = order[is_run_start]
    is_first = np.zeros(len(order), bool)
    is_first[first_rows] = True
    inverse = np.empty_like(order)
    inverse[order] = (np.cumsum(is_first) - 1)[first_rows][np.cumsum(is_run_start) - 1]
    return np.flatnonzero(is_first), inverse
