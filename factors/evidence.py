"""Adds hard and virtual evidence to the unary log-potentials."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from semx.factors import validation
from semx.factors.arrays import Floats, Ints, expand_ranges
from semx.factors.errors import ImpossibleEvidenceError, InvalidEvidenceError, InvalidModelError
from semx.factors.names import Names

Evidence = Mapping[Any, Hashable]
VirtualEvidence = Mapping[Any, ArrayLike]


def add_evidence(
    names: Names,
    state_offsets: Ints,
    log_unary: Floats,
    evidence: Evidence | None,
    virtual_evidence: VirtualEvidence | None,
) -> Floats:
    """Return a copy of `log_unary` with the evidence, or `log_unary` itself if there is none."""
    for parameter, argument in ("evidence", evidence), ("virtual_evidence", virtual_evidence):
        if argument is not None and not isinstance(argument, Mapping):
            raise InvalidEvidenceError(f"{parameter} must be a dict, not {type(argument).__name__}")
    if not evidence and not virtual_evidence:
        return log_unary
    log_unary = log_unary.copy()
    for name, log_likelihood in _iterate_log_likelihoods(
        names, evidence or {}, virtual_evidence or {}
    ):
        start = state_offsets[names.get_variable_index(name)]
        log_potentials = log_unary[start : start + len(log_likelihood)]
        log_potentials += log_likelihood
        if log_potentials.max() == -np.inf:
            raise ImpossibleEvidenceError(f"the evidence on {name!r} has probability zero")
    return log_unary


def clamp_states(cardinalities: Ints, log_unary: Floats, states: Ints) -> Floats:
    """Return a copy of `log_unary` that allows only `states`. A negative one allows all."""
    observed_states = states.repeat(cardinalities)
    all_states = expand_ranges(np.zeros_like(cardinalities), cardinalities)
    return np.where((observed_states < 0) | (observed_states == all_states), log_unary, -np.inf)


def _iterate_log_likelihoods(
    names: Names, evidence: Evidence, virtual_evidence: VirtualEvidence
) -> Iterator[tuple[Hashable, Floats]]:
    for name, state in evidence.items():
        variable = names.get_variable_index(name)
        indicator = np.full(names.cardinalities[variable], -np.inf)
        indicator[names.get_state_index(variable, state)] = 0
        yield name, indicator
    for name, likelihood in virtual_evidence.items():
        cardinality = names.cardinalities[names.get_variable_index(name)]
        yield name, _to_log_likelihood(name, likelihood, cardinality)


def _to_log_likelihood(name: Hashable, likelihood: ArrayLike, cardinality: int) -> Floats:
    description = f"the virtual evidence on {name!r}"
    try:
        values = validation.to_float_array(likelihood, description)
        if values.shape != (cardinality,):
            raise InvalidEvidenceError(
                f"{description} needs {cardinality} values, not shape {values.shape}"
            )
        return validation.to_log_potentials(values, False, lambda _: description)
    except InvalidModelError as error:
        raise InvalidEvidenceError(str(error)) from None
