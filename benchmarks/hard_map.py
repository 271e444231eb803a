"""MAP and marginal MAP values of semx and toulbar2 on hard models, on one core.

python benchmarks/hard_map.py DIRECTORY [--task MAP] [--solvers auto toulbar2] [--instances 'grid*']

DIRECTORY/TASK has NAME.uai or NAME.uai.xz, NAME.uai.evid and, for MMAP, NAME.uai.query. An optional
DIRECTORY/index.tsv has the columns task, name and reference_log10. A solver is a semx method,
`toulbar2` (its default search) or `toulbar2-vns`; these two need `pip install pytoulbar2`.

Each cell has the log10 value, `*` if it is proved optimal, and the CPU seconds. Time limits count
CPU time for every solver, and exclude reading the model.
"""

import argparse
import contextlib
import csv
import lzma
import math
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
import warnings
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from markdown_table import print_header, print_row
from synthetic_models import make_warmup_model

from semx.factors import FactorModel, SemxError, read_evidence, read_uai
from semx.inference import ConvergenceWarning, infer_map
from semx.inference.runtime import threads

# A run of this length loads the kernels that an instance needs.
WARMUP_SECONDS = 0.5
# Rules out exact inference on the warm-up model, so that the search kernels load.
WARMUP_MEMORY_LIMIT = 2_000_000
# toulbar2 can ignore its time limit for minutes, so it is killed at this multiple of the limit.
MAX_OVERRUN = 1.5


class Outcome(NamedTuple):
    log_value: float
    is_optimal: bool
    seconds: float

    def __str__(self) -> str:
        value = f"{self.log_value / math.log(10):.3f}" if self.log_value > -math.inf else "none"
        return f"{value}{'*' * self.is_optimal} ({self.seconds:.1f} s)"


def solve_with_toulbar2(path: Path, use_vns: bool, time_limit: int) -> tuple[bool, float]:
    """Write each solution to PATH.sol; return whether the search finished, and its CPU seconds."""
    import pytoulbar2

    problem = pytoulbar2.CFN(resolution=7, vns=-4 if use_vns else None)
    if use_vns:
        problem.Option.setVarOrder("-3")
        problem.Option.boostingBTD = 0.7
    problem.Read(str(path))
    start_time = time.process_time()
    max_seconds = math.ceil(start_time + MAX_OVERRUN * time_limit)
    resource.setrlimit(resource.RLIMIT_CPU, (max_seconds, max_seconds))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # it writes only the solutions that it prints
    with contextlib.suppress(problem.SolverOut):
        problem.Solve(showSolutions=1, timeLimit=time_limit, writeSolution=f"{path}.sol")
    seconds = time.process_time() - start_time
    return seconds < 0.9 * time_limit, seconds


def run_toulbar2(model: FactorModel, path: Path, use_vns: bool, time_limit: int) -> Outcome:
    """Run toulbar2, whose options are global, in a new process."""
    solution_path = Path(f"{path}.sol")
    solution_path.write_text("")
    is_finished, seconds = False, MAX_OVERRUN * time_limit
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with executor, contextlib.suppress(BrokenExecutor):
        future = executor.submit(solve_with_toulbar2, path, use_vns, time_limit)
        is_finished, seconds = future.result()
    solutions = [line.split() for line in solution_path.read_text().splitlines()]
    log_values = [
        model.log_value([int(state) for state in states])
        for states in solutions
        if len(states) == model.n_variables
    ]
    return Outcome(max(log_values, default=-math.inf), is_finished, seconds)


def run_semx(model: FactorModel, method: str, time_limit: float, **options: object) -> Outcome:
    start_time = time.process_time()
    try:
        result = infer_map(model, method, time_limit=time_limit, n_jobs=1, **options)
    except SemxError:
        return Outcome(-math.inf, False, time.process_time() - start_time)
    return Outcome(result.log_value, result.optimal, time.process_time() - start_time)


def extract_instance(path: Path, output_directory: Path) -> Path:
    """Copy the model, decompressed, and its evidence, which toulbar2 finds by name."""
    output_path = output_directory / path.name.removesuffix(".xz")
    with (lzma.open if path.suffix == ".xz" else open)(path, "rb") as file:
        output_path.write_bytes(file.read())
    shutil.copyfile(path.with_name(f"{output_path.name}.evid"), f"{output_path}.evid")
    return output_path


def read_references(path: Path, task: str) -> dict[str, str]:
    if not path.exists():
        return {}
    rows = csv.DictReader(path.read_text().splitlines(), delimiter="\t")
    return {row["name"]: row["reference_log10"] for row in rows if row["task"] == task}


def measure_instance(path: Path, arguments: argparse.Namespace) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as directory:
        model_path = extract_instance(path, Path(directory))
        model = read_uai(model_path).condition(read_evidence(f"{model_path}.evid"))
        options: dict[str, object] = {"seed": arguments.seed}
        if arguments.task == "MMAP":
            tokens = path.with_name(f"{model_path.name}.query").read_text().split()
            options["variables"] = [int(token) for token in tokens[1:]]
        outcomes = []
        for solver in arguments.solvers:
            if solver.startswith("toulbar2"):
                use_vns = solver == "toulbar2-vns"
                outcomes.append(run_toulbar2(model, model_path, use_vns, arguments.toulbar2_time))
            else:
                run_semx(model, solver, WARMUP_SECONDS, **options)
                # toulbar2's limit counts CPU time too.
                with mock.patch.object(threads, "_get_time", time.process_time):
                    outcomes.append(run_semx(model, solver, arguments.time_limit, **options))
        return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--task", choices=["MAP", "MMAP"], default="MAP")
    parser.add_argument("--solvers", nargs="+", help="default: auto, and both toulbar2 for MAP")
    parser.add_argument("--instances", nargs="+", default=["*"], help="glob patterns of names")
    parser.add_argument("--time-limit", type=float, default=10, help="seconds for semx")
    parser.add_argument("--toulbar2-time", type=int, default=20, help="seconds for toulbar2")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    peers = ["toulbar2", "toulbar2-vns"] if arguments.task == "MAP" else []
    arguments.solvers = arguments.solvers or ["auto", *peers]
    warnings.simplefilter("ignore", ConvergenceWarning)
    if not all(solver.startswith("toulbar2") for solver in arguments.solvers):
        for memory_limit in (None, WARMUP_MEMORY_LIMIT):
            infer_map(make_warmup_model(), memory_limit=memory_limit)
    references = read_references(arguments.directory / "index.tsv", arguments.task)
    print_header("Instance", *(f"`{solver}`" for solver in arguments.solvers), "Best known")
    for path in sorted((arguments.directory / arguments.task).iterdir()):
        name, _, extension = path.name.partition(".uai")
        if extension in ("", ".xz") and any(map(Path(name).match, arguments.instances)):
            print_row(name, *measure_instance(path, arguments), references.get(name, ""))


if __name__ == "__main__":
    main()
