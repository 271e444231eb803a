import re
import tracemalloc

import numpy as np
import pytest

from semx.factors import (
    CardinalityFactor,
    FactorModel,
    IntractableError,
    ising_grid,
    potts_grid,
)
from semx.inference import infer, infer_map
from semx.inference.auto import gibbs_check, portfolio

pytestmark = pytest.mark.filterwarnings("ignore::semx.inference.ConvergenceWarning")


def measure_peak_bytes(solve, model, **options):
    """Return the peak allocation of a call, and its result or its `IntractableError`."""
    tracemalloc.start()
    try:
        outcome = solve(model, n_jobs=1, **options)
    except IntractableError as error:
        outcome = error
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak_bytes, outcome


@pytest.mark.parametrize(
    ("solve", "model", "max_iter"),
    [(infer, potts_grid(40, 40, 16, 0.5), 40), (infer_map, ising_grid(60, 60, 0.4), 2)],
    ids=["marginals", "map"],
)
def test_auto_memory_limit_raises_or_bounds_peak_allocation(monkeypatch, solve, model, max_iter):
    monkeypatch.setattr(portfolio, "DEFAULT_SECONDS", 0.1)
    monkeypatch.setattr(gibbs_check, "DEFAULT_SECONDS", 0.2)
    solve(model, max_iter=max_iter, memory_limit=8_000_000)  # Loads the modules and the kernels.
    memory_limit = 1_500_000
    for stage in ("the analysis of the model", "message passing"):
        peak_bytes, error = measure_peak_bytes(solve, model, memory_limit=memory_limit)
        assert peak_bytes < memory_limit
        pattern = rf"{stage} needs about (\d+) bytes, and memory_limit is {memory_limit}"
        memory_limit = int(re.fullmatch(pattern, str(error))[1])
    peak_bytes, result = measure_peak_bytes(
        solve, model, max_iter=max_iter, memory_limit=memory_limit
    )
    assert not isinstance(result, IntractableError)
    assert memory_limit / 2 < peak_bytes < memory_limit


@pytest.mark.parametrize("solve", [infer, infer_map])
def test_auto_structured_model_above_memory_limit_raises(solve):
    factor = CardinalityFactor(min_count=1, max_count=5)
    model = FactorModel.from_factors([2] * 10_000, [(np.arange(10_000), factor)])
    with pytest.raises(IntractableError, match=r"message passing needs .* memory_limit is 2000000"):
        solve(model, memory_limit=2_000_000)
