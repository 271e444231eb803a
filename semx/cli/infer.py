"""``semx infer``: solve a UAI file and print the competition's result format."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from semx.cli.options import Jobs


class Task(StrEnum):
    MAR = "MAR"
    PR = "PR"
    MAP = "MAP"
    MPE = "MPE"
    MMAP = "MMAP"


def infer(
    file: Annotated[Path, typer.Argument(help="A model in the UAI format.")],
    evidence: Annotated[Path | None, typer.Option(help="A UAI evidence file.")] = None,
    task: Annotated[
        Task,
        typer.Option(
            case_sensitive=False,
            help="Marginals, log10 Z, the best assignment (MAP or MPE), or marginal MAP.",
        ),
    ] = Task.MAR,
    query: Annotated[
        Path | None, typer.Option(help="A UAI query file: the variables of --task MMAP.")
    ] = None,
    method: Annotated[
        str, typer.Option(help="auto, exact, join-graph, bp, trbp, ctrw, trws, graph-cut, ...")
    ] = "auto",
    time_limit: Annotated[float | None, typer.Option(min=0, help="Seconds of inference.")] = None,
    memory_limit: Annotated[
        float | None, typer.Option(min=0, max=2**20, help="GiB for exact and join-graph tables.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the methods that draw random numbers.")] = 0,
    jobs: Jobs = None,
) -> None:
    """Compute the marginals, log10 Z, MAP or marginal MAP of a UAI model."""
    import warnings

    from semx import factors, inference

    if (task is Task.MMAP) != (query is not None):
        raise factors.InvalidOptionError(
            "--task MMAP needs --query FILE"
            if query is None
            else f"--query needs --task MMAP, got {task}"
        )
    model = factors.read_uai(file)
    variables = None if query is None else factors.read_query(query)
    if variables and max(variables) >= model.n_variables:
        raise factors.InvalidEvidenceError(
            f"{query}: the model has no variable {max(variables)}; "
            f"its variables are 0 to {model.n_variables - 1}"
        )
    if evidence is not None:
        try:
            model = model.condition(factors.read_evidence(evidence))
        except factors.InvalidEvidenceError as error:
            raise factors.InvalidEvidenceError(f"{evidence}: {error}") from None
    options: dict[str, Any] = {
        "time_limit": time_limit,
        "memory_limit": None if memory_limit is None else int(memory_limit * 2**30),
        "seed": seed,
        "n_jobs": jobs,
    }
    result: inference.Beliefs | inference.MapResult
    solution: object
    with warnings.catch_warnings(action="ignore", category=inference.ConvergenceWarning):
        if task in (Task.MAP, Task.MPE, Task.MMAP):
            result = inference.infer_map(model, method, variables=variables, **options)
            states = result.assignment.tolist()
            solution = states if variables is None else dict(zip(variables, states, strict=True))
            guarantee = "optimal" if result.optimal else "not proved optimal"
        else:
            result = inference.infer(model, method, **options)
            solution = result.log_z if task is Task.PR else result.marginals.values()
            guarantee = f"log Z: {result.log_z_kind}"
    sys.stdout.write(factors.format_result(task, solution))
    convergence_note = "" if result.converged else "; did not converge"
    print(f"method: {result.method}; {guarantee}{convergence_note}", file=sys.stderr)
