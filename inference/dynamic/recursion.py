"""The interface algorithm (Murphy 2002): forward and backward passes over one sequence."""

import math
from typing import Any

import numpy as np
from scipy.special import logsumexp

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.factors.errors import ImpossibleEvidenceError, IntractableError
from semx.factors.model import FactorModel
from semx.inference.dynamic.step_kernel import Chain, run_steps
from semx.inference.dynamic.template import SliceTemplate
from semx.inference.elimination.ordering.min_fill import compute_min_fill_order
from semx.inference.runtime.threads import Deadline
from semx.inference.tabular.buffers import (
    BYTES_PER_ENTRY,
    LINEAR_SOURCE,
    MAX_ENTRY_COUNT,
    SOURCE,
    SOURCE_ROW_STEP,
    TARGET,
    TARGET_ROW_STEP,
    Bindings,
    Buffers,
    States,
    fill_observed_marginals,
)
from semx.inference.tabular.chunks import build_hypergraph
from semx.inference.tabular.program import (
    FACTOR,
    STORED_COUNT,
    Mask,
    Program,
    Selection,
    Structure,
)
from semx.inference.tabular.row_kernel import DEADLINE_CHECK_TERMS, NODE_OVERHEAD_TERMS


class SequenceSolver:
    """Solves a dynamic network for the (T, n) observed `states`, in which -1 is unobserved.

    Its model has the variables of the current and of the previous slice. Its factors are the
    initial CPDs, the transition CPDs, and the messages that a step receives and sends. An error
    names a step by its item of `step_labels`.
    """

    def __init__(
        self, template: SliceTemplate, states: States, step_labels: Any, memory_limit: float
    ) -> None:
        cardinalities = template.names.cardinalities
        self._step_labels, self._memory_limit = step_labels, memory_limit
        self._step_count, self._variable_count = states.shape
        states = np.where(cardinalities == 1, 0, states)
        self._states = np.ascontiguousarray(
            np.hstack([states, np.roll(states, 1, axis=0)]), np.int32
        )
        self._is_free = (states < 0).any(axis=0)
        # A variable that every step observes is sliced out, and is no part of the message.
        self._interface = template.interface[self._is_free[template.interface]]
        self._message_shape = cardinalities[self._interface].tolist()
        self._message_size = math.prod(self._message_shape)
        self._check_memory(self._message_size)
        placeholder = np.ones(self._message_shape)
        messages = [(self._interface + offset, placeholder) for offset in (len(cardinalities), 0)]
        self._model = FactorModel.from_factors(
            np.tile(cardinalities, 2),
            [*template.initial_cpds, *template.transition_cpds, *messages],
        )
        self._programs = [self._plan_slice(is_initial) for is_initial in (True, False)]
        entry_count = max(program.counts[0, STORED_COUNT] for program in self._programs)
        self._check_memory(entry_count)
        node_count = max(program.node_offsets[1] for program in self._programs)
        self._buffers = Buffers.from_sizes(int(entry_count), node_count)

    def compute_log_likelihood(self) -> float:
        """Return the log probability of the observed states, which may be -inf."""
        bindings, chain = self._bind_arrays(None)
        try:
            self._run_pass(bindings, chain, 1)
        except ImpossibleEvidenceError:
            return -math.inf
        return float(chain.log_scales.sum() + logsumexp(chain.messages[-1]))

    def compute_marginals(self, is_target: Mask, smooth: bool) -> Floats:
        """Return each step's flat marginals of the targets, given all steps or those up to it."""
        bindings, chain = self._bind_arrays(is_target)
        if smooth:
            self._run_pass(bindings._replace(targets=np.empty(0)), chain, 1)
            bindings.addresses[self._message_factor, TARGET] = 0
        self._run_pass(bindings, chain, -1 if smooth else 1)
        offsets = compute_offsets(self._model.cardinalities[: self._variable_count] * is_target)
        marginals = bindings.targets[self._message_size :].reshape(self._step_count, offsets[-1])
        fill_observed_marginals(marginals, self._states, offsets, np.ones(self._step_count))
        return np.minimum(marginals, 1, out=marginals)

    def find_assignments(self) -> Ints:
        """Return the (T, n) states of the most probable sequence."""
        bindings, chain = self._bind_arrays(None)
        chain = chain._replace(assignments=self._states.copy())
        self._run_pass(bindings, chain, 1)
        chain.entries[-1] = chain.messages[-1].argmax()
        self._run_pass(bindings, chain, -1)
        assignments = chain.assignments[:, : self._variable_count].astype(np.int64)
        if len(self._interface):
            interface_states = np.unravel_index(chain.entries[1:], self._message_shape)
            assignments[:, self._interface] = np.transpose(interface_states)
        return assignments

    @property
    def _message_factor(self) -> int:
        return 2 * self._variable_count

    def _check_memory(self, entry_count: float) -> None:
        byte_count = 8 * (self._step_count + 1) * self._message_size + BYTES_PER_ENTRY * entry_count
        if byte_count > self._memory_limit or entry_count > MAX_ENTRY_COUNT:
            raise IntractableError(
                f"{self._step_count} steps with {len(self._interface)} unobserved interface "
                f"variables need about 2**{math.log2(byte_count):.1f} bytes, and memory_limit is "
                f"{self._memory_limit / 2**30:.3g} GiB"
            )

    def _plan_slice(self, is_initial: bool) -> Program:
        """Plan the first step, or any later one. The interface is left open."""
        count, model = self._variable_count, self._model
        structure, is_interface = (
            Structure.from_model(model),
            np.isin(range(count), self._interface),
        )
        is_free = np.append(self._is_free, is_interface & (not is_initial))[None]
        is_observed = np.append((self._states[:, :count] >= 0).any(axis=0), np.zeros(count, bool))
        factor_masks = np.repeat([is_initial, not is_initial], count), [not is_initial, True]
        is_kept = np.concatenate([*factor_masks, self._is_free, np.zeros(count, bool), [True]])[
            None
        ]
        # The outgoing message only joins the interface in the graph; the root takes its role.
        graph = build_hypergraph(structure, is_free, is_kept)
        is_kept[0, self._message_factor + 1] = False
        variables = np.flatnonzero(is_free)
        is_open = np.isin(variables, self._interface)
        order, _ = compute_min_fill_order(graph, Deadline(None), math.inf, is_open)
        # Reversed, the open variables give the root the layout of the incoming message.
        orders = np.append(variables[order[~is_open[order]]], self._interface[::-1])
        selection = Selection(is_free, is_observed[None], is_kept, is_kept)
        return Program.from_orders(structure, selection, orders, len(self._interface))

    def _bind_arrays(self, is_target: Mask | None) -> tuple[Bindings, Chain]:
        """Allocate the messages and, for `is_target`, the posterior and the marginals."""
        model, step_count, size = self._model, self._step_count, self._message_size
        message_count = (step_count + 1) * size
        potentials = model.log_tables, model.log_unary
        bindings = Bindings.from_potentials(model, *potentials, self._states, message_count)
        addresses, message_start = bindings.addresses, len(bindings.sources) - message_count
        columns = [SOURCE, SOURCE_ROW_STEP, LINEAR_SOURCE]
        addresses[self._message_factor, columns] = message_start, size, -1
        posterior = np.ones(size)
        if is_target is not None:
            offsets = compute_offsets(model.cardinalities[: self._variable_count] * is_target)
            unaries = model.n_factors + np.flatnonzero(is_target)
            addresses[unaries, TARGET] = size + offsets[:-1][is_target]
            addresses[unaries, TARGET_ROW_STEP] = offsets[-1]
            bindings = bindings._replace(targets=np.zeros(size + step_count * offsets[-1]))
            posterior = bindings.targets[:size]
        messages = bindings.sources[message_start:].reshape(step_count + 1, size)
        entries, assignments = np.zeros(step_count + 1, np.int64), np.empty((0, 0), np.int32)
        return bindings, Chain(messages, np.zeros(step_count), posterior, entries, assignments)

    def _run_pass(self, bindings: Bindings, chain: Chain, direction: int) -> None:
        """Run every step, in calls that are short enough for Ctrl-C to take effect."""
        all_steps = range(self._step_count)
        slices = list(zip(self._programs, (all_steps[:1], all_steps[1:]), strict=True))
        for program, steps in slices[::direction]:
            nodes = program.nodes[: program.node_offsets[1]]
            message_leaf = np.argmax(nodes[:, FACTOR] == self._message_factor)
            step_cost = program.counts.sum() + NODE_OVERHEAD_TERMS * len(nodes)
            call_size = math.ceil(DEADLINE_CHECK_TERMS / step_cost)
            for start in range(0, len(steps), call_size):
                call_steps = steps[::direction][start : start + call_size]
                arrays = nodes, program.axes, bindings, self._buffers, chain
                step = run_steps(*arrays, message_leaf, call_steps[0], len(call_steps), direction)
                if step >= 0:
                    raise ImpossibleEvidenceError(
                        f"the evidence of step {self._step_labels[step]} has probability zero, "
                        "given that of the steps before it"
                    )
