"""Validates training samples, and reduces them to inference jobs and feature counts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import InvalidEvidenceError, InvalidModelError
from semx.factors.model import FactorModel
from semx.factors.table_entries import count_table_entries, drop_structured_factors
from semx.factors.validation import to_index_array
from semx.inference.learning.batches import InferenceJob
from semx.inference.learning.linear_model import LinearModel
from semx.inference.tabular.groups import find_unique_rows

HIDDEN_STATE = -1


class Likelihood(NamedTuple):
    """The log-likelihood ``constant + weights @ observed_features + the sum of the jobs``.

    A fully observed sample's log value is linear in the weights, and needs no inference.
    """

    constant: float
    observed_features: Floats
    jobs: list[InferenceJob]

    @classmethod
    def from_samples(cls, models: Sequence[LinearModel], samples: Any) -> Likelihood:
        """Merge the identical samples of each model. `samples` has a row for each of `models`."""
        sample_indices: dict[LinearModel, list[int]] = defaultdict(list)
        for index, model in enumerate(models):
            sample_indices[model].append(index)
        constant, features, jobs = 0.0, np.zeros(models[0].n_weights), []
        for model, indices in sample_indices.items():
            all_rows = _encode_samples(model.base, samples, indices)
            first_rows = inverse = np.zeros(1, np.int64)
            if len(indices) > 1:
                first_rows, inverse = find_unique_rows(all_rows)
            rows, counts = all_rows[first_rows], np.bincount(inverse).astype(np.float64)
            is_observed = (rows != HIDDEN_STATE).all(axis=1)
            jobs.append(InferenceJob.from_model(model, -len(indices), indices[0]))
            for row in np.flatnonzero(~is_observed):
                jobs.append(InferenceJob(model, rows[row], counts[row], indices[first_rows[row]]))
            log_value, coefficients = _sum_rows(model.base, rows[is_observed], counts[is_observed])
            if log_value == -np.inf:
                for index, row in zip(indices, all_rows, strict=True):
                    _check_feasible(model.base, row, index)
            constant += log_value
            features += model.features @ coefficients
        return cls(constant, features, jobs)


def is_data_frame(samples: Any) -> bool:
    """Return whether `samples` is a pandas DataFrame, without importing pandas."""
    return hasattr(samples, "columns") and hasattr(samples, "iloc")


def _sum_rows(base: FactorModel, rows: Ints, counts: Floats) -> tuple[float, Floats]:
    """Return the total log value of the `rows`, and the coefficient of each potential in it."""
    dense = drop_structured_factors(base)
    state_indices = (rows + base.state_offsets[:-1]).ravel()
    unary_counts = np.bincount(state_indices, counts.repeat(base.n_variables), base.log_unary.size)
    coefficients = np.concatenate([unary_counts, count_table_entries(dense, rows, counts)])
    potentials, used_mask = np.concatenate([dense.log_unary, dense.log_tables]), coefficients != 0
    log_value = coefficients[used_mask] @ potentials[used_mask]
    for group in base.structured.groups if base.structured else ():
        states = rows[:, group.variables].reshape(len(rows) * len(group.factors), len(group.shape))
        log_value += group.compute_log_values(states) @ counts.repeat(len(group.factors))
    return float(log_value), coefficients


def _check_feasible(base: FactorModel, row: Ints, index: int) -> None:
    if (row != HIDDEN_STATE).all() and base.log_value(row) == -np.inf:
        raise InvalidEvidenceError(f"sample {index} has probability zero under the base model")


def _encode_samples(base: FactorModel, samples: Any, indices: list[int]) -> Ints:
    """Return the state indices of the samples with these `indices`."""
    if is_data_frame(samples):
        from semx.inference.tabular.encoding import encode_frame  # Imports pandas.

        frame = samples if len(indices) == len(samples) else samples.iloc[indices]
        return encode_frame(frame, base.names)[0].astype(np.int64)
    try:
        selected = (
            samples[indices] if isinstance(samples, np.ndarray) else [samples[i] for i in indices]
        )
        rows = to_index_array(selected, "samples")
        is_valid_shape = rows.shape == (len(indices), base.n_variables)
        if is_valid_shape and ((rows >= HIDDEN_STATE) & (rows < base.cardinalities)).all():
            return rows
    except InvalidModelError:
        pass
    return np.array([_validate_sample(base, samples[index], index) for index in indices])


def _validate_sample(base: FactorModel, sample: Any, index: int) -> Ints:
    try:
        states = to_index_array(sample, f"sample {index}")
    except InvalidModelError as error:
        raise InvalidEvidenceError(
            f"{error}; mark a hidden variable with -1, or pass state names in a DataFrame"
        ) from None
    if states.shape != base.cardinalities.shape:
        raise InvalidEvidenceError(
            f"sample {index} must have shape ({base.n_variables},), got {states.shape}"
        )
    invalid_mask = (states < HIDDEN_STATE) | (states >= base.cardinalities)
    if invalid_mask.any():
        variable = invalid_mask.argmax()
        raise InvalidEvidenceError(
            f"sample {index} has state {states[variable]} for variable {variable}; "
            f"expected -1 to {base.cardinalities[variable] - 1}"
        )
    return states
