"""The encoding of a model as weighted clauses over Boolean variables.

Literal ``2 b`` asserts that Boolean variable b is true, and ``2 b + 1`` that it is false. A binary
variable is one Boolean variable, and any other has one for each state. A table is its most frequent
value, times a weight for each clause that an assignment falsifies. A clause that is satisfied
connects nothing, which exposes the table's context-specific independence.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from semx.factors.arrays import Floats, Ints, compute_offsets
from semx.factors.errors import IntractableError
from semx.factors.model import FactorModel
from semx.inference.elimination.errors import TimeLimitError
from semx.inference.runtime.threads import Deadline
from semx.inference.sampling.compact import check_memory

# A table's default value lies at most this far below its maximum, to avoid cancellation.
MAX_DEFAULT_DEFICIT = 50.0
# The encoding, the solver's copy and the temporary arrays that index it.
BYTES_PER_LITERAL = 120
# Factors between deadline checks: about ten milliseconds.
DEADLINE_CHECK_FACTORS = 4096
# The costs of growing a box on one AMD EPYC core: for the box, for each state of the table's
# variables, and for each entry of the bit set that this state shifts.
SECONDS_PER_BOX = 1e-5
SECONDS_PER_STATE = 2e-7
SECONDS_PER_SHIFTED_ENTRY = 1e-10

# A clause's literals as (axis, state, is_negated), and its log weight.
type _Template = tuple[list[tuple[int, int, int]], float]


class _Group(NamedTuple):
    """The scopes that share a table or a domain size, with its default value and its clauses.

    There are at least ``min_template_count`` templates, and each takes ``template_seconds``.
    """

    scopes: Ints
    log_default: float
    templates: Iterator[_Template]
    min_template_count: int = 0
    template_seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class WeightedCnf:
    """Clauses whose weighted count, times ``exp(log_constant)``, is Z.

    Attributes
    ----------
    state_literals : (states,) int64
        The literal that asserts each state of the model.
    model_variables : (Boolean variables,) int64
        The model's variable that each one encodes.
    literal_log_weights : (2 * Boolean variables,) float64
        The weights of a variable's two literals sum to 1, so a free variable contributes nothing.
    clause_offsets, literals : int64 arrays
    clause_log_weights : float64 array
        Each clause's weight if it is falsified; ``-inf`` for a hard clause.
    """

    state_literals: Ints
    model_variables: Ints
    literal_log_weights: Floats
    clause_offsets: Ints
    literals: Ints
    clause_log_weights: Floats
    log_constant: float

    @classmethod
    def from_model(
        cls, model: FactorModel, memory_limit: float, max_seconds: float, deadline: Deadline
    ) -> WeightedCnf:
        """Encode a compact `model` in at most `max_seconds` of predicted time.

        Raises `IntractableError` or `TimeLimitError` at a limit.
        """
        groups = list(_iterate_groups(model, deadline))
        seconds = sum(group.min_template_count * group.template_seconds for group in groups)
        is_binary = model.cardinalities == 2
        is_encoded = np.ones(len(model.log_unary), bool)
        is_encoded[model.state_offsets[:-1][is_binary]] = False
        state_literals = 2 * (is_encoded.cumsum() - is_encoded) + ~is_encoded
        log_weights = np.zeros((np.count_nonzero(is_encoded), 2))
        log_weights.ravel()[state_literals] = model.log_unary
        log_totals = np.logaddexp(log_weights[:, 0], log_weights[:, 1])
        log_constant, literal_count = float(log_totals.sum()), 0
        sizes, literals, weights = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], [np.zeros(0)]
        for scopes, log_default, templates, min_template_count, template_seconds in groups:
            template_sizes, template_weights, rows = [], [], []
            for template_literals, log_weight in templates:
                template_sizes.append(len(template_literals))
                template_weights.append(log_weight)
                rows += template_literals
                literal_count += len(scopes) * len(template_literals)
                check_memory(BYTES_PER_LITERAL * literal_count, memory_limit, "the clauses")
                if len(template_sizes) > min_template_count:
                    seconds += template_seconds
                _check_time(seconds, max_seconds, deadline)
            log_constant += len(scopes) * log_default
            axes, states, is_negated = np.array(rows, np.int64).reshape(-1, 3).T
            state_indices = model.state_offsets[scopes[:, axes]] + states
            literals.append((state_literals[state_indices] ^ is_negated).ravel())
            sizes.append(np.array(template_sizes * len(scopes), np.int64))
            weights.append(np.array(template_weights * len(scopes)))
        return cls(
            state_literals,
            np.arange(model.n_variables).repeat(model.cardinalities)[is_encoded],
            (log_weights - log_totals[:, None]).ravel(),
            compute_offsets(np.concatenate(sizes)),
            np.concatenate(literals),
            np.concatenate(weights),
            log_constant,
        )

    @property
    def variable_count(self) -> int:
        """The number of Boolean variables."""
        return len(self.model_variables)


def _check_time(seconds: float, max_seconds: float, deadline: Deadline) -> None:
    """Raise if `deadline` has expired, or the predicted `seconds` exceed `max_seconds`."""
    if deadline.expired() or (seconds > max_seconds and deadline.remaining() < math.inf):
        raise TimeLimitError
    if seconds > max_seconds:
        raise IntractableError(
            f"encoding the tables as clauses takes at least {seconds:.3g} s, and the default limit "
            f"is {max_seconds:.3g} s; set time_limit, or use method 'importance'"
        )


def _iterate_groups(model: FactorModel, deadline: Deadline) -> Iterator[_Group]:
    for state_count in set(model.cardinalities.tolist()) - {2}:
        scopes = np.flatnonzero(model.cardinalities == state_count)[:, None]
        yield _Group(scopes, 0.0, _encode_domain(state_count))
    groups: defaultdict[tuple[bytes, bytes], list[int]] = defaultdict(list)
    shapes, offsets = model.cardinalities[model.scope_variables], model.scope_offsets.tolist()
    starts = [*model.table_starts.tolist(), len(model.log_tables)]
    for factor in range(model.n_factors):
        table = model.log_tables[starts[factor] : starts[factor + 1]]
        groups[shapes[offsets[factor] : offsets[factor + 1]].tobytes(), table.tobytes()].append(
            factor
        )
        if factor % DEADLINE_CHECK_FACTORS == 0 and deadline.expired():
            raise TimeLimitError
    for factors in groups.values():
        table = model.log_table(factors[0])
        scopes = model.scope_variables[model.scope_offsets[factors, None] + np.arange(table.ndim)]
        values, counts = np.unique(table, return_counts=True)
        counts[values < values[-1] - MAX_DEFAULT_DEFICIT] = 0
        log_default = float(values[::-1][counts[::-1].argmax()])
        state_seconds = SECONDS_PER_STATE + SECONDS_PER_SHIFTED_ENTRY * table.size
        seconds = SECONDS_PER_BOX + sum(table.shape) * state_seconds
        templates = _encode_table(table, values, log_default)
        yield _Group(scopes, log_default, templates, len(values) - 1, seconds)
        if deadline.expired():
            raise TimeLimitError


def _encode_domain(state_count: int) -> Iterator[_Template]:
    """Yield the clauses that select exactly one state."""
    yield [(0, state, 0) for state in range(state_count)], -math.inf
    for state in range(state_count):
        for other_state in range(state):
            yield [(0, state, 1), (0, other_state, 1)], -math.inf


def _encode_table(table: Floats, values: Floats, log_default: float) -> Iterator[_Template]:
    """Cover the entries of each of the distinct `values` with greedily grown boxes.

    Sets of entries are bit sets. The boxes of a finite value may overlap only in zeros, because
    each applies its weight.
    """
    zeros = _to_bit_set(table == -np.inf)
    strides = [math.prod(table.shape[axis + 1 :]) for axis in range(table.ndim)]
    for value in values[values != log_default].tolist():
        uncovered = _to_bit_set(table == value)
        while uncovered:
            entry = uncovered.bit_length() - 1
            box, forbidden, literals = 1 << entry, ~(uncovered | zeros), []
            for axis, (state_count, stride) in enumerate(zip(table.shape, strides, strict=True)):
                entry_state = entry // stride % state_count
                slab, excluded_states = box >> entry_state * stride, []
                for state in range(state_count):
                    if (shifted_slab := slab << state * stride) & forbidden:
                        excluded_states.append(state)
                    else:
                        box |= shifted_slab
                if len(excluded_states) == state_count - 1:
                    literals.append((axis, entry_state, 1))
                else:
                    literals += [(axis, state, 0) for state in excluded_states]
            uncovered &= ~box
            yield literals, value - log_default


def _to_bit_set(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask.ravel(), bitorder="little").tobytes(), "little")
