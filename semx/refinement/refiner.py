"""The refinement network, bound to the features of one image."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from semx.refinement.network import RefinementNetwork
from semx.refinement.prediction import refine_boxes
from semx.refinement.regions import RegionSampler


class RegionFeatures(Protocol):
    """The dense features of one image, if they can supply the network's input."""

    @property
    def region_sampler(self) -> RegionSampler:
        """The input that all views share."""

    def compute_evidence_fields(self, view_index: int) -> np.ndarray:
        """Return the result of `channels.compute_evidence_fields` for one view."""

    def compute_max_probabilities(self) -> np.ndarray:
        """Return each view's maximum probability over the tokens."""

    def compute_similarities(self, boxes: np.ndarray) -> np.ndarray:
        """Return the cosine similarity of each box's mean token to the nearest view's."""


@dataclass(frozen=True, eq=False)
class ImageRefiner:
    """Refines the boxes of any view in one image."""

    network: RefinementNetwork
    features: RegionFeatures
    _evidence_by_view: dict[int, np.ndarray] = field(default_factory=dict)

    def refine_boxes(self, view_index: int, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `prediction.refine_boxes` for the (n, 4) `boxes` of one view."""
        sampler, evidence = self.features.region_sampler, self._get_evidence_fields(view_index)
        return refine_boxes(self.network, sampler, evidence, boxes)

    def get_probabilities(self, view_index: int) -> np.ndarray:
        """Return the (rows, columns) probabilities that the tokens belong to a view."""
        return self._get_evidence_fields(view_index)[..., 0] ** 2

    def _get_evidence_fields(self, view_index: int) -> np.ndarray:
        if view_index not in self._evidence_by_view:
            self._evidence_by_view[view_index] = self.features.compute_evidence_fields(view_index)
        return self._evidence_by_view[view_index]
