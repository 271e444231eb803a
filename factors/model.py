"""The array form of a discrete Markov network."""

import dataclasses
import math
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from semx.factors import editing, packing, validation
from semx.factors.arrays import (
    Floats,
    Ints,
    compute_offsets,
    compute_sizes,
    set_read_only,
)
from semx.factors.composition import (
    ModelParts,
    concatenate_factors,
    drop_unused_tables,
    multiply_models,
)
from semx.factors.construction import (
    build_factor_set,
    validate_flat_layout,
    validate_names,
    validate_tables,
    validate_unary,
)
from semx.factors.decomposition import (
    DEFAULT_MAX_TABLE_SIZE,
    decompose_factors,
    expand_factors,
    extend_names,
)
from semx.factors.errors import (
    IntractableError,
    InvalidEvidenceError,
    InvalidModelError,
)
from semx.factors.evidence import Evidence, VirtualEvidence, add_evidence
from semx.factors.factor_set import FactorSet, compute_table_entries
from semx.factors.names import Names, StateNames, VariableNames
from semx.factors.structured_factor import StructuredFactor

_TABLE_FIELDS = ("table_starts", "log_tables", "strengths")


@dataclass(frozen=True, eq=False, repr=False)
class FactorModel:
    """An immutable product of factors over discrete variables, on flat arrays.

    ``log p(x) + log Z = sum_i unary(i)[x_i] + sum_f log_table(f)[x_scope(f)]``, where ``-inf``
    is a hard zero. Build one with a ``from_`` method: these copy and validate their input.

    Attributes
    ----------
    cardinalities : (n,) int64
        Each variable's number of states.
    state_offsets : (n + 1,) int64
        Each variable's offset in an array over all states.
    log_unary : (states,) float64
        A log-potential for each state. Evidence is added here.
    scope_offsets, scope_variables : (m + 1,) and (sum of arities,) int64
        The factors' variables. Any arity is valid, including zero and one.
    table_starts : (m,) int64
        Each factor's offset in `log_tables`. Factors that share a table have equal offsets.
    log_tables : (entries,) float64
        The tables, each in C order: the last variable of the scope changes fastest.
    strengths : (m,) float64
        Multiplies each factor's log table, so that factors of unequal strength can share it.
    names : Names
        The names of variables and states, by default their indices.
    structured : FactorSet or None
        The factors, if any of them is a `StructuredFactor`. The three table arrays then contain
        each factor's full table: they are computed on first use, or raise `IntractableError`.
    """

    cardinalities: Ints
    state_offsets: Ints
    log_unary: Floats
    scope_offsets: Ints
    scope_variables: Ints
    table_starts: Ints
    log_tables: Floats
    strengths: Floats
    names: Names
    structured: FactorSet | None = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        # The constructor and dataclasses.replace bypass the from_ methods' validation.
        for name in ("log_unary", "log_tables"):
            if not (max_value := getattr(self, name).max(initial=0)) < np.inf:
                raise InvalidModelError(f"{name} must be finite or -inf, got {max_value}")
        if not np.isfinite(self.strengths).all():
            raise InvalidModelError(f"strengths must be finite, got {self.strengths}")
        self._freeze_arrays()

    @classmethod
    def _from_validated_fields(cls, *values: Any) -> FactorModel:
        """Construct a model without scanning its arrays, which the caller has validated."""
        model = object.__new__(cls)
        vars(model).update(zip(cls.__match_args__, values, strict=True))
        model._freeze_arrays()
        return model

    @classmethod
    def _from_factor_set(cls, names: Names, log_unary: Floats, factors: FactorSet) -> FactorModel:
        """Construct a model from validated scopes and potentials, and check the definitions."""
        model = cls._from_validated_fields(
            factors.cardinalities,
            compute_offsets(factors.cardinalities),
            log_unary,
            factors.scope_offsets,
            factors.scope_variables,
            *(getattr(factors, name) for name in _TABLE_FIELDS),
            names,
        )
        if factors.definitions and factors.groups:
            vars(model)["structured"] = factors
            for name in _TABLE_FIELDS:
                del vars(model)[name]
        return model

    if not TYPE_CHECKING:  # Otherwise mypy would accept every misspelled attribute.

        def __getattr__(self, name: str) -> Any:
            # Code that is unaware of structured factors gets their exact tables, or an error.
            if name in _TABLE_FIELDS and self.structured is not None:
                return getattr(self.structured.get_cached(expand_factors), name)
            raise AttributeError(f"'FactorModel' object has no attribute {name!r}")

    def _freeze_arrays(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # Through a constructor, so that the copy's arrays are read-only too.
        if self.structured is not None:
            return self._from_factor_set, (self.names, self.log_unary, self.structured)
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)

    def __repr__(self) -> str:
        return f"FactorModel({self.n_variables} variables, {self.n_factors} factors)"

    @classmethod
    def from_pairwise(
        cls,
        unary: ArrayLike | Sequence[ArrayLike],
        edges: ArrayLike,
        pairwise: ArrayLike | Sequence[ArrayLike],
        log: bool = False,
        *,
        strengths: ArrayLike | None = None,
        variable_names: VariableNames = None,
        state_names: StateNames = None,
    ) -> FactorModel:
        """Build a pairwise model, in which factor ``e`` is edge ``e``.

        Parameters
        ----------
        unary : (n, k) array, or a list of n vectors
        edges : (m, 2) array of variable indices
        pairwise : (m, k, k) array, one (k, k) table for all edges, or a list of m tables
            Rows belong to an edge's first variable. A repeated object is stored once.
        log : bool
            Whether the values are log-potentials.
        strengths : (m,) array, optional
            The power to which each edge raises its table.
        variable_names, state_names : sequences, optional
            The names that evidence and results use for variables and their states.
        """
        cardinalities, flat_unary = packing.pack_unary(unary)
        names = validate_names(cardinalities, variable_names, state_names)
        edge_array = validation.validate_edges(edges, names)
        tables, starts = packing.pack_pairwise(pairwise, edge_array, names)
        offsets = np.arange(0, edge_array.size + 1, 2)
        return cls._from_validated_structure(
            names, flat_unary, offsets, edge_array.ravel(), starts, tables, log, strengths
        )

    @classmethod
    def from_factors(
        cls,
        cardinalities: ArrayLike,
        factors: Iterable[tuple[Sequence[int] | Ints, ArrayLike | StructuredFactor]],
        log: bool = False,
        *,
        unary: ArrayLike | None = None,
        variable_names: VariableNames = None,
        state_names: StateNames = None,
    ) -> FactorModel:
        """Build a model from ``(scope, table)`` pairs of any arity, which keep their order.

        A scope lists variable indices, and its table has an axis for each. A repeated table
        object is stored once. A `StructuredFactor` can replace a table; `log` does not apply to
        it. A 2-D numpy array of scopes adds a factor for each row. `unary` has a value for each
        state, as ``(n, k)`` or flat. The other parameters are those of `from_pairwise`.
        """
        names = validate_names(cardinalities, variable_names, state_names)
        factor_set = build_factor_set(names, factors, log)
        log_unary = validate_unary(unary, log, names, compute_offsets(names.cardinalities))
        return cls._from_factor_set(names, log_unary, factor_set)

    @classmethod
    def from_flat(
        cls,
        cardinalities: ArrayLike,
        scope_offsets: ArrayLike,
        scope_variables: ArrayLike,
        tables: ArrayLike,
        log: bool = False,
        *,
        unary: ArrayLike | None = None,
        table_starts: ArrayLike | None = None,
        strengths: ArrayLike | None = None,
        variable_names: VariableNames = None,
        state_names: StateNames = None,
    ) -> FactorModel:
        """Build a model of any arity from arrays laid out as the class's attributes are.

        Without ``table_starts`` the tables are consecutive, one per factor.
        """
        names = validate_names(cardinalities, variable_names, state_names)
        layout = validate_flat_layout(names, scope_offsets, scope_variables, table_starts, tables)
        return cls._from_validated_structure(names, unary, *layout, log, strengths)

    @classmethod
    def _from_validated_structure(
        cls,
        names: Names,
        unary: ArrayLike | None,
        offsets: Ints,
        variables: Ints,
        starts: Ints,
        tables: Floats,
        log: bool,
        strengths: ArrayLike | None = None,
    ) -> FactorModel:
        """Validate the potentials of a model whose structure is already validated."""
        state_offsets = compute_offsets(names.cardinalities)
        log_unary = validate_unary(unary, log, names, state_offsets)
        log_tables = validate_tables(tables, log, names, offsets, variables, starts)
        return cls._from_validated_fields(
            names.cardinalities,
            state_offsets,
            log_unary,
            offsets,
            variables,
            starts,
            log_tables,
            validation.validate_strengths(strengths, len(starts), log_tables),
            names,
        )

    @classmethod
    def from_pgmpy(cls, network: Any) -> FactorModel:
        """Convert a ``DiscreteMarkovNetwork``, ``FactorGraph`` or ``DiscreteBayesianNetwork``.

        Variables follow the node order, and factors or CPDs keep their order. Factors that order
        a variable's states differently are aligned by state name.
        """
        from semx.factors.pgmpy_conversion import NetworkSnapshot

        return cls.from_flat(**NetworkSnapshot.from_network(network).to_flat_arguments())

    @classmethod
    def from_product(cls, models: Iterable[FactorModel]) -> FactorModel:
        """Multiply `models`, as ``a * b`` does for two, in time linear in their total size.

        Variables are matched by name, and so are their states. Variables, states and factors are
        in order of first occurrence, so those of the first model keep their indices.
        """
        if not isinstance(models, Iterable):
            raise InvalidModelError(f"models must be a list, got {type(models).__name__}")
        models = list(models)
        for model in models:
            if not isinstance(model, FactorModel):
                raise InvalidModelError(f"models must be FactorModels, got {type(model).__name__}")
        return cls._from_factor_set(*multiply_models([model._get_parts() for model in models]))

    def __mul__(self, other: FactorModel) -> FactorModel:
        return (
            self.from_product([self, other]) if isinstance(other, FactorModel) else NotImplemented
        )

    @classmethod
    def from_networkx(
        cls,
        graph: Any,
        *,
        table: ArrayLike | None = None,
        log_table: ArrayLike | None = None,
        strength: str = "strength",
    ) -> FactorModel:
        """Convert a networkx graph with the attributes of `to_networkx`.

        ``unary`` and ``table`` may replace their logarithms. `table` or `log_table` is the default
        for edges, and `strength` names the attribute that has a factor's strength.
        """
        from semx.factors.networkx_conversion import read_graph

        content = read_graph(graph, {"table": table, "log_table": log_table}, strength)
        factors = build_factor_set(content.names, content.factors, True, content.strengths)
        return cls._from_factor_set(content.names, content.log_unary, factors)

    def to_networkx(self, *, bipartite: bool = False) -> Any:
        """Convert to a ``networkx.Graph``, whose arrays are read-only views of the model's.

        A variable is a node with ``states`` and ``log_unary``. A factor has ``scope``, ``index``,
        and either ``log_table`` and ``strength``, or a structured ``factor``. The first factor on
        a pair of variables is an edge, unless `bipartite`. Any other is a node next to its scope.
        """
        from semx.factors.networkx_conversion import build_graph

        return build_graph(self._get_parts(), bipartite)

    def to_pgmpy(self) -> Any:
        """Convert to a pgmpy ``DiscreteMarkovNetwork``: the factors in order, then the unaries.

        Structured factors are converted as by `decompose`.

        Warns
        -----
        RuntimeWarning
            If a potential is outside the range of float64.
        """
        from semx.factors.pgmpy_building import build_markov_network

        model = self.decompose_for_export()
        return build_markov_network(model.names, list(model.log_factors()))

    def decompose_for_export(self) -> FactorModel:
        """Return `decompose`'s model; with ``sum_only`` and a warning if there is no other."""
        try:
            return self.decompose()
        except IntractableError:
            model = self.decompose(sum_only=True)
        message = (
            "a large NoisyOrFactor was decomposed such that sums are preserved, but not maxima"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return model

    @property
    def n_variables(self) -> int:
        """The number of variables."""
        return len(self.cardinalities)

    @property
    def n_factors(self) -> int:
        """The number of factors, not counting `log_unary`."""
        return len(self.scope_offsets) - 1

    @property
    def arities(self) -> Ints:
        """The number of variables in each factor."""
        return compute_sizes(self.scope_offsets)

    def unary(self, variable: int) -> Floats:
        """Return the slice of `log_unary` for the variable with index `variable`."""
        return self.log_unary[self.state_offsets[variable] : self.state_offsets[variable + 1]]

    def scope(self, factor: int) -> Ints:
        """Return the indices of a factor's variables."""
        return self.scope_variables[self.scope_offsets[factor] : self.scope_offsets[factor + 1]]

    def log_table(self, factor: int) -> Floats:
        """Return a factor's log-potentials, times its strength, with an axis for each variable."""
        factors = self.structured or self
        if self.structured is not None and (group := self.structured.group_indices[factor]) >= 0:
            return self.structured.groups[group].compute_log_table()
        shape = self.cardinalities[self.scope(factor)].tolist()
        start, strength = factors.table_starts[factor], factors.strengths[factor]
        table = factors.log_tables[start : start + math.prod(shape)]
        return (table if strength == 1 else table * strength).reshape(shape)

    def get_factor(self, factor: int) -> Floats | StructuredFactor:
        """Return a factor's `StructuredFactor` if it has one, and otherwise its `log_table`."""
        if self.structured is not None and self.structured.definition_indices[factor] >= 0:
            return self.structured.definitions[self.structured.definition_indices[factor]]
        return self.log_table(factor)

    def get_factor_set(self) -> FactorSet:
        """Return the factors as flat arrays, without expanding the structured ones."""
        return self.structured or FactorSet(
            self.cardinalities,
            self.scope_offsets,
            self.scope_variables,
            self.table_starts,
            self.log_tables,
            self.strengths,
            (),
            np.full(self.n_factors, -1),
        )

    def decompose(
        self, *, sum_only: bool = False, max_table_size: int = DEFAULT_MAX_TABLE_SIZE
    ) -> FactorModel:
        """Return an equivalent model without structured factors; this one if it has none.

        Variables and dense factors keep their indices, and auxiliary variables follow. Each
        feasible assignment has exactly one feasible extension, of the same log value.

        Parameters
        ----------
        sum_only : bool
            Allows several extensions, whose values sum to the assignment's. That preserves Z,
            marginals and samples, but not maxima. A large `NoisyOrFactor` needs it.
        max_table_size : int
            A structured factor with at most this many entries becomes one table.

        Raises
        ------
        IntractableError
            If the new tables would exceed 1 GiB.
        """
        validation.check_integers(max_table_size=max_table_size)
        if self.structured is None:
            return self
        factors = self.structured.get_cached(decompose_factors, sum_only, max_table_size).factors
        log_unary = np.zeros(factors.cardinalities.sum())
        log_unary[: len(self.log_unary)] = self.log_unary
        names = extend_names(self.names, factors.cardinalities)
        return self._from_factor_set(names, log_unary, factors)

    def log_factors(self) -> Iterator[tuple[tuple[int, ...], Floats]]:
        """Yield ``(scope, log table)`` for each factor, then for each nonzero unary."""
        for factor in range(self.n_factors):
            yield tuple(self.scope(factor).tolist()), self.log_table(factor)
        for variable in range(self.n_variables):
            if self.unary(variable).any():
                yield (variable,), self.unary(variable)

    def log_value(self, assignment: ArrayLike) -> float:
        """Return the log of the product of all potentials, given a state index per variable."""
        states = validation.to_index_array(assignment, "assignment")
        if states.shape != self.cardinalities.shape:
            raise InvalidEvidenceError(f"expected {self.n_variables} states, got {states.shape}")
        out_of_range_mask = (states < 0) | (states >= self.cardinalities)
        if out_of_range_mask.any():
            variable = int(out_of_range_mask.argmax())
            name = self.names.variables[variable]
            raise InvalidEvidenceError(f"variable {name!r} has no state {states[variable]}")
        log_value = self.log_unary[self.state_offsets[:-1] + states].sum()
        if self.structured is not None:
            return float(log_value + self.structured.compute_log_value(states))
        factor_terms = self.strengths * self.log_tables[self.table_entries(states)]
        return float(log_value + factor_terms.sum())

    def table_entries(self, states: Ints) -> Ints:
        """Return each factor's index into `log_tables` under the valid assignment `states`."""
        return compute_table_entries(self, states)

    def condition(
        self, evidence: Evidence | None = None, virtual_evidence: VirtualEvidence | None = None
    ) -> FactorModel:
        """Multiply evidence into `log_unary`. Variables, states and factors keep their indices.

        Parameters
        ----------
        evidence : {variable: state}, optional
            By name where the model has names, otherwise by index.
        virtual_evidence : {variable: likelihood of each state}, optional

        Returns
        -------
        FactorModel
            Its Z is the sum over the assignments that are consistent with the evidence.
        """
        log_unary = add_evidence(
            self.names, self.state_offsets, self.log_unary, evidence, virtual_evidence
        )
        return self if log_unary is self.log_unary else self._replace_log_unary(log_unary)

    def replace_unary(self, unary: ArrayLike, log: bool = False) -> FactorModel:
        """Return a model with the same factors and a new `log_unary`, without any evidence.

        `unary` has a value for each state, as ``(n, k)`` or flat. Everything that was derived from
        the structured factors is reused.
        """
        return self._replace_log_unary(validate_unary(unary, log, self.names, self.state_offsets))

    def _replace_log_unary(self, log_unary: Floats) -> FactorModel:
        # Unlike dataclasses.replace, this does not scan the shared tables again.
        model = object.__new__(type(self))
        vars(model).update(vars(self), log_unary=set_read_only(log_unary))
        return model

    def replace_potentials(self, log_unary: ArrayLike, log_tables: ArrayLike) -> FactorModel:
        """Return a model with this structure and these flat arrays, which become read-only.

        `log_tables` is laid out as ``get_factor_set().log_tables``, which omits structured factors.
        """
        factors = self.structured or self
        log_unary = validation.to_float_array(log_unary, "log_unary")
        log_tables = validation.to_float_array(log_tables, "log_tables")
        for name, values, size in (
            ("log_unary", log_unary, self.log_unary.size),
            ("log_tables", log_tables, factors.log_tables.size),
        ):
            if values.shape != (size,):
                raise InvalidModelError(f"{name} must have shape ({size},), got {values.shape}")
            validation.check_log_potentials(values, name)
        if (factors.strengths != 1).any():
            validation.validate_strengths(factors.strengths, self.n_factors, log_tables)
        if self.structured is None:
            return dataclasses.replace(self, log_unary=log_unary, log_tables=log_tables)
        factors = dataclasses.replace(self.structured, log_tables=log_tables)
        return self._from_factor_set(self.names, log_unary, factors)

    def add_variables(self, variables: Mapping[Hashable, editing.States]) -> FactorModel:
        """Return a model with more variables, from ``{name: state count or state names}``."""
        names = editing.append_variables(self.names, variables)
        log_unary = np.pad(
            self.log_unary, (0, int(names.cardinalities.sum()) - len(self.log_unary))
        )
        factors = dataclasses.replace(self.get_factor_set(), cardinalities=names.cardinalities)
        return self._from_factor_set(names, log_unary, factors)

    def rename_variables(
        self, names: Mapping[Hashable, Hashable] | Iterable[Hashable]
    ) -> FactorModel:
        """Return a model with other names, from ``{old: new}`` or a name for each variable."""
        new_names = editing.rename_variables(self.names, names)
        return self._from_factor_set(new_names, self.log_unary, self.get_factor_set())

    def find_factors(self, scope: Iterable[Hashable]) -> list[int]:
        """Return the indices of the factors on exactly the named variables, in any order."""
        variables = editing.resolve_scope(self.names, scope)
        return editing.find_factors(self.get_factor_set(), [variables])[0]

    def add_factors(self, factors: Iterable[tuple[Any, Any]], log: bool = False) -> FactorModel:
        """Return a model with more factors, as in `from_factors` but with scopes of names."""
        added = build_factor_set(self.names, editing.resolve_factors(self.names, factors), log)
        joined = concatenate_factors([self.get_factor_set(), added], self.cardinalities)
        return self._from_factor_set(self.names, self.log_unary, joined)

    def replace_factors(self, factors: Mapping[Any, Any], log: bool = False) -> FactorModel:
        """Return a model with other tables or structured factors, at the same indices.

        A key of `factors` is a factor's index, or its variables in the order of the new table's
        axes. Other factors that shared the old table keep it. The new strength is 1.
        """
        old_factors = self.get_factor_set()
        indices, pairs = editing.resolve_replacements(self.names, old_factors, factors)
        added = build_factor_set(self.names, pairs, log)
        order = np.arange(self.n_factors)
        order[indices] = self.n_factors + np.arange(len(indices))
        joined = concatenate_factors([old_factors, added], self.cardinalities)
        return self._select_factors(joined, order)

    def remove_factors(self, factors: Iterable[editing.FactorKey]) -> FactorModel:
        """Return a model without `factors`: indices, or scopes that select all of their factors."""
        if not isinstance(factors, Iterable):
            raise InvalidModelError(f"factors must be a list, such as [{factors!r}]")
        old_factors, keep_mask = self.get_factor_set(), np.ones(self.n_factors, bool)
        selections = editing.select_factors(self.names, old_factors, list(factors))
        keep_mask[[factor for selection in selections for factor in selection]] = False
        return self._select_factors(old_factors, np.flatnonzero(keep_mask))

    def _select_factors(self, factors: FactorSet, indices: Ints) -> FactorModel:
        selected = drop_unused_tables(factors.select_factors(indices))
        return self._from_factor_set(self.names, self.log_unary, selected)

    def _get_parts(self) -> ModelParts:
        return ModelParts(self.names, self.log_unary, self.get_factor_set())
