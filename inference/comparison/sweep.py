"""Execution of a comparison. Finished rows remain available after an interrupt."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from semx.factors.errors import InvalidOptionError, SemxError
from semx.inference.backends import (
    ConfiguredBackend,
    Method,
    Task,
    configure,
    select_supported_options,
)
from semx.inference.comparison.cases import Case
from semx.inference.comparison.timing import time_call
from semx.inference.options import Options
from semx.inference.results import Beliefs, MapResult
from semx.inference.runtime.dask_executor import map_on_cluster
from semx.inference.runtime.threads import get_thread_count, map_on_threads

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_METHODS = {
    "MAR": ("bp", "trbp", "ctrw", "mean-field", "gibbs"),
    "MAP": ("max-product", "trws"),
    "MMAP": ("auto",),
}
# The methods' time limit does not apply to the reference, which must not block a sweep.
REFERENCE_TIME_LIMIT = 60.0
# A method can stop before its time limit: max-product reserves 15% of it for its bound.
MIN_TIMEOUT_FRACTION = 0.8

_BACKEND_TASKS: dict[str, Task] = {"MAR": "infer", "MAP": "infer_map", "MMAP": "infer_marginal_map"}
_MAP_DTYPES = {"error": float, "log_value": float, "bound": float, "optimal": "boolean"}
_METRIC_DTYPES: dict[str, dict[str, Any]] = {
    "MAR": {
        "error": float,
        "max_error": float,
        "log_z": float,
        "log_z_kind": object,
        "log_z_error": float,
    },
    "MAP": _MAP_DTYPES,
    "MMAP": _MAP_DTYPES,
}
_UNCERTAINTY_COLUMNS = ("log_z_lower_bound", "log_z_upper_bound", "log_z_standard_error")
_RUN_DTYPES = {"converged": bool, "iterations": "Int64", "seconds": float, "wall_seconds": float}


class Sweep:
    """Runs each method on each model. The constructor validates the parameters of `compare`."""

    def __init__(
        self, models: Any, methods: Any, task: str, reference: Method | None, **options: Any
    ) -> None:
        if task not in _BACKEND_TASKS:
            raise InvalidOptionError(f"task must be 'MAR', 'MAP' or 'MMAP', got {task!r}")
        self._task = task
        time_limits = _list_time_limits(options.get("time_limit"))
        if methods is None:
            methods = DEFAULT_METHODS[task]
            # The other defaults usually stop before any limit, so their curves would be flat.
            if len(time_limits) > 1 and "auto" not in methods:
                methods = (*methods, "auto")
        self._backends = _configure_runs(task, _label_methods(methods), options, time_limits)
        self._cases = {
            label: case.select_task(task) for label, case in _label_cases(models).items()
        }
        self._reference = None
        if reference is not None:
            reference_options = {"time_limit": REFERENCE_TIME_LIMIT}
            self._reference = _configure_for_task(task, reference, reference_options)
        dtypes = {**_METRIC_DTYPES[task], **_RUN_DTYPES}
        extra_columns = [*(_UNCERTAINTY_COLUMNS if task == "MAR" else ()), "time_limit"]
        self._dtypes = dtypes | dict.fromkeys(extra_columns, float)
        self._runs = [(model, *run) for model in self._cases for run in self._backends]
        self._finished_rows: dict[int, dict[str, Any]] = {}
        self.columns = [
            "model",
            "method",
            "status",
            *dtypes,
            "reference",
            "message",
            *extra_columns,
        ]

    def compute_rows(self, n_jobs: int | None, scheduler: str | None) -> None:
        """Compute the missing reference values, and then the rows."""
        # The lambdas must not capture self, as they may be sent to a cluster.
        task, cases, thread_count = self._task, dict(self._cases), get_thread_count(n_jobs)
        if (reference := self._reference) is not None:
            unsolved_cases = {
                label: case for label, case in cases.items() if not case.has_answers(task)
            }
            outcomes: dict[Hashable, Case | str] = {}
            _store_results(
                outcomes,
                lambda case: _solve_reference(task, case, reference),
                unsolved_cases,
                thread_count,
                scheduler,
            )
            failures = {}
            for label in unsolved_cases:
                if isinstance(outcome := outcomes[label], Case):
                    cases[label] = outcome
                else:
                    failures[label] = outcome
            _warn_reference_failures(failures)
        jobs = {
            index: (cases[model], backend) for index, (model, _, backend) in enumerate(self._runs)
        }
        _store_results(
            self._finished_rows, lambda job: _compute_row(task, *job), jobs, thread_count, scheduler
        )

    def get_rows(self) -> list[dict[str, Any]]:
        """Return the finished rows, in order. A missing metric is None or NaN."""
        empty_row = dict.fromkeys(self.columns)
        return [
            {**empty_row, "model": model, "method": method, **self._finished_rows[index]}
            for index, (model, method, _) in enumerate(self._runs)
            if index in self._finished_rows
        ]

    def to_frame(self) -> pd.DataFrame:
        """Return the finished rows as the table of `compare`."""
        import pandas as pd  # Slow to import, and the command needs it only for --plot.

        return pd.DataFrame(self.get_rows(), columns=self.columns).astype(self._dtypes)


def _store_results(
    results: dict[Any, Any],
    function: Callable[[Any], Any],
    items: Mapping[Any, Any],
    thread_count: int,
    scheduler: str | None,
) -> None:
    """Store ``function(item)`` in `results` under the item's key, as soon as it is available."""
    if scheduler and items:
        results.update(zip(items, map_on_cluster(function, items.values(), scheduler), strict=True))
    else:
        map_on_threads(
            lambda key: results.update({key: function(items[key])}), [*items], thread_count
        )


def _run_backend(task: str, case: Case, backend: ConfiguredBackend) -> Any:
    if task == "MMAP":
        return backend.infer_marginal_map(case.model, case.get_query_indices(), Options())
    return getattr(backend, _BACKEND_TASKS[task])(case.model, Options())


def _compute_row(task: str, case: Case, backend: ConfiguredBackend) -> dict[str, Any]:
    call = time_call(lambda: _run_backend(task, case, backend))
    row = _score_result(case, call.outcome)
    time_limit = backend.settings.get("time_limit")
    is_at_limit = time_limit is not None and call.wall_seconds >= MIN_TIMEOUT_FRACTION * time_limit
    if is_at_limit and not row["converged"]:
        row["status"] = "out of time"
    source = case.source if case.has_answers(task) else ""
    return row | {
        "seconds": call.cpu_seconds,
        "wall_seconds": call.wall_seconds,
        "reference": source,
        "time_limit": time_limit,
    }


def _score_result(case: Case, outcome: Any) -> dict[str, Any]:
    """Return the status and metric columns. A custom backend may raise or return anything."""
    try:
        if isinstance(outcome, Exception):
            raise outcome
        if not isinstance(outcome, Beliefs | MapResult):
            raise TypeError(f"expected Beliefs or MapResult, got {type(outcome).__name__}")
        metrics = case.figures(outcome)
    except Exception as error:
        return {"status": "failed", "converged": False, "message": _describe_error(error)}
    return metrics | {
        "converged": bool(outcome.converged),
        "iterations": int(outcome.iterations),
        "status": "ok" if outcome.converged else "not converged",
        "message": "",
    }


def _solve_reference(task: str, case: Case, reference: ConfiguredBackend) -> Case | str:
    """Return `case` with the result of `reference` as its reference values, or an error message."""
    try:
        result = _run_backend(task, case, reference)
        return case.answered_by(result) if result.converged else "it did not converge"
    except Exception as error:
        return _describe_error(error)


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, SemxError) else f"{type(error).__name__}: {error}"


def _warn_reference_failures(failures: Mapping[Hashable, str]) -> None:
    if failures:
        label, reason = next(iter(failures.items()))
        suffix = f" and {len(failures) - 1} more" if len(failures) > 1 else ""
        message = f"no errors for model {label}{suffix}, as the reference failed: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _list_time_limits(time_limit: Any) -> list[Any]:
    """Return the items of `time_limit`, or an empty list if it is a single value."""
    if _is_scalar(time_limit):
        return []
    if time_limits := list(time_limit):
        return time_limits
    raise InvalidOptionError("time_limit must be a number or a non-empty list of numbers")


def _configure_runs(
    task: str, methods: Mapping[Hashable, Method], options: dict[str, Any], time_limits: list[Any]
) -> list[tuple[Hashable, ConfiguredBackend]]:
    """Return each method's label and backend, once for each of its distinct time limits."""
    if not time_limits:
        return list(_configure_methods(task, methods, options).items())
    variants = [
        _configure_methods(task, methods, options | {"time_limit": limit}) for limit in time_limits
    ]
    runs = {
        (label, backends[label].settings.get("time_limit")): (label, backends[label])
        for label in methods
        for backends in variants
    }
    return list(runs.values())


def _configure_methods(
    task: str, methods: Mapping[Hashable, Method], options: dict[str, Any]
) -> dict[Hashable, ConfiguredBackend]:
    """Apply each of `options` to the methods that use it. At least one method must."""
    backends, unused_names = {}, set(options)
    for label, method in methods.items():
        method_options = select_supported_options(method, **options)
        backends[label] = _configure_for_task(task, method, method_options)
        unused_names -= method_options.keys()
    if backends and unused_names:
        raise InvalidOptionError(
            f"none of the methods {list(backends)} uses {', '.join(sorted(unused_names))}"
        )
    return backends


def _configure_for_task(task: str, method: Method, options: dict[str, Any]) -> ConfiguredBackend:
    backend = configure(method, **options)
    backend.check_task(_BACKEND_TASKS[task])
    return backend


def _label_cases(models: Any) -> dict[Hashable, Case]:
    """Label a file by its path, and any other model by its index in `models`."""
    if not isinstance(models, Mapping):
        # A pgmpy network iterates over its nodes, whose names would be read as paths.
        is_single = _is_scalar(models) or hasattr(models, "nodes")
        models = {
            os.fspath(model) if _is_path(model) else index: model
            for index, model in enumerate([models] if is_single else models)
        }
    return {label: _to_case(model) for label, model in models.items()}


def _to_case(model: Any) -> Case:
    if isinstance(model, Case):
        return model
    return Case.from_uai(model) if _is_path(model) else Case(model)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_scalar(value: object) -> bool:
    return isinstance(value, str) or not isinstance(value, Iterable)


def _label_methods(methods: Any) -> Mapping[Hashable, Method]:
    """Label a method by its name, or by the class name of its backend."""
    if isinstance(methods, Mapping):
        return methods
    method_by_label: dict[Hashable, Method] = {}
    for method in [methods] if _is_scalar(methods) else methods:
        label = method if isinstance(method, str) else type(configure(method).backend).__name__
        if label in method_by_label:
            raise InvalidOptionError(f"methods contains {label} twice; pass {{label: method}}")
        method_by_label[label] = method
    return method_by_label
