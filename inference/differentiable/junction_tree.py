"""The derivative of exact marginals, by two passes over a bucket tree with dual numbers.

The Jacobian of the marginals is the Hessian of log Z, which is symmetric. A vector-Jacobian product
is therefore the derivative of all beliefs when the unaries move along the vector (Pearlmutter
1994). With ``q(x | s)`` a cluster's conditional of its variable given its separator, and ``t`` the
sum of the tangents of the cluster's inputs::

    upward:    t_message(s) = sum_x q(x | s) t(x, s)
    downward:  dP(x, s) = q(x | s) (dP(s) + P(s) (t(x, s) - t_message(s)))

Unlike finite differences, this stays accurate for a vector such as ``1 / marginals``.
"""

import itertools

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.inference.elimination.plan import Clusters
from semx.inference.elimination.problem import EliminationProblem
from semx.inference.options import Options
from semx.inference.runtime import simd
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, broadcast, load, store

# Samples that share one pass, at most. It amortizes the indexing of an entry.
MAX_LANE_COUNT = 64
# More lanes are used only while the four arrays of a pass stay about this small, in bytes.
TARGET_PASS_BYTES = 2**22
# Cluster entries times lanes in one kernel call: tens of milliseconds, so that Ctrl-C works.
BLOCK_ENTRY_COUNT = 2**24
# The shift of a row of -inf. Any finite number avoids NaN.
_MIN_SHIFT = -1.7e308
# The columns of the kernel's `inputs`. STEP is the stride of the eliminated variable.
_OFFSET, _STEP, _STRIDES = range(3)


def differentiate_exact_marginals(
    model: FactorModel, options: Options, log_unary: Floats, log_tables: Floats, gradient: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient of ``(gradient * marginals).sum()`` for the unaries and the tables.

    Every array has a row for each sample. The potentials must include the hard zeros of `model`.
    """
    problem = EliminationProblem.from_model(model, options)
    plan, reduction = problem.get_exact_plan(), problem.reduction
    if plan is None or 4 * 8 * WIDTH * plan.sizes.sum() > problem.memory_limit:
        raise IntractableError(
            "the gradient of the exact marginals needs more than memory_limit, which is "
            f"{problem.memory_limit / 2**30:.3g} GiB; raise it, or use method 'ctrw'"
        )
    sizes = plan.sizes.astype(np.int64)
    starts, factor_sizes = compute_offsets(sizes), sizes[: plan.n_factors]
    _, entries = reduction.gather_log_tables(plan.axes)
    sources = model.table_starts[reduction.factors].repeat(factor_sizes) + entries
    strengths = model.strengths[reduction.factors].repeat(factor_sizes)[:, None]
    is_unary = np.zeros(len(sizes), bool)
    is_unary[plan.unaries] = True
    unary_rows = np.flatnonzero(is_unary.repeat(sizes))
    states = reduction.get_state_indices(plan.order)
    roots = starts[plan.messages][sizes[plan.messages] == 1]

    lane_count = min(MAX_LANE_COUNT, TARGET_PASS_BYTES // (32 * starts[-1] + 1), len(gradient))
    lane_count = max(1, -(-int(lane_count) // WIDTH)) * WIDTH
    block_indices = np.cumsum(plan.cluster_sizes) * lane_count // BLOCK_ENTRY_COUNT
    boundaries = [0, *(np.flatnonzero(np.diff(block_indices)) + 1).tolist(), len(block_indices)]
    blocks, clusters = list(itertools.pairwise(boundaries)), plan.clusters
    max_arity = compute_sizes(clusters.scope_offsets).max(initial=0)
    workspace = (
        np.empty((compute_sizes(clusters.input_offsets).max(initial=0), _STRIDES + max_arity), int),
        np.empty(max_arity, np.int64),
        np.empty(2 * WIDTH * clusters.cardinalities.max(initial=0)),
    )
    unary_gradient, table_gradient = np.zeros(gradient.shape), np.zeros(log_tables.shape)
    for first in range(0, len(gradient), lane_count):
        samples = np.minimum(np.arange(first, first + lane_count), len(gradient) - 1)[None]
        arrays = np.zeros((4, starts[-1], lane_count))
        log_values, tangents, probabilities, derivatives = arrays
        log_values[: len(sources)] = log_tables[samples, sources[:, None]] * strengths
        log_values[unary_rows] = log_unary[samples, states[:, None]]
        tangents[unary_rows] = gradient[samples, states[:, None]]
        probabilities[roots] = 1
        arguments = clusters, starts * lane_count, lane_count, *arrays.reshape(4, -1), *workspace
        for start, stop in blocks:
            _run_pass(*arguments, start, stop, 1)
        for start, stop in reversed(blocks):
            _run_pass(*arguments, stop - 1, start - 1, -1)
        rows = slice(first, first + lane_count)
        derivatives = derivatives[:, : len(gradient) - first]
        unary_gradient[rows, states] = derivatives[unary_rows].T
        np.add.at(table_gradient[rows].T, sources, derivatives[: len(sources)] * strengths)
    return unary_gradient, table_gradient


@nonallocating_kernel
def _run_pass(
    clusters: Clusters,
    starts: Ints,
    lane_count: int,
    log_values: Floats,
    tangents: Floats,
    probabilities: Floats,
    derivatives: Floats,
    inputs: Ints,
    digits: Ints,
    scratch: Floats,
    first: int,
    stop: int,
    step: int,
) -> None:
    """Process the clusters in ``range(first, stop, step)``: upward if `step` is 1, else downward.

    Each table entry has `lane_count` consecutive values, one for each sample.
    """
    cardinalities, scope_offsets, scopes, input_offsets, input_tables = clusters
    for cluster in range(first, stop, step):
        input_count = input_offsets[cluster + 1] - input_offsets[cluster]
        unary = input_tables[input_offsets[cluster]]
        state_count, message = cardinalities[scopes[scope_offsets[unary]]], unary + 1
        axes = scopes[scope_offsets[message] : scope_offsets[message + 1]]
        for i in range(input_count):
            table = input_tables[input_offsets[cluster] + i]
            slot, stride = scope_offsets[table + 1] - 1, lane_count
            for axis in range(len(axes) - 1, -1, -1):
                simd.disable_unrolling()
                digits[axis] = inputs[i, _STRIDES + axis] = 0
                if scopes[slot] == axes[axis]:
                    inputs[i, _STRIDES + axis] = stride
                    slot, stride = slot - 1, stride * cardinalities[axes[axis]]
            inputs[i, _OFFSET], inputs[i, _STEP] = starts[table], stride
        for target in range(starts[message], starts[message + 1], lane_count):
            for lane in range(0, lane_count, WIDTH):
                shift = broadcast(_MIN_SHIFT)
                for x in range(state_count):
                    log_value = tangent = broadcast(0.0)
                    for i in range(input_count):
                        index = inputs[i, _OFFSET] + x * inputs[i, _STEP] + lane
                        log_value += load(log_values, index)
                        tangent += load(tangents, index)
                    store(scratch, 2 * WIDTH * x, log_value)
                    store(scratch, 2 * WIDTH * x + WIDTH, tangent)
                    shift = simd.maximum(shift, log_value)
                total = mean = broadcast(0.0)
                for offset in range(0, 2 * WIDTH * state_count, 2 * WIDTH):
                    weight = simd.exp(load(scratch, offset) - shift)
                    store(scratch, offset, weight)
                    total += weight
                    mean += weight * load(scratch, offset + WIDTH)
                inverse = simd.select_greater(total, 0.0, 1.0 / total, 0.0)
                mean *= inverse
                if step == 1:
                    log_sum = simd.select_greater(total, 0.0, shift + simd.log(total), -np.inf)
                    store(log_values, target + lane, log_sum)
                    store(tangents, target + lane, mean)
                    continue
                for x in range(state_count):
                    conditional = load(scratch, 2 * WIDTH * x) * inverse
                    probability = conditional * load(probabilities, target + lane)
                    derivative = conditional * load(derivatives, target + lane)
                    derivative += probability * (load(scratch, 2 * WIDTH * x + WIDTH) - mean)
                    for i in range(input_count):
                        index = inputs[i, _OFFSET] + x * inputs[i, _STEP] + lane
                        store(probabilities, index, load(probabilities, index) + probability)
                        store(derivatives, index, load(derivatives, index) + derivative)
            for axis in range(len(axes) - 1, -1, -1):
                is_last = digits[axis] + 1 == cardinalities[axes[axis]]
                change = -digits[axis] if is_last else 1
                digits[axis] += change
                for i in range(input_count):
                    simd.disable_unrolling()
                    inputs[i, _OFFSET] += change * inputs[i, _STRIDES + axis]
                if not is_last:
                    break
