"""`DynamicInference`: filtering, smoothing and decoding on a dynamic Bayesian network."""

from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pgmpy.factors.discrete import DiscreteFactor

from semx.factors.arrays import compute_offsets
from semx.factors.errors import IntractableError, InvalidEvidenceError, InvalidOptionError
from semx.factors.names import Names
from semx.inference.dynamic.recursion import SequenceSolver
from semx.inference.dynamic.template import Node, SliceTemplate
from semx.inference.elimination.problem import get_memory_limit
from semx.inference.options import Options
from semx.inference.tabular.encoding import encode_frame
from semx.inference.tabular.result_frames import (
    build_probability_frame,
    complete_frame,
    select_targets,
)

# A step's states in both slices, and their copies, for each variable.
BYTES_PER_STEP_VARIABLE = 32


class DynamicInference:
    """Exact inference on a pgmpy ``DynamicBayesianNetwork``, in time linear in the step count.

    A sequence is a DataFrame with a row for each step, in order, and a column for each observed
    variable. NaN is unobserved. Each call reads the network anew, so an edit takes effect.

    Parameters
    ----------
    model : DynamicBayesianNetwork
    memory_limit : int, optional
        As for `infer`. Each step stores 8 bytes for each joint state of the unobserved variables
        that have a child in the next slice.

    Raises
    ------
    ImpossibleEvidenceError
        From a method whose evidence has probability zero. It names the first impossible step.
    """

    def __init__(self, model: Any, memory_limit: int | None = None) -> None:
        SliceTemplate.from_network(model)
        self.model = model
        self._memory_limit = get_memory_limit(Options(memory_limit=memory_limit))

    def filter_states(
        self, data: pd.DataFrame, variables: Iterable[Hashable] | None = None
    ) -> pd.DataFrame:
        """Compute each step's marginals given the steps up to it, in columns "variable_state".

        The default `variables` are those that at least one step leaves unobserved. Rows of NaN at
        the end of `data` give a forecast.
        """
        return self._compute_probability_frame(data, variables, smooth=False)

    def smooth_states(
        self, data: pd.DataFrame, variables: Iterable[Hashable] | None = None
    ) -> pd.DataFrame:
        """Compute each step's marginals given all steps. Otherwise as `filter_states`."""
        return self._compute_probability_frame(data, variables, smooth=True)

    def decode_states(self, data: pd.DataFrame) -> pd.DataFrame:
        """Return `data` completed by the most probable sequence of all unobserved states."""
        template = SliceTemplate.from_network(self.model)
        states, column_variables = encode_frame(data, template.names)
        solver = SequenceSolver(template, states, data.index, self._memory_limit)
        return complete_frame(
            template.names, data, column_variables, states, solver.find_assignments()
        )

    def compute_log_likelihood(self, data: pd.DataFrame) -> float:
        """Return the natural log of the probability of `data`; -inf if it is impossible."""
        template = SliceTemplate.from_network(self.model)
        states, _ = encode_frame(data, template.names)
        solver = SequenceSolver(template, states, data.index, self._memory_limit)
        return solver.compute_log_likelihood()

    def query(
        self,
        variables: Iterable[Node],
        evidence: Mapping[Node, Hashable] | None = None,
        args: str = "exact",
    ) -> dict[Node, DiscreteFactor]:
        """Compute the marginal of each ``(variable, step)`` given all `evidence`.

        The arguments and the result are those of pgmpy's ``DBNInference.query``.
        """
        if not isinstance(args, str) or args != "exact":
            raise InvalidOptionError(f"args must be 'exact', got {args!r}")
        return self._compute_factors(variables, evidence, smooth=True)

    def backward_inference(
        self, variables: Iterable[Node], evidence: Mapping[Node, Hashable] | None = None
    ) -> dict[Node, DiscreteFactor]:
        """Run `query`, under the other name that ``DBNInference`` has for it."""
        return self.query(variables, evidence)

    def forward_inference(
        self, variables: Iterable[Node], evidence: Mapping[Node, Hashable] | None = None
    ) -> dict[Node, DiscreteFactor]:
        """Compute the marginal of each ``(variable, step)`` given the `evidence` up to its step."""
        return self._compute_factors(variables, evidence, smooth=False)

    def _compute_probability_frame(
        self, data: pd.DataFrame, variables: Iterable[Hashable] | None, smooth: bool
    ) -> pd.DataFrame:
        template = SliceTemplate.from_network(self.model)
        states, column_variables = encode_frame(data, template.names)
        targets = select_targets(template.names, states, column_variables, variables)
        solver = SequenceSolver(template, states, data.index, self._memory_limit)
        marginals = solver.compute_marginals(np.isin(range(states.shape[1]), targets), smooth)
        return build_probability_frame(template.names, targets, marginals, data.index)

    def _compute_factors(
        self, variables: Iterable[Node], evidence: Mapping[Node, Hashable] | None, smooth: bool
    ) -> dict[Node, DiscreteFactor]:
        template = SliceTemplate.from_network(self.model)
        names, variable_count = template.names, len(template.names.cardinalities)
        if not isinstance(evidence, Mapping | None):
            raise InvalidEvidenceError(f"evidence must be a dict, not {type(evidence).__name__}")
        if isinstance(variables, str) or not isinstance(variables, Iterable):
            raise InvalidEvidenceError(
                f"variables must be a list of (variable, step) pairs, got {variables!r}"
            )
        queried = dict.fromkeys(_resolve_node(names, node) for node in variables)
        observed = {_resolve_node(names, node): state for node, state in (evidence or {}).items()}
        step_count = 1 + max((step for _, step in [*queried, *observed]), default=-1)
        if BYTES_PER_STEP_VARIABLE * step_count * variable_count > self._memory_limit:
            raise IntractableError(
                f"{step_count} steps of {variable_count} variables exceed memory_limit, which is "
                f"{self._memory_limit / 2**30:.3g} GiB"
            )
        states = np.full((step_count, variable_count), -1, np.int32)
        for (variable, step), state in observed.items():
            if (variable, step) in queried:
                raise InvalidEvidenceError(
                    f"variable {(names.variables[variable], step)!r} is both queried and observed"
                )
            states[step, variable] = names.get_state_index(variable, state)
        is_target = np.isin(range(variable_count), [variable for variable, _ in queried])
        solver = SequenceSolver(template, states, range(step_count), self._memory_limit)
        marginals = solver.compute_marginals(is_target, smooth)
        offsets, factors = compute_offsets(names.cardinalities * is_target), {}
        for variable, step in queried:
            node = names.variables[variable], step
            values = marginals[step, offsets[variable] : offsets[variable + 1]]
            state_names = {node: list(names.get_state_names(variable))}
            factors[node] = DiscreteFactor([node], [len(values)], values, state_names)
        return factors


def _resolve_node(names: Names, node: Any) -> tuple[int, int]:
    """Return the variable index and the step of a pair or of a pgmpy ``DynamicNode``."""
    pair = node.to_tuple() if hasattr(node, "to_tuple") else node
    match pair:
        case (name, Integral() as step) if int(step) >= 0:
            return names.get_variable_index(name), int(step)
    raise InvalidEvidenceError(
        f"variables and evidence must contain (variable, step) pairs with step >= 0, got {node!r}"
    )
