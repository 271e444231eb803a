"""Predicts the time of message passing on structured factors, without reading the clock."""

import math

from semx.factors.binary_factors import (
    AndFactor,
    CardinalityFactor,
    NoisyOrFactor,
    OrFactor,
    ParityFactor,
)
from semx.factors.factor_set import FactorSet
from semx.factors.structured_factor import FactorGroup
from semx.factors.validation import compute_table_sizes

# The measured cost of one iteration. A slot is one variable of one factor.
SECONDS_PER_SLOT = 3e-8
SECONDS_PER_TABLE_ENTRY = 2e-9
# For each slot and each level of the sort or the tree over a factor's variables.
SECONDS_PER_LEVEL = 5e-8
# For each slot, times the square root of the arity.
SECONDS_PER_CARDINALITY_SUM = 1.5e-7
SECONDS_PER_ARC_SUM = 5e-8
SECONDS_PER_ARC_MAXIMUM = 1e-8


def predict_iteration_seconds(factors: FactorSet, maximize: bool) -> float:
    """Return the positive time of one iteration of max-product, or else of sum-product."""
    dense = factors.dense_set
    sizes = compute_table_sizes(dense.cardinalities, dense.scope_offsets, dense.scope_variables)
    seconds = SECONDS_PER_SLOT * (1 + len(factors.scope_variables))
    seconds += SECONDS_PER_TABLE_ENTRY * float(sizes.sum())
    return seconds + sum(
        len(group.factors) * _predict_extra_seconds(group, maximize)
        for group in factors.groups
        if group.shape
    )


def _predict_extra_seconds(group: FactorGroup, maximize: bool) -> float:
    """Return the time of one factor of `group`, beyond `SECONDS_PER_SLOT` for each variable."""
    arity = len(group.shape)
    match group.definition:
        case NoisyOrFactor() | CardinalityFactor() if maximize:
            return SECONDS_PER_LEVEL * arity * math.log2(arity)
        case CardinalityFactor():
            return SECONDS_PER_CARDINALITY_SUM * arity**1.5
        case ParityFactor() | OrFactor() | AndFactor() | NoisyOrFactor():
            return 0.0
    arc_seconds = SECONDS_PER_ARC_MAXIMUM if maximize else SECONDS_PER_ARC_SUM
    return arc_seconds * len(group.trellis.sources)
