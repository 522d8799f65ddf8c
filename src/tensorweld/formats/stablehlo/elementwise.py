"""Handlers of the ops that work on each element, and of those that the library composes."""

from collections.abc import Sequence
from functools import partial

from tensorweld.formats.stablehlo.context import Handlers, Site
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


def apply(fn: Fn, site: Site) -> Value:
    return site.b.apply(fn, *site.take(fn.arity))


def _compare(site: Site) -> Value:
    x, y = site.take(2)
    direction = Direction(site.choice("comparison_direction", [member.value for member in Direction]))
    total = site.choice("compare_type", _COMPARE_TYPES, "NOTYPE") == "TOTALORDER"
    return site.b.add(ops.Compare(direction, total and x.dtype.is_float), x, y)


def _spread(b: Builder, x: Value, shape: Shape) -> Value:
    """Broadcasts an operand that the spec allows to be a scalar."""
    return x if x.shape else b.broadcast(x, shape, ())


def _select(site: Site) -> Value:
    condition, x, y = site.take(3)
    return site.b.add(ops.Select(), _spread(site.b, condition, x.shape), x, y)


def _clamp(site: Site) -> Value:
    b = site.b
    low, x, high = site.take(3)
    return b.apply(Fn.MINIMUM, b.apply(Fn.MAXIMUM, x, _spread(b, low, x.shape)), _spread(b, high, x.shape))


def _convert(site: Site) -> Value:
    return site.b.convert(site.operand, site.result_dtype())


# The handler of `map`, which applies a function of scalars to each element.

_LIFTABLE = (ops.Elementwise, ops.Constant, ops.Call)


def _map(site: Site) -> Value:
    operands, body = site.operands, site.scalar_region(site.take_regions(1)[0])
    types = [x.type for x in operands]
    check_same_shape(types)
    check_region("computation", body, scalars(types), [TensorType(site.result_dtype())])
    shape = operands[0].shape
    nodes = list(body.all_nodes())
    if all(isinstance(node.op, _LIFTABLE) and not any(x.shape for x in node.results) for node in nodes):
        return _lifted(site.b, body, operands, shape)[0]
    return _one_by_one(site.b, body, operands)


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


def _bitcast(site: Site) -> Value:
    return bits.bitcast(site.b, site.operand, site.result_dtype())


def _reduce_precision(site: Site) -> Value:
    widths = site.integer("exponent_bits"), site.integer("mantissa_bits")
    reduced = bits.reduce_precision(site.b, site.operand, *widths)
    if site.scope.module.jaxlib and not widths[1]:  # XLA keeps NaN, though such a format has none.
        return where(is_nan(x := Tensor(site.b, site.operand)), x, x.wrap(reduced)).value
    return reduced


def _fft(site: Site) -> Value:
    kind = site.choice("fft_type", ("FFT", "IFFT", "RFFT", "IRFFT"))
    return fft(site.b, site.operand, kind, site.integers("fft_length"))


def _rng(site: Site) -> Value:
    first, second, shape = site.take(3)
    distribution = site.choice("rng_distribution", ("UNIFORM", "NORMAL"))
    return random.rng(site.b, distribution, first, second, site.known_shape(shape))


def _rng_bit_generator(site: Site) -> Sequence[Value]:
    return random.rng_bit_generator(site.b, site.text("rng_algorithm"), site.operand, site.result_type(1))


def _select_and_scatter(site: Site) -> Value:
    x, source, initial = site.take(3)
    select, scatter = map(site.scalar_region, site.take_regions(2))
    window = site.integers("window_dimensions", (1,) * x.rank)
    strides, padding = (
        site.integers("window_strides", (1,) * x.rank),
        site.integers("padding", (0, 0) * x.rank),
    )
    return pooling.select_and_scatter(
        site.b, x, source, initial, select, scatter, window, strides, padding[0::2], padding[1::2]
    )


def _normalization(site: Site) -> tuple[float, int]:
    return site.number("epsilon"), site.integer("feature_index")


def _batch_norm_inference(site: Site) -> Value:
    x, scale, offset, mean, variance = site.take(5)
    return layers.batch_norm_inference(site.b, x, scale, offset, mean, variance, *_normalization(site))


def _batch_norm_training(site: Site) -> Sequence[Value]:
    x, scale, offset = site.take(3)
    return layers.batch_norm_training(site.b, x, scale, offset, *_normalization(site))


def _batch_norm_grad(site: Site) -> Sequence[Value]:
    x, scale, mean, variance, grad = site.take(5)
    return layers.batch_norm_grad(site.b, x, scale, mean, variance, grad, *_normalization(site))


OPS: Handlers = {
    **{f"stablehlo.{fn.spelling}": partial(apply, fn) for fn in Fn if fn is not Fn.ERF},
    "stablehlo.clamp": _clamp,
    "stablehlo.compare": _compare,
    "stablehlo.convert": _convert,
    "stablehlo.exp2": lambda site: EXP2(site.b, site.operand),
    "stablehlo.log2": lambda site: LOG2(site.b, site.operand),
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
