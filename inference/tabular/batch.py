"""Exact inference on many rows that share a model's structure."""

import itertools
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes
from semx.factors.errors import InvalidModelError
from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.elimination.memory import reserve_memory
from semx.inference.elimination.problem import get_memory_limit
from semx.inference.options import Options
from semx.inference.runtime.simd import WIDTH
from semx.inference.runtime.threads import Deadline, map_on_threads
from semx.inference.tabular.buffers import (
    BYTES_PER_ENTRY,
    TARGET,
    TARGET_ROW_STEP,
    Bindings,
    Buffers,
    fill_observed_marginals,
)
from semx.inference.tabular.chunks import Chunk
from semx.inference.tabular.groups import Query
from semx.inference.tabular.program import STORED_COUNT, Mask
from semx.inference.tabular.row_kernel import RowData, RowRanges, run_program
from semx.inference.tabular.schedule import select_schedule
from semx.inference.tabular.single_rows import solve_rows_separately

# Less work does not pay for starting a thread.
MIN_SECONDS_PER_THREAD = 2e-3
# Chunks that each thread plans before they are solved. It bounds the memory of the plans.
CHUNKS_PER_THREAD = 4
# The fraction of the memory limit that plans may occupy between runs.
PLAN_CACHE_FRACTION = 0.25


class BatchMarginals(NamedTuple):
    """The result of `BatchSolver.compute_marginals`.

    Attributes
    ----------
    log_z : (rows,) array
        -inf for a row whose evidence is impossible. Its marginals and counts are 0.
    marginals : (rows, states of the targets) array
    table_counts : (entries,) or (rows, entries) array
        The derivative of log Z by ``log_tables``. Empty unless requested.
    """

    log_z: Floats
    marginals: Floats
    table_counts: Floats


class BatchSolver:
    """Plans the junction trees of many rows of evidence once, and solves them with any potentials.

    Parameters
    ----------
    model : FactorModel
    states : (rows, n) integer array
        Each row's observed state indices, with -1 for an unobserved variable.
    options : Options
        ``threads``, ``memory_limit`` and ``seed`` apply; ``time_limit`` is for each row.
    is_target : (n,) bool array, optional
        The variables whose marginals are required. By default all are.
    is_bayesian : bool
        Whether each factor is, in every run, the normalized CPD of its first variable. Each row
        then solves only the ancestors of its evidence and of the targets, and has no MAP.
    run_count : float
        The expected number of runs, which scales the effort spent on planning.
    """

    def __init__(
        self,
        model: FactorModel,
        states: ArrayLike,
        options: Options,
        *,
        is_target: Mask | None = None,
        is_bayesian: bool = False,
        run_count: float = 1,
    ) -> None:
        self._model, self._options, self._run_count = model, options, run_count
        self._states = np.array(states, np.int32, order="C")
        if self._states.ndim != 2 or self._states.shape[1] != model.n_variables:
            raise InvalidModelError(
                f"states must have shape (rows, {model.n_variables}), got {self._states.shape}"
            )
        if (self._states >= model.cardinalities).any():
            raise InvalidModelError("states must be below each variable's number of states")
        self._states[:, model.cardinalities == 1] = 0
        if is_target is None:
            is_target = np.ones(model.n_variables, np.bool_)
        self._query = Query(model, is_target, is_bayesian and model.n_variables > 0)
        self._memory_limit = get_memory_limit(options)
        self._schedule = select_schedule(self._query, self._states, run_count, self._memory_limit)
        self._cached_chunks: dict[int, Chunk] = {}
        self._cached_byte_count = 0

    @property
    def predicted_seconds(self) -> float:
        """The predicted time of one run on one thread."""
        return self._schedule.seconds

    def compute_marginals(
        self,
        log_unary: Floats | None = None,
        log_tables: Floats | None = None,
        weights: Floats | None = None,
        table_counts: Literal["sum", "rows"] | None = None,
        *,
        variable_marginals: bool = True,
    ) -> BatchMarginals:
        """Compute each row's log Z, and its derivatives by the potentials, times `weights`.

        `log_unary` and `log_tables` replace the model's arrays, and may have a leading axis for the
        rows. `table_counts` requests the factors' marginals, summed over the rows or for each row.

        Raises
        ------
        IntractableError
            If the junction tree of a row exceeds the memory limit, or time runs out.
        """
        model, row_count = self._model, len(self._states)
        is_target = self._query.is_target & variable_marginals
        offsets = compute_offsets(model.cardinalities * is_target)
        marginal_size, entry_count = row_count * offsets[-1], len(model.log_tables)
        copy_count = {None: 0, "sum": self._options.threads, "rows": row_count}[table_counts]
        targets = np.zeros(marginal_size + copy_count * entry_count)
        bindings = self._bind_sources(log_unary, log_tables)._replace(targets=targets)
        addresses = bindings.addresses
        addresses[model.n_factors : -1, TARGET] = np.where(is_target, offsets[:-1], -1)
        addresses[model.n_factors : -1, TARGET_ROW_STEP] = offsets[-1]
        if table_counts:
            addresses[: model.n_factors, TARGET] = marginal_size + model.table_starts
            addresses[: model.n_factors, TARGET_ROW_STEP] = entry_count * (table_counts == "rows")
        row_weights = np.ones(row_count) if weights is None else np.array(weights, np.float64)
        data = RowData(row_weights, np.empty(row_count), np.empty((0, 0), np.int32))
        self._run_chunks(bindings, data, entry_count * (table_counts == "sum"))
        marginals = targets[:marginal_size].reshape(row_count, offsets[-1])
        observed_weights = np.where(data.log_values > -np.inf, row_weights, 0)
        fill_observed_marginals(marginals, self._states, offsets, observed_weights)
        counts = targets[marginal_size:].reshape(copy_count, entry_count)
        return BatchMarginals(
            data.log_values, marginals, counts.sum(axis=0) if table_counts == "sum" else counts
        )

    def find_assignments(
        self, log_unary: Floats | None = None, log_tables: Floats | None = None
    ) -> tuple[Ints, Floats]:
        """Return each row's most probable assignment and its log value, which is -inf if none is.

        The parameters and errors are those of `compute_marginals`.
        """
        if self._query.is_bayesian:
            raise InvalidModelError("find_assignments needs a solver with is_bayesian=False")
        bindings, row_count = self._bind_sources(log_unary, log_tables), len(self._states)
        data = RowData(np.ones(row_count), np.empty(row_count), np.maximum(self._states, 0))
        self._run_chunks(bindings, data, 0)
        return data.assignments.astype(np.int64), data.log_values

    def _bind_sources(self, log_unary: Floats | None, log_tables: Floats | None) -> Bindings:
        model = self._model
        tables = self._validate_potentials("log_tables", log_tables, model.log_tables)
        unary = self._validate_potentials("log_unary", log_unary, model.log_unary)
        return Bindings.from_potentials(model, tables, unary, self._states)

    def _validate_potentials(self, name: str, values: Floats | None, default: Floats) -> Floats:
        if values is None:
            return default
        array = np.asarray(values, np.float64)
        if array.shape not in (default.shape, (len(self._states), len(default))):
            raise InvalidModelError(
                f"{name} must have shape {default.shape} or {(len(self._states), len(default))}, "
                f"got {array.shape}"
            )
        if not (max_value := array.max(initial=0)) < np.inf:
            raise InvalidModelError(f"{name} must be finite or -inf, got {max_value}")
        return array

    def _run_chunks(self, bindings: Bindings, data: RowData, target_thread_step: int) -> None:
        """Solve all rows. Each thread's table counts are `target_thread_step` after the last's."""
        options, row_count = self._options, len(self._states)
        time_limit = None if options.time_limit is None else options.time_limit * max(row_count, 1)
        deadline = Budget.from_time_limit(time_limit).deadline
        chunk_indices = range(self._schedule.chunk_count if row_count else 0)
        for indices in itertools.batched(
            chunk_indices, CHUNKS_PER_THREAD * options.threads, strict=False
        ):
            chunks = map_on_threads(
                lambda index: self._get_chunk(index, deadline), indices, options.threads
            )
            self._run_wave(chunks, bindings, data, target_thread_step, deadline)

    def _get_chunk(self, index: int, deadline: Deadline) -> Chunk:
        if index in self._cached_chunks:
            return self._cached_chunks[index]
        chunk = self._schedule.plan_chunk(index)
        chunk = chunk.improve_orders(self._run_count, self._options.seed, deadline)
        is_reused = self._run_count > 1 or self._schedule.chunk_count == 1
        if is_reused and self._cached_byte_count < PLAN_CACHE_FRACTION * self._memory_limit:
            self._cached_chunks[index] = chunk
            self._cached_byte_count += chunk.byte_count
        return chunk

    def _run_wave(
        self,
        chunks: list[Chunk],
        bindings: Bindings,
        data: RowData,
        target_thread_step: int,
        deadline: Deadline,
    ) -> None:
        """Give each thread an equal part of every group of `chunks`."""
        entry_count = max(
            int(chunk.program.counts[~chunk.needs_backend, STORED_COUNT].max(initial=1))
            for chunk in chunks
        )
        node_count = max(int(compute_sizes(chunk.program.node_offsets).max()) for chunk in chunks)
        max_thread_count = min(
            self._options.threads,
            sum(chunk.seconds.sum() for chunk in chunks) / MIN_SECONDS_PER_THREAD,
            self._memory_limit / (BYTES_PER_ENTRY * entry_count),
        )
        thread_count = max(1, int(max_thread_count))

        def run_thread(thread: int) -> None:
            addresses = bindings.addresses.copy()
            addresses[: self._model.n_factors, TARGET] += thread * target_thread_step
            thread_bindings = bindings._replace(addresses=addresses)
            all_ranges = [_split_ranges(chunk, thread, thread_count) for chunk in chunks]
            with reserve_memory(BYTES_PER_ENTRY * entry_count, deadline):
                buffers = Buffers.from_sizes(entry_count, node_count)
                for chunk, ranges in zip(chunks, all_ranges, strict=True):
                    stops = np.where(chunk.needs_backend, ranges.starts, ranges.stops)
                    kernel_ranges = ranges._replace(stops=stops)
                    run_program(
                        chunk.program, kernel_ranges, thread_bindings, buffers, data, deadline
                    )
                del buffers
            for chunk, ranges in zip(chunks, all_ranges, strict=True):
                for group in np.flatnonzero(chunk.needs_backend).tolist():
                    rows = ranges.rows[ranges.starts[group] : ranges.stops[group]]
                    solve_rows_separately(
                        chunk, group, rows, thread_bindings, data, self._options, deadline
                    )

        map_on_threads(run_thread, range(thread_count), thread_count)


def _split_ranges(chunk: Chunk, thread: int, thread_count: int) -> RowRanges:
    """Return the rows of one thread. The parts rotate, so that groups of one block are spread."""
    ranges = chunk.ranges
    block_sizes = np.where(chunk.needs_backend, 1, WIDTH)
    block_counts = -((ranges.starts - ranges.stops) // block_sizes)
    parts = (np.arange(len(block_sizes)) + thread) % thread_count
    starts, stops = (
        np.minimum(
            ranges.starts + block_sizes * (block_counts * part // thread_count), ranges.stops
        )
        for part in (parts, parts + 1)
    )
    return ranges._replace(starts=starts, stops=stops)
