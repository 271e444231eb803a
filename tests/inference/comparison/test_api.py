import dataclasses

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from enumeration import (
    enumerate_model,
    make_random_model,
    make_random_pairwise_model,
    make_spin_glass,
)

from semx import factors
from semx.factors import FactorModel, FormatError, InvalidModelError, InvalidOptionError
from semx.inference import Beliefs, Case, Deadline, Marginals, compare, configure, infer, infer_map
from semx.inference.comparison import sweep
from semx.inference.comparison.timing import TimedCall

TIME_COLUMNS = ["seconds", "wall_seconds"]


class UniformBackend:
    def infer(self, model, options):
        flat = np.repeat(1 / model.cardinalities, model.cardinalities)
        return Beliefs(Marginals(model, flat), 0.0)


class CallbackBackend:
    def __init__(self, callback):
        self.infer = callback


@pytest.mark.parametrize("seed", range(8))
def test_compare_errors_match_enumeration(seed):
    model = make_random_model(seed, zero_fraction=0.2)
    enumeration, (row,) = enumerate_model(model), compare(model, [UniformBackend()]).itertuples()
    distances = [abs(marginal - 1 / len(marginal)).sum() / 2 for marginal in enumeration.marginals]
    assert (row.model, row.method, row.status, row.reference) == (
        0,
        "UniformBackend",
        "ok",
        "exact",
    )
    assert (row.error, row.max_error) == pytest.approx((np.mean(distances), max(distances)))
    assert row.log_z_error == pytest.approx(-enumeration.log_z)


def test_compare_error_excludes_observed_variables():
    model = FactorModel.from_factors([2, 2], [((0,), [9, 1])])
    assert compare(model.condition({1: 0}), UniformBackend())["error"][0] == pytest.approx(0.4)
    assert compare(model.condition({0: 0, 1: 0}), "bp")["error"][0] == 0


def test_compare_method_settings_override_shared_options():
    models = {
        ("grid", 3): make_spin_glass(0, 3, 3),
        "pairs": make_random_pairwise_model(1, density=1),
    }
    methods = {"short": configure("trbp", max_iter=2), "long": "trbp", "mf": "mean-field"}
    table = compare(models, methods, max_iter=300, tol=1e-9)
    assert list(zip(table["model"], table["method"], strict=True)) == [
        (model, method) for model in models for method in methods
    ]
    assert table["status"].tolist() == ["not converged", "ok", "ok"] * 2
    assert table["log_z_kind"].tolist() == ["estimate", "upper bound", "lower bound"] * 2
    expected = infer(models["pairs"], "trbp", tol=1e-9)
    assert table["iterations"][[3, 4]].tolist() == [2, expected.iterations]
    assert table["log_z"][4] == expected.log_z


def test_compare_shared_option_applies_to_methods_that_use_it():
    model = make_spin_glass(0, 3, 3)
    table = compare(model, ["bp", "trbp"], edge_weights=0.4)
    expected = [infer(model, "bp").log_z, infer(model, "trbp", edge_weights=0.4).log_z]
    assert table["log_z"].tolist() == expected


def test_compare_failed_runs_get_rows():
    def run_until_deadline(model, options):
        deadline = Deadline(options.time_limit)
        while not deadline.expired():
            pass
        return dataclasses.replace(UniformBackend().infer(model, options), converged=False)

    methods = {
        "raises": CallbackBackend(lambda *_: 1 / 0),
        "returns None": CallbackBackend(lambda *_: None),
        "wrong model": CallbackBackend(
            lambda _, options: UniformBackend().infer(make_spin_glass(0, 1, 2), options)
        ),
        "over memory limit": configure("exact", memory_limit=1),
        "slow": configure(CallbackBackend(run_until_deadline), time_limit=0.01),
        "zero time limit": configure(CallbackBackend(lambda *_: 1 / 0), time_limit=0),
        "bp": "bp",
    }
    table = compare(make_spin_glass(0, 5, 5, 0.3), methods).set_index("method")
    assert table["status"].tolist() == ["failed"] * 4 + ["out of time"] * 2 + ["ok"]
    assert table["converged"].tolist() == [False] * 6 + [True]
    assert table["error"].notna().tolist() == [False] * 4 + [True, False, True]
    assert table["message"]["raises"] == "ZeroDivisionError: division by zero"
    assert "NoneType" in table["message"]["returns None"]
    assert "memory_limit" in table["message"]["over memory limit"]


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_compare_interrupt_keeps_finished_rows(n_jobs):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    methods = {
        "first": UniformBackend(),
        "second": UniformBackend(),
        "stopped": CallbackBackend(raise_interrupt),
    }
    with pytest.raises(KeyboardInterrupt) as exception_info:
        compare([make_spin_glass(0, 2, 2)] * 2, methods, n_jobs=n_jobs)
    table = exception_info.value.table
    assert table["method"].tolist()[:2] == ["first", "second"]
    assert set(table["status"]) == {"ok"}


def test_compare_failed_reference_warns_and_omits_errors():
    with pytest.warns(RuntimeWarning, match="no errors for model 0 and 1 more.*memory_limit"):
        table = compare(
            [make_spin_glass(0, 5, 5)] * 2, "bp", reference=configure("exact", memory_limit=1)
        )
    assert table["error"].isna().all()
    assert table["log_z"].notna().all()
    assert table["reference"].tolist() == ["", ""]


def test_compare_map_error_is_gap_to_optimum():
    model = make_random_pairwise_model(3, density=1, scale=2)
    truncated_method = configure("max-product", max_iter=1, tol=0)
    table = compare(model, {"truncated": truncated_method, "exact": "exact"}, task="MAP")
    expected_error = (
        enumerate_model(model).best_log_value - infer_map(model, truncated_method).log_value
    )
    assert table["error"].tolist() == pytest.approx([expected_error, 0])
    assert table["optimal"][1]


@pytest.fixture
def uai_path(tmp_path):
    """A model whose result files are deliberately incorrect, so that tests can detect their use."""
    path = tmp_path / "pair.uai"
    factors.write_uai(FactorModel.from_factors([2, 2], [((0, 1), [[1, 3], [2, 1]])]), path)
    factors.write_evidence({1: 1}, f"{path}.evid")
    for task, result in {"MAR": [[0.5, 0.5], [0, 1]], "PR": 1.0, "MAP": [1, 1]}.items():
        path.with_name(f"pair.uai.{task}").write_text(factors.format_result(task, result))
    return path


def test_compare_uai_path_reads_sidecar_files(uai_path):
    (row,) = compare(uai_path, "exact").itertuples()
    assert (row.model, row.reference) == (str(uai_path), "file")
    assert (row.error, row.log_z_error) == pytest.approx((0.25, np.log(4) - 1))
    assert compare([str(uai_path)], "exact", task="MAP")["error"][0] == pytest.approx(-np.log(3))


@pytest.mark.parametrize(
    ("suffix", "text"),
    [("MAR", "MAR 1 2 0.5 0.5"), ("MAR", "PR 1"), ("MAP", "MAP 2 0 7"), ("evid", "1 5 0")],
)
def test_case_from_uai_mismatched_sidecar_raises(uai_path, suffix, text):
    uai_path.with_name(f"pair.uai.{suffix}").write_text(text)
    with pytest.raises(FormatError, match=rf"pair\.uai\.{suffix}"):
        Case.from_uai(uai_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["bp", "nonsense"]}, "unknown method"),
        ({"methods": ["bp", "trws"]}, "'trws' does not offer"),
        ({"methods": ["bp", "bp"]}, "twice"),
        ({"methods": ["bp", "gibbs"], "edge_weights": 0.5}, "none of the methods.*edge_weights"),
        ({"task": "PR"}, "task"),
        ({"dampening": 0.5}, "unknown option"),
    ],
)
def test_compare_invalid_argument_raises_before_running(arguments, message):
    forbidden_reference = CallbackBackend(lambda *_: pytest.fail("ran"))
    with pytest.raises(InvalidOptionError, match=message):
        compare(make_spin_glass(0, 2, 2), reference=forbidden_reference, **arguments)


def test_case_from_uai_reads_mpe_file(uai_path):
    uai_path.with_name("pair.uai.MAP").unlink()
    uai_path.with_name("pair.uai.MPE").write_text("MPE\n2 1 1\n-BEGIN-\n2 0 1\n")
    assert Case.from_uai(uai_path).log_value == pytest.approx(np.log(3))


def test_case_nan_marginal_raises():
    with pytest.raises(InvalidModelError, match="marginals must be finite"):
        Case(make_spin_glass(0, 1, 1), [[np.nan, 1]])


def test_compare_pgmpy_network_suggests_from_pgmpy():
    with pytest.raises(InvalidModelError, match="from_pgmpy"):
        compare(make_spin_glass(0, 2, 2).to_pgmpy())


def test_compare_without_models_returns_empty_table():
    assert list(compare([], "bp")) == list(compare(make_spin_glass(0, 2, 2), "bp"))


def test_compare_threads_and_dask_give_same_table():
    models = [make_random_pairwise_model(seed) for seed in range(4)]
    methods = ["bp", "gibbs", CallbackBackend(lambda *_: 1 / 0)]
    expected = compare(models, methods, n_jobs=1).drop(columns=TIME_COLUMNS)
    pd.testing.assert_frame_equal(
        compare(models, methods, n_jobs=3).drop(columns=TIME_COLUMNS), expected
    )
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, processes=False, **loopback) as cluster:
        cluster_table = compare(models, methods, scheduler=cluster.scheduler_address)
    pd.testing.assert_frame_equal(cluster_table.drop(columns=TIME_COLUMNS), expected)


def test_result_repr_exact_result_reports_method_and_value():
    model = FactorModel.from_factors([2], [((0,), [1, np.e])])
    assert repr(infer(model, "exact")) == (
        "Beliefs('exact', 1 variables, log Z 1.31326 (exact), converged at iteration 1)"
    )
    assert "log value 1 (optimal)" in repr(infer_map(model, "exact"))


@pytest.mark.parametrize(("seconds", "status"), [(8.5, "out of time"), (1, "not converged")])
def test_compare_status_depends_on_fraction_of_time_limit(seconds, status, monkeypatch):
    monkeypatch.setattr(sweep, "time_call", lambda function: TimedCall(function(), 0, seconds))
    table = compare(make_spin_glass(0, 2, 2), configure("bp", max_iter=1), time_limit=10)
    assert table["status"].tolist() == [status]


def test_compare_time_limit_list_runs_each_method_under_each_limit():
    methods = {"mean-field": "mean-field", "fixed": configure("ctrw", time_limit=7)}
    table = compare(make_spin_glass(0, 3, 3), methods, time_limit=[0, 5])
    assert table[["method", "time_limit"]].to_numpy().tolist() == [
        ["mean-field", 0],
        ["mean-field", 5],
        ["fixed", 7],
    ]
    assert table["status"].tolist() == ["out of time", "ok", "ok"]
    assert table["log_z_lower_bound"].tolist() == [*table["log_z"][:2], -np.inf]
    assert table["log_z_upper_bound"].tolist() == [np.inf, np.inf, table["log_z"][2]]
    with pytest.raises(InvalidOptionError, match="non-empty"):
        compare(make_spin_glass(0, 3, 3), time_limit=[])


def test_compare_time_limit_list_adds_auto_to_default_methods():
    table = compare(make_spin_glass(0, 2, 2), task="MAP", time_limit=[100, 200])
    assert table["method"].unique().tolist() == ["max-product", "trws", "auto"]


def test_compare_marginal_map_reads_query_and_matches_enumeration(tmp_path):
    model, path = make_random_model(3), tmp_path / "model.uai"
    factors.write_uai(model, path)
    with pytest.raises(InvalidOptionError, match="variables="):
        compare(path, ["exact"], task="MMAP")
    path.with_suffix(".uai.query").write_text("2 4 1\n")
    expected = enumerate_model(model)
    log_value = np.log(expected.compute_joint([4, 1]).max()) + expected.log_z
    case = Case(model, log_value=99.0, variables=[4, 1], marginal_log_value=log_value + 1)
    table = compare([path, case], ["exact"], task="MMAP")
    assert table["log_value"].tolist() == pytest.approx([log_value] * 2)
    assert table["error"].tolist() == pytest.approx([0, 1])
