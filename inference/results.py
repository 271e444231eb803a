"""The result types of all backends."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from semx.factors.arrays import Floats, Ints, set_read_only
from semx.factors.errors import InvalidModelError, InvalidOptionError
from semx.factors.model import FactorModel
from semx.factors.names import Names

# The relative gap between a value and its bound that rounding and `tol` can account for.
RELATIVE_GAP_TOLERANCE = 1e-9
# Caps that gap, so that a large constant in the log value cannot hide a real difference.
MAX_GAP_TOLERANCE = 1e-5
# The cap never falls below this relative gap, which is a few units in the last place.
ROUNDING_GAP_TOLERANCE = 2e-15


class ConvergenceWarning(RuntimeWarning):
    """A run stopped at a limit before it converged, or `auto` could not verify its result."""


class LogZKind(StrEnum):
    """The guarantee on a result's ``log_z``. Each member equals its string value."""

    EXACT = "exact"
    UPPER_BOUND = "upper bound"
    LOWER_BOUND = "lower bound"
    ESTIMATE = "estimate"


class Marginals(Mapping[Any, Floats]):
    """A read-only map from each variable of a model to its distribution.

    ``np.asarray`` gives an ``(n, k)`` array, padded with zeros where states are fewer.

    Parameters
    ----------
    model : FactorModel
    flat : (states,) array
        All the distributions, concatenated as ``model.log_unary`` is.
    """

    __slots__ = ("_factor_count", "flat", "names", "offsets")

    def __init__(self, model: FactorModel, flat: ArrayLike) -> None:
        self.flat: Floats = set_read_only(np.asarray(flat, np.float64).view())
        if self.flat.shape != model.log_unary.shape:
            raise InvalidModelError(
                f"flat must have shape {model.log_unary.shape}, got {self.flat.shape}"
            )
        self.offsets = model.state_offsets
        self.names, self._factor_count = model.names, model.n_factors

    def at(self, index: int) -> Floats:
        """Return the distribution of the variable with this `index`, regardless of its name."""
        return self.flat[self.offsets[index] : self.offsets[index + 1]]

    def __getitem__(self, variable: Hashable) -> Floats:
        index = self.names.find_variable_index(variable)
        if index is None:
            raise KeyError(variable)
        return self.at(index)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.names.variables)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        cardinalities = self.names.cardinalities
        padded = np.zeros((len(self), cardinalities.max(initial=0)), dtype)
        padded[np.arange(padded.shape[1]) < cardinalities[:, None]] = self.flat
        return padded

    def __repr__(self) -> str:
        return f"Marginals({len(self)} variables)"


@dataclass(frozen=True, eq=False)
class Trace:
    """The residual and the objective after each iteration."""

    residual: Floats
    objective: Floats


def shift_trace(trace: Trace | None, log_offset: float) -> Trace | None:
    """Return `trace`, if any, with `log_offset` added to its objective."""
    return trace and Trace(trace.residual, trace.objective + log_offset)


@dataclass(frozen=True, eq=False)
class FactorSource:
    """A ``factor_source`` from a function for one factor's belief and a function for all."""

    compute_one: Callable[[int], Floats]
    compute_all: Callable[[], Floats]

    def __call__(self, factor: int) -> Floats:
        return self.compute_one(factor)


def collect_factor_beliefs(source: Callable[[int], Floats], factor_count: int) -> Floats:
    """Return the concatenated beliefs of a ``factor_source``, in one call if it supports that."""
    if hasattr(source, "compute_all"):
        return source.compute_all()
    return np.concatenate([np.empty(0), *map(source, range(factor_count))], axis=None)


@dataclass(frozen=True, eq=False)
class Beliefs:
    """Marginals and log Z.

    Attributes
    ----------
    marginals : Marginals
        ``marginals[variable]`` is an array over its states.
    log_z : float
        The natural logarithm of the partition function, evidence included.
    log_z_kind : LogZKind
        Whether that is exact, a bound or an estimate.
    converged : bool
    iterations : int
    method : str
        The method that ran.
    trace : Trace or None
        Present with ``trace=True``.
    diagnostics : mapping
        Method-specific values.
    factor_source : callable, optional
        Computes `factor_belief`. It should pickle, since results are sent between processes. If
        it has a method ``compute_all()``, that computes `compute_factor_beliefs`.
    state : object, optional
        The backend's state, for resuming when this result is passed as ``warm_start``.
    log_z_bounds : (float, float)
        A proved lower and upper bound on log Z besides `log_z` itself, or infinities.
        `get_log_z_interval` combines them with `log_z`.
    log_z_standard_error : float or None
        The standard error of a sampled `log_z`.
    """

    marginals: Marginals
    log_z: float
    log_z_kind: LogZKind = LogZKind.ESTIMATE
    converged: bool = True
    iterations: int = 0
    method: str = "custom"
    trace: Trace | None = None
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    factor_source: Callable[[int], Floats] | None = None
    state: Any = None
    log_z_bounds: tuple[float, float] = (-np.inf, np.inf)
    log_z_standard_error: float | None = None

    def __repr__(self) -> str:
        summary = f"{len(self.marginals)} variables, log Z {self.log_z:.6g} ({self.log_z_kind})"
        return f"Beliefs({self.method!r}, {summary}, {_describe_run(self)})"

    def get_log_z_interval(self) -> tuple[float, float]:
        """Return the tightest proved lower and upper bound on log Z. Either can be infinite."""
        lower, upper = self.log_z_bounds
        if self.log_z_kind == LogZKind.EXACT:
            return self.log_z, self.log_z
        if self.log_z_kind == LogZKind.LOWER_BOUND:
            lower = max(lower, self.log_z)
        elif self.log_z_kind == LogZKind.UPPER_BOUND:
            upper = min(upper, self.log_z)
        return lower, upper

    def factor_belief(self, factor: int) -> Floats:
        """Compute the joint belief of a factor's variables, shaped as its table."""
        return self._get_factor_source()(factor)

    def compute_factor_beliefs(self) -> Floats:
        """Return every `factor_belief`, flattened in C order and concatenated in factor order.

        If all tables have one shape, ``reshape(-1, *shape)`` gives an array of beliefs by factor.
        """
        return collect_factor_beliefs(self._get_factor_source(), self.marginals._factor_count)

    def _get_factor_source(self) -> Callable[[int], Floats]:
        if self.factor_source is None:
            raise InvalidOptionError(f"method {self.method!r} does not compute factor beliefs")
        return self.factor_source


@dataclass(frozen=True, eq=False)
class MapResult:
    """The most probable assignment that a method found.

    Attributes
    ----------
    assignment : (n,) int64
        A state index for each variable; ``model.names`` translates it. For marginal MAP, a state
        index for each of the queried variables, in their order.
    log_value : float
        ``model.log_value(assignment)``, not normalized. Marginal MAP sums out the other variables.
    bound : float
        No assignment has a greater log value. Infinite where the method proves nothing.
    converged, iterations, method, trace, state
        As in `Beliefs`.
    names : Names or None
        Those of the model, by which ``warm_start`` matches the variables of an edited model.
    """

    assignment: Ints
    log_value: float
    bound: float = np.inf
    converged: bool = True
    iterations: int = 0
    method: str = "custom"
    trace: Trace | None = None
    state: Any = None
    names: Names | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "assignment", set_read_only(np.array(self.assignment, np.int64)))

    def __repr__(self) -> str:
        certificate = "optimal" if self.optimal else f"bound {self.bound:.6g}"
        if not self.feasible:
            certificate = f"infeasible, {certificate}"
        summary = (
            f"{len(self.assignment)} variables, log value {self.log_value:.6g} ({certificate})"
        )
        return f"MapResult({self.method!r}, {summary}, {_describe_run(self)})"

    @property
    def feasible(self) -> bool:
        """Whether the assignment has a positive probability."""
        return bool(self.log_value > -np.inf)

    @property
    def optimal(self) -> bool:
        """Whether the bound certifies that no assignment is better."""
        return is_gap_closed(self.log_value, self.bound)


def _describe_run(result: Beliefs | MapResult) -> str:
    status = "converged" if result.converged else "not converged"
    return f"{status} at iteration {result.iterations}"


def is_gap_closed(log_value: float, bound: float) -> bool:
    """Return whether `log_value` is finite and equals `bound`, up to rounding."""
    magnitude = max(1.0, abs(log_value))
    max_tolerance = max(MAX_GAP_TOLERANCE, ROUNDING_GAP_TOLERANCE * magnitude)
    tolerance = min(RELATIVE_GAP_TOLERANCE * magnitude, max_tolerance)
    return bool(log_value > -np.inf and bound - log_value <= tolerance)
