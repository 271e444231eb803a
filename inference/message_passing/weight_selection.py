"""Resolution of the ``edge_weights`` option."""

from semx.inference.graph.pairwise import PairwiseModel
from semx.inference.message_passing.edge_weights.spanning_forests import (
    EdgeWeights,
    get_named_weights,
)
from semx.inference.options import Options
from semx.inference.runtime.threads import Deadline

# Computing or validating weights may take this fraction of the time limit.
SETUP_TIME_FRACTION = 0.5
# It may always take this long, so that the weights of a small model do not depend on the limit.
MIN_SETUP_SECONDS = 0.05


def select_weights(pairwise: PairwiseModel, options: Options, deadline: Deadline) -> EdgeWeights:
    """Return the weights for ``options.edge_weights``. The imports are lazy because of scipy."""
    option = options.edge_weights
    if isinstance(option, EdgeWeights):  # `learn` concatenates those of a model's components.
        return option
    setup_deadline = Deadline(max(MIN_SETUP_SECONDS, SETUP_TIME_FRACTION * deadline.remaining()))
    if not isinstance(option, str):
        from semx.inference.message_passing.edge_weights.validation import validate_weights

        return validate_weights(pairwise.structure, option, setup_deadline)
    if option == "optimised":
        from semx.inference.message_passing.weight_optimization import optimize_weights

        initial_weights = get_named_weights(pairwise.structure, "auto", setup_deadline)
        return optimize_weights(pairwise, initial_weights, options, deadline)
    return get_named_weights(pairwise.structure, option, setup_deadline)
