"""The stored records of the part grid, and their validation."""

from semx.presets.grid.part_grid import BOX_FEATURE_COUNT, NODE_COUNT, CellWeights, GridEvidence
from semx.presets.grid.response_maps import CELL_COUNT, PART_COUNT
from semx.refinement.network import WEIGHT_SHAPES, RefinementNetwork
from semx.storage.checks import check_condition, check_range, check_shapes
from semx.storage.records import Record

# The number of aspect ratios that detection searches is proportional to this value.
_LOG_ASPECT_STD_RANGE = (0, 10)
# Training leaves each weight of the refinement network within a few units of 0.
_NETWORK_WEIGHT_RANGE = (-100, 100)


def _check_grid_evidence(evidence: GridEvidence) -> None:
    view_count = check_shapes(evidence, box_statistics=("float64", "views", 2))["views"]
    check_range("box_statistics", evidence.box_statistics[:, 0], _LOG_ASPECT_STD_RANGE)
    check_condition(view_count == evidence.classifier.view_count, "weights for each view")
    check_condition(
        evidence.refinement_network is None or hasattr(evidence.classifier, "whitening"),
        "a refinement network only with DINOv2 tokens",
    )


def _check_refinement_network(network: RefinementNetwork) -> None:
    check_condition(
        [(weights.dtype, weights.shape) for weights in network.weights]
        == [("float32", shape) for shape in WEIGHT_SHAPES],
        f"float32 weights of the shapes {WEIGHT_SHAPES}",
    )
    for weights in network.weights:
        check_range("weights", weights, _NETWORK_WEIGHT_RANGE)


def _check_cell_weights(cell_weights: CellWeights) -> None:
    check_shapes(
        cell_weights,
        weights=("float32", CELL_COUNT, PART_COUNT),
        part_weights=("float64", NODE_COUNT),
        missing_costs=("float64", NODE_COUNT),
        regression_weights=("float32", BOX_FEATURE_COUNT + 1, 4),
    )


RECORDS = {
    "grid-evidence": Record(
        "semx.presets.grid.part_grid:GridEvidence",
        _check_grid_evidence,
        stored_keys={
            "classifier": "responder",
            "cell_weights": "mixing",
            "box_statistics": "habits",
        },
        optional_fields=("refinement_network",),
    ),
    "refinement-network": Record(
        "semx.refinement.network:RefinementNetwork", _check_refinement_network
    ),
    "mixing": Record(
        "semx.presets.grid.part_grid:CellWeights",
        _check_cell_weights,
        stored_keys={"aspect_penalty_weight": "oddness_weight", "regression_weights": "regression"},
    ),
}
