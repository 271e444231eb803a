"""Replaces structured factors by dense ones, with auxiliary variables where tables are large."""

import contextlib
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.errors import IntractableError
from semx.factors.factor_set import FactorSet
from semx.factors.names import Names
from semx.factors.sparse_factor import SparseFactor
from semx.factors.structured_factor import MAX_EXPANDED_ENTRIES, FactorGroup
from semx.factors.trellis import Trellis

# Up to six binary variables, one table is as fast as a chain and barely raises the treewidth.
DEFAULT_MAX_TABLE_SIZE = 64
# 1 GiB of float64. Limits the new tables of all groups together.
MAX_TOTAL_ENTRIES = 2**27


@dataclass(frozen=True, eq=False)
class Subgraph:
    """The dense factors that replace one structured factor. They form a tree.

    Without auxiliary variables there is one factor. Otherwise factor ``k`` has the scope
    ``(auxiliary, variable k, auxiliary)``, in which either auxiliary variable can be absent.

    Attributes
    ----------
    auxiliary_cardinalities : (auxiliaries,) int64
    scope_offsets, scope_axes : int64 arrays
        The scopes. Axes from the structured factor's arity on are the auxiliary variables.
    table_offsets, log_tables : arrays
    """

    auxiliary_cardinalities: Ints
    scope_offsets: Ints
    scope_axes: Ints
    table_offsets: Ints
    log_tables: Floats

    @property
    def factor_count(self) -> int:
        """The number of dense factors."""
        return len(self.table_offsets) - 1


@dataclass(frozen=True, eq=False)
class Decomposition:
    """Dense factors that are equivalent to a `FactorSet`.

    The original variables and dense factors keep their indices. A structured factor's index goes
    to the first factor of its subgraph; the others follow all original factors.

    Attributes
    ----------
    factors : FactorSet
    subgraphs : tuple of Subgraph
        One for each group of the original set.
    first_auxiliaries, first_appended_factors : (groups,) int64
        The index at which each group's auxiliary variables and appended factors start.
    """

    factors: FactorSet
    subgraphs: tuple[Subgraph, ...]
    first_auxiliaries: Ints
    first_appended_factors: Ints


def decompose_factors(factors: FactorSet, sum_only: bool, max_table_size: float) -> Decomposition:
    """Decompose each structured factor. `FactorModel.decompose` describes the parameters."""
    plans = factors.get_cached(_plan_subgraphs, sum_only, max_table_size)
    subgraphs = tuple(
        _build_subgraph(group, source)
        for group, (_, source) in zip(factors.groups, plans, strict=True)
    )
    variable_count, factor_count = len(factors.cardinalities), len(factors.table_starts)
    entry_count = factors.log_tables.size
    dense = factors.dense_set
    cardinalities, indices = [factors.cardinalities], [factors.dense_factors]
    arities, variables = [compute_sizes(dense.scope_offsets)], [dense.scope_variables]
    starts, first_indices = [dense.table_starts], []
    for group, subgraph in zip(factors.groups, subgraphs, strict=True):
        count = len(group.factors)
        first_indices.append((variable_count, factor_count))
        auxiliaries = _allocate_indices(
            variable_count, count, len(subgraph.auxiliary_cardinalities)
        )
        appended = _allocate_indices(factor_count, count, subgraph.factor_count - 1)
        cardinalities.append(np.tile(subgraph.auxiliary_cardinalities, count))
        indices.append(np.column_stack([group.factors, appended]).ravel())
        arities.append(np.tile(compute_sizes(subgraph.scope_offsets), count))
        variables.append(np.hstack([group.variables, auxiliaries])[:, subgraph.scope_axes].ravel())
        starts.append(np.tile(entry_count + subgraph.table_offsets[:-1], count))
        variable_count += auxiliaries.size
        factor_count += appended.size
        entry_count += subgraph.log_tables.size
    order = np.empty(factor_count, np.int64)
    order[np.concatenate(indices)] = np.arange(factor_count)
    unordered_arities = np.concatenate(arities)
    scope_starts, ordered_arities = (
        compute_offsets(unordered_arities)[order],
        unordered_arities[order],
    )
    decomposed = FactorSet(
        np.concatenate(cardinalities),
        compute_offsets(ordered_arities),
        np.concatenate(variables)[expand_ranges(scope_starts, ordered_arities)],
        np.concatenate(starts)[order],
        np.concatenate([factors.log_tables, *(subgraph.log_tables for subgraph in subgraphs)]),
        np.append(factors.strengths, np.ones(factor_count - len(factors.strengths))),
        (),
        np.full(factor_count, -1),
    )
    return Decomposition(decomposed, subgraphs, *np.array(first_indices, np.int64).reshape(-1, 2).T)


def expand_factors(factors: FactorSet) -> FactorSet:
    """Replace each structured factor by its table, or raise `IntractableError`."""
    for group in factors.groups:
        group.check_table_size()
    _check_total_entries(sum(group.table_size for group in factors.groups))
    return decompose_factors(factors, False, MAX_EXPANDED_ENTRIES).factors


def extend_names(names: Names, cardinalities: Ints) -> Names:
    """Name the auxiliary variables at the end of `cardinalities` ``auxiliary_0`` and so on."""
    variable_names, state_names = names.variable_names, names.state_names
    auxiliary_cardinalities = cardinalities[len(names.cardinalities) :]
    if variable_names is not None:
        prefix = "auxiliary_"
        while any(isinstance(name, str) and name.startswith(prefix) for name in variable_names):
            prefix = f"_{prefix}"
        variable_names += tuple(f"{prefix}{index}" for index in range(len(auxiliary_cardinalities)))
    if state_names is not None:
        state_names += tuple(tuple(range(count)) for count in auxiliary_cardinalities.tolist())
    return Names(cardinalities, variable_names, state_names)


def _allocate_indices(start: int, row_count: int, column_count: int) -> Ints:
    return start + np.arange(row_count * column_count).reshape(row_count, column_count)


def _check_total_entries(entry_count: float) -> None:
    if entry_count > MAX_TOTAL_ENTRIES:
        raise IntractableError(
            f"the tables that replace the structured factors need at least {entry_count:.0f} "
            f"entries, and the limit is {MAX_TOTAL_ENTRIES}"
        )


def count_new_entries(factors: FactorSet, sum_only: bool, max_table_size: float) -> float:
    """Return the size of the tables that `decompose_factors` adds, without allocating them."""
    plans = factors.get_cached(_plan_subgraphs, sum_only, max_table_size)
    return sum(entry_count for entry_count, _ in plans)


def _plan_subgraphs(
    factors: FactorSet, sum_only: bool, max_table_size: float
) -> list[tuple[float, Trellis | SparseFactor | None]]:
    plans = [_plan_subgraph(group, sum_only, max_table_size) for group in factors.groups]
    _check_total_entries(sum(entry_count for entry_count, _ in plans))
    return plans


def _plan_subgraph(
    group: FactorGroup, sum_only: bool, max_table_size: float
) -> tuple[float, Trellis | SparseFactor | None]:
    """Return the fewest entries, and their source: a chain's, a star's, or None for one table."""
    if group.table_size <= max_table_size or len(group.shape) < 2:
        return group.table_size, None
    definition = group.definition
    plans: list[tuple[float, Trellis | SparseFactor | None]] = [(group.table_size, None)]
    if isinstance(definition, SparseFactor) and definition.default_log_potential == -np.inf:
        plans.append((max(1, len(definition.assignments)) * sum(group.shape), definition))
    else:
        has_table = group.table_size <= MAX_EXPANDED_ENTRIES
        if (
            has_table
            and not sum_only
            and definition._bound_chain_size(group.shape) >= group.table_size
        ):
            return group.table_size, None
        with contextlib.suppress(IntractableError) if has_table else contextlib.nullcontext():
            trellis = group.sum_trellis if sum_only else group.trellis
            plans.append((int(_compute_chain_sizes(trellis).sum()), trellis))
    entry_count, source = min(plans, key=lambda plan: plan[0])
    if entry_count > (MAX_EXPANDED_ENTRIES if source is None else MAX_TOTAL_ENTRIES):
        raise IntractableError(
            f"the decomposition of {group.describe()} needs {entry_count} table entries; "
            "the methods 'auto', 'bp' and 'max-product' need no decomposition"
        )
    return entry_count, source


def _build_subgraph(group: FactorGroup, source: Trellis | SparseFactor | None) -> Subgraph:
    if isinstance(source, Trellis):
        return _build_chain(source)
    if isinstance(source, SparseFactor):
        return _build_star(source, np.array(group.shape))
    arity, log_table = len(group.shape), group.compute_log_table().ravel()
    scope_offsets, table_offsets = np.array([0, arity]), np.array([0, log_table.size])
    return Subgraph(
        np.zeros(0, np.int64), scope_offsets, np.arange(arity), table_offsets, log_table
    )


def _compute_chain_sizes(trellis: Trellis) -> Ints:
    return trellis.widths[:-1] * trellis.shape * trellis.widths[1:]


def _build_chain(trellis: Trellis) -> Subgraph:
    """Make each inner layer of `trellis` a variable, and the arcs of each axis a table."""
    arity, arc_axes = len(trellis.shape), trellis.axes
    table_offsets = compute_offsets(_compute_chain_sizes(trellis))
    rows = trellis.sources * np.array(trellis.shape)[arc_axes] + trellis.values
    entries = table_offsets[arc_axes] + rows * trellis.widths[arc_axes + 1] + trellis.targets
    log_tables = np.full(table_offsets[-1], -np.inf)
    log_tables[entries] = trellis.log_weights
    scope_axes = (np.arange(arity)[:, None] + np.array([arity - 1, 0, arity])).ravel()[1:-1]
    scope_offsets = np.clip(3 * np.arange(arity + 1) - 1, 0, len(scope_axes))
    return Subgraph(trellis.widths[1:-1], scope_offsets, scope_axes, table_offsets, log_tables)


def _build_star(factor: SparseFactor, shape: Ints) -> Subgraph:
    """Make the row of `factor` a variable, which determines each variable of the scope."""
    row_count, arity = factor.assignments.shape
    table_offsets = compute_offsets(max(1, row_count) * shape)
    entries = table_offsets[:-1] + np.arange(row_count)[:, None] * shape + factor.assignments
    log_tables = np.full(table_offsets[-1], -np.inf)
    log_tables[entries] = 0
    log_tables[entries[:, 0]] = factor.log_potentials
    scope_axes = np.column_stack([np.full(arity, arity), np.arange(arity)]).ravel()
    cardinalities = np.array([max(1, row_count)])
    return Subgraph(cardinalities, 2 * np.arange(arity + 1), scope_axes, table_offsets, log_tables)
