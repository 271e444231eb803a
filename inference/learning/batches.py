"""Groups the inference jobs of a likelihood, so that one call solves many samples."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from semx.factors.arrays import Floats, Ints, compute_offsets, expand_ranges
from semx.factors.composition import concatenate_factors
from semx.factors.errors import ImpossibleEvidenceError
from semx.factors.evidence import clamp_states
from semx.factors.model import FactorModel
from semx.factors.names import Names
from semx.inference.backends import ConfiguredBackend
from semx.inference.differentiable.table_counts import compute_table_counts
from semx.inference.graph.structure import get_structure
from semx.inference.learning.linear_model import LinearModel, add_potentials, compute_potentials
from semx.inference.message_passing.edge_weights.spanning_forests import (
    EdgeWeights,
    get_named_weights,
)
from semx.inference.options import Options
from semx.inference.runtime.threads import Deadline

# Message entries of one disjoint union. It amortizes a call's overhead, and still fits in cache.
MAX_UNION_SIZE = 2**15
# Rows times potentials of one exact batch: 8 MiB for each array of that shape.
MAX_EXACT_BATCH_SIZE = 2**20
# A typical number of likelihood evaluations, over which the planning of a batch is amortized.
EXPECTED_RUN_COUNT = 50
# These apply to each model, so they would change their meaning in a union.
_PER_MODEL_OPTIONS = frozenset({"edge_weights", "time_limit", "memory_limit", "warm_start"})


class InferenceJob(NamedTuple):
    """The term ``coefficient * log Z`` of a model, with `states` as evidence; -1 is hidden.

    ``sample`` is the index of a sample that it belongs to, for error messages.
    """

    model: LinearModel
    states: Ints
    coefficient: float
    sample: int

    @classmethod
    def from_model(cls, model: LinearModel, coefficient: float, sample: int) -> InferenceJob:
        """Return the job without evidence."""
        return cls(model, np.full(model.base.n_variables, -1), coefficient, sample)


class BatchResult(NamedTuple):
    """The sum of a batch's terms, its gradient, and the method if it did not converge."""

    value: float
    gradient: Floats
    unconverged_method: str | None = None


class Batch(Protocol):
    """Jobs that are solved together."""

    def solve(self, backend: ConfiguredBackend, weights: Floats, thread_count: int) -> BatchResult:
        """Evaluate the jobs at `weights`."""


def plan_batches(jobs: Sequence[InferenceJob], backend: ConfiguredBackend) -> list[Batch]:
    """Partition `jobs`, independently of the number of threads."""
    groups: dict[Hashable, list[InferenceJob]] = defaultdict(list)
    is_exact = backend.name == "exact"
    keys = {model: _get_group_key(model.base, backend) for model in {job.model for job in jobs}}
    for index, job in enumerate(jobs):
        key = keys[job.model]
        groups[index if key is None else (key, is_exact or job.coefficient)].append(job)
    batches: list[Batch] = []
    for group in groups.values():
        if is_exact:
            sizes = np.full(len(group), group[0].model.features.shape[1] / MAX_EXACT_BATCH_SIZE)
        else:
            sizes = np.array([_count_message_entries(job) for job in group]) / MAX_UNION_SIZE
        starts = np.flatnonzero(np.diff(sizes.cumsum() // 1, prepend=-1)).tolist()
        for start, stop in itertools.pairwise([*starts, len(group)]):
            if stop - start == 1:
                batches.append(SingleJob(group[start]))
            else:
                batches.append((_ExactRows if is_exact else _Union)(group[start:stop], backend))
    return batches


class SingleJob:
    """One job, for any backend."""

    def __init__(self, job: InferenceJob) -> None:
        base = job.model.base
        log_unary = clamp_states(base.cardinalities, base.log_unary, job.states)
        self._features, self._job = job.model.features, job
        self._base = (
            base.replace_unary(log_unary, log=True) if job.states.max(initial=-1) >= 0 else base
        )

    def solve(self, backend: ConfiguredBackend, weights: Floats, thread_count: int) -> BatchResult:
        """Evaluate the job at `weights`."""
        potentials = compute_potentials(weights, self._features)
        try:
            result = _run_backend(backend, self._base, potentials, Options(threads=thread_count))
        except ImpossibleEvidenceError as error:
            raise ImpossibleEvidenceError(f"sample {self._job.sample}: {error}") from None
        return _scale_result(result, self._features @ result.gradient, self._job.coefficient)


class _Union:
    """Jobs with one coefficient, as the components of one model for message passing."""

    def __init__(self, jobs: Sequence[InferenceJob], backend: ConfiguredBackend) -> None:
        self._jobs = jobs
        self._features, offsets = _stack_features(jobs)
        bases = [job.model.base for job in jobs]
        # The view makes each model's tables distinct, even if models have the same base.
        factor_sets = {
            model: dataclasses.replace(
                model.base.get_factor_set(), log_tables=model.base.log_tables.view()
            )
            for model in offsets
        }
        variable_offsets = compute_offsets(np.array([base.n_variables for base in bases]))
        cardinalities = np.concatenate([base.cardinalities for base in bases])
        shifted_sets = [
            dataclasses.replace(
                factor_sets[job.model], scope_variables=job.model.base.scope_variables + offset
            )
            for job, offset in zip(jobs, variable_offsets, strict=False)
        ]
        log_unary = np.concatenate([base.log_unary for base in bases])
        states = np.concatenate([job.states for job in jobs])
        self._base = FactorModel._from_factor_set(
            Names(cardinalities),
            clamp_states(cardinalities, log_unary, states),
            concatenate_factors(shifted_sets, cardinalities),
        )
        ranges = [(offsets[job.model], job.model.base.log_unary.size) for job in jobs] + [
            (offset + model.base.log_unary.size, model.base.log_tables.size)
            for model, offset in offsets.items()
        ]
        self._columns = expand_ranges(*np.array(ranges).T)
        self._edge_weights: Any = "auto" if backend.name == "bp" else self._join_weights(bases)

    def solve(self, backend: ConfiguredBackend, weights: Floats, thread_count: int) -> BatchResult:
        """Evaluate the jobs at `weights`."""
        potentials = compute_potentials(weights, self._features)
        options = Options(threads=thread_count, edge_weights=self._edge_weights)
        try:
            result = _run_backend(backend, self._base, potentials[self._columns], options)
        except ImpossibleEvidenceError:
            for job in self._jobs:
                SingleJob(job).solve(backend, weights, 1)  # Names the sample and its variable.
            raise
        counts = np.bincount(self._columns, result.gradient, len(potentials))
        return _scale_result(result, self._features @ counts, self._jobs[0].coefficient)

    def _join_weights(self, bases: Sequence[FactorModel]) -> EdgeWeights:
        """Return the edge weights that each component has on its own, as in `infer`."""
        weights = {
            base: get_named_weights(get_structure(base), "auto", Deadline(None))
            for base in set(bases)
        }
        return EdgeWeights.from_edges(
            get_structure(self._base),
            np.concatenate([weights[base].edges for base in bases]),
            np.concatenate([weights[base].directed for base in bases]),
        )


class _ExactRows:
    """Jobs with one structure, as the rows of a junction tree that is planned once."""

    def __init__(self, jobs: Sequence[InferenceJob], backend: ConfiguredBackend) -> None:
        from semx.inference.tabular.batch import BatchSolver  # Loads kernels that few calls need.

        self._jobs, self._base = jobs, jobs[0].model.base
        self._features, offsets = _stack_features(jobs)
        self._base_potentials = np.array(
            [np.concatenate([model.base.log_unary, model.base.log_tables]) for model in offsets]
        )
        indices = {model: index for index, model in enumerate(offsets)}
        self._model_indices = np.array([indices[job.model] for job in jobs])
        self._coefficients = np.array([job.coefficient for job in jobs], np.float64)
        states, options = [job.states for job in jobs], Options(**backend.settings)
        self._solver = BatchSolver(self._base, states, options, run_count=EXPECTED_RUN_COUNT)

    def solve(self, backend: ConfiguredBackend, weights: Floats, thread_count: int) -> BatchResult:
        """Evaluate the jobs at `weights`."""
        potentials = compute_potentials(weights, self._features)
        potentials = self._base_potentials + potentials.reshape(self._base_potentials.shape)
        is_shared = len(potentials) == 1
        rows = potentials[0] if is_shared else potentials[self._model_indices]
        log_unary, log_tables = np.split(rows, [self._base.log_unary.size], axis=-1)
        log_z, marginals, table_counts = self._solver.compute_marginals(
            log_unary,
            log_tables,
            self._coefficients,
            "sum" if is_shared else "rows",
        )
        for row in np.flatnonzero(log_z == -np.inf)[:1]:
            SingleJob(self._jobs[row]).solve(backend, weights, 1)  # Raises the backend's error.
        if is_shared:
            counts = np.concatenate([marginals.sum(axis=0), table_counts])
        else:
            counts = np.zeros(potentials.shape)
            np.add.at(counts, self._model_indices, np.hstack([marginals, table_counts]))
        return BatchResult(float(self._coefficients @ log_z), self._features @ counts.ravel())


def _get_group_key(model: FactorModel, backend: ConfiguredBackend) -> Hashable | None:
    """Return a key that is equal for the models that can share a batch, or None."""
    if model.structured is not None:
        return None
    if backend.name == "exact":
        scopes = model.cardinalities, model.scope_offsets, model.scope_variables
        arrays = *scopes, model.table_starts, model.strengths
        return model.log_tables.size, *(array.tobytes() for array in arrays)
    is_pairwise = model.arities.max(initial=0) <= 2
    is_separable = backend.name == "bp" or (backend.name in ("trbp", "ctrw") and is_pairwise)
    # With another model's hard zeros, a strength of at most 0 would change the table layout.
    is_joinable = _PER_MODEL_OPTIONS.isdisjoint(backend.settings) and (model.strengths > 0).all()
    return "union" if is_separable and is_joinable else None


def _count_message_entries(job: InferenceJob) -> int:
    base = job.model.base
    return base.log_unary.size + int(base.cardinalities[base.scope_variables].sum())


def _stack_features(jobs: Sequence[InferenceJob]) -> tuple[Any, dict[LinearModel, int]]:
    """Return the features of the distinct models side by side, and each model's first column."""
    models = list(dict.fromkeys(job.model for job in jobs))
    blocks = [model.features for model in models]
    offsets = compute_offsets(np.array([block.shape[1] for block in blocks])).tolist()
    if len(blocks) == 1:
        features = blocks[0]
    elif any(map(sparse.issparse, blocks)):
        features = sparse.hstack([sparse.csc_array(block) for block in blocks], format="csc")
    else:
        features = np.hstack(blocks)
    return features, dict(zip(models, offsets, strict=False))


def _run_backend(
    backend: ConfiguredBackend, base: FactorModel, potentials: Floats, options: Options
) -> BatchResult:
    """Solve `base` plus `potentials`. The result's gradient is with respect to `potentials`."""
    network = add_potentials(base, potentials)
    beliefs = backend.infer(network, options)
    counts = np.concatenate([beliefs.marginals.flat, compute_table_counts(network, beliefs)])
    return BatchResult(beliefs.log_z, counts, None if beliefs.converged else beliefs.method)


def _scale_result(result: BatchResult, gradient: Floats, coefficient: float) -> BatchResult:
    return result._replace(value=coefficient * result.value, gradient=coefficient * gradient)
