import numpy as np
import pytest
from enumeration import enumerate_model
from scipy import sparse

from semx.factors import InvalidModelError, ising_grid
from semx.inference import LinearModel

BASE = ising_grid(1, 2)
COLUMN_COUNT = BASE.log_unary.size + BASE.log_tables.size


def test_from_models_weights_give_weighted_sum():
    base, *features = (ising_grid(2, 2, seed=seed) for seed in range(3))
    actual = enumerate_model(LinearModel.from_models(base, iter(features)).at([2, -1])).log_joint
    terms = [enumerate_model(model).log_joint for model in (base, *features)]
    assert actual == pytest.approx(terms[0] + 2 * terms[1] - terms[2])


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (ising_grid(1, 3), "feature 0.*cardinalities"),
        (BASE.condition({0: 1}), "hard zero"),
        (np.zeros(3), "feature 0 must be a FactorModel"),
    ],
)
def test_from_models_invalid_feature_raises(feature, message):
    with pytest.raises(InvalidModelError, match=message):
        LinearModel.from_models(BASE, [feature])


def test_constructor_wrong_column_count_raises():
    with pytest.raises(InvalidModelError, match=f"{COLUMN_COUNT} columns"):
        LinearModel(BASE, np.ones((2, 3)))


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, np.asarray, sparse.csr_array, sparse.lil_array]
)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_constructor_non_finite_feature_raises(convert, value):
    features = np.ones((2, COLUMN_COUNT))
    features[1, 5] = value
    with pytest.raises(InvalidModelError, match=f"features must be finite, got {value}"):
        LinearModel(BASE, convert(features))


@pytest.mark.parametrize("weights", [[0, np.nan], [np.inf, 0], [0, -np.inf], [1e308, 1e308], [1]])
def test_linear_model_at_invalid_weights_raises(weights):
    with pytest.raises(InvalidModelError, match="weights"):
        LinearModel(BASE, np.ones((2, COLUMN_COUNT))).at(weights)
