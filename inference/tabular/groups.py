"""Groups of rows, and the part of a model that each group needs.

In a Bayesian network, the marginal of a variable depends only on the ancestors of it and of the
evidence (Shachter 1986). Splitting the targets into parts therefore gives several subnetworks,
whose junction trees can together be far smaller than that of the whole network.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.model import FactorModel
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.simd import WIDTH
from semx.inference.tabular.buffers import States
from semx.inference.tabular.program import Mask, Selection, Structure
from semx.inference.tabular.row_kernel import RowRanges


def find_unique_rows(matrix: np.ndarray) -> tuple[Ints, Ints]:
    """Return the index of each distinct row of the integer `matrix`, and the inverse mapping."""
    # Sorting hashes is many times faster than sorting rows.
    multipliers = np.random.default_rng(0).integers(2**63, size=matrix.shape[1])
    keys = np.einsum("ij,j->i", matrix, multipliers)
    _, unique_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    if len(unique_indices) < len(matrix) and (matrix[unique_indices[inverse]] != matrix).any():
        _, unique_indices, inverse = np.unique(matrix, True, True, axis=0)
    return unique_indices, inverse.ravel()


class Patterns(NamedTuple):
    """Sets of rows, with the variables that all rows and that any row of each set observe."""

    rows: Ints
    offsets: Ints
    is_always_observed: Mask
    is_observed: Mask

    @classmethod
    def from_all_rows(cls, states: States) -> Patterns:
        """Put all rows in one set."""
        observed_mask, row_count = states >= 0, len(states)
        return cls(
            np.arange(row_count),
            np.array([0, row_count]),
            observed_mask.all(axis=0, keepdims=True),
            observed_mask.any(axis=0, keepdims=True),
        )

    @classmethod
    def from_missingness(cls, states: States) -> Patterns:
        """Put the rows that observe the same variables in one set."""
        observed_mask = states >= 0
        unique_indices, labels = find_unique_rows(np.packbits(observed_mask, axis=1))
        pattern_mask = observed_mask[unique_indices]
        rows = np.argsort(labels, kind="stable")
        return cls(rows, compute_offsets(np.bincount(labels)), pattern_mask, pattern_mask)

    @classmethod
    def from_blocks(cls, states: States, priorities: Floats) -> Patterns:
        """Put in each set one SIMD block of rows, which agree on observing the first variables.

        Variables come first by descending `priorities`.
        """
        observed_mask = states >= 0
        keys = np.packbits(observed_mask[:, np.argsort(-priorities, kind="stable")], axis=1)
        rows = np.lexsort(keys.T[::-1])
        padded_rows = np.pad(rows, (0, -len(rows) % WIDTH), "edge")
        lane_masks = observed_mask[padded_rows.reshape(-1, WIDTH).T]
        offsets = np.append(np.arange(0, len(rows), WIDTH), len(rows))
        return cls(rows, offsets, lane_masks.all(axis=0), lane_masks.any(axis=0))

    def select(self, indices: Ints) -> Patterns:
        """Return the sets with the given `indices`."""
        starts = self.offsets[indices]
        row_counts = self.offsets[indices + 1] - starts
        return Patterns(
            self.rows[expand_ranges(starts, row_counts)],
            compute_offsets(row_counts),
            self.is_always_observed[indices],
            self.is_observed[indices],
        )


@dataclass(frozen=True, eq=False)
class Query:
    """A model, and the variables whose marginals are required.

    With `is_bayesian`, each factor is the normalized CPD of the first variable in its scope, and
    the marginal of a CPD is computed with that of its variable.
    """

    model: FactorModel
    is_target: Mask
    is_bayesian: bool

    @cached_property
    def structure(self) -> Structure:
        """The scopes of the model, in the form that `Program` requires."""
        return Structure.from_model(self.model)

    @cached_property
    def sinks(self) -> Ints:
        """The targets that are no ancestor of another target, or none if pruning is invalid."""
        if not self.is_bayesian:
            return np.empty(0, np.int64)
        is_parent_slot = self._mark_ancestors(self.is_target[None])[0, self._children]
        is_parent_slot = is_parent_slot.repeat(self.model.arities)
        is_parent_slot[self.model.scope_offsets[:-1]] = False
        is_sink = self.is_target.copy()
        is_sink[self.model.scope_variables[is_parent_slot]] = False
        return np.flatnonzero(is_sink)

    def split_targets(self, part_count: int) -> Mask:
        """Return the disjoint targets of each of `part_count` parts, as a (part_count, n) mask."""
        if part_count == 1:
            return self.is_target[None]
        parts = np.zeros((part_count, self.model.n_variables), np.bool_)
        parts[np.arange(len(self.sinks)) * part_count // len(self.sinks), self.sinks] = True
        parts = self._mark_ancestors(parts)
        return self.is_target & (parts.argmax(axis=0) == np.arange(part_count)[:, None])

    def select_groups(self, patterns: Patterns, parts: Mask) -> tuple[Selection, RowRanges]:
        """Return a group for each pattern and each of the `parts` that its evidence leaves needed.

        The first part of a pattern provides all the targets that are ancestors of its evidence.
        """
        model, pattern_count = self.model, len(patterns.is_observed)
        if self.is_bayesian:
            has_unary = np.logical_or.reduceat(model.log_unary != 0, model.state_offsets[:-1])
            is_core = self._mark_ancestors(patterns.is_observed | has_unary)
            outputs = parts & ~is_core[:, None]
            outputs[:, 0] |= self.is_target & is_core
            is_needed = outputs.any(axis=2)
            is_needed[:, 0] = True
            pattern_indices, part_indices = np.nonzero(is_needed)
            is_target = outputs[is_needed]
            is_relevant = self._mark_ancestors(is_target | is_core[pattern_indices])
            is_free = is_relevant & ~patterns.is_always_observed[pattern_indices]
            factor_masks = is_relevant[:, self._children], is_target[:, self._children]
            unary_masks = is_free | has_unary, is_target & is_free
        else:
            pattern_indices, part_indices = np.arange(pattern_count), np.zeros(pattern_count, int)
            is_free = ~patterns.is_always_observed
            factor_masks = (np.ones((pattern_count, model.n_factors), np.bool_),) * 2
            unary_masks = np.ones_like(is_free), self.is_target & is_free
        unit_mask = np.ones((len(is_free), 1), np.bool_)
        selection = Selection(
            is_free,
            patterns.is_observed[pattern_indices],
            np.ascontiguousarray(np.hstack([factor_masks[0], unary_masks[0], unit_mask])),
            np.ascontiguousarray(np.hstack([factor_masks[1], unary_masks[1], ~unit_mask])),
        )
        starts, stops = patterns.offsets[pattern_indices], patterns.offsets[pattern_indices + 1]
        return selection, RowRanges(patterns.rows, starts, stops, part_indices == 0)

    @cached_property
    def _children(self) -> Ints:
        return self.model.scope_variables[self.model.scope_offsets[:-1]]

    @cached_property
    def _cpd_indices(self) -> Ints:
        return np.argsort(self._children)

    def _mark_ancestors(self, masks: Mask) -> Mask:
        """Return a copy of `masks` in which each row includes the ancestors of its variables."""
        masks, stack = np.array(masks, order="C"), np.empty(masks.shape[1], np.int64)
        structure = self.structure
        _add_ancestors(structure.offsets, structure.variables, self._cpd_indices, masks, stack)
        return masks


@nonallocating_kernel
def _add_ancestors(
    offsets: Ints, variables: Ints, cpd_indices: Ints, masks: Mask, stack: Ints
) -> None:
    for row in range(len(masks)):
        depth = 0
        for variable in range(len(stack)):
            if masks[row, variable]:
                stack[depth], depth = variable, depth + 1
        while depth > 0:
            depth -= 1
            cpd = cpd_indices[stack[depth]]
            for slot in range(offsets[cpd] + 1, offsets[cpd + 1]):
                if not masks[row, variables[slot]]:
                    masks[row, variables[slot]] = True
                    stack[depth], depth = variables[slot], depth + 1
