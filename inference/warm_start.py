"""Validation and conversion of the ``warm_start`` option."""

import dataclasses

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.composition import match_states
from semx.factors.errors import InvalidModelError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.factors.names import Names
from semx.inference.results import Beliefs, MapResult, Marginals


def adapt_warm_start(model: FactorModel, result: Beliefs | MapResult) -> Beliefs | MapResult:
    """Return `result` for the variables of `model`, which may be an edit of the result's model.

    Variables and states are matched by name. A new variable starts from its unary potentials.
    """
    names = result.marginals.names if isinstance(result, Beliefs) else result.names
    if names is None or (sources := map_states(names, model.names)) is None:
        check_warm_start(model, result)
        return result
    is_new = sources < 0
    if isinstance(result, Beliefs):
        flat = np.where(is_new, _compute_unary_distributions(model), result.marginals.flat[sources])
        adapted = dataclasses.replace(result, marginals=Marginals(model, flat), factor_source=None)
        check_warm_start(model, adapted)
        return adapted
    indicators = np.zeros(names.cardinalities.sum())
    indicators[compute_offsets(names.cardinalities)[:-1] + result.assignment] = 1
    assignment = find_best_states(model, np.where(is_new, model.log_unary, indicators[sources]))
    log_value = model.log_value(assignment)
    return dataclasses.replace(
        result, assignment=assignment, log_value=log_value, bound=np.inf, names=model.names
    )


def attach_names(model: FactorModel, result: MapResult) -> MapResult:
    """Return `result` with the names of `model`, so that it can warm-start an edited model."""
    return dataclasses.replace(result, names=model.names)


def map_states(old: Names, new: Names) -> Ints | None:
    """Return the flat index among the `old` states of each `new` state, or -1 for a new variable.

    Returns None if the states correspond by position: nothing changed, or everything was renamed.
    """
    if old is new:
        return None
    has_same_shape = np.array_equal(old.cardinalities, new.cardinalities)
    if old.variable_names == new.variable_names:
        # No edit removes a variable, so `check_warm_start` rejects a larger unnamed model.
        is_larger = len(old.cardinalities) > len(new.cardinalities)
        if is_larger or (has_same_shape and old.state_names == new.state_names):
            return None
        variables = np.arange(len(new.cardinalities))
        variables[len(old.cardinalities) :] = -1
    else:
        indices = map(old.find_variable_index, new.variables)
        variables = np.array([-1 if index is None else index for index in indices], np.int64)
    if variables.max(initial=-1) < 0:
        return None
    try:
        state_orders = match_states(new, old, variables)
    except InvalidModelError as error:
        if has_same_shape:
            return None
        raise InvalidOptionError(
            f"warm_start must come from a model with the same states: {error}"
        ) from None
    old_offsets, offsets = compute_offsets(old.cardinalities), compute_offsets(new.cardinalities)
    sources = expand_ranges(old_offsets[variables], new.cardinalities)
    for variable, order in state_orders.items():
        sources[offsets[variable] + order] = old_offsets[variables[variable]] + np.arange(
            len(order)
        )
    sources[(variables < 0).repeat(new.cardinalities)] = -1
    return sources


def _compute_unary_distributions(model: FactorModel) -> Floats:
    # The floor makes a variable without a possible state uniform; the backend reports it.
    log_unary, starts = np.maximum(model.log_unary, -1e300), model.state_offsets[:-1]
    weights = np.exp(log_unary - np.maximum.reduceat(log_unary, starts).repeat(model.cardinalities))
    return weights / np.add.reduceat(weights, starts).repeat(model.cardinalities)


def check_warm_start(model: FactorModel, warm_start: Beliefs | MapResult) -> None:
    """Raise `InvalidOptionError` unless `warm_start` is valid for the variables of `model`."""
    if isinstance(warm_start, MapResult):
        states, cardinalities = warm_start.assignment, model.cardinalities
        is_compatible = states.shape == cardinalities.shape and bool(
            ((states >= 0) & (states < cardinalities)).all()
        )
    else:
        is_compatible = np.array_equal(warm_start.marginals.offsets, model.state_offsets)
    if not is_compatible:
        raise InvalidOptionError(
            f"warm_start must come from a model with the same {model.n_variables} variables and "
            f"states, got {warm_start!r}"
        )
    if isinstance(warm_start, Beliefs):
        probabilities = warm_start.marginals.flat
        for value in probabilities[~((probabilities >= 0) & (probabilities < np.inf))][:1]:
            raise InvalidOptionError(
                f"the marginals of warm_start must be finite and non-negative, got {value}"
            )


def get_flat_marginals(model: FactorModel, result: Beliefs | MapResult) -> Floats:
    """Return the marginals of `result`, laid out as ``model.log_unary``; one-hot for MAP."""
    if isinstance(result, Beliefs):
        return result.marginals.flat
    return encode_one_hot(model, result.assignment)


def get_assignment(model: FactorModel, result: Beliefs | MapResult) -> Ints:
    """Return the assignment of `result`, or the mode of each of its marginals."""
    if isinstance(result, MapResult):
        return result.assignment
    return find_best_states(model, result.marginals.flat)


def encode_one_hot(model: FactorModel, assignment: Ints) -> Floats:
    """Return flat marginals that give `assignment` probability 1."""
    marginals = np.zeros(len(model.log_unary))
    marginals[model.state_offsets[:-1] + assignment] = 1
    return marginals


def find_best_states(model: FactorModel, scores: Floats) -> Ints:
    """Return each variable's first state of maximum score. `scores` has an entry for each state."""
    starts = model.state_offsets[:-1]
    if len(starts) and len(scores) == len(starts) * model.cardinalities.max():
        return scores.reshape(len(starts), -1).argmax(axis=1)
    maxima = np.maximum.reduceat(scores, starts).repeat(model.cardinalities)
    best_indices = np.flatnonzero(scores == maxima)
    return best_indices[np.searchsorted(best_indices, starts)] - starts
