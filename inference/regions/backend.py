"""The `gbp` backend."""

import functools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from semx.factors.errors import InvalidOptionError
from semx.factors.model import FactorModel
from semx.inference.convergence import ConvergenceMonitor
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.elimination.problem import get_memory_limit
from semx.inference.options import Options, check_number
from semx.inference.regions.region_graph import RegionGraph, check_deadline
from semx.inference.regions.selection import Region, iterate_short_cycles
from semx.inference.regions.solver import RegionSolver
from semx.inference.regions.tables import RegionTables, list_scopes
from semx.inference.results import Beliefs, FactorSource, Marginals
from semx.inference.runtime.threads import Deadline
from semx.inference.unary import make_unary_beliefs

DEFAULT_MAX_ITER = 10_000


@dataclass(frozen=True, eq=False)
class GeneralizedBeliefPropagation:
    """Minimizes a region-based free energy (Yedidia, Freeman and Weiss, 2005).

    Attributes
    ----------
    regions : "cycles", "factors" or list of lists of variables, optional
        The outer regions, besides the factors' scopes: independent cycles of up to four variables,
        or the listed ones, with all intersections as inner regions. "factors" is the factor graph.
        The default is "cycles", or "factors" if `counting_numbers` is set.
    counting_numbers : number, sequence or {region: number}, optional
        One for all outer regions; one for each listed region, or for each factor; or those of any
        regions, each a variable or a tuple of variables. An outer region has 1 by default, and an
        inner region has 1 minus the numbers of the regions that contain it.
    max_region_size : int
        The maximum number of entries in the table of a cycle.
    """

    regions: str | Sequence[Iterable[Hashable]] | None = None
    counting_numbers: float | Sequence[float] | Mapping[Any, float] | None = None
    max_region_size: int = 4096

    def __post_init__(self) -> None:
        check_number("max_region_size", self.max_region_size, 1, integer=True)
        if isinstance(self.regions, Iterable) and not isinstance(self.regions, str):
            # The backend serves many calls, which an iterator would not.
            object.__setattr__(self, "regions", tuple(map(_validate_region, self.regions)))
        elif self.regions not in (None, "cycles", "factors"):
            raise InvalidOptionError(
                f"regions must be 'cycles', 'factors' or a list of regions, got {self.regions!r}"
            )

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Compute marginals, and the negative free energy as an estimate of log Z."""
        monitor = ConvergenceMonitor(options, DEFAULT_MAX_ITER)
        try:
            tables = self._build_tables(model, options, monitor.deadline)
        except TimeLimitError:
            return make_unary_beliefs(model, "gbp", options)
        solver = RegionSolver(tables)
        residual = solver.run(monitor, options.trace)
        beliefs = solver.compute_beliefs()
        return Beliefs(
            Marginals(model, beliefs[tables.get_variable_entries()]),
            solver.compute_log_z(beliefs),
            converged=monitor.is_converged(residual),
            iterations=monitor.iterations,
            method="gbp",
            trace=monitor.get_trace(),
            diagnostics={
                "residual": residual,
                "outer_regions": tables.outer_count,
                "inner_regions": len(tables.layout.counting_numbers) - tables.outer_count,
            },
            factor_source=FactorSource(
                functools.partial(tables.compute_factor_belief, beliefs),
                functools.partial(tables.compute_factor_beliefs, beliefs),
            ),
        )

    def _build_tables(
        self, model: FactorModel, options: Options, deadline: Deadline
    ) -> RegionTables:
        scopes = [frozenset(scope) for scope in list_scopes(model)]
        regions = self.regions
        if regions is None:
            regions = "cycles" if self.counting_numbers is None else "factors"
        if regions == "factors":
            listed_regions, graph = scopes, RegionGraph.from_scopes(scopes, model.n_variables)
        else:
            if regions == "cycles":
                listed_regions = self._select_cycles(model, scopes, deadline)
            else:
                listed_regions = [_resolve_region(model, list(region)) for region in regions]
            graph = RegionGraph.from_clusters(listed_regions + scopes, model.n_variables, deadline)
        overrides, outer_default = self._resolve_counting_numbers(model, regions, listed_regions)
        numbers = graph.compute_counting_numbers(overrides, outer_default, deadline)
        for region, parents in graph.parents.items():
            if not parents and numbers[region] <= 0:
                raise InvalidOptionError(
                    f"the counting number of the isolated variable {min(region)} must be positive, "
                    f"got {numbers[region]}"
                )
        counting_numbers = np.fromiter(numbers.values(), np.float64)
        memory_limit = get_memory_limit(options)
        return RegionTables.from_graph(model, graph, counting_numbers, memory_limit, deadline)

    def _select_cycles(
        self, model: FactorModel, scopes: list[Region], deadline: Deadline
    ) -> list[Region]:
        cycles = []
        for cycle in iterate_short_cycles(
            scopes, model.cardinalities.tolist(), self.max_region_size
        ):
            check_deadline(deadline)
            if cycle:
                cycles.append(cycle)
        return cycles

    def _resolve_counting_numbers(
        self, model: FactorModel, regions: Any, listed_regions: list[Region]
    ) -> tuple[dict[Region, float], float]:
        """Return the numbers of particular regions, and that of all other outer regions."""
        numbers: Any = self.counting_numbers
        if isinstance(numbers, np.ndarray):
            numbers = numbers.tolist()
        if isinstance(numbers, str) or not isinstance(numbers, Collection):
            return {}, 1.0 if numbers is None else _validate_counting_number(numbers)
        if isinstance(numbers, Mapping):
            pairs = [(_resolve_region(model, key), number) for key, number in numbers.items()]
        elif regions == "cycles" or len(numbers) != len(listed_regions):
            raise InvalidOptionError(
                "a sequence of counting_numbers needs one for each listed region or, with "
                f"regions='factors', for each of the {model.n_factors} factors; got {len(numbers)}"
            )
        else:
            # A factor on one variable is part of that variable's unary, and has no entropy.
            min_size = 2 if regions == "factors" else 1
            pairs = [
                pair
                for pair in zip(listed_regions, numbers, strict=True)
                if len(pair[0]) >= min_size
            ]
        overrides: dict[Region, float] = {}
        for region, number in pairs:
            if overrides.setdefault(region, _validate_counting_number(number)) != number:
                raise InvalidOptionError(
                    f"counting_numbers has both {overrides[region]} and {number} for the variable "
                    f"indices {sorted(region)}"
                )
        return overrides, 1.0


def _validate_region(region: Any) -> tuple[Hashable, ...]:
    if not isinstance(region, str) and np.iterable(region):
        names = tuple(region)
        if all(isinstance(name, Hashable) for name in names):
            return names
    raise InvalidOptionError(f"each of regions must be a list of variables, got {region!r:.60}")


def _resolve_region(model: FactorModel, region: Any) -> Region:
    """Return the indices of `region`, which is a variable's name or an iterable of names."""
    is_name = isinstance(region, Hashable) and model.names.find_variable_index(region) is not None
    if is_name or isinstance(region, str) or not isinstance(region, Iterable):
        region = [region]
    indices = {name: model.names.find_variable_index(name) for name in region}
    for name in [name for name, index in indices.items() if index is None][:1]:
        raise InvalidOptionError(f"a region names the variable {name!r}, which the model lacks")
    return frozenset(index for index in indices.values() if index is not None)


def _validate_counting_number(number: Any) -> float:
    if not (isinstance(number, Real) and math.isfinite(number)):
        raise InvalidOptionError(f"counting_numbers must be finite numbers, got {number!r}")
    return float(number)
