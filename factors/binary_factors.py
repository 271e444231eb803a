"""Structured factors over binary variables, whose state 0 is false and state 1 is true."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, final

import numpy as np
from numpy.typing import ArrayLike

from semx.factors import validation
from semx.factors.arrays import Floats, Ints, expand_ranges, set_read_only
from semx.factors.errors import IntractableError, InvalidModelError
from semx.factors.structured_factor import StructuredFactor
from semx.factors.trellis import Shape, Trellis, check_transition_count

# A noisy-OR's deterministic trellis has a node for each distinct sum of its inputs' weights.
# Beyond this many, the tables between its layers exceed the limit of a decomposition.
MAX_NOISY_OR_SUMS = 2**12


def _to_log_indicator(is_feasible: Any) -> Floats:
    return np.where(is_feasible, 0.0, -np.inf)


class _BinaryFactor(StructuredFactor):
    _min_arity: ClassVar[int] = 0

    def check_shape(self, shape: Shape) -> None:
        if shape.count(2) != len(shape):
            axis = next(axis for axis, cardinality in enumerate(shape) if cardinality != 2)
            raise InvalidModelError(
                f"every variable must have 2 states, got {shape[axis]} at index {axis} of the scope"
            )
        if len(shape) < self._min_arity:
            raise InvalidModelError("the scope must end with an output variable, but is empty")


@final
@dataclass(frozen=True)
class ParityFactor(_BinaryFactor):
    """Requires an even number of true variables, or an odd number with ``odd=True``."""

    odd: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.odd, int | np.integer | np.bool_) or self.odd not in (0, 1):
            raise InvalidModelError(f"odd must be True or False, got {self.odd!r}")

    def get_transition(self, state: Any, axis: int, value: int, arity: int) -> tuple[int, float]:
        """Track the parity."""
        parity = state ^ value
        return parity, 0.0 if axis < arity - 1 or parity == self.odd else -math.inf

    def _compute_log_values(self, states: Ints) -> Floats:
        return _to_log_indicator(states.sum(axis=1) % 2 == self.odd)


class _GateFactor(_BinaryFactor):
    _min_arity = 1
    # One input in this state sets the output to this state.
    controlling_value: ClassVar[int]

    def get_transition(self, state: Any, axis: int, value: int, arity: int) -> tuple[int, float]:
        """Track whether an input has the controlling value."""
        is_controlling = int(value == self.controlling_value)
        if axis < arity - 1:
            return state | is_controlling, 0.0
        return 0, 0.0 if state == is_controlling else -math.inf

    def _compute_log_values(self, states: Ints) -> Floats:
        controlling_mask = states == self.controlling_value
        return _to_log_indicator(controlling_mask[:, :-1].any(axis=1) == controlling_mask[:, -1])


@final
@dataclass(frozen=True)
class OrFactor(_GateFactor):
    """Requires the last variable of the scope to be the logical OR of the others."""

    controlling_value = 1


@final
@dataclass(frozen=True)
class AndFactor(_GateFactor):
    """Requires the last variable of the scope to be the logical AND of the others."""

    controlling_value = 0


@final
class CardinalityFactor(_BinaryFactor):
    """A potential that depends only on the number of true variables.

    Parameters
    ----------
    potentials, log_potentials : (arity + 1,) array, optional
        A value for each count from 0. Pass at most one; the ``log`` of `FactorModel.from_factors`
        does not apply to either.
    min_count, max_count : int, optional
        Counts outside this inclusive range have probability zero.
    """

    def __init__(
        self,
        *,
        potentials: ArrayLike | None = None,
        log_potentials: ArrayLike | None = None,
        min_count: int = 0,
        max_count: int | None = None,
    ) -> None:
        self.log_potentials = validation.select_log_potentials(potentials, log_potentials)
        validation.check_integers(0, min_count=min_count)
        min_count = int(min_count)  # Arithmetic on a small numpy integer type would overflow.
        if max_count is not None:
            validation.check_integers(min_count, max_count=max_count)
            max_count = int(max_count)
        self.min_count, self.max_count = min_count, max_count
        # All counts from this one on have the same potential.
        self._saturated_count = min_count if max_count is None else max_count + 1
        if self.log_potentials is not None:
            change_indices = np.flatnonzero(self.log_potentials[1:] != self.log_potentials[:-1])
            last_change = int(change_indices.max(initial=-1))
            self._saturated_count = max(self._saturated_count, last_change + 1)

    def _get_key(self) -> tuple[Any, ...]:
        potentials = None if self.log_potentials is None else self.log_potentials.tobytes()
        return type(self), self.min_count, self.max_count, potentials

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CardinalityFactor) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash((self.min_count, self.max_count, self._saturated_count))

    def __repr__(self) -> str:
        limits = f"min_count={self.min_count}, max_count={self.max_count}"
        return f"CardinalityFactor(log_potentials={self.log_potentials}, {limits})"

    def check_shape(self, shape: Shape) -> None:
        """Require binary variables, and a potential for each count."""
        super().check_shape(shape)
        if self.log_potentials is not None and len(self.log_potentials) != len(shape) + 1:
            raise InvalidModelError(
                f"the counts 0 to {len(shape)} need {len(shape) + 1} potentials, "
                f"got {len(self.log_potentials)}"
            )

    def get_count_log_potentials(self, counts: Any) -> Floats:
        """Return the log-potential of each of `counts`."""
        max_count = math.inf if self.max_count is None else self.max_count
        log_indicator = _to_log_indicator((counts >= self.min_count) & (counts <= max_count))
        if self.log_potentials is None:
            return log_indicator
        return log_indicator + self.log_potentials[counts]

    def _build_trellis(self, shape: Shape) -> Trellis:
        """Make a node of each count that can still be feasible, up to the saturated one."""
        arity, saturated_count = len(shape), min(self._saturated_count, len(shape))
        layers = np.arange(arity + 1)
        max_count = arity if self.max_count is None else min(self.max_count, arity)
        highs = np.minimum(layers, min(saturated_count, max_count))
        lows = np.clip(layers - arity + min(self.min_count, arity), 0, highs)
        arc_counts = 2 * (highs - lows + 1)[:-1]
        check_transition_count(int(arc_counts.sum()), type(self).__name__, arity)
        axes = layers[:-1].repeat(arc_counts)
        sources, values = np.divmod(expand_ranges(np.zeros(arity, np.int64), arc_counts), 2)
        counts = np.minimum(lows[axes] + sources + values, saturated_count)
        is_inner = (counts >= lows[axes + 1]) & (counts <= highs[axes + 1]) & (axes < arity - 1)
        log_weights = np.where(
            axes == arity - 1, self.get_count_log_potentials(counts), _to_log_indicator(is_inner)
        )
        targets = np.where(is_inner, counts - lows[axes + 1], 0)
        return Trellis.from_arcs(shape, axes, sources, values, targets, log_weights)

    def _compute_log_values(self, states: Ints) -> Floats:
        return self.get_count_log_potentials(states.sum(axis=1))


@final
class NoisyOrFactor(_BinaryFactor):
    """The conditional probability of the last variable of the scope, given the others.

    ``P(output = 0 | x) = (1 - leak) * prod_i (1 - probabilities[i]) ** x[i]`` (Pearl, 1988).

    Parameters
    ----------
    probabilities : float or (arity - 1,) array
        The probability that each true input makes the output true. Never logarithms.
    leak : float
        The probability that the output is true when all inputs are false.
    """

    _min_arity = 1

    def __init__(self, probabilities: ArrayLike, leak: float = 0.0) -> None:
        self.probabilities = _validate_probabilities(probabilities, "probabilities", max_ndim=1)
        self.leak = float(_validate_probabilities(leak, "leak", max_ndim=0))
        with np.errstate(divide="ignore"):
            self._log_failures = np.log1p(-np.append(self.probabilities, self.leak))

    def __repr__(self) -> str:
        return f"NoisyOrFactor({self.probabilities}, leak={self.leak})"

    def check_shape(self, shape: Shape) -> None:
        """Require binary variables, and a probability for each input."""
        super().check_shape(shape)
        if self.probabilities.ndim == 1 and len(self.probabilities) != len(shape) - 1:
            raise InvalidModelError(
                f"{len(shape) - 1} inputs and an output need {len(shape) - 1} probabilities, "
                f"got {len(self.probabilities)}"
            )

    def get_log_failures(self, arity: int) -> Floats:
        """Return ``log(1 - probability)`` for each of the ``arity - 1`` inputs, then the leak."""
        if self.probabilities.ndim == 1:
            return self._log_failures
        return self._log_failures.repeat([arity - 1, 1])

    def _compute_output_log_values(self, log_failure: Any, output: Any) -> Floats:
        log_failure = log_failure + self._log_failures[-1]
        with np.errstate(divide="ignore"):
            return np.where(output, np.log(-np.expm1(log_failure)), log_failure)

    def _compute_log_values(self, states: Ints) -> Floats:
        terms = np.where(states[:, :-1], self.get_log_failures(states.shape[1])[:-1], 0.0)
        return self._compute_output_log_values(terms.sum(axis=1), states[:, -1])

    def _compute_log_table(self, shape: Shape) -> Floats:
        totals = np.zeros(1)
        for log_failure in self.get_log_failures(len(shape))[-2::-1]:
            totals = np.concatenate([totals, totals + log_failure])
        return self._compute_output_log_values(totals[:, None], np.arange(2)).ravel()

    def _bound_chain_size(self, shape: Shape) -> float:
        # The layer before the widest one has at least half as many nodes, each with two arcs.
        distinct = set(self.get_log_failures(len(shape))[:-1].tolist()) - {0.0, -math.inf}
        return 4 ** len(distinct)

    def _build_trellis(self, shape: Shape) -> Trellis:
        """Make a node of each multiset of the true inputs' probabilities.

        Its key has a digit for the count of each distinct probability, or is -1 after a certain
        cause. Sums of logarithms would be poor keys, since their rounding depends on the order.
        """
        arity, log_failures = len(shape), self.get_log_failures(len(shape))[:-1]
        uncertain_mask = (log_failures < 0) & (log_failures > -np.inf)
        distinct, _, inverse, counts = np.unique_all(log_failures[uncertain_mask])
        if np.log2(counts + 1).sum() > math.log2(MAX_NOISY_OR_SUMS):
            raise IntractableError(
                f"a NoisyOrFactor with {len(counts)} distinct probabilities has no small "
                "decomposition that preserves maxima; decompose(sum_only=True) preserves sums"
            )
        strides = np.cumprod(counts + 1) // (counts + 1)
        increments = np.zeros(arity - 1, np.int64)
        increments[uncertain_mask] = strides[inverse]
        keys, target_rows, arc_count = np.zeros(1, np.int64), [], 0
        for increment, is_certain in zip(increments, log_failures == -np.inf, strict=True):
            arc_count += 2 * len(keys)
            check_transition_count(arc_count, type(self).__name__, arity)
            next_keys = keys.repeat(2)
            next_keys[1::2] = -1 if is_certain else keys + increment * (keys >= 0)
            keys, targets = np.unique_inverse(next_keys)
            target_rows.append(targets)
        totals = np.where(keys < 0, -np.inf, keys[:, None] // strides % (counts + 1) @ distinct)
        output_weights = self._compute_output_log_values(totals[:, None], np.arange(2)).ravel()
        target_rows.append(np.zeros(len(output_weights), np.int64))
        arc_counts = np.array([len(row) for row in target_rows])
        sources, values = np.divmod(expand_ranges(np.zeros(arity, np.int64), arc_counts), 2)
        axes, targets = np.arange(arity).repeat(arc_counts), np.concatenate(target_rows)
        log_weights = np.append(np.zeros(arc_count), output_weights)
        return Trellis.from_arcs(shape, axes, sources, values, targets, log_weights)

    def _build_sum_trellis(self, shape: Shape) -> Trellis:
        """Track whether a cause has succeeded (Heckerman, 1993). The leak comes last."""
        input_count = len(shape) - 1
        failures = self.get_log_failures(len(shape))
        log_weights = np.zeros((input_count + 1, 5))
        with np.errstate(divide="ignore"):
            log_weights[:, 1], log_weights[:, 2] = failures, np.log(-np.expm1(failures))
        # Sources, values and targets. The output must equal the state after the leak.
        arcs = np.empty((3, input_count + 1, 5), np.int64)
        arcs[:] = np.array([[0, 0, 0, 1, 1], [0, 1, 1, 0, 1], [0, 0, 1, 1, 1]])[:, None]
        arcs[1:, -1] = [0, 0, 1, 0, 1], [0, 0, 0, 0, 0]
        log_weights[-1, [0, 3]] = -np.inf
        keep_mask = np.ones(log_weights.shape, bool)
        keep_mask[0, 3:] = False
        sources, values, targets = arcs[:, keep_mask]
        axes = keep_mask.nonzero()[0]
        return Trellis.from_arcs(shape, axes, sources, values, targets, log_weights[keep_mask])


def _validate_probabilities(values: ArrayLike, name: str, max_ndim: int) -> Floats:
    array = validation.to_float_array(values, name).copy()
    if array.ndim > max_ndim:
        expected = "a number or a vector" if max_ndim else "a number"
        raise InvalidModelError(f"{name} must be {expected}, got shape {array.shape}")
    for value in array[~((array >= 0) & (array <= 1))][:1]:
        raise InvalidModelError(f"{name} must be in [0, 1] and not a logarithm, got {value}")
    return set_read_only(array)
