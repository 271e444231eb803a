"""The settings of the ``paper`` preset's learner."""

import math
from dataclasses import dataclass
from typing import get_args

import numpy as np

from semx.factors.errors import InvalidOptionError
from semx.features.dog_sift import DENSE_INTEREST_POINTS, DogSift
from semx.features.quantization.lookup import LookupMethod
from semx.presets.paper.learner import WordCountTrainer, get_base_word_counts
from semx.training.training_set import TrainingSet

# The relative error allowed in each of `DogSift.object_scales`: less than half a search step.
_SCALE_TOLERANCE = 0.1


@dataclass(frozen=True)
class WordCounting:
    """The learner of the paper's evidence: counts of visual words in each part.

    Parameters
    ----------
    features : DogSift
        The default has the object scales 56 and 80, and about 650 points on an object at 80.
    word_radius : float
        Clusters merge while the mean distance between their members is below this. Descriptors
        have unit norm before their projection. A higher value gives a smaller, less accurate model.
    lookup : {"ivf", "ivf-pq", "lsh", "exact"}
        The nearest-neighbor method that assigns descriptors to words in detection.
    """

    features: DogSift = DENSE_INTEREST_POINTS
    word_radius: float = 0.45
    lookup: LookupMethod = "ivf"

    def __post_init__(self) -> None:
        if self.lookup not in (methods := get_args(LookupMethod)):
            raise InvalidOptionError(
                f"lookup must be one of {', '.join(methods)}, got {self.lookup!r}"
            )
        if not 0 < self.word_radius < math.inf:
            raise InvalidOptionError(f"word_radius must be positive, got {self.word_radius!r}")
        self.features.check_storable()
        scales = np.array(self.features.object_scales)
        # Detection computes the index of the scale for an object size from the first scale alone.
        if not np.allclose(scales, scales[0] * 2 ** (np.arange(len(scales)) / 2), _SCALE_TOLERANCE):
            raise InvalidOptionError(
                "object_scales must increase in steps of half an octave, "
                f"got {self.features.object_scales}"
            )

    def create_trainer(self, training_set: TrainingSet) -> WordCountTrainer:
        """Extract the features. Added classes use the base model's `features` and `lookup`."""
        settings = get_base_word_counts(training_set) or self
        return WordCountTrainer.from_training_set(
            training_set, settings.features, self.word_radius, settings.lookup
        )
