"""The engines of max-product and TRW-S, which run batches of iterations and refine assignments."""

import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.graph.adjacency import Indices
from semx.inference.graph.icm import refine_assignments
from semx.inference.graph.incidence import Incidence
from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.message_passing.binary import (
    SECONDS_PER_EDGE,
    BinaryState,
    build_binary_buffers,
    extract_log_odds,
    is_binary,
)
from semx.inference.message_passing.edge_weights.spanning_forests import EdgeWeights
from semx.inference.message_passing.engine import PARALLEL_PASSES, SEQUENTIAL_PASSES, Engine
from semx.inference.message_passing.initial_messages import get_initial_state
from semx.inference.message_passing.kernels import binary_max, decoding, max_sweeps
from semx.inference.message_passing.kernels.binary import HIGHER, LOWER
from semx.inference.message_passing.kernels.buffers import allocate_aligned
from semx.inference.message_passing.kernels.max_sweeps import BOUND, LOG_VALUE, RESIDUAL
from semx.inference.message_passing.kernels.residual_schedule import send_by_priority
from semx.inference.message_passing.state import MessageState
from semx.inference.options import Options
from semx.inference.runtime.threads import Deadline

# The log odds of a binary message are a difference of two table entries.
MAX_LOG_ODDS_PER_MAGNITUDE = 2

type AnyMaxEngine = MaxEngine | BinaryMaxEngine


class Batch(NamedTuple):
    """The results of consecutive iterations, with one row or element for each.

    Attributes
    ----------
    assignments : (iterations, nodes) int32
        The decoded state of each rank.
    log_values : (iterations,) float64
        With a large finite penalty for each hard zero.
    bounds, residuals : (iterations,) float64
        The upper bounds of TRW-S, and the maximum message changes of max-product. Without
        ``options.trace``, only the last residual is valid.
    """

    assignments: Indices
    log_values: Floats
    bounds: Floats
    residuals: Floats


def create_max_engine(
    pairwise: PairwiseModel, weights: EdgeWeights, options: Options, deadline: Deadline
) -> AnyMaxEngine:
    """Return a `BinaryMaxEngine` if it supports the model and options, otherwise a `MaxEngine`."""
    initial_state = get_initial_state(pairwise, weights, options, deadline, maximize=True)
    if is_binary(pairwise) and options.schedule == "sequential" and not pairwise.rounding_error:
        engine = BinaryMaxEngine(pairwise, weights, options, initial_state)
        if engine.is_in_range:
            return engine
    return MaxEngine(pairwise, weights, options, initial_state, maximize=True)


class _BatchRunner:
    """Runs the pass kernel of an engine on the blocks of its graph."""

    pairwise: PairwiseModel
    options: Options

    def run_batch(self, iteration_count: int, damping: float | None, is_first: bool) -> Batch:
        """Run iterations of max-product, or of TRW-S if `damping` is None.

        An iteration is an inward and an outward pass. The first one of TRW-S follows an extra
        outward pass, because its bound and its assignment come from the inward pass.
        """
        graph = self.pairwise.structure.graph
        assignments = np.full((iteration_count, graph.n_nodes), decoding.UNASSIGNED, np.int32)
        statistics = np.zeros((3, iteration_count))
        first_pass, end_pass = -1 if is_first and damping is None else 0, 2 * iteration_count
        if len(graph.blocks) == 1 and self._is_sequential(damping):
            self._run_passes(
                damping, assignments, statistics, first_pass, end_pass, 0, graph.n_nodes
            )
        else:
            for pass_index in range(first_pass, end_pass):
                blocks = np.array(self._map_pass(damping, assignments, pass_index))
                statistics[:RESIDUAL] += blocks[:, :RESIDUAL].sum(axis=0)
                statistics[RESIDUAL] = blocks[:, RESIDUAL].max(axis=0).clip(statistics[RESIDUAL])
        statistics[:RESIDUAL] += self._get_log_constant()
        return Batch(assignments, statistics[LOG_VALUE], statistics[BOUND], statistics[RESIDUAL])

    def _map_pass(self, damping: float | None, assignments: Indices, index: int) -> list[Floats]:
        """Run pass `index` on each block, and return the blocks' statistics."""

        def run_block(begin: int, end: int) -> Floats:
            statistics = np.zeros((3, len(assignments)))
            self._run_passes(damping, assignments, statistics, index, index + 1, begin, end)
            return statistics

        graph = self.pairwise.structure.graph
        return graph.map_blocks(run_block, self.options.threads, reverse=index % 2 == 0)

    def _is_sequential(self, damping: float | None) -> bool:
        return damping is None or self.options.schedule == "sequential"

    def _run_passes(
        self, damping: float | None, assignments: Indices, statistics: Floats, *ranges: int
    ) -> None:
        """Call the kernel on `ranges`: the first and end pass, then the first and end rank."""
        raise NotImplementedError

    def _get_log_constant(self) -> float:
        return self.pairwise.log_constant


class MaxEngine(_BatchRunner, Engine):
    """Max-product and TRW-S for any pairwise model."""

    def run_batch(self, iteration_count: int, damping: float | None, is_first: bool) -> Batch:
        """See `_BatchRunner.run_batch`."""
        batch = super().run_batch(iteration_count, damping, is_first)
        if self.pairwise.supports:  # The states of the factor nodes need not be consistent.
            self.refine_rows(batch.assignments, np.arange(iteration_count), batch.log_values, 0)
        return batch

    def run_iterations(self, iteration_count: int, damping: float) -> None:
        """Run iterations of max-product, and discard their assignments."""
        super().run_batch(iteration_count, damping, is_first=False)

    def refine_rows(
        self, assignments: Indices, rows: Ints, log_values: Floats, max_sweeps: int
    ) -> None:
        """Improve the `rows` of `assignments` by ICM, and update their `log_values`."""
        if self.pairwise.supports:  # No variable can change while its factor nodes are fixed.
            indices = rows[:, None], self.graph.ranks[: self.pairwise.model.n_variables]
            states = assignments[indices].astype(np.int64, order="C")
            zero_penalty = decoding.ZERO_PENALTY_FRACTION * self.buffers.message_floor
            log_values[rows] = refine_assignments(self._incidence, states, zero_penalty, max_sweeps)
            assignments[indices] = states
        else:
            arguments = (
                assignments,
                rows,
                log_values,
                max_sweeps,
                np.empty(self.graph.n_nodes, bool),
            )
            decoding.run_icm(self.buffers, self.scratch, self.pairwise.log_constant, *arguments)

    def restart(self, weights: EdgeWeights) -> Self:
        """Return an engine with zero messages and other node `weights`, on the same tables."""
        engine, nodes = copy.copy(self), self.buffers.nodes.copy()
        nodes["inverse_weight"] = 1 / weights.nodes[self.graph.order]
        node_data = allocate_aligned(len(self.buffers.node_data))
        max_sweeps.reset_messages(nodes, self.buffers.node_data, node_data)
        engine.weights = weights
        engine.buffers = self.buffers._replace(nodes=nodes, node_data=node_data)
        return engine

    def _map_pass(self, damping: float | None, assignments: Indices, index: int) -> list[Floats]:
        if not self._is_sequential(damping) and index % 2 == 0:
            self._broadcast_data = np.empty_like(self.buffers.node_data)
            if self.options.schedule == "residual":
                # The parallel passes then only measure the residual and decode.
                arguments = self._priorities, len(self.buffers.half_edges), damping
                send_by_priority(self.buffers, self.scratch, *arguments)
        return super()._map_pass(damping, assignments, index)

    def _run_passes(
        self, damping: float | None, assignments: Indices, statistics: Floats, *ranges: int
    ) -> None:
        pass_types, out = SEQUENTIAL_PASSES, self.buffers.node_data
        if not self._is_sequential(damping):
            pass_types = PARALLEL_PASSES
            if self.options.schedule == "parallel" or ranges[0] % 2 == 0:
                out = self._broadcast_data
        max_sweeps.run_max_passes(
            *(self.buffers, self._get_block_scratch(), out, pass_types),
            *(damping or 0.0, damping is None, bool(self.options.trace)),
            *(self.pairwise.rounding_error > 0, assignments, statistics, *ranges),
        )

    @cached_property
    def _incidence(self) -> Incidence:
        return Incidence.from_model(self.pairwise.model)


class BinaryMaxEngine(_BatchRunner):
    """The interface of `MaxEngine` for two states. It is usable only if `is_in_range` is true."""

    def __init__(
        self,
        pairwise: PairwiseModel,
        weights: EdgeWeights,
        options: Options,
        initial_state: MessageState | None,
    ) -> None:
        self.pairwise, self.weights, self.options = pairwise, weights, options
        self.graph = graph = pairwise.structure.graph
        buffers, self._log_constant = build_binary_buffers(pairwise, weights, options.threads, True)
        self._buffers, self._nodes = buffers, np.zeros(graph.n_nodes, binary_max.MAX_NODE)
        self.is_in_range = not np.isnan(self._log_constant)
        self.iteration_seconds = SECONDS_PER_EDGE * graph.n_edges
        self._nodes["unary0"] = pairwise.log_unary[::2].take(graph.order)
        self._nodes["unary1"] = pairwise.log_unary[1::2].take(graph.order)
        self._nodes["inverse_weight"] = 1 / weights.nodes.take(graph.order)
        if initial_state is not None and self.is_in_range:
            max_log_odds = MAX_LOG_ODDS_PER_MAGNITUDE * pairwise.max_magnitude
            buffers.messages[:] = extract_log_odds(initial_state, max_log_odds)
            for name, side in ("from_higher", LOWER), ("from_lower", HIGHER):
                self._nodes[name] = np.bincount(
                    buffers.endpoints[side], buffers.messages[side], graph.n_nodes
                )

    def refine_rows(
        self, assignments: Indices, rows: Ints, log_values: Floats, max_sweeps: int
    ) -> None:
        """Improve the `rows` of `assignments` by ICM, and update their `log_values`."""
        graph = self.graph
        binary_max.run_icm(
            *(self._buffers, self._nodes, graph.slot_offsets, graph.half_edges),
            *(assignments, rows, log_values, max_sweeps, np.empty(graph.n_nodes)),
        )

    def restart(self, weights: EdgeWeights) -> Self:
        """Return an engine with zero messages and other node `weights`, on the same tables."""
        engine = copy.copy(self)
        engine.weights, engine._nodes = weights, self._nodes.copy()
        engine._nodes["inverse_weight"] = 1 / weights.nodes.take(self.graph.order)
        engine._nodes["from_lower"] = engine._nodes["from_higher"] = 0
        engine._buffers = self._buffers._replace(messages=np.zeros(self._buffers.messages.shape))
        return engine

    def get_state(self) -> MessageState:
        """Return the messages, without copying them."""
        return BinaryState(self.pairwise, self.weights, self._buffers.messages, maximize=True)

    def _run_passes(
        self, damping: float | None, assignments: Indices, statistics: Floats, *ranges: int
    ) -> None:
        binary_max.run_max_passes(
            self._buffers, self._nodes, damping or 0.0, assignments, statistics, *ranges
        )

    def _get_log_constant(self) -> float:
        return self._log_constant
