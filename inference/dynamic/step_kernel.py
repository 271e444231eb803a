"""The kernel that runs one slice's `Program` at successive time steps.

The program's root is the forward message over the interface, and one of its leaves is the message
of the previous step. A backward step repeats the upward pass from the stored message, and
distributes the posterior of its interface; the marginal of that leaf is the next posterior.
"""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.simd import WIDTH, broadcast, disable_unrolling, reduce_max, store
from semx.inference.tabular.buffers import SELECTED, Bindings, Buffers, States
from semx.inference.tabular.passes import (
    LINEAR_SUM,
    LOG_MAX,
    LOG_SUM,
    backtrack,
    collect,
    distribute,
    get_indices,
    get_root_log_values,
    prepare_group,
)
from semx.inference.tabular.program import OFFSET


class Chain(NamedTuple):
    """The state of the recursion over T steps, for an interface of K joint states.

    Attributes
    ----------
    messages : (T + 1, K) array
        Row t + 1 is the log message of step t, less its maximum, which is ``log_scales[t]``.
    posterior : (K,) array
        Proportional to the distribution of the interface, at the step to be distributed next.
    entries : (T + 1,) array
        The best joint state of each message, in a max-product run.
    assignments : (T, variables) array
        The best states of the other variables. It is empty in a sum-product run.
    """

    messages: Floats
    log_scales: Floats
    posterior: Floats
    entries: Ints
    assignments: States


@nonallocating_kernel
def run_steps(
    nodes: Ints,
    axes: Ints,
    bindings: Bindings,
    buffers: Buffers,
    chain: Chain,
    message_leaf: int,
    first_step: int,
    step_count: int,
    direction: int,
) -> int:
    """Run `step_count` steps in `direction`, 1 or -1. Returns the first impossible step, or -1."""
    messages, log_scales, posterior, entries, assignments = chain
    mode = LOG_MAX if len(assignments) else LINEAR_SUM
    root_offset = nodes[len(nodes) - 1, OFFSET]
    prepare_group(nodes, axes, bindings, buffers)
    for index in range(step_count):
        step, has_constants = first_step + direction * index, index > 0
        buffers.rows[0] = step
        while not collect(nodes, axes, bindings, buffers, 1, mode, has_constants):
            mode, has_constants = LOG_SUM, False
        if direction > 0:
            message, max_log_value = messages[step + 1], -np.inf
            for entry in range(len(message)):
                disable_unrolling()
                message[entry] = reduce_max(get_root_log_values(nodes, buffers, mode, entry))
                max_log_value = message[entry] if message[entry] > max_log_value else max_log_value
            if max_log_value == -np.inf:
                return step
            log_scales[step] = max_log_value
            for entry in range(len(message)):
                disable_unrolling()
                message[entry] -= max_log_value
                posterior[entry] = math.exp(message[entry])
        elif mode == LOG_MAX:
            backtrack(nodes, buffers, 0, entries[step + 1], assignments[step])
            entries[step] = get_indices(buffers.indices, buffers.marks[message_leaf, SELECTED])[0]
        if len(bindings.targets):
            total = 0.0
            for entry in range(len(posterior)):
                disable_unrolling()
                total += posterior[entry]
            for entry in range(len(posterior)):
                probability = broadcast(posterior[entry] / total)
                store(buffers.probabilities, WIDTH * (root_offset + entry), probability)
                posterior[entry] = 0
            distribute(nodes, axes, bindings, buffers, 1, mode)
    return -1
