"""Runs a backend on the decomposition of a structured model, and maps its result back."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_sizes, expand_ranges
from semx.factors.binary_factors import NoisyOrFactor
from semx.factors.decomposition import Decomposition, Subgraph, count_new_entries, decompose_factors
from semx.factors.errors import ImpossibleEvidenceError, IntractableError
from semx.factors.factor_set import FactorSet
from semx.factors.model import FactorModel
from semx.factors.structured_factor import FactorGroup
from semx.factors.table_entries import compute_entry_offsets
from semx.inference.options import Options
from semx.inference.results import Beliefs, MapResult, Marginals, collect_factor_beliefs
from semx.inference.runtime.threads import Deadline
from semx.inference.warm_start import find_best_states, get_assignment, get_flat_marginals


@dataclass(frozen=True, eq=False)
class DecomposedState:
    """A backend's whole result on `dense_model`, for warm starts."""

    dense_model: FactorModel
    result: Beliefs | MapResult


@dataclass(frozen=True, eq=False)
class DecomposedModel:
    """A structured `model`, with the arguments of `FactorModel.decompose`."""

    model: FactorModel
    sum_only: bool
    max_table_size: int

    @classmethod
    def from_model(
        cls, model: FactorModel, maximize: bool, max_table_size: int, max_bytes: float | None
    ) -> DecomposedModel:
        """Plan a decomposition that preserves maxima if `maximize` is set, as far as possible.

        Raises `IntractableError` if its new tables exceed `max_bytes`.
        """
        factors = model.get_factor_set()
        if maximize:
            with contextlib.suppress(IntractableError):
                if 8 * count_new_entries(factors, False, max_table_size) <= (max_bytes or math.inf):
                    return cls(model, False, max_table_size)
        byte_count = 8 * count_new_entries(factors, True, max_table_size)
        if max_bytes is not None and byte_count > max_bytes:
            raise IntractableError(
                f"the tables that replace the structured factors need {byte_count} bytes, and "
                f"memory_limit is {max_bytes}"
            )
        return cls(model, True, max_table_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.sum_only, self.max_table_size)

    @cached_property
    def dense_model(self) -> FactorModel:
        """The equivalent model without structured factors."""
        return self.model.decompose(sum_only=self.sum_only, max_table_size=self.max_table_size)

    @property
    def has_auxiliaries(self) -> bool:
        """Whether any structured factor is more than one table."""
        return self.dense_model.n_variables > self.model.n_variables

    @cached_property
    def _factors(self) -> FactorSet:
        return self.model.get_factor_set()

    @cached_property
    def _decomposition(self) -> Decomposition:
        return self._factors.get_cached(decompose_factors, self.sum_only, self.max_table_size)

    def _iterate_subgraphs(self) -> Iterator[tuple[FactorGroup, Subgraph, Ints]]:
        """Yield each group with auxiliary variables, its subgraph, and their indices by factor."""
        decomposition = self._decomposition
        for group, subgraph, first in zip(
            self._factors.groups,
            decomposition.subgraphs,
            decomposition.first_auxiliaries,
            strict=True,
        ):
            if count := len(subgraph.auxiliary_cardinalities):
                yield (
                    group,
                    subgraph,
                    first + np.arange(len(group.factors) * count).reshape(-1, count),
                )

    def solve(self, solver: Callable[..., Any], options: Options, deadline: Deadline) -> Any:
        """Call a backend's ``infer`` or ``infer_map``, and return its result for `model`."""
        if self.model.structured is None:
            return solver(self.model, options)
        try:
            result = solver(self.dense_model, self._translate_options(options, deadline))
        except ImpossibleEvidenceError as error:
            if not self.has_auxiliaries:
                raise
            raise ImpossibleEvidenceError(
                f"{error} (variables from index {self.model.n_variables} on belong to the "
                "decomposition of the structured factors)"
            ) from None
        if isinstance(result, MapResult):
            return self.restore_map_result(result, options.warm_start)
        return (
            self.restore_beliefs(result, solver, options) if isinstance(result, Beliefs) else result
        )

    def solve_marginal_map(
        self, solver: Callable[..., Any], variables: Ints, options: Options, deadline: Deadline
    ) -> MapResult:
        """Call a backend's ``infer_marginal_map``, which sums out the auxiliary variables too."""
        return solver(self.dense_model, variables, self._translate_options(options, deadline))

    def _translate_options(self, options: Options, deadline: Deadline) -> Options:
        """Return the options for `dense_model`, with the time that remains until `deadline`."""
        changes: dict[str, Any] = {}
        if self.has_auxiliaries:
            if options.warm_start is not None:
                changes["warm_start"] = self._extend_result(options.warm_start)
            if np.shape(options.edge_weights) == (self.model.n_factors,):
                owners = [
                    group.factors.repeat(subgraph.factor_count - 1)
                    for group, subgraph, _ in self._iterate_subgraphs()
                ]
                weights = np.asarray(options.edge_weights)
                changes["edge_weights"] = np.append(weights, weights[np.concatenate(owners)])
        if options.time_limit is not None:
            changes["time_limit"] = deadline.remaining()
        return dataclasses.replace(options, **changes)

    def _extend_result(self, result: Beliefs | MapResult) -> Beliefs | MapResult:
        """Add the auxiliary variables to a `result` on `model`."""
        dense_model, state = self.dense_model, result.state
        if isinstance(state, DecomposedState) and all(
            np.array_equal(getattr(state.dense_model, name), getattr(dense_model, name))
            for name in ("cardinalities", "scope_offsets", "scope_variables")
        ):
            return state.result
        marginals = np.ones(len(dense_model.log_unary))
        marginals[: len(self.model.log_unary)] = get_flat_marginals(self.model, result)
        for group, subgraph, auxiliaries in self._iterate_subgraphs():
            self._propagate_marginals(
                subgraph, np.hstack([group.variables, auxiliaries]), marginals
            )
        if isinstance(result, Beliefs):
            return Beliefs(Marginals(dense_model, marginals), result.log_z)
        assignment = find_best_states(dense_model, marginals)
        return MapResult(assignment, dense_model.log_value(assignment))

    def _propagate_marginals(self, subgraph: Subgraph, variables: Ints, marginals: Floats) -> None:
        """Set the auxiliary `marginals` of the subgraphs over the rows of `variables`, in order."""
        model, arity = self.dense_model, subgraph.factor_count
        bounds = zip(
            *map(itertools.pairwise, (subgraph.scope_offsets, subgraph.table_offsets)), strict=True
        )
        for (start, end), (table_start, table_end) in bounds:
            axes = subgraph.scope_axes[start:end]
            shape = model.cardinalities[variables[0, axes]]
            operands: list[Any] = [
                subgraph.log_tables[table_start:table_end].reshape(shape) > -np.inf,
                range(len(axes)),
            ]
            states = [
                model.state_offsets[variables[:, axis], None] + np.arange(state_count)
                for axis, state_count in zip(axes, shape, strict=True)
            ]
            for index, indices in enumerate(states):
                operands += [marginals[indices], [len(axes), index]]
            target = len(axes) - 1 if axes[-1] >= arity else 0
            weights = np.einsum(*operands, [len(axes), target])
            weights[~weights.any(axis=1)] = 1
            marginals[states[target]] = weights / weights.sum(axis=1, keepdims=True)

    def restore_beliefs(
        self, result: Beliefs, solver: Callable[..., Beliefs], options: Options
    ) -> Beliefs:
        """Return the part of `result`, which came from `solver`, that concerns `model`."""
        options = dataclasses.replace(options, warm_start=None)
        source = result.factor_source and _FactorBeliefs(
            self, result.factor_source, solver, options
        )
        if not self.has_auxiliaries:
            return dataclasses.replace(result, factor_source=source)
        model, diagnostics = self.model, dict(result.diagnostics)
        for key, size in (
            ("edge_weights", model.n_factors),
            ("standard_errors", len(model.log_unary)),
        ):
            if key in diagnostics:
                diagnostics[key] = diagnostics[key][:size]
        return dataclasses.replace(
            result,
            marginals=Marginals(model, result.marginals.flat[: len(model.log_unary)]),
            diagnostics=diagnostics,
            factor_source=source,
            state=DecomposedState(self.dense_model, result),
        )

    def restore_map_result(
        self, result: MapResult, warm_start: Beliefs | MapResult | None
    ) -> MapResult:
        """Return the part of `result` that concerns `model`, with a bound that holds for it."""
        if not self.has_auxiliaries:
            return result
        model, assignment = self.model, result.assignment[: self.model.n_variables]
        log_value = model.log_value(assignment)
        if warm_start is not None and self.sum_only:
            assignment = max(assignment, get_assignment(model, warm_start), key=model.log_value)
            log_value = model.log_value(assignment)
        return dataclasses.replace(
            result,
            assignment=assignment,
            log_value=log_value,
            bound=max(log_value, result.bound + self._count_log_extensions()),
            state=DecomposedState(self.dense_model, result),
        )

    def _count_log_extensions(self) -> float:
        """Return a bound on the log number of an assignment's feasible extensions.

        A true noisy-OR has one for each cause that can be the first to succeed.
        """
        model, total = self.model, 0.0
        for group, _, _ in self._iterate_subgraphs() if self.sum_only else ():
            if isinstance(group.definition, NoisyOrFactor):
                true_outputs = model.log_unary[model.state_offsets[group.variables[:, -1]] + 1]
                total += np.count_nonzero(true_outputs > -np.inf) * math.log(len(group.shape))
        return total


@dataclass(frozen=True, eq=False)
class _FactorBeliefs:
    """The ``factor_source`` for a structured model, from the `source` of its decomposition.

    The beliefs of a subgraph's factors do not determine the joint belief of its variables, which
    other factors can couple. So `solver` runs again, with one table in place of that subgraph.
    """

    decomposed: DecomposedModel
    source: Callable[[int], Floats]
    solver: Callable[..., Beliefs]
    options: Options

    def __call__(self, factor: int) -> Floats:
        model = self.decomposed.model
        factor = range(model.n_factors)[factor]
        if np.array_equal(model.scope(factor), self.decomposed.dense_model.scope(factor)):
            return self.source(factor)
        model = model.replace_factors({factor: model.log_table(factor)}, log=True)
        decomposed = dataclasses.replace(self.decomposed, model=model)
        return decomposed.solve(
            self.solver, self.options, Deadline(self.options.time_limit)
        ).factor_belief(factor)

    def compute_all(self) -> Floats:
        """Return the concatenated beliefs of all factors."""
        if not self.decomposed.has_auxiliaries:
            return collect_factor_beliefs(self.source, self.decomposed.model.n_factors)
        return self.solver(
            dataclasses.replace(self.decomposed.model), self.options
        ).compute_factor_beliefs()

    def compute_dense(self) -> Floats:
        """Return the concatenated beliefs of the factors that are not structured."""
        dense_model = self.decomposed.dense_model
        factors = self.decomposed.model.get_factor_set().dense_factors
        offsets = compute_entry_offsets(dense_model)
        entries = expand_ranges(offsets[factors], compute_sizes(offsets)[factors])
        return collect_factor_beliefs(self.source, dense_model.n_factors)[entries]
