"""Combining several data sets, which may annotate the same images."""

import functools
import hashlib
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from semx.data.dataset import Dataset, Example, warn_similar_labels, warn_skipped
from semx.errors import DataWarning
from semx.images import load_image


def merge_datasets(datasets: Iterable[Dataset]) -> Dataset:
    """Concatenate data sets. Of an image in several, only the last one's annotations are kept.

    Unreviewed predictions never replace ground truth. Two files are the same image if their bytes
    are equal, whatever their names. So are two arrays.

    Warns
    -----
    DataWarning
        Once, with the number of images whose earlier annotations were dropped.
    """
    datasets = [item if isinstance(item, Dataset) else Dataset(item) for item in datasets]
    if len(datasets) == 1:
        return datasets[0]
    examples: list[Example] = []
    replaced_names, skipped_names = [], []
    for dataset in datasets:
        predictions = _find_duplicates(
            [example for example in dataset if example.is_prediction],
            [example for example in examples if not example.is_prediction],
        )
        skipped_names += [example.name for example in dataset if example in predictions]
        new_examples = [example for example in dataset if example not in predictions]
        duplicates = _find_duplicates(examples, new_examples)
        replaced_names += [example.name for example in examples if example in duplicates]
        examples = [example for example in examples if example not in duplicates] + new_examples
    warn_skipped("unreviewed predictions for images that have ground truth", skipped_names)
    if replaced_names:
        warnings.warn(
            f"images that are in several data sets take the annotations of the last one: "
            f"{len(replaced_names)}, such as {replaced_names[0]}",
            DataWarning,
            stacklevel=2,
        )
    layouts = dict.fromkeys(filter(None, (dataset.layout for dataset in datasets)))
    splits = dict.fromkeys(filter(None, (dataset.split_description for dataset in datasets)))
    warn_similar_labels(a.label for example in examples for a in example.annotations)
    return Dataset(examples, layout=", ".join(layouts), split_description="; ".join(splits))


def _find_duplicates(examples: Sequence[Example], others: Sequence[Example]) -> set[Example]:
    """Return the `examples` whose image is among `others`. Only equal sizes are hashed."""
    others_by_size = defaultdict(list)
    for other in others:
        others_by_size[_get_byte_count(other)].append(other)

    @functools.cache
    def compute_other_digests(byte_count: int) -> set[bytes]:
        return set(map(_compute_digest, others_by_size[byte_count]))

    return {
        example
        for example in examples
        if (byte_count := _get_byte_count(example)) in others_by_size
        and _compute_digest(example) in compute_other_digests(byte_count)
    }


def _get_byte_count(example: Example) -> int:
    if isinstance(example.image, os.PathLike):
        return Path(example.image).stat().st_size
    return load_image(example.image).nbytes


def _compute_digest(example: Example) -> bytes:
    if isinstance(example.image, os.PathLike):
        with Path(example.image).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    return hash_pixels(load_image(example.image))


def hash_pixels(pixels: np.ndarray) -> bytes:
    """Return the SHA-256 digest of an image array's shape and values."""
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()
