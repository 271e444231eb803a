"""The layout of the working tables: shared between edges, and sparse, wherever possible."""

import itertools

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.inference.graph.adjacency import Indices
from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.graph.sparse_tables import (
    DENSE,
    ENTRY,
    NO_ENTRIES,
    TABLE,
    compress_sparse_tables,
)
from semx.inference.graph.structure import find_unique_rows
from semx.inference.message_passing.kernels.buffers import INDICATOR, pad_size
from semx.inference.message_passing.kernels.distance_tables import mark_distance_tables


def plan_tables(
    pairwise: PairwiseModel, edge_weights: Floats, maximize: bool
) -> tuple[Indices, np.ndarray, np.ndarray]:
    """Return ``table_indices``, ``tables`` and ``entries`` of `MessageBuffers`."""
    structure, starts = pairwise.structure, pairwise.table_starts
    endpoints = structure.graph.endpoints[: 2 * structure.n_pairwise_edges]
    shapes = pairwise.cardinalities[endpoints].reshape(-1, 2)
    scales = pairwise.strengths / edge_weights[: structure.n_pairwise_edges]
    first_edges, table_indices = find_unique_rows(starts, *shapes.T, scales)
    shapes = shapes[first_edges]
    tables = np.zeros(len(first_edges), TABLE)
    tables["source_offset"], tables["scale"] = starts[first_edges], scales[first_edges]
    tables["entry_count"], tables["entry_offset"] = shapes.prod(axis=1), DENSE
    if maximize:
        mark_distance_tables(tables, shapes, pairwise.log_tables)
    entries = compress_sparse_tables(tables, shapes[:, 1], pairwise.log_tables)
    indicator_indices, indicator_tables, indicator_entries = _build_indicator_tables(pairwise)
    indicator_tables["entry_offset"] += len(entries)
    table_indices = np.concatenate([table_indices, len(tables) + indicator_indices])
    tables = np.concatenate([tables, indicator_tables])
    value_offsets = compute_offsets(pad_size(tables["entry_count"].astype(np.int64)))[:-1]
    np.copyto(tables["value_offset"], value_offsets, where=tables["entry_offset"] >= DENSE)
    return table_indices.astype(np.int32), tables, np.concatenate([entries, indicator_entries])


def _build_indicator_tables(pairwise: PairwiseModel) -> tuple[Ints, np.ndarray, np.ndarray]:
    """Return the table index of each factor edge, the sparse tables, and their entries.

    An entry is 1 where the factor node's state agrees with the variable's, and 0 elsewhere.
    """
    structure = pairwise.structure
    variables = structure.graph.endpoints[2 * structure.n_pairwise_edges + 1 :: 2]
    axis_sizes = pairwise.cardinalities[variables].tolist()
    axis_offsets = (structure.factor_edge_offsets - structure.n_pairwise_edges).tolist()
    index_cache: dict[tuple[int, ...], range] = {}
    table_indices: list[int] = []
    entry_arrays: list[np.ndarray] = []
    for support, (start, end) in zip(
        pairwise.supports, itertools.pairwise(axis_offsets), strict=True
    ):
        shape = axis_sizes[start:end]
        key = (id(support), *shape)
        if key not in index_cache:
            index_cache[key] = range(len(entry_arrays), len(entry_arrays) + len(shape))
            for states in np.unravel_index(support, shape):
                entries = np.zeros(1 + len(support), ENTRY)
                entries["value"][0] = -np.inf
                entries["row"][1:], entries["column"][1:] = np.arange(len(support)), states
                entry_arrays.append(entries)
        table_indices += index_cache[key]
    tables = np.zeros(len(entry_arrays), TABLE)
    tables["source_offset"], tables["scale"] = INDICATOR, 1
    tables["entry_count"] = [len(entries) for entries in entry_arrays]
    tables["entry_offset"] = compute_offsets(tables["entry_count"].astype(np.int64))[:-1]
    return np.array(table_indices, np.int64), tables, np.concatenate([NO_ENTRIES, *entry_arrays])
