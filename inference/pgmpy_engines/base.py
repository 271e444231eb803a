"""pgmpy's inference interface on any backend."""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from pgmpy.factors.discrete import DiscreteFactor
from pgmpy.models import DiscreteBayesianNetwork

from semx.factors.errors import InvalidEvidenceError, InvalidModelError
from semx.factors.model import FactorModel
from semx.factors.pgmpy_building import build_discrete_factor
from semx.factors.pgmpy_conversion import NetworkSnapshot, find_ancestors
from semx.inference.backends import Method, configure
from semx.inference.pgmpy_engines.arguments import (
    EvidenceLike,
    VirtualEvidenceLike,
    check_elimination_order,
    is_heuristic,
    to_list,
)
from semx.inference.pgmpy_engines.cliques import CliqueMethods
from semx.inference.pgmpy_engines.compiled_network import CompiledNetwork
from semx.inference.pgmpy_engines.frames import FrameMethods
from semx.inference.queries.backend_runs import allows_pruning
from semx.inference.queries.pruning import Query
from semx.inference.results import Beliefs
from semx.inference.runtime.threads import get_thread_count

# pgmpy 1.1 imports one of its deprecated modules here, and users cannot act on the warning.
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    from pgmpy.inference import Inference


# A larger Bayesian network is converted on demand, and only in part for the first query.
MAX_EAGER_NODE_COUNT = 50
# The types of a positional ``joint`` or ``show_progress``. A bool is an int.
_FLAG_TYPES = (int, np.bool_)


class BackendInference(CliqueMethods, FrameMethods, Inference):
    """pgmpy's inference interface on a semx backend. A subclass only sets `method`.

    It has the public methods of ``VariableElimination`` and ``BeliefPropagation``. A query solves
    only the part of the network that it depends on, and any edit to that part takes effect.

    Parameters
    ----------
    model : DiscreteBayesianNetwork, DiscreteMarkovNetwork, FactorGraph or JunctionTree
    n_jobs : int, optional
    **options
        As for `infer`. ``time_limit`` applies to each query as a whole.
    """

    method: ClassVar[Method]

    def __init__(self, model: Any, n_jobs: int | None = None, **options: Any) -> None:
        # Not Inference.__init__: its check_model rejects valid networks and accepts NaN.
        self.model = model
        self._backend = configure(self.method, **options)
        if n_jobs is not None:
            get_thread_count(n_jobs)  # Validates it, since most queries never read it.
        self._n_jobs = n_jobs
        self._compiled: CompiledNetwork | None = None
        self.clique_beliefs, self.sepset_beliefs = {}, {}
        is_bayesian = isinstance(model, DiscreteBayesianNetwork)
        if not (is_bayesian and len(model) == len(model.cpds) > MAX_EAGER_NODE_COUNT):
            self._compile_network()

    def __getstate__(self) -> dict[str, Any]:
        # Copies of the cached arrays would be writable, so numba would compile each kernel again.
        return vars(self) | {"_compiled": None, "_tree_cache": None}

    @property
    def factor_model(self) -> FactorModel:
        """The array form of the network in its current state."""
        return self._get_current_network().factor_model

    @property
    def variables(self) -> list[Hashable]:
        """The network's variables."""
        return list(self._get_current_network().names.variables)

    def run(
        self, evidence: EvidenceLike = None, virtual_evidence: VirtualEvidenceLike = None
    ) -> Beliefs:
        """Compute every marginal and log Z. The parameters are those of `query`."""
        compiled, query = self._prepare_query(None, evidence, virtual_evidence)
        runner, budget = compiled.solver.runner, compiled.solver.start_clock()
        return runner.get_beliefs(runner.get_submodel(query.observations), budget)

    def query(
        self,
        variables: Iterable[Hashable],
        evidence: EvidenceLike = None,
        virtual_evidence: VirtualEvidenceLike = None,
        elimination_order: Any = "greedy",
        joint: bool = True,
        show_progress: bool = True,
    ) -> DiscreteFactor | dict[Hashable, DiscreteFactor]:
        """Compute the normalized distribution of `variables`.

        Parameters
        ----------
        variables : list of names
        evidence : {variable: state name} or Series, optional
            A missing value in a Series is unobserved.
        virtual_evidence : list of one-variable factors or CPDs, optional
            Likelihoods that multiply the model. A ``{variable: values}`` dict also works.
        elimination_order : str or list of names
            Validated as by ``VariableElimination``, but semx selects its own order. A bool in this
            position is `joint`, as in ``BeliefPropagation.query``.
        joint : bool
            Whether to return one joint factor, or a dict of each variable's marginal.
        show_progress : bool
            Ignored.

        Raises
        ------
        InvalidEvidenceError
            If a name is unknown, or a queried variable is observed.
        IntractableError
            If the query exceeds ``memory_limit`` or ``time_limit``.
        """
        if isinstance(elimination_order, _FLAG_TYPES):
            joint, elimination_order = bool(elimination_order), None
        if not (variables := to_list(variables, "variables")):
            raise InvalidEvidenceError("variables must contain at least one variable")
        compiled, query = self._prepare_query(
            variables, evidence, virtual_evidence, elimination_order
        )
        names, indices = compiled.names, query.variables.tolist()
        if joint:
            return build_discrete_factor(names, indices, compiled.solver.compute_joint(query))
        return {
            names.variables[index]: build_discrete_factor(names, (index,), marginal)
            for index, marginal in zip(
                indices, compiled.solver.compute_marginals(query), strict=True
            )
        }

    def map_query(
        self,
        variables: Iterable[Hashable] | None = None,
        evidence: EvidenceLike = None,
        virtual_evidence: VirtualEvidenceLike = None,
        elimination_order: Any = "MinFill",
        show_progress: bool = True,
    ) -> dict[Hashable, Hashable]:
        """Find the most probable states of `variables`, with the others summed out.

        By default these are all the unobserved variables. The parameters are those of `query`.

        Returns
        -------
        {variable: state name}
        """
        variables = to_list(variables, "variables") or None
        if isinstance(elimination_order, _FLAG_TYPES):  # BeliefPropagation's show_progress
            elimination_order = None
        compiled, query = self._prepare_query(
            variables, evidence, virtual_evidence, elimination_order
        )
        names, states = compiled.names, compiled.solver.find_best_states(query)
        return {
            names.variables[index]: names.get_state_names(index)[state]
            for index, state in zip(query.variables.tolist(), states.tolist(), strict=True)
        }

    def max_marginal(
        self,
        variables: Iterable[Hashable] | None = None,
        evidence: EvidenceLike = None,
        elimination_order: Any = "MinFill",
        show_progress: bool = True,
    ) -> float:
        """Return the largest entry of a max-marginal, as ``VariableElimination`` defines it.

        For `variables` of a Bayesian network, the pruned network is maximized over its other
        variables, and the table is normalized. Otherwise the result is the product of all factors
        at the most probable assignment. The parameters are those of `query`.
        """
        variables = to_list(variables, "variables") or None
        compiled, query = self._prepare_query(variables, evidence, None, elimination_order)
        solver = compiled.solver
        if variables and compiled.snapshot.is_bayesian:
            return float(solver.compute_max_marginal(query).max())
        budget, model = solver.start_clock(), solver.runner.get_submodel(query.observations).model
        return float(np.exp(solver.runner.find_map(model, None, budget).log_value))

    def _apply_evidence(
        self, evidence: EvidenceLike, virtual_evidence: VirtualEvidenceLike
    ) -> FactorModel:
        compiled, query = self._prepare_query(None, evidence, virtual_evidence)
        return compiled.solver.runner.get_submodel(query.observations).model

    def _compile_network(self, ancestors: set[Hashable] | None = None) -> CompiledNetwork:
        snapshot = NetworkSnapshot.from_network(self.model, ancestors)
        self._compiled = compiled = CompiledNetwork(snapshot, self._backend, self._n_jobs)
        return compiled

    def _find_ancestors(self, variables: list[Hashable], evidence: Any) -> set[Hashable] | None:
        """Return the nodes that a query depends on, or None if it needs the whole network."""
        if not allows_pruning(self._backend):
            return None
        try:
            return find_ancestors(
                self.model, [*variables, *({} if evidence is None else evidence).keys()]
            )
        except AttributeError, KeyError, TypeError:
            return None  # Validation names the invalid argument.

    def _get_current_network(self) -> CompiledNetwork:
        """Return the whole network in its current state."""
        compiled = self._compiled
        if compiled is not None and compiled.snapshot.matches(self.model):
            return compiled
        return self._compile_network()

    def _prepare_query(
        self,
        variables: list[Hashable] | None,
        evidence: EvidenceLike,
        virtual_evidence: VirtualEvidenceLike,
        elimination_order: Any = None,
    ) -> tuple[CompiledNetwork, Query]:
        """Prune the network, and convert it again if a factor that the query needs was edited."""
        if virtual_evidence is None or not isinstance(virtual_evidence, Mapping):
            virtual_evidence = to_list(virtual_evidence, "virtual_evidence")
        if variables is not None and is_heuristic(elimination_order):
            compiled = self._compiled
            try:
                if compiled is None:
                    compiled = self._compile_network(self._find_ancestors(variables, evidence))
                    return compiled, compiled.make_query(variables, evidence, virtual_evidence)
                query = compiled.make_query(variables, evidence, virtual_evidence)
                if compiled.is_current(self.model, query):
                    return compiled, query
            except InvalidEvidenceError, InvalidModelError:
                # The whole network may have the name. Otherwise it raises the error again, with
                # the factor's index in the network.
                pass
        compiled = self._get_current_network()
        query = compiled.make_query(variables, evidence, virtual_evidence)
        if variables is not None:
            check_elimination_order(compiled.names, query, elimination_order)
        return compiled, query
