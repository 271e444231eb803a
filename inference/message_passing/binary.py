"""The engine for two-state models, which on grids is many times as fast as the general one."""

from functools import cached_property

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.inference.graph.adjacency import Graph
from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.message_passing.edge_weights.spanning_forests import EdgeWeights
from semx.inference.message_passing.engine import Engine
from semx.inference.message_passing.initial_messages import get_initial_state
from semx.inference.message_passing.kernels import binary as kernels
from semx.inference.message_passing.kernels.buffers import BELIEF_ROW, FIRST_MESSAGE_ROW
from semx.inference.message_passing.kernels.diagnostics import Residuals
from semx.inference.message_passing.state import MessageState
from semx.inference.options import Options
from semx.inference.runtime.simd import WIDTH
from semx.inference.runtime.threads import Deadline

# The approximate cost of one iteration.
SECONDS_PER_EDGE = 1e-8


def create_sum_product_engine(
    pairwise: PairwiseModel, weights: EdgeWeights, options: Options, deadline: Deadline
) -> BinaryEngine | Engine:
    """Return a `BinaryEngine` if it supports the model and options, otherwise an `Engine`."""
    initial_state = get_initial_state(pairwise, weights, options, deadline)
    if is_binary(pairwise) and options.schedule != "residual":
        engine = BinaryEngine(pairwise, weights, options, initial_state)
        if engine.is_in_range:
            return engine
    return Engine(pairwise, weights, options, initial_state)


def is_binary(pairwise: PairwiseModel) -> bool:
    """Return whether every node is a variable with two states."""
    cardinalities = pairwise.cardinalities
    has_two_states = len(pairwise.log_unary) == 2 * len(cardinalities) > 0
    return has_two_states and not pairwise.supports and cardinalities.max() == 2


def build_binary_buffers(
    pairwise: PairwiseModel, weights: EdgeWeights, thread_count: int, maximize: bool = False
) -> tuple[kernels.BinaryBuffers, float]:
    """Return buffers with zero messages, and the log constant: NaN if a table is out of range."""
    graph = pairwise.structure.graph
    buffers = kernels.BinaryBuffers(
        compute_offsets(graph.split_slots - graph.slot_offsets[:-1]),
        np.zeros(graph.n_nodes, kernels.NODE),
        np.empty((2, graph.n_edges), np.uint32),
        np.zeros((2, graph.n_edges)),
        np.zeros((3, graph.n_edges + WIDTH)),
        np.empty(graph.n_edges),
        np.empty(len(weights.directed)),
    )
    arguments = (
        *(graph.order, graph.slot_offsets, graph.half_edges, weights.edges, weights.directed),
        *(pairwise.log_unary, pairwise.table_starts, pairwise.strengths, pairwise.log_tables),
    )
    log_normalizers = graph.map_blocks(
        lambda *block: kernels.fill_buffers(buffers, *arguments, maximize, *block), thread_count
    )
    return buffers, pairwise.log_constant + sum(log_normalizers)


class BinaryEngine:
    """Sum-product with the interface of `Engine`. It is usable only if `is_in_range` is true."""

    def __init__(
        self,
        pairwise: PairwiseModel,
        weights: EdgeWeights,
        options: Options,
        initial_state: MessageState | None,
    ) -> None:
        self.pairwise, self.weights, self.options = pairwise, weights, options
        self.graph = graph = pairwise.structure.graph
        buffers, self._log_constant = build_binary_buffers(pairwise, weights, options.threads)
        self._buffers = buffers
        self.is_in_range = not np.isnan(self._log_constant)
        self.iteration_seconds = SECONDS_PER_EDGE * graph.n_edges
        self.marginals = np.empty(len(pairwise.log_unary))
        if initial_state is not None and self.is_in_range:
            buffers.messages[:] = extract_log_odds(initial_state, kernels.MAX_TABLE_RANGE)
            terms = (buffers.messages * buffers.edge_weights).ravel()
            buffers.nodes["incoming"] = np.bincount(buffers.endpoints.ravel(), terms, graph.n_nodes)

    def run_iterations(self, iteration_count: int, damping: float) -> None:
        """Update every message `iteration_count` times, by ``options.schedule``."""
        buffers = source = self._buffers
        is_parallel, pass_count = self.options.schedule == "parallel", 2 * iteration_count
        passes_per_call = pass_count if len(self.graph.blocks) == 1 and not is_parallel else 1
        for pass_index in range(0, pass_count, passes_per_call):
            if is_parallel and pass_index % 2 == 0:
                source = buffers._replace(
                    nodes=buffers.nodes.copy(), messages=buffers.messages.copy()
                )
            self._run_passes(source, pass_index, pass_index + passes_per_call, damping)

    def _run_passes(
        self, source: kernels.BinaryBuffers, first_pass: int, end_pass: int, damping: float
    ) -> None:
        def run_block(*block: int) -> None:
            scratch = np.zeros(kernels.MAX_BATCH_SIZE + WIDTH)
            kernels.run_passes(
                self._buffers, source, scratch, first_pass, end_pass, damping, *block
            )

        self.graph.map_blocks(run_block, self.options.threads, reverse=first_pass % 2 == 0)

    def compute_residuals(self) -> Residuals:
        """Measure convergence, and update `marginals`."""
        graph, nodes = self.graph, self._buffers.nodes
        statistics = np.zeros(graph.n_nodes, kernels.NODE_STATISTICS)
        arguments = self._buffers, statistics, graph.order, self.pairwise.log_unary, self.marginals
        blocks = graph.map_blocks(
            lambda *block: kernels.compute_residuals(*arguments, *block), self.options.threads
        )
        residuals = Residuals.from_blocks(blocks, self._log_constant)
        if not self.weights.are_valid:
            return residuals
        log_odds, root_weights = nodes["unary"] + nodes["incoming"], 1 - statistics["out_weight"]
        log_terms0 = statistics["log_ratio0"] / root_weights - np.maximum(log_odds, 0)
        log_terms1 = statistics["log_ratio1"] / root_weights + np.minimum(log_odds, 0)
        log_max_beliefs = np.log(np.maximum(statistics["p0"], statistics["p1"]))
        gaps = root_weights * (np.logaddexp(log_terms0, log_terms1) + log_max_beliefs)
        return residuals._replace(
            log_error=max(0.0, float(gaps.max())), duality_gap=float(gaps.sum())
        )

    def get_state(self) -> MessageState:
        """Return the messages, without copying them."""
        return BinaryState(self.pairwise, self.weights, self._buffers.messages)

    def to_general_engine(self) -> Engine:
        """Return an `Engine` with the same messages."""
        engine = Engine(self.pairwise, self.weights, self.options, self.get_state())
        engine.update_beliefs()
        engine.marginals = self.marginals
        return engine


class BinaryState(MessageState):
    """The messages of a `BinaryEngine`, converted to the general layout on demand."""

    def __init__(
        self,
        pairwise: PairwiseModel,
        weights: EdgeWeights,
        messages: Floats,
        maximize: bool = False,
    ) -> None:
        self.pairwise, self.weights, self.messages = pairwise, weights, messages
        self.maximize = maximize

    @cached_property
    def node_data(self) -> Floats:  # type: ignore[override]
        """The messages and beliefs in the layout of `MessageBuffers.node_data`."""
        graph = self.pairwise.structure.graph
        slot_ranks, slot_rows, message_rows = _compute_row_indices(graph)
        rows = np.zeros((FIRST_MESSAGE_ROW * graph.n_nodes + len(slot_ranks), WIDTH))
        rows[message_rows, 1] = self.messages
        terms = rows[slot_rows, 1] * self.weights.edges[graph.half_edges["endpoint_index"] >> 1]
        belief_rows = self.node_offsets // WIDTH + BELIEF_ROW
        rows[belief_rows] = -np.inf
        rows[belief_rows, :2] = self.pairwise.log_unary.reshape(-1, 2)[graph.order]
        rows[belief_rows, 1] += np.bincount(slot_ranks, terms, graph.n_nodes)
        rows[belief_rows] /= self.weights.nodes[graph.order, None]
        return rows.ravel()


def extract_log_odds(state: MessageState, max_log_odds: float) -> Floats:
    """Return the messages of a binary model's `state` as ``BinaryBuffers.messages``."""
    if isinstance(state, BinaryState):
        return state.messages
    *_, message_rows = _compute_row_indices(state.pairwise.structure.graph)
    rows = state.node_data.reshape(-1, WIDTH)
    log_odds = rows[message_rows, 1] - rows[message_rows, 0]
    return log_odds.clip(-max_log_odds, max_log_odds)


def _compute_row_indices(graph: Graph) -> tuple[Ints, Ints, Ints]:
    """Return each slot's rank and row of ``node_data``, and the row of each binary message."""
    slot_ranks = np.arange(graph.n_nodes).repeat(np.diff(graph.slot_offsets))
    slot_rows = FIRST_MESSAGE_ROW * (slot_ranks + 1) + np.arange(len(slot_ranks))
    is_inward = graph.half_edges["neighbor"] < slot_ranks
    half_edges = graph.half_edges[is_inward]
    reverse_slots = graph.slot_offsets[half_edges["neighbor"]] + half_edges["reverse_index"]
    return slot_ranks, slot_rows, np.stack([slot_rows[reverse_slots], slot_rows[is_inward]])
