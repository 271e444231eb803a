"""The stored records of the shape model and of every preset, and their validation.

The kernels do not check their indices, so the records' checks cover every shape and range that
the kernels rely on.
"""

import numpy as np

from semx.detection.model import (
    MIN_TILE_SIZE,
    Calibration,
    LocationScalePrior,
    ShapeModel,
    ShapeView,
)
from semx.factors.parts import PartLayout
from semx.factors.structures import validate_structure
from semx.presets.dinov2.records import RECORDS as DINOV2_RECORDS
from semx.presets.grid.records import RECORDS as GRID_RECORDS
from semx.presets.paper.records import RECORDS as PAPER_RECORDS
from semx.presets.sift.records import RECORDS as SIFT_RECORDS
from semx.storage.checks import check_condition, check_range, check_shapes
from semx.storage.records import Record

# Outside this range, detection would stretch an image by an extreme factor.
_ASPECT_RANGE = (1e-5, 1e5)
# Contains every center offset and log size of a box relative to its image.
_PRIOR_MEAN_RANGE = (-30, 1)
_POSITIVE_RANGE = (1e-9, np.inf)


def _check_model(model: ShapeModel) -> None:
    labels = set(model.labels)
    validate_structure(model.graph)
    check_condition(
        model.tile_size is None or model.tile_size >= MIN_TILE_SIZE,
        f"a tile size of at least {MIN_TILE_SIZE:g} pixels",
    )
    check_condition(
        0 < len(labels) == len(model.labels) == len(model.priors),
        "distinct labels, with one prior per label",
    )
    check_condition(
        labels == {view.label for view in model.views}, "the same labels in the model and its views"
    )
    check_condition(
        [len(view.layout) for view in model.views] == model.evidence.part_counts,
        "evidence for each part of each view",
    )


def _check_calibration(calibration: Calibration) -> None:
    regressions = calibration.refined_vote, calibration.refined_joint, calibration.scene
    check_condition(all(regressions) or not any(regressions), "all or no refinement regressions")


def _check_view(view: ShapeView) -> None:
    check_range("aspect", view.aspect, _ASPECT_RANGE)


def _check_prior(prior: LocationScalePrior) -> None:
    check_shapes(prior, mean=("float64", 3), std=("float64", 3))
    check_range("mean", prior.mean, _PRIOR_MEAN_RANGE)
    for name in ("std", "min_size", "median_size", "min_size_fraction"):
        check_range(name, getattr(prior, name), _POSITIVE_RANGE)


def _check_layout(layout: PartLayout) -> None:
    part_count = check_shapes(
        layout,
        means=("float64", "parts", 2),
        covariances=("float64", "parts", 2, 2),
        edges=("int64", "edges", 2),
        edge_covariances=("float64", "edges", 2, 2),
        missing_costs=("float64", "edges"),
    )["parts"]
    check_condition(part_count, "at least one part")
    check_condition(np.diff(layout.edges).all(), "edges between distinct parts")
    check_range("edges", layout.edges, (0, part_count - 1))
    covariances = np.concatenate([layout.covariances, layout.edge_covariances])
    check_condition(np.allclose(covariances, covariances.mT, atol=1e-12), "symmetric covariances")
    check_range("variances", np.linalg.eigvalsh(covariances), _POSITIVE_RANGE)


RECORDS = {
    "model": Record(
        "semx.detection.recognizer:ShapeRecognizer",
        _check_model,
        stored_keys={"priors": "placements", "tile_size": "tile"},
    ),
    "view": Record(
        "semx.detection.model:ShapeView", _check_view, optional_fields=("log_odds_offset",)
    ),
    "placement": Record(
        "semx.detection.model:LocationScalePrior",
        _check_prior,
        stored_keys={
            "std": "deviation",
            "min_size": "smallest",
            "median_size": "typical",
            "min_size_fraction": "smallest_share",
        },
    ),
    "calibration": Record(
        "semx.detection.model:Calibration",
        _check_calibration,
        optional_fields=("refined_vote", "refined_joint", "scene"),
    ),
    "layout": Record("semx.factors.parts:PartLayout", _check_layout),
    **PAPER_RECORDS,
    **GRID_RECORDS,
    **SIFT_RECORDS,
    **DINOV2_RECORDS,
}
