"""Ops that resize an image, or read it between its pixels."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np

from tensorweld.errors import LimitError, ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import ImportContext, Table, normal_axes
from tensorweld.formats.onnx.layers import images, ranked, shaped
from tensorweld.ir import ops
from tensorweld.ir.ops.checks import check_at_least, check_lengths
from tensorweld.ir.sizes import Size, estimate, exact_quotient, is_symbolic
from tensorweld.ir.types import Array, Axes, DType
from tensorweld.library import resampling
from tensorweld.library import tensor as t
from tensorweld.library.arrays import clip, in_range, repeat, take, wide
from tensorweld.library.floats import truncated
from tensorweld.library.loops import counter, loop_while
from tensorweld.library.tensor import Tensor

# Resize, and Upsample before it.
#
# Coordinates are computed in f32, by the same steps as in ONNX Runtime: their last bit can decide which
# element is the nearest.

_LONGEST = 1 << 24  # Results along one axis, each of which has an entry in a table.
_SIMPLEST = 1 << 8  # The numerator of a scale.
_CROP = "tf_crop_and_resize"
_F32 = np.float32
_TIE = 1e-6  # A coordinate this near to a half counts as one.

_MODES: Final[dict[str, resampling.Mode]] = {
    "nearest": "nearest",
    "linear": "linear",
    "cubic": "cubic",
    "bilinear": "linear",
    "bicubic": "cubic",
}
_OUTSIDE: Final[dict[str, resampling.Outside]] = {
    "zeros": "zeros",
    "border": "border",
    "reflection": "reflection",
}
_MOST_AXES = 4  # The code grows as a power of their number.
_MOST_SAMPLES = 4096  # Along each axis of one bin.


class _Axis(NamedTuple):
    """One axis goes from `size` elements to `length`. If either is symbolic, a NaN scale is their ratio."""

    axis: int
    size: int
    length: int
    scale: np.float32
    start: np.float32 = _F32(0)
    end: np.float32 = _F32(1)

    @property
    def is_open(self) -> bool:
        return is_symbolic((self.size, self.length))

    def specialised(self) -> "_Axis":
        size, length = int(self.size), int(self.length)
        scale = _F32(length) / (size or 1) if np.isnan(self.scale) else self.scale
        return self._replace(size=size, length=length, scale=scale)

    @property
    def steps(self) -> Array:
        return np.arange(self.length).astype(_F32)

    def across(self) -> Array:
        """Even steps from `start` to `end`, where 0 is the first element and 1 the last."""
        last = self.size - 1
        if self.length == 1:
            return np.array([float(self.start + self.end) * last / 2], _F32)
        return self.start * last + self.steps * (self.end - self.start) * last / (self.length - 1)

    def centred(self) -> Array:
        offset = self.size / 2 * (1 - self.length / (self.scale * self.size))
        return (offset + (np.arange(self.length) + 0.5) / self.scale - 0.5).astype(_F32)


_COORDINATES: Final[dict[str, Callable[[_Axis], Array]]] = {
    "half_pixel": lambda a: (a.steps + 0.5) / a.scale - 0.5,
    "half_pixel_symmetric": _Axis.centred,
    "pytorch_half_pixel": lambda a: (a.steps + 0.5) / a.scale - 0.5 if a.length > 1 else a.steps,
    "align_corners": lambda a: a.across() if a.length > 1 else a.steps,
    "asymmetric": lambda a: a.steps / a.scale,
    "tf_half_pixel_for_nn": lambda a: (a.steps + 0.5) / a.scale,
    _CROP: _Axis.across,
}
_OPEN_MAPPINGS: Final = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
# With these roundings and a scale that is a power of two, each element is simply repeated.
_REPEATING: Final = {
    ("asymmetric", "floor"),
    *itertools.product(_OPEN_MAPPINGS[:2], ("round_prefer_floor", "round_prefer_ceil")),
}


def _rounded(x: Array, prefer: Callable[[Array], Array]) -> Array:
    return np.where(abs(x - np.floor(x) - 0.5) <= _F32(_TIE), prefer(x), np.round(x))


_ROUNDING: Final[dict[str, Callable[[Array], Array]]] = {
    "round_prefer_floor": lambda x: _rounded(x, np.floor),
    "round_prefer_ceil": lambda x: _rounded(x, np.ceil),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _listed(ctx: ImportContext, index: int) -> list[float]:
    """An input's numbers. An empty one stands for one that is left out."""
    x = ctx.optional(index)
    return [] if x is None or 0 in x.shape else list(ctx.known(index).reshape(-1).tolist())


def _scaled(size: int, scale: float) -> int:
    """The product is rounded to f32 first. So it has a formula only while that is exact."""
    above, below = scale.as_integer_ratio()
    if is_symbolic([size]) and above <= _SIMPLEST and (scale == 1 or size * above <= _LONGEST):
        return size * above // below
    return int(_F32(int(size) * scale))


def _by_scales(x: Tensor, axes: Axes, scales: list[float]) -> list[_Axis]:
    check_lengths(len(axes), scales=scales)
    if not all(0 < scale < _LONGEST for scale in scales):
        raise ShapeError(f"the scales {scales} must be above 0, and below {_LONGEST}")
    return [
        _Axis(axis, x.shape[axis], _scaled(x.shape[axis], scale), _F32(scale))
        for axis, scale in zip(axes, scales, strict=True)
    ]


def _by_sizes(ctx: ImportContext, axes: Axes, counts: tuple[int, ...]) -> list[_Axis]:
    check_lengths(len(axes), sizes=counts)
    check_at_least(0, sizes=counts)
    shape = ctx.input(0).shape
    plans = [_Axis(k, shape[k], count, _F32(np.nan)) for k, count in zip(axes, counts, strict=True)]
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    pick = ctx.choice("keep_aspect_ratio_policy", "stretch", policies)
    plans = [_with_scale(plan) if plan.is_open and pick is None else plan.specialised() for plan in plans]
    if pick is None or not all(plan.size for plan in plans):
        return plans
    if min(ctx.integers("axes", ()), default=0) < 0:
        raise UnsupportedError(
            "ONNX Runtime does not resize a negative axis to keep an aspect ratio",
            fix="count the axes from 0",
        )
    scale = pick(plan.scale for plan in plans)
    return [plan._replace(length=int(float(scale * plan.size) + 0.5), scale=scale) for plan in plans]


def _with_scale(plan: _Axis) -> _Axis:
    """A whole ratio is known, though the sizes are not."""
    ratio = exact_quotient(plan.length, plan.size) if isinstance(plan.size, Size) else None
    return plan._replace(scale=_F32(ratio)) if ratio is not None and not isinstance(ratio, Size) else plan


def _plans(ctx: ImportContext) -> list[_Axis]:
    x = ctx.input(0)
    axes = normal_axes(ctx.integers("axes", ()) or range(x.rank), x.rank)
    if ctx.opset < 11:
        scales = list(ctx.numbers("scales")) if ctx.has("scales") else _listed(ctx, 1)
        if ctx.op == "Upsample" and min(scales, default=1) < 1:
            raise ShapeError(f"the scales {scales} must be at least 1")
        return _by_scales(x, axes, scales)
    scales, counts = _listed(ctx, 2), ctx.sizes(3) or ()
    if bool(scales) == bool(counts):
        raise ShapeError("one of scales and sizes must be given, and only one")
    plans = _by_scales(x, axes, scales) if scales else _by_sizes(ctx, axes, counts)
    if ctx.text("coordinate_transformation_mode", "") != _CROP:
        return plans
    roi = _listed(ctx, 1)
    check_lengths(2 * len(axes), roi=roi)
    if not all(abs(edge) < _LONGEST for edge in roi):
        raise ShapeError(f"the roi {roi} is not near the image, which lies from 0 to 1")
    return [plan._replace(start=_F32(roi[k]), end=_F32(roi[len(axes) + k])) for k, plan in enumerate(plans)]


def _resize(ctx: ImportContext) -> Tensor:
    given, plans = ctx.input(0), _plans(ctx)
    # If no length changes, ONNX Runtime ignores scales and roi.
    plans = [plan for plan in plans if plan.scale != 1]
    plans = plans if any(plan.length != plan.size for plan in plans) else []
    if not _works_at_run_time(ctx):
        plans = [each for plan in plans if (each := plan.specialised()).scale != 1]
    if any(plan.length > _LONGEST for plan in plans):
        raise LimitError(f"an axis cannot be resized to more than {_LONGEST} elements")
    if any(plan.length and not plan.size for plan in plans):
        raise ShapeError(f"an empty axis of {given.value.type} cannot be made longer")
    if not all(plan.length for plan in plans):
        counts = {plan.axis: plan.length for plan in plans}
        return ctx.full(0, given.dtype, [counts.get(*pair) for pair in enumerate(given.shape)])
    x = _interpolated(ctx, given, plans)
    if ctx.text("coordinate_transformation_mode", "") == _CROP:
        for plan in plans:
            x = _extrapolated(ctx, x, plan)
    return x


def _mapping(ctx: ImportContext) -> str:
    return ctx.text("coordinate_transformation_mode", "asymmetric" if ctx.opset < 11 else "half_pixel")


def _works_at_run_time(ctx: ImportContext) -> bool:
    """The rarer forms need tables, which are made for exact sizes."""
    is_plain = ctx.input(0).dtype.is_float and not ctx.flag("antialias") and not ctx.flag("exclude_outside")
    mode, is_usual = ctx.text("mode", "nearest"), _mapping(ctx) in _OPEN_MAPPINGS
    return is_usual and (mode == "nearest" or (mode == "linear" and is_plain))


def _open_along(ctx: ImportContext, x: Tensor, plan: _Axis, rounding: str | None) -> Tensor:
    """As `_along`, for the nearest element or else linear interpolation."""
    mapping, steps = _mapping(ctx), t.iota(ctx.b, DType.F32, (plan.length,))
    size, length = ctx.full(plan.size, DType.F32), ctx.full(plan.length, DType.F32)
    if plan.scale in (2, 4, 8) and (mapping, rounding) in _REPEATING:
        return repeat(x, plan.axis, int(plan.scale))
    scale = length / size if np.isnan(plan.scale) else ctx.full(float(plan.scale), DType.F32)
    if mapping == "align_corners":
        at = steps * (size - 1) / (length - 1)
    else:
        at = steps / scale if mapping == "asymmetric" else (steps + 0.5) / scale - 0.5
    is_kept = (scale == 1) | ((length == 1) & (mapping in ("align_corners", "pytorch_half_pixel")))
    at = t.where(is_kept, steps, at)
    if rounding is None:
        return resampling.interpolated(x, plan.axis, at)
    whole = t.floor(at) if rounding.endswith("floor") else t.ceil(at)
    if rounding.startswith("round"):
        whole = t.where(abs(at - t.floor(at) - 0.5) <= _TIE, whole, t.round_even(at))
    return take(x, whole.astype(DType.I32), plan.axis)


def _coordinates(ctx: ImportContext, plan: _Axis) -> Array:
    locate = ctx.choice("coordinate_transformation_mode", _mapping(ctx), _COORDINATES)
    return plan.steps if plan.scale == 1 else locate(plan)


def _has_channels_last(x: Tensor, plans: list[_Axis]) -> bool:
    return x.rank == 4 and {plan.axis for plan in plans} in ({1}, {1, 2})


def _interpolated(ctx: ImportContext, given: Tensor, plans: list[_Axis]) -> Tensor:
    cubic = resampling.cubic(ctx.number("cubic_coeff_a", -0.75))
    filter = ctx.choice("mode", "nearest", {"nearest": None, "linear": resampling.LINEAR, "cubic": cubic})
    if not plans:
        return given
    if filter is not None and (given.dtype is DType.BOOL or given.dtype.is_complex):
        raise UnsupportedError(f"values of {given.dtype} cannot be interpolated")
    # ONNX Runtime's code for antialias is also its only cubic one for images whose channels come last.
    if filter and (ctx.flag("antialias") or (filter is cubic and _has_channels_last(given, plans))):
        if _has_channels_last(given, plans) and ctx.text("coordinate_transformation_mode", "") == _CROP:
            raise UnsupportedError("ONNX Runtime crops with this filter only if the channels come first")
        plans = [plan for plan in plans if plan.length != plan.size]
        if given.dtype.is_integer:
            return _smoothed_bytes(ctx, given, plans, filter)
    if filter is resampling.LINEAR and given.dtype.is_integer:
        return _linear_integers(ctx, given, plans)
    x = given if filter is None else wide(given) if given.dtype.is_float else given.astype(DType.F64)
    # What shrinks goes first. Of what grows, the last axis does, since its reads are the slowest.
    grows = {plan.axis: estimate(plan.length) > estimate(plan.size) for plan in plans}
    for plan in sorted(plans, key=lambda plan: (grows[plan.axis], -plan.axis * grows[plan.axis])):
        x = _along(ctx, x, plan, filter)
    return (x if x.dtype is given.dtype or given.dtype.is_float else t.round_even(x)).astype(given.dtype)


def _along(ctx: ImportContext, x: Tensor, plan: _Axis, filter: resampling.Filter | None) -> Tensor:
    usual = "round_prefer_floor" if ctx.opset >= 11 else "ceil" if plan.scale < 1 else "floor"
    rounding = None if filter else ctx.choice("nearest_mode", usual, {name: name for name in _ROUNDING})
    if plan.is_open:
        return _open_along(ctx, x, plan, rounding)
    coordinates = _coordinates(ctx, plan)
    if filter is None:
        return resampling.nearest(x, plan.axis, _ROUNDING[rounding or usual](coordinates))
    stretch = max(1.0, float(1 / plan.scale)) if ctx.flag("antialias") else 1.0
    exact, inside_only = coordinates.astype(float), ctx.flag("exclude_outside")
    tables = resampling.filter_taps(exact, plan.size, filter, stretch=stretch, inside_only=inside_only)
    return resampling.weighted(x, plan.axis, *tables)


def _linear_integers(ctx: ImportContext, x: Tensor, plans: list[_Axis]) -> Tensor:
    """ONNX Runtime truncates a sum over the corners of a cell, so each of its roundings can show.

    It sums in f32, but bytes whose channels come last it sums in fixed point.
    """
    resized, channels_last = {plan.axis: plan for plan in plans}, _has_channels_last(x, plans)
    usual = (1, 2) if channels_last else range(max(x.rank - 2 - x.rank % 2, 0), x.rank)
    plans = [resized.get(k, _Axis(k, x.shape[k], x.shape[k], _F32(1))) for k in sorted({*usual, *resized})]
    plans = [plan.specialised() for plan in plans]
    if len(plans) > 4:
        raise UnsupportedError("integers are interpolated along at most 4 axes")
    is_fixed = channels_last and x.dtype.bits == 8
    total = None
    for corner in itertools.product(*(_neighbours(ctx, plan, is_fixed) for plan in plans)):
        values, weights = x, []
        for plan, (positions, _) in zip(plans, corner, strict=True):
            values = resampling.nearest(values, plan.axis, positions)
        for plan, (_, factors) in zip(plans, corner, strict=True):
            weights.append(ctx.constant(factors).broadcast(values.shape, (plan.axis,)))
        term = functools.reduce(operator.mul, reversed(weights)) * values.astype(weights[0].dtype)
        total = term if total is None else total + term
    assert total is not None
    return truncated(total, x.dtype)


def _neighbours(ctx: ImportContext, plan: _Axis, is_fixed: bool) -> list[tuple[Array, Array]]:
    """The positions and weights of the elements before and after each coordinate."""
    at = np.clip(_coordinates(ctx, plan), 0, plan.size - 1)
    before = np.floor(at)
    after = np.minimum(before + 1, plan.size - 1)
    if is_fixed:  # With 10 bits after the point, all that follows is exact in f64.
        at = np.floor(at.astype(float) * 1024) / 1024
    return [
        (own, np.where(before == after, 0.5, abs(at - other)))
        for own, other in ((before, after), (after, before))
    ]


def _smoothed_bytes(
    ctx: ImportContext, given: Tensor, plans: list[_Axis], filter: resampling.Filter
) -> Tensor:
    """As ONNX Runtime and Pillow do it: weights have 22 bits after the point, and each axis gives bytes."""
    if given.dtype is not DType.U8:
        raise UnsupportedError(
            f"this filter is not supported for {given.dtype}", fix="resize floats or uint8"
        )
    x = given
    for plan in sorted(plans, key=lambda plan: -plan.axis):
        stretch, centres = max(1 / plan.scale, _F32(1)), _coordinates(ctx, plan)[:, None] + 0.5
        reach = stretch * filter.radius
        first, limit = (np.floor((centres + edge).astype(float) + 0.5) for edge in (-reach, reach))
        positions = first + np.arange(2 * math.ceil(reach) + 1)
        inside = np.clip(positions, 0, plan.size - 1)
        is_used = (positions < limit) & ((positions == inside) | (not ctx.flag("exclude_outside")))
        weights = np.where(
            is_used, filter.weigh(abs((positions.astype(_F32) - centres + 0.5) * (1 / stretch))), 0
        )
        totals = np.add.accumulate(weights, axis=1)[:, -1:]
        taps, merged = (inside - inside[:, :1]).astype(int), np.zeros_like(weights)
        np.add.at(merged, (np.arange(plan.length)[:, None], taps), weights)  # What is outside joins the edge.
        scaled = (merged * (1 / np.where(totals == 0, 1, totals))).astype(float) * 2**22
        sources = np.minimum(inside[:, :1] + np.arange(taps.shape[1]), plan.size - 1)
        fixed = np.trunc(scaled + np.copysign(0.5, scaled)) / 2**22
        x = (resampling.weighted(x.astype(DType.F64), plan.axis, sources.astype(int), fixed) + 0.5).astype(
            DType.U8
        )
    return x


def _extrapolated(ctx: ImportContext, x: Tensor, plan: _Axis) -> Tensor:
    coordinates = plan.across()
    outside = ctx.constant((coordinates < 0) | (coordinates > plan.size - 1))
    fill = truncated(ctx.full(ctx.number("extrapolation_value", 0.0), DType.F32), x.dtype)
    return t.where(outside.broadcast(x.shape, (plan.axis,)), fill, x)


# Ops that read an image between its pixels.


def _grid_sample(ctx: ImportContext) -> Tensor:
    x = images(ctx)
    grid = ranked(ctx.input(1), (x.rank,), "the grid")
    shaped(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid")
    if x.rank - 2 > _MOST_AXES or x.dtype.is_complex or x.dtype is DType.BOOL:
        raise UnsupportedError(f"cannot sample {x.value.type}: only real numbers, in up to {_MOST_AXES} axes")
    dtype = DType.F64 if DType.F64 in (x.dtype, grid.dtype) or x.dtype.is_integer else DType.F32
    mode, outside = ctx.choice("mode", "linear", _MODES), ctx.choice("padding_mode", "zeros", _OUTSIDE)
    grid = grid.astype(dtype)
    grid = t.where(abs(grid) < 2.0**62, grid, -1)  # Where ONNX Runtime puts what it cannot make an index of.
    result = resampling.grid_sample(x.astype(dtype), grid, mode, outside, ctx.flag("align_corners"))
    return result.astype(x.dtype)


def _affine_grid(ctx: ImportContext) -> Tensor:
    size, aligned = ctx.sizes(1) or (), ctx.flag("align_corners")
    if len(size) not in (4, 5) or any(each < 0 for each in size):
        raise ShapeError(f"the size must be [N, C, H, W] or [N, C, D, H, W], but is {list(size)}")
    space, rank = size[2:], len(size) - 2
    theta = wide(shaped(ctx.input(0), (size[0], rank, rank + 1), "theta"))
    shape = (size[0], *space, rank)
    *factors, grid = (theta.at(2, column).broadcast(shape, (0, rank + 1)) for column in range(rank + 1))
    for axis, factor in enumerate(reversed(factors), 1):
        steps = t.iota(ctx.b, theta.dtype, shape, axis) * 2 - (shape[axis] - 1)
        # ONNX Runtime aligns a lone pixel with the last corner.
        grid += factor if aligned and shape[axis] == 1 else factor * (steps / (shape[axis] - aligned))
    return grid.astype(ctx.input(0).dtype)


def _roi_align(ctx: ImportContext) -> Tensor:
    """A loop takes one sample from every bin at a time. How many there are may depend on the regions."""
    x, sources = wide(ranked(ctx.input(0), (4,), "X")), ranked(ctx.input(2), (1,), "batch_indices")
    ctx.require(in_range(sources, x.shape[0]), "a batch index is out of range")
    bins = (ctx.integer("output_height", 1), ctx.integer("output_width", 1))
    if min(bins) < 1:
        raise ShapeError(f"the result's height and width must be at least 1, but are {list(bins)}")
    is_max = ctx.choice("mode", "avg", {"avg": False, "max": True})
    starts, sizes, counts = _bins(ctx, bins)
    places, shape = (sources.shape[0], *bins), (sources.shape[0], x.shape[1], *bins)
    most = t.maximum(counts.reduce(ops.Fn.MAXIMUM, (0,)), 0).astype(DType.I32)

    def step(index: Tensor, total: Tensor, *fixed: Tensor) -> list[Tensor]:
        most, x, sources, *regions = fixed
        axes, taken, inside = [], [], []
        for axis, number in enumerate((index / most.at(0, 1), index % most.at(0, 1))):
            start, size, count = (each.at(1, axis).broadcast(places, (0,)) for each in regions)
            at = start + t.iota(x.b, x.dtype, places, 1 + axis) * size
            at += (number.astype(x.dtype) + 0.5) * size / count
            taken.append(number.astype(x.dtype) < count)
            inside.append((at >= -1) & (at <= x.shape[2 + axis]))
            axes.append(resampling.taps(clip(at, 0, x.shape[2 + axis] - 1), "linear"))
        terms = resampling.terms(x, sources.broadcast(places, (0,)), axes, zeros=False)
        combine = t.maximum if is_max else Tensor.__add__
        value = t.where(
            (inside[0] & inside[1]).broadcast(shape, (0, 2, 3)), functools.reduce(combine, terms), 0
        )
        updated = t.where(index == 0, value, combine(total, value))
        return [index + 1, t.where((taken[0] & taken[1]).broadcast(shape, (0, 2, 3)), updated, total)]

    _, total = loop_while(
        lambda index, _, most, *rest: index < most.at(0, 0) * most.at(0, 1),
        step,
        [counter(x, 0), ctx.full(0, x.dtype, shape)],
        [most, x, sources.astype(DType.I32), starts, sizes, counts],
    )
    if not is_max:
        total /= t.maximum(counts.at(1, 0) * counts.at(1, 1), 1).broadcast(shape, (0,))
    return total.astype(ctx.input(0).dtype)


def _bins(ctx: ImportContext, bins: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Where each region starts, how large its bins are, and how many samples they take, as [region, 2]."""
    corners = wide(shaped(ctx.input(1), (ctx.input(2).shape[0], 4), "rois"))
    default = "half_pixel" if ctx.opset >= 16 else "output_half_pixel"
    shift = ctx.choice("coordinate_transformation_mode", default, {"half_pixel": 0.5, "output_half_pixel": 0})
    corners = corners * ctx.number("spatial_scale", 1.0) - shift
    starts, ends = corners.slice(1, 0, 2).reverse(1), corners.slice(1, 2, 4).reverse(1)
    extents = ends - starts if shift else t.maximum(ends - starts, 1)
    sizes = t.stack([extents.at(1, axis) / bins[axis] for axis in range(2)], 1)
    ratio = ctx.integer("sampling_ratio", 0)
    if ratio < 0:
        raise ShapeError(f"sampling_ratio is {ratio}, but cannot be negative")
    counts = sizes.like(ratio) if ratio > 0 else t.ceil(sizes)
    fits = counts <= _MOST_SAMPLES
    ctx.require(fits, f"a region is NaN, or needs over {_MOST_SAMPLES} samples across a bin", ops.Fault.VALUE)
    return starts, sizes, t.where(fits, counts, 0)


OPS: Final[Table] = {
    "Resize": _resize,
    "Upsample": _resize,
    "AffineGrid": _affine_grid,
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
}
