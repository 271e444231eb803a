"""A batch of models that share a structure, on numpy arrays, with gradients."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import InvalidModelError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.factors.structured_factor import MAX_EXPANDED_ENTRIES
from semx.factors.table_entries import drop_structured_factors
from semx.factors.validation import check_log_potentials, to_float_array, validate_strengths
from semx.inference.api import infer_map
from semx.inference.backends import configure
from semx.inference.differentiable.outputs import (
    Gradients,
    Output,
    check_feasible,
    validate_labels,
)
from semx.inference.differentiable.solvers import (
    ApproximateSolver,
    ExactSolver,
    Potentials,
    Solution,
    evaluate_assignments,
)

# The methods whose beliefs are the gradient of their log Z.
DIFFERENTIABLE_METHODS = ("exact", "ctrw", "trbp", "bp", "mean-field")

type Shape = tuple[int, ...]


class ModelBatch:
    """The numerical core of `ModelDistribution`, which documents the parameters and the methods.

    Gradients are for `log_unary` and `log_tables`.
    """

    def __init__(
        self,
        model: FactorModel,
        log_unary: ArrayLike | None = None,
        log_tables: ArrayLike | None = None,
        method: str = "exact",
        **options: Any,
    ) -> None:
        if not isinstance(model, FactorModel):
            raise InvalidModelError(f"model must be a FactorModel, got {type(model).__name__}")
        _check_method(method, options)
        self._model, self._method = model, method
        # Deterministic auxiliary variables would freeze mean field.
        table_limit = {"max_table_size": MAX_EXPANDED_ENTRIES} if method == "mean-field" else {}
        dense = model.decompose(sum_only=True, **table_limit)
        self._inputs = (
            _Input(log_unary, "log_unary", _list_unary_shapes(model)),
            _Input(log_tables, "log_tables", _list_table_shapes(drop_structured_factors(model))),
        )
        sizes = {len(item.rows) for item in self._inputs} - {1}
        if len(sizes) > 1:
            raise InvalidModelError(
                "log_unary and log_tables must have the same batch size, got "
                f"{len(self._inputs[0].rows)} and {len(self._inputs[1].rows)}"
            )
        self._potentials = potentials = Potentials(
            dense,
            self._inputs[0].add_to(dense.log_unary),
            self._inputs[1].add_to(dense.log_tables),
            max(sizes, default=1),
            log_tables is not None,
        )
        if (dense.strengths != 1).any():
            validate_strengths(dense.strengths, dense.n_factors, potentials.log_tables)
        solver_type = ExactSolver if method == "exact" else ApproximateSolver
        self._solver = solver_type(potentials, configure(method, **options))

    def compute_log_z(self) -> Output:
        """Return each sample's log partition function."""
        solution = self._solution
        return Output(solution.log_z.copy(), lambda weights: self._weight_counts(solution, weights))

    def compute_marginals(self) -> Output:
        """Return each sample's marginals, shaped as its unaries."""
        solution, unary = self._solution, self._inputs[0]

        def compute_gradients(gradient: Floats) -> Gradients:
            solution.check_converged()
            rows = np.zeros_like(solution.marginals)
            rows[:, : unary.size] = gradient.reshape(len(rows), unary.size)
            rows[solution.marginals == 0] = 0
            return self._reduce_gradients(*self._solver.differentiate_marginals(solution, rows))

        marginals = solution.marginals[:, : unary.size].copy()
        return Output(marginals.reshape(len(marginals), *unary.sample_shape), compute_gradients)

    def compute_nll(self, labels: ArrayLike) -> Output:
        """Return each sample's negative log-likelihood of `labels`."""
        model, potentials, solution = self._model, self._potentials, self._solution
        # If all potentials are shared, any number of samples has the same distribution.
        shape = -1 if potentials.batch_size == 1 else potentials.batch_size, model.n_variables
        rows = validate_labels(labels, shape, model.cardinalities)
        states = np.full((len(rows), potentials.model.n_variables), -1)
        states[:, : model.n_variables] = rows
        if states.min(initial=0) < 0:
            clamped = self._solver.solve_rows(states)
        else:
            clamped = evaluate_assignments(potentials, states)
        check_feasible(clamped.log_z, "the labeling")

        def compute_gradients(weights: Floats) -> Gradients:
            solution.check_converged()
            clamped.check_converged()
            return self._reduce_gradients(
                weights[:, None] * (solution.marginals - clamped.marginals),
                weights[:, None] * (solution.table_counts - clamped.table_counts),
            )

        return Output(solution.log_z - clamped.log_z, compute_gradients)

    def decode(self) -> Ints:
        """Return each sample's most probable assignment: by method ``auto``, unless ``exact``."""
        model, potentials = self._model, self._potentials
        if isinstance(self._solver, ExactSolver) and model.structured is None:
            return self._solver.find_assignments()
        unary, tables = self._inputs
        models = [
            model.replace_potentials(log_unary[: unary.size], log_tables[: tables.size])
            for log_unary, log_tables in map(potentials.get_sample, range(potentials.batch_size))
        ]
        method = "exact" if self._method == "exact" else "auto"
        results = infer_map(models, method, n_jobs=self._solver.options.threads)
        assignments = np.array([result.assignment for result in results], np.int64)
        return assignments.reshape(len(models), model.n_variables)

    @cached_property
    def _solution(self) -> Solution:
        potentials = self._potentials
        states = np.full((potentials.batch_size, potentials.model.n_variables), -1)
        solution = self._solver.solve_rows(states)
        check_feasible(solution.log_z)
        return solution

    def _weight_counts(self, solution: Solution, weights: Floats) -> Gradients:
        solution.check_converged()
        return self._reduce_gradients(
            weights[:, None] * solution.marginals, weights[:, None] * solution.table_counts
        )

    def _reduce_gradients(self, unary_rows: Floats, table_rows: Floats) -> Gradients:
        unary, tables = self._inputs
        return unary.reduce_gradient(unary_rows), tables.reduce_gradient(table_rows)


class _Input:
    """An optional array of log-potentials, as one row for each sample or one shared row.

    A sample has one of `shapes`, the first of which is flat.
    """

    def __init__(self, values: ArrayLike | None, name: str, shapes: list[Shape]) -> None:
        self.size, self.sample_shape = shapes[0][0], shapes[0]
        self.rows = np.zeros((1, self.size))
        self._shape = None
        if values is None:
            return
        array = to_float_array(values, name)
        self._shape = array.shape
        is_batch = array.shape[1:] in shapes
        if not is_batch and array.shape not in shapes:
            raise InvalidModelError(
                f"{name} must have shape {' or '.join(map(str, shapes))}, after an optional batch "
                f"axis; got {array.shape}"
            )
        check_log_potentials(array, name)
        self.sample_shape = array.shape[1:] if is_batch else array.shape
        self.rows = array.reshape(len(array) if is_batch else 1, self.size)

    def add_to(self, base: Floats) -> Floats:
        """Return `base` for each row, with the row added to its start."""
        totals = base[None].repeat(len(self.rows), axis=0)
        totals[:, : self.size] += self.rows
        return totals

    def reduce_gradient(self, rows: Floats) -> Floats | None:
        """Convert a gradient with a row for each sample to the shape of the array."""
        if self._shape is None:
            return None
        rows = rows[:, : self.size]
        return (rows.sum(axis=0) if len(self.rows) == 1 else rows).reshape(self._shape)


def _list_unary_shapes(model: FactorModel) -> list[Shape]:
    state_counts = np.unique(model.cardinalities).tolist()
    return [model.log_unary.shape, *[(model.n_variables, *state_counts)] * (len(state_counts) == 1)]


def _list_table_shapes(model: FactorModel) -> list[Shape]:
    """Return the flat shape and, if all tables have one shape, that of their stack."""
    shapes: list[Shape] = [model.log_tables.shape]
    arities = model.arities
    if not model.n_factors or arities.min() != arities.max() or not arities[0]:
        return shapes
    table_shapes = model.cardinalities[model.scope_variables].reshape(model.n_factors, -1)
    shape = tuple(table_shapes[0].tolist())
    table_count, remainder = divmod(model.log_tables.size, math.prod(shape))
    if (table_shapes != shape).any() or remainder or (model.table_starts % math.prod(shape)).any():
        return shapes
    return list(dict.fromkeys([*shapes, (table_count, *shape), *[shape] * (table_count == 1)]))


def _check_method(method: str, options: dict[str, Any]) -> None:
    if not isinstance(method, str) or method not in DIFFERENTIABLE_METHODS:
        raise InvalidOptionError(
            f"method must be one of {', '.join(DIFFERENTIABLE_METHODS)}, whose beliefs are the "
            f"gradient of their log Z; got {method!r}"
        )
    edge_weights = options.get("edge_weights")
    if isinstance(edge_weights, str) and edge_weights == "optimised":
        raise InvalidOptionError(
            "edge_weights='optimised' depends on the potentials and is not differentiated; pass "
            "the edge_weights in the diagnostics of an earlier result"
        )
