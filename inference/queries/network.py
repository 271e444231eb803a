"""A network as flat arrays of potentials, and the submodels that its factors form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges, set_read_only
from semx.factors.model import FactorModel
from semx.factors.names import Names
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel

# Pairs of a variable's index and a likelihood for each of its states.
type Likelihoods = Sequence[tuple[int, Floats]]


class Network(NamedTuple):
    """Factors with consecutive tables. The read-only ``values`` are potentials, not logarithms.

    The first ``cpd_count`` factors are the CPDs of their first variables. ``cpd_indices`` has each
    variable's CPD, or -1.
    """

    cardinalities: Ints
    scope_offsets: Ints
    scope_variables: Ints
    table_offsets: Ints
    values: Floats
    cpd_indices: Ints
    cpd_count: int

    @classmethod
    def from_arrays(
        cls,
        cardinalities: Ints,
        scope_offsets: Ints,
        scope_variables: Ints,
        table_offsets: Ints,
        values: Floats,
        is_bayesian: bool,
    ) -> Network:
        """Wrap the arrays. If `is_bayesian`, each variable must be the first of one scope."""
        cpd_count = len(scope_offsets) - 1 if is_bayesian else 0
        cpd_indices = np.full(len(cardinalities), -1)
        cpd_indices[scope_variables[scope_offsets[:cpd_count]]] = np.arange(cpd_count)
        # numba compiles a kernel again for each combination of writable and read-only arguments.
        structure = cardinalities.copy(), scope_offsets, scope_variables, table_offsets
        return cls(*structure, set_read_only(values), cpd_indices, cpd_count)

    @property
    def factor_count(self) -> int:
        """The number of factors."""
        return len(self.scope_offsets) - 1

    def append_likelihoods(self, likelihoods: Likelihoods) -> Network:
        """Return the network with a unary factor for each of `likelihoods`, after the others."""
        variables, tables = zip(*likelihoods, strict=True)
        scope_ends = self.scope_offsets[-1] + np.arange(1, len(tables) + 1)
        table_ends = self.table_offsets[-1] + np.cumsum([len(table) for table in tables])
        return self._replace(
            scope_offsets=np.concatenate([self.scope_offsets, scope_ends]),
            scope_variables=np.concatenate([self.scope_variables, variables]),
            table_offsets=np.concatenate([self.table_offsets, table_ends]),
            values=set_read_only(np.concatenate([self.values, *tables])),
        )

    def get_scope_variables(self, factors: Ints) -> Ints:
        """Return the concatenated scopes of `factors`."""
        starts = self.scope_offsets[factors]
        return self.scope_variables[expand_ranges(starts, self.scope_offsets[factors + 1] - starts)]

    def extract_model(self, factors: Ints, names: Names) -> tuple[FactorModel, Ints]:
        """Return the model of `factors`, and the index in the network of each of its variables."""
        arities = self.scope_offsets[factors + 1] - self.scope_offsets[factors]
        sizes = self.table_offsets[factors + 1] - self.table_offsets[factors]
        variables, scope_variables = np.unique(
            self.get_scope_variables(factors), return_inverse=True
        )
        model = FactorModel.from_flat(
            self.cardinalities[variables],
            compute_offsets(arities),
            scope_variables,
            self.values[expand_ranges(self.table_offsets[factors], sizes)],
            variable_names=[names.variables[variable] for variable in variables.tolist()],
            state_names=[names.get_state_names(variable) for variable in variables.tolist()],
        )
        return model, variables


@nonallocating_kernel
def is_valid_network(network: Network, sum_tolerance: float) -> bool:
    """Test the entries, the scopes for repeated variables, and the CPDs' columns for unit sums."""
    cardinalities, scope_offsets, scope_variables, table_offsets, values, _, cpd_count = network
    is_valid = True
    for entry in range(len(values)):
        is_valid &= (values[entry] >= 0) & (values[entry] < np.inf)
    for factor in range(len(scope_offsets) - 1):
        for slot in range(scope_offsets[factor], scope_offsets[factor + 1]):
            for other_slot in range(scope_offsets[factor], slot):
                is_valid &= scope_variables[slot] != scope_variables[other_slot]
    for factor in range(cpd_count):
        state_count = cardinalities[scope_variables[scope_offsets[factor]]]
        start = table_offsets[factor]
        column_count = (table_offsets[factor + 1] - start) // state_count
        for column in range(start, start + column_count):
            total = 0.0
            for state in range(state_count):
                total += values[np.uint64(column + state * column_count)]
            is_valid &= abs(total - 1) <= sum_tolerance
    return is_valid


@inline_jitable
def locate_slice(network: Network, states: Ints, factor: int, axes: Ints, strides: Ints) -> int:
    """Return the offset in ``values`` of the first entry of `factor` that agrees with `states`.

    A variable's stride goes to ``strides[axes[variable]]``. If that axis is negative, the variable
    is instead fixed: at its observed state, or at 0.
    """
    start, stride = network.table_offsets[factor], 1
    for slot in range(network.scope_offsets[factor + 1] - 1, network.scope_offsets[factor] - 1, -1):
        variable = network.scope_variables[slot]
        if axes[variable] >= 0:
            strides[axes[variable]] = stride
        else:
            start += max(states[variable], 0) * stride
        stride *= network.cardinalities[variable]
    return start
