"""The trained shape model, with the interface that it shares with the baselines."""

from dataclasses import dataclass

import numpy as np

from semx.detection.model import ShapeModel
from semx.detection.options import SearchOptions
from semx.detection.pipeline import EvidenceSource, classify_image, detect_objects
from semx.detection.results import Classification, Detection

SHAPE_MODEL_NAME = "semi-explicit"


@dataclass(frozen=True, eq=False)
class ShapeRecognizer(ShapeModel):
    """A `ShapeModel` that implements `semx.training.protocols.Recognizer`."""

    @property
    def name(self) -> str:
        return SHAPE_MODEL_NAME

    def detect(self, image: np.ndarray, options: SearchOptions) -> list[Detection]:
        return detect_objects(
            self, EvidenceSource.from_image(self, image, options.resolution), options
        )

    def classify(self, image: np.ndarray, options: SearchOptions) -> Classification:
        return classify_image(
            self, EvidenceSource.from_image(self, image, options.resolution), options
        )
