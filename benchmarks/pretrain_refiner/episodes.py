"""The training views, in groups, and the tasks that pair each with probes fitted on other views."""

from pathlib import Path

import numpy as np

import semx
from pretrain_refiner.probes import Probe
from pretrain_refiner.scenes import make_scenes
from pretrain_refiner.views import View, cut_out_objects, make_photograph_view
from semx.refinement.tasks import Task

# The views of one group come from one fold of the photographs, or from one synthetic family.
_GROUP_SIZE = 6
_FOLD_COUNT = 4
# For each probe of a fold: the number of its classes, and of its views of each class.
_PROBE_SIZES = ((10, 40), (10, 20), (10, 8), (3, 20), (3, 10), (2, 10), (1, 20), (1, 10), (1, 5))

type Group = list[tuple[View, np.ndarray]]


def make_views(data_directory: Path, group_count: int) -> tuple[list[list[View]], list[list[View]]]:
    """Return `group_count` groups of photograph views, and half as many of synthetic scenes."""
    dataset = semx.load_dataset(data_directory)
    labels, photographs = sorted(dataset.box_counts), []
    for example in dataset:
        pixels, annotations = example.load()
        photographs.append(View.from_background(pixels))
        for annotation in annotations:
            class_index = labels.index(annotation.label)
            photographs[-1].add_objects([annotation.box], [class_index], [annotation.difficult])
    folds = [photographs[fold::_FOLD_COUNT] for fold in range(_FOLD_COUNT)]
    sprites = [[sprite for view in fold for sprite in cut_out_objects(view)] for fold in folds]
    photograph_groups, synthetic_groups = [], []
    for index in range(group_count):
        sources = folds[index % _FOLD_COUNT], sprites[index % _FOLD_COUNT]
        rng = np.random.default_rng((0, index))
        photograph_groups.append([make_photograph_view(*sources, rng) for _ in range(_GROUP_SIZE)])
        if index < group_count // 2:
            rng = np.random.default_rng((1, index))
            synthetic_groups.append(make_scenes(*sources, _GROUP_SIZE, rng))
    return photograph_groups, synthetic_groups


def make_photograph_tasks(groups: list[Group], rng: np.random.Generator) -> list[Task]:
    """Apply probes of several sizes to each fold, after fitting them on the other folds."""
    class_count = 1 + max(view.classes.max(initial=0) for group in groups for view, _ in group)
    tasks = []
    for fold in range(_FOLD_COUNT):
        queries = [pair for group in groups[fold::_FOLD_COUNT] for pair in group]
        others = [
            pair
            for index, group in enumerate(groups)
            if index % _FOLD_COUNT != fold
            for pair in group
        ]
        for probe_class_count, shot_count in _PROBE_SIZES:
            classes = rng.permutation(class_count)[:probe_class_count].tolist()
            rows = set()
            for label in classes:
                has_class = [label in view.classes[~view.is_ignored] for view, _ in others]
                rows.update(rng.permutation(np.flatnonzero(has_class))[:shot_count])
            # With few groups, the other folds may contain none of the classes.
            if not rows:
                continue
            probe = Probe.from_views([others[row] for row in sorted(rows)], classes, rng)
            tasks += [task for pair in queries for task in probe.make_tasks(*pair, 2, rng)]
    return tasks


def make_synthetic_tasks(groups: list[Group], rng: np.random.Generator) -> list[Task]:
    """Apply a probe to each half of a group, after fitting it on the other half."""
    tasks = []
    for group in groups:
        for half in range(2):
            probe = Probe.from_views(group[half::2], [0], rng)
            tasks += [
                task for pair in group[1 - half :: 2] for task in probe.make_tasks(*pair, 8, rng)
            ]
    return tasks
