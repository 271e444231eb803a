"""`infer` and `infer_map`: any method, on one model or a batch."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any, overload

import numpy as np

from semx.factors.errors import InvalidEvidenceError, InvalidModelError, NoFeasibleAssignmentError
from semx.factors.model import Evidence, FactorModel, VirtualEvidence
from semx.factors.names import Names
from semx.inference.backends import ConfiguredBackend, Method, configure
from semx.inference.options import Options
from semx.inference.results import Beliefs, ConvergenceWarning, MapResult
from semx.inference.runtime.dask_executor import map_on_cluster
from semx.inference.runtime.threads import get_thread_count, map_on_threads


@overload
def infer(model: FactorModel, method: Method = ..., **options: Any) -> Beliefs: ...
@overload
def infer(model: Iterable[FactorModel], method: Method = ..., **options: Any) -> list[Beliefs]: ...
def infer(
    model: FactorModel | Iterable[FactorModel],
    method: Method = "auto",
    *,
    evidence: Evidence | None = None,
    virtual_evidence: VirtualEvidence | None = None,
    n_jobs: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Beliefs | list[Beliefs]:
    """Compute every marginal and log Z.

    Parameters
    ----------
    model : FactorModel, or a list of them
    method : str or Backend
        One of `method_names`, or an object that satisfies `Backend`.
    evidence : {variable: state}, optional
    virtual_evidence : {variable: likelihood of each state}, optional
        Both apply to every model of a list.
    n_jobs : int, optional
        Threads; by default one for each core.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers then solve the models, one to a thread.
    **options
        The fields of `Options`, and those of the backend. An option that a built-in method does
        not use raises `InvalidOptionError`.

    Returns
    -------
    Beliefs, or a list of them

    Warns
    -----
    ConvergenceWarning
        Once for a call in which any run did not converge, unless ``tol=0``.
    """
    backend = configure(method, **options)
    backend.check_task("infer")
    solver = functools.partial(backend.run_task, "infer")
    return _solve_models(solver, backend, model, evidence, virtual_evidence, n_jobs, scheduler)


@overload
def infer_map(model: FactorModel, method: Method = ..., **options: Any) -> MapResult: ...
@overload
def infer_map(
    model: Iterable[FactorModel], method: Method = ..., **options: Any
) -> list[MapResult]: ...
def infer_map(
    model: FactorModel | Iterable[FactorModel],
    method: Method = "auto",
    *,
    variables: Iterable[Hashable] | None = None,
    evidence: Evidence | None = None,
    virtual_evidence: VirtualEvidence | None = None,
    n_jobs: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> MapResult | list[MapResult]:
    """Find a most probable assignment, its log value and a bound on the optimum.

    The warning and the other parameters are those of `infer`.

    Parameters
    ----------
    variables : list of variables, optional
        Solves marginal MAP: the assignment has the states of these variables, in this order, and
        the log value sums out all others.

    Raises
    ------
    NoFeasibleAssignmentError
        If the method found only assignments of probability zero. ``max-product`` instead returns
        its decisions, with ``feasible`` and ``converged`` false.
    """
    backend = configure(method, **options)
    if variables is None:
        backend.check_task("infer_map")
        solver = functools.partial(backend.run_task, "infer_map")
    else:
        backend.check_task("infer_marginal_map")
        if isinstance(variables, str) or not isinstance(variables, Iterable):
            raise InvalidEvidenceError(f"variables must be a list, such as [{variables!r}]")
        solver = functools.partial(_solve_marginal_map, backend, list(variables))
    return _solve_models(solver, backend, model, evidence, virtual_evidence, n_jobs, scheduler)


def resolve_variables(
    names: Names, variables: Iterable[Hashable], observed: Container[int] = ()
) -> list[int]:
    """Return the indices of `variables`, which must be distinct and not in `observed`."""
    indices: dict[int, None] = {}
    for name in variables:
        index = names.get_variable_index(name)
        if index in observed:
            raise InvalidEvidenceError(f"variable {name!r} is both queried and observed")
        if index in indices:
            raise InvalidEvidenceError(f"variable {name!r} is queried twice")
        indices[index] = None
    return list(indices)


def _solve_marginal_map(
    backend: ConfiguredBackend, variables: list[Hashable], model: FactorModel, options: Options
) -> MapResult:
    indices = np.array(resolve_variables(model.names, variables), np.int64)
    return backend.run_task("infer_marginal_map", model, indices, options)


def _solve_models(
    solver: Callable[[FactorModel, Options], Any],
    configured: ConfiguredBackend,
    model_or_batch: FactorModel | Iterable[FactorModel],
    evidence: Evidence | None,
    virtual_evidence: VirtualEvidence | None,
    n_jobs: int | None,
    scheduler: str | None,
) -> Any:
    models = _validate_batch(model_or_batch)
    thread_count = get_thread_count(n_jobs)
    threads_per_model = 1 if scheduler else max(1, thread_count // max(1, len(models)))
    options = Options(**{"threads": threads_per_model, **configured.settings})
    if options.warm_start is not None or options.memory_limit is not None:
        for model in models:
            configured.check_model(model, options)
    if evidence is not None or virtual_evidence is not None:
        models = [model.condition(evidence, virtual_evidence) for model in models]
    if scheduler:
        results = list(map_on_cluster(lambda model: solver(model, options), models, scheduler))
    else:
        results = map_on_threads(lambda model: solver(model, options), models, thread_count)
    for index, result in enumerate(results):
        if isinstance(result, MapResult) and not result.feasible:
            if result.method != "max-product" or configured.name == "auto":
                location = f" for model {index}" if len(results) > 1 else ""
                raise NoFeasibleAssignmentError(
                    f"{result.method} found no assignment of positive probability{location}"
                )
            results[index] = dataclasses.replace(result, converged=False)
    unconverged = [result for result in results if not result.converged]
    if unconverged and options.tol > 0:
        _warn_unconverged(unconverged, len(results))
    return results[0] if isinstance(model_or_batch, FactorModel) else results


def _warn_unconverged(unconverged: list[Beliefs | MapResult], model_count: int) -> None:
    result = unconverged[0]
    location = f" on {len(unconverged)} of {model_count} models" if model_count > 1 else ""
    reason = " within its iteration or time limit"
    if isinstance(result, MapResult) and not result.feasible:
        reason = " to a feasible assignment"
    elif isinstance(result, Beliefs) and "check_failure" in result.diagnostics:
        reason = f" to a verified result: {result.diagnostics['check_failure']}"
    message = f"{result.method} did not converge{location}{reason}"
    warnings.warn(message, ConvergenceWarning, stacklevel=4)


def _validate_batch(model_or_batch: Any) -> list[FactorModel]:
    models = list(model_or_batch) if isinstance(model_or_batch, Iterable) else [model_or_batch]
    if not all(isinstance(model, FactorModel) for model in models):
        raise InvalidModelError(
            f"model must be a FactorModel or a list of them, got {type(model_or_batch).__name__}; "
            "FactorModel.from_pgmpy converts a pgmpy network"
        )
    return models
