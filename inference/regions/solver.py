"""The iteration of generalized BP, which becomes a convergent double loop if it stalls."""

import math

import numpy as np
from scipy.special import entr

from semx.factors.arrays import Floats, compute_sizes
from semx.factors.errors import ImpossibleEvidenceError
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.regions.tables import RegionTables
from semx.inference.regions.updates import RegionState, run_sweep

# Each stage's convexity, and its sweeps for each update of the anchors. Early ones are faster.
STAGES = [(0.0, 1), (0.5, 1), (1.0, 1), (1.0, 2), (1.0, 4), (1.0, 8), (1.0, 32)]
# A stage ends once the residual has had no new minimum for this many updates of the anchors.
STALL_ITERATIONS = 25
# The table entries that one kernel call visits, which takes about 20 ms.
ENTRIES_PER_CALL = 4_000_000


class RegionSolver:
    """The beliefs of all regions, which start from their own potentials."""

    def __init__(self, tables: RegionTables) -> None:
        self._tables, layout = tables, tables.layout
        self._log_potentials, self._log_constant = tables.compute_log_potentials()
        self._sizes = sizes = compute_sizes(layout.entry_offsets)
        self._inner_start = layout.entry_offsets[tables.outer_count]
        self._state = self._make_initial_state()
        cumulative_work = np.append(0, sizes[layout.link_parents].cumsum())[layout.link_offsets]
        splits = np.searchsorted(
            cumulative_work, np.arange(ENTRIES_PER_CALL, cumulative_work[-1], ENTRIES_PER_CALL)
        )
        self._boundaries = [tables.outer_count, *splits.tolist(), len(sizes)]

    def _make_initial_state(self) -> RegionState:
        tables, layout, sizes = self._tables, self._tables.layout, self._sizes
        remainders = self._normalize(self._log_potentials)
        log_beliefs = remainders.copy()
        outer_sizes = sizes[: tables.outer_count]
        outer_numbers = layout.counting_numbers[: tables.outer_count]
        log_beliefs[: self._inner_start] /= outer_numbers.repeat(outer_sizes)
        log_beliefs = self._normalize(log_beliefs)
        return RegionState(
            log_beliefs,
            np.exp(log_beliefs),
            remainders,
            anchors=-np.log(sizes).repeat(sizes),
            drifts=np.zeros(tables.outer_count),
            log_marginals=np.zeros((compute_sizes(layout.link_offsets) * sizes).max(initial=0)),
            scratch=np.zeros(sizes[tables.outer_count :].max(initial=0)),
        )

    def _normalize(self, log_values: Floats) -> Floats:
        starts = self._tables.layout.entry_offsets[:-1]
        maxima = np.maximum.reduceat(log_values, starts)
        if maxima.min(initial=0) == -math.inf:
            raise _make_impossible_error()
        shifted = log_values - maxima.repeat(self._sizes)
        return shifted - np.log(np.add.reduceat(np.exp(shifted), starts)).repeat(self._sizes)

    def run(self, monitor: ConvergenceMonitor, is_tracing: bool) -> float:
        """Iterate within the limits of `monitor`, and return the last residual."""
        inner_entries = slice(self._inner_start, None)
        stage, min_residual, stall_count = 0, math.inf, 0
        while True:
            convexity, sweep_count = STAGES[stage]
            for _ in range(sweep_count):
                residual = self._run_sweep(monitor, convexity)
                monitor.add_iterations(1)
                if is_tracing:
                    monitor.record_iteration(residual, self.compute_log_z(self.compute_beliefs()))
                if monitor.should_stop(residual):
                    return residual
            self._state.anchors[inner_entries] = self._state.log_beliefs[inner_entries]
            stall_count = 0 if residual < min_residual else stall_count + 1
            min_residual = min(min_residual, residual)
            if stall_count == STALL_ITERATIONS and stage + 1 < len(STAGES):
                if convexity < 1:  # The beliefs may have diverged.
                    self._state = self._make_initial_state()
                stage, min_residual, stall_count = stage + 1, math.inf, 0

    def _run_sweep(self, monitor: ConvergenceMonitor, convexity: float) -> float:
        residual = 0.0
        for first, end in zip(self._boundaries, self._boundaries[1:], strict=False):
            if first > self._boundaries[0] and monitor.deadline.expired():
                return 1.0
            residual = max(
                residual, run_sweep(self._tables.layout, self._state, first, end, convexity)
            )
            if residual == math.inf:
                raise _make_impossible_error()
        return residual

    def compute_beliefs(self) -> Floats:
        """Return the normalized probabilities of all regions' entries."""
        return np.exp(self._normalize(self._state.log_beliefs))

    def compute_log_z(self, beliefs: Floats) -> float:
        """Return the expected log-potential plus the weighted sum of the regions' entropies."""
        is_possible = beliefs > 0
        energy = (beliefs[is_possible] * self._log_potentials[is_possible]).sum()
        entropies = np.add.reduceat(entr(beliefs), self._tables.layout.entry_offsets[:-1])
        entropy = (entropies * self._tables.layout.counting_numbers).sum()
        return float(self._log_constant + energy + entropy)


def _make_impossible_error() -> ImpossibleEvidenceError:
    return ImpossibleEvidenceError("the model and its evidence leave a region no possible state")
