"""The model of one class that exemplars define, and the search with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from scipy import ndimage
from scipy.special import expit

from semx.exemplars.appearance import ColorModel, Reference, TokenModel, describe_boxes
from semx.exemplars.candidates import Evidence, fit_outlines, score_candidates
from semx.exemplars.features import ImageFeatures, normalize_rows
from semx.exemplars.selection import select_objects
from semx.exemplars.shapes import ShapePrior

# The final log odds are linear in an outline's log odds, in its cosine similarity to the exemplars,
# and in the typical log odds of the image's objects: where those are clear, a weak one is suspect.
# The weights are from a logistic regression on training images.
_OUTLINE_WEIGHT = 1.2
_SIMILARITY_WEIGHT = 4.2
_TYPICAL_OUTLINE_WEIGHT = -0.7
_BIAS = -2.1
# Objects with a higher score become further exemplars.
_MIN_SELF_TRAINING_SCORE = 0.5

# Another image shows the same kind of scene if a detection has this score, or if the images' mean
# tokens have this cosine similarity.
_CONFIDENT_SCORE = 0.5
_SAME_SCENE_SIMILARITY = 0.8
# The uncertainty of the log scale, from a change in distance or zoom.
_SAME_SCENE_SCALE_STD = 0.2
_OTHER_SCENE_SCALE_STD = 0.35
# In another scene the outlines only rank the boxes, and the similarity decides which are objects.
_OTHER_SCENE_OUTLINE_WEIGHT = 1.8
_OTHER_SCENE_SIMILARITY_WEIGHT = 10.0
# An object's similarity exceeds this, and also this percentile of the exemplars' background.
_MIN_SIMILARITY = 0.44
_BACKGROUND_PERCENTILE = 98
_MAX_BACKGROUND_FOREGROUND = 0.2
# Rescaling a weaker foreground would amplify noise.
_MIN_PEAK_FOREGROUND = 0.25
_COLOR_RANGE = 0.15, 0.8
_NO_BOXES = np.empty((0, 4))


@dataclass(frozen=True, eq=False)
class ExemplarModel:
    """The exemplars' appearance and shapes.

    Attributes
    ----------
    descriptor, scene_descriptor : (d,)
        The unit mean tokens of the exemplars, and of their images.
    min_similarity : float
        The cosine to `descriptor` that an object in another scene needs for a score of 0.5.
    typical_log_odds : float
        The typical log odds of the outlines that were found beside the exemplars.
    """

    token_model: TokenModel
    color_model: ColorModel
    prior: ShapePrior
    descriptor: np.ndarray
    scene_descriptor: np.ndarray
    min_similarity: float
    typical_log_odds: float = 0.0

    @classmethod
    def from_exemplars(cls, exemplars: Sequence[tuple[ImageFeatures, np.ndarray]]) -> Self:
        """Fit the model to images and their (n, 4) boxes, with one round of self-training.

        The objects that the first fit detects add colors and orientations that the exemplars lack.
        """
        references = [Reference(image, boxes, np.ones(len(boxes))) for image, boxes in exemplars]
        model = cls._from_references(references, exemplars)
        typical_log_odds = []
        for index, (features, known_boxes) in enumerate(exemplars):
            boxes, log_odds = model._locate_objects(features, known_boxes)
            typical_log_odds.append(_compute_typical_log_odds(log_odds, 0))
            boxes, scores = model._score_objects(features, boxes, log_odds, 0)
            keep_mask = scores > _MIN_SELF_TRAINING_SCORE
            references[index] = Reference(
                features,
                np.vstack([known_boxes, boxes[keep_mask]]),
                np.concatenate([np.ones(len(known_boxes)), scores[keep_mask] ** 2]),
            )
        model = cls._from_references(references, exemplars)
        return replace(model, typical_log_odds=float(np.mean(typical_log_odds)))

    def search(
        self, features: ImageFeatures, known_boxes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes and descending scores of the objects that are not in `known_boxes`."""
        # An image that may contain no object cannot set the standard for its own candidates.
        prior_log_odds = 0 if len(known_boxes) else self.typical_log_odds
        boxes, log_odds = self._locate_objects(features, known_boxes)
        return self._score_objects(features, boxes, log_odds, prior_log_odds)

    def search_other_image(
        self, features: ImageFeatures, scale: float = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search an image without exemplars, in which their relative size is multiplied by `scale`.

        In another scene the objects may have other colors and sizes, so that `search` finds none.
        """
        prior = replace(
            self.prior,
            log_sizes=self.prior.log_sizes + np.log(scale),
            scale_std=_SAME_SCENE_SCALE_STD,
        )
        boxes, scores = replace(self, prior=prior).search(features, _NO_BOXES)
        scene_similarity = _describe_scene(features) @ self.scene_descriptor
        if scores.max(initial=0) >= _CONFIDENT_SCORE or scene_similarity > _SAME_SCENE_SIMILARITY:
            return boxes, scores
        return self._search_other_scene(features, replace(prior, scale_std=_OTHER_SCENE_SCALE_STD))

    def _search_other_scene(
        self, features: ImageFeatures, prior: ShapePrior
    ) -> tuple[np.ndarray, np.ndarray]:
        """Locate objects by the rescaled token maps, and score them by their descriptors."""
        maps = self.token_model.compute_maps(features)
        maps /= max(cv2.blur(maps[..., 0], (3, 3)).max(), _MIN_PEAK_FOREGROUND)
        # The foreground replaces the color map, within the range of values that the latter takes.
        color_map = np.interp(maps[..., 0], [0, 1], _COLOR_RANGE)
        evidence = Evidence(features, maps, color_map.astype(np.float32))
        boxes, log_odds = select_objects(*score_candidates(evidence, prior), _NO_BOXES)
        similarities = describe_boxes(features, boxes) @ self.descriptor
        return _sort_by_score(
            boxes,
            _OTHER_SCENE_OUTLINE_WEIGHT * (log_odds - log_odds.max(initial=-np.inf))
            + _OTHER_SCENE_SIMILARITY_WEIGHT * (similarities - self.min_similarity),
        )

    @classmethod
    def _from_references(
        cls, references: Sequence[Reference], exemplars: Sequence[tuple[ImageFeatures, np.ndarray]]
    ) -> Self:
        models = TokenModel.from_references(references), ColorModel.from_references(references)
        descriptor = np.vstack([describe_boxes(*pair) for pair in exemplars]).mean(axis=0)
        descriptor = normalize_rows(descriptor)
        outlines: list[tuple[float, complex]] = []
        similarities = [_MIN_SIMILARITY]
        for features, boxes in exemplars:
            evidence = _compute_evidence(features, *models)
            outlines += fit_outlines(evidence, boxes)
            similarities.append(_measure_background_similarity(evidence, descriptor))
        log_sizes, elongations = zip(*outlines, strict=True)
        prior = ShapePrior(np.array(log_sizes), np.array(elongations))
        scene_descriptor = np.mean([_describe_scene(features) for features, _ in exemplars], axis=0)
        return cls(*models, prior, descriptor, normalize_rows(scene_descriptor), max(similarities))

    def _locate_objects(
        self, features: ImageFeatures, known_boxes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        evidence = _compute_evidence(features, self.token_model, self.color_model)
        return select_objects(*score_candidates(evidence, self.prior), known_boxes)

    def _score_objects(
        self,
        features: ImageFeatures,
        boxes: np.ndarray,
        log_odds: np.ndarray,
        prior_log_odds: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        return _sort_by_score(
            boxes,
            _OUTLINE_WEIGHT * log_odds
            + _SIMILARITY_WEIGHT * describe_boxes(features, boxes) @ self.descriptor
            + _TYPICAL_OUTLINE_WEIGHT * _compute_typical_log_odds(log_odds, prior_log_odds)
            + _BIAS,
        )


def _compute_typical_log_odds(log_odds: np.ndarray, prior_log_odds: float) -> float:
    """Return the mean of the probable objects' `log_odds`, with a prior that counts as one."""
    # An outline is as likely an object as not at log odds of -1.
    weights = expit(log_odds + 1) ** 2
    return float((weights @ log_odds + prior_log_odds) / (weights.sum() + 1))


def _sort_by_score(boxes: np.ndarray, log_odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-log_odds, kind="stable")
    return boxes[order], expit(log_odds[order])


def _describe_scene(features: ImageFeatures) -> np.ndarray:
    return normalize_rows(features.flat_tokens.mean(axis=0))


def _measure_background_similarity(evidence: Evidence, descriptor: np.ndarray) -> float:
    """Return a high cosine between `descriptor` and the 3x3 windows of background tokens."""
    is_background = cv2.blur(evidence.token_maps[..., 0], (3, 3)) < _MAX_BACKGROUND_FOREGROUND
    windows = ndimage.uniform_filter(evidence.features.tokens, (3, 3, 1))[is_background]
    similarities = normalize_rows(windows) @ descriptor
    return float(np.percentile(similarities, _BACKGROUND_PERCENTILE)) if len(windows) else 0.0


def _compute_evidence(
    features: ImageFeatures, token_model: TokenModel, color_model: ColorModel
) -> Evidence:
    return Evidence(features, token_model.compute_maps(features), color_model.compute_map(features))
