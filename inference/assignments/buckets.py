"""Kernels that assign variables one at a time, from the log tables of an upward pass.

In reverse elimination order, every other variable of a bucket already has a state, and the sum of
the bucket's tables scores the states of its own variable (Dawid 1992). States are stored with a row
for each variable and a column for each assignment.
"""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_sizes
from semx.inference.elimination.contraction import Tables
from semx.inference.elimination.plan import EliminationPlan
from semx.inference.elimination.reduction import Reduction
from semx.inference.runtime.jit import noinline_jitable, nonallocating_kernel
from semx.inference.runtime.simd import disable_unrolling


class Buckets(NamedTuple):
    """Log tables, grouped by the variable on their first axis, in elimination order.

    Bucket b assigns ``variables[b]`` from the tables ``inputs[input_offsets[b] : ...[b + 1]]``.
    Table t starts at ``values[starts[t]]``, and its further axes are
    ``scopes[scope_offsets[t] + 1 : scope_offsets[t + 1]]``. The bucket's context, which is the
    union of those axes, is ``scopes[context_starts[b] : context_stops[b]]``.
    """

    cardinalities: Ints
    variables: Ints
    context_starts: Ints
    context_stops: Ints
    input_offsets: Ints
    inputs: Ints
    scope_offsets: Ints
    scopes: Ints
    starts: Ints
    values: Floats

    @classmethod
    def from_tree(cls, reduction: Reduction, plan: EliminationPlan, tables: Tables) -> Buckets:
        """Describe a bucket tree, whose states index each variable's supported states."""
        _, offsets, scopes, input_offsets, inputs = plan.clusters
        variables = reduction.free_variables[plan.order]
        return cls(
            compute_sizes(reduction.state_offsets),
            variables,
            offsets[:-1][plan.messages].copy(),
            offsets[1:][plan.messages].copy(),
            input_offsets,
            inputs,
            offsets,
            variables[scopes],
            tables.starts,
            tables.values,
        )


def restore_model_states(reduction: Reduction, states: Ints) -> None:
    """Replace, in place, the indices among supported states by the model's state indices."""
    offsets = reduction.state_offsets
    has_gap = reduction.states[offsets[1:] - 1] >= compute_sizes(offsets)
    states[has_gap] = reduction.states[offsets[:-1][has_gap, None] + states[has_gap]]


@noinline_jitable
def _score_states(buckets: Buckets, bucket: int, states: Ints, column: int, scores: Floats) -> int:
    """Fill `scores` for the assignment in `column`, and return the first best state."""
    cardinalities, scopes, values = buckets.cardinalities, buckets.scopes, buckets.values
    state_count = cardinalities[buckets.variables[bucket]]
    for x in range(state_count):
        disable_unrolling()
        scores[x] = 0
    for index in range(buckets.input_offsets[bucket], buckets.input_offsets[bucket + 1]):
        table, entry, step = buckets.inputs[index], 0, 1
        for slot in range(buckets.scope_offsets[table] + 1, buckets.scope_offsets[table + 1]):
            disable_unrolling()
            entry = entry * cardinalities[scopes[slot]] + states[scopes[slot], column]
            step *= cardinalities[scopes[slot]]
        entry += buckets.starts[table]
        for x in range(state_count):
            disable_unrolling()
            scores[x] += values[entry + x * step]
    best_state = 0
    for x in range(1, state_count):
        disable_unrolling()
        best_state = x if scores[x] > scores[best_state] else best_state
    return best_state


@nonallocating_kernel
def sample_states(
    buckets: Buckets,
    uniforms: Floats,
    states: Ints,
    first_column: int,
    contexts: Ints,
    cached_contexts: Ints,
    cached_sums: Floats,
) -> None:
    """Draw ``len(contexts)`` columns of `states`, with a row of `uniforms` for each bucket.

    The cumulative sums of a bucket's distributions are kept in a direct-mapped cache, keyed by the
    states of its context. ``len(cached_contexts)`` must be a power of two.
    """
    cardinalities, scopes = buckets.cardinalities, buckets.scopes
    for bucket in range(len(buckets.variables) - 1, -1, -1):
        variable = buckets.variables[bucket]
        state_count, context_count = cardinalities[variable], 1
        for sample in range(len(contexts)):
            contexts[sample] = 0
        for slot in range(buckets.context_starts[bucket], buckets.context_stops[bucket]):
            row, cardinality = states[scopes[slot]][first_column:], cardinalities[scopes[slot]]
            context_count *= cardinality
            for sample in range(len(contexts)):
                contexts[sample] = contexts[sample] * cardinality + row[sample]
        line_count = len(cached_contexts)
        while line_count * state_count > len(cached_sums) or line_count >= 2 * context_count:
            line_count //= 2
        for line in range(line_count):
            cached_contexts[line] = -1
        row, row_uniforms = states[variable][first_column:], uniforms[bucket]
        for sample in range(len(contexts)):
            line = contexts[sample] & (line_count - 1)
            start = line * state_count
            if cached_contexts[line] != contexts[sample]:
                cached_contexts[line], sums = contexts[sample], cached_sums[start:]
                best_state = _score_states(buckets, bucket, states, first_column + sample, sums)
                max_score, total = sums[best_state], 0.0
                for x in range(state_count):
                    total += math.exp(sums[x] - max_score)
                    sums[x] = total
            # A binary search without branches, for the first sum above the threshold.
            threshold = row_uniforms[sample] * cached_sums[np.uint64(start + state_count - 1)]
            index, length = start, state_count
            while length > 1:
                half = length >> 1
                index += half * (cached_sums[np.uint64(index + half - 1)] <= threshold)
                length -= half
            row[sample] = index - start


@nonallocating_kernel
def complete_states(
    buckets: Buckets, state_offsets: Ints, fixed_buckets: Ints, states: Ints, losses: Floats
) -> None:
    """Give column c of `states` the best states in the buckets before ``fixed_buckets[c]``.

    ``losses[c, state_offsets[b] + x]`` receives the decrease of the log value if bucket b took
    state x instead, and the buckets before it were completed anew. It is infinite for the best x.
    """
    for column in range(len(fixed_buckets)):
        for bucket in range(fixed_buckets[column] - 1, -1, -1):
            scores = losses[column][state_offsets[bucket] : state_offsets[bucket + 1]]
            best_state = _score_states(buckets, bucket, states, column, scores)
            states[buckets.variables[bucket], column], max_score = best_state, scores[best_state]
            for x in range(len(scores)):
                disable_unrolling()
                scores[x] = max_score - scores[x]
            scores[best_state] = np.inf
