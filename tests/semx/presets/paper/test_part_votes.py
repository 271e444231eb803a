from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import random_array

from semx.presets.paper import part_votes
from semx.presets.paper.codebook import OFFSET_UNIT
from semx.presets.paper.part_votes import PartVotes

VIEW_ODDS = 3
MIN_VOTE_ODDS = 0.2


@pytest.mark.parametrize("feature_count", [0, 25])
def test_from_assignments_matches_dense_reference_implementation(feature_count, monkeypatch):
    monkeypatch.setattr(part_votes, "_FEATURES_PER_BATCH", 10)
    rng, part_offsets = np.random.default_rng(0), np.array([0, 4, 6])
    assignments = random_array((feature_count, 30), density=0.2, format="csr", dtype="f4", rng=rng)
    probabilities = random_array((30, 6), density=0.2, format="csr", dtype="f4", rng=rng) / 5
    offsets = rng.integers(-50, 50, (probabilities.nnz, 2), np.int8)
    priors, positions = rng.uniform(0.1, 0.2, 6), rng.random((feature_count, 2), np.float32)
    codebook = SimpleNamespace(probabilities=probabilities, offsets=offsets, priors=priors)
    votes = PartVotes.from_assignments(assignments, positions, codebook, part_offsets)

    dense_offsets = np.zeros((30, 6, 2))
    dense_offsets[probabilities.nonzero()] = offsets * OFFSET_UNIT
    joint = assignments.toarray()[:, :, None] * probabilities.toarray()
    for view, columns in enumerate(np.split(np.arange(6), part_offsets[1:-1])):
        odds = VIEW_ODDS * joint.sum(axis=1)[:, columns] / priors[columns].sum()
        assert votes.view_log_ratios[view] == pytest.approx(np.log1p(odds.sum(axis=1)).sum())
        rows = np.arange(*votes.view_starts[view : view + 2])
        assert len(rows) == (odds[:, :-1] > MIN_VOTE_ODDS).sum() >= feature_count / 5
        for part, column in enumerate(columns[:-1]):
            is_voter, part_rows = odds[:, part] > MIN_VOTE_ODDS, rows[votes.parts[rows] == part]
            word_weights = joint[is_voter, :, column]
            mean_offsets = word_weights @ dense_offsets[:, column] / word_weights.sum(1)[:, None]
            expected_positions = positions[is_voter] - mean_offsets
            assert votes.positions[part_rows] == pytest.approx(expected_positions, abs=1e-5)
            expected_weights = np.log1p(odds[is_voter, part])
            assert votes.weights[part_rows] == pytest.approx(expected_weights, abs=1e-5)
