"""Runs the chain kernels on threads, and combines their passes into derivatives."""

import itertools
from collections.abc import Callable

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_sizes
from semx.inference.differentiable.chain_kernels import (
    ForwardMessages,
    PackedChains,
    run_backward,
    run_expectation,
    run_forward,
    run_viterbi,
)
from semx.inference.runtime.threads import map_on_threads

# Table entries per kernel call: milliseconds, which pay for a thread and keep Ctrl-C responsive.
BLOCK_ENTRY_COUNT = 2**23
# The fixed cost of one row, in table entries.
ROW_OVERHEAD_ENTRIES = 300

_NO_MULTIPLIERS = np.empty(0)

# The (first, stop) ranges of sequences that one thread processes.
type Blocks = list[tuple[int, int]]


class ChainPasses:
    """The forward pass of `chains`, and the passes that depend on it.

    Arrays over rows have the shape ``(rows, width)``, and counts are laid out as ``log_tables``.
    """

    def __init__(self, chains: PackedChains, thread_count: int) -> None:
        self._chains, self._thread_count = chains, thread_count
        self._shape = len(chains.table_indices), chains.width
        self.log_z = np.empty(len(chains.offsets) - 1)
        log_forward, sums = np.empty((2, len(chains.emissions)))
        self._messages = ForwardMessages(np.exp(chains.log_tables), log_forward, sums, self.log_z)

        def run_blocks(blocks: Blocks) -> None:
            for block in blocks:
                run_forward(chains, self._messages, np.empty(chains.width), *block)

        _map_blocks(run_blocks, chains, thread_count)

    def compute_weighted_marginals(
        self, weights: Floats, multipliers: Floats = _NO_MULTIPLIERS
    ) -> tuple[Floats, Floats]:
        """Return the marginals and expected counts, times each sequence's item of `weights`.

        They are the gradient of ``weights @ log_z``. See `run_backward` for `multipliers`.
        """
        values = np.zeros(self._shape)
        return values, self._propagate_backward(values, np.array(weights), multipliers)

    def differentiate_marginals(self, marginals: Floats, gradient: Floats) -> tuple[Floats, Floats]:
        """Return the gradient of ``(gradient * marginals).sum()`` for emissions and tables.

        It is the covariance of each indicator with the sum of `gradient` along the path. That sum
        splits into the part before a row, from `run_expectation`, and the rest, from a backward
        pass (Li and Eisner, EMNLP 2009).
        """
        chains, expectations = self._chains, np.zeros(self._shape)
        gradient = np.where(marginals > 0, gradient, 0)
        # A constant in a row changes nothing. Centered rows give the path's sum a mean of 0.
        gradient -= np.einsum("ij,ij->i", marginals, gradient)[:, None]

        def run_blocks(blocks: Blocks) -> None:
            arrays = gradient.ravel(), expectations.ravel(), np.empty(chains.width)
            for block in blocks:
                run_expectation(chains, self._messages, *arrays, *block)

        _map_blocks(run_blocks, chains, self._thread_count)
        values = marginals * gradient
        counts = self._propagate_backward(values, np.zeros(len(self.log_z)), _NO_MULTIPLIERS)
        prefix_sums = (expectations + gradient).ravel()
        counts += self.compute_weighted_marginals(np.ones(len(self.log_z)), prefix_sums)[1]
        return values + marginals * expectations, counts

    def _propagate_backward(self, values: Floats, weights: Floats, multipliers: Floats) -> Floats:
        chains = self._chains

        def run_blocks(blocks: Blocks) -> Floats:
            counts, ratios = np.zeros(len(chains.log_tables)), np.empty(2 * chains.width)
            arrays = weights, values.ravel(), multipliers, counts, ratios
            for block in blocks:
                run_backward(chains, self._messages, *arrays, *block)
            return counts

        counts, *other_counts = _map_blocks(run_blocks, chains, self._thread_count)
        return sum(other_counts, counts)


def find_best_paths(chains: PackedChains, thread_count: int) -> tuple[Ints, Floats]:
    """Return each row's state on a best path, and each sequence's maximum log value."""
    lengths = compute_sizes(chains.offsets)
    states, best_values = np.empty(len(chains.table_indices), np.int64), np.zeros(len(lengths))

    def run_blocks(blocks: Blocks) -> None:
        scores = np.empty(lengths.max(initial=0) * chains.width)
        for block in blocks:
            run_viterbi(chains, scores, states, best_values, *block)

    _map_blocks(run_blocks, chains, thread_count)
    return states, best_values


def _map_blocks[Result](
    function: Callable[[Blocks], Result], chains: PackedChains, thread_count: int
) -> list[Result]:
    """Split the sequences into blocks, and call `function` once for each thread that is used."""
    row_count, sequence_count = len(chains.table_indices), len(chains.offsets) - 1
    rows_per_block = 1 + BLOCK_ENTRY_COUNT // (chains.width**2 + ROW_OVERHEAD_ENTRIES)
    if row_count <= rows_per_block:
        return [function([(0, sequence_count)])]
    starts = np.unique(np.searchsorted(chains.offsets, np.arange(0, row_count, rows_per_block)))
    blocks = list(itertools.pairwise([*starts.tolist(), sequence_count]))
    thread_count = min(thread_count, len(blocks))
    groups = [blocks[thread::thread_count] for thread in range(thread_count)]
    return map_on_threads(function, groups, thread_count)
