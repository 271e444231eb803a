"""Max-product messages through tables that depend only on the distance of two labels.

With ``theta(a, b) = f(|a - b|)``, where ``f`` is highest at 0 and constant and lowest beyond a
radius ``r``, a message is a distance transform (Felzenszwalb and Huttenlocher 2006)::

    m(b) = max(f(r + 1) + max_a cavity(a), max_{|d| <= r} cavity(b + d) + f(|d|))

That takes O(k r) time for any such ``f``, and O(k) if it is linear or quadratic up to the radius.

The ``TABLE`` record of such a table has its kind in ``entry_offset`` and its radius in
``value_offset``. It has no working copy: ``f`` is the first row of the model's table.
"""

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.sparse_tables import DENSE
from semx.inference.message_passing.kernels.buffers import (
    MessageBuffers,
    Record,
    Scratch,
    pad_size,
)
from semx.inference.message_passing.kernels.messages import compute_cavity
from semx.inference.runtime.jit import inline_jitable, noinline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import (
    WIDTH,
    broadcast,
    disable_unrolling,
    load,
    load_broadcast,
    maximum,
    store,
)

BAND, LINEAR, QUADRATIC = DENSE - 1, DENSE - 2, DENSE - 3
# A transform pads the cavity with a margin of up to its own width on each side.
DISTANCE_SCRATCH_ROWS = 3
# Below these radii, the O(k r) transform is faster than the O(k) ones.
MIN_LINEAR_RADIUS = 6
MIN_QUADRATIC_RADIUS = 48
# The relative rounding error up to which `f` counts as linear or quadratic.
PROFILE_TOLERANCE = 4e-15


@nonallocating_kernel
def mark_distance_tables(tables: np.ndarray, shapes: Ints, log_tables: Floats) -> None:
    """Convert the records of the distance tables among the dense `tables`, of (t, 2) `shapes`."""
    previous_offset, previous_size, kind, radius = -1, 0, DENSE, 0
    for index in range(len(tables)):
        table, size = tables[index], shapes[index, 0]
        if size != shapes[index, 1] or table.scale <= 0:
            continue
        if table.source_offset != previous_offset or size != previous_size:
            previous_offset, previous_size = table.source_offset, size
            kind, radius = _classify_table(log_tables, previous_offset, size)
        if kind != DENSE:
            table.entry_offset, table.value_offset, table.entry_count = kind, radius, 0


@inline_jitable
def _classify_table(log_tables: Floats, offset: int, size: int) -> tuple[int, int]:
    """Return the kind and the radius of the square table at `offset`."""
    peak, background, radius = log_tables[offset], log_tables[offset + size - 1], 0
    for row in range(size):
        for column in range(size):
            value = log_tables[offset + row * size + column]
            expected = log_tables[offset + abs(row - column)]
            if value != expected or not -np.inf < background <= value <= peak:
                return DENSE, 0
            if row == 0 and value > background:
                radius = column
    if radius < MIN_LINEAR_RADIUS:
        return BAND, radius
    # Dividing by the radius keeps the rounding error of `drop` from growing with the distance.
    drop = log_tables[offset + radius] - peak
    tolerance = PROFILE_TOLERANCE * (abs(peak) + abs(background))
    is_linear, is_quadratic = True, radius >= MIN_QUADRATIC_RADIUS
    for distance in range(size):
        disable_unrolling()
        value, ratio = log_tables[offset + distance], distance / radius
        is_linear &= abs(max(peak + drop * ratio, background) - value) <= tolerance
        is_quadratic &= abs(max(peak + drop * ratio * ratio, background) - value) <= tolerance
    return LINEAR if is_linear else QUADRATIC if is_quadratic else BAND, radius


@inline_jitable
def compute_distance_message(
    buffers: MessageBuffers, scratch: Scratch, sender: Record, slot: int, table: Record
) -> float:
    """Write the unnormalized message of `slot` to ``scratch.message``, and return its maximum."""
    log_tables, offset, scale = buffers.log_tables, table.source_offset, table.scale
    message, size, radius = scratch.message, sender.state_count, table.value_offset
    peak = scale * log_tables[np.uint64(offset)]
    background = load_broadcast(log_tables, offset + size - 1) * scale
    if radius == 0:  # A Potts table.
        cavity_max = compute_cavity(buffers, sender, slot, message, 0)
        for state in range(0, size, WIDTH):
            store(message, state, maximum(load(message, state) + peak, background + cavity_max))
        return cavity_max + peak
    padded, band_radius = scratch.cavity, radius if table.entry_offset == BAND else WIDTH - 1
    margin = pad_size(band_radius)
    end = margin + pad_size(size)
    for index in range(0, margin, WIDTH):
        store(padded, index, broadcast(-np.inf))
        store(padded, end + index, broadcast(-np.inf))
    cavity_max = compute_cavity(buffers, sender, slot, padded, margin)
    if table.entry_offset != BAND:
        slope = (scale * log_tables[np.uint64(offset + radius)] - peak) / radius
        if table.entry_offset == LINEAR:
            _apply_linear_steps(padded, margin, end, WIDTH * slope)
        else:
            _apply_parabolas(padded, margin, size, slope / radius, scratch.operand)
            band_radius = 0
    for index in range(margin, end, WIDTH):
        value = load(padded, index) + peak
        for distance in range(1, band_radius + 1):
            neighbors = maximum(load(padded, index - distance), load(padded, index + distance))
            term = load_broadcast(log_tables, offset + distance) * scale + neighbors
            value = maximum(value, term)
        store(message, index - margin, maximum(value, background + cavity_max))
    return cavity_max + peak


@inline_jitable
def _apply_linear_steps(values: Floats, begin: int, end: int, step_value: float) -> None:
    """Transform over the distances that are multiples of `WIDTH`. A band adds the remainder."""
    running_max = broadcast(-np.inf)
    for index in range(begin, end, WIDTH):
        running_max = maximum(running_max + step_value, load(values, index))
        store(values, index, running_max)
    for index in range(end - 2 * WIDTH, begin - 1, -WIDTH):
        running_max = maximum(running_max + step_value, load(values, index))
        store(values, index, running_max)


@noinline_jitable
def _apply_parabolas(values: Floats, begin: int, size: int, curvature: float, hull: Floats) -> None:
    """Set ``values[b] = max_a values[a] + curvature * (a - b) ** 2``, by an upper envelope.

    `hull` stores three numbers for each parabola: its center, its height and where it starts.
    """
    top = -3
    for state in range(size):
        height, start = values[begin + state], -np.inf
        if height == -np.inf:
            continue
        while top >= 0:
            center = hull[top]
            start = (state + center + (height - hull[top + 1]) / (curvature * (state - center))) / 2
            if start > hull[top + 2]:
                break
            top, start = top - 3, -np.inf
        top += 3
        hull[top], hull[top + 1], hull[top + 2] = state, height, start
    for state in range(size - 1, -1, -1):
        while hull[top + 2] > state:
            top -= 3
        distance = state - hull[top]
        values[begin + state] = hull[top + 1] + curvature * distance * distance
