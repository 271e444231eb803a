"""Accuracy and time of `semx find`, beside OpenCV's template matching.

    python benchmarks/find.py DATA --label car [--split FILE] [--cache DIR]

In each image, random true boxes are the exemplars, and they count as detections. F1 is at IoU 0.5
and the default threshold, averaged over the images. Template matching gets the threshold that is
best for it on the same images. With `--other-images`, each image is searched with the exemplars of
the previous one.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np
from markdown_table import print_header, print_row

import semx
from semx.boxes import Box
from semx.images import crop_image
from semx.metrics.matching import Outcome, match_boxes

TEMPLATE_THRESHOLDS = np.arange(0.2, 1, 0.05)
TEMPLATE_NMS_IOU = 0.2


def match_templates(
    exemplar_image: np.ndarray, boxes: np.ndarray, pixels: np.ndarray
) -> list[tuple[Box, float]]:
    """Return the boxes and scores of normalized cross-correlation, at four rotations."""
    candidates, scores = [], []
    for box in boxes:
        for rotation_count in range(4):
            template = np.rot90(crop_image(exemplar_image, box)[0], rotation_count).copy()
            height, width = template.shape[:2]
            if height > pixels.shape[0] or width > pixels.shape[1]:
                continue
            response = cv2.matchTemplate(pixels, template, cv2.TM_CCOEFF_NORMED)
            is_peak = response >= cv2.dilate(response, np.ones((9, 9), np.uint8))
            rows, columns = np.nonzero(is_peak & (response > TEMPLATE_THRESHOLDS[0]))
            candidates += [(x, y, width, height) for x, y in zip(columns, rows, strict=True)]
            scores += response[rows, columns].tolist()
    indices = cv2.dnn.NMSBoxes(np.array(candidates).tolist(), scores, 0, TEMPLATE_NMS_IOU)
    return [
        ((x, y, x + width, y + height), scores[index])
        for index in indices
        for x, y, width, height in [candidates[index]]
    ]


def score_boxes(boxes: list[Box], ground_truth: list[semx.Annotation]) -> tuple[float, ...]:
    """Return the precision, the recall and F1."""
    outcomes = match_boxes(boxes, ground_truth)
    true_count = (outcomes == Outcome.TRUE_POSITIVE).sum()
    box_count = (outcomes != Outcome.IGNORED).sum()
    object_count = sum(not annotation.difficult for annotation in ground_truth)
    f1 = 2 * true_count / (box_count + object_count)
    return true_count / max(box_count, 1), true_count / object_count, f1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--label", required=True)
    parser.add_argument("--split", type=Path)
    parser.add_argument("--exemplars", type=int, default=3)
    parser.add_argument("--other-images", action="store_true")
    parser.add_argument("--max-images", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)

    examples = [
        example
        for example in semx.load_dataset(arguments.data, split=arguments.split)
        if any(a.label == arguments.label and not a.difficult for a in example.annotations)
    ][: arguments.max_images]
    rng = np.random.default_rng(arguments.seed)
    metrics, template_metrics, seconds = [], [], np.zeros(2)
    for index, example in enumerate(examples):
        pixels, annotations = example.load()
        ground_truth = [a for a in annotations if a.label == arguments.label]
        exemplar_image, annotations = examples[index - arguments.other_images].load()
        true_boxes = [a.box for a in annotations if a.label == arguments.label and not a.difficult]
        boxes = rng.permutation(true_boxes)[: arguments.exemplars]

        start = time.process_time()
        finder = semx.ExemplarFinder(exemplar_image, boxes, n_jobs=1, cache=arguments.cache)
        metrics.append(score_boxes([d.box for d in finder.find(pixels)], ground_truth))
        middle = time.process_time()
        matches = [] if arguments.no_peer else match_templates(exemplar_image, boxes, pixels)
        seconds += middle - start, time.process_time() - middle
        template_metrics.append(
            [
                score_boxes([box for box, score in matches if score >= threshold], ground_truth)
                for threshold in TEMPLATE_THRESHOLDS
            ]
        )
        print(f"{Path(example.name).name}: {np.round(metrics[-1], 2)}", flush=True)

    results = {"semx find": np.mean(metrics, axis=0)}
    if not arguments.no_peer:
        results["Template matching"] = max(np.mean(template_metrics, axis=0), key=lambda m: m[2])
    print_header(f"{len(examples)} images", "Precision", "Recall", "F1", "CPU s an image")
    for (name, values), total in zip(results.items(), seconds, strict=False):
        print_row(name, *values, total / len(examples))


if __name__ == "__main__":
    main()
