"""The arithmetic circuit that the counter records, and the passes over it (Darwiche 2003).

A node sums one or two branches, and a branch multiplies items. An item is a leaf or a node. The
leaves are the literals and then the distinct weights of soft clauses. Every branch is recorded
after those of the nodes among its items.
"""

import math
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.partition.sat import Flags, Indices
from semx.inference.runtime.jit import inline_jitable, nonallocating_kernel
from semx.inference.sampling.random_bits import draw_uniform

# `distribute_flow` draws one sample for each bit of an int64.
SAMPLES_PER_PASS = 64
# The costs of a pass on one AMD EPYC core.
SECONDS_PER_BRANCH = 2e-8
SECONDS_PER_ITEM = 1e-9


class Circuit(NamedTuple):
    """Append-only arrays. ``log_values`` has an entry for each item.

    A sampled branch's entry in ``branch_log_values`` is divided by its inclusion probability.
    """

    log_values: Floats
    branch_log_values: Floats
    branch_nodes: Indices
    is_first_branch: Flags
    item_offsets: Indices
    items: Indices

    def get_prefix(self, value_count: int, branch_count: int) -> Circuit:
        """Return views of the parts that are in use."""
        return Circuit(
            self.log_values[:value_count],
            self.branch_log_values[:branch_count],
            self.branch_nodes[:branch_count],
            self.is_first_branch[:branch_count],
            self.item_offsets[: branch_count + 1],
            self.items[: self.item_offsets[branch_count]],
        )

    def assume_literals(self, literals: Ints) -> Circuit:
        """Return the circuit with `literals` true and of weight 1, and without sampling weights."""
        circuit = self._replace(
            log_values=self.log_values.copy(), branch_log_values=self.branch_log_values.copy()
        )
        circuit.log_values[literals], circuit.log_values[literals ^ 1] = 0, -np.inf
        _evaluate_nodes(circuit)
        return circuit

    def predict_pass_seconds(self) -> float:
        """Return the predicted time of one pass."""
        return SECONDS_PER_BRANCH * len(self.branch_nodes) + SECONDS_PER_ITEM * len(self.items)


@inline_jitable
def add_logs(first: float, second: float) -> float:
    """Return ``log(exp(first) + exp(second))``."""
    high, low = (first, second) if first > second else (second, first)
    return high + math.log1p(math.exp(low - high)) if low > -np.inf else high


@nonallocating_kernel
def _evaluate_nodes(circuit: Circuit) -> None:
    log_values = circuit.log_values
    for branch in range(len(circuit.branch_nodes)):
        node, log_value = circuit.branch_nodes[branch], 0.0
        for offset in range(circuit.item_offsets[branch], circuit.item_offsets[branch + 1]):
            log_value += log_values[circuit.items[offset]]
        circuit.branch_log_values[branch] = log_value
        if not circuit.is_first_branch[branch]:
            log_value = add_logs(log_value, log_values[node])
        log_values[node] = log_value


@nonallocating_kernel
def distribute_flow(
    circuit: Circuit, flows: Floats, sample_masks: Ints, random_state: Ints
) -> None:
    """Pass the root's probability and samples down to the leaves.

    An item's flow is the probability that an assignment uses it, and its mask has a bit for each
    sample that does. Both start as zero, except at the root.
    """
    for branch in range(len(circuit.branch_nodes) - 1, -1, -1):
        node = circuit.branch_nodes[branch]
        if not flows[node] > 0:
            continue
        probability = math.exp(circuit.branch_log_values[branch] - circuit.log_values[node])
        mask = sample_masks[node]
        undecided = 0 if circuit.is_first_branch[branch] else mask
        while undecided != 0:
            bit = undecided & -undecided
            undecided ^= bit
            if draw_uniform(random_state) > probability:
                mask ^= bit
        sample_masks[node] ^= mask
        flow = flows[node] * probability
        for offset in range(circuit.item_offsets[branch], circuit.item_offsets[branch + 1]):
            flows[circuit.items[offset]] += flow
            sample_masks[circuit.items[offset]] |= mask
