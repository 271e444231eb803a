"""Training the refinement network. Pretraining and fine-tuning differ only in their settings."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy.special import expit

from semx.boxes import compute_iou, get_edge_scales
from semx.refinement.network import Activations, RefinementNetwork
from semx.refinement.prediction import MAX_OFFSET, OFFSET_SCALE, decode_offsets
from semx.refinement.tasks import MIN_IOU, Batch, Task

_TASKS_PER_STEP = 8
_BOXES_PER_TASK = 4
# A box with this IoU has a quality of 1.
_MAX_IOU = 0.9
# In box sides. An edge's loss is quadratic below the first error, and logarithmic above the second,
# which favors the exact edge of one object over a compromise between two.
_QUADRATIC_ERROR, _LOGARITHMIC_ERROR = 0.015, 0.2
# The weight of the quality losses, relative to the edges' losses.
_QUALITY_WEIGHT = 2.0
_MOMENTUM = 0.9
_WARMUP_STEP_COUNT = 20
_UNIT_BOX = np.array([-0.5, -0.5, 0.5, 0.5])


def sample_batches(
    tasks: Sequence[Task], task_weights: np.ndarray, step_count: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield `step_count` batches of 32 boxes, from tasks drawn in proportion to `task_weights`."""
    probabilities = task_weights / task_weights.sum()
    for rows in rng.choice(len(tasks), (step_count, _TASKS_PER_STEP), p=probabilities):
        batches = [tasks[row].sample_batch(_BOXES_PER_TASK, rng) for row in rows]
        yield Batch(*map(np.concatenate, zip(*batches, strict=True)))


def compute_refined_ious(outputs: np.ndarray, batch: Batch) -> np.ndarray:
    """Return the IoU of each refined box with its target, or 0 if it has none."""
    ious = compute_iou(_UNIT_BOX + decode_offsets(outputs), batch.targets).diagonal()
    return np.where(batch.ious > 0, ious, 0)


def compute_loss(network: RefinementNetwork, batch: Batch) -> float:
    """Return the mean of 1 - IoU with the targets, plus the squared error of the quality."""
    outputs = network.compute_outputs(batch.channels)
    ious = compute_refined_ious(outputs, batch)
    losses = (batch.ious > MIN_IOU) * (1 - ious) + (expit(outputs[:, 5]) - _to_quality(ious)) ** 2
    return float(np.mean(batch.weights * losses))


def _to_quality(ious: np.ndarray) -> np.ndarray:
    return ((ious - MIN_IOU) / (_MAX_IOU - MIN_IOU)).clip(0, 1)


def compute_output_gradient(outputs: np.ndarray, batch: Batch) -> np.ndarray:
    """Return the gradient of a robust loss on the edges plus the qualities' cross entropies."""
    scales = get_edge_scales(batch.targets)
    # An unreachable target would push its output to infinity.
    target_offsets = (batch.targets - _UNIT_BOX).clip(-MAX_OFFSET, MAX_OFFSET)
    errors = (OFFSET_SCALE * outputs[:, :4] - target_offsets) / scales
    edge_gradient = (errors / _QUADRATIC_ERROR).clip(-1, 1) / scales
    edge_gradient *= (batch.ious[:, None] > MIN_IOU) / (1 + np.abs(errors) / _LOGARITHMIC_ERROR)
    ious = np.column_stack([batch.ious, compute_refined_ious(outputs, batch)])
    quality_gradient = _QUALITY_WEIGHT * (expit(outputs[:, 4:]) - _to_quality(ious))
    gradient = np.hstack([edge_gradient, quality_gradient]) * batch.weights[:, None]
    return (gradient / len(outputs)).astype(np.float32)


def train_network(
    network: RefinementNetwork,
    batches: Iterable[Batch],
    step_count: int,
    learning_rate: float,
    weight_decay: float = 0.0,
) -> RefinementNetwork:
    """Return `network` after `step_count` steps of Muon (Jordan et al. 2024).

    Muon orthogonalizes each layer's update, and needs about half the steps of Adam. The learning
    rate decreases linearly to 0.
    """
    network = RefinementNetwork(tuple(weights.copy() for weights in network.weights))
    velocities = [np.zeros_like(weights) for weights in network.weights]
    for step, batch in enumerate(batches):
        rate = learning_rate * min((step + 1) / _WARMUP_STEP_COUNT, 1 - step / step_count)
        activations: Activations = []
        output_gradient = compute_output_gradient(
            network.compute_outputs(batch.channels, activations), batch
        )
        gradients = network.compute_gradients(activations, output_gradient)
        for weights, velocity, gradient in zip(network.weights, velocities, gradients, strict=True):
            velocity *= _MOMENTUM
            velocity += gradient
            weights *= 1 - rate * weight_decay
            weights -= rate * _orthogonalize(gradient + _MOMENTUM * velocity)
    return network


def _orthogonalize(matrix: np.ndarray) -> np.ndarray:
    """Return the tall `matrix` with its singular values near 1, except for the negligible ones."""
    gram = matrix.T @ matrix
    variances, axes = np.linalg.eigh(gram)
    scales = (variances.clip(min=0) + 1e-3 * variances.mean() + 1e-20) ** -0.5
    return matrix @ ((axes * scales) @ axes.T)
