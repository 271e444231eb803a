"""A SIMD vector of four doubles for use in kernels, with arithmetic, ``exp`` and ``log``.

numba's loop vectorizer gains little on rows of 2 to 20 states, and cannot vectorize ``exp``. These
operations emit LLVM vector instructions, which LLVM lowers to the CPU's instruction set. Loads and
stores do not check bounds.
"""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 4
# `exp` returns 0 below this value, because subnormal numbers are very slow on some CPUs.
EXP_CUTOFF = -690.0

# With these degrees, both polynomials are accurate to about 1e-14.
_EXP_DEGREE = 9
_LOG_DEGREE = 5
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023

_DOUBLES = ir.VectorType(ir.DoubleType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(64), WIDTH)
_INDEX = ir.IntType(32)

Vector = Any


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="semx.Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


VECTOR_TYPE = _VectorType()


def register_operation(
    return_type: Any, operator_function: Any = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make ``emit(builder, *arguments)`` callable in kernels, without the builder.

    `emit` receives an array as a pointer to its data, and a float broadcast to a vector. With
    `operator_function`, it implements that operator instead of a function of its own name.
    """

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def infer_type(*argument_types: Any) -> Any:
            return (
                return_type if operator_function is None or VECTOR_TYPE in argument_types else None
            )

        def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = []
            for argument_type, value in zip(signature.args, values, strict=True):
                if isinstance(argument_type, types.Array):
                    value = context.make_array(argument_type)(context, builder, value).data
                elif isinstance(argument_type, types.Float):
                    value = _emit_broadcast(builder, value)
                elif isinstance(argument_type, types.Integer):
                    value = context.cast(builder, value, argument_type, types.intp)
                arguments.append(value)
            result = emit(builder, *arguments)
            return context.get_dummy_value() if return_type is types.none else result

        parameters = list(inspect.signature(emit).parameters.values())
        infer_type.pysig = inspect.Signature(parameters[1:])  # type: ignore[attr-defined]
        type_callable(operator_function or emit)(lambda _: infer_type)
        if operator_function is None:
            lower_builtin(emit, types.VarArg(types.Any))(lower_call)
        else:
            for operand_types in (
                (VECTOR_TYPE, VECTOR_TYPE),
                (VECTOR_TYPE, types.Float),
                (types.Float, VECTOR_TYPE),
            ):
                lower_builtin(operator_function, *operand_types)(lower_call)
        return emit

    return register


def _register_arithmetic(instruction: str, *operators: Any) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        # numba would let LLVM reassociate an instruction without flags, which breaks `log`.
        return getattr(builder, instruction)(left, right, flags=("contract",))

    for operator_function in operators:
        register_operation(VECTOR_TYPE, operator_function)(emit)
    return emit


_add = _register_arithmetic("fadd", operator.add, operator.iadd)
_subtract = _register_arithmetic("fsub", operator.sub, operator.isub)
_multiply = _register_arithmetic("fmul", operator.mul, operator.imul)
_divide = _register_arithmetic("fdiv", operator.truediv)


def _make_constant(value: float, vector_type: Any = _DOUBLES) -> Any:
    return ir.Constant(vector_type, [value] * WIDTH)


def _shuffle(builder: Any, first: Any, second: Any, mask: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, WIDTH), mask))


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(_make_constant(0.0), value, _INDEX(0))
    return _shuffle(builder, vector, vector, [0] * WIDTH)


@register_operation(types.none)
def disable_unrolling(builder: Any) -> None:
    """Prevent LLVM from unrolling the enclosing loop. `load` and `store` imply this.

    With few iterations, unrolling only increases run time and compile time.
    """
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], True).attributes.add("nounwind")


def _emit_vector_pointer(builder: Any, data: Any, index: Any) -> Any:
    disable_unrolling(builder)
    return builder.bitcast(builder.gep(data, [index]), _DOUBLES.as_pointer())


def _multiply_add(builder: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(_DOUBLES, [_DOUBLES] * 3)
    function = cgutils.get_or_insert_function(
        builder.module, function_type, f"llvm.fmuladd.v{WIDTH}f64"
    )
    return builder.call(function, operands)


@register_operation(VECTOR_TYPE)
def broadcast(builder: Any, value: Any) -> Any:
    """Return a vector with the float `value` in every lane."""
    return value


@register_operation(VECTOR_TYPE)
def load_broadcast(builder: Any, data: Any, index: Any) -> Any:
    """Return a vector with ``data[index]`` in every lane."""
    return _emit_broadcast(builder, builder.load(builder.gep(data, [index])))


@register_operation(VECTOR_TYPE)
def load(builder: Any, data: Any, index: Any) -> Any:
    """Return ``data[index : index + WIDTH]``."""
    return builder.load(_emit_vector_pointer(builder, data, index), align=8)


@register_operation(types.none)
def store(builder: Any, data: Any, index: Any, value: Any) -> None:
    """Set ``data[index : index + WIDTH] = value``."""
    builder.store(value, _emit_vector_pointer(builder, data, index), align=8)


@register_operation(VECTOR_TYPE)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise maximum, or `right` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@register_operation(VECTOR_TYPE)
def minimum(builder: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise minimum, or `right` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@register_operation(VECTOR_TYPE)
def select_greater(builder: Any, key: Any, limit: Any, if_true: Any, if_false: Any) -> Any:
    """Return ``np.where(key > limit, if_true, if_false)``."""
    return builder.select(builder.fcmp_ordered(">", key, limit), if_true, if_false)


def _register_reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        for mask in ([2, 3, 0, 1], [1, 0, 3, 2]):
            value = combine(builder, value, _shuffle(builder, value, value, mask))
        return builder.extract_element(value, _INDEX(0))

    return register_operation(types.float64)(emit)


def _register_reduction4(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        def combine_shuffles(pair: Any, *masks: list[int]) -> Any:
            return combine(builder, *(_shuffle(builder, pair[0], pair[1], mask) for mask in masks))

        pair_results = [
            combine_shuffles(pair, [0, 4, 2, 6], [1, 5, 3, 7]) for pair in ((a, b), (c, d))
        ]
        return combine_shuffles(pair_results, [0, 1, 4, 5], [2, 3, 6, 7])

    return register_operation(VECTOR_TYPE)(emit)


# Each reduces one vector to a float.
reduce_sum = _register_reduction(_add)
reduce_max = _register_reduction(maximum)
reduce_min = _register_reduction(minimum)
# Each reduces four vectors, and returns their results as the lanes of one vector.
reduce_sum4 = _register_reduction4(_add)
reduce_max4 = _register_reduction4(maximum)


def evaluate_interpolant(
    builder: Any, x: Any, function: Callable[..., Any], degree: int, domain: list[float]
) -> Any:
    """Evaluate the Chebyshev interpolant of `function` by Estrin's scheme, for low latency."""
    interpolant = np.polynomial.Chebyshev.interpolate(function, degree, domain)
    terms = [
        _make_constant(float(coefficient))
        for coefficient in interpolant.convert(kind=np.polynomial.Polynomial).coef
    ]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        unpaired = terms[len(terms) // 2 * 2 :]
        terms = [_multiply_add(builder, high, x, low) for low, high in pairs] + unpaired
        x = _multiply(builder, x, x)
    return terms[0]


@register_operation(VECTOR_TYPE)
def exp(builder: Any, x: Any) -> Any:
    """Return ``e ** x`` for x up to 709, and 0 below `EXP_CUTOFF`."""
    # Adding this constant rounds to an integer, and leaves a biased exponent in the lowest bits.
    rounding_constant = _make_constant(1.5 * 2.0**_MANTISSA_BITS + _EXPONENT_BIAS)
    rounded = _multiply_add(builder, x, _make_constant(1 / math.log(2)), rounding_constant)
    remainder = _multiply_add(
        builder, _subtract(builder, rounded, rounding_constant), _make_constant(-math.log(2)), x
    )
    power = builder.shl(
        builder.bitcast(rounded, _INTEGERS), _make_constant(_MANTISSA_BITS, _INTEGERS)
    )
    max_remainder = math.log(2) / 2
    exp_remainder = evaluate_interpolant(
        builder, remainder, np.exp, _EXP_DEGREE, [-max_remainder, max_remainder]
    )
    value = _multiply(builder, exp_remainder, builder.bitcast(power, _DOUBLES))
    return select_greater(builder, x, _make_constant(EXP_CUTOFF), value, _make_constant(0.0))


@register_operation(VECTOR_TYPE)
def log(builder: Any, x: Any) -> Any:
    """Return the logarithm of positive normal numbers, and an arbitrary finite value otherwise."""

    def to_bits(value: float) -> Any:
        return builder.bitcast(_make_constant(value), _INTEGERS)

    # x = 2 ** n * m with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
    min_mantissa, mantissa_scale = math.sqrt(0.5), 2.0**_MANTISSA_BITS
    shifted_bits = builder.add(
        builder.bitcast(x, _INTEGERS), builder.sub(to_bits(1.0), to_bits(min_mantissa))
    )
    exponent = builder.or_(
        builder.lshr(shifted_bits, _make_constant(_MANTISSA_BITS, _INTEGERS)),
        to_bits(mantissa_scale),
    )
    n = _subtract(
        builder,
        builder.bitcast(exponent, _DOUBLES),
        _make_constant(mantissa_scale + _EXPONENT_BIAS),
    )
    mantissa = builder.and_(shifted_bits, _make_constant(2**_MANTISSA_BITS - 1, _INTEGERS))
    m = builder.bitcast(builder.add(mantissa, to_bits(min_mantissa)), _DOUBLES)
    s = _divide(
        builder, _subtract(builder, m, _make_constant(1.0)), _add(builder, m, _make_constant(1.0))
    )
    series = evaluate_interpolant(
        builder,
        _multiply(builder, s, s),
        lambda square: 2 * np.arctanh(np.sqrt(square)) / np.sqrt(square),
        _LOG_DEGREE,
        [0, ((1 - min_mantissa) / (1 + min_mantissa)) ** 2],
    )
    return _multiply_add(builder, s, series, _multiply(builder, n, _make_constant(math.log(2))))
