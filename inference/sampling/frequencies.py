"""Factor beliefs from equally weighted samples."""

from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.model import FactorModel
from semx.factors.table_entries import count_entries


@dataclass(frozen=True, eq=False)
class SampleFrequencies:
    """A ``factor_source``. ``states`` has a row for each variable and a column for each sample."""

    model: FactorModel
    states: np.ndarray

    def __call__(self, factor: int) -> Floats:
        scope = self.model.scope(range(self.model.n_factors)[factor])
        shape, entries = self.model.cardinalities[scope], np.zeros(self.states.shape[1], np.int64)
        for variable, state_count in zip(scope, shape, strict=True):
            entries = entries * state_count + self.states[variable]
        return (np.bincount(entries, minlength=shape.prod()) / len(entries)).reshape(shape)

    def compute_all(self) -> Floats:
        """Return the concatenated beliefs of all factors."""
        sample_count = self.states.shape[1]
        return count_entries(self.model, self.states.T, np.ones(sample_count)) / sample_count
