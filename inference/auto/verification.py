"""The choice between messages and samples, and the verification of one against the other.

A fixed point of message passing can represent one mode of several, so a small residual does not
imply a small error. Samples can miss a mode too, and are noisier than good messages.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.table_entries import multiply_marginals
from semx.inference.auto.error_bounds import iterate_error_bounds
from semx.inference.auto.gibbs_check import check_by_gibbs
from semx.inference.elimination.analysis import ModelAnalysis
from semx.inference.message_passing.sum_product import BeliefPropagation
from semx.inference.results import Beliefs, Marginals
from semx.inference.sampling.agreement import (
    MAX_DIFFERENCE,
    NO_SAMPLES_FAILURE,
    compute_differences,
    compute_rms,
    is_disagreement,
    reject_beliefs,
)
from semx.inference.sampling.compact import CompactModel
from semx.inference.sampling.estimation import MAX_CONVERGED_LOG_Z_ERROR, MAX_STABLE_ERROR
from semx.inference.sampling.population import MAX_SOFT_PENALTY
from semx.inference.warm_start import encode_one_hot, find_best_states, get_assignment

# Samples replace the messages' marginals or log Z if they differ by this many standard errors.
MIN_Z_SCORE = 2.0
# The threshold for one state is higher, because there are many and each error is estimated.
MIN_STATE_Z_SCORE = 6.0
# A proved bound on every error that replaces sampling. The actual error is several times smaller.
MAX_PROVED_ERROR = 0.15
# Beliefs that give a mode less than this weight have missed it.
MAX_MISSED_MODE_WEIGHT = 0.1
# An estimate of log Z that is this far below a lower bound is not just noisy.
MAX_LOG_Z_DEFICIT = 2.0
# Samples with a greater standard error of log Z have biased marginals too.
MAX_INFORMATIVE_ERROR = 1.0
# The standard error of log Z that a verified result may have, per square root of a variable. The
# noise of annealing grows at that rate.
MAX_LOG_Z_ERROR_RATE = 0.02
# Tables with more entries are not copied to determine whether their zeros are coupled.
MAX_SCANNED_ENTRIES = 2**22
# Restarts of BP, from the next most probable states. Less probable modes rarely matter.
MAX_RESTART_COUNT = 3
# The set-up and first iteration of BP, which cannot be interrupted: per factor variable in a
# pairwise model, and per factor variable and table entry in any other.
PAIRWISE_SECONDS_PER_SLOT = 3e-7
SECONDS_PER_SLOT = 3e-6
SECONDS_PER_ENTRY = 6e-7
# Ranks the tied states of a symmetric fixed point at random.
TIE_BREAKING_NOISE = 1e-6
NO_TIME_FAILURE = "no time remained for an independent estimate"


def has_coupled_zeros(analysis: ModelAnalysis) -> bool:
    """Return whether zeros or huge penalties couple supported states, which can trap all chains."""
    log_tables, strengths = analysis.model.log_tables, analysis.model.strengths
    max_penalty = max(
        -float(log_tables.min(initial=0)) * float(strengths.max(initial=1)),
        -float(log_tables.max(initial=0)) * float(strengths.min(initial=0)),
    )
    if max_penalty < MAX_SOFT_PENALTY:
        return False
    if analysis.reduction is None or analysis.entry_count > MAX_SCANNED_ENTRIES:
        return True
    axes = np.arange(len(analysis.reduction.graph.variables))
    return bool(analysis.reduction.gather_log_tables(axes)[0].min(initial=0) <= -MAX_SOFT_PENALTY)


def can_start_messages(analysis: ModelAnalysis) -> bool:
    """Return whether the time limit allows the set-up and the first iteration of BP."""
    budget, arities = analysis.budget, analysis.model.arities
    seconds = PAIRWISE_SECONDS_PER_SLOT * arities.sum()
    if arities.max(initial=0) > 2:
        seconds = SECONDS_PER_SLOT * arities.sum() + SECONDS_PER_ENTRY * analysis.entry_count
    return not budget.deadline.expired() and budget.can_start(seconds)


def is_confirmed(messages: Beliefs, samples: Beliefs) -> bool:
    """Return whether converged `messages` equal `samples` within the noise of these."""
    return messages.converged and not (
        _has_other_marginals(messages, samples) or _has_other_log_z(messages, samples)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Verifier:
    """Combines and checks results. ``max_iter`` limits each run of BP."""

    analysis: ModelAnalysis
    compact: CompactModel | None
    has_zeros: bool
    max_iter: int | None

    def verify_beliefs(self, messages: Beliefs, samples: Beliefs | None) -> Beliefs:
        """Return the better of both, marked as not converged unless it is confirmed."""
        messages = self._attach_lower_bound(messages)
        if samples is None or _is_uninformative(messages, samples):
            error = _merge_estimates(messages, samples).log_z_standard_error if samples else None
            messages = dataclasses.replace(messages, log_z_standard_error=error)
            if self.has_zeros and messages.converged:
                return reject_beliefs(messages, NO_SAMPLES_FAILURE)
            return self._verify_messages(messages, samples)
        if _is_refuted(samples, messages):
            return reject_beliefs(messages, "the sampled log Z is below a lower bound")
        beliefs = _merge_estimates(messages, samples)
        differences, is_inconclusive = compute_differences(beliefs, samples), False
        if beliefs.converged and is_disagreement(differences):
            is_inconclusive = not self.has_zeros and _is_noise(differences, samples)
            if not is_inconclusive:
                beliefs = reject_beliefs(beliefs, f"sampling differs by {differences.max():.2f}")
        log_z_error, variable_count = beliefs.log_z_standard_error, len(beliefs.marginals)
        max_error = max(MAX_CONVERGED_LOG_Z_ERROR, MAX_LOG_Z_ERROR_RATE * variable_count**0.5)
        if beliefs.converged and log_z_error is not None and log_z_error > max_error:
            is_inconclusive = not self.has_zeros and beliefs.log_z == messages.log_z
            if not is_inconclusive:
                beliefs = reject_beliefs(beliefs, f"log Z has standard error {log_z_error:.2g}")
        if self.has_zeros:
            return beliefs
        if is_inconclusive:
            return self._verify_messages(beliefs, samples)
        return self._compare_fixed_points(beliefs, must_be_unique=False)

    def _verify_messages(self, messages: Beliefs, samples: Beliefs | None) -> Beliefs:
        """Verify `messages` where `samples` are missing, or too noisy to weight several modes.

        A unique fixed point is not sufficient: near a phase transition, its error can be large.
        """
        if messages.converged and can_start_messages(self.analysis):
            for error_bounds in iterate_error_bounds(self.analysis.model, messages):
                if error_bounds.max() <= MAX_PROVED_ERROR:
                    return messages
        beliefs = self._compare_fixed_points(messages, must_be_unique=True)
        if not beliefs.converged or (
            samples and not is_disagreement(compute_differences(beliefs, samples))
        ):
            return beliefs
        return check_by_gibbs(self.analysis, beliefs)

    def _attach_lower_bound(self, beliefs: Beliefs) -> Beliefs:
        """Bound log Z by the most probable states, and by the mean-field objective."""
        model, compact = self.analysis.model, self.compact
        bound = model.log_value(get_assignment(model, beliefs))
        if compact and not self.has_zeros:
            reduced = compact.model
            marginals = beliefs.marginals.flat[compact.get_state_indices()]
            # Unconverged beliefs can give probability to the states that the reduction removed.
            marginals = np.maximum(marginals, np.finfo(float).tiny)
            totals = np.add.reduceat(marginals, reduced.state_offsets[:-1])
            marginals /= totals.repeat(reduced.cardinalities)
            log_ratios = reduced.log_unary - np.log(marginals)
            objective = (
                marginals @ log_ratios + multiply_marginals(reduced, marginals) @ reduced.log_tables
            )
            bound = max(bound, float(objective) + compact.log_constant)
        return dataclasses.replace(beliefs, log_z_bounds=(bound, math.inf))

    def _compare_fixed_points(self, beliefs: Beliefs, must_be_unique: bool) -> Beliefs:
        """Restart BP elsewhere, and reject `beliefs` if that finds a mode that they lack.

        A restart whose lower bound refutes them replaces them.
        """
        if self.has_zeros or not (beliefs.converged or self.compact):
            return beliefs
        max_state_count = int(self.analysis.model.cardinalities.max())
        remaining_count = min(max_state_count - 1, MAX_RESTART_COUNT)
        for nearest, restart in self._iterate_fixed_points(beliefs, remaining_count):
            remaining_count -= 1
            differences = compute_differences(nearest, restart)
            if not is_disagreement(differences):
                continue
            if _is_refuted(beliefs, restart := self._attach_lower_bound(restart)):
                return reject_beliefs(restart, "BP has several fixed points")
            if must_be_unique:
                return reject_beliefs(
                    beliefs, f"BP from another start differs by {differences.max():.2f}"
                )
            if restart.converged and (failure := _describe_missed_mode(beliefs, nearest, restart)):
                return reject_beliefs(beliefs, failure)
        if must_be_unique and remaining_count:
            return reject_beliefs(beliefs, NO_TIME_FAILURE)
        return beliefs

    def _iterate_fixed_points(
        self, beliefs: Beliefs, restart_count: int
    ) -> Iterator[tuple[Beliefs, Beliefs]]:
        """Yield the result of BP started from `beliefs`, paired with the result of each restart.

        Restart k begins at each variable's (k + 1)-th most probable state. The iteration ends
        early if the time limit expires.
        """
        if not can_start_messages(self.analysis):
            return
        analysis = self.analysis
        model, marginals = analysis.model, beliefs.marginals.flat

        def run_belief_propagation(initial_marginals: Floats) -> Beliefs:
            warm_start = Beliefs(Marginals(model, initial_marginals), np.nan)
            options = analysis.get_options(max_iter=self.max_iter, warm_start=warm_start)
            return BeliefPropagation().infer(model, options)

        nearest = beliefs if beliefs.method == "bp" else run_belief_propagation(marginals)
        rng = np.random.default_rng(analysis.options.seed)
        scores = nearest.marginals.flat + TIE_BREAKING_NOISE * rng.random(len(marginals))
        scores[model.log_unary == -np.inf] = -np.inf
        start = encode_one_hot(model, find_best_states(model, scores))
        for _ in range(restart_count):
            if not can_start_messages(self.analysis):
                return
            scores -= 2 * start  # ranks the previous start's states below all other possible ones
            start = encode_one_hot(model, find_best_states(model, scores))
            yield nearest, run_belief_propagation(start)


def _is_uninformative(messages: Beliefs, samples: Beliefs) -> bool:
    """Return whether `samples` are too far from equilibrium to test converged `messages`."""
    is_noisy = (samples.log_z_standard_error or 0.0) > MAX_INFORMATIVE_ERROR
    is_plausible = not _has_other_log_z(messages, samples) or _is_refuted(samples, messages)
    return messages.converged and is_noisy and is_plausible and messages.log_z > samples.log_z


def _is_refuted(beliefs: Beliefs, other: Beliefs) -> bool:
    """Return whether the log Z of `beliefs` lies far below the lower bound of `other`."""
    error = min(beliefs.log_z_standard_error or 0.0, MAX_STABLE_ERROR)
    return beliefs.log_z + MIN_Z_SCORE * error + MAX_LOG_Z_DEFICIT < other.log_z_bounds[0]


def _merge_estimates(messages: Beliefs, samples: Beliefs) -> Beliefs:
    """Take the marginals, and separately log Z, from `samples` if they differ significantly."""
    error = samples.log_z_standard_error or 0.0
    is_better = samples.converged and not messages.converged
    beliefs = samples if is_better or _has_other_marginals(messages, samples) else messages
    log_z = samples.log_z
    is_plausible = messages.converged and not _has_other_log_z(messages, samples)
    if is_plausible and (beliefs is messages or error > MAX_STABLE_ERROR):
        log_z, error = messages.log_z, math.hypot(error, messages.log_z - samples.log_z)
    return dataclasses.replace(
        beliefs, log_z=log_z, log_z_bounds=messages.log_z_bounds, log_z_standard_error=error
    )


def _has_other_marginals(messages: Beliefs, samples: Beliefs) -> bool:
    difference = compute_rms(compute_differences(messages, samples))
    return difference > MIN_Z_SCORE * samples.diagnostics["standard_error"]


def _has_other_log_z(messages: Beliefs, samples: Beliefs) -> bool:
    return abs(messages.log_z - samples.log_z) > MIN_Z_SCORE * (samples.log_z_standard_error or 0.0)


def _is_noise(differences: Floats, samples: Beliefs) -> bool:
    """Return whether every large difference is within the noise of `samples`."""
    is_noise = differences < MIN_STATE_Z_SCORE * samples.diagnostics["standard_errors"]
    return bool(is_noise[differences > MAX_DIFFERENCE].all())


def _describe_missed_mode(beliefs: Beliefs, nearest: Beliefs, restart: Beliefs) -> str | None:
    """Return a description of the mode of `restart` if `beliefs` lack it, or else None.

    The Bethe estimates of log Z at two fixed points of BP give the weights of their modes.
    """
    direction = restart.marginals.flat - nearest.marginals.flat
    offset = beliefs.marginals.flat - nearest.marginals.flat
    actual_weight = offset @ direction / (direction @ direction)
    expected_weight = np.exp(restart.log_z - np.logaddexp(nearest.log_z, restart.log_z))
    if actual_weight < MAX_MISSED_MODE_WEIGHT and expected_weight > MAX_DIFFERENCE:
        return f"it misses a mode with a probability of about {expected_weight:.2f}"
    return None
