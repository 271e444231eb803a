"""Top-1 accuracy on Caltech101: 100 classes, with 15 training and 15 test images each."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from detector_common import load_or_train_detector, make_detector, make_parser
from timing import time_call

import semx
from semx.data.dataset import WHOLE_IMAGE
from semx.presets import preset_named
from semx.training.word_counting import WordCounting

CLASS_COUNT = 100
STAGES = {"ranking stage": "ranking_scores", "shape stage": "shape_scores", "both": "scores"}


def remove_boxes(dataset: semx.Dataset) -> semx.Dataset:
    """Return `dataset` with image-level labels only."""
    return semx.Dataset(
        semx.Example(
            example.image, [semx.Annotation(annotation.label) for annotation in example.annotations]
        )
        for example in dataset
    )


def select_classes(dataset: semx.Dataset, labels: set[str]) -> semx.Dataset:
    """Return the examples that have no annotation outside `labels`, backgrounds included."""
    return semx.Dataset(
        example
        for example in dataset
        if all(annotation.label in labels for annotation in example.annotations)
    )


def train_incrementally(
    detector: semx.Detector, dataset: semx.Dataset, added_class_count: int
) -> semx.Detector:
    """Hold out `added_class_count` evenly spaced classes from `fit`, and add them afterward."""
    labels = list(dataset.box_counts)
    added_labels = set(labels[:: len(labels) // added_class_count][:added_class_count])
    added_examples = [
        example for example in select_classes(dataset, added_labels) if example.annotations
    ]
    detector.fit(example for example in dataset if example not in added_examples)
    return detector.add_classes(added_examples)


def print_model_cost(model_path: Path, example: semx.Example) -> None:
    """Print the file's size, and the CPU time to load it and to classify a first image."""
    start_time = time.process_time()
    semx.Detector.load(model_path, n_jobs=1).classify(example.image)
    seconds = time.process_time() - start_time
    print(f"model: {model_path.stat().st_size / 1e6:.0f} MB; first result after {seconds:.1f} s")


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--add", dest="added_class_count", type=int, help="classes to learn with add_classes"
    )
    parser.add_argument("--boxes", action="store_true", help="use box annotations where they exist")
    parser.add_argument("--classes", dest="class_count", type=int, help="classes to use")
    parser.add_argument("--boxed-classes", action="store_true", help="use the classes with boxes")
    parser.add_argument("--word-radius", type=float, help="use the paper preset with this radius")
    arguments = parser.parse_args()
    if arguments.word_radius:
        learner = WordCounting(word_radius=arguments.word_radius)
        arguments.preset = replace(preset_named("paper"), learner=learner)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    data_directory = arguments.data_directory
    training_set, test_set = (
        semx.load_dataset(data_directory / "101_ObjectCategories", data_directory / f"{split}.txt")
        for split in ("train", "test")
    )
    if arguments.boxed_classes:
        annotations = [annotation for example in training_set for annotation in example.annotations]
        labels = {annotation.label for annotation in annotations if annotation.box != WHOLE_IMAGE}
        training_set = select_classes(training_set, labels)
        test_set = select_classes(test_set, labels)
    if not arguments.boxes:
        training_set = remove_boxes(training_set)
    if arguments.class_count:
        labels = set(list(training_set.box_counts)[:: CLASS_COUNT // arguments.class_count])
        training_set = select_classes(training_set, labels)
        test_set = select_classes(test_set, labels)
    if arguments.added_class_count:
        detector = train_incrementally(
            make_detector(arguments), training_set, arguments.added_class_count
        )
    else:
        detector = load_or_train_detector(arguments, training_set)
        if arguments.model and arguments.preset != "dinov2":
            print_model_cost(arguments.model, test_set.examples[0])
    evaluation, seconds = time_call(semx.evaluate, detector, test_set, detect=False, progress=True)
    print(f"{len(test_set)} test images; main process: {seconds:.0f} s CPU time")
    for title, stage in STAGES.items():
        print(f"top-1, {title}: {evaluation.accuracy(stage):.1%}")


if __name__ == "__main__":
    main()
