"""Routes a task on a structured model to native message passing, or to its decomposition."""

import dataclasses
from typing import Any

import numpy as np

from semx.factors.decomposition import DEFAULT_MAX_TABLE_SIZE
from semx.factors.model import FactorModel
from semx.inference.runtime.threads import Deadline
from semx.inference.structured import selection
from semx.inference.structured.decomposed import DecomposedModel
from semx.inference.structured.engine import get_factors
from semx.inference.structured.max_product import run_max_product
from semx.inference.structured.sum_product import run_sum_product

# Their cost depends on the treewidth, which a chain of small factors keeps lowest.
_ELIMINATION_METHODS = frozenset({"auto", "exact", "join-graph"})
# They change one variable at a time, so deterministic auxiliary variables would freeze them.
_SINGLE_SITE_METHODS = frozenset({"gibbs", "mean-field", "tempering"})
# A mean-field sweep over a table of this size takes under 0.1 s.
MAX_SINGLE_SITE_TABLE_SIZE = 2**20
# The other methods' approximations are tighter on one table, up to twelve binary variables.
MAX_TABLE_SIZE = 2**12
# They process each factor's table, so one table for each is used only up to this total.
MAX_TOTAL_TABLE_SIZE = 2**20


def run_structured_task(
    backend: Any, name: str | None, task: str, model: FactorModel, *arguments: Any
) -> Any:
    """Return ``getattr(backend, task)(model, *arguments)`` for a model with structured factors.

    `name` is the method's name, if it has one. The last of `arguments` is the `Options`.
    """
    solver, options = getattr(backend, task), arguments[-1]
    if getattr(backend, "supports_structured_factors", False):
        return solver(model, *arguments)
    if name in ("bp", "max-product") and options.schedule != "residual":
        return (run_sum_product if name == "bp" else run_max_product)(model, options)
    if name == "auto" and task != "infer_marginal_map":
        select = selection.infer_beliefs if task == "infer" else selection.find_map
        return select(solver, model, options)
    if name == "gibbs" and _count_table_entries(model) > MAX_TABLE_SIZE:
        from semx.inference.structured.chains import StructuredChains  # slow to import

        return backend.run_chains(model, options, True, StructuredChains)
    deadline, maximize = Deadline(options.time_limit), task == "infer_map"
    if name == "exact" and task != "infer_marginal_map":
        result = selection.solve_forest(model, options, maximize)
        if result is not None:
            return dataclasses.replace(result, method="exact")
    decomposed = DecomposedModel.from_model(
        model, maximize, _choose_table_size(model, name), options.memory_limit
    )
    if task == "infer_marginal_map":
        return decomposed.solve_marginal_map(solver, arguments[0], options, deadline)
    result = decomposed.solve(solver, options, deadline)
    if name == "exact" and maximize and not result.optimal:
        # A large noisy-OR's auxiliary variables must be summed out.
        variables = np.arange(model.n_variables)
        return decomposed.solve_marginal_map(
            backend.infer_marginal_map, variables, options, deadline
        )
    if name in _SINGLE_SITE_METHODS and decomposed.has_auxiliaries:
        failure = (
            f"a factor has more than {MAX_SINGLE_SITE_TABLE_SIZE} entries, and its auxiliary "
            "variables can freeze the marginals; use 'bp' or 'auto'"
        )
        diagnostics = {**result.diagnostics, "check_failure": failure}
        return dataclasses.replace(result, converged=False, diagnostics=diagnostics)
    return result


def _count_table_entries(model: FactorModel) -> int:
    """Return the total size of the distinct tables of the structured factors."""
    return sum(group.table_size for group in get_factors(model).groups)


def _choose_table_size(model: FactorModel, name: str | None) -> int:
    """Return the ``max_table_size`` of the decomposition for the method `name`."""
    groups = get_factors(model).groups
    if name in _SINGLE_SITE_METHODS:
        return MAX_SINGLE_SITE_TABLE_SIZE
    sizes = [
        len(group.factors) * group.table_size
        for group in groups
        if group.table_size <= MAX_TABLE_SIZE
    ]
    if name in _ELIMINATION_METHODS or sum(sizes) > MAX_TOTAL_TABLE_SIZE:
        return DEFAULT_MAX_TABLE_SIZE
    return MAX_TABLE_SIZE
