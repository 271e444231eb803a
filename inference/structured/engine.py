"""Owns the messages of one run of sum-product or max-product on a structured model."""

import math
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.errors import ImpossibleEvidenceError, IntractableError
from semx.factors.factor_set import FactorSet
from semx.factors.model import FactorModel
from semx.inference.message_passing.engine import MAX_MESSAGE_FLOOR, MESSAGE_FLOOR_FACTOR
from semx.inference.message_passing.initial_messages import MIN_PROBABILITY
from semx.inference.message_passing.kernels.diagnostics import Residuals
from semx.inference.message_passing.state import MessageState
from semx.inference.options import Options
from semx.inference.runtime.simd import WIDTH
from semx.inference.structured.dense_part import DensePart, split_dense_factors
from semx.inference.structured.kernels import buffers as kernels
from semx.inference.structured.kernels.blocks import add_block_messages
from semx.inference.structured.kernels.buffers import MAX_FINITE, MEASURE, Buffers
from semx.inference.structured.layout import CONSTANT_LOG_UNARY, Layout, build_layout
from semx.inference.warm_start import get_flat_marginals, map_states


def get_factors(model: FactorModel) -> FactorSet:
    """Return the factors of a `model` that has structured ones."""
    assert model.structured is not None
    return model.structured


def get_layout(model: FactorModel, maximize: bool) -> Layout:
    """Return the layout of `model`, which is cached with its factors."""
    return get_factors(model).get_cached(build_layout, maximize)


@dataclass(frozen=True, eq=False)
class StructuredState:
    """The messages at the end of a run, for factor beliefs and warm starts."""

    model: FactorModel
    maximize: bool
    messages: Floats
    log_beliefs: Floats
    dense_state: MessageState | None
    dense_messages: Floats | None

    def is_reusable(self, model: FactorModel, maximize: bool) -> bool:
        """Return whether each message entry keeps its meaning in a run on `model`."""
        if maximize != self.maximize or map_states(self.model.names, model.names) is not None:
            return False
        previous, layout = get_layout(self.model, maximize), get_layout(model, maximize)
        return previous is layout or (
            np.array_equal(previous.edge_states, layout.edge_states)
            and np.array_equal(previous.entry_states, layout.entry_states)
        )


class StructuredEngine:
    """Updates the structured factors in the order of their `Layout`, and then the dense ones.

    Attributes
    ----------
    marginals : (states,) float64
        As of the last call of `compute_residuals`. In max-product, log beliefs with maximum 0.
    max_change : float
        The largest relative change of a message, as of the same call.
    iteration_seconds : float
        Infinite, so that a monitor checks its deadline after each iteration.
    """

    iteration_seconds = math.inf

    def __init__(self, model: FactorModel, options: Options, maximize: bool) -> None:
        self.model, self.options = model, options
        self.layout = layout = get_layout(model, maximize)
        self.is_forest = layout.is_forest
        dense = get_factors(model).get_cached(split_dense_factors)
        self._state_count = state_count = len(model.log_unary)
        log_unary = np.empty(state_count + len(CONSTANT_LOG_UNARY))
        log_unary[state_count:] = CONSTANT_LOG_UNARY
        total_unary = model.log_unary + (0.0 if dense.log_unary is None else dense.log_unary)
        log_offset, magnitude = self.subtract_maxima(total_unary, log_unary)
        self._log_constant = dense.log_constant + log_offset
        magnitude = max(magnitude, layout.max_magnitude, dense.max_magnitude)
        max_message = MESSAGE_FLOOR_FACTOR * (model.n_variables + model.n_factors) * magnitude
        log_beliefs = log_unary.copy()
        self.buffers = Buffers(
            *(log_unary, log_beliefs, log_beliefs, np.zeros(layout.message_count)),
            *(np.empty(layout.scratch_size), np.zeros(kernels.STATISTIC_COUNT), maximize),
            min(MAX_FINITE, max(-MAX_MESSAGE_FLOOR, max_message)),
        )
        state = self._load_warm_start()
        self.dense_part = None
        if dense.coupling_factors is not None:
            self.dense_part = DensePart(
                FactorModel._from_factor_set(
                    model.names, np.zeros(state_count), dense.coupling_factors
                ),
                *(options, maximize, magnitude),
                *((state.dense_state, state.dense_messages) if state else (None, None)),
            )
        if state is not None:
            self.update_beliefs()

    def _load_warm_start(self) -> StructuredState | None:
        """Reuse the messages of the warm start, or else use its marginals as the first cavities."""
        self._initial_beliefs = None
        if (warm_start := self.options.warm_start) is None:
            return None
        state, buffers = warm_start.state, self.buffers
        if isinstance(state, StructuredState) and state.is_reusable(self.model, buffers.maximize):
            state.messages.clip(-buffers.max_message, buffers.max_message, out=buffers.messages)
            return state
        self._initial_beliefs = beliefs = buffers.log_unary.copy()
        marginals = np.maximum(get_flat_marginals(self.model, warm_start), MIN_PROBABILITY)
        np.log(marginals, out=beliefs[: len(marginals)], where=beliefs[: len(marginals)] > -np.inf)
        return None

    def subtract_maxima(self, values: Floats, out: Floats) -> tuple[float, float]:
        """Call the kernel of this name, and raise if a variable has no possible state."""
        total, magnitude, variable = kernels.subtract_maxima(self.model.state_offsets, values, out)
        if variable >= 0:
            raise ImpossibleEvidenceError(
                "every assignment has probability zero: "
                f"variable {self.model.names.variables[variable]!r} has no possible state"
            )
        return total, magnitude

    def _run_pass(self, buffers: Buffers, damping: float, is_reversed: bool = False) -> None:
        if is_reversed:
            for kernel, arguments, begin, end in reversed(self.layout.segments):
                kernel(buffers, *arguments, damping, end - 1, begin - 1, -1)
        else:
            for kernel, arguments, begin, end in self.layout.segments:
                kernel(buffers, *arguments, damping, begin, end, 1)

    def run_iterations(self, iteration_count: int, damping: float) -> None:
        """Update every message `iteration_count` times, by ``options.schedule``."""
        for _ in range(iteration_count):
            buffers = self.buffers
            if self._initial_beliefs is not None:
                buffers = buffers._replace(source_beliefs=self._initial_beliefs)
            elif self.options.schedule == "parallel":
                buffers = buffers._replace(source_beliefs=buffers.log_beliefs.copy())
            self._run_pass(buffers, damping)
            if self.is_forest and buffers is self.buffers:
                self._run_pass(buffers, damping, is_reversed=True)
            if self.dense_part is not None:
                buffers = self.buffers if self._initial_beliefs is None else buffers
                self._update_dense_part(self.dense_part, buffers, damping)
            self._initial_beliefs = None

    def _update_dense_part(self, dense_part: DensePart, buffers: Buffers, damping: float) -> None:
        states, previous_messages = slice(self._state_count), dense_part.log_messages
        cavities = buffers.source_beliefs[states] - previous_messages
        self.subtract_maxima(cavities, cavities)
        dense_part.run_iteration(cavities, damping)
        impossible_mask = dense_part.log_beliefs == -np.inf
        buffers.log_beliefs[states] += dense_part.log_messages - previous_messages
        buffers.log_unary[states][impossible_mask] = -np.inf
        buffers.log_beliefs[states][impossible_mask] = -np.inf

    def update_beliefs(self) -> None:
        """Recompute the beliefs from normalized messages, without accumulated rounding errors."""
        layout, log_beliefs, messages = self.layout, self.buffers.log_beliefs, self.buffers.messages
        log_beliefs[:] = self.buffers.log_unary
        if edge_count := len(layout.edge_states):
            add_block_messages(log_beliefs, layout.edge_states, messages)
        if len(layout.entry_states):
            log_beliefs += np.bincount(layout.entry_states, messages[edge_count:], len(log_beliefs))
        if self.dense_part is not None:
            log_beliefs[: self._state_count] += self.dense_part.log_messages

    def measure_factors(self, log_beliefs: Floats) -> tuple[Floats, float]:
        """Return the statistics under `log_beliefs`, and the log constant plus the beliefs' maxima.

        This also sets `marginals` to the log beliefs minus those maxima.
        """
        buffers = self.buffers._replace(
            source_beliefs=log_beliefs, statistics=np.zeros(kernels.STATISTIC_COUNT)
        )
        self._run_pass(buffers, MEASURE)
        self.marginals = np.zeros(self._state_count + WIDTH)
        total_maximum, _ = self.subtract_maxima(buffers.log_beliefs, self.marginals)
        return buffers.statistics, self._log_constant + total_maximum

    def compute_residuals(self) -> Residuals:
        """Measure convergence, and in sum-product update `marginals` and estimate log Z."""
        self.update_beliefs()
        statistics, log_z = self.measure_factors(self.buffers.log_beliefs)
        marginal_error, log_error, self.max_change, factor_terms, _ = statistics.tolist()
        offsets, dense_part = self.model.state_offsets, self.dense_part
        if not self.buffers.maximize:
            log_z += factor_terms + kernels.normalize_marginals(offsets, self.marginals)
        if dense_part is not None and self.buffers.maximize:
            dense_change = dense_part.compute_change()
            marginal_error = max(marginal_error, dense_change)
            self.max_change = max(self.max_change, dense_change)
        elif dense_part is not None:
            # The dense estimate includes the variables' normalizers, which `log_z` has already.
            residuals, scratch = (
                dense_part.engine.compute_residuals(),
                np.zeros_like(self.marginals),
            )
            total_maximum, _ = self.subtract_maxima(dense_part.log_beliefs, scratch)
            log_normalizer = total_maximum + kernels.normalize_marginals(offsets, scratch)
            log_z += residuals.log_z_estimate - log_normalizer
            marginal_error = max(marginal_error, residuals.marginal_error)
            log_error = max(log_error, residuals.log_error)
        if self.is_forest:  # No message diverges, so each must stop changing.
            marginal_error = max(marginal_error, self.max_change)
        self.marginals = self.marginals[: self._state_count]
        return Residuals(marginal_error, log_error, log_z, math.inf)

    def check_range(self, objective: float) -> None:
        """Raise `IntractableError` if `objective` depends on a clipped log-potential."""
        if -math.inf < objective - self._log_constant < -MAX_FINITE / 2:
            raise IntractableError(
                f"the result depends on log-potentials below {-MAX_FINITE:g}; use -inf for a zero"
            )

    def get_state(self) -> StructuredState:
        """Return the messages, without copying them."""
        buffers, dense_part = self.buffers, self.dense_part
        return StructuredState(
            self.model,
            buffers.maximize,
            buffers.messages,
            buffers.log_beliefs[: self._state_count],
            None if dense_part is None else dense_part.engine.get_state(),
            None if dense_part is None else dense_part.log_messages,
        )
