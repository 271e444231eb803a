"""The parameters and buffers of the neighborhood kernels.

A neighborhood's variables are its *members*, numbered in the order in which they joined.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.incidence import Incidence

# A member's index occupies this many bits of its key in the elimination order.
MEMBER_BITS = 11
# The ordering is quadratic in the number of members.
MAX_MEMBER_COUNT = 2**MEMBER_BITS
# Table sizes are compared as integer logarithms, in units of 1 / BIT_RESOLUTION bits.
BIT_RESOLUTION = 16
# A cluster of ``2 ** MAX_CLUSTER_BITS`` entries still fits the L2 cache.
MAX_CLUSTER_BITS = 16
# The messages of one neighborhood. This also bounds its time, which cannot be interrupted.
MAX_MESSAGE_ENTRIES = 2**20
# A message entry and its maximizing candidate, and at most one entry of each cluster buffer.
BYTES_PER_MESSAGE_ENTRY = 12 + 16

# Values of ``Workspace.member_indices`` for a variable that is not a member.
UNSEEN = -1
ON_FRONTIER = -2


class Domains(NamedTuple):
    """The states that a search may select, and the variables that it sums out.

    ``ranked_states`` is laid out as the unaries, with the most promising state of each variable
    first. Only the first ``sizes[variable]`` are used.
    """

    ranked_states: Ints
    sizes: Ints
    is_summed: NDArray[np.bool_]

    @classmethod
    def from_scores(
        cls, arrays: Incidence, scores: Floats, is_summed: NDArray[np.bool_]
    ) -> Domains:
        """Rank the states by `scores`, and exclude those at ``-inf``."""
        starts, cardinalities = arrays.state_offsets[:-1], arrays.cardinalities
        if len(starts) and (cardinalities == cardinalities[0]).all():  # ten times as fast
            ranked_states = np.argsort(-scores.reshape(len(starts), -1), kind="stable").ravel()
        else:
            state_starts = starts.repeat(cardinalities)
            ranked_states = np.lexsort((-scores, state_starts)) - state_starts
        sizes = np.add.reduceat(scores > -np.inf, starts, dtype=np.int64)
        return cls(ranked_states, sizes, is_summed)


class NeighborhoodShape(NamedTuple):
    """The limits of each neighborhood in a sweep.

    Attributes
    ----------
    size : int
        The number of maximized members.
    max_size : int
        The maximum number of members, summed ones included.
    cluster_bits : int
        The base-2 logarithm of the maximum cluster size.
    candidate_count : int
        The maximum number of states of a maximized member, at most ``2 ** cluster_bits``.
    temperature : float
        The scale of the Gumbel noise on the unaries of the maximized members.
    mobility_weight : float
        How strongly a variable's past changes protect it from being conditioned on.
    """

    size: int
    max_size: int
    cluster_bits: int
    candidate_count: int
    temperature: float = 0.0
    mobility_weight: float = 0.0


class Workspace(NamedTuple):
    """One thread's buffers.

    Attributes
    ----------
    member_indices, frontier : int64 arrays
        Each variable's member index; the members' variables, followed by their other neighbors.
    change_counts : int64 array
        The number of subproblems that changed each variable.
    candidates, candidate_offsets : int64 arrays
        Each member's states in the subproblem. The first is its current state.
    adjacency : uint64 array
        A bit matrix of the members' graph.
    weights, degrees, keys : int32 arrays
        For each member, the log of its candidate count, the sum of its neighbors' weights, and its
        priority in the elimination order.
    order, positions : int64 arrays
        The elimination order, and each member's position in it, or -1 if it keeps its state.
    separators, separator_offsets, separator_ends : int64 arrays
        For each position, the members in the scope of its message.
    messages, choices, message_offsets : arrays
        For each position, its message, and the maximizing candidate of each entry.
    first_children, next_siblings : int64 arrays
        The bucket tree, as linked lists of positions that end in -1.
    cluster, unary, entry_offsets, strides, selections : arrays
        Scratch space for one bucket, and each member's selected candidate.
    """

    member_indices: Ints
    frontier: Ints
    change_counts: Ints
    candidates: Ints
    candidate_offsets: Ints
    adjacency: NDArray[np.uint64]
    weights: NDArray[np.int32]
    degrees: NDArray[np.int32]
    keys: NDArray[np.int32]
    order: Ints
    positions: Ints
    separators: Ints
    separator_offsets: Ints
    separator_ends: Ints
    messages: Floats
    choices: NDArray[np.int32]
    message_offsets: Ints
    first_children: Ints
    next_siblings: Ints
    cluster: Floats
    unary: Floats
    entry_offsets: Ints
    strides: Ints
    selections: Ints

    @classmethod
    def allocate(cls, arrays: Incidence, memory_limit: float) -> Workspace:
        """Allocate buffers whose tables fit `memory_limit` bytes, or hold one variable's states."""
        variable_count, max_cardinality = len(arrays.cardinalities), int(arrays.cardinalities.max())
        capacity = min(variable_count, MAX_MEMBER_COUNT)
        entry_count = int(min(MAX_MESSAGE_ENTRIES, max(1, memory_limit / BYTES_PER_MESSAGE_ENTRY)))
        cluster_size = max(2, min(entry_count, 2**MAX_CLUSTER_BITS))

        def allocate_indices(size: int = capacity + 1) -> Ints:
            return np.zeros(size, np.int64)

        return cls(
            member_indices=np.full(variable_count, UNSEEN),
            frontier=allocate_indices(variable_count),
            change_counts=allocate_indices(variable_count),
            candidates=allocate_indices(min(len(arrays.log_unary), capacity * max_cardinality)),
            candidate_offsets=allocate_indices(),
            adjacency=np.zeros(capacity * (capacity + 63 >> 6), np.uint64),
            weights=np.zeros(capacity, np.int32),
            degrees=np.zeros(capacity, np.int32),
            keys=np.zeros(capacity, np.int32),
            order=allocate_indices(),
            positions=allocate_indices(),
            separators=allocate_indices(capacity * (MAX_CLUSTER_BITS + 1)),
            separator_offsets=allocate_indices(),
            separator_ends=allocate_indices(),
            messages=np.empty(entry_count + capacity),
            choices=np.empty(entry_count + capacity, np.int32),
            message_offsets=allocate_indices(),
            first_children=allocate_indices(),
            next_siblings=allocate_indices(),
            cluster=np.empty(cluster_size),
            unary=np.empty(max_cardinality),
            entry_offsets=allocate_indices(cluster_size + 1),
            strides=allocate_indices(),
            selections=allocate_indices(),
        )

    @property
    def max_cluster_bits(self) -> int:
        """The largest valid ``NeighborhoodShape.cluster_bits``."""
        return len(self.cluster).bit_length() - 1
