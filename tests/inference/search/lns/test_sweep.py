import numpy as np
import pytest
from enumeration import enumerate_model, make_random_model

from semx.inference.elimination.reduction import Reduction
from semx.inference.runtime.threads import Deadline
from semx.inference.search.lns.sweep import NeighborhoodSearch
from semx.inference.search.lns.workspace import Domains
from semx.inference.search.meter import WorkMeter
from semx.inference.search.network import SearchNetwork, compute_log_value


def run_sweep(model, states, is_summed, memory_limit, *limits):
    arrays = SearchNetwork.from_reduction(Reduction.from_model(model)).arrays
    rng, meter = np.random.default_rng(0), WorkMeter(Deadline(None))
    search = NeighborhoodSearch(arrays, memory_limit, rng, meter)
    domains = Domains.from_scores(arrays, arrays.log_unary, is_summed)
    search.run_sweep(states, domains, search.make_shape(*limits), np.flatnonzero(~is_summed))
    return compute_log_value(arrays, states)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("query_count", [4, 9])
def test_run_sweep_unrestricted_neighborhood_matches_enumeration(seed, query_count):
    model, states = make_random_model(seed, 9, 14, (2, 3), 4), np.zeros(9, np.int64)
    run_sweep(model, states, np.arange(9) >= query_count, 1e8, 9, 16, 3)
    joint = enumerate_model(model).compute_joint(range(query_count))
    assert joint[tuple(states[:query_count])] == pytest.approx(joint.max())


@pytest.mark.parametrize("memory_limit", [0, 3000, 1e8])
@pytest.mark.parametrize("limits", [(5, 4, 2), (150, 3, 3), (150, 9, 8)])
def test_run_sweep_restricted_neighborhoods_never_lower_log_value(memory_limit, limits):
    model, states = make_random_model(0, 150, 300, (2, 7), 3), np.zeros(150, np.int64)
    is_summed = np.zeros(150, bool)
    log_values = [run_sweep(model, states, is_summed, memory_limit, *limits) for _ in range(4)]
    assert np.diff(log_values).min() >= -1e-9
    assert model.log_value(states) > model.log_value(0 * states) + 100
