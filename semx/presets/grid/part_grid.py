"""Part evidence from dense features: a 3x3 grid of parts, and a ring of context around it.

A preset supplies response maps with one channel per part. Each part's evidence is a linear
function of the mean responses in the 5x5 cells that cover a box and its ring.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np

from semx.boxes import Box, get_box_center, get_box_extent, get_box_size, get_edge_scales
from semx.detection.model import ShapeView, scale_resolution
from semx.factors.parts import Candidates, PartLayout
from semx.factors.structures import build_structure_edges
from semx.features.pca import apply_affine
from semx.presets.grid.response_maps import CELL_COUNT, PART_COUNT, ResponseMap
from semx.refinement.network import RefinementNetwork
from semx.refinement.refiner import ImageRefiner, RegionFeatures

# The context part follows the nine grid parts in the graph.
CONTEXT_PART = PART_COUNT
NODE_COUNT = PART_COUNT + 1
# Each cell's response in each channel, the box's relative size, and its aspect penalty.
BOX_FEATURE_COUNT = CELL_COUNT * PART_COUNT + 2
# The part that each of the 5x5 cells contributes to.
CELL_PARTS = np.pad(np.arange(PART_COUNT).reshape(3, 3), 1, constant_values=CONTEXT_PART).ravel()
_CELL_TO_PART_MATRIX = np.eye(NODE_COUNT)[CELL_PARTS].T
_GRID_OFFSETS = np.stack(np.meshgrid([-1, 0, 1], [-1, 0, 1]), axis=-1).reshape(-1, 2)
_PART_MEANS = np.vstack([_GRID_OFFSETS / 3, [0, 0]])
# The spacing of a part's 3x3 candidates, in box sides. They evenly cover the part's cell.
_CANDIDATE_SPACING = 1 / 9
# The searched aspect ratios are half an octave apart.
_LOG_ASPECT_STEP = math.log(2) / 2
# The searched log aspect ratios are within this many standard deviations of the view's.
_ASPECT_RANGE_STD = 2.0
# A searched box may exceed a side of the image by this factor, and is then clipped to it.
_MAX_OVERHANG = 1.2
# The log size ratio is clipped to this range, so that good evidence can outweigh the size prior.
_LOG_SIZE_RATIO_RANGE = (-1.5, 0.75)
# Bounds the time of peak selection on large images.
_MAX_PEAKS_PER_MAP = 5000
# Box regression moves an edge by at most this fraction of a side, so that boxes cannot invert.
_MAX_REGRESSION_OFFSET = 0.4


def make_grid_layout() -> PartLayout:
    """Return nine parts on a unit box, and a context part joined to the corners and the center."""
    # A square grid has several Delaunay triangulations. Moving its corners outward selects a
    # symmetric one.
    perturbed_points = _GRID_OFFSETS * (1 + 0.01 * np.abs(_GRID_OFFSETS).prod(axis=1))[:, None]
    grid_edges = build_structure_edges("delaunay", perturbed_points)
    edges = np.vstack([grid_edges, [(part, CONTEXT_PART) for part in (0, 2, 4, 6, 8)]])
    covariances = np.tile(np.eye(2) / 6**2, (NODE_COUNT, 1, 1))
    return PartLayout(
        _PART_MEANS, covariances, edges, covariances[edges].sum(axis=1), np.ones(len(edges))
    )


@dataclass(frozen=True, eq=False)
class CellWeights:
    """The linear map from cell responses to part evidence. All classes share it.

    Attributes
    ----------
    weights : (25, 9) float32
        The weight of each cell's mean response in each channel.
    size_weight : float
        The weight of a box's log size relative to its class's. Small boxes are more numerous, so
        a smaller fraction of them are objects.
    aspect_penalty_weight : float
        The weight of the aspect penalty. It and `size_weight` apply to the context part.
    part_weights, missing_costs : (10,) float64
        A candidate's log evidence is ``part_weights * weighted_response + missing_costs``.
    regression_weights : (228, 4) float32
        From the box features and a constant to the offsets of a box's edges, in box sides.
    """

    weights: np.ndarray
    size_weight: float
    aspect_penalty_weight: float
    part_weights: np.ndarray
    missing_costs: np.ndarray
    regression_weights: np.ndarray


class DenseFeatures(Protocol):
    """The dense features of one image, bound to a `PartClassifier`."""

    def compute_view_scores(self) -> np.ndarray:
        """Return the bag-of-words score of each view, for the ranking stage."""

    def compute_response_maps(self, views: dict[int, ShapeView]) -> list[Sequence[ResponseMap]]:
        """Return the response maps of each of `views`, by descending object size."""


class PartClassifier(Protocol):
    """The trained map from dense features to part responses. Its dataclass fields are stored."""

    @property
    def view_count(self) -> int:
        """The number of views that the classifier has weights for."""

    def compute_features(
        self, image: np.ndarray, sizes: Sequence[float], tile_ratio: float = 1.0
    ) -> DenseFeatures:
        """Extract features. The parameters are those of `EvidenceModel.compute_evidence`."""


@dataclass(frozen=True, eq=False)
class GridEvidence:
    """The `EvidenceModel` of the dense presets.

    Attributes
    ----------
    box_statistics : (views, 2) float64
        For each view, the standard deviation of its boxes' log aspect ratios, and the mean log
        ratio of its class's box sizes to their image sizes.
    refinement_network : RefinementNetwork, optional
        It needs a classifier whose features are `RegionFeatures`.
    """

    classifier: PartClassifier
    cell_weights: CellWeights
    box_statistics: np.ndarray
    refinement_network: RefinementNetwork | None = None

    @property
    def part_counts(self) -> list[int]:
        return [NODE_COUNT] * len(self.box_statistics)

    def scale_resolution(self, factor: float) -> GridEvidence | None:
        classifier = scale_resolution(self.classifier, factor)
        return replace(self, classifier=classifier) if classifier else None

    def compute_evidence(
        self, image: np.ndarray, sizes: Sequence[float], tile_ratio: float = 1.0
    ) -> GridImageEvidence:
        # Training measured the sizes relative to a tile, not to the whole image.
        model = replace(self, box_statistics=self.box_statistics - (0, math.log(tile_ratio)))
        return GridImageEvidence(model, self.classifier.compute_features(image, sizes, tile_ratio))


@dataclass(frozen=True, eq=False)
class GridImageEvidence:
    """The `ImageEvidence` of the dense presets."""

    model: GridEvidence
    features: DenseFeatures

    def make_refiner(self) -> ImageRefiner | None:
        if (network := self.model.refinement_network) is None:
            return None
        return ImageRefiner(network, cast(RegionFeatures, self.features))

    def compute_view_scores(self) -> np.ndarray:
        return self.features.compute_view_scores()

    def compute_view_evidence(self, views: dict[int, ShapeView]) -> list[GridViewEvidence]:
        box_statistics = self.model.box_statistics.tolist()
        maps_by_view = zip(views, self.features.compute_response_maps(views), strict=True)
        return [
            GridViewEvidence(views[index], maps, self.model.cell_weights, *box_statistics[index])
            for index, maps in maps_by_view
        ]


@dataclass(frozen=True, eq=False)
class GridViewEvidence:
    """The `ViewEvidence` of the dense presets: one view's responses in one image."""

    view: ShapeView
    response_maps: Sequence[ResponseMap]
    cell_weights: CellWeights
    log_aspect_std: float
    mean_log_size_fraction: float

    @property
    def image_size(self) -> np.ndarray:
        return self.response_maps[0].image_size

    def find_peaks(self, sizes: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        extents_by_map: dict[ResponseMap, list[tuple[float, float]]] = {}
        for width, height in self._list_box_extents(sizes):
            response_map = self._select_map(math.sqrt(width * height))
            extents_by_map.setdefault(response_map, []).append((width, height))
        peak_tables = [np.empty((0, 5))]
        for response_map, box_extents in extents_by_map.items():
            peaks = response_map.find_peaks(np.array(box_extents), self.cell_weights.weights)
            if len(peaks) > _MAX_PEAKS_PER_MAP:
                peaks = peaks[
                    np.argpartition(-peaks[:, 4], _MAX_PEAKS_PER_MAP)[:_MAX_PEAKS_PER_MAP]
                ]
            peak_tables.append(peaks)
        peaks = np.concatenate(peak_tables)
        x0, y0, x1, y1, weighted_responses = peaks.T
        scores = weighted_responses + self._compute_box_prior(x1 - x0, y1 - y0)
        return peaks[:, :4], scores / NODE_COUNT

    def find_candidates(self, peak_box: Box) -> Candidates:
        candidates, cell_weights = self.find_unweighted_candidates(peak_box), self.cell_weights
        parts = candidates.parts
        log_evidence = candidates.log_evidence * cell_weights.part_weights[parts]
        return Candidates(
            parts, candidates.positions, log_evidence + cell_weights.missing_costs[parts]
        )

    def find_unweighted_candidates(self, peak_box: Box) -> Candidates:
        """Return `find_candidates` without the `part_weights` and `missing_costs`."""
        box_extent = get_box_extent(peak_box)
        shifts = _GRID_OFFSETS * _CANDIDATE_SPACING * box_extent
        response_map = self._select_map(get_box_size(peak_box))
        cell_means = response_map.compute_cell_means(np.hstack([shifts, shifts]) + peak_box)
        cell_scores = np.einsum("scp,cp->cs", cell_means, self.cell_weights.weights)
        log_evidence = _CELL_TO_PART_MATRIX @ cell_scores
        log_evidence[CONTEXT_PART] += self._compute_box_prior(*box_extent)
        positions = (get_box_center(peak_box) + _PART_MEANS * box_extent)[:, None] + shifts
        parts = np.arange(NODE_COUNT).repeat(len(shifts))
        return Candidates(parts, positions.reshape(-1, 2), log_evidence.ravel())

    def regress_box(self, box: Box) -> Box:
        boxes, weights = np.array([box]), self.cell_weights.regression_weights
        offsets = apply_affine(self.compute_box_features(boxes), weights)
        offsets = offsets.clip(-_MAX_REGRESSION_OFFSET, _MAX_REGRESSION_OFFSET)
        x0, y0, x1, y1 = (boxes + offsets * get_edge_scales(boxes))[0].tolist()
        return x0, y0, x1, y1

    def compute_vote_scores(self, boxes: np.ndarray) -> np.ndarray:
        """Return the unfiltered vote score of each of the (n, 4) `boxes`."""
        cell_weights = self.cell_weights
        prior_weights = [cell_weights.size_weight, cell_weights.aspect_penalty_weight]
        weights = np.append(cell_weights.weights, prior_weights)
        return self.compute_box_features(boxes) @ weights / NODE_COUNT

    def compute_box_features(self, boxes: np.ndarray) -> np.ndarray:
        """Return the 225 cell means, log size ratio and aspect penalty of (n, 4) `boxes`."""
        box_extents = boxes[:, 2:] - boxes[:, :2]
        box_maps = [self._select_map(size) for size in np.sqrt(box_extents.prod(axis=1)).tolist()]
        features = np.empty((len(boxes), BOX_FEATURE_COUNT), np.float32)
        for response_map in set(box_maps):
            rows = [row for row, box_map in enumerate(box_maps) if box_map is response_map]
            features[rows, :-2] = response_map.compute_cell_means(boxes[rows]).reshape(
                len(rows), -1
            )
        features[:, -2] = self._compute_log_size_ratio(*box_extents.T)
        features[:, -1] = self._compute_aspect_penalty(box_extents[:, 0] / box_extents[:, 1])
        return features

    def _compute_box_prior(self, width: Any, height: Any) -> Any:
        cell_weights = self.cell_weights
        size_term = cell_weights.size_weight * self._compute_log_size_ratio(width, height)
        aspect_penalty = self._compute_aspect_penalty(width / height)
        return size_term + cell_weights.aspect_penalty_weight * aspect_penalty

    def _compute_log_size_ratio(self, width: Any, height: Any) -> Any:
        """Return the clipped log ratio of a box's size to the class's mean in such an image."""
        log_size_fraction = np.log(width * height / math.prod(self.image_size.tolist())) / 2
        min_ratio, max_ratio = _LOG_SIZE_RATIO_RANGE
        log_ratio = log_size_fraction - self.mean_log_size_fraction
        return np.minimum(np.maximum(log_ratio, min_ratio), max_ratio)

    def _compute_aspect_penalty(self, aspect: Any) -> Any:
        """Return a heavy-tailed squared z-score of the log of `aspect`."""
        std = max(self.log_aspect_std, _LOG_ASPECT_STEP / 2)
        return 8 * np.log1p((np.log(aspect / self.view.aspect) / std) ** 2 / 8)

    def _select_map(self, size: float) -> ResponseMap:
        for response_map in self.response_maps:
            if size >= response_map.min_object_size:
                break
        return response_map

    def _list_box_extents(self, sizes: Sequence[float]) -> list[tuple[float, float]]:
        """Return the distinct (width, height) pairs to search, over `sizes` and aspect ratios."""
        max_step = round(_ASPECT_RANGE_STD * self.log_aspect_std / _LOG_ASPECT_STEP)
        width_factors = [
            math.sqrt(self.view.aspect) * math.exp(step * _LOG_ASPECT_STEP / 2)
            for step in range(-max_step, max_step + 1)
        ]
        width, height = self.image_size.tolist()
        box_extents = [
            (min(size * factor, width), min(size / factor, height))
            for factor in width_factors
            for size in sizes
            if size * factor <= _MAX_OVERHANG * width and size / factor <= _MAX_OVERHANG * height
        ]
        # An object that fills its image may have any aspect ratio.
        if min(sizes) / _MAX_OVERHANG <= math.sqrt(width * height) <= _MAX_OVERHANG * max(sizes):
            box_extents.append((width, height))
        return list(dict.fromkeys(box_extents))
