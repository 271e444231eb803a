import numpy as np
import pytest
from structured_cases import FACTOR_TYPES, make_model_pair

from semx.factors import CardinalityFactor, FactorModel, NoisyOrFactor, ParityFactor
from semx.inference import ConvergenceWarning, Options, infer
from semx.inference.sampling.gibbs import Gibbs
from semx.inference.structured.chains import StructuredChains


@pytest.mark.parametrize("factor_type", FACTOR_TYPES)
def test_structured_chains_same_seed_equal_dense_chains(factor_type):
    model, dense = make_model_pair([factor_type, "noisy-or"], 4, seed=4)
    gibbs, options = Gibbs(burn_in=50), Options(max_iter=50)
    beliefs, expected = (
        gibbs.run_chains(model, options, True, StructuredChains),
        gibbs.infer(dense, options),
    )
    assert beliefs.log_z == pytest.approx(expected.log_z)
    np.testing.assert_allclose(beliefs.marginals.flat, expected.marginals.flat, atol=1e-9)
    np.testing.assert_allclose(beliefs.factor_belief(1), expected.factor_belief(1))


def test_gibbs_large_soft_factors_mix():
    rng = np.random.default_rng(0)
    factors = [
        (range(41), NoisyOrFactor(rng.uniform(0, 0.1, 40), leak=0.01)),
        (range(40, 80), CardinalityFactor(log_potentials=-0.02 * np.arange(41) ** 2)),
    ]
    model = FactorModel.from_factors([2] * 80, factors, log=True, unary=rng.normal(size=160))
    beliefs, exact = infer(model, "gibbs"), infer(model, "exact")
    assert beliefs.converged
    assert beliefs.log_z == pytest.approx(exact.log_z, abs=0.2)
    np.testing.assert_allclose(beliefs.marginals.flat, exact.marginals.flat, atol=0.02)


@pytest.mark.parametrize("method", ["gibbs", "mean-field"])
def test_single_site_methods_large_parity_report_freezing(method):
    model = FactorModel.from_factors([2] * 40, [(range(40), ParityFactor())])
    with pytest.warns(ConvergenceWarning):
        beliefs = infer(model, method)
    assert beliefs.get_log_z_interval()[0] <= 39 * np.log(2)
