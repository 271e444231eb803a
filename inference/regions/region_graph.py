"""Two-level region graphs: outer regions, their intersections, and counting numbers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from semx.factors.errors import IntractableError, InvalidOptionError
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.regions.selection import Region
from semx.inference.runtime.threads import Deadline

# Intersections can be exponentially many in the regions' size. Ordinary graphs have under ten.
MAX_LINKS_PER_OUTER_VARIABLE = 200
# Small graphs are cheap at any ratio.
MIN_LINK_LIMIT = 1_000_000


@dataclass(frozen=True, eq=False)
class RegionGraph:
    """Outer regions, and the inner regions on which their beliefs must agree.

    Attributes
    ----------
    outer_regions : list of sets of variable indices
        Each has at least two variables.
    parents : {inner region: indices into `outer_regions`}
        Every single variable is an inner region.
    """

    outer_regions: list[Region]
    parents: dict[Region, list[int]]

    @classmethod
    def from_scopes(cls, scopes: Iterable[Region], variable_count: int) -> RegionGraph:
        """Return the Bethe region graph: `scopes` that agree on single variables only."""
        outer_regions = [scope for scope in dict.fromkeys(scopes) if len(scope) > 1]
        parents: list[list[int]] = [[] for _ in range(variable_count)]
        for index, region in enumerate(outer_regions):
            for variable in region:
                parents[variable].append(index)
        return cls(outer_regions, {frozenset([v]): indices for v, indices in enumerate(parents)})

    @classmethod
    def from_clusters(
        cls, clusters: Iterable[Region], variable_count: int, deadline: Deadline
    ) -> RegionGraph:
        """Return Kikuchi's region graph: the maximal `clusters` and all their intersections."""
        candidates = cls.from_scopes(clusters, variable_count)
        maximal_regions = []
        for region in candidates.outer_regions:
            check_deadline(deadline)
            if not any(region < candidates.outer_regions[i] for i in candidates._get_hosts(region)):
                maximal_regions.append(region)
        graph = cls.from_scopes(maximal_regions, variable_count)
        graph._add_intersections(deadline)
        return graph

    def _get_hosts(self, region: Region) -> list[int]:
        """Return a short list of outer regions that includes all those that contain `region`."""
        return min((self.parents[frozenset([variable])] for variable in region), key=len)

    def _add_intersections(self, deadline: Deadline) -> None:
        """Enumerate the intersections as closed item sets, so that a hub is not quadratic."""
        max_link_count = max(
            MIN_LINK_LIMIT, MAX_LINKS_PER_OUTER_VARIABLE * sum(map(len, self.outer_regions))
        )
        pending, link_count = list(self.parents), 0
        while pending:
            check_deadline(deadline)
            region = pending.pop()
            parents_by_variable = defaultdict(list)
            for index in self.parents[region]:
                for variable in self.outer_regions[index] - region:
                    parents_by_variable[variable].append(index)
            for indices in parents_by_variable.values():
                if len(indices) > 1:
                    intersection = frozenset.intersection(*[self.outer_regions[i] for i in indices])
                    if intersection not in self.parents:
                        self.parents[intersection] = indices
                        pending.append(intersection)
                        link_count += len(indices)
            if link_count > max_link_count:
                raise IntractableError(
                    f"the regions' intersections need over {max_link_count} links; pass smaller "
                    "regions, or regions='factors'"
                )

    def find_outer_region(self, scope: Region) -> int:
        """Return the index of the smallest outer region that contains `scope`."""
        return min(
            (index for index in self._get_hosts(scope) if scope <= self.outer_regions[index]),
            key=lambda index: len(self.outer_regions[index]),
        )

    def compute_counting_numbers(
        self, overrides: Mapping[Region, float], outer_default: float, deadline: Deadline
    ) -> dict[Region, float]:
        """Return the counting numbers, outer regions first, then in the order of `parents`.

        An inner region without an override gets 1 minus the numbers of the regions that contain it.
        """
        numbers = dict.fromkeys(self.outer_regions, outer_default) | dict.fromkeys(
            self.parents, 0.0
        )
        for region in overrides.keys() - numbers.keys():
            raise InvalidOptionError(
                f"counting_numbers has an entry for the variable indices {sorted(region)}, which "
                "are not a region of the region graph"
            )
        numbers |= overrides
        for region in self.outer_regions:
            if numbers[region] <= 0:
                raise InvalidOptionError(
                    f"the counting number of the outer region {sorted(region)} must be positive, "
                    f"got {numbers[region]}"
                )
        children: list[list[Region]] = [[] for _ in self.outer_regions]
        for region in sorted(self.parents, key=len, reverse=True):
            check_deadline(deadline)
            indices = self.parents[region]
            if region not in overrides:
                supersets = {other for i in indices for other in children[i] if region < other}
                supersets.update(self.outer_regions[index] for index in indices)
                numbers[region] = 1 - sum(map(numbers.__getitem__, supersets))
            for index in indices:
                children[index].append(region)
        return numbers


def check_deadline(deadline: Deadline) -> None:
    """Raise `TimeLimitError` if `deadline` has expired."""
    if deadline.expired():
        raise TimeLimitError
