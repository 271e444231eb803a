"""Rows of evidence, EM and sampling by semx, pyAgrum and pgmpy, in CPU seconds on one thread.

python benchmarks/dataframes.py DIRECTORY [--tasks rows em samples scaling] [--networks alarm ...]

DIRECTORY contains Bayesian networks as NAME.bif or NAME.bif.gz. Each time includes planning, and
excludes reading the network and compiling. Requires `pip install pyagrum`, and Linux.
"""

import argparse
import functools
import gzip
import logging
import multiprocessing
import resource
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
import pyagrum
from markdown_table import format_float, print_header, print_row
from pgmpy.factors.discrete import State, TabularCPD
from pgmpy.models import DiscreteBayesianNetwork, DynamicBayesianNetwork
from pgmpy.parameter_estimator import DiscreteEM
from pgmpy.sampling import BayesianModelSampling
from threadpoolctl import threadpool_limits
from timing import measure_min_seconds, time_call

from semx.factors import FactorModel, ising_grid
from semx.inference import (
    DynamicInference,
    ExactInference,
    draw_samples,
    find_top_assignments,
    fit_em,
    infer,
)

TASKS = ("rows", "em", "samples", "scaling")
SAMPLE_COUNT = 10_000
# A run this short is repeated, and the minimum is reported.
MAX_REPEATED_SECONDS = 0.1
# pyAgrum solves rows for at least this long, and its time is scaled to all the distinct rows.
MIN_PEER_SECONDS = 0.5
# A peer fails before the machine swaps.
MAX_PEER_BYTES = 10 * 2**30


class Case(NamedTuple):
    """One network in both libraries, and complete rows that were sampled from it."""

    name: str
    network: DiscreteBayesianNetwork
    peer_network: pyagrum.BayesNet
    data: pd.DataFrame


class PeerTime(NamedTuple):
    """CPU seconds. They are a lower bound if the peer was stopped, and NaN if it failed."""

    seconds: float
    is_lower_bound: bool = False

    def format(self, divisor: float = 1) -> str:
        if np.isnan(self.seconds):
            return "fails"
        return "> " * self.is_lower_bound + format_float(self.seconds / divisor, 3)


def load_case(path: Path, row_count: int) -> Case:
    """Read a network with pyAgrum, whose reader is much faster than pgmpy's."""
    with tempfile.NamedTemporaryFile(suffix=".bif") as file:
        file.write(
            gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        )
        file.flush()
        peer_network = pyagrum.loadBN(file.name)
    network = DiscreteBayesianNetwork()
    network.add_nodes_from(
        [peer_network.variable(node).name() for node in sorted(peer_network.nodes())]
    )
    for name in list(network):
        table = peer_network.cpt(name)
        values, (_, *parents) = table.toarray().T, table.names
        states = {node: list(peer_network.variable(node).labels()) for node in table.names}
        nx.DiGraph.add_edges_from(network, [(parent, name) for parent in parents])
        columns, parent_sizes = values.reshape(len(values), -1), values.shape[1:]
        network.cpds.append(
            TabularCPD(name, len(values), columns, parents or None, parent_sizes or None, states)
        )
    data = draw_samples(network, row_count).to_frame().astype(str)
    return Case(path.name.partition(".")[0], network, peer_network, data)


def measure_seconds(function: Callable[[], object]) -> float:
    seconds = time_call(function)[1]
    return (
        min(seconds, measure_min_seconds(function, 2))
        if seconds < MAX_REPEATED_SECONDS
        else seconds
    )


def measure_peer(function: Callable[[], float], timeout: float) -> PeerTime:
    """Run `function`, which returns seconds, in a child with a limit of `timeout` CPU seconds."""

    def run_child(connection: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MAX_PEER_BYTES, MAX_PEER_BYTES))
        signal.setitimer(signal.ITIMER_PROF, timeout)
        try:
            connection.send(function())
        except Exception:
            connection.send(np.nan)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_child, args=(sender,))
    process.start()
    process.join()
    if receiver.poll():
        return PeerTime(receiver.recv())
    return PeerTime(timeout if process.exitcode == -signal.SIGPROF else np.nan, True)


def remove_values(data: pd.DataFrame, fraction: float) -> pd.DataFrame:
    return data.mask(np.random.default_rng(0).random(data.shape) < fraction)


def iterate_evidence_frames(case: Case) -> Iterator[tuple[str, pd.DataFrame]]:
    columns = np.random.default_rng(0).permutation(list(case.network))
    yield "5 columns", case.data[columns[:5]]
    yield "half of the columns", case.data[columns[: len(columns) // 2]]
    yield "leaves", case.data[[name for name in columns if not case.network.succ[name]]]
    for fraction in (0.1, 0.5, 0.9):
        yield f"{fraction:.0%} missing", remove_values(case.data, fraction)


def time_peer_rows(
    case: Case, data: pd.DataFrame, min_seconds: float, row_count: Synchronized[int]
) -> float:
    """Return pyAgrum's time for all rows' marginals. `row_count` counts the started rows."""
    engine, start_time = pyagrum.LazyPropagation(case.peer_network), time.process_time()
    for row in data.to_numpy():
        row_count.value += 1
        evidence = {
            name: state
            for name, state in zip(data.columns, row, strict=True)
            if isinstance(state, str)
        }
        engine.setEvidence(evidence)
        engine.makeInference()
        for name in case.network.nodes - evidence.keys():
            engine.posterior(name)
        if time.process_time() - start_time > min_seconds:
            break
    return (time.process_time() - start_time) * len(data) / row_count.value


def measure_rows(case: Case, timeout: float) -> None:
    for description, data in iterate_evidence_frames(case):
        seconds = measure_seconds(
            lambda data=data: ExactInference(case.network, n_jobs=1).predict_probability(data)
        )
        distinct = data.drop_duplicates()
        # A few rows dominate the slow cases, so those need a larger sample.
        peer_seconds = max(MIN_PEER_SECONDS, min(2 * seconds, timeout / 3))
        row_count = multiprocessing.get_context("fork").Value("i", 0)
        peer = measure_peer(
            functools.partial(time_peer_rows, case, distinct, peer_seconds, row_count), timeout
        )
        if peer.is_lower_bound:
            peer = peer._replace(seconds=peer.seconds * len(distinct) / row_count.value)
        speedups = peer.format(seconds * len(distinct) / len(data)), peer.format(seconds)
        times = seconds, peer.format(len(distinct) / len(data))
        print_row(case.name, description, len(distinct), *times, *speedups)


def time_peer_em(case: Case, data: pd.DataFrame) -> float:
    learner = pyagrum.BNLearner(data.fillna("?"), case.peer_network, ["?"])
    learner.setNumberOfThreads(1)
    learner.useSmoothingPrior(1e-3)
    learner.useEM(1e-12)
    learner.EMsetMaxIter(1)
    seconds = time_call(learner.learnParameters, case.peer_network)[1]
    return seconds / max(1, learner.EMnbrIterations())


def time_pgmpy_em(case: Case, data: pd.DataFrame) -> float:
    network = case.network.copy()
    network.cpds, network.latents = [], set(network) - set(data.columns)
    states = case.network.states
    cardinalities = {name: len(states.pop(name)) for name in network.latents}
    estimator = DiscreteEM(states, cardinalities, max_iter=1, seed=0, show_progress=False)
    return time_call(estimator.fit, network, data)[1]


def measure_em(case: Case, timeout: float) -> None:
    """Time a whole call of one iteration. pgmpy drops incomplete rows, so it has no first case."""
    hub = max(case.network, key=case.network.out_degree)
    frames = {
        "20% missing": remove_values(case.data, 0.2),
        "one latent": case.data.drop(columns=hub),
    }
    for description, data in frames.items():
        seconds = measure_seconds(
            lambda data=data: fit_em(case.network, data, max_iter=1, tol=0, n_jobs=1)
        )
        complete_data = data.reindex(columns=case.data.columns).astype(object)
        peers = [measure_peer(lambda data=complete_data: time_peer_em(case, data), timeout)]
        if hub not in data:
            peers.append(measure_peer(lambda data=data: time_pgmpy_em(case, data), timeout))
        fastest = min(peers, key=lambda peer: np.nan_to_num(peer.seconds, nan=np.inf))
        cells = [*(peer.format() for peer in peers), "n/a"][:2]
        print_row(case.name, description, seconds, *cells, fastest.format(seconds))


def measure_samples(case: Case, timeout: float) -> None:
    """Likelihood weighting is pgmpy's fastest sampler given evidence: it rejects no sample."""
    evidence = case.data.iloc[0].sample(5, random_state=0).to_dict()
    model, sampler = FactorModel.from_pgmpy(case.network), BayesianModelSampling(case.network)
    engine, states = (
        ExactInference(case.network, n_jobs=1),
        [State(*item) for item in evidence.items()],
    )
    array_seconds = measure_seconds(lambda: draw_samples(model, SAMPLE_COUNT, evidence, n_jobs=1))
    frame_seconds = measure_seconds(lambda: engine.draw_samples(SAMPLE_COUNT, evidence))
    peer = measure_peer(
        lambda: measure_seconds(
            lambda: sampler.likelihood_weighted_sample(
                states, SAMPLE_COUNT, show_progress=False, n_jobs=1
            )
        ),
        timeout,
    )
    print_row(case.name, array_seconds, frame_seconds, peer.format(), peer.format(frame_seconds))


def make_factorial_hmm(chain_count: int, state_count: int) -> DynamicBayesianNetwork:
    """Return independent Markov chains, with one observation "x" of four states."""
    rng, network = np.random.default_rng(0), DynamicBayesianNetwork()
    chains = [f"z{index}" for index in range(chain_count)]
    scopes = [[("x", 0), *((name, 0) for name in chains)]]
    scopes += [scope for name in chains for scope in ([(name, 0)], [(name, 1), (name, 0)])]
    for child, *parents in scopes:
        network.add_edges_from([(parent, child) for parent in parents])
        size, sizes = 4 if child[0] == "x" else state_count, [state_count] * len(parents)
        table = rng.dirichlet(np.ones(size), state_count ** len(parents)).T
        network.cpds.append(TabularCPD(child, size, table, parents or None, sizes or None))
    return network


def measure_scaling(cases: list[Case]) -> None:
    print_header("Chains x states", "Steps", "Filter", "Smooth", "Decode")
    for shape, step_count in [
        ((1, 4), 1000),
        ((1, 4), 100_000),
        ((1, 50), 100_000),
        ((6, 2), 100_000),
    ]:
        engine = DynamicInference(make_factorial_hmm(*shape))
        data = remove_values(
            pd.DataFrame({"x": np.random.default_rng(1).integers(4, size=step_count)}), 0.1
        )
        engine.smooth_states(data[:2])
        methods = engine.filter_states, engine.smooth_states, engine.decode_states
        seconds = [
            measure_seconds(lambda method=method, data=data: method(data)) for method in methods
        ]
        print_row("{} x {}".format(*shape), f"{step_count:,}", *seconds)
    print()
    print_header("Network", "k = 1", "k = 100", "k = 10,000")
    for case in cases:
        model = FactorModel.from_pgmpy(case.network)
        seconds = [
            measure_seconds(lambda model=model, k=k: find_top_assignments(model, k))
            for k in (1, 100, 10_000)
        ]
        print_row(case.name, *seconds)


def load_kernels(case: Case) -> None:
    """Compile or load every kernel. The grid is large enough for its order to be annealed."""
    fit_em(case.network, case.data[:2], max_iter=1, tol=0)
    grid = ising_grid(15, 15)
    infer(grid, "exact")
    draw_samples(grid, 1)
    find_top_assignments(grid, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--networks", nargs="+", help="the default is every network")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--timeout", type=float, default=20, help="CPU seconds for a peer's run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("pgmpy").setLevel(logging.ERROR)
    threadpool_limits(1)
    pyagrum.setNumberOfThreads(1)
    paths = sorted(arguments.directory.glob("*.bif*"))
    names = arguments.networks or [path.name.partition(".")[0] for path in paths]
    cases = [
        load_case(path, arguments.rows) for path in paths if path.name.partition(".")[0] in names
    ]
    load_kernels(cases[0])
    tables = {
        "rows": (
            measure_rows,
            "Evidence",
            "Distinct rows",
            "semx",
            "pyAgrum",
            "Speedup",
            "On distinct rows",
        ),
        "em": (measure_em, "Data", "semx", "pyAgrum", "pgmpy", "Speedup"),
        "samples": (measure_samples, "semx, array", "semx, DataFrame", "pgmpy", "Speedup"),
    }
    for task in arguments.tasks:
        if task == "scaling":
            measure_scaling(cases)
        else:
            measure_case, *titles = tables[task]
            print_header("Network", *titles)
            for case in cases:
                measure_case(case, arguments.timeout)
        print()


if __name__ == "__main__":
    main()
