"""A model with reference values, and a result's errors against them."""

import dataclasses
import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from semx.factors.arrays import Floats, Ints
from semx.factors.errors import FormatError, InvalidModelError, InvalidOptionError, SemxError
from semx.factors.model import FactorModel
from semx.factors.uai import read_uai
from semx.factors.uai_results import read_evidence, read_query, read_result
from semx.inference.api import resolve_variables
from semx.inference.results import Beliefs, MapResult

_RESULT_TYPES: dict[str, Any] = {"MAR": list, "PR": float, "MAP": np.ndarray, "MPE": np.ndarray}


@dataclass(frozen=True, eq=False)
class Case:
    """A model for `compare`, with optional reference values.

    Attributes
    ----------
    model : FactorModel
        Already conditioned on its evidence.
    marginals : sequence of arrays, optional
        One for each variable, in order.
    log_z : float, optional
    log_value : float, optional
        The log value of the best known assignment.
    source : str
        The origin of the reference values, for the table's ``reference`` column.
    variables : list of variables, optional
        The query of the task "MMAP".
    marginal_log_value : float, optional
        The log value of the best known assignment of `variables`, with the others summed out.
    """

    model: FactorModel
    marginals: list[ArrayLike] | None = dataclasses.field(default=None, repr=False)
    log_z: float | None = None
    log_value: float | None = None
    source: str = "given"
    variables: Sequence[Hashable] | None = dataclasses.field(default=None, repr=False)
    marginal_log_value: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, FactorModel):
            raise InvalidModelError(
                f"expected a FactorModel or a UAI file, got {type(self.model).__name__}; "
                "FactorModel.from_pgmpy converts a pgmpy network"
            )
        if self.marginals is not None:
            sizes = [np.size(marginal) for marginal in self.marginals]
            if sizes != self.model.cardinalities.tolist():
                raise InvalidModelError(
                    f"marginals must have the sizes {self.model.cardinalities.tolist()!r:.60}, "
                    f"got {sizes!r:.60}"
                )
            if not np.isfinite(np.concatenate([[], *self.marginals], axis=None)).all():
                raise InvalidModelError("marginals must be finite")

    @classmethod
    def from_uai(cls, path: str | os.PathLike[str]) -> Case:
        """Read ``NAME.uai`` and any ``NAME.uai.evid``, ``.MAR``, ``.PR``, ``.MAP``, ``.MPE``.

        A ``.query`` file gives the `variables`.
        """
        case = cls(read_uai(path), source="file")
        readers: dict[str, Any] = {"evid": read_evidence, "query": read_query}
        for suffix in (*readers, *_RESULT_TYPES):
            sidecar_path = Path(f"{os.fspath(path)}.{suffix}")
            if sidecar_path.is_file():
                content = readers.get(suffix, read_result)(sidecar_path)
                try:
                    case = case._apply_sidecar(suffix, content)
                except SemxError as error:
                    raise FormatError(f"{sidecar_path}: {error}") from None
        return case

    def _apply_sidecar(self, suffix: str, content: Any) -> Case:
        if suffix == "evid":
            return dataclasses.replace(self, model=self.model.condition(content))
        if suffix == "query":
            return dataclasses.replace(self, variables=resolve_variables(self.model.names, content))
        if not isinstance(content, _RESULT_TYPES[suffix]):
            raise FormatError(f"expected a {suffix} result")
        reference_fields: dict[str, Any] = {"marginals" if suffix == "MAR" else "log_z": content}
        if suffix in ("MAP", "MPE"):
            reference_fields = {"log_value": self.model.log_value(content)}
        return dataclasses.replace(self, **reference_fields)

    def select_task(self, task: str) -> Case:
        """Return a case whose `log_value` is the reference value for `task`."""
        if task != "MMAP":
            return self
        self.get_query_indices()
        return dataclasses.replace(self, log_value=self.marginal_log_value)

    def get_query_indices(self) -> Ints:
        """Return the indices of `variables`. Raises `InvalidOptionError` if there is no query."""
        if self.variables is None:
            raise InvalidOptionError(
                "task 'MMAP' needs Case(model, variables=[...]), or a NAME.uai.query file"
            )
        return np.array(resolve_variables(self.model.names, self.variables), np.int64)

    def answered_by(self, result: Beliefs | MapResult) -> Case:
        """Return a case of the same model, with `result` as its reference values."""
        if isinstance(result, MapResult):
            return Case(
                self.model,
                log_value=result.log_value,
                source=result.method,
                variables=self.variables,
            )
        return Case(self.model, [*result.marginals.values()], result.log_z, source=result.method)

    def has_answers(self, task: str) -> bool:
        """Return whether the case has a reference value for `task`, such as ``"MAR"``."""
        references = [self.marginals, self.log_z] if task == "MAR" else [self.log_value]
        return any(reference is not None for reference in references)

    def figures(self, result: Beliefs | MapResult) -> dict[str, Any]:
        """Return the accuracy columns of `compare`'s table for `result`."""
        if isinstance(result, MapResult):
            return {
                "error": 0.0 - _subtract_reference(result.log_value, self.log_value),
                "log_value": float(result.log_value),
                "bound": float(result.bound),
                "optimal": result.optimal,
            }
        distances = self._compute_total_variation(result)
        lower_bound, upper_bound = result.get_log_z_interval()
        return {
            "error": distances.mean(),
            "max_error": distances.max(),
            "log_z": float(result.log_z),
            "log_z_kind": str(result.log_z_kind),
            "log_z_error": _subtract_reference(result.log_z, self.log_z),
            "log_z_lower_bound": float(lower_bound),
            "log_z_upper_bound": float(upper_bound),
            "log_z_standard_error": result.log_z_standard_error,
        }

    def _compute_total_variation(self, beliefs: Beliefs) -> Floats:
        """Return the total variation distance at each unobserved variable."""
        if self.marginals is None:
            return np.full(1, math.nan)
        model, starts = self.model, self.model.state_offsets[:-1]
        possible_state_counts = np.add.reduceat(model.log_unary > -math.inf, starts)
        unobserved_mask = (possible_state_counts > 1) | (model.cardinalities == 1)
        if not unobserved_mask.any():
            return np.zeros(1)
        absolute_errors = np.abs(beliefs.marginals.flat - np.concatenate(self.marginals, axis=None))
        return np.add.reduceat(absolute_errors, starts)[unobserved_mask] / 2


def _subtract_reference(value: float, reference: float | None) -> float:
    return math.nan if reference is None else float(value - reference)
