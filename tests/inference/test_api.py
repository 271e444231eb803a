import dataclasses
import importlib.metadata
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from enumeration import (
    enumerate_model,
    make_grid_edges,
    make_random_pairwise_model,
    make_random_tree,
    make_spin_glass,
)
from numba.core.compiler_lock import global_compiler_lock

from semx.factors import (
    FactorModel,
    ImpossibleEvidenceError,
    InvalidModelError,
    InvalidOptionError,
    NoFeasibleAssignmentError,
    SemxError,
)
from semx.inference import (
    Beliefs,
    ConvergenceWarning,
    Deadline,
    Marginals,
    backends,
    configure,
    infer,
    infer_map,
    method_names,
)
from semx.inference.runtime import jit

MODELS = [make_random_pairwise_model(seed) for seed in range(12)]
UNLIMITED_ITERATIONS = {"max_iter": 10**12, "tol": 0}


@dataclasses.dataclass(frozen=True)
class EnumerationBackend:
    offset: float = 0.0

    def infer(self, model, options):
        expected = enumerate_model(model)
        return Beliefs(Marginals(model, expected.flat), expected.log_z + self.offset + options.seed)


def compute_log_z_values(models, **options):
    return [beliefs.log_z for beliefs in infer(models, "trbp", **options)]


def test_infer_threaded_batch_preserves_order():
    assert compute_log_z_values(MODELS, n_jobs=3) == [
        infer(model, "trbp").log_z for model in MODELS
    ]
    assert infer([], "bp") == []


def test_infer_concurrent_calls_give_same_results():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: compute_log_z_values(MODELS, n_jobs=2), range(8)))
    assert results == [compute_log_z_values(MODELS, n_jobs=1)] * 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_infer_in_forked_child_uses_threads():
    expected = compute_log_z_values(MODELS, n_jobs=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(compute_log_z_values, (MODELS,), {"n_jobs": 2}).get(60) == expected


def assert_interruptible(run_forever):
    # Python discards a KeyboardInterrupt that is raised in a finalizer, so the signal is repeated.
    timers = [
        threading.Timer(delay, signal.raise_signal, [signal.SIGINT]) for delay in (0.1, 5, 10)
    ]
    for timer in timers:
        timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run_forever()
    finally:
        for timer in timers:
            timer.cancel()
            timer.join()


@pytest.mark.parametrize(("solve", "method"), [(infer, "bp"), (infer, "ctrw"), (infer_map, "trws")])
@pytest.mark.parametrize("models", [MODELS[0], MODELS, make_spin_glass(0, 120, 120, 3)])
def test_infer_keyboard_interrupt_stops_all_threads(solve, method, models):
    solve(models, method, max_iter=2, tol=0)
    initial_thread_count = threading.active_count()
    assert_interruptible(lambda: solve(models, method, n_jobs=2, **UNLIMITED_ITERATIONS))
    # A worker may still be finishing its kernel call.
    timeout = Deadline(30)
    while threading.active_count() > initial_thread_count and not timeout.expired():
        time.sleep(0.01)
    assert threading.active_count() == initial_thread_count


@pytest.mark.parametrize(
    ("solve", "method"),
    [
        (infer, "bp"),
        (infer, "trbp"),
        (infer, "ctrw"),
        (infer_map, "trws"),
        (infer_map, "max-product"),
    ],
)
def test_infer_zero_time_limit_returns_partial_result(solve, method):
    assert 0 < solve(MODELS[0], method, time_limit=0, **UNLIMITED_ITERATIONS).iterations < 10**12


def test_infer_batch_with_impossible_model_raises():
    impossible = FactorModel.from_pairwise([[1, 0], [0, 1]], [(0, 1)], np.eye(2))
    with pytest.raises(ImpossibleEvidenceError):
        infer([MODELS[0], impossible], "bp", n_jobs=2, **UNLIMITED_ITERATIONS)


def test_infer_unconverged_batch_warns_once():
    with pytest.warns(ConvergenceWarning, match="on 2 of 3 models") as records:
        infer([*MODELS[:2], make_random_tree(0)], "trbp", max_iter=1)
    assert [warning.filename for warning in records] == [__file__]


def test_infer_result_is_immutable():
    beliefs = infer(MODELS[0], "bp")
    with pytest.raises(ValueError, match="read-only"):
        beliefs.marginals[0][0] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        beliefs.log_z = 0


def test_infer_custom_backend_receives_evidence_and_options():
    expected = enumerate_model(MODELS[0].condition({0: 1})).log_z
    assert (
        infer(MODELS[0], EnumerationBackend(), evidence={0: 1}, offset=2, seed=1).log_z
        == expected + 2 + 1
    )
    assert (
        infer(MODELS[0], configure(EnumerationBackend, offset=2), evidence={0: 1}).log_z
        == expected + 2
    )


def test_infer_entry_point_backend_is_found_by_name(tmp_path, monkeypatch):
    (tmp_path / "custom_backend.py").write_text("class Custom:\n    infer = lambda *_: RESULT\n")
    metadata_directory = tmp_path / "custom_backend-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: custom-backend\nVersion: 1\n"
    )
    (metadata_directory / "entry_points.txt").write_text(
        "[semx.backends]\ncustom = custom_backend:Custom\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("custom_backend").RESULT = result = infer(MODELS[0], "bp")
    assert "custom" in method_names()
    assert infer(MODELS[1], "custom") is result
    backends._load_backend.cache_clear()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pb"}, "unknown method 'pb'"),
        ({"method": 3}, "method must be a name"),
        ({"method": "trws"}, "does not offer infer"),
        ({"dampening": 0.5}, "unknown option 'dampening'"),
        ({"damping": 1}, "damping"),
        ({"tol": np.nan}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"max_iter": 2.5}, "max_iter"),
        ({"schedule": "random"}, "schedule"),
        ({"time_limit": -1}, "time_limit"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"n_jobs": 0, "scheduler": "unused"}, "n_jobs"),
        ({"max_iter": True}, "max_iter"),
        ({"damping": np.nan}, "damping"),
        ({"time_limit": np.nan}, "time_limit"),
        ({"time_limit": np.ones(2)}, "time_limit"),
        ({"memory_limit": np.nan}, "memory_limit"),
        ({"seed": None}, "seed"),
        ({"trace": "no"}, "trace"),
        ({"schedule": np.ones(2)}, "schedule"),
        ({"warm_start": [0.5, 0.5]}, "warm_start"),
    ],
)
def test_infer_invalid_option_raises(options, message):
    with pytest.raises(InvalidOptionError, match=message):
        infer(MODELS[0], **{"method": "bp"} | options)


def test_infer_non_model_raises():
    with pytest.raises(InvalidModelError, match="from_pgmpy"):
        infer("grid.uai", "bp")


def test_kernel_unwritable_cache_still_compiles(monkeypatch):
    from numba.core import caching

    def raise_permission_error(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert jit.kernel(lambda x: x + 1)(1) == 2


def test_infer_imports_no_heavy_library():
    script = (
        "import sys; from semx.factors import FactorModel; from semx.inference import infer;"
        "infer(FactorModel.from_pairwise([[1, 2], [3, 4]], [(0, 1)], [[1, 2], [3, 4]]), 'bp');"
        "print(*{'pgmpy', 'cv2', 'matplotlib', 'networkx', 'scipy.sparse'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_deadline_excludes_compile_time():
    deadline = Deadline(60)
    with ThreadPoolExecutor(1) as executor, global_compiler_lock:
        initial_seconds = executor.submit(deadline.remaining).result()
        time.sleep(0.01)
        assert executor.submit(deadline.remaining).result() == initial_seconds
    time.sleep(0.01)
    assert deadline.remaining() < initial_seconds


def test_deadline_after_interrupted_compiler_wait_expires(monkeypatch):
    Deadline(1)
    with monkeypatch.context() as patch:
        patch.setattr(
            global_compiler_lock, "_lock", Mock(**{"acquire.side_effect": KeyboardInterrupt})
        )
        with pytest.raises(KeyboardInterrupt):
            global_compiler_lock.acquire()
    deadline = Deadline(0.001)
    time.sleep(0.01)
    assert deadline.expired()


def test_infer_map_infeasible_result_raises():
    odd_cycle = FactorModel.from_pairwise(np.ones((3, 2)), [(0, 1), (1, 2), (2, 0)], 1 - np.eye(2))
    with pytest.raises(NoFeasibleAssignmentError, match="trws"):
        infer_map(odd_cycle, "trws")


@pytest.mark.parametrize(
    ("method", "options"),
    [("gibbs", {}), ("mean-field", {}), ("join-graph", {"cluster_size": 16})],
)
def test_infer_keyboard_interrupt_stops_unlimited_run(method, options):
    model = make_spin_glass(0, 6, 6)
    infer(model, method, tol=0, max_iter=1, **options)
    assert_interruptible(lambda: infer(model, method, **UNLIMITED_ITERATIONS, **options))


@pytest.mark.parametrize("method", ["gibbs", "mean-field", "join-graph"])
def test_infer_time_limit_below_one_iteration_returns_unaries(method):
    model = FactorModel.from_pairwise(
        np.ones((400, 400)), make_grid_edges(20, 20), np.ones((400, 400)) + np.tri(400)
    )
    with pytest.warns(ConvergenceWarning):
        beliefs = infer(model, method, time_limit=0, memory_limit=2**40, trace=True)
    assert (beliefs.method, beliefs.iterations, len(beliefs.trace.residual)) == (method, 0, 0)
    assert np.allclose(beliefs.factor_belief(0), 400**-2)


def test_infer_map_infeasible_max_product_returns_decisions():
    odd_cycle = FactorModel.from_pairwise(np.ones((3, 2)), [(0, 1), (1, 2), (2, 0)], 1 - np.eye(2))
    with pytest.warns(ConvergenceWarning, match="feasible"):
        result = infer_map(odd_cycle, "max-product")
    assert (result.feasible, result.converged, len(result.assignment)) == (False, False, 3)


@pytest.mark.parametrize(
    ("method", "variables", "message"),
    [
        ("exact", "rain", "must be a list"),
        ("exact", 0, "must be a list"),
        ("exact", [0, 0], "twice"),
        ("exact", [99], "no variable 99"),
        ("trws", [0], "not marginal MAP"),
    ],
)
def test_infer_map_invalid_variables_raise(method, variables, message):
    with pytest.raises(SemxError, match=message):
        infer_map(MODELS[0], method, variables=variables)
