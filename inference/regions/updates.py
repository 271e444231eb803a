"""The belief updates of generalized BP (Heskes, Albers and Kappen, 2003).

With counting numbers c, the state is the outer beliefs b_a and each inner region's remainder r_i.
Every update preserves ``sum_a c_a log b_a + sum_i r_i``, which is the model's log value up to a
constant. An inner region i with parents a is updated by

    (k_i + sum_a c_a) log b_i = r_i + (k_i - c_i) anchor_i + sum_a c_a log b_a(x_i)
    log b_a += log b_i - log b_a(x_i)

where k_i lies between c_i and max(c_i, 0), and the anchor is an earlier log b_i. With k_i = c_i
this is plain generalized BP. With k_i = max(c_i, 0) it is coordinate ascent on the dual of a
convex bound on the free energy, which is tight at the anchors.
"""

import math
from typing import NamedTuple

from semx.factors.arrays import Floats
from semx.inference.regions.tables import Layout
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel

# An outer region's probabilities are recomputed from its logarithms once updates may have scaled
# them by exp(this), so entries that had underflowed stay below 1e-260.
MAX_LOG_DRIFT = 100.0
# A smaller marginal could consist of such entries, and is recomputed from the logarithms.
MIN_LINEAR_MARGINAL = 1e-200
# Cycles of zeros can double a log belief in each sweep. Overflow would look like a hard zero.
MIN_LOG_BELIEF = -1e100


class RegionState(NamedTuple):
    """Arrays over the entries of all regions, then over regions, then scratch arrays."""

    log_beliefs: Floats
    beliefs: Floats
    remainders: Floats
    anchors: Floats
    drifts: Floats
    log_marginals: Floats
    scratch: Floats


@nonallocating_kernel
def run_sweep(layout: Layout, state: RegionState, first: int, end: int, convexity: float) -> float:
    """Update the inner regions ``range(first, end)``, and return the maximum residual.

    `convexity` moves k_i from c_i, at 0, to max(c_i, 0), at 1. The residual is infinite if a
    region has no possible entry.
    """
    residual = 0.0
    for region in range(first, end):
        start = layout.entry_offsets[region]
        size = layout.entry_offsets[region + 1] - start
        first_link, end_link = layout.link_offsets[region], layout.link_offsets[region + 1]
        parent_weight = 0.0
        for link in range(first_link, end_link):
            parent_weight += layout.counting_numbers[layout.link_parents[link]]
            _marginalize(layout, state, link, (link - first_link) * size, size)
        number = layout.counting_numbers[region]
        anchor_weight = max(-number, 0.0) * (convexity if number + parent_weight > 1e-3 else 1.0)
        divisor, maximum = number + anchor_weight + parent_weight, -math.inf
        for entry in range(size):
            total = state.remainders[start + entry]
            for link in range(first_link, end_link):
                log_marginal = state.log_marginals[(link - first_link) * size + entry]
                total += layout.counting_numbers[layout.link_parents[link]] * log_marginal
            state.remainders[start + entry] = total
            if total > -math.inf:
                total += anchor_weight * state.anchors[start + entry]
            state.scratch[entry] = total / divisor
            maximum = max(maximum, state.scratch[entry])
        if maximum == -math.inf:
            return math.inf
        distance = _store_belief(state, start, size, maximum, parent_weight, convexity < 1)
        residual = max(residual, distance)
        for link in range(first_link, end_link):
            offset = (link - first_link) * size
            residual = max(residual, _rescale_parent(layout, state, link, offset, start, size))
    return residual


@inline_jitable
def _marginalize(layout: Layout, state: RegionState, link: int, offset: int, size: int) -> None:
    """Write the parent's log marginal on the link's inner region to ``log_marginals[offset:]``."""
    parent, projection = layout.link_parents[link], layout.link_projections[link]
    start = layout.entry_offsets[parent]
    parent_size = layout.entry_offsets[parent + 1] - start
    if state.drifts[parent] > MAX_LOG_DRIFT:
        state.drifts[parent] = 0.0
        for entry in range(start, start + parent_size):
            state.beliefs[entry] = math.exp(state.log_beliefs[entry])
    for entry in range(size):
        state.scratch[entry], state.log_marginals[offset + entry] = 0.0, 0.0
    for entry in range(parent_size):
        state.scratch[layout.projections[projection + entry]] += state.beliefs[start + entry]
    has_underflow = False
    for entry in range(size):
        has_underflow |= state.scratch[entry] < MIN_LINEAR_MARGINAL
    if has_underflow:
        for entry in range(size):
            state.scratch[entry], state.log_marginals[offset + entry] = 0.0, -math.inf
        for entry in range(parent_size):
            target = offset + layout.projections[projection + entry]
            log_belief = state.log_beliefs[start + entry]
            state.log_marginals[target] = max(state.log_marginals[target], log_belief)
        for entry in range(parent_size):
            log_belief = state.log_beliefs[start + entry]
            if log_belief > -math.inf:
                target = layout.projections[projection + entry]
                state.scratch[target] += math.exp(log_belief - state.log_marginals[offset + target])
    for entry in range(size):
        state.log_marginals[offset + entry] += math.log(state.scratch[entry])


@inline_jitable
def _store_belief(
    state: RegionState,
    start: int,
    size: int,
    maximum: float,
    parent_weight: float,
    is_unstable: bool,
) -> float:
    """Normalize the log belief in `scratch`, and return its distance from the anchor."""
    total = 0.0
    for entry in range(size):
        state.beliefs[start + entry] = math.exp(state.scratch[entry] - maximum)
        total += state.beliefs[start + entry]
    log_total, distance = math.log(total), 0.0
    for entry in range(start, start + size):
        state.beliefs[entry] /= total
        log_belief = state.scratch[entry - start]
        if log_belief > -math.inf:
            log_belief = max((log_belief - maximum) - log_total, MIN_LOG_BELIEF)
            state.remainders[entry] -= parent_weight * log_belief
            # An entry too improbable to affect the residual must also have stopped increasing.
            growth = (log_belief - state.anchors[entry]) / (1 - log_belief)
            if is_unstable:  # A collapse to zero is divergence, not a fixed point.
                growth = abs(growth) if log_belief > MIN_LOG_BELIEF else 1.0
            distance = max(distance, min(growth, 1.0))
        state.log_beliefs[entry] = log_belief
    return distance


@inline_jitable
def _rescale_parent(
    layout: Layout, state: RegionState, link: int, offset: int, start: int, size: int
) -> float:
    """Make the parent agree with the inner belief at `start`, and return their prior distance."""
    parent, projection = layout.link_parents[link], layout.link_projections[link]
    distance, drift = 0.0, 0.0
    for entry in range(size):
        log_ratio = log_belief = state.log_beliefs[start + entry]
        if log_belief > -math.inf:
            log_ratio -= state.log_marginals[offset + entry]
            drift = max(drift, abs(log_ratio))
        state.log_marginals[offset + entry] = log_ratio
        ratio = state.scratch[entry] = math.exp(min(log_ratio, MAX_LOG_DRIFT))
        distance = max(distance, state.beliefs[start + entry] * min(abs(ratio - 1), 1.0))
    state.drifts[parent] += drift
    parent_start = layout.entry_offsets[parent]
    for entry in range(layout.entry_offsets[parent + 1] - parent_start):
        target = layout.projections[projection + entry]
        state.log_beliefs[parent_start + entry] += state.log_marginals[offset + target]
        state.beliefs[parent_start + entry] *= state.scratch[target]
    return distance
