"""The general engine: owns the messages of one run, and runs kernels on blocks of the graph."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from semx.factors.arrays import Floats, Ints, expand_ranges, set_read_only
from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.graph.sparse_tables import NO_ENTRIES, TABLE
from semx.inference.graph.structure import predict_iteration_seconds
from semx.inference.message_passing.edge_weights.spanning_forests import EdgeWeights
from semx.inference.message_passing.kernels import sweeps
from semx.inference.message_passing.kernels.buffers import (
    BELIEF_ROW,
    NODE,
    MessageBuffers,
    Scratch,
    allocate_aligned,
    pad_size,
)
from semx.inference.message_passing.kernels.diagnostics import Residuals, compute_residuals
from semx.inference.message_passing.kernels.distance_tables import DISTANCE_SCRATCH_ROWS
from semx.inference.message_passing.kernels.initialization import (
    NEEDS_PRUNING,
    compute_layout,
    fill_buffers,
)
from semx.inference.message_passing.kernels.linear import run_linear_passes
from semx.inference.message_passing.kernels.residual_schedule import (
    make_priority_tree,
    send_by_priority,
)
from semx.inference.message_passing.state import MessageState
from semx.inference.message_passing.tables import plan_tables
from semx.inference.options import Options
from semx.inference.runtime.simd import WIDTH

SEQUENTIAL_PASSES = (sweeps.INWARD, sweeps.OUTWARD)
PARALLEL_PASSES = (sweeps.BROADCAST, sweeps.COMMIT)
# The message floor is this multiple of the largest possible sum of log-potentials.
MESSAGE_FLOOR_FACTOR = 400
# At this floor, a cavity still has a rounding error of only 1e-4.
MAX_MESSAGE_FLOOR = -1e12
# Sums of messages at this floor do not overflow.
MIN_MESSAGE_FLOOR = -1e305
# With fewer unshared table entries, detecting distance tables takes longer than it saves.
MIN_DETECTION_ENTRIES = 2**17


class Engine:
    """Sum-product in the log domain, for any pairwise model and weights.

    With `maximize` it lays out the tables for max-product, whose sweeps are in `MaxEngine`.

    Attributes
    ----------
    buffers : MessageBuffers
    marginals : (states,) float64
        The marginals of all nodes, as of the last call of `compute_residuals`.
    iteration_seconds : float
        The predicted duration of one iteration.
    """

    def __init__(
        self,
        pairwise: PairwiseModel,
        weights: EdgeWeights,
        options: Options,
        initial_state: MessageState | None = None,
        maximize: bool = False,
    ) -> None:
        self.pairwise, self.weights, self.options = pairwise, weights, options
        self.graph = graph = pairwise.structure.graph
        nodes = np.empty(graph.n_nodes, NODE)
        tables = np.empty(len(pairwise.table_starts), TABLE)
        table_indices = np.empty(len(tables), np.int32)
        data_size, self._max_width, value_count, is_layout_final = compute_layout(
            *(graph.order, graph.slot_offsets, graph.split_slots, graph.half_edges),
            *(weights.nodes, weights.edges),
            *(pairwise.cardinalities, pairwise.table_starts, pairwise.strengths),
            *(nodes, table_indices, tables),
        )
        entries, entries_per_sweep = NO_ENTRIES, value_count
        needs_detection = maximize and value_count >= MIN_DETECTION_ENTRIES
        if pairwise.supports or not is_layout_final or needs_detection:
            table_indices, tables, entries = plan_tables(pairwise, weights.edges, maximize)
            value_count = int(pad_size(tables["entry_count"]).sum())
            entries_per_sweep = tables["entry_count"][table_indices].sum()
        if maximize:
            self._max_width *= DISTANCE_SCRATCH_ROWS
            entries_per_sweep += data_size
        # The tiles of the last table read up to three rows beyond it.
        scratch_offset = value_count + WIDTH * self._max_width
        memory = allocate_aligned(scratch_offset + len(Scratch._fields) * self._max_width)
        memory[value_count:] = 0  # np.zeros would release the GIL.
        rows = memory[scratch_offset:].reshape(-1, self._max_width)
        self.scratch = Scratch(rows[0], rows[1], rows[2], rows[3])  # Unpacking an array is slow.
        node_data = allocate_aligned(data_size)
        if initial_state is not None:
            node_data[:] = initial_state.node_data
        term_count = pairwise.model.n_variables + pairwise.model.n_factors
        message_floor = -MESSAGE_FLOOR_FACTOR * term_count * pairwise.max_magnitude
        message_floor = max(MIN_MESSAGE_FLOOR, min(MAX_MESSAGE_FLOOR, message_floor))
        self.buffers = MessageBuffers(
            *(nodes, graph.half_edges, weights.edges, table_indices, tables, entries),
            *(pairwise.log_tables, memory[:scratch_offset], node_data, maximize, message_floor),
        )
        self.iteration_seconds = predict_iteration_seconds(len(graph.half_edges), entries_per_sweep)
        self.marginals = np.empty(len(pairwise.log_unary))
        is_in_range = initial_state is None or initial_state.is_in_linear_range
        self._use_linear_domain = weights.are_unit and is_in_range and not maximize
        self._has_linear_messages = False
        self._fill_buffers(reset_messages=initial_state is None)

    def _fill_buffers(self, reset_messages: bool) -> None:
        pairwise, order = self.pairwise, self.graph.order
        next_on_stack = np.empty(len(order), np.int32)
        arguments = order, pairwise.state_offsets, pairwise.log_unary, reset_messages, next_on_stack
        statuses = self._map_blocks(fill_buffers, *arguments)
        empty_rank = max(statuses)
        if empty_rank < 0 and NEEDS_PRUNING in statuses:
            empty_rank = fill_buffers(self.buffers, self.scratch, *arguments, 0, len(order))
        if empty_rank >= 0:
            raise pairwise.make_empty_domain_error(int(order[empty_rank]))

    def run_iterations(self, iteration_count: int, damping: float) -> None:
        """Update every message `iteration_count` times, by ``options.schedule``."""
        pass_count, self._has_linear_messages = 2 * iteration_count, False
        if self.options.schedule == "residual":
            message_count = iteration_count * len(self.buffers.half_edges)
            send_by_priority(self.buffers, self.scratch, self._priorities, message_count, damping)
            self.update_beliefs()
        elif self.options.schedule == "parallel":
            self.run_passes(PARALLEL_PASSES, pass_count, damping)
        else:
            is_linear = self._use_linear_domain and not damping
            linear_count = self._run_linear_passes(pass_count) if is_linear else 0
            self._has_linear_messages = linear_count == pass_count
            if linear_count < pass_count:
                self._use_linear_domain = False
                pass_types = SEQUENTIAL_PASSES[::-1] if linear_count % 2 else SEQUENTIAL_PASSES
                self.run_passes(pass_types, pass_count - linear_count, damping)

    def run_with_unary(self, log_unary: Floats, damping: float) -> Floats:
        """Replace the variables' unaries, run one iteration, and return their log beliefs.

        Both arrays are laid out as ``model.log_unary``. An impossible state stays impossible.
        """
        pairwise, data = self.pairwise, self.buffers.node_data
        unary_indices, belief_indices = self._variable_indices
        node_unary = np.concatenate([log_unary, pairwise.log_unary[len(log_unary) :]])
        self.pairwise = dataclasses.replace(pairwise, log_unary=set_read_only(node_unary))
        is_possible = data[unary_indices] > -np.inf
        if log_unary.min(initial=0, where=is_possible) == -np.inf:
            self._fill_buffers(reset_messages=False)
        else:
            data[unary_indices] = np.where(is_possible, log_unary, -np.inf)
        self.run_iterations(1, damping)
        return data[belief_indices]

    @cached_property
    def _variable_indices(self) -> tuple[Ints, Ints]:
        """The index in ``node_data`` of each variable state's unary, and of its belief."""
        sizes = self.pairwise.model.cardinalities
        offsets = self.buffers.nodes["offset"][self.graph.ranks[: len(sizes)]]
        belief_offsets = offsets + BELIEF_ROW * pad_size(sizes)
        return expand_ranges(offsets, sizes), expand_ranges(belief_offsets, sizes)

    def _run_linear_passes(self, pass_count: int) -> int:
        """Call `run_linear_passes` on all nodes, with a barrier after each conversion and pass."""
        if len(self.graph.blocks) == 1:
            return run_linear_passes(
                self.buffers, self.scratch, True, 0, pass_count, True, 0, self.graph.n_nodes
            )
        self._map_blocks(run_linear_passes, True, 0, 0, False)
        index = 0
        while index < pass_count and all(
            self._map_blocks(run_linear_passes, False, index, 1, False, reverse=index % 2 == 0)
        ):
            index += 1
        self._map_blocks(run_linear_passes, False, 0, 0, True)
        return index

    def _map_blocks(self, kernel: Any, *arguments: Any, reverse: bool = False) -> list[Any]:
        """Call ``kernel(buffers, scratch, *arguments, begin, end)`` through `Graph.map_blocks`."""
        if len(self.graph.blocks) == 1:
            return [kernel(self.buffers, self.scratch, *arguments, 0, self.graph.n_nodes)]
        return self.graph.map_blocks(
            lambda *block: kernel(self.buffers, self._get_block_scratch(), *arguments, *block),
            self.options.threads,
            reverse,
        )

    def _get_block_scratch(self) -> Scratch:
        """Return scratch rows that no other block of the graph uses."""
        if len(self.graph.blocks) == 1:
            return self.scratch
        return Scratch(*map(allocate_aligned, [self._max_width] * len(Scratch._fields)))

    @cached_property
    def _priorities(self) -> Floats:
        self.update_beliefs()
        return make_priority_tree(self.graph.n_nodes)

    def update_beliefs(self) -> None:
        """Recompute every belief from the messages."""
        self.run_passes((sweeps.COMMIT, sweeps.COMMIT), 1)

    def run_passes(
        self, pass_types: tuple[int, int], pass_count: int, damping: float = 0.0
    ) -> float:
        """Call `sweeps.run_passes` on all nodes, and return its result."""
        buffers = self.buffers
        out = (
            np.empty_like(buffers.node_data) if pass_types == PARALLEL_PASSES else buffers.node_data
        )
        if len(self.graph.blocks) == 1:
            return sweeps.run_passes(
                buffers, self.scratch, out, pass_types, pass_count, damping, 0, self.graph.n_nodes
            )
        for pass_index in range(pass_count):
            pass_type = pass_types[pass_index % 2]
            arguments = out, (pass_type, pass_type), 1, damping
            log_normalizers = self._map_blocks(
                sweeps.run_passes, *arguments, reverse=pass_type == sweeps.INWARD
            )
        return sum(log_normalizers)

    def compute_residuals(self) -> Residuals:
        """Measure convergence, and update `marginals`."""
        pairwise = self.pairwise
        arguments = self.weights.directed, self.graph.order, pairwise.state_offsets, self.marginals
        blocks = self._map_blocks(compute_residuals, *arguments)
        residuals = Residuals.from_blocks(blocks, pairwise.log_constant)
        return residuals.subtract_rounding_error(pairwise.rounding_error)

    def get_state(self) -> MessageState:
        """Return the messages, without copying them."""
        buffers = self.buffers
        state = MessageState(self.pairwise, self.weights, buffers.node_data, buffers.maximize)
        state.is_in_linear_range = self._has_linear_messages
        return state

    def to_general_engine(self) -> Engine:
        """Return this engine; see `BinaryEngine.to_general_engine`."""
        return self
