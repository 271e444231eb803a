"""The search for an assignment of positive probability."""

import numpy as np

from semx.factors.arrays import Ints
from semx.factors.errors import ImpossibleEvidenceError
from semx.factors.model import FactorModel
from semx.inference.elimination.memory import get_default_memory_limit
from semx.inference.elimination.reduction import Reduction
from semx.inference.runtime.threads import Deadline
from semx.inference.search.meter import WorkMeter
from semx.inference.search.network import SearchNetwork
from semx.inference.search.tree.solver import BranchAndBound

# Planning and circuit formulas with thousands of clauses need under a fifth of this.
DEFAULT_SECONDS = 2.0


def find_feasible_assignment(
    model: FactorModel, deadline: Deadline, seed: int = 0, max_seconds: float = DEFAULT_SECONDS
) -> Ints | None:
    """Search with arc consistency, conflict-weighted ordering and restarts.

    Probable states are tried first, and `seed` breaks ties. Returns None at `deadline`, or after
    work that is predicted to take `max_seconds`.

    Raises
    ------
    ImpossibleEvidenceError
        If the search proves that every assignment has probability zero.
    """
    network = SearchNetwork.from_reduction(Reduction.from_model(model))
    states: Ints | None = network.select_best_states(network.arrays.log_unary)
    if network.has_zeros and network.variable_count:
        meter, rng = WorkMeter(deadline, max_seconds), np.random.default_rng(seed)
        tree = BranchAndBound(network, -np.inf, get_default_memory_limit(), rng, meter)
        states = tree.find_next_leaf(-np.inf, np.inf)
        if tree.is_exhausted:
            raise make_infeasibility_error()
    return None if states is None else network.expand_assignment(states)


def make_infeasibility_error() -> ImpossibleEvidenceError:
    """Return the error for a model on which a complete search found no feasible assignment."""
    return ImpossibleEvidenceError("the model and its evidence give every assignment probability 0")
