"""Conversion of pgmpy's networks to flat arrays, and detection of later edits.

pgmpy's accessors and checks take time quadratic in the network's size, and its factor hash merges
equal factors. This module therefore reads the underlying lists and dicts directly.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pgmpy.factors.discrete import DiscreteFactor
from pgmpy.models import DiscreteBayesianNetwork, DiscreteMarkovNetwork, FactorGraph, JunctionTree

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import InvalidModelError
from semx.factors.names import Names

States = tuple[Hashable, ...]

# The maximum deviation of a conditional distribution's sum from 1, as in pgmpy's `check_model`.
CPD_SUM_TOLERANCE = 0.01001

_FLOAT64 = np.dtype(np.float64)


class FlatNetwork(NamedTuple):
    """A network's factors, with consecutive tables whose entries are not validated."""

    names: Names
    scope_offsets: Ints
    scope_variables: Ints
    table_offsets: Ints
    values: Floats


@dataclass(frozen=True, eq=False)
class NetworkSnapshot:
    """A copy of the data that inference reads from a network.

    Attributes
    ----------
    counts : tuple
        The network's type, and its numbers of nodes and of factors.
    nodes : list or None
        None if the snapshot has only some of the nodes.
    factor_indices, scopes, shapes, states, name_counts, parents : lists
        For each copied factor: its index in the network, its variables, the shape of its table, the
        state names of its variables, the size of its ``state_names``, and its node's predecessors.
    values : bytes
        The factors' float64 entries, which start at ``byte_offsets``.
    """

    counts: tuple[type, int, int]
    is_bayesian: bool
    nodes: list[Any] | None
    variables: list[Hashable]
    factor_indices: Sequence[int]
    scopes: list[list[Hashable]]
    shapes: list[tuple[int, ...]]
    states: list[dict[Hashable, Sequence[Hashable]]]
    name_counts: list[int]
    parents: list[dict[Hashable, Any]]
    byte_offsets: list[int]
    values: bytes

    @classmethod
    def from_network(cls, network: Any, ancestors: set[Hashable] | None = None) -> NetworkSnapshot:
        """Copy `network`, or only a set of nodes of a Bayesian network that has all their parents.

        Only the edges of a Bayesian network are validated.
        """
        variables = _get_variables(network)
        is_bayesian = isinstance(network, DiscreteBayesianNetwork)
        factors = network.cpds if is_bayesian else network.factors
        counts = type(network), len(network), len(factors)
        factor_indices: Sequence[int] = range(len(factors))
        try:
            if ancestors is not None:
                variables = [name for name in variables if name in ancestors]
                factor_indices = [
                    i for i, cpd in enumerate(factors) if cpd.variables[0] in ancestors
                ]
                factors = [factors[index] for index in factor_indices]
            tables = [np.asarray(factor.values, _FLOAT64, "C") for factor in factors]
            scopes = [factor.variables[:] for factor in factors]
            all_states = [factor.state_names for factor in factors]
            states = [
                {name: state_names[name][:] for name in scope if name in state_names}
                for scope, state_names in zip(scopes, all_states, strict=True)
            ]
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidModelError(f"factors must be tables of numbers: {error}") from None
        return cls(
            counts,
            is_bayesian,
            list(network) if ancestors is None else None,
            variables,
            factor_indices,
            scopes,
            [table.shape for table in tables],
            states,
            list(map(len, all_states)),
            _copy_parents(network._pred, variables, scopes) if is_bayesian else [],
            list(itertools.accumulate([table.nbytes for table in tables], initial=0)),
            b"".join(tables),
        )

    def matches(self, network: Any, factors: Iterable[int] | None = None) -> bool:
        """Test whether `network` equals the snapshot: entirely, or in size and these `factors`."""
        if (type(network), len(network)) != self.counts[:2]:
            return False
        live_factors = network.cpds if self.is_bayesian else network.factors
        if len(live_factors) != self.counts[2]:
            return False
        if factors is None:
            factors = range(len(self.scopes))
            if list(network) != self.nodes:
                return False
        # Every query runs this loop, so it avoids attribute lookups and allocation.
        indices, scopes, shapes, states = self.factor_indices, self.scopes, self.shapes, self.states
        name_counts, parents, offsets = self.name_counts, self.parents, self.byte_offsets
        live_parents = network._pred if self.is_bayesian else None
        asarray, has_values = np.asarray, self.values.startswith
        try:
            for index in factors:
                factor, scope = live_factors[indices[index]], scopes[index]
                table, state_names = asarray(factor.values, _FLOAT64, "C"), factor.state_names
                if not (
                    factor.variables == scope
                    and table.shape == shapes[index]
                    and has_values(table, offsets[index])
                    and (
                        state_names == states[index]
                        or (
                            len(state_names) == name_counts[index]
                            and states[index].items() <= state_names.items()
                        )
                    )
                    and (live_parents is None or live_parents[scope[0]] == parents[index])
                ):
                    return False
        except AttributeError, KeyError, TypeError, ValueError:
            return False
        return True

    def flatten(self) -> FlatNetwork:
        """Validate the names and shapes, and align every table with one order of the states."""
        chain, arities = itertools.chain.from_iterable, list(map(len, self.scopes))
        slot_names = list(chain(self.scopes))
        slot_states = list(chain(map(dict.values, self.states)))
        state_orders: dict[Hashable, Any] = dict(zip(slot_names, slot_states, strict=False))
        values = np.frombuffer(self.values)
        is_aligned = (
            state_orders.keys() == set(self.variables)
            and list(map(state_orders.get, slot_names)) == slot_states
            and list(map(len, self.shapes)) == arities
            and list(map(len, slot_states)) == list(chain(self.shapes))
            and all(slot_states)
        )
        if not is_aligned:
            state_orders, values = self._select_state_orders(), values.copy()
            self._align_states(values, state_orders)
        state_names = list(map(state_orders.__getitem__, self.variables))
        cardinalities = np.fromiter(map(len, state_names), np.int64, len(state_names))
        names = Names.from_sequences(cardinalities, self.variables, state_names)
        return FlatNetwork(
            names,
            np.fromiter(itertools.accumulate(arities, initial=0), np.int64, len(arities) + 1),
            names.get_variable_indices(slot_names),
            np.array(self.byte_offsets, np.int64) // values.itemsize,
            values,
        )

    def to_flat_arguments(self) -> dict[str, Any]:
        """Validate the structure, and return the keyword arguments of `FactorModel.from_flat`."""
        names, scope_offsets, scope_variables, _, values = self.flatten()
        for index in range(len(self.scopes) if self.is_bayesian else 0):
            if np.abs(self._get_table(values, index).sum(axis=0) - 1).max() > CPD_SUM_TOLERANCE:
                name = self.scopes[index][0]
                raise InvalidModelError(f"the CPD of {name!r} has a column that does not sum to 1")
        return {
            "cardinalities": names.cardinalities,
            "scope_offsets": scope_offsets,
            "scope_variables": scope_variables,
            "tables": values,
            "variable_names": names.variable_names,
            "state_names": names.state_names,
        }

    def _get_table(self, values: Floats, factor: int) -> Floats:
        start, stop = self.byte_offsets[factor : factor + 2]
        return values[start // values.itemsize : stop // values.itemsize].reshape(
            self.shapes[factor]
        )

    def _align_states(self, values: Floats, state_orders: dict[Hashable, States]) -> None:
        """Permute the tables in `values`, in place, to follow `state_orders`."""
        for factor, scope in enumerate(map(tuple, self.scopes)):
            for axis, name in enumerate(scope):
                axis_states = self._get_axis_states(factor, axis)
                if axis_states == state_orders[name]:
                    continue
                permutation = find_state_permutation(axis_states, state_orders[name])
                if permutation is None:
                    raise InvalidModelError(
                        f"factor {factor} over {scope!r} gives variable {name!r} the states "
                        f"{axis_states!r}, but another factor gives it {state_orders[name]!r}"
                    )
                table = self._get_table(values, factor)
                table[...] = table.take(permutation, axis)

    def _select_state_orders(self) -> dict[Hashable, States]:
        """Take each variable's state names from its CPD, else the first factor, else indices."""
        state_orders: dict[Hashable, States] = dict.fromkeys(self.variables, ())
        for factor, scope in enumerate(map(tuple, self.scopes)):
            if len(scope) != len(self.shapes[factor]):
                raise InvalidModelError(
                    f"factor {factor} over {scope!r} has values of shape {self.shapes[factor]}"
                )
            for axis, name in enumerate(scope):
                if name not in state_orders:
                    raise InvalidModelError(
                        f"factor {factor} over {scope!r} contains {name!r}, which is not a node"
                    )
                states, previous = self._get_axis_states(factor, axis), state_orders[name]
                if states == previous:
                    continue
                # The order must not depend on the CPDs of children, which a query may prune.
                is_own_cpd = self.is_bayesian and axis == 0
                if (
                    not previous
                    or _are_default_names(previous, states)
                    or (is_own_cpd and not _are_default_names(states, previous))
                ):
                    state_orders[name] = states
        for name, states in state_orders.items():
            if not states:
                raise InvalidModelError(f"variable {name!r} is in no factor, so has no states")
        return state_orders

    def _get_axis_states(self, factor: int, axis: int) -> States:
        size = self.shapes[factor][axis]
        states = tuple(self.states[factor].get(self.scopes[factor][axis]) or range(size))
        if len(states) != size:
            scope = tuple(self.scopes[factor])
            raise InvalidModelError(
                f"factor {factor} over {scope!r} has {size} values along {scope[axis]!r}, "
                f"but names {len(states)} states"
            )
        return states


def find_state_permutation(
    source_states: Sequence[Hashable], target_states: Sequence[Hashable]
) -> list[int] | None:
    """Return the index in `source_states` of each target state, or None if they do not match."""
    index_by_state = {state: index for index, state in enumerate(source_states)}
    if index_by_state.keys() == set(target_states):
        return [index_by_state[state] for state in target_states]
    is_default = _are_default_names(source_states, target_states)
    return list(range(len(source_states))) if is_default else None


def _are_default_names(states: Sequence[Hashable], named_states: Sequence[Hashable]) -> bool:
    """Test whether `states` is pgmpy's default, 0 to k - 1, and disjoint from `named_states`."""
    return list(states) == list(range(len(named_states))) and set(states).isdisjoint(named_states)


def find_ancestors(network: Any, names: Iterable[Hashable]) -> set[Hashable]:
    """Return `names` and their ancestors. Raises `KeyError` for a name that is not a node."""
    parents, ancestors = network._pred, set(names)
    pending_names = list(ancestors)
    for name in pending_names:
        for parent in parents[name]:
            if parent not in ancestors:
                ancestors.add(parent)
                pending_names.append(parent)
    return ancestors


def _copy_parents(
    parents: dict[Hashable, dict[Hashable, Any]], variables: list[Hashable], scopes: list[Any]
) -> list[dict[Hashable, Any]]:
    """Return the `parents` of each CPD's node. Each of `variables` needs one CPD that has them."""
    children = {scope[0] for scope in scopes}
    for name in itertools.filterfalse(children.__contains__, variables):
        raise InvalidModelError(f"variable {name!r} has no CPD")
    if len(scopes) > len(variables):
        for name in children.difference(variables):
            raise InvalidModelError(f"there is a CPD for {name!r}, which is not a node")
        name, count = Counter(scope[0] for scope in scopes).most_common(1)[0]
        raise InvalidModelError(f"variable {name!r} has {count} CPDs")
    for scope in scopes:
        if parents[scope[0]].keys() != {*scope[1:]}:
            raise InvalidModelError(
                f"the CPD of {scope[0]!r} is conditioned on {scope[1:]!r}, but its parents are "
                f"{list(parents[scope[0]])!r}"
            )
    return [parents[scope[0]].copy() for scope in scopes]


def _get_variables(network: Any) -> list[Hashable]:
    if isinstance(network, DiscreteBayesianNetwork | DiscreteMarkovNetwork):
        return list(network)
    if isinstance(network, JunctionTree):
        return list(dict.fromkeys(itertools.chain.from_iterable(network)))
    if not isinstance(network, FactorGraph):
        raise InvalidModelError(
            "expected a DiscreteMarkovNetwork, FactorGraph, JunctionTree or "
            f"DiscreteBayesianNetwork, not a {type(network).__name__}"
        )
    scopes = {frozenset(factor.variables) for factor in network.factors}
    for node in network:
        if isinstance(node, DiscreteFactor) and frozenset(node.variables) not in scopes:
            raise InvalidModelError(
                f"the factor over {tuple(node.variables)!r} is a node of the graph, "
                "but was not passed to add_factors"
            )
    # `to_factor_graph` represents each factor by a string node.
    string_nodes = {"_".join(["phi", *map(str, factor.variables)]) for factor in network.factors}
    string_nodes.difference_update(*scopes)
    return [
        node
        for node in network
        if not isinstance(node, DiscreteFactor) and node not in string_nodes
    ]
