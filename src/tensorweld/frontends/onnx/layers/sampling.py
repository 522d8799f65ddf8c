"""Ops that read an image between its pixels."""

import functools
from typing import Final

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.frontends.onnx.layers.operands import images, ranked, shaped, wide
from tensorweld.frontends.onnx.site import Site, Table
from tensorweld.ir import ops
from tensorweld.ir.types import DType
from tensorweld.library import sampling
from tensorweld.library import tensor as t
from tensorweld.library.indexing import in_range
from tensorweld.library.linalg.loops import counter, loop_while
from tensorweld.library.tensor import Tensor

_MODES: Final[dict[str, sampling.Mode]] = {
    "nearest": "nearest",
    "linear": "linear",
    "cubic": "cubic",
    "bilinear": "linear",
    "bicubic": "cubic",
}
_OUTSIDE: Final[dict[str, sampling.Outside]] = {
    "zeros": "zeros",
    "border": "border",
    "reflection": "reflection",
}
_MOST_AXES = 4  # The code grows as a power of their number.
_MOST_SAMPLES = 4096  # Along each axis of one bin.


def _grid_sample(site: Site) -> Tensor:
    x = images(site)
    grid = ranked(site.input(1), (x.rank,), "the grid")
    shaped(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid")
    if x.rank - 2 > _MOST_AXES or x.dtype.is_complex or x.dtype is DType.BOOL:
        raise UnsupportedError(f"cannot sample {x.value.type}: only real numbers, in up to {_MOST_AXES} axes")
    dtype = DType.F64 if DType.F64 in (x.dtype, grid.dtype) or x.dtype.is_integer else DType.F32
    mode, outside = site.choice("mode", "linear", _MODES), site.choice("padding_mode", "zeros", _OUTSIDE)
    grid = grid.astype(dtype)
    grid = t.where(abs(grid) < 2.0**62, grid, -1)  # Where ONNX Runtime puts what it cannot make an index of.
    result = sampling.grid_sample(
        x.astype(dtype), grid, mode, outside, site.flag("align_corners"), round_first=True
    )
    return result.astype(x.dtype)


def _affine_grid(site: Site) -> Tensor:
    size, aligned = site.known_integers(1) or (), site.flag("align_corners")
    if len(size) not in (4, 5) or min(size) < 0:
        raise ShapeError(f"the size must be [N, C, H, W] or [N, C, D, H, W], but is {list(size)}")
    space, rank = size[2:], len(size) - 2
    theta = wide(shaped(site.input(0), (size[0], rank, rank + 1), "theta"))
    shape = (size[0], *space, rank)
    *factors, grid = (theta.at(2, column).broadcast(shape, (0, rank + 1)) for column in range(rank + 1))
    for axis, factor in enumerate(reversed(factors), 1):
        steps = t.iota(site.b, theta.dtype, shape, axis) * 2 - (shape[axis] - 1)
        # ONNX Runtime aligns a lone pixel with the last corner.
        grid += factor if aligned and shape[axis] == 1 else factor * (steps / (shape[axis] - aligned))
    return grid.astype(site.input(0).dtype)


def _roi_align(site: Site) -> Tensor:
    """A loop takes one sample from every bin at a time. How many there are may depend on the regions."""
    x, sources = wide(ranked(site.input(0), (4,), "X")), ranked(site.input(2), (1,), "batch_indices")
    site.require(in_range(sources, x.shape[0]), "a batch index is out of range")
    bins = (site.integer("output_height", 1), site.integer("output_width", 1))
    if min(bins) < 1:
        raise ShapeError(f"the result's height and width must be at least 1, but are {list(bins)}")
    is_max = site.choice("mode", "avg", {"avg": False, "max": True})
    starts, sizes, counts = _bins(site, bins)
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
            axes.append(sampling.taps(t.minimum(t.maximum(at, 0), x.shape[2 + axis] - 1), "linear"))
        terms = sampling.terms(x, sources.broadcast(places, (0,)), axes, zeros=False)
        combine = t.maximum if is_max else Tensor.__add__
        value = t.where(
            (inside[0] & inside[1]).broadcast(shape, (0, 2, 3)), functools.reduce(combine, terms), 0
        )
        updated = t.where(index == 0, value, combine(total, value))
        return [index + 1, t.where((taken[0] & taken[1]).broadcast(shape, (0, 2, 3)), updated, total)]

    _, total = loop_while(
        lambda index, _, most, *rest: index < most.at(0, 0) * most.at(0, 1),
        step,
        [counter(x, 0), site.full(0, x.dtype, shape)],
        [most, x, sources.astype(DType.I32), starts, sizes, counts],
    )
    if not is_max:
        total /= t.maximum(counts.at(1, 0) * counts.at(1, 1), 1).broadcast(shape, (0,))
    return total.astype(site.input(0).dtype)


def _bins(site: Site, bins: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Where each region starts, how large its bins are, and how many samples they take, as [region, 2]."""
    corners = wide(shaped(site.input(1), (site.input(2).shape[0], 4), "rois"))
    default = "half_pixel" if site.opset >= 16 else "output_half_pixel"
    shift = site.choice(
        "coordinate_transformation_mode", default, {"half_pixel": 0.5, "output_half_pixel": 0}
    )
    corners = corners * site.number("spatial_scale", 1.0) - shift
    starts, ends = corners.slice(1, 0, 2).reverse(1), corners.slice(1, 2, 4).reverse(1)
    extents = ends - starts if shift else t.maximum(ends - starts, 1)
    sizes = t.stack([extents.at(1, axis) / bins[axis] for axis in range(2)], 1)
    ratio = site.integer("sampling_ratio", 0)
    if ratio < 0:
        raise ShapeError(f"sampling_ratio is {ratio}, but cannot be negative")
    counts = sizes.like(ratio) if ratio > 0 else t.ceil(sizes)
    fits = counts <= _MOST_SAMPLES
    site.require(
        fits, f"a region is NaN, or needs over {_MOST_SAMPLES} samples across a bin", ops.Fault.VALUE
    )
    return starts, sizes, t.where(fits, counts, 0)


OPS: Final[Table] = {"AffineGrid": _affine_grid, "GridSample": _grid_sample, "RoiAlign": _roi_align}
