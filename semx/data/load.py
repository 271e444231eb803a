"""`load_dataset`, the entry point for data sets on disk."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from semx.data.dataset import (
    Dataset,
    normalize_label,
    remove_empty_predictions,
    replace_examples,
    warn_similar_labels,
)
from semx.data.discovery import READABLE_SUFFIXES, discover_files
from semx.data.formats.uiuc import is_uiuc, read_uiuc
from semx.data.loader import SUPPORTED_LAYOUTS, DatasetLoader
from semx.data.splits import Purpose
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError


def load_dataset(
    path: str | os.PathLike[str],
    split: str | os.PathLike[str] | None = None,
    classes: Iterable[str] | None = None,
    purpose: Purpose | None = None,
) -> Dataset:
    """List the annotated images of a data set, in any layout of docs/vision/datasets.md.

    Parameters
    ----------
    path : path
        Its directory, the directory of its images or annotations, an annotation file, or a YOLO
        configuration file.
    split : path, optional
        A text file that lists the images to use, one stem or relative path on each line.
        It overrides the splits that the data set declares.
    classes : iterable of str, optional
        The labels to keep. Other objects become background.
    purpose : {"train", "test"}, optional
        Selects the training split, or the test split (else the validation split), if the data
        set declares splits. By default all images are listed.

    Raises
    ------
    DataError
        If a file is corrupt, or two files contradict each other.

    Warns
    -----
    DataWarning
        Once for each reason to skip a file.
    """
    if purpose not in (None, "train", "test"):
        raise InvalidOptionError(f"purpose must be 'train', 'test' or None, got {purpose!r}")
    absolute_path = _normalize_path(path)
    if not absolute_path.exists():
        raise DataError(f"{path}: no such file or directory")
    if absolute_path.is_file() and absolute_path.suffix.lower() not in READABLE_SUFFIXES:
        raise DataError(f"{path}: expected a directory or an annotation file; {SUPPORTED_LAYOUTS}")
    split_file = None if split is None else _normalize_path(split)
    if is_uiuc(absolute_path):
        dataset = read_uiuc(absolute_path, split_file, is_for_test=purpose == "test")
    else:
        loader = DatasetLoader(absolute_path, discover_files(absolute_path), split_file)
        dataset = loader.load(purpose)
    if classes is not None and len(dataset):
        dataset = filter_classes(dataset, [classes] if isinstance(classes, str) else classes)
    if purpose == "train":
        dataset = remove_empty_predictions(dataset)
    if not len(dataset):
        raise DataError(f"{path}: no annotated images found; {SUPPORTED_LAYOUTS}")
    warn_similar_labels(a.label for example in dataset for a in example.annotations)
    return dataset


def _normalize_path(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path without ``..``. Symbolic links are kept, since names matter."""
    return Path(os.path.normpath(Path(path).absolute()))


def filter_classes(dataset: Dataset, classes: Iterable[str]) -> Dataset:
    """Return `dataset` with only the annotations of `classes`, each of which it must contain."""
    labels = set(map(normalize_label, classes))
    dataset_labels = {annotation.label for example in dataset for annotation in example.annotations}
    if missing_labels := sorted(labels - dataset_labels):
        raise DataError(
            f"the data has no class {missing_labels[0]!r}; "
            f"it has {', '.join(sorted(dataset_labels))}"
        )
    examples = (
        replace(example, annotations=[a for a in example.annotations if a.label in labels])
        for example in dataset
    )
    return replace_examples(dataset, examples)
