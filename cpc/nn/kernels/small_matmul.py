"""A matrix product of a few rows with a packed weight, for use inside JIT-compiled loops.

Calling a library's product for each step of a recurrence costs as much as computing it. LLVM does
not keep a tile of sums in registers by itself, so the inner loop is emitted as vector instructions.

Operands are float32 or bfloat16, from `view_as_array`.
"""

# mypy: disable-error-code="no-untyped-call"

from itertools import product
from typing import Any

import torch
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numpy.typing import NDArray
from torch import Tensor

from cpc.nn.kernels.elements import define_intrinsic, view_as_array
from cpc.nn.kernels.jit import jit_compile

_FEATURES_OVERRIDE = config.CPU_FEATURES  # type: ignore[attr-defined]
"""None unless the environment sets it. `NUMBA_CPU_NAME=generic` makes it an empty string."""
_CPU_FEATURES = (
    get_host_cpu_features() if _FEATURES_OVERRIDE is None else _FEATURES_OVERRIDE
).split(",")
SUPPORTED_DTYPES = torch.float32, *[torch.bfloat16] * ("+avx512bf16" in _CPU_FEATURES)
_LANE_COUNT = 16
_VECTORS_PER_PANEL = 4 if "+avx512f" in _CPU_FEATURES else 1
_PANEL_WIDTH = _LANE_COUNT * _VECTORS_PER_PANEL
_MAX_TILE_ROWS = 6
"""A tile's sums then take 24 of the 32 registers of AVX-512 or NEON, or 12 of the 16 of AVX2."""

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), _LANE_COUNT)
_BFLOAT16_DOT_PRODUCT = "llvm.x86.avx512bf16.dpbf16ps.512"


def pack_weight(weight: Tensor) -> NDArray[Any]:
    """Reorder `(inputs, outputs)` for `multiply_packed`. Both must be multiples of 64.

    Each panel of columns is contiguous, and each 32-bit word holds one float32 or the bfloat16
    values of two consecutive inputs.
    """
    if weight.itemsize == 4 or weight.stride(0) == 1:
        words = weight.T.view(torch.int32).T
    else:  # This is several times faster than a strided copy of 16-bit elements.
        halves = weight.view(torch.uint16).int()
        words = halves[::2] | halves[1::2] << 16
    return view_as_array(words.unflatten(1, (-1, _PANEL_WIDTH)).transpose(0, 1).contiguous())


@define_intrinsic
def _multiply_tile(typing_context: Any, x: Any, panel: Any, output: Any) -> Any:
    """Write `x @ panel` to `output`, for 1 to `_MAX_TILE_ROWS` rows with contiguous elements."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = [
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args, arguments, strict=True)
        ]
        row_count = builder.extract_value(arrays[0].shape, 0)
        for count in range(1, _MAX_TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", row_count, row_count.type(count))):
                _emit_tile(builder, arrays, count, is_bfloat16=x.dtype == types.uint16)

    return types.void(x, panel, output), generate


def _emit_tile(builder: Any, arrays: list[Any], row_count: int, is_bfloat16: bool) -> None:
    """Emit the loop of `_multiply_tile` for a constant `row_count`."""
    x, panel, output = arrays
    word_count = builder.extract_value(panel.shape, 0)
    constant = word_count.type
    vector_type = ir.VectorType(_INT32, _LANE_COUNT)

    def get_pointer(array: Any, row: Any, column: Any, pointee: Any) -> Any:
        """Return the address of the 32-bit word `column` of `row`."""
        row_offset = builder.mul(row, builder.extract_value(array.strides, 0))
        offset = builder.add(row_offset, builder.mul(column, constant(4)))
        return cgutils.pointer_add(builder, array.data, offset, pointee.as_pointer())

    columns = range(0, _PANEL_WIDTH, _LANE_COUNT)
    tile = list(product(range(row_count), columns))
    sums = {key: cgutils.alloca_once_value(builder, _FLOATS(None)) for key in tile}
    with cgutils.for_range(builder, word_count) as loop:
        weights = {
            column: builder.load(
                get_pointer(panel, loop.index, constant(column), vector_type), align=4
            )
            for column in columns
        }
        for row in range(row_count):
            word = builder.load(get_pointer(x, constant(row), loop.index, _INT32), align=2)
            first_lane = builder.insert_element(vector_type(None), word, _INT32(0))
            broadcast = builder.shuffle_vector(first_lane, first_lane, vector_type(None))
            for column, weight in weights.items():
                total = builder.load(sums[row, column])
                total = _emit_multiply_add(builder, total, broadcast, weight, is_bfloat16)
                builder.store(total, sums[row, column])
    for (row, column), total in sums.items():
        pointer = get_pointer(output, constant(row), constant(column), _FLOATS)
        builder.store(builder.load(total), pointer, align=4)


class _BFloat16Type(ir.Type):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16Type)

    def __hash__(self) -> int:
        return hash(_BFloat16Type)


def _emit_multiply_add(builder: Any, total: Any, a: Any, b: Any, is_bfloat16: bool) -> Any:
    """Emit `total + a * b` for two vectors of words. Pairs of bfloat16 give their dot product."""
    if not is_bfloat16:
        products = builder.fmul(*(builder.bitcast(x, _FLOATS) for x in (a, b)), flags=["contract"])
        return builder.fadd(total, products, flags=["contract"])
    pairs = ir.VectorType(_BFloat16Type(), 2 * _LANE_COUNT)
    function_type = ir.FunctionType(_FLOATS, [_FLOATS, pairs, pairs])
    function = cgutils.get_or_insert_function(builder.module, function_type, _BFLOAT16_DOT_PRODUCT)
    return builder.call(function, [total, builder.bitcast(a, pairs), builder.bitcast(b, pairs)])


@jit_compile(_nrt=False)
def multiply_packed(x: NDArray[Any], packed: NDArray[Any], output: NDArray[Any]) -> None:
    """Write `x @ weight` to the float32 matrix `output`. `packed` is `pack_weight(weight)`."""
    tile_count = -(-len(x) // _MAX_TILE_ROWS)
    for panel in range(len(packed)):
        for tile in range(tile_count):
            start = tile * len(x) // tile_count
            stop = (tile + 1) * len(x) // tile_count
            _multiply_tile(x[start:stop], packed[panel], output[start:stop, panel * _PANEL_WIDTH :])
