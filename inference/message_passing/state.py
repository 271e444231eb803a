"""The messages stored in a result, for factor beliefs and warm starts."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges, set_read_only
from semx.factors.model import FactorModel
from semx.factors.table_entries import compute_entry_offsets, compute_strided_indices
from semx.inference.graph.incidence import compute_slot_strides
from semx.inference.graph.pairwise import PairwiseModel, align_axes
from semx.inference.graph.structure import Structure, find_representative_slots
from semx.inference.message_passing.edge_weights.spanning_forests import EdgeWeights
from semx.inference.message_passing.kernels.buffers import (
    BELIEF_ROW,
    FIRST_MESSAGE_ROW,
    pad_size,
)
from semx.inference.runtime.jit import kernel
from semx.inference.unary import normalize_log_scores

# The arguments with which `_accumulate_edge_beliefs` computes the belief of a single edge.
_ZERO_OFFSET = set_read_only(np.zeros(1, np.int64))
_UNIT_COEFFICIENT = set_read_only(np.ones(1))


@dataclass(eq=False)
class MessageState:
    """The messages at the end of a run.

    Attributes
    ----------
    node_data, maximize
        As in `MessageBuffers`.
    source_model : FactorModel, optional
        The caller's model, if ``pairwise.model`` is a rescaled copy with another table layout.
    is_in_linear_range : bool
        Whether the messages are known to convert to the linear domain without underflow.
    """

    pairwise: PairwiseModel
    weights: EdgeWeights
    node_data: Floats
    maximize: bool = False
    source_model: FactorModel | None = None
    is_in_linear_range: bool = False

    def has_same_graph(self, pairwise: PairwiseModel) -> bool:
        """Return whether `pairwise` has the same edges, and its variables the same states."""
        graph, other_graph = self.pairwise.structure.graph, pairwise.structure.graph
        return np.array_equal(self.pairwise.model.cardinalities, pairwise.model.cardinalities) and (
            graph is other_graph or np.array_equal(graph.endpoints, other_graph.endpoints)
        )

    def is_reusable(self, pairwise: PairwiseModel, weights: EdgeWeights, maximize: bool) -> bool:
        """Return whether the messages keep their layout and meaning in a run on the same graph."""
        return (
            self.maximize == maximize
            and self.pairwise.rounding_error <= pairwise.rounding_error
            and np.array_equal(self.pairwise.cardinalities, pairwise.cardinalities)
            and np.array_equal(self.pairwise.structure.graph.order, pairwise.structure.graph.order)
            and np.array_equal(self.weights.edges, weights.edges)
            and np.array_equal(self.weights.nodes, weights.nodes)
        )

    @cached_property
    def node_offsets(self) -> Ints:
        """The offset of each rank in `node_data`."""
        graph = self.pairwise.structure.graph
        widths = pad_size(self.pairwise.cardinalities[graph.order])
        return compute_offsets((FIRST_MESSAGE_ROW + np.diff(graph.slot_offsets)) * widths)[:-1]

    def get_log_belief(self, node: int) -> Floats:
        """Return the unnormalized log belief of `node`."""
        state_count = self.pairwise.cardinalities[node]
        offset = self.node_offsets[self._ranks[node]] + BELIEF_ROW * pad_size(state_count)
        return self.node_data[offset : offset + state_count]

    def get_log_beliefs(self, include_factor_nodes: bool = False) -> Floats:
        """Return the nodes' unnormalized log beliefs, laid out as ``log_unary``."""
        model = self.pairwise if include_factor_nodes else self.pairwise.model
        state_counts = model.cardinalities
        offsets = self.node_offsets[self._ranks[: len(state_counts)]]
        return self.node_data[
            expand_ranges(offsets + BELIEF_ROW * pad_size(state_counts), state_counts)
        ]

    def get_message_layout(self) -> tuple[Ints, Ints]:
        """Return the size and offset of the message to each item of ``graph.endpoints``."""
        layout = self._edge_arrays[0].reshape(-1, 3)
        return layout[:, 0], layout[:, 2]

    def compute_factor_belief(self, factor: int) -> Floats:
        """Return the joint belief of the variables of `factor`, shaped as its table."""
        model, structure = self.pairwise.model, self.pairwise.structure
        factor = range(model.n_factors)[factor]
        scope = model.scope(factor)
        if len(scope) < 2:
            return _softmax(self.get_log_belief(scope[0])) if len(scope) else np.ones(())
        group = factor if structure.groups is None else int(structure.groups[factor])
        group_scope = model.scope(
            factor if structure.representatives is None else structure.representatives[group]
        )
        if len(scope) == 2:
            return align_axes(self._compute_edge_belief(group), group_scope, scope)
        factor_node = group - structure.n_pairwise_edges
        table = np.zeros(model.cardinalities[group_scope])
        belief = _softmax(self.get_log_belief(model.n_variables + factor_node))
        table.flat[self.pairwise.supports[factor_node]] = belief
        return align_axes(table, group_scope, scope)

    def compute_factor_beliefs(self) -> Floats:
        """Return the concatenated beliefs of all factors."""
        pairwise, structure = self.pairwise, self.pairwise.structure
        model, edge_count = pairwise.model, structure.n_pairwise_edges
        sizes = np.diff(compute_entry_offsets(model))
        is_grouped = structure.representatives is not None
        offsets = compute_offsets(sizes[structure.representatives] if is_grouped else sizes)
        beliefs = np.zeros(offsets[-1])
        edge_offsets, ones = set_read_only(offsets[:edge_count]), set_read_only(np.ones(edge_count))
        _accumulate_edge_beliefs(*self._edge_arrays, edge_offsets, ones, 0, beliefs)
        if not is_grouped:
            return beliefs
        # A PairwiseModel has the attributes of a FactorModel that this reads.
        log_beliefs = self.get_log_beliefs(include_factor_nodes=True)
        node_beliefs, _ = normalize_log_scores(pairwise, log_beliefs)  # type: ignore[arg-type]
        if pairwise.supports:
            starts = offsets[edge_count:-1].repeat(pairwise.cardinalities[model.n_variables :])
            factor_node_beliefs = node_beliefs[len(model.log_unary) :]
            beliefs[starts + np.concatenate(pairwise.supports)] = factor_node_beliefs
        sources = np.concatenate([beliefs, node_beliefs, [1.0]])
        return sources[_index_group_entries(model, structure, offsets, len(sources) - 1)]

    def compute_expected_counts(self) -> Floats:
        """Return the gradient of log Z with respect to ``log_tables``, if factors are edges."""
        model = self.source_model or self.pairwise.model
        counts = np.zeros(len(model.log_tables))
        _accumulate_edge_beliefs(*self._edge_arrays, model.table_starts, model.strengths, 0, counts)
        return counts

    def _compute_edge_belief(self, edge: int) -> Floats:
        belief = np.zeros(self._edge_arrays[0][edge, :, 0])
        _accumulate_edge_beliefs(
            *self._edge_arrays, _ZERO_OFFSET, _UNIT_COEFFICIENT, edge, belief.ravel()
        )
        return belief

    @cached_property
    def _ranks(self) -> Ints:
        return self.pairwise.structure.graph.ranks

    @cached_property
    def _edge_arrays(self) -> tuple[Ints, Floats, Ints, Floats, Floats]:
        """The first five arguments of `_accumulate_edge_beliefs`."""
        pairwise, graph = self.pairwise, self.pairwise.structure.graph
        list_indices = np.empty(len(graph.half_edges), np.int64)
        list_indices[graph.half_edges["endpoint_index"] ^ 1] = graph.half_edges["reverse_index"]
        state_counts = pairwise.cardinalities[graph.endpoints]
        offsets, widths = self.node_offsets[self._ranks[graph.endpoints]], pad_size(state_counts)
        belief_offsets = offsets + BELIEF_ROW * widths
        message_offsets = offsets + (FIRST_MESSAGE_ROW + list_indices) * widths
        layout = np.column_stack([state_counts, belief_offsets, message_offsets]).reshape(-1, 2, 3)
        scales = pairwise.strengths / self.weights.edges[: len(pairwise.strengths)]
        return layout, self.node_data, pairwise.table_starts, pairwise.log_tables, scales


def _index_group_entries(
    model: FactorModel, structure: Structure, group_offsets: Ints, constant_index: int
) -> Ints:
    """Return each factor entry's index among the groups' entries, followed by the states."""
    assert structure.groups is not None
    strides = compute_slot_strides(model)[find_representative_slots(model, structure)]
    bases, unary_factors = group_offsets[structure.groups], structure.unary_factors
    variables = model.scope_variables[model.scope_offsets[unary_factors]]
    bases[unary_factors] += model.state_offsets[variables]
    bases[structure.constant_factors] = constant_index
    return compute_strided_indices(model, bases, strides)


def _softmax(log_values: Floats) -> Floats:
    values = np.exp(log_values - log_values.max())
    return values / values.sum()


@kernel
def _accumulate_edge_beliefs(
    endpoint_layout: Ints,
    node_data: Floats,
    table_starts: Ints,
    log_tables: Floats,
    scales: Floats,
    out_offsets: Ints,
    coefficients: Floats,
    first_edge: int,
    out: Floats,
) -> None:
    """Add the belief of edge ``first_edge + i``, times ``coefficients[i]``, at ``out_offsets[i]``.

    The belief is ``exp(theta / rho)`` times the cavity of each endpoint. The (m, 2, 3)
    `endpoint_layout` contains each endpoint's state count, belief offset and message offset.
    """
    for index in range(len(out_offsets)):
        edge, max_value, total = first_edge + index, -np.inf, 0.0
        first, second = endpoint_layout[edge, 0], endpoint_layout[edge, 1]
        values = np.empty(first[0] * second[0])
        for entry in range(len(values)):
            row, column = divmod(entry, second[0])
            value = log_tables[table_starts[edge] + entry] * scales[edge]
            value += node_data[first[1] + row] - node_data[first[2] + row]
            values[entry] = value + (node_data[second[1] + column] - node_data[second[2] + column])
            max_value = max(max_value, values[entry])
        for entry in range(len(values)):
            values[entry] = math.exp(values[entry] - max_value)
            total += values[entry]
        for entry in range(len(values)):
            out[out_offsets[index] + entry] += coefficients[index] * values[entry] / total
