import numpy as np

from semx.boxes import compute_iou
from semx.parallel.workers import Workers
from semx.refinement import fine_tuning
from semx.refinement.network import load_pretrained_network
from semx.refinement.prediction import refine_boxes

BOX, PADDED_BOX = (70, 50, 150, 110), (55, 38, 165, 122)


def test_fine_tune_network_learns_padded_annotations(make_task):
    tasks = {seed: [make_task(BOX, seed, PADDED_BOX)] for seed in range(4)}
    network, _ = fine_tuning.fine_tune_network(tasks, [{0}], Workers(1), seed=0)
    task, box = make_task(BOX, seed=9), np.array([[62.0, 44, 158, 116]])
    pretrained_iou, tuned_iou = (
        compute_iou(refine_boxes(candidate, task.sampler, task.evidence, box)[0], PADDED_BOX).item()
        for candidate in (load_pretrained_network(), network)
    )
    assert tuned_iou > pretrained_iou + 0.1


def test_fine_tune_network_held_out_loss_rises_keeps_pretrained_network(make_task):
    tasks = {"tight": [make_task(BOX)], "padded": [make_task(BOX, 1, PADDED_BOX)]}
    network, fold_networks = fine_tuning.fine_tune_network(tasks, [{"tight"}], Workers(1), seed=0)
    assert [network, *fold_networks] == [load_pretrained_network()] * 2
