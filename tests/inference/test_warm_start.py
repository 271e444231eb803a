"""A result on one model is a valid warm start for an edit of that model."""

import numpy as np
import pytest
from enumeration import make_random_model

from semx.factors import FactorModel, InvalidOptionError, grid_edges
from semx.inference import infer, infer_map
from semx.inference.warm_start import adapt_warm_start


def make_grid(size, state_count):
    """Return a named grid with asymmetric tables, and one factor on three variables."""
    rng, edges = np.random.default_rng(0), grid_edges(size, size)
    return FactorModel.from_pairwise(
        rng.normal(0, 0.3, (size * size, state_count)),
        edges,
        rng.normal(0, 0.6, (len(edges), state_count, state_count)),
        log=True,
        variable_names=[f"x{index}" for index in range(size * size)],
        state_names=["abc"[:state_count]] * (size * size),
    )


def reorder_model(model):
    """Return the same distribution, with variables and states reversed and one new variable."""
    names, states = model.names.variables[::-1], model.names.state_names[0][::-1]
    empty = FactorModel.from_factors(
        [len(states)] * (len(names) + 1),
        [],
        variable_names=["new", *names],
        state_names=[states] * (len(names) + 1),
    )
    return empty * model


@pytest.mark.parametrize("method", ["bp", "trbp", "ctrw"])
@pytest.mark.parametrize("state_count", [2, 3])
def test_warm_start_reordered_model_starts_at_fixed_point(method, state_count):
    model = make_grid(6, state_count)
    edited = reorder_model(model)
    result = infer(edited, method, warm_start=infer(model, method, tol=1e-10), max_iter=1)
    assert result.converged
    assert result.marginals.flat == pytest.approx(infer(edited, method).marginals.flat, abs=1e-5)


def test_warm_start_keeps_messages_of_higher_order_factors():
    model = make_random_model(0, 7, 14, (2, 3), scale=0.5)
    edited = model.add_variables({7: 2}).add_factors(
        [([7, 0], np.ones((2, model.cardinalities[0])))]
    )
    assert infer(edited, "bp", warm_start=infer(model, "bp", tol=1e-10), max_iter=1).converged


@pytest.mark.parametrize("method", ["auto", "bp", "trbp", "ctrw", "mean-field"])
def test_warm_start_after_edits_matches_cold_start(method):
    model = make_grid(5, 3)
    edited = (
        model.remove_factors([3, ("x0", "x1")])
        .replace_factors({5: np.tri(3) + 1})
        .add_variables({"y": 2})
        .add_factors([(("y", "x4", "x9"), np.arange(1, 19).reshape(2, 3, 3))])
    )
    result = infer(edited, method, warm_start=infer(model, method))
    assert result.marginals.flat == pytest.approx(infer(edited, method).marginals.flat, abs=1e-4)


def test_adapt_warm_start_map_result_matches_names():
    model = make_grid(3, 3)
    edited, previous = reorder_model(model), infer_map(model, "exact")
    adapted = adapt_warm_start(edited, previous)
    assert adapted.assignment.tolist() == [0, *(2 - previous.assignment[::-1])]
    result = infer_map(edited, "max-product", warm_start=previous, max_iter=1, tol=0)
    assert result.log_value == pytest.approx(previous.log_value)


def test_adapt_warm_start_renamed_model_matches_positions():
    model = make_grid(2, 2)
    previous = infer(model, "bp")
    assert adapt_warm_start(model.rename_variables(list("pqrs")), previous) is previous


@pytest.mark.parametrize("other", [make_grid(2, 3), make_grid(3, 2).rename_variables(range(9))])
def test_warm_start_other_states_or_no_common_variable_raises(other):
    with pytest.raises(InvalidOptionError, match="warm_start must come from a model with"):
        infer(other, "bp", warm_start=infer(make_grid(2, 2), "bp"))
