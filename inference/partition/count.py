"""A finished count, and the marginals, samples and factor beliefs that its circuit gives."""

import math
from dataclasses import dataclass

import numpy as np

from semx.factors.arrays import Floats, Ints
from semx.inference.partition.circuit import SAMPLES_PER_PASS, Circuit, distribute_flow
from semx.inference.partition.cnf import WeightedCnf
from semx.inference.sampling.compact import CompactModel, Samples
from semx.inference.sampling.random_bits import create_random_state

# A smaller probability that a variable is free is the rounding error of its literals' flows.
MIN_FREE_PROBABILITY = 1e-12


@dataclass(frozen=True, eq=False)
class Count:
    """The node ``root`` of ``circuit``, which is 0 if ``cnf`` has no solution."""

    cnf: WeightedCnf
    circuit: Circuit
    root: int
    is_exact: bool

    @property
    def log_z(self) -> float:
        """Log Z of the compact model, or its estimate."""
        return float(self.circuit.log_values[self.root]) + self.cnf.log_constant

    def assume_states(self, state_indices: Ints) -> Count:
        """Return the count given the states, over the recorded branches only."""
        circuit = self.circuit.assume_literals(self.cnf.state_literals[state_indices])
        return Count(self.cnf, circuit, self.root, self.is_exact)

    def compute_marginals(self, state_offsets: Ints) -> Floats:
        """Return the flat marginals of the compact model."""
        flows = self._distribute_flow(np.zeros(1, np.int64), 0)[0].reshape(-1, 2)
        free_probabilities = 1 - flows.sum(axis=1, keepdims=True)
        free_probabilities[free_probabilities < MIN_FREE_PROBABILITY] = 0
        weights = np.exp(self.circuit.log_values[: flows.size]).reshape(-1, 2)
        marginals = (flows + free_probabilities * weights).ravel()[self.cnf.state_literals]
        totals = np.add.reduceat(marginals, state_offsets[:-1])
        return marginals / totals.repeat(np.diff(state_offsets))

    def draw_samples(
        self, state_offsets: Ints, sample_count: int, rng: np.random.Generator
    ) -> Samples:
        """Draw assignments of the compact model independently."""
        states = np.arange(state_offsets[-1]) - state_offsets[:-1].repeat(np.diff(state_offsets))
        true_weights, batches = np.exp(self.cnf.literal_log_weights[::2, None]), []
        for _ in range(math.ceil(sample_count / SAMPLES_PER_PASS)):
            masks = self._distribute_flow(create_random_state(rng), -1)[1]
            is_true = np.unpackbits(masks.view(np.uint8)).reshape(-1, SAMPLES_PER_PASS)
            is_free = (is_true[::2] | is_true[1::2]) == 0
            is_true[::2] |= is_free & (rng.random(is_free.shape) < true_weights)
            is_true[1::2] = 1 - is_true[::2]
            terms = is_true[self.cnf.state_literals] * states[:, None]
            batches.append(np.add.reduceat(terms, state_offsets[:-1]).astype(np.uint16))
        return np.hstack(batches)[:, :sample_count]

    def _distribute_flow(self, random_state: Ints, root_mask: int) -> tuple[Floats, Ints]:
        item_count, literal_count = len(self.circuit.log_values), 2 * self.cnf.variable_count
        flows, masks = np.zeros(item_count), np.zeros(item_count, np.int64)
        flows[self.root], masks[self.root] = 1, root_mask
        distribute_flow(self.circuit, flows, masks, random_state)
        return flows[:literal_count], masks[:literal_count]


@dataclass(frozen=True, eq=False)
class CountFactorBeliefs:
    """A ``factor_source`` that applies the chain rule, with two passes for each condition."""

    compact: CompactModel
    count: Count
    marginals: Floats

    def __call__(self, factor: int) -> Floats:
        reduction, state_offsets = self.compact.reduction, self.compact.model.state_offsets
        scope = reduction.model.scope(range(reduction.model.n_factors)[factor])
        free_scope = np.searchsorted(reduction.free_variables, scope)
        free_scope = free_scope[np.isin(scope, reduction.free_variables)]
        joint = self._compute_joint(
            state_offsets[free_scope[:, None] + np.arange(2)], [], self.marginals
        )
        offsets = reduction.state_offsets
        supports = [
            reduction.states[offsets[variable] : offsets[variable + 1]] for variable in scope
        ]
        belief = np.zeros(reduction.model.cardinalities[scope])
        belief[np.ix_(*supports)] = joint.reshape([len(states) for states in supports])
        return belief

    def _compute_joint(self, state_ranges: Ints, assumed: list[int], marginals: Floats) -> Floats:
        """Return the joint distribution of the variables with `state_ranges`, given `assumed`."""
        if len(state_ranges) <= 1:
            return marginals[slice(*state_ranges[0])] if len(state_ranges) else np.ones(())
        joint, first_state = np.zeros(np.diff(state_ranges).ravel()), state_ranges[0, 0]
        for state in first_state + np.flatnonzero(marginals[slice(*state_ranges[0])]):
            conditionals = marginals
            if marginals[state] < 1:
                count = self.count.assume_states(np.array([*assumed, state]))
                conditionals = count.compute_marginals(self.compact.model.state_offsets)
            remainder = self._compute_joint(state_ranges[1:], [*assumed, state], conditionals)
            joint[state - first_state] = marginals[state] * remainder
        return joint
