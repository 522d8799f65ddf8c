"""The integer form of each layer's weights. It does not depend on the shapes of the program's inputs."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.quantization.activations import Scaling, choose_scaling
from tensorweld.compress.quantization.options import Options
from tensorweld.compress.quantization.statistics import Seen
from tensorweld.compress.quantization.weights import by_block, by_output, safe_top, widened
from tensorweld.ir import ops
from tensorweld.ir.types import Array

_FEWEST_WEIGHTS = 64
_LEAST_DEPTH = 4  # Each output gets a scale, which takes as much memory as four weights.
_FEWEST_CHANNELS = 4  # As many as one instruction multiplies.
_GREATEST_DEPTH = 1 << 16  # Beyond this, a sum of products of bytes could overflow.
_LARGEST_WEIGHT = 1e30  # Leaves room to multiply by a smoothing.


@dataclass(frozen=True, slots=True)
class Recipe:
    levels: ops.Constant  # Laid out as `Layer.matrix`.
    scales: Array
    bias: Array | None  # Makes up for what rounding the weights does to the mean of each output.
    block: int | None = None
    scaling: Scaling | None = None  # None if the input stays in float.
    top: int = 0  # The input's greatest level.

    @property
    def how(self) -> str:
        weights = f"int{self.levels.type.dtype.bits}"
        if not self.scaling:
            return f"{weights} weights" + (f", blocks of {self.block}" if self.block else "")
        kind = "static" if self.scaling.span else "dynamic"
        return f"{weights} {kind}" + (", 16-bit input" if self.top > 255 else "")


def is_quantizable(layer: Layer) -> bool:
    size = layer.weights.type.size
    return size >= _FEWEST_WEIGHTS and size // layer.outputs >= _LEAST_DEPTH and is_moderate(layer.weights)


def is_moderate(weights: ops.Constant) -> bool:
    array = weights.array
    with np.errstate(invalid="ignore"):
        return float(array.min()) > -_LARGEST_WEIGHT and float(array.max()) < _LARGEST_WEIGHT


def is_watchable(layer: Layer) -> bool:
    """Whether calibration sees its input, and every weight meets its own channel of every row."""
    op = layer.convolution
    is_dense = not op or op.feature_groups * op.batch_groups * math.prod(op.sliding.input_dilation) == 1
    return is_dense and not layer.is_nested


def _suits_integers(layer: Layer, options: Options) -> bool:
    """Elsewhere they would be slower than floats. A loop, for one, widens its weights before it starts."""
    fits = layer.channels >= _FEWEST_CHANNELS and layer.weights.type.size // layer.outputs <= _GREATEST_DEPTH
    return options.mode != "weights" and is_watchable(layer) and fits


def uncalibrated(layer: Layer, options: Options) -> Recipe:
    return _recipes([layer], None, Scaling() if _suits_integers(layer, options) else None, options)[0]


def calibrated(seen: Seen, options: Options) -> dict[Hashable, Recipe]:
    layers = list(seen.layers.values())
    is_integer = all(_suits_integers(layer, options) for layer in layers)
    scaling = choose_scaling(seen, options) if is_integer else None
    return dict(zip(seen.layers, _recipes(layers, seen, scaling, options), strict=True))


def _recipes(
    layers: Sequence[Layer], seen: Seen | None, scaling: Scaling | None, options: Options
) -> list[Recipe]:
    """For layers that read one input."""
    smoothing = None if scaling is None else scaling.smoothing
    factor = np.float32(1) if smoothing is None else smoothing[:, None]
    block = options.block if options.block and layers[0].channels >= min(options.block, 16) else None
    block = block and min(block, layers[0].channels)
    parts = []
    for layer in layers:
        matrix = layer.matrix() * factor
        if block:
            importance = _importance(seen) if seen else None
            levels, scales = by_block(matrix, options.weight_bits, block, importance)
        else:
            levels, scales = by_output(matrix, paired=bool(scaling) and options.activation_bits == 8)
        bias = None
        if seen:
            misses = np.tensordot(_coverage(layer), matrix - widened(levels, scales, block), matrix.ndim - 2)
            bias = (seen.mean / np.ravel(factor)) @ misses
        parts.append((levels, scales, bias))
    top = min(safe_top(part[0], options.activation_bits) for part in parts) if scaling else 0
    return [Recipe(ops.Constant.of(x), scales, bias, block, scaling, top) for x, scales, bias in parts]


def _coverage(layer: Layer) -> Array:
    """For each tap of the window, the share of positions at which it meets the input and not the padding."""
    shares = np.ones((), np.float32)
    if op := layer.convolution:
        for axis, taps in enumerate(layer.weights.type.shape[:-2]):
            starts = np.arange(layer.output.shape[axis + 1]) * op.sliding.strides[axis] - op.sliding.low[axis]
            places = starts + np.arange(taps)[:, None] * op.sliding.window_dilation[axis]
            is_inside = (places >= 0) & (places < layer.input.shape[axis + 1])
            shares = shares[..., None] * is_inside.mean(1, dtype=np.float32)
    return shares


def _importance(seen: Seen) -> Array:
    """Each channel's variance, raised so that none that was quiet during calibration is ignored."""
    variances = seen.sample.var(0, dtype=float)
    importance: Array = variances / (variances.mean() or 1.0) + 0.25
    return importance
