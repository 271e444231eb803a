"""Few-shot token classifiers, which give the network evidence like that of a user's model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from pretrain_refiner.views import View
from semx.data.dataset import Annotation
from semx.features.pca import apply_affine, fit_whitening
from semx.presets.dinov2.softmax import LabeledFeatures, fit_softmax
from semx.presets.dinov2.token_sampling import get_token_positions, label_positions
from semx.refinement.channels import compute_evidence_fields
from semx.refinement.regions import RegionSampler
from semx.refinement.tasks import Task

_TOKENS_PER_CLASS = 800
# The fraction of views with a task for an absent class, which shows what false evidence looks like.
_ABSENT_FRACTION = 0.08


@dataclass(frozen=True, eq=False)
class Probe:
    """The regressions of the ``dinov2`` preset, for the class indices `classes`."""

    classes: list[int]
    whitening: np.ndarray
    class_weights: np.ndarray
    part_weights: list[np.ndarray]

    @classmethod
    def from_views(
        cls, views: list[tuple[View, np.ndarray]], classes: list[int], rng: np.random.Generator
    ) -> Self:
        """Fit the probe to views, each with its (rows, columns, d) tokens."""
        tokens = np.concatenate([grid.reshape(-1, grid.shape[2]) for _, grid in views])
        labels = [_label_tokens(view, grid, classes) for view, grid in views]
        indices, part_targets = map(np.concatenate, zip(*labels, strict=True))
        background_count = _TOKENS_PER_CLASS * max(len(classes) // 2, 1)
        counts = [background_count] + [_TOKENS_PER_CLASS] * len(classes)
        rows = np.concatenate(
            [
                rng.permutation(np.flatnonzero(indices == index))[:count]
                for index, count in enumerate(counts, -1)
            ]
        )
        whitening = fit_whitening(tokens[rows].astype(np.float32))
        features = apply_affine(tokens[rows].astype(np.float32), whitening)
        targets = indices[rows, None] == np.arange(-1, len(classes))
        weights = np.float32(counts / targets.sum(axis=0).clip(min=1))
        part_weights = [
            fit_softmax(LabeledFeatures(features[mask], part_targets[rows][mask]), 2e-2)
            for mask in targets.T[1:]
        ]
        class_weights = fit_softmax(LabeledFeatures(features, targets * weights), 2e-3)
        return cls(classes, whitening, class_weights, part_weights)

    def make_tasks(
        self, view: View, tokens: np.ndarray, orientation_count: int, rng: np.random.Generator
    ) -> list[Task]:
        """Return a task for each of the probe's classes in `view`."""
        present = view.classes[~view.is_ignored]
        absent = rng.choice(self.classes, int(rng.random() < _ABSENT_FRACTION))
        if not (classes := [label for label in self.classes if label in [*present, *absent]]):
            return []
        features = apply_affine(tokens.astype(np.float32), self.whitening)
        # Users' classifiers differ in their fraction of background.
        logits = apply_affine(features, self.class_weights)
        logits[..., 0] += rng.normal(0, 0.5)
        probabilities = softmax(logits, axis=-1)
        sampler, tasks = RegionSampler.from_image(view.pixels, features[..., ::-1]), []
        for label in classes:
            index, mask = self.classes.index(label), view.classes == label
            parts = softmax(apply_affine(features, self.part_weights[index]), axis=-1)
            evidence = compute_evidence_fields(
                parts * probabilities[..., 1 + index, None], 1 - probabilities[..., :1]
            )
            tasks.append(
                Task(sampler, evidence, view.boxes[mask], view.is_ignored[mask], orientation_count)
            )
        return tasks


def _label_tokens(
    view: View, tokens: np.ndarray, classes: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's index in `classes`, which is negative for the rest, and its parts."""
    annotations = [
        Annotation(str(label), tuple(box), difficult=bool(is_ignored))
        for box, label, is_ignored in zip(view.boxes, view.classes, view.is_ignored, strict=True)
        if label in classes
    ]
    positions = get_token_positions(tokens, view.pixels.shape[1::-1])
    return label_positions(positions, annotations, list(map(str, classes)))[1:]
