"""Families of models whose log-potentials are linear in a weight vector."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from semx.factors.arrays import Floats
from semx.factors.errors import InvalidModelError
from semx.factors.model import FactorModel
from semx.factors.validation import MAX_LOG_POTENTIAL, to_float_array

_STRUCTURE_ATTRIBUTES = (
    "cardinalities",
    "scope_offsets",
    "scope_variables",
    "table_starts",
    "strengths",
)


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A network whose log-potentials are ``base + weights @ features``.

    Attributes
    ----------
    base : FactorModel
        The structure, and the log-potentials that are not learned.
    features : (weights, states + entries) array, dense or sparse
        Finite values. A row is laid out as ``base.log_unary`` followed by ``base.log_tables``.
        Structured factors are fixed: with them, the tables are those of ``base.get_factor_set()``.
    """

    base: FactorModel
    features: Any

    def __post_init__(self) -> None:
        _check_model(self.base, "base")
        if not sparse.issparse(self.features):
            object.__setattr__(self, "features", to_float_array(self.features, "features"))
        column_count = self.base.log_unary.size + _get_tables(self.base).size
        if self.features.ndim != 2 or self.features.shape[1] != column_count:
            raise InvalidModelError(
                f"features must have {column_count} columns, got shape {self.features.shape}"
            )
        values = self.features.tocoo().data if sparse.issparse(self.features) else self.features
        _check_finite(values, "features")

    @classmethod
    def from_models(cls, base: FactorModel, features: Iterable[FactorModel]) -> LinearModel:
        """Use each model's log-potentials as one feature. All must have the structure of `base`."""
        _check_model(base, "base")
        if not isinstance(features, Iterable):
            raise InvalidModelError(f"features must be a list, got {type(features).__name__}")
        base_factors, features = base.structured or base, list(features)
        for index, feature in enumerate(features):
            _check_model(feature, f"feature {index}")
            factors = feature.structured or feature
            for name in _STRUCTURE_ATTRIBUTES:
                if not np.array_equal(getattr(factors, name), getattr(base_factors, name)):
                    raise InvalidModelError(f"feature {index} and base have different {name}")
        rows = np.array(
            [np.concatenate([model.log_unary, _get_tables(model)]) for model in features]
        )
        if np.isneginf(rows).any():
            raise InvalidModelError("a feature contains a hard zero; put hard zeros in base")
        return cls(base, rows)

    @classmethod
    def free(cls, base: FactorModel) -> LinearModel:
        """Use one weight per potential. Factors that share a table share its weights."""
        _check_model(base, "base")
        return cls(
            base, sparse.eye_array(base.log_unary.size + _get_tables(base).size, format="csr")
        )

    @property
    def n_weights(self) -> int:
        """The number of weights."""
        return int(self.features.shape[0])

    def at(self, weights: ArrayLike) -> FactorModel:
        """Return the network for `weights`, which must be `n_weights` finite numbers."""
        weights = to_float_array(weights, "weights")
        if weights.shape != (self.n_weights,):
            raise InvalidModelError(
                f"weights must have shape ({self.n_weights},), got {weights.shape}"
            )
        _check_finite(weights, "weights")
        return add_potentials(self.base, compute_potentials(weights, self.features))


def compute_potentials(weights: Floats, features: Any) -> Floats:
    """Return ``weights @ features``, or raise `InvalidModelError` if it is out of range."""
    with np.errstate(over="ignore", invalid="ignore"):
        potentials = weights @ features
    max_value = potentials.max(initial=0)
    if not max_value <= MAX_LOG_POTENTIAL:
        raise InvalidModelError(
            f"weights @ features must be at most {MAX_LOG_POTENTIAL:g}, got {max_value}"
        )
    return potentials


def add_potentials(base: FactorModel, potentials: Floats) -> FactorModel:
    """Add `potentials`, which are laid out as a row of features, to those of `base`."""
    state_count = base.log_unary.size
    return base.replace_potentials(
        base.log_unary + potentials[:state_count], _get_tables(base) + potentials[state_count:]
    )


def _get_tables(model: FactorModel) -> Floats:
    """Return the tables of the dense factors. Structured factors are not learned."""
    return (model.structured or model).log_tables


def _check_model(model: object, name: str) -> None:
    if not isinstance(model, FactorModel):
        raise InvalidModelError(f"{name} must be a FactorModel, got {type(model).__name__}")


def _check_finite(values: Floats, name: str) -> None:
    finite_mask = np.isfinite(values)
    if not finite_mask.all():
        raise InvalidModelError(f"{name} must be finite, got {values.flat[finite_mask.argmin()]}")
