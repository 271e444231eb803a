import dataclasses

import numpy as np
import pytest

from semx.factors import IntractableError, InvalidOptionError, potts_grid
from semx.inference import Beliefs, MapResult, Marginals, Options, configure, infer, infer_map
from semx.inference.backends import select_supported_options

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")

# With weak unaries, no method solves this in one iteration.
MODEL = potts_grid(4, 4, coupling=1.5, field=0.6)
MARGINAL_METHODS = ["auto", "bp", "trbp", "ctrw", "mean-field", "gibbs", "exact", "join-graph"]
MAP_METHODS = ["auto", "max-product", "trws", "graph-cut", "exact", "join-graph"]
CALLS = [(infer, name) for name in MARGINAL_METHODS] + [(infer_map, name) for name in MAP_METHODS]


def get_output(solve, method, **options):
    """Return what two iterations compute."""
    field_values = {"cluster_size": 9} if method == "join-graph" else {}
    result = solve(MODEL, method, max_iter=2, trace=True, **field_values, **options)
    return np.concatenate([result.trace.residual, result.trace.objective]).tolist()


@pytest.mark.parametrize(("solve", "method"), [call for call in CALLS if call[1] != "auto"])
@pytest.mark.parametrize(
    "options",
    [
        {"damping": 0.8},
        {"schedule": "parallel"},
        {"edge_weights": 0.4},
        {"warm_start": MapResult(np.full(16, 2), 0.0)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_algorithm_option_changes_result_or_raises(solve, method, options):
    try:
        actual = get_output(solve, method, **options)
    except InvalidOptionError as error:
        assert f"does not use {next(iter(options))}" in str(error)  # noqa: PT017
    else:
        assert actual != get_output(solve, method)


@pytest.mark.parametrize(("solve", "method"), CALLS)
def test_options_limits_and_neutral_values_are_accepted_by_every_method(solve, method):
    limits = {"time_limit": 60, "memory_limit": 2**30, "max_iter": 3, "tol": 1e-5, "seed": 4}
    neutral_values = {"damping": 0, "schedule": "sequential", "edge_weights": "auto"}
    assert 1 <= solve(MODEL, method, **limits, **neutral_values).iterations <= 3


@pytest.mark.parametrize(
    ("solve", "method"), [(infer, "bp"), (infer_map, "trws"), (infer_map, "graph-cut")]
)
def test_memory_limit_below_requirement_raises(solve, method):
    with pytest.raises(IntractableError, match="memory_limit is 100"):
        solve(MODEL, method, memory_limit=100)


@pytest.mark.parametrize(
    "options", [{"damping": 0.5}, {"schedule": "parallel"}, {"edge_weights": 1}]
)
def test_configure_auto_with_algorithm_option_raises(options):
    with pytest.raises(InvalidOptionError, match="'auto' does not use"):
        configure("auto", **options)


def test_configure_nested_unused_option_raises():
    with pytest.raises(InvalidOptionError, match="'bp' does not use edge_weights"):
        configure(configure("bp", damping=0.5), edge_weights=np.ones(3))
    with pytest.raises(InvalidOptionError, match="accelerate=False does not use damping"):
        configure("ctrw", accelerate=False, damping=0.5)


def test_configure_custom_backend_accepts_every_shared_option():
    class CustomBackend:
        def infer(self, model, options):
            return Beliefs(Marginals(model, model.log_unary), options.edge_weights)

    assert infer(MODEL, CustomBackend(), edge_weights=0.25, damping=0.5).log_z == 0.25


def test_select_supported_options_drops_only_unused_options():
    options = {"edge_weights": 0.5, "tol": 0, "n_jobs": 1}
    assert select_supported_options("trbp", **options) == options
    assert select_supported_options("bp", **options) == {"tol": 0, "n_jobs": 1}


@pytest.mark.parametrize(("method", "task"), [("trws", "infer"), ("bp", "infer_map")])
def test_configured_backend_unsupported_task_raises(method, task):
    configured = configure(method)
    assert not configured.supports_task(task)
    with pytest.raises(InvalidOptionError, match=f"'{method}' does not offer {task}:"):
        getattr(configured, task)(MODEL, Options())


@pytest.mark.parametrize(("solve", "method"), [(infer, "auto"), (infer_map, "graph-cut")])
def test_warm_start_invalid_result_raises(solve, method):
    beliefs = infer(MODEL, "exact")
    nan_beliefs = dataclasses.replace(beliefs, marginals=Marginals(MODEL, np.full(48, np.nan)))
    for warm_start in (nan_beliefs, MapResult(np.full(16, 3), 0.0), infer(potts_grid(2, 2, 2))):
        with pytest.raises(InvalidOptionError, match="warm_start"):
            solve(MODEL, method, warm_start=warm_start)
