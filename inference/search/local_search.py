"""The moves that improve an incumbent: exact neighborhoods, annealing and recombination."""

import math
from collections import deque

import numpy as np

from semx.factors.arrays import Ints
from semx.inference.elimination.reduction import Reduction
from semx.inference.search.annealing import Annealer
from semx.inference.search.coarsening import CoarseModel, predict_coarsening_cost
from semx.inference.search.incumbent import Incumbent, get_min_gain
from semx.inference.search.lns.sweep import NeighborhoodSearch
from semx.inference.search.lns.workspace import MAX_CLUSTER_BITS, Domains
from semx.inference.search.meter import WorkMeter
from semx.inference.search.network import SearchNetwork, compute_log_value, sample_term_differences
from semx.inference.search.random_stream import RandomStream

# Below this cluster size, a neighborhood's time is dominated by its construction.
MIN_CLUSTER_BITS = 9
# At this size, the tables take about as long as the construction.
DESCENT_CLUSTER_BITS = 12
# A descent ends after this many consecutive sweeps without a gain.
DESCENT_STALL_COUNT = 2
# Domains up to this size are never restricted.
MAX_UNRESTRICTED_STATES = 5
# Each sweep restricts the larger domains to one of these sizes.
CANDIDATE_COUNTS = (2, 3, 4, 8, 32)
# Neighborhoods grow or shrink by a factor, until this fraction of the members is left free.
TARGET_FREE_FRACTION = 0.88
NEIGHBORHOOD_GROWTH = 1.4
INITIAL_NEIGHBORHOOD_SIZE = 64
MIN_NEIGHBORHOOD_SIZE = 4
# In marginal MAP, a neighborhood has up to this many summed variables for each maximized one.
SUMMED_RATIO = 16
# The range of the initial temperature relative to a typical margin: from a slight perturbation
# to above the freezing point of a spin glass.
TEMPERATURE_RANGE = (0.08, 0.6)
# The range of the initial noise on the unaries, relative to a random term's change. Models with
# many hard zeros need the upper end.
NOISE_RANGE = (0.08, 2.0)
# Noise of this size, relative to a small term, only breaks ties.
TIE_NOISE = 1e-8
# The number of recent local optima, and how many of them one recombination uses at most. More
# parents make the blocks too small.
POPULATION_SIZE = 12
MAX_PARENT_COUNT = 7
# Sorting the domains.
RANKING_SECONDS_PER_STATE = 1e-7


class LocalSearch:
    """One thread's moves. Each takes about `seconds`, and returns an assignment to merge."""

    def __init__(
        self, incumbent: Incumbent, memory_limit: float, rng: np.random.Generator, meter: WorkMeter
    ) -> None:
        self._incumbent, self._rng, self._meter = incumbent, rng, meter
        self._memory_limit = memory_limit / 3  # for this search, a coarse model and its search
        self._arrays = arrays = incumbent.network.penalized_arrays
        self._neighborhoods = NeighborhoodSearch(arrays, self._memory_limit, rng, meter)
        self._centers = np.flatnonzero(~incumbent.is_summed)
        self._has_large_domains = arrays.cardinalities.max() > MAX_UNRESTRICTED_STATES
        self._differences = sample_term_differences(incumbent.network, rng)
        self._tie_noise = TIE_NOISE * float(np.quantile(self._differences, 0.1))
        self._population: deque[Ints] = deque(maxlen=POPULATION_SIZE)
        # The neighborhood size for each cluster size and candidate count.
        self._sizes: dict[tuple[int, int], float] = {}
        self._coarse_sizes: dict[tuple[int, int], float] = {}

    def optimize_neighborhoods(self, seconds: float) -> Ints:
        """Sweep the incumbent with growing clusters."""
        states, end_seconds = self._incumbent.states.copy(), self._meter.seconds + seconds
        for cluster_bits in range(MIN_CLUSTER_BITS, MAX_CLUSTER_BITS + 1):
            self._run_sweep(states, cluster_bits, self._tie_noise)
            if self._meter.seconds >= end_seconds or self._meter.is_exhausted():
                break
        return states

    def anneal_variables(self, seconds: float) -> Ints:
        """Reheat the incumbent, cool it by single-variable updates, and descend."""
        meter = self._meter
        annealer = Annealer(self._arrays, self._incumbent.states.copy(), meter)
        margins = annealer.compute_margins()
        margins = margins[(margins > self._tie_noise) & (margins < np.inf)]
        if len(margins):
            small_margin, margin = np.quantile(margins, [0.05, self._rng.uniform(0.4, 0.9)])
            temperature = margin * self._draw_log_uniform(*TEMPERATURE_RANGE)
            stream, start_seconds = RandomStream.from_rng(self._rng), meter.seconds
            annealer.run_sweeps(np.full(2, temperature), stream)
            # An average sweep takes half as long as one at the initial temperature.
            sweep_count = 2 + int(4 * seconds / (meter.seconds - start_seconds + 1e-6))
            final_temperature = min(temperature, small_margin) / 3
            annealer.run_sweeps(np.geomspace(temperature, final_temperature, sweep_count), stream)
        return self._descend(annealer.states, seconds)

    def anneal_neighborhoods(self, seconds: float) -> Ints:
        """Sweep with decreasing noise on the unaries, and descend.

        Unlike single-variable updates, this moves variables that hard constraints tie together.
        """
        states, meter = self._incumbent.states.copy(), self._meter
        noise = self._rng.choice(self._differences) * self._draw_log_uniform(*NOISE_RANGE)
        end_seconds = meter.seconds + seconds
        while meter.seconds < end_seconds and not meter.is_exhausted():
            remaining_fraction = (end_seconds - meter.seconds) / seconds
            self._run_sweep(states, MIN_CLUSTER_BITS, noise * remaining_fraction)
        return self._descend(states, seconds)

    def recombine_population(self, seconds: float) -> Ints:
        """Descend in the coarse model of the incumbent and some recent local optima."""
        incumbent, meter = self._incumbent, self._meter
        max_parent_count = min(len(self._population), MAX_PARENT_COUNT)
        coarsening_seconds, byte_count = predict_coarsening_cost(self._arrays, max_parent_count + 1)
        if (
            max_parent_count < 2
            or byte_count > self._memory_limit
            or coarsening_seconds > meter.get_remaining_seconds()
        ):
            meter.add_seconds(seconds / POPULATION_SIZE)
            return incumbent.states
        parent_count = self._rng.integers(2, max_parent_count, endpoint=True)
        indices = self._rng.choice(len(self._population), parent_count, replace=False)
        population = np.array([incumbent.states, *(self._population[index] for index in indices)])
        coarse = CoarseModel.from_population(self._arrays, population)
        network = SearchNetwork.from_reduction(Reduction.from_model(coarse.model))
        meter.add_seconds(coarsening_seconds)
        states = np.zeros(network.variable_count, np.int64)
        if network.variable_count:
            coarse_incumbent = Incumbent(network, states, math.inf)
            search = LocalSearch(coarse_incumbent, 3 * self._memory_limit, self._rng, meter)
            search._sizes = self._coarse_sizes
            states = search._descend(states, seconds)
        return coarse.expand_assignment(network.expand_assignment(states))

    def _descend(self, states: Ints, seconds: float) -> Ints:
        """Sweep until the value stalls or `seconds` pass, and add the result to the population."""
        meter, best_value, stall_count = self._meter, -math.inf, 0
        end_seconds = meter.seconds + seconds
        while stall_count < DESCENT_STALL_COUNT:
            self._run_sweep(states, DESCENT_CLUSTER_BITS, self._tie_noise)
            if meter.seconds >= end_seconds or meter.is_exhausted():
                break
            value = compute_log_value(self._arrays, states)
            meter.add_seconds(self._incumbent.network.evaluation_seconds)
            stall_count = 0 if value > best_value + get_min_gain(value) else stall_count + 1
            best_value = max(best_value, value)
        self._population.append(states)
        return states

    def _run_sweep(self, states: Ints, cluster_bits: int, temperature: float) -> None:
        """Run a sweep with a random domain restriction, and adapt the neighborhoods' size."""
        if self._meter.is_exhausted():
            return
        domains, candidate_count = self._select_domains(states), MAX_UNRESTRICTED_STATES
        if self._has_large_domains:
            candidate_count = CANDIDATE_COUNTS[self._rng.integers(len(CANDIDATE_COUNTS))]
            candidate_count = min(candidate_count, 2 ** (cluster_bits // 2))
        key = cluster_bits, candidate_count
        size = int(
            self._sizes.get(key, max(self._sizes.values(), default=INITIAL_NEIGHBORHOOD_SIZE))
        )
        summed_count = SUMMED_RATIO * size * (len(self._centers) < len(states))
        shape = self._neighborhoods.make_shape(size, cluster_bits, candidate_count, summed_count)
        mobility_weight = float(self._rng.integers(2))
        shape = shape._replace(temperature=float(temperature), mobility_weight=mobility_weight)
        free_fraction = self._neighborhoods.run_sweep(states, domains, shape, self._centers)
        growth = NEIGHBORHOOD_GROWTH ** (1 if free_fraction > TARGET_FREE_FRACTION else -1)
        self._sizes[key] = max(MIN_NEIGHBORHOOD_SIZE, growth * shape.size)

    def _select_domains(self, states: Ints) -> Domains:
        """Rank large domains by the root's beliefs, or by their conditional log-potentials."""
        incumbent = self._incumbent
        has_beliefs = incumbent.scores is not self._arrays.log_unary
        if not self._has_large_domains or (has_beliefs and self._rng.integers(2)):
            return incumbent.domains
        conditionals = Annealer(self._arrays, states, self._meter).conditionals
        self._meter.add_seconds(RANKING_SECONDS_PER_STATE * len(conditionals))
        scores = np.where(incumbent.scores > -np.inf, conditionals, -np.inf)
        return Domains.from_scores(self._arrays, scores, incumbent.is_summed)

    def _draw_log_uniform(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self._rng.random())
