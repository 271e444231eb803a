"""The factors that a query depends on.

A CPD is barren, and sums to 1, unless its variable is an ancestor of a queried or observed one
(Shachter 1986). Of the other factors, only those connected to a queried variable through unobserved
variables affect the answer. The rest are constants, and matter only if their product is zero.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.errors import ImpossibleEvidenceError
from semx.inference.graph.union_find import find_root
from semx.inference.queries.network import Likelihoods, Network
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel

# The state of a variable without evidence.
UNOBSERVED = -1
# A factor is barren until it is reached, and then pending until it is classified.
_BARREN, _PENDING, _CLASSIFIED = range(3)


class Observations:
    """``{variable: state}`` evidence by index, and the network with a factor for each likelihood.

    ``states`` has each variable's observed state, or `UNOBSERVED`.
    """

    __slots__ = ("evidence", "likelihoods", "network", "states")

    def __init__(
        self, network: Network, evidence: dict[int, int], likelihoods: Likelihoods
    ) -> None:
        self.network = network.append_likelihoods(likelihoods) if likelihoods else network
        self.evidence, self.likelihoods = evidence, likelihoods
        self.states = states = np.empty(len(network.cardinalities), np.int64)
        states.fill(UNOBSERVED)
        for variable, state in evidence.items():
            states[variable] = state

    def get_pattern_key(self) -> Hashable:
        """Return a key that is equal for evidence on the same variables."""
        return frozenset(self.evidence), *[variable for variable, _ in self.likelihoods]

    def get_value_key(self) -> Hashable:
        """Return a key that is equal for equal evidence."""
        likelihoods = [(variable, table.tobytes()) for variable, table in self.likelihoods]
        return frozenset(self.evidence.items()), tuple(likelihoods)


@dataclass(slots=True, eq=False)
class Query:
    """Unobserved ``variables``, and the indices of the factors that their distribution needs.

    Attributes
    ----------
    factors : int64 array
        Their product is proportional to the distribution.
    constraints : int64 array
        Other factors, whose product is zero everywhere if they make the evidence impossible.
    dependencies : int64 array
        All factors that are not barren. An edit to any other factor cannot change the query.
    """

    observations: Observations
    variables: Ints
    factors: Ints
    constraints: Ints
    dependencies: Ints

    @classmethod
    def from_variables(cls, observations: Observations, variables: list[int]) -> Query:
        """Prune the network of `observations` for a query on `variables`."""
        network, states = observations.network, observations.states
        indices = np.array(variables, np.int64)
        rows = np.empty((5, max(len(network.scope_offsets), len(states) + 1)), np.int64)
        counts = _classify_factors(network, states, indices, rows)
        return cls(
            observations, indices, rows[0, : counts[0]], rows[1, : counts[1]], rows[2, : counts[2]]
        )

    def get_run_key(self) -> Hashable:
        """Return a key that is equal for queries with the same factors and evidence."""
        return self.factors.tobytes(), self.observations.get_value_key()

    def get_feasibility_query(self) -> Query:
        """Return a query for the sum of the product of the ``constraints``."""
        empty = self.variables[:0]
        return Query(self.observations, empty, self.constraints, empty, self.dependencies)

    def split(self) -> Iterator[Query]:
        """Yield a query for each variable."""
        for variable in self.variables.tolist():
            yield Query.from_variables(self.observations, [variable])


def make_impossible_error() -> ImpossibleEvidenceError:
    """Return the error for a query whose factors have a product of zero everywhere."""
    return ImpossibleEvidenceError("the model and its evidence leave no possible assignment")


@nonallocating_kernel
def _classify_factors(
    network: Network, states: Ints, variables: Ints, rows: Ints
) -> tuple[int, int, int]:
    """Fill the first three `rows` with the factor lists of `Query`, and return their lengths."""
    _, scope_offsets, scope_variables, _, _, cpd_indices, cpd_count = network
    factor_count, query_node = len(scope_offsets) - 1, len(states)
    relevant, constraints, dependencies, statuses = rows[0], rows[1], rows[2], rows[3]
    dependency_count = relevant_count = constraint_count = 0
    # A disjoint-set forest of the variables, and of a last node for the query.
    parents = rows[4]
    for index in range(len(parents)):
        statuses[index], parents[index] = _BARREN, index
    for variable in variables:
        parents[variable] = query_node
    for factor in range(factor_count):
        is_seed = factor >= cpd_count
        if not is_seed:
            child = scope_variables[scope_offsets[factor]]
            is_seed = states[child] != UNOBSERVED or parents[child] == query_node
        if is_seed:
            statuses[factor], dependencies[dependency_count] = _PENDING, factor
            dependency_count += 1
    seed_count, index = dependency_count, 0
    while index < dependency_count:
        factor, root = dependencies[index], -1
        for slot in range(scope_offsets[factor], scope_offsets[factor + 1]):
            variable = scope_variables[slot]
            if states[variable] == UNOBSERVED:
                other_root = find_root(parents, variable)
                # The largest index becomes the root, so the query's node is always one.
                if root >= 0:
                    parents[min(root, other_root)] = max(root, other_root)
                root, cpd = max(root, other_root), cpd_indices[variable]
                if cpd >= 0 and statuses[cpd] == _BARREN:
                    statuses[cpd], dependencies[dependency_count] = _PENDING, cpd
                    dependency_count += 1
        index += 1
    for factor in range(factor_count):
        if statuses[factor] == _PENDING:
            for slot in range(scope_offsets[factor], scope_offsets[factor + 1]):
                if find_root(parents, scope_variables[slot]) == query_node:
                    statuses[factor], relevant[relevant_count] = _CLASSIFIED, factor
                    relevant_count += 1
                    break
    # A positive factor excludes nothing, and a positive CPD makes its variable independent of its
    # ancestors' support. So the search for zeros starts at the seeds, and stops at such factors.
    for factor in dependencies[:seed_count]:
        if statuses[factor] == _PENDING and _has_zero(network, states, factor):
            statuses[factor], constraints[constraint_count] = _CLASSIFIED, factor
            constraint_count += 1
    index = 0
    while index < constraint_count:
        for slot in range(scope_offsets[constraints[index]], scope_offsets[constraints[index] + 1]):
            cpd = cpd_indices[scope_variables[slot]]
            if cpd >= 0 and statuses[cpd] == _PENDING:
                statuses[cpd] = _CLASSIFIED
                if _has_zero(network, states, cpd):
                    constraints[constraint_count] = cpd
                    constraint_count += 1
        index += 1
    return relevant_count, constraint_count, dependency_count


@inline_jitable
def _has_zero(network: Network, states: Ints, factor: int) -> bool:
    """Test the entries of `factor` that agree with the evidence on its leading variables."""
    cardinalities, scope_offsets, scope_variables, table_offsets, values, _, _ = network
    start = table_offsets[factor]
    size = table_offsets[factor + 1] - start
    for slot in range(scope_offsets[factor], scope_offsets[factor + 1]):
        variable = scope_variables[slot]
        if states[variable] == UNOBSERVED:
            break
        size //= cardinalities[variable]
        start += states[variable] * size
    for entry in range(start, start + size):  # noqa: SIM110 (numba has no generator expressions)
        if values[entry] == 0:
            return True
    return False
