"""Sampling and labeling the training tokens of the ``dinov2`` preset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from semx.boxes import contains_points, get_box_center, get_box_size
from semx.data.dataset import Annotation
from semx.features.dinov2 import Dinov2
from semx.presets.dinov2.orientation import Orientation
from semx.presets.dinov2.token_classifier import (
    COARSE_TOKEN_COUNT,
    FINE_TOKEN_COUNT,
    compute_ranking_features,
    select_token_count,
)
from semx.presets.dinov2.token_plan import TokenSamplingPlan, compute_box_weight
from semx.presets.grid.response_maps import PART_COUNT
from semx.training.images import TrainingImage

_BACKGROUND = -1
_IGNORED = -2
# The maximum repetitions of a background token, which balance the background against the objects.
_MAX_BACKGROUND_REPEATS = 4
# Two tokens of one image with a higher cosine similarity show the same material.
_MIN_NEIGHBOR_SIMILARITY = 0.6
# In a box with fewer tokens, every token shows part of the object.
_MIN_RELABELED_BOX_TOKENS = 30
# The number of similar tokens drawn for each token in a box. Each can change its label.
NEIGHBOR_SAMPLE_COUNT = 2
# The number of an image's tokens that the neighbors are drawn from, which bounds the time.
_NEIGHBOR_POOL_SIZE = 1500


@dataclass(frozen=True, eq=False)
class TokenSample:
    """The training data from one image.

    Attributes
    ----------
    tokens : (n, d) float16
    view_indices : (n,) int64
        The view of each token, or -1 for background.
    part_targets : (n, 9) float32
        The soft assignment of each token to the parts.
    is_present : (classes,) bool
        Whether the image contains each class. It is the target for `ranking_features`.
    patch_tokens, class_token
        The network's output. `patch_tokens` is empty unless the task keeps it.
    retracted : TokenSample, optional
        For a corrected image, the sample under its previous annotations.
    """

    tokens: np.ndarray
    view_indices: np.ndarray
    part_targets: np.ndarray
    ranking_features: np.ndarray
    is_present: np.ndarray
    patch_tokens: np.ndarray
    class_token: np.ndarray
    retracted: TokenSample | None = None


def sample_tokens(
    network: Dinov2, plan: TokenSamplingPlan, task: tuple[TrainingImage, int, bool]
) -> TokenSample:
    """Extract and sample the tokens of an image. `task` is (image, index, keep_tokens)."""
    image, image_index, keep_tokens = task
    size_ratio = 1 / plan.min_size_fraction if image.objects else np.inf
    token_count = min(select_token_count(size_ratio, plan.fine_token_count), plan.fine_token_count)
    pixels, image_size = image.load_pixels(), (image.width, image.height)
    first_token_count = plan.fine_token_count if plan.augment else token_count
    patch_tokens, class_token = network.extract_tokens(pixels, first_token_count)
    ranking_features = compute_ranking_features(patch_tokens, class_token)
    passes = [(patch_tokens, Orientation())]
    if plan.augment:
        orientation = Orientation(is_mirrored=plan.mirror)
        coarse_patch_tokens, coarse_class_token = network.extract_tokens(
            orientation.transform_image(pixels),
            plan.fine_token_count * COARSE_TOKEN_COUNT / FINE_TOKEN_COUNT,
        )
        passes.append((coarse_patch_tokens, orientation))
        # The ranking stage is trained at the resolution that classification uses.
        if token_count == COARSE_TOKEN_COUNT:
            ranking_features = compute_ranking_features(coarse_patch_tokens, coarse_class_token)
    if plan.rotate:
        orientation = Orientation(quarter_turns=1 + 2 * (image_index % 2))
        rotated_image = orientation.transform_image(pixels)
        passes.append((network.extract_tokens(rotated_image, first_token_count)[0], orientation))

    def make_sample(annotations: Sequence[Annotation]) -> TokenSample:
        rng = np.random.default_rng([plan.seed, image_index])
        # A separate generator gives both samples of a corrected image the same negatives.
        (sign_rng,) = rng.spawn(1)
        batches = [
            _sample_labeled_tokens(
                tokens, *orientation.transform_annotations(image_size, annotations), plan, rng
            )
            for tokens, orientation in passes
        ]
        batches.append(
            _make_random_sign_negatives(patch_tokens, plan.random_sign_token_count, sign_rng)
        )
        tokens, view_indices, part_targets = map(np.concatenate, zip(*batches, strict=True))
        labels = [annotation.label for annotation in annotations if not annotation.difficult]
        return TokenSample(
            tokens,
            view_indices,
            part_targets,
            ranking_features,
            np.isin(plan.labels, labels),
            patch_tokens if keep_tokens else patch_tokens[:0].copy(),
            class_token,
        )

    sample = make_sample(image.annotations)
    if image.previous_annotations is None:
        return sample
    return replace(sample, retracted=make_sample(image.previous_annotations))


def _make_random_sign_negatives(
    patch_tokens: np.ndarray, token_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return tokens with random signs, labeled as background.

    They represent content outside the training distribution, whose class is otherwise arbitrary.
    """
    tokens = rng.choice(patch_tokens.reshape(-1, patch_tokens.shape[2]), token_count)
    tokens *= rng.choice(np.array([-1, 1], tokens.dtype), tokens.shape)
    return (
        tokens,
        np.full(token_count, _BACKGROUND),
        np.zeros((token_count, PART_COUNT), np.float32),
    )


def _sample_labeled_tokens(
    patch_tokens: np.ndarray,
    image_size: tuple[int, int],
    annotations: Sequence[Annotation],
    plan: TokenSamplingPlan,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a sample of `patch_tokens`, with each token's view index and part targets."""
    positions = get_token_positions(patch_tokens, image_size)
    box_indices, view_indices, part_targets = label_positions(positions, annotations, plan.labels)
    tokens = patch_tokens.reshape(len(positions), -1)
    rows_by_box, center_similarities = [np.empty(0, int)], np.full(len(positions), np.inf)
    for box_index in np.unique(box_indices[view_indices >= 0]):
        rows = rng.permutation(np.flatnonzero(box_indices == box_index))
        if plan.relabel and len(rows) >= _MIN_RELABELED_BOX_TOKENS:
            center_token = (part_targets[rows, PART_COUNT // 2] + 1e-6) @ tokens[rows]
            center_similarities[rows] = _normalize_rows(tokens[rows]) @ _normalize_rows(
                center_token
            )
        sample_size = plan.tokens_per_object[view_indices[rows[0]]] * compute_box_weight(len(rows))
        rows_by_box.append(np.resize(rows, int(sample_size + rng.random())))
    object_rows = np.concatenate(rows_by_box)
    background_rows = rng.permutation(np.flatnonzero(box_indices == _BACKGROUND))
    background_rows = np.resize(
        background_rows,
        min(plan.background_token_count, _MAX_BACKGROUND_REPEATS * len(background_rows)),
    )
    label_rows = np.append(
        background_rows,
        _select_label_rows(tokens, view_indices, center_similarities, object_rows, rng),
    )
    sampled_tokens = tokens[np.append(background_rows, object_rows)]
    return sampled_tokens, view_indices[label_rows], part_targets[label_rows]


def get_token_positions(patch_tokens: np.ndarray, image_size: tuple[int, ...]) -> np.ndarray:
    """Return the (n, 2) centers of (rows, columns, d) tokens, in an image of (width, height)."""
    row_count, column_count = patch_tokens.shape[:2]
    grid = np.stack(np.meshgrid(range(column_count), range(row_count)), axis=-1).reshape(-1, 2)
    return (grid + 0.5) * np.divide(image_size, (column_count, row_count))


def label_positions(
    positions: np.ndarray, annotations: Sequence[Annotation], labels: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the box index, view index and part targets of each of the (n, 2) `positions`."""
    box_indices, view_indices = np.full((2, len(positions)), _BACKGROUND)
    part_targets = np.zeros((len(positions), PART_COUNT), np.float32)
    # A position belongs to the smallest box that contains it, which is usually in front.
    annotations = sorted(annotations, key=lambda annotation: -get_box_size(annotation.box))
    for box_index, annotation in enumerate(annotations):
        is_inside = contains_points(annotation.box, positions)
        # A box smaller than a patch still gets the nearest token.
        is_inside[np.abs(positions - get_box_center(annotation.box)).sum(axis=1).argmin()] = True
        box_indices[is_inside] = box_index
        view_indices[is_inside] = (
            _IGNORED if annotation.difficult else labels.index(annotation.label)
        )
        part_targets[is_inside] = _compute_part_targets(
            positions[is_inside], np.array(annotation.box)
        )
    return box_indices, view_indices, part_targets


def _select_label_rows(
    tokens: np.ndarray,
    view_indices: np.ndarray,
    center_similarities: np.ndarray,
    object_rows: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the row whose label each of `object_rows` takes: the same row, or a similar token's.

    A box also contains background, which continues outside it. A token must be more similar to
    its neighbor than to the center of its box, since unannotated objects may be outside too.
    """
    pool_rows = rng.permutation(np.flatnonzero(view_indices != _IGNORED))[:_NEIGHBOR_POOL_SIZE]
    if len(np.unique(view_indices[pool_rows])) < 2:
        return object_rows
    distinct_rows, inverse_indices = np.unique(object_rows, return_inverse=True)
    similarities = _normalize_rows(tokens[distinct_rows]) @ _normalize_rows(tokens[pool_rows]).T
    thresholds = np.maximum(center_similarities[distinct_rows], _MIN_NEIGHBOR_SIMILARITY)
    is_neighbor = similarities > thresholds[:, None]
    # The appended entry keeps the index valid for a last token without neighbors.
    neighbor_rows = np.append(pool_rows[is_neighbor.nonzero()[1]], 0)
    neighbor_counts = is_neighbor.sum(axis=1)
    neighbor_starts = (neighbor_counts.cumsum() - neighbor_counts)[inverse_indices]
    neighbor_counts, label_rows = neighbor_counts[inverse_indices], object_rows
    for _ in range(NEIGHBOR_SAMPLE_COUNT):
        offsets = (rng.random(len(object_rows)) * neighbor_counts).astype(int)
        drawn_rows = neighbor_rows[neighbor_starts + offsets]
        has_other_label = view_indices[drawn_rows] != view_indices[object_rows]
        label_rows = np.where((neighbor_counts > 0) & has_other_label, drawn_rows, label_rows)
    return label_rows


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)


def _compute_part_targets(positions: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Assign each of the (n, 2) `positions` bilinearly to the four nearest parts of `box`."""
    grid_positions = ((positions - box[:2]) / (box[2:] - box[:2]) * 3 - 0.5).clip(0, 2)
    x_weights, y_weights = (1 - np.abs(grid_positions.T[:, :, None] - np.arange(3))).clip(min=0)
    return (y_weights[:, :, None] * x_weights[:, None]).reshape(-1, PART_COUNT)
