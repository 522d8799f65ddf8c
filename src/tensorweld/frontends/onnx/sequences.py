"""Sequences and optionals inside a graph. They exist only while it is imported."""

from typing import Final

from tensorweld.errors import BadIndexError, BadValueError, LimitError, ShapeError
from tensorweld.frontends.onnx.movement import split
from tensorweld.frontends.onnx.site import Item, Nothing, Site, Table, TensorList
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor

MAX_LENGTH: Final = 1 << 16


def _sequence(site: Site) -> tuple[Tensor, ...]:
    x = site.items[0]
    if not isinstance(x, TensorList):
        raise ShapeError("input 0 must be a sequence")
    return x.tensors


def _position(site: Site, index: int, last: int) -> int:
    """From 0 to `last`, which is also the default."""
    length = len(_sequence(site))
    given: int = last if site.optional(index) is None else site.known_number(index)
    if not -length <= given <= last:
        raise BadIndexError(f"a sequence of length {length} has no position {given}")
    return given + length if given < 0 else given


def _at(site: Site) -> Tensor:
    tensors = _sequence(site)
    return tensors[_position(site, 1, len(tensors) - 1)]


def _insert(site: Site) -> TensorList:
    tensors = _sequence(site)
    at = _position(site, 2, len(tensors))
    return TensorList((*tensors[:at], site.input(1), *tensors[at:]))


def _erase(site: Site) -> TensorList:
    tensors = _sequence(site)
    at = _position(site, 1, len(tensors) - 1)
    return TensorList(tensors[:at] + tensors[at + 1 :])


def _split_to_sequence(site: Site) -> TensorList:
    x, given = site.input(0), site.optional(1)
    axis = site.axis(x.rank, 0)
    length, sizes = x.shape[axis], site.known_integers(1) or ()
    if given is None or not given.rank:
        chunk = sizes[0] if sizes else 1
        if chunk < 1:
            raise ShapeError(f"cannot split into parts of {chunk} elements")
        if length // chunk > MAX_LENGTH:
            raise LimitError(f"the sequence would have more than {MAX_LENGTH:,} tensors")
        sizes = tuple(min(chunk, length - start) for start in range(0, length, chunk))
    # ONNX Runtime also drops the axis if it is asked for parts of one element each.
    is_single = given is None or (not given.rank and set(sizes) == {1})
    keeps_axis = not is_single or site.flag("keepdims", True)
    return TensorList(tuple(part if keeps_axis else part.at(axis, 0) for part in split(x, axis, sizes)))


def _concat_sequence(site: Site) -> Tensor:
    tensors = _sequence(site)
    if not tensors:
        raise ShapeError("the sequence is empty")
    if not site.flag("new_axis"):
        return t.concatenate(tensors, site.axis(tensors[0].rank))
    if len({x.shape for x in tensors}) > 1:
        raise ShapeError("tensors that are joined along a new axis must have one shape")
    return t.stack(tensors, site.axis(tensors[0].rank + 1))


def _held(site: Site) -> Item | None:
    x = site.items[0] if site.items else None
    return None if isinstance(x, Nothing) else x


def _get_element(site: Site) -> Item:
    x = _held(site)
    if x is None:
        raise BadValueError("the optional is empty")
    return x


OPS: Final[Table] = {
    "SequenceEmpty": lambda site: TensorList(()),
    "SequenceConstruct": lambda site: TensorList(tuple(site.inputs)),
    "SequenceLength": lambda site: site.full(len(_sequence(site)), DType.I64),
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split_to_sequence,
    "ConcatFromSequence": _concat_sequence,
    "Optional": lambda site: Nothing() if _held(site) is None else site.items,
    "OptionalHasElement": lambda site: site.full(_held(site) is not None, DType.BOOL),
    "OptionalGetElement": _get_element,
}
