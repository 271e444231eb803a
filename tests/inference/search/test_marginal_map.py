import numpy as np
import pytest
from enumeration import make_random_model, make_spin_glass

from semx.factors import ising_grid
from semx.inference import infer, infer_map
from semx.inference.elimination import problem
from semx.inference.search import anytime, marginal_map

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _shorten_searches(monkeypatch):
    monkeypatch.setattr(problem, "DEFAULT_SEARCH_SECONDS", 0)
    monkeypatch.setattr(anytime, "MIN_DEFAULT_SECONDS", 0.05)


def compute_log_sum(model, variables, assignment):
    evidence = dict(zip(map(int, variables), assignment.tolist(), strict=True))
    return infer(model, "exact", evidence=evidence).log_z


@pytest.mark.parametrize("zero_fraction", [0.0, 0.3])
@pytest.mark.parametrize("query_count", [0, 4, 9])
def test_lns_marginal_map_random_models_match_exact(query_count, zero_fraction):
    for seed in range(8):
        model = make_random_model(seed, 9, 14, (1, 3), 3, 0.5, zero_fraction)
        variables = np.random.default_rng(seed).permutation(9)[:query_count]
        result = infer_map(model, "lns", variables=variables)
        optimum = infer_map(model, "exact", variables=variables).log_value
        assert result.log_value == pytest.approx(optimum)
        assert compute_log_sum(model, variables, result.assignment) == pytest.approx(optimum)
        assert result.bound >= optimum - 1e-9


def test_find_marginal_map_within_limits_is_exact():
    result = infer_map(make_spin_glass(0, 5, 5), variables=np.arange(0, 25, 4))
    assert (result.method, result.optimal) == ("exact", True)


def test_find_marginal_map_with_all_others_observed_solves_map():
    model, variables = ising_grid(40, 40, attractive=True), np.arange(1599, 0, -1)
    result = infer_map(model, variables=variables, evidence={0: 1})
    expected = infer_map(model, evidence={0: 1})
    assert (result.method, result.optimal) == ("graph-cut", True)
    assert np.array_equal(result.assignment, expected.assignment[variables])


@pytest.mark.parametrize("name", ["predict_setup_seconds", "predict_reduction_seconds"])
def test_lns_marginal_map_skips_steps_beyond_time_limit(monkeypatch, name):
    monkeypatch.setattr(marginal_map, name, lambda model: 1e6)
    model = make_spin_glass(0, 3, 3)
    result = infer_map(model, "lns", variables=[0], time_limit=600, max_iter=2)
    assert (result.method, result.converged) == ("lns-partial-sum", False)
    assert result.log_value == pytest.approx(infer_map(model).log_value)


def test_find_marginal_map_beyond_limits_beats_map_projection(monkeypatch):
    monkeypatch.setattr(anytime, "DEFAULT_SECONDS_PER_SLOT", 1e-4)
    model = make_spin_glass(0, 12, 12)
    variables = np.random.default_rng(0).permutation(144)[:70]
    result = infer_map(model, variables=variables, memory_limit=1_000_000)
    projection = infer_map(model, "exact").assignment[variables]
    assert (result.method, result.optimal) == ("lns", False)
    assert result.log_value == pytest.approx(compute_log_sum(model, variables, result.assignment))
    assert result.log_value > compute_log_sum(model, variables, projection) + 0.1


def test_find_marginal_map_intractable_sum_returns_unconverged_lower_bound():
    model, variables = make_spin_glass(0, 15, 15), np.array([0, 17])
    result = infer_map(model, variables=variables, memory_limit=400_000, max_iter=4)
    log_sum = compute_log_sum(model, variables, result.assignment)
    assert (result.method, result.converged) == ("lns-partial-sum", False)
    assert infer_map(model, "exact").log_value < result.log_value < log_sum < result.bound
