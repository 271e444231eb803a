"""The public interface for finding objects from exemplar boxes."""

import hashlib
import math
import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from semx.boxes import clip_box, get_box_size
from semx.data.dataset import Annotation
from semx.detection.results import Detection
from semx.errors import PARSE_ERRORS, DataError
from semx.exemplars.features import extract_features, get_min_object_size, summarize_sizes
from semx.exemplars.model import ExemplarModel
from semx.features.dinov2 import Dinov2
from semx.images import ImageLike, load_image
from semx.parallel.workers import Workers
from semx.validation import check_min_score, validate_n_jobs

# Images whose log sizes differ by less show objects at the same scale, within the search's range.
_SAME_SCALE_TOLERANCE = 0.3


class ExemplarFinder:
    """Finds the objects that resemble a few exemplars, without training.

    Parameters
    ----------
    image : path, or RGB or grayscale array
    boxes : (n, 4) or (4,) array-like
        The exemplars' ``(x0, y0, x1, y1)`` in `image`. One suffices, and three are better.
    label : str
        The label of the detections.
    weights : str
        The DINOv2 network: a name on the Hugging Face hub, or a local directory.
    n_jobs : int, optional
        The number of cores; -1 or None uses all of them. Results do not depend on it.
    progress : bool
        Whether to draw a progress bar on a terminal.
    cache : path, optional
        A directory that stores features between runs.

    Examples
    --------
    >>> finder = ExemplarFinder("lot.jpg", [(40, 60, 110, 95)], label="car")  # doctest: +SKIP
    >>> len(finder.find()), len(finder.find("other_lot.jpg"))  # doctest: +SKIP
    (19, 23)
    """

    def __init__(
        self,
        image: ImageLike,
        boxes: ArrayLike,
        *,
        label: str = "object",
        weights: str = Dinov2.weights,
        n_jobs: int | None = -1,
        progress: bool = False,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        self.label, self._network = Annotation(label).label, Dinov2(os.fspath(weights))
        self.workers = Workers(
            None if n_jobs is None else validate_n_jobs(n_jobs),
            progress,
            cache=None if cache is None else Path(cache).absolute(),
        )
        pixels = load_image(image)
        boxes = _validate_boxes(boxes, pixels)
        self._digest, self._object_size = _hash_pixels(pixels), summarize_sizes(boxes)
        with self.workers.enter_task_context():
            features = extract_features(pixels, self._object_size, self._network, self.workers)
            self._image_size = features.size
            self._model = ExemplarModel.from_exemplars([(features, boxes)])
            self._detections = self._make_detections(boxes, np.ones(len(boxes)))
            self._detections += self._make_detections(*self._model.search(features, boxes))

    def find(self, image: ImageLike | None = None, *, min_score: float = 0.5) -> list[Detection]:
        """Return the detections in `image`, in descending order of score.

        The default is the exemplars' image. There the exemplars come first, with a score of 1.
        """
        check_min_score(min_score)
        detections = self._detections
        if image is not None and _hash_pixels(pixels := load_image(image)) != self._digest:
            with self.workers.enter_task_context():
                detections = self._search_other_image(pixels)
        return [detection for detection in detections if detection.score >= min_score]

    def _search_other_image(self, pixels: np.ndarray) -> list[Detection]:
        """Search for objects that scale with the image, and for objects that keep their size.

        An image of another size may be the same view at another resolution, or a wider view.
        """
        image_scale = math.sqrt(math.prod(pixels.shape[:2])) / self._image_size
        scales = [image_scale]
        is_other_size = abs(math.log(image_scale)) > _SAME_SCALE_TOLERANCE
        if is_other_size and self._object_size >= get_min_object_size(pixels):
            scales.append(1)
        results = []
        for scale in scales:
            features = extract_features(
                pixels, self._object_size * scale, self._network, self.workers
            )
            results.append(self._model.search_other_image(features, scale / image_scale))
        return self._make_detections(*max(results, key=lambda result: result[1].max(initial=0)))

    def _make_detections(self, boxes: np.ndarray, scores: np.ndarray) -> list[Detection]:
        return [
            Detection(self.label, score, tuple(box))
            for box, score in zip(boxes.tolist(), scores.tolist(), strict=True)
        ]


def find_objects(
    image: ImageLike, boxes: ArrayLike, *, label: str = "object", min_score: float = 0.5
) -> list[Detection]:
    """Return the exemplars `boxes` and the objects like them in `image`, by descending score.

    `ExemplarFinder` describes the parameters, and also searches other images.
    """
    check_min_score(min_score)
    return ExemplarFinder(image, boxes, label=label).find(min_score=min_score)


def _validate_boxes(boxes: ArrayLike, pixels: np.ndarray) -> np.ndarray:
    """Return the distinct `boxes`, clipped to the image, as an (n, 4) array."""
    try:
        rows = np.array(boxes, float, ndmin=2)
    except PARSE_ERRORS:
        rows = np.empty(0)
    if rows.shape[1:] != (4,) or not len(rows) or np.isnan(rows).any():
        raise DataError(f"boxes must be one or more rows of (x0, y0, x1, y1), got {boxes!r:.80}")
    (height, width), min_size = pixels.shape[:2], get_min_object_size(pixels)
    clipped_boxes = []
    for row in rows.tolist():
        text = ",".join(f"{value:g}" for value in row)
        if row[2] <= row[0] or row[3] <= row[1]:
            raise DataError(
                "box must be x0,y0,x1,y1 with x0 < x1 and y0 < y1 (two corners, not a width and "
                f"a height), got {text}"
            )
        clipped_boxes.append(clip_box(tuple(row), width, height))
        if not (size := get_box_size(clipped_boxes[-1])):
            raise DataError(f"box must overlap the {width}x{height} image, got {text}")
        if size < min_size:
            raise DataError(
                f"box must be in pixels, and its size (the square root of its area) at least "
                f"{min_size:.3g} in a {width}x{height} image, got {text} of size {size:.3g}; "
                "crop or enlarge the image for smaller objects"
            )
    return np.array(list(dict.fromkeys(clipped_boxes)))


def _hash_pixels(pixels: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    return pixels.shape, hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
