"""Rules for the layers, losses and optimisers of neural networks, and for ops on images."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import tensorflow as tf

from tensorweld.ir.ops import Fault
from tensorweld.tensorflow.rules import context
from tensorweld.tensorflow.rules.context import ImportContext, each, if_moderate

_SAME: Final = """
    AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BiasAdd BiasAddGrad BiasAddV1 Conv Conv2D Conv2DBackpropFilter
    Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput HSVToRGB LogSoftmax
    ResourceApplyAdadelta ResourceApplyAdagrad ResourceApplyAdagradDA ResourceApplyAdagradV2 ResourceApplyAdam
    ResourceApplyAddSign ResourceApplyCenteredRMSProp ResourceApplyGradientDescent ResourceApplyKerasMomentum
    ResourceApplyMomentum ResourceApplyPowerSign ResourceApplyRMSProp Softmax
"""
_SAME_IF_MODERATE: Final = """
    AdjustContrastv2 AdjustSaturation ExtractImagePatches LRN LRNGrad RGBToHSV ResizeBilinearGrad
    ResourceApplyAdaMax
"""

_FAKE_QUANTIZATIONS: Final = [f"FakeQuantWithMinMax{x}" for x in ("Args", "Vars", "VarsPerChannel")]

_PHILOX, _AUTOMATIC = tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value
_SCRAMBLING_KEY: Final = 0x02461E29_3EC8F720
_LEAST_FRACTION: Final = 1e-7  # Of which Box-Muller takes the logarithm.
# The unsigned type of each float's width, and the bits of its fraction.
_FORMATS: Final = {
    tf.float16: (tf.uint16, 10),
    tf.bfloat16: (tf.uint16, 7),
    tf.float32: (tf.uint32, 23),
    tf.float64: (tf.uint64, 52),
}


def _cross_entropy(ctx: ImportContext, logits: Any, labels: Any) -> Any:
    """TensorFlow multiplies out a label of 0, and XLA skips it."""
    loss, gradient = ctx.xla(logits, labels)
    return context.where(
        tf.reduce_any(tf.equal(labels, 0) & tf.math.is_inf(logits), 1), math.nan, loss
    ), gradient


def _sparse_cross_entropy(ctx: ImportContext, logits: Any, labels: Any) -> Any:
    classes = tf.shape(logits, labels.dtype)[1]
    ctx.require((labels >= 0) & (labels < classes), "a label is out of range", Fault.INDEX)
    return ctx.xla(logits, labels)


def _max_pool(ctx: ImportContext, x: Any, *others: Any) -> Any:
    if ctx.op.type == "MaxPool" and ctx.attribute("ksize")[ctx.attribute("data_format").index(b"C")] > 1:
        return context.unless_nan(ctx, x)  # Another kernel pools across channels.
    return ctx.xla(context.at_least_lowest(x), *others)


def _batch_norm(ctx: ImportContext, x: Any, *others: Any) -> Any:
    ctx.assume(~context.is_empty(x), "its batch is empty")
    return ctx.xla(x, *others)


def _regularised(ctx: ImportContext, *inputs: Any) -> Any:
    named = dict(zip((x.name for x in ctx.op.operation.op_def.input_arg), inputs, strict=True))
    rate = named["lr" if "lr" in named else "alpha"]
    ctx.assume((rate > 0) & (named["l1"] >= 0) & (named["l2"] >= 0), "its rate or a penalty is not positive")
    return if_moderate(ctx, *inputs)


def _resize_bilinear(ctx: ImportContext, images: Any, size: Any) -> Any:
    if (known := tf.get_static_value(size)) is not None and images.shape[1:3] == list(known):
        return tf.cast(images, tf.float32)
    return ctx.xla(images, size)


def _resize_nearest(ctx: ImportContext, images: Any, size: Any) -> Any:
    if images.dtype.is_integer:  # XLA takes them through float32.
        ctx.assume(tf.abs(tf.cast(images, tf.float32)) < 2.0**24, "it moves an integer of over 24 bits")
    return ctx.xla(images, size)


def _adjust_hue(ctx: ImportContext, images: Any, delta: Any) -> Any:
    least, most = tf.reduce_min(images, -1), tf.reduce_max(images, -1)
    ctx.assume((most > 0) | tf.equal(least, most), "a pixel has no positive channel")
    return if_moderate(ctx, images, delta)


def _quantize_and_dequantize(ctx: ImportContext, x: Any, low: Any, high: Any, *others: Any) -> Any:
    if not ctx.attribute("range_given"):
        return context.unless_nan(ctx, x, low, high, *others)
    ctx.require(~(low > high), "its range is backwards")
    return ctx.xla(x, low, high, *others)


class _Grid:
    """The values that a fake quantization rounds to. Its range is moved so that zero is one of them.

    A symmetric range puts zero midway between two, so each step must round as TensorFlow's does.
    """

    def __init__(self, ctx: ImportContext, *bounds: Any) -> None:
        low, high = bounds or [tf.constant(ctx.attribute(name), tf.float32) for name in ("min", "max")]
        first, last = float(ctx.attribute("narrow_range")), 2.0 ** ctx.attribute("num_bits") - 1
        self.is_unset = tf.equal(low, 0) & tf.equal(high, 0)
        ctx.assume((low < high) & tf.math.is_finite(high - low) | self.is_unset, "its range is not valid")
        self.step, self.density = _quotient(high - low, last - first), _quotient(last - first, high - low)
        zero = tf.floor(tf.clip_by_value(first - _quotient(low, self.step), first, last) + 0.5)
        self.low, self.high = (first - zero) * self.step, (last - zero) * self.step


def _quotient(x: Any, y: Any) -> Any:
    """Correctly rounded, even if the division is compiled as a product."""
    return tf.cast(tf.cast(x, tf.float64) / tf.cast(y, tf.float64), tf.float32)


def _fake_quantize(ctx: ImportContext, x: Any, *bounds: Any) -> Any:
    grid = _Grid(ctx, *bounds)
    shifted = tf.clip_by_value(x, grid.low, grid.high) - grid.low
    steps = shifted / grid.step if ctx.op.type.endswith("Vars") else shifted * grid.density
    zero = tf.floor(0.5 - grid.low * grid.density)
    return context.where(grid.is_unset, 0, tf.floor(steps - zero + 0.5) * grid.step)


def _fake_quantize_gradient(ctx: ImportContext, gradient: Any, x: Any, *bounds: Any) -> Any:
    grid = _Grid(ctx, *bounds)
    masks = (x >= grid.low) & (x <= grid.high) | grid.is_unset, x < grid.low, x > grid.high
    inside, *outside = (gradient * tf.cast(mask, x.dtype) for mask in masks)
    if not bounds:
        return inside
    axes = tf.range(tf.rank(x) - tf.rank(grid.low))
    return inside, *(context.where(grid.is_unset, 0, tf.reduce_sum(part, axes)) for part in outside)


# Rules for stateless random ops, on which Generator and Keras's dropout are built.
#
# XLA has TensorFlow's Philox bits, but makes keys from seeds, and floats from bits, in other ways.


def _bits(shape: Any, key: Any, counter: Any, dtype: Any) -> Any:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, key=key, counter=counter, alg=_PHILOX, dtype=dtype
    )


def _key_and_counter(seed: Any) -> list[Any]:
    words = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = _bits([2], tf.constant([_SCRAMBLING_KEY], tf.uint64), words, tf.uint64)
    return [mixed[:1], tf.concat([tf.zeros([1], tf.uint64), mixed[1:]], 0)]


def _fractions(shape: Any, key: Any, counter: Any, dtype: Any) -> Any:
    """The low bits become the fraction of a number from 1 to 2. A double takes its high word first."""
    unsigned, digits = _FORMATS[dtype]
    if dtype == tf.float64:
        bits = _bits(shape, key, counter, unsigned)
        bits = tf.bitwise.left_shift(bits, 32) | tf.bitwise.right_shift(bits, 32)
    else:
        bits = tf.cast(_bits(shape, key, counter, tf.uint32), unsigned)
    one = tf.constant(1, dtype)
    return tf.bitcast(bits & (1 << digits) - 1 | tf.bitcast(one, unsigned), dtype) - one


def _uniform(ctx: ImportContext, shape: Any, key: Any, counter: Any) -> Any:
    return _fractions(shape, key, counter, ctx.attribute("dtype"))


def _normal(ctx: ImportContext, shape: Any, key: Any, counter: Any) -> Any:
    """The Box-Muller transform, which makes two numbers of two."""
    dtype, count = ctx.attribute("dtype"), tf.reduce_prod(shape)
    pairs = _fractions([(count + 1) // 2, 2], key, counter, dtype if dtype == tf.float64 else tf.float32)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, 0], _LEAST_FRACTION)))
    angle = math.tau * pairs[:, 1]
    numbers = tf.reshape(tf.stack([radius * tf.sin(angle), radius * tf.cos(angle)], 1), [-1])
    return tf.cast(tf.reshape(numbers[:count], shape), dtype)


def _integers(ctx: ImportContext, shape: Any, key: Any, counter: Any, *bounds: Any) -> Any:
    if not bounds:
        return _bits(shape, key, counter, ctx.attribute("dtype"))
    low, high = bounds
    ctx.require((low < high) | tf.reduce_any(tf.equal(shape, 0)), "its minval is not below its maxval")
    return tf.raw_ops.StatelessRandomUniformIntV2(
        shape=shape, key=key, counter=counter, alg=_PHILOX, minval=low, maxval=high
    )


def _from_seed(draw: Callable[..., Any], ctx: ImportContext, shape: Any, seed: Any, *others: Any) -> Any:
    return draw(ctx, shape, *_key_and_counter(seed), *others)


def _from_key(
    draw: Callable[..., Any],
    ctx: ImportContext,
    shape: Any,
    key: Any,
    counter: Any,
    algorithm: Any,
    *others: Any,
) -> Any:
    ctx.assume(tf.equal(algorithm, _PHILOX) | tf.equal(algorithm, _AUTOMATIC), "its algorithm is not Philox")
    return draw(ctx, shape, key, counter[:2], *others)


_DRAWS: Final = {"Normal": _normal, "Uniform": _uniform, "UniformFullInt": _integers, "UniformInt": _integers}


RULES: context.Rules = {
    **each(_SAME, context.as_xla),
    **each(_SAME_IF_MODERATE, if_moderate),
    **each("MaxPool MaxPool3D MaxPool3DGrad MaxPoolGrad MaxPoolGradV2 MaxPoolV2", _max_pool),
    **each("MaxPool3DGradGrad MaxPoolGradGrad MaxPoolGradGradV2", if_moderate),
    **{f"FusedBatchNorm{x}{version}": _batch_norm for x in ("", "Grad") for version in ("", "V2", "V3")},
    **{
        f"ResourceApply{x}": _regularised
        for x in ("Ftrl", "FtrlV2", "ProximalAdagrad", "ProximalGradientDescent")
    },
    **each(
        "QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4", _quantize_and_dequantize
    ),
    **dict.fromkeys(_FAKE_QUANTIZATIONS, _fake_quantize),
    **{f"{name}Gradient": _fake_quantize_gradient for name in _FAKE_QUANTIZATIONS},
    "AdjustHue": _adjust_hue,
    "ResizeBilinear": _resize_bilinear,
    "ResizeNearestNeighbor": _resize_nearest,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    **{f"StatelessRandom{name}": partial(_from_seed, draw) for name, draw in _DRAWS.items()},
    **{f"StatelessRandom{name}V2": partial(_from_key, draw) for name, draw in _DRAWS.items()},
    **each("RngReadAndSkip RngSkip", context.as_xla),
    "StatelessRandomGetAlg": lambda ctx: tf.constant(_PHILOX),
    "StatelessRandomGetKeyCounter": lambda ctx, seed: _key_and_counter(seed),
    "StatelessRandomGetKeyCounterAlg": lambda ctx, seed: [*_key_and_counter(seed), tf.constant(_PHILOX)],
}
