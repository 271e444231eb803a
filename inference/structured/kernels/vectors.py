"""SIMD operations on the log odds of binary variables. Loads and stores do not check bounds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from semx.inference.runtime import simd
from semx.inference.runtime.jit import inline_jitable
from semx.inference.runtime.simd import (
    VECTOR_TYPE,
    WIDTH,
    Vector,
    evaluate_interpolant,
    register_operation,
)

_INDEX, _LANE = ir.IntType(64), ir.IntType(32)
# With this degree, `log_ratio` is as accurate as `simd.log`.
_LOG_RATIO_DEGREE = 8


def _emit_pointers(builder: Any, data: Any, indices: Any, offset: Any) -> list[Any]:
    """Return a pointer to ``data[indices[offset + lane]]`` for each lane. Indices are uint32."""
    simd.disable_unrolling(builder)
    first = builder.gep(indices, [offset])
    values = [builder.load(builder.gep(first, [_INDEX(lane)])) for lane in range(WIDTH)]
    return [builder.gep(data, [builder.zext(value, _INDEX)]) for value in values]


@register_operation(VECTOR_TYPE)
def gather_log_odds(builder: Any, data: Any, indices: Any, offset: Any) -> Any:
    """Return ``data[i + 1] - data[i]`` for ``i = indices[offset : offset + WIDTH]``."""
    pointers = _emit_pointers(builder, data, indices, offset)
    rows = [ir.Constant(ir.VectorType(ir.DoubleType(), WIDTH), None)] * 2
    for lane, pointer in enumerate(pointers):
        for state in range(2):
            value = builder.load(builder.gep(pointer, [_INDEX(state)]))
            rows[state] = builder.insert_element(rows[state], value, _LANE(lane))
    return builder.fsub(rows[1], rows[0], flags=("contract",))


@register_operation(types.none)
def scatter_log_odds(builder: Any, data: Any, indices: Any, offset: Any, change: Any) -> None:
    """Add the lanes of `change` to ``data[i + 1]``, for indices as in `gather_log_odds`."""
    for lane, pointer in enumerate(_emit_pointers(builder, data, indices, offset)):
        pointer = builder.gep(pointer, [_INDEX(1)])
        term = builder.extract_element(change, _LANE(lane))
        builder.store(builder.fadd(builder.load(pointer), term, flags=("contract",)), pointer)


@register_operation(types.boolean)
def is_any_greater(builder: Any, left: Any, right: Any) -> Any:
    """Return ``(left > right).any()``."""
    mask_type = ir.IntType(WIDTH)
    mask = builder.bitcast(builder.fcmp_ordered(">", left, right), mask_type)
    return builder.icmp_unsigned("!=", mask, mask_type(0))


@register_operation(VECTOR_TYPE)
def get_magnitude(builder: Any, value: Any) -> Any:
    """Return the lane-wise absolute value."""
    bits_type = ir.VectorType(_INDEX, WIDTH)
    bits = builder.and_(builder.bitcast(value, bits_type), bits_type([2**63 - 1] * WIDTH))
    return builder.bitcast(bits, value.type)


@register_operation(VECTOR_TYPE)
def log_ratio(builder: Any, numerator: Any, denominator: Any) -> Any:
    """Return the logarithm of a ratio between 1/2 and 2, as ``2 atanh((n - d) / (n + d))``."""
    flags = ("contract",)
    difference = builder.fsub(numerator, denominator, flags=flags)
    s = builder.fdiv(difference, builder.fadd(numerator, denominator, flags=flags), flags=flags)
    series = evaluate_interpolant(
        builder,
        builder.fmul(s, s, flags=flags),
        lambda square: 2 * np.arctanh(np.sqrt(square)) / np.sqrt(square),
        _LOG_RATIO_DEGREE,
        [0, 1 / 9],
    )
    return builder.fmul(s, series, flags=flags)


@inline_jitable
def clip_magnitude(value: Vector, limit: float) -> Vector:
    """Clip to ``[-limit, limit]``. NaN becomes ``-limit``."""
    return simd.minimum(simd.maximum(value, -limit), limit)
