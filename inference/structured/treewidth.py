"""A quick lower bound on the treewidth, which saves ordering a model that is far too wide."""

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.binary_factors import ParityFactor
from semx.factors.model import FactorModel

# A core that takes more rounds to isolate is found after the next contraction.
MAX_PEELING_ROUNDS = 10
# Each round about halves the nodes, except in graphs of a few large hubs.
MAX_CONTRACTION_ROUNDS = 30


def exceeds_treewidth(model: FactorModel, max_treewidth: int, seed: int) -> bool:
    """Return whether a minor proves the graph of the unobserved variables wider than the limit.

    Every minor of a graph of treewidth k has a node of degree at most k (Bodlaender, Koster and
    Wolle, 2006). Contracting edges makes an expander, such as an LDPC code, dense in a few rounds.
    """
    factors, rng = model.get_factor_set(), np.random.default_rng(seed)
    state_counts = np.add.reduceat(model.log_unary > -np.inf, model.state_offsets[:-1], dtype=int)
    slot_factors = np.arange(model.n_factors).repeat(model.arities)
    is_observed = state_counts[model.scope_variables] < 2
    # An observation can make any factor except a parity independent of its other variables.
    is_parity = np.array([isinstance(item, ParityFactor) for item in factors.definitions] + [False])
    is_coupling = is_parity[factors.definition_indices]
    is_coupling |= np.bincount(slot_factors, is_observed, model.n_factors) == 0
    keep_mask = is_coupling[slot_factors] & ~is_observed
    first, second = model.scope_variables[keep_mask], model.n_variables + slot_factors[keep_mask]
    for _ in range(MAX_CONTRACTION_ROUNDS):
        if len(first) < max_treewidth**2 / 2:
            break
        if _has_core(first, second, max_treewidth + 1):
            return True
        first, second = _contract_edges(first, second, rng)
    return False


def _has_core(first: Ints, second: Ints, min_degree: int) -> bool:
    """Return whether the edges from `first` to `second` have a subgraph of `min_degree`."""
    for _ in range(MAX_PEELING_ROUNDS):
        degrees = np.bincount(np.append(first, second))
        keep_mask = np.minimum(degrees[first], degrees[second]) >= min_degree
        if keep_mask.all():
            return len(first) > 0
        first, second = first[keep_mask], second[keep_mask]
    return False


def _contract_edges(first: Ints, second: Ints, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Merge each node in the half of lowest degree into its lowest neighbor in the other half."""
    degrees = np.bincount(np.append(first, second))
    node_count = len(degrees)
    order = np.argsort(degrees + rng.random(node_count))
    ranks = np.empty(node_count, np.int64)
    ranks[order] = np.arange(node_count)
    low, high = np.minimum(ranks[first], ranks[second]), np.maximum(ranks[first], ranks[second])
    first_center = node_count - np.count_nonzero(degrees) // 2
    parents = np.full(node_count, node_count)
    mask = (low < first_center) & (high >= first_center)
    np.minimum.at(parents, low[mask], high[mask])
    parents = np.where(parents < node_count, parents, np.arange(node_count))
    low, high = parents[low], parents[high]
    keys = np.sort((np.minimum(low, high) * node_count + np.maximum(low, high))[low != high])
    first, second = np.divmod(keys[np.diff(keys, prepend=-1) > 0], node_count)
    offset = first.min(initial=node_count)
    return first - offset, second - offset
