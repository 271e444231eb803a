"""Twenty rendered objects of unequal contrast in one image, detected at the default threshold."""

import numpy as np

import semx
from semx.boxes import compute_iou

TILE_SIZE = (150, 130)
TILE_COUNT = 20
COLUMN_COUNT = 5
# Contrast is scaled around this gray level.
MEAN_INTENSITY = 160.0


def render_mosaic(seed: int) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
    """Return a grid of one-object scenes with contrasts of 0.1 to 1, and its labeled boxes."""
    tiles = semx.render_scenes(TILE_COUNT, seed, objects=(1, 1), sizes=(60, 80), extent=TILE_SIZE)
    contrasts = np.random.default_rng(seed).permutation(np.geomspace(0.1, 1, TILE_COUNT))
    tile_images, ground_truth = [], []
    for index, (tile, contrast) in enumerate(zip(tiles, contrasts, strict=True)):
        pixels, annotations = tile.load()
        tile_images.append(MEAN_INTENSITY + (pixels - MEAN_INTENSITY) * contrast)
        row, column = divmod(index, COLUMN_COUNT)
        offset = np.tile(np.multiply((column, row), TILE_SIZE), 2)
        ground_truth += [(annotation.label, offset + annotation.box) for annotation in annotations]
    rows = [
        np.hstack(tile_images[start : start + COLUMN_COUNT])
        for start in range(0, TILE_COUNT, COLUMN_COUNT)
    ]
    return np.vstack(rows).astype(np.uint8), ground_truth


def main() -> None:
    detector = semx.Detector("sift").fit(semx.render_scenes(20))
    for seed in range(1, 6):
        image, ground_truth = render_mosaic(seed)
        detections = detector.detect(image)
        true_positive_count = 0
        for label, box in ground_truth:
            class_boxes = [detection.box for detection in detections if detection.label == label]
            true_positive_count += bool((compute_iou(box, class_boxes) >= 0.5).any())
        print(
            f"seed {seed}: {true_positive_count} of {len(ground_truth)} detected, "
            f"{len(detections) - true_positive_count} false positives"
        )


if __name__ == "__main__":
    main()
