import itertools

import numpy as np
import pandas as pd
import pytest
from bayesian_networks import (
    build_cpd,
    compute_flat_marginals,
    draw_incomplete_states,
    make_random_cpd_table,
    mask_joint,
)
from pgmpy.inference import DBNInference
from pgmpy.models import DynamicBayesianNetwork
from scipy.special import softmax

from semx.factors import (
    ImpossibleEvidenceError,
    IntractableError,
    InvalidEvidenceError,
    InvalidModelError,
)
from semx.inference.dynamic.engine import DynamicInference

VARIABLES = "abc"


def build_dynamic_network(cpds):
    """Each item of `cpds` is a scope of (variable, slice) nodes, child first, and its table."""
    network = DynamicBayesianNetwork()
    network.add_nodes_from({scope[0][0] for scope, _ in cpds})
    network.add_edges_from([(parent, scope[0]) for scope, _ in cpds for parent in scope[1:]])
    for scope, table in cpds:
        table = np.array(table)
        network.cpds.append(build_cpd(scope, table, [list(range(size)) for size in table.shape]))
    return network


def build_hmm(transition, emission):
    return build_dynamic_network(
        [
            ([("z", 0)], [0.5, 0.5]),
            ([("z", 1), ("z", 0)], transition),
            ([("x", 0), ("z", 0)], emission),
        ]
    )


def make_random_cpds(rng, zero_fraction):
    sizes, cpds = dict(zip(VARIABLES, rng.integers(1, 4, 3).tolist(), strict=True)), []
    for index, name in enumerate(VARIABLES):
        intra_parents = [parent for parent in VARIABLES[:index] if rng.random() < 0.5]
        inter_parents = [(parent, 0) for parent in VARIABLES if rng.random() < 0.4]
        for time_slice in (0, 1):
            scope = [(node, time_slice) for node in [name, *intra_parents]]
            scope += inter_parents * time_slice
            shape = [sizes[node] for node, _ in scope]
            cpds.append((scope, make_random_cpd_table(rng, shape, zero_fraction)))
    return cpds


def compute_unrolled_joint(cpds, step_count):
    operands = []
    for step, (scope, table) in itertools.product(range(step_count), cpds):
        if scope[0][1] == min(step, 1):
            first_step = max(step - 1, 0)
            axes = [3 * (first_step + lag) + VARIABLES.index(name) for name, lag in scope]
            operands += [table, axes]
    return np.einsum(*operands, range(3 * step_count))


def get_step_marginals(joint, states, step):
    posterior = mask_joint(joint, states.ravel())
    marginal = np.einsum(posterior, range(joint.ndim), range(3 * step, 3 * step + 3))
    return compute_flat_marginals(marginal / marginal.sum())


@pytest.mark.parametrize("seed", range(20))
def test_engine_random_network_matches_enumeration(seed):
    rng, step_count = np.random.default_rng(seed), 1 + seed % 4
    cpds = make_random_cpds(rng, 0.3 * (seed % 2))
    joint, engine = (
        compute_unrolled_joint(cpds, step_count),
        DynamicInference(build_dynamic_network(cpds)),
    )
    missing_fractions = np.tile(rng.choice([0, 0.6, 1], 3), step_count)
    states = draw_incomplete_states(joint, rng, 1, missing_fractions).reshape(step_count, 3)
    data = pd.DataFrame(np.where(states < 0, np.nan, states), columns=list(VARIABLES))
    filtered, smoothed = (
        engine.filter_states(data, [*VARIABLES]),
        engine.smooth_states(data, [*VARIABLES]),
    )
    for step in range(step_count):
        past_states = np.where(np.arange(step_count)[:, None] <= step, states, -1)
        np.testing.assert_allclose(
            filtered.iloc[step], get_step_marginals(joint, past_states, step), atol=1e-10
        )
        np.testing.assert_allclose(
            smoothed.iloc[step], get_step_marginals(joint, states, step), atol=1e-10
        )
    posterior = mask_joint(joint, states.ravel())
    assert engine.compute_log_likelihood(data) == pytest.approx(np.log(posterior.sum()), abs=1e-10)
    decoded = engine.decode_states(data).to_numpy(int)
    assert posterior[*decoded.ravel()] == pytest.approx(posterior.max())


def test_engine_long_sequence_with_constant_state_does_not_underflow():
    # The state never changes, so its posterior has a closed form. Halfway, the odds are 4**50001.
    engine = DynamicInference(build_hmm(np.eye(2), [[0.8, 0.2], [0.2, 0.8]]))
    data = pd.DataFrame({"x": [0] * 50_001 + [1] * 49_999})
    log_joint = np.log([[0.8, 0.2], [0.2, 0.8]]) @ [50_001, 49_999] + np.log(0.5)
    assert engine.compute_log_likelihood(data) == pytest.approx(np.logaddexp(*log_joint))
    np.testing.assert_allclose(
        engine.smooth_states(data), [softmax(log_joint)] * 100_000, atol=1e-6
    )
    np.testing.assert_allclose(engine.filter_states(data).iloc[-1], softmax(log_joint), atol=1e-6)
    assert (engine.decode_states(data)["z"] == 0).all()


@pytest.mark.parametrize("method", ["query", "backward_inference", "forward_inference"])
def test_query_hmm_matches_pgmpy(method):
    network = build_hmm([[0.7, 0.4], [0.3, 0.6]], [[0.9, 0.2], [0.1, 0.8]])
    engine = DynamicInference(network.copy())
    network.initialize_initial_state()
    arguments = [("z", 1)], {("x", 0): 1, ("x", 1): 0, ("x", 2): 1}
    actual, expected = (
        getattr(item, method)(*arguments) for item in (engine, DBNInference(network))
    )
    np.testing.assert_allclose(actual["z", 1].values, expected["z", 1].values)


def test_engine_states_in_different_orders_are_aligned_by_name():
    network = build_hmm(np.eye(2), np.eye(2))
    network.cpds = [
        build_cpd([("z", 0)], np.array([0.9, 0.1]), [["dry", "wet"]]),
        build_cpd(
            [("z", 1), ("z", 0)], np.array([[0.2, 1], [0.8, 0]]), [["wet", "dry"], ["dry", "wet"]]
        ),
        network.cpds[2],
    ]
    forecast = DynamicInference(network).filter_states(pd.DataFrame(index=["mon", "tue"]), ["z"])
    assert forecast.loc["tue"].to_dict() == pytest.approx({"z_dry": 0.72, "z_wet": 0.28})


def test_engine_impossible_step_is_named():
    engine = DynamicInference(build_hmm(np.eye(2), np.eye(2)))
    data = pd.DataFrame({"x": [0, None, 1, 1]}, index=list("pqrs"))
    assert engine.compute_log_likelihood(data) == -np.inf
    for method in (engine.filter_states, engine.smooth_states, engine.decode_states):
        with pytest.raises(ImpossibleEvidenceError, match="step r has"):
            method(data)


def test_engine_empty_sequence_returns_no_rows():
    engine, data = DynamicInference(build_hmm(np.eye(2), np.eye(2))), pd.DataFrame({"x": []})
    assert engine.smooth_states(data).shape == engine.decode_states(data).shape == (0, 2)
    assert engine.compute_log_likelihood(data) == 0


def test_engine_second_cpd_of_node_raises_unless_equal():
    network = build_hmm(np.eye(2), np.eye(2))
    engine = DynamicInference(network)
    network.add_cpds(network.cpds[0].copy())
    assert engine.query([("z", 1)], args="exact")["z", 1].values == pytest.approx([0.5, 0.5])
    network.add_cpds(build_cpd([("z", 0)], np.array([0.1, 0.9]), [[0, 1]]))
    with pytest.raises(InvalidModelError, match="several different CPDs"):
        engine.query([("z", 1)])


def test_engine_invalid_input_raises():
    network = build_hmm(np.eye(2), np.eye(2))
    engine = DynamicInference(network)
    with pytest.raises(InvalidEvidenceError, match=r"\(variable, step\) pairs"):
        engine.query([("z", -1)])
    with pytest.raises(InvalidEvidenceError, match="variables must be a list"):
        engine.query(None)
    with pytest.raises(InvalidEvidenceError, match="both queried and observed"):
        engine.query([("z", 1)], {("z", 1): 0})
    with pytest.raises(IntractableError, match="memory_limit"):
        engine.query([("z", 10**12)])
    with pytest.raises(IntractableError, match="memory_limit"):
        DynamicInference(network, memory_limit=100).query([("z", 0)])
    del network.cpds[1]
    with pytest.raises(InvalidModelError, match=r"\('z', 1\) has no CPD"):
        engine.query([("z", 1)])
