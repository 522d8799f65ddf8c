"""Resize, and Upsample before it."""

import math
from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np

from tensorweld.errors import LimitError, ShapeError, UnsupportedError
from tensorweld.frontends.onnx.layers.operands import wide
from tensorweld.frontends.onnx.site import Site, Table, normal_axes
from tensorweld.ir.ops.checks import check_at_least, check_lengths
from tensorweld.ir.types import Array, Axes, DType
from tensorweld.library import resize
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

_LONGEST = 1 << 24  # Results along one axis, each of which has an entry in a table.
_CROP = "tf_crop_and_resize"


class _Axis(NamedTuple):
    """One axis goes from `size` elements to `length`. Its scale is `after / before`, which keeps it exact."""

    axis: int
    size: int
    length: int
    after: float
    before: float
    start: float = 0.0
    end: float = 1.0

    def unscaled(self, shift: float) -> Array:
        places = (np.arange(self.length) + shift) * self.before / self.after
        # A scale such as 0.6 arrives rounded to f32. That must not move a place off a whole or half number.
        halves = np.round(2 * places) / 2
        return np.where((self.before == 1) & (places.astype(np.float32) == halves), halves, places)

    def across(self) -> Array:
        """Even steps from `start` to `end`, where 0 is the first element and 1 the last."""
        last = self.size - 1
        if self.length == 1:
            return np.array([(self.start + self.end) * last / 2])
        return self.start * last + np.arange(self.length) * (self.end - self.start) * last / (self.length - 1)


_COORDINATES: Final[dict[str, Callable[[_Axis], Array]]] = {
    "half_pixel": lambda a: a.unscaled(0.5) - 0.5,
    "half_pixel_symmetric": lambda a: a.unscaled(0.5) - 0.5 + (a.size - a.length * a.before / a.after) / 2,
    "pytorch_half_pixel": lambda a: a.unscaled(0.5) - 0.5 if a.length > 1 else np.zeros(1),
    "align_corners": lambda a: a.across() if a.length > 1 else np.zeros(1),
    "asymmetric": lambda a: a.unscaled(0),
    "tf_half_pixel_for_nn": lambda a: a.unscaled(0.5),
    _CROP: _Axis.across,
}
_ROUNDING: Final[dict[str, Callable[[Array], Array]]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _listed(site: Site, index: int) -> list[float]:
    """An input's numbers. An empty one stands for one that is left out."""
    x = site.optional(index)
    return [] if x is None or 0 in x.shape else list(site.known(index).reshape(-1).tolist())


def _by_scales(x: Tensor, axes: Axes, scales: list[float]) -> list[_Axis]:
    check_lengths(len(axes), scales=scales)
    if not all(0 < scale < _LONGEST for scale in scales):
        raise ShapeError(f"the scales {scales} must be above 0, and below {_LONGEST}")
    return [
        _Axis(axis, x.shape[axis], math.floor(np.float32(x.shape[axis] * scale)), scale, 1)
        for axis, scale in zip(axes, scales, strict=True)
    ]


def _by_sizes(site: Site, axes: Axes, counts: tuple[int, ...]) -> list[_Axis]:
    check_lengths(len(axes), sizes=counts)
    check_at_least(0, sizes=counts)
    shape = site.input(0).shape
    plans = [_Axis(k, shape[k], count, count, shape[k]) for k, count in zip(axes, counts, strict=True)]
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    pick = site.choice("keep_aspect_ratio_policy", "stretch", policies)
    if pick is None or not all(plan.size for plan in plans):
        return plans
    chosen = pick(plans, key=lambda plan: plan.length / plan.size)
    return [
        chosen._replace(axis=k, size=shape[k], length=int(shape[k] * chosen.length / chosen.size + 0.5))
        for k in axes
    ]


def _plans(site: Site) -> list[_Axis]:
    x = site.input(0)
    axes = normal_axes(site.integers("axes", ()) or range(x.rank), x.rank)
    if site.opset < 11:
        return _by_scales(x, axes, list(site.numbers("scales")) if site.has("scales") else _listed(site, 1))
    scales, counts = _listed(site, 2), tuple(map(int, _listed(site, 3)))
    if bool(scales) == bool(counts):
        raise ShapeError("one of scales and sizes must be given, and only one")
    plans = _by_scales(x, axes, scales) if scales else _by_sizes(site, axes, counts)
    if site.text("coordinate_transformation_mode", "") != _CROP:
        return plans
    roi = _listed(site, 1)
    check_lengths(2 * len(axes), roi=roi)
    if not all(abs(edge) < _LONGEST for edge in roi):
        raise ShapeError(f"the roi {roi} is not near the image, which lies from 0 to 1")
    plans = [plan._replace(start=roi[k], end=roi[len(axes) + k]) for k, plan in enumerate(plans)]
    if scales and any(plan.end - plan.start != 1 for plan in plans):
        raise UnsupportedError(
            "runtimes disagree on the size that scales give a cropped image", fix="give sizes"
        )
    return plans


def _resize(site: Site) -> Tensor:
    given, is_old = site.input(0), site.opset < 11
    filters = {
        "nearest": None,
        "linear": resize.LINEAR,
        "cubic": resize.cubic(site.number("cubic_coeff_a", -0.75)),
    }
    filter = site.choice("mode", "nearest", filters)
    locate = site.choice(
        "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel", _COORDINATES
    )
    plans = [p for p in _plans(site) if (p.length, p.after, p.start, p.end) != (p.size, p.before, 0, 1)]
    if any(plan.length > _LONGEST for plan in plans):
        raise LimitError(f"an axis cannot be resized to more than {_LONGEST} elements")
    if any(plan.length and not plan.size for plan in plans):
        raise ShapeError(f"an empty axis of {given.value.type} cannot be made longer")
    if not all(plan.length for plan in plans):
        counts = {plan.axis: plan.length for plan in plans}
        return site.full(0, given.dtype, [counts.get(*pair) for pair in enumerate(given.shape)])
    if filter is not None and (given.dtype is DType.BOOL or given.dtype.is_complex):
        raise UnsupportedError(f"values of {given.dtype} cannot be interpolated")
    x = given if filter is None else wide(given) if given.dtype.is_float else given.astype(DType.F64)
    # What shrinks goes first. Of what grows, the last axis does, since its reads are the slowest.
    for plan in sorted(
        plans, key=lambda plan: (plan.length > plan.size, -plan.axis * (plan.length > plan.size))
    ):
        x = _along(site, x, plan, locate(plan), filter)
    if locate is _COORDINATES[_CROP]:
        for plan in plans:
            x = _extrapolated(site, x, plan)
    return (x if x.dtype is given.dtype or given.dtype.is_float else t.round_even(x)).astype(given.dtype)


def _along(site: Site, x: Tensor, plan: _Axis, coordinates: Array, filter: resize.Filter | None) -> Tensor:
    if filter is None:
        if site.opset < 11 and plan.after < plan.before:
            raise UnsupportedError(
                "before opset 11, it is not defined which element is nearest when shrinking"
            )
        rounding = site.choice(
            "nearest_mode", "floor" if site.opset < 11 else "round_prefer_floor", _ROUNDING
        )
        return resize.nearest(x, plan.axis, rounding(coordinates))
    stretch = max(1.0, plan.before / plan.after) if site.flag("antialias") else 1.0
    inside_only = site.flag("exclude_outside")
    tables = resize.filter_taps(coordinates, plan.size, filter, stretch=stretch, inside_only=inside_only)
    return resize.weighted(x, plan.axis, *tables)


def _extrapolated(site: Site, x: Tensor, plan: _Axis) -> Tensor:
    coordinates = plan.across()
    outside = site.constant((coordinates < 0) | (coordinates > plan.size - 1))
    fill = site.full(site.number("extrapolation_value", 0.0), DType.F32).astype(x.dtype)
    return t.where(outside.broadcast(x.shape, (plan.axis,)), fill, x)


OPS: Final[Table] = {"Resize": _resize, "Upsample": _resize}
