"""The memory and the control loop of the weighted model counter."""

import math

import numpy as np

from semx.factors.arrays import Floats, compute_offsets, compute_sizes
from semx.inference.partition import counting, sat
from semx.inference.partition.circuit import Circuit
from semx.inference.partition.cnf import BYTES_PER_LITERAL, WeightedCnf
from semx.inference.partition.count import Count
from semx.inference.runtime.threads import Deadline
from semx.inference.sampling.compact import check_memory
from semx.inference.sampling.random_bits import create_random_state

# One unit of `sat.WORK` on one AMD EPYC core.
SECONDS_PER_WORK = 3e-9
# The work between deadline checks: tens of milliseconds.
DEADLINE_CHECK_WORK = 2**22
# The circuit's items and the words of learned clauses that are allocated for each branch.
ITEMS_PER_BRANCH = 20
LEARNED_WORDS_PER_BRANCH = 6
# Those, a branch, a node with its cache entry, and the arrays of the passes.
BYTES_PER_BRANCH = 4 * (ITEMS_PER_BRANCH + LEARNED_WORDS_PER_BRANCH) + 17 + 32 + 32
# The solver's and the search's arrays, for each Boolean variable.
BYTES_PER_VARIABLE = 450
# Keeps the items' offsets within 32 bits.
MAX_BRANCH_COUNT = 2**27
# The cache has a slot for about this many branches of capacity, since few runs fill it.
BRANCHES_PER_CACHE_SLOT = 8
# The weight of a variable's unary in the prediction of its branches, in observed nodes.
PRIOR_WEIGHT = 1.0


class Counter:
    """Counts the solutions of `cnf`, exactly or by sampling, and keeps its cache between counts.

    Parameters
    ----------
    priorities : (Boolean variables,) array
        Added to each variable's branching score.
    max_seconds : float
        The predicted time for which the memory should suffice.
    """

    def __init__(
        self,
        cnf: WeightedCnf,
        priorities: Floats,
        memory_limit: float,
        max_seconds: float,
        rng: np.random.Generator,
    ) -> None:
        variable_count, sizes = cnf.variable_count + 1, compute_sizes(cnf.clause_offsets)
        fixed_bytes = BYTES_PER_LITERAL * len(cnf.literals) + BYTES_PER_VARIABLE * variable_count
        # One assignment needs a branch for each variable, and an item for each soft clause.
        min_branch_count = 2 * variable_count + len(sizes) // ITEMS_PER_BRANCH
        check_memory(
            fixed_bytes + BYTES_PER_BRANCH * min_branch_count, memory_limit, "the clauses and cache"
        )
        branch_count = int(
            min(
                (memory_limit - fixed_bytes) / BYTES_PER_BRANCH,
                min_branch_count + max_seconds / SECONDS_PER_WORK / (4 * counting.BRANCH_WORK),
                MAX_BRANCH_COUNT,
            )
        )
        literal_weights = np.append(cnf.literal_log_weights, [0.0, -np.inf])
        self._solver, clauses = sat.build_solver(
            cnf,
            LEARNED_WORDS_PER_BRANCH * branch_count,
            cnf.literal_log_weights[::2] <= cnf.literal_log_weights[1::2],
        )
        weights, weight_indices = np.unique(cnf.clause_log_weights, return_inverse=True)
        self._solver.arena[clauses + sat.LEAF] = len(literal_weights) + weight_indices
        self._leaf_count = len(literal_weights) + len(weights)
        value_count = self._leaf_count + branch_count
        self._circuit = Circuit(
            np.empty(value_count),
            np.empty(branch_count),
            np.empty(branch_count, np.uint32),
            np.empty(branch_count, np.uint8),
            np.zeros(branch_count + 1, np.uint32),
            np.empty(ITEMS_PER_BRANCH * branch_count, np.uint32),
        )
        self._circuit.log_values[: self._leaf_count] = np.append(literal_weights, weights)
        # Each variable lists its long hard clauses, and then its soft ones.
        is_soft = cnf.clause_log_weights > -np.inf
        self._watched_clauses = clauses[~is_soft & (sizes > 2)]
        sat.reset_watches(self._solver, self._watched_clauses)
        is_listed = (is_soft | (sizes > 2)).repeat(sizes)
        lists = ((cnf.literals & ~1) + is_soft.repeat(sizes))[is_listed]
        queue, marks, frequencies = np.zeros((3, variable_count), np.uint32)
        self._search = counting.Search(
            compute_offsets(np.bincount(lists, minlength=2 * variable_count)).astype(np.uint32),
            clauses.repeat(sizes)[is_listed][np.argsort(lists, kind="stable")].astype(np.uint32),
            np.append(priorities, 0.0),
            rng.integers(-(2**63), 2**63, self._leaf_count),
            np.arange(variable_count, dtype=np.uint32),
            queue,
            marks,
            frequencies,
            np.zeros((variable_count + 1, counting.COLUMN_COUNT), np.int64),
            np.zeros((variable_count + 1, 2, counting.LOG_VALUE + 1)),
            np.empty(variable_count + len(sizes) + 1, np.uint32),
            np.zeros(1 << (branch_count // BRANCHES_PER_CACHE_SLOT).bit_length(), np.uint32),
            np.empty(value_count, np.uint32),
            np.empty(2 * value_count, np.int64),
            PRIOR_WEIGHT * np.exp(literal_weights),
            create_random_state(rng),
            np.zeros(counting.EXACT_SIZE + 1, np.int64),
        )
        self._search.counters[counting.VALUE_COUNT] = self._leaf_count
        self._search.counters[counting.EXACT_SIZE] = variable_count
        self._cnf, self._clauses, self.is_full = cnf, clauses, False
        self.start_count(math.inf)

    @property
    def work_seconds(self) -> float:
        """The predicted time of all the work so far."""
        return SECONDS_PER_WORK * int(self._solver.counters[sat.WORK])

    @property
    def has_solution(self) -> bool:
        """Whether the search has found an assignment that satisfies the hard clauses."""
        return not self._solver.witness[-1]

    def start_count(self, sample_budget: float) -> None:
        """Abandon the current count, and start one of about `sample_budget` paths."""
        solver, search = self._solver, self._search
        solver.is_true[:] = solver.counters[sat.LEVEL] = solver.counters[sat.TRAIL_SIZE] = 0
        search.counters[counting.TOP] = search.counters[counting.OPEN_ITEM_COUNT] = 0
        root, variable_count = search.components[0], len(search.variables)
        root[:] = 0
        root[[counting.END, counting.LITERAL]] = variable_count, 2 * (variable_count - 1)
        root[[counting.STAGE, counting.ITEM_START]] = counting.FIRST, -1
        root[counting.START_WORK] = solver.counters[sat.WORK]
        search.branches[0] = (sample_budget, 1, -np.inf), (0, 0, -np.inf)

    def continue_count(self, max_seconds: float, deadline: Deadline) -> Count | None:
        """Return the count, or None after `max_seconds` of predicted time, at a limit, or full."""
        solver, search, counters = self._solver, self._search, self._search.counters
        end_seconds, status = self.work_seconds + max_seconds, counting.PAUSED
        while status == counting.PAUSED:
            max_work = int(solver.counters[sat.WORK]) + DEADLINE_CHECK_WORK
            status = counting.continue_count(solver, search, self._circuit, max_work)
            if self.work_seconds >= end_seconds or deadline.expired():
                break
        self.is_full = status == counting.OUT_OF_MEMORY
        if status != counting.FINISHED:
            self._limit_exact_size()
            return None
        root = search.components[0]
        circuit = self._circuit.get_prefix(
            counters[counting.VALUE_COUNT], counters[counting.BRANCH_COUNT]
        )
        return Count(self._cnf, circuit, int(root[counting.NODE]), not root[counting.IS_SAMPLED])

    def estimate_count(
        self, sample_budget: float, max_seconds: float, deadline: Deadline
    ) -> Count | None:
        """Run a new count as `continue_count` does, after freeing the memory if half is used."""
        counters, circuit = self._search.counters, self._circuit
        branch_count = counters[counting.BRANCH_COUNT]
        is_half_full = 2 * branch_count > len(circuit.branch_nodes) or 2 * int(
            circuit.item_offsets[branch_count]
        ) > len(circuit.items)
        if self.is_full or is_half_full:
            self._clear_memory()
        self.start_count(sample_budget)
        return self.continue_count(max_seconds, deadline)

    def copy_heuristics(self, source: Counter) -> None:
        """Adopt the branching rule and the branch probabilities of `source`."""
        self._search.priorities[:] = source._search.priorities
        self._search.branch_statistics[:] = source._search.branch_statistics

    def _clear_memory(self) -> None:
        """Delete the circuit, the cache and the learned clauses."""
        solver, search = self._solver, self._search
        search.cache_heads[:] = search.counters[counting.BRANCH_COUNT] = 0
        search.counters[counting.VALUE_COUNT] = self._leaf_count
        sat.reset_watches(solver, self._watched_clauses)
        # Marks and expiries have 32 bits. After an overflow, no variable would appear as marked.
        search.marks[:] = solver.arena[self._clauses + sat.TAG] = 0
        search.counters[counting.MARK] = solver.counters[sat.CONFLICT_COUNT] = 0

    def _limit_exact_size(self) -> None:
        """Apply `counting.MAX_EXACT_WORK` to the unfinished components."""
        counters = self._search.counters
        components = self._search.components[: counters[counting.TOP] + 1]
        work = self._solver.counters[sat.WORK] - components[:, counting.START_WORK]
        is_costly = (components[:, counting.STAGE] != counting.NEW) & (
            work > counting.MAX_EXACT_WORK
        )
        sizes = components[is_costly, counting.END] - components[is_costly, counting.START]
        counters[counting.EXACT_SIZE] = (sizes - 1).min(initial=counters[counting.EXACT_SIZE])
