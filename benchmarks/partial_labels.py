"""Training on a few boxes an image, with and without `partial_labels`, against all boxes.

python benchmarks/partial_labels.py DATA TRAIN_LIST TEST_LIST [--preset sift] [--cache DIR]
"""

import argparse
import dataclasses
import time
from pathlib import Path

import numpy as np
from markdown_table import print_header, print_row

import semx


def drop_boxes(examples: list[semx.Example], box_count: int, seed: int) -> list[semx.Example]:
    """Keep `box_count` random boxes in each example."""
    rng = np.random.default_rng(seed)
    return [
        dataclasses.replace(
            example,
            annotations=[
                example.annotations[index]
                for index in rng.permutation(len(example.annotations))[:box_count]
            ],
        )
        for example in examples
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("train_list", type=Path)
    parser.add_argument("test_list", type=Path)
    parser.add_argument("--preset", default="dinov2")
    parser.add_argument("--boxes", type=int, default=3)
    parser.add_argument("--train-images", type=int, default=10)
    parser.add_argument("--test-images", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()

    train, test = (
        list(semx.load_dataset(arguments.data, split=split))[:count]
        for split, count in (
            (arguments.train_list, arguments.train_images),
            (arguments.test_list, arguments.test_images),
        )
    )
    partial = drop_boxes(train, arguments.boxes, arguments.seed)
    print_header("Boxes", "Class", "AP50", "F1", "Training CPU s")
    for name, examples, partial_labels in (
        ("Some, `partial_labels`", partial, True),
        ("Some", partial, False),
        ("All", train, False),
    ):
        start = time.process_time()
        detector = semx.Detector(arguments.preset, n_jobs=1, cache=arguments.cache)
        detector.fit(examples, partial_labels=partial_labels)
        seconds = time.process_time() - start
        evaluation = semx.evaluate(detector, test, classify=False)
        for label, metrics in evaluation.compute_report().by_class.items():
            print_row(name, label, metrics.ap, metrics.f1, seconds)


if __name__ == "__main__":
    main()
