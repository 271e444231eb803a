"""The reparameterized model at a node of the search tree, and the trail that restores it.

``SearchTree.values`` has a *block* for each variable, and then one for each factor::

    variable v:  domain size, belief_v(s) for each state s
    factor f:    is entailed, maximum_f, message_fv(s) for each slot v and state s

For the assignments x within the domains, these invariants make the node's bound valid::

    belief_v(s) = unary_v(s) + sum_f message_fv(s) - max_v,  with a maximum of 0
    table_f(x) - sum_v message_fv(x_v) <= maximum_f
    bound = sum_v max_v + sum_f maximum_f

A removed state has a belief of ``-inf``.
"""

from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.runtime.jit import inline_jitable
from semx.inference.runtime.simd import disable_unrolling

# The number of values before the beliefs in a variable's block, and before the messages.
VARIABLE_HEADER = 1
FACTOR_HEADER = 2

# Indices of ``SearchTree.registers``.
DEPTH = 0
TRAIL_SIZE = 1  # -1 after an overflow
EPOCH = 2  # identifies the current node, in ``saved_epochs``
CLOCK = 3  # counts changes, for ``timestamps``
QUEUE_HEAD = 4
QUEUE_SIZE = 5
CONFLICT_COUNT = 6
LAST_CONFLICT = 7  # the variable of the last refuted decision
NODE_OPERATIONS = 8
REGISTER_COUNT = 9


class SearchTree(NamedTuple):
    """The state of a depth-first search, which a kernel can suspend and resume.

    Attributes
    ----------
    values, block_offsets, root_values : arrays
        The blocks at the current node, their offsets, and, if the depth is positive, at the root.
    trail, saved_epochs : arrays
        Copies of blocks, each followed by its index; the node at which each block was last copied.
    timestamps : int64 array
        For each block, when its variable last changed or its factor was last updated.
    queue, is_queued : arrays
        A ring buffer of the variables whose factors need an update.
    bounds, decisions, trail_sizes, cursors : arrays
        For each depth: the bound, the variable that it branches on, the size of the trail before
        that decision, and the index in ``order`` before which all variables are assigned.
    order, conflict_weights, states : arrays
        The order in which variables are scanned, their priorities, and their preferred states.
    scratch, axes, outgoing_messages : arrays
        Working space for one factor, and for one variable.
    """

    registers: Ints
    values: Floats
    block_offsets: Ints
    root_values: Floats
    trail: Floats
    saved_epochs: Ints
    timestamps: Ints
    queue: Ints
    is_queued: np.ndarray
    bounds: Floats
    decisions: Ints
    trail_sizes: Ints
    cursors: Ints
    order: Ints
    conflict_weights: Floats
    states: Ints
    scratch: Floats
    axes: Ints
    outgoing_messages: Ints


@inline_jitable
def save_block(tree: SearchTree, block: int) -> None:
    """Copy `block` to the trail, once for each node below the root."""
    registers = tree.registers
    if registers[DEPTH] == 0 or tree.saved_epochs[block] == registers[EPOCH]:
        return
    tree.saved_epochs[block] = registers[EPOCH]
    start, trail_size = tree.block_offsets[block], registers[TRAIL_SIZE]
    size = tree.block_offsets[block + 1] - start
    if trail_size < 0 or trail_size + size >= len(tree.trail):
        registers[TRAIL_SIZE] = -1
        return
    for index in range(size):
        disable_unrolling()
        tree.trail[np.uint64(trail_size + index)] = tree.values[np.uint64(start + index)]
    tree.trail[trail_size + size] = block
    registers[TRAIL_SIZE] = trail_size + size + 1


@inline_jitable
def restore_blocks(tree: SearchTree, target_size: int) -> None:
    """Undo the changes that were saved since the trail had `target_size` items."""
    trail_size = tree.registers[TRAIL_SIZE]
    while trail_size > target_size:
        block = int(tree.trail[trail_size - 1])
        start = tree.block_offsets[block]
        size = tree.block_offsets[block + 1] - start
        trail_size -= size + 1
        for index in range(size):
            disable_unrolling()
            tree.values[np.uint64(start + index)] = tree.trail[np.uint64(trail_size + index)]
    tree.registers[TRAIL_SIZE] = trail_size


@inline_jitable
def enqueue_variable(tree: SearchTree, variable: int) -> None:
    """Schedule an update of the factors of `variable`, except one updated at the current clock."""
    registers = tree.registers
    tree.timestamps[variable] = registers[CLOCK]
    if not tree.is_queued[variable]:
        index = registers[QUEUE_HEAD] + registers[QUEUE_SIZE]
        tree.queue[index - len(tree.queue) if index >= len(tree.queue) else index] = variable
        tree.is_queued[variable] = True
        registers[QUEUE_SIZE] += 1


@inline_jitable
def dequeue_variable(tree: SearchTree) -> int:
    """Remove the oldest variable from the queue, and return it."""
    head = tree.registers[QUEUE_HEAD]
    tree.registers[QUEUE_HEAD] = head + 1 if head + 1 < len(tree.queue) else 0
    tree.registers[QUEUE_SIZE] -= 1
    tree.is_queued[tree.queue[head]] = False
    return tree.queue[head]
