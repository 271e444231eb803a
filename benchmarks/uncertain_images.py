"""Whether the images that `select_uncertain_images` ranks first have more errors than the rest."""

import argparse
from pathlib import Path

import numpy as np
from markdown_table import print_header, print_row
from scipy.stats import spearmanr

import semx
from semx.labeling.uncertainty import MIN_CANDIDATE_SCORE, compute_uncertainty
from semx.metrics.matching import UNMATCHED, assign_detections

MIN_SCORE = 0.5
SELECTED_FRACTION = 0.25


def count_errors(detections: list[semx.Detection], example: semx.Example) -> int:
    """Return the number of false positives and missed objects."""
    annotations = example.load()[1]
    reported_detections = [item for item in detections if item.score >= MIN_SCORE]
    assignment = assign_detections(reported_detections, annotations, "overlap")[0]
    object_count = sum(not annotation.difficult for annotation in annotations)
    return int(np.sum(assignment == UNMATCHED) + object_count - np.sum(assignment >= 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", type=Path)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    detector = semx.Detector.load(arguments.model, n_jobs=arguments.jobs, cache=arguments.cache)
    dataset = semx.load_dataset(arguments.data, arguments.split, detector.classes, "test")
    images = [example.image for example in dataset]
    results = list(detector.detect_many(images, min_score=MIN_CANDIDATE_SCORE))
    uncertainties = np.array(list(map(compute_uncertainty, results)))
    errors = np.array(list(map(count_errors, results, dataset, strict=True)))
    selection = np.argsort(-uncertainties)[: max(round(SELECTED_FRACTION * len(images)), 1)]
    print_header("Images", "Errors per image, top quarter", "All images", "Spearman correlation")
    correlation = spearmanr(uncertainties, errors).statistic
    print_row(len(images), errors[selection].mean(), errors.mean(), correlation)


if __name__ == "__main__":
    main()
