"""Validation of arguments that several parts of the API accept."""

from collections.abc import Sequence
from numbers import Integral

from semx.factors.errors import InvalidOptionError
from semx.inference.options import check_number


def get_class_index(label: str, labels: Sequence[str]) -> int:
    if label not in labels:
        raise InvalidOptionError(f"the model has no class {label!r}; it has {', '.join(labels)}")
    return labels.index(label)


def check_seed(seed: int) -> None:
    # faiss takes a seed as a C int.
    check_number("seed", seed, 0, exclusive_max=2**31, integer=True)


def validate_n_jobs(n_jobs: int) -> int:
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise InvalidOptionError(f"n_jobs must be a nonzero integer or None, got {n_jobs!r}")
    return int(n_jobs)


def check_min_score(min_score: float) -> None:
    if not 0 <= min_score <= 1:
        raise InvalidOptionError(f"min_score must be between 0 and 1, got {min_score}")
