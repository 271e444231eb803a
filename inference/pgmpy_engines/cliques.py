"""The methods of pgmpy's exact engines that expose cliques. They are exact for every backend."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import networkx as nx
from pgmpy.factors.discrete import DiscreteFactor
from pgmpy.models import JunctionTree

from semx.factors.errors import InvalidModelError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.factors.pgmpy_building import MAX_EXPONENT, build_discrete_factor, build_scaled_factors
from semx.inference.backends import ConfiguredBackend
from semx.inference.options import Options
from semx.inference.queries.clique_tree import Clique, CliqueTree

type NamedClique = tuple[Hashable, ...]


class CliqueMethods:
    """The part of `BackendInference` that triangulates and calibrates the whole network."""

    model: Any
    clique_beliefs: dict[NamedClique, DiscreteFactor]
    sepset_beliefs: dict[frozenset[NamedClique], DiscreteFactor]
    _backend: ConfiguredBackend
    _tree_cache: tuple[FactorModel, CliqueTree] | None = None

    @property
    def factor_model(self) -> FactorModel:
        """The array form of the network in its current state."""
        raise NotImplementedError

    def induced_graph(self, elimination_order: Iterable[Hashable]) -> nx.Graph:
        """Return the graph with an edge between variables that share a factor during elimination.

        `elimination_order` lists every variable once.
        """
        graph = nx.Graph()
        for name, neighbors in _eliminate_nodes(self.factor_model, elimination_order):
            graph.add_node(name)
            graph.add_edges_from((name, neighbor) for neighbor in neighbors)
        return graph

    def induced_width(self, elimination_order: Iterable[Hashable]) -> int:
        """Return the size of the largest clique of `induced_graph`, minus 1."""
        steps = _eliminate_nodes(self.factor_model, elimination_order)
        return max((len(neighbors) for _, neighbors in steps), default=0)

    @property
    def junction_tree(self) -> JunctionTree:
        """A new ``JunctionTree`` of the network, with a potential for each clique.

        A potential beyond the range of float64 is scaled, as by `FactorModel.to_pgmpy`.
        """
        tree, junction_tree = self._get_clique_tree(), JunctionTree()
        cliques, names = _name_cliques(tree), tree.model.names
        # pgmpy's overrides take quadratic time.
        nx.Graph.add_nodes_from(junction_tree, cliques)
        nx.Graph.add_edges_from(junction_tree, ((cliques[a], cliques[b]) for a, b in tree.edges))
        log_potentials = tree.compute_log_potentials(self._get_options())
        log_factors = list(zip(tree.cliques, log_potentials, strict=True))
        junction_tree.factors = build_scaled_factors(names, log_factors, stacklevel=3)
        return junction_tree

    def get_cliques(self) -> list[NamedClique]:
        """Return the cliques of `junction_tree`."""
        return _name_cliques(self._get_clique_tree())

    def calibrate(self) -> None:
        """Compute the unnormalized marginal of each clique and each sepset."""
        self._calibrate(maximizes=False)

    def max_calibrate(self) -> None:
        """Compute the unnormalized max-marginal of each clique and each sepset."""
        self._calibrate(maximizes=True)

    def get_clique_beliefs(self) -> dict[NamedClique, DiscreteFactor]:
        """Return each clique's belief from the last `calibrate` or `max_calibrate`."""
        return self.clique_beliefs

    def get_sepset_beliefs(self) -> dict[frozenset[NamedClique], DiscreteFactor]:
        """Return the belief for each pair of adjacent cliques, from the last calibration."""
        return self.sepset_beliefs

    def _calibrate(self, maximizes: bool) -> None:
        tree = self._get_clique_tree()
        log_total, clique_tables, sepset_tables = tree.calibrate(maximizes, self._get_options())
        # A total beyond the range of float64 is replaced by 1.
        total = math.exp(log_total) if abs(log_total) < MAX_EXPONENT else 1.0
        cliques, names = _name_cliques(tree), tree.model.names
        self.clique_beliefs = {
            named_clique: build_discrete_factor(names, clique, total * table)
            for named_clique, clique, table in zip(
                cliques, tree.cliques, clique_tables, strict=True
            )
        }
        self.sepset_beliefs = {
            frozenset((cliques[child], cliques[parent])): build_discrete_factor(
                names, tree.get_sepset(child), total * sepset_tables[child]
            )
            for child, parent in tree.edges
        }

    def _get_options(self) -> Options:
        return Options(**self._backend.settings)

    def _get_clique_tree(self) -> CliqueTree:
        model, cache = self.factor_model, self._tree_cache
        if isinstance(self.model, JunctionTree):
            return _convert_junction_tree(model, self.model)
        if cache is None or cache[0] is not model:
            self._tree_cache = cache = model, CliqueTree.from_model(model, self._get_options())
        return cache[1]


def _name_cliques(tree: CliqueTree) -> list[NamedClique]:
    variables = tree.model.names.variables
    return [tuple(variables[index] for index in clique) for clique in tree.cliques]


def _convert_junction_tree(model: FactorModel, junction_tree: JunctionTree) -> CliqueTree:
    parent_nodes: dict[Any, Any] = {}
    for root in junction_tree:
        if root not in parent_nodes:
            parent_nodes[root] = None
            parent_nodes |= {child: parent for parent, child in nx.bfs_edges(junction_tree, root)}
    nodes = list(reversed(parent_nodes))
    index_by_node = {node: index for index, node in enumerate(nodes)}
    cliques: list[Clique] = [
        tuple(model.names.get_variable_indices(node).tolist()) for node in nodes
    ]
    tree = CliqueTree(model, cliques, [index_by_node.get(parent_nodes[node], -1) for node in nodes])
    # The cliques of a variable are connected if they have one edge fewer than their number.
    sepset_size = sum(len(tree.get_sepset(child)) for child, _ in tree.edges)
    if sum(map(len, cliques)) - sepset_size != model.n_variables:
        raise InvalidModelError("the JunctionTree lacks the running intersection property")
    return tree


def _eliminate_nodes(
    model: FactorModel, elimination_order: Iterable[Hashable]
) -> Iterator[tuple[Hashable, set[Hashable]]]:
    """Yield each variable with its neighbors that are later in `elimination_order`."""
    names = model.names.variables
    try:
        order = list(elimination_order)
        mismatched_names = list(set(order) ^ set(names))
    except TypeError:
        raise InvalidOptionError(
            f"elimination_order must be a list of variables, got {elimination_order!r:.200}"
        ) from None
    if len(order) != len(names) or mismatched_names:
        raise InvalidOptionError(
            f"elimination_order must list each of the {len(names)} variables once, got "
            f"{len(order)} names; unknown or missing: {mismatched_names!r:.200}"
        )
    ranks = {name: rank for rank, name in enumerate(order)}
    buckets: list[set[Hashable]] = [set() for _ in order]
    scopes = ({names[index] for index in model.scope(factor)} for factor in range(model.n_factors))
    messages = (bucket - {name} for name, bucket in zip(order, buckets, strict=True))
    for index, scope in enumerate(itertools.chain(scopes, messages), -model.n_factors):
        if index >= 0:
            yield order[index], scope
        if scope:
            buckets[min(map(ranks.__getitem__, scope))] |= scope
