"""Conversion between models and networkx graphs. `FactorModel.to_networkx` describes the format."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from semx.factors.arrays import Floats, compute_offsets
from semx.factors.composition import ModelParts
from semx.factors.editing import append_variables, resolve_scope
from semx.factors.errors import InvalidModelError
from semx.factors.names import Names
from semx.factors.structured_factor import StructuredFactor
from semx.factors.validation import to_float_array, to_log_potentials


@dataclass(frozen=True)
class FactorNode:
    """The node of the factor with this `index`. It equals no variable's name."""

    index: int


class GraphContent(NamedTuple):
    """The variables of a graph, and its factors as ``(scope, log table)`` pairs."""

    names: Names
    log_unary: Floats
    factors: list[tuple[list[int], Any]]
    strengths: list[Any]


def build_graph(model: ModelParts, bipartite: bool) -> nx.Graph:
    """Return the graph of `model`. Its arrays are read-only views of the model's."""
    names, log_unary, factors = model
    graph, offsets = nx.Graph(), compute_offsets(names.cardinalities).tolist()
    variables, state_counts = names.variables, names.cardinalities.tolist()
    for index, name in enumerate(variables):
        states = state_counts[index] if names.state_names is None else names.state_names[index]
        graph.add_node(
            name, states=states, log_unary=log_unary[offsets[index] : offsets[index + 1]]
        )
    tables: dict[tuple[int, ...], Floats] = {}
    scope_offsets, all_scopes = factors.scope_offsets.tolist(), factors.scope_variables.tolist()
    columns = factors.table_starts, factors.strengths, factors.definition_indices
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for index, (start, strength, definition) in enumerate(rows):
        indices = all_scopes[scope_offsets[index] : scope_offsets[index + 1]]
        scope = tuple([variables[variable] for variable in indices])
        attributes: dict[str, Any]
        if definition >= 0:
            attributes = {"factor": factors.definitions[definition]}
        else:
            shape = [state_counts[variable] for variable in indices]
            if (key := (start, *shape)) not in tables:
                tables[key] = factors.log_tables[start : start + math.prod(shape)].reshape(shape)
            attributes = {"log_table": tables[key], "strength": strength}
        if not bipartite and len(scope) == 2 and not graph.has_edge(*scope):
            graph.add_edge(*scope, scope=scope, index=index, **attributes)
        else:
            graph.add_node(FactorNode(index), scope=scope, index=index, **attributes)
            graph.add_edges_from((FactorNode(index), name) for name in scope)
    if bipartite:
        for attributes in graph.nodes.values():
            attributes["bipartite"] = int("scope" in attributes)
    return graph


def read_graph(graph: nx.Graph, defaults: Mapping[str, Any], strength_key: str) -> GraphContent:
    """Read `graph`. `defaults` has the potential attribute of the edges that have none."""
    if not isinstance(graph, nx.Graph):
        raise InvalidModelError(f"graph must be a networkx graph, got {type(graph).__name__}")
    reader = _PotentialReader()
    default_table = reader.read_factor(defaults, "from_networkx")
    if default_table is not None and default_table.ndim != 2:
        raise InvalidModelError(
            f"the default table must have 2 axes, got shape {default_table.shape}"
        )
    records = sorted(
        _iterate_factors(graph, default_table, reader),
        key=lambda item: item[2].get("index", math.inf),
    )
    # An isolated node has no table of its own to give its number of states.
    is_square = default_table is not None and len(set(default_table.shape)) == 1
    default_length = len(default_table) if is_square else None
    axis_lengths = {
        name: length
        for scope, table, _ in records
        if not isinstance(table, StructuredFactor)
        for name, length in zip(scope, table.shape, strict=False)
    }
    variables, unaries = {}, []
    for name, attributes in graph.nodes.items():
        if "scope" not in attributes:
            unary = reader.read_potentials(attributes, "unary", f"node {name!r}")
            default_count = axis_lengths.get(name, default_length) if unary is None else unary.size
            variables[name] = attributes.get("states", default_count)
            if variables[name] is None:
                raise InvalidModelError(f"node {name!r} needs 'states', 'unary' or 'log_unary'")
            unaries.append(unary)
    names = append_variables(Names(np.zeros(0, np.int64)), variables)
    offsets = compute_offsets(names.cardinalities).tolist()
    log_unary = np.zeros(offsets[-1])
    for index, unary in enumerate(unaries):
        if unary is not None:
            if unary.shape != (expected_shape := (offsets[index + 1] - offsets[index],)):
                raise InvalidModelError(
                    f"the unary of node {names.variables[index]!r} must have shape "
                    f"{expected_shape}, got {unary.shape}"
                )
            log_unary[offsets[index] : offsets[index + 1]] = unary
    factors = [(resolve_scope(names, scope), table) for scope, table, _ in records]
    strengths = [attributes.get(strength_key, 1.0) for _, _, attributes in records]
    return GraphContent(names, log_unary, factors, strengths)


class _PotentialReader:
    """Converts each distinct object to log-potentials once, so that shared tables stay shared."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[int, str], Floats] = {}
        self._symmetric_ids: set[int] = set()

    def read_potentials(self, attributes: Mapping[str, Any], key: str, owner: str) -> Floats | None:
        """Return the attribute ``log_<key>``, or the logarithm of the attribute `key`."""
        keys = [name for name in (key, f"log_{key}") if attributes.get(name) is not None]
        if len(keys) > 1:
            raise InvalidModelError(f"{owner} has both {keys[0]!r} and {keys[1]!r}")
        if not keys:
            return None
        cache_key = id(attributes[keys[0]]), keys[0]
        if cache_key not in self._arrays:
            description = f"the {keys[0]} of {owner}"
            values = to_float_array(attributes[keys[0]], description)
            log_values = to_log_potentials(values.ravel(), keys[0] != key, lambda _: description)
            self._arrays[cache_key] = log_values.reshape(values.shape)
        return self._arrays[cache_key]

    def read_factor(self, attributes: Mapping[str, Any], owner: str) -> Any:
        """Return the structured factor or the log table in `attributes`, or None."""
        if (factor := attributes.get("factor")) is None:
            return self.read_potentials(attributes, "table", owner)
        if not isinstance(factor, StructuredFactor):
            raise InvalidModelError(
                f"the factor of {owner} must be a StructuredFactor, got {type(factor).__name__}; "
                "set 'table' or 'log_table' to an array"
            )
        return factor

    def is_symmetric(self, table: Any) -> bool:
        """Return whether the order of a pairwise factor's variables is irrelevant."""
        is_table = not isinstance(table, StructuredFactor)
        if is_table and id(table) not in self._symmetric_ids and np.array_equal(table, table.T):
            self._symmetric_ids.add(id(table))
        return id(table) in self._symmetric_ids


def _iterate_factors(
    graph: nx.Graph, default_table: Floats | None, reader: _PotentialReader
) -> Iterator[tuple[tuple[Hashable, ...], Any, Mapping[str, Any]]]:
    """Yield the scope, the table and the attributes of each edge, then of each factor node."""
    factor_nodes = {node: data for node, data in graph.nodes.items() if "scope" in data}
    for first, second, attributes in graph.edges(data=True):
        if first in factor_nodes or second in factor_nodes:
            continue
        owner = f"edge {(first, second)!r}"
        table = reader.read_factor(attributes, owner)
        if table is None and (table := default_table) is None:
            raise InvalidModelError(
                f"{owner} has no 'table' or 'log_table'; pass one of them as a default"
            )
        scope = attributes.get("scope", (first, second))
        scope = tuple(scope) if isinstance(scope, Iterable) else scope
        if scope not in ((first, second), (second, first)):
            raise InvalidModelError(f"the scope of {owner} must be its endpoints, got {scope!r}")
        if not ("scope" in attributes or graph.is_directed() or reader.is_symmetric(table)):
            raise InvalidModelError(
                f"{owner} is undirected and its table is not symmetric; set its 'scope' to the "
                "variables of the rows and the columns, or use a DiGraph"
            )
        yield scope, table, _check_index(attributes, owner)
    for node, attributes in factor_nodes.items():
        table = reader.read_factor(attributes, f"node {node!r}")
        if table is None:
            raise InvalidModelError(f"node {node!r} needs a 'table', 'log_table' or 'factor'")
        yield attributes["scope"], table, _check_index(attributes, f"node {node!r}")


def _check_index(attributes: Mapping[str, Any], owner: str) -> Mapping[str, Any]:
    if not isinstance(index := attributes.get("index", 0), int | Integral):
        raise InvalidModelError(f"the index of {owner} must be an integer, got {index!r}")
    return attributes
