"""CPU time and memory of the metrics and of drawing: python benchmarks/evaluation_speed.py DATA

The metrics are computed for synthetic detections, beside pycocotools. The annotated images in DATA
are drawn with their own boxes, beside supervision.
"""

import argparse
import contextlib
import functools
import io
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from markdown_table import print_header, print_row
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import measure_min_seconds, time_call

import semx
from semx.metrics.image_result import CompactDetections, ImageResult

# The numbers of images, of objects and of detections in each, and of classes.
CASES = [(10, 5, 100, 3), (1000, 7, 100, 20), (2, 250, 500, 1), (10, 5000, 10_000, 1)]
# pycocotools visits each pair of a detection and an object in Python, once per IoU threshold.
MAX_PYCOCOTOOLS_PAIRS = 1_000_000
OBJECT_SIZE = 40


def make_result(
    object_count: int, detection_count: int, class_count: int, seed: int
) -> ImageResult:
    """Return an image whose detections are noisy copies of its objects."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 2 * OBJECT_SIZE * object_count**0.5, (object_count, 2))
    boxes = np.hstack([corners, corners + OBJECT_SIZE])
    labels = rng.integers(class_count, size=object_count).astype(str).tolist()
    rows = rng.integers(object_count, size=detection_count)
    noise = rng.uniform(-0.4, 0.4, (detection_count, 4)) * rng.random((detection_count, 1))
    noisy_boxes = (boxes[rows] + OBJECT_SIZE * noise).tolist()
    scores = (rng.random(detection_count) ** 8).tolist()
    detections = [
        semx.Detection(labels[row], score, tuple(box))
        for row, score, box in zip(rows, scores, noisy_boxes, strict=True)
    ]
    ground_truth = list(map(semx.Annotation, labels, boxes.tolist(), strict=True))
    return ImageResult(ground_truth, CompactDetections(detections, 0.5), None)


def make_coco_evaluator(results: Sequence[ImageResult], classes: Sequence[str]) -> COCOeval:
    def make_record(image_id: int, item: semx.Annotation | semx.Detection) -> dict[str, object]:
        x0, y0, x1, y1 = item.box
        box = [x0, y0, x1 - x0, y1 - y0]
        return {"image_id": image_id, "category_id": int(item.label), "bbox": box, "area": 1}

    annotations, detections = [], []
    for image_id, result in enumerate(results):
        annotations += [make_record(image_id, item) for item in result.ground_truth]
        detections += [
            make_record(image_id, item) | {"score": item.score} for item in result.get_detections()
        ]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(results))],
        "categories": [{"id": int(label)} for label in classes],
        "annotations": [
            record | {"id": index, "iscrowd": 0} for index, record in enumerate(annotations, 1)
        ],
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(detections), "bbox")
    # One area range and no detection limit, which is the work that semx does.
    evaluator.params.areaRng, evaluator.params.maxDets = [[0, 1e10]], [10_000]
    return evaluator


def compute_coco_ap(evaluator: COCOeval) -> float:
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"]
    return float(precision[precision >= 0].mean())


def compute_semx_ap(results: Sequence[ImageResult], classes: Sequence[str]) -> float:
    return semx.Evaluation(classes, results).compute_report().overall.ap50_95


def measure_peak_mb(function: Callable[[], object]) -> float:
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


def benchmark_metrics() -> None:
    titles = "images", "objects", "detections", "classes", "semx (s)", "peak (MB)", "errors (s)"
    print_header(*titles, "pycocotools (s)", "AP50-95 difference")
    for image_count, object_count, detection_count, class_count in CASES:
        results = [
            make_result(object_count, detection_count, class_count, seed)
            for seed in range(image_count)
        ]
        classes = list(map(str, range(class_count)))
        compute_ap = functools.partial(compute_semx_ap, results, classes)
        ap, seconds = compute_ap(), measure_min_seconds(compute_ap, 1)
        evaluation = semx.Evaluation(classes, results)
        error_seconds = sum(
            time_call(find_errors)[1]
            for find_errors in (evaluation.find_false_positives, evaluation.find_missed_objects)
        )
        reference_cells: list[object] = ["not run", ""]
        if object_count * detection_count <= MAX_PYCOCOTOOLS_PAIRS:
            with contextlib.redirect_stdout(io.StringIO()):
                evaluator = make_coco_evaluator(results, classes)
                reference_ap, reference_seconds = time_call(compute_coco_ap, evaluator)
            reference_cells = [reference_seconds, abs(ap - reference_ap)]
        counts = image_count, image_count * object_count, image_count * detection_count, class_count
        print_row(*counts, seconds, measure_peak_mb(compute_ap), error_seconds, *reference_cells)


def benchmark_drawing(data: Path) -> None:
    import supervision as sv

    dataset = semx.load_dataset(data)
    classes = list(dataset.box_counts)
    pixels, annotations = max(dataset, key=lambda example: len(example.annotations)).load()
    detections = [semx.Detection(item.label, 0.9, item.box) for item in annotations]
    sv_detections = sv.Detections(
        np.array([item.box for item in annotations]),
        class_id=np.array([classes.index(item.label) for item in annotations]),
    )
    texts = [f"{item.label} 0.90" for item in annotations]

    def draw_with_supervision() -> np.ndarray:
        scene = sv.BoxAnnotator().annotate(pixels.copy(), sv_detections)
        return sv.LabelAnnotator().annotate(scene, sv_detections, texts)

    print(f"\n{len(annotations)} boxes in {pixels.shape[1]}x{pixels.shape[0]} pixels\n")
    print_header("drawing", "time (ms)", "most covered box")
    for name, draw in [
        ("semx", functools.partial(semx.draw_detections, pixels, detections, classes)),
        ("supervision", draw_with_supervision),
    ]:
        is_changed = (draw() != pixels).any(axis=-1)
        boxes = np.rint(sv_detections.xyxy).astype(int)
        coverage = max(is_changed[y0:y1, x0:x1].mean() for x0, y0, x1, y1 in boxes)
        print_row(name, 1000 * measure_min_seconds(draw, 10), f"{coverage:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A data set, such as aerial_cars/test.")
    arguments = parser.parse_args()
    benchmark_metrics()
    benchmark_drawing(arguments.data)
