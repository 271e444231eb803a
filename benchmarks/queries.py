"""Single queries through `ExactInference`, against pgmpy and pyAgrum, on one thread.

Each cell is the median CPU time in milliseconds. Evidence comes from forward samples, and every
answer is compared with semx's. A peer that exceeds --timeout or the memory limit is shown as inf.
"""

import argparse
import gzip
import itertools
import math
import resource
import signal
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import pyagrum
from markdown_table import print_header, print_row
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork
from timing import time_call

from semx.factors import IntractableError, ising_grid, potts_grid
from semx.inference import ExactInference

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    from pgmpy.inference import VariableElimination

EVIDENCE_COUNT = 5
JOINT_VARIABLE_COUNT = 14
# pgmpy stores several copies of a joint table, for marginal MAP too.
MAX_JOINT_SIZE = 2**22
MAX_COMPARED_ENTRIES = 10_000
MAX_ADDRESS_SPACE_BYTES = 6 * 2**30
# pyAgrum reads BIF probabilities in single precision.
TOLERANCE = 1e-5

type Request = tuple[list[str], dict[str, str]]


class Scenario(NamedTuple):
    """How the requests vary, and which call answers them."""

    task: str = "marginal"
    evidence_count: int = EVIDENCE_COUNT
    keeps_variables: bool = False
    creates_engine: bool = False
    query_count_divisor: int = 1


SCENARIOS = {
    "new-variables": Scenario(),
    "new-states": Scenario(keeps_variables=True),
    "new-engine": Scenario(creates_engine=True),
    "no-evidence": Scenario(evidence_count=0),
    "much-evidence": Scenario(evidence_count=30, query_count_divisor=3),
    "all-marginals": Scenario("marginals", query_count_divisor=10),
    "joint": Scenario("joint", query_count_divisor=6),
    "marginal-map": Scenario("map", query_count_divisor=6),
    "markov": Scenario(query_count_divisor=3),
}


def read_network(path: Path) -> tuple[DiscreteBayesianNetwork, Any]:
    """Read a gzipped BIF file with pyAgrum, whose parser is much faster, and copy it to pgmpy."""
    with tempfile.TemporaryDirectory() as directory:
        bif_path = Path(directory, "network.bif")
        bif_path.write_bytes(gzip.decompress(path.read_bytes()))
        peer = pyagrum.loadBN(str(bif_path))
    network = DiscreteBayesianNetwork()
    network.add_nodes_from(sorted(peer.names()))
    for name in network:
        table = peer.cpt(name)
        (_, *parents), values = table.names, table.toarray().T
        states = {variable: list(peer.variable(variable).labels()) for variable in table.names}
        columns, sizes = values.reshape(len(values), -1), values.shape[1:]
        nx.DiGraph.add_edges_from(network, [(parent, name) for parent in parents])
        network.cpds.append(TabularCPD(name, len(values), columns, parents, sizes, states))
    return network, peer


def make_markov_networks() -> Iterator[tuple[str, Any, Any]]:
    """Yield grids with string names, for pgmpy and for pyAgrum."""
    models = {
        "Ising 4x4": ising_grid(4, 4),
        "Ising 10x10": ising_grid(10, 10),
        "Ising 3x100": ising_grid(3, 100),
        "Potts 6x6, 4 states": potts_grid(6, 6, 4),
    }
    for title, model in models.items():
        names = [f"x{index}" for index in range(model.n_variables)]
        states = [[f"s{state}" for state in range(size)] for size in model.cardinalities]
        log_factors = list(model.log_factors())
        network = model.from_factors(
            model.cardinalities, log_factors, log=True, variable_names=names, state_names=states
        ).to_pgmpy()
        peer = pyagrum.MarkovRandomField()
        for name, labels in zip(names, states, strict=True):
            peer.add(pyagrum.LabelizedVariable(name, "", labels))
        for factor in network.factors:
            table = peer.addFactor(factor.variables)
            axes = [factor.variables.index(name) for name in reversed(table.names)]
            table.fillWith(factor.values.transpose(axes).ravel().tolist())
        yield title, network, peer


def draw_assignment(network: Any, rng: np.random.Generator) -> dict[str, str]:
    """Return a forward sample or, for a Markov network, uniform states."""
    states = network.states
    if not isinstance(network, DiscreteBayesianNetwork):
        return {name: labels[rng.integers(len(labels))] for name, labels in states.items()}
    cpds, indices = {cpd.variable: cpd for cpd in network.cpds}, {}
    for name in nx.topological_sort(network):
        column = cpds[name].values[:, *(indices[parent] for parent in cpds[name].variables[1:])]
        indices[name] = (column / rng.standard_exponential(len(column))).argmax()
    return {name: states[name][index] for name, index in indices.items()}


def draw_requests(network: Any, scenario: Scenario, count: int, seed: int) -> list[Request]:
    """Return `count` requests. A joint query drops its largest variables until it fits."""
    rng, names, states = np.random.default_rng(seed), list(network), network.states
    evidence_count, requests = min(scenario.evidence_count, len(names) * 2 // 3), []
    variable_count = {"marginal": 1, "marginals": None}.get(scenario.task, JOINT_VARIABLE_COUNT)
    for index in range(count):
        # Ten requests share their variables, so that no single choice decides the result.
        if not scenario.keeps_variables or index % 10 == 0:
            order = [names[index] for index in rng.permutation(len(names))]
        sizes = {name: len(states[name]) for name in order[evidence_count:][:variable_count]}
        while variable_count and math.prod(sizes.values()) > MAX_JOINT_SIZE:
            del sizes[max(sizes, key=sizes.__getitem__)]
        assignment = draw_assignment(network, rng)
        requests.append((list(sizes), {name: assignment[name] for name in order[:evidence_count]}))
    return requests


def ask_pgmpy_engine(engine: Any, task: str, request: Request) -> Any:
    variables, evidence = request
    if task == "map":
        return engine.map_query(variables, evidence, show_progress=False)
    if task != "marginals":
        return engine.query(variables, evidence, show_progress=False).values
    if isinstance(engine, ExactInference):
        marginals = engine.query(variables, evidence, joint=False)
        return [marginals[name].values for name in variables]
    # With joint=False, pgmpy builds the joint table first.
    return [engine.query([name], evidence, show_progress=False).values for name in variables]


def ask_pyagrum_engine(engine: Any, task: str, request: Request) -> Any:
    variables, evidence = request
    engine.setEvidence(evidence)
    if task == "marginals":
        engine.makeInference()
        return [engine.posterior(name).toarray() for name in variables]
    engine.setTargets(set(variables))
    return engine.posterior(variables[0]).toarray()


def raise_timeout(*_: Any) -> None:
    raise TimeoutError


def time_requests(
    create_engine: Callable[[], Any],
    ask_engine: Callable[[Any, str, Request], Any],
    scenario: Scenario,
    requests: list[Request],
    timeout: float,
) -> tuple[list[Any], list[float]]:
    """Return the answer and the seconds of each request but the first, which is a warm-up."""
    shared_engine, answers, seconds = create_engine(), [], []

    def answer_request(request: Request) -> Any:
        engine = create_engine() if scenario.creates_engine else shared_engine
        return ask_engine(engine, scenario.task, request)

    for request in requests:
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            answer, duration = time_call(answer_request, request)
        except TimeoutError, MemoryError, IntractableError:
            answer, duration = None, math.inf
        signal.setitimer(signal.ITIMER_REAL, 0)
        if scenario.task == "joint" and answer is not None:
            # Retaining whole tables would make later requests pay for new memory pages.
            answer = answer.flat[:: 1 + answer.size // MAX_COMPARED_ENTRIES] / answer.sum()
        answers.append(answer)
        seconds.append(duration)
    return answers[1:], seconds[1:]


def check_answer(engine: Any, task: str, request: Request, actual: Any, expected: Any) -> None:
    if actual is None or expected is None:
        return
    if task == "map":
        # Tied assignments may differ.
        joint = engine.query(*request)
        assert math.isclose(joint.get_value(**actual), joint.get_value(**expected), rel_tol=1e-9)
        return
    if task == "joint":
        np.testing.assert_allclose(actual, expected, rtol=TOLERANCE)
        return
    pairs = zip(actual, expected, strict=True) if task == "marginals" else [(actual, expected)]
    for actual_table, expected_table in pairs:
        assert np.abs(actual_table - expected_table / expected_table.sum()).max() < TOLERANCE


def compare_engines(
    network: Any, peer: Any, scenario: Scenario, arguments: argparse.Namespace
) -> dict[str, list[float]]:
    """Return each library's seconds for each request."""
    count = 1 + max(1, arguments.queries // scenario.query_count_divisor)
    requests = draw_requests(network, scenario, count, arguments.seed)
    is_bayesian = isinstance(network, DiscreteBayesianNetwork)
    peer_class = pyagrum.LazyPropagation if is_bayesian else pyagrum.ShaferShenoyMRFInference
    engines = {
        "semx": (lambda: ExactInference(network, n_jobs=1), ask_pgmpy_engine),
        "pgmpy": (lambda: VariableElimination(network), ask_pgmpy_engine),
        "pyAgrum": (lambda: peer_class(peer), ask_pyagrum_engine),
    }
    answers, seconds = {}, {}
    for name in ["semx", *arguments.peers]:
        if name != "pyAgrum" or scenario.task.startswith("marginal"):
            timeout = 0 if name == "semx" else arguments.timeout
            answers[name], seconds[name] = time_requests(
                *engines[name], scenario, requests, timeout
            )
            engine = ExactInference(network)
            for case in zip(requests[1:], answers["semx"], answers[name], strict=True):
                check_answer(engine, scenario.task, *case)
    return seconds


def print_scenario(name: str, networks: Any, arguments: argparse.Namespace) -> None:
    print(f"\n### {name}\n")
    print_header("Network", "semx", *arguments.peers, "Speedup", "Speedup of the mean")
    speedups = []
    for title, network, peer in networks:
        seconds = compare_engines(network, peer, SCENARIOS[name], arguments)
        medians, means = (
            {library: 1e3 * statistic(times) for library, times in seconds.items()}
            for statistic in (statistics.median, statistics.fmean)
        )
        ratios = [
            min(itertools.islice(times.values(), 1, None), default=math.inf) / times["semx"]
            for times in (medians, means)
        ]
        print_row(title, *(medians.get(name, "") for name in ["semx", *arguments.peers]), *ratios)
        speedups.append(ratios)
    columns = (
        [ratio for ratio in column if 0 < ratio < math.inf] for column in np.array(speedups).T
    )
    means = [statistics.geometric_mean(column) if column else "" for column in columns]
    print_row("Geometric mean", *[""] * (1 + len(arguments.peers)), *means)


def load_kernels() -> None:
    """Run each of semx's routes once, so that no measurement includes compilation."""
    for size in (3, 10, 17):
        network = ising_grid(size, size).to_pgmpy()
        network.factors[0].values[0, 0] = 0
        engine = ExactInference(network)
        engine.query([0])
        engine.map_query([1, 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains NAME.bif.gz files")
    parser.add_argument("--networks", nargs="+", default=["*"], help="names or glob patterns")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--peers", nargs="*", default=["pgmpy", "pyAgrum"])
    parser.add_argument("--queries", type=int, default=30)
    parser.add_argument("--timeout", type=float, default=5, help="seconds for a peer's answer")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    pyagrum.setNumberOfThreads(1)
    signal.signal(signal.SIGALRM, raise_timeout)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, resource.RLIM_INFINITY))
    paths = {
        path for name in arguments.networks for path in arguments.directory.glob(f"{name}.bif.gz")
    }
    networks = [(path.name.split(".")[0], *read_network(path)) for path in sorted(paths)]
    networks.sort(key=lambda item: len(item[1]))
    load_kernels()
    for name in arguments.scenarios:
        print_scenario(name, make_markov_networks() if name == "markov" else networks, arguments)


if __name__ == "__main__":
    main()
