"""A sweep of large neighborhood search: overlapping neighborhoods that cover every variable."""

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Ints
from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling
from semx.inference.search.lns.neighborhood import grow_neighborhood, has_alternative, order_members
from semx.inference.search.lns.subproblem import decode_members, eliminate_members
from semx.inference.search.lns.workspace import (
    MAX_MEMBER_COUNT,
    UNSEEN,
    Domains,
    NeighborhoodShape,
    Workspace,
)
from semx.inference.search.meter import WorkMeter
from semx.inference.search.random_stream import RandomStream

# One operation of the neighborhood kernel, on one AMD EPYC core.
SECONDS_PER_OPERATION = 6e-9
# The fixed cost of one member in all stages, in operations.
MEMBER_OPERATIONS = 40


class NeighborhoodSearch:
    """One thread's large neighborhood search. `arrays` must have finite tables."""

    def __init__(
        self, arrays: Incidence, memory_limit: float, rng: np.random.Generator, meter: WorkMeter
    ) -> None:
        self._arrays, self._rng, self._meter = arrays, rng, meter
        self._workspace = Workspace.allocate(arrays, memory_limit)
        self._stream = RandomStream.from_rng(rng)

    def make_shape(
        self, size: int, cluster_bits: int, candidate_count: int, summed_count: int = 0
    ) -> NeighborhoodShape:
        """Return the nearest shape that the buffers allow, with a temperature of 0."""
        max_size = min(size + summed_count, len(self._arrays.cardinalities), MAX_MEMBER_COUNT)
        cluster_bits = min(cluster_bits, self._workspace.max_cluster_bits)
        candidate_count = min(candidate_count, 2**cluster_bits)
        return NeighborhoodShape(min(size, max_size), max_size, cluster_bits, candidate_count)

    def run_sweep(
        self, states: Ints, domains: Domains, shape: NeighborhoodShape, centers: Ints
    ) -> float:
        """Optimize `states` in place around `centers`; return the fraction of members left free.

        A center is skipped if it was in the inner half of an earlier neighborhood.
        """
        centers, is_covered = self._rng.permutation(centers), np.zeros(len(states), np.bool_)
        counts = np.zeros(2, np.int64)
        while len(centers) and not self._meter.is_exhausted():
            center_count, operation_count = _solve_neighborhoods(
                self._arrays,
                domains,
                shape,
                self._workspace,
                self._stream,
                states,
                centers,
                is_covered,
                counts,
                self._meter.get_call_operations(SECONDS_PER_OPERATION),
            )
            self._meter.add_seconds(SECONDS_PER_OPERATION * operation_count)
            centers = centers[center_count:]
        return float(counts[1] / counts[0]) if counts[0] else 1.0


@nonallocating_kernel
def _solve_neighborhoods(
    arrays: Incidence,
    domains: Domains,
    shape: NeighborhoodShape,
    workspace: Workspace,
    stream: RandomStream,
    states: Ints,
    centers: Ints,
    is_covered: NDArray[np.bool_],
    counts: Ints,
    max_operations: int,
) -> tuple[int, int]:
    """Return the numbers of used `centers` and of operations.

    Adds the numbers of members and of free members to `counts`.
    """
    center_count = operation_count = 0
    while center_count < len(centers) and operation_count < max_operations:
        center, center_count = centers[center_count], center_count + 1
        if is_covered[center] or not has_alternative(arrays, domains, states, center):
            continue
        member_count, seen_count, growth_operations = grow_neighborhood(
            arrays, domains, shape, workspace, stream, states, center
        )
        order_length, order_operations = order_members(
            domains, shape, workspace, stream, member_count
        )
        table_operations = eliminate_members(
            arrays, domains, shape, workspace, stream, states, order_length
        )
        decode_members(workspace, states, order_length)
        inner_count = member_count if seen_count == member_count else member_count // 2
        for index in range(seen_count):
            disable_unrolling()
            variable = workspace.frontier[index]
            workspace.member_indices[variable] = UNSEEN
            is_covered[variable] |= index < inner_count and workspace.positions[index] >= 0
        counts[0] += member_count
        counts[1] += order_length
        operation_count += MEMBER_OPERATIONS * member_count + 2 * growth_operations
        operation_count += order_operations + table_operations
    return center_count, operation_count
