"""Log Z, its gradient and its Hessian-vector products, for a batch of potentials."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import ImpossibleEvidenceError, InvalidOptionError
from semx.factors.evidence import clamp_states
from semx.factors.model import FactorModel
from semx.factors.table_entries import compute_local_entries
from semx.inference.backends import ConfiguredBackend
from semx.inference.differentiable.junction_tree import differentiate_exact_marginals
from semx.inference.differentiable.outputs import check_feasible
from semx.inference.differentiable.table_counts import compute_table_counts
from semx.inference.options import Options
from semx.inference.results import Beliefs, ConvergenceWarning
from semx.inference.runtime.threads import map_on_threads
from semx.inference.tabular.batch import BatchSolver


class Potentials(NamedTuple):
    """The structure of a dense `model`, with a row of potentials per sample or one shared row."""

    model: FactorModel
    log_unary: Floats
    log_tables: Floats
    batch_size: int
    needs_table_counts: bool

    def get_sample(self, sample: int) -> tuple[Floats, Floats]:
        """Return the unaries and the tables of `sample`."""
        unary, tables = self.log_unary, self.log_tables
        return unary[sample % len(unary)], tables[sample % len(tables)]

    def broadcast_rows(self, row_count: int) -> tuple[Floats, Floats]:
        """Return views of the unaries and the tables with `row_count` rows."""
        unary, tables = self.log_unary, self.log_tables
        return (
            np.broadcast_to(unary, (row_count, unary.shape[1])),
            np.broadcast_to(tables, (row_count, tables.shape[1])),
        )


class Solution(NamedTuple):
    """Each sample's log Z, which may be -inf, and its gradient for the unaries and the tables.

    ``table_counts`` has no columns unless they are needed. Exact solutions have no ``beliefs``.
    """

    log_z: Floats
    marginals: Floats
    table_counts: Floats
    beliefs: Sequence[Beliefs] = ()

    def describe_unconverged(self) -> str | None:
        """Return which runs did not converge, if any."""
        methods = [result.method for result in self.beliefs if not result.converged]
        if not methods:
            return None
        return f"{methods[0]} did not converge on {len(methods)} of {len(self.beliefs)} samples"

    def check_converged(self) -> None:
        """Raise `InvalidOptionError` unless the beliefs are the gradient of log Z."""
        if description := self.describe_unconverged():
            raise InvalidOptionError(
                f"{description}, so the gradient would be wrong; raise max_iter or tol, or use "
                "method 'ctrw', which converges on every model"
            )


class ExactSolver:
    """Runs one junction tree on all samples at once."""

    def __init__(self, potentials: Potentials, backend: ConfiguredBackend) -> None:
        self._potentials, self.options = potentials, Options(**backend.settings)
        unary, tables = potentials.log_unary, potentials.log_tables
        self._arrays = (
            unary[0] if len(unary) == 1 else unary,
            tables[0] if len(tables) == 1 else tables,
        )

    def solve_rows(self, states: Ints) -> Solution:
        """Solve each sample with its row of `states` as evidence; -1 is unobserved."""
        needs_counts = self._potentials.needs_table_counts
        solver = BatchSolver(self._potentials.model, states, self.options)
        log_z, marginals, counts = solver.compute_marginals(
            *self._arrays, table_counts="rows" if needs_counts else None
        )
        return Solution(log_z, marginals, counts if needs_counts else np.empty((len(states), 0)))

    def differentiate_marginals(self, _: Solution, gradient: Floats) -> tuple[Floats, Floats]:
        """Return the gradient of ``(gradient * marginals).sum()`` for the unaries and tables."""
        arrays = self._potentials.broadcast_rows(len(gradient))
        return differentiate_exact_marginals(
            self._potentials.model, self.options, *arrays, gradient
        )

    def find_assignments(self) -> Ints:
        """Return each sample's most probable assignment."""
        model = self._potentials.model
        states = np.full((self._potentials.batch_size, model.n_variables), -1)
        solver = BatchSolver(model, states, self.options)
        assignments, log_values = solver.find_assignments(*self._arrays)
        check_feasible(log_values)
        return assignments


class ApproximateSolver:
    """Runs a variational method on each sample. It has the methods of `ExactSolver`."""

    def __init__(self, potentials: Potentials, backend: ConfiguredBackend) -> None:
        self._potentials, self._name = potentials, backend.name
        self.options = Options(**backend.settings)
        settings = {key: value for key, value in backend.settings.items() if key != "threads"}
        self._backend = ConfiguredBackend(backend.backend, settings, backend.name)

    def solve_rows(self, states: Ints) -> Solution:
        """Solve each sample with its row of `states` as evidence; -1 is unobserved."""
        potentials, model = self._potentials, self._potentials.model
        options = Options(threads=max(1, self.options.threads // max(1, len(states))))
        solution = _allocate_solution(potentials, len(states))

        def solve_sample(sample: int) -> Beliefs:
            log_unary, log_tables = potentials.get_sample(sample)
            log_unary = clamp_states(model.cardinalities, log_unary, states[sample])
            network = model.replace_potentials(log_unary, log_tables)
            try:
                beliefs = self._backend.infer(network, options)
            except ImpossibleEvidenceError as error:
                raise ImpossibleEvidenceError(f"sample {sample}: {error}") from None
            solution.log_z[sample] = beliefs.log_z
            solution.marginals[sample] = beliefs.marginals.flat
            if potentials.needs_table_counts:
                solution.table_counts[sample] = compute_table_counts(network, beliefs)
            return beliefs

        solution = solution._replace(beliefs=self._map_samples(solve_sample, len(states)))
        if self.options.tol > 0 and (description := solution.describe_unconverged()):
            warnings.warn(description, ConvergenceWarning, stacklevel=2)
        return solution

    def differentiate_marginals(
        self, solution: Solution, gradient: Floats
    ) -> tuple[Floats, Floats]:
        """Return the gradient of ``(gradient * marginals).sum()`` for the unaries and tables."""
        if self._name == "mean-field":
            raise InvalidOptionError(
                "the marginals of method 'mean-field' are not differentiable, only its log Z; use "
                "'ctrw', 'trbp', 'bp' or 'exact'"
            )
        # scipy's solvers are slow to import.
        from semx.inference.differentiable.linear_response import LinearResponse

        response = LinearResponse(self._potentials.model)
        table_gradient = np.empty((len(gradient), self._potentials.log_tables.shape[1]))
        unary_gradient = np.empty_like(gradient)

        def differentiate_sample(sample: int) -> None:
            unary_gradient[sample], table_gradient[sample] = response.differentiate_marginals(
                solution.beliefs[sample], gradient[sample]
            )

        self._map_samples(differentiate_sample, len(gradient))
        return unary_gradient, table_gradient

    def _map_samples[Result](self, function: Callable[[int], Result], count: int) -> list[Result]:
        return map_on_threads(function, range(count), self.options.threads)


def evaluate_assignments(potentials: Potentials, states: Ints) -> Solution:
    """Return the `Solution` for fully observed `states`, which needs no inference."""
    model, rows = potentials.model, np.arange(len(states))[:, None]
    log_unary, log_tables = potentials.broadcast_rows(len(states))
    state_indices = model.state_offsets[:-1] + states
    entries = model.table_starts + compute_local_entries(model, states)
    solution = _allocate_solution(potentials, len(states))
    solution.log_z[:] = log_unary[rows, state_indices].sum(axis=1)
    solution.log_z[:] += (log_tables[rows, entries] * model.strengths).sum(axis=1)
    solution.marginals[rows, state_indices] = 1
    if potentials.needs_table_counts:
        np.add.at(solution.table_counts, (rows, entries), model.strengths[None])
    return solution


def _allocate_solution(potentials: Potentials, row_count: int) -> Solution:
    entry_count = potentials.log_tables.shape[1] * potentials.needs_table_counts
    marginals = np.zeros((row_count, potentials.log_unary.shape[1]))
    return Solution(np.zeros(row_count), marginals, np.zeros((row_count, entry_count)))
