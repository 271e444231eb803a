"""Results from the unaries alone: starting points, and what a run with no iterations returns."""

import functools

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.model import FactorModel
from semx.factors.table_entries import multiply_marginals
from semx.inference.options import Options
from semx.inference.results import Beliefs, FactorSource, MapResult, Marginals, Trace
from semx.inference.warm_start import find_best_states, get_assignment


def normalize_log_scores(model: FactorModel, log_scores: Floats) -> tuple[Floats, float]:
    """Return each variable's softmax of the flat `log_scores`, and the total log normalizer."""
    starts, cardinalities = model.state_offsets[:-1], model.cardinalities
    maxima = np.maximum.reduceat(log_scores, starts)
    weights = np.exp(log_scores - maxima.repeat(cardinalities))
    totals = np.add.reduceat(weights, starts)
    return weights / totals.repeat(cardinalities), float((maxima + np.log(totals)).sum())


def make_product_source(model: FactorModel, marginals: Marginals) -> FactorSource:
    """Return the ``factor_source`` of a fully factorized distribution."""
    return FactorSource(
        functools.partial(_compute_product_belief, model, marginals),
        functools.partial(multiply_marginals, model, marginals.flat),
    )


def _compute_product_belief(model: FactorModel, marginals: Marginals, factor: int) -> Floats:
    """Return the outer product of the `marginals` of the variables of `factor`."""
    scope = model.scope(range(model.n_factors)[factor])
    return functools.reduce(np.multiply.outer, map(marginals.at, scope), np.ones(()))


def make_unary_beliefs(model: FactorModel, method: str, options: Options) -> Beliefs:
    """Return the unconverged result of a `method` whose time limit allows no iteration."""
    probabilities, log_z = normalize_log_scores(model, model.log_unary)
    marginals = Marginals(model, probabilities)
    return Beliefs(
        marginals,
        log_z,
        converged=False,
        method=method,
        trace=_make_empty_trace(options),
        factor_source=make_product_source(model, marginals),
    )


def make_unary_map_result(model: FactorModel, method: str, options: Options) -> MapResult:
    """Return the counterpart of `make_unary_beliefs` for MAP, or a better warm start."""
    candidates = [find_best_states(model, model.log_unary)]
    if options.warm_start is not None:
        candidates.append(get_assignment(model, options.warm_start))
    assignment, trace = max(candidates, key=model.log_value), _make_empty_trace(options)
    log_value = model.log_value(assignment)
    return MapResult(assignment, log_value, converged=False, method=method, trace=trace)


def _make_empty_trace(options: Options) -> Trace | None:
    return Trace(np.zeros(0), np.zeros(0)) if options.trace else None
