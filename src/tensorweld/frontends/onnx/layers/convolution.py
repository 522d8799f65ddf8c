"""Convolutions, and Col2Im, which is the overlapping sum of a transposed one."""

import math
from dataclasses import replace
from typing import Final

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.frontends.onnx.layers import operands
from tensorweld.frontends.onnx.layers.operands import divide, images, ranked, shaped, wide
from tensorweld.frontends.onnx.site import Site, Table
from tensorweld.ir import ops
from tensorweld.ir.ops.checks import check_at_least, check_lengths
from tensorweld.ir.types import Shape
from tensorweld.library import layers, pooling, sampling
from tensorweld.library.arrays import move_axis
from tensorweld.library.indexing import scatter
from tensorweld.library.tensor import Tensor


def _kernel_sizes(site: Site, x: Tensor, kernel: Tensor) -> Shape:
    sizes = ranked(kernel, (x.rank,), "the kernel").shape[2:]
    if (site.integers("kernel_shape", ()) or sizes) != sizes:
        raise ShapeError(f"kernel_shape does not match the kernel, which is {kernel.value.type}")
    return sizes


def geometry(site: Site, x: Tensor, kernel: Tensor) -> tuple[ops.Sliding, int]:
    """The window and the number of groups of a forward convolution."""
    window = operands.read_window(site, x.shape[2:], _kernel_sizes(site, x, kernel))
    groups = site.integer("group", 1)
    divide(kernel.shape[0], groups, "outputs")
    if x.shape[1] != kernel.shape[1] * groups:
        raise ShapeError(
            f"the input {x.value.type} has {x.shape[1]} channels, but the kernel {kernel.value.type} "
            f"takes {kernel.shape[1] * groups} with group={groups}"
        )
    return window, groups


def with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return result
    return result + layers.per_channel(wide(shaped(bias, result.shape[1:2], "the bias")), result)


def _conv(site: Site) -> Tensor:
    x, kernel = images(site), site.input(1)
    result = layers.convolution(wide(x), wide(kernel), *geometry(site, x, kernel))
    return with_bias(result, site.optional(2)).astype(x.dtype)


def _conv_transpose(site: Site) -> Tensor:
    x, kernel, groups = images(site), site.input(1), site.integer("group", 1)
    window = _cropping(site, x.shape[2:], _kernel_sizes(site, x, kernel))
    shaped(kernel, (x.shape[1], *kernel.shape[1:]), "the kernel")
    divide(x.shape[1], groups, "channels")
    result = layers.transposed_convolution(wide(x), wide(kernel), window, groups)
    if 0 in result.shape[2:] and 0 not in x.shape[2:]:
        raise ShapeError("the pads leave nothing of the result")
    return with_bias(result, site.optional(2)).astype(x.dtype)


def _cropping(site: Site, space: Shape, sizes: Shape) -> ops.Sliding:
    """The window of a transposed convolution, whose padding is what it cuts from the whole result."""
    window = operands.stated_window(site, sizes)
    extra = site.integers("output_padding", ()) or (0,) * len(space)
    check_lengths(len(space), output_padding=extra)
    check_at_least(0, output_padding=extra)
    if any(
        more >= max(steps) for more, *steps in zip(extra, window.strides, window.window_dilation, strict=True)
    ):
        raise ShapeError("output_padding must be less than the stride or the dilation")
    spans = pooling.spans(sizes, window.window_dilation)
    whole = [(space[k] - 1) * window.strides[k] + spans[k] + extra[k] for k in range(len(space))]
    wanted, mode = site.integers("output_shape", ()), site.choice("auto_pad", "NOTSET", operands.AUTO_PAD)
    wanted = wanted[2:] if len(wanted) == len(space) + 2 else wanted
    if not wanted and mode.startswith("SAME"):  # ONNX Runtime only crops for it.
        wanted = tuple(min(space[k] * window.strides[k], whole[k]) for k in range(len(space)))
    if wanted:
        check_lengths(len(space), output_shape=wanted)
        totals = [size - kept for size, kept in zip(whole, wanted, strict=True)]
        if any(-total >= stride for total, stride in zip(totals, window.strides, strict=True)):
            raise ShapeError(f"output_shape is {list(wanted)}, but the input reaches only {whole}")
        # An odd element is cut from the end only for SAME_UPPER. A larger result grows at its end.
        low = [(max(total, 0) + (mode != "SAME_UPPER")) // 2 for total in totals]
        high = [total - cut for total, cut in zip(totals, low, strict=True)]
        window = replace(window, low=tuple(low), high=tuple(high))
    return replace(window, high=tuple(high - more for high, more in zip(window.high, extra, strict=True)))


def _deform_conv(site: Site) -> Tensor:
    """Samples the input for each tap and place, and then mixes the samples by a pointwise convolution."""
    x, kernel, mask = images(site), site.input(1), site.optional(4)
    window, groups = geometry(site, x, kernel)
    batch, channels, space, sizes = *x.shape[:2], x.shape[2:], kernel.shape[2:]
    places, taps, sets = window.positions(space, sizes), math.prod(sizes), site.integer("offset_group", 1)
    parts = wide(x).reshape((batch * sets, divide(channels, sets, "channels"), *space))
    offsets = shaped(site.input(2), (batch, sets * taps * len(space), *places), "the offsets")
    offsets = wide(offsets).reshape((batch * sets, *sizes, len(space), *places))
    axes = []
    for axis, table in enumerate(pooling.sources(window, space, sizes)):
        own = offsets.at(1 + len(space), axis)
        regular = site.constant(table.T).astype(own.dtype)
        axes.append(
            sampling.taps(own + regular.broadcast(own.shape, (1 + axis, x.rank - 1 + axis)), "linear")
        )
    samples = sampling.sample(parts, axes, zeros=True)
    if mask is not None:
        mask = wide(shaped(mask, (batch, sets * taps, *places), "the mask"))
        mask = mask.reshape((batch * sets, *sizes, *places))
        samples *= mask.broadcast(samples.shape, (0, *range(2, samples.rank)))
    columns = samples.reshape((batch, channels * taps, math.prod(places)))
    weights = wide(kernel).reshape((kernel.shape[0], kernel.shape[1] * taps, 1))
    result = layers.convolution(columns, weights, layers.sliding([1], [0], [0], [1]), groups)
    return with_bias(result.reshape((batch, kernel.shape[0], *places)), site.optional(3)).astype(x.dtype)


def _col2im(site: Site) -> Tensor:
    columns = ranked(site.input(0), (3,), "the input")
    space, sizes = (site.known_integers(index) or () for index in (1, 2))
    check_at_least(0, image_shape=space)
    window = operands.read_window(site, space, sizes)
    places, batch = window.positions(space, sizes), columns.shape[0]
    channels = divide(columns.shape[1], math.prod(sizes), "rows")
    shaped(columns, (*columns.shape[:2], math.prod(places)), "the input")
    dilated = [axis for axis, size in enumerate(sizes) if size > 1 and window.window_dilation[axis] > 1]
    if len(space) != 2 and dilated and channels * math.prod(sizes[: dilated[-1]]) > 1:
        raise UnsupportedError("with dilations, ONNX Runtime gives what ONNX specifies only for two axes")
    x = wide(columns).reshape((batch, channels, *sizes, *places))
    # Each pass folds the first axis of taps and the first of places into an axis of space, which goes last.
    for axis, table in enumerate(pooling.sources(window, space, sizes)):
        x = move_axis(x, 2 + len(space) - axis, 3)
        zeros = site.full(0, x.dtype, (batch, channels, space[axis], *x.shape[4:]))
        targets = site.constant(np.ascontiguousarray(table.T))
        x = move_axis(scatter(zeros, [targets], (2,), x, ops.Fn.ADD, place=2), 2, zeros.rank - 1)
    return x.astype(columns.dtype)


OPS: Final[Table] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DeformConv": _deform_conv,
    "Col2Im": _col2im,
}
