"""`fit_em`: the CPDs of a Bayesian network from incomplete data."""

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pgmpy.models import DiscreteBayesianNetwork

from semx.factors.arrays import Floats
from semx.factors.errors import InvalidEvidenceError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.inference.assignments.models import CpdColumns, normalize_cpds
from semx.inference.options import Options, check_number
from semx.inference.results import ConvergenceWarning
from semx.inference.runtime.threads import get_thread_count
from semx.inference.tabular.batch import BatchSolver
from semx.inference.tabular.buffers import States
from semx.inference.tabular.em_networks import build_fitted_network, build_initial_model
from semx.inference.tabular.encoding import encode_frame
from semx.inference.tabular.groups import find_unique_rows
from semx.inference.tabular.prediction import warn_impossible_rows

# The standard deviation of the noise on log probabilities that separates equal latent states.
SYMMETRY_BREAKING_STD = 0.7
# Probabilities that differ by less do not separate two latent states.
SYMMETRY_TOLERANCE = 1e-9
# The probability that replaces a zero of the initial CPDs, if those make a row impossible.
MIN_INITIAL_PROBABILITY = 1e-6
# Planning spends no more effort than for this many iterations, since EM often stops earlier.
MAX_PLANNED_ITERATION_COUNT = 20


def fit_em(
    network: DiscreteBayesianNetwork,
    data: pd.DataFrame,
    *,
    latent_card: Mapping[Hashable, int] | None = None,
    state_names: Mapping[Hashable, Sequence[Hashable]] | None = None,
    pseudo_counts: float = 0.0,
    sample_weight: ArrayLike | None = None,
    max_iter: int = 1000,
    tol: float = 1e-7,
    seed: int = 0,
    n_jobs: int | None = None,
    memory_limit: int | None = None,
) -> DiscreteBayesianNetwork:
    """Fit the CPDs of `network` by expectation maximization (Lauritzen 1995), with an exact E-step.

    Parameters
    ----------
    network : DiscreteBayesianNetwork
        Its CPDs, if any, are the initial values. It is not modified.
    data : DataFrame
        A column for each observed variable. NaN is a value that is missing at random, and a
        variable without a column is latent.
    latent_card : {variable: int}, optional
        The number of states of latent variables that no CPD mentions; by default 2.
    state_names : {variable: list}, optional
        The states of variables that no CPD mentions; by default those in `data`.
    pseudo_counts : float
        Added to every expected count. With 0, a parent configuration that has no count keeps its
        initial distribution, or else is uniform.
    sample_weight : (rows,) array, optional
    max_iter : int
    tol : float
        EM stops when an iteration changes the objective by less than this for each row. 0 runs
        exactly `max_iter` iterations.
    seed : int
        Seeds the initial CPDs that separate the states of latent variables.
    n_jobs, memory_limit
        As for `infer`.

    Returns
    -------
    DiscreteBayesianNetwork
        A new network. Its ``graph`` dict has ``"log_likelihood"`` of the data under the result,
        ``"log_likelihoods"`` before and after each iteration, and ``"converged"``.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` is reached, unless ``tol=0``.
    ImpossibleEvidenceWarning
        If the initial CPDs give a row probability zero. Their zeros are then smoothed.
    """
    check_number("pseudo_counts", pseudo_counts, 0)
    check_number("max_iter", max_iter, 1, integer=True)
    options = Options(
        tol=tol, seed=seed, threads=get_thread_count(n_jobs), memory_limit=memory_limit
    )
    model = normalize_cpds(build_initial_model(network, data, latent_card, state_names))
    row_weights = _validate_weights(sample_weight, len(data))
    weighted_mask = row_weights > 0
    states = encode_frame(data, model.names)[0][weighted_mask]
    unique_indices, inverse = find_unique_rows(states)
    run_count = min(max_iter, MAX_PLANNED_ITERATION_COUNT) + 1
    solver = BatchSolver(
        model, states[unique_indices], options, is_bayesian=True, run_count=run_count
    )
    weights, columns = (
        np.bincount(inverse, row_weights[weighted_mask]),
        CpdColumns.from_model(model),
    )
    em = _EmSteps(solver, weights, columns, pseudo_counts, np.exp(model.log_tables))
    noise = _draw_symmetry_noise(model, states[unique_indices], np.random.default_rng(seed))
    tables = em.normalize(np.exp(model.log_tables + noise))
    log_z, counts = em.compute_expected_counts(tables)
    if log_z.min() == -np.inf:
        consequence = "under the initial CPDs, whose zeros were therefore smoothed"
        warn_impossible_rows(data.index[weighted_mask], log_z[inverse] == -np.inf, consequence)
        tables = em.normalize(np.maximum(tables, MIN_INITIAL_PROBABILITY))
        log_z, counts = em.compute_expected_counts(tables)
    log_likelihoods, objective, change = (
        [float(weights @ log_z)],
        em.compute_objective(log_z, tables),
        math.inf,
    )
    for iteration in range(max_iter):
        tables = em.normalize(counts + pseudo_counts)
        log_z, counts = em.compute_expected_counts(tables, is_last=iteration + 1 == max_iter)
        log_likelihoods.append(float(weights @ log_z))
        previous_objective, objective = objective, em.compute_objective(log_z, tables)
        change = abs(objective - previous_objective) / weights.sum()
        if change < tol:
            break
    if change >= tol > 0:
        message = (
            f"fit_em did not converge in max_iter={max_iter} iterations: the last changed the "
            f"objective by {change:.3g} for each row, and tol is {tol:g}"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    fitted_network = build_fitted_network(network, model, tables)
    fitted_network.graph.update(
        log_likelihood=log_likelihoods[-1],
        log_likelihoods=log_likelihoods,
        converged=bool(change < tol),
    )
    return fitted_network


@dataclass(frozen=True, eq=False)
class _EmSteps:
    """The steps of EM, on CPDs that are concatenated as the model's ``log_tables`` is."""

    solver: BatchSolver
    weights: Floats
    columns: CpdColumns
    pseudo_counts: float
    default_tables: Floats

    def compute_expected_counts(
        self, tables: Floats, is_last: bool = False
    ) -> tuple[Floats, Floats]:
        """Return each row's log likelihood and, unless `is_last`, the expected counts."""
        with np.errstate(divide="ignore"):
            log_tables = np.log(tables)
        log_z, _, counts = self.solver.compute_marginals(
            None, log_tables, self.weights, None if is_last else "sum", variable_marginals=False
        )
        return log_z, counts

    def normalize(self, counts: Floats) -> Floats:
        """Return the CPDs that are proportional to `counts`, with the default where all are 0."""
        sums = self.columns.compute_sums(counts)
        return np.divide(counts, sums, out=self.default_tables.copy(), where=sums > 0)

    def compute_objective(self, log_z: Floats, tables: Floats) -> float:
        """Return the log likelihood plus the log prior, which no iteration decreases."""
        log_prior = (
            self.pseudo_counts * np.log(tables[tables > 0]).sum() if self.pseudo_counts else 0
        )
        return float(self.weights @ log_z + log_prior)


def _validate_weights(sample_weight: ArrayLike | None, row_count: int) -> Floats:
    if row_count == 0:
        raise InvalidEvidenceError("data must have at least one row, got 0")
    if sample_weight is None:
        return np.ones(row_count)
    try:
        weights = np.asarray(sample_weight, np.float64)
    except TypeError, ValueError:
        raise InvalidOptionError(
            f"sample_weight must be numbers, got {sample_weight!r:.60}"
        ) from None
    if weights.shape != (row_count,):
        raise InvalidOptionError(
            f"sample_weight must have shape ({row_count},), got {weights.shape}"
        )
    if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise InvalidOptionError(
            "sample_weight must be finite, non-negative and not all zero, got values from "
            f"{weights.min()} to {weights.max()}"
        )
    return weights


def _draw_symmetry_noise(model: FactorModel, states: States, rng: np.random.Generator) -> Floats:
    """Return noise for the CPDs with a parent that has two indistinguishable states.

    EM never separates two states on which all the children's CPDs agree, unless a row of `states`
    observes one of them together with a child.
    """
    noise = np.zeros(len(model.log_tables))
    slot_factors = np.arange(model.n_factors).repeat(model.arities)
    is_observed = np.ascontiguousarray(states.T >= 0)
    for variable in np.flatnonzero(~is_observed.all(axis=1)).tolist():
        slots = np.flatnonzero(model.scope_variables == variable)
        factors = slot_factors[slots]
        axes = slots - model.scope_offsets[factors]
        children = model.scope_variables[(slots - axes)[axes > 0]]
        is_labeled_row = is_observed[variable] & is_observed[children].any(axis=0)
        is_hidden = np.ones(model.cardinalities[variable], np.bool_)
        is_hidden[states[is_labeled_row, variable]] = False
        if is_hidden.sum() < 2:
            continue
        # A random projection of each state's slices tells whether any two are equal.
        projections = np.zeros(model.cardinalities[variable])
        for factor, axis in zip(factors[axes > 0], axes[axes > 0], strict=True):
            slices = np.exp(model.log_table(factor)).swapaxes(0, axis).reshape(len(projections), -1)
            projections += slices @ rng.normal(size=slices.shape[1])
        if (np.diff(np.sort(projections[is_hidden])) < SYMMETRY_TOLERANCE).any():
            for factor in factors[axes > 0]:
                start, size = model.table_starts[factor], model.log_table(factor).size
                noise[start : start + size] = rng.normal(0, SYMMETRY_BREAKING_STD, size)
    return noise
