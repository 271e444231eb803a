"""Log tables whose structure message passing detects and exploits."""

import math

import numpy as np

from semx.factors.arrays import Floats
from semx.factors.errors import InvalidOptionError
from semx.factors.validation import check_integers


def potts(states: int, penalty: float = 1.0) -> Floats:
    """Return the log table that is 0 where two labels are equal and ``-penalty`` elsewhere."""
    check_integers(states=states)
    if not penalty > -math.inf:
        raise InvalidOptionError(f"penalty must be finite or inf, got {penalty!r}")
    return np.where(np.eye(states, dtype=bool), 0.0, -float(penalty))


def truncated_distance(
    states: int, cutoff: float, slope: float = 1.0, power: float = 1.0
) -> Floats:
    """Return the log table ``-slope * min(|a - b|, cutoff) ** power`` over label pairs."""
    check_integers(states=states)
    if not cutoff >= 0:
        raise InvalidOptionError(f"cutoff must be non-negative, got {cutoff!r}")
    if not math.isfinite(slope):
        raise InvalidOptionError(f"slope must be finite, got {slope!r}")
    if not 0 <= power < math.inf:
        raise InvalidOptionError(f"power must be finite and non-negative, got {power!r}")
    labels = np.arange(states, dtype=np.float64)
    return -slope * np.minimum(np.abs(labels[:, None] - labels), cutoff) ** power
