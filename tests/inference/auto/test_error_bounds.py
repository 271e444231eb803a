import numpy as np
import pytest
from enumeration import enumerate_model, make_grid_edges
from model_building import make_clique

from semx.factors import FactorModel
from semx.inference import infer
from semx.inference.auto.error_bounds import iterate_error_bounds


def make_pairwise_model(seed, max_state_count):
    """Return a model with asymmetric tables, repeated and reversed edges, and evidence."""
    rng = np.random.default_rng(seed)
    cardinalities = rng.integers(2, max_state_count + 1, 6)
    edges = make_grid_edges(2, 3) if seed % 2 else [rng.permutation(6)[:2] for _ in range(9)]
    scale = rng.choice([0.1, 0.5, 1.5])
    factors = [
        (tuple(scope), scale * rng.normal(size=cardinalities[list(scope)]))
        for scope in [*edges, *np.arange(6)[:, None]]
    ]
    model = FactorModel.from_factors(cardinalities, factors, log=True)
    return model.condition({0: 1} if seed % 3 == 0 else None)


@pytest.mark.parametrize("max_state_count", [2, 3])
def test_iterate_error_bounds_random_models_bound_exact_error(max_state_count):
    for seed in range(40):
        model = make_pairwise_model(seed, max_state_count)
        beliefs = infer(model, "bp", tol=1e-12)
        errors = np.abs(beliefs.marginals.flat - enumerate_model(model).flat)
        bounds = np.array(list(iterate_error_bounds(model, beliefs)))
        assert len(bounds) == 4 if seed % 2 else len(bounds) >= 3
        assert (np.diff(bounds, axis=0) < 1e-9).all()
        assert (np.maximum.reduceat(errors, model.state_offsets[:-1]) < bounds[-1] + 1e-9).all()


def test_iterate_error_bounds_triangle_stops_at_cycle_length():
    model = make_clique(3, 1.0)
    *_, bounds = iterate_error_bounds(model, infer(model, "bp"))
    assert bounds == pytest.approx(np.tanh(2 * np.arctanh(np.tanh(0.5) ** 3)) / 2)


@pytest.mark.parametrize(
    "log_table", [[[0, 0], [0, -np.inf]], [[0, 0], [0, -100]], np.zeros((2, 2, 2))]
)
def test_iterate_error_bounds_unsupported_factor_yields_nothing(log_table):
    scope = range(np.ndim(log_table))
    model = FactorModel.from_factors([2] * 3, [(tuple(scope), log_table)], log=True)
    assert list(iterate_error_bounds(model, infer(model, "bp"))) == []
