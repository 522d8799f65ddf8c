"""Rules for the layers, losses and optimisers of neural networks, and for ops on images."""

import math
from typing import Any, Final

import tensorflow as tf

from tensorweld.frontends.tensorflow.kernels.site import (
    Rules,
    Site,
    as_xla,
    at_least_lowest,
    each,
    if_moderate,
    is_empty,
    unless_nan,
    where,
)
from tensorweld.ir.ops import Fault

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


def _cross_entropy(site: Site, logits: Any, labels: Any) -> Any:
    """TensorFlow multiplies out a label of 0, and XLA skips it."""
    loss, gradient = site.xla(logits, labels)
    return where(tf.reduce_any(tf.equal(labels, 0) & tf.math.is_inf(logits), 1), math.nan, loss), gradient


def _sparse_cross_entropy(site: Site, logits: Any, labels: Any) -> Any:
    classes = tf.shape(logits, labels.dtype)[1]
    site.require((labels >= 0) & (labels < classes), "a label is out of range", Fault.INDEX)
    return site.xla(logits, labels)


def _max_pool(site: Site, x: Any, *others: Any) -> Any:
    if site.op.type == "MaxPool" and site.attribute("ksize")[site.attribute("data_format").index(b"C")] > 1:
        return unless_nan(site, x)  # Another kernel pools across channels.
    return site.xla(at_least_lowest(x), *others)


def _batch_norm(site: Site, x: Any, *others: Any) -> Any:
    site.assume(~is_empty(x), "its batch is empty")
    return site.xla(x, *others)


def _regularised(site: Site, *inputs: Any) -> Any:
    named = dict(zip((x.name for x in site.op.operation.op_def.input_arg), inputs, strict=True))
    rate = named["lr" if "lr" in named else "alpha"]
    site.assume((rate > 0) & (named["l1"] >= 0) & (named["l2"] >= 0), "its rate or a penalty is not positive")
    return if_moderate(site, *inputs)


def _resize_bilinear(site: Site, images: Any, size: Any) -> Any:
    if (known := tf.get_static_value(size)) is not None and images.shape[1:3] == list(known):
        return tf.cast(images, tf.float32)
    return site.xla(images, size)


def _resize_nearest(site: Site, images: Any, size: Any) -> Any:
    if images.dtype.is_integer:  # XLA takes them through float32.
        site.assume(tf.abs(tf.cast(images, tf.float32)) < 2.0**24, "it moves an integer of over 24 bits")
    return site.xla(images, size)


def _adjust_hue(site: Site, images: Any, delta: Any) -> Any:
    least, most = tf.reduce_min(images, -1), tf.reduce_max(images, -1)
    site.assume((most > 0) | tf.equal(least, most), "a pixel has no positive channel")
    return if_moderate(site, images, delta)


def _quantize_and_dequantize(site: Site, x: Any, low: Any, high: Any, *others: Any) -> Any:
    if not site.attribute("range_given"):
        return unless_nan(site, x, low, high, *others)
    site.require(~(low > high), "its range is backwards")
    return site.xla(x, low, high, *others)


class _Levels:
    """Those of a fake quantization, whose range is moved so that zero is a level.

    A symmetric range puts zero midway between two, so each step must round as TensorFlow's does.
    """

    def __init__(self, site: Site, *bounds: Any) -> None:
        low, high = bounds or [tf.constant(site.attribute(name), tf.float32) for name in ("min", "max")]
        first, last = float(site.attribute("narrow_range")), 2.0 ** site.attribute("num_bits") - 1
        self.is_unset = tf.equal(low, 0) & tf.equal(high, 0)
        site.assume((low < high) & tf.math.is_finite(high - low) | self.is_unset, "its range is not valid")
        self.step, self.density = _quotient(high - low, last - first), _quotient(last - first, high - low)
        zero = tf.floor(tf.clip_by_value(first - _quotient(low, self.step), first, last) + 0.5)
        self.low, self.high = (first - zero) * self.step, (last - zero) * self.step


def _quotient(x: Any, y: Any) -> Any:
    """Correctly rounded, even if the division is compiled as a product."""
    return tf.cast(tf.cast(x, tf.float64) / tf.cast(y, tf.float64), tf.float32)


def _fake_quantize(site: Site, x: Any, *bounds: Any) -> Any:
    levels = _Levels(site, *bounds)
    shifted = tf.clip_by_value(x, levels.low, levels.high) - levels.low
    steps = shifted / levels.step if site.op.type.endswith("Vars") else shifted * levels.density
    zero = tf.floor(0.5 - levels.low * levels.density)
    return where(levels.is_unset, 0, tf.floor(steps - zero + 0.5) * levels.step)


def _fake_quantize_gradient(site: Site, gradient: Any, x: Any, *bounds: Any) -> Any:
    levels = _Levels(site, *bounds)
    masks = (x >= levels.low) & (x <= levels.high) | levels.is_unset, x < levels.low, x > levels.high
    inside, *outside = (gradient * tf.cast(mask, x.dtype) for mask in masks)
    if not bounds:
        return inside
    axes = tf.range(tf.rank(x) - tf.rank(levels.low))
    return inside, *(where(levels.is_unset, 0, tf.reduce_sum(part, axes)) for part in outside)


_FAKE_QUANTIZATIONS: Final = [f"FakeQuantWithMinMax{x}" for x in ("Args", "Vars", "VarsPerChannel")]

RULES: Rules = {
    **each(_SAME, as_xla),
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
}
