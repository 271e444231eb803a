"""Carries the messages of a run over to an edited model, by matching edges on their variables."""

import numpy as np

from semx.factors.arrays import Ints, expand_ranges
from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.message_passing.edge_weights.spanning_forests import EdgeWeights
from semx.inference.message_passing.kernels.buffers import FIRST_MESSAGE_ROW, pad_size
from semx.inference.message_passing.state import MessageState
from semx.inference.runtime.simd import WIDTH

# Messages under edge weights that differ by more than this on average are a poor start.
MAX_MEAN_WEIGHT_CHANGE = 0.02
# Any large odd number makes the key of a message depend on its direction.
_RECEIVER_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# One SIMD vector as one item, so that rows are copied with a quarter of the indices.
_VECTOR = np.dtype((np.void, 8 * WIDTH))


def transfer_messages(
    state: MessageState, pairwise: PairwiseModel, weights: EdgeWeights, state_sources: Ints | None
) -> MessageState | None:
    """Return the messages of `state` on the graph of `pairwise`, or None if few would be useful.

    `state_sources` is the result of `map_states`. The messages of a new edge are uniform.
    """
    old_model, model, graph = state.pairwise.model, pairwise.model, pairwise.structure.graph
    if state_sources is None:
        state_sources = np.arange(len(model.log_unary))
    first_sources = state_sources[model.state_offsets[:-1]]
    old_variables = np.searchsorted(old_model.state_offsets, first_sources, "right") - 1
    keys = np.random.default_rng(0).integers(2**63, size=old_model.n_variables + model.n_variables)
    new_indices = old_model.n_variables + np.arange(model.n_variables)
    old_keys = _compute_message_keys(state.pairwise, keys[: old_model.n_variables])
    new_keys = _compute_message_keys(
        pairwise, keys[np.where(first_sources < 0, new_indices, old_variables)]
    )
    old_messages, messages = _match_keys(old_keys, new_keys)
    weight_changes = np.abs(state.weights.edges[old_messages // 2] - weights.edges[messages // 2])
    if not len(messages) or weight_changes.mean() > MAX_MEAN_WEIGHT_CHANGE:
        return None

    row_counts = FIRST_MESSAGE_ROW + np.diff(graph.slot_offsets)
    data_size = row_counts @ pad_size(pairwise.cardinalities[graph.order])
    new_state = MessageState(pairwise, weights, np.zeros(data_size), state.maximize)
    new_state.is_in_linear_range = state.is_in_linear_range
    old_sizes, old_offsets = state.get_message_layout()
    sizes, offsets = new_state.get_message_layout()
    # The states of a factor node are its nonzero entries, so their number can change.
    keep_mask = old_sizes[old_messages] == sizes[messages]
    old_messages, messages = old_messages[keep_mask], messages[keep_mask]
    sizes, offsets, old_offsets = sizes[messages], offsets[messages], old_offsets[old_messages]
    vector_counts = pad_size(sizes) // WIDTH
    targets = expand_ranges(offsets // WIDTH, vector_counts)
    sources = targets + ((old_offsets - offsets) // WIDTH).repeat(vector_counts)
    new_state.node_data.view(_VECTOR)[targets] = state.node_data.view(_VECTOR)[sources]

    if (np.diff(state_sources)[state_sources[1:] >= 0] < 0).any():
        # Some variable's states may be in another order.
        old_starts = old_model.state_offsets[old_variables].repeat(model.cardinalities)
        keep_mask = (receivers := graph.endpoints[messages]) < model.n_variables
        sizes, receivers = sizes[keep_mask], receivers[keep_mask]
        states = (state_sources - old_starts)[expand_ranges(model.state_offsets[receivers], sizes)]
        values = state.node_data[old_offsets[keep_mask].repeat(sizes) + states]
        new_state.node_data[expand_ranges(offsets[keep_mask], sizes)] = values
    return new_state


def _match_keys(old_keys: np.ndarray, new_keys: np.ndarray) -> tuple[Ints, Ints]:
    """Return the indices of the keys in both arrays. Most edits keep a long common prefix."""
    size = min(len(old_keys), len(new_keys))
    size = int(np.append(old_keys[:size] != new_keys[:size], True).argmax())
    _, old, new = np.intersect1d(old_keys[size:], new_keys[size:], True, True)
    return np.append(np.arange(size), size + old), np.append(np.arange(size), size + new)


def _compute_message_keys(pairwise: PairwiseModel, variable_keys: Ints) -> np.ndarray:
    """Hash the message to each edge endpoint. A factor node's key sums its variables' keys."""
    structure = pairwise.structure
    endpoints = structure.graph.endpoints.reshape(-1, 2)
    node_keys = np.zeros(structure.graph.n_nodes, np.uint64)
    node_keys[: len(variable_keys)] = variable_keys
    factor_nodes, variables = endpoints[structure.n_pairwise_edges :].T
    np.add.at(node_keys, factor_nodes, node_keys[variables])
    return (node_keys[endpoints] * _RECEIVER_MULTIPLIER + node_keys[endpoints[:, ::-1]]).ravel()
