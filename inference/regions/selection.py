"""Automatic selection of regions: the short cycles of a model's graph."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence

type Region = frozenset[int]


def iterate_short_cycles(
    scopes: Sequence[Region], cardinalities: Sequence[int], max_entry_count: int
) -> Iterator[Region | None]:
    """Yield independent cycles of three or four variables, and None for an edge that closes none.

    Edges are added in breadth-first order, and each closes at most one cycle. Every cycle thus has
    an edge that no earlier one has, which keeps the region graph non-singular (Welling, Minka and
    Teh, 2005). A grid gets its faces, and a complete graph the triangles around one variable.
    """
    scopes_by_variable: list[list[Region]] = [[] for _ in cardinalities]
    for scope in scopes:
        for variable in scope:
            scopes_by_variable[variable].append(scope)
    ranks = _rank_breadth_first(scopes_by_variable)
    get_rank = ranks.__getitem__
    neighbors: list[set[int]] = [set() for _ in cardinalities]
    for variable in ranks:
        earlier_cliques = [
            sorted((other for other in scope if ranks[other] < ranks[variable]), key=get_rank)
            for scope in scopes_by_variable[variable]
        ]
        for clique in sorted(filter(None, earlier_cliques), key=lambda clique: ranks[clique[0]]):
            # A factor's own region already covers the cycles within its scope.
            if neighbors[variable].isdisjoint(clique):
                cycle = _find_short_cycle(variable, clique[0], neighbors, ranks)
                entry_count = math.prod(cardinalities[other] for other in cycle)
                yield cycle if cycle and entry_count <= max_entry_count else None
            for other in clique:
                neighbors[variable].add(other)
                neighbors[other].add(variable)


def _rank_breadth_first(scopes_by_variable: list[list[Region]]) -> dict[int, int]:
    """Return each variable's index in a breadth-first order, as a dict in that order."""
    ranks: dict[int, int] = {}
    for root in range(len(scopes_by_variable)):
        if root in ranks:
            continue
        ranks[root] = len(ranks)
        queue = deque([root])
        while queue:
            for variable in itertools.chain.from_iterable(scopes_by_variable[queue.popleft()]):
                if variable not in ranks:
                    ranks[variable] = len(ranks)
                    queue.append(variable)
    return ranks


def _find_short_cycle(
    source: int, target: int, neighbors: list[set[int]], ranks: dict[int, int]
) -> Region:
    """Return a shortest path of two or three edges, through the earliest variables, or no path."""
    if common := neighbors[source] & neighbors[target]:
        return frozenset((source, min(common, key=ranks.__getitem__), target))
    for second in sorted(neighbors[source], key=ranks.__getitem__):
        if common := neighbors[second] & neighbors[target]:
            return frozenset((source, second, min(common, key=ranks.__getitem__), target))
    return frozenset()
