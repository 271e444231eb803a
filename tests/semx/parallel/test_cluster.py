"""Tests on a real Dask scheduler with two worker processes, all on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pytest
from command import run_command
from distributed import Client
from layouts import convert_to_writer_data, write_csv, write_images
from small_models import render_close_ups

import semx
from semx.factors import FactorModel
from semx.inference import infer, infer_map
from semx.parallel.workers import Workers
from semx.training.augmentation import negatives

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# Every two seconds Dask's memory manager drops an idle worker's copy of the function, which the
# worker then receives and unpickles again.
DASK_SETTINGS = {"DASK_DISTRIBUTED__SCHEDULER__ACTIVE_MEMORY_MANAGER__START": "False"}


class Cluster(NamedTuple):
    address: str
    workers: list


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A cluster in a separate working directory, where the tests' relative paths do not exist."""
    directory = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:

        def start_process(*arguments):
            command = [
                sys.executable,
                "-m",
                "dask",
                *arguments,
                "--scheduler-file",
                "scheduler.json",
                *LOOPBACK_OPTIONS,
            ]
            process = subprocess.Popen(
                command, cwd=directory, env=os.environ | DASK_SETTINGS, stderr=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start_process("scheduler", "--port", "0")
        workers = [start_process("worker", "--no-nanny", "--nthreads", "1") for _ in range(2)]
        with Client(
            scheduler_file=str(directory / "scheduler.json"), set_as_default=False, timeout=120
        ) as client:
            client.wait_for_workers(2, 120)
        yield Cluster(json.loads((directory / "scheduler.json").read_text())["address"], workers)


@pytest.fixture(scope="module")
def scenes():
    return semx.render_scenes(3, seed=5, extent=(200, 160), objects=(1, 1))


def test_distribute_unpickles_large_function_once_per_worker(cluster):
    processed_items, large_array = [], np.zeros(2**21)

    def run_task(item):
        time.sleep(0.02)
        processed_items.append(item)
        return os.getpid(), len(processed_items) + large_array[item]

    results = list(Workers(scheduler=cluster.address).distribute(run_task, range(60), ""))
    for worker in cluster.workers:
        call_counts = sorted(call_count for pid, call_count in results if pid == worker.pid)
        assert call_counts
        assert call_counts == list(range(1, len(call_counts) + 1))


def test_infer_batch_on_cluster_matches_local(cluster):
    rng, edges = np.random.default_rng(0), [(0, 1), (1, 2), (0, 2)]
    models = [
        FactorModel.from_pairwise(rng.uniform(1, 2, (3, 3)), edges, rng.uniform(1, 2, (3, 3, 3)))
        for _ in range(6)
    ]
    remote = infer(models, "bp", scheduler=cluster.address, evidence={0: 1})
    for remote_result, local_result in zip(
        remote, infer(models, "bp", evidence={0: 1}), strict=True
    ):
        assert remote_result.log_z == local_result.log_z
        np.testing.assert_array_equal(remote_result.marginals[2], local_result.marginals[2])
    map_results = infer_map(models, "exact", scheduler=cluster.address)
    assert [result.log_value for result in map_results] == [
        result.log_value for result in infer_map(models, "exact")
    ]


def test_detect_on_cluster_sends_files_and_reports_corrupt_ones(
    cluster, model_path, scenes, tmp_path, monkeypatch
):
    write_images(tmp_path / "images", convert_to_writer_data(scenes[:3]))
    (tmp_path / "images" / "01.png").write_text("corrupt")
    monkeypatch.chdir(tmp_path)
    arguments = "detect", model_path, "images", "absent.png", "--format", "jsonl"
    local, remote = run_command(*arguments), run_command(*arguments, "--scheduler", cluster.address)
    assert '"label"' in local.stdout
    assert (remote.returncode, remote.stdout, remote.stderr) == (1, local.stdout, local.stderr)


def test_evaluate_on_cluster_matches_local(cluster, detector, model_path, scenes):
    remote = semx.Detector.load(model_path, scheduler=cluster.address)
    remote_result, local_result = (
        semx.evaluate(tested_detector, scenes).results for tested_detector in (remote, detector)
    )
    assert local_result[0].detections
    assert [result.detections for result in remote_result] == [
        result.detections for result in local_result
    ]


def test_fit_on_cluster_saves_same_file(cluster, tmp_path, monkeypatch):
    # Close-ups add synthetic negatives of two types, which would take most of the time.
    monkeypatch.setattr(negatives, "_NEGATIVE_COUNT", 4)
    monkeypatch.setattr(negatives, "_SCRAMBLED_COUNT", 2)
    write_csv(tmp_path, convert_to_writer_data(render_close_ups()))
    for name, scheduler in (("local", None), ("remote", cluster.address)):
        semx.Detector("sift", scheduler=scheduler).fit(semx.load_dataset(tmp_path)).save(
            tmp_path / name
        )
    assert (tmp_path / "local").read_bytes() == (tmp_path / "remote").read_bytes()


def test_detect_unreachable_scheduler_prints_one_line(model_path):
    with (
        socket.socket() as unused_socket,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        result = run_command("detect", model_path, Path(__file__), "--scheduler", address)
    assert (result.returncode, result.stderr) == (
        1,
        f"semx: no Dask scheduler responds at {address}\n",
    )


def test_distribute_killed_worker_changes_no_result(cluster, detector, model_path, scenes):
    """The last test of the module, since it leaves the cluster one worker."""
    images = [example.image for example in scenes]
    expected = [detector.detect(image) for image in images]

    remote = semx.Detector.load(model_path, scheduler=cluster.address)

    def run_task(image):
        return os.getpid(), remote.detect(image)

    results = remote.workers.distribute(run_task, images * 4, "")
    outcomes = [next(results)]
    (killed_worker,) = (worker for worker in cluster.workers if worker.pid == outcomes[0][0])
    killed_worker.kill()
    outcomes += results
    assert any(expected)
    assert [detections for _, detections in outcomes] == expected * 4
    assert outcomes[-1][0] != killed_worker.pid
