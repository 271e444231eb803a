import numpy as np
import pytest

from semx.boxes import compute_iou
from semx.refinement.channels import CHANNEL_COUNT, GRID_SIZE
from semx.refinement.network import OUTPUT_COUNT, RefinementNetwork, load_pretrained_network
from semx.refinement.optimization import compute_output_gradient
from semx.refinement.prediction import refine_boxes
from semx.refinement.tasks import Batch


@pytest.mark.parametrize("layer_index", range(7))
def test_compute_gradients_matches_finite_differences(layer_index):
    rng = np.random.default_rng(layer_index)
    weights = [matrix.astype(float) for matrix in RefinementNetwork.from_seed(0).weights]
    channels = rng.normal(size=(2, GRID_SIZE, GRID_SIZE, CHANNEL_COUNT))
    output_gradient, activations = rng.normal(size=(2, OUTPUT_COUNT)), []
    network = RefinementNetwork(tuple(weights))
    outputs = network.compute_outputs(channels, activations)
    gradient = network.compute_gradients(activations, output_gradient)[layer_index]

    step = 1e-8 * rng.normal(size=gradient.shape)
    weights[layer_index] = weights[layer_index] + step
    differences = RefinementNetwork(tuple(weights)).compute_outputs(channels) - outputs
    expected = np.vdot(differences, output_gradient)
    assert np.vdot(gradient, step) == pytest.approx(expected, rel=1e-3, abs=1e-13)


def test_compute_output_gradient_unreachable_target_does_not_push_output_further():
    batch = Batch(None, np.array([[-0.5, -0.5, 2.0, 0.5]]), np.array([0.4]), np.ones(1))
    assert compute_output_gradient(np.array([[0, 0, 1.0, 0, 0, 0]]), batch)[0, 2] < 0
    assert compute_output_gradient(np.array([[0, 0, 9.0, 0, 0, 0]]), batch)[0, 2] > 0


def test_pretrained_network_tightens_loose_boxes_and_ranks_background_last(make_task):
    true_box = (60, 40, 150, 120)
    task = make_task(true_box)
    boxes = np.array([[48, 30, 165, 128], [70, 50, 160, 135], [50, 48, 135, 110], [0, 0, 45, 40.0]])
    assert compute_iou(true_box, boxes).max() < 0.7
    for _ in range(2):
        boxes, qualities = refine_boxes(
            load_pretrained_network(), task.sampler, task.evidence, boxes
        )
    assert compute_iou(true_box, boxes[:3]).min() > 0.8
    assert qualities[3] < qualities[:3].min() - 2


def test_refine_boxes_degenerate_boxes_stay_inside_image_with_positive_area(make_task):
    task = make_task((60, 40, 150, 120))
    boxes = np.array(
        [[-50, -50, -10, -10], [5, 5, 5, 5], [-1e4, 80, 1e4, 81], [300, 0, 400, 900.0]]
    )
    boxes, qualities = refine_boxes(load_pretrained_network(), task.sampler, task.evidence, boxes)
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert ((boxes >= 0) & (boxes <= (224, 168, 224, 168))).all()
    assert np.isfinite(qualities).all()


def test_refine_boxes_nan_outputs_keep_boxes(make_task):
    task, boxes = make_task((60, 40, 150, 120)), np.array([[48.0, 30, 165, 128]])
    evidence = task.evidence * np.nan
    refined_boxes = refine_boxes(load_pretrained_network(), task.sampler, evidence, boxes)[0]
    assert (refined_boxes == boxes).all()
