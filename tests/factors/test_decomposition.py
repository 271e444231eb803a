import itertools

import numpy as np
import pytest
from structured_cases import BINARY_TYPES, FACTOR_TYPES, make_factor

from semx.factors import (
    CardinalityFactor,
    FactorModel,
    IntractableError,
    NoisyOrFactor,
    ParityFactor,
    SparseFactor,
    read_uai,
    write_uai,
)


def contract_auxiliaries(model, variable_count, transform=np.exp):
    """Sum the product of the transformed tables over the auxiliary variables."""
    operands = [(transform(table), list(scope)) for scope, table in model.log_factors()]
    return np.einsum(*itertools.chain(*operands), range(variable_count), optimize="greedy")


@pytest.mark.parametrize("factor_type", FACTOR_TYPES)
@pytest.mark.parametrize("arity", [1, 2, 7, 10])
@pytest.mark.parametrize("sum_only", [False, True])
def test_decompose_each_type_preserves_table(factor_type, arity, sum_only):
    rng = np.random.default_rng(arity)
    shape = (2,) * arity if factor_type in BINARY_TYPES else (3, 2, 1, *[2] * 7)[:arity]
    factor, log_table = make_factor(factor_type, shape, rng)
    model = FactorModel.from_factors(shape, [(range(arity), factor)])
    np.testing.assert_allclose(model.log_table(0), log_table, atol=1e-12)
    decomposed = model.decompose(sum_only=sum_only, max_table_size=1)
    assert decomposed.structured is None
    np.testing.assert_allclose(
        contract_auxiliaries(decomposed, arity), np.exp(log_table), atol=1e-12
    )
    if not sum_only:
        extension_counts = contract_auxiliaries(decomposed, arity, lambda t: np.isfinite(t) * 1.0)
        np.testing.assert_array_equal(extension_counts, np.isfinite(log_table))


def test_decompose_mixed_model_keeps_indices_and_names():
    table = np.arange(4.0).reshape(2, 2)
    factors = [(range(9), ParityFactor()), ((3, 1), table), (range(1, 10), ParityFactor())]
    names = ["auxiliary_0", *"bcdefghij"]
    model = FactorModel.from_factors(
        [2] * 10, factors, log=True, variable_names=names, state_names=[("no", "yes")] * 10
    ).condition({"b": "yes"})
    decomposed = model.decompose()
    assert decomposed.n_variables == len(set(decomposed.names.variables)) == 26
    assert list(decomposed.names.variables[:10]) == names
    np.testing.assert_array_equal(decomposed.scope(1), [3, 1])
    np.testing.assert_array_equal(decomposed.log_table(1), table)
    np.testing.assert_array_equal(decomposed.unary(1), [-np.inf, 0])
    assert len(model.to_pgmpy().nodes) == 26


def test_decompose_dense_model_returns_same_object():
    model = FactorModel.from_factors([2], [((0,), [1, 2])])
    assert model.decompose() is model


@pytest.mark.parametrize(
    "factor",
    [
        CardinalityFactor(max_count=3),
        CardinalityFactor(min_count=498),
        SparseFactor(np.eye(500, dtype=int)),
    ],
)
def test_decompose_large_factor_has_small_tables(factor):
    model = FactorModel.from_factors([2] * 500, [(range(500), factor)])
    assert model.decompose().log_tables.size <= 500 * 1000


def test_decompose_noisy_or_repeated_probabilities_has_state_per_multiset():
    factor = NoisyOrFactor([0.1, 0.37, 0, 1] * 10, leak=0.01)
    model = FactorModel.from_factors([2] * 41, [(range(41), factor)])
    assert model.decompose().cardinalities.max() == 11 * 11 + 1
    states = np.random.default_rng(0).integers(2, size=(20, 41))
    states[:15, 3::4] = 0
    group = model.structured.groups[0]
    np.testing.assert_allclose(
        group.trellis.compute_log_values(states), group.compute_log_values(states)
    )


def test_write_uai_large_noisy_or_warns_and_preserves_sums(tmp_path):
    model = FactorModel.from_factors(
        [2] * 41, [(range(41), NoisyOrFactor(np.linspace(0.1, 0.9, 40)))]
    )
    with pytest.raises(IntractableError, match="sum_only"):
        model.decompose()
    with pytest.warns(RuntimeWarning, match="not maxima"):
        write_uai(model, tmp_path / "model.uai")
    total = contract_auxiliaries_of_chain(read_uai(tmp_path / "model.uai"))
    assert total == pytest.approx(2.0**40)


def contract_auxiliaries_of_chain(model):
    message = np.exp(model.log_table(0)).sum(axis=0)
    for factor in range(1, model.n_factors):
        message = message @ np.exp(model.log_table(factor)).sum(axis=1)
    return message
