"""The arrays on which the structured kernels run. They do not depend on the unaries."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.binary_factors import (
    AndFactor,
    CardinalityFactor,
    NoisyOrFactor,
    OrFactor,
    ParityFactor,
)
from semx.factors.factor_set import FactorSet
from semx.factors.structured_factor import FactorGroup
from semx.inference.runtime.simd import WIDTH
from semx.inference.structured.kernels import blocks, cardinality, logic, noisy_or, trellis
from semx.inference.structured.kernels.states import FACTOR, Slots
from semx.inference.structured.schedule import compute_forest_heights

# The kinds of factor that have a message entry for each state. Those of `logic` come first.
CARDINALITY, NOISY_OR_MAXIMUM, TRELLIS = range(logic.NOISY_OR + 1, logic.NOISY_OR + 4)
# Two variables follow the model's: one is always false and one always true. They pad the blocks.
CONSTANT_LOG_UNARY = np.array([0, -np.inf, -np.inf, 0])
_FALSE_OFFSET, _TRUE_OFFSET = 0, 2


class Segment(NamedTuple):
    """The blocks or factors from `begin` to `end`, with their kernel and its constant arguments."""

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    begin: int
    end: int


@dataclass(frozen=True, eq=False)
class Layout:
    """The schedule and the message offsets of a model's structured factors, except constants.

    Attributes
    ----------
    segments : list of Segment
        One pass, in order.
    is_forest : bool
        Whether the whole factor graph is a forest, its dense factors included.
    edge_states : (block edges,) uint32
        The first messages are log odds. This has the flat index of state 0 of their variables.
    entry_states : (other entries,) int64
        The flat state index of each later message entry.
    message_starts : (m,) int64
        The offset of each structured factor's first message.
    scratch_size : int
    max_magnitude : float
        A bound on the factors' finite log-potentials.
    """

    segments: list[Segment]
    is_forest: bool
    edge_states: np.ndarray
    entry_states: Ints
    message_starts: Ints
    scratch_size: int
    max_magnitude: float

    @property
    def message_count(self) -> int:
        """The number of message entries."""
        return len(self.edge_states) + len(self.entry_states)

    def get_log_messages(self, group: FactorGroup, factor: int, messages: Floats) -> list[Floats]:
        """Return the log message of `factor`, which is in `group`, to each of its variables."""
        start = self.message_starts[factor]
        if start >= len(self.edge_states):
            return np.split(messages[start:], np.cumsum(group.shape))[:-1]
        log_odds = np.roll(messages[start::WIDTH][: len(group.shape)], -1)
        return list(np.minimum(log_odds[:, None] * [-1, 1], 0))


def build_layout(factors: FactorSet, maximize: bool) -> Layout:
    """Order the structured factors, and pack them for their kernels."""
    groups, heights = factors.groups, compute_forest_heights(factors)
    arities = compute_sizes(factors.scope_offsets)
    group_kinds = np.array([_get_kind(group, maximize) for group in groups])
    order = np.flatnonzero((factors.definition_indices >= 0) & (arities > 0))
    kinds = group_kinds[factors.group_indices[order]]
    stages = kinds if heights is None else heights[order] * (TRELLIS + 1) + kinds
    permutation = np.argsort(stages * (arities.max() + 1) + arities[order], kind="stable")
    order, kinds, stages = order[permutation], kinds[permutation], stages[permutation]
    builder, is_logical = _LayoutBuilder(factors, group_kinds), kinds <= logic.NOISY_OR
    # Each factor's index among the blocks, or among the other factors.
    unit_indices = np.cumsum(~is_logical) - 1
    unit_indices[is_logical] = builder.pack_blocks(order[is_logical], stages[is_logical])
    builder.pack_factors(order[~is_logical], maximize)
    families = np.maximum(kinds, logic.NOISY_OR)
    boundaries = np.flatnonzero(np.diff(families, prepend=-1, append=-1)).tolist()
    segments = [
        Segment(
            *builder.kernels[families[start]],
            int(unit_indices[start]),
            int(unit_indices[end - 1]) + 1,
        )
        for start, end in itertools.pairwise(boundaries)
    ]
    return Layout(
        segments,
        heights is not None,
        builder.edge_states,
        builder.entry_states,
        builder.message_starts,
        builder.scratch_size,
        builder.max_magnitude,
    )


def _get_kind(group: FactorGroup, maximize: bool) -> int:
    match group.definition:
        case ParityFactor(odd=odd):
            return logic.ODD_PARITY if odd else logic.EVEN_PARITY
        case OrFactor():
            return logic.OR
        case AndFactor():
            return logic.AND
        case NoisyOrFactor():
            return NOISY_OR_MAXIMUM if maximize else logic.NOISY_OR
        case CardinalityFactor():
            return CARDINALITY
    return TRELLIS


class _LayoutBuilder:
    """Accumulates the fields of a `Layout`, and in `kernels` each kind's kernel and arguments."""

    def __init__(self, factors: FactorSet, group_kinds: Ints) -> None:
        self._factors, self._group_kinds = factors, group_kinds
        self._state_offsets = compute_offsets(factors.cardinalities)
        self._arities = compute_sizes(factors.scope_offsets)
        self.kernels: dict[int, tuple[Callable[..., None], tuple[Any, ...]]] = {}
        self.message_starts = np.full(len(self._arities), -1)
        self.entry_states = np.empty(0, np.int64)
        self.scratch_size, self.max_magnitude = 0, 0.0

    def _list_groups(self, kind: int) -> list[Any]:
        indices = np.flatnonzero(self._group_kinds == kind).tolist()
        return [group for index in indices if (group := self._factors.groups[index]).shape]

    def _record_magnitude(self, log_values: Floats) -> Floats:
        magnitude = np.abs(log_values).max(initial=0, where=log_values > -np.inf)
        self.max_magnitude = max(self.max_magnitude, float(magnitude))
        return log_values

    def pack_blocks(self, order: Ints, stages: Ints) -> Ints:
        """Pack runs of up to `WIDTH` factors of one stage; return each factor's block index.

        A factor's last variable is in row 0. A noisy-OR's leak is one more input that is true.
        """
        factors, arities = self._factors, self._arities[order]
        kinds = self._group_kinds[factors.group_indices[order]]
        stage_starts = np.flatnonzero(np.diff(stages, prepend=-1, append=-1))
        lanes = np.arange(len(order)) - stage_starts[:-1].repeat(compute_sizes(stage_starts))
        lanes &= WIDTH - 1
        block_indices, first_factors = np.cumsum(lanes == 0) - 1, np.flatnonzero(lanes == 0)
        block_kinds = kinds[first_factors]
        is_noisy = block_kinds == logic.NOISY_OR
        sizes = WIDTH * (np.maximum.reduceat(arities, first_factors) + is_noisy)
        starts, parameter_starts = compute_offsets(sizes), compute_offsets(2 * sizes * is_noisy)
        records = np.empty(len(sizes), blocks.BLOCK)
        records["kind"], records["start"], records["size"] = block_kinds, starts[:-1], sizes
        records["parameter_start"] = parameter_starts[:-1]
        false_state, true_state = self._state_offsets[-1] + [_FALSE_OFFSET, _TRUE_OFFSET]
        padding = np.where(block_kinds == logic.AND, true_state, false_state)
        self.edge_states = edge_states = padding.astype(np.uint32).repeat(sizes)
        edge_states[starts[:-1][block_kinds == logic.ODD_PARITY, None] + np.arange(WIDTH)] = (
            true_state
        )
        self.message_starts[order] = first_edges = starts[block_indices] + lanes
        scopes = factors.scope_offsets, factors.scope_variables
        blocks.fill_edge_states(*scopes, self._state_offsets, order, first_edges, edge_states)
        parameters = np.zeros(parameter_starts[-1])
        if len(parameters):
            # Padding never succeeds.
            parameters[expand_ranges(parameter_starts[:-1], sizes * is_noisy)] = -logic.HARD
            rows = np.flatnonzero(kinds == logic.NOISY_OR)
            edge_states[first_edges[rows] + WIDTH * arities[rows]] = true_state
            source_starts, pairs = self._pack_noisy_or_parameters(logic.NOISY_OR)
            sources = expand_ranges(source_starts[order[rows]] // 2, arities[rows])
            axes = expand_ranges(np.ones_like(rows), arities[rows])
            targets = (parameter_starts[block_indices] + lanes)[rows].repeat(
                arities[rows]
            ) + WIDTH * axes
            with np.errstate(divide="ignore"):
                parameters[targets] = np.log(pairs[::2][sources])
            parameters[targets + sizes[block_indices[rows]].repeat(arities[rows])] = pairs[1::2][
                sources
            ]
            parameters = parameters.clip(min=-logic.HARD)
        self.kernels[logic.NOISY_OR] = blocks.update_blocks, (records, edge_states, parameters)
        self.scratch_size = logic.ROW_COUNT * int(sizes.max(initial=0))
        return block_indices

    def _concatenate_by_group(self, groups: list[Any], rows: list[Any]) -> tuple[Ints, Any]:
        """Return each factor's offset in the concatenation of a row for each of `groups`."""
        starts = np.zeros(len(self._arities), np.int64)
        counts = [len(group.factors) for group in groups]
        offsets = compute_offsets(np.array([len(row) for row in rows]))
        starts[np.concatenate([group.factors for group in groups])] = offsets[:-1].repeat(counts)
        return starts, np.concatenate(rows)

    def _pack_noisy_or_parameters(self, kind: int) -> tuple[Ints, Floats]:
        """Return the offsets and the pairs of each cause's probability and log complement."""
        groups = self._list_groups(kind)
        rows = [group.definition.get_log_failures(len(group.shape)) for group in groups]
        starts, log_failures = self._concatenate_by_group(groups, rows)
        return 2 * starts, np.column_stack([-np.expm1(log_failures), log_failures]).ravel()

    def pack_factors(self, order: Ints, maximize: bool) -> None:
        """Pack the factors whose kernels update one at a time."""
        if not len(order):
            return
        factors, arities = self._factors, self._arities[order]
        variables = factors.scope_variables[expand_ranges(factors.scope_offsets[order], arities)]
        slots = Slots(self._state_offsets[variables], factors.cardinalities[variables])
        self.entry_states = expand_ranges(*slots)
        slot_offsets = compute_offsets(arities)
        starts = len(self.edge_states) + compute_offsets(slots.cardinalities)[slot_offsets]
        records = np.zeros(len(order), FACTOR)
        records["first_slot"], records["arity"] = slot_offsets[:-1], arities
        records["start"], records["size"] = starts[:-1], compute_sizes(starts)
        self.message_starts[order] = starts[:-1]
        kinds = self._group_kinds[factors.group_indices[order]]
        for kind in np.unique(kinds).tolist():
            max_arity = int(arities[kinds == kind].max())
            kernel, parameter_starts, parameters, workspace_size = self._pack_kind(
                kind, max_arity, maximize
            )
            records["parameter_start"] += parameter_starts[order]
            self.kernels[kind] = kernel, (records, slots, parameters)
            size = 2 * int(records["size"].max()) + workspace_size
            self.scratch_size = max(self.scratch_size, size)

    def _pack_kind(
        self, kind: int, max_arity: int, maximize: bool
    ) -> tuple[Callable[..., None], Ints, Any, int]:
        """Return the kernel, the factors' parameter offsets, the parameters and workspace size."""
        if kind == NOISY_OR_MAXIMUM:
            workspace_size = noisy_or.get_workspace_size(max_arity)
            return (
                noisy_or.update_noisy_or_maxima,
                *self._pack_noisy_or_parameters(kind),
                workspace_size,
            )
        groups = self._list_groups(kind)
        if kind == CARDINALITY:
            rows = [
                group.definition.get_count_log_potentials(np.arange(len(group.shape) + 1))
                for group in groups
            ]
            starts, log_potentials = self._concatenate_by_group(groups, rows)
            kernel = (
                cardinality.update_cardinality_maxima
                if maximize
                else cardinality.update_cardinality_sums
            )
            workspace_size = cardinality.get_workspace_size(max_arity)
            return kernel, starts, self._record_magnitude(log_potentials), workspace_size
        trellises = [group.trellis for group in groups]
        node_rows = [compute_offsets(item.widths) for item in trellises]
        starts, node_offsets = self._concatenate_by_group(groups, node_rows)
        first_arcs = compute_offsets(np.array([len(item.sources) for item in trellises]))
        arc_rows = [
            np.append(item.arc_offsets, 0) + first_arc
            for item, first_arc in zip(trellises, first_arcs, strict=False)
        ]
        arcs = [
            np.concatenate([getattr(item, name) for item in trellises])
            for name in ("sources", "values", "targets", "log_weights")
        ]
        self._record_magnitude(arcs[-1])
        workspace_size = trellis.get_workspace_size(
            int(node_offsets.max()),
            int(compute_sizes(first_arcs).max()),
            int(self._factors.cardinalities.max()),
        )
        parameters = trellis.Trellises(node_offsets, np.concatenate(arc_rows), *arcs)
        return trellis.update_trellises, starts, parameters, workspace_size
