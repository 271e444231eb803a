"""Queries that run a backend on the model of their factors, within one time limit."""

import dataclasses
import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.model import FactorModel
from semx.factors.names import Names
from semx.inference.api import infer, infer_map
from semx.inference.backends import ConfiguredBackend, Task, configure
from semx.inference.budget import Budget
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.elimination.exact import infer_by_elimination
from semx.inference.joint import compute_joint_distribution, count_runs
from semx.inference.options import Options
from semx.inference.queries.pruning import UNOBSERVED, Observations, Query
from semx.inference.results import Beliefs, ConvergenceWarning, MapResult
from semx.inference.search.feasibility import find_feasible_assignment

# The fraction of a time limit for all runs of a chain rule. The rest covers the last overrun.
CHAIN_RULE_TIME_FRACTION = 0.9
# The options that also apply to a method that replaces the selected one.
_SHARED_SETTINGS = ("memory_limit", "seed")


@dataclass(eq=False)
class Submodel:
    """A model with evidence, and the backend's ``beliefs`` once it has run.

    ``variables`` has the index in the network of each of the model's variables, ascending.
    """

    key: Hashable
    model: FactorModel
    variables: Ints
    beliefs: Beliefs | None = None


class BackendRunner:
    """Runs a backend on parts of one network. Consecutive queries on one part share a run."""

    def __init__(self, backend: ConfiguredBackend, n_jobs: int | None, names: Names) -> None:
        self.backend, self.n_jobs, self._names = backend, n_jobs, names
        self.allows_pruning = allows_pruning(backend)
        self._last_submodel: Submodel | None = None
        # The last submodel before its evidence, which queries with other states reuse.
        self._last_extraction: Submodel | None = None

    def get_submodel(self, observations: Observations, factors: Ints | None = None) -> Submodel:
        """Return the model of `factors`, or of all factors, with the evidence in its unaries."""
        factor_count = observations.network.factor_count - len(observations.likelihoods)
        if factors is None or not self.allows_pruning:
            factors = np.arange(factor_count)
        factors = factors[factors < factor_count]
        key, submodel = (factors.tobytes(), observations.get_value_key()), self._last_submodel
        if submodel is not None and submodel.key == key:
            return submodel
        extraction = self._last_extraction
        if extraction is None or extraction.key != key[0]:
            extraction = Submodel(key[0], *observations.network.extract_model(factors, self._names))
            self._last_extraction = extraction
        variables = extraction.variables
        model = self._apply_evidence(extraction.model, variables, observations)
        for variable, likelihood in observations.likelihoods:
            name = self._names.variables[variable]
            if model.names.find_variable_index(name) is not None:
                model = model.condition(virtual_evidence={name: likelihood})
        self._last_submodel = submodel = Submodel(key, model, variables)
        return submodel

    def get_beliefs(self, submodel: Submodel, budget: Budget) -> Beliefs:
        """Return the backend's result for `submodel`."""
        if submodel.beliefs is None:
            submodel.beliefs = self._run_backend(submodel.model, budget)
        return submodel.beliefs

    def compute_marginals(self, query: Query, budget: Budget) -> list[Floats]:
        """Return each queried variable's marginal, in a new array."""
        submodel, indices = self._locate_query(query)
        marginals = self.get_beliefs(submodel, budget).marginals
        return [marginals.at(index).copy() for index in indices.tolist()]

    def find_best_states(self, query: Query, budget: Budget) -> Ints:
        """Return the most probable states of the queried variables, with the others summed out."""
        submodel, indices = self._locate_query(query)
        states = query.observations.states[submodel.variables]
        if np.count_nonzero(states == UNOBSERVED) == len(indices):
            return self.find_map(submodel.model, None, budget).assignment[indices]
        names = [self._names.variables[variable] for variable in query.variables.tolist()]
        return self.find_map(submodel.model, names, budget).assignment

    def find_map(
        self, model: FactorModel, variables: list[Hashable] | None, budget: Budget
    ) -> MapResult:
        """Solve MAP, or marginal MAP over `variables`, by the backend or else by ``auto``."""
        task: Task = "infer_map" if variables is None else "infer_marginal_map"
        backend = self.backend if self.backend.supports_task(task) else self._configure("auto")
        backend = _limit_time(backend, budget)
        return infer_map(model, backend, variables=variables, n_jobs=self.n_jobs)

    def prove_feasibility(self, query: Query, budget: Budget) -> bool:
        """Return whether a search satisfies the factors of `query`.

        Raises `ImpossibleEvidenceError` if it proves that no assignment does.
        """
        model, variables = query.observations.network.extract_model(query.factors, self._names)
        model = self._apply_evidence(model, variables, query.observations)
        return find_feasible_assignment(model, budget.deadline) is not None

    def eliminate_joint(self, query: Query, budget: Budget) -> Floats | None:
        """Return the exact joint table, as the belief of a constant factor on its variables.

        Method ``exact`` raises `IntractableError` beyond its limits. For other methods the result
        is None beyond the limits within which ``auto`` is exact.
        """
        submodel, scope = self._locate_query(query)
        model = submodel.model
        size = math.prod(model.cardinalities[scope].tolist())
        model = dataclasses.replace(
            model,
            scope_offsets=np.append(model.scope_offsets, model.scope_offsets[-1] + len(scope)),
            scope_variables=np.append(model.scope_variables, scope),
            table_starts=np.append(model.table_starts, len(model.log_tables)),
            log_tables=np.append(model.log_tables, np.zeros(size)),
            strengths=np.append(model.strengths, 1.0),
        )
        beliefs: Beliefs | None
        if self.backend.name == "exact":
            beliefs = self._run_backend(model, budget)
        else:
            options = Options(**self._configure("exact").settings)
            beliefs = ModelAnalysis(model, options, budget).solve_exactly(infer_by_elimination)
        return None if beliefs is None else beliefs.factor_belief(model.n_factors - 1)

    def approximate_joint(self, query: Query, budget: Budget) -> Floats:
        """Return the joint table from the backend's beliefs: see `compute_joint_distribution`."""
        submodel, indices = self._locate_query(query)
        # Mean field's factor beliefs are only products of marginals.
        uses_factor_beliefs, scope = self.backend.name != "mean-field", indices.tolist()
        run_count = count_runs(submodel.model, scope, uses_factor_beliefs)
        chain_budget = budget.scale_time_limit(CHAIN_RULE_TIME_FRACTION)
        if budget.get_time_limit() is None or run_count == 1:
            beliefs = self.get_beliefs(submodel, budget)
        else:
            # A run with a fraction of the time limit must not answer later queries.
            beliefs = self._run_backend(
                submodel.model, chain_budget.scale_time_limit(1 / run_count)
            )
        if not uses_factor_beliefs:
            beliefs = dataclasses.replace(beliefs, factor_source=None)
        is_complete = True

        def solve_model(model: FactorModel) -> Beliefs | None:
            nonlocal run_count, is_complete
            run_count = max(1, run_count - 1)
            if chain_budget.deadline.expired():
                is_complete = False
                return None
            return self._run_backend(model, chain_budget.scale_time_limit(1 / run_count))

        joint = compute_joint_distribution(submodel.model, scope, beliefs, solve_model)
        if not is_complete:
            message = "time_limit expired, so part of the joint table is a product of marginals"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return joint

    def _locate_query(self, query: Query) -> tuple[Submodel, Ints]:
        """Return the submodel of `query`, and the indices in it of the queried variables."""
        submodel = self.get_submodel(query.observations, query.factors)
        return submodel, submodel.variables.searchsorted(query.variables)

    def _apply_evidence(
        self, model: FactorModel, variables: Ints, observations: Observations
    ) -> FactorModel:
        """Condition the `model` of the network's `variables` on their observed states."""
        names, states = self._names, observations.states
        evidence = {
            names.variables[variable]: names.get_state_names(variable)[states[variable]]
            for variable in variables[states[variables] != UNOBSERVED].tolist()
        }
        return model.condition(evidence)

    def _run_backend(self, model: FactorModel, budget: Budget) -> Beliefs:
        return infer(model, _limit_time(self.backend, budget), n_jobs=self.n_jobs)

    def _configure(self, method: str) -> ConfiguredBackend:
        settings = self.backend.settings
        return configure(
            method, **{key: settings[key] for key in _SHARED_SETTINGS if key in settings}
        )


def allows_pruning(backend: ConfiguredBackend) -> bool:
    """Test whether no option of `backend` has an item for each variable or factor of a network."""
    edge_weights = backend.settings.get("edge_weights", "auto")
    return backend.settings.get("warm_start") is None and isinstance(edge_weights, (str, Real))


def _limit_time(backend: ConfiguredBackend, budget: Budget) -> ConfiguredBackend:
    """Return `backend` with the remaining time of `budget` as its ``time_limit``."""
    if (time_limit := budget.get_time_limit()) is None:
        return backend
    return dataclasses.replace(backend, settings={**backend.settings, "time_limit": time_limit})
