"""What the handlers of layers check about their operands, and how they read a sliding window."""

from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.site import Site
from tensorweld.ir import ops
from tensorweld.ir.ops.checks import check_at_least, check_lengths
from tensorweld.ir.types import Shape
from tensorweld.library import layers, pooling
from tensorweld.library.tensor import Tensor

AUTO_PAD = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def wide(x: Tensor) -> Tensor:
    """Narrow floats are worked on in f32, so that a layer rounds only once."""
    return x.astype(x.dtype.accumulator)


def shaped(x: Tensor, shape: Sequence[int], what: str) -> Tensor:
    if x.shape != tuple(shape):
        raise ShapeError(f"{what} must have the shape {list(shape)}, but is {x.value.type}")
    return x


def ranked(x: Tensor, ranks: Sequence[int], what: str) -> Tensor:
    if x.rank not in ranks:
        raise ShapeError(f"{what} must have rank {' or '.join(map(str, ranks))}, but is {x.value.type}")
    return x


def images(site: Site, least_rank: int = 3) -> Tensor:
    """The first input, which is [batch, channels, *space]."""
    x = site.input(0)
    if x.rank < least_rank:
        raise ShapeError(f"the input must have a rank of at least {least_rank}, but is {x.value.type}")
    return x


def divide(total: int, parts: int, what: str) -> int:
    if parts < 1 or total % parts:
        raise ShapeError(f"{total} {what} do not divide into {parts} equal parts")
    return total // parts


def stated_window(site: Site, sizes: Shape) -> ops.Sliding:
    """The strides, dilations and pads that the attributes give."""
    rank = len(sizes)
    strides, dilations = (site.integers(name, ()) or (1,) * rank for name in ("strides", "dilations"))
    pads = site.integers("pads", ()) or (0,) * 2 * rank
    check_lengths(rank, strides=strides, dilations=dilations)
    check_lengths(2 * rank, pads=pads)
    check_at_least(1, strides=strides, dilations=dilations, kernel_shape=sizes)
    check_at_least(0, pads=pads)
    if any(pads) and site.choice("auto_pad", "NOTSET", AUTO_PAD) != "NOTSET":
        raise ShapeError("pads and auto_pad cannot both be given")
    return layers.sliding(strides, pads[:rank], pads[rank:], dilations)


def split_padding(site: Site, window: ops.Sliding, totals: Sequence[int]) -> ops.Sliding:
    """An odd element of padding goes at the end for SAME_UPPER, and otherwise at the start."""
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    low, high = (less, more) if site.text("auto_pad", "") == "SAME_UPPER" else (more, less)
    return layers.sliding(window.strides, low, high, window.window_dilation)


def read_window(site: Site, space: Shape, sizes: Shape) -> ops.Sliding:
    """As `stated_window`, with `auto_pad` worked out."""
    check_lengths(len(space), kernel_shape=sizes)
    window = stated_window(site, sizes)
    if site.choice("auto_pad", "NOTSET", AUTO_PAD).startswith("SAME"):
        axes = zip(space, window.strides, pooling.spans(sizes, window.window_dilation), strict=True)
        totals = [max(0, (size - 1) // stride * stride + span - size) for size, stride, span in axes]
        window = split_padding(site, window, totals)
    if not site.flag("ceil_mode"):
        check_fits(window, space, sizes)
    return window


def check_fits(window: ops.Sliding, space: Shape, sizes: Shape) -> None:
    if any(size and not count for size, count in zip(space, window.positions(space, sizes), strict=True)):
        raise ShapeError(
            f"a window of {list(sizes)} does not fit in an image of {list(space)} and its padding"
        )
