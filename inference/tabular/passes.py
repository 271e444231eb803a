"""The passes over one group of a `Program`. Each table entry is a SIMD vector of four rows.

Upward, a product computes out[s] = sum_x first[s, x] second[s, x] third[s, x], or the maximum.
Downward, it divides the probability P(s) among the terms of that sum, and adds each term's to the
entries that it consists of.

In the linear domain every positive entry is kept within [1 / MAX_VALUE, MAX_VALUE], so no product
underflows and a zero is a true zero. A table whose range is wider needs the log domain.
"""

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime.jit import inline_jitable, noinline_jitable
from semx.inference.runtime.simd import (
    WIDTH,
    Vector,
    broadcast,
    disable_unrolling,
    exp,
    load,
    log,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    select_greater,
    store,
)
from semx.inference.tabular.buffers import (
    IS_NEEDED,
    IS_ROW_DEPENDENT,
    LINEAR_SOURCE,
    MAX_LOG_RANGE,
    MAX_VALUE,
    SELECTED,
    SOURCE,
    SOURCE_ROW_STEP,
    TARGET,
    TARGET_ROW_STEP,
    Bindings,
    Buffers,
    States,
)
from semx.inference.tabular.program import (
    AXES_END,
    AXES_START,
    AXIS_VARIABLE,
    CARDINALITY,
    FACTOR,
    IS_OUTPUT,
    MAX_OPERAND_COUNT,
    OFFSET,
    SECOND,
    SIZE,
    SLICED_END,
    STATE_COUNT,
    STRIDE,
    THIRD,
    VARIABLE,
)

LINEAR_SUM, LOG_SUM, LOG_MAX = range(3)
# Stands in for -inf where it is subtracted.
MIN_SHIFT = -1e300


@noinline_jitable
def prepare_group(nodes: Ints, axes: Ints, bindings: Bindings, buffers: Buffers) -> None:
    """Fill ``buffers.indices`` and ``buffers.marks``, which all rows of the group share."""
    indices, marks, addresses = buffers.indices, buffers.marks, bindings.addresses
    for node in range(len(nodes)):
        columns, factor = nodes[node], nodes[node, FACTOR]
        marks[node, IS_NEEDED] = columns[IS_OUTPUT] > 0 and addresses[factor, TARGET] >= 0
        marks[node, IS_ROW_DEPENDENT] = factor >= 0 and (
            addresses[factor, SOURCE_ROW_STEP] > 0
            or columns[VARIABLE] >= 0
            or columns[SLICED_END] > columns[AXES_END]
        )
        for column in range(_count_operands(columns)):
            disable_unrolling()
            # A leaf indexes its factor, and counts as its own operand.
            operand = node if factor >= 0 else columns[column]
            marks[node, IS_NEEDED] |= marks[operand, IS_NEEDED]
            marks[node, IS_ROW_DEPENDENT] |= marks[operand, IS_ROW_DEPENDENT]
            start, length = MAX_OPERAND_COUNT * columns[OFFSET] + column, MAX_OPERAND_COUNT
            indices[start] = 0 if factor >= 0 else WIDTH * nodes[operand, OFFSET]
            operand_axis = nodes[operand, AXES_START] + (columns[STATE_COUNT] > 1)
            stride = WIDTH * columns[STATE_COUNT]
            for axis in range(columns[AXES_START], columns[AXES_END]):
                cardinality, step = axes[axis, CARDINALITY], 0
                if (
                    operand_axis < nodes[operand, AXES_END]
                    and axes[operand_axis, AXIS_VARIABLE] == axes[axis, AXIS_VARIABLE]
                ):
                    step = axes[axis, STRIDE] if factor >= 0 else stride
                    operand_axis, stride = operand_axis + 1, stride * cardinality
                for j in range(start, start + length * (cardinality - 1), MAX_OPERAND_COUNT):
                    disable_unrolling()
                    indices[np.uint64(j + length)] = indices[np.uint64(j)] + step
                length *= cardinality


@inline_jitable
def get_indices(indices: States, entry: int) -> tuple[int, int, int]:
    """Return the offsets of the first term of `entry`, in each operand that exists."""
    start = MAX_OPERAND_COUNT * entry
    return indices[np.uint64(start)], indices[np.uint64(start + 1)], indices[np.uint64(start + 2)]


@inline_jitable
def _compute_term(
    values: Floats, offsets: tuple[int, int, int], shift: int, operand_count: int, is_linear: bool
) -> Vector:
    """Multiply the operands' entries at `shift` from `offsets`, in the linear or the log domain."""
    term = load(values, offsets[0] + shift)
    if operand_count > 1:
        value = load(values, offsets[1] + shift)
        term = term * value if is_linear else term + value
    if operand_count > 2:
        value = load(values, offsets[2] + shift)
        term = term * value if is_linear else term + value
    return term


@inline_jitable
def _count_operands(columns: Ints) -> int:
    return 1 + (columns[SECOND] >= 0) + (columns[THIRD] >= 0)


@noinline_jitable
def collect(
    nodes: Ints,
    axes: Ints,
    bindings: Bindings,
    buffers: Buffers,
    lane_count: int,
    mode: int,
    has_constants: bool,
) -> bool:
    """Run the upward pass. Returns False if a table's range is too wide for `LINEAR_SUM`.

    With `has_constants`, the nodes that do not depend on the row are kept from the previous pass.
    """
    values, _, indices, scales, marks, _, _ = buffers
    for node in range(len(nodes)):
        if has_constants and not marks[node, IS_ROW_DEPENDENT]:
            continue
        columns, factor = nodes[node], nodes[node, FACTOR]
        first, stop = columns[OFFSET], columns[OFFSET] + columns[SIZE]
        low, high, log_divisor = broadcast(np.inf), broadcast(-np.inf), broadcast(0.0)
        if factor >= 0:
            is_linear = mode == LINEAR_SUM and bindings.addresses[factor, LINEAR_SOURCE] >= 0
            _load_leaf(columns, axes, bindings, buffers, lane_count, is_linear)
            if is_linear or mode != LINEAR_SUM:
                store(scales, 2 * WIDTH * node, log_divisor)
                continue
            for entry in range(first, stop):
                value = load(values, WIDTH * entry)
                high = maximum(high, value)
                low = minimum(low, select_greater(value, -np.inf, value, np.inf))
        elif mode != LINEAR_SUM:
            _multiply_logs(columns, values, indices, mode)
            continue
        else:
            operand_count, span = _count_operands(columns), WIDTH * columns[STATE_COUNT]
            for entry in range(first, stop):
                offsets, value, shift = get_indices(indices, entry), broadcast(0.0), 0
                while shift < span:
                    value += _compute_term(values, offsets, shift, operand_count, True)
                    shift += WIDTH
                store(values, WIDTH * entry, value)
                high = maximum(high, value)
                low = minimum(low, select_greater(value, 0.0, value, np.inf))
            for column in range(operand_count):
                log_divisor += load(scales, 2 * WIDTH * columns[column])
            if reduce_max(high) < MAX_VALUE and reduce_min(low) > 1 / MAX_VALUE:
                store(scales, 2 * WIDTH * node, log_divisor)
                store(scales, 2 * WIDTH * node + WIDTH, broadcast(1.0))
                continue
            low, high = log(low), select_greater(high, 0.0, log(high), -np.inf)
        if reduce_max(high - low) > MAX_LOG_RANGE:
            return False
        center = select_greater(high, -np.inf, 0.5 * (high + low), 0.0)
        multiplier = exp(0.0 - center)
        store(scales, 2 * WIDTH * node, log_divisor + center)
        store(scales, 2 * WIDTH * node + WIDTH, multiplier)
        for entry in range(first, stop):
            value = load(values, WIDTH * entry)
            store(values, WIDTH * entry, exp(value - center) if factor >= 0 else value * multiplier)
    return True


@inline_jitable
def _get_slice_offset(columns: Ints, axes: Ints, states: States, row: int) -> int:
    """Return the offset in a leaf's factor that the observed states of `row` select."""
    offset = 0
    for axis in range(columns[AXES_END], columns[SLICED_END]):
        disable_unrolling()
        offset += states[row, axes[axis, AXIS_VARIABLE]] * axes[axis, STRIDE]
    return offset


@inline_jitable
def _load_leaf(
    columns: Ints,
    axes: Ints,
    bindings: Bindings,
    buffers: Buffers,
    lane_count: int,
    is_linear: bool,
) -> None:
    """Gather a leaf's values or their logs. The unused lanes repeat the first."""
    addresses, strengths, sources, _, states = bindings
    values, indices, factor = buffers.values, buffers.indices, columns[FACTOR]
    first, strength = columns[OFFSET], strengths[factor]
    source = addresses[factor, LINEAR_SOURCE if is_linear else SOURCE]
    zero = 0.0 if is_linear else -np.inf
    for lane in range(lane_count):
        row = buffers.rows[lane]
        start = source + row * addresses[factor, SOURCE_ROW_STEP]
        start += _get_slice_offset(columns, axes, states, row)
        state = states[row, columns[VARIABLE]] if columns[VARIABLE] >= 0 else -1
        for entry in range(first, first + columns[SIZE]):
            value = strength * sources[np.uint64(start + get_indices(indices, entry)[0])]
            value = value if (state < 0) | (entry == first + state) else zero
            if lane == 0:
                store(values, WIDTH * entry, broadcast(value))
            else:
                values[np.uint64(WIDTH * entry + lane)] = value


@inline_jitable
def _multiply_logs(columns: Ints, values: Floats, indices: States, mode: int) -> None:
    operand_count, state_count = _count_operands(columns), columns[STATE_COUNT]
    for entry in range(columns[OFFSET], columns[OFFSET] + columns[SIZE]):
        offsets, value = get_indices(indices, entry), broadcast(-np.inf)
        for x in range(state_count):
            value = maximum(value, _compute_term(values, offsets, WIDTH * x, operand_count, False))
        if mode == LOG_SUM and state_count > 1:
            shift, total = maximum(value, MIN_SHIFT), broadcast(0.0)
            for x in range(state_count):
                total += exp(
                    _compute_term(values, offsets, WIDTH * x, operand_count, False) - shift
                )
            value += log(total)
        store(values, WIDTH * entry, value)


@inline_jitable
def get_root_log_values(nodes: Ints, buffers: Buffers, mode: int, entry: int) -> Vector:
    """Return the log of the root's `entry` after `collect`."""
    root = len(nodes) - 1
    value = load(buffers.values, WIDTH * (nodes[root, OFFSET] + entry))
    if mode != LINEAR_SUM:
        return value
    return select_greater(value, 0.0, log(value) + load(buffers.scales, 2 * WIDTH * root), -np.inf)


@noinline_jitable
def distribute(
    nodes: Ints, axes: Ints, bindings: Bindings, buffers: Buffers, lane_count: int, mode: int
) -> None:
    """Run the downward pass from the root's probabilities, and add the marginals to the targets."""
    addresses, strengths, _, targets, states = bindings
    values, probabilities, indices, scales, marks, rows, _ = buffers
    for node in range(len(nodes) - 1, -1, -1):
        if not marks[node, IS_NEEDED]:
            continue
        columns, factor = nodes[node], nodes[node, FACTOR]
        first, stop = columns[OFFSET], columns[OFFSET] + columns[SIZE]
        if factor >= 0:
            strength = strengths[factor]
            for lane in range(lane_count):
                start = addresses[factor, TARGET] + rows[lane] * addresses[factor, TARGET_ROW_STEP]
                start += _get_slice_offset(columns, axes, states, rows[lane])
                for entry in range(first, stop):
                    disable_unrolling()
                    target = np.uint64(start + get_indices(indices, entry)[0])
                    targets[target] += strength * probabilities[np.uint64(WIDTH * entry + lane)]
            continue
        operand_count, span, needed_bits = _count_operands(columns), WIDTH * columns[STATE_COUNT], 0
        for column in range(operand_count):
            operand = columns[column]
            needed_bits |= marks[operand, IS_NEEDED] << column
            for entry in range(marks[operand, IS_NEEDED] * nodes[operand, SIZE]):
                store(probabilities, WIDTH * (nodes[operand, OFFSET] + entry), broadcast(0.0))
        multiplier = load(scales, 2 * WIDTH * node + WIDTH)
        for entry in range(first, stop):
            weight, total = load(probabilities, WIDTH * entry), load(values, WIDTH * entry)
            if reduce_max(maximum(weight, 0.0 - weight)) == 0:
                continue
            if mode == LINEAR_SUM:
                weight = select_greater(total, 0.0, weight / total * multiplier, 0.0)
            offsets, shift = get_indices(indices, entry), 0
            while shift < span:
                if mode == LINEAR_SUM:
                    term = weight * _compute_term(values, offsets, shift, operand_count, True)
                else:
                    term = weight * exp(
                        _compute_term(values, offsets, shift, operand_count, False) - total
                    )
                if needed_bits & 1:
                    _add_vector(probabilities, offsets[0] + shift, term)
                if needed_bits & 2:
                    _add_vector(probabilities, offsets[1] + shift, term)
                if needed_bits & 4:
                    _add_vector(probabilities, offsets[2] + shift, term)
                shift += WIDTH


@inline_jitable
def _add_vector(array: Floats, offset: int, vector: Vector) -> None:
    store(array, offset, load(array, offset) + vector)


@noinline_jitable
def backtrack(nodes: Ints, buffers: Buffers, lane: int, root_entry: int, states: States) -> None:
    """Write to `states` the best states of the eliminated variables, after a `LOG_MAX` pass."""
    values, indices, marks = buffers.values, buffers.indices, buffers.marks
    marks[len(nodes) - 1, SELECTED] = nodes[len(nodes) - 1, OFFSET] + root_entry
    for node in range(len(nodes) - 1, -1, -1):
        columns = nodes[node]
        if columns[FACTOR] >= 0:
            continue
        start, best_state, best_value = MAX_OPERAND_COUNT * marks[node, SELECTED], 0, -np.inf
        for x in range(columns[STATE_COUNT]):
            disable_unrolling()
            value = 0.0
            for column in range(_count_operands(columns)):
                value += values[indices[start + column] + WIDTH * x + lane]
            if value > best_value:
                best_state, best_value = x, value
        for column in range(_count_operands(columns)):
            marks[columns[column], SELECTED] = indices[start + column] // WIDTH + best_state
        if columns[VARIABLE] >= 0:
            states[columns[VARIABLE]] = best_state
