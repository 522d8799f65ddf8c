"""The memory behind PyTorch's tensors: sharing it with NumPy's arrays, and finding where it overlaps."""

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
import torch

from tensorweld.ir.types import Array, Axes, DType
from tensorweld.torch import private
from tensorweld.torch.aten.context import DTYPES, Layout

TorchTensor: TypeAlias = Any

_NOT_NUMPYS_OWN: Final = 2  # The `isbuiltin` of bfloat16. Naming it would import ml_dtypes, slowly.

_MOST_WORK: Final = 10_000  # Of NumPy's search for a common element, after which we assume that there is one.


class _Exported:
    """`Tensor.numpy` would forbid resizing the tensor ever after, and `Tensor.__dlpack__` is slow."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: TorchTensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: object) -> Any:
        return private.to_dlpack(self._tensor)


def materialized(tensor: TorchTensor) -> TorchTensor:
    """Autograd passes gradients that are only flagged as zero or as negated: their memory does not say."""
    return tensor.clone() if private.is_zero_tensor(tensor) or tensor.is_neg() else tensor


def layout_of(tensor: TorchTensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride())


def is_passed_flat(layout: Layout) -> bool:
    """Whether compiled code is given the memory behind a tensor, and follows the strides itself."""
    return not layout.is_row_major and layout.is_nested


def to_argument(tensor: TorchTensor) -> Any:
    """As compiled code takes it. The array keeps the tensor alive."""
    return _memory_of(tensor) if is_passed_flat(layout_of(tensor)) else to_array(tensor)


def reader(
    examples: Sequence[TorchTensor], passed: Sequence[int], orders: Mapping[int, Axes | None], is_on_gpu: bool
) -> Callable[[Sequence[TorchTensor]], list[Any]]:
    """A quick `to_argument` for the tensors at the positions `passed`, if they are like the examples.

    Those that have `orders` may vary in size. The arrays for the others own no memory, so one is used again
    for as long as its tensor stays at the same address, as a weight does. They may be touched only while the
    tensors are held.
    """
    if is_on_gpu:
        return lambda tensors: [to_argument(tensors[at]) for at in passed]
    viewers = [
        int if at in orders else functools.lru_cache(maxsize=1)(_viewer(examples[at])) for at in passed
    ]
    varying = [(place, orders[at]) for place, at in enumerate(passed) if at in orders]

    def read(tensors: Sequence[TorchTensor]) -> list[Any]:
        tensors = tensors if len(passed) == len(tensors) else [tensors[at] for at in passed]
        arrays: list[Any] = list(map(operator.call, viewers, map(torch.Tensor.data_ptr, tensors)))
        for at, order in varying:
            arrays[at] = _memory_of(tensors[at]) if order is None else to_array(tensors[at]).transpose(order)
        return arrays

    return read


def _memory_of(tensor: TorchTensor) -> Any:
    return to_array(tensor.as_strided((layout_of(tensor).span,), (1,)))


def _viewer(example: TorchTensor) -> Callable[[int], Array]:
    layout, dtype = layout_of(example), DTYPES[example.dtype].numpy
    memory: Any = ctypes.c_char * (layout.span * dtype.itemsize)
    shape = (layout.span,) if is_passed_flat(layout) else layout.shape
    has_overlaps = not layout.is_row_major and not layout.is_nested
    strides = [stride * dtype.itemsize for stride in layout.strides] if has_overlaps else None
    return lambda address: np.ndarray(shape, dtype, memory.from_address(address), 0, strides)


def to_array(tensor: TorchTensor) -> Any:
    """A tensor on a GPU becomes a DeviceArray, which cannot have gaps."""
    tensor = materialized(tensor)
    if tensor.is_cuda:
        from tensorweld.backends.gpu.runtime.arrays import to_device

        return to_device(tensor.detach().contiguous())
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(_Exported(tensor.view(torch.int16))).view(DType.BF16.numpy)
    return np.from_dlpack(_Exported(tensor))


def to_tensor(array: Array, layout: Layout | None = None) -> TorchTensor:
    """With a layout, the array is the tensor's memory."""
    if layout:
        strides = [stride * array.itemsize for stride in layout.strides]
        array = np.ndarray(layout.shape, array.dtype, array.reshape(-1).view(np.uint8), strides=strides)
    if array.dtype.isbuiltin == _NOT_NUMPYS_OWN:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_permuted_tensor(axes: Axes, array: Array) -> TorchTensor:
    """It is no view, as the result of `permute` would be."""
    tensor = to_tensor(array.transpose(axes))
    if array.size:
        return tensor
    order = [axes.index(axis) for axis in range(len(axes))]  # NumPy gives an empty array other strides.
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu")


def copied(layout: Layout, array: Array) -> TorchTensor:
    """For the rare tensor that is empty, or has gaps without being a view."""
    result = torch.empty_strided(layout.shape, layout.strides, dtype=to_tensor(array).dtype, device="cpu")
    np.copyto(to_array(result), array)
    return result


def from_device(device: Any, layout: Layout, result: Any) -> TorchTensor:
    """The result of a program with tensors on a GPU. If the layout is dense, it is the tensor's memory."""
    values = (to_tensor(result) if isinstance(result, np.ndarray) else torch.from_dlpack(result)).to(device)
    if layout.is_dense and layout.span:
        return values.as_strided(layout.shape, layout.strides)
    return torch.empty_strided(layout.shape, layout.strides, dtype=values.dtype, device=device).copy_(values)


# Finds the calls in which a graph writes to memory that it also reaches in another way.
#
# A traced graph reads all of its inputs before it writes to any, and PyTorch does not check that later inputs
# are as separate as the first.


class _Extent(NamedTuple):
    nbytes: int
    has_overlaps: bool


def _extent(x: TorchTensor) -> _Extent:
    if x.is_contiguous():
        return _Extent(x.nbytes, False)
    layout = layout_of(x)
    return _Extent(layout.span * x.itemsize, layout.has_overlaps)


class Overlaps:
    """For arguments like the examples, except that those at the `varying` positions may have other sizes."""

    def __init__(self, examples: Sequence[Any], written: Collection[int], varying: Collection[int]) -> None:
        self._places = [at for at, x in enumerate(examples) if written and (_has_memory(x) or at in varying)]
        self._written = [at in written for at in self._places]
        self._varying = [place for place, at in enumerate(self._places) if at in varying]
        self._extents = [_extent(examples[at]) for at in self._places]
        self._separate: list[Any] = []  # The addresses and varying layouts of the last call that had none.

    def are_found(self, arguments: Sequence[Any]) -> bool:
        if not self._places:
            return False
        tensors = [arguments[at] for at in self._places]
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        state = addresses + [(tensors[at].shape, tensors[at].stride()) for at in self._varying]
        if state != self._separate:
            extents = list(self._extents)
            for at in self._varying:
                extents[at] = _extent(tensors[at])
            if any(itertools.compress((x.has_overlaps for x in extents), self._written)):
                return True
            if self._search(tensors, addresses, [x.nbytes for x in extents]):
                return True
            self._separate = state
        return False

    def _search(
        self, tensors: Sequence[TorchTensor], addresses: Sequence[int], nbytes: Sequence[int]
    ) -> bool:
        order = sorted(range(len(tensors)), key=addresses.__getitem__)
        for place, first in enumerate(order):
            end, later = addresses[first] + nbytes[first], place + 1
            while later < len(order) and addresses[second := order[later]] < end:
                if (self._written[first] or self._written[second]) and _meet(tensors[first], tensors[second]):
                    return True
                later += 1
        return False


def arrangement(arguments: Sequence[Any]) -> list[Any]:
    """What a graph assumes of its inputs, if it was traced with some that overlap as views of one base."""
    tensors, memories = list(filter(_has_memory, arguments)), dict[int, int]()

    def place(x: TorchTensor) -> Any:
        return (
            memories.setdefault(private.storage_id(x), len(memories)),
            x.storage_offset(),
            x.shape,
            x.stride(),
        )

    return [(place(x), (base := private.base_of(x)) is not None and place(base)) for x in tensors]


def _has_memory(x: Any) -> bool:
    return (
        torch.is_tensor(x)
        and x.layout == torch.strided
        and not x.is_nested
        and bool(x.numel() and x.data_ptr())
    )


class _Place:
    """Shows NumPy where a tensor's elements are, on whatever device. They are never read."""

    def __init__(self, x: TorchTensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (x.data_ptr(), True),
            "typestr": f"|V{x.itemsize}",
            "shape": tuple(x.shape),
            "strides": tuple(stride * x.itemsize for stride in x.stride()),
        }


def _meet(x: TorchTensor, y: TorchTensor) -> bool:
    """The columns of a matrix, for one, have no element in common."""
    with suppress(np.exceptions.TooHardError):
        return np.shares_memory(np.asarray(_Place(x)), np.asarray(_Place(y)), _MOST_WORK)  # type: ignore[arg-type]
    return True
