"""A pgmpy network, converted for queries."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any

from semx.factors.model import FactorModel, VirtualEvidence
from semx.factors.pgmpy_conversion import CPD_SUM_TOLERANCE, NetworkSnapshot
from semx.inference.api import resolve_variables
from semx.inference.backends import ConfiguredBackend
from semx.inference.pgmpy_engines import arguments
from semx.inference.queries.backend_runs import BackendRunner
from semx.inference.queries.network import Network, is_valid_network
from semx.inference.queries.pruning import Observations, Query
from semx.inference.queries.solver import QuerySolver


class CompiledNetwork:
    """A validated snapshot of a network, with its arrays and the solver that caches its plans."""

    def __init__(
        self, snapshot: NetworkSnapshot, backend: ConfiguredBackend, n_jobs: int | None
    ) -> None:
        self.snapshot = snapshot
        flat = snapshot.flatten()
        self.names = flat.names
        self._network = Network.from_arrays(
            flat.names.cardinalities, *flat[1:], snapshot.is_bayesian
        )
        if not is_valid_network(self._network, CPD_SUM_TOLERANCE):
            self._convert_snapshot()  # The slower conversion raises an error that names the factor.
        self.solver = QuerySolver(BackendRunner(backend, n_jobs, self.names))

    @cached_property
    def factor_model(self) -> FactorModel:
        """The snapshot as a model."""
        return self._convert_snapshot()

    def make_query(
        self,
        variables: Iterable[Hashable] | None,
        evidence: arguments.EvidenceLike,
        virtual_evidence: VirtualEvidence | list[Any],
    ) -> Query:
        """Validate the arguments, and prune. If `variables` is None, all unobserved are queried."""
        names = self.names
        states = arguments.resolve_evidence(names, evidence)
        if variables is None:
            indices = [index for index in range(len(names.variables)) if index not in states]
        else:
            indices = resolve_variables(names, variables, states)
        likelihoods = (
            arguments.resolve_likelihoods(names, virtual_evidence) if virtual_evidence else ()
        )
        observations = Observations(self._network, states, likelihoods)
        return Query.from_variables(observations, indices)

    def is_current(self, network: Any, query: Query) -> bool:
        """Test whether the part of `network` that `query` depends on equals the snapshot."""
        if not (self.snapshot.is_bayesian and self.solver.runner.allows_pruning):
            return self.snapshot.matches(network)
        dependencies = query.dependencies
        if query.observations.likelihoods:
            dependencies = dependencies[dependencies < self._network.factor_count]
        return self.snapshot.matches(network, dependencies.tolist())

    def _convert_snapshot(self) -> FactorModel:
        return FactorModel.from_flat(**self.snapshot.to_flat_arguments())
