"""The methods of the pgmpy classes that take or return a DataFrame."""

from collections.abc import Hashable, Iterable
from typing import Any

import pandas as pd
from pgmpy.models import DiscreteBayesianNetwork

from semx.factors.model import FactorModel
from semx.inference.backends import ConfiguredBackend
from semx.inference.pgmpy_engines.arguments import EvidenceLike, VirtualEvidenceLike
from semx.inference.tabular import prediction


class FrameMethods:
    """The part of `BackendInference` that answers many rows of evidence, or returns many rows."""

    model: Any
    _backend: ConfiguredBackend
    _n_jobs: int | None

    def predict_probability(
        self, data: pd.DataFrame, variables: Iterable[Hashable] | None = None
    ) -> pd.DataFrame:
        """Compute marginals for each row of evidence, in columns named "variable_state".

        Parameters
        ----------
        data : DataFrame
            A column of state names for each observed variable. NaN is unobserved.
        variables : list of names, optional
            By default, those that at least one row leaves unobserved.

        Warns
        -----
        ImpossibleEvidenceWarning
            Names the rows of probability zero, whose results are NaN.
        """
        model = self._apply_evidence(None, None)
        return prediction.predict_probability(model, data, variables, **self._get_settings())

    def predict(
        self, data: pd.DataFrame, stochastic: bool = False, seed: int | None = None
    ) -> pd.DataFrame:
        """Complete each row of `data` by its most probable assignment, or by a sample.

        `data` and the warning are those of `predict_probability`. `seed` applies to the samples,
        which `stochastic` selects.
        """
        model = self._apply_evidence(None, None)
        return prediction.predict_states(model, data, stochastic, seed, **self._get_settings())

    def draw_samples(
        self,
        n_samples: int,
        evidence: EvidenceLike = None,
        virtual_evidence: VirtualEvidenceLike = None,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Draw `n_samples` rows of state names, given evidence as for `query`."""
        model = self._apply_evidence(evidence, virtual_evidence)
        return prediction.draw_sample_frame(model, n_samples, seed, **self._get_settings())

    def find_top_assignments(
        self, k: int, evidence: EvidenceLike = None, virtual_evidence: VirtualEvidenceLike = None
    ) -> pd.DataFrame:
        """Find the `k` most probable assignments, best first, given evidence as for `query`.

        The column "_probability" has their probabilities.
        """
        model = self._apply_evidence(evidence, virtual_evidence)
        return prediction.find_top_assignment_frame(
            model, k, method=self._backend, n_jobs=self._n_jobs
        )

    def _apply_evidence(
        self, evidence: EvidenceLike, virtual_evidence: VirtualEvidenceLike
    ) -> FactorModel:
        """Return the whole network in its current state, with the evidence in its unaries."""
        raise NotImplementedError

    def _get_settings(self) -> dict[str, Any]:
        is_bayesian = isinstance(self.model, DiscreteBayesianNetwork)
        return {"method": self._backend, "is_bayesian": is_bayesian, "n_jobs": self._n_jobs}
