"""Ops whose result has a size that the data decides. Indexing by a mask is with the other indexing."""

from tensorweld.errors import UnsupportedError
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.types import DType
from tensorweld.library import arrays, selecting
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.torch.aten.context import ImportContext, Results, handles


@handles("nonzero")
def _nonzero(s: ImportContext, x: Tensor) -> Tensor:
    if not x.rank:
        raise UnsupportedError("it takes a scalar")
    return t.stack(selecting.nonzero(x), 1)


@handles("masked_select")
def _masked_select(s: ImportContext, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = arrays.broadcast_together(x, mask)
    return selecting.compress(x, mask)


@handles("repeat_interleave.Tensor")
def _repeated_positions(s: ImportContext, counts: Tensor) -> Tensor:
    total = s.options["output_size"]
    s.require(counts >= 0, Fault.VALUE, "repeats can not be negative")
    if total is not None:
        s.require(
            counts.astype(DType.I64).sum((0,)) == total, Fault.VALUE, "output_size is not the sum of repeats"
        )
    return selecting.repeat(t.iota(s.b, counts.dtype, counts.shape), counts, 0, total)


@handles("bincount")
def _count_bins(s: ImportContext, x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    if weights is not None:
        raise UnsupportedError("it has weights")  # With no elements, eager mode gives another type.
    x = x.astype(DType.I64)
    s.require(x >= 0, Fault.VALUE, "bincount only supports non-negative inputs")
    bins = s.b.define_size(t.maximum(x.reduce(Fn.MAXIMUM, (0,)) + 1, least).value, None)
    return arrays.scatter(x.wrap(s.b.full(0, DType.I64, (bins,))), [x], (0,), x.like(1), Fn.ADD)


@handles("_unique2")
def _unique(s: ImportContext, x: Tensor, _: bool, with_inverse: bool, with_counts: bool) -> Results:
    """On the CPU, they are sorted whether or not that is asked for."""
    return _wanted(selecting.unique(arrays.flat(x), equal_nan=False), x, with_inverse, with_counts)


@handles("unique_consecutive")
def _runs(s: ImportContext, x: Tensor, with_inverse: bool, with_counts: bool, dim: int | None) -> Results:
    if dim is not None:
        raise UnsupportedError("it compares slices")
    return _wanted(selecting.runs(arrays.flat(x)), x, with_inverse, with_counts)


def _wanted(found: selecting.Unique, x: Tensor, with_inverse: bool, with_counts: bool) -> Results:
    none = x.wrap(x.b.full(0, DType.I64, (0,)))
    return (
        found.values,
        found.inverse.reshape(x.shape) if with_inverse else none,
        found.counts if with_counts else none,
    )
