"""The options of one detection or classification call."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from semx.detection.scales import MIN_SIZE
from semx.factors.errors import InvalidOptionError
from semx.inference import Backend, Method, configure
from semx.validation import check_min_score

# Values of `inference` that skip stages: "unfiltered" lets every candidate vote, and "vote" also
# scores a box by its votes instead of by its network.
ABLATIONS = ("vote", "unfiltered")
# Suppression takes time quadratic in the number of detections.
MAX_DETECTIONS = 10_000


@dataclass(frozen=True)
class SearchOptions:
    """The keyword arguments of `Detector.detect` and `Detector.classify`.

    Attributes
    ----------
    inference : str or Backend
        The method that computes the beliefs, or one of `ABLATIONS`.
    min_score : float
        Detections with a lower score are dropped. Average precision needs 0.
    max_detections : int
        The maximum number of detections in an image.
    max_classes : int
        The number of classes that pass the ranking stage.
    min_size, max_size : float, optional
        The range of object sizes to search, in pixels and at least 12. The size is the square
        root of a box's area. By default the range follows from the training objects.
    passes : int
        The maximum number of times that a region's network is solved. Each pass excludes the
        objects that are already detected.
    classes : str or sequence of str, optional
        The labels to report. The other classes still compete for the objects.
    resolution : float
        A factor of at most 1 on the working resolution. A lower value is faster, and misses more
        of the smallest objects.
    """

    inference: Method = "trbp"
    min_score: float = 0.5
    max_detections: int = 100
    max_classes: int = 30
    min_size: float | None = None
    max_size: float | None = None
    passes: int = 3
    classes: Sequence[str] | None = None
    resolution: float = 1.0

    def __post_init__(self) -> None:
        check_min_score(self.min_score)
        if self.classes is not None:
            object.__setattr__(self, "classes", _validate_classes(self.classes))
        if not (isinstance(self.resolution, Real) and 0 < float(self.resolution) <= 1):
            raise InvalidOptionError(
                f"resolution must be above 0 and at most 1, got {self.resolution!r}"
            )
        for name in ("max_detections", "max_classes", "passes"):
            value = getattr(self, name)
            if not (isinstance(value, Integral) and int(value) >= 1):
                raise InvalidOptionError(f"{name} must be an integer of at least 1, got {value!r}")
        if self.max_detections > MAX_DETECTIONS:
            raise InvalidOptionError(
                f"max_detections is limited to {MAX_DETECTIONS}, got {self.max_detections}"
            )
        for name in ("min_size", "max_size"):
            value = getattr(self, name)
            if not (
                value is None or (isinstance(value, Real) and MIN_SIZE <= float(value) < math.inf)
            ):
                raise InvalidOptionError(
                    f"{name} must be a finite number of at least {MIN_SIZE:g} pixels, got {value!r}"
                )
        if (self.min_size or 0) > (self.max_size or math.inf):
            raise InvalidOptionError(f"min_size {self.min_size} is above max_size {self.max_size}")
        if self.inference == "vote" and self.passes != SearchOptions.passes:
            raise InvalidOptionError(
                f"passes={self.passes} has no effect with inference='vote', which solves no network"
            )
        self.backend()

    def includes_label(self, label: str) -> bool:
        return self.classes is None or label in self.classes

    def backend(self) -> Backend | None:
        """Return the configured inference backend, or None for one of `ABLATIONS`."""
        if self.inference in ABLATIONS:
            return None
        backend = configure(self.inference)
        if not backend.supports_task("infer"):
            raise InvalidOptionError(
                f"inference={self.inference!r} computes no beliefs, which vote filtering needs"
            )
        return backend


def _validate_classes(classes: object) -> tuple[str, ...]:
    if isinstance(classes, str):
        return (classes,)
    if isinstance(classes, Iterable) and (labels := tuple(classes)):
        return labels
    raise InvalidOptionError(f"classes must be one or more labels, got {classes!r}")
