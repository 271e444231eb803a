"""Extraction of fragments from the training objects that have masks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from semx.data.dataset import Dataset, Example
from semx.parallel.workers import Workers
from semx.segmentation.fragments import (
    MAX_OBJECTS,
    Fragments,
    compute_window_cells,
    compute_window_mask,
)


def learn_fragments(
    dataset: Dataset, mirror: bool, workers: Workers, seed: int
) -> tuple[Fragments, ...]:
    """Return the fragments of each class that has masks, from a seeded sample of its objects."""
    examples = _sample_masked_objects(dataset, seed)
    if not examples:
        return ()
    windows_by_label = defaultdict(list)
    for windows in workers.map(_extract_windows, examples, "Reading masks"):
        for label, cells, mask in windows:
            windows_by_label[label].append((cells, mask))
    return tuple(
        Fragments(
            label,
            np.array([cells for cells, _ in class_windows], np.float16),
            np.array([mask for _, mask in class_windows]),
            bool(mirror),
        )
        for label, class_windows in sorted(windows_by_label.items())
    )


def merge_fragments(
    previous: Sequence[Fragments], added: Sequence[Fragments]
) -> tuple[Fragments, ...]:
    """Combine each class's objects. An `added` one replaces a `previous` one with equal cells."""
    fragments_by_label = {fragments.label: fragments for fragments in previous}
    for fragments in added:
        if previous_fragments := fragments_by_label.get(fragments.label):
            cells = np.concatenate([fragments.cells, previous_fragments.cells])
            masks = np.concatenate([fragments.masks, previous_fragments.masks])
            _, rows = np.unique([window.tobytes() for window in cells], return_index=True)
            rows = np.sort(rows)[:MAX_OBJECTS]
            fragments = replace(fragments, cells=cells[rows], masks=masks[rows])
        fragments_by_label[fragments.label] = fragments
    return tuple(fragments_by_label.values())


def _sample_masked_objects(dataset: Dataset, seed: int) -> list[Example]:
    """Return examples that contain only the sampled objects, so that no other image is read."""
    objects_by_label, annotations_by_example = defaultdict(list), defaultdict(list)
    for example in dataset:
        for annotation in example.annotations:
            if annotation.mask is not None and not annotation.difficult:
                objects_by_label[annotation.label].append((example, annotation))
    for objects in objects_by_label.values():
        for index in sorted(np.random.default_rng(seed).permutation(len(objects))[:MAX_OBJECTS]):
            example, annotation = objects[index]
            annotations_by_example[example].append(annotation)
    return [
        replace(example, annotations=annotations)
        for example, annotations in annotations_by_example.items()
    ]


def _extract_windows(example: Example) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return the label, the cells and the mask of each object whose mask is not empty."""
    pixels, annotations = example.load()
    # With the size stated, `mask_of` does not decode the image again.
    example = replace(example, stated_size=(pixels.shape[1], pixels.shape[0]))
    windows = []
    for annotation in annotations:
        mask, box = example.mask_of(annotation), annotation.box
        if mask is not None and mask.any():
            cells = compute_window_cells(pixels, box)
            windows.append((annotation.label, cells, compute_window_mask(mask, box)))
    return windows
