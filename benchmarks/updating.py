"""Compare updating a model with five images against training anew on all images.

The model is first trained on 20 images of the training split. In the scenario "new", the update
has five further images. In "corrected", the first model also has those five, with wrong
annotations, and the update corrects them. In "repeated", it has one image at a time.
"""

import copy
from dataclasses import replace

import numpy as np
from detector_common import make_detector, make_parser, sample_examples
from timing import time_call

import semx
from semx.metrics.report import compute_detection_report

SCENARIOS = ("new", "repeated", "corrected")


def corrupt_annotations(example: semx.Example, labels: list[str]) -> semx.Example:
    """Delete every second box, give the others the next label, and add a box in a corner."""
    pixels, annotations = example.load()
    height, width = pixels.shape[:2]
    annotations = [
        replace(annotation, label=labels[labels.index(annotation.label) - 1])
        for annotation in annotations[::2]
    ]
    false_box = semx.Annotation(labels[0], (0, 0, width / 5, height / 5))
    return replace(example, annotations=[*annotations, false_box])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--train-split", help="a list of the training images")
    parser.add_argument("--test-split", help="a list of the test images")
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--update-images", type=int, default=5)
    parser.add_argument("--test-images", type=int, default=30)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    arguments = parser.parse_args()
    root, image_count = arguments.data_directory, arguments.images
    training_set = semx.load_dataset(root, arguments.train_split, purpose="train")
    examples = training_set.examples[: image_count + arguments.update_images]
    first_examples, update_examples = examples[:image_count], examples[image_count:]
    test_set = semx.load_dataset(root, arguments.test_split, purpose="test")
    test_set = semx.Dataset(sample_examples(test_set.examples, arguments.test_images, seed=0))

    def print_row(name: str, detector: semx.Detector, seconds: float) -> None:
        detections = detector.detect_many([example.image for example in test_set], min_score=0)
        ground_truth = [example.load()[1] for example in test_set]
        metrics = compute_detection_report(detections, ground_truth, detector.classes).overall
        held_out = detector.training_report.held_out
        held_out_ap = f"{held_out.overall.ap:.3f}" if held_out else ""
        cells = name, f"{seconds:.1f}", held_out_ap, f"{metrics.ap:.3f}", f"{metrics.f1:.3f}"
        print("|", " | ".join(cells), "|", flush=True)

    print("| Model | CPU seconds | Held-out AP50 | AP50 | F1 at 0.5 |\n|---|---|---|---|---|")
    print_row("Trained on all images", *time_call(make_detector(arguments).fit, examples))
    if {"new", "repeated"} & set(arguments.scenarios):
        first_detector, seconds = time_call(make_detector(arguments).fit, first_examples)
        print_row("Trained on the first images", first_detector, seconds)
    if "new" in arguments.scenarios:
        print_row("Updated", *time_call(copy.copy(first_detector).update, update_examples))
    if "repeated" in arguments.scenarios:
        detector = copy.copy(first_detector)
        times = [time_call(detector.update, [example])[1] for example in update_examples]
        print_row("Updated with one image at a time", detector, float(np.sum(times)))
    if "corrected" in arguments.scenarios:
        labels = list(training_set.box_counts)
        wrong_examples = [corrupt_annotations(example, labels) for example in update_examples]
        detector, seconds = time_call(
            make_detector(arguments).fit, [*first_examples, *wrong_examples]
        )
        print_row("Trained with wrong annotations", detector, seconds)
        print_row("Corrected", *time_call(detector.update, update_examples))


if __name__ == "__main__":
    main()
