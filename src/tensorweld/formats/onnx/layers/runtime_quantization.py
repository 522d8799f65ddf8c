"""The ops of ONNX Runtime's own domain that its quantizer writes, in terms of the standard ones."""

from collections.abc import Sequence
from functools import partial
from typing import Final

import xxhash

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.files import unpack
from tensorweld.formats.onnx import elementwise, movement
from tensorweld.formats.onnx.context import ImportContext, Table
from tensorweld.formats.onnx.layers import activations, pooling, quantization, ranked, shaped
from tensorweld.formats.onnx.schemas import DOMAIN
from tensorweld.ir import ops
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.library.arrays import broadcast_to, matmul, move_axis, repeat, wide
from tensorweld.library.quantization import to_integers
from tensorweld.library.tensor import Tensor

_STANDARD: Final = {
    **elementwise.OPS,
    **movement.OPS,
    **activations.OPS,
    **pooling.OPS,
    **quantization.OPS,
    "AveragePool": pooling.quantized_average_pool,
}
_OPSET: Final = 13


def _standard(ctx: ImportContext, op: str, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """The results of a standard op with the attributes of this one."""
    opset = ctx.integer("opset", _OPSET)
    made = _STANDARD[op](ImportContext(ctx.context, op, opset, inputs, ["result"], ctx.attributes))
    return [x for x in (made if isinstance(made, Sequence) else [made]) if isinstance(x, Tensor)]


def _scale_and_zero(ctx: ImportContext, at: int) -> list[Tensor | None]:
    return [ctx.scalar(at), None if ctx.optional(at + 1) is None else ctx.scalar(at + 1)]


def _floats(ctx: ImportContext, at: int) -> Tensor:
    """Of the input there, with the scale and zero point that follow it."""
    return _standard(ctx, "DequantizeLinear", [ctx.input(at), *_scale_and_zero(ctx, at + 1)])[0]


def _quantized(ctx: ImportContext, x: Tensor, at: int, like: Tensor) -> Tensor:
    scale, zero = _scale_and_zero(ctx, at)
    return _standard(ctx, "QuantizeLinear", [x, scale, ctx.full(0, like.dtype) if zero is None else zero])[0]


def _through_floats(op: str, count: int, ctx: ImportContext) -> Tensor:
    inputs, is_last = [_floats(ctx, 3 * k) for k in range(count)], ctx.flag("channels_last")
    (y,) = _standard(ctx, op, [move_axis(x, x.rank - 1, 1) if is_last else x for x in inputs])
    y = move_axis(y, 1, y.rank - 1) if is_last else y
    if op not in ("Add", "Mul", "AveragePool"):
        return _quantized(ctx, y, 3 * count, ctx.input(0))
    # For these ONNX Runtime adds the zero point before it rounds, which matters at a tie.
    scaled = _plus(y / ctx.scalar(3 * count), _scale_and_zero(ctx, 3 * count)[1])
    return to_integers(scaled, None, ctx.input(0).dtype)


def _concat(ctx: ImportContext) -> Tensor:
    (joined,) = _standard(ctx, "Concat", [_floats(ctx, at) for at in range(2, len(ctx.items), 3)])
    return _quantized(ctx, joined, 0, ctx.input(2))


def _where(ctx: ImportContext) -> Tensor:
    (chosen,) = _standard(ctx, "Where", [ctx.input(0), _floats(ctx, 1), _floats(ctx, 4)])
    return _quantized(ctx, chosen, 7, ctx.input(1))


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + broadcast_to(bias.astype(x.dtype), x.shape)


def _scaled(sums: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return sums.astype(DType.F32) * (
        broadcast_to(wide(left), sums.shape) * broadcast_to(wide(right), sums.shape)
    )


def _gemm(ctx: ImportContext) -> Tensor:
    x, y = ranked(ctx.input(0), (2,), "A"), ranked(ctx.input(3), (2,), "B")
    x, y = (
        each.transpose((1, 0)) if ctx.flag(name) else each for each, name in ((x, "transA"), (y, "transB"))
    )
    (sums,) = _standard(ctx, "MatMulInteger", [x, y, ctx.scalar(2), ctx.input(5)])
    scale = wide(ctx.scalar(1)) * ctx.number("alpha", 1.0)
    result = _scaled(_plus(sums, ctx.optional(6)), scale, ranked(ctx.input(4), (0, 1), "B's scale"))
    return result if ctx.optional(7) is None else _quantized(ctx, result, 7, x)


def _integer_to_float(ctx: ImportContext) -> Tensor:
    x, y, scale = ctx.input(0), ctx.input(1), ctx.input(2)
    if scale.value.type.size > 1:
        shaped(scale, (*x.shape[:-1], 1), "a scale for each row of A")
    (sums,) = _standard(ctx, "MatMulInteger", [x, y, ctx.optional(4), ctx.optional(5)])
    return _plus(_scaled(sums, scale, ctx.input(3)), ctx.optional(6)).astype(scale.dtype)


def _dynamic_matmul(ctx: ImportContext) -> Tensor:
    x, scale, zero = _standard(ctx, "DynamicQuantizeLinear", [wide(ctx.input(0))])
    (sums,) = _standard(ctx, "MatMulInteger", [x, ctx.input(1), zero, ctx.optional(3)])
    return _plus(_scaled(sums, scale, ctx.input(2)), ctx.optional(4)).astype(ctx.input(0).dtype)


def _unpacked(x: Tensor, rows: int, count: int, bits: int) -> Tensor:
    """[rows, count] from bytes that hold the first of their fields lowest. Each row starts a new byte."""
    op, width = x.value.op, -(-count * bits // 8)
    if x.dtype is not DType.U8 or x.value.type.size != rows * width:
        raise ShapeError(f"{rows} rows of {count} {bits}-bit integers are not packed as {x.value.type}")
    if bits == 8:
        return x.reshape((rows, count))
    if not isinstance(op, ops.Constant):
        raise UnsupportedError(
            "packed weights and zero points must be initializers of the graph that uses them"
        )
    type = TensorType(DType.U4, (rows, count))
    digest = xxhash.xxh3_128_digest(b"%d-bit %b" % (bits, op.digest))
    return x.wrap(x.b.add(ops.Constant(type, digest, partial(_fields, op, rows, count, bits))))


def _fields(packed: ops.Constant, rows: int, count: int, bits: int) -> Array:
    return unpack(packed.array.reshape(rows, -1), bits, count).astype(DType.U4.numpy)


def _blocked_matmul(ctx: ImportContext) -> Tensor:
    """The product is in floats, whatever `accuracy_level` would allow."""
    x, bits, block = ctx.input(0), ctx.integer("bits", 4), ctx.integer("block_size")
    depth, columns = ctx.integer("K"), ctx.integer("N")
    if bits not in (2, 4, 8) or ctx.optional(4) is not None:
        raise UnsupportedError("MatMulNBits is supported for 2, 4 and 8 bits, and without g_idx")
    if block < 16 or block & block - 1 or min(depth, columns) < 1:
        raise ShapeError("block_size must be a power of two from 16 up, and K and N must be positive")
    blocks = -(-depth // block)

    def spread(parameter: Tensor) -> Tensor:
        return repeat(parameter.astype(DType.F32).reshape((columns, blocks)), 1, block)

    quantized, zero = (
        _unpacked(ctx.input(1), columns, blocks * block, bits).astype(DType.F32),
        ctx.optional(3),
    )
    if zero is not None and zero.dtype.is_integer:
        zero = _unpacked(zero, columns, blocks, bits)
    weights = (quantized - (1 << bits - 1 if zero is None else spread(zero))) * spread(ctx.input(2))
    product = matmul(x.astype(DType.F32), weights.slice(1, 0, depth).transpose((1, 0)))
    return _plus(product, ctx.optional(5)).astype(x.dtype)


_HANDLERS: Final[Table] = {
    **{name: quantization.OPS[name] for name in ("QuantizeLinear", "DequantizeLinear")},
    **{f"QLinear{op}": partial(_through_floats, op, 2) for op in ("Add", "Mul")},
    **{
        f"QLinear{op}": partial(_through_floats, op, 1)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _integer_to_float,
    "MatMulNBits": _blocked_matmul,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
}
OPS: Final[Table] = {f"{DOMAIN}.{name}": handler for name, handler in _HANDLERS.items()}
