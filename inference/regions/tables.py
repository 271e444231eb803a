"""The flat arrays of a region graph: its regions' tables, and the projections between them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats, Ints, compute_offsets, compute_sizes, expand_ranges
from semx.factors.errors import ImpossibleEvidenceError, IntractableError
from semx.factors.model import FactorModel
from semx.factors.table_entries import compute_entry_offsets
from semx.inference.regions.region_graph import RegionGraph, check_deadline
from semx.inference.runtime.jit import nonallocating_kernel
from semx.inference.runtime.threads import Deadline

# Potentials, log beliefs, beliefs, and the temporaries of the free energy, as float64.
BYTES_PER_ENTRY = 48


class Layout(NamedTuple):
    """The regions, outer ones first, and a link from each inner region to each of its parents.

    ``projections[link_projections[link] + e]`` is the entry of the inner region that is consistent
    with entry ``e`` of the outer region ``link_parents[link]``.
    """

    entry_offsets: Ints
    counting_numbers: Floats
    link_offsets: Ints
    link_parents: Ints
    link_projections: Ints
    projections: NDArray[np.int32]


class _ProjectionTable:
    """Stores each distinct projection once. A regular graph has only a few."""

    def __init__(self, cardinalities: list[int]) -> None:
        self._cardinalities = cardinalities
        self._offsets: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        self.size = 0

    def register(self, source: Sequence[int], target: Sequence[int]) -> int:
        """Return the offset of the projection from the variables `source` to `target`."""
        shape = tuple([self._cardinalities[variable] for variable in source])
        offset = self._offsets.setdefault((shape, tuple(map(source.index, target))), self.size)
        if offset == self.size:
            self.size += math.prod(shape)
        return offset

    def to_array(self) -> NDArray[np.int32]:
        """Compute all the registered projections."""
        projections = np.zeros(self.size, np.int32)
        for (shape, axes), offset in self._offsets.items():
            projection = projections[offset : offset + math.prod(shape)]
            for axis in axes:
                by_state = projection.reshape(math.prod(shape[:axis]), shape[axis], -1)
                by_state *= shape[axis]
                by_state += np.arange(shape[axis], dtype=np.int32)[:, None]
        return projections


@dataclass(frozen=True, eq=False)
class RegionTables:
    """A model's log-potentials, with each factor added to one region that contains it.

    The first inner regions are the single variables, in order. A constant factor has region -1.
    """

    model: FactorModel
    layout: Layout
    outer_count: int
    factor_regions: Ints
    factor_projections: Ints

    @classmethod
    def from_graph(
        cls,
        model: FactorModel,
        graph: RegionGraph,
        counting_numbers: Floats,
        memory_limit: float,
        deadline: Deadline,
    ) -> RegionTables:
        """Lay out `graph`. Raises `IntractableError` before it allocates over `memory_limit`."""
        cardinalities, outer_count = model.cardinalities.tolist(), len(graph.outer_regions)
        regions = [sorted(region) for region in (*graph.outer_regions, *graph.parents)]
        sizes = [math.prod([cardinalities[variable] for variable in region]) for region in regions]
        projections, link_projections = _ProjectionTable(cardinalities), []
        for region, parents in zip(regions[outer_count:], graph.parents.values(), strict=True):
            check_deadline(deadline)
            link_projections += [projections.register(regions[index], region) for index in parents]
        factor_regions, factor_projections = [], []
        for scope in list_scopes(model):
            check_deadline(deadline)
            if len(scope) > 1:
                index = graph.find_outer_region(frozenset(scope))
            else:
                index = outer_count + scope[0] if scope else -1
            factor_regions.append(index)
            factor_projections.append(projections.register(regions[index] if scope else [], scope))
        byte_count = BYTES_PER_ENTRY * sum(sizes) + 4 * projections.size
        if byte_count > memory_limit or max(sizes, default=0) > np.iinfo(np.int32).max:
            raise IntractableError(
                f"the regions need {byte_count} bytes, and memory_limit is {memory_limit}; pass "
                "smaller regions, or a smaller max_region_size"
            )
        link_counts = [0] * outer_count + [len(parents) for parents in graph.parents.values()]
        layout = Layout(
            compute_offsets(np.array(sizes, np.int64)),
            counting_numbers,
            compute_offsets(np.array(link_counts, np.int64)),
            np.fromiter(itertools.chain.from_iterable(graph.parents.values()), np.int64),
            np.array(link_projections, np.int64),
            projections.to_array(),
        )
        factor_arrays = np.array([factor_regions, factor_projections], np.int64)
        return cls(model, layout, outer_count, *factor_arrays)

    def get_variable_entries(self) -> slice:
        """Return the entries of the single variables, which are laid out as ``log_unary``."""
        start = self.layout.entry_offsets[self.outer_count]
        return slice(start, start + len(self.model.log_unary))

    def compute_log_potentials(self) -> tuple[Floats, float]:
        """Return the log-potential of each entry, and the sum of the constant factors."""
        model, log_potentials = self.model, np.zeros(self.layout.entry_offsets[-1])
        log_potentials[self.get_variable_entries()] = model.log_unary
        _add_factors(
            self.layout,
            self.factor_regions,
            self.factor_projections,
            model.table_starts,
            model.log_tables,
            model.strengths,
            log_potentials,
        )
        is_constant = self.factor_regions < 0
        constants = model.log_tables[model.table_starts[is_constant]] * model.strengths[is_constant]
        if constants.min(initial=0) == -np.inf:
            raise ImpossibleEvidenceError("a factor is the constant zero")
        return log_potentials, float(constants.sum())

    def compute_factor_belief(self, beliefs: Floats, factor: int) -> Floats:
        """Marginalize the `beliefs` of the region of `factor` to its scope."""
        factor = range(self.model.n_factors)[factor]
        if (region := self.factor_regions[factor]) < 0:
            return np.ones(())
        start, end = self.layout.entry_offsets[region : region + 2]
        entries = self.layout.projections[self.factor_projections[factor] :][: end - start]
        shape = self.model.cardinalities[self.model.scope(factor)]
        return np.bincount(entries, beliefs[start:end]).reshape(shape)

    def compute_factor_beliefs(self, beliefs: Floats) -> Floats:
        """Return the concatenated results of `compute_factor_belief` for all factors."""
        offsets, is_constant = compute_entry_offsets(self.model), self.factor_regions < 0
        sizes = compute_sizes(self.layout.entry_offsets)
        sizes = np.append(sizes, 0)[self.factor_regions]
        sources = expand_ranges(self.layout.entry_offsets[self.factor_regions], sizes)
        targets = self.layout.projections[expand_ranges(self.factor_projections, sizes)]
        factor_beliefs = np.zeros(offsets[-1])
        np.add.at(factor_beliefs, offsets[:-1].repeat(sizes) + targets, beliefs[sources])
        factor_beliefs[offsets[:-1][is_constant]] = 1
        return factor_beliefs


def list_scopes(model: FactorModel) -> list[list[int]]:
    """Return the variable indices of each factor."""
    variables = model.scope_variables.tolist()
    return [variables[start:end] for start, end in itertools.pairwise(model.scope_offsets.tolist())]


@nonallocating_kernel
def _add_factors(
    layout: Layout,
    factor_regions: Ints,
    factor_projections: Ints,
    table_starts: Ints,
    log_tables: Floats,
    strengths: Floats,
    log_potentials: Floats,
) -> None:
    for factor in range(len(factor_regions)):
        region = factor_regions[factor]
        if region >= 0:
            start = layout.entry_offsets[region]
            for entry in range(layout.entry_offsets[region + 1] - start):
                table_entry = layout.projections[factor_projections[factor] + entry]
                log_value = log_tables[table_starts[factor] + table_entry]
                log_potentials[start + entry] += strengths[factor] * log_value
