"""Seeded models for experiments. Equal arguments produce equal models."""

import math
from dataclasses import dataclass

import networkx as nx
import numpy as np

from semx.factors.arrays import Floats
from semx.factors.errors import InvalidOptionError
from semx.factors.grids import grid_edges
from semx.factors.model import FactorModel
from semx.factors.pairwise_tables import potts
from semx.factors.part_graphs import part_graph, part_model
from semx.factors.validation import check_integers

# The standard deviation of a planted part, in object sizes. Similar to the detector's parts.
_PART_STD = 0.08
# The horizontal distance between instances, in object sizes. Prevents overlap.
_INSTANCE_SPACING = 1.5
# Below the default evidence of an instance, 0.9, so that clutter is the weaker explanation.
_MAX_CLUTTER_EVIDENCE = 0.5


def ising_grid(
    rows: int,
    columns: int,
    coupling: float = 1.0,
    field: float = 0.5,
    *,
    attractive: bool = False,
    seed: int = 0,
) -> FactorModel:
    """Generate an Ising model, ``log p(s) = sum h_i s_i + sum J_ij s_i s_j - log Z``.

    States 0 and 1 are the spins -1 and +1.

    Parameters
    ----------
    rows, columns : int
    coupling, field : float
        Each J is uniform within ``±coupling``, and each h within ``±field``. They only scale
        the random values, so a sweep with a fixed seed varies one model.
    attractive : bool
        Take each J's absolute value, which removes frustration.
    seed : int
    """
    edges, spins = grid_edges(rows, columns), np.array([-1.0, 1.0])
    rng = _create_rng(seed, coupling=coupling, field=field)
    fields = field * rng.uniform(-1, 1, rows * columns)
    couplings = coupling * rng.uniform(-1, 1, len(edges))
    tables = np.multiply.outer(abs(couplings) if attractive else couplings, np.outer(spins, spins))
    return FactorModel.from_pairwise(np.outer(fields, spins), edges, tables, log=True)


def potts_grid(
    rows: int,
    columns: int,
    states: int = 3,
    coupling: float = 1.0,
    field: float = 1.0,
    *,
    seed: int = 0,
) -> FactorModel:
    """Generate a Potts grid of penalty `coupling`, with normal unaries of std `field`."""
    check_integers(states=states)
    edges, rng = grid_edges(rows, columns), _create_rng(seed, coupling=coupling, field=field)
    unary = field * rng.normal(size=(rows * columns, states))
    return FactorModel.from_pairwise(unary, edges, potts(states, coupling), log=True)


def random_tree(
    variables: int, states: int = 2, coupling: float = 1.0, field: float = 1.0, *, seed: int = 0
) -> FactorModel:
    """Generate a uniformly random labeled tree, with the potentials of `random_graph`."""
    check_integers(variables=variables)
    rng = _create_rng(seed, coupling=coupling, field=field)
    tree = nx.random_labeled_tree(variables, seed=rng)
    return _build_gaussian_potential_model(tree, states, coupling, field, rng)


def random_complete(
    variables: int, states: int = 2, coupling: float = 1.0, field: float = 1.0, *, seed: int = 0
) -> FactorModel:
    """Generate a `random_graph` with an edge between every pair of variables."""
    return random_graph(variables, 1.0, states, coupling, field, seed=seed)


def random_graph(
    variables: int,
    density: float,
    states: int = 2,
    coupling: float = 1.0,
    field: float = 1.0,
    *,
    seed: int = 0,
) -> FactorModel:
    """Generate an Erdős-Rényi graph whose log-potentials are all independent and normal.

    Parameters
    ----------
    variables : int
    density : float
        The probability that a pair has an edge.
    states : int
    coupling, field : float
        The standard deviations of the pairwise and the unary log-potentials.
    seed : int
    """
    check_integers(variables=variables)
    if not 0 <= density <= 1:
        raise InvalidOptionError(f"density must lie between 0 and 1, got {density!r}")
    rng = _create_rng(seed, coupling=coupling, field=field)
    graph = nx.fast_gnp_random_graph(variables, density, seed=rng)
    return _build_gaussian_potential_model(graph, states, coupling, field, rng)


@dataclass(frozen=True, eq=False, repr=False)
class PlantedParts:
    """A part graph with candidates, some of which are known to form objects.

    Attributes
    ----------
    graph, candidates
        The arguments of `part_model`.
    centers : (instances, 2) float64
        The object positions. Each part's state ``i`` is its location in instance ``i``.
    model : FactorModel
    """

    graph: nx.Graph
    candidates: list[tuple[Floats, Floats]]
    centers: Floats
    model: FactorModel

    def __repr__(self) -> str:
        return f"PlantedParts({len(self.graph)} parts, {len(self.centers)} instances)"


def planted_parts(
    parts: int = 8,
    instances: tuple[float, ...] = (0.9, 0.9),
    clutter: int = 10,
    *,
    missing: float = 0.01,
    seed: int = 0,
) -> PlantedParts:
    """Generate instances of a random shape of size 1, in a row, among false candidates.

    Parameters
    ----------
    parts : int
    instances : tuple of float
        For each object, the local evidence of its parts.
    clutter : int
        False candidates per part, uniformly distributed, with evidence of up to 0.5.
    missing : float
        As in `part_model`.
    seed : int
    """
    check_integers(parts=parts, instances=len(instances))
    check_integers(min_value=0, clutter=clutter)
    rng = _create_rng(seed)
    means = rng.uniform(-0.5, 0.5, (parts, 2))
    graph = part_graph(means, np.tile(_PART_STD**2 * np.eye(2), (parts, 1, 1)))
    centers = _INSTANCE_SPACING * np.array([(index + 0.5, 0.5) for index in range(len(instances))])
    candidates = []
    for mean in means:
        true_positions = rng.normal(centers + mean, _PART_STD)
        clutter_positions = _INSTANCE_SPACING * rng.uniform(0, (len(instances), 1), (clutter, 2))
        evidence = np.append(instances, rng.uniform(0, _MAX_CLUTTER_EVIDENCE, clutter))
        candidates.append((np.concatenate([true_positions, clutter_positions]), evidence))
    return PlantedParts(graph, candidates, centers, part_model(graph, candidates, missing=missing))


def _build_gaussian_potential_model(
    graph: nx.Graph, states: int, coupling: float, field: float, rng: np.random.Generator
) -> FactorModel:
    check_integers(states=states)
    unary = field * rng.normal(size=(len(graph), states))
    tables = coupling * rng.normal(size=(len(graph.edges), states, states))
    return FactorModel.from_pairwise(unary, sorted(graph.edges), tables, log=True)


def _create_rng(seed: int, **scales: float) -> np.random.Generator:
    check_integers(min_value=0, seed=seed)
    for name, value in scales.items():
        if not 0 <= value < math.inf:
            raise InvalidOptionError(f"{name} must be finite and non-negative, got {value!r}")
    return np.random.default_rng(seed)
