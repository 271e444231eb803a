"""The `tempering` backend."""

import contextlib
from dataclasses import dataclass

from semx.factors.model import FactorModel
from semx.inference.budget import Budget
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.options import Options
from semx.inference.results import Beliefs
from semx.inference.sampling.compact import CompactModel
from semx.inference.sampling.estimation import Estimation, finish_estimation
from semx.inference.sampling.population import PopulationAnnealing
from semx.inference.unary import make_unary_beliefs


@dataclass(frozen=True)
class Tempering:
    """Population annealing, which weights the modes of a model that Gibbs chains cannot leave.

    Independent populations give the standard errors of log Z and of the marginals.
    """

    def infer(self, model: FactorModel, options: Options) -> Beliefs:
        """Estimate marginals and log Z."""
        budget, beliefs = Budget.from_time_limit(options.time_limit), None
        with contextlib.suppress(TimeLimitError):
            compact = CompactModel.from_model(model, options, budget)
            estimation = Estimation(PopulationAnnealing(compact, options, budget), options)
            beliefs = finish_estimation(estimation, options, budget)
        return beliefs or make_unary_beliefs(model, "tempering", options)
