"""A reduced model as a model of its own, which is the input of the estimators of log Z."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.factors.names import Names
from semx.factors.validation import compute_table_sizes
from semx.inference.budget import Budget
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.plan import FACTOR_COPY_COUNT, SECONDS_PER_FACTOR_ENTRY
from semx.inference.elimination.problem import get_memory_limit, predict_reduction_seconds
from semx.inference.elimination.reduction import Reduction
from semx.inference.graph.incidence import compute_slot_strides
from semx.inference.options import Options

# A row for each variable, and a column for each sample.
type Samples = NDArray[np.uint16]

# Samples store their states in 16 bits.
MAX_STATE_COUNT = 2**16
# Sampling may use this many bytes under any memory limit, since Python objects take as much.
MIN_SAMPLING_BYTES = 2**20
# The copy may be predicted to take this fraction of a time limit, since it cannot be interrupted.
COPY_TIME_FRACTION = 0.25
# Table entries that `compute_log_values` and `expand_samples` gather at once: 256 kB.
MAX_GATHERED_ENTRIES = 2**15


@dataclass(frozen=True, eq=False)
class CompactModel:
    """The free variables and supported states of a model, with a table of its own for each factor.

    Every factor of ``model`` has two or more variables and strength 1, and every unary has maximum
    0. Log Z of ``reduction.model`` is ``log_constant`` plus log Z of ``model``.
    """

    reduction: Reduction
    model: FactorModel
    log_constant: float

    @classmethod
    def from_model(cls, model: FactorModel, options: Options, budget: Budget) -> CompactModel:
        """Reduce `model`, and apply `from_reduction`."""
        if not budget.can_start(predict_reduction_seconds(model)):
            raise TimeLimitError
        return cls.from_reduction(Reduction.from_model(model), options, budget)

    @classmethod
    def from_reduction(cls, reduction: Reduction, options: Options, budget: Budget) -> CompactModel:
        """Copy the tables. Raises `IntractableError` or `TimeLimitError` beyond the limits."""
        cardinalities, offsets, variables = reduction.graph
        sizes, arities = compute_table_sizes(*reduction.graph), compute_sizes(offsets)
        byte_count = 8.0 * FACTOR_COPY_COUNT * sizes.sum()
        check_memory(byte_count, get_sampling_memory_limit(options), "the tables")
        if not budget.can_start(SECONDS_PER_FACTOR_ENTRY * sizes.sum() / COPY_TIME_FRACTION):
            raise TimeLimitError
        if (max_state_count := cardinalities.max(initial=0)) > MAX_STATE_COUNT:
            raise IntractableError(
                f"a variable may have at most {MAX_STATE_COUNT} states, got {max_state_count}"
            )
        log_tables = reduction.gather_log_tables(np.arange(len(variables)))[0]
        state_offsets, is_unary = compute_offsets(cardinalities), arities == 1
        log_unary = reduction.model.log_unary[
            reduction.get_state_indices(np.arange(len(cardinalities)))
        ]
        unary_states = expand_ranges(
            state_offsets[variables[offsets[:-1][is_unary]]], sizes[is_unary]
        )
        is_unary_entry = is_unary.repeat(sizes)
        log_unary += np.bincount(unary_states, log_tables[is_unary_entry], len(log_unary))
        maxima = np.maximum.reduceat(log_unary, state_offsets[:-1])
        model = FactorModel(
            cardinalities,
            state_offsets,
            log_unary - maxima.repeat(cardinalities),
            compute_offsets(arities[~is_unary]),
            variables[~is_unary.repeat(arities)],
            compute_offsets(sizes[~is_unary])[:-1],
            log_tables[~is_unary_entry],
            np.ones(np.count_nonzero(~is_unary)),
            Names(cardinalities),
        )
        return cls(reduction, model, reduction.log_constant + float(maxima.sum()))

    def get_state_indices(self) -> Ints:
        """Return the index in the original model of each state."""
        return self.reduction.get_state_indices(np.arange(self.model.n_variables))

    def expand_marginals(self, marginals: Floats) -> Floats:
        """Return the flat marginals of the original model."""
        return self.reduction.expand_marginals(np.arange(self.model.n_variables), marginals)

    def expand_samples(self, samples: Samples) -> np.ndarray:
        """Return the `samples` as states of the original model, with a row for each variable."""
        reduction = self.reduction
        states = reduction.states.astype(np.min_scalar_type(reduction.states.max(initial=0)))
        expanded = states[reduction.state_offsets[:-1], None].repeat(samples.shape[1], axis=1)
        row_count = 1 + MAX_GATHERED_ENTRIES // (1 + samples.shape[1])
        for start in range(0, len(samples), row_count):
            variables = reduction.free_variables[start : start + row_count]
            offsets = reduction.state_offsets[variables, None]
            expanded[variables] = states[offsets + samples[start : start + row_count]]
        return expanded


def compute_log_values(model: FactorModel, samples: Samples) -> Floats:
    """Return the log value of each sample under a compact `model`."""
    strides, log_values = compute_slot_strides(model), np.empty(samples.shape[1])
    batch_size = 1 + MAX_GATHERED_ENTRIES // (1 + len(strides) + model.n_variables)
    for start in range(0, len(log_values), batch_size):
        states = np.ascontiguousarray(samples[:, start : start + batch_size].T)
        terms = states[:, model.scope_variables] * strides
        entries = np.add.reduceat(terms, model.scope_offsets[:-1], axis=1) + model.table_starts
        unary_sums = model.log_unary[states + model.state_offsets[:-1]].sum(axis=1)
        log_values[start : start + batch_size] = model.log_tables[entries].sum(axis=1) + unary_sums
    return log_values


def get_sampling_memory_limit(options: Options) -> float:
    """Return the limit in bytes on a compact model, and on a population of replicas."""
    return max(get_memory_limit(options), MIN_SAMPLING_BYTES)


def check_memory(byte_count: float, memory_limit: float, description: str) -> None:
    """Raise `IntractableError` if `byte_count` exceeds `memory_limit`."""
    if byte_count > memory_limit:
        raise IntractableError(
            f"{description} need {byte_count:.3g} bytes, and memory_limit is {memory_limit:.3g}"
        )
