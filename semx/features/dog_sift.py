"""RootSIFT at difference-of-Gaussians interest points."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import cv2
import numpy as np

from semx.factors.errors import InvalidOptionError
from semx.features.base import Features
from semx.images import convert_to_gray

# Unit-norm descriptors are multiplied by this and stored as bytes. Components above 0.5 are rare.
DESCRIPTOR_NORM = 512
_CELLS_PER_SIDE = 4
_ORIENTATION_COUNT = 8
DESCRIPTOR_SIZE = _CELLS_PER_SIDE**2 * _ORIENTATION_COUNT
# Outside this range, detection would resize an image by an extreme factor.
_FIRST_SCALE_RANGE = (8, 256)
# Outside this range, OpenCV's blur kernels are degenerate or very large.
_SIGMA_RANGE = (0.5, 8)
_DEFAULT_LAYER_COUNT = 3
# Each layer is a blurred copy of the image.
_LAYER_COUNT_RANGE = (1, 16)


@dataclass(frozen=True)
class DogSift:
    """Upright RootSIFT: OpenCV's SIFT without orientation, in the Hellinger embedding.

    Parameters
    ----------
    object_scales : tuple of float
        The sizes that training resizes objects to, in pixels and half an octave apart.
    contrast_threshold, sigma : float
        Both are below OpenCV's defaults, which give too few points on small or smooth objects.
    layer_count : int, optional
        The layers in each octave of the scale space. The default is OpenCV's 3. More layers give
        more points, and OpenCV divides `contrast_threshold` by their number.
    """

    object_scales: tuple[float, ...] = (56.0, 80.0, 113.0, 160.0, 226.0)
    contrast_threshold: float = 0.01
    sigma: float = 1.2
    layer_count: int | None = None

    def check_storable(self) -> None:
        """Raise `InvalidOptionError` if a model file with these settings could not be loaded."""
        if not self.object_scales:
            raise InvalidOptionError("object_scales must not be empty")
        if not isinstance(self._get_layer_count(), Integral):
            raise InvalidOptionError(f"layer_count must be an integer, got {self.layer_count!r}")
        for name, value, (min_value, max_value) in (
            ("object_scales[0]", self.object_scales[0], _FIRST_SCALE_RANGE),
            ("sigma", self.sigma, _SIGMA_RANGE),
            ("contrast_threshold", self.contrast_threshold, (0, 1)),
            ("layer_count", self._get_layer_count(), _LAYER_COUNT_RANGE),
        ):
            if not min_value <= value <= max_value:
                raise InvalidOptionError(
                    f"{name} must be between {min_value:g} and {max_value:g}, got {value:g}"
                )

    def extract(self, image: np.ndarray) -> Features:
        """Return the features of an 8-bit RGB or grayscale image."""
        gray = convert_to_gray(image)
        sift = self.opencv_sift()
        # OpenCV repeats a keypoint for each dominant orientation.
        keypoints = list({(point.pt, point.size): point for point in sift.detect(gray)}.values())
        if not keypoints:
            return self.nothing()
        for keypoint in keypoints:
            keypoint.angle = 0
        return make_root_sift_features(keypoints, sift.compute(gray, keypoints)[1])

    def opencv_sift(self) -> cv2.SIFT:
        """Return OpenCV's detector with these settings. Its keypoints are oriented."""
        return cv2.SIFT.create(
            nOctaveLayers=self._get_layer_count(),
            contrastThreshold=self.contrast_threshold,
            sigma=self.sigma,
            enable_precise_upscale=True,
        )

    def _get_layer_count(self) -> int:
        return _DEFAULT_LAYER_COUNT if self.layer_count is None else self.layer_count

    def nothing(self) -> Features:
        """Return an empty feature set."""
        descriptors = np.empty((0, DESCRIPTOR_SIZE), np.uint8)
        return Features(np.empty((0, 2), np.float32), np.empty(0, np.float32), descriptors)

    def mirrored(self, features: Features) -> Features:
        """Return the features of the image mirrored about x = 0."""
        orientations = np.arange(_ORIENTATION_COUNT)
        mirrored_orientations = (_ORIENTATION_COUNT // 2 - orientations) % _ORIENTATION_COUNT
        cells = features.descriptors.reshape(
            -1, _CELLS_PER_SIDE, _CELLS_PER_SIDE, _ORIENTATION_COUNT
        )
        descriptors = cells[:, :, ::-1, mirrored_orientations].reshape(features.descriptors.shape)
        return Features(
            features.positions * np.array([-1, 1], np.float32), features.sizes, descriptors
        )


# The `paper` preset's features. Below the blur that OpenCV assumes in its input, the finest layer
# has no scale selection, which gives about five times as many points as the defaults.
DENSE_INTEREST_POINTS = DogSift((56.0, 80.0), contrast_threshold=0.03, sigma=0.9, layer_count=5)


def make_root_sift_features(
    keypoints: Sequence[cv2.KeyPoint], sift_descriptors: np.ndarray
) -> Features:
    """Convert OpenCV's keypoints and SIFT descriptors to RootSIFT features."""
    l1_norms = np.maximum(sift_descriptors.sum(axis=1, keepdims=True), 1)
    root_descriptors = np.sqrt(sift_descriptors / l1_norms)
    return Features(
        # Integer coordinates are pixel centers in OpenCV, and pixel corners in semx.
        np.array([keypoint.pt for keypoint in keypoints], np.float32) + 0.5,
        np.array([keypoint.size for keypoint in keypoints], np.float32),
        np.rint(root_descriptors * DESCRIPTOR_NORM).clip(max=255).astype(np.uint8),
    )
