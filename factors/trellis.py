"""Trellises: factors as weighted paths through a layer of nodes for each variable."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes
from semx.factors.errors import IntractableError, InvalidModelError
from semx.factors.validation import MAX_LOG_POTENTIAL

type Shape = tuple[int, ...]
type Transition = Callable[[Hashable, int, int, int], tuple[Hashable, float]]

# Enumerating this many transitions in Python takes a few seconds.
MAX_TRANSITIONS = 2**21


@dataclass(frozen=True, eq=False)
class Trellis:
    """A layered graph (Bahl, Cocke, Jelinek and Raviv, 1974).

    An arc of axis ``k`` leads from layer ``k`` to layer ``k + 1`` and is labeled with a state of
    variable ``k``. An assignment's potential is the total weight of the paths that it labels.

    Attributes
    ----------
    shape : tuple of int
        The variables' cardinalities.
    widths : (arity + 1,) int64
        The number of nodes in each layer. The first and the last layer have one.
    arc_offsets : (arity + 1,) int64
        The offset of each axis's arcs, which are sorted by source and then by value.
    sources, values, targets : (arcs,) int64
        Nodes are indexed within their layer.
    log_weights : (arcs,) float64
        All finite.
    """

    shape: Shape
    widths: Ints
    arc_offsets: Ints
    sources: Ints
    values: Ints
    targets: Ints
    log_weights: Floats

    @classmethod
    def from_arcs(
        cls,
        shape: Shape,
        axes: Ints,
        sources: Ints,
        values: Ints,
        targets: Ints,
        log_weights: Floats,
    ) -> Trellis:
        """Build a trellis from sorted arcs, without those of weight zero."""
        widths = np.ones(len(shape) + 1, np.int64)
        np.maximum.at(widths, axes, sources + 1)
        np.maximum.at(widths, axes + 1, targets + 1)
        keep_mask = log_weights > -np.inf
        arc_offsets = compute_offsets(np.bincount(axes[keep_mask], minlength=len(shape)))
        arcs = (sources[keep_mask], values[keep_mask], targets[keep_mask], log_weights[keep_mask])
        return cls(shape, widths, arc_offsets, *arcs)

    @classmethod
    def from_transitions(cls, shape: Shape, get_transition: Transition, name: str) -> Trellis:
        """Enumerate the states that an automaton reaches from state 0. `name` is for errors."""
        arity, transition_count = len(shape), 0
        arcs, log_weights = [], []
        nodes: dict[Hashable, int] = {0: 0}
        for axis, cardinality in enumerate(shape):
            transition_count += len(nodes) * cardinality
            check_transition_count(transition_count, name, arity)
            next_nodes: dict[Hashable, int] = {}
            for state, source in nodes.items():
                for value in range(cardinality):
                    transition = get_transition(state, axis, value, arity)
                    if not _is_valid_transition(transition):
                        raise InvalidModelError(
                            f"{name}.get_transition{(state, axis, value, arity)} must return a "
                            f"hashable state and a log weight of -inf or up to "
                            f"{MAX_LOG_POTENTIAL:g}, got {transition!r}"
                        )
                    next_state, log_weight = transition
                    if log_weight > -math.inf:
                        key = next_state if axis < arity - 1 else 0
                        target = next_nodes.setdefault(key, len(next_nodes))
                        arcs.append((axis, source, value, target))
                        log_weights.append(log_weight)
            nodes = next_nodes
        axes, sources, values, targets = np.array(arcs, np.int64).reshape(-1, 4).T
        return cls.from_arcs(shape, axes, sources, values, targets, np.array(log_weights, float))

    @property
    def axes(self) -> Ints:
        """The axis of each arc."""
        return np.arange(len(self.shape)).repeat(compute_sizes(self.arc_offsets))

    @cached_property
    def _arc_keys(self) -> Ints:
        return self.sources * np.array(self.shape, np.int64)[self.axes] + self.values

    def compute_log_values(self, states: Ints) -> Floats:
        """Return the log weight of the path of each row of `states`.

        The trellis must be deterministic: a node has at most one arc for each value.
        """
        nodes, log_values = np.zeros(len(states), np.int64), np.zeros(len(states))
        for axis, cardinality in enumerate(self.shape):
            start, end = self.arc_offsets[axis : axis + 2]
            if start == end:
                return np.full(len(states), -np.inf)
            keys = nodes * cardinality + states[:, axis]
            arcs = np.minimum(start + np.searchsorted(self._arc_keys[start:end], keys), end - 1)
            log_values += np.where(self._arc_keys[arcs] == keys, self.log_weights[arcs], -np.inf)
            nodes = self.targets[arcs]
        return log_values


def check_transition_count(transition_count: int, name: str, arity: int) -> None:
    """Raise `IntractableError` if the factor type `name` exceeds `MAX_TRANSITIONS`."""
    if transition_count > MAX_TRANSITIONS:
        raise IntractableError(
            f"the trellis of {name} over {arity} variables has more than {MAX_TRANSITIONS} "
            "transitions"
        )


def _is_valid_transition(transition: object) -> bool:
    if not isinstance(transition, tuple) or len(transition) != 2:
        return False
    state, log_weight = transition
    is_number = isinstance(log_weight, (float, int, Real))
    return is_number and log_weight <= MAX_LOG_POTENTIAL and type(state).__hash__ is not None
