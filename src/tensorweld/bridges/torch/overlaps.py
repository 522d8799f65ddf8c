"""Finds the calls in which a graph writes to memory that it also reaches in another way.

A traced graph reads all of its inputs before it writes to any, and PyTorch does not check that later inputs
are as separate as the first.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Final

import numpy as np
import torch

from tensorweld.bridges.torch.tensors import TorchTensor, layout_of

_MOST_WORK: Final = 10_000  # Of NumPy's search for a common element, after which we assume that there is one.


class Overlaps:
    """For arguments with the types, shapes and strides of the examples."""

    def __init__(self, examples: Sequence[Any], written: Collection[int]) -> None:
        self._places = [at for at, x in enumerate(examples) if written and _has_memory(x)]
        self._written = [at in written for at in self._places]
        layouts = {at: layout_of(examples[at]) for at in self._places}
        self._nbytes = [layout.span * examples[at].itemsize for at, layout in layouts.items()]
        self._is_certain = any(layout.has_overlaps for at, layout in layouts.items() if at in written)
        self._separate: list[int] = []  # The addresses of the last call that had none.

    def are_found(self, arguments: Sequence[Any]) -> bool:
        if not self._places:
            return False
        tensors = [arguments[at] for at in self._places]
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses != self._separate:
            if self._is_certain or self._search(tensors, addresses):
                return True
            self._separate = addresses
        return False

    def _search(self, tensors: Sequence[TorchTensor], addresses: Sequence[int]) -> bool:
        order = sorted(range(len(tensors)), key=addresses.__getitem__)
        for place, first in enumerate(order):
            end, later = addresses[first] + self._nbytes[first], place + 1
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
            memories.setdefault(x.untyped_storage()._cdata, len(memories)),
            x.storage_offset(),
            x.shape,
            x.stride(),
        )

    return [(place(x), x._base is not None and place(x._base)) for x in tensors]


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
