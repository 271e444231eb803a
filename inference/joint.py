"""Joint distributions of several variables, from a method that returns only marginals."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.errors import ImpossibleEvidenceError, IntractableError
from semx.factors.model import FactorModel
from semx.inference.graph.incidence import compute_slot_factors
from semx.inference.results import Beliefs

Solver = Callable[[FactorModel], Beliefs | None]

# The chain rule runs inference once per joint state of all queried variables but one.
MAX_STATE_COMBINATIONS = 4096


def count_combinations(cardinalities: Sequence[int]) -> int:
    """Return the number of joint states of all the variables but the largest."""
    return math.prod(cardinalities) // max(cardinalities)


def count_runs(model: FactorModel, variables: Sequence[int], uses_factor_beliefs: bool) -> int:
    """Return the maximum number of runs in `compute_joint_distribution`, or raise its error."""
    if uses_factor_beliefs and _find_covering_factor(model, variables) is not None:
        return 1
    cardinalities = model.cardinalities[_order_variables(model, variables)].tolist()
    return sum(itertools.accumulate(cardinalities[:-1], operator.mul, initial=1))


def compute_joint_distribution(
    model: FactorModel, variables: Sequence[int], beliefs: Beliefs, solve: Solver
) -> Floats:
    """Return the joint distribution of `variables`, with one axis for each, in order.

    Marginalizes the belief of a factor that contains them all, or else applies the chain rule.

    Parameters
    ----------
    beliefs : Beliefs
        The result for `model`.
    solve : callable
        Runs inference on `model` conditioned on additional evidence. If it returns None, the
        remaining variables count as independent of that evidence and of each other.

    Raises
    ------
    IntractableError
        If the chain rule needs over `MAX_STATE_COMBINATIONS` combinations of states.
    """
    factor = _find_covering_factor(model, variables)
    if factor is not None and beliefs.factor_source is not None:
        scope = model.scope(factor).tolist()
        queried_axes = [scope.index(variable) for variable in variables]
        table = np.moveaxis(beliefs.factor_belief(factor), queried_axes, range(len(queried_axes)))
        return table.sum(axis=tuple(range(len(queried_axes), len(scope))))
    order = _order_variables(model, variables)
    joint = _apply_chain_rule(model, order, beliefs, solve)
    if not joint.any():
        raise ImpossibleEvidenceError("every state of the queried variables has probability zero")
    return joint.transpose([order.index(variable) for variable in variables]) / joint.sum()


def _order_variables(model: FactorModel, variables: Sequence[int]) -> list[int]:
    """Return the order of the chain rule, or raise if it needs too many runs."""
    # The last variable is never observed, so it should have the largest cardinality.
    order = sorted(variables, key=model.cardinalities.__getitem__)
    combination_count = count_combinations(model.cardinalities[order].tolist())
    if combination_count > MAX_STATE_COMBINATIONS:
        raise IntractableError(
            f"a joint query over these {len(variables)} variables needs {combination_count} runs, "
            f"and the limit is {MAX_STATE_COMBINATIONS}; query fewer variables, or pass joint=False"
        )
    return order


def _find_covering_factor(model: FactorModel, variables: Sequence[int]) -> int | None:
    slot_factors = compute_slot_factors(model)
    queried_counts = np.bincount(
        slot_factors[np.isin(model.scope_variables, variables)], minlength=1
    )
    return int(queried_counts.argmax()) if queried_counts.max() == len(variables) else None


def _apply_chain_rule(
    model: FactorModel, order: list[int], beliefs: Beliefs, solve: Solver
) -> Floats:
    first_variable, *remaining_variables = order
    marginal = beliefs.marginals.at(first_variable)
    if not remaining_variables:
        return marginal
    variable_name = model.names.variables[first_variable]
    state_names = model.names.get_state_names(first_variable)
    joint = np.zeros(model.cardinalities[order])
    for state in np.flatnonzero(marginal).tolist():
        # An approximate marginal can be positive for an impossible state.
        with contextlib.suppress(ImpossibleEvidenceError):
            conditioned_model = model.condition({variable_name: state_names[state]})
            if conditioned_beliefs := solve(conditioned_model):
                conditional = _apply_chain_rule(
                    conditioned_model, remaining_variables, conditioned_beliefs, solve
                )
            else:
                marginals = map(beliefs.marginals.at, remaining_variables)
                conditional = functools.reduce(np.multiply.outer, marginals)
            joint[state] = marginal[state] * conditional
    return joint
