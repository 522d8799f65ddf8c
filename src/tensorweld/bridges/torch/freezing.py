"""Decides which weights are compiled in as constants, and notices when they change."""

import ctypes
import operator
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import torch

from tensorweld.bridges.torch.tensors import TorchTensor
from tensorweld.driver.notices import warn
from tensorweld.frontends.aten.layouts import Layout
from tensorweld.ir.types import Array

SAMPLES: Final = 8  # The elements of each weight that every call looks at.
CHANGES_OF_ONE: Final = 3  # At this many changes, a weight becomes an ordinary input.
CHANGES_IN_ALL: Final = 6  # At this many, they all do.

_ADDRESS: Final = torch.Tensor.data_ptr
_VERSION: Final = operator.attrgetter("_version")


class Snapshot:
    """One state of the weights at some positions of a graph's arguments, and the code compiled for it.

    It does not keep the weights alive. It expires when one is freed, since another may get its address.
    """

    def __init__(self, arguments: Sequence[Any], positions: Sequence[int]) -> None:
        self.positions = positions
        self.compiled: dict[Any, Any] = {}
        self.expired = False
        tensors = [arguments[at] for at in positions]
        self._addresses = list(map(_ADDRESS, tensors))
        self._versions = list(map(_VERSION, tensors))
        self._storages = [weakref.ref(x.untyped_storage(), self._expire) for x in tensors]
        places = [_sampled_bytes(x) for x in tensors]
        self._ends = np.cumsum([len(each) for each in places])
        self._memory, self._offsets = _spanning(np.concatenate([*places, np.zeros(0, np.intp)]))
        self._samples = self._sample()

    def _sample(self) -> bytes:
        """Safe only while the weights are known to be at their addresses."""
        return self._memory.take(self._offsets).tobytes()

    def _expire(self, _: object = None) -> None:
        self.expired = True
        self.compiled = {}

    def matches(self, arguments: Sequence[Any]) -> bool:
        tensors = [arguments[at] for at in self.positions]
        if self.expired or list(map(_ADDRESS, tensors)) != self._addresses:
            return False  # They may be the weights of another instance of the module.
        if list(map(_VERSION, tensors)) != self._versions or self._sample() != self._samples:
            self._expire()
        return not self.expired

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        """The positions whose weights differ."""
        found, start = [], 0
        for at, address, version, end in zip(
            self.positions, self._addresses, self._versions, self._ends, strict=True
        ):
            x = arguments[at]
            moved = not _can_freeze(x) or _ADDRESS(x) != address or _VERSION(x) != version
            if moved or self._memory.take(self._offsets[start:end]).tobytes() != self._samples[start:end]:
                found.append(at)
            start = end
        return found


def _sampled_bytes(x: TorchTensor) -> Any:
    """The addresses of the bytes of the first element, the last, and some that are spread between them."""
    elements = np.linspace(0, x.numel() - 1, min(SAMPLES, x.numel())).round().astype(np.intp)
    return (_ADDRESS(x) + elements[:, None] * x.element_size() + np.arange(x.element_size())).ravel()


def _spanning(addresses: Array) -> tuple[Array, Array]:
    """One array that reaches every address, and their places in it. Its other bytes must not be touched."""
    if not addresses.size:
        return np.zeros(0, np.uint8), addresses
    lowest, highest = int(addresses.min()), int(addresses.max())
    return np.asarray((ctypes.c_uint8 * (highest - lowest + 1)).from_address(lowest)), addresses - lowest


def _can_freeze(x: TorchTensor) -> bool:
    """A tensor made in inference mode has no version, so most writes to it would go unnoticed."""
    return not x.is_inference() and x.numel() > 0 and Layout(tuple(x.shape), x.stride()).is_dense


class Freezer:
    """The snapshots of one graph's weights. Several instances of a module may share the graph."""

    def __init__(self, positions: Sequence[int]) -> None:
        self._positions = positions
        self._snapshots: list[Snapshot] = []
        self._changes: Counter[int] = Counter()
        self._changes_in_all = 0

    def find(self, arguments: Sequence[Any]) -> Snapshot | None:
        for snapshot in self._snapshots:
            if snapshot.matches(arguments):
                return snapshot
        return None

    def take(self, arguments: Sequence[Any]) -> Snapshot:
        if self._snapshots:
            self._count(self._snapshots[-1].changed(arguments))
        snapshot = Snapshot(arguments, [at for at in self._positions if _can_freeze(arguments[at])])
        self._snapshots = [*(each for each in self._snapshots if not each.expired), snapshot]
        return snapshot

    def _count(self, changed: Sequence[int]) -> None:
        self._changes.update(changed)
        self._changes_in_all += 1
        steady = [at for at in self._positions if self._changes[at] < CHANGES_OF_ONE]
        steady = steady if self._changes_in_all < CHANGES_IN_ALL else []
        if thawed := len(self._positions) - len(steady):
            warn(
                f"tensorweld no longer compiles in {thawed} of this graph's weights, because they keep "
                'changing; options={"freeze": False} would save the compilations so far'
            )
        self._positions = steady
