import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from semx.detection.competition import SceneNetwork, _compute_shared_fractions
from semx.detection.proposals import Proposal
from semx.inference import configure

IMAGE_SIZE = np.array([200.0, 100.0])


def build_network(*rows):
    proposals = [
        Proposal(SimpleNamespace(view=SimpleNamespace(label=label)), box, log_odds, None)
        for label, box, log_odds in rows
    ]
    maps = {label: np.ones((10, 20), np.float32) for label, _, _ in rows}
    return SceneNetwork.from_proposals(proposals, maps, IMAGE_SIZE)


def get_scores(network, method="exact"):
    proposals = network.solve(configure(method), (1, 0))
    return {(proposal.label, proposal.box): expit(proposal.log_odds) for proposal in proposals}


@pytest.mark.parametrize("method", ["trbp", "bp", "ctrw", "exact", "gibbs", "auto"])
def test_solve_individuals_outweigh_higher_scoring_group_box(method):
    individuals = [("sheep", (x, 0, x + 55, 50), 2.0) for x in (0, 45, 90, 135)]
    scores = get_scores(build_network(("sheep", (0, 0, 190, 50), 3.0), *individuals), method)
    assert scores.pop(("sheep", (0, 0, 190, 50))) < 0.2
    assert min(scores.values()) > 0.7


def test_solve_rider_and_horse_do_not_compete_but_two_labels_of_one_box_do():
    horse, rider = (0, 30, 100, 100), (30, 0, 60, 70)
    scores = get_scores(build_network(("horse", horse, 2), ("cow", horse, 1), ("person", rider, 1)))
    weights = np.exp([2, 1, 0])
    assert scores["horse", horse] == pytest.approx(weights[0] / weights.sum())
    assert scores["cow", horse] == pytest.approx(weights[1] / weights.sum())
    assert scores["person", rider] == pytest.approx(expit(1))


@pytest.mark.parametrize("seed", range(5))
def test_solve_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 40, (8, 2))
    boxes = map(tuple, np.hstack([corners, corners + rng.uniform(20, 60, (8, 2))]).tolist())
    network = build_network(*((str(rng.integers(2)), box, rng.normal(1, 2)) for box in boxes))
    totals, partition = {}, 0
    for states in itertools.product(*([None, *range(len(items))] for items in network.locations)):
        selected = {key: state for key, state in enumerate(states) if state is not None}
        weight = np.exp(
            sum(network.locations[key][state].log_odds for key, state in selected.items())
            - sum(
                table[selected[first], selected[second]]
                for (first, second), table in network.penalties.items()
                if first in selected and second in selected
            )
        )
        partition += weight
        for key, state in selected.items():
            label = network.locations[key][state].label
            best_box = next(item.box for item in network.locations[key] if item.label == label)
            totals[label, best_box] = totals.get((label, best_box), 0) + weight
    assert network.penalties
    assert get_scores(network) == pytest.approx({key: totals[key] / partition for key in totals})


def test_compute_shared_fractions_matches_pixel_sums():
    rng = np.random.default_rng(0)
    probabilities = rng.random((10, 20), np.float32)
    pixels = probabilities.repeat(10, axis=0).repeat(10, axis=1)
    pair = np.array([[[13, 7, 121, 64], [88, 31, 200, 100]]], float)
    expected = pixels[31:64, 88:121].sum() / min(pixels[7:64, 13:121].sum(), pixels[31:, 88:].sum())
    assert _compute_shared_fractions(probabilities, pair, IMAGE_SIZE) == pytest.approx([expected])


def test_solve_no_proposals_returns_empty_list():
    assert get_scores(build_network()) == {}
    assert not build_network().to_pgmpy().nodes
