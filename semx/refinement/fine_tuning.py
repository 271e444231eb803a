"""Fine-tuning the pretrained network on a user's boxes, if held-out images show that it helps."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from semx.parallel.workers import Workers
from semx.refinement.network import RefinementNetwork, load_pretrained_network
from semx.refinement.optimization import compute_loss, sample_batches, train_network
from semx.refinement.tasks import Task

# The number of steps grows with the square root of the number of objects, up to the maximum.
_STEPS_PER_ROOT_OBJECT = 20
_MAX_STEP_COUNT = 400
_LEARNING_RATE = 0.006
# Several hundred boxes show a difference of 0.005 in the mean IoU.
_VALIDATION_BATCH_COUNT = 12
# The weight of a task without objects, which teaches only the quality of false proposals.
_NEGATIVE_TASK_WEIGHT = 0.2


def fine_tune_network[Image: Hashable](
    tasks_by_image: Mapping[Image, Sequence[Task]],
    held_out_groups: Sequence[Collection[Image]],
    workers: Workers,
    seed: int,
) -> tuple[RefinementNetwork, list[RefinementNetwork]]:
    """Return a network for all images, and one that was tuned without each of `held_out_groups`.

    All of them are the pretrained network unless tuning lowers the loss on the held-out groups.
    """
    pretrained_network = load_pretrained_network()

    def select_tasks(images: Collection[Image], is_included: bool) -> list[Task]:
        selected_images = (image for image in tasks_by_image if (image in images) == is_included)
        return [task for image in selected_images for task in tasks_by_image[image]]

    def validate_tuning(group: Collection[Image]) -> tuple[RefinementNetwork, float]:
        rng = np.random.default_rng(seed)
        training_tasks, validation_tasks = select_tasks(group, False), select_tasks(group, True)
        if not (_count_objects(training_tasks) and _count_objects(validation_tasks)):
            return pretrained_network, 0.0
        network = _train_on_tasks(pretrained_network, training_tasks, 1, rng)
        weights = _compute_task_weights(validation_tasks)
        improvement = sum(
            compute_loss(pretrained_network, batch) - compute_loss(network, batch)
            for batch in sample_batches(validation_tasks, weights, _VALIDATION_BATCH_COUNT, rng)
        )
        return network, improvement

    results = list(workers.map(validate_tuning, held_out_groups, "Tuning boxes"))
    if sum(improvement for _, improvement in results) <= 0:
        return pretrained_network, [pretrained_network] * len(results)
    networks = [network for network, _ in results]
    # Networks with a common start can be averaged (Wortsman et al. 2022), which saves most steps.
    layers = zip(*(network.weights for network in networks), strict=True)
    mean_network = RefinementNetwork(tuple(np.mean(layer, axis=0) for layer in layers))
    rng = np.random.default_rng([seed, 1])
    return _train_on_tasks(mean_network, select_tasks((), False), 0.5, rng), networks


def _count_objects(tasks: Sequence[Task]) -> int:
    return sum(task.object_count for task in tasks)


def _compute_task_weights(tasks: Sequence[Task]) -> np.ndarray:
    """Compromise between equal weights for the tasks and for their objects."""
    return np.array([math.sqrt(task.object_count) or _NEGATIVE_TASK_WEIGHT for task in tasks])


def _train_on_tasks(
    network: RefinementNetwork, tasks: Sequence[Task], fraction: float, rng: np.random.Generator
) -> RefinementNetwork:
    """Train with `fraction` of the usual steps and learning rate."""
    full_step_count = min(
        _STEPS_PER_ROOT_OBJECT * math.sqrt(_count_objects(tasks)), _MAX_STEP_COUNT
    )
    step_count = math.ceil(fraction * full_step_count)
    batches = sample_batches(tasks, _compute_task_weights(tasks), step_count, rng)
    return train_network(network, batches, step_count, fraction * _LEARNING_RATE)
