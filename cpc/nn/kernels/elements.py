"""Access to float32 and bfloat16 tensors from JIT-compiled loops.

NumPy has no bfloat16, so such an operand is viewed as uint16.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

_INT32 = ir.IntType(32)
define_intrinsic = cast("Callable[[Any], Callable[..., Any]]", intrinsic)
"""numba's annotations keep the typing context among the arguments, although callers omit it."""


def view_as_array(x: Tensor) -> NDArray[Any]:
    """Return the array that shares the memory of `x`, with bfloat16 as uint16."""
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).detach().numpy()


@define_intrinsic
def to_float32(typing_context: Any, value: Any) -> Any:
    """Convert an element of an operand to float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value != types.uint16:
            return arguments[0]
        bits = builder.shl(builder.zext(arguments[0], _INT32), _INT32(16))
        return builder.bitcast(bits, ir.FloatType())

    return types.float32(value), generate


@define_intrinsic
def to_element(typing_context: Any, value: Any, array: Any) -> Any:
    """Round `value` to the element type of the operand `array`. Ties round away from zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype != types.uint16:
            return arguments[0]
        bits = builder.add(builder.bitcast(arguments[0], _INT32), _INT32(0x8000))
        return builder.trunc(builder.lshr(bits, _INT32(16)), ir.IntType(16))

    return array.dtype(types.float32, array), generate
