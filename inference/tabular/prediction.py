"""The DataFrame methods of the pgmpy classes."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.factors.errors import (
    ImpossibleEvidenceError,
    IntractableError,
    InvalidEvidenceError,
    NoFeasibleAssignmentError,
)
from semx.factors.model import FactorModel
from semx.inference.api import infer
from semx.inference.assignments.frames import build_state_frame
from semx.inference.assignments.models import apply_observed_states, normalize_cpds
from semx.inference.assignments.samples import draw_samples
from semx.inference.assignments.top_assignments import find_top_assignments
from semx.inference.backends import ConfiguredBackend, Task, configure
from semx.inference.options import Options
from semx.inference.results import ConvergenceWarning
from semx.inference.runtime.threads import get_thread_count, map_on_threads
from semx.inference.tabular.batch import BatchSolver
from semx.inference.tabular.buffers import States
from semx.inference.tabular.encoding import encode_frame, format_labels
from semx.inference.tabular.groups import find_unique_rows
from semx.inference.tabular.program import Mask
from semx.inference.tabular.result_frames import (
    build_probability_frame,
    complete_frame,
    select_targets,
)

# Without a time limit, "auto" decides row by row if a junction tree takes longer for each.
MAX_AUTO_SECONDS_PER_ROW = 5.0
# Warnings are attributed to the first caller outside this directory.
_PACKAGE_PREFIXES = (__file__.rpartition("tabular")[0],)


class ImpossibleEvidenceWarning(RuntimeWarning):
    """Some rows of a DataFrame have probability zero. ``rows`` lists all their index labels."""

    def __init__(self, message: str, rows: Sequence[Hashable] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)


def warn_impossible_rows(index: pd.Index, is_impossible: Mask, consequence: str) -> None:
    """Issue an `ImpossibleEvidenceWarning` if any row of `is_impossible` is set."""
    if labels := index[is_impossible].tolist():
        message = f"{len(labels)} of {len(index)} rows have probability zero {consequence}"
        warning = ImpossibleEvidenceWarning(f"{message}: {format_labels(labels)}", labels)
        warnings.warn(warning, skip_file_prefixes=_PACKAGE_PREFIXES)


def predict_probability(
    model: FactorModel,
    data: pd.DataFrame,
    variables: Iterable[Hashable] | None,
    *,
    method: ConfiguredBackend,
    is_bayesian: bool,
    n_jobs: int | None,
) -> pd.DataFrame:
    """Return each row's marginals of `variables`, in columns named "variable_state".

    The default `variables` are those that at least one row leaves unobserved.
    """
    states, column_variables = encode_frame(data, model.names)
    targets = select_targets(model.names, states, column_variables, variables)
    if not len(targets) and len(data):
        reason = "data observes all of them" if variables is None else "variables is empty"
        raise InvalidEvidenceError(f"there is no variable to predict: {reason}")
    unique_indices, inverse = find_unique_rows(states)
    model = normalize_cpds(model) if is_bayesian else model
    is_target = np.isin(np.arange(model.n_variables), targets)
    state_mask = is_target.repeat(model.cardinalities)

    def solve_batch(solver: BatchSolver) -> tuple[Floats, Floats]:
        log_z, marginals, _ = solver.compute_marginals()
        return np.minimum(marginals, 1, out=marginals), log_z

    marginals, is_impossible = _solve_rows(
        model,
        states[unique_indices],
        method,
        n_jobs,
        task="infer",
        solver_settings={"is_target": is_target, "is_bayesian": is_bayesian},
        solve_batch=solve_batch,
        read_result=lambda beliefs: beliefs.marginals.flat[state_mask],
        empty_row=np.zeros(state_mask.sum()),
    )
    marginals[is_impossible] = np.nan
    warn_impossible_rows(data.index, is_impossible[inverse], "and give NaN")
    return build_probability_frame(model.names, targets, marginals[inverse], data.index)


def predict_states(
    model: FactorModel,
    data: pd.DataFrame,
    stochastic: bool,
    seed: int | None,
    *,
    method: ConfiguredBackend,
    is_bayesian: bool,
    n_jobs: int | None,
) -> pd.DataFrame:
    """Return `data` completed by each row's most probable assignment, or by a sample."""
    states, column_variables = encode_frame(data, model.names)
    unique_indices, inverse = find_unique_rows(states)
    if stochastic:
        model = normalize_cpds(model) if is_bayesian else model
        assignments, is_impossible = _sample_rows(model, states, inverse, seed, method, n_jobs)
    else:
        if not method.supports_task("infer_map"):
            method = configure("auto", **_get_limits(method))
        assignments, is_impossible = _solve_rows(
            model,
            states[unique_indices],
            method,
            n_jobs,
            task="infer_map",
            solver_settings={},
            solve_batch=BatchSolver.find_assignments,
            read_result=lambda result: result.assignment,
            empty_row=np.zeros(model.n_variables, np.int64),
        )
        assignments, is_impossible = assignments[inverse], is_impossible[inverse]
    assignments[is_impossible] = states[is_impossible]
    warn_impossible_rows(data.index, is_impossible, "and are not completed")
    return complete_frame(model.names, data, column_variables, states, assignments)


def draw_sample_frame(
    model: FactorModel,
    n_samples: int,
    seed: int | None,
    *,
    method: ConfiguredBackend,
    n_jobs: int | None,
    is_bayesian: bool = False,
) -> pd.DataFrame:
    """Return `draw_samples` of `model` as state names."""
    model = normalize_cpds(model) if is_bayesian else model
    return draw_samples(
        model, n_samples, n_jobs=n_jobs, **_get_sampler_settings(method, seed)
    ).to_frame()


def find_top_assignment_frame(
    model: FactorModel, k: int, *, method: ConfiguredBackend, n_jobs: int | None
) -> pd.DataFrame:
    """Return `find_top_assignments` of `model` as state names, with a column "_probability"."""
    limits = _get_limits(method)
    results = find_top_assignments(model, k, **limits)
    log_z = infer(model, "exact", n_jobs=n_jobs, **limits).log_z
    frame = build_state_frame(model.names, np.array([result.assignment for result in results]))
    probabilities = np.exp([result.log_value - log_z for result in results])
    return pd.concat([frame, pd.Series(probabilities, name="_probability")], axis=1)


def _get_limits(method: ConfiguredBackend) -> dict[str, Any]:
    return {name: method.settings.get(name) for name in ("time_limit", "memory_limit")}


def _get_sampler_settings(method: ConfiguredBackend, seed: int | None) -> dict[str, Any]:
    sampler = {"exact": "exact", "gibbs": "mcmc"}.get(method.name or "", "auto")
    seed = method.settings.get("seed", 0) if seed is None else seed
    return {"method": sampler, "seed": seed, **_get_limits(method)}


def _solve_rows(
    model: FactorModel,
    states: States,
    method: ConfiguredBackend,
    n_jobs: int | None,
    *,
    task: Task,
    solver_settings: dict[str, Any],
    solve_batch: Callable[[BatchSolver], tuple[np.ndarray, Floats]],
    read_result: Callable[[Any], np.ndarray],
    empty_row: np.ndarray,
) -> tuple[np.ndarray, Mask]:
    """Return a result for each row of `states`, and the mask of the impossible rows."""
    thread_count = get_thread_count(n_jobs)
    options = Options(**{"threads": thread_count, **method.settings})
    if method.name in ("exact", "auto"):
        solver = BatchSolver(model, states, options, **solver_settings)
        max_seconds = len(states) * (options.time_limit or MAX_AUTO_SECONDS_PER_ROW)
        try:
            if method.name == "exact" or solver.predicted_seconds <= max_seconds:
                results, log_values = solve_batch(solver)
                return results, log_values == -np.inf
        except IntractableError:
            if method.name == "exact":
                raise
    results = np.tile(empty_row, (len(states), 1))
    is_impossible, is_unconverged = np.zeros((2, len(states)), np.bool_)

    def solve_row(row: int) -> None:
        try:
            result = getattr(method, task)(apply_observed_states(model, states[row]), Options())
        except ImpossibleEvidenceError, NoFeasibleAssignmentError:
            is_impossible[row] = True
        else:
            is_impossible[row] = task == "infer_map" and not result.feasible
            results[row], is_unconverged[row] = read_result(result), not result.converged

    map_on_threads(solve_row, range(len(states)), thread_count)
    if is_unconverged.any() and options.tol > 0:
        message = (
            f"{method.name or 'the method'} did not converge on {is_unconverged.sum()} of "
            f"{len(states)} distinct rows"
        )
        warnings.warn(message, ConvergenceWarning, skip_file_prefixes=_PACKAGE_PREFIXES)
    return results, is_impossible


def _sample_rows(
    model: FactorModel,
    states: States,
    labels: Ints,
    seed: int | None,
    method: ConfiguredBackend,
    n_jobs: int | None,
) -> tuple[Ints, Mask]:
    """Return a sample for each row, and the impossible rows. Equal rows have equal `labels`."""
    settings = _get_sampler_settings(method, seed)
    order, offsets = np.argsort(labels, kind="stable"), compute_offsets(np.bincount(labels))
    seeds = np.random.default_rng(Options(seed=settings.pop("seed")).seed).integers(
        2**63, size=len(offsets)
    )
    assignments, is_impossible = np.zeros(states.shape, np.int64), np.zeros(len(states), np.bool_)

    def sample_rows(label: int) -> None:
        rows = order[offsets[label] : offsets[label + 1]]
        row_model = apply_observed_states(model, states[rows[0]])
        try:
            assignments[rows] = draw_samples(
                row_model, len(rows), seed=seeds[label], n_jobs=1, **settings
            )
        except ImpossibleEvidenceError, NoFeasibleAssignmentError:
            is_impossible[rows] = True

    map_on_threads(sample_rows, range(len(offsets) - 1), get_thread_count(n_jobs))
    return assignments, is_impossible
