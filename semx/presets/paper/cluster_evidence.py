"""The evidence of a model without word offsets, as in model format 1: clusters of points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import csc_array

from semx.boxes import Box, get_box_center, get_box_size, get_unit_extent
from semx.detection.model import ShapeView, ViewEvidence
from semx.detection.voting import find_vote_peaks
from semx.factors.parts import Candidates
from semx.presets.paper.candidates import cluster_candidates
from semx.presets.paper.vote_evidence import select_nearest_rows

# Added inside the logarithm of equation 2, which is otherwise -inf for a part without words.
_RANKING_SMOOTHING = 0.3
# A network contains the candidates that vote within this many object sizes of its peak.
_REGION_RADIUS = 1.5
# Inference time is quadratic in this number.
_MAX_CANDIDATES_PER_PART = 20


@dataclass(frozen=True, eq=False)
class LevelEvidence:
    """An image's features under one codebook. See `cluster_candidates` for the attributes."""

    positions: np.ndarray
    probabilities: csc_array
    weights: np.ndarray
    priors: np.ndarray


@dataclass(frozen=True, eq=False)
class ClusterEvidence:
    """An image's `ImageEvidence`. `get_level` maps an object size to its key in `levels`."""

    part_offsets: np.ndarray
    get_level: Callable[[float], int]
    levels: dict[int, LevelEvidence]
    image_size: np.ndarray

    def compute_view_scores(self) -> np.ndarray:
        """Evaluate equation 2, as the mean over parts of the log ratio of evidence to prior."""
        part_offsets = self.part_offsets
        observed_counts, expected_counts = np.zeros((2, part_offsets[-1]))
        for level in self.levels.values():
            observed_counts += level.probabilities.sum(axis=0)
            expected_counts += level.priors * level.weights.sum()
        # Parts without training features, such as the context of tight crops, are skipped.
        is_trained = expected_counts > 0
        ratios = observed_counts / np.where(is_trained, expected_counts, 1)
        log_ratios = np.log(ratios + _RANKING_SMOOTHING) * is_trained
        part_counts = np.add.reduceat(is_trained, part_offsets[:-1])
        return np.add.reduceat(log_ratios, part_offsets[:-1]) / np.maximum(part_counts, 1)

    def compute_view_evidence(self, views: dict[int, ShapeView]) -> list[ViewEvidence]:
        return [
            _ViewClusterEvidence(self, view, self.part_offsets[view_index])
            for view_index, view in views.items()
        ]


@dataclass(frozen=True, eq=False)
class _ViewClusterEvidence:
    image_evidence: ClusterEvidence
    view: ShapeView
    part_offset: int
    _candidates_by_size: dict[float, tuple[Candidates, np.ndarray]] = field(default_factory=dict)

    def find_peaks(self, sizes: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        boxes, vote_scores = [], []
        half_extent = get_unit_extent(self.view.aspect) / 2
        for size in sizes:
            candidates, votes = self._compute_candidates(size)
            centers, densities = find_vote_peaks(
                votes, candidates.log_evidence, self.image_evidence.image_size / size
            )
            boxes.append(np.hstack([centers - half_extent, centers + half_extent]) * size)
            vote_scores.append(densities / len(self.view.layout))
        return np.concatenate(boxes), np.concatenate(vote_scores)

    def find_candidates(self, peak_box: Box) -> Candidates:
        peak_size = get_box_size(peak_box)
        size = min(self._candidates_by_size, key=lambda cached_size: abs(cached_size - peak_size))
        candidates, votes = self._candidates_by_size[size]
        distances = np.hypot(*(votes - get_box_center(peak_box) / size).T)
        rows = np.flatnonzero(distances < _REGION_RADIUS)
        parts, distances = candidates.parts[rows], distances[rows]
        candidates = candidates[
            rows[select_nearest_rows(parts, distances, _MAX_CANDIDATES_PER_PART)]
        ]
        return Candidates(candidates.parts, candidates.positions * size, candidates.log_evidence)

    def regress_box(self, box: Box) -> Box:
        """Return `box` unchanged: the paper has no box regression."""
        return box

    def _compute_candidates(self, size: float) -> tuple[Candidates, np.ndarray]:
        """Return and cache all candidates for one object size and their votes, in object sizes."""
        if size not in self._candidates_by_size:
            level = self.image_evidence.levels[self.image_evidence.get_level(size)]
            layout = self.view.layout
            columns = slice(self.part_offset, self.part_offset + len(layout))
            candidates = cluster_candidates(
                level.positions / size,
                level.weights,
                level.probabilities[:, columns].T.toarray(order="C"),
                level.priors[columns],
                layout.precisions,
            )
            votes = candidates.positions - layout.means[candidates.parts]
            self._candidates_by_size[size] = candidates, votes
        return self._candidates_by_size[size]
