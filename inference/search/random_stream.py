"""Random numbers for the search kernels, cheaper to draw and to compile than NumPy's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semx.factors.arrays import Floats
from semx.inference.runtime.jit import inline_jitable

# The size of the table of Gumbel samples: a power of two that fits the L1 cache.
GUMBEL_COUNT = 2048
# Knuth's 64-bit linear congruential generator (MMIX). Only its high bits are used.
_MULTIPLIER = np.uint64(6364136223846793005)
_INCREMENT = np.uint64(1442695040888963407)


class RandomStream(NamedTuple):
    """A generator's state, as an array of one item, and a table of standard Gumbel samples."""

    state: NDArray[np.uint64]
    gumbels: Floats

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> RandomStream:
        """Seed a stream from `rng`."""
        return cls(rng.integers(2**63, size=1, dtype=np.uint64), rng.gumbel(size=GUMBEL_COUNT))


@inline_jitable
def draw_integer(stream: RandomStream, stop: int) -> int:
    """Return a random integer in ``range(stop)``, for `stop` up to ``2 ** 32``."""
    stream.state[0] = stream.state[0] * _MULTIPLIER + _INCREMENT
    return (np.int64(stream.state[0] >> np.uint64(33)) * stop) >> 31  # type: ignore[return-value]


@inline_jitable
def draw_gumbel(stream: RandomStream) -> float:
    """Return a random item of the Gumbel table."""
    return stream.gumbels[np.uint64(draw_integer(stream, GUMBEL_COUNT))]
