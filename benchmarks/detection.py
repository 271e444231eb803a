"""AP50, AP75 and F1 of the default detector on VOC, cards, BCCD and aerial images.

AP is 11-point interpolated. The data directory contains voc2007, cards, bccd and aerial_cars.
"""

import dataclasses
from pathlib import Path

import numpy as np
from detector_common import add_methods_option, load_or_train_detector, make_parser
from markdown_table import print_header, print_row
from timing import time_call
from voc import load_split

import semx
from semx.boxes import compute_iou

BCCD_IMAGE_COUNT = 20


def load_dataset_split(root: Path, name: str, split_name: str) -> semx.Dataset:
    if name == "voc2007":
        return load_split(root / name, split_name)
    if name != "bccd":
        return semx.load_dataset(root / name / split_name)
    dataset = semx.load_dataset(root / name, root / name / f"ImageSets/Main/{split_name}.txt")
    return semx.Dataset(dataset.examples[:BCCD_IMAGE_COUNT]) if split_name == "train" else dataset


def has_overlapping_objects(example: semx.Example) -> bool:
    """Return whether two objects of one class overlap, neither of them difficult."""
    objects = [annotation for annotation in example.annotations if not annotation.difficult]
    boxes, labels = [item.box for item in objects], np.array([item.label for item in objects])
    return bool(np.triu(compute_iou(boxes, boxes) * (labels[:, None] == labels), 1).any())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("name", choices=["voc2007", "cards", "bccd", "aerial_cars"])
    add_methods_option(parser)
    parser.set_defaults(preset=None, methods=["trbp", "vote"])
    arguments = parser.parse_args()
    root, name = arguments.data_directory, arguments.name
    detector = load_or_train_detector(arguments, load_dataset_split(root, name, "train"))
    print(detector, detector.training_report and detector.training_report.preset_reason)
    test_set = load_dataset_split(root, name, "test")
    print_header("Method", "AP50", "AP75", "F1", "Best F1", "AP50, overlaps", "CPU s per image")
    for method in arguments.methods:
        evaluation, seconds = time_call(
            semx.evaluate, detector, test_set, classify=False, inference=method
        )
        pairs = zip(evaluation.results, test_set, strict=True)
        crowded_results = [result for result, example in pairs if has_overlapping_objects(example)]
        metrics, crowded_metrics = (
            report.by_class["car"] if name == "aerial_cars" else report.overall
            for report in (
                dataclasses.replace(evaluation, results=results).compute_report(rule="voc11")
                for results in (evaluation.results, crowded_results)
            )
        )
        values = metrics.ap, metrics.ap75, metrics.f1, metrics.best_f1, crowded_metrics.ap
        print_row(method, *(f"{value:.3f}" for value in (*values, seconds / len(test_set))))


if __name__ == "__main__":
    main()
