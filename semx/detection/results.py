"""The results of detection and classification."""

from dataclasses import dataclass, field

from semx.boxes import Box


@dataclass(frozen=True)
class Detection:
    """One detected object.

    Attributes
    ----------
    label : str
    score : float
        From 0 to 1, and comparable across classes and images. It increases with the probability
        of a true positive, and 0.5 is about the threshold of the best F1.
    box : (x0, y0, x1, y1)
    view : str
        The name of the view that detected the object.
    parts : dict
        The (x, y) of each part that is not missing, keyed by its node in the view's part graph.
    """

    label: str
    score: float
    box: Box
    view: str = ""
    parts: dict[int, tuple[float, float]] = field(default_factory=dict)

    def __repr__(self) -> str:
        box = ", ".join(f"{value:.1f}" for value in self.box)
        return f"Detection({self.label!r}, score={self.score:.3f}, box=({box}))"


@dataclass(frozen=True)
class Classification:
    """The class scores of an image. Each dict is sorted by descending score.

    Attributes
    ----------
    scores : dict
        The probability that the image contains each class, from both stages.
    ranking_scores : dict
        The scores of the bag-of-words stage. Their scale depends on the preset.
    shape_scores : dict
        The scores of the shape stage, for the classes that passed the ranking and had a detection.
    detection : Detection or None
        The shape stage's best detection of the top class.
    """

    scores: dict[str, float]
    ranking_scores: dict[str, float]
    shape_scores: dict[str, float]
    detection: Detection | None

    @property
    def label(self) -> str:
        """The class with the highest score."""
        return next(iter(self.scores))

    def __repr__(self) -> str:
        top_scores = ", ".join(
            f"{label!r}: {score:.3f}" for label, score in list(self.scores.items())[:3]
        )
        return f"Classification({top_scores}{', ...' * (len(self.scores) > 3)})"
