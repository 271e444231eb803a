import numpy as np
import pytest
from enumeration import enumerate_model, make_random_model

from semx.inference.elimination.reduction import Reduction
from semx.inference.runtime.threads import Deadline
from semx.inference.search.annealing import Annealer
from semx.inference.search.meter import WorkMeter
from semx.inference.search.network import SearchNetwork
from semx.inference.search.random_stream import RandomStream


def test_run_sweeps_unit_temperature_samples_marginals():
    model = make_random_model(1, 6, 8, (2, 3), scale=0.5)
    arrays = SearchNetwork.from_reduction(Reduction.from_model(model)).arrays
    annealer = Annealer(arrays, np.zeros(6, np.int64), WorkMeter(Deadline(None)))
    stream, counts = RandomStream.from_rng(np.random.default_rng(0)), np.zeros(len(model.log_unary))
    for _ in range(3000):
        annealer.run_sweeps(np.ones(2), stream)
        counts[model.state_offsets[:-1] + annealer.states] += 1
    assert counts / 3000 == pytest.approx(enumerate_model(model).flat, abs=0.04)
