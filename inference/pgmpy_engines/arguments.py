"""Validates the arguments of a query, and translates their names to indices."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pgmpy.factors.discrete import DiscreteFactor

from semx.factors.arrays import Floats
from semx.factors.errors import InvalidEvidenceError, InvalidModelError, InvalidOptionError
from semx.factors.model import Evidence, VirtualEvidence
from semx.factors.names import Names
from semx.factors.pgmpy_conversion import find_state_permutation
from semx.factors.validation import to_float_array
from semx.inference.queries.network import Likelihoods
from semx.inference.queries.pruning import UNOBSERVED, Query

type EvidenceLike = Evidence | pd.Series | None
type VirtualEvidenceLike = Iterable[DiscreteFactor] | VirtualEvidence | None

ORDERING_HEURISTICS = ("greedy", "MinFill", "MinNeighbors", "MinWeight", "WeightedMinFill")

_LOWERCASE_HEURISTICS = frozenset(map(str.lower, ORDERING_HEURISTICS))


def to_list(items: Any, parameter: str) -> list[Any]:
    """Copy the iterable `items`, so that it can be read again. None is empty."""
    if type(items) is list:
        return items
    if items is None:
        return []
    if isinstance(items, str | DiscreteFactor) or not isinstance(items, Iterable):
        raise InvalidEvidenceError(f"{parameter} must be a list, such as [{items!r}]")
    return list(items)


def resolve_evidence(names: Names, evidence: EvidenceLike) -> dict[int, int]:
    """Return ``{variable: state}`` by index. A missing value in a Series is unobserved."""
    if evidence is None:
        return {}
    if type(evidence) is not dict:
        if isinstance(evidence, pd.Series):
            for name in evidence.index[evidence.index.duplicated()]:
                raise InvalidEvidenceError(f"variable {name!r} occurs twice in evidence")
            evidence = evidence.dropna()
        elif not isinstance(evidence, Mapping):
            raise InvalidEvidenceError(
                f"evidence must be a dict or a Series, not {type(evidence).__name__}"
            )
    states = {}
    for name, state in evidence.items():
        variable = names.get_variable_index(name)
        states[variable] = names.get_state_index(variable, state)
    return states


def resolve_likelihoods(names: Names, virtual_evidence: VirtualEvidence | list[Any]) -> Likelihoods:
    """Return each likelihood with its variable's index, in the model's order of states."""
    items: list[tuple[Hashable, Any]]
    if isinstance(virtual_evidence, list):
        items = [_align_likelihood(names, factor) for factor in virtual_evidence]
    else:
        items = list(virtual_evidence.items())
    return [_validate_likelihood(names, name, values) for name, values in items]


def _align_likelihood(names: Names, factor: DiscreteFactor) -> tuple[Hashable, Floats]:
    if not isinstance(factor, DiscreteFactor) or len(factor.variables) != 1:
        raise InvalidEvidenceError(
            f"virtual evidence must be factors or CPDs of one variable, not {factor!r}"
        )
    (name,) = factor.variables
    values = np.asarray(factor.values)
    factor_states = factor.state_names.get(name, range(values.size))
    model_states = names.get_state_names(names.get_variable_index(name))
    permutation = find_state_permutation(factor_states, model_states)
    if permutation is None or len(permutation) != values.size:
        raise InvalidEvidenceError(
            f"the virtual evidence on {name!r} has {values.size} values for the states "
            f"{factor_states!r}, but the model has the states {model_states!r}"
        )
    return name, values[permutation]


def _validate_likelihood(names: Names, name: Hashable, values: Any) -> tuple[int, Floats]:
    variable, description = names.get_variable_index(name), f"the virtual evidence on {name!r}"
    try:
        likelihood = to_float_array(values, description).copy()
    except InvalidModelError as error:
        raise InvalidEvidenceError(str(error)) from None
    if likelihood.shape != (cardinality := int(names.cardinalities[variable]),):
        raise InvalidEvidenceError(
            f"{description} needs {cardinality} values, not shape {likelihood.shape}"
        )
    if not all(0 <= value < np.inf for value in likelihood.tolist()):
        raise InvalidEvidenceError(f"{description} must be finite and at least 0, got {likelihood}")
    return variable, likelihood


def is_heuristic(order: Any) -> bool:
    """Test whether an ``elimination_order`` is None or the name of one of pgmpy's heuristics."""
    return order is None or (isinstance(order, str) and order.lower() in _LOWERCASE_HEURISTICS)


def check_elimination_order(names: Names, query: Query, order: Any) -> None:
    """Raise unless `order` is None, a heuristic's name, or an order of the variables to sum out.

    An order may omit the variables that `query` prunes.
    """
    if is_heuristic(order):
        return
    if isinstance(order, str) or not isinstance(order, Iterable):
        raise InvalidOptionError(
            f"elimination_order must be one of {ORDERING_HEURISTICS} or a list of variables, "
            f"got {order!r}"
        )
    is_summed = query.observations.states == UNOBSERVED
    is_summed[query.variables] = False
    indices = [names.get_variable_index(name) for name in order]
    for index in indices:
        if not is_summed[index]:
            raise InvalidOptionError(
                f"elimination_order contains {names.variables[index]!r}, which is queried or "
                "observed"
            )
    is_summed[indices] = False
    network = query.observations.network
    variables = np.unique(network.get_scope_variables(query.factors))
    if missing_names := [names.variables[index] for index in variables[is_summed[variables]]]:
        raise InvalidOptionError(f"elimination_order lacks the variables {missing_names!r:.200}")
