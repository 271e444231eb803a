"""Max-product and TRW-S on two-state variables, on the `BinaryBuffers` of sum-product.

With an edge's log table ``t`` minus its first entry, and the sender's cavity ``q``, a message is

    m = max(q0 + t01, q1 + t11) - max(q0, q1 + t10)

A belief is shifted to a maximum of 0, so that an impossible state causes no NaN.
"""

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.adjacency import Indices
from semx.inference.message_passing.kernels.binary import HIGHER, LOWER, BinaryBuffers
from semx.inference.message_passing.kernels.buffers import Record
from semx.inference.message_passing.kernels.max_sweeps import BOUND, LOG_VALUE, RESIDUAL
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling

# A node's log unaries, the inverse of its weight, and the sums of the messages from its neighbors
# of lower and of higher rank. `belief` is its log odds, as of the last outward pass.
MAX_NODE = np.dtype(
    [
        (name, np.float64)
        for name in ("unary0", "unary1", "inverse_weight", "from_lower", "from_higher", "belief")
    ]
)


@inline_jitable
def _maximum(left: float, right: float) -> float:
    """Return the maximum in one instruction. The built-in function also tests for NaN."""
    return left if left > right else right


@inline_jitable
def _compute_message(
    belief: float, reverse_message: float, t01: float, t10: float, t11: float
) -> tuple[float, float]:
    """Return the log odds of a message, and its value at state 0."""
    cavity0, cavity1 = -_maximum(belief, 0.0), -_maximum(-belief, 0.0) - reverse_message
    value0 = _maximum(cavity0, cavity1 + t10)
    return _maximum(cavity0 + t01, cavity1 + t11) - value0, value0


@inline_jitable
def _get_edge_range(buffers: BinaryBuffers, rank: int) -> range:
    """Return the edges to the neighbors of lower rank, unsigned to avoid tests for wraparound."""
    offsets = buffers.edge_offsets
    return range(np.uint64(offsets[np.uint64(rank)]), np.uint64(offsets[np.uint64(rank + 1)]))


@inline_jitable
def _get_unary(node: Record, state: int) -> float:
    return node.unary1 if state else node.unary0


@nonallocating_kernel
def run_max_passes(
    buffers: BinaryBuffers,
    nodes: np.ndarray,
    damping: float,
    assignments: Indices,
    statistics: Floats,
    first_pass: int,
    end_pass: int,
    begin: int,
    end: int,
) -> None:
    """Run sequential passes over `MAX_NODE` `nodes`, as `max_sweeps.run_max_passes` does."""
    lower_ranks, tables, messages = buffers.endpoints[LOWER], buffers.tables, buffers.messages
    only_lower, only_higher, both = tables[LOWER], tables[HIGHER], tables[2]
    to_lower, to_higher, step = messages[LOWER], messages[HIGHER], 1 - damping
    for pass_index in range(first_pass, end_pass):
        iteration = max(pass_index >> 1, 0)
        states, total, residual = assignments[iteration], 0.0, statistics[RESIDUAL, iteration]
        for rank in range(end - 1, end - 1 if pass_index & 1 else begin - 1, -1):
            node = nodes[np.uint64(rank)]
            value1 = node.unary1 + node.from_lower + node.from_higher
            belief, node_total = (value1 - node.unary0) * node.inverse_weight, 0.0
            for edge in _get_edge_range(buffers, rank):
                disable_unrolling()
                message, log_normalizer = _compute_message(
                    belief, to_higher[edge], only_lower[edge], only_higher[edge], both[edge]
                )
                change = step * (message - to_lower[edge])
                to_lower[edge] += change
                nodes[lower_ranks[edge]].from_higher += change
                node_total, residual = node_total + log_normalizer, _maximum(abs(change), residual)
            total += node_total + _maximum(value1, node.unary0)
        for rank in range(begin, end if pass_index & 1 else begin):
            node = nodes[np.uint64(rank)]
            from_lower, value0, gain = 0.0, 0.0, 0.0
            for edge in _get_edge_range(buffers, rank):
                disable_unrolling()
                t10, t01, t11 = only_lower[edge], only_higher[edge], both[edge]
                lower = lower_ranks[edge]
                message = _compute_message(nodes[lower].belief, to_lower[edge], t01, t10, t11)[0]
                change = step * (message - to_higher[edge])
                to_higher[edge] += change
                from_lower, residual = from_lower + to_higher[edge], _maximum(abs(change), residual)
                value0 += states[lower] * t10
                gain += t01 + states[lower] * (t11 - t10 - t01)
            cavity = node.unary1 - node.unary0 + node.from_higher
            node.from_lower, node.belief = from_lower, (cavity + from_lower) * node.inverse_weight
            state = int(cavity + gain > 0)
            states[np.uint64(rank)] = state
            total += _get_unary(node, state) + value0 + state * gain
        if pass_index >= 0:
            statistics[LOG_VALUE if pass_index & 1 else BOUND, iteration] += total
            statistics[RESIDUAL, iteration] = residual


@nonallocating_kernel
def run_icm(
    buffers: BinaryBuffers,
    nodes: np.ndarray,
    slot_offsets: Indices,
    half_edges: np.ndarray,
    assignments: Indices,
    rows: Ints,
    log_values: Floats,
    max_sweeps: int,
    log_odds: Floats,
) -> None:
    """Refine the `rows` of `assignments` by ICM, and add the gains to their `log_values`.

    `log_odds` is scratch space for each node's log odds given its neighbors' states.
    """
    lower_ranks, tables = buffers.endpoints[LOWER], buffers.tables
    only_lower, only_higher, both = tables[LOWER], tables[HIGHER], tables[2]
    for index in range(len(rows)):
        states, sweep, is_changed = assignments[rows[index]], 0, True
        for rank in range(len(nodes)):
            value = nodes[rank].unary1 - nodes[rank].unary0
            for edge in _get_edge_range(buffers, rank):
                disable_unrolling()
                lower, coupling = (
                    lower_ranks[edge],
                    both[edge] - only_lower[edge] - only_higher[edge],
                )
                value += only_higher[edge] + states[lower] * coupling
                log_odds[lower] += only_lower[edge] + states[rank] * coupling
            log_odds[rank] = value
        while is_changed and sweep < max_sweeps:
            sweep, is_changed = sweep + 1, False
            for rank in range(len(nodes)):
                sign = 1 - 2 * states[rank]
                if sign * log_odds[rank] > 0:
                    states[rank], is_changed = states[rank] + sign, True
                    log_values[rows[index]] += sign * log_odds[rank]
                    for slot in range(slot_offsets[rank], slot_offsets[rank + 1]):
                        disable_unrolling()
                        neighbor = half_edges[slot].neighbor
                        higher, position = rank, slot - slot_offsets[rank]
                        if neighbor > rank:
                            higher, position = neighbor, half_edges[slot].reverse_index
                        edge = np.uint64(buffers.edge_offsets[higher] + position)
                        coupling = both[edge] - only_lower[edge] - only_higher[edge]
                        log_odds[neighbor] += sign * coupling
