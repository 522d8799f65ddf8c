"""The handlers of the layers of neural networks, and of other ops that do more than one simple thing.

Here is what they share: checks of their operands, and the reading of a sliding window.
"""

from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.formats.onnx.context import ImportContext
from tensorweld.ir import ops
from tensorweld.ir.ops.checks import check_at_least, check_lengths
from tensorweld.ir.types import Shape
from tensorweld.library.layers import sliding
from tensorweld.library.pooling import spans
from tensorweld.library.tensor import Tensor

AUTO_PAD = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def shaped(x: Tensor, shape: Sequence[int], what: str) -> Tensor:
    if x.shape != tuple(shape):
        raise ShapeError(f"{what} must have the shape {list(shape)}, but is {x.value.type}")
    return x


def ranked(x: Tensor, ranks: Sequence[int], what: str) -> Tensor:
    if x.rank not in ranks:
        raise ShapeError(f"{what} must have rank {' or '.join(map(str, ranks))}, but is {x.value.type}")
    return x


def images(ctx: ImportContext, least_rank: int = 3) -> Tensor:
    """The first input, which is [batch, channels, *space]."""
    x = ctx.input(0)
    if x.rank < least_rank:
        raise ShapeError(f"the input must have a rank of at least {least_rank}, but is {x.value.type}")
    return x


def divide(total: int, parts: int, what: str) -> int:
    if parts < 1 or total % parts:
        raise ShapeError(f"{total} {what} do not divide into {parts} equal parts")
    return total // parts


def stated_window(ctx: ImportContext, sizes: Shape) -> ops.Sliding:
    """The strides, dilations and pads that the attributes give."""
    rank = len(sizes)
    strides, dilations = (ctx.integers(name, ()) or (1,) * rank for name in ("strides", "dilations"))
    pads = ctx.integers("pads", ()) or (0,) * 2 * rank
    check_lengths(rank, strides=strides, dilations=dilations)
    check_lengths(2 * rank, pads=pads)
    check_at_least(1, strides=strides, dilations=dilations, kernel_shape=sizes)
    check_at_least(0, pads=pads)
    if any(pads) and ctx.choice("auto_pad", "NOTSET", AUTO_PAD) != "NOTSET":
        if not ctx.op.endswith("Pool"):
            raise ShapeError("pads and auto_pad cannot both be given")
        pads = (0,) * 2 * rank
    return sliding(strides, pads[:rank], pads[rank:], dilations)


def read_window(ctx: ImportContext, space: Shape, sizes: Shape) -> ops.Sliding:
    """As `stated_window`, with `auto_pad` worked out."""
    check_lengths(len(space), kernel_shape=sizes)
    window = stated_window(ctx, sizes)
    if ctx.choice("auto_pad", "NOTSET", AUTO_PAD).startswith("SAME"):
        window = _same_padding(ctx, window, space, sizes)
    if not ctx.flag("ceil_mode"):
        check_fits(window, space, sizes)
    return window


def _same_padding(ctx: ImportContext, window: ops.Sliding, space: Shape, sizes: Shape) -> ops.Sliding:
    """As in ONNX Runtime, a pool's ignores dilations, and it is negative if a long stride leaves a rest."""
    is_pool, is_lower = ctx.op.endswith("Pool"), ctx.text("auto_pad") == "SAME_LOWER"
    reach = sizes if is_pool else spans(sizes, window.window_dilation)
    axes = zip(space, window.strides, reach, strict=True)
    totals = [(size - 1) // stride * stride + span - size for size, stride, span in axes]
    if not is_pool:
        is_dilated = max(window.window_dilation, default=1) > 1  # Then ONNX Runtime has no answer.
        totals = [total if total >= 0 else 0 if is_dilated else total + 1 for total in totals]
    low = [(total + is_lower + (total + is_lower < 0)) // 2 for total in totals]  # Halves go towards zero.
    high = [total - before for total, before in zip(totals, low, strict=True)]
    return sliding(window.strides, low, high, window.window_dilation)


def check_fits(window: ops.Sliding, space: Shape, sizes: Shape) -> None:
    if any(not count and size for size, count in zip(space, window.positions(space, sizes), strict=True)):
        raise ShapeError(
            f"a window of {list(sizes)} does not fit in an image of {list(space)} and its padding"
        )
