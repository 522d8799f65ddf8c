"""`DequantizePacked`: the block formats of GGUF files.

Each decoder takes bytes with a row for each block, and gives that block's f32 elements. Quantized values are
worked out in bytes and widened last, so that constant weights stay narrow.
"""

import math
from collections.abc import Callable, Mapping
from typing import Final

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import ImportContext, Table
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import repeat, take
from tensorweld.library.bits import bitcast
from tensorweld.library.tensor import Tensor

_UNEVEN: Final = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1: Final = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))


def _bytes(x: Tensor, start: int, count: int) -> Tensor:
    return x.slice(1, start, start + count)


def _float(x: Tensor, at: int, dtype: DType = DType.F16) -> Tensor:
    number = x.wrap(bitcast(x.b, _bytes(x, at, dtype.itemsize).value, dtype))
    return number.astype(DType.F32).reshape((x.shape[0], 1))


def _fields(x: Tensor, start: int, count: int, bits: int, run: int) -> Tensor:
    """Splits `count` bytes. Each run gives the lowest field of all its bytes, then the next, and so on."""
    blocks = x.shape[0]
    shape = blocks, count // run, 8 // bits, run
    copies = _bytes(x, start, count).reshape((blocks, count // run, run)).broadcast(shape, (0, 1, 3))
    fields = copies >> t.iota(x.b, DType.U8, shape, 2) * bits & (1 << bits) - 1
    return fields.reshape((blocks, count * 8 // bits))


def _looked_up(table: tuple[int, ...], codes: Tensor) -> Tensor:
    return take(codes.wrap(codes.b.constant(np.array(table, np.int8))), codes, 0)


def _spread(x: Tensor, length: int) -> Tensor:
    return repeat(x, 1, length // x.shape[1])


def _scaled(scales: Tensor, quantized: Tensor, zero: int = 0) -> Tensor:
    """Each scale is for an equal share of its block's quantized values: signed bytes, once `zero` is off."""
    return _spread(scales, quantized.shape[1]) * (quantized.view(DType.I8) - zero).astype(DType.F32)


def _shifted(values: Tensor, offsets: Tensor) -> Tensor:
    return values + _spread(offsets, values.shape[1])


def _four_bits(x: Tensor, at: int) -> Tensor:
    return _fields(x, at, 16, 4, 16)


def _five_bits(x: Tensor, at: int) -> Tensor:
    return _fields(x, at, 4, 1, 1) << 4 | _four_bits(x, at + 4)


def _q2_k(x: Tensor) -> Tensor:
    pairs = _bytes(x, 0, 16)
    values = _scaled(_scaled(_float(x, 80), pairs & 15), _fields(x, 16, 64, 2, 32))
    return _shifted(values, -_scaled(_float(x, 82), pairs >> 4))


def _q3_k(x: Tensor) -> Tensor:
    scales = _scaled(_float(x, 108), _fields(x, 96, 8, 4, 8) | _fields(x, 104, 4, 2, 4) << 4, 32)
    return _scaled(scales, _fields(x, 32, 64, 2, 32) | _fields(x, 0, 32, 1, 32) << 2, 4)


def _in_eight_groups(x: Tensor, quantized: Tensor) -> Tensor:
    """Q4_K and Q5_K have a scale and an offset of six bits for each group. The last four are in pieces."""
    tails = _bytes(x, 12, 4)
    scales, offsets = (
        _scaled(_float(x, at), t.concatenate([heads & 63, heads >> 6 << 4 | tail], 1))
        for at, heads, tail in ((0, _bytes(x, 4, 4), tails & 15), (2, _bytes(x, 8, 4), tails >> 4))
    )
    return _shifted(_scaled(scales, quantized), -offsets)


def _q6_k(x: Tensor) -> Tensor:
    quantized = _fields(x, 0, 128, 4, 64) | _fields(x, 128, 64, 2, 32) << 4
    return _scaled(_scaled(_float(x, 208), _bytes(x, 192, 16)), quantized, 32)


def _iq4_xs(x: Tensor) -> Tensor:
    scales = _scaled(_float(x, 0), _fields(x, 4, 4, 4, 1) | _fields(x, 2, 2, 2, 1) << 4, 32)
    return _scaled(scales, _looked_up(_UNEVEN, _fields(x, 8, 128, 4, 16)))


def _tq1_0(x: Tensor) -> Tensor:
    """A byte is a fraction of 256, whose first digits in base 3 are the quantized values."""
    runs = (_bytes(x, 0, 32), 5), (_bytes(x, 32, 16), 5), (_bytes(x, 48, 4), 4)
    fractions = t.concatenate([run * 3**place for run, digits in runs for place in range(digits)], 1)
    return _scaled(_float(x, 52), (fractions.astype(DType.U16) * 3 >> 8).astype(DType.U8), 1)


def _mxfp4(x: Tensor) -> Tensor:
    """The scale is 2 ** (byte - 128). The least two are subnormal, and none is NaN."""
    byte = _bytes(x, 0, 1).astype(DType.U32)
    scale = t.where(byte < 2, 1 << byte + 21, byte - 1 << 23).view(DType.F32)
    return _scaled(scale, _looked_up(_TWICE_E2M1, _four_bits(x, 1)))


def _nvfp4(x: Tensor) -> Tensor:
    """A scale is half an E4M3 float with no sign. Of its two NaNs, one means zero and one a number."""
    codes = _bytes(x, 0, 4)
    sizes = (codes & 127).view(DType.F8E4M3FN).astype(DType.F32)
    scales = t.where(codes == 127, 0, t.where(codes == 255, 480, sizes)) / 2
    return _scaled(scales, _looked_up(_TWICE_E2M1, _fields(x, 4, 32, 4, 8)))


# A block's elements, its bytes, and its decoder.
FORMATS: Final[Mapping[str, tuple[int, int, Callable[[Tensor], Tensor]]]] = {
    "gguf:q1_0": (128, 18, lambda x: _scaled(_float(x, 0), _fields(x, 2, 16, 1, 1) * 2, 1)),
    "gguf:q2_0": (64, 18, lambda x: _scaled(_float(x, 0), _fields(x, 2, 16, 2, 1), 1)),
    "gguf:q4_0": (32, 18, lambda x: _scaled(_float(x, 0), _four_bits(x, 2), 8)),
    "gguf:q4_1": (32, 20, lambda x: _shifted(_scaled(_float(x, 0), _four_bits(x, 4)), _float(x, 2))),
    "gguf:q5_0": (32, 22, lambda x: _scaled(_float(x, 0), _five_bits(x, 2), 16)),
    "gguf:q5_1": (32, 24, lambda x: _shifted(_scaled(_float(x, 0), _five_bits(x, 4)), _float(x, 2))),
    "gguf:q8_0": (32, 34, lambda x: _scaled(_float(x, 0), _bytes(x, 2, 32))),
    "gguf:q8_1": (32, 36, lambda x: _scaled(_float(x, 0), _bytes(x, 4, 32))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda x: _in_eight_groups(x, _fields(x, 16, 128, 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda x: _in_eight_groups(x, _fields(x, 48, 128, 4, 32) | _fields(x, 16, 32, 1, 32) << 4),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda x: _scaled(_float(x, 0, DType.F32), _bytes(x, 4, 256))),
    "gguf:iq4_nl": (32, 18, lambda x: _scaled(_float(x, 0), _looked_up(_UNEVEN, _four_bits(x, 2)))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda x: _scaled(_float(x, 64), _fields(x, 0, 64, 2, 32), 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


def _dequantize_packed(ctx: ImportContext) -> Tensor:
    x, shape, dtype = ctx.input(0), ctx.integers("shape"), ctx.dtype("output_dtype", DType.F32)
    elements, size, decode = ctx.choice("format", "", FORMATS)
    if not dtype.is_float or dtype.bits < 16:
        raise UnsupportedError(f"output_dtype is {dtype}, but must be a float of 16 bits or more")
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ShapeError(
            f"shape is {list(shape)}, but must have no negative size, and end with a multiple of {elements}"
        )
    blocks = math.prod(shape) // elements
    if x.dtype is not DType.U8 or x.shape != (blocks * size,):
        raise ShapeError(f"the shape {list(shape)} takes ui8[{blocks * size}], not {x.value.type}")
    return decode(x.reshape((blocks, size))).reshape(shape).astype(dtype)


OPS: Final[Table] = {"DequantizePacked": _dequantize_packed}
