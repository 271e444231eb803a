"""Initial messages from the ``warm_start`` option, which may be the result of any method."""

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.adjacency import Indices
from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.message_passing.edge_weights.spanning_forests import EdgeWeights
from semx.inference.message_passing.edited_messages import transfer_messages
from semx.inference.message_passing.engine import Engine
from semx.inference.message_passing.kernels.buffers import (
    BELIEF_ROW,
    MessageBuffers,
    Scratch,
    get_row_offset,
    pad_size,
)
from semx.inference.message_passing.kernels.max_messages import compute_sum_or_max_message
from semx.inference.message_passing.kernels.messages import update_belief
from semx.inference.message_passing.kernels.sweeps import store_message
from semx.inference.message_passing.state import MessageState
from semx.inference.options import Options
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.threads import Deadline
from semx.inference.warm_start import check_warm_start, get_flat_marginals, map_states

# Each fitting sweep costs one iteration, and the run itself corrects the remaining error.
FITTING_SWEEP_COUNT = 20
# A state that the warm start excludes may be possible under the current evidence.
MIN_PROBABILITY = 1e-12


def get_initial_state(
    pairwise: PairwiseModel,
    weights: EdgeWeights,
    options: Options,
    deadline: Deadline,
    maximize: bool = False,
) -> MessageState | None:
    """Return the messages to start from, or None without ``options.warm_start``.

    The messages of the warm start are reused if they come from the same update rule, also after
    an edit of the model. Otherwise messages are fitted to its marginals or its assignment.
    """
    warm_start, model = options.warm_start, pairwise.model
    if warm_start is None:
        return None
    state = warm_start.state
    if isinstance(state, MessageState):
        sources = map_states(state.pairwise.model.names, model.names)
        if sources is None and state.has_same_graph(pairwise):
            if state.is_reusable(pairwise, weights, maximize):
                return state
        elif (
            state.maximize == maximize
            and state.pairwise.rounding_error <= pairwise.rounding_error
            and (transferred := transfer_messages(state, pairwise, weights, sources))
        ):
            return transferred
    check_warm_start(model, warm_start)
    log_marginals = np.log(np.maximum(get_flat_marginals(model, warm_start), MIN_PROBABILITY))
    engine = Engine(pairwise, weights, options, maximize=maximize)
    # The variables of a factor node are fitted simultaneously, which is stable only if damped.
    damping = 1 - 1 / int(np.diff(pairwise.structure.factor_edge_offsets).max(initial=1))
    arguments = engine.graph.order, model.state_offsets, log_marginals, damping
    for _ in range(FITTING_SWEEP_COUNT):
        _run_fitting_sweep(engine.buffers, engine.scratch, *arguments)
        if deadline.expired():
            break
    return engine.get_state()


@nonallocating_kernel
def _run_fitting_sweep(
    buffers: MessageBuffers,
    scratch: Scratch,
    order: Indices,
    state_offsets: Ints,
    log_marginals: Floats,
    damping: float,
) -> None:
    """Send every message with the variables' beliefs fixed at `log_marginals`.

    This is iterative proportional fitting of each edge's belief. If `log_marginals` are the
    beliefs of a fixed point, it converges to the messages of that fixed point.
    """
    data = buffers.node_data
    for rank in range(len(order)):
        node = buffers.nodes[rank]
        if order[rank] < len(state_offsets) - 1:
            belief_offset, source_offset = (
                get_row_offset(node, BELIEF_ROW),
                state_offsets[order[rank]],
            )
            for state in range(pad_size(node.state_count)):
                is_possible = data[node.offset + state] > -np.inf
                value = log_marginals[source_offset + state] if is_possible else -np.inf
                data[belief_offset + state] = value
        else:
            update_belief(buffers, node)
        for slot in range(node.first_slot, node.end_slot):
            compute_sum_or_max_message(buffers, scratch, node, slot)
            store_message(buffers, scratch.message, buffers.half_edges[slot], damping, data)
