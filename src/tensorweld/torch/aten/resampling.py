"""`F.interpolate` with its gradients, and `F.grid_sample`, at the sample points of PyTorch's CPU kernels.

PyTorch's decompositions take others, as along an axis that a scale leaves at its size.
"""

import itertools
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import torch

from tensorweld.errors import UnsupportedError
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import is_symbolic, larger, same
from tensorweld.ir.types import Array, DType, Shape
from tensorweld.library import arrays, resampling
from tensorweld.library import tensor as t
from tensorweld.library.arrays import constant, wide
from tensorweld.library.resampling import Mode, Tap
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten.context import ImportContext, Ints, Layout, handles

NEAREST: Final = [
    f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)
]
SMOOTH: Final = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"]
_MODES: Final[Sequence[Mode]] = "linear", "nearest", "cubic"  # Those of `grid_sample`, by number.
_FACTORS: Final = (1, 2, 4, 8, 16, 32)
_ZEROS, _REFLECTION = 0, 2  # Its paddings, with border between.


class _Taps(NamedTuple):
    """Each result along an axis is a weighted sum of some sources. Both are [results, taps]."""

    sources: Array
    weights: Array


@handles(" ".join(NEAREST))
def _nearest(s: ImportContext, x: Tensor, _: Ints, *scales: float | None) -> Tensor:
    _refuse_if_devices_differ(s, x.shape, s.shape, scales)
    axes = list(zip(x.shape[2:], s.shape[2:], scales, strict=True))
    if is_symbolic(x.shape[2:] + s.shape[2:]) and all(_kernels_agree(s, *each) for each in axes):
        for axis, each in enumerate(axes, start=2):
            factor = _factor(*each)
            x = arrays.repeat(x, axis, factor) if factor else arrays.take(x, _nearest_places(s, *each), axis)
        return x
    for axis, sources in enumerate(_nearest_sources(s, x, scales), start=2):
        x = resampling.nearest(x, axis, sources)
    return x


def _factor(size: int, count: int, scale: float | None) -> int | None:
    """The power of two by which an axis is enlarged in every call, if any. Nothing is then rounded."""
    return next((x for x in _FACTORS if same(size * x, count) and scale in (None, x)), None)


def _kernels_agree(s: ImportContext, size: int, count: int, scale: float | None) -> bool:
    """Whether all of PyTorch's take the sources of `_nearest_places`."""
    is_plain = "exact" not in s.name and s.dtype is not DType.F64
    return bool(_factor(size, count, scale)) or (is_plain and (not scale or count not in (size, 2 * size)))


def _step(s: ImportContext, size: int, count: int, scale: float | None, dtype: DType) -> Tensor:
    """From one result to the next, in elements of the source: an f64 that `dtype` holds."""
    step = s.tensor(1 / scale, DType.F64) if scale else s.tensor(size, DType.F64) / count
    return step.astype(dtype).astype(DType.F64)


def _nearest_places(s: ImportContext, size: int, count: int, scale: float | None) -> Tensor:
    points = (t.iota(s.b, DType.F64, (count,)) + ("exact" in s.name) / 2) * _step(
        s, size, count, scale, DType.F32
    )
    return t.minimum(points.astype(DType.F32).astype(DType.I64), size - 1)


def _refuse_if_devices_differ(
    s: ImportContext, small: Shape, large: Shape, scales: Sequence[float | None]
) -> None:
    """Only the CPU's kernels ignore a scale that leaves an axis at its size, or doubles it."""
    for size, count, scale in zip(small[2:], large[2:], scales, strict=True):
        if not s.is_on_cpu and scale and count in (size, 2 * size) and count != size * scale:
            raise UnsupportedError("its scale does not give a whole size")


def _nearest_sources(s: ImportContext, x: Tensor, scales: Sequence[float | None]) -> list[Array]:
    """PyTorch has several kernels that round differently, so it is shown an image of positions."""
    op = getattr(torch.ops.aten, s.name.removeprefix("aten::")).default
    layout, last = Layout(x.shape, s.strides), (0, *range(2, x.rank), 1)
    is_channels_last = layout.is_dense and layout.order == tuple(axis for axis in last if x.shape[axis] > 1)
    # It picks one by the layout, the size of the result, and whether there are four channels or more.
    shape = (1, 4 if is_channels_last and x.shape[1] >= 4 else 1, *map(int, x.shape[2:]))
    dtype = torch.float64 if x.dtype is DType.F64 or max(shape) > 1 << 24 else torch.float32
    tables = []
    for axis in range(2, x.rank):
        image = torch.empty_permuted(shape, last, dtype=dtype, device="cpu")
        image.movedim(axis, -1).copy_(torch.arange(shape[axis], device="cpu"))
        line = op(image, list(map(int, s.shape[2:])), *scales).movedim(axis, -1)[(0,) * (x.rank - 1)]
        tables.append(np.array(line.tolist(), np.int64))
    return tables


@handles(" ".join(f"{name}_backward" for name in NEAREST))
def _nearest_backward(s: ImportContext, grad: Tensor, _: Ints, __: Ints, *scales: float | None) -> Tensor:
    _refuse_if_devices_differ(s, s.shape, grad.shape, scales)
    grad, is_exact = wide(grad), "exact" in s.name
    for axis, scale in enumerate(scales, start=2):
        size, count = s.shape[axis], grad.shape[axis]
        if scale and not is_exact and count in (size, 2 * size):
            scale = None
        if is_symbolic((size, count)):
            grad = _added_at(grad, axis, _nearest_places(s, size, count, scale), size)
            continue
        step = np.float32(1 / scale if scale else size / count)
        points = ((np.arange(count) + is_exact / 2) * step).astype(np.float32)
        sources = np.minimum(points.astype(np.int64), size - 1)[:, None]
        grad = _spread(grad, axis, _Taps(sources, np.ones(sources.shape)), size)
    return grad


@handles(" ".join(SMOOTH))
def _smooth(s: ImportContext, x: Tensor, _: Ints, corners: bool, *scales: float | None) -> Tensor:
    _refuse_if_devices_differ(s, x.shape, s.shape, scales)
    if not x.dtype.is_float:
        raise UnsupportedError("it interpolates integers")
    x = wide(x)
    for axis, scale in reversed(list(enumerate(scales, start=2))):
        size, count = x.shape[axis], s.shape[axis]
        if is_symbolic((size, count)):
            taps = _computed_taps(s, size, count, corners, scale)
            terms = [_weighted(arrays.take(x, place, axis), axis, weight) for place, weight in taps]
        else:
            sources, weights = _taps(s, size, count, corners, scale)
            terms = [_term(x, axis, *tap) for tap in zip(sources.T, weights.T, strict=True)]
        x = sum(terms[1:], terms[0])
    return x


@handles(" ".join(f"{name}_backward" for name in SMOOTH))
def _smooth_backward(
    s: ImportContext, grad: Tensor, _: Ints, __: Ints, corners: bool, *scales: float | None
) -> Tensor:
    _refuse_if_devices_differ(s, s.shape, grad.shape, scales)
    if "cubic" in s.name and grad.shape == s.shape:
        return grad
    grad = wide(grad)
    for axis, scale in enumerate(scales, start=2):
        size, count = s.shape[axis], grad.shape[axis]
        if is_symbolic((size, count)):
            taps = _computed_taps(s, size, count, corners, scale)
            terms = [_added_at(_weighted(grad, axis, weight), axis, place, size) for place, weight in taps]
            grad = sum(terms[1:], terms[0])
        else:
            grad = _spread(grad, axis, _taps(s, size, count, corners, scale), size)
    return grad


def _taps(s: ImportContext, size: int, count: int, corners: bool, scale: float | None) -> _Taps:
    """Weights of zero are kept: PyTorch multiplies by them, so a NaN spreads that far."""
    real, places, is_cubic = s.dtype.accumulator.numpy.type, np.arange(count), "cubic" in s.name
    if count == size and not is_cubic:
        return _Taps(np.stack([places, places], 1), np.tile([1.0, 0.0], (count, 1)))
    if corners:
        points = (places * real((size - 1) / max(count - 1, 1) if count > 1 else 0)).astype(real)
    else:
        points = ((places + 0.5) * real(1 / scale if scale else size / count) - 0.5).astype(real)
    points = points if is_cubic else np.maximum(points, 0)
    below = np.minimum(np.floor(points.astype(np.float32)).astype(np.int64), size - 1)
    offsets = np.arange(-1, 3) if is_cubic else np.arange(2)
    weights = np.stack(resampling.tap_weights(np.clip(points - below, 0, 1), is_cubic), 1)
    return _Taps(np.clip(below[:, None] + offsets, 0, size - 1), weights)


def _computed_taps(s: ImportContext, size: int, count: int, corners: bool, scale: float | None) -> list[Tap]:
    """As `_taps`, for sizes that are known only at run time."""
    real, places, is_cubic = s.dtype.accumulator, t.iota(s.b, DType.F64, (count,)), "cubic" in s.name
    if corners:
        points = places * _step(s, size - 1, larger(count - 1, 1), None, real)
    else:
        points = (places + 0.5) * _step(s, size, count, scale, real) - 0.5
    offsets: Sequence[t.Operand] = -1, 0, 1, 2
    if is_cubic:
        points = points.astype(real)
    else:
        is_kept = s.tensor(size, DType.I64) == count
        points, offsets = (
            t.where(is_kept, places, t.maximum(points, 0)).astype(real),
            [0, (~is_kept).astype(DType.I64)],
        )
    below = t.minimum(t.floor(points.astype(DType.F32)).astype(DType.I64), size - 1)
    weights = resampling.tap_weights(arrays.clip(points - below.astype(real), 0, 1), is_cubic)
    return [
        Tap(arrays.clip(below + x, 0, size - 1), weight) for x, weight in zip(offsets, weights, strict=True)
    ]


def _weighted(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    return x * weights.broadcast(x.shape, (axis,))


def _added_at(x: Tensor, axis: int, places: Tensor, size: int) -> Tensor:
    zeros = x.wrap(x.b.full(0, x.dtype, arrays.resized(x.shape, axis, size)))
    return arrays.scatter(zeros, [places], (axis,), x, Fn.ADD, axis)


def _along(x: Tensor, axis: int, values: Array) -> Tensor:
    return constant(x.b, values.copy()).broadcast(x.shape, tuple(range(axis, axis + values.ndim)))


def _term(x: Tensor, axis: int, sources: Array, weights: Array) -> Tensor:
    taken = arrays.take(x, constant(x.b, sources.copy()), axis)
    return taken * _along(taken, axis, weights.astype(x.dtype.numpy))


def _spread(grad: Tensor, axis: int, taps: _Taps, size: int) -> Tensor:
    """The transpose of the taps: each source gathers from the results that read it."""
    order = np.argsort(taps.sources, axis=None, kind="stable")
    counts = np.bincount(taps.sources.reshape(-1), minlength=size)
    slots = np.arange(counts.max())
    entries = order[np.minimum((counts.cumsum() - counts)[:, None] + slots, order.size - 1)]
    terms = _term(grad, axis, entries // taps.sources.shape[1], taps.weights.reshape(-1)[entries])
    return t.where(_along(terms, axis, slots < counts[:, None]), terms, 0).sum((axis + 1,))


@handles("grid_sampler_2d")
def _grid_sample(s: ImportContext, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    """A source outside the image is zero, whatever is in the pixel that is read in its place."""
    if 0 in x.shape + grid.shape:
        raise UnsupportedError("it samples an empty tensor")
    (batch, channels, height, width), flat = x.shape, (x.shape[0], s.shape[2] * s.shape[3])
    pixels, shape = wide(x).reshape((batch, channels, height * width)), (batch, channels, flat[1])
    columns, rows = (
        _grid_taps(wide(grid).at(3, at).reshape(flat), size, mode, padding, corners)
        for at, size in enumerate((width, height))
    )
    terms = []
    for (row, down), (column, across) in itertools.product(rows, columns):
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        place = t.where(is_inside, row.astype(DType.I64) * width + column.astype(DType.I64), 0)
        place, is_inside, weight = (
            each.broadcast(shape, (0, 2)) for each in (place, is_inside, down * across)
        )
        terms.append(t.where(is_inside, arrays.take_along(pixels, place, 2), 0) * weight)
    return sum(terms[1:], terms[0]).reshape(s.shape)


def _grid_taps(grid: Tensor, size: int, mode: int, padding: int, corners: bool) -> list[Tap]:
    """The position and weight of each source along one axis. The grid spans the image from -1 to 1."""
    half = grid.like(size - corners) * 0.5
    point = (grid + 1) * half if corners else (grid + 1) * half - 0.5
    if _MODES[mode] != "cubic":
        return resampling.taps(_padded(point, size, padding, corners), _MODES[mode])
    taps = resampling.taps(point, "cubic")
    return [Tap(_padded(at, size, padding, corners), weight) for at, weight in taps]


def _padded(point: Tensor, size: int, padding: int, corners: bool) -> Tensor:
    """Where a point outside the image is read. A NaN goes to the first pixel."""
    if padding == _ZEROS:
        return point
    low, period = (0, 2 * size - 2) if corners else (-0.5, 2 * size)
    if padding == _REFLECTION and period:
        far = abs(point - low)
        far = far - t.floor(far / period) * period
        point = t.minimum(far, period - far) + low
    return t.where(point > 0, t.minimum(point, size - 1), 0)
