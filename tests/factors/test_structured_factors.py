import dataclasses
import pickle

import numpy as np
import pytest
from structured_cases import FACTOR_TYPES, SortedFactor, make_model_pair

from semx.factors import (
    CardinalityFactor,
    FactorModel,
    IntractableError,
    InvalidModelError,
    NoisyOrFactor,
    OrFactor,
    ParityFactor,
    SemxError,
    SparseFactor,
    StructuredFactor,
)


@pytest.mark.parametrize("factor_type", FACTOR_TYPES)
def test_log_value_each_type_equals_dense(factor_type):
    model, dense = make_model_pair([factor_type] * 2, 3, seed=0)
    copy = pickle.loads(pickle.dumps(model.condition({9: 1})))
    assert copy.structured is not None
    expanded = dataclasses.replace(model, log_unary=model.log_unary)
    for states in np.random.default_rng(0).integers(model.cardinalities, size=(30, 11)):
        expected = dense.log_value(states)
        assert model.log_value(states) == pytest.approx(expected)
        assert expanded.log_value(states) == pytest.approx(expected)
        assert copy.log_value(states) == pytest.approx(expected if states[9] == 1 else -np.inf)


def test_table_arrays_large_factor_raise_intractable():
    model = FactorModel.from_factors([2] * 100, [(range(100), ParityFactor())])
    assert model.log_value([1, 1] + [0] * 98) == 0
    assert model.get_factor(0) == ParityFactor()
    for read_table in (lambda: model.log_tables, lambda: model.log_table(0)):
        with pytest.raises(IntractableError, match=r"factor 0 \(ParityFactor.*decompose"):
            read_table()


def test_from_factors_scope_array_adds_factor_per_row():
    scopes, table = np.array([[0, 1], [2, 1]]), np.arange(4.0).reshape(2, 2)
    factors = [((2,), [0, 1]), (scopes, OrFactor()), (scopes, table), ((0, 2), OrFactor())]
    model = FactorModel.from_factors([2] * 3, factors, log=True)
    assert [model.scope(f).tolist() for f in range(6)] == [[2], *scopes.tolist() * 2, [0, 2]]
    assert len(model.structured.definitions) == 1
    assert model.log_value([1, 1, 1]) == 7
    with pytest.raises(InvalidModelError, match=r"factor 1 .* shape \(3, 2\)"):
        FactorModel.from_factors([2, 2, 3], [(scopes, table)])


def test_from_factors_shared_definition_splits_by_shape():
    factor = SortedFactor(1.0)
    model = FactorModel.from_factors([2, 3, 2], [((0, 1), factor), ((0, 2), factor)])
    assert model.log_value([1, 2, 1]) == -3
    assert model.log_table(0).shape == (2, 3)


def test_replace_unary_shares_factors():
    model, _ = make_model_pair(["parity"], 3, seed=0)
    updated = model.replace_unary(np.full(len(model.log_unary), 2.0))
    assert updated.structured is model.structured
    np.testing.assert_allclose(updated.log_unary, np.log(2))
    with pytest.raises(InvalidModelError, match="row for each of 3"):
        FactorModel.from_factors([2] * 3, []).replace_unary(np.ones((2, 3)))


@pytest.mark.parametrize("factors", [ParityFactor(), [ParityFactor()], [(0, 1, ParityFactor())]])
def test_from_factors_without_pairs_raises(factors):
    with pytest.raises(InvalidModelError, match=r"list of .* pairs"):
        FactorModel.from_factors([2, 2], factors)


def test_cardinality_factor_small_integer_type_does_not_overflow():
    factors = [(range(300), CardinalityFactor(max_count=np.uint8(255)))]
    model = FactorModel.from_factors([2] * 300, factors)
    assert model.structured.groups[0].trellis.widths.max() == 256


class InvalidFactor(StructuredFactor):
    def get_transition(self, state, axis, value, arity):
        return state, np.nan


@pytest.mark.parametrize(
    ("make_factor", "scope", "message"),
    [
        (ParityFactor, (0, 2), "factor 0 .* 2 states, got 3 at index 1"),
        (ParityFactor, ("a", "b"), "got 'a'; model.add_factors"),
        (OrFactor, (), "output"),
        (lambda: ParityFactor, (0, 1), "instance"),
        (lambda: ParityFactor("odd"), (0, 1), "odd must be"),
        (lambda: CardinalityFactor(potentials=[1, 2]), (0, 1), "3 potentials, got 2"),
        (lambda: CardinalityFactor(potentials=[0, -1, 0]), (0, 1), "non-negative"),
        (lambda: CardinalityFactor(potentials=[1], log_potentials=[0]), (), "not both"),
        (lambda: CardinalityFactor(min_count=2, max_count=1), (0, 1), "max_count"),
        (lambda: NoisyOrFactor([-0.5]), (0, 1), "not a logarithm"),
        (lambda: NoisyOrFactor([0.5, 0.5]), (0, 1), "1 probabilities, got 2"),
        (lambda: SparseFactor([[0, 1], [0, 1]]), (0, 1), "twice"),
        (lambda: SparseFactor([[0, 2]]), (0, 1), "out of range"),
        (lambda: SparseFactor([[0]]), (0, 1), "2 columns"),
        (InvalidFactor, (0, 1), "got .*nan"),
        (StructuredFactor, (0, 1), "must implement get_transition"),
    ],
)
def test_from_factors_invalid_definition_names_cause(make_factor, scope, message):
    with pytest.raises(SemxError, match=message):
        FactorModel.from_factors([2, 2, 3], [(scope, make_factor())]).log_value([0, 0, 0])
