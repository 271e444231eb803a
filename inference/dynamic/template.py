"""A pgmpy ``DynamicBayesianNetwork``, as the CPDs of its first slice and of its transition."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pgmpy.models import DynamicBayesianNetwork

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import InvalidModelError
from semx.factors.names import Names
from semx.factors.pgmpy_conversion import CPD_SUM_TOLERANCE, find_state_permutation

Node = tuple[Hashable, int]


@dataclass(frozen=True, eq=False)
class SliceTemplate:
    """The n variables of a slice, with a ``(scope, normalized table)`` for each.

    In a scope, index v is variable v of the current slice, and n + v that of the previous slice.
    """

    names: Names
    initial_cpds: list[tuple[list[int], Floats]]
    transition_cpds: list[tuple[list[int], Floats]]

    @classmethod
    def from_network(cls, network: Any) -> SliceTemplate:
        """Validate and convert `network`. A CPD within one slice also serves the other slice."""
        if not isinstance(network, DynamicBayesianNetwork):
            raise InvalidModelError(
                f"model must be a DynamicBayesianNetwork, got {type(network).__name__}"
            )
        variables = list(dict.fromkeys(node[0] for node in network))
        if not variables:
            raise InvalidModelError("model must have at least one node, got 0")
        cpds = _index_cpds(network.cpds)
        selected_cpds = [
            [_select_cpd(network, cpds, (variable, time_slice)) for variable in variables]
            for time_slice in (0, 1)
        ]
        states = _select_state_names([*selected_cpds[0], *selected_cpds[1]])
        cardinalities = np.array([len(states[variable]) for variable in variables], np.int64)
        names = Names.from_sequences(cardinalities, variables, [states[name] for name in variables])
        return cls(names, *([_convert_cpd(cpd, names) for cpd in group] for group in selected_cpds))

    @property
    def interface(self) -> Ints:
        """The variables that have a child in the next slice (Murphy 2002, section 3.4)."""
        variable_count = len(self.names.cardinalities)
        indices = np.unique([index for scope, _ in self.transition_cpds for index in scope])
        return indices[indices >= variable_count] - variable_count


def _get_scope(cpd: Any) -> list[Node]:
    return [(node[0], node[1]) for node in cpd.variables]


def _index_cpds(cpds: list[Any]) -> dict[Node, Any]:
    """Return the CPD of each node, of which pgmpy's ``add_cpds`` may have appended several."""
    cpd_by_node: dict[Node, Any] = {}
    for cpd in cpds:
        node = _get_scope(cpd)[0]
        if (first_cpd := cpd_by_node.setdefault(node, cpd)) is not cpd and first_cpd != cpd:
            raise InvalidModelError(
                f"variable {node!r} has several different CPDs, since add_cpds does not replace "
                "one; call remove_cpds first"
            )
    return cpd_by_node


def _select_cpd(network: DynamicBayesianNetwork, cpds: dict[Node, Any], node: Node) -> Any:
    """Return the CPD of `node`, or that of its copy in the other slice if the parents agree."""
    variable, time_slice = node
    # Parents are (variable, lag), which is the same in both slices.
    parents = {(parent[0], time_slice - parent[1]) for parent in network.pred.get(node, ())}
    for cpd_slice in (time_slice, 1 - time_slice):
        if (cpd := cpds.get((variable, cpd_slice))) is None:
            continue
        cpd_parents = _get_scope(cpd)[1:]
        if {(name, cpd_slice - parent_slice) for name, parent_slice in cpd_parents} == parents:
            return cpd
        if cpd_slice == time_slice:
            expected = [(name, time_slice - lag) for name, lag in parents]
            raise InvalidModelError(
                f"the CPD of {node!r} is conditioned on {cpd_parents!r}, but its parents are "
                f"{expected!r}"
            )
    raise InvalidModelError(f"variable {node!r} has no CPD")


def _list_axis_states(cpd: Any) -> list[list[Hashable]]:
    return [
        list(cpd.state_names.get(node, range(size)))
        for node, size in zip(cpd.variables, np.shape(cpd.values), strict=True)
    ]


def _select_state_names(cpds: list[Any]) -> dict[Hashable, list[Hashable]]:
    """Take each variable's states from the first CPD that names them, else their indices."""
    states: dict[Hashable, list[Hashable]] = {}
    for cpd in cpds:
        for node, axis_states in zip(cpd.variables, _list_axis_states(cpd), strict=True):
            previous = states.setdefault(node[0], axis_states)
            if previous == list(range(len(axis_states))) and set(previous).isdisjoint(axis_states):
                states[node[0]] = axis_states
    return states


def _convert_cpd(cpd: Any, names: Names) -> tuple[list[int], Floats]:
    nodes, table, scope = _get_scope(cpd), np.asarray(cpd.values, np.float64), []
    for axis, ((name, time_slice), states) in enumerate(
        zip(nodes, _list_axis_states(cpd), strict=True)
    ):
        variable = names.get_variable_index(name)
        permutation = find_state_permutation(states, names.get_state_names(variable))
        if permutation is None or len(permutation) != table.shape[axis]:
            raise InvalidModelError(
                f"the CPD of {nodes[0]!r} gives variable {name!r} the states {states!r}, but "
                f"another CPD gives it {names.get_state_names(variable)!r}"
            )
        table = table.take(permutation, axis)
        scope.append(variable + len(names.cardinalities) * (nodes[0][1] - time_slice))
    sums = table.sum(axis=0)
    if not (table.min() >= 0 and np.abs(sums - 1).max() <= CPD_SUM_TOLERANCE):
        raise InvalidModelError(
            f"the CPD of {nodes[0]!r} has a negative entry or a column that does not sum to 1"
        )
    return scope, table / sums
