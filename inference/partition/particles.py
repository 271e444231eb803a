"""Sequential Monte Carlo over the variables of a model (Naesseth, Lindsten and Schön 2014).

Each step draws one variable from the product of some log tables. Among them are messages, which
predict the sum over later variables. The weight of a particle is multiplied by the sum of that
product, and divided by the messages that predicted this sum. The predictions cancel in the end, so
the mean weight estimates Z without bias.
"""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.inference.elimination.rows import MIN_LOG_SHIFT
from semx.inference.graph.incidence import compute_strides
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import (
    WIDTH,
    broadcast,
    exp,
    load,
    log,
    maximum,
    reduce_max,
    reduce_sum,
    select_greater,
    store,
)
from semx.inference.runtime.threads import Deadline
from semx.inference.sampling.compact import Samples
from semx.inference.sampling.random_bits import convert_to_uniform, create_random_state, draw_bits
from semx.inference.sampling.resampling import MIN_EFFECTIVE_FRACTION, draw_ancestors

# Particles are processed in chunks that stay in cache, so their number is a multiple of this.
CHUNK_SIZE = 32
# The costs of one particle on one AMD EPYC core: a step, reading one entry, and one table axis.
SECONDS_PER_STEP = 1.2e-8
SECONDS_PER_ENTRY = 1.5e-9
SECONDS_PER_SLOT = 3e-10
# Particles times steps between deadline checks: about ten milliseconds for binary variables.
DEADLINE_CHECK_STATES = 2**20


class Proposal(NamedTuple):
    """The steps, each with one of ``variables`` and a range of tables.

    A table starts at ``table_starts`` in ``log_values``, and has a range of slots for its axes.
    ``table_strides`` is its stride for the step's variable, or 0 for a message that the step
    divides by. A step that ``is_weighted`` changes the weights.
    """

    variables: Ints
    state_counts: Ints
    is_weighted: np.ndarray
    table_offsets: Ints
    table_starts: Ints
    table_strides: Ints
    slot_offsets: Ints
    slot_variables: Ints
    slot_strides: Ints
    log_values: Floats

    @classmethod
    def from_tables(
        cls,
        cardinalities: Ints,
        variables: Ints,
        is_weighted: np.ndarray,
        table_steps: Ints,
        table_starts: Ints,
        scopes: tuple[Ints, Ints],
        log_values: Floats,
    ) -> Proposal:
        """Index tables in C order. `scopes` is their arities and their concatenated variables."""
        order = np.argsort(table_steps, kind="stable")
        arities = scopes[0][order]
        offsets = compute_offsets(arities)
        slot_variables = scopes[1][expand_ranges(compute_offsets(scopes[0])[order], arities)]
        strides = compute_strides(cardinalities, offsets, slot_variables)
        slot_tables = np.arange(len(order)).repeat(arities)
        is_sampled = slot_variables == variables[table_steps[order]][slot_tables]
        table_strides = np.zeros(len(order), np.int64)
        table_strides[slot_tables[is_sampled]] = strides[is_sampled]
        return cls(
            variables.copy(),
            cardinalities[variables],
            is_weighted,
            compute_offsets(np.bincount(table_steps, minlength=len(variables))),
            table_starts[order],
            table_strides,
            compute_offsets(arities - (table_strides > 0)),
            slot_variables[~is_sampled],
            strides[~is_sampled],
            log_values,
        )

    def predict_particle_seconds(self) -> float:
        """Return the predicted time of all steps for one particle."""
        entry_count = self.state_counts @ (2 + compute_sizes(self.table_offsets))
        seconds = SECONDS_PER_STEP * len(self.variables) + SECONDS_PER_ENTRY * float(entry_count)
        return seconds + SECONDS_PER_SLOT * len(self.slot_variables)


def run_particle_filter(
    proposal: Proposal, samples: Samples, rng: np.random.Generator, deadline: Deadline
) -> float | None:
    """Extend the equally weighted `samples` by the variables of `proposal`, in place.

    Returns the logarithm of the mean weight, or None at `deadline`. Resampling copies only the rows
    that later steps read, and the others follow the genealogy at the end.
    """
    step_count, particle_count = len(proposal.variables), samples.shape[1]
    first_steps, last_steps = np.full(len(samples), -1), np.full(len(samples), -1)
    first_steps[proposal.variables] = last_steps[proposal.variables] = np.arange(step_count)
    slot_counts = compute_sizes(proposal.slot_offsets[proposal.table_offsets])
    np.maximum.at(last_steps, proposal.slot_variables, np.arange(step_count).repeat(slot_counts))
    log_weights, random_state = np.zeros(particle_count), create_random_state(rng)
    max_state_count = proposal.state_counts.max(initial=1)
    scratch = np.empty((3, max_state_count * CHUNK_SIZE)), np.empty(CHUNK_SIZE, np.uint32)
    batch_size = 1 + DEADLINE_CHECK_STATES // (particle_count * max_state_count)
    genealogy, step, log_mean = [], 0, 0.0
    while step < step_count:
        end_step = min(step + batch_size, step_count)
        step, is_degenerate = _run_steps(
            proposal, step, end_step, samples, log_weights, *scratch, random_state
        )
        if log_weights.max() == -np.inf:
            return -math.inf
        if deadline.expired():
            return None
        if is_degenerate or step == step_count:
            ancestors, log_increment = draw_ancestors(log_weights, rng)
            log_mean, log_weights[:] = log_mean + log_increment, 0
            _permute_rows(samples, (first_steps < step) & (last_steps >= step), ancestors)
            genealogy.append((step, ancestors.astype(np.uint16)))
    lineage = np.arange(particle_count, dtype=np.uint16)
    for index in reversed(range(len(genealogy))):
        step, parents = genealogy[index]
        lineage, previous_step = parents[lineage], genealogy[index - 1][0] if index else -1
        _permute_rows(samples, (previous_step <= last_steps) & (last_steps < step), lineage)
    return log_mean


def _permute_rows(samples: Samples, row_mask: np.ndarray, columns: np.ndarray) -> None:
    samples[row_mask] = samples[row_mask].take(columns, axis=1)


@nonallocating_kernel
def count_states(samples: Samples, state_offsets: Ints, counts: Floats) -> None:
    """Add the number of samples with each state to the flat `counts`."""
    for variable in range(len(samples)):
        row, row_counts = samples[variable], counts[state_offsets[variable] :]
        if state_offsets[variable + 1] - state_offsets[variable] == 2:
            total = 0
            for index in range(len(row)):
                total += row[index]
            row_counts[0] += len(row) - total
            row_counts[1] += total
        else:
            for index in range(len(row)):
                row_counts[row[index]] += 1


@nonallocating_kernel
def _run_steps(
    proposal: Proposal,
    first_step: int,
    end_step: int,
    samples: Samples,
    log_weights: Floats,
    scratch: Floats,
    entries: np.ndarray,
    random_state: Ints,
) -> tuple[int, bool]:
    """Run steps until the weights need resampling. Returns the next step, and whether they do."""
    scores, predictions, draws = scratch[0], scratch[1], scratch[2]
    for step in range(first_step, end_step):
        state_count, max_log_weight = proposal.state_counts[step], broadcast(-np.inf)
        for start in range(0, len(log_weights), CHUNK_SIZE):
            _gather_scores(proposal, step, samples, start, entries, scores, predictions)
            for lane in range(0, CHUNK_SIZE, 2):
                bits = draw_bits(random_state)
                draws[lane] = convert_to_uniform(bits)
                draws[lane + 1] = convert_to_uniform(bits >> 32)
            for lane in range(0, CHUNK_SIZE, WIDTH):
                shift = broadcast(MIN_LOG_SHIFT)
                for x in range(state_count):
                    shift = maximum(shift, load(scores, x * CHUNK_SIZE + lane))
                total = state = broadcast(0.0)
                for x in range(state_count):
                    weight = exp(load(scores, x * CHUNK_SIZE + lane) - shift)
                    store(scores, x * CHUNK_SIZE + lane, weight)
                    total += weight
                remaining = load(draws, lane) * total
                for x in range(state_count):
                    state = select_greater(remaining, 0.0, float(x), state)
                    remaining -= load(scores, x * CHUNK_SIZE + lane)
                store(draws, lane, state)
                if proposal.is_weighted[step]:
                    previous = load(log_weights, start + lane)
                    updated = previous + (shift - load(predictions, lane)) + log(total)
                    updated = select_greater(total, 0.0, updated, -np.inf)
                    updated = select_greater(previous, -np.inf, updated, -np.inf)
                    store(log_weights, start + lane, updated)
                    max_log_weight = maximum(max_log_weight, updated)
            row = samples[proposal.variables[step], start:]
            for lane in range(CHUNK_SIZE):
                row[lane] = np.int32(draws[lane])
        if proposal.is_weighted[step]:
            shift, total = broadcast(reduce_max(max_log_weight)), broadcast(0.0)
            squares = broadcast(0.0)
            for start in range(0, len(log_weights), WIDTH):
                weight = exp(load(log_weights, start) - shift)
                total += weight
                squares += weight * weight
            effective_count = reduce_sum(total) * reduce_sum(total) / reduce_sum(squares)
            if not effective_count >= MIN_EFFECTIVE_FRACTION * len(log_weights):
                return step + 1, True
    return end_step, False


@inline_jitable
def _gather_scores(
    proposal: Proposal,
    step: int,
    samples: Samples,
    start: int,
    entries: np.ndarray,
    scores: Floats,
    predictions: Floats,
) -> None:
    """Sum a step's tables for each state and its messages, for the chunk that begins at `start`."""
    for lane in range(0, proposal.state_counts[step] * CHUNK_SIZE, WIDTH):
        store(scores, lane, broadcast(0.0))
    for lane in range(0, CHUNK_SIZE, WIDTH):
        store(predictions, lane, broadcast(0.0))
    for table in range(proposal.table_offsets[step], proposal.table_offsets[step + 1]):
        for lane in range(CHUNK_SIZE):
            entries[lane] = 0
        for slot in range(proposal.slot_offsets[table], proposal.slot_offsets[table + 1]):
            row, stride = (
                samples[proposal.slot_variables[slot], start:],
                proposal.slot_strides[slot],
            )
            for lane in range(CHUNK_SIZE):
                entries[lane] += stride * row[lane]
        stride = proposal.table_strides[table]
        for x in range(proposal.state_counts[step] if stride else 1):
            values = proposal.log_values[proposal.table_starts[table] + x * stride :]
            sums = scores[x * CHUNK_SIZE :] if stride else predictions
            for lane in range(CHUNK_SIZE):
                sums[lane] += values[entries[lane]]
