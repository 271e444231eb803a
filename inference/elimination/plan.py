"""The clusters that an elimination order creates, and their predicted cost.

Eliminating a variable joins the tables that contain it into a cluster, which sends one message over
its other variables. A cluster that would exceed a size limit is split into mini-buckets (Dechter
and Rish 2003), each with a copy of the variable.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_sizes
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.simd import WIDTH
from semx.inference.runtime.threads import Deadline

# log2 of the maximum cluster size. No reordering makes a larger cluster fit in memory.
MAX_BITS = 64
# The kernel's row length, unless one variable has more states. It amortizes the cost of a row.
MAX_ROW_LENGTH = 512
# Absorbs rounding in sums of log2(states).
BITS_TOLERANCE = 1e-6
# Computing one cluster entry on one AMD EPYC core. Fixed costs keep decisions reproducible.
SECONDS_PER_CLUSTER_ENTRY = 2.5e-9
# Writing and reading one entry of a stored table.
SECONDS_PER_STORED_ENTRY = 5e-9
# The fixed cost of indexing one table.
SECONDS_PER_TABLE = 3e-7
# Gathering one factor entry into elimination order.
SECONDS_PER_FACTOR_ENTRY = 4e-8
# Gathering the factors temporarily allocates this many arrays of their size.
FACTOR_COPY_COUNT = 5
# Scope entries that planning scans between deadline checks: tens of milliseconds.
DEADLINE_CHECK_SLOTS = 2**23


class Hypergraph(NamedTuple):
    """Variables of two or more states, and scopes of one or more variables."""

    cardinalities: Ints
    offsets: Ints
    variables: Ints


class Clusters(NamedTuple):
    """A forest of clusters, children first. Variables are numbered in elimination order.

    The tables are the m factors, then for cluster ``c`` its unary ``m + 2c`` and its message
    ``m + 2c + 1``. Scopes are sorted, so every input of a cluster starts with its variable.
    """

    cardinalities: Ints
    scope_offsets: Ints
    scopes: Ints
    input_offsets: Ints
    inputs: Ints


@dataclass(frozen=True, eq=False)
class EliminationPlan:
    """An elimination order with its clusters.

    ``sizes`` counts each table's entries, and ``axes`` is the permutation of the hypergraph's
    ``variables`` that sorts each scope.
    """

    order: Ints
    clusters: Clusters
    sizes: Floats
    n_factors: int
    axes: Ints

    @classmethod
    def from_order(
        cls,
        graph: Hypergraph,
        order: Ints,
        max_bits: float = MAX_BITS,
        deadline: Deadline | None = None,
    ) -> EliminationPlan:
        """Plan clusters of at most ``2 ** max_bits`` entries, or of one larger factor.

        Raises `TimeLimitError` if `deadline` expires.
        """
        variable_count, arities = len(order), compute_sizes(graph.offsets)
        factor_count = len(arities)
        rank = np.empty(variable_count, np.int64)
        rank[order] = np.arange(variable_count)
        factor_keys = np.repeat(np.arange(factor_count) * variable_count, arities)
        # Each cluster of a variable consumes a different factor of it, unless it has only one.
        max_cluster_count = int(
            np.maximum(np.bincount(graph.variables, minlength=variable_count), 1).sum()
        )
        max_scope_size = min(variable_count, max(math.ceil(max_bits), int(arities.max(initial=1))))
        clusters = Clusters(
            graph.cardinalities[order],
            np.empty(factor_count + 2 * max_cluster_count + 1, np.int64),
            np.empty(len(factor_keys) + max_cluster_count * max_scope_size, np.int64),
            np.zeros(max_cluster_count + 1, np.int64),
            np.empty(factor_count + 2 * max_cluster_count, np.int64),
        )
        clusters.scope_offsets[: factor_count + 1] = graph.offsets
        axes = np.argsort(factor_keys + rank[graph.variables], kind="stable")
        clusters.scopes[: len(axes)] = rank[graph.variables[axes]]
        sizes = np.empty(factor_count + 2 * max_cluster_count)
        bits, max_bits = np.log2(clusters.cardinalities), max_bits + BITS_TOLERANCE
        last_cluster, bucket_heads = np.full(variable_count, -1), np.full(variable_count, -1)
        next_table, cursor = np.empty(len(sizes), np.int64), np.zeros(2, np.int64)
        while not fill_buckets(
            clusters,
            factor_count,
            bits,
            max_bits,
            sizes,
            last_cluster,
            bucket_heads,
            next_table,
            cursor,
        ):
            if deadline is not None and deadline.expired():
                raise TimeLimitError
        cluster_count = int(cursor[0])
        table_count = factor_count + 2 * cluster_count
        trimmed_clusters = Clusters(
            clusters.cardinalities,
            clusters.scope_offsets[: table_count + 1].copy(),
            clusters.scopes[: clusters.scope_offsets[table_count]].copy(),
            clusters.input_offsets[: cluster_count + 1].copy(),
            clusters.inputs[: clusters.input_offsets[cluster_count]].copy(),
        )
        return cls(order, trimmed_clusters, sizes[:table_count].copy(), factor_count, axes)

    @property
    def unaries(self) -> slice:
        """The table indices of the clusters' unaries."""
        return slice(self.n_factors, len(self.sizes), 2)

    @property
    def messages(self) -> slice:
        """The table indices of the clusters' messages."""
        return slice(self.n_factors + 1, len(self.sizes), 2)

    @cached_property
    def variables(self) -> Ints:
        """The variable that each cluster eliminates."""
        return self.clusters.scopes[self.clusters.scope_offsets[self.unaries]]

    @cached_property
    def cluster_sizes(self) -> Floats:
        """The number of entries in each cluster. They are computed, but never stored."""
        return self.sizes[self.unaries] * self.sizes[self.messages]

    @property
    def is_exact(self) -> bool:
        """Whether no cluster was split."""
        return len(self.variables) == len(self.order)

    @cached_property
    def seconds(self) -> float:
        """The predicted time of one upward and one downward pass."""
        factor_entries = self.sizes[: self.n_factors].sum()
        entry_counts = self.cluster_sizes.sum(), self.sizes.sum(), factor_entries
        return float(_predict_seconds(*entry_counts, len(self.sizes)))

    def predict_component_costs(self, labels: Ints) -> tuple[Floats, Floats]:
        """Return each component's part of `seconds` and of `memory`, without the workspace.

        `labels` contains the component index of each variable of the hypergraph.
        """
        cluster_labels = labels[self.order[self.variables]]
        scope_starts = self.clusters.scope_offsets[: self.n_factors]
        factor_labels = labels[self.order[self.clusters.scopes[scope_starts]]]
        table_labels = np.concatenate([factor_labels, cluster_labels.repeat(2)])
        stored_entries = np.bincount(table_labels, self.sizes)
        table_counts = np.bincount(table_labels)
        factor_entries = np.bincount(factor_labels, self.sizes[: self.n_factors], len(table_counts))
        cluster_entries = np.bincount(cluster_labels, self.cluster_sizes)
        seconds = _predict_seconds(cluster_entries, stored_entries, factor_entries, table_counts)
        return seconds, 8 * (stored_entries + FACTOR_COPY_COUNT * factor_entries)

    @cached_property
    def scratch_size(self) -> float:
        """The maximum total size of a cluster's inputs, excluding those of the cluster's size."""
        offsets, sizes = self.clusters.input_offsets, self.sizes[self.clusters.inputs]
        sizes[sizes == np.repeat(self.cluster_sizes, compute_sizes(offsets))] = 0
        return float(np.add.reduceat(sizes, offsets[:-1]).max(initial=0))

    @cached_property
    def workspace_sizes(self) -> tuple[float, float]:
        """Upper bounds on the sizes of `Workspace.row_indices` and `Workspace.products`."""
        cardinalities, offsets, scopes, input_offsets, _ = self.clusters
        last_cardinalities = cardinalities[scopes[offsets[1:][self.messages] - 1]]
        row_lengths = (
            np.minimum(self.sizes[self.messages], np.maximum(last_cardinalities, MAX_ROW_LENGTH))
            + WIDTH
        )
        input_counts = compute_sizes(input_offsets)
        group_counts = np.minimum(input_counts, compute_sizes(offsets)[self.messages] + 1) + 1
        block_sizes = group_counts * self.sizes[self.unaries] * row_lengths
        return float((input_counts * row_lengths).max(initial=0)), float(block_sizes.max(initial=0))

    @cached_property
    def memory(self) -> float:
        """The predicted peak size of all tables, in bytes."""
        row_index_count, block_entry_count = self.workspace_sizes
        copied_entries = FACTOR_COPY_COUNT * self.sizes[: self.n_factors].sum()
        return 8 * float(
            self.sizes.sum()
            + self.scratch_size
            + copied_entries
            + row_index_count
            + 2 * block_entry_count
        )

    def get_diagnostics(self) -> dict[str, float]:
        """Return the values that a result reports as its ``diagnostics``."""
        return {
            "largest_cluster": float(self.cluster_sizes.max(initial=1)),
            "copies": len(self.variables) - len(self.order),
            "memory": self.memory,
        }


def _predict_seconds(
    cluster_entries: Any, stored_entries: Any, factor_entries: Any, table_count: Any
) -> Any:
    """Apply the cost model to numbers, or to arrays with an item for each component."""
    seconds = (
        SECONDS_PER_CLUSTER_ENTRY * cluster_entries + SECONDS_PER_STORED_ENTRY * stored_entries
    )
    return seconds + SECONDS_PER_FACTOR_ENTRY * factor_entries + SECONDS_PER_TABLE * table_count


@nonallocating_kernel
def fill_buckets(
    clusters: Clusters,
    factor_count: int,
    bits: Floats,
    max_bits: float,
    sizes: Floats,
    last_cluster: Ints,
    bucket_heads: Ints,
    next_table: Ints,
    cursor: Ints,
) -> bool:
    """Build clusters until the next deadline check, and return whether all are built.

    `cursor` is the next (cluster, variable). Each bucket is a linked list in `bucket_heads` and
    `next_table`.
    """
    cardinalities, offsets, scopes, input_offsets, inputs = clusters
    cluster, variable, slot_count = cursor[0], cursor[1], 0
    for table in range(factor_count if cluster == 0 else 0):
        sizes[table] = 1
        for offset in range(offsets[table], offsets[table + 1]):
            sizes[table] *= cardinalities[scopes[offset]]
        next_table[table] = bucket_heads[scopes[offsets[table]]]
        bucket_heads[scopes[offsets[table]]] = table
    while variable < len(cardinalities) and slot_count < DEADLINE_CHECK_SLOTS:
        unary = factor_count + 2 * cluster
        message = unary + 1
        scopes[offsets[unary]] = variable
        start = end = offsets[message] = offsets[unary] + 1
        sizes[unary], sizes[message] = cardinalities[variable], 1
        inputs[input_offsets[cluster]] = unary
        input_end = input_offsets[cluster] + 1
        last_cluster[variable] = cluster
        remaining_bits = max_bits - bits[variable]
        while True:
            # Consume every table that adds no variable, and find the largest other that fits.
            largest_table, table, bucket_heads[variable] = -1, bucket_heads[variable], -1
            while table >= 0:
                successor, added_bits = next_table[table], 0.0
                slot_count += offsets[table + 1] - offsets[table]
                for offset in range(offsets[table], offsets[table + 1]):
                    if last_cluster[scopes[offset]] != cluster:
                        added_bits += bits[scopes[offset]]
                if added_bits == 0:
                    inputs[input_end] = table
                    input_end += 1
                else:
                    next_table[table], bucket_heads[variable] = bucket_heads[variable], table
                    is_within_limit = added_bits <= remaining_bits or end == start
                    if is_within_limit and (
                        largest_table < 0 or sizes[table] > sizes[largest_table]
                    ):
                        largest_table = table
                table = successor
            if largest_table < 0:
                break
            for offset in range(offsets[largest_table], offsets[largest_table + 1]):
                scope_variable = scopes[offset]
                if last_cluster[scope_variable] != cluster:
                    last_cluster[scope_variable] = cluster
                    remaining_bits -= bits[scope_variable]
                    sizes[message] *= cardinalities[scope_variable]
                    insert_offset = end
                    while insert_offset > start and scopes[insert_offset - 1] > scope_variable:
                        scopes[insert_offset] = scopes[insert_offset - 1]
                        insert_offset -= 1
                    scopes[insert_offset] = scope_variable
                    end += 1
        offsets[message + 1] = end
        if end > start:
            next_table[message], bucket_heads[scopes[start]] = bucket_heads[scopes[start]], message
        cluster += 1
        input_offsets[cluster] = input_end
        if bucket_heads[variable] < 0:
            variable += 1
    cursor[0], cursor[1] = cluster, variable
    return variable == len(cardinalities)
