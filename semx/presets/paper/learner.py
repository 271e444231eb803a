"""Training the paper's evidence: parts, and the counts of visual words in them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from semx.boxes import get_unit_extent
from semx.detection.model import EvidenceModel, ImageEvidence
from semx.errors import DataError
from semx.factors.errors import InvalidOptionError
from semx.factors.parts import PartLayout
from semx.features.base import Features
from semx.features.dog_sift import DogSift
from semx.features.pca import fit_pca
from semx.features.quantization.lookup import LookupMethod
from semx.presets.paper.part_mixture import assign_parts, fit_part_mixture
from semx.presets.paper.training_features import TrainingFeatures, is_inside_box
from semx.presets.paper.vote_evidence import VoteEvidence
from semx.presets.paper.word_counts import WordCounts, make_word_vectors
from semx.presets.paper.word_statistics import (
    BACKGROUND,
    ClusteredDescriptors,
    LabeledDescriptors,
    extend_codebook,
)
from semx.training.images import TrainingImage
from semx.training.training_set import TrainingSet
from semx.training.views import find_mirror_origins

# The principal components in a word. 24 were less accurate in cross-validation.
_WORD_DIMENSION = 40
# The approximate number of descriptors that the principal components are fitted to.
_PCA_SAMPLE_COUNT = 20_000
# The exponent of the pair factors in a model without word offsets, whose evidence is weaker.
_CLUSTER_PAIR_EXPONENT = 0.5
# Scales above the median object's size by this factor are skipped: their objects would be blurred.
_MAX_MEDIAN_ENLARGEMENT = 1.15
# A held-out crop is searched down to this fraction of its size. Smaller sizes take the most time.
_MIN_CROP_SEARCH_FRACTION = 0.5
# The votes of held-out images that stay in memory between calibration's passes. Each has 20 bytes.
_MAX_CACHED_VOTES = 25_000_000
_MIRROR_FACTORS = np.array([-1.0, 1.0])


@dataclass(frozen=True, eq=False)
class WordCountTrainer:
    """The ``paper`` preset's `EvidenceTrainer`.

    Attributes
    ----------
    projection : (131, d) float32, optional
        See `WordCounts`.
    descriptors : sequence of LabeledDescriptors
        One for each object scale that the objects reached.
    """

    training_set: TrainingSet
    extractor: DogSift
    word_radius: float
    lookup: LookupMethod
    layouts: Sequence[PartLayout]
    projection: np.ndarray | None
    descriptors: Sequence[LabeledDescriptors]
    _evidence_cache: dict[tuple[object, ...], VoteEvidence] = field(default_factory=dict)

    @classmethod
    def from_training_set(
        cls, training_set: TrainingSet, extractor: DogSift, word_radius: float, lookup: LookupMethod
    ) -> Self:
        """Extract the features of every image, fit each view's parts, and label the features."""
        if not (base_counts := get_base_word_counts(training_set)):
            extractor = _limit_scales(extractor, training_set.median_object_size)
        features = TrainingFeatures.from_training_set(training_set, extractor)
        if base_counts:
            projection, scale_count = base_counts.projection, len(base_counts.codebooks)
        else:
            projection, scale_count = _fit_projection(features), _count_scales(features)
        layouts = _fit_layouts(training_set, features)
        if projection is None:
            layouts = [layout.scale_precisions(_CLUSTER_PAIR_EXPONENT) for layout in layouts]
        else:
            # Evidence from votes is never negative, so a missing part needs no further penalty.
            # One on each edge would favor the views that have more edges per part.
            layouts = [
                replace(layout, missing_costs=np.zeros(len(layout.edges))) for layout in layouts
            ]
        descriptors = [
            _label_descriptors(training_set, features, layouts, projection, scale_index)
            for scale_index in range(scale_count)
        ]
        return cls(training_set, extractor, word_radius, lookup, layouts, projection, descriptors)

    def compute_held_out_evidence(
        self, evidence_model: EvidenceModel, image: TrainingImage, sizes: Sequence[float]
    ) -> ImageEvidence:
        if not image.has_background:
            min_size = min(_MIN_CROP_SEARCH_FRACTION * image.size, max(sizes))
            sizes = [size for size in sizes if size >= min_size]
        key = evidence_model, image, tuple(sizes)
        if key in self._evidence_cache:
            return self._evidence_cache[key]
        evidence = evidence_model.compute_evidence(image.load_pixels(), sizes)
        # The list is a snapshot, since other threads add to the cache.
        cached_vote_count = sum(item.vote_count for item in list(self._evidence_cache.values()))
        if isinstance(evidence, VoteEvidence) and cached_vote_count < _MAX_CACHED_VOTES:
            self._evidence_cache[key] = evidence
        return evidence

    def fit_evidence(self, fold_index: int | None) -> WordCounts:
        part_offsets = _compute_part_offsets(self.layouts)
        if base_counts := get_base_word_counts(self.training_set):
            codebooks = [
                extend_codebook(
                    base_counts.codebooks[scale_index],
                    base_counts.get_index(scale_index),
                    descriptors,
                    self.word_radius,
                    self.training_set.seed,
                )
                for scale_index, descriptors in enumerate(self.descriptors)
            ]
            base_offsets = base_counts.part_offsets
            part_offsets = np.append(base_offsets[:-1], base_offsets[-1] + part_offsets)
        else:
            held_out_images = self.training_set.get_held_out_images(fold_index)
            is_used = np.array([image not in held_out_images for image in self.training_set.images])
            codebooks = [clusters.build_codebook(is_used) for clusters in self._clusters]
        return WordCounts(
            self.extractor, self.lookup, tuple(codebooks), part_offsets, self.projection
        )

    @functools.cached_property
    def _clusters(self) -> list[ClusteredDescriptors]:
        """The words of each scale. All folds share them, since clustering takes the most time."""
        cluster_descriptors = functools.partial(
            ClusteredDescriptors.from_descriptors,
            word_radius=self.word_radius,
            seed=self.training_set.seed,
        )
        return list(
            self.training_set.workers.map(cluster_descriptors, self.descriptors, "Clustering")
        )


def get_base_word_counts(training_set: TrainingSet) -> WordCounts | None:
    """Return the evidence of the model that classes are added to, if there is one."""
    if training_set.base_model is None:
        return None
    if not isinstance(evidence := training_set.base_model.evidence, WordCounts):
        raise InvalidOptionError("WordCounting cannot add classes to another learner's model")
    return evidence


def _limit_scales(extractor: DogSift, median_object_size: float) -> DogSift:
    """Return `extractor` with its first object scale, and the others that the objects reach."""
    first_scale, *scales = extractor.object_scales
    scales = [scale for scale in scales if scale <= _MAX_MEDIAN_ENLARGEMENT * median_object_size]
    return replace(extractor, object_scales=(first_scale, *scales))


def _count_scales(features: TrainingFeatures) -> int:
    """Return the number of leading object scales at which some box contains a feature."""
    has_features = [
        any(is_inside_box(item.positions).any() for item in scale_features)
        for scale_features in zip(*features.objects.values(), strict=True)
    ]
    if not has_features[0]:
        raise DataError("the training objects are blank: no interest point lies in any box")
    return [*has_features, False].index(False)


def _fit_projection(features: TrainingFeatures) -> np.ndarray:
    """Return the affine map to the principal components of the objects' word vectors."""
    feature_sets = [item for items in features.objects.values() for item in items]
    stride = 1 + sum(map(len, feature_sets)) // _PCA_SAMPLE_COUNT
    sample = Features.concatenate([item[np.arange(0, len(item), stride)] for item in feature_sets])
    sample = Features.concatenate([sample, features.extractor.mirrored(sample)])
    vectors = make_word_vectors(sample.descriptors, sample.sizes)
    axes = fit_pca(vectors)[1][:, -_WORD_DIMENSION:]
    return np.vstack([axes, -vectors.mean(axis=0) @ axes], dtype=np.float32)


def _fit_layouts(training_set: TrainingSet, features: TrainingFeatures) -> list[PartLayout]:
    """Fit a part mixture for each view. A mirrored view gets the mirror image of its origin's."""

    def fit_layout(view_index: int) -> PartLayout:
        view = training_set.views[view_index]
        positions = np.concatenate(
            [
                scale_features.positions * (_MIRROR_FACTORS if member.is_mirrored else np.ones(2))
                for member in view.members
                for scale_features in features.objects[member.training_object]
            ]
        )
        offsets = positions[is_inside_box(positions)] * get_unit_extent(view.aspect)
        return fit_part_mixture(offsets, training_set.seed)

    origins = find_mirror_origins(training_set.views)
    distinct_origins = sorted(set(origins))
    results = training_set.workers.map(fit_layout, distinct_origins, "Fitting parts")
    layouts = dict(zip(distinct_origins, results, strict=True))
    return [
        layouts.get(view_index) or layouts[origin].scale_axes(_MIRROR_FACTORS)
        for view_index, origin in enumerate(origins)
    ]


def _compute_part_offsets(layouts: Sequence[PartLayout]) -> np.ndarray:
    """Return `WordCounts.part_offsets`. Each view has one more column, for its context part."""
    return np.cumsum([0, *(len(layout) + 1 for layout in layouts)])


def _label_descriptors(
    training_set: TrainingSet,
    features: TrainingFeatures,
    layouts: Sequence[PartLayout],
    projection: np.ndarray | None,
    scale_index: int,
) -> LabeledDescriptors:
    """Return the descriptors of one scale, each with its part and its offset from that part."""
    images, part_offsets = training_set.images, _compute_part_offsets(layouts)
    image_indices = {obj: index for index, image in enumerate(images) for obj in image.objects}
    groups, box_feature_counts = [], []

    def add_group(group: Features, columns: np.ndarray, offsets: np.ndarray, index: int) -> None:
        vectors = make_word_vectors(group.descriptors, group.sizes, projection)
        groups.append((vectors, columns, offsets.astype(np.float32), np.full(len(group), index)))

    for view, layout, first_column in zip(training_set.views, layouts, part_offsets, strict=False):
        for member in view.members:
            group = features.get_member_features(member, scale_index)
            positions = group.positions * get_unit_extent(view.aspect)
            parts, is_inside = assign_parts(layout, positions), is_inside_box(group.positions)
            columns = first_column + np.where(is_inside, parts, len(layout))
            offsets = positions - layout.means[parts]
            add_group(group, columns, offsets, image_indices[member.training_object])
            if is_inside.any():
                box_feature_counts.append(is_inside.sum())
    for image_index, image in enumerate(images):
        group = features.backgrounds[image][scale_index]
        add_group(group, np.full(len(group), BACKGROUND), np.zeros((len(group), 2)), image_index)
    class_indices = np.unique([view.label for view in training_set.views], return_inverse=True)[1]
    vectors, columns, offsets, group_indices = map(np.concatenate, zip(*groups, strict=True))
    return LabeledDescriptors(
        vectors,
        columns,
        offsets,
        group_indices,
        class_indices.repeat(np.diff(part_offsets)),
        float(np.mean(box_feature_counts or [1])),
    )
