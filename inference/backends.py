"""The backend protocols, the registry of method names, and the checks of tasks and options."""

import dataclasses
import functools
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from semx.factors.arrays import Ints
from semx.factors.errors import IntractableError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.inference.options import Options
from semx.inference.results import Beliefs, MapResult
from semx.inference.warm_start import adapt_warm_start, attach_names

type Task = Literal["infer", "infer_map", "infer_marginal_map"]

ENTRY_POINT_GROUP = "semx.backends"

_TASK_DESCRIPTIONS: dict[Task, str] = {
    "infer": "marginals",
    "infer_map": "MAP assignments",
    "infer_marginal_map": "marginal MAP assignments",
}
_SHARED_OPTIONS = frozenset(field.name for field in dataclasses.fields(Options))
# The options that only some algorithms have, with the values that request nothing. The other
# shared options are limits or guarantees that every method meets.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "damping": (None, 0),
    "schedule": ("sequential",),
    "edge_weights": ("auto",),
    "warm_start": (None,),
}
_BP_OPTIONS = ("damping", "schedule", "warm_start")
_TRW_OPTIONS = (*_BP_OPTIONS, "edge_weights")


class _BuiltInMethod(NamedTuple):
    """A backend's import path, and the keys of `_NEUTRAL_VALUES` that it applies."""

    import_path: str
    algorithm_options: tuple[str, ...] = ()


_BUILT_IN_METHODS = {
    "auto": _BuiltInMethod("auto.backend:Auto", ("warm_start",)),
    "bp": _BuiltInMethod("message_passing.sum_product:BeliefPropagation", _BP_OPTIONS),
    "trbp": _BuiltInMethod("message_passing.sum_product:TreeReweighted", _TRW_OPTIONS),
    "ctrw": _BuiltInMethod("message_passing.convergent:ConvergentTreeReweighted", _TRW_OPTIONS),
    "max-product": _BuiltInMethod("message_passing.max_product:MaxProduct", _BP_OPTIONS),
    "trws": _BuiltInMethod("message_passing.max_product:SequentialTreeReweighted", ("warm_start",)),
    "graph-cut": _BuiltInMethod("graph_cut.backend:GraphCut", ("warm_start",)),
    "lns": _BuiltInMethod("search.backend:LargeNeighborhoodSearch", ("warm_start",)),
    "branch-and-bound": _BuiltInMethod("search.backend:BranchAndBoundSearch", ("warm_start",)),
    "mean-field": _BuiltInMethod("mean_field.backend:MeanField", ("warm_start",)),
    "gibbs": _BuiltInMethod("sampling.gibbs:Gibbs"),
    "exact": _BuiltInMethod("elimination.exact:Exact"),
    "join-graph": _BuiltInMethod("elimination.join_graph:JoinGraph", ("damping",)),
    "tempering": _BuiltInMethod("sampling.tempering:Tempering"),
    "importance": _BuiltInMethod("partition.backends:Importance"),
    "conditioning": _BuiltInMethod("partition.backends:Conditioning"),
    "gbp": _BuiltInMethod("regions.backend:GeneralizedBeliefPropagation"),
}
_MESSAGE_PASSING_METHODS = frozenset({"bp", "trbp", "ctrw", "max-product", "trws"})


class Backend(Protocol):
    """Computes marginals. It may be called from several threads at once.

    If it is a dataclass, its fields can be set as options of `infer`.
    """

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Solve a model, whose evidence is already in its ``log_unary``."""


class MapBackend(Protocol):
    """Finds a most probable assignment. One object may be a `Backend` as well."""

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Solve a model, whose evidence is already in its ``log_unary``."""


class MarginalMapBackend(Protocol):
    """Finds the most probable states of some variables, with the others summed out."""

    def infer_marginal_map(
        self, model: FactorModel, variables: Ints, options: Options
    ) -> MapResult:
        """Solve a model for the variables with the indices `variables`."""


@dataclass(frozen=True, eq=False)
class ConfiguredBackend:
    """A backend with bound ``settings``, which override the caller's `Options`.

    ``name`` is the method's name, or None if the backend was passed as an object.
    """

    backend: Any
    settings: Mapping[str, Any]
    name: str | None = None

    def supports_task(self, task: Task) -> bool:
        """Return whether the backend implements `task`."""
        return hasattr(self.backend, task)

    def check_task(self, task: Task) -> None:
        """Raise `InvalidOptionError` unless the backend implements `task` with these settings."""
        if not self.supports_task(task):
            actual = " and ".join(
                description
                for other_task, description in _TASK_DESCRIPTIONS.items()
                if self.supports_task(other_task)
            )
            raise InvalidOptionError(
                f"method {self.name or type(self.backend).__name__!r} does not offer {task}: "
                f"it computes {actual}, not {_TASK_DESCRIPTIONS[task]}"
            )
        if task == "infer_map" and self.name == "join-graph" and self.settings.get("damping"):
            raise InvalidOptionError("method 'join-graph' does not use damping in infer_map")

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Call the backend's ``infer`` with the bound settings."""
        return self.run_task("infer", model, self._validate_call("infer", model, options))

    def infer_map(self, model: FactorModel, options: Options) -> MapResult:
        """Call the backend's ``infer_map`` with the bound settings."""
        return self.run_task("infer_map", model, self._validate_call("infer_map", model, options))

    def infer_marginal_map(
        self, model: FactorModel, variables: Ints, options: Options
    ) -> MapResult:
        """Call the backend's ``infer_marginal_map`` with the bound settings."""
        options = self._validate_call("infer_marginal_map", model, options)
        return self.run_task("infer_marginal_map", model, variables, options)

    def run_task(self, task: Task, model: FactorModel, *arguments: Any) -> Any:
        """Call the backend with `arguments`, whose options are already merged and validated."""
        options = arguments[-1]
        if options.warm_start is not None and self.name in _BUILT_IN_METHODS:
            warm_start = adapt_warm_start(model, options.warm_start)
            arguments = *arguments[:-1], dataclasses.replace(options, warm_start=warm_start)
        if model.structured is None:
            result = getattr(self.backend, task)(model, *arguments)
        else:
            from semx.inference.structured.dispatch import run_structured_task  # slow to import

            result = run_structured_task(self.backend, self.name, task, model, *arguments)
        is_built_in_map = task == "infer_map" and self.name in _BUILT_IN_METHODS
        return attach_names(model, result) if is_built_in_map else result

    def _validate_call(self, task: Task, model: FactorModel, options: Options) -> Options:
        self.check_task(task)
        if self.settings:
            options = Options(**{**vars(options), **self.settings})
        self.check_model(model, options)
        return options

    def check_model(self, model: FactorModel, options: Options) -> None:
        """Check the options of a built-in method whose validity depends on `model`."""
        if options.memory_limit is not None and self.name in _MESSAGE_PASSING_METHODS:
            message_bytes = 8 * int(model.cardinalities[model.scope_variables].sum())
            if message_bytes > options.memory_limit:
                raise IntractableError(
                    f"the messages of {self.name!r} need {message_bytes} bytes, and memory_limit "
                    f"is {options.memory_limit}"
                )


Method = str | Backend | MapBackend | MarginalMapBackend


def method_names() -> list[str]:
    """Return the names of the built-in methods, then those that installed packages register."""
    return list(dict.fromkeys([*_BUILT_IN_METHODS, *_get_entry_points().names]))


def configure(method: Method, /, **options: Any) -> ConfiguredBackend:
    """Bind options to a method. The result can be passed wherever a method's name can.

    Raises
    ------
    InvalidOptionError
        If the method or an option is unknown, a value is out of range, or the method is built in
        and does not use an option.
    """
    name = method if isinstance(method, str) else None
    backend = _instantiate_backend(method) if name is None else _load_backend(name)
    if isinstance(backend, ConfiguredBackend):
        backend, name, options = backend.backend, backend.name, {**options, **backend.settings}
    if not options:
        return ConfiguredBackend(backend, {}, name)
    settings = {key: value for key, value in options.items() if key in _SHARED_OPTIONS}
    field_values = {key: value for key, value in options.items() if key not in settings}
    Options(**settings)
    if field_values:
        backend = _replace_fields(backend, field_values)
    configured = ConfiguredBackend(backend, settings, name)
    for key in settings.keys() & _NEUTRAL_VALUES.keys():
        if _is_ignored(configured, key, settings[key]):
            supporting_methods = [
                method_name
                for method_name, entry in _BUILT_IN_METHODS.items()
                if key in entry.algorithm_options
            ]
            condition = " with accelerate=False" if name in supporting_methods else ""
            raise InvalidOptionError(
                f"method {name!r}{condition} does not use {key}, got {settings[key]!r:.60}; "
                f"the methods that use it are {', '.join(supporting_methods)}"
            )
    return configured


def select_supported_options(method: Method, /, **options: Any) -> dict[str, Any]:
    """Return `options` without the shared ones that `configure` would reject as unused.

    This serves callers that pass one set of defaults to whichever method the user selects.
    """
    configured = configure(method)
    return {key: value for key, value in options.items() if not _is_ignored(configured, key, value)}


def _is_ignored(configured: ConfiguredBackend, key: str, value: Any) -> bool:
    if key not in _NEUTRAL_VALUES or configured.name not in _BUILT_IN_METHODS:
        return False
    if isinstance(value, str | int | float | None) and value in _NEUTRAL_VALUES[key]:
        return False
    if key in ("damping", "schedule") and not getattr(configured.backend, "accelerate", True):
        return True
    return key not in _BUILT_IN_METHODS[configured.name].algorithm_options


def _replace_fields(backend: Any, field_values: dict[str, Any]) -> Any:
    fields = dataclasses.fields(backend) if dataclasses.is_dataclass(backend) else ()
    valid_names = _SHARED_OPTIONS | {field.name for field in fields}
    for name in field_values.keys() - valid_names:
        raise InvalidOptionError(
            f"unknown option {name!r}; choose from {', '.join(sorted(valid_names))}"
        )
    return dataclasses.replace(backend, **field_values)


@functools.cache
def _load_backend(name: str) -> Any:
    if name in _BUILT_IN_METHODS:
        return pkgutil.resolve_name(f"semx.inference.{_BUILT_IN_METHODS[name].import_path}")()
    entry_points = _get_entry_points()
    if name not in entry_points.names:
        raise InvalidOptionError(
            f"unknown method {name!r}; choose from {', '.join(method_names())}"
        )
    return _instantiate_backend(entry_points[name].load())


def _instantiate_backend(backend: Any) -> Any:
    if not any(hasattr(backend, task) for task in _TASK_DESCRIPTIONS):
        raise InvalidOptionError(
            f"method must be a name or an object with infer(model, options), got {backend!r}"
        )
    return backend() if isinstance(backend, type) else backend


def _get_entry_points() -> Any:
    from importlib.metadata import entry_points  # slow to import, and rarely needed

    return entry_points(group=ENTRY_POINT_GROUP)
