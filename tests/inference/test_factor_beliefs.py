"""All factor beliefs in one array equal the beliefs that are computed one factor at a time."""

import dataclasses
import pickle

import numpy as np
import pytest
from enumeration import enumerate_model, make_random_model, make_spin_glass

from semx.factors import FactorModel, InvalidOptionError
from semx.inference import infer

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")

MODELS = [
    make_spin_glass(0, 3, 3),
    FactorModel.from_factors([], []),
    FactorModel.from_factors([2, 3], []),
    make_random_model(0, 3, 12),
    make_random_model(1, 4, 14, (2, 3), zero_fraction=0.1),
    make_random_model(2, 14, 20, (1, 4), zero_fraction=0.2),
]


def concatenate_beliefs(beliefs):
    return np.concatenate([[], *beliefs], axis=None)


@pytest.mark.parametrize(
    "method", ["auto", "exact", "join-graph", "bp", "trbp", "ctrw", "mean-field", "gibbs"]
)
@pytest.mark.parametrize("model", MODELS)
def test_compute_factor_beliefs_matches_factor_belief(method, model):
    result = pickle.loads(pickle.dumps(infer(model, method, max_iter=20)))
    expected = concatenate_beliefs(map(result.factor_belief, range(model.n_factors)))
    assert result.compute_factor_beliefs() == pytest.approx(expected, abs=1e-12)


def test_compute_factor_beliefs_plain_function_matches_enumeration():
    model = MODELS[4]
    result = infer(model, "exact")
    result = dataclasses.replace(result, factor_source=result.factor_belief)
    joints = [enumerate_model(model).compute_joint(model.scope(i)) for i in range(model.n_factors)]
    assert result.compute_factor_beliefs() == pytest.approx(concatenate_beliefs(joints))


def test_compute_factor_beliefs_without_source_raises():
    result = dataclasses.replace(infer(MODELS[0], "exact"), factor_source=None)
    with pytest.raises(InvalidOptionError, match="does not compute factor beliefs"):
        result.compute_factor_beliefs()
