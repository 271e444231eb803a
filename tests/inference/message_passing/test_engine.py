import dataclasses

import numpy as np
import pytest
from enumeration import enumerate_model, make_random_tree
from scipy.special import logsumexp

from semx.inference import Options
from semx.inference.graph.pairwise import convert_to_pairwise
from semx.inference.message_passing.edge_weights.spanning_forests import get_unit_weights
from semx.inference.message_passing.engine import Engine
from semx.inference.message_passing.max_engines import MaxEngine


@pytest.mark.parametrize(("engine_class", "reduce"), [(Engine, logsumexp), (MaxEngine, np.max)])
def test_run_with_unary_on_tree_returns_exact_beliefs(engine_class, reduce):
    model, rng = (
        make_random_tree(0, cardinality_range=(3, 4), max_arity=3),
        np.random.default_rng(0),
    )
    pairwise = convert_to_pairwise(model)
    weights = get_unit_weights(pairwise.structure)
    engine = engine_class(pairwise, weights, Options(), maximize=engine_class is MaxEngine)
    initial_unary = pairwise.log_unary[: len(model.log_unary)]
    for zero_count in range(3):
        change = rng.normal(size=len(initial_unary))
        change[:zero_count] = -np.inf
        log_beliefs = engine.run_with_unary(initial_unary + change, 0.0)
        changed_model = dataclasses.replace(model, log_unary=model.log_unary + change)
        joint = enumerate_model(changed_model).log_joint
        for variable, actual in enumerate(np.split(log_beliefs, model.state_offsets[1:-1])):
            expected = reduce(np.moveaxis(joint, variable, 0).reshape(len(actual), -1), axis=1)
            np.testing.assert_allclose(actual - actual.max(), expected - expected.max(), atol=1e-9)
