"""The `paper` preset on the VOC subset, under the paper's protocol.

The minimum object size is the preset's smallest object scale, and an image's shape score for
a class is that of its top detection. Calibration is skipped, because AP and ROC AUC depend only on
the order of the scores.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from voc import CLASSES, compute_class_aps, load_split, print_class_header, print_class_metrics

import semx
from semx.evaluation import ImageResult
from semx.presets import preset_named

MIN_OBJECT_SIZE = 56


def replace_shape_scores(result: ImageResult) -> ImageResult:
    """Return `result` with each class's shape score set to that of its top detection."""
    assert result.detections is not None
    assert result.classification is not None
    top_scores = {detection.label: detection.score for detection in reversed(result.detections)}
    return replace(result, classification=replace(result.classification, shape_scores=top_scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    data_directory = parser.parse_args().data_directory
    preset = replace(preset_named("paper"), held_out_objects=0)
    detector = semx.Detector(preset, progress=True).fit(load_split(data_directory, "train"))
    print(f"{sum(len(detector.views(label)) for label in detector.classes)} views", flush=True)
    test_set = load_split(data_directory, "test")
    evaluation = semx.evaluate(detector, test_set, progress=True, min_size=MIN_OBJECT_SIZE)
    evaluation = replace(evaluation, results=list(map(replace_shape_scores, evaluation.results)))
    print_class_header()
    for name, stage in (("naive Bayes", "ranking_scores"), ("shape model", "shape_scores")):
        roc_aucs = [evaluation.roc_area(label, stage) for label in CLASSES]
        print_class_metrics(f"ROC AUC, {name}", roc_aucs)
    print_class_metrics("AP", compute_class_aps(evaluation))


if __name__ == "__main__":
    main()
