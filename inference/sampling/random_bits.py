"""A counter-based random number generator for kernels: SplitMix64 (Steele, Lea and Flood 2014)."""

import numpy as np

from semx.factors.arrays import Ints
from semx.inference.runtime.jit import inline_jitable

# The generator's constants, as signed integers so that numba keeps the arithmetic in int64.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


def create_random_state(rng: np.random.Generator) -> Ints:
    """Return the one-element state that the other functions advance."""
    return rng.integers(2**63, size=1)


@inline_jitable
def mix_bits(bits: int) -> int:
    """Hash 64 bits. The masks make the shifts logical."""
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * _FIRST_MULTIPLIER
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * _SECOND_MULTIPLIER
    return bits ^ ((bits >> 31) & (2**33 - 1))


@inline_jitable
def draw_bits(random_state: Ints) -> int:
    """Return 64 random bits."""
    random_state[0] += _INCREMENT
    return mix_bits(random_state[0])


@inline_jitable
def convert_to_uniform(bits: int) -> float:
    """Map the lowest 32 `bits` to the open interval (0, 1)."""
    return ((bits & (2**32 - 1)) + 0.5) * 2.0**-32


@inline_jitable
def draw_uniform(random_state: Ints) -> float:
    """Return a random number in the open interval (0, 1)."""
    return convert_to_uniform(draw_bits(random_state))
