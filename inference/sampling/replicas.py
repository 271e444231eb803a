"""Gibbs sweeps over blocks of replicas, with one replica in each SIMD lane."""

import dataclasses
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.model import FactorModel
from semx.inference.graph.incidence import Incidence
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import (
    WIDTH,
    broadcast,
    exp,
    load,
    load_broadcast,
    maximum,
    minimum,
    reduce_sum,
    select_greater,
    store,
)
from semx.inference.sampling.random_bits import convert_to_uniform, draw_bits

# Four vectors give the sum over a variable's couplings enough independent accumulators.
BLOCK_SIZE = 4 * WIDTH
# The costs of one block on one AMD EPYC core: sampling, per state; a coupling, per direction;
SECONDS_PER_STATE = 3e-8
SECONDS_PER_COUPLING = 2e-9
# and for any other factor, per variable: locating a table row, and reading one of its entries.
SECONDS_PER_SLOT = 1.5e-8
SECONDS_PER_ENTRY = 8e-9
# `exp` overflows above 709.
MAX_EXPONENT = 700.0


class Couplings(NamedTuple):
    """For each binary variable, its binary neighbors and the log weight of both having state 1."""

    offsets: Ints
    neighbors: Ints
    weights: Floats


def extract_couplings(model: FactorModel) -> tuple[Couplings, Incidence, float]:
    """Split a compact `model` without zeros into couplings and the remaining model.

    Also returns the log value of the assignment in which every variable has state 0.
    """
    starts, arities = model.scope_offsets[:-1], model.arities
    is_coupling = np.diff(model.table_starts, append=len(model.log_tables)) == 4
    sources, targets = model.scope_variables[starts[is_coupling] + np.arange(2)[:, None]]
    tables = model.log_tables[model.table_starts[is_coupling] + np.arange(4)[:, None]]
    variables, neighbors = np.append(sources, targets), np.append(targets, sources)
    fields = np.append(tables[2] - tables[0], tables[1] - tables[0])
    log_unary = model.log_unary + np.bincount(
        model.state_offsets[variables] + 1, fields, len(model.log_unary)
    )
    keys, indices = np.unique(variables * model.n_variables + neighbors, return_inverse=True)
    weights = np.tile(tables[0] - tables[1] - tables[2] + tables[3], 2)
    couplings = Couplings(
        np.searchsorted(keys, np.arange(model.n_variables + 1) * model.n_variables),
        keys % max(1, model.n_variables),
        np.bincount(indices, weights).astype(np.float64),
    )
    remainder = dataclasses.replace(
        model,
        log_unary=log_unary,
        scope_offsets=compute_offsets(arities[~is_coupling]),
        scope_variables=model.scope_variables[
            expand_ranges(starts[~is_coupling], arities[~is_coupling])
        ],
        table_starts=model.table_starts[~is_coupling],
        strengths=model.strengths[~is_coupling],
    )
    log_value = model.log_value(np.zeros(model.n_variables, np.int64))
    return couplings, Incidence.from_model(remainder), log_value


def predict_block_seconds(couplings: Couplings, model: Incidence) -> float:
    """Return the predicted time of one sweep of one block."""
    row_lengths = model.cardinalities[model.scope_variables]
    seconds = SECONDS_PER_STATE * (1 + len(model.log_unary))
    seconds += SECONDS_PER_COUPLING * len(couplings.weights) + SECONDS_PER_SLOT * len(row_lengths)
    return seconds + SECONDS_PER_ENTRY * float(row_lengths.sum())


@nonallocating_kernel
def run_sweeps(
    couplings: Couplings,
    model: Incidence,
    inverse_temperatures: Floats,
    block_states: Floats,
    block_log_values: Floats,
    block_log_weights: Floats,
    totals: Floats,
    scratch: Floats,
    random_state: Ints,
) -> None:
    """Sweep each block at each of ``inverse_temperatures[1:]``, and update its importance weights.

    A row of `block_states` has `BLOCK_SIZE` states for each variable. Each conditional distribution
    is added to `totals`. `scratch` has 3 rows of `BLOCK_SIZE` items for each state of a variable.
    """
    scores, weights, uniforms = scratch[0], scratch[1], scratch[2]
    for block in range(len(block_states)):
        states, log_values = block_states[block], block_log_values[block]
        for sweep in range(1, len(inverse_temperatures)):
            beta = inverse_temperatures[sweep]
            for lane in range(BLOCK_SIZE):
                step = beta - inverse_temperatures[sweep - 1]
                block_log_weights[block, lane] += step * log_values[lane]
            for variable in range(len(model.cardinalities)):
                _compute_scores(couplings, model, variable, states, scores, weights)
                for lane in range(0, BLOCK_SIZE, 2):
                    bits = draw_bits(random_state)
                    uniforms[lane] = convert_to_uniform(bits)
                    uniforms[lane + 1] = convert_to_uniform(bits >> 32)
                row = states[variable * BLOCK_SIZE :]
                state_totals = totals[model.state_offsets[variable] :]
                state_count = model.cardinalities[variable]
                if state_count == 2:
                    _sample_binary(scores, beta, uniforms, row, log_values, state_totals)
                else:
                    _sample_states(
                        scores, weights, state_count, beta, uniforms, row, log_values, state_totals
                    )


@inline_jitable
def _compute_scores(
    couplings: Couplings,
    model: Incidence,
    variable: int,
    states: Floats,
    scores: Floats,
    entries: Floats,
) -> None:
    """Fill `scores` with each state's log value, up to a constant. `entries` is scratch space."""
    first = second = third = fourth = broadcast(0.0)
    for index in range(couplings.offsets[variable], couplings.offsets[variable + 1]):
        weight = load_broadcast(couplings.weights, index)
        row = couplings.neighbors[np.uint64(index)] * BLOCK_SIZE
        first += weight * load(states, row)
        second += weight * load(states, row + WIDTH)
        third += weight * load(states, row + 2 * WIDTH)
        fourth += weight * load(states, row + 3 * WIDTH)
    state_count = model.cardinalities[variable]
    for x in range(state_count):
        unary = load_broadcast(model.log_unary, model.state_offsets[variable] + x)
        store(scores, x * BLOCK_SIZE, unary + first * float(x))
        store(scores, x * BLOCK_SIZE + WIDTH, unary + second * float(x))
        store(scores, x * BLOCK_SIZE + 2 * WIDTH, unary + third * float(x))
        store(scores, x * BLOCK_SIZE + 3 * WIDTH, unary + fourth * float(x))
    for slot in model.slots[model.slot_offsets[variable] : model.slot_offsets[variable + 1]]:
        factor = model.factors[slot]
        first = second = third = fourth = broadcast(float(model.table_starts[factor]))
        for other_slot in range(model.scope_offsets[factor], model.scope_offsets[factor + 1]):
            if other_slot != slot:
                weight = broadcast(float(model.strides[other_slot]))
                row = model.scope_variables[other_slot] * BLOCK_SIZE
                first += weight * load(states, row)
                second += weight * load(states, row + WIDTH)
                third += weight * load(states, row + 2 * WIDTH)
                fourth += weight * load(states, row + 3 * WIDTH)
        store(entries, 0, first)
        store(entries, WIDTH, second)
        store(entries, 2 * WIDTH, third)
        store(entries, 3 * WIDTH, fourth)
        for x in range(state_count):
            table, row_scores = (
                model.log_tables[x * model.strides[slot] :],
                scores[x * BLOCK_SIZE :],
            )
            for lane in range(BLOCK_SIZE):
                row_scores[lane] += table[np.uint64(np.int64(entries[lane]))]


@inline_jitable
def _sample_binary(
    scores: Floats, beta: float, uniforms: Floats, row: Floats, log_values: Floats, totals: Floats
) -> None:
    """Apply `_sample_states` to two states, with one exponential."""
    total = broadcast(0.0)
    for lane in range(0, BLOCK_SIZE, WIDTH):
        log_odds = load(scores, BLOCK_SIZE + lane) - load(scores, lane)
        probability = 1.0 / (1.0 + exp(minimum(log_odds * -beta, MAX_EXPONENT)))
        state = select_greater(probability, load(uniforms, lane), 1.0, 0.0)
        store(log_values, lane, load(log_values, lane) + (state - load(row, lane)) * log_odds)
        store(row, lane, state)
        total += probability
    totals[0] += BLOCK_SIZE - reduce_sum(total)
    totals[1] += reduce_sum(total)


@inline_jitable
def _sample_states(
    scores: Floats,
    weights: Floats,
    state_count: int,
    beta: float,
    uniforms: Floats,
    row: Floats,
    log_values: Floats,
    totals: Floats,
) -> None:
    """Replace the states in `row`, and add the change of their scores to `log_values`."""
    for lane in range(0, BLOCK_SIZE, WIDTH):
        max_score = old_score = new_score = load(scores, lane)
        for x in range(1, state_count):
            score = load(scores, x * BLOCK_SIZE + lane)
            max_score = maximum(max_score, score)
            old_score = select_greater(load(row, lane), x - 0.5, score, old_score)
        total = state = broadcast(0.0)
        for x in range(state_count):
            weight = exp((load(scores, x * BLOCK_SIZE + lane) - max_score) * beta)
            store(weights, x * WIDTH, weight)
            total += weight
        remaining, scale = load(uniforms, lane), 1.0 / total
        for x in range(state_count):
            probability = load(weights, x * WIDTH) * scale
            state = select_greater(remaining, 0.0, float(x), state)
            new_score = select_greater(
                remaining, 0.0, load(scores, x * BLOCK_SIZE + lane), new_score
            )
            remaining -= probability
            totals[x] += reduce_sum(probability)
        store(log_values, lane, load(log_values, lane) + (new_score - old_score))
        store(row, lane, state)
