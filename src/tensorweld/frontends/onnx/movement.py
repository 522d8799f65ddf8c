"""Ops that move elements to places that are known at compile time."""

import itertools
from collections.abc import Sequence
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.site import Site, Table, normal_axes
from tensorweld.ir.types import Shape
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

_ENDLESS: Final = (2**31 - 1, 2**63 - 1)  # To ONNX Runtime, a slice that ends there goes on either way.
_BORDERS: Final[dict[str, arrays.Border | None]] = {
    "constant": None,
    "edge": "edge",
    "reflect": "reflect",
    "wrap": "wrap",
}


def _transpose(site: Site) -> Tensor:
    x = site.input(0)
    return x.transpose(site.integers("perm", range(x.rank)[::-1]))


def _concat(site: Site) -> Tensor:
    parts = site.inputs
    return t.concatenate(parts, site.axis(parts[0].rank))


def _slice(site: Site) -> Tensor:
    x = site.input(0)
    starts, ends = (
        site.known_vector(at) or site.integers(name, ()) for at, name in ((1, "starts"), (2, "ends"))
    )
    axes = site.known_vector(3) or site.integers("axes", range(len(starts)))
    steps = site.known_vector(4) or (1,) * len(starts)
    if len({len(starts), len(ends), len(axes), len(steps)}) > 1 or 0 in steps:
        raise ShapeError("the starts, ends, axes and steps must have one length, and no step may be 0")
    for axis, start, end, step in zip(normal_axes(axes, x.rank), starts, ends, steps, strict=True):
        if step < 0 and end in _ENDLESS:
            end = -x.shape[axis] - 1
        # Python would give nothing when going backwards from before the first element. ONNX gives that one.
        taken = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if not taken:
            x = x.slice(axis, 0, 0)
            continue
        first, last = sorted((taken[0], taken[-1]))
        x = x.slice(axis, first, last + 1, abs(step) if last > first else 1)
        x = x.reverse(axis) if step < 0 else x
    return x


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ShapeError(f"cannot split the {x.shape[axis]} elements along axis {axis} into {list(sizes)}")
    return [x.slice(axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _split(site: Site) -> list[Tensor]:
    x, count = site.input(0), len(site.outputs)
    axis = site.axis(x.rank, 0)
    length = x.shape[axis]
    sizes = site.known_vector(1) or site.integers("split", ())
    if site.opset >= 18 and bool(sizes) == site.has("num_outputs"):
        raise ShapeError("one of split and num_outputs must be given, and only one")
    if not sizes:
        chunk = -(-length // count) if site.opset >= 18 else length // count
        sizes = tuple(min(chunk, length - at * chunk) for at in range(count))
    if len(sizes) != count or site.integer("num_outputs", count) != count:
        raise ShapeError(f"the node has {count} outputs, which is not the number of parts")
    return split(x, axis, sizes)


def _tile(site: Site) -> Tensor:
    x, repeats = site.input(0), site.known_vector(1) or ()
    if len(repeats) != x.rank:
        raise ShapeError(f"{x.value.type} needs {x.rank} repeats, not {list(repeats)}")
    for axis, count in enumerate(repeats):
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            x = x.broadcast((*before, count, size, *after), tuple(at + (at >= axis) for at in range(x.rank)))
            x = x.reshape((*before, count * size, *after))
    return x


def _pad(site: Site) -> Tensor:
    x, pads = site.input(0), site.known_integers(1) or site.integers("pads", ())
    given = site.known_integers(3)
    axes = normal_axes(range(x.rank) if given is None else given, x.rank)
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"{len(axes)} axes need {2 * len(axes)} pads, not {list(pads)}")
    lows, highs = [0] * x.rank, [0] * x.rank
    for at, axis in enumerate(axes):
        lows[axis], highs[axis] = pads[at], pads[at + len(axes)]
    value = site.optional(2)
    has_value = value is not None and value.value.type.size > 0
    fill = site.scalar(2) if has_value else site.full(site.number("value", 0), x.dtype)
    border = site.choice("mode", "constant", _BORDERS)
    if border is None:
        return arrays.pad(x, lows, highs, fill)
    x = arrays.pad(x, [min(low, 0) for low in lows], [min(high, 0) for high in highs], fill)
    for axis in axes:
        x = arrays.extend(x, axis, max(lows[axis], 0), max(highs[axis], 0), border)
    return x


def _blocks(site: Site) -> tuple[Tensor, Shape, int, bool]:
    """The image, its shape, a block's size, and whether depth is ordered by place in a block first."""
    x, block = site.input(0), site.integer("blocksize")
    if x.rank != 4 or block < 1:
        raise ShapeError(f"cannot move blocks of {block} in {x.value.type}: it must have rank 4")
    return x, x.shape, block, site.choice("mode", "DCR", {"DCR": True, "CRD": False})


def _depth_to_space(site: Site) -> Tensor:
    x, (n, depth, h, w), k, block_first = _blocks(site)
    c = depth // (k * k)
    if block_first:
        x = x.reshape((n, k, k, c, h, w)).transpose((0, 3, 4, 1, 5, 2))
    else:
        x = x.reshape((n, c, k, k, h, w)).transpose((0, 1, 4, 2, 5, 3))
    return x.reshape((n, c, h * k, w * k))


def _space_to_depth(site: Site) -> Tensor:
    x, (n, c, h, w), k, block_first = _blocks(site)
    x = x.reshape((n, c, h // k, k, w // k, k))
    x = x.transpose((0, 3, 5, 1, 2, 4) if block_first else (0, 1, 3, 5, 2, 4))
    return x.reshape((n, c * k * k, h // k, w // k))


OPS: Final[Table] = {
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
