"""Lookup of the baselines' learners by name."""

import pkgutil

from semx.factors.errors import InvalidOptionError
from semx.features.dinov2 import Dinov2
from semx.features.dog_sift import DENSE_INTEREST_POINTS, DogSift
from semx.relatives.common.extractors import FeatureExtractor, GridSift, GridTokens
from semx.training.preset import PRESET_NAMES, Preset
from semx.training.protocols import Learner

# Imported on demand: only training needs these modules, and importing them takes a second.
_LEARNER_IMPORT_PATHS = {
    "naive-bayes": "bag_of_words.training:NaiveBayesLearner",
    "bag-of-words": "bag_of_words.training:SvmLearner",
    "implicit-shape": "implicit_shape.training:ImplicitShapeLearner",
    "agarwal-roth": "agarwal_roth.training:AgarwalRothLearner",
    "constellation": "constellation.training:ConstellationLearner",
}
RELATIVE_NAMES = tuple(_LEARNER_IMPORT_PATHS)


def relative_named(name: str, preset: str | Preset | None = None) -> Learner:
    """Return a baseline's learner, on the features of `preset` ("sift" by default).

    Change its settings with ``dataclasses.replace``, and pass it to `Detector` as `model`.
    """
    from semx.relatives.common.vocabulary_training import VocabularySettings

    if name not in RELATIVE_NAMES:
        raise InvalidOptionError(
            f"unknown baseline {name!r}; expected one of {', '.join(RELATIVE_NAMES)}"
        )
    cls = pkgutil.resolve_name(f"semx.relatives.{_LEARNER_IMPORT_PATHS[name]}")
    return cls(VocabularySettings(get_feature_extractor(preset or "sift")))


def get_feature_extractor(preset: str | Preset) -> FeatureExtractor:
    """Return the feature extractor of `preset`, with its custom feature settings if it has any."""
    name, learner = (preset, None) if isinstance(preset, str) else (preset.name, preset.learner)
    if name not in PRESET_NAMES:
        raise InvalidOptionError(
            f"a baseline's preset must be one of {', '.join(PRESET_NAMES)}, got {name!r}"
        )
    if name == "paper":
        # The preset's own default has many more points than the baselines' originals.
        features = getattr(learner, "features", DENSE_INTEREST_POINTS)
        return DogSift() if features == DENSE_INTEREST_POINTS else features
    return GridSift() if name == "sift" else GridTokens(getattr(learner, "network", Dinov2()))
