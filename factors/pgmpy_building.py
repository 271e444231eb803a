"""Builds pgmpy's factors and networks directly, since its constructors and checks are slow."""

import itertools
import warnings
from collections.abc import Sequence

import networkx as nx
import numpy as np
from pgmpy import config
from pgmpy.factors.discrete import DiscreteFactor
from pgmpy.models import DiscreteMarkovNetwork

from semx.factors.arrays import Floats
from semx.factors.names import Names

# exp(x) is a normal float64 for |x| up to this value.
MAX_EXPONENT = 708.0


def build_markov_network(
    names: Names, log_factors: list[tuple[tuple[int, ...], Floats]]
) -> DiscreteMarkovNetwork:
    """Build a pgmpy network from ``(scope, log table)`` pairs. See `FactorModel.to_pgmpy`."""
    # pgmpy takes a variable's cardinality from its factors, so an isolated one needs a factor.
    covered_variables = {variable for scope, _ in log_factors for variable in scope}
    log_factors = log_factors + [
        ((variable,), np.zeros(cardinality))
        for variable, cardinality in enumerate(names.cardinalities.tolist())
        if variable not in covered_variables
    ]
    network = DiscreteMarkovNetwork()
    network.add_nodes_from(names.variables)
    network.factors = build_scaled_factors(names, log_factors, stacklevel=4)
    edges = (
        edge for factor in network.factors for edge in itertools.combinations(factor.variables, 2)
    )
    # pgmpy's override would set weight=None, on which networkx's algorithms fail.
    nx.Graph.add_edges_from(network, edges)
    return network


def build_scaled_factors(
    names: Names, log_factors: list[tuple[tuple[int, ...], Floats]], stacklevel: int
) -> list[DiscreteFactor]:
    """Exponentiate each log table. One beyond the range of float64 is scaled, with a warning."""
    factors, scaled_table_count = [], 0
    all_entries = np.concatenate([[], *(table for _, table in log_factors)], axis=None)
    may_overflow = _is_out_of_range(all_entries)
    for scope, log_table in log_factors:
        if may_overflow and _is_out_of_range(log_table):
            scaled_table_count += 1
            log_table = log_table - log_table.max()
        factors.append(build_discrete_factor(names, scope, np.exp(log_table)))
    if scaled_table_count:
        warnings.warn(
            f"{scaled_table_count} tables contain log-potentials beyond ±{MAX_EXPONENT:g}. Each "
            "was scaled to a maximum of 1, which changes Z, and its smallest entries may underflow",
            RuntimeWarning,
            stacklevel=stacklevel,
        )
    return factors


def _is_out_of_range(log_potentials: Floats) -> bool:
    return bool(np.abs(log_potentials[log_potentials > -np.inf]).max(initial=0) > MAX_EXPONENT)


def build_discrete_factor(names: Names, scope: Sequence[int], table: Floats) -> DiscreteFactor:
    """Wrap `table`, over the variable indices `scope`, in a pgmpy factor that uses `names`.

    The factor takes ownership of `table`.
    """
    variable_names, state_names, name_to_no, no_to_name = names.variables, {}, {}, {}
    for variable in scope:
        name, states = variable_names[variable], list(names.get_state_names(variable))
        state_names[name], no_to_name[name] = states, dict(enumerate(states))
        name_to_no[name] = {state: index for index, state in enumerate(states)}
    if config.DTYPE != "float64":  # another precision, or the torch backend
        return DiscreteFactor(list(state_names), table.shape, table, state_names)
    factor = object.__new__(DiscreteFactor)
    factor.variables, factor.values = list(state_names), np.asarray(table)
    factor.cardinality = np.array(table.shape, int)
    factor.state_names, factor.name_to_no, factor.no_to_name = state_names, name_to_no, no_to_name
    return factor
