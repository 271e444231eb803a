"""Train the box refinement network's shipped weights, on one core.

The data is 700 images of VOC 2007 that contain none of the ten VOC 2006 classes.
"""

import argparse
from pathlib import Path

import numpy as np
from rich.progress import track

from pretrain_refiner.episodes import (
    Group,
    make_photograph_tasks,
    make_synthetic_tasks,
    make_views,
)
from pretrain_refiner.views import VIEW_SIZE, View
from semx.features.dinov2 import PATCH_SIZE, Dinov2
from semx.parallel.thread_limits import limit_native_threads
from semx.refinement.channels import COMPONENT_CHANNEL_COUNT
from semx.refinement.network import RefinementNetwork
from semx.refinement.optimization import sample_batches, train_network
from semx.refinement.tasks import Batch, Task
from semx.storage.cache import use_cache_directory

_SYNTHETIC_FRACTION = 0.3
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.03


def extract_tokens(groups: list[list[View]]) -> list[Group]:
    token_count = VIEW_SIZE.prod() / PATCH_SIZE**2
    return [
        [(view, Dinov2().extract_tokens(view.pixels, token_count)[0]) for view in group]
        for group in track(groups, "Extracting tokens")
    ]


def compute_task_weights(tasks: list[Task], total: float) -> np.ndarray:
    """Favor the views with several objects, which show how to separate them."""
    weights = np.sqrt([min(max(task.object_count, 1), 6) for task in tasks])
    return weights * total / weights.sum()


def remove_components(batch: Batch) -> Batch:
    """Clear the principal components, whose meaning differs between data sets."""
    batch.channels[..., -COMPONENT_CHANNEL_COUNT:] = 0
    return batch


def pretrain(photographs: list[Group], scenes: list[Group], step_count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    real_tasks = make_photograph_tasks(photographs, rng)
    synthetic_tasks = make_synthetic_tasks(scenes, rng)
    task_weights = np.append(
        compute_task_weights(real_tasks, 1 - _SYNTHETIC_FRACTION),
        compute_task_weights(synthetic_tasks, _SYNTHETIC_FRACTION),
    )
    batches = sample_batches(real_tasks + synthetic_tasks, task_weights, step_count, rng)
    network = RefinementNetwork.from_seed(0)
    network.weights[0][-1 - COMPONENT_CHANNEL_COUNT : -1] = 0
    batches = track(map(remove_components, batches), "Training", step_count)
    network = train_network(network, batches, step_count, _LEARNING_RATE, _WEIGHT_DECAY)
    return [weights.astype(np.float16) for weights in network.weights]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_path", type=Path, help="semx/refinement/weights.npz")
    parser.add_argument("--groups", type=int, default=96, help="each adds nine views")
    parser.add_argument("--steps", type=int, default=13_000)
    parser.add_argument("--cache", type=Path, help="a directory that caches the tokens")
    arguments = parser.parse_args()
    with limit_native_threads(), use_cache_directory(arguments.cache):
        groups = map(extract_tokens, make_views(arguments.data_directory, arguments.groups))
        np.savez_compressed(arguments.output_path, *pretrain(*groups, arguments.steps))


if __name__ == "__main__":
    main()
