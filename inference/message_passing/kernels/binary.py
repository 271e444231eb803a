"""Sum-product on two-state variables, where a message is one number: its log odds.

With an edge's table ``t`` divided by its first entry, and the sender's cavity ``q``, a message is

    m = log((t01 + t11 e^q) / (1 + t10 e^q))

Edges are sorted by their endpoint of higher rank. Both passes then access memory sequentially,
and consecutive edges are mostly independent, so that SIMD instructions process four at a time.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.adjacency import Indices
from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, disable_unrolling, load, store

# The maximum range of a log table for which no product in these kernels overflows.
MAX_TABLE_RANGE = 200.0
# Given `MAX_TABLE_RANGE`, clipping a cavity's log odds here does not change its message.
MAX_CAVITY_LOG_ODDS = 400.0
# Beyond these log odds the less probable state gets probability 0, before it becomes subnormal.
MAX_BELIEF_LOG_ODDS = 650.0
# The maximum number of edges updated together. Their scratch array fits the L1 cache.
MAX_BATCH_SIZE = 1024

# The log odds of a node's unary, and the weighted sum of its incoming messages.
NODE = np.dtype([("unary", np.float64), ("incoming", np.float64)])
# For each state of a node, its belief and the sum of c_ie log(p_e / b_i) over its edges; and the
# sum of its outgoing directed weights. The notation is that of `diagnostics`.
NODE_STATISTICS = np.dtype(
    [(name, np.float64) for name in ("p0", "p1", "log_ratio0", "log_ratio1", "out_weight")]
)
# An edge's endpoints of lower and of higher rank.
LOWER, HIGHER = range(2)


class BinaryBuffers(NamedTuple):
    """A weighted binary model and its messages.

    Attributes
    ----------
    edge_offsets : (n + 1,) int64
        The first edge whose higher endpoint is each rank.
    nodes : (n,) NODE
    endpoints, messages : (2, m) arrays
        The lower and the higher endpoint of each edge, and the message to each.
    tables : (3, m + WIDTH) float64
        The entries where only the lower endpoint is 1, only the higher one, and both.
        They are logarithms for max-product.
    edge_weights : (m,) float64
    directed_weights : (m,) float64
        From the lower endpoint. Empty if `EdgeWeights` has none.
    """

    edge_offsets: Ints
    nodes: np.ndarray
    endpoints: NDArray[np.uint32]
    messages: Floats
    tables: Floats
    edge_weights: Floats
    directed_weights: Floats


@nonallocating_kernel
def fill_buffers(
    buffers: BinaryBuffers,
    order: Indices,
    slot_offsets: Indices,
    half_edges: np.ndarray,
    edge_weights: Floats,
    directed_weights: Floats,
    log_unary: Floats,
    table_starts: Ints,
    strengths: Floats,
    log_tables: Floats,
    maximize: bool,
    begin: int,
    end: int,
) -> float:
    """Fill a range of ranks; return the tables' log normalizer, or NaN if one is out of range."""
    max_range = np.inf if maximize else MAX_TABLE_RANGE
    tables, edge_offsets, log_normalizer = buffers.tables, buffers.edge_offsets, 0.0
    for rank in range(begin, end):
        unary0, unary1 = log_unary[2 * order[rank]], log_unary[2 * order[rank] + 1]
        if unary0 == -np.inf and unary1 == -np.inf:
            return np.nan
        buffers.nodes[rank].unary = unary1 - unary0
        for edge in range(edge_offsets[rank], edge_offsets[rank + 1]):
            half_edge = half_edges[slot_offsets[rank] + edge - edge_offsets[rank]]
            model_edge, is_second = half_edge.endpoint_index >> 1, half_edge.endpoint_index & 1
            start, weight = table_starts[model_edge], edge_weights[model_edge]
            scale, first_entry = strengths[model_edge] / weight, log_tables[start]
            log_table = load(log_tables, start) * scale
            table_min = simd.reduce_min(log_table)
            if table_min == -np.inf or simd.reduce_max(log_table) - table_min > max_range:
                return np.nan
            tables[LOWER, edge] = scale * (log_tables[start + 1 + is_second] - first_entry)
            tables[HIGHER, edge] = scale * (log_tables[start + 2 - is_second] - first_entry)
            tables[2, edge] = scale * (log_tables[start + 3] - first_entry)
            log_normalizer += strengths[model_edge] * first_entry
            buffers.endpoints[LOWER, edge] = half_edge.neighbor
            buffers.endpoints[HIGHER, edge] = rank
            buffers.edge_weights[edge] = weight
            if len(directed_weights):
                out_weight = directed_weights[model_edge]
                buffers.directed_weights[edge] = out_weight if is_second else weight - out_weight
    for row in range(0 if maximize else 3):
        entries, edge, end_edge = tables[row], edge_offsets[begin], edge_offsets[end]
        while edge + WIDTH <= end_edge:
            store(entries, edge, simd.exp(load(entries, edge)))
            edge += WIDTH
        for tail_edge in range(edge, end_edge):
            entries[tail_edge] = math.exp(entries[tail_edge])
    return log_normalizer


@nonallocating_kernel
def run_passes(
    buffers: BinaryBuffers,
    source: BinaryBuffers,
    scratch: Floats,
    first_pass: int,
    end_pass: int,
    damping: float,
    begin: int,
    end: int,
) -> None:
    """Run the passes from `first_pass` to `end_pass`. Even passes go inward, odd ones outward.

    Cavities are read from `source`: `buffers` itself, or a snapshot for the parallel schedule.
    `scratch` has ``MAX_BATCH_SIZE + WIDTH`` elements.
    """
    lower, higher = buffers.endpoints[LOWER], buffers.endpoints[HIGHER]
    for pass_index in range(first_pass, end_pass):
        first_edge, end_edge = buffers.edge_offsets[begin], buffers.edge_offsets[end]
        while first_edge < end_edge:
            # Within a batch, every lower endpoint precedes every higher endpoint.
            if pass_index & 1:
                start = stop = first_edge
                limit, min_higher = min(end_edge, first_edge + MAX_BATCH_SIZE), higher[first_edge]
                while stop < limit and lower[np.uint64(stop)] < min_higher:
                    stop += 1
                first_edge = stop
            else:
                start = stop = end_edge
                limit, max_lower = max(first_edge, end_edge - MAX_BATCH_SIZE), np.int64(-1)
                while start > limit and higher[np.uint64(start - 1)] > max_lower:
                    start -= 1
                    max_lower = max(max_lower, np.int64(lower[np.uint64(start)]))
                end_edge = start
            _send_batch(buffers, source, scratch, pass_index & 1, start, stop, damping)


@inline_jitable
def _send_batch(
    buffers: BinaryBuffers,
    source: BinaryBuffers,
    scratch: Floats,
    side: int,
    start: int,
    stop: int,
    damping: float,
) -> None:
    """Update the messages to endpoint `side` of the independent edges from `start` to `stop`."""
    nodes, tables, batch_size = buffers.nodes, buffers.tables, stop - start
    senders = buffers.endpoints[1 - side, start:]
    reverse_messages = source.messages[1 - side, start:]
    for edge in range(batch_size):
        disable_unrolling()
        sender = source.nodes[senders[edge]]
        scratch[edge] = sender.unary + sender.incoming - reverse_messages[edge]
    for edge in range(0, batch_size, WIDTH):
        cavity = simd.maximum(load(scratch, edge), -MAX_CAVITY_LOG_ODDS)
        store(scratch, edge, simd.exp(simd.minimum(cavity, MAX_CAVITY_LOG_ODDS)))
    t01, t10, t11 = tables[side, start:], tables[1 - side, start:], tables[2, start:]
    for edge in range(0, batch_size, WIDTH):
        odds = load(scratch, edge)
        numerator = load(t01, edge) + load(t11, edge) * odds
        store(scratch, edge, numerator / (1.0 + load(t10, edge) * odds))
    for edge in range(0, batch_size, WIDTH):
        store(scratch, edge, simd.log(load(scratch, edge)))
    receivers, messages = buffers.endpoints[side, start:], buffers.messages[side, start:]
    weights = buffers.edge_weights[start:]
    for edge in range(batch_size):
        disable_unrolling()
        change = (1 - damping) * (scratch[edge] - messages[edge])
        messages[edge] += change
        nodes[receivers[edge]].incoming += weights[edge] * change


@nonallocating_kernel
def compute_residuals(
    buffers: BinaryBuffers,
    statistics: np.ndarray,
    order: Indices,
    log_unary: Floats,
    marginals: Floats,
    begin: int,
    end: int,
) -> tuple[float, float, float, float]:
    """Return the fields of `Residuals` without counting numbers; fill `statistics`, `marginals`."""
    marginal_error = max_increase = estimate = 0.0
    tables, messages = buffers.tables, buffers.messages
    for rank in range(begin, end):
        # `a` and `b` are the statistics of an edge's two endpoints.
        node, b, offset = buffers.nodes[rank], statistics[rank], 2 * order[rank]
        log_odds = node.unary + node.incoming
        unary0, unary1 = log_unary[offset], log_unary[offset + 1]
        min_odds = math.exp(-min(abs(log_odds), MAX_BELIEF_LOG_ODDS))
        p_max, p_min = 1 / (1 + min_odds), min_odds / (1 + min_odds)
        b.p0, b.p1 = (p_min, p_max) if log_odds > 0 else (p_max, p_min)
        estimate += (unary1 + node.incoming if log_odds > 0 else unary0) - math.log(p_max)
        marginals[offset] = b.p0 if log_odds < MAX_BELIEF_LOG_ODDS else 0.0
        marginals[offset + 1] = b.p1 if log_odds > -MAX_BELIEF_LOG_ODDS else 0.0
        for edge in range(buffers.edge_offsets[rank], buffers.edge_offsets[rank + 1]):
            a, weight = statistics[buffers.endpoints[LOWER, edge]], buffers.edge_weights[edge]
            u, v = math.exp(-messages[LOWER, edge]), math.exp(-messages[HIGHER, edge])
            # The edge's belief is proportional to [[1, r01], [r10, r11]] times both node beliefs.
            r10, r01 = tables[LOWER, edge] * u, tables[HIGHER, edge] * v
            r11 = tables[2, edge] * u * v
            total = a.p0 * (b.p0 + r01 * b.p1) + a.p1 * (r10 * b.p0 + r11 * b.p1)
            estimate += weight * math.log(total)
            for side in range(2):
                ratio0, ratio1 = (b.p0 + r01 * b.p1) / total, (r10 * b.p0 + r11 * b.p1) / total
                marginal_error = max(marginal_error, a.p1 * abs(ratio1 - 1))
                max_increase = max(max_increase, max(ratio0, ratio1) - 1)
                if len(buffers.directed_weights):
                    lower_weight = buffers.directed_weights[edge]
                    out_weight = weight - lower_weight if side else lower_weight
                    a.log_ratio0 += (weight - out_weight) * math.log(ratio0)
                    a.log_ratio1 += (weight - out_weight) * math.log(ratio1)
                    a.out_weight += out_weight
                a, b, r01, r10 = b, a, r10, r01
    return marginal_error, math.log1p(max_increase), estimate, np.inf
