"""A batch of linear-chain models on numpy arrays, with gradients."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.factors.errors import InvalidModelError
from semx.factors.validation import check_log_potentials, to_float_array, to_index_array
from semx.inference.differentiable.chain_kernels import PackedChains
from semx.inference.differentiable.chain_passes import ChainPasses, find_best_paths
from semx.inference.differentiable.outputs import (
    Gradients,
    Output,
    check_feasible,
    validate_labels,
)
from semx.inference.runtime.simd import WIDTH


class ChainBatch:
    """The numerical core of `ChainDistribution`, which documents the parameters and the methods.

    Gradients are for `emissions`, `transitions`, `start_transitions` and `end_transitions`.
    """

    def __init__(
        self,
        emissions: np.ndarray,
        transitions: ArrayLike,
        start_transitions: ArrayLike | None = None,
        end_transitions: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        *,
        thread_count: int = 1,
    ) -> None:
        if emissions.ndim != 3 or not emissions.shape[2]:
            raise InvalidModelError(
                f"emissions must have shape (batch, length, tags), got {emissions.shape}"
            )
        self._shape, self._thread_count = emissions.shape, thread_count
        self._tag_count = tag_count = emissions.shape[2]
        is_single = emissions.dtype == getattr(transitions, "dtype", None) == np.float32
        self._dtype = np.float32 if is_single else np.float64
        self._mask = _validate_mask(mask, lengths, emissions.shape[:2])
        # Below, `take` replaces indexing by arrays, which is several times slower on short rows.
        self._cells = self._mask.ravel().nonzero()[0]
        self._sequences = self._cells // max(1, emissions.shape[1])
        offsets = compute_offsets(np.bincount(self._sequences, minlength=len(emissions)))
        is_nonempty = offsets[1:] > offsets[:-1]
        self._boundary_rows = offsets[:-1][is_nonempty], offsets[1:][is_nonempty] - 1

        tables = to_float_array(transitions, "transitions")
        table_indices = _index_tables(tables.shape, emissions.shape, self._cells)
        width = -(-tag_count // WIDTH) * WIDTH
        values = emissions.reshape(-1, tag_count).take(self._cells, axis=0)
        check_log_potentials(values, "emissions")
        self._emissions = np.full((len(values), width), -np.inf)
        self._emissions[:, :tag_count] = values
        boundaries = {"start_transitions": start_transitions, "end_transitions": end_transitions}
        self._has_boundary = [vector is not None for vector in boundaries.values()]
        for (name, vector), rows in zip(boundaries.items(), self._boundary_rows, strict=True):
            if vector is not None:
                padded = _pad_boundary(vector, name, tag_count, width)
                self._emissions[rows] = self._emissions.take(rows, axis=0) + padded

        self._transition_shape = tables.shape
        log_tables, column_maxima = _normalize_columns(tables, width)
        self._chains = PackedChains(
            width, offsets, table_indices, self._emissions.ravel(), log_tables, column_maxima
        )

    def compute_log_z(self) -> Output:
        """Return each sequence's log partition function."""
        passes = self._passes
        return Output(
            passes.log_z.copy(),
            lambda gradient: self._unpack_gradients(*passes.compute_weighted_marginals(gradient)),
        )

    def compute_marginals(self) -> Output:
        """Return each position's distribution, or zeros where it is masked."""
        marginals, _ = self._passes.compute_weighted_marginals(np.ones(self._shape[0]))

        def compute_gradients(gradient: Floats) -> Gradients:
            packed = np.zeros_like(marginals)
            packed[:, : self._tag_count] = gradient[self._mask]
            return self._unpack_gradients(*self._passes.differentiate_marginals(marginals, packed))

        return Output(self._unpack_rows(marginals), compute_gradients)

    def compute_nll(self, labels: ArrayLike) -> Output:
        """Return each sequence's negative log-likelihood of `labels`."""
        all_states = validate_labels(labels, self._mask.shape, self._tag_count, self._mask)
        states = all_states.ravel()[self._cells]
        passes = self._passes
        if states.min(initial=0) < 0:
            return self._compute_partial_nll(states)
        chains = self._chains
        has_transition = np.ones(len(states), bool)
        has_transition[self._boundary_rows[0]] = False
        successor_rows = has_transition.nonzero()[0]
        table_rows = chains.table_indices[successor_rows] * chains.width
        columns = states[successor_rows]
        entries = (table_rows + states[successor_rows - 1]) * chains.width + columns
        emission_entries = np.arange(0, len(chains.emissions), chains.width) + states
        terms = chains.emissions[emission_entries]
        terms[successor_rows] += (
            chains.log_tables[entries] + chains.column_maxima[table_rows + columns]
        )
        log_values = np.bincount(self._sequences, terms, self._shape[0])
        check_feasible(log_values, "the labeling")

        def compute_gradients(gradient: Floats) -> Gradients:
            marginals, counts = passes.compute_weighted_marginals(gradient)
            row_weights = gradient[self._sequences]
            marginals.ravel()[emission_entries] -= row_weights
            np.subtract.at(counts, entries, row_weights[successor_rows])
            return self._unpack_gradients(marginals, counts)

        return Output(passes.log_z - log_values, compute_gradients)

    def decode(self) -> Ints:
        """Return a most probable tag for each position, or -1 where it is masked."""
        states, best_values = find_best_paths(self._chains, self._thread_count)
        check_feasible(best_values)
        labels = np.full(self._mask.shape, -1)
        labels[self._mask] = states
        return labels

    @cached_property
    def _passes(self) -> ChainPasses:
        passes = ChainPasses(self._chains, self._thread_count)
        check_feasible(passes.log_z)
        return passes

    def _compute_partial_nll(self, states: Ints) -> Output:
        """Sum out the rows whose state is -1, by a second pass in which the others are clamped."""
        keep_mask = (states[:, None] < 0) | (states[:, None] == np.arange(self._chains.width))
        emissions = np.where(keep_mask, self._emissions, -np.inf).ravel()
        clamped = ChainPasses(self._chains._replace(emissions=emissions), self._thread_count)
        check_feasible(clamped.log_z, "the labeling")

        def compute_gradients(gradient: Floats) -> Gradients:
            marginals, counts = self._passes.compute_weighted_marginals(gradient)
            clamped_marginals, clamped_counts = clamped.compute_weighted_marginals(gradient)
            return self._unpack_gradients(marginals - clamped_marginals, counts - clamped_counts)

        return Output(self._passes.log_z - clamped.log_z, compute_gradients)

    def _unpack_rows(self, values: Floats) -> Floats:
        unpacked: np.ndarray = values[:, : self._tag_count].astype(self._dtype)
        if len(unpacked) < self._mask.size:
            rows, unpacked = unpacked, np.zeros((self._mask.size, self._tag_count), self._dtype)
            unpacked[self._cells] = rows
        return unpacked.reshape(self._shape)

    def _unpack_gradients(self, row_values: Floats, counts: Floats) -> Gradients:
        tag_count, width = self._tag_count, self._chains.width
        tables = counts.reshape(-1, width, width)[:, :tag_count, :tag_count]
        boundaries = [
            np.einsum("ij->j", row_values.take(rows, axis=0))[:tag_count] if is_present else None
            for rows, is_present in zip(self._boundary_rows, self._has_boundary, strict=True)
        ]
        return self._unpack_rows(row_values), tables.reshape(self._transition_shape), *boundaries


def _validate_mask(
    mask: ArrayLike | None, lengths: ArrayLike | None, shape: tuple[int, ...]
) -> np.ndarray:
    if mask is not None and lengths is not None:
        raise InvalidModelError("pass mask or lengths, not both")
    if lengths is not None:
        counts = to_index_array(lengths, "lengths")
        if counts.shape != shape[:1]:
            raise InvalidModelError(f"lengths must have shape {shape[:1]}, got {counts.shape}")
        for count in counts[(counts < 0) | (counts > shape[1])][:1]:
            raise InvalidModelError(f"lengths must be between 0 and {shape[1]}, got {count}")
        return np.arange(shape[1]) < counts[:, None]
    if mask is None:
        return np.ones(shape, bool)
    values = mask if isinstance(mask, np.ndarray) else to_float_array(mask, "mask")
    if values.shape != shape:
        raise InvalidModelError(f"mask must have shape {shape}, got {values.shape}")
    if values.dtype != bool:
        for value in values[(values != 0) & (values != 1)][:1]:
            raise InvalidModelError(f"mask must contain 1 to keep and 0 to skip, got {value}")
    return values.astype(bool)


def _pad_boundary(values: ArrayLike, name: str, tag_count: int, width: int) -> Floats:
    array = to_float_array(values, name)
    if array.shape != (tag_count,):
        raise InvalidModelError(f"{name} must have shape ({tag_count},), got {array.shape}")
    check_log_potentials(array, name)
    return np.concatenate([array, np.zeros(width - tag_count)])


def _index_tables(shape: tuple[int, ...], emission_shape: tuple[int, ...], cells: Ints) -> Ints:
    """Return the table that leads into each of the flat `cells`, for transitions of `shape`."""
    batch_size, length, tag_count = emission_shape
    step_count = max(length - 1, 0)
    sample_axis, step_axis = (*shape[:-2], 1, 1)[:2]
    is_valid = (
        len(shape) <= 4
        and shape[-2:] == (tag_count, tag_count)
        and sample_axis in (1, batch_size)
        and step_axis in (1, step_count)
    )
    if not is_valid:
        table = f"{tag_count}, {tag_count}"
        raise InvalidModelError(
            f"transitions must have shape ({table}), ({batch_size}, {table}) or "
            f"({batch_size}, {step_count}, {table}) for emissions of shape {emission_shape}, "
            f"got {shape}"
        )
    if sample_axis == step_axis == 1:
        return np.zeros(len(cells), np.int64)
    sequences, positions = np.divmod(cells, max(1, length))
    steps = np.maximum(positions - 1, 0) * (step_axis > 1)
    return sequences * (step_axis * (sample_axis > 1)) + steps


def _normalize_columns(tables: Floats, width: int) -> tuple[Floats, Floats]:
    """Return the ``log_tables`` and ``column_maxima`` of `PackedChains`."""
    check_log_potentials(tables, "transitions")
    tag_count = tables.shape[-1]
    tables = tables.reshape(-1, tag_count, tag_count)
    padded = np.full((len(tables), width, width), -np.inf)
    padded[:, :tag_count, :tag_count] = tables
    maxima = padded.max(axis=1)
    padded -= np.where(maxima > -np.inf, maxima, 0)[:, None]
    return padded.ravel(), maxima.ravel()
