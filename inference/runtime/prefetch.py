"""A software prefetch, for sweeps whose access pattern the CPU does not predict."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT32 = ir.IntType(32)
# The arguments of llvm.prefetch after the address: a read, into all cache levels, of data.
_PREFETCH_FLAGS = 0, 3, 1


def _type_prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        pointer = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, *map(_INT32, _PREFETCH_FLAGS)])
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


# ``prefetch(array, index)`` starts to load that element. The index may be out of bounds.
prefetch: Any = intrinsic(_type_prefetch)
