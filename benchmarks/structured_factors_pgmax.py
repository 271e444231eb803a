"""Time PGMax's compiled BP on saved AND and OR factors. `structured_factors.py` runs this script.

python structured_factors_pgmax.py MODEL.npz RESULT.npz ITERATION_COUNT RUN_COUNT

Saves the CPU seconds of graph construction, and for sum-product and max-product the minimum CPU
seconds of a run and the beliefs' log odds. Compilation is not timed.
"""

import os
import sys
import time

# Restrict the process to one core before XLA sizes its thread pools.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

# Silences the warnings about slow constant folding.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import jax
import numpy as np
from pgmax import fgraph, fgroup, infer, vgroup
from timing import measure_min_seconds


def main(model_path: str, result_path: str, iteration_count: int, run_count: int) -> None:
    model = np.load(model_path)
    unary, start_time = model["unary"], time.process_time()
    variable_group = vgroup.NDVarArray(num_states=2, shape=(len(unary),))
    variables = variable_group[:]
    graph = fgraph.FactorGraph(variable_groups=variable_group)
    or_scopes = np.split(model["or_variables"], model["or_offsets"][1:-1])
    for group_type, scopes in (
        (fgroup.ANDFactorGroup, model["and_scopes"]),
        (fgroup.ORFactorGroup, or_scopes),
    ):
        graph.add_factors(group_type([[variables[i] for i in scope.tolist()] for scope in scopes]))
    engine = infer.build_inferer(graph.bp_state, backend="bp")
    results = {"setup_seconds": time.process_time() - start_time}
    for name, temperature in ("bp", 1.0), ("max-product", 0.0):

        @jax.jit
        def compute_beliefs(unary: jax.Array, temperature: float = temperature) -> jax.Array:
            arrays = engine.init(evidence_updates={variable_group: unary})
            arrays = engine.run(
                arrays, num_iters=iteration_count, damping=0.5, temperature=temperature
            )
            return engine.get_beliefs(arrays)[variable_group]

        results[name] = np.diff(compute_beliefs(unary))[:, 0]
        results[f"{name}_seconds"] = measure_min_seconds(
            lambda run=compute_beliefs: run(unary).block_until_ready(), run_count
        )
    np.savez(result_path, **results)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
