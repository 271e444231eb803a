import dataclasses

import numpy as np
import pytest
from bayesian_networks import (
    compute_flat_marginals,
    compute_joint,
    draw_incomplete_states,
    make_random_network,
    mask_joint,
)
from enumeration import enumerate_model, make_random_model, make_spin_glass
from scipy.special import logsumexp, softmax

from semx.factors import FactorModel, IntractableError, InvalidModelError
from semx.inference import Options, infer
from semx.inference.tabular import batch, chunks, groups, row_kernel, schedule
from semx.inference.tabular.batch import BatchSolver
from semx.inference.tabular.groups import Patterns
from semx.inference.tabular.schedule import Schedule


@pytest.fixture(params=["default", "shared", "blocks", "patterns", "parts", "backend"])
def strategy(request, monkeypatch):
    """Force each way of solving rows, which the cost model selects only on large models."""

    def select_schedule(query, states, run_count, memory_limit):
        patterns = Patterns.from_missingness(states)
        if request.param == "shared":
            patterns = Patterns.from_all_rows(states)
        elif request.param == "blocks":
            patterns = Patterns.from_blocks(states, np.arange(states.shape[1]))
        part_count = 1 if request.param == "patterns" else max(1, len(query.sinks))
        return Schedule.from_patterns(
            query, patterns, query.split_targets(part_count), memory_limit
        )

    if request.param != "default":
        monkeypatch.setattr(batch, "select_schedule", select_schedule)
        monkeypatch.setattr(schedule, "MAX_CHUNK_SLOTS", 200)
        monkeypatch.setattr(batch, "MIN_SECONDS_PER_THREAD", 1e-12)
    if request.param == "backend":
        monkeypatch.setattr(chunks, "SECONDS_PER_NODE", 1.0)


def draw_arbitrary_states(model, rng, row_count):
    states = rng.integers(model.cardinalities, size=(row_count, model.n_variables))
    return np.where(rng.random(states.shape) < rng.random(model.n_variables), -1, states)


def compute_expected(model, log_joint, row_states):
    """Return log Z, the flat marginals, and the derivative of log Z by the log tables."""
    log_joint, counts = mask_joint(log_joint, row_states, -np.inf), np.zeros(len(model.log_tables))
    if log_joint.max() == -np.inf:
        return -np.inf, np.zeros(len(model.log_unary)), counts
    joint = softmax(log_joint)
    for factor, start in enumerate(model.table_starts):
        marginal = np.einsum(joint, range(joint.ndim), model.scope(factor).tolist()).ravel()
        counts[start : start + len(marginal)] += model.strengths[factor] * marginal
    return logsumexp(log_joint), compute_flat_marginals(joint), counts


@pytest.mark.usefixtures("strategy")
@pytest.mark.parametrize("scale", [1.0, 120.0, 1e4])
def test_solver_random_models_match_enumeration(scale):
    for seed in range(4):
        model = make_random_model(seed, scale=scale, zero_fraction=0.3 * (seed % 2))
        rng, log_joint = np.random.default_rng(seed), enumerate_model(model).log_joint
        states, weights = draw_arbitrary_states(model, rng, 11), rng.normal(size=11)
        solver = BatchSolver(model, states, Options(threads=1 + seed % 3))
        log_z, marginals, counts = map(
            np.array, zip(*(compute_expected(model, log_joint, row) for row in states), strict=True)
        )
        actual = solver.compute_marginals(weights=weights, table_counts="sum")
        np.testing.assert_allclose(actual.log_z, log_z, atol=1e-9)
        np.testing.assert_allclose(actual.marginals, weights[:, None] * marginals, atol=1e-9)
        np.testing.assert_allclose(actual.table_counts, weights @ counts, atol=1e-9)
        for row, assignment, log_value in zip(states, *solver.find_assignments(), strict=True):
            masked = mask_joint(log_joint, row, -np.inf)
            assert [log_value, masked[*assignment]] == pytest.approx([masked.max()] * 2)


@pytest.mark.usefixtures("strategy")
def test_solver_pruned_bayesian_networks_match_enumeration():
    for seed in range(6):
        network, rng = make_random_network(seed, 8, zero_fraction=0.2), np.random.default_rng(seed)
        model, joint = FactorModel.from_pgmpy(network), compute_joint(network)
        states = draw_incomplete_states(joint, rng, 13, 0.8)
        is_target = rng.random(8) < (1 if seed % 2 else 0.5)
        solver = BatchSolver(
            model, states, Options(threads=2), is_target=is_target, is_bayesian=True
        )
        actual = solver.compute_marginals(table_counts="rows")
        for index, row in enumerate(states):
            log_z, marginals, counts = compute_expected(
                model, enumerate_model(model).log_joint, row
            )
            assert actual.log_z[index] == pytest.approx(log_z, abs=1e-10)
            expected = marginals[is_target.repeat(model.cardinalities)]
            np.testing.assert_allclose(actual.marginals[index], expected, atol=1e-10)
            if is_target.all():
                np.testing.assert_allclose(actual.table_counts[index], counts, atol=1e-10)


@pytest.mark.usefixtures("strategy")
def test_solver_row_potentials_and_shared_table_match_enumeration():
    rng = np.random.default_rng(0)
    edges, table = [(0, 1), (1, 2), (2, 0), (3, 2)], rng.normal(size=(3, 3))
    model = FactorModel.from_pairwise(
        np.zeros((4, 3)), edges, table, True, strengths=[1, 2, -1, 0.5]
    )
    states = draw_arbitrary_states(model, rng, 6)
    unaries, tables = rng.normal(size=(6, 12)), rng.normal(size=(6, 9))
    actual = BatchSolver(model, states, Options()).compute_marginals(unaries, tables, None, "rows")
    for index, row in enumerate(states):
        row_model = dataclasses.replace(model, log_unary=unaries[index], log_tables=tables[index])
        expected = compute_expected(model, enumerate_model(row_model).log_joint, row)
        for actual_array, expected_row in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_array[index], expected_row, atol=1e-10)


def test_solver_opposing_runs_of_evidence_do_not_underflow():
    # Halfway through the product, one class is e**-2000 times as probable as the other.
    feature_count, table = 2000, np.array([[0.0, -2.0], [-2.0, 0.0]])
    factors = [((0, index + 1), table) for index in range(feature_count)]
    model = FactorModel.from_factors([2] * (feature_count + 1), factors, log=True)
    states = np.concatenate([[-1], np.zeros(1001), np.ones(999)]).astype(int)[None]
    actual = BatchSolver(model, states, Options()).compute_marginals()
    assert actual.log_z[0] == pytest.approx(np.logaddexp(-1998, -2002))
    assert actual.marginals[0, :2] == pytest.approx(softmax([0, -4]))


def test_solver_resumed_kernel_and_annealed_order_match_exact():
    model = make_spin_glass(0, 12, 12)
    states = np.full((300, 144), -1)
    states[:, :9] = np.random.default_rng(0).integers(2, size=(300, 9))
    solver = BatchSolver(model, states, Options())
    assert solver.predicted_seconds > chunks.MIN_ANNEALED_SECONDS
    assert (
        solver._schedule.only_chunk.program.counts[0].sum() * 75 > row_kernel.DEADLINE_CHECK_TERMS
    )
    expected = infer(model, "exact", evidence=dict(enumerate(states[-1, :9])))
    np.testing.assert_allclose(solver.compute_marginals().marginals[-1], expected.marginals.flat)


@pytest.mark.parametrize(("variable_count", "row_count"), [(0, 3), (2, 0)])
def test_solver_empty_input_returns_empty_arrays(variable_count, row_count):
    model = FactorModel.from_factors([2] * variable_count, [])
    solver = BatchSolver(model, np.zeros((row_count, variable_count)), Options())
    assert solver.compute_marginals().marginals.shape == (row_count, 2 * variable_count)
    assignments, log_values = solver.find_assignments()
    assert assignments.shape == (row_count, variable_count)
    assert log_values.tolist() == [0] * row_count


def test_solver_oversized_tree_raises():
    model = make_spin_glass(0, 60, 60)
    solver = BatchSolver(model, np.full((2, 3600), -1), Options(time_limit=0.05))
    with pytest.raises(IntractableError):
        solver.compute_marginals()


def test_solver_invalid_potentials_raise():
    solver = BatchSolver(make_spin_glass(0, 1, 2), [[0, -1]], Options())
    with pytest.raises(InvalidModelError, match=r"log_unary must have shape \(4,\) or \(1, 4\)"):
        solver.compute_marginals(np.zeros((2, 4)))
    with pytest.raises(InvalidModelError, match="log_tables must be finite or -inf, got nan"):
        solver.compute_marginals(log_tables=np.full(4, np.nan))


def test_find_unique_rows_hash_collision_keeps_rows_distinct():
    first, second = np.random.default_rng(0).integers(2**63, size=2)
    matrix = np.array([[second, 0], [0, first], [second, 0]])
    unique_indices, inverse = groups.find_unique_rows(matrix)
    assert len(unique_indices) == 2
    np.testing.assert_array_equal(matrix[unique_indices][inverse], matrix)
