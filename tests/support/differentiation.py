"""Checks the gradients of `semx.inference.differentiable` by central differences."""

import numpy as np
import pytest


def assert_gradients_match(evaluate, arrays, step=1e-5, tolerance=1e-7):
    """Compare along one random direction for each array. `evaluate` returns an ``Output``."""
    rng, output = np.random.default_rng(0), evaluate(*arrays)
    weights = rng.normal(size=output.value.shape)
    gradients = output.compute_gradients(weights)
    for index, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        assert gradient.shape == array.shape
        assert not gradient[array == -np.inf].any()
        direction = rng.normal(size=array.shape)
        upper, lower = (
            evaluate(*arrays[:index], array + sign * direction, *arrays[index + 1 :]).value
            for sign in (step, -step)
        )
        expected = (weights * (upper - lower)).sum() / (2 * step)
        assert (gradient * direction).sum() == pytest.approx(expected, abs=tolerance)
