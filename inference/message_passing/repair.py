"""The search for a feasible assignment, when max-product messages decode to none."""

import numpy as np

from semx.inference.convergence import KERNEL_CALL_SECONDS
from semx.inference.graph.adjacency import Indices
from semx.inference.message_passing.engine import Engine
from semx.inference.message_passing.kernels.decoding import UNASSIGNED, assign_with_propagation
from semx.inference.message_passing.kernels.pruning import NOT_ON_STACK
from semx.inference.runtime.threads import Deadline

# The search rarely succeeds after more restarts.
MAX_RESTARTS = 100
# Assigning every node with propagation takes about as long as this many iterations.
ITERATIONS_PER_ATTEMPT = 10
# The predicted time that the search may take on a small model, whatever ``max_iter`` is.
MIN_SEARCH_SECONDS = 0.01


def search_feasible_assignment(engine: Engine, max_iter: int, deadline: Deadline) -> Indices | None:
    """Assign each rank greedily while maintaining arc consistency; return None on failure.

    The node at which an attempt fails is assigned first after the restart. All attempts together
    are predicted to take at most as long as `max_iter` iterations, but there is at least one.
    """
    n_nodes, buffers = engine.graph.n_nodes, engine.buffers
    order, initial_data = np.arange(n_nodes), buffers.node_data.copy()
    attempt_seconds = ITERATIONS_PER_ATTEMPT * engine.iteration_seconds + 1e-9
    search_seconds = max(MIN_SEARCH_SECONDS, max_iter * engine.iteration_seconds)
    chunk_size = 1 + int(n_nodes * min(1, KERNEL_CALL_SECONDS / attempt_seconds))
    for _ in range(min(MAX_RESTARTS, max(1, int(search_seconds / attempt_seconds)))):
        buffers = buffers._replace(node_data=initial_data.copy())
        states, stack = np.full((2, n_nodes), [[UNASSIGNED], [NOT_ON_STACK]], np.int32)
        assigned_count = 0
        for start in range(0, n_nodes, chunk_size):
            ranks = order[start : start + chunk_size]
            assigned_count += assign_with_propagation(buffers, engine.scratch, stack, ranks, states)
            if assigned_count == n_nodes:
                return states
            if deadline.expired():
                return None
            if assigned_count < start + chunk_size:
                break
        if assigned_count == 0:  # A state that fails without earlier choices is infeasible.
            initial_data[buffers.nodes[order[0]]["offset"] + states[order[0]]] = -np.inf
        order[: assigned_count + 1] = np.roll(order[: assigned_count + 1], 1)
    return None
