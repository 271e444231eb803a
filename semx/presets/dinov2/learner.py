"""Training the ``dinov2`` preset: softmax regressions from a token to its class and its part."""

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from semx.features.dinov2 import Dinov2
from semx.features.pca import fit_whitening
from semx.presets.dinov2.box_training import TokenTrainer
from semx.presets.dinov2.classifier_fitting import fit_classifier, update_classifier
from semx.presets.dinov2.orientation import is_viewed_from_above
from semx.presets.dinov2.token_classifier import (
    FINE_TOKEN_COUNT,
    MAX_FINE_TOKEN_COUNT,
    TokenClassifier,
    TokenFeatures,
)
from semx.presets.dinov2.token_plan import TokenSamplingPlan
from semx.presets.dinov2.token_sampling import sample_tokens
from semx.presets.grid.cell_weights import make_cell_weights
from semx.presets.grid.settings import GridSettings
from semx.presets.grid.trainer import GridTrainer, get_base_classifier
from semx.training.images import TrainingImage
from semx.training.training_set import TrainingSet

# The tokens across a mean object of the smallest class: about one for each column of parts.
_SMALLEST_CLASS_TOKENS_PER_SIDE = 2.8
# The tokens across the median object of all classes, which is enough to separate its parts.
_MEDIAN_OBJECT_TOKENS_PER_SIDE = 4.8
# Above this many tokens time matters more, and the box refinement's pixels supply the precision.
_MAX_ECONOMICAL_TOKEN_COUNT = 1536
# The tokens across a mean object of the smallest class, at any cost.
_MIN_TOKENS_PER_SIDE = 2.5
# The tokens of the images that fine-tune the box refinement, at about 2 kB each.
_MAX_TUNING_TOKEN_COUNT = 300_000

_GRID_SETTINGS = GridSettings(
    default_weights=make_cell_weights(matching_weight=1.2, other_weight=0.05, context_weight=-0.12),
    # With fewer objects the weights overfit, and select boxes that cover half an object.
    min_object_count=40,
    # Every weight is fitted, so each round finds new types of false positives, more so in crowds.
    mining_round_count=4,
    peaks_per_object=15,
    fit_interior_cells=True,
    fit_jittered_boxes=True,
    scale_aspect_penalty=False,
    regress_boxes_on_crops=True,
    # One weight for each row of parts, and one for the context.
    part_groups=(0, 0, 0, 1, 1, 1, 2, 2, 2, 3),
)


@dataclass(frozen=True)
class TokenLearner:
    """The `EvidenceLearner` of the ``dinov2`` preset, on the tokens of `network`.

    With `rotate`, training also uses rotated images. None selects that for views from above.
    """

    network: Dinov2 = field(default_factory=Dinov2)
    rotate: bool | None = None

    def create_trainer(self, training_set: TrainingSet) -> TokenTrainer:
        """Sample tokens, and fit a classifier on all images and one without each fold."""
        images, workers = training_set.images, training_set.workers
        base_classifier = get_base_classifier(training_set, TokenClassifier)
        network = (base_classifier or self).network.pin_weights()
        fine_token_count = max(
            _select_fine_token_count(training_set),
            base_classifier.fine_token_count if base_classifier else 0,
        )
        rotate = base_classifier.is_rotation_invariant if base_classifier else self.rotate
        if rotate is None:
            # Classes that a mirror image changes, such as arrows, may depend on rotation too.
            rotate = training_set.mirror and is_viewed_from_above(images, network)
        plan = TokenSamplingPlan.from_training_set(
            training_set,
            fine_token_count,
            rotate,
            base_classifier.replay_buffer if base_classifier else None,
        )
        tuning_images = _select_tuning_images(training_set, fine_token_count)
        kept_images = set(tuning_images).union(*training_set.folds)
        tasks = [(image, index, image in kept_images) for index, image in enumerate(images)]
        sample_image = functools.partial(sample_tokens, network, plan)
        samples = dict(
            zip(images, workers.distribute(sample_image, tasks, "Extracting features"), strict=True)
        )
        if base_classifier:
            whitening = base_classifier.whitening
        else:
            token_sets = [sample.tokens for sample in samples.values()]
            whitening = fit_whitening(np.concatenate(token_sets, dtype=np.float32))

        def fit_fold(fold_index: int | None) -> TokenClassifier:
            excluded_images = training_set.get_held_out_images(fold_index)
            fold_samples = [samples[image] for image in images if image not in excluded_images]
            if base_classifier:
                return update_classifier(base_classifier, fold_samples, plan)
            classifier = fit_classifier(fold_samples, network, fine_token_count, whitening)
            return replace(classifier, is_rotation_invariant=plan.rotate)

        def get_features(classifier: TokenClassifier, image: TrainingImage) -> TokenFeatures:
            sample, image_size = samples[image], np.array([image.width, image.height], float)
            tokens = sample.patch_tokens, sample.class_token
            return TokenFeatures(classifier, *tokens, image_size, image.load_pixels)

        fold_indices = [None, *range(len(training_set.folds))]
        classifiers = dict(
            zip(fold_indices, workers.map(fit_fold, fold_indices, "Fitting parts"), strict=True)
        )
        grid_trainer = GridTrainer.from_classifiers(
            training_set,
            classifiers,
            _GRID_SETTINGS,
            lambda classifier, image, sizes: get_features(classifier, image),
        )
        return TokenTrainer.from_grid_trainer(
            grid_trainer, training_set, tuning_images, get_features
        )


def _select_tuning_images(training_set: TrainingSet, token_count: float) -> list[TrainingImage]:
    """Return the scenes on which to fine-tune the box refinement. Crops show no box edges."""
    if not training_set.folds:
        return []
    scenes = [
        image
        for image in training_set.images
        if image.has_background and image.objects and not image.is_synthetic
    ]
    rows = np.random.default_rng(training_set.seed).permutation(len(scenes))
    return [scenes[row] for row in rows[: math.ceil(_MAX_TUNING_TOKEN_COUNT / token_count)]]


def _select_fine_token_count(training_set: TrainingSet) -> float:
    """Return the number of tokens per image that resolves the training objects."""
    max_size_ratio = max(np.exp(-prior.mean[2]) for prior in training_set.all_priors)
    median_size_ratio = np.median(
        [image.size / obj.size for image in training_set.all_images for obj in image.objects] or 1
    )
    tokens_per_side = max(
        _SMALLEST_CLASS_TOKENS_PER_SIDE * max_size_ratio,
        _MEDIAN_OBJECT_TOKENS_PER_SIDE * median_size_ratio,
    )
    token_count = max(
        min(tokens_per_side**2, _MAX_ECONOMICAL_TOKEN_COUNT),
        (_MIN_TOKENS_PER_SIDE * max_size_ratio) ** 2,
    )
    # Rounding to half octaves lets similar training sets share cached features.
    half_octaves = max(round(2 * np.log2(token_count / FINE_TOKEN_COUNT)), 0)
    return min(FINE_TOKEN_COUNT * 2 ** (half_octaves / 2), MAX_FINE_TOKEN_COUNT)
