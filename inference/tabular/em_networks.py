"""The pgmpy networks that `fit_em` reads and returns."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork

from semx.factors.arrays import Floats
from semx.factors.errors import InvalidModelError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.inference.options import check_number
from semx.inference.tabular.encoding import find_column_variables, list_column_states, sort_labels

DEFAULT_LATENT_CARDINALITY = 2
# 1 GiB of float64. A CPD this large usually comes from a continuous or an identifier column.
MAX_CPD_SIZE = 2**27

StateLists = dict[Hashable, list[Hashable]]


def build_initial_model(
    network: Any,
    data: pd.DataFrame,
    latent_card: Mapping[Hashable, int] | None,
    state_names: Mapping[Hashable, Sequence[Hashable]] | None,
) -> FactorModel:
    """Convert `network`, with a uniform CPD for each node that has none."""
    if not isinstance(network, DiscreteBayesianNetwork):
        raise InvalidModelError(
            f"network must be a DiscreteBayesianNetwork, got {type(network).__name__}"
        )
    nodes = list(network)
    if not nodes:
        raise InvalidModelError("network must have at least one node, got 0")
    positions = {
        nodes[index]: position for position, index in enumerate(find_column_variables(data, nodes))
    }
    states = _collect_declared_states(network, latent_card, state_names)
    for node in nodes:
        if node not in states:
            column_states = (
                list_column_states(data.iloc[:, positions[node]]) if node in positions else []
            )
            states[node] = column_states or list(range(DEFAULT_LATENT_CARDINALITY))
    complete_network = _copy_graph(network)
    complete_network.cpds = list(network.cpds)
    children = {cpd.variable for cpd in network.cpds}
    for node in nodes:
        if node not in children:
            scope = [node, *sort_labels(network.pred[node])]  # The order of pgmpy's estimators.
            shape = [len(states[name]) for name in scope]
            if math.prod(shape) > MAX_CPD_SIZE:
                raise InvalidModelError(
                    f"the CPD over {scope!r} would have the shape {shape}, over {MAX_CPD_SIZE} "
                    "entries; discretize the columns that have many distinct values"
                )
            complete_network.cpds.append(_build_cpd(scope, states, np.full(shape, 1 / shape[0])))
    return FactorModel.from_pgmpy(complete_network)


def build_fitted_network(
    network: DiscreteBayesianNetwork, model: FactorModel, tables: Floats
) -> DiscreteBayesianNetwork:
    """Return a copy of the graph of `network`, with `tables` in place of the factors of `model`."""
    names, fitted_network = model.names, _copy_graph(network)
    states = {
        name: list(names.get_state_names(index)) for index, name in enumerate(names.variables)
    }
    for factor, table in enumerate(np.split(tables, model.table_starts[1:])):
        scope = [names.variables[variable] for variable in model.scope(factor).tolist()]
        fitted_network.cpds.append(_build_cpd(scope, states, table))
    return fitted_network


def _collect_declared_states(
    network: DiscreteBayesianNetwork,
    latent_card: Mapping[Hashable, int] | None,
    state_names: Mapping[Hashable, Sequence[Hashable]] | None,
) -> StateLists:
    """Return the states that the CPDs and the arguments give, which must agree."""
    states = {name: list(names) for cpd in network.cpds for name, names in cpd.state_names.items()}
    arguments: dict[str, Any] = {"state_names": state_names, "latent_card": latent_card}
    for parameter, mapping in arguments.items():
        if not isinstance(mapping, Mapping | None):
            raise InvalidOptionError(f"{parameter} must be a dict, got {type(mapping).__name__}")
        for name, value in (mapping or {}).items():
            if name not in network:
                raise InvalidOptionError(f"{parameter} contains {name!r}, which is not a node")
            if parameter == "latent_card":
                check_number(f"latent_card[{name!r}]", value, 1, MAX_CPD_SIZE, integer=True)
                is_consistent = len(states.setdefault(name, list(range(value)))) == value
            else:
                _check_state_list(name, value)
                is_consistent = set(states.setdefault(name, list(value))) == set(value)
            if not is_consistent:
                raise InvalidOptionError(
                    f"{parameter}[{name!r}] is {value!r}, but the variable already has the states "
                    f"{states[name]!r}"
                )
    return states


def _check_state_list(name: Hashable, value: Any) -> None:
    is_list = isinstance(value, Sized) and pd.api.types.is_list_like(value)
    is_hashable = is_list and all(map(pd.api.types.is_hashable, value))
    if not (is_hashable and 0 < len(value) == len(set(value))):
        raise InvalidOptionError(
            f"state_names[{name!r}] must be a list of distinct names, got {value!r}"
        )


def _copy_graph(network: DiscreteBayesianNetwork) -> DiscreteBayesianNetwork:
    """Copy the nodes, their roles and the edges. pgmpy's ``copy`` takes quadratic time."""
    graph = DiscreteBayesianNetwork()
    graph.graph.update(network.graph)
    nodes = ((node, copy.deepcopy(data) if data else {}) for node, data in network.nodes(data=True))
    nx.DiGraph.add_nodes_from(graph, nodes)
    nx.DiGraph.add_edges_from(graph, network.in_edges(data=True))
    return graph


def _build_cpd(scope: list[Hashable], states: StateLists, table: Floats) -> TabularCPD:
    state_count, *parent_counts = (len(states[name]) for name in scope)
    return TabularCPD(
        scope[0],
        state_count,
        table.reshape(state_count, -1),
        scope[1:] or None,
        parent_counts or None,
        {name: list(states[name]) for name in scope},
    )
