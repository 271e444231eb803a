"""The errors in log10 Z and in the marginals on hard models, on one core.

python benchmarks/hard_log_z.py DIRECTORY [--methods auto bp] [--instances 'link*']

DIRECTORY is searched for NAME.uai or NAME.uai.xz, with NAME.uai.evid. A model is measured if its
log10 Z is in NAME.uai.PR, or in DIRECTORY/index.tsv, which has the columns task, name and
reference_log10. If NAME.uai.MAR exists, the marginals are measured too.

Each cell has the error in log10 Z, with its reported standard error, `*` if the result is exact and
`?` if it did not converge; then the mean total variation of the unobserved variables' marginals;
then the method that `auto` selected, and the CPU seconds. Time limits count CPU time.

`--ganak PYTHON` adds the exact model counter Ganak, from an environment with pyganak. It runs on
the models that are propositional formulas.
"""

import argparse
import json
import math
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from hard_map import extract_instance, read_references
from markdown_table import print_header, print_row
from synthetic_models import make_warmup_model

from semx.factors import FactorModel, SemxError, ising_grid, read_evidence, read_result, read_uai
from semx.inference import Beliefs, ConvergenceWarning, infer
from semx.inference.runtime import threads

# Published values that are wrong. linkage_15 is solved by a junction tree. relational_1 is a
# complete bipartite graph with one table, so its Z is a double sum over the numbers of true states.
CORRECTED_REFERENCES = {"linkage_15": -73.8729, "relational_1": 314.0302}
GANAK_PROGRAM = """
import json, math, resource, sys, time, pyganak
variable_count, clauses, time_limit = json.load(sys.stdin)
counter, start_time = pyganak.Counter(), time.process_time()
resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(start_time + time_limit),) * 2)
counter.new_vars(variable_count)
counter.add_clauses(clauses)
print(math.log10(counter.count()), time.process_time() - start_time)
"""


def run_ganak(model: FactorModel, log10_z: float, arguments: argparse.Namespace) -> str:
    """Return Ganak's cell, which is empty unless `model` is binary with entries 0 and 1."""
    log_values = np.append(model.log_unary, model.log_tables)
    if (model.cardinalities != 2).any() or not np.isin(log_values, [0, -np.inf]).all():
        return ""
    clauses = [
        ((np.array(scope) + 1) * (1 - 2 * states)).tolist()
        for scope, table in model.log_factors()
        for states in np.argwhere(table == -np.inf)
    ]
    problem = json.dumps([model.n_variables, clauses, arguments.time_limit or 3600])
    command = [arguments.ganak, "-c", GANAK_PROGRAM]
    process = subprocess.run(command, input=problem, stdout=subprocess.PIPE, text=True, check=False)
    if process.returncode:
        return "timeout" if process.returncode < 0 else "error"
    estimate, seconds = map(float, process.stdout.split()[-2:])
    return f"{estimate - log10_z:+.3f}* ({seconds:.1f} s)"


def describe_errors(
    beliefs: Beliefs, log10_z: float, marginals: np.ndarray | None, count: int
) -> str:
    """Format the errors of `beliefs`. `count` is the number of unobserved variables."""
    text = f"{beliefs.log_z / math.log(10) - log10_z:+.3f}"
    if beliefs.log_z_standard_error is not None:
        text += f" ± {beliefs.log_z_standard_error / math.log(10):.3f}"
    text += "*" * (beliefs.log_z_kind == "exact") + "?" * (not beliefs.converged)
    if marginals is not None:
        text += f", {np.abs(beliefs.marginals.flat - marginals).sum() / 2 / count:.1e}"
    return text


def run_method(
    model: FactorModel, method: str, arguments: argparse.Namespace
) -> Beliefs | SemxError:
    limits = {"time_limit": arguments.time_limit or None, "memory_limit": arguments.memory_limit}
    try:
        return infer(model, method, seed=arguments.seed, n_jobs=1, **limits)
    except SemxError as error:
        return error


def load_kernels() -> None:
    """Compile or load the kernels, since the CPU clock does not pause for that."""
    model = make_warmup_model()
    for method in ("exact", "bp", "tempering", "importance"):
        infer(model, method, max_iter=1)
    triple = FactorModel.from_factors([3] * 3, [((0, 1, 2), np.arange(27).reshape(3, 3, 3))])
    for bp_model in (triple, ising_grid(3, 3)):
        infer(bp_model, "bp", warm_start=infer(bp_model, "exact"))
    infer(triple, "conditioning").factor_belief(0)


def measure_instance(path: Path, log10_z: float, arguments: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        model_path = extract_instance(path, Path(directory))
        evidence = read_evidence(f"{model_path}.evid")
        model = read_uai(model_path).condition(evidence)
    marginals, marginals_path = None, path.with_name(f"{model_path.name}.MAR")
    if marginals_path.exists() and model_path.stem not in CORRECTED_REFERENCES:
        marginals = np.concatenate(read_result(marginals_path))  # type: ignore[arg-type]
    cells = []
    for method in arguments.methods:
        start_time = time.process_time()
        result = run_method(model, method, arguments)
        seconds = time.process_time() - start_time
        if isinstance(result, SemxError):
            cells.append(type(result).__name__)
        else:
            errors = describe_errors(result, log10_z, marginals, model.n_variables - len(evidence))
            selected = f"`{result.method}`, " if method == "auto" else ""
            cells.append(f"{errors} ({selected}{seconds:.1f} s)")
    if arguments.ganak:
        cells.append(run_ganak(model, log10_z, arguments))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--methods", nargs="+", default=["auto"])
    parser.add_argument("--instances", nargs="+", default=["*"], help="glob patterns of names")
    parser.add_argument("--time-limit", type=float, default=20, help="seconds; 0 for no limit")
    parser.add_argument("--memory-limit", type=int, help="bytes")
    parser.add_argument("--ganak", help="a Python interpreter that has pyganak")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    load_kernels()
    threads._get_time = time.process_time
    references = read_references(arguments.directory / "index.tsv", "PR")
    titles = [f"`{method}`" for method in arguments.methods] + ["Ganak"] * bool(arguments.ganak)
    print_header("Instance", "log10 Z", *titles)
    for path in sorted(arguments.directory.rglob("*.uai*")):
        name, _, extension = path.name.partition(".uai")
        if extension not in ("", ".xz") or not any(map(Path(name).match, arguments.instances)):
            continue
        if (result_path := path.with_name(f"{name}.uai.PR")).exists():
            references[name] = str(read_result(result_path) / math.log(10))  # type: ignore[operator]
        if name in references:
            log10_z = CORRECTED_REFERENCES.get(name, float(references[name]))
            print_row(name, f"{log10_z:.3f}", *measure_instance(path, log10_z, arguments))


if __name__ == "__main__":
    main()
