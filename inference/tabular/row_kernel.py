"""The kernel that runs a `Program` on blocks of independent rows."""

from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, store
from semx.inference.runtime.threads import Deadline
from semx.inference.tabular.buffers import Bindings, Buffers, States
from semx.inference.tabular.passes import (
    LINEAR_SUM,
    LOG_MAX,
    LOG_SUM,
    backtrack,
    collect,
    distribute,
    get_root_log_values,
    prepare_group,
)
from semx.inference.tabular.program import OFFSET, STORED_COUNT, TERM_COUNT, Mask, Program

# Terms between deadline checks: tens of milliseconds.
DEADLINE_CHECK_TERMS = 2.0**23
# The fixed cost of a node, in terms.
NODE_OVERHEAD_TERMS = 30


class RowData(NamedTuple):
    """Arrays with an item for each row.

    ``weights`` multiplies the marginals. ``log_values`` receives log Z, or the maximum log value.
    ``assignments`` receives the best states; it is empty in a sum-product run.
    """

    weights: Floats
    log_values: Floats
    assignments: States


class RowRanges(NamedTuple):
    """Group g solves ``rows[starts[g] : stops[g]]``, and reports their log values if primary."""

    rows: Ints
    starts: Ints
    stops: Ints
    is_primary: Mask


def run_program(
    program: Program,
    ranges: RowRanges,
    bindings: Bindings,
    buffers: Buffers,
    data: RowData,
    deadline: Deadline,
) -> None:
    """Solve the rows of `ranges`. Raises `TimeLimitError` if `deadline` expires."""
    cursor = np.zeros(3, np.int64)
    while not _continue_rows(program, ranges, bindings, buffers, data, cursor):
        if deadline.expired():
            raise TimeLimitError


@nonallocating_kernel
def _continue_rows(
    program: Program,
    ranges: RowRanges,
    bindings: Bindings,
    buffers: Buffers,
    data: RowData,
    cursor: Ints,
) -> bool:
    """Continue until the next deadline check, and return whether all rows are solved.

    `cursor` contains the group, the count of its solved rows, and its mode.
    """
    node_offsets, all_nodes, axes, counts = program
    weights, log_values, assignments = data
    rows, term_count = buffers.rows, 0.0
    while cursor[0] < len(counts) and term_count < DEADLINE_CHECK_TERMS:
        group, start = cursor[0], ranges.starts[cursor[0]] + cursor[1]
        if start >= ranges.stops[group]:
            cursor[0], cursor[1] = group + 1, 0
            continue
        nodes = all_nodes[node_offsets[group] : node_offsets[group + 1]]
        lane_count = WIDTH if start + WIDTH < ranges.stops[group] else ranges.stops[group] - start
        for lane in range(lane_count):
            rows[lane] = ranges.rows[start + lane]
        has_constants = cursor[1] > 0
        if not has_constants:
            prepare_group(nodes, axes, bindings, buffers)
            cursor[2] = LOG_MAX if len(assignments) else LINEAR_SUM
        while not collect(nodes, axes, bindings, buffers, lane_count, cursor[2], has_constants):
            cursor[2], has_constants = LOG_SUM, False
        store(buffers.lanes, 0, get_root_log_values(nodes, buffers, cursor[2], 0))
        root_offset = WIDTH * nodes[len(nodes) - 1, OFFSET]
        for lane in range(WIDTH):
            buffers.probabilities[root_offset + lane] = 0
        for lane in range(lane_count):
            if ranges.is_primary[group]:
                log_values[rows[lane]] = buffers.lanes[lane]
            if cursor[2] == LOG_MAX:
                backtrack(nodes, buffers, lane, 0, assignments[rows[lane]])
            elif buffers.lanes[lane] > -np.inf:
                buffers.probabilities[root_offset + lane] = weights[rows[lane]]
        if cursor[2] != LOG_MAX:
            distribute(nodes, axes, bindings, buffers, lane_count, cursor[2])
        cursor[1] += lane_count
        term_count += counts[group, TERM_COUNT] + counts[group, STORED_COUNT]
        term_count += NODE_OVERHEAD_TERMS * len(nodes)
    return cursor[0] == len(counts)
