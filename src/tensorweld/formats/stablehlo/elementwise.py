"""Handlers of the ops that work on each element, and of those that the library composes."""

from collections.abc import Sequence
from functools import partial

from tensorweld.formats.stablehlo.context import Handlers, ImportContext
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.ops.checks import check_region, check_same_shape, scalars
from tensorweld.ir.types import DType, Shape, TensorType
from tensorweld.library import bits, layers, pooling, random
from tensorweld.library.fft import fft
from tensorweld.library.special import EXP2, LOG2
from tensorweld.library.tensor import Tensor, is_nan, where

# Handlers of the ops that work on each element alone.

_COMPARE_TYPES = ("NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED")


def apply(fn: Fn, ctx: ImportContext) -> Value:
    return ctx.b.apply(fn, *ctx.take(fn.arity))


def _compare(ctx: ImportContext) -> Value:
    x, y = ctx.take(2)
    direction = Direction(ctx.choice("comparison_direction", [member.value for member in Direction]))
    total = ctx.choice("compare_type", _COMPARE_TYPES, "NOTYPE") == "TOTALORDER"
    return ctx.b.add(ops.Compare(direction, total and x.dtype.is_float), x, y)


def _spread(b: Builder, x: Value, shape: Shape) -> Value:
    """Broadcasts an operand that the spec allows to be a scalar."""
    return x if x.shape else b.broadcast(x, shape, ())


def _select(ctx: ImportContext) -> Value:
    condition, x, y = ctx.take(3)
    return ctx.b.add(ops.Select(), _spread(ctx.b, condition, x.shape), x, y)


def _clamp(ctx: ImportContext) -> Value:
    b = ctx.b
    low, x, high = ctx.take(3)
    return b.apply(Fn.MINIMUM, b.apply(Fn.MAXIMUM, x, _spread(b, low, x.shape)), _spread(b, high, x.shape))


def _convert(ctx: ImportContext) -> Value:
    return ctx.b.convert(ctx.operand, ctx.result_dtype())


# The handler of `map`, which applies a function of scalars to each element.

_LIFTABLE = (ops.Elementwise, ops.Constant, ops.Call)


def _map(ctx: ImportContext) -> Value:
    operands, body = ctx.operands, ctx.scalar_region(ctx.take_regions(1)[0])
    types = [x.type for x in operands]
    check_same_shape(types)
    check_region("computation", body, scalars(types), [TensorType(ctx.result_dtype())])
    shape = operands[0].shape
    nodes = list(body.all_nodes())
    if all(isinstance(node.op, _LIFTABLE) and not any(x.shape for x in node.results) for node in nodes):
        return _lifted(ctx.b, body, operands, shape)[0]
    return _one_by_one(ctx.b, body, operands)


def _lifted(b: Builder, body: Graph, operands: Sequence[Value], shape: Shape) -> list[Value]:
    """Applies each op of a scalar graph to whole tensors."""
    values = dict(zip(body.parameters, operands, strict=True))
    for node in body.nodes:
        inputs = [values[operand] for operand in node.operands]
        if isinstance(node.op, ops.Call):
            results = _lifted(b, node.regions[0], inputs, shape)
        else:
            result = b.add(node.op, *inputs)
            results = [result if inputs else b.broadcast(result, shape, ())]
        values.update(zip(node.results, results, strict=True))
    return [values[result] for result in body.results]


def _one_by_one(b: Builder, body: Graph, operands: Sequence[Value]) -> Value:
    """A loop over the elements, for a function that has loops or branches of its own."""
    shape, size, dtype = operands[0].shape, operands[0].type.size, body.results[0].dtype
    if size == 0:
        return b.full(0, dtype, shape)

    def unfinished(b: Builder, index: Value, *_: Value) -> list[Value]:
        return [b.add(ops.Compare(ops.Direction.LT), index, b.full(size, DType.I64))]

    def step(b: Builder, index: Value, result: Value, *inputs: Value) -> list[Value]:
        elements = [b.reshape(b.add(ops.DynamicSlice((1,)), x, index), ()) for x in inputs]
        update = b.reshape(b.inline(body, elements)[0], (1,))
        following = b.apply(ops.Fn.ADD, index, b.full(1, DType.I64))
        return [following, b.add(ops.DynamicUpdateSlice(), result, update, index)]

    state = [b.full(0, DType.I64), b.full(0, dtype, (size,)), *(b.reshape(x, (size,)) for x in operands)]
    regions = [b.region([x.type for x in state], function) for function in (unfinished, step)]
    return b.reshape(b.node(ops.While(2), state, regions)[1], shape)


# Handlers of the ops that the library composes from primitives.


def _bitcast(ctx: ImportContext) -> Value:
    return bits.bitcast(ctx.b, ctx.operand, ctx.result_dtype())


def _reduce_precision(ctx: ImportContext) -> Value:
    widths = ctx.integer("exponent_bits"), ctx.integer("mantissa_bits")
    reduced = bits.reduce_precision(ctx.b, ctx.operand, *widths)
    if ctx.scope.module.jaxlib and not widths[1]:  # XLA keeps NaN, though such a format has none.
        return where(is_nan(x := Tensor(ctx.b, ctx.operand)), x, x.wrap(reduced)).value
    return reduced


def _fft(ctx: ImportContext) -> Value:
    kind = ctx.choice("fft_type", ("FFT", "IFFT", "RFFT", "IRFFT"))
    return fft(ctx.b, ctx.operand, kind, ctx.integers("fft_length"))


def _rng(ctx: ImportContext) -> Value:
    first, second, shape = ctx.take(3)
    distribution = ctx.choice("rng_distribution", ("UNIFORM", "NORMAL"))
    return random.rng(ctx.b, distribution, first, second, ctx.known_shape(shape))


def _rng_bit_generator(ctx: ImportContext) -> Sequence[Value]:
    return random.rng_bit_generator(ctx.b, ctx.text("rng_algorithm"), ctx.operand, ctx.result_type(1))


def _select_and_scatter(ctx: ImportContext) -> Value:
    x, source, initial = ctx.take(3)
    select, scatter = map(ctx.scalar_region, ctx.take_regions(2))
    window = ctx.integers("window_dimensions", (1,) * x.rank)
    strides, padding = (
        ctx.integers("window_strides", (1,) * x.rank),
        ctx.integers("padding", (0, 0) * x.rank),
    )
    return pooling.select_and_scatter(
        ctx.b, x, source, initial, select, scatter, window, strides, padding[0::2], padding[1::2]
    )


def _normalization(ctx: ImportContext) -> tuple[float, int]:
    return ctx.number("epsilon"), ctx.integer("feature_index")


def _batch_norm_inference(ctx: ImportContext) -> Value:
    x, scale, offset, mean, variance = ctx.take(5)
    return layers.batch_norm_inference(ctx.b, x, scale, offset, mean, variance, *_normalization(ctx))


def _batch_norm_training(ctx: ImportContext) -> Sequence[Value]:
    x, scale, offset = ctx.take(3)
    return layers.batch_norm_training(ctx.b, x, scale, offset, *_normalization(ctx))


def _batch_norm_grad(ctx: ImportContext) -> Sequence[Value]:
    x, scale, mean, variance, grad = ctx.take(5)
    return layers.batch_norm_grad(ctx.b, x, scale, mean, variance, grad, *_normalization(ctx))


OPS: Handlers = {
    **{f"stablehlo.{fn.spelling}": partial(apply, fn) for fn in Fn if fn is not Fn.ERF},
    "stablehlo.clamp": _clamp,
    "stablehlo.compare": _compare,
    "stablehlo.convert": _convert,
    "stablehlo.exp2": lambda ctx: EXP2(ctx.b, ctx.operand),
    "stablehlo.log2": lambda ctx: LOG2(ctx.b, ctx.operand),
    "stablehlo.select": _select,
    "stablehlo.map": _map,
    "stablehlo.batch_norm_grad": _batch_norm_grad,
    "stablehlo.batch_norm_inference": _batch_norm_inference,
    "stablehlo.batch_norm_training": _batch_norm_training,
    "stablehlo.bitcast_convert": _bitcast,
    "stablehlo.fft": _fft,
    "stablehlo.reduce_precision": _reduce_precision,
    "stablehlo.rng": _rng,
    "stablehlo.rng_bit_generator": _rng_bit_generator,
    "stablehlo.select_and_scatter": _select_and_scatter,
}
