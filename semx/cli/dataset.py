"""Loading the DATA argument of ``semx train`` and ``semx evaluate``."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from typer import BadParameter

from semx.cli.console import print_message

if TYPE_CHECKING:
    from semx.data.dataset import Dataset
    from semx.data.splits import Purpose


def load_dataset_with_summary(
    data_path: Path, split_file: Path | None, classes: str | None, purpose: Purpose
) -> Dataset:
    """Load a data set, and print its summary before any warning. `classes` is comma-separated."""
    return load_datasets_with_summary([data_path], split_file, classes, purpose)


def load_datasets_with_summary(
    data_paths: Sequence[Path], split_file: Path | None, classes: str | None, purpose: Purpose
) -> Dataset:
    """Run `load_dataset_with_summary` on the union of several data sets."""
    from semx.data.load import filter_classes, load_dataset
    from semx.data.merging import merge_datasets

    if split_file and len(data_paths) > 1:
        raise BadParameter(f"needs one DATA path, got {len(data_paths)}", param_hint="'--split'")
    labels = None if classes is None else filter(None, map(str.strip, classes.split(",")))
    with warnings.catch_warnings(record=True) as caught_warnings:
        if len(data_paths) == 1:
            dataset = load_dataset(data_paths[0], split_file, labels, purpose)
        else:
            # A class need not be in every data set.
            dataset = merge_datasets(load_dataset(path, purpose=purpose) for path in data_paths)
            dataset = dataset if labels is None else filter_classes(dataset, labels)
    _print_summary(dataset)
    for warning in caught_warnings:
        warnings.warn(warning.message, stacklevel=1)
    return dataset


def _print_summary(dataset: Dataset) -> None:
    image_text = f"{len(dataset)} image{'s' * (len(dataset) > 1)}"
    negative_count = sum(not example.annotations for example in dataset)
    print_message(
        f"Found {image_text} ({dataset.layout}), {negative_count} of them without objects."
    )
    if dataset.split_description:
        print_message(f"Split: {dataset.split_description}")
    box_text = ", ".join(f"{label} {box_count}" for label, box_count in dataset.box_counts.items())
    print_message(f"Boxes: {box_text or 'none'}")
    if difficult_count := sum(
        annotation.difficult for example in dataset for annotation in example.annotations
    ):
        print_message(f"Ignored as difficult or crowds: {difficult_count}")
