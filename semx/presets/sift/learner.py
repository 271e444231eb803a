"""Training the ``sift`` preset: a vocabulary, and ridge regression on the tokens of windows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from semx.boxes import Box
from semx.factors.errors import InvalidOptionError
from semx.features.dense_sift import DESCRIPTOR_SIZE
from semx.presets.grid.cell_weights import make_cell_weights
from semx.presets.grid.part_grid import DenseFeatures
from semx.presets.grid.response_maps import PART_COUNT
from semx.presets.grid.settings import GridSettings
from semx.presets.grid.trainer import GridTrainer, get_base_classifier
from semx.presets.sift.fisher_vectors import FisherVocabulary, count_usable_scales
from semx.presets.sift.float16 import to_float16, to_float32
from semx.presets.sift.ridge import NEGATIVE, OMITTED, DualRidge
from semx.presets.sift.templates import MIRRORED_PARTS, TemplateClassifier
from semx.presets.sift.vocabulary import learn_vocabulary
from semx.presets.sift.window_sampling import TrainingWindows, sample_training_windows
from semx.presets.sift.windows import sample_descriptors
from semx.training.images import TrainingImage
from semx.training.training_set import TrainingSet
from semx.training.views import ViewGroup, assign_to_views, find_mirror_origins

# The objects whose descriptors train the vocabulary. k-means would not use more.
_VOCABULARY_OBJECT_COUNT = 100
# An object this many times the median size still gets all of the vocabulary's scales.
_SCALE_COUNT_MARGIN = 0.85
# The dual solution is quadratic in the windows, so views are added in batches of this many objects.
_OBJECTS_PER_BATCH = 2400
# Several views must fit in one batch.
_MAX_OBJECTS_PER_VIEW = 400
# A template's target on the other views of its class, whose appearance is similar.
_SAME_CLASS_TARGET = 0.5
# After an update, the replay buffer has at most this many more rows than there are templates.
_MAX_EXTRA_REPLAY_ROWS = 64
# The weight of a corrected image's windows, which must outweigh their previous targets.
_CORRECTION_WEIGHT = 4
# The center of a box shows the object, whereas its corners often show background.
_PART_PRIOR_VARIANCES = np.array([2, 3, 2, 3, 5, 3, 2, 3, 2], np.float32) / 3

_GRID_SETTINGS = GridSettings(
    default_weights=make_cell_weights(matching_weight=15, other_weight=0, context_weight=0),
    min_object_count=0,
    mining_round_count=2,
    peaks_per_object=0,
    # The templates are fitted to be summed. Reweighting them lowers the accuracy.
    fit_interior_cells=False,
    # Inaccurate templates miss many objects. Those boxes, compared with negatives selected for a
    # high score, would make the score appear uninformative.
    fit_jittered_boxes=False,
    # A fixed penalty would outweigh the responses of inaccurate templates.
    scale_aspect_penalty=True,
    # The templates respond to an object's surroundings, which crops lack.
    regress_boxes_on_crops=False,
    # The ridge regression has already weighted the nine parts, on far more data.
    part_groups=(0, 0, 0, 0, 0, 0, 0, 0, 0, 1),
)

type _FoldClassifiers = dict[int | None, TemplateClassifier]


@dataclass(frozen=True)
class TemplateLearner:
    """The `EvidenceLearner` of the ``sift`` preset.

    Parameters
    ----------
    word_count : int
        The number of visual words, which must be even.
    dimension : int
        The size of a projected descriptor. A token has ``2 * word_count * dimension + 64``
        components.
    """

    word_count: int = 96
    dimension: int = 48

    def __post_init__(self) -> None:
        word_count, dimension = self.word_count, self.dimension
        if not (isinstance(word_count, int) and word_count >= 4 and word_count % 2 == 0):
            raise InvalidOptionError(
                f"word_count must be an even integer of at least 4, got {word_count!r}"
            )
        if not (isinstance(dimension, int) and 1 <= dimension <= DESCRIPTOR_SIZE):
            raise InvalidOptionError(
                f"dimension must be an integer from 1 to {DESCRIPTOR_SIZE}, got {dimension!r}"
            )

    def create_trainer(self, training_set: TrainingSet) -> GridTrainer:
        """Fit the templates on all images and without each fold. Mirrored views share one."""
        base_classifier = get_base_classifier(training_set, TemplateClassifier)
        base_classifier = base_classifier or self._make_empty_classifier(training_set)
        classifiers = dict.fromkeys([None, *range(len(training_set.folds))], base_classifier)
        origins = np.array(find_mirror_origins(training_set.views))
        distinct_origins, origin_indices = np.unique(origins, return_inverse=True)
        views = [
            _subsample_view(training_set.views[index], training_set.seed)
            for index in distinct_origins
        ]
        views = _group_by_base_template(base_classifier, training_set) + views
        batch_indices = np.cumsum([len(view.members) for view in views]) // _OBJECTS_PER_BATCH
        for batch_index in np.unique(batch_indices):
            batch = np.flatnonzero(batch_indices == batch_index)
            classifiers = _fit_templates(classifiers, views, batch, training_set)
        template_indices = np.append(
            base_classifier.template_indices, len(base_classifier.part_weights) + origin_indices
        )
        is_mirrored = np.append(base_classifier.is_mirrored, origins != np.arange(len(origins)))
        classifiers = {
            fold_index: replace(
                classifier, template_indices=template_indices, is_mirrored=is_mirrored
            )
            for fold_index, classifier in classifiers.items()
        }
        return GridTrainer.from_classifiers(
            training_set, classifiers, _GRID_SETTINGS, _compute_features
        )

    def _make_empty_classifier(self, training_set: TrainingSet) -> TemplateClassifier:
        """Learn the vocabulary, and return a classifier without templates."""
        scale_count = count_usable_scales(_SCALE_COUNT_MARGIN * training_set.median_object_size)
        descriptors = _sample_vocabulary_descriptors(training_set, scale_count)
        vocabulary = learn_vocabulary(
            descriptors, self.word_count, self.dimension, scale_count, training_set.seed
        )
        empty_windows = np.empty((0, PART_COUNT, vocabulary.token_size), np.float16)
        return TemplateClassifier(
            vocabulary=vocabulary,
            mean_token=np.zeros(vocabulary.token_size, np.float32),
            part_weights=empty_windows,
            ranking_weights=empty_windows[:, 0],
            template_indices=np.empty(0, int),
            is_mirrored=np.empty(0, bool),
            replay_buffer=empty_windows,
        )


def _sample_vocabulary_descriptors(training_set: TrainingSet, scale_count: int) -> np.ndarray:
    """Return the descriptors of a random sample of objects, reading each image once."""
    objects = [(image, obj.box) for image in training_set.images for obj in image.objects]
    rows = np.random.default_rng(training_set.seed).permutation(len(objects))
    objects = [objects[row] for row in rows[:_VOCABULARY_OBJECT_COUNT]]
    boxes_by_image: dict[TrainingImage, list[Box]] = {}
    for image, box in objects:
        boxes_by_image.setdefault(image, []).append(box)
    results = training_set.workers.distribute(
        functools.partial(sample_descriptors, scale_count),
        list(boxes_by_image.items()),
        "Learning words",
    )
    descriptors_by_image = dict(zip(boxes_by_image, map(iter, results), strict=True))
    return np.concatenate([next(descriptors_by_image[image]) for image, _ in objects])


def _compute_features(
    classifier: TemplateClassifier, image: TrainingImage, sizes: Sequence[float]
) -> DenseFeatures:
    return classifier.compute_features(image.load_pixels(), sizes)


def _subsample_view(view: ViewGroup, seed: int) -> ViewGroup:
    rows = np.random.default_rng(seed).permutation(len(view.members))[:_MAX_OBJECTS_PER_VIEW]
    return replace(view, members=tuple(view.members[row] for row in sorted(rows)))


def _group_by_base_template(
    classifier: TemplateClassifier, training_set: TrainingSet
) -> list[ViewGroup]:
    """Return the new objects for each template of the base model, if there is one."""
    if training_set.base_model is None:
        return []
    views = assign_to_views(training_set.images, training_set.base_model.views)
    groups = [ViewGroup("", "", (), 1.0)] * len(classifier.part_weights)
    for view, index in zip(views, classifier.template_indices, strict=True):
        groups[index] = replace(view, members=groups[index].members + view.members)
    return [_subsample_view(group, training_set.seed) for group in groups]


def _fit_templates(
    classifiers: _FoldClassifiers,
    views: Sequence[ViewGroup],
    batch: np.ndarray,
    training_set: TrainingSet,
) -> _FoldClassifiers:
    """Return each fold's classifier with its templates fitted to the members of a batch of views.

    `views` has an entry for each template, and `batch` is a range of indices into it. Those beyond
    the classifiers' templates add templates.
    """
    full_classifier = classifiers[None]
    vocabulary, previous_count = full_classifier.vocabulary, len(full_classifier.part_weights)
    windows = sample_training_windows(vocabulary, [views[index] for index in batch], training_set)
    tokens, images = windows.tokens, windows.images
    if not len(tokens):
        return classifiers
    view_indices = np.where(windows.view_indices < 0, NEGATIVE, windows.view_indices + batch[0])
    mean_token = (
        full_classifier.mean_token if previous_count else _compute_mean_token(vocabulary, windows)
    )
    for window, view_index in zip(tokens, view_indices, strict=True):
        values = to_float32(window) - mean_token
        if training_set.mirror and 0 <= view_index < previous_count:
            values = _orient_window(values, full_classifier.part_weights[view_index], vocabulary)
        window[:] = to_float16(values)
    ranking_ridge = DualRidge.from_features(_average_parts(tokens))
    part_ridge = DualRidge.from_features(
        tokens.reshape(len(tokens), -1), _PART_PRIOR_VARIANCES.repeat(tokens.shape[2])
    )
    window_shape, feature_count = tokens.shape[1:], part_ridge.features.shape[1]
    labels = np.array([view.label for view in views[: max(previous_count, batch[-1] + 1)]])
    is_corrected = np.array([image.previous_annotations is not None for image in images])
    replay_rows = np.concatenate(
        [
            full_classifier.replay_buffer.reshape(-1, feature_count),
            # The replay buffer already represents the images that are corrected.
            part_ridge.build_replay_buffer(np.where(is_corrected, OMITTED, view_indices)),
        ]
    )
    if training_set.base_model and len(replay_rows) > len(labels) + _MAX_EXTRA_REPLAY_ROWS:
        replay_ridge = DualRidge.from_features(replay_rows, part_ridge.prior_variances)
        replay_rows = replay_ridge.compress_samples(len(labels) + _MAX_EXTRA_REPLAY_ROWS)

    view_targets = np.where(
        np.eye(len(labels)), 1, _SAME_CLASS_TARGET * (labels[:, None] == labels)
    )
    targets = view_targets[view_indices] * (view_indices != NEGATIVE)[:, None]

    def fit_fold(fold_index: int | None) -> TemplateClassifier:
        classifier = classifiers[fold_index]
        held_out_images = training_set.get_held_out_images(fold_index)
        sample_weights = np.where(is_corrected, _CORRECTION_WEIGHT, 1)
        sample_weights *= [image not in held_out_images for image in images]
        part_weights = part_ridge.solve(
            targets,
            sample_weights,
            classifier.part_weights.reshape(-1, feature_count),
            classifier.replay_buffer.reshape(-1, feature_count),
        )
        ranking_weights = ranking_ridge.solve(
            targets,
            sample_weights,
            classifier.ranking_weights,
            _average_parts(classifier.replay_buffer),
        )
        return replace(
            classifier,
            mean_token=mean_token,
            part_weights=part_weights.reshape(-1, *window_shape),
            ranking_weights=ranking_weights,
            replay_buffer=replay_rows.reshape(-1, *window_shape),
        )

    results = training_set.workers.map(fit_fold, list(classifiers), "Fitting templates")
    return dict(zip(classifiers, results, strict=True))


def _orient_window(
    window: np.ndarray, template: np.ndarray, vocabulary: FisherVocabulary
) -> np.ndarray:
    """Return the float32 `window` or its mirror image, whichever `template` scores higher."""
    weights = to_float32(template)
    mirrored_window = vocabulary.mirror_tokens(window[MIRRORED_PARTS])
    return max(window, mirrored_window, key=lambda tokens: np.vdot(tokens, weights))


def _compute_mean_token(vocabulary: FisherVocabulary, windows: TrainingWindows) -> np.ndarray:
    """Return the mirror-symmetric mean token of the negatives, so that background responds with 0.

    Without negatives, the mean is over all windows.
    """
    is_negative = windows.view_indices == NEGATIVE
    rows = np.flatnonzero(is_negative) if is_negative.any() else range(len(is_negative))
    mean_token = np.mean([to_float32(windows.tokens[row]).mean(axis=0) for row in rows], axis=0)
    return (mean_token + vocabulary.mirror_tokens(mean_token)) / 2


def _average_parts(tokens: np.ndarray) -> np.ndarray:
    """Reduce (n, 9, token size) float16 `tokens` to the mean token of each window."""
    mean_tokens = [to_float16(to_float32(window).mean(axis=0)) for window in tokens]
    return np.array(mean_tokens, np.float16).reshape(-1, tokens.shape[2])
