"""Chains against the enumeration of their paths, and gradients against finite differences."""

import itertools

import numpy as np
import pytest
from differentiation import assert_gradients_match
from scipy.special import logsumexp, softmax

from semx.factors import ImpossibleEvidenceError, InvalidEvidenceError, InvalidModelError
from semx.inference.differentiable import chain_passes
from semx.inference.differentiable.chains import ChainBatch

MASK = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0]], bool)
TRANSITION_AXES = [(), (5,), (5, 3), (1, 3)]


def make_arrays(seed, tag_count, axes=(), penalty=0.0):
    """Return potentials in which `penalty` lowers 40% of the entries, but not those of state 0."""
    rng = np.random.default_rng(seed)
    shapes = (*MASK.shape, tag_count), (*axes, tag_count, tag_count), (tag_count,), (tag_count,)
    arrays = [rng.normal(size=shape) for shape in shapes]
    for array in arrays:
        penalty_mask = rng.random(array.shape) < 0.4
        if penalty == np.inf:
            penalty_mask[..., 0] = False
        array[penalty_mask] -= penalty
    return arrays


def enumerate_paths(arrays, sample):
    emissions, transitions, start, end = arrays
    tag_count, positions = len(start), np.flatnonzero(MASK[sample])
    if transitions.ndim == 3:
        transitions = transitions[:, None]
    tables = np.broadcast_to(transitions, (len(MASK), 3, tag_count, tag_count))[sample]
    paths = np.array(list(itertools.product(range(tag_count), repeat=len(positions))), int)
    values = emissions[sample, positions, paths].sum(axis=1)
    values += tables[positions[1:] - 1, paths[:, :-1], paths[:, 1:]].sum(axis=1)
    values += start[paths[:, :1]].sum(axis=1) + end[paths[:, -1:]].sum(axis=1)
    return positions, paths, values


@pytest.mark.parametrize("penalty", [0, 400, 1e4, np.inf])
@pytest.mark.parametrize("axes", TRANSITION_AXES)
@pytest.mark.parametrize("tag_count", [1, 3, 6])
def test_chain_values_match_enumeration(tag_count, axes, penalty):
    arrays = make_arrays(tag_count, tag_count, axes, penalty)
    arrays[0][~MASK] = np.nan
    batch = ChainBatch(*arrays, MASK)
    marginals, labels = batch.compute_marginals().value, batch.decode()
    partial_labels = np.where(np.arange(4) == 1, -100, labels)
    assert not marginals[~MASK].any()
    assert (labels[~MASK] == -1).all()
    for sample in range(len(MASK)):
        positions, paths, values = enumerate_paths(arrays, sample)
        log_z = logsumexp(values)
        assert batch.compute_log_z().value[sample] == pytest.approx(log_z, abs=1e-9)
        expected = np.einsum("p,pik->ik", softmax(values), np.eye(tag_count)[paths])
        assert marginals[sample, positions] == pytest.approx(expected, abs=1e-9)
        assert labels[sample, positions].tolist() == paths[values.argmax()].tolist()
        nll = batch.compute_nll(labels).value[sample]
        assert nll == pytest.approx(log_z - values.max(), abs=1e-9)
        is_consistent = ((paths == labels[sample, positions]) | (positions == 1)).all(axis=1)
        nll = batch.compute_nll(partial_labels).value[sample]
        assert nll == pytest.approx(log_z - logsumexp(values[is_consistent]), abs=1e-9)


@pytest.mark.parametrize("penalty", [0, 400, 1000, np.inf])
@pytest.mark.parametrize("axes", TRANSITION_AXES)
@pytest.mark.parametrize("seed", range(3))
def test_chain_gradients_match_finite_differences(seed, axes, penalty):
    arrays = make_arrays(seed, 3 + seed, axes, penalty)
    labels = ChainBatch(*arrays, MASK).decode()
    for compute in (
        ChainBatch.compute_log_z,
        ChainBatch.compute_marginals,
        lambda batch: batch.compute_nll(labels),
        lambda batch: batch.compute_nll(np.where(np.arange(4) == 1, -1, labels)),
    ):
        assert_gradients_match(
            lambda *inputs, compute=compute: compute(ChainBatch(*inputs, MASK)), arrays, 1e-4, 1e-6
        )


def test_chain_gradient_of_tiny_log_marginal_is_accurate():
    emissions, transitions, *_ = make_arrays(0, 3)
    emissions[:, 1, 2] = -100
    batch, labels = ChainBatch(emissions, transitions), np.tile([-1, 2, -1, -1], (5, 1))
    marginals = batch.compute_marginals()
    gradient = np.zeros(emissions.shape)
    gradient[:, 1, 2] = -1 / marginals.value[:, 1, 2]
    expected = batch.compute_nll(labels).compute_gradients(np.ones(5))
    for actual, expected_array in zip(
        marginals.compute_gradients(gradient)[:2], expected, strict=False
    ):
        assert actual == pytest.approx(expected_array, abs=1e-10)


def test_chain_threads_and_lengths_match_serial_mask(monkeypatch):
    arrays, lengths = make_arrays(0, 5), np.array([4, 2, 0, 1, 3])
    expected = ChainBatch(*arrays, np.arange(4) < lengths[:, None])
    expected_output, expected_labels = expected.compute_marginals(), expected.decode()
    expected_gradients = expected_output.compute_gradients(arrays[0])
    monkeypatch.setattr(chain_passes, "BLOCK_ENTRY_COUNT", 1)
    batch = ChainBatch(*arrays, lengths=lengths, thread_count=2)
    assert (batch.decode() == expected_labels).all()
    gradients = batch.compute_marginals().compute_gradients(arrays[0])
    for actual, expected_array in zip(gradients, expected_gradients, strict=True):
        assert actual == pytest.approx(expected_array)


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 1, 2)])
def test_chain_empty_axes_work_in_float32(shape):
    batch = ChainBatch(np.zeros(shape, np.float32), np.zeros((2, 2), np.float32))
    nll = batch.compute_nll(batch.decode())
    assert nll.value == pytest.approx(np.full(shape[0], shape[1] * np.log(2)))
    gradient = nll.compute_gradients(np.ones(shape[0]))[0]
    assert (gradient.shape, gradient.dtype) == (shape, np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"emissions": np.zeros((3, 2))}, "emissions must have shape"),
        ({"emissions": np.full((1, 3, 2), np.nan)}, "emissions must contain .* got nan"),
        ({"transitions": np.zeros((2, 3))}, r"\(1, 2, 2, 2\) for .* got \(2, 3\)"),
        ({"transitions": np.full((2, 2), np.inf)}, "transitions must contain"),
        ({"end_transitions": np.zeros(3)}, r"end_transitions must have shape \(2,\)"),
        ({"mask": np.ones((3, 1))}, r"mask must have shape \(1, 3\)"),
        ({"mask": [[0, 0, -1e4]]}, "mask must contain"),
        ({"lengths": [4]}, "between 0 and 3, got 4"),
        ({"lengths": [1], "mask": [[1, 0, 0]]}, "not both"),
    ],
)
def test_chain_invalid_argument_raises(arguments, message):
    with pytest.raises(InvalidModelError, match=message):
        ChainBatch(**{"emissions": np.zeros((1, 3, 2)), "transitions": np.eye(2), **arguments})


def test_chain_impossible_sample_or_labels_raise():
    emissions, transitions = np.zeros((2, 2, 2)), np.array([[0, -np.inf], [-np.inf, 0]])
    for labels, error, message in (
        ([[0, 0], [0, 1]], ImpossibleEvidenceError, "labeling of sample 1"),
        ([[0, 0], [0, 2]], InvalidEvidenceError, r"labels\[1, 1\] must be below 2, got 2"),
        ([[0, 0], [0]], InvalidEvidenceError, "rectangular"),
        ([0, 0], InvalidEvidenceError, r"shape \(2, 2\)"),
    ):
        with pytest.raises(error, match=message):
            ChainBatch(emissions, transitions).compute_nll(labels)
    emissions[1] = transitions
    for method in (ChainBatch.compute_log_z, ChainBatch.decode):
        with pytest.raises(ImpossibleEvidenceError, match="every assignment of sample 1"):
            method(ChainBatch(emissions, transitions))
