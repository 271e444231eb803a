import numpy as np
import pytest

from semx.boxes import get_box_center, make_box_from_center
from semx.detection.model import ShapeView
from semx.factors.parts import PartLayout
from semx.presets.paper.part_votes import PartVotes
from semx.presets.paper.vote_evidence import SizeEvidence, VoteEvidence

SIZE = 100.0
MEANS = np.array([[-0.3, 0.0], [0.3, 0.1]])
VIEW = ShapeView("a", "a", 1.0, PartLayout.from_structure(MEANS, [np.eye(2) / 100] * 2), 0.0)


def make_view_evidence(image_size, parts, centers, weights):
    """Return the evidence of votes for `parts` that imply the object `centers`, in pixels."""
    positions = (np.array(centers) / SIZE + MEANS[parts]).astype("f4")
    starts = np.array([0, len(parts)])
    votes = PartVotes(starts, np.array(parts), positions, np.array(weights, "f4"), np.zeros(1))
    evidence = VoteEvidence(np.array(image_size), {SIZE: SizeEvidence(votes, len(parts), 1.0)})
    return evidence.compute_view_evidence({0: VIEW})[0]


def test_find_peaks_center_between_map_entries_is_interpolated():
    evidence = make_view_evidence((400, 300), [0, 1], [(203, 117)] * 2, [1, 1])
    (box,), _ = evidence.find_peaks([SIZE])
    assert box == pytest.approx([153, 67, 253, 167], abs=0.6)


def test_find_peaks_object_as_large_as_image_adds_image_center():
    boxes, scores = make_view_evidence((96, 112), [0], [(56, 56)], [2]).find_peaks([SIZE])
    centers = np.array([get_box_center(box) for box in boxes])
    assert centers == pytest.approx(np.array([[56, 56], [48, 56]]), abs=0.01)
    # The image's center is one standard deviation from the vote.
    assert scores == pytest.approx([2, 2 * np.exp(-0.5)], rel=1e-3)


def test_find_candidates_returns_expected_positions_and_modes_in_region():
    centers = [(200, 150), (208, 150), (200, 214), (200, 290), (350, 150)]
    evidence = make_view_evidence((400, 300), [0, 1, 1, 0, 0], centers, [1, 2, 3, 9, 9])
    candidates = evidence.find_candidates(make_box_from_center((200, 150), np.array([SIZE, SIZE])))
    assert candidates.parts.tolist() == [0, 1, 1, 1]
    implied_centers = candidates.positions - SIZE * MEANS[candidates.parts]
    assert implied_centers == pytest.approx(np.array([centers[0], *centers[:3]]))
    # The evidence is multiplied by the number of parts, which the joint score divides by.
    expected = 2 * np.array([1, 2 * np.exp(-0.5), 2, 3])
    assert candidates.log_evidence == pytest.approx(expected, rel=1e-3)
