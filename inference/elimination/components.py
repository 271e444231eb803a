"""Connected components, the submodels that they form, and the merging of the submodels' results."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.model import FactorModel
from semx.factors.names import Names
from semx.factors.table_entries import compute_entry_offsets
from semx.factors.validation import compute_table_sizes
from semx.inference.elimination.plan import Hypergraph
from semx.inference.elimination.reduction import Reduction
from semx.inference.graph.union_find import find_root
from semx.inference.results import (
    Beliefs,
    LogZKind,
    MapResult,
    Marginals,
    collect_factor_beliefs,
    shift_trace,
)
from semx.inference.runtime.jit import nonallocating_kernel


def label_components(graph: Hypergraph) -> tuple[int, Ints]:
    """Return the number of connected components, and each variable's component index."""
    labels = np.arange(len(graph.cardinalities))
    return _label_components(graph.offsets.copy(), graph.variables.copy(), labels), labels


@nonallocating_kernel
def _label_components(offsets: Ints, variables: Ints, parents: Ints) -> int:
    """Run union-find, in which a parent precedes its children, and relabel `parents` in place.

    Importing SciPy's equivalent takes longer than a short time limit.
    """
    for scope in range(len(offsets) - 1):
        for slot in range(offsets[scope] + 1, offsets[scope + 1]):
            root = find_root(parents, variables[slot - 1])
            other_root = find_root(parents, variables[slot])
            parents[max(root, other_root)] = min(root, other_root)
    component_count = 0
    for variable in range(len(parents)):
        is_root = parents[variable] == variable
        parents[variable] = component_count if is_root else parents[parents[variable]]
        component_count += is_root
    return component_count


@dataclass(frozen=True, eq=False)
class Submodel:
    """One or more components of a reduced model, as a model.

    It includes the fixed variables of its factors, with indicator unaries. Therefore log Z of the
    parent model is ``Reduction.log_constant`` plus the sum over its submodels.

    Attributes
    ----------
    variables, state_indices, factors : int64 arrays
        The parent model's index of each variable, state and factor.
    """

    model: FactorModel
    variables: Ints
    state_indices: Ints
    factors: Ints

    @classmethod
    def from_reduction(cls, reduction: Reduction, free_mask: np.ndarray) -> Submodel:
        """Extract the free variables in `free_mask`, which must be a union of components."""
        parent, graph = reduction.model, reduction.graph
        factors = reduction.factors[free_mask[graph.variables[graph.offsets[:-1]]]]
        arities = parent.arities[factors]
        scopes = parent.scope_variables[expand_ranges(parent.scope_offsets[factors], arities)]
        variable_mask = np.zeros(parent.n_variables, bool)
        variable_mask[scopes] = variable_mask[reduction.free_variables[free_mask]] = True
        variables, scopes = np.flatnonzero(variable_mask), (variable_mask.cumsum() - 1)[scopes]
        cardinalities, scope_offsets = parent.cardinalities[variables], compute_offsets(arities)
        state_indices = expand_ranges(parent.state_offsets[variables], cardinalities)

        log_unary = np.full(len(parent.log_unary), -np.inf)
        log_unary[parent.state_offsets[:-1] + reduction.states[reduction.state_offsets[:-1]]] = 0
        free_states = reduction.get_state_indices(np.flatnonzero(free_mask))
        log_unary[free_states] = parent.log_unary[free_states]

        starts, table_indices = np.unique(parent.table_starts[factors], return_inverse=True)
        sizes = np.zeros(len(starts), np.int64)
        np.maximum.at(
            sizes, table_indices, compute_table_sizes(cardinalities, scope_offsets, scopes)
        )
        model = FactorModel(
            cardinalities,
            compute_offsets(cardinalities),
            log_unary[state_indices],
            scope_offsets,
            scopes,
            compute_offsets(sizes)[table_indices],
            parent.log_tables[expand_ranges(starts, sizes)],
            parent.strengths[factors],
            Names(cardinalities),
        )
        return cls(model, variables, state_indices, factors)

    def restrict_result(self, result: Beliefs | MapResult | None) -> Beliefs | MapResult | None:
        """Return the marginals or assignment of the parent's `result`, as a warm start."""
        if isinstance(result, Beliefs):
            return Beliefs(Marginals(self.model, result.marginals.flat[self.state_indices]), np.nan)
        return result and MapResult(result.assignment[self.variables], np.nan)


def merge_beliefs(reduction: Reduction, parts: Sequence[tuple[Submodel, Beliefs]]) -> Beliefs:
    """Combine the beliefs of the submodels that partition `reduction`.

    ``method``, ``iterations``, ``trace`` and ``diagnostics`` are those of the least reliable part.
    """
    no_variables = np.zeros(0, np.int64)
    marginals = reduction.expand_marginals(no_variables, np.zeros(0))
    variable_counts: Counter[str] = Counter()
    for submodel, beliefs in parts:
        marginals[submodel.state_indices] = beliefs.marginals.flat
        variable_counts[beliefs.method] += submodel.model.n_variables
    log_z = reduction.log_constant + sum(beliefs.log_z for _, beliefs in parts)
    least_reliable = max(
        (beliefs for _, beliefs in parts),
        key=lambda part: (not part.converged, part.log_z_kind != "exact", len(part.marginals)),
    )
    factor_sources = tuple((submodel.factors, beliefs.factor_source) for submodel, beliefs in parts)
    is_exact = all(beliefs.log_z_kind == LogZKind.EXACT for _, beliefs in parts)
    intervals = [beliefs.get_log_z_interval() for _, beliefs in parts]
    lower, upper = reduction.log_constant + np.sum(intervals, axis=0)
    errors = [error for _, beliefs in parts if (error := beliefs.log_z_standard_error) is not None]
    diagnostics = {**least_reliable.diagnostics, "variables_by_method": dict(variable_counts)}
    diagnostics.pop("standard_errors", None)  # has the shape of a submodel
    return Beliefs(
        Marginals(reduction.model, marginals),
        log_z,
        LogZKind.EXACT if is_exact else LogZKind.ESTIMATE,
        least_reliable.converged,
        least_reliable.iterations,
        least_reliable.method,
        shift_trace(least_reliable.trace, log_z - least_reliable.log_z),
        diagnostics,
        _MergedFactorBeliefs(reduction, factor_sources),
        log_z_bounds=(-np.inf, np.inf) if is_exact else (float(lower), float(upper)),
        log_z_standard_error=math.hypot(*errors) if errors else None,
    )


def merge_assignments(
    reduction: Reduction, parts: Sequence[tuple[Submodel, MapResult]]
) -> MapResult:
    """Combine the MAP results of the submodels that partition `reduction`, as `merge_beliefs`."""
    no_variables = np.zeros(0, np.int64)
    assignment = reduction.expand_assignment(no_variables, no_variables)
    for submodel, result in parts:
        assignment[submodel.variables] = result.assignment
    log_value = reduction.model.log_value(assignment)
    least_reliable = max(
        (result for _, result in parts),
        key=lambda part: (not part.converged, not part.optimal, len(part.assignment)),
    )
    bound = reduction.log_constant + sum(result.bound for _, result in parts)
    has_offset = least_reliable.trace is not None and log_value > -np.inf
    return dataclasses.replace(
        least_reliable,
        assignment=assignment,
        log_value=log_value,
        bound=max(bound, log_value),
        trace=shift_trace(least_reliable.trace, log_value - least_reliable.log_value)
        if has_offset
        else least_reliable.trace,
        state=None,
    )


@dataclass(frozen=True, eq=False)
class _MergedFactorBeliefs:
    """Looks a factor up in each submodel's sorted factor indices."""

    reduction: Reduction
    sources: tuple[tuple[Ints, Callable[[int], Floats] | None], ...]

    def __call__(self, factor: int) -> Floats:
        factor = range(self.reduction.model.n_factors)[factor]
        for factors, factor_source in self.sources:
            index = int(np.searchsorted(factors, factor))
            if factor_source and index < len(factors) and factors[index] == factor:
                return factor_source(index)
        return self.reduction.get_constant_factor_belief(factor)

    def compute_all(self) -> Floats:
        """Return the concatenated beliefs of all factors."""
        offsets = compute_entry_offsets(self.reduction.model)
        beliefs = np.zeros(offsets[-1])
        beliefs[offsets[:-1] + self.reduction.base_entries] = 1
        for factors, factor_source in self.sources:
            if factor_source:
                entries = expand_ranges(offsets[factors], offsets[factors + 1] - offsets[factors])
                beliefs[entries] = collect_factor_beliefs(factor_source, len(factors))
        return beliefs
