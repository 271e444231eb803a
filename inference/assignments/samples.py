"""`draw_samples`: independent samples from a junction tree, or else by Monte Carlo."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.errors import IntractableError, InvalidOptionError
from semx.factors.model import Evidence, FactorModel, VirtualEvidence
from semx.factors.names import Names
from semx.inference.assignments.barren import split_barren_variables
from semx.inference.assignments.buckets import Buckets, restore_model_states, sample_states
from semx.inference.assignments.frames import build_state_frame
from semx.inference.assignments.models import convert_to_factor_model
from semx.inference.budget import Budget
from semx.inference.elimination.bucket_tree import open_bucket_tree
from semx.inference.elimination.deadline import check_deadline
from semx.inference.elimination.enumeration import Enumeration
from semx.inference.elimination.exact import require_exact_plan
from semx.inference.elimination.memory import get_total_memory_limit
from semx.inference.elimination.problem import EliminationProblem
from semx.inference.elimination.reduction import Reduction
from semx.inference.options import Options, check_number
from semx.inference.results import ConvergenceWarning
from semx.inference.runtime.threads import Deadline, get_thread_count, map_on_threads

if TYPE_CHECKING:
    import pandas as pd

METHODS = ("auto", "exact", "mcmc")
# Testing one variable for barrenness, in Python.
BARREN_TEST_SECONDS = 2.5e-5
# The fraction of a time limit that "auto" gives to exact sampling.
EXACT_TIME_FRACTION = 0.6
# The states that one kernel call draws: tens of milliseconds.
BLOCK_STATE_COUNT = 2**21
# More samples in one call would not stay in the processor's cache.
MAX_BLOCK_SAMPLE_COUNT = 2**14
# The distributions, and their total entries, that the sampler caches for one variable.
CACHE_LINE_COUNT = 2**13
CACHE_ENTRY_COUNT = 2**16


@dataclass(frozen=True, eq=False)
class Samples:
    """Sampled assignments. ``np.asarray``, ``len`` and indexing act on ``states``.

    Attributes
    ----------
    states : (n_samples, n_variables) int64
        State indices.
    names : Names
        The model's names, which `to_frame` uses.
    method : {"exact", "mcmc"}
        Exact samples are independent. "mcmc" stands for the Monte Carlo samplers of ``auto``.
    converged : bool
        False if the approximate sampler did not converge.
    diagnostics : mapping
        Its ``"method"`` and ``"effective_sample_size"``. Empty for exact samples.
    """

    states: Ints
    names: Names
    method: str = "exact"
    converged: bool = True
    diagnostics: Mapping[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of samples and of variables."""
        return self.states.shape

    def to_frame(self) -> "pd.DataFrame":
        """Return a pandas DataFrame with a categorical column of state names for each variable."""
        return build_state_frame(self.names, self.states)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.states, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.states)

    def __iter__(self) -> Iterator[Ints]:
        return iter(self.states)

    def __getitem__(self, key: Any) -> Any:
        return self.states[key]

    def __repr__(self) -> str:
        status = "" if self.converged else ", not converged"
        return f"Samples({self.method!r}, {len(self)} x {self.shape[1]} states{status})"


def draw_samples(
    model: Any,
    n_samples: int,
    evidence: Evidence | None = None,
    *,
    virtual_evidence: VirtualEvidence | None = None,
    method: str = "auto",
    seed: int = 0,
    n_jobs: int | None = None,
    time_limit: float | None = None,
    memory_limit: int | None = None,
) -> Samples:
    """Draw assignments from the distribution of `model` given the evidence.

    Parameters
    ----------
    model : FactorModel, pgmpy network or semx engine
    n_samples : int
    evidence : {variable: state}, optional
    virtual_evidence : {variable: likelihood of each state}, optional
    method : {"auto", "exact", "mcmc"}
        ``"auto"`` is exact if a junction tree fits the limits. Of a Bayesian network, only the
        ancestors of the evidence need one.
    seed : int
        Equal seeds give equal samples.
    n_jobs, time_limit, memory_limit
        As for `infer`.

    Raises
    ------
    ImpossibleEvidenceError
        If the evidence has probability zero.
    IntractableError
        If ``"exact"`` exceeds a limit.

    Warns
    -----
    ConvergenceWarning
        If the approximate sampler did not converge.
    """
    check_number("n_samples", n_samples, 0, integer=True)
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidOptionError(f"method must be one of {METHODS}, got {method!r}")
    options = Options(
        seed=seed,
        threads=get_thread_count(n_jobs),
        time_limit=time_limit,
        memory_limit=memory_limit,
    )
    model = convert_to_factor_model(model, normalize=True).condition(evidence, virtual_evidence)
    if (byte_count := 8 * int(n_samples) * model.n_variables) > get_total_memory_limit():
        raise IntractableError(
            f"n_samples={n_samples} needs {byte_count / 2**30:.3g} GiB, over half of the memory; "
            "draw several batches with different seeds"
        )
    if n_samples == 0:
        return Samples(np.empty((0, model.n_variables), np.int64), model.names)
    budget, dense_model = Budget.from_time_limit(time_limit), model.decompose(sum_only=True)
    if method != "mcmc":
        try:
            exact_budget = budget.scale_time_limit(EXACT_TIME_FRACTION if method == "auto" else 1)
            states = _draw_exact(dense_model, n_samples, options, exact_budget)
            return Samples(states[: model.n_variables].T, model.names)
        except IntractableError:
            if method == "exact":
                raise
    states, converged, diagnostics = _draw_approximate(dense_model, n_samples, options, budget)
    if not converged:
        message = f"the sampler did not converge, so the samples may be biased: {diagnostics}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Samples(states[: model.n_variables].T, model.names, "mcmc", converged, diagnostics)


def _draw_exact(model: FactorModel, sample_count: int, options: Options, budget: Budget) -> Ints:
    """Return independent samples, as the columns of an array."""
    if enumeration := Enumeration.from_model(model, options.memory_limit):
        sums = np.exp(enumeration.log_values - enumeration.log_values.max()).cumsum()
        thresholds = sums[-1] * np.random.default_rng(options.seed).random(sample_count)
        return enumeration.states.take(np.searchsorted(sums, thresholds, "right"), axis=1)
    problem = EliminationProblem.from_reduction(Reduction.from_model(model), options, budget, 1.0)
    barren_buckets = None
    is_fast = problem.get_exact_plan(BARREN_TEST_SECONDS * model.n_variables) is not None
    if not is_fast and (split := split_barren_variables(model)):
        reduction, barren_buckets = Reduction.from_model(split[0]), split[1]
        problem = EliminationProblem.from_reduction(reduction, options, budget, 1.0)
    plan, reduction = require_exact_plan(problem.improve_order()), problem.reduction
    states = np.zeros((model.n_variables, sample_count), np.int64)
    with open_bucket_tree(reduction, plan, budget) as tree:
        tree.compute_log_sum(tree.unaries, budget.deadline)
        buckets = Buckets.from_tree(reduction, plan, tree.tables)
        _sample_buckets(buckets, states, 0, options, budget.deadline)
    restore_model_states(reduction, states)
    if barren_buckets:
        _sample_buckets(barren_buckets, states, 1, options, budget.deadline)
    return states


def _sample_buckets(
    buckets: Buckets, states: Ints, stage: int, options: Options, deadline: Deadline
) -> None:
    """Fill the rows of `states` that `buckets` assigns. Each block has its own random stream."""
    bucket_count, sample_count = len(buckets.variables), states.shape[1]
    block_size = min(MAX_BLOCK_SAMPLE_COUNT, max(1, BLOCK_STATE_COUNT // max(1, bucket_count)))
    cache_size = max(CACHE_ENTRY_COUNT, buckets.cardinalities.max(initial=0))

    def sample_block(start: int) -> None:
        check_deadline(deadline)
        column_count = min(block_size, sample_count - start)
        rng = np.random.default_rng([options.seed, stage, start])
        sample_states(
            buckets,
            rng.random((bucket_count, column_count)),
            states,
            start,
            np.empty(column_count, np.int64),
            np.empty(CACHE_LINE_COUNT, np.int64),
            np.empty(cache_size),
        )

    map_on_threads(sample_block, range(0, sample_count, block_size), options.threads)


def _draw_approximate(
    model: FactorModel, sample_count: int, options: Options, budget: Budget
) -> tuple[Ints, bool, dict[str, Any]]:
    """Return samples as columns, whether the sampler converged, and its diagnostics."""
    from semx.inference.auto.draws import draw_chain_samples  # Loads every approximate solver.

    core, barren_buckets = split_barren_variables(model) or (model, None)
    fixed_states = _find_fixed_states(core)
    if fixed_states is None:
        chain_options = dataclasses.replace(options, time_limit=budget.get_time_limit())
        samples, converged, diagnostics = draw_chain_samples(core, sample_count, chain_options)
    else:
        samples, converged = np.tile(fixed_states, (sample_count, 1)), True
        diagnostics = {"method": "exact", "effective_sample_size": float(sample_count)}
    states = np.array(samples.T, order="C")
    if barren_buckets:
        _sample_buckets(barren_buckets, states, 1, options, Deadline(None))
    return states, converged, diagnostics


def _find_fixed_states(model: FactorModel) -> Ints | None:
    """Return the only assignment that the unary potentials allow, if it is feasible."""
    indices = np.flatnonzero(model.log_unary > -np.inf)
    if len(indices) != model.n_variables:
        return None
    states = indices - model.state_offsets[:-1]
    is_valid = ((states >= 0) & (states < model.cardinalities)).all()
    return states if is_valid and model.log_value(states) > -np.inf else None
