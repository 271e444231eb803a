"""The built-in presets. Each selects features and an evidence model for the shared pipeline."""

from dataclasses import replace
from pathlib import Path

from semx.detection.model import Calibration, ShapeModel
from semx.factors.errors import InvalidOptionError
from semx.training.preset import PRESET_NAMES, Preset, validate_preset_name

__all__ = ["PRESET_NAMES", "Preset", "preset_named", "validate_preset_name", "with_weights"]


def preset_named(name: str) -> Preset:
    """Return a built-in preset. Change its settings with ``dataclasses.replace``."""
    # Only training needs the learners, and they are slow to import.
    from semx.presets.dinov2.learner import TokenLearner
    from semx.presets.sift.learner import TemplateLearner
    from semx.training.word_counting import WordCounting

    presets = (
        Preset(
            "sift",
            TemplateLearner(),
            Calibration(vote=(14, -6), joint=(2.8, -33), presence=(0.7, 1, 0)),
            held_out_objects=60,
            use_synthetic_negatives=True,
            can_update_classes=True,
            offset_rare_classes=True,
        ),
        Preset(
            "paper",
            WordCounting(),
            Calibration(vote=(5, -7), joint=(6, -7), presence=(0.7, 10, -6)),
            held_out_objects=20,
        ),
        Preset(
            "dinov2",
            TokenLearner(),
            Calibration(
                vote=(14, -5),
                joint=(2.8, -32),
                presence=(0.7, 6, -1),
                refined_vote=(6, 0.7, -2.5),
                refined_joint=(2.5, 0.65, -29.3),
                scene=(1, 0.5),
            ),
            held_out_objects=200,
            split_views=False,
            can_update_classes=True,
        ),
    )
    return {preset.name: preset for preset in presets}[validate_preset_name(name)]


def with_weights(name: str, weights: str) -> Preset:
    """Return the ``dinov2`` preset with other `weights`: a Hugging Face name, or a directory."""
    from semx.features.dinov2 import Dinov2
    from semx.presets.dinov2.learner import TokenLearner

    if name != "dinov2":
        raise InvalidOptionError(f"only the dinov2 preset has weights to choose, got {name!r}")
    # The model stores an absolute path, so that it loads from any working directory.
    source = str(Path(weights).resolve()) if Path(weights).is_dir() else weights
    return replace(preset_named(name), learner=TokenLearner(Dinov2(source)))


def configure_rotation(preset: str | Preset, rotate: bool) -> Preset:
    """Return `preset` with or without rotation augmentation, which only ``dinov2`` has."""
    from semx.presets.dinov2.learner import TokenLearner

    preset = preset if isinstance(preset, Preset) else preset_named(preset)
    if isinstance(preset.learner, TokenLearner):
        return replace(preset, learner=replace(preset.learner, rotate=rotate))
    if rotate:
        raise InvalidOptionError(f"rotate needs the dinov2 preset, got {preset.name!r}")
    return preset


def restore_preset(model: ShapeModel) -> Preset:
    """Return the built-in preset of `model`, with the feature settings that `model` stores."""
    from semx.presets.dinov2.learner import TokenLearner
    from semx.presets.dinov2.token_classifier import TokenClassifier
    from semx.presets.sift.learner import TemplateLearner
    from semx.presets.sift.templates import TemplateClassifier

    preset, classifier = preset_named(model.preset), getattr(model.evidence, "classifier", None)
    if isinstance(classifier, TokenClassifier):
        # Format 1 has no refinement stage, and no decision on rotation to keep.
        rotate = classifier.is_rotation_invariant if model.calibration.scene else None
        return replace(preset, learner=TokenLearner(classifier.network, rotate))
    if isinstance(classifier, TemplateClassifier):
        return replace(preset, learner=TemplateLearner(*classifier.vocabulary.words.shape))
    return preset
