"""The arrays that the passes read and write."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints
from semx.factors.model import FactorModel
from semx.inference.runtime.simd import WIDTH
from semx.inference.tabular.program import MAX_OPERAND_COUNT

States = NDArray[np.int32]

# The product of three entries, and a sum of such products, stay far inside the range of float64.
MAX_VALUE = 1e90
MAX_LOG_RANGE = 2 * math.log(MAX_VALUE)
# The columns of `Bindings.addresses`. TARGET is -1 for a factor whose marginal is not stored.
# LINEAR_SOURCE locates the exponential of the table, or is -1 if each load has to scale it.
SOURCE, SOURCE_ROW_STEP, TARGET, TARGET_ROW_STEP, LINEAR_SOURCE, ADDRESS_COLUMN_COUNT = range(6)
# The columns of `Buffers.marks`: whether the node differs between rows, whether an output depends
# on its probabilities, and the entry that backtracking selected.
IS_ROW_DEPENDENT, IS_NEEDED, SELECTED, MARK_COLUMN_COUNT = range(4)
# A value and a probability for each lane, and an int32 index for each operand.
BYTES_PER_ENTRY = 16 * WIDTH + 4 * MAX_OPERAND_COUNT
# `Buffers.indices` addresses ``values`` with int32.
MAX_ENTRY_COUNT = 2**31 // WIDTH - 1


class Bindings(NamedTuple):
    """The arrays that a run reads and writes.

    For row r, factor f reads its log table from ``sources`` at SOURCE + r * SOURCE_ROW_STEP, and
    adds its marginal to ``targets`` likewise; both are multiplied by ``strengths[f]``. ``states``
    has a row of state indices for each r, with -1 for an unobserved variable.
    """

    addresses: Ints
    strengths: Floats
    sources: Floats
    targets: Floats
    states: States

    @classmethod
    def from_potentials(
        cls,
        model: FactorModel,
        log_tables: Floats,
        log_unary: Floats,
        states: States,
        spare_count: int = 0,
    ) -> Bindings:
        """Bind the potentials, which may have a leading axis for the rows, and no targets.

        ``sources`` ends with `spare_count` zeros, for tables that the caller binds.
        """
        shape = model.n_factors + model.n_variables + 1, ADDRESS_COLUMN_COUNT
        addresses, pieces, offset = np.zeros(shape, np.int64), [], 0
        addresses[:, LINEAR_SOURCE] = addresses[:, TARGET] = -1
        strengths = np.append(model.strengths, np.ones(model.n_variables + 1))
        for factors, starts, log_values in (
            (slice(model.n_factors), model.table_starts, log_tables),
            (slice(model.n_factors, -1), model.state_offsets[:-1], log_unary),
            (slice(-1, None), 0, np.zeros(1)),
        ):
            pieces.append(log_values)
            addresses[factors, SOURCE], offset = offset + starts, offset + log_values.size
            if log_values.ndim > 1:
                addresses[factors, SOURCE_ROW_STEP] = log_values.shape[1]
            elif (strengths[factors] == 1).all() and _is_within_linear_range(log_values):
                pieces.append(np.exp(log_values))
                addresses[factors, LINEAR_SOURCE], offset = (
                    offset + starts,
                    offset + len(log_values),
                )
        sources = np.zeros(offset + spare_count)
        np.concatenate(pieces, axis=None, out=sources[:offset])
        return cls(addresses, strengths, sources, np.empty(0), states)


def _is_within_linear_range(log_values: Floats) -> bool:
    return bool(((np.abs(log_values) < MAX_LOG_RANGE / 2) | (log_values == -np.inf)).all())


class Buffers(NamedTuple):
    """One thread's tables. ``rows`` contains the row of each lane in use.

    ``indices`` has, for each entry of a product, the offsets in ``values`` of its first term, and
    for each entry of a leaf its offset in the factor. ``scales`` has two vectors for each node: the
    log of the divisor of its whole subtree, and its own multiplier. ``lanes`` is scratch space.
    """

    values: Floats
    probabilities: Floats
    indices: States
    scales: Floats
    marks: Ints
    rows: Ints
    lanes: Floats

    @classmethod
    def from_sizes(cls, entry_count: int, node_count: int) -> Buffers:
        """Allocate buffers for any group with at most these counts."""
        return cls(
            _allocate_vectors(entry_count),
            _allocate_vectors(entry_count),
            np.empty(MAX_OPERAND_COUNT * entry_count, np.int32),
            _allocate_vectors(2 * node_count),
            np.empty((node_count, MARK_COLUMN_COUNT), np.int64),
            np.empty(WIDTH, np.int64),
            np.empty(WIDTH),
        )


def fill_observed_marginals(
    marginals: Floats, states: States, offsets: Ints, values: Floats
) -> None:
    """Write each row's item of `values` at its observed states, which the passes may slice out.

    Variable v has the columns ``offsets[v] : offsets[v + 1]`` of `marginals`, which may be none.
    """
    is_target = offsets[1:] > offsets[:-1]
    target_states = states[:, : len(is_target)].compress(is_target, axis=1)
    starts = marginals.shape[1] * np.arange(len(states))[:, None] + offsets[:-1][is_target]
    observed_mask = target_states >= 0
    marginals.put((starts + target_states)[observed_mask], values.repeat(observed_mask.sum(axis=1)))


def _allocate_vectors(vector_count: int) -> Floats:
    """Return an aligned array, in which no vector spans two cache lines."""
    array = np.empty(WIDTH * (vector_count + 1))
    return array[-array.ctypes.data // array.itemsize % WIDTH :]
