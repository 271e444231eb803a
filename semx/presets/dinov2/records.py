"""The stored records of the ``dinov2`` preset, and their validation."""

from semx.presets.dinov2.token_classifier import MAX_FINE_TOKEN_COUNT, TokenClassifier
from semx.presets.grid.response_maps import PART_COUNT
from semx.storage.checks import check_condition, check_range, check_shapes
from semx.storage.records import Record


def _check_token_classifier(classifier: TokenClassifier) -> None:
    check_condition(classifier.part_weights.ndim == 3, "part_weights with three axes")
    view_count, dimension = classifier.view_count, classifier.part_weights.shape[1] - 1
    ranking_dimension = 2 * dimension + 1
    check_shapes(
        classifier,
        whitening=("float32", dimension + 1, dimension),
        class_weights=("float32", dimension + 1, view_count + 1),
        part_weights=("float32", view_count, dimension + 1, PART_COUNT),
        ranking_weights=("float32", ranking_dimension, view_count),
    )
    check_shapes(
        classifier.replay_buffer,
        tokens=("int8", "tokens", dimension),
        view_indices=("int64", "tokens"),
        scatter_matrix=("float32", ranking_dimension, ranking_dimension),
        view_sums=("float32", ranking_dimension, view_count),
    )
    check_range("view_indices", classifier.replay_buffer.view_indices, (-1, view_count - 1))
    check_range("fine_token_count", classifier.fine_token_count, (1, MAX_FINE_TOKEN_COUNT))


RECORDS = {
    "token-softmax": Record(
        "semx.presets.dinov2.token_classifier:TokenClassifier",
        _check_token_classifier,
        stored_keys={
            "fine_token_count": "fine_tokens",
            "class_weights": "classes",
            "part_weights": "parts",
            "ranking_weights": "bags",
            "replay_buffer": "memory",
        },
        optional_fields=("is_rotation_invariant",),
    ),
    "token-memory": Record(
        "semx.presets.dinov2.token_classifier:TokenReplayBuffer",
        stored_keys={"view_indices": "views", "scatter_matrix": "scatter", "view_sums": "sums"},
    ),
    "dinov2": Record("semx.features.dinov2:Dinov2"),
}
