"""The definition of a preset. `semx.presets` contains the built-in instances."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from semx.detection.model import Calibration
from semx.factors.errors import InvalidOptionError

if TYPE_CHECKING:
    from semx.training.training_set import EvidenceLearner

PRESET_NAMES = ("sift", "paper", "dinov2")


@dataclass(frozen=True)
class Preset:
    """An evidence learner, with its settings for the shared training pipeline.

    Attributes
    ----------
    name : str
    learner : EvidenceLearner
    calibration : Calibration
        The default calibration, which is the prior of the fit on held-out images.
    held_out_objects : int
        The number of objects to hold out for calibration. Each fold costs another fit.
    split_views : bool
        Whether to split each class into views by pose, aspect ratio and orientation.
    use_synthetic_negatives : bool
        Whether to add synthetic negatives to a data set with too few negative images.
    can_update_classes : bool
        Whether `learner` also learns from the objects of a base model's classes. If not, an update
        can only add classes.
    offset_rare_classes : bool
        Whether to raise the scores of classes with few objects, if held-out images support it.
    """

    name: str
    learner: EvidenceLearner
    calibration: Calibration
    held_out_objects: int
    split_views: bool = True
    use_synthetic_negatives: bool = False
    can_update_classes: bool = False
    offset_rare_classes: bool = False


def validate_preset_name(name: str) -> str:
    """Return `name`, or raise `InvalidOptionError` if it is not in `PRESET_NAMES`."""
    if name not in PRESET_NAMES:
        raise InvalidOptionError(f"unknown preset {name!r}; choose from {', '.join(PRESET_NAMES)}")
    return name
